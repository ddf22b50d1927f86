"""Measure the data loader, and say whether it can feed a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainspeed import paths, privacy, summary
from trainspeed.config import Config
from trainspeed.jobs.assembly import base_run, failed
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.jobs.sampling import Sampler
from trainspeed.jobs.workers import Launcher, WorkerFault
from trainspeed.record import Run, Sample

# Each pipeline's default batch size.
PIPELINES = {"basic": 64, "swin": 32}
# Workers deliver in turns, so batches come in bursts. A block is a whole number of turns.
TURNS_PER_BLOCK = 2


@dataclass(frozen=True)
class Feed:
    workers: int
    pipeline: str = "basic"
    data: str | None = None


def measure_loader(feed: Feed, config: Config, launcher: Launcher, observer: Observer = SILENT) -> Run:
    size, samples = config.input_size or 224, list[Sample]()
    facts: dict[str, Any] = {
        "model": "DataLoader",
        "mode": "loader",
        "workers": feed.workers,
        "pipeline": feed.pipeline,
    }
    facts |= {"batch_size": config.batch_size, "input_size": size, "label": config.label}
    source = {"folder": feed.data or str(paths.cache_folder() / "photos-1"), "generate": feed.data is None}
    try:
        for process in range(config.repeats):
            observer.phase(f"Loading with {feed.workers} workers")
            with launcher.start(config.timeout) as worker:
                facts |= worker.call("open", observer.progress, device="cpu", threads=config.threads or 1)
                shape = {"size": size, "batch_size": config.batch_size, "workers": feed.workers}
                facts |= worker.call("open_loader", observer.progress, pipeline=feed.pipeline, **source, **shape)
                sampler = Sampler(
                    lambda steps: worker.call("load", steps=steps)["seconds"],
                    config,
                    multiple=TURNS_PER_BLOCK * feed.workers or 1,
                )
                for _ in sampler.warm_up():
                    observer.progress()
                for _ in sampler.sample():
                    observer.progress(sampler.progress())
                worker.call("close_loader")
            samples += [sample._replace(process=process) for sample in sampler.samples]
    except WorkerFault as fault:
        return failed(base_run(facts), fault, privacy.scrub(str(fault), filter(None, [feed.data])))
    run = replace(base_run(facts), stop_reason=sampler.stop_reason, warmup_steps=sampler.warmup_steps)
    return summary.with_samples(run, samples).sealed()


def verdict(loaders: Sequence[Run], model: Run) -> dict[str, Any]:
    """Which of the two is the limit, and how many workers the model needs."""
    need = model.throughput
    speeds = {run.workers or 0: run.throughput for run in loaders if run.throughput}
    assert need and speeds
    enough = min((workers for workers, speed in speeds.items() if speed >= need), default=None)
    per_worker = max(speed / max(1, workers) for workers, speed in speeds.items())
    too_few = max((workers for workers in speeds if enough is None or workers < enough), default=0)
    estimate = max(too_few + 1, math.ceil(need / per_worker))
    return {
        "limit": "loader" if enough is None else "model",
        "workers_needed": estimate if enough is None else min(enough, estimate),
    }
