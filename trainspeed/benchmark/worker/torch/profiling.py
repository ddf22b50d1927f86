"""Finds out where a step's time goes. All of this runs after the timed blocks."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from trainspeed.benchmark.protocol import Profiled
from trainspeed.benchmark.worker.torch.trainer import Trainer

# A kernel is of the first kind whose pattern matches its name. Inductor names a kernel after all
# the operators that it fuses, so its kernels have to come first.
KERNEL_KINDS = {
    "compiled (fused)": r"^triton_|^cpp_fused|CompiledFunction|Compiled Region",
    "communication": r"nccl|gloo|c10d",
    "attention": r"flash|fmha|sdpa|attention|dot_do_o|convert_dq",
    "copy and layout": (
        r"memcpy|memset|copy|nchwtonhwc|nhwctonchw|addpadding|transpose|catarray|fill"
    ),
    "normalisation": r"batch_?norm|layer_?norm|group_?norm|bn_fw|bn_bw|gammabeta",
    "convolution": r"conv|fprop|dgrad|wgrad|winograd|fft",
    "matrix product": r"gemm|gemv|nvjet|cutlass|cublas|^_matmul_with_|::(add|b)?mm$",
    "optimizer": r"multi_tensor|foreach|fused_(sgd|adam)|Optimizer",
    "pooling": r"pool",
    "reduction": r"reduce|softmax|::sum|::mean|nll_loss|_losses",
    "elementwise": (
        r"elementwise|^_activate|^_unpack|::(add|mul|div|clamp_min|threshold_backward|"
        r"relu|gelu|silu)"
    ),
}
TOP_KERNELS_PER_KIND = 3
MAX_KERNEL_NAME_LENGTH = 120
# An annotation has a "#" within this many characters, as in "Optimizer.step#SGD.step". A C++
# kernel's name can have one further on.
ANNOTATION_PREFIX_LENGTH = 40
MICROSECONDS_PER_SECOND = 1e6


def kernel_kind(name: str) -> str:
    """Returns the kind of a kernel or operator with this name."""
    for kind, pattern in KERNEL_KINDS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return kind
    return "other"


def _cpu_operator_kind(event: Any) -> str:
    """Returns an operator's kind. On a CPU, an optimizer consists of ordinary operators."""
    parent = event.cpu_parent
    while parent:
        if parent.name.startswith("Optimizer."):
            return "optimizer"
        parent = parent.cpu_parent
    return kernel_kind(event.name)


def union_length(spans: Iterable[tuple[float, float]]) -> float:
    """Returns the length of the union of (start, end) spans, which may overlap."""
    total = 0.0
    latest_end = float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, latest_end))
        latest_end = max(latest_end, end)
    return total


def _record_steps(trainer: Trainer, steps: int, activities: list[ProfilerActivity]) -> Any:
    with torch.profiler.profile(activities=activities) as recording:
        for _ in range(steps):
            trainer.step.run()
        trainer.synchronize()
    return recording


def _is_annotation(event: Any) -> bool:
    if getattr(event, "is_user_annotation", False):
        return True
    return "#" in event.name[:ANNOTATION_PREFIX_LENGTH]


def _kernel_events(recording: Any) -> list[Any]:
    """Returns the device's events, but not annotations, which span the gaps between kernels."""
    return [
        event
        for event in recording.events()
        if event.device_type != DeviceType.CPU and not _is_annotation(event)
    ]


def _busy_seconds(kernels: list[Any], steps: int) -> float | None:
    # Kernels on different streams overlap, so their times cannot simply be added.
    microseconds = union_length(
        (kernel.time_range.start, kernel.time_range.end) for kernel in kernels
    )
    if not microseconds:
        return None
    return microseconds / MICROSECONDS_PER_SECOND / steps


def busy_seconds_per_step(trainer: Trainer, steps: int) -> float | None:
    """Returns the time per step in which any kernel runs, or None if no kernel was recorded."""
    recording = _record_steps(trainer, steps, [ProfilerActivity.CUDA])
    return _busy_seconds(_kernel_events(recording), steps)


