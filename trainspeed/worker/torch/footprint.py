"""Follows a step on the meta device as a GPU would run it, to see what it reads, writes and holds."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainspeed.accelerate.checkpointing import checkpoint_blocks
from trainspeed.errors import InputError
from trainspeed.protocol import Counts, FindFootprint, Footprint
from trainspeed.worker.torch import batches
from trainspeed.worker.torch.counting import Trial
from trainspeed.worker.torch.model_file import ModelFile
from trainspeed.worker.torch.shapes_only import CPU, META, Fused, shapes_only, tensors_in

# Few weights have a dimension that this divides, so activations can be told from gradients by their shapes.
SAMPLES_ON_META, SAMPLES_FOR_REAL = 5, 2
# CUDA's autocast does not act on other devices, so its main rules are repeated here.
IN_16_BITS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "lstm", "gru"}
IN_16_BITS |= {f"conv{kind}{count}d" for kind in ("", "_transpose") for count in (1, 2, 3)}
IN_16_BITS |= {"multi_head_attention_forward", "scaled_dot_product_attention"}
IN_32_BITS = {"layer_norm", "group_norm", "softmax", "log_softmax", "cross_entropy", "pow", "__pow__", "exp", "sum"}
# What a fused kernel stands for costs about so many passes over its result.
FUSED_PASSES = 4
AUTOCAST_SHARE = 0.6


def _attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """A fused kernel keeps its result too, but never the scores."""
    result = Fused.apply(query, key, value)
    return _Kept.apply(
        result if query.shape[-1] == value.shape[-1] else result[..., :1].repeat(1, 1, 1, value.shape[-1])
    )


class _Kept(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        context.save_for_backward(tensor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class _LikeCuda(TorchFunctionMode):
    def __init__(self, autocast: bool, on_meta: bool) -> None:
        super().__init__()
        self.autocast, self.on_meta = autocast, on_meta

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.autocast and (name in IN_16_BITS or name in IN_32_BITS):
            dtype, casts = torch.bfloat16 if name in IN_16_BITS else torch.float32, dict[int, Tensor]()

            def cast(tensor: Tensor) -> Tensor:  # Attention checks whether its three inputs are one tensor.
                if tensor.is_floating_point() and id(tensor) not in casts:
                    casts[id(tensor)] = tensor.to(dtype)
                return casts.get(id(tensor), tensor)

            args, kwargs = batches.mapped((tuple(args), kwargs), cast)
        if self.on_meta and name == "scaled_dot_product_attention":
            return _attention(*args, **kwargs)
        if self.on_meta and name == "rms_norm":
            return Fused.apply(args[0], kwargs.get("weight"))
        if name == "dropout" and func is functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


@contextlib.contextmanager
def _fused_inner_attention() -> Iterator[None]:
    """nn.MultiheadAttention calls it from inside a function that the mode has already handled."""
    plain = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = lambda *a, **k: _attention(*_in_one_type(a[:3]), **k)  # type: ignore[assignment]
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = plain


def _in_one_type(parts: Any) -> list[Tensor]:
    return [part.to(parts[-1].dtype) for part in parts]


class _Memory(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weight_shapes = {tuple(sorted(weight.shape)) for weight in model.parameters()}
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
        # By whether the bytes grow with the batch.
        self._alive, self.at_peak = {True: 0, False: 0}, {True: 0, False: 0}
        self.traffic, self.operations = 0, 0

    def _grows(self, tensor: Tensor) -> bool:
        return tuple(sorted(tensor.shape)) not in self._weight_shapes

    def _add(self, grows: bool, size: int) -> None:
        self._alive[grows] += size
        if self._alive[True] > self.at_peak[True]:
            self.at_peak = dict(self._alive)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = ([t for t in tensors_in(part) if t.layout == torch.strided] for part in (args, result))
        for tensor in made:
            if (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._add(self._grows(tensor), storage.nbytes())
                weakref.finalize(storage, self._add, self._grows(tensor), -storage.nbytes())
        name = func.overloadpacket.__name__
        if not (func.is_view or name in ("_unsafe_view", "empty")):
            touched = made * FUSED_PASSES if name == "empty_like" else [*given, *made]
            self.traffic += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in touched if self._grows(t))
            self.operations += 1
        return result


def _followed(request: FindFootprint, counts: Counts, device: torch.device, samples: int) -> Footprint:
    trial = Trial(ModelFile(request.inspect.model), request.inspect, counts.input_size, device, samples)
    if any(map(nn.parameter.is_lazy, trial.model.parameters())):  # They take their shapes from a first pass.
        trial.forward()
    if request.checkpointing:
        checkpoint_blocks(trial.model)
    found = followed(trial.model, trial.forward, counts, request.autocast, device, samples)
    return found if trial.trains else replace(found, trained_bytes=0)


def followed(
    model: nn.Module, forward: Callable[[], Any], counts: Counts, autocast: bool, device: torch.device, samples: int
) -> Footprint:
    """`forward` returns the loss of so many samples."""
    with contextlib.ExitStack() as stack:
        memory = stack.enter_context(_Memory(model))
        if device == META:
            stack.enter_context(_fused_inner_attention())
        stack.enter_context(_LikeCuda(autocast, device == META))
        loss = forward()
        if isinstance(loss, Tensor) and loss.requires_grad:
            # Called directly, as `backward()` would leave the mode, which blocks that run again still need.
            engine: Any = torch.autograd.Variable._execution_engine
            engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)
    weights, flops = list(model.parameters()), counts.flops_per_sample or 0
    return Footprint(
        **{
            f"{kind}_flops": round(flops * counts.shares.get(kind, 0))
            for kind in ("product", "convolution", "depthwise")
        },
        traffic_bytes=memory.traffic // samples,
        held_bytes=memory.at_peak[True] // samples,
        held_once_bytes=memory.at_peak[False],
        weight_bytes=sum(tensor.nbytes for tensor in (*weights, *model.buffers())),
        trained_bytes=sum(weight.nbytes for weight in weights if weight.requires_grad),
        operations=memory.operations,
    )


def find_footprint(request: FindFootprint, counts: Counts) -> Footprint:
    name = request.inspect.model.name
    if counts.macs is None:
        raise InputError(f"There is no estimate for {name}, as counting failed: {counts.why_uncounted}.")
    with contextlib.suppress(Exception), shapes_only():
        return _followed(request, counts, META, counts.only_batch or SAMPLES_ON_META)
    # Its shapes depend on its data. Most CPUs take very long over 16 bits, so their usual saving is assumed.
    plain = _followed(replace(request, autocast=False), counts, CPU, counts.only_batch or SAMPLES_FOR_REAL)
    share = AUTOCAST_SHARE if request.autocast else 1
    return replace(plain, traffic_bytes=round(share * plain.traffic_bytes), held_bytes=round(share * plain.held_bytes))
