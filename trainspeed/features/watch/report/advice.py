"""Advice on what to change in a watched script.

Each piece of advice rests on something that was observed, and names the line to change. Each has a
function here, which is listed in `PIECES` and yields nothing if the advice does not apply.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainspeed.core import host, units
from trainspeed.core.machine import Device
from trainspeed.core.optimizers import OPTIMIZERS
from trainspeed.core.precisions import BF16, FP16, PRECISIONS
from trainspeed.core.record import Run
from trainspeed.features.watch import fitting
from trainspeed.features.watch.messages import (
    NOT_FASTER,
    FastResult,
    Place,
    WatchedLoader,
    WatchedScript,
)
from trainspeed.features.watch.report import summary
from trainspeed.features.watch.reporter import WatchedTraining

# A cause gets advice if it takes at least this share of the time.
NOTABLE_SHARE = 0.03
# A loader's workers fill the CPU if together they use this share of its cores.
FULL_CPU_SHARE = 0.75
# A worker is mostly idle if it uses less than this share of one core.
IDLE_WORKER_SHARE = 0.5
MAX_WORKERS_PER_CORE = 8
# Receiving a batch from a worker takes at least this long, so workers slow a faster loader down.
WORKER_HANDOVER_S = 5e-4
# If the script's own slow lines take this share of a step, they explain why the host is the limit.
SLOW_LINES_SHARE = 0.25
# Any text has some padding, so less than this share gets no advice.
NOTABLE_PADDING_SHARE = 0.25
# This many recompilations are normal: one for a second shape, and one for an epoch's short batch.
USUAL_RECOMPILES = 2
NOTABLE_RECOMPILING_SHARE = 0.01
# If this share of the steps have an input of a new shape, then the host's memory may grow through
# no fault of the script. cuDNN and oneDNN keep a plan for each shape that they meet.
NEW_SHAPES_SHARE = 0.2


class Finding(NamedTuple):
    """What one of the functions below yields."""

    # This only orders the advice, and is not shown. It is roughly the share of the time that the
    # advice may save, or more than 1 for advice that must come first.
    priority: float
    text: str
    place: Place


class Advice(NamedTuple):
    """A finding, together with the name under which --json shows it."""

    priority: float
    name: str
    text: str
    place: Place

    def row(self) -> dict[str, str | None]:
        return {"name": self.name, "text": self.text, "place": self.place}


# The loader. `Run.speedup_if_fed` is the speedup that a loader that is never late would give.


def is_faster_than_workers(run: Run, loader: WatchedLoader) -> bool:
    """Returns whether the script loads a batch in less time than it could get one from a worker."""
    batch_wait_s = (run.data_wait_s or 0) / (run.accumulation or 1)
    return not loader.workers and batch_wait_s < WORKER_HANDOVER_S


def _more_workers(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    loader = watched.script.loader
    if not loader or not run.speedup_if_fed or run.limited_by != "data":
        return
    saved_share = 1 - 1 / run.speedup_if_fed
    if is_faster_than_workers(run, loader):
        text = (
            "Workers would not help, because each batch loads faster than a worker could deliver "
            "it. Use a larger batch, or take each batch from a tensor by indexing, without a "
            "DataLoader."
        )
        yield Finding(1 + saved_share, text, loader.place)
        return
    cores = watched.script.machine.host.cores or 1
    busy_share = watched.worker_load.busy_share()
    if loader.workers:
        # The workers set the pace, so their number must grow with the speed.
        needed_workers = loader.workers * run.speedup_if_fed
    else:
        # Loading and training alternate, so the speedup is (loading + training) / training. Enough
        # workers to keep up are loading / training, which is 1 less.
        needed_workers = run.speedup_if_fed - 1
    max_workers = cores
    if busy_share is not None:
        # Workers that are partly idle can share a core.
        max_workers = math.floor(cores / max(busy_share, 1 / MAX_WORKERS_PER_CORE))
    suggested_workers = min(math.ceil(needed_workers) + 1, max_workers)

    text = f"With num_workers={loader.workers} the loader cannot keep up."
    if busy_share is not None and busy_share * loader.workers >= FULL_CPU_SHARE * cores:
        text = (
            f"The loader's workers already keep {units.count(cores, 'core')} busy. "
            "Make samples cheaper to read and prepare."
        )
    elif busy_share is not None and busy_share < IDLE_WORKER_SHARE:
        text += (
            f" Its workers use the CPU only {busy_share:.0%} of the time, so the dataset probably "
            "waits for storage or a network. Make its __getitem__ wait less."
        )
        if suggested_workers > loader.workers:
            text += f" More workers can also help. {_suggest_workers(loader, suggested_workers)}"
    elif max_workers > loader.workers:
        text += f" {_suggest_workers(loader, suggested_workers)}"
    yield Finding(1 + saved_share, text, loader.place)


def _suggest_workers(loader: WatchedLoader, workers: int) -> str:
    """Suggests this many workers, unless their batches might overflow the shared memory."""
    if loader.workers_that_fit is None or loader.workers_that_fit >= workers:
        return f"Try num_workers={workers}."
    free = units.memory(loader.free_shared_bytes or 0)
    text = (
        f"/dev/shm has only {free} free, so {units.count(workers, 'worker')} could crash with a "
        f"bus error. {host.HOW_TO_ENLARGE_SHARED_MEMORY} before you use that many."
    )
    if loader.workers_that_fit > loader.workers:
        text += f" Until then, try num_workers={loader.workers_that_fit}."
    return text


def _persistent_workers(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    loader = watched.script.loader
    if not loader or not run.speedup_if_fed or not loader.workers or loader.is_persistent:
        return
    wall_s = run.details["wall_s"]
    share = wall_s["restarts"] / (sum(wall_s.values()) - wall_s["start-up"])
    if share >= NOTABLE_SHARE:
        text = (
            f"Starting workers for each epoch took {share:.0%} of the time. "
            "Add persistent_workers=True."
        )
        yield Finding(share, text, loader.place)


def _copies_to_gpu(place: str) -> bool:
    """Returns whether a line's text looks like a copy from the host to the GPU."""
    moves_tensor = re.search(r"\.(to|cuda)\(", place)
    reads_back = re.search(r"cpu|item\(|tolist", place)
    return bool(moves_tensor) and not reads_back


