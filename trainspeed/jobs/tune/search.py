"""Search for the fastest recipe: change one thing at a time, and keep it if it is faster and trains alike."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from trainspeed.compare.pooling import interval
from trainspeed.errors import InputError
from trainspeed.jobs import planning
from trainspeed.jobs.launch.workers import Launcher, WorkerFault
from trainspeed.jobs.model_case import Case, measure
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.jobs.tune.equivalence import Referee
from trainspeed.record import Run
from trainspeed.spec.config import WHOLE_LIMITS, Config

SMALLEST_GAIN = 1.02
TRIAL_S, CONFIRM_S = 2.0, 5.0
# Compiling is not begun with less time left than this.
COMPILE_GUESS_S = 20.0

Change = dict[str, Any]


class OutOfTime(Exception):
    pass


class _Deadline(Observer):
    """Ends a trial, and with it its worker, when the time is up."""

    def __init__(self, inner: Observer, deadline: float) -> None:
        self.inner, self.deadline, self.title = inner, deadline, ""

    def phase(self, text: str) -> None:
        self.inner.phase(f"{self.title}: {text}")

    def progress(self, share: float | None = None, text: str = "") -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        self.inner.progress(share, text)


@dataclass
class Trial:
    change: Change
    config: Config
    run: Run | None = None
    # Why it was not kept, if it was not.
    rejected: str | None = None


@dataclass
class Tuning:
    # The stock run first, then each change that was kept.
    ladder: list[Trial]
    rejected: list[Trial] = field(default_factory=list)
    # The ladder's last recipe, measured again in a fresh process.
    confirmed: Run | None = None

    @property
    def holds(self) -> bool:
        """Whether the fresh process bore the gain out."""
        return bool(self.confirmed and _is_faster(self.confirmed, self.ladder[0].run))


def _is_faster(run: Run, other: Run | None) -> bool:
    assert other and other.throughput
    if not run.throughput:
        return False
    return run.throughput > SMALLEST_GAIN * other.throughput and interval(run.row())[0] > other.throughput


def describe(change: Change) -> str:
    return " + ".join(
        name.replace("_", "-") if v is True else f"batch {v}" if name == "batch_size" else v
        for name, v in change.items()
    )


class Tuner:
    """What `config` names is held; the rest is searched."""

    def __init__(self, config: Config, holds_batch: bool, launcher: Launcher, observer: Observer = SILENT) -> None:
        self.asked, self.holds_batch, self.launcher, self.observer = config, holds_batch, launcher, observer

    def tune(self, budget_s: float) -> Tuning:
        started = time.monotonic()
        stock = replace(self.asked, max_time=min(CONFIRM_S, budget_s / 10))
        run = measure(stock, self.launcher, self.observer)
        while run.status == "oom" and not self.holds_batch and stock.batch_size > 2:
            self.observer.notice(f"Batch {stock.batch_size} does not fit; starting from {stock.batch_size // 2}.")
            stock = replace(stock, batch_size=stock.batch_size // 2)
            run = measure(stock, self.launcher, self.observer)
        self.result = Tuning([Trial({}, stock, run)])
        if run.status != "ok":
            return self.result
        self.case = Case(stock, self.launcher)
        self.case.plan()
        self.result.ladder[0].config = self.case.config
        # The confirmation will take about as long as the stock run, less the framework's import.
        self._run_cost_s = stock.max_time + sum(s[1] for s in run.details["warmup"]) + 1
        self._clock = _Deadline(self.observer, started + budget_s - self._run_cost_s)
        self._referee = Referee(self.case.model, self.launcher, self._clock)
        for change in self._changes():
            self._try(change)
        self.observer.phase("Confirming the winner")
        if len(self.result.ladder) > 1:
            winner = replace(self.best.config, max_time=stock.max_time)
            self.result.confirmed = measure(winner, self.launcher, self.observer)
        return self.result

    @property
    def best(self) -> Trial:
        return self.result.ladder[-1]

    def _is_open(self, part: str) -> bool:
        facts = self.case.counts | self.case.machine
        if part == "fused_optimizer" and not (self.asked.optimizer or facts["default_optimizer"]):
            return False
        return getattr(self.asked, part) is None and not planning.obstacle(part, self.asked, facts)

    def _changes(self) -> Iterator[Change]:
        """Cheap and promising first. It reads the ladder as it goes, so each change builds on the best so far."""
        machine, stock = self.case.machine, self.best.run
        assert stock
        parts = ["channels_last", "cudnn_benchmark", "fused_optimizer", "cuda_graph"]
        cheap: list[Change] = [{part: True} for part in parts if self._is_open(part)]
        if self._is_open("precision") and machine["half"]:
            cheap.insert(0, {"precision": machine["half"]})
        if stock.limited_by == "host":  # No other gain can show until the host is out of the way.
            cheap.sort(key=lambda change: "cuda_graph" not in change)
        for change in cheap:
            yield change
            if "precision" in change and machine["tf32"] and self.best.config.precision == "stock":
                yield {"precision": "tf32"}
        # Before compiling, which each new batch size would have to repeat.
        while not self.holds_batch and (batch := 2 * self.best.config.batch_size) <= WHOLE_LIMITS["batch_size"][1]:
            yield {"batch_size": batch}
            if self.best.config.batch_size != batch:
                break
        if self._is_open("compile"):
            if rewrite := self._is_open("rewrite") and machine["device_type"] == "cuda":
                yield {"compile": True, "rewrite": True}
            if not rewrite or not self.best.config.compile:
                yield {"compile": True}
        # What did not pay at first may pay beside the later changes.
        for trial in list(self.result.rejected):
            is_stale = replace(self.best.config, **trial.change) not in (trial.config, self.best.config)
            if trial.change in cheap and trial.run and trial.run.status == "ok" and is_stale:
                yield trial.change
                again = self.result.rejected[-1]
                is_untimed = again is not trial and again.change == trial.change and not again.run
                self.result.rejected.remove(again if is_untimed else trial)

    def _try(self, change: Change) -> None:
        trial = Trial(change, replace(self.best.config, **change))
        self._clock.title = f"Trying {describe(change)}"
        try:
            trial.rejected = self._judge(trial)
        except OutOfTime:
            trial.rejected = "the budget ran out"
        except (InputError, WorkerFault) as error:
            trial.rejected = str(error).rstrip(".")
        (self.result.rejected if trial.rejected else self.result.ladder).append(trial)

    def _judge(self, trial: Trial) -> str | None:
        cost = self._run_cost_s / 2 + (COMPILE_GUESS_S if "compile" in trial.change else 0)
        if time.monotonic() + cost > self._clock.deadline:
            return "not tried: too little of the budget was left"
        if trial.config.cuda_graph and trial.config.precision == "fp16" and self._is_open("fused_optimizer"):
            trial.config = replace(trial.config, fused_optimizer=True)
        run = trial.run = measure(
            replace(trial.config, max_time=min(TRIAL_S, trial.config.max_time)), self.launcher, self._clock
        )
        if run.error or "spilled" in run.flags:
            return (run.error or "it spills to the host").rstrip(".")
        if not _is_faster(run, self.best.run):
            assert run.throughput and self.best.run and self.best.run.throughput
            return f"no clear gain ({run.throughput / self.best.run.throughput:.2f} x)"
        return None if "batch_size" in trial.change else self._disagreement(trial.config)

    def _disagreement(self, config: Config) -> str | None:
        self._clock.phase("Comparing with the eager model")
        while True:
            try:
                problem = self._referee.compare(config).problem
            except WorkerFault as fault:
                if fault.status != "oom" or config.batch_size < 4:
                    raise
                config = replace(config, batch_size=config.batch_size // 2)  # The fp32 model needs more memory.
            else:
                return problem and f"it does not train like the eager model: {problem}"
