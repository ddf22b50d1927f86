"""Measure one case, from a Config to a Run."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from trainspeed.errors import InputError, UnusableMachine
from trainspeed.jobs import planning
from trainspeed.jobs.launch.ranks import under_torchrun
from trainspeed.jobs.launch.workers import Launcher, WorkerFault
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.jobs.run_record import assemble
from trainspeed.jobs.session import Session
from trainspeed.record import Key, Run, comparison_key
from trainspeed.spec import frameworks, registry
from trainspeed.spec.config import SWITCHES, Config, option
from trainspeed.spec.registry import ModelRef


def inspect(model: ModelRef, config: Config, launcher: Launcher, observer: Observer = SILENT) -> dict[str, Any]:
    """The model's size and counts, from a worker of their own: counting leaves hooks and settings behind."""
    key = (model, config.input_size, config.num_classes, config.mode)
    if key not in launcher.inspected:
        with launcher.start(config.timeout) as worker:
            counts = worker.call("inspect", observer.progress, model=asdict(model), config=asdict(config))
        launcher.inspected[key] = counts
    return launcher.inspected[key]


class Case:
    """A config on its way to a run: its model, counts, recipe, and the parts of --fast that have failed."""

    def __init__(self, config: Config, launcher: Launcher, observer: Observer = SILENT) -> None:
        self.asked = self.config = config
        self.model = registry.resolve(config.model)
        frameworks.check(config, self.model)
        self._launcher, self.observer = launcher, observer
        self.counts: dict[str, Any] = {}
        self.machine: dict[str, Any] = {}
        self.fallbacks: dict[str, str] = {}
        # Weights and a batch to start from, shared with the other side of a comparison.
        self.start_file: str | None = None

    @property
    def launcher(self) -> Launcher:
        return self._launcher.for_framework(self.asked.framework)

    def open(self) -> Session:
        """A fresh worker on the device, with `config` decided for that device."""
        if self.asked.procs and under_torchrun():
            raise UnusableMachine("torchrun already starts the ranks; drop --procs.")
        if self.asked.framework != "torch" and under_torchrun():
            raise UnusableMachine(f"torchrun starts only PyTorch's ranks, not --framework {self.asked.framework}.")
        if self.asked.framework == "oneflow" and (self.asked.procs or 1) > 1 and not self.machine:
            self.observer.notice("OneFlow's ranks listen on every network interface while they run.")
        self.observer.phase("Starting")
        session = Session(self.asked, self.launcher, self.observer)
        try:
            try:
                self._inspect()
            except WorkerFault:
                self._decide(session.opened())  # so that the failed row names its device
                raise
            self._decide(session.opened())
        except BaseException:
            session.close()
            raise
        return session

    def _inspect(self) -> None:
        self.counts = inspect(self.model, self.asked, self.launcher, self.observer)
        if self.asked.batch_size < self.counts["min_batch"]:
            raise InputError(
                f"{self.model.name} cannot run batch 1 at size {self.counts['input_size']} in mode "
                f"{self.asked.mode}: BatchNorm and the like need more than one value per channel. "
                "Use -b 2, or --mode infer."
            )

    def _decide(self, machine: dict[str, Any]) -> None:
        self.machine = machine
        if reason := self.machine["cpu_reason"]:
            self.observer.notice(f"Running on the CPU: {reason}.")
        size = self.counts.get("input_size") or self.asked.input_size or self.model.size
        self.config = replace(planning.resolve(self.asked, self.counts | self.machine, self.fallbacks), input_size=size)

    def plan(self, machine: dict[str, Any] | None = None) -> None:
        """Decides `config` without running it. Known facts of the machine spare opening its device."""
        if machine:
            self._inspect()
            self._decide(machine)
        else:
            self.open().close()

    def start(self) -> Session:
        """A fresh, warm worker. Parts that only --fast asked for are dropped if they fail."""
        while True:
            session = self.open()
            try:
                session.prepare(self.model, self.config, self.start_file)
                session.warm_up()
            except BaseException as error:
                session.close()
                if not (isinstance(error, WorkerFault) and error.part):
                    raise
                self._fall_back(error.part, error)
            else:
                return session

    def _fall_back(self, part: str, fault: WorkerFault) -> None:
        name = f"--precision {self.config.precision}" if part == "precision" else option(part)
        if getattr(self.asked, part) is not None or part in self.fallbacks:
            raise WorkerFault("failed", f"{name} failed: {fault}. Run without it", part) from fault
        self.fallbacks[part] = f"{name} failed: {fault}"
        self.observer.notice(f"{self.fallbacks[part]}. Going on without it.")

    def unsuited_parts(self) -> dict[str, Any]:
        """The parts that --fast leaves out of this case, turned off."""
        return {part: False for part in SWITCHES if not getattr(self.config, part)}

    def key(self) -> Key:
        """The comparison key that the run will have, unless a part falls back."""
        return comparison_key(self.run([], WorkerFault("failed", "")).row())

    def run(self, sessions: list[Session], fault: WorkerFault | None = None) -> Run:
        return assemble(self.model, self.config, self.counts | self.machine, sessions, self.fallbacks, fault)


def measure(config: Config, launcher: Launcher, observer: Observer = SILENT) -> Run:
    """Raises InputError for a case that cannot be run. Any other fault becomes the run's status."""
    case = Case(config, launcher, observer)
    sessions: list[Session] = []
    try:
        while len(sessions) < config.repeats:
            recipe_so_far = case.config
            with case.start() as session:
                session.sample()
                session.finish()
                if not sessions or case.config != recipe_so_far:
                    session.diagnose(case.model, case.config)
            # Repeats that came before a fallback measured another recipe.
            sessions = [*sessions, session] if case.config == recipe_so_far else [session]
    except WorkerFault as fault:
        return case.run([], fault)
    return case.run(sessions)
