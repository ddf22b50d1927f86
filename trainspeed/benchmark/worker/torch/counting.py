"""Counts a model's parameters and FLOPs, and rejects an input size that the model cannot take."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainspeed.benchmark.protocol import Inspect
from trainspeed.benchmark.worker import faults
from trainspeed.benchmark.worker.torch import batches, flop_counter, switches
from trainspeed.benchmark.worker.torch.inspected_model import InspectedModel
from trainspeed.benchmark.worker.torch.model_file import ModelFile
from trainspeed.benchmark.worker.torch.shapes_only import META, shapes_only
from trainspeed.core.counts import Counts
from trainspeed.core.errors import InputError
from trainspeed.core.precisions import FP8

# If a model rejects its input size, these sizes and the nearest multiples of these strides are
# tried, so that the error can name a size that works.
COMMON_SIZES = (32, 64, 96, 128, 224, 299, 512)
COMMON_STRIDES = (14, 16, 32, 224)


class _Arithmetic(NamedTuple):
    """The multiply-adds and FLOPs of one sample."""

    forward_macs: int
    step_flops: int
    unknown_operations: list[str]


def _count_arithmetic(inspected: InspectedModel) -> _Arithmetic:
    # The multiply-adds leave out the loss, unless a hook of the model file computes it.
    macs_before_loss: list[int] = []
    with flop_counter.counting_flops() as counter:
        loss = inspected.forward(after_model=lambda: macs_before_loss.append(counter.macs()))
        # Only the registry's models have a size in their reference. Their loss depends on all that
        # they compute, so their backward pass can be counted without taking the time to run it.
        is_registry_model = bool(inspected.file.ref.size)
        # The operands of an fp8 matmul do not show whether its input needs a gradient.
        if is_registry_model and inspected.file.ref.weight_dtype != FP8.name:
            counter.assume_backward_pass()
        elif isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
    forward_macs = macs_before_loss[0] if macs_before_loss else counter.macs(with_backward=False)
    return _Arithmetic(
        forward_macs=forward_macs // inspected.batch_size,
        step_flops=counter.flops() // inspected.batch_size,
        unknown_operations=sorted(counter.unknown_operations),
    )


def _count_macs_with_thop(inspected: InspectedModel) -> int | None:
    """Returns the multiply-adds of one sample according to thop, as a second opinion."""
    inputs, _ = inspected.copy_batch()

    # thop can pass only positional arguments to a model, so this wrapper passes the inputs itself.
    class ModelWithInputs(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = inspected.model

        def forward(self) -> Any:
            return batches.call(self.model, inputs)

    # Another interpreter may not have thop, and thop fails on many valid models.
    with contextlib.suppress(Exception):
        import thop

        macs = thop.profile(ModelWithInputs(), (), verbose=False)[0]
        return round(macs) // inspected.batch_size
    return None


def _is_input_error_or_oom(error: BaseException) -> bool:
    return isinstance(error, InputError) or faults.is_out_of_memory(error)


def _succeeds(count: Callable[[int], Counts], size: int) -> bool:
    try:
        count(size)
    except (Exception, SystemExit):
        return False
    return True


class _Inspector:
    """Counts one model, on the meta device if the model runs there and otherwise on a real one.

    The meta device needs no memory and little time. `real_device` opens a real device on demand.
    """

    def __init__(
        self, file: ModelFile, request: Inspect, real_device: Callable[[], torch.device]
    ) -> None:
        self._file = file
        self._request = request
        self._real_device = real_device
        size = request.input_size or file.default_size
        self.fixed_batch_size = file.fixed_batch_size(request.batch_size, size, request.num_classes)

    def count_or_describe(self, size: int) -> Counts:
        """Returns the counts, without MACs and FLOPs if the model runs but cannot be counted."""
        try:
            return self.count(size)
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError):
                raise
            # If a built-in model can be counted at its default size, then `size` is at fault.
            if self._runs_on_meta and not self._file.is_user_file:
                raise
            failure = error
            # The traceback's frames would keep the model's memory allocated.
            traceback.clear_frames(error.__traceback__)

        # The model may work only at the batch size that was asked for.
        batch_size = self.fixed_batch_size or self._request.batch_size
        if not faults.is_out_of_memory(failure):
            with contextlib.suppress(Exception, SystemExit):
                return self._count_on_real_device(size, batch_size)
        counts = self._describe_without_counting(size, batch_size)
        return replace(counts, why_uncounted=self._file.explain(failure))

    def count(self, size: int) -> Counts:
        """Counts with the smallest batch that works."""
        try:
            return self._count_on_meta(size)
        except (Exception, SystemExit) as error:
            # If the model runs on the meta device at its default size, then `size` is at fault.
            if isinstance(error, InputError) or self._runs_on_meta:
                raise
        try:
            return self._count_on_real_device(size, batch_size=1)
        except Exception as error:
            if _is_input_error_or_oom(error):
                raise
        # The model may squeeze away a batch dimension of one.
        return self._count_on_real_device(size, batch_size=2)

    @cached_property
    def _runs_on_meta(self) -> bool:
        return _succeeds(self._count_on_meta, self._file.default_size)

    def _count_on_meta(self, size: int) -> Counts:
        with shapes_only():
            return self._count_on(META, self._file, size, self.fixed_batch_size or 1)

    def _count_on_real_device(self, size: int, batch_size: int) -> Counts:
        # The file is loaded again, because it may have kept meta tensors.
        file = ModelFile(self._file.ref)
        return self._count_on(self._real_device(), file, size, self.fixed_batch_size or batch_size)

    def _count_on(
        self, device: torch.device, file: ModelFile, size: int, batch_size: int
    ) -> Counts:
        # A mask that is built on the meta device has no values, so it can be recognized only if a
        # counter sees it being made.
        with flop_counter.FlopCounter() if device == META else contextlib.nullcontext():
            inspected = InspectedModel(file, self._request, size, device, batch_size)
        inspected.watch_layers()
        with flop_counter.unfused_kernels(inspected.model):
            arithmetic = _count_arithmetic(inspected)
            counts = self._describe(inspected)
            macs_thop = _count_macs_with_thop(inspected)
        return replace(
            counts,
            macs=arithmetic.forward_macs,
            macs_thop=macs_thop,
            flops_per_sample=arithmetic.step_flops,
            unknown_operations=arithmetic.unknown_operations,
        )

    def _describe_without_counting(self, size: int, batch_size: int) -> Counts:
        file = ModelFile(self._file.ref)
        inspected = InspectedModel(file, self._request, size, self._real_device(), batch_size)
        try:
            inspected.forward()
        except Exception as error:
            # Running out of memory here decides nothing, as the run's own recipe may need less.
            if not faults.is_out_of_memory(error):
                raise
        return self._describe(inspected)

    def _describe(self, inspected: InspectedModel) -> Counts:
        # The rewrites would refuse any layer that still has a hook.
        inspected.remove_hooks()
        counts = inspected.describe()
        if not self._request.with_acceleration:
            return counts
        return replace(
            counts,
            idle_switches=switches.idle_switches(inspected.model),
            compiled_form=switches.compiled_form(inspected.model),
        )


def _alternative_sizes(size: int, default_size: int) -> list[int]:
    """Returns the input sizes to try in place of `size`, nearest first."""
    sizes = {default_size, *COMMON_SIZES}
    for stride in COMMON_STRIDES:
        multiple_below = size // stride * stride
        sizes |= {multiple_below, multiple_below + stride}
    return sorted(sizes - {0, size}, key=lambda other: (abs(other - size), other))


def inspect(file: ModelFile, request: Inspect, real_device: Callable[[], torch.device]) -> Counts:
    """Returns a model's counts. Raises InputError if the model fails on its first batch."""
    size = request.input_size or file.default_size
    inspector = _Inspector(file, request, real_device)
    try:
        return replace(
            inspector.count_or_describe(size), fixed_batch_size=inspector.fixed_batch_size
        )
    except (Exception, SystemExit) as error:
        if _is_input_error_or_oom(error):
            raise
        name = file.ref.name
        cause = file.explain(error)
        for other_size in _alternative_sizes(size, file.default_size):
            if _succeeds(inspector.count, other_size):
                raise InputError(
                    f"{name} cannot take size {size}; -s {other_size} works. ({cause})"
                ) from error
        remedy = "Fix the model" if file.is_user_file else "Check its options"
        raise InputError(
            f"{name} fails on its first batch: {cause}. {remedy}; --debug shows the traceback."
        ) from error
