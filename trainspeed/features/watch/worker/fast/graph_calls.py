"""Runs compiled graphs so that they behave like eager code in every backward pass.

To autograd, a compiled graph is a single node, which differs from eager code in two ways. The node
has no second derivative. It also replaces the missing gradient of an unused output with zeros, so
weights that should have no gradient get one.

A script may take a second derivative or leave an output unused at any step. That shows only in the
backward pass, when the forward pass has already run compiled. So each call keeps what it needs to
run its graph again eagerly. The graph holds only tensor operations, so none of the script's Python
code runs twice.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule

from trainspeed.accelerate import torch_private
from trainspeed.accelerate.checkpointing.recomputation import ForwardSettings
from trainspeed.accelerate.checkpointing.snapshot import MAX_COPIED_NUMEL
from trainspeed.benchmark.worker import faults
from trainspeed.features.watch.messages import OUT_OF_MEMORY, SECOND_DERIVATIVE, UNUSED_OUTPUT

# A call is "open" until its backward pass. With CUDA graphs, each open call holds its own memory.
MAX_OPEN_CALLS = 8
# Whenever a tensor that the model holds has a new address, PyTorch records a CUDA graph again, and
# also keeps the old one.
MAX_RECORDINGS = 8
REPLACED_TENSOR = (
    "the model replaces one of its own tensors at each call, "
    "so the graph would be recorded each time"
)

# A callback that takes the name of a change to undo, and the reason.
OnFailure = Callable[[str, str], None]


class _Failure(NamedTuple):
    change: str
    reason: str


class _EagerRun(NamedTuple):
    """The tensors that need gradients in an eager run of a graph."""

    outputs: list[Tensor]
    trained_inputs: list[Tensor]


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class CompiledGraph:
    """One graph, in both its compiled and its eager form."""

    def __init__(
        self,
        compiled: Any,
        eager: GraphModule,
        on_failure: OnFailure,
        *,
        is_cuda_graph: bool,
        is_checkpoint: bool,
    ) -> None:
        self.eager = eager
        self._is_checkpoint = is_checkpoint
        self.is_cuda_graph = is_cuda_graph
        self.on_failure = on_failure
        # True once a checkpoint around the graph has run it again in a backward pass.
        self.is_recomputed = False
        self._compiled = compiled
        self._static_indices = _static_input_indices(eager) if is_cuda_graph else []
        self._recorded_addresses: set[tuple[int, ...]] = set()
        # The first call sets the following attributes, and Dynamo's guards keep them valid for
        # later calls. The indices are positions among the inputs. "Trained" means `requires_grad`.
        self._has_classified_inputs = False
        self.trained_indices: list[int] = []
        self.devices: set[torch.device] = set()
        # The indices of the small buffers, such as running statistics, that are copied before each
        # call, so that an eager rerun sees their earlier values. A group has one dtype and device.
        self.copied_groups: list[list[int]] = []
        # The other tensors are saved through autograd, which notices if they change.
        self.saved_indices: list[int] = []

    def run(self, *inputs: Any) -> Sequence[Any]:
        """Runs the compiled forward pass, and returns outputs whose backward pass is a `_Call`."""
        self.is_recomputed |= torch_private.is_in_backward()
        if not self._has_classified_inputs:
            self._classify_inputs(inputs)
        if self.is_cuda_graph:
            self._count_recordings(inputs)
        if not self.trained_indices:
            return [self._detach_output(output) for output in self._compiled(*inputs)]

        call = _Call(self, inputs)
        # The compiled node is kept out of the script's autograd graph, so that it runs only if the
        # `_Call` asks for it.
        detached = list(inputs)
        for index in self.trained_indices:
            if not inputs[index].is_leaf:
                detached[index] = inputs[index].detach().requires_grad_()
        outputs = list(self._compiled(*detached))
        call.output_indices = [
            index for index, output in enumerate(outputs) if needs_gradient(output)
        ]
        if not call.output_indices:
            return [self._detach_output(output) for output in outputs]

        call.output_edges = [get_gradient_edge(outputs[index]) for index in call.output_indices]
        call.compiled_inputs = [detached[index] for index in self.trained_indices]
        results = [self._detach_output(output) for output in outputs]
        trained_inputs = [inputs[index] for index in self.trained_indices]
        attached = _AttachOutputs.apply(call, inputs, results, *trained_inputs)
        for index, output in zip(call.output_indices, attached, strict=True):
            results[index] = output
        return results

    def _classify_inputs(self, inputs: Sequence[Any]) -> None:
        tensors = {index: value for index, value in enumerate(inputs) if isinstance(value, Tensor)}
        self._has_classified_inputs = True
        self.trained_indices = [index for index, tensor in tensors.items() if tensor.requires_grad]
        self.devices = {tensor.device for tensor in tensors.values()}
        if self._is_checkpoint:
            # Nothing is copied or saved, because the script's own checkpoint would recompute
            # with whatever values its inputs have during the backward pass.
            return
        groups = defaultdict(list)
        for index, tensor in tensors.items():
            if (
                type(tensor) is Tensor
                and not tensor.requires_grad
                and tensor.numel() <= MAX_COPIED_NUMEL
            ):
                groups[tensor.dtype, tensor.device].append(index)
            else:
                self.saved_indices.append(index)
        self.copied_groups = list(groups.values())

    def _count_recordings(self, inputs: Sequence[Any]) -> None:
        """Gives up the CUDA graph once PyTorch has had to record it too many times."""
        addresses = tuple(inputs[index].data_ptr() for index in self._static_indices)
        self._recorded_addresses.add(addresses)
        if len(self._recorded_addresses) > MAX_RECORDINGS:
            self.on_failure("cuda_graph", REPLACED_TENSOR)

    def _detach_output(self, output: Any) -> Any:
        """Returns an output without its compiled autograd node, in memory that the script can keep.

        A CUDA graph overwrites its outputs at each replay, so those are copied.
        """
        if not isinstance(output, Tensor):
            return output
        if self.is_cuda_graph:
            return output.detach().clone()
        return output.detach() if output.requires_grad else output


def _static_input_indices(graph: GraphModule) -> list[int]:
    """Returns the indices of the inputs that a CUDA graph reads in place, without copying them.

    These are the model's weights, buffers and tensor attributes.
    """
    indices = []
    for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        tensor_attributes = node.meta.get("tensor_dict", {})
        if tensor_attributes.get("_dynamo_static_input_type"):
            indices.append(index)
    return indices


class _Call:
    """One call of a graph, from its forward pass until its last backward pass."""

    def __init__(self, graph: CompiledGraph, inputs: Sequence[Any]) -> None:
        self.graph = graph
        self._forward_settings = ForwardSettings(graph.devices, torch_generators_only=True)
        self._copied_groups = graph.copied_groups
        self._copies = [
            _flat_copy([inputs[index] for index in group]) for group in self._copied_groups
        ]
        self._inputs = list(inputs)
        for index in graph.saved_indices:
            self._inputs[index] = None

        # `CompiledGraph.run` sets these three after the forward pass. They hold the positions of
        # the outputs that need gradients, and the outputs and inputs of the compiled autograd node.
        self.output_indices: list[int] = []
        self.output_edges: list[Any] = []
        self.compiled_inputs: list[Tensor] = []
        self._eager_run: _EagerRun | None = None
        if graph.is_cuda_graph:
            _OPEN_CALLS.add(self)

    def backward(self, ctx: Any, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Returns the gradients of the trained inputs, from the compiled graph if possible."""
        _OPEN_CALLS.discard(self)
        retains_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        try:
            if all(gradient is None for gradient in gradients):
                return [None] * len(self.graph.trained_indices)
            if not self._inputs:
                # The call has been released, so this raises PyTorch's own error about running a
                # backward pass twice.
                _ = ctx.saved_tensors
            has_compiled_node = bool(self.output_edges)
            if has_compiled_node:
                failure = self._why_backward_must_be_eager(gradients, retains_graph)
                if failure is None:
                    try:
                        return self._compiled_backward(gradients, retains_graph)
                    except Exception as error:
                        failure = _Failure("compile", describe_error(error))
                self.graph.on_failure(failure.change, failure.reason)
                self.output_edges = []  # This frees the compiled graph's activations.
            if self._eager_run is None:
                self._eager_run = self._run_eagerly(ctx.saved_tensors)
            return self._eager_backward(gradients, retains_graph)
        finally:
            # The script may keep its loss, which would keep this object and its tensors alive.
            if not retains_graph:
                self._release()

    def _release(self) -> None:
        for held in (self.output_edges, self.compiled_inputs, self._copies, self._inputs):
            held.clear()
        self._eager_run = None

    def _why_backward_must_be_eager(
        self, gradients: Sequence[Tensor | None], retains_graph: bool
    ) -> _Failure | None:
        """Returns the change that cannot serve this backward pass, if there is one."""
        defined = [gradient for gradient in gradients if gradient is not None]
        if any(map(torch_private.needs_plain_backward, defined)):
            # This is a backward pass with `create_graph=True`, or with batched gradients.
            return _Failure("compile", SECOND_DERIVATIVE)
        if len(defined) < len(gradients):
            return _Failure("compile", UNUSED_OUTPUT)
        if retains_graph and self.graph.is_cuda_graph:
            return _Failure("cuda_graph", "the script uses retain_graph=True")
        return None

    def _compiled_backward(self, gradients: Any, retains_graph: bool) -> Sequence[Tensor | None]:
        settings: Any = contextlib.nullcontext()
        if retains_graph:
            # PyTorch reads this setting again to decide whether the graph may be retained.
            settings = autograd_config.patch(donated_buffer=False)
        with settings:
            input_gradients = torch.autograd.grad(
                self.output_edges,
                self.compiled_inputs,
                gradients,
                retain_graph=retains_graph,
                allow_unused=True,
            )
        if not self.graph.is_cuda_graph:
            return input_gradients
        # The next replay overwrites these gradients. Multiplying by 1 copies them all at once.
        defined = [gradient for gradient in input_gradients if gradient is not None]
        copies = iter(torch._foreach_mul(defined, 1) if defined else ())
        return [None if gradient is None else next(copies) for gradient in input_gradients]

    def _run_eagerly(self, saved: Sequence[Tensor]) -> _EagerRun:
        """Repeats the forward pass without compiling, on the inputs as they were at the time."""
        inputs = list(self._inputs)
        for index, tensor in zip(self.graph.saved_indices, saved, strict=True):
            inputs[index] = tensor
        for group, flat_copy in zip(self._copied_groups, self._copies, strict=True):
            originals = [inputs[index] for index in group]
            earlier_values = _unflatten_dense_tensors(flat_copy, originals)
            for index, original, values in zip(group, originals, earlier_values, strict=True):
                inputs[index] = torch.empty_like(original).copy_(values)
        with self._forward_settings.restored():
            # One input may have been computed from another. Taking views keeps the gradient from
            # following that path twice.
            for index in self.graph.trained_indices:
                inputs[index] = inputs[index].view_as(inputs[index])
            # Calling the module itself would print a traceback for any error, even a handled one.
            outputs = self.graph.eager.forward(*inputs)
        return _EagerRun(
            outputs=[outputs[index] for index in self.output_indices],
            trained_inputs=[inputs[index] for index in self.graph.trained_indices],
        )

    def _eager_backward(
        self, gradients: Sequence[Tensor | None], retains_graph: bool
    ) -> Sequence[Tensor | None]:
        eager_run = self._eager_run
        assert eager_run is not None
        creates_graph = torch.is_grad_enabled()
        if creates_graph:
            # The eager graph becomes a part of the script's own graph, which will free it.
            self._eager_run = None
        used_outputs = []
        used_gradients = []
        for output, gradient in zip(eager_run.outputs, gradients, strict=True):
            if gradient is not None:
                used_outputs.append(output)
                used_gradients.append(gradient)
        return torch.autograd.grad(
            used_outputs,
            eager_run.trained_inputs,
            used_gradients,
            retain_graph=retains_graph,
            create_graph=creates_graph,
            allow_unused=True,
        )


