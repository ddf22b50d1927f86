"""A against B: short blocks in turns between two live workers, over several fresh pairs of processes."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from trainspeed import summary
from trainspeed.jobs.ab import first_loss
from trainspeed.jobs.ab.gate import FEWEST_PAIRS, Gate
from trainspeed.jobs.ab.sides import Side
from trainspeed.jobs.launch.workers import Launcher, WorkerFault
from trainspeed.jobs.loader_case import LoaderCase
from trainspeed.jobs.model_case import Case
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.record import AB_METHOD, Run
from trainspeed.stats import Estimate

SIDES = ("baseline", "candidate")
# The processes differ more than their blocks do, so many short pairs beat a few long ones.
PAIR_S = 2.0


@dataclass
class Comparison:
    baseline: Run
    candidate: Run
    gate: Gate
    verdict: str
    ratio: Estimate | None = None
    pairs: int = 0
    error: str | None = None
    notes: list[str] = field(default_factory=list)

    def row(self) -> dict[str, Any]:
        """The candidate's row, with the comparison."""
        ratio = dict(zip(("ratio", "ratio_low", "ratio_high"), self.ratio or (None,) * 3, strict=True))
        return (
            self.candidate.row()
            | ratio
            | asdict(self.gate)
            | {
                "verdict": self.verdict,
                "error": self.error,
                "pairs": self.pairs,
                "baseline_id": self.baseline.id,
                "baseline_step_time_s": self.baseline.step_time_s,
            }
        )


class _Duel:
    def __init__(self, sides: list[Side], launchers: list[Launcher], observer: Observer) -> None:
        self.sides, self.observer = sides, observer
        self.cases: list[Any] = [
            LoaderCase(side.feed, side.config, launcher, observer)
            if side.feed
            else Case(side.config, launcher, observer)
            for side, launcher in zip(sides, launchers, strict=True)
        ]
        self.sessions: list[list[Any]] = [[], []]
        self.times: list[tuple[float, float]] = []
        self.both_fit = True
        self.doubt: str | None = None
        # The side that is being served, and so the one that a fault belongs to.
        self.active = 0

    def _case(self, index: int) -> Any:
        self.active = index
        return self.cases[index]

    def check_same_start(self, folder: str) -> None:
        """Where both run the same model, they get the same weights and batch, and must give the same loss."""
        if any(side.feed for side in self.sides):
            return
        for index in range(2):
            self._case(index).plan()
        if not first_loss.is_one_workload(self.cases):
            return
        self.observer.phase("Comparing first losses")
        name = "start.npz" if any(side.config.framework == "oneflow" for side in self.sides) else "start"
        losses = []
        for index in range(2):
            self.cases[index].start_file = os.path.join(folder, name)
            losses += first_loss.first_losses(self._case(index))
        self.doubt = first_loss.judge(self.cases, losses)

    def add_pair(self, pair_s: float) -> None:
        first, second = (0, 1) if len(self.times) % 2 == 0 else (1, 0)
        sessions: dict[int, Any] = {}
        with contextlib.ExitStack() as stack:
            sessions[first] = stack.enter_context(self._case(first).start())
            if self.both_fit:
                try:
                    sessions[second] = stack.enter_context(self._case(second).start())
                except WorkerFault as fault:
                    if fault.status != "oom":
                        raise
                    self.both_fit = False
            if self.both_fit:
                self._sample(sessions, [first, second, second, first], pair_s)
            else:
                self._sample(sessions, [first], pair_s / 2)
                sessions[first].close()
                sessions[second] = stack.enter_context(self._case(second).start())
                self._sample(sessions, [second], pair_s / 2)
        for index in range(2):
            self.sessions[index].append(sessions[index])
        baseline, candidate = (summary.step_time(sessions[index].sampler.samples).value for index in range(2))
        self.times.append((baseline, candidate))

    def _sample(self, sessions: dict[int, Any], order: list[int], seconds: float) -> None:
        """In the order A B B A, a steady drift falls on both sides alike."""
        self.observer.phase(f"Timing pair {len(self.times) + 1}")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline or len(sessions[order[0]].sampler.samples) < 2:
            for self.active in order:
                sessions[self.active].sampler.take()
            self.observer.progress()
        for index in set(order):
            self.active = index
            sessions[index].finish()

    def runs(self, stop_reason: str, fault: WorkerFault | None) -> list[Run]:
        made, pair_id = [], f"p{secrets.token_hex(8)[:15]}"
        for index, case in enumerate(self.cases):
            for session in self.sessions[index]:
                session.sampler.stop_reason = stop_reason
            own = fault if index == self.active else fault and WorkerFault("failed", f"The {SIDES[1 - index]} failed")
            run = case.run([] if own else self.sessions[index], own)
            marks = {
                "method": AB_METHOD,
                "pair_id": pair_id,
                "side": SIDES[index],
                "variant": self.sides[index].variant(),
            }
            made.append(replace(run, **marks))
        return made


