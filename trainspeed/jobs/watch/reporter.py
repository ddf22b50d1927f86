"""Follow what a watched script sends, and make a run of it."""

from __future__ import annotations

import hashlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from trainspeed import encoding, summary
from trainspeed.jobs.measuring import diagnosis, run_record, telemetry
from trainspeed.jobs.measuring.planning import precision_without_autocast
from trainspeed.jobs.observer import Observer
from trainspeed.jobs.watch.timeline import KINDS, Block, Timeline
from trainspeed.record import WATCHED_METHOD, Run
from trainspeed.spec.config import Config
from trainspeed.spec.precisions import BF16, FP16
from trainspeed.watch_messages import WatchedScript, WatchedStep, WatchedSteps

POLL_S, MOST_READINGS = 0.1, 3000
# A line after so many seconds, and then at ever longer intervals.
FIRST_LINE_S, LONGEST_SILENCE_S = 30, 600
# Waiting for data is the limit from this share of a step on.
DATA_SHARE = 0.1
FEWEST_LOADS = 5


@dataclass
class Watched:
    """All that is known of a script. Without a timeline, it never made an update."""

    timeline: Timeline | None = None
    script: WatchedScript | None = None
    stop_reason: str | None = None
    fault: str | None = None
    card: telemetry.Sensors | None = None
    # The latest ones, with the card's utilisation in percent.
    readings: deque[telemetry.Reading] = field(default_factory=lambda: deque(maxlen=MOST_READINGS))
    loads: deque[int] = field(default_factory=lambda: deque(maxlen=MOST_READINGS))

    # Those since the latest message, which count once the next shows that the script did nothing but train.
    unconfirmed: deque[tuple[telemetry.Reading, int | None]] = field(
        default_factory=lambda: deque(maxlen=MOST_READINGS)
    )

    def take(self, message: WatchedSteps, started_at: float) -> None:
        if not self.timeline:
            self.timeline = Timeline(message.first_update_at - started_at)
            device = message.script.machine.device
            self.card = telemetry.Sensors.find(device.uuid) if device.type == "cuda" else None
        self.script, self.stop_reason, self.fault = message.script, message.stop_reason, message.fault
        self.timeline.turn = max(1, self.script.loader.workers) if self.script.loader else 1
        steps = [WatchedStep(*step) for step in message.steps]
        self.timeline.add(steps)
        read_s = POLL_S * len(self.unconfirmed)
        if self.timeline.is_steady(steps) and read_s < 1.5 * sum(step.seconds for step in steps):
            self.readings += (reading for reading, _ in self.unconfirmed)
            self.loads += (load for _, load in self.unconfirmed if load is not None)
        self.unconfirmed.clear()


def follow(folder: Path, is_running: Callable[[], bool], observer: Observer) -> Watched:
    watched, started_at, count = Watched(), time.time(), 0
    next_line_s, runs = FIRST_LINE_S, True
    while runs:
        runs = is_running()  # first, so that its last words are read
        while (file := folder / f"{count}.json").exists():
            watched.take(encoding.decode(file.read_bytes()), started_at)
            file.unlink()
            count += 1
        if runs and watched.card:
            watched.unconfirmed.append((watched.card.read(), watched.card.load()))
        if runs and time.time() - started_at > next_line_s:
            observer.notice(_line(watched))
            next_line_s += min(next_line_s, LONGEST_SILENCE_S)
        time.sleep(POLL_S if runs else 0)
    if watched.timeline:
        watched.timeline.add([], is_last=True)
        watched.timeline.spend("other pauses", time.time() - started_at - watched.timeline.elapsed_s)
    return watched


def _line(watched: Watched) -> str:
    if not (watched.timeline and (blocks := watched.timeline.steady()[-10:])):
        return "trainspeed: no steady steps yet."
    latest = sum(blocks[1:], blocks[0])
    each, waiting = f"{1000 * latest.seconds / latest.steps:,.1f} ms each", latest.wait_s / latest.seconds
    return f"trainspeed: {watched.timeline.steps:,} steps, lately {each}, {waiting:.0%} of it waiting for data."


def _precision(script: WatchedScript) -> dict[str, Any]:
    if script.weight_dtype in (BF16.name, FP16.name):
        return {"precision": script.autocast or script.weight_dtype, "autocast_too": bool(script.autocast) or None}
    return {"precision": script.autocast or precision_without_autocast(script.machine, script.setup).name}


