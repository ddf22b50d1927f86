"""Measures a model: plans a `Config`, runs the plan in worker processes, and returns a `Run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from trainspeed.benchmark import protocol, run_record
from trainspeed.benchmark.case import Case
from trainspeed.benchmark.launch import ranks
from trainspeed.benchmark.launch.launcher import Launcher
from trainspeed.benchmark.launch.workers import WorkerFault
from trainspeed.benchmark.model_session import ModelSession
from trainspeed.benchmark.planning import Planner
from trainspeed.core import model_arguments, privacy, refusals, registry
from trainspeed.core.comparability import ComparisonKey
from trainspeed.core.config import Config, flag_name
from trainspeed.core.counts import Counts, Setup
from trainspeed.core.errors import InputError, UnusableMachine
from trainspeed.core.frameworks import FRAMEWORKS
from trainspeed.core.machine import Machine
from trainspeed.core.observer import SILENT, Observer
from trainspeed.core.plan import Plan
from trainspeed.core.record import Run
from trainspeed.results.flags import with_flags

Result = TypeVar("Result")


def measure(config: Config, launcher: Launcher, observer: Observer = SILENT) -> Run:
    """Measures the model that a config describes. `Case.measure` says what this can raise."""
    return ModelCase(config, launcher, observer).measure()


def check(config: Config) -> registry.ModelRef:
    """Returns the config's model, or raises `InputError` if no device could run the config."""
    model = config.resolved_model()
    if ranks.under_torchrun() and config.procs:
        raise UnusableMachine("torchrun already starts the ranks; drop --procs.")
    if ranks.under_torchrun() and not FRAMEWORKS[config.framework].has_torchrun:
        raise UnusableMachine(
            f"torchrun starts only PyTorch's ranks, not --framework {config.framework}."
        )
    refusals.check(config, model, ranks.has_ranks(config))
    return model


def inspection(config: Config, for_any_recipe: bool = False) -> protocol.Inspect:
    """Returns the request that asks a worker to count the config's model.

    A recipe is a precision and a set of switches. The reply is enough to plan the config's own
    recipe. With `for_any_recipe`, the reply also has the facts that other recipes need.
    """
    model = config.resolved_model()
    changes_layers = bool(config.fast or config.rewrite or config.checkpointing)
    request = protocol.Inspect(
        model=model,
        input_size=config.input_size,
        num_classes=config.num_classes,
        mode=config.mode,
        device=config.device,
        with_acceleration=for_any_recipe or changes_layers,
    )
    if model.is_user_file:
        # A user's model may work only at its real batch size.
        return replace(request, batch_size=config.batch_size)
    return request


def count(
    config: Config, launcher: Launcher, observer: Observer = SILENT, for_any_recipe: bool = False
) -> Counts:
    """Returns the model's parameter count, FLOPs and other properties, cached in the launcher.

    Counting leaves hooks and settings behind, so it runs in a worker that is never timed.
    """
    request = inspection(config, for_any_recipe)
    if request not in launcher.inspected:
        with launcher.start(config.timeout) as worker:
            launcher.inspected[request] = worker.call(request, observer.progress)
    return launcher.inspected[request]