def _flat_copy(tensors: list[Tensor]) -> Tensor:
    """Copies many small tensors into one flat tensor, with one kernel."""
    flat = _flatten_dense_tensors(tensors)
    # For a single tensor, flattening returns a view and not a copy.
    return flat.clone() if len(tensors) == 1 else flat


class _AttachOutputs(torch.autograd.Function):
    """Joins the outputs of a compiled call to the script's autograd graph."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, inputs: Sequence[Any], outputs: list[Any], *_trained_inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[inputs[index] for index in call.graph.saved_indices])
        return tuple(outputs[index] for index in call.output_indices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # The three Nones are for the arguments `call`, `inputs` and `outputs`.
        return None, None, None, *ctx.call.backward(ctx, gradients)


# The calls of CUDA graphs that still await their backward pass. The set is global because PyTorch
# keeps one memory pool for the CUDA graphs of all models.
_OPEN_CALLS: weakref.WeakSet[_Call] = weakref.WeakSet()


def before_cuda_graph_call() -> None:
    """Tells PyTorch that it may reuse the memory of the CUDA graphs, if no call still needs it.

    Without this explicit mark, PyTorch would assume that any backward pass ends the step.
    """
    if len(_OPEN_CALLS) > MAX_OPEN_CALLS:
        raise RuntimeError("the script calls its model many times before a backward pass")
    if not _OPEN_CALLS:
        torch.compiler.cudagraph_mark_step_begin()


def release_cuda_graphs() -> None:
    """Frees the memory of all CUDA graphs, unless a backward pass still needs it.

    The CUDA graphs of any other models then fail at their next call, and are turned off.
    """
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    gc.collect()  # A failed pass leaves its calls in reference cycles.
    if not _OPEN_CALLS:
        reset_cudagraph_trees()


def describe_error(error: Exception) -> str:
    """Returns the reason to report for a change that has raised this error."""
    if faults.is_out_of_memory(error):
        return OUT_OF_MEMORY
    return f"it raised {faults.one_line(error)}"