def _batch(timeline: Timeline, given: int | None) -> tuple[dict[str, Any], float | None]:
    """The columns, and the mean number of samples in one device's step."""
    if given:
        return {"batch_size": given}, given
    if None in timeline.samples or not (batches := timeline.batches.most_common(1)[0][0]):
        return {}, None
    mean = sum((samples or 0) * steps for samples, steps in timeline.samples.items()) / timeline.samples.total()
    commonest, steps = timeline.samples.most_common(1)[0]
    usual = commonest if commonest and steps > 0.55 * timeline.samples.total() else mean
    return {"batch_size": max(1, round(usual / batches)), "accumulation": batches if batches > 1 else None}, mean


def _limit(watched: Watched, waiting_share: float) -> dict[str, Any]:
    assert watched.script
    busy = median(watched.loads) / 100 if len(watched.loads) >= FEWEST_LOADS else None
    limit: str | None = None
    if waiting_share >= DATA_SHARE:
        limit = "data"
    elif watched.script.machine.device.type == "cpu":
        limit = "device"
    elif busy is not None:
        limit = "device" if busy >= diagnosis.BUSY_ENOUGH * (1 - waiting_share) else "host"
    elif watched.script.behind_share is not None and watched.script.autocast != FP16.name:  # A scaler always waits.
        limit = "device" if watched.script.behind_share > 0.5 else "host"
    return {"limited_by": limit, "device_busy_share": busy}


def _fed_share(watched: Watched, waiting_share: float) -> float:
    """How much of a step would be left if no batch were ever late.

    After a wait the card also lacks the host's usual lead, which costs a little more. Fed, and with nothing to
    synchronise them, the two would overlap, and the step would be as long as the slower one's work.
    """
    assert watched.timeline and watched.script
    rest, whole = 1 - waiting_share, sum(watched.timeline.steady(), Block())
    if len(watched.loads) < FEWEST_LOADS or watched.script.synchronisations or waiting_share < DATA_SHARE:
        return rest
    return min(rest, max(0.85 * rest, fmean(watched.loads) / 100, whole.host_s / whole.seconds))


def identity(command: Sequence[str]) -> dict[str, str]:
    """The script's name, and a hash of where it lies: an edited script stays the same one, and a namesake does not."""
    is_module = command[0] == "-m"
    place = f"{Path.cwd()} {command[1]}" if is_module else str(Path(command[0]).resolve())
    name = command[1] if is_module else Path(command[0]).resolve().name
    return {"model": name, "model_hash": hashlib.sha256(place.encode(errors="replace")).hexdigest()[:16]}


def as_run(watched: Watched, names: dict[str, str], config: Config, batch_size: int | None) -> Run:
    """Of a script with steady steps."""
    timeline, script = watched.timeline, watched.script
    assert timeline and script
    blocks, (batch, mean_samples) = timeline.steady(), _batch(timeline, batch_size)
    waiting_share = min(0.999, sum(block.wait_s for block in blocks) / sum(block.seconds for block in blocks))
    settings = {
        "method": WATCHED_METHOD,
        "world_size": script.world_size,
        "threads": script.setup.threads,
        "optimizer": script.setup.optimizer,
        "fused_optimizer": script.is_fused,
        "compile": script.is_compiled,
        "trainable_params": script.trainable_params,
        "weight_dtype": script.weight_dtype,
        "peak_memory_bytes": script.peak_memory_bytes,
        "workers": script.loader and script.loader.workers,
        "warmup_steps": timeline.warmup_steps,
        "stop_reason": watched.stop_reason or "script",
        **names | batch | _precision(script) | _limit(watched, waiting_share),
    }
    machine = script.machine
    if watched.card:
        machine = replace(machine, device=replace(machine.device, driver=watched.card.driver()))
    run = run_record.begun(settings, machine, config)
    if watched.card and watched.readings:
        run = run_record.with_telemetry(run, [telemetry.summarise(list(watched.readings), None, watched.card.limits())])
    run = summary.with_samples(run, timeline.as_samples())
    step_s = summary.step_time(run.samples).value
    if run.throughput and mean_samples:  # Batches may differ in size.
        run = replace(run, throughput=mean_samples * script.world_size / step_s)
    if script.loader:
        run = replace(run, data_wait_s=waiting_share * step_s, speedup_if_fed=1 / _fed_share(watched, waiting_share))
    return run.with_details(
        wall_s={kind: round(seconds, 4) for kind, seconds in timeline.totals.items()},
        timeline={
            "kinds": list(KINDS),
            "bin_s": timeline.bin_s,
            "bins": [[round(s, 4) for s in b] for b in timeline.bins],
        },
        updates=timeline.steps,
        skipped_updates=timeline.skipped or None,
        mixes_loaders=timeline.mixes_loaders or None,
        left_out_share=round(timeline.left_out_share(), 3),
    ).sealed()
