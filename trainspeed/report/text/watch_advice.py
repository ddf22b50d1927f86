"""What to change in a watched script. Each piece rests on something that was seen, and names its line."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainspeed import units
from trainspeed.record import Run
from trainspeed.spec.optimizers import OPTIMIZERS
from trainspeed.spec.precisions import BF16, FP16, PRECISIONS
from trainspeed.watch_messages import WatchedScript

NOTABLE_SHARE = 0.03


class Advice(NamedTuple):
    # A rough share of the time that it may save. It only orders the advice, and is not shown.
    worth: float
    name: str
    text: str
    place: str | None

    def row(self) -> dict[str, str | None]:
        return {"name": self.name, "text": self.text, "place": self.place}


def _is_copy(place: str) -> bool:
    return bool(re.search(r"\.(to|cuda)\(", place)) and not re.search(r"cpu|item\(|tolist", place)


def _copies(script: WatchedScript) -> list[str]:
    return list(filter(_is_copy, script.synchronisations))


# Each function below yields a piece's worth, text and place, wherever it applies.
Found = Iterator[tuple[float, str, str | None]]


def _workers(run: Run, script: WatchedScript) -> Found:
    if (loader := script.loader) and run.speedup_if_fed and run.limited_by == "data":
        cores = script.machine.host.cores or 1
        # Without workers, loading and the step take turns. With them, the workers set the pace.
        needed = math.ceil(loader.workers * run.speedup_if_fed if loader.workers else run.speedup_if_fed - 1) + 1
        text = f"With num_workers={loader.workers} the loader cannot keep up. Try num_workers={min(needed, cores)}."
        if loader.workers >= cores:
            text = f"Its workers already fill {units.count(cores, 'core')}. Make samples cheaper to read and prepare."
        yield 1 + (1 - 1 / run.speedup_if_fed), text, loader.place


def _persistent_workers(run: Run, script: WatchedScript) -> Found:
    if (loader := script.loader) and run.speedup_if_fed and loader.workers and not loader.is_persistent:
        wall = run.details["wall_s"]
        if (share := wall["restarts"] / (sum(wall.values()) - wall["start-up"])) >= NOTABLE_SHARE:
            text = f"Starting workers for each epoch took {share:.0%} of the time. Add persistent_workers=True."
            yield share, text, loader.place


def _pin_memory(run: Run, script: WatchedScript) -> Found:
    if not (loader := script.loader) or not run.speedup_if_fed or loader.pins_memory:
        return
    if copies := _copies(script):
        copy = copies[0].split(": ")[0]
        text = f"The card idles while batches are copied. Add pin_memory=True here, and non_blocking=True at {copy}."
        yield 0.08, text, loader.place
    elif run.device_type == "cuda":
        yield 0.04, "Batches are not pinned, which slows their copying. Add pin_memory=True.", loader.place


def _non_blocking(run: Run, script: WatchedScript) -> Found:
    if script.loader and run.speedup_if_fed and script.loader.pins_memory and (copies := _copies(script)):
        yield 0.05, "The host waits for this copy in every step. Add non_blocking=True.", copies[0]


def _mixed_precision(run: Run, script: WatchedScript) -> Found:
    if (
        run.device_type != "cpu"
        and (half := script.machine.device.half)
        and run.precision not in (BF16.name, FP16.name)
    ):
        scaler = ", with a GradScaler" if PRECISIONS[half].scales_loss else ""
        autocast = f'torch.autocast("{run.device_type}", torch.{PRECISIONS[half].autocast})'
        text = f"No mixed precision. Put the forward pass and the loss, before this line, under {autocast}{scaler}."
        yield 0.01 if run.limited_by == "host" else 0.4, text, script.backward_place


def _synchronisation(run: Run, script: WatchedScript) -> Found:
    for place in script.synchronisations:
        if run.device_type != "cpu" and not _is_copy(place):
            text = "The host waits for the card here in every step. Keep the value there, and read it now and then."
            yield max(0.03, 1 - (run.device_busy_share or 0.9)), text, place


def _fused(run: Run, script: WatchedScript) -> Found:
    can_fuse = all(name in OPTIMIZERS and OPTIMIZERS[name].can_fuse for name in (run.optimizer or "").split("+"))
    if can_fuse and not script.is_fused and run.device_type == "cuda":
        worth = 0.1 if run.limited_by == "host" else 0.02
        yield worth, "The optimizer is not fused. Add fused=True.", script.optimizer_place


def _host(run: Run, script: WatchedScript) -> Found:
    if run.device_type != "cpu" and run.limited_by == "host":
        compiling = "" if script.is_compiled else ', or torch.compile(model, mode="reduce-overhead")'
        yield 0.3, f"The card finishes work faster than Python issues it. Try a larger batch{compiling}.", None


# By the name that --json gives.
PIECES = {
    "workers": _workers,
    "persistent_workers": _persistent_workers,
    "pin_memory": _pin_memory,
    "non_blocking": _non_blocking,
    "mixed_precision": _mixed_precision,
    "synchronisation": _synchronisation,
    "fused": _fused,
    "host": _host,
}


def advise(run: Run, script: WatchedScript) -> list[Advice]:
    """The most valuable first."""
    found = [
        Advice(worth, name, text, place) for name, find in PIECES.items() for worth, text, place in find(run, script)
    ]
    return sorted(found, key=lambda advice: -advice.worth)