def _first_blocking_copy(script: WatchedScript) -> str | None:
    """Returns the first place at which the host waits for a copy to the GPU in every step."""
    return next((place for place in script.synchronizations if _copies_to_gpu(place)), None)


def _pin_memory(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    loader = watched.script.loader
    if not loader or not run.speedup_if_fed or loader.pins_memory:
        return
    if copy_place := _first_blocking_copy(watched.script):
        file_and_line = copy_place.split(": ")[0]
        text = (
            "The GPU is idle while batches are copied. "
            f"Add pin_memory=True here, and non_blocking=True at {file_and_line}."
        )
        yield Finding(priority=0.08, text=text, place=loader.place)
    elif run.device_type == "cuda":
        text = "Batches are not in pinned memory, so copying them is slow. Add pin_memory=True."
        yield Finding(priority=0.04, text=text, place=loader.place)


def _non_blocking(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    loader = watched.script.loader
    if not loader or not run.speedup_if_fed or not loader.pins_memory:
        return
    if copy_place := _first_blocking_copy(watched.script):
        text = "The host waits for this copy in every step. Add non_blocking=True."
        yield Finding(priority=0.05, text=text, place=copy_place)


# The step.


def _mixed_precision(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    half_precision = watched.script.machine.device.support.half
    if run.device_type == "cpu" or not half_precision or run.precision in (BF16.name, FP16.name):
        return
    precision = PRECISIONS[half_precision]
    autocast = f'torch.autocast("{run.device_type}", torch.{precision.autocast})'
    scaler = ", with a GradScaler" if precision.scales_loss else ""
    text = (
        "The script does not use mixed precision. "
        f"Run the forward pass and the loss, which come before this line, under {autocast}{scaler}."
    )
    priority = 0.01 if run.limited_by == "host" else 0.4
    yield Finding(priority, text, watched.script.places.get("backward"))


def _synchronizations(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    if run.device_type == "cpu":
        return
    text = (
        "The host waits for the GPU here in every step. "
        "Keep the value on the GPU, and read it less often."
    )
    # If the GPU's utilization is unknown, 90% is assumed. That affects only the advice's order.
    idle_share = 1 - (run.device_busy_share or 0.9)
    for place in watched.script.synchronizations:
        if not _copies_to_gpu(place):
            yield Finding(max(NOTABLE_SHARE, idle_share), text, place)


def _fused_optimizer(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    names = (run.optimizer or "").split("+")
    can_fuse = all(name in OPTIMIZERS and OPTIMIZERS[name].can_fuse for name in names)
    if can_fuse and not watched.script.is_fused and run.device_type == "cuda":
        priority = 0.1 if run.limited_by == "host" else 0.02
        text = "The optimizer is not fused. Add fused=True."
        yield Finding(priority, text, watched.script.places.get("optimizer"))


def _host_bound(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    if run.device_type == "cpu" or run.limited_by != "host":
        return
    if sum(line.share for line in summary.find_slow_lines(run, watched)) >= SLOW_LINES_SHARE:
        return
    remedy = "Try a larger batch"
    if not watched.script.is_compiled:
        remedy += ', or torch.compile(model, mode="reduce-overhead")'
    text = f"The GPU runs kernels faster than Python launches them. {remedy}."
    yield Finding(priority=0.3, text=text, place=None)


def _padding(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    share = run.details.get("padding_share", 0)
    if share >= NOTABLE_PADDING_SHARE:
        text = (
            f"Padding is {share:.0%} of what the model computes. Batch sequences of similar "
            f"length together, or pack them, for up to {units.ratio(1 / (1 - share))} the tokens/s."
        )
        yield Finding(share, text, _place_of_batch(watched.script))


def _place_of_batch(script: WatchedScript) -> Place:
    """Returns the line at which to change the batch: the loader's, or else the model's call."""
    if script.loader and script.loader.place:
        return script.loader.place
    return script.places.get("model")


# Slow calls inside the training loop.


def _timed_calls(watched: WatchedTraining, category: str) -> Iterator[tuple[Place, float]]:
    """Yields each place with calls of this category, and their share of the steady steps."""
    steady_s = sum(block.seconds for block in watched.timeline.steady_blocks())
    for (name, place), seconds in watched.timeline.spent.items():
        if name == category:
            yield place, seconds / steady_s


def _anomaly_detection(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    for place, share in _timed_calls(watched, "anomaly"):
        text = (
            f"Anomaly detection is on. Its stack traces alone take {share:.1%} of a step, "
            "and its checks for NaN take more. Turn it on only for debugging."
        )
        # The share covers only the stack traces, so it understates what the advice saves.
        yield Finding(2 * share, text, place)


def _garbage_collection(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    # A GPU goes on with its queued work during the call, so no more than its idle time is lost.
    idle_share = 1 - (run.device_busy_share or 0)
    for function in ("gc.collect", "empty_cache"):
        for place, share in _timed_calls(watched, function):
            lost_share = min(share, idle_share)
            if lost_share >= NOTABLE_SHARE:
                text = (
                    f"{function}() takes {lost_share:.0%} of a step. "
                    "Move it out of the loop, or call it less often."
                )
                yield Finding(lost_share, text, place)


def _recompiling(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    timeline = watched.timeline
    if timeline.recompiles <= USUAL_RECOMPILES:
        return
    share = timeline.recompiling_s / timeline.all_steps.seconds
    if share < NOTABLE_RECOMPILING_SHARE:
        return
    if len(timeline.sizes.shapes) > 1:
        remedy = "Pass dynamic=True to torch.compile, or pad the inputs to a few shapes"
    else:
        remedy = "Set TORCH_LOGS=recompiles to see why"
    cost = f"{units.duration(timeline.recompiling_s, 3)}, {share:.0%} of the training time"
    text = f"The model was recompiled in {timeline.recompiles} steps, which took {cost}. {remedy}."
    yield Finding(share, text, watched.script.places.get("compile"))


# Memory.


def _memory_growth(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    timeline = watched.timeline
    for growth in watched.script.growth:
        has_many_shapes = len(timeline.sizes.shapes) >= NEW_SHAPES_SHARE * timeline.steps
        if has_many_shapes and not growth.holder and not growth.on_gpu:
            continue
        device = "GPU" if growth.on_gpu else "host"
        text = f"The {device}'s memory grows by {units.memory(growth.bytes_per_step)} per step"
        if growth.holder:
            text += (
                f", and `{growth.holder}` holds on to it. "
                "Store a number from .item() instead, or clear it regularly."
            )
        else:
            text += (
                ". Look for a list, a cache or a sum of losses "
                "that keeps tensors from step to step."
            )
        yield Finding(priority=2, text=text, place=growth.place)


def _spilled(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    if watched.script.has_spilled:
        text = (
            "The GPU's memory is full, and the system has spilled tensors to host memory, which "
            "is much slower. Use a smaller batch with gradient accumulation, or checkpointing."
        )
        yield Finding(priority=2, text=text, place=_place_of_batch(watched.script))


def _out_of_memory(run: Run, watched: WatchedTraining) -> Iterator[Finding]:
    assert watched.out_of_memory
    for index, change in enumerate(fitting.changes_that_fit(watched)):
        # The changes keep their order, and come after `_memory_growth`, whose priority is 2.
        priority = 1.9 - index / 10
        if change.name == "smaller_state":
            text = (
                "Weights, gradients and optimizer state alone need about "
                f"{units.memory(change.need_bytes or 0)}. Train adapters (LoRA), "
                "use 16-bit weights or an 8-bit optimizer, or shard over several GPUs."
            )
            yield Finding(priority, text, watched.script.places.get("optimizer"))
            continue

        remedy, place = _memory_remedy(change.name, run, watched.script)
        failed_samples = watched.out_of_memory.samples
        if change.samples and failed_samples and change.samples < failed_samples:
            smaller_batch = (
                f"a batch of {change.samples}, and accumulate "
                f"{failed_samples // change.samples} such batches in place of each current one"
            )
            opening = f"{remedy}. With that, use" if remedy else "Use"
            remedy = f"{opening} {smaller_batch}"
        if change.need_bytes:
            need = f"That should need about {units.memory(change.need_bytes)}"
        else:
            need = "The memory that this needs could not be estimated"
        yield Finding(priority, f"{remedy or 'Use a smaller batch'}. {need}.", place)


def _autocast_precision(device: Device) -> str:
    """Returns the 16-bit precision that saves memory on a device, even if it is not faster."""
    if device.support.half:
        return device.support.half
    return BF16.name if device.support.has_bf16 else FP16.name


def _memory_remedy(change_name: str, run: Run, script: WatchedScript) -> tuple[str, Place]:
    """Returns what to do for a change apart from choosing its batch size, and where to do it."""
    half_dtype = PRECISIONS[_autocast_precision(script.machine.device)].autocast
    autocast = f'torch.autocast("{run.device_type}", torch.{half_dtype})'
    model_place = script.places.get("model")
    remedies = {
        "allocator": (
            "The free memory was fragmented. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            None,
        ),
        "fused": (
            "Add fused=True, which updates without a copy of the weights",
            script.places.get("optimizer"),
        ),
        "smaller_batch": ("", _place_of_batch(script)),
        "mixed_precision": (f"Run the model and its loss under {autocast}", model_place),
        "checkpointing": (
            "Checkpoint the model's blocks, with torch.utils.checkpoint or gradient_checkpointing",
            model_place,
        ),
    }
    return remedies[change_name]


# The function for each piece of advice, by the name that --json gives it.
PIECES = {
    "workers": _more_workers,
    "persistent_workers": _persistent_workers,
    "pin_memory": _pin_memory,
    "non_blocking": _non_blocking,
    "mixed_precision": _mixed_precision,
    "synchronisation": _synchronizations,
    "fused": _fused_optimizer,
    "host": _host_bound,
    "padding": _padding,
    "anomaly_detection": _anomaly_detection,
    "garbage_collection": _garbage_collection,
    "recompiling": _recompiling,
    "memory_growth": _memory_growth,
    "spilled": _spilled,
}
# A script that does not fit in memory gets no advice on its speed yet.
PIECES_AFTER_OUT_OF_MEMORY = {"memory_growth": _memory_growth, "out_of_memory": _out_of_memory}
# For some pieces of advice, the change of --fast that does the same.
FAST_CHANGES = {"pin_memory": "loader", "mixed_precision": "bf16", "fused": "fused_optimizer"}


def _settled_changes(fast: FastResult | None) -> set[str]:
    """Returns the changes that --fast has applied, or whose trial showed that they do not pay."""
    if not fast:
        return set()
    not_faster = {name for name, reason in fast.dropped.items() if reason.startswith(NOT_FASTER)}
    return set(fast.kept) | not_faster


def advise(run: Run, watched: WatchedTraining) -> list[Advice]:
    """Returns all advice that applies, the most valuable first."""
    pieces = PIECES_AFTER_OUT_OF_MEMORY if watched.out_of_memory else PIECES
    settled_changes = _settled_changes(watched.script.fast)
    advice = []
    for name, find in pieces.items():
        if FAST_CHANGES.get(name) in settled_changes:
            continue
        for priority, text, place in find(run, watched):
            advice.append(Advice(priority, name, text, place))
    return sorted(advice, key=lambda piece: -piece.priority)
