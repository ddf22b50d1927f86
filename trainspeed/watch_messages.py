"""What `watch` tells a script's processes, and what they leave for it in a folder about once a second."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from trainspeed.machine import Machine
from trainspeed.protocol import Setup


@dataclass(frozen=True)
class Watching:
    """What `watch` tells the script's processes. Only the first rank has a folder."""

    folder: str | None
    steps: int | None = None
    max_time: float | None = None


class WatchedStep(NamedTuple):
    """From one update to the next. On a GPU its length and the wait are by the card's clock."""

    seconds: float
    # The device had nothing to do while the script was in a DataLoader.
    wait_s: float
    # From the loader that gave the latest batch, and from any other.
    batches: int
    other_batches: int
    # In those `batches`. None where a loader does not batch, or where there are other batches too.
    samples: int | None
    restart_s: float
    checkpoint_s: float
    # Loss scaling left its update out.
    skipped: bool
    # What the host spent outside the loaders.
    host_s: float


@dataclass(frozen=True)
class WatchedLoader:
    workers: int
    pins_memory: bool
    is_persistent: bool
    # Where the script makes it, as "train.py:12: its text". Such places are shown, and never stored.
    place: str | None


@dataclass(frozen=True)
class WatchedScript:
    machine: Machine
    world_size: int
    trainable_params: int
    weight_dtype: str | None
    autocast: str | None
    setup: Setup
    is_compiled: bool
    is_fused: bool
    optimizer_place: str | None
    backward_place: str | None
    loader: WatchedLoader | None
    # The places that made the host wait for the card in every step.
    synchronisations: list[str]
    peak_memory_bytes: int | None
    # Of the updates that were looked at, the share that found the card still at earlier work.
    behind_share: float | None


@dataclass(frozen=True)
class WatchedSteps:
    # Each is a WatchedStep. They begin after the first update.
    steps: list[list[Any]]
    first_update_at: float
    script: WatchedScript
    # "steps" or "max_time" once we have ended the script, or else why we have stopped watching it.
    stop_reason: str | None = None
    fault: str | None = None
