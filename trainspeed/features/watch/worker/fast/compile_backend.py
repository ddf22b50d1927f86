"""A `torch.compile` backend that compiles only graphs that a script cannot tell from eager code.

It uses Inductor, and wraps each graph so that `graph_calls` can run it again eagerly.
"""

from __future__ import annotations

import copy
import functools
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from trainspeed.accelerate import torch_private
from trainspeed.features.watch.messages import DEPENDENT_OUTPUTS
from trainspeed.features.watch.worker.fast.graph_calls import (
    CompiledGraph,
    OnFailure,
    describe_error,
    needs_gradient,
)

CUSTOM_FUNCTION = (
    "the model uses a torch.autograd.Function, whose second derivative would be lost by compiling"
)


class Backend:
    """Compiles the graphs of one model. A graph that it declines to compile runs eagerly."""

    def __init__(self, may_compile: Callable[[int], bool], on_failure: OnFailure) -> None:
        # This takes the number of operations in a graph, and says if there is time to compile it.
        self._may_compile = may_compile
        self._on_failure = on_failure
        # This is false while a loss that the script computes after the model's call is compiled.
        # An error there would reach the script.
        self.is_in_pass = False
        self.graphs_seen = 0
        self.graphs_compiled = 0
        self._graphs: weakref.WeakSet[CompiledGraph] = weakref.WeakSet()
        self.ran_out_of_time = False
        self.why_uncompiled: str | None = None

    def __call__(
        self, graph: GraphModule, example_inputs: list[Any], options: Any = None
    ) -> Callable[..., Any]:
        self.graphs_seen += 1
        if not self._accepts(graph):
            return _with_eager_checkpoints(graph).forward

        _make_cpp_builds_atomic()
        # The compiler's passes change the original.
        eager = _with_eager_checkpoints(copy.deepcopy(graph))
        is_checkpoint = _is_one_checkpoint(graph)
        # By default, Inductor draws different random numbers than eager code does, and skips the
        # rounding to 16 bits between fused operations. A training call would then disagree with
        # the same call under `no_grad`.
        options = {**(options or {}), "fallback_random": True, "emulate_precision_casts": True}
        # The backward pass is compiled at once, because only an error in the forward pass can be
        # recovered from. Donated buffers would make `retain_graph=True` raise.
        try:
            with autograd_config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False):
                compiled: Any = torch._inductor.compile(graph, example_inputs, options)
        except Exception as error:
            if self.is_in_pass:
                raise
            self._on_failure("compile", describe_error(error))
            return eager.forward
        self.graphs_compiled += 1
        is_cuda_graph = bool(options.get("triton.cudagraphs"))
        compiled_graph = CompiledGraph(
            compiled,
            eager,
            self._on_failure,
            is_cuda_graph=is_cuda_graph,
            is_checkpoint=is_checkpoint,
        )
        self._graphs.add(compiled_graph)
        return compiled_graph.run

    def _accepts(self, graph: GraphModule) -> bool:
        """Returns whether the graph is safe to compile, and whether there is time for that."""
        if _has_custom_function(graph):
            self._on_failure("compile", CUSTOM_FUNCTION)
            return False
        for module in _graph_modules(graph):
            if reason := _why_unsafe_to_compile(module):
                self.why_uncompiled = reason
                return False
        operations = sum(node.op.startswith("call") for node in _all_nodes(graph))
        self.ran_out_of_time = self.ran_out_of_time or not self._may_compile(operations)
        return not self.ran_out_of_time

    @property
    def has_recomputed_graph(self) -> bool:
        return any(graph.is_recomputed for graph in self._graphs)


def _graph_modules(graph: GraphModule) -> list[GraphModule]:
    """Returns the graph and its subgraphs, such as that of a checkpoint."""
    return [module for module in graph.modules() if isinstance(module, GraphModule)]


def _all_nodes(graph: GraphModule) -> list[Node]:
    return [node for module in _graph_modules(graph) for node in module.graph.nodes]


def _is_one_checkpoint(graph: GraphModule) -> bool:
    """Returns whether the graph calls a checkpoint, and computes no tensor outside of it."""
    calls = [
        node
        for node in graph.graph.nodes
        if node.op.startswith("call") and node.target is not operator.getitem
    ]
    return len(calls) == 1 and torch_private.is_checkpoint(calls[0])


def _eager_checkpoint(subgraph: GraphModule, *inputs: Any) -> Any:
    return checkpoint(subgraph.forward, *inputs, use_reentrant=False)


