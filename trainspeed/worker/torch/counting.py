"""Count a model's parameters and multiply-adds, and refuse a shape that it cannot take."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from trainspeed.errors import InputError
from trainspeed.protocol import Counts, Inspect, Setup
from trainspeed.worker import faults
from trainspeed.worker.torch import switches
from trainspeed.worker.torch.model_file import ModelFile, call

META = torch.device("meta")


class _ShapesOnly(TorchFunctionMode):
    """Skips weight initialisation and BatchNorm, which have no multiply-adds but take most of the time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        if func is nn.functional.batch_norm and args[1] is not None and args[0].shape[1] == len(args[1]):
            return torch.empty_like(args[0])
        result = func(*args, **kwargs)
        # A real convolution refuses this; older meta kernels do not.
        if func is torch.conv2d and not result.numel():
            raise RuntimeError("the input of a convolution is smaller than its kernel")
        return result


@contextlib.contextmanager
def _visible_arithmetic() -> Iterator[None]:
    """Turns off the fused attention and recurrent kernels, which the counter does not see into."""
    torch.backends.mha.set_fastpath_enabled(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.mkldnn.flags(enabled=False),
            torch.backends.cudnn.flags(enabled=False),
            torch.no_grad(),
        ):
            yield


def _thop_macs(model: nn.Module, inputs: Any) -> int | None:
    class Caller(nn.Module):  # thop passes positional arguments only
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self) -> Any:
            return call(self.model, inputs)

    # thop is a second opinion: another interpreter may lack it, and it fails on many a valid model.
    with contextlib.suppress(Exception):
        import thop

        return round(thop.profile(Caller(), (), verbose=False)[0])
    return None


def _count(file: ModelFile, request: Inspect, size: int, device: torch.device, samples: int) -> Counts:
    model = file.build(size, request.num_classes, device).train(request.mode != "infer")
    inputs, target = file.batch(samples, size, request.num_classes, device)
    values_per_channel: list[int] = []
    for module in model.modules():
        if isinstance(module, _BatchNorm) and module.training:
            module.eval()  # so that one sample can pass
            module.register_forward_pre_hook(
                lambda _, args: values_per_channel.append(args[0].numel() // args[0].shape[1])
            )
    with _visible_arithmetic():
        with FlopCounterMode(display=False) as counter:
            output = call(model, inputs)
        if request.mode == "train":
            file.loss(output, target)
        batch_norm_needs_two = samples in values_per_channel
        macs_thop = _thop_macs(model, inputs)
    return Counts(
        size,
        params=sum(parameter.numel() for parameter in model.parameters()),
        macs=counter.get_total_flops() // 2 // samples,
        min_batch=2 if batch_norm_needs_two else samples,
        macs_thop=macs_thop and macs_thop // samples,
        has_classes=file.has_classes,
        unit=file.unit,
        size_means=file.size_means,
        has_own_optimizer=file.make_optimizer is not None,
        idle_switches=switches.idle(model),
        setup=Setup(_optimizer_name(file, model)),
    )


def _optimizer_name(file: ModelFile, model: nn.Module) -> str | None:
    if not file.make_optimizer:
        return file.default_optimizer
    with contextlib.suppress(Exception):  # It may want real tensors. If it is broken, the run will say so.
        return type(file.make_optimizer([p for p in model.parameters() if p.requires_grad])).__name__.lower()
    return None


def _nearby_sizes(size: int, default: int) -> list[int]:
    """Nearest first: the multiples of common strides around the size, and usual sizes."""
    sizes = {default, 32, 64, 96, 128, 224, 299}
    for stride in (14, 16, 32, 224):
        sizes |= {size // stride * stride, (size // stride + 1) * stride}
    return sorted(sizes - {0, size}, key=lambda other: (abs(other - size), other))


class _Counter:
    """Counts on the meta device, which needs no memory or time, unless the model cannot run there."""

    def __init__(self, file: ModelFile, request: Inspect, real_device: Callable[[], torch.device]) -> None:
        self.file, self.request, self.real_device = file, request, real_device

    @cached_property
    def _trusts_meta(self) -> bool:
        """Whether a failure on the meta device is the size's fault."""
        return _passes(self._on_meta, self.file.default_size)

    def _on_meta(self, size: int) -> Counts:
        with _ShapesOnly():
            return _count(self.file, self.request, size, META, 1)

    def __call__(self, size: int) -> Counts:
        try:
            return self._on_meta(size)
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) or self._trusts_meta:
                raise
        file = ModelFile(self.file.ref)  # afresh, as the file may have kept meta tensors
        try:
            return _count(file, self.request, size, self.real_device(), 1)
        except Exception as error:
            if isinstance(error, InputError) or faults.is_out_of_memory(error):
                raise
        return _count(file, self.request, size, self.real_device(), 2)  # It may squeeze one sample away.


def _passes(function: Callable[..., object], *arguments: Any) -> bool:
    try:
        function(*arguments)
    except (Exception, SystemExit):
        return False
    return True


def inspect(file: ModelFile, request: Inspect, real_device: Callable[[], torch.device]) -> Counts:
    """The input size, the counts for one sample, and the smallest batch that the model takes."""
    size = request.input_size or file.default_size
    count = _Counter(file, request, real_device)
    try:
        return count(size)
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) or faults.is_out_of_memory(error):
            raise
        name, cause = file.ref.name, file.explain(error)
        for other in _nearby_sizes(size, file.default_size):
            if _passes(count, other):
                raise InputError(f"{name} cannot take size {size}; -s {other} works. ({cause})") from error
        raise InputError(
            f"{name} fails on its first batch: {cause}. Fix the model; --debug shows the traceback."
        ) from error