def compare(
    baseline: Side,
    candidate: Side,
    gate: Gate,
    budget_s: float,
    launcher_for: Callable[[Side], Launcher],
    observer: Observer = SILENT,
) -> Comparison:
    deadline = time.monotonic() + budget_s
    duel = _Duel([baseline, candidate], [launcher_for(baseline), launcher_for(candidate)], observer)
    verdict, pair_cost_s = "inconclusive", 0.0
    try:
        with tempfile.TemporaryDirectory(prefix="trainspeed-") as folder:
            duel.check_same_start(folder)
            while not duel.times or (verdict == "inconclusive" and time.monotonic() + pair_cost_s < deadline):
                began = time.monotonic()
                duel.add_pair(min(PAIR_S, budget_s / 20))
                # The first pair may have compiled, so it is no guide to the next.
                pair_cost_s = time.monotonic() - began if len(duel.times) > 1 else 0.0
                ratio, verdict = gate.judge(duel.times)
    except WorkerFault as fault:
        runs = [run.sealed() for run in duel.runs("", fault)]
        return Comparison(runs[0], runs[1], gate, "fail", error=f"The {SIDES[duel.active]}: {runs[duel.active].error}")
    first, second = duel.runs("max_time" if verdict == "inconclusive" else "verdict", None)
    second = replace(second, ratio=ratio.value, ratio_low=ratio.low, ratio_high=ratio.high, verdict=verdict)
    result = Comparison(first.sealed(), second.sealed(), gate, verdict, ratio, len(duel.times))
    if duel.doubt:
        result.notes.append(duel.doubt)
    if not duel.both_fit:
        result.notes.append("Both sides do not fit in memory at once, so whole processes took turns.")
    if len(duel.times) < FEWEST_PAIRS:
        result.notes.append(f"A verdict needs {FEWEST_PAIRS} pairs of processes; raise --max-time.")
    if first.samples_per_step != second.samples_per_step:
        result.notes.append("The sides' steps hold different numbers of samples, and the ratio is of step times.")
    return result


def compare_stored(baseline: Run, candidate: Run, gate: Gate) -> Comparison:
    """The interval runs from the worst to the best case that the two runs' own intervals allow."""
    if not baseline.step_time_s or not candidate.step_time_s:
        broken = candidate if baseline.step_time_s else baseline
        return Comparison(baseline, candidate, gate, "fail", error=f"Run {broken.id} ended as {broken.status}.")
    low = baseline.ci_low_s and candidate.ci_high_s and baseline.ci_low_s / candidate.ci_high_s
    high = baseline.ci_high_s and candidate.ci_low_s and baseline.ci_high_s / candidate.ci_low_s
    if baseline.pair_id and baseline.pair_id == candidate.pair_id and baseline.side != candidate.side:
        # Their own interval allows for having stopped early.
        low, high = candidate.ratio_low, candidate.ratio_high
        if baseline.ratio_low and baseline.ratio_high:
            low, high = 1 / baseline.ratio_high, 1 / baseline.ratio_low
    ratio = Estimate(baseline.step_time_s / candidate.step_time_s, low, high)
    verdict = gate.verdict(ratio, Estimate(candidate.step_time_s, candidate.ci_low_s, candidate.ci_high_s))
    result = Comparison(baseline, candidate, gate, verdict, ratio)
    if min(baseline.repeats or 1, candidate.repeats or 1) < 2:
        result.notes.append("A run of one process flatters its interval, or has none. A live `ab` is safer.")
    return result
