"""One fresh worker taken through a case: open the device, prepare, warm up, sample, finish."""

from __future__ import annotations

import contextlib
from dataclasses import asdict
from typing import Any

from trainspeed.config import Config
from trainspeed.jobs.observer import Observer
from trainspeed.jobs.sampling import Sampler
from trainspeed.jobs.telemetry import Card, Reading
from trainspeed.jobs.workers import Launcher
from trainspeed.registry import ModelRef


class Session:
    def __init__(self, config: Config, launcher: Launcher, observer: Observer) -> None:
        self.observer = observer
        self.worker = launcher.start(config.timeout)
        self.worker.send("open", device=config.device, threads=config.threads)
        # What the worker has reported so far.
        self.facts: dict[str, Any] = {}
        self.card: Card | None = None
        self.other_load: int | None = None
        self.readings: list[Reading] = []
        self.backlogs: list[float] = []

    def opened(self) -> dict[str, Any]:
        """Waits for the device, which the worker opens while the caller does other things."""
        if not self.facts:
            self.facts = self.worker.receive(self.observer.progress)
            if self.facts["device_type"] == "cuda":
                self.card = Card.find(self.facts["uuid"])
            if self.card:
                self.facts["driver"] = self.card.driver()
        return self.facts

    def prepare(self, model: ModelRef, config: Config) -> None:
        self.opened()
        if self.card:
            self.other_load = self.card.other_load()
        self.observer.phase("Building and compiling" if config.compile else "Building")
        self.facts |= self.worker.call("prepare", self.observer.progress, model=asdict(model), config=asdict(config))
        self.sampler = Sampler(self.time_block, config, self.facts["setup_steps"])

    def time_block(self, steps: int) -> float | None:
        block = self.worker.call("block", steps=steps)
        self.backlogs.append(block["backlog_s"])
        return None if block["skipped"] else block["seconds"]

    def warm_up(self) -> None:
        self.observer.phase("Warming up")
        for _ in self.sampler.warm_up():
            self.observer.progress(text=f"{self.sampler.warmup_steps} steps")

    def sample(self) -> None:
        self.observer.phase("Timing")
        with self.card.watch(self.readings) if self.card else contextlib.nullcontext():
            for _ in self.sampler.sample():
                if samples := self.sampler.samples:
                    self.observer.progress(self.sampler.progress(), f"{samples[-1].step_time_s * 1000:,.1f} ms")

    def finish(self) -> None:
        self.facts |= self.worker.call("finish", self.observer.progress)

    def close(self) -> None:
        self.worker.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
