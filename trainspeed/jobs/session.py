"""One fresh worker taken through a case: open the device, prepare, warm up, sample, finish."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import asdict
from datetime import datetime
from statistics import median
from typing import Any

from trainspeed.errors import InputError, UnusableMachine
from trainspeed.jobs import diagnosis, rank_checks
from trainspeed.jobs.launch import ranks
from trainspeed.jobs.launch.workers import Launcher, WorkerFault
from trainspeed.jobs.observer import Observer
from trainspeed.jobs.sampling import Sampler
from trainspeed.jobs.telemetry import Card, Reading
from trainspeed.names import slug
from trainspeed.spec.config import Config
from trainspeed.spec.registry import ModelRef
from trainspeed.summary import step_time

PROFILED_S = 0.05


class Session:
    def __init__(self, config: Config, launcher: Launcher, observer: Observer) -> None:
        self.observer = observer
        is_team = (config.procs or 1) > 1 or ranks.under_torchrun()
        self.worker = ranks.Team(config, launcher) if is_team else launcher.start(config.timeout)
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
            try:
                self.facts = self.worker.receive(self.observer.progress)
            except InputError as error:
                raise UnusableMachine(str(error)) from error
            if "ranks" in self.facts:
                self.facts |= rank_checks.layout(self.facts["ranks"])
            if self.facts["device_type"] == "cuda" and ranks.is_first_rank():
                self.card = Card.find(self.facts["uuid"])
            if self.card:
                self.facts["driver"] = self.card.driver()
        return self.facts

    def prepare(self, model: ModelRef, config: Config, start_file: str | None = None) -> None:
        self.opened()
        if self.card:
            self.other_load = self.card.other_load()
        self.observer.phase("Building and compiling" if config.compile else "Building")
        self.facts |= self.worker.call(
            "prepare", self.observer.progress, model=asdict(model), config=asdict(config), start_file=start_file
        )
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
        if "weights" in self.facts:
            self.facts["weight_spread"] = rank_checks.weight_spread(self.facts["ranks"])

    def diagnose(self, model: ModelRef, config: Config) -> None:
        """After `finish`, so that nothing here can touch the timings or the peak memory."""
        step_s = step_time(self.sampler.samples).value
        steps = max(2, min(10, math.ceil(PROFILED_S / step_s)))
        backlog_s = median(self.backlogs[-len(self.sampler.samples) :])
        found: dict[str, Any] = {}
        try:
            if config.profile:
                self.observer.phase("Profiling")
                name = f"{slug(model.name)}_{config.batch_size}x{config.input_size}_{datetime.now():%Y%m%d-%H%M%S-%f}"
                trace = os.path.abspath(f"{name}.trace.json")
                found = self.worker.call("profile", self.observer.progress, steps=steps, trace_file=trace)
            elif self.facts["device_type"] == "cuda" and not diagnosis.device_lags(backlog_s, step_s):
                found = self.worker.call("busy_time", self.observer.progress, steps=steps)
            if self.facts.get("world_size", 1) > 1:
                self.observer.phase("Measuring communication")
                links = self.worker.call("links", self.observer.progress, steps=self.sampler.block_steps())
                found |= rank_checks.communication(links["ranks"], step_s)
        except WorkerFault as fault:  # The timings stand without it.
            self.observer.notice(f"Profiling failed: {fault}.")
        self.facts |= found
        if self.facts["device_type"] != "cpu":
            self.facts |= diagnosis.limit(backlog_s, step_s, found.get("busy_s"))

    def close(self) -> None:
        self.worker.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