def _synchronized_time(trainer: Trainer) -> float:
    trainer.synchronize()
    return time.perf_counter()


def _time_phases_once(trainer: Trainer) -> list[float]:
    """Returns the seconds of [forward, backward, update], or of [forward] outside training."""
    step = trainer.step
    started = _synchronized_time(trainer)
    if not step.has_phases:
        step.run()
        return [_synchronized_time(trainer) - started]

    # With gradient accumulation, a step has several backward passes.
    backward_times = []

    def timed_backward_pass(loss: Tensor) -> None:
        backward_started = _synchronized_time(trainer)
        step.backward_pass(loss)
        backward_times.append(_synchronized_time(trainer) - backward_started)

    step.compute_gradients(timed_backward_pass)
    update_started = _synchronized_time(trainer)
    step.update()
    update_s = _synchronized_time(trainer) - update_started
    backward_s = sum(backward_times)
    forward_s = update_started - started - backward_s
    return [forward_s, backward_s, update_s]


def _median_phase_seconds(trainer: Trainer, steps: int) -> list[float]:
    """Returns the median seconds of the forward pass, and in training of the backward and update.

    The step runs without its CUDA graph and synchronizes after each phase, so the sum may exceed
    the step time.
    """
    # If `run` replays a CUDA graph, replacing it drops the last reference to the graph, and so
    # frees the graph's memory.
    trainer.step.run = trainer.step.uncaptured
    # The first step is a warm-up.
    _time_phases_once(trainer)
    times_by_step = [_time_phases_once(trainer) for _ in range(steps)]
    return [median(phase_times) for phase_times in zip(*times_by_step, strict=True)]


def _time_by_kind(recording: Any, kernels: list[Any], steps: int) -> list[dict[str, Any]]:
    """Returns each kind's seconds per step and its slowest kernels, with the slowest kind first.

    If the device recorded no kernels, the CPU's operators take their place.
    """
    seconds_by_kind: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for event in kernels or recording.events():
        if kernels:
            kind = kernel_kind(event.name)
            microseconds = event.time_range.elapsed_us()
        else:
            kind = _cpu_operator_kind(event)
            microseconds = event.self_cpu_time_total
        seconds = microseconds / MICROSECONDS_PER_SECOND / steps
        seconds_by_kind[kind][event.name[:MAX_KERNEL_NAME_LENGTH]] += seconds

    rows: list[dict[str, Any]] = []
    for kind, seconds_by_name in seconds_by_kind.items():
        slowest_first = sorted(seconds_by_name, key=seconds_by_name.__getitem__, reverse=True)
        top = [[name, seconds_by_name[name]] for name in slowest_first[:TOP_KERNELS_PER_KIND]]
        rows.append({"kind": kind, "seconds": sum(seconds_by_name.values()), "top": top})
    return sorted(rows, key=lambda row: row["seconds"], reverse=True)


def _save_trace(recording: Any, trace_file: str) -> str | None:
    """Writes a Chrome trace if its folder is writable, and returns the file's name if it exists."""
    if os.access(os.path.dirname(trace_file), os.W_OK):
        recording.export_chrome_trace(trace_file)
    return os.path.basename(trace_file) if os.path.exists(trace_file) else None


def profile(trainer: Trainer, steps: int, trace_file: str | None) -> Profiled:
    """Profiles some steps, and returns their time by kind of kernel and by phase."""
    device_activity = getattr(ProfilerActivity, trainer.device.type.upper(), ProfilerActivity.CPU)
    recording = _record_steps(trainer, steps, list({ProfilerActivity.CPU, device_activity}))
    kernels = _kernel_events(recording)
    details = {
        "kinds": _time_by_kind(recording, kernels, steps),
        "trace": _save_trace(recording, trace_file) if trace_file else None,
    }
    # A model file's own `train_step` cannot be split into phases.
    has_own_train_step = trainer.step.workload.trains and not trainer.step.has_phases
    phase_seconds = [] if has_own_train_step else _median_phase_seconds(trainer, steps)
    # The phases fill `forward_s` and the two fields after it.
    return Profiled(_busy_seconds(kernels, steps), details, *phase_seconds)