def _with_eager_checkpoints(graph: GraphModule) -> GraphModule:
    """Makes a graph's checkpoints work without the compiler, in place, and returns the graph.

    Dynamo's checkpoint operator only marks a subgraph for the compiler. Run eagerly in torch
    2.14, it recomputes with different random numbers.
    """
    for module in _graph_modules(graph):
        for node in filter(torch_private.is_checkpoint, module.graph.nodes):
            node.target = _eager_checkpoint
            node.kwargs = {}
            module.recompile()
    return graph


def _has_custom_function(graph: GraphModule) -> bool:
    """Returns whether a graph calls a `torch.autograd.Function`.

    Dynamo traces such a function's backward pass with gradients off, so even the uncompiled graph
    has lost its second derivative.
    """
    return any("autograd_function_apply" in str(node.target) for node in _all_nodes(graph))


def _why_unsafe_to_compile(graph: GraphModule) -> str | None:
    """Returns how the script could tell the compiled graph from the eager one, if it could."""
    nodes = list(graph.graph.nodes)
    tensors = [
        node for node in nodes if torch_private.is_plain_value(torch_private.fake_value(node))
    ]
    inputs = [node for node in tensors if node.op == "placeholder"]
    output_node = nodes[-1]
    returned = output_node.all_input_nodes
    outputs = [node for node in returned if needs_gradient(torch_private.fake_value(node))]
    if any(weight.requires_grad for weight in graph.parameters()):
        return "the compiler did not treat the model's weights as inputs"
    if _changes_input_in_place(tensors, inputs):
        return "the model changes a buffer, a weight or an input in place"
    if _has_dependent_outputs(nodes, outputs):
        return DEPENDENT_OUTPUTS
    if _has_aliased_output(inputs, outputs):
        return "an output of the model shares its memory with another tensor"
    return None


def _changes_input_in_place(tensors: list[Node], inputs: list[Node]) -> bool:
    """Returns whether the graph writes to one of its inputs, other than an integer counter.

    The compiled backward pass may read such an input again, and would find its new values. Counters
    are harmless. So are the statistics of a BatchNorm, whose update does not show in the graph.
    """
    # A tensor's version is above 0 once the tensor has been modified in place.
    written_storages = {
        _storage(node) for node in tensors if torch_private.version(torch_private.fake_value(node))
    }
    written_inputs = [node for node in inputs if _storage(node) in written_storages]
    return not all(_is_counter(torch_private.fake_value(node)) for node in written_inputs)


def _has_dependent_outputs(nodes: list[Node], outputs: list[Node]) -> bool:
    """Returns whether one output is computed from another.

    The script may take the gradient of the later output with respect to the earlier one, or put a
    hook on the earlier one. A compiled graph hides that dependency from autograd.
    """
    upstream: set[Node] = set()
    for node in reversed(nodes):
        if node in outputs or node in upstream:
            upstream.update(node.all_input_nodes)
    return not upstream.isdisjoint(outputs)


def _has_aliased_output(inputs: list[Node], outputs: list[Node]) -> bool:
    """Returns whether an output shares its memory with an input or with another output.

    If the script changed one of the two, autograd would not know that the other had changed.
    """
    output_storages = set(map(_storage, outputs))
    if len(output_storages) < len(outputs):
        return True
    return not output_storages.isdisjoint(map(_storage, inputs))


def _storage(node: Node) -> StorageWeakRef:
    return StorageWeakRef(torch_private.fake_value(node).untyped_storage())


def _is_counter(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and not tensor.is_floating_point()


@functools.cache
def _make_cpp_builds_atomic() -> None:
    """Patches Inductor to build C++ code under a temporary name, and to rename it when it is done.

    Inductor builds straight into its cache. If the job were killed meanwhile, the next job would
    load half a file.
    """
    from torch._inductor.cpp_builder import CppBuilder

    build_in_place = CppBuilder.build

    @functools.wraps(build_in_place)
    def build(builder: Any) -> None:
        target = builder.get_target_file_path()
        temporary = f"{target}.{os.getpid()}.partial"
        command = builder.get_command_line().replace(target, temporary)
        builder.get_command_line = lambda: command
        try:
            build_in_place(builder)
        finally:
            del builder.get_command_line
        if os.path.exists(temporary):
            os.replace(temporary, target)

    CppBuilder.build = build  # type: ignore[method-assign, assignment]