class ModelCase(Case[ModelSession]):
    """A model to measure.

    Here a "part" is one choice in the recipe: either a switch, or the precision. If a part that
    --fast chose fails, the case falls back: it is planned and started again without that part.
    """

    def __init__(
        self,
        config: Config,
        launcher: Launcher,
        observer: Observer = SILENT,
        for_any_recipe: bool = False,
    ) -> None:
        self.model = check(config)
        # True if `planner` will also be used to plan recipes other than the config's own.
        self._for_any_recipe = for_any_recipe
        super().__init__(config, launcher, observer)
        other_python = None if launcher.python == sys.executable else launcher.python
        self.planner = Planner(self.model, python=other_python)
        # The parts of --fast that have failed, and why.
        self.fallbacks: dict[str, str] = {}
        # A file with the weights and the batch to start from. Both sides of `ab` share one.
        self.start_file: str | None = None
        # The settings that the latest worker reported after it had built the model.
        self._setup: Setup | None = None

    @property
    def plan(self) -> Plan:
        """The plan. After `decide` or `start` has seen the device, only a fallback changes it."""
        return self.planner.decide(self.config, self.fallbacks)

    @property
    def counts(self) -> Counts:
        return count(self.config, self.launcher, self.observer, self._for_any_recipe)

    def decide(self, machine: Machine | None = None) -> Plan:
        """Returns the plan without running it. Passing the machine avoids opening the device."""
        if machine:
            self.planner.machine = machine
            self._count_model()
        else:
            self._open_session().close()
        return self.plan

    def key(self, failed: Collection[str] = ()) -> ComparisonKey:
        """Returns the comparison key that the run will have without the parts in `failed`."""
        plan = self.planner.decide(self.config, failed)
        return run_record.predicted_key(self.planner.as_run(plan), self.planner.machine)

    def start(self) -> ModelSession:
        return self.with_fallbacks(self._start_session)

    def _start_session(self) -> ModelSession:
        session = self._open_session()
        try:
            session.prepare(self.plan, self.start_file)
            self._setup = session.setup
            session.warm_up()
        except BaseException:
            session.close()
            raise
        return session

    def _open_session(self) -> ModelSession:
        """Starts a session, and gives the planner the model's counts and the machine."""
        task_count = ranks.unconnected_task_count()
        if task_count > 1:
            self.observer.notice(
                f"This may be one of {task_count} tasks of srun or mpirun. They do not train "
                "together, and each saves a run of its own. For one job on all GPUs, start "
                "torchrun once on each node: see docs/scaling.md."
            )
        self.observer.phase("Starting")
        session = ModelSession(self.config, self.launcher, self.observer)
        try:
            try:
                # The session's worker opens the device while another worker counts the model.
                self._count_model()
            except WorkerFault:
                # The failed run should still name its device.
                self.planner.machine = session.wait_until_open()
                raise
            self.planner.machine = session.wait_until_open()
        except BaseException:
            session.close()
            raise
        if reason := self.planner.machine.cpu_reason:
            self.observer.notice(f"Running on the CPU: {reason}.")
        return session

    def _count_model(self) -> None:
        """Gives the planner the model's counts, and checks the batch size against them."""
        counts = self.counts
        self.planner.counts = counts
        batch_size = self.config.batch_size
        if counts.fixed_batch_size not in (None, batch_size):
            raise InputError(
                f"make_batch() in {self.model.name} ignores batch_size={batch_size}, which would "
                "make the throughput wrong. Return tensors with that many samples, "
                f"or use -b {counts.fixed_batch_size}."
            )
        # The minimum is at most 2, so only a batch of 1 can be too small.
        if batch_size < counts.min_batch_size:
            raise InputError(
                f"{self.model.name} cannot run batch 1 at size {counts.input_size} in mode "
                f"{self.config.mode}: layers such as BatchNorm need more than one value "
                "per channel. Use -b 2, or --mode infer."
            )

    def with_fallbacks(self, attempt: Callable[[], Result]) -> Result:
        """Calls `attempt`. Whenever a part of --fast fails, drops the part and tries again."""
        while True:
            try:
                return attempt()
            except WorkerFault as fault:
                if not fault.part:
                    raise
                self._fall_back(fault.part, fault)

    def _fall_back(self, part: str, fault: WorkerFault) -> None:
        """Drops a failed part. Raises if the user asked for it, or if it was already dropped."""
        if part == "precision":
            flag = f"--precision {self.plan.recipe.precision}"
        else:
            flag = flag_name(part)
        reason = f"{flag} failed: {fault}"
        was_requested = getattr(self.config, part) is not None
        if was_requested or part in self.fallbacks:
            raise WorkerFault("failed", f"{reason}. Run without it", part) from fault
        self._setup = None
        self.fallbacks[part] = reason
        self.observer.notice(f"{reason}. Continuing without it.")

    def run(self, sessions: Sequence[ModelSession]) -> Run:
        first = sessions[0]
        run = self._untimed_run(first.plan, first.setup)
        return run_record.with_measurements(run, sessions)

    def failed_run(self, fault: WorkerFault) -> Run:
        run = self._untimed_run(self.plan, self._setup)
        return run_record.with_failure(run, fault.status, self._scrub(str(fault)))

    def _untimed_run(self, plan: Plan, setup: Setup | None) -> Run:
        """Returns a run with the settings, the machine, the counts and the fallbacks."""
        settings = self.planner.as_run(plan, setup).settings()
        run = run_record.new_run(settings, self.planner.machine, self.config)
        if counts := self.planner.counts:
            run = run_record.with_counts(run, counts, self._scrub)
        fallbacks = {part: self._scrub(reason) for part, reason in self.fallbacks.items()}
        return with_flags(run.with_details(fallbacks=fallbacks), fallback=bool(fallbacks))

    def _scrub(self, text: str) -> str:
        """Returns the text without private details, such as local paths, so it can be stored."""
        for path in model_arguments.find_paths(self.model.arguments):
            text = text.replace(path, privacy.path_placeholder(path))
        return privacy.scrub(text, [os.path.dirname(self.model.file)])
