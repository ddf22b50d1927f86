"""Reports what `watch --fast` did to a script, and which flags would speed it up further."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trainspeed.core import units
from trainspeed.core.config import flag_name
from trainspeed.core.record import Run
from trainspeed.core.switches import REQUESTED_CHANGES, SCRIPT_CHANGES
from trainspeed.features.watch.messages import (
    DOES_NOT_APPLY,
    ENDED_FIRST,
    LEFT_OUT,
    NOT_REQUESTED,
    FastResult,
    WatchedLoader,
)
from trainspeed.features.watch.report import advice, edits
from trainspeed.features.watch.report.summary import Line, section
from trainspeed.features.watch.reporter import WatchedTraining

# The advice for which --fast, or one of its flags, makes the change by itself.
ADVICE_THAT_FAST_FOLLOWS = {"workers", "pin_memory", "mixed_precision", "fused", "host"}
# For each change that is made only on request, what can go wrong with it.
RISKS = {
    "bf16": (
        "bf16 has only two to three significant digits, "
        "which can ruin a regression or any loss built on small differences."
    ),
    "tf32": (
        "TF32 has about three significant digits, which can harm a model that needs full precision."
    ),
    "loader": (
        "Random augmentations then draw other values, "
        "and a dataset with state or its own random generator repeats samples."
    ),
    "cuda_graph": (
        "It compiles at the first step even in a short job, and it needs more GPU memory."
    ),
}
# The most that a lower precision typically speeds up the device's work.
BEST_DEVICE_GAINS = {"bf16": 2.0, "tf32": 1.5}
# The device is assumed to be busy for at least this share of a step.
MIN_DEVICE_SHARE = 0.1
MIN_SUGGESTED_GAIN = 1.1


class Suggestion(NamedTuple):
    """A flag that would probably speed the script up. --json shows these fields."""

    flag: str
    # An estimate of the most that the flag will gain.
    gain: float
    risk: str


def recommendation(run: Run, watched: WatchedTraining, advice_names: set[str]) -> Iterator[Line]:
    """Yields a line that recommends --fast, if it was off and would probably help this script."""
    if run.status != "ok" or watched.script.fast:
        return
    is_gpu_bound = run.device_type == "cuda" and run.limited_by == "device"
    could_compile = is_gpu_bound and not watched.script.is_compiled
    if could_compile or advice_names & ADVICE_THAT_FAST_FOLLOWS:
        text = (
            "`watch --fast` tries changes while this script runs, and keeps those that speed it up."
        )
        yield "Tip", text


def _loader_gain(run: Run, loader: WatchedLoader | None, waiting_share: float) -> float:
    """Returns the most that the workers of --loader could gain."""
    if not loader or not loader.could_have_more_workers or not waiting_share:
        return 1
    if advice.is_faster_than_workers(run, loader):
        return 1
    if loader.workers:
        # The workers set the pace, and they load in parallel with the step.
        gain_of_workers = loader.possible_workers / loader.workers
    else:
        # Without workers, all loading happens during the wait. With them, a step cannot be shorter
        # than that wait divided by their number.
        gain_of_workers = loader.possible_workers / waiting_share
    return min(run.speedup_if_fed or 1, gain_of_workers)


def _estimated_gains(run: Run, loader: WatchedLoader | None) -> dict[str, float]:
    """Returns the most that each change could gain, for those that address the bottleneck."""
    waiting_share = (run.data_wait_s or 0) / (run.step_time_s or 1)
    # This is the share of a step that the host spends outside the models, optimizers and loaders.
    outside_share = run.details.get("outside_share") or 0
    device_share = run.device_busy_share
    if device_share is None:
        device_share = 1 - waiting_share - outside_share
    device_share = min(1, max(MIN_DEVICE_SHARE, device_share))

    gains = {"loader": _loader_gain(run, loader, waiting_share)}
    if run.limited_by == "device":
        for name, device_gain in BEST_DEVICE_GAINS.items():
            # By Amdahl's law, only the device's share of the step gets shorter.
            gains[name] = 1 / (1 - device_share + device_share / device_gain)
    if run.limited_by != "data":
        # A CUDA graph removes the time that the GPU waits for the model's kernels to be launched.
        unavoidable_share = max(device_share + waiting_share, outside_share)
        gains["cuda_graph"] = 1 / unavoidable_share
    return gains


def suggestions(run: Run, fast: FastResult, loader: WatchedLoader | None) -> list[Suggestion]:
    """Returns the flags that would probably pay, the best first."""
    if run.status != "ok":
        return []
    worthwhile = []
    for name, gain in _estimated_gains(run, loader).items():
        is_available = name in fast.could_request and fast.dropped.get(name) == NOT_REQUESTED
        if is_available and gain >= MIN_SUGGESTED_GAIN:
            worthwhile.append(Suggestion(flag_name(name), round(gain, 1), RISKS[name]))
    return sorted(worthwhile, key=lambda suggestion: -suggestion.gain)


def _labels(names: Iterable[str]) -> str:
    return ", ".join(SCRIPT_CHANGES[name] for name in names)


def _speedup_text(run: Run, fast: FastResult) -> str:
    if not fast.gains:
        if run.optimizer == "manual":
            return "none, because the trials need a torch.optim optimizer"
        reason = ENDED_FIRST if ENDED_FIRST in fast.dropped.values() else "no change was kept"
        return f"none, because {reason}"
    speedup = fast.speedup
    if not speedup:
        return f"about {units.ratio(run.details.get('speedup') or 1)}, estimated from the trials"

    rate_after = 1 / speedup.step_s
    unit = "steps/s"
    if run.throughput and run.step_time_s:
        samples_per_step = run.throughput * run.step_time_s
        rate_after *= samples_per_step
        unit = "sequences/s" if run.tokens_per_s else units.throughput_unit([run.row()])
    rate_before = rate_after / speedup.value
    interval = f"{units.number(speedup.low)} to {units.number(speedup.high)}"
    rates = f"from {units.number(rate_before, 4)} to {units.number(rate_after, 4)} {unit}"
    return f"{units.ratio(speedup.value)} ({interval}), {rates}"


def _cost_text(fast: FastResult) -> str:
    text = units.duration(fast.cost_s, 2)
    if fast.speedup:
        # Without the changes, a step would take `step_s * value`.
        saved_per_step_s = fast.speedup.step_s * (fast.speedup.value - 1)
        break_even_steps = math.ceil(fast.cost_s / saved_per_step_s)
        text += f", which the speedup repays in {units.count(break_even_steps, 'step')}"
    if fast.is_timing:
        text += ". The script ended during a trial, so the step time above includes a part of it."
    return text


def _dropped_texts(fast: FastResult) -> list[str]:
    """Returns a text for each reason why changes were dropped.

    Changes that never applied to this script are left out, unless the user requested them.
    """
    names_by_reason = defaultdict(list)
    for name, reason in fast.dropped.items():
        was_requested = name in REQUESTED_CHANGES and reason not in (NOT_REQUESTED, LEFT_OUT)
        if was_requested or reason not in DOES_NOT_APPLY:
            names_by_reason[reason].append(name)
    return [f"{_labels(names)}: {reason}" for reason, names in names_by_reason.items()]


def _loader_lines(run: Run, fast: FastResult, loader: WatchedLoader | None) -> Iterator[Line]:
    """Yields the settings that the training's loader ended up with, if --loader was given."""
    why_dropped = fast.dropped.get("loader", NOT_REQUESTED)
    was_requested = "loader" in fast.kept or why_dropped not in (NOT_REQUESTED, LEFT_OUT)
    if not loader or not was_requested:
        return
    if loader.pins_memory:
        pinning = "memory is pinned"
    elif run.device_type == "cpu":
        pinning = "memory is not pinned, because that helps only with a GPU"
    else:
        pinning = "memory is not pinned"
    yield "Data loader", f"{units.count(loader.workers, 'worker')}; {pinning}"


