"""Measure the data loader, and say whether it can feed a model."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainspeed import paths, privacy, summary
from trainspeed.jobs.launch.workers import Launcher, Worker, WorkerFault
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.jobs.run_record import base_run, failed
from trainspeed.jobs.sampling import Sampler, stop_reason
from trainspeed.record import Run
from trainspeed.spec import frameworks
from trainspeed.spec.config import Config

# Each pipeline's default batch size.
PIPELINES = {"basic": 64, "swin": 32}
# Workers deliver in turns, so batches come in bursts. A block is a whole number of turns.
TURNS_PER_BLOCK = 2
MOST_WORKERS = 512


@dataclass(frozen=True)
class Feed:
    workers: int
    pipeline: str = "basic"
    data: str | None = None


class LoaderSession:
    """A fresh worker with a running loader."""

    def __init__(self, worker: Worker, feed: Feed, config: Config) -> None:
        self.worker = worker
        self.sampler = Sampler(self._time_block, config, multiple=TURNS_PER_BLOCK * feed.workers or 1)

    def _time_block(self, steps: int) -> float:
        return self.worker.call("load", steps=steps)["seconds"]

    def finish(self) -> None:
        self.worker.call("close_loader")

    def close(self) -> None:
        self.worker.close()

    def __enter__(self) -> LoaderSession:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LoaderCase:
    """What `measurement.Case` is to a model."""

    def __init__(self, feed: Feed, config: Config, launcher: Launcher, observer: Observer = SILENT) -> None:
        frameworks.check_loader(config)
        self.feed, self.config, self.observer = feed, config, observer
        self.launcher = launcher.for_framework(config.framework)
        self._shape = {"workers": feed.workers, "pipeline": feed.pipeline, "batch_size": config.batch_size}
        self._size = config.input_size or 224
        self._facts: dict[str, Any] = {
            "model": "DataLoader",
            "mode": "loader",
            "label": config.label,
            "framework": config.framework,
        }

    def start(self) -> LoaderSession:
        self.observer.phase(f"Loading with --workers {self.feed.workers}")
        data, tick = self.feed.data, self.observer.progress
        source = {"folder": os.path.abspath(data or paths.cache_folder() / "photos-1"), "generate": not data}
        session = LoaderSession(self.launcher.start(self.config.timeout), self.feed, self.config)
        try:
            self._facts |= session.worker.call("open", tick, device="cpu", threads=self.config.threads or 1)
            self._facts |= session.worker.call("open_loader", tick, size=self._size, **source, **self._shape)
            for _ in session.sampler.warm_up():
                tick()
        except BaseException:
            session.close()
            raise
        return session

    def run(self, sessions: Sequence[LoaderSession], fault: WorkerFault | None = None) -> Run:
        run = base_run(self._facts | self._shape | {"input_size": self._size})
        if fault:
            return failed(run, fault, privacy.scrub(str(fault), filter(None, [self.feed.data])))
        samplers = [session.sampler for session in sessions]
        samples = summary.joined(sampler.samples for sampler in samplers)
        run = replace(run, stop_reason=stop_reason(samplers), warmup_steps=samplers[0].warmup_steps)
        return summary.with_samples(run, samples).sealed()


def measure_loader(feed: Feed, config: Config, launcher: Launcher, observer: Observer = SILENT) -> Run:
    case, sessions = LoaderCase(feed, config, launcher, observer), []
    try:
        for _ in range(config.repeats):
            with case.start() as session:
                for _ in session.sampler.sample():
                    observer.progress(session.sampler.progress())
                session.finish()
            sessions.append(session)
    except WorkerFault as fault:
        return case.run([], fault)
    return case.run(sessions)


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