def lines(run: Run, watched: WatchedTraining) -> Iterator[Line]:
    """Yields the lines that --fast adds to the report."""
    fast = watched.script.fast
    if not fast:
        return
    if not fast.untried:
        yield "Speedup", _speedup_text(run, fast)
    else:
        yield "Requested", f"{_labels(fast.untried)}: applied from the start, without a trial"
        if fast.gains:
            yield "Speedup", f"{_speedup_text(run, fast)}, on top of the requested changes"
    yield from _loader_lines(run, fast, watched.script.loader)
    yield "Trial cost", _cost_text(fast)
    kept_texts = []
    for names, gain in fast.gains:
        text = _labels(names)
        # For a single trial, the line "Speedup" has a better measurement of the same gain.
        if len(fast.gains) > 1:
            text += f": about {units.ratio(gain)} in its short trial"
        kept_texts.append(text)
    yield from section("Kept", kept_texts)
    yield from section("Dropped", _dropped_texts(fast))
    suggestion_texts = [
        f"{flag}, for up to about {gain:.1f} x. {risk}"
        for flag, gain, risk in suggestions(run, fast, watched.script.loader)
    ]
    yield from section("You could add", suggestion_texts)


def json_fields(run: Run, watched: WatchedTraining) -> dict[str, Any]:
    """Returns the keys that --fast adds to --json."""
    fast = watched.script.fast
    if not fast:
        return {}
    suggested = suggestions(run, fast, watched.script.loader)
    return {
        "speedup": run.details.get("speedup"),
        "speedup_interval": run.details.get("speedup_interval"),
        "trying_s": round(fast.cost_s, 3),
        "kept": fast.kept,
        "dropped": fast.dropped,
        "suggested_flags": [suggestion._asdict() for suggestion in suggested],
        "code": edits.code(run, fast),
    }
