"""Decides which default changes to keep for a group of models, by timing them during training.

The search is written as a generator. The controller sends it each step of the script, so a `yield`
waits for the next step, and `yield from` runs a part of the search that takes several steps.

A "window" is a short run of consecutive steps that are timed together. A "trial" times pairs of
windows, one with the new changes (the candidate) and one without them (the baseline).
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from statistics import fmean, median
from time import perf_counter
from typing import NamedTuple, Protocol, TypeVar

from trainspeed.core import stats, units
from trainspeed.core.switches import DEFAULT_CHANGES, SCRIPT_CHANGES
from trainspeed.features.watch.messages import NEVER_APPLIED, NOT_FASTER, Speedup
from trainspeed.features.watch.worker.fast import windows
from trainspeed.features.watch.worker.fast.budget import Budget
from trainspeed.features.watch.worker.fast.context import Changes
from trainspeed.features.watch.worker.fast.ranks import NOTICE_STEPS, Channel
from trainspeed.features.watch.worker.fast.windows import Step, Window

Result = TypeVar("Result")
# A part of the search, which receives steps until it returns its result.
TakesSteps = Generator[None, Step, Result]

# A timing window lasts about this long, but has at least MIN_WINDOW_STEPS steps.
WINDOW_S = 0.3
MIN_WINDOW_STEPS = 5
# Steps that are longer than this vary little, so a window needs only SHORTEST_WINDOW_STEPS of them.
LONG_STEP_S = 1.0
SHORTEST_WINDOW_STEPS = 2
# The first steps with other changes are not timed, as the GPU may still be running earlier steps.
SETTLING_STEPS = 2
# The models are observed for this many windows before anything is changed.
OBSERVED_WINDOWS = 3
# With six pairs or more, the range of the gains covers their true median with 95% confidence.
SPEEDUP_PAIRS = 6
# A window is tried up to this many times if none of its steps can be timed.
MAX_WINDOW_ATTEMPTS = 5
# A trial is tried up to this many times if one of its changes fails or is postponed.
MAX_TRIAL_ATTEMPTS = 6
# While the search has nothing to time, it wakes up at this interval.
POLL_S = 0.5
# The wait for the loader is averaged over this many steps, which span several bursts of batches.
RECENT_STEPS = 64
# On a CPU, compiling is tried only if the models and optimizers take at least this share of a step.
MIN_SHARE_TO_COMPILE = 0.2


class SearchTarget(Protocol):
    """The models and optimizers that a search speeds up. `Selection` describes the attributes."""

    active: Changes
    on_trial: Changes
    used: set[str]
    is_on_gpu: bool

    def finish_observing(self) -> None:
        """Ends the first phase, in which the models run unchanged and are only observed."""

    def compiles_attention(self) -> bool:
        """Returns whether compiling would include the attention of all the models."""

    def obstacle(self, change: str) -> str | None:
        """Returns the reason why no model or optimizer can have this change, if there is one."""

    def preparation_s(self, changes: Changes, step_s: float) -> float:
        """Estimates the time that checking, autotuning and compiling these changes will take."""

    def steps_left(self, step_s: float) -> float:
        """Returns the number of steps that the job has left, or infinity if that is unknown."""

    def seconds_between(self, steps: list[Step]) -> list[float]:
        """Returns the time from the end of each step to the end of the next.

        On a GPU, it waits until the last step has finished.
        """

    def end_trial(self) -> None:
        """Frees whatever only the changes that are no longer active needed."""


@dataclass
class WindowPairs:
    """Pairs of timing windows, each with one window for the baseline and one for the candidate."""

    # For each pair, the candidate's speed divided by the baseline's.
    gains: list[float] = field(default_factory=list)
    baseline: list[Window] = field(default_factory=list)
    candidate: list[Window] = field(default_factory=list)


class _WonTrial(NamedTuple):
    changes: Changes
    gain: float


class _MeasuredSpeedup(NamedTuple):
    changes: Changes
    speedup: Speedup


class Search:
    """Tries the default changes one after another, within the budget, and keeps the faster ones."""

    def __init__(
        self, target: SearchTarget, budget: Budget, warmup_steps: int, channel: Channel | None
    ) -> None:
        self._target = target
        self._budget = budget
        self._channel = channel
        # The controller keeps this count up to date, even while the search sleeps.
        self.steps = 0
        self._won_trials: list[_WonTrial] = []
        self._drop_reasons: dict[str, str] = {}
        self._measured: _MeasuredSpeedup | None = None
        # The latest step time with the kept changes.
        self._step_s = 0.0
        # The share of that time that the host spends in the models and optimizers.
        self._training_share = 1.0
        # The search needs no steps before this time.
        self.sleeps_until = 0.0
        self.has_observed = False
        self.is_timing = False
        self.is_finished = False
        self._recent_steps: deque[Step] = deque(maxlen=RECENT_STEPS)
        self._generator = self._run(warmup_steps)
        next(self._generator)

    def send(self, step: Step) -> None:
        """Advances the search by one step of the script."""
        if not (step.begins_epoch or step.is_interrupted):
            self._recent_steps.append(step)
        self._generator.send(step)

    # The results so far.

    @property
    def kept(self) -> Changes:
        """The changes that won their trials, and have not failed since."""
        winners: set[str] = set()
        for trial in self._won_trials:
            winners |= trial.changes
        has_rewrites = "rewrite" in winners and not self._target.obstacle("rewrite")
        if has_rewrites and self._target.compiles_attention():
            # One of the rewrites limits cuDNN's attention to a few sequence lengths. That is faster
            # than turning it off, which is what the change "attention" does.
            winners.discard("attention")
        return frozenset(change for change in winners if not self._target.obstacle(change))

    def gains(self) -> list[tuple[list[str], float]]:
        """Returns, for each trial that was won, its changes that are still kept, and its gain."""
        kept = self.kept
        gains = []
        for trial in self._won_trials:
            names = [name for name in SCRIPT_CHANGES if name in trial.changes & kept]
            gains.append((names, trial.gain))
        return gains

    def speedup(self) -> Speedup | None:
        """Returns the speedup of all the kept changes together, if that has been measured."""
        if self._measured and self._measured.changes == self.kept:
            return self._measured.speedup
        return None

    def why_not_kept(self, change: str) -> str:
        if obstacle := self._target.obstacle(change):
            return obstacle
        if any(change in trial.changes for trial in self._won_trials):
            # Only "attention" can win its trial and not be kept without an obstacle. See `kept`.
            return f"{SCRIPT_CHANGES['rewrite']} have taken its place"
        return self._drop_reasons.get(change, "the script ended before it was timed")

    def _drop(self, changes: Iterable[str], reason: str) -> None:
        """Records the reason to report for these changes if they end up not being kept."""
        self._drop_reasons |= dict.fromkeys(changes, reason)

    # The order of the trials.

    def _run(self, warmup_steps: int) -> TakesSteps[None]:
        yield from self._observe(warmup_steps)
        yield from self._try_change("fused_optimizer")
        # cuDNN tunes only for layouts that it has not seen yet, so autotuning must begin together
        # with the new layout.
        yield from self._try_change("channels_last", "cudnn_benchmark")
        yield from self._try_change("attention")
        # Measuring the speedup takes many steps. If compiling can start now, that goes first.
        compiling = self._possible(frozenset({"compile", "rewrite"}))
        if "compile" not in compiling or self._why_too_costly(compiling):
            yield from self._measure_speedup()
        share = self._improvable_share()
        if share < MIN_SHARE_TO_COMPILE:
            reason = f"the model and the optimizer take only {share:.0%} of a step"
            self._drop(["compile", "rewrite"], reason)
        else:
            yield from self._try_change("compile", "rewrite")
        if "compile" in self.kept:
            # The optimizer is a larger share of the shorter step, so fusing it may pay off now.
            yield from self._try_change("fused_optimizer")
        yield from self._measure_speedup()

        self.is_finished = True
        if self._channel:
            self._channel.announce(self.kept, self.steps, is_last=True)
            self._channel = None
        # If a change fails later, the speedup is measured again without it.
        while True:
            yield from self._sleep()
            if self._target.active != self.kept:
                yield from self._end_trial()
                yield from self._measure_speedup()

    def _observe(self, warmup_steps: int) -> TakesSteps[None]:
        """Lets the script run unchanged, and measures its step time."""
        for _ in range(warmup_steps):
            step = yield
        next_step = yield
        # This rough step time only sets the length of the first window.
        self._step_s = next_step.ended_at - step.ended_at
        for _ in range(OBSERVED_WINDOWS):
            yield from self._time_window(frozenset())
        self._target.finish_observing()
        self.has_observed = True

    def _try_change(self, change: str, *companions: str) -> TakesSteps[None]:
        """Tries a change, together with those of its companions that are possible."""
        for _ in range(MAX_TRIAL_ATTEMPTS):
            new_changes = self._possible(frozenset({change, *companions}) - self.kept)
            if change not in new_changes:
                break
            yield from self._wait_until_affordable(new_changes)
            is_decided = yield from self._run_trial(change, new_changes)
            if is_decided:
                return
        if companions:
            # A companion is never tried alone, so it shares the reason of the main change.
            recorded_reason = self._drop_reasons.get(change, NEVER_APPLIED)
            self._drop(companions, self._target.obstacle(change) or recorded_reason)

    def _run_trial(self, main_change: str, new_changes: Changes) -> TakesSteps[bool]:
        """Times the kept changes with and without some new ones, and keeps those if they help.

        Returns False if the trial was cut short and should be repeated.
        """
        baseline = self.kept
        candidate = baseline | new_changes
        if "rewrite" in new_changes and self._target.compiles_attention():
            # The rewrites replace this change, as `kept` explains.
            candidate -= {"attention"}

        def is_valid() -> bool:
            return main_change in self._target.used and self._possible(new_changes) == new_changes

        def is_done(gains: list[float]) -> bool:
            return windows.is_faster(gains) is not None

        self._target.on_trial = new_changes
        self._target.used.clear()
        pairs = yield from self._time_pairs(baseline, candidate, is_done, is_valid)
        self._target.on_trial = frozenset()
        # This reason stands if the trial was cut short.
        self._drop(new_changes, NEVER_APPLIED)
        if pairs:
            gain = median(pairs.gains)
            self._charge_lost_time(pairs.candidate, relative_speed=gain)
            if windows.is_faster(pairs.gains):
                self._won_trials.append(_WonTrial(new_changes & self._target.used, gain))
            else:
                self._drop(new_changes, _not_faster(pairs.gains))
        yield from self._end_trial()
        return pairs is not None

    def _measure_speedup(self) -> TakesSteps[None]:
        """Times all the kept changes against none, and drops them if they are no faster.

        Multiplying the trials' gains would overstate the speedup, because a trial whose noise
        favored the candidate is more likely to have been won.
        """
        kept = self.kept
        if not kept or self.speedup():
            return
        pairs = yield from self._time_pairs(
            baseline=frozenset(),
            candidate=kept,
            is_done=lambda gains: len(gains) == SPEEDUP_PAIRS,
            is_valid=lambda: self.kept == kept,
        )
        if pairs:
            gain, low, high = stats.median_interval(pairs.gains)
            assert low is not None and high is not None
            self._charge_lost_time(pairs.baseline, relative_speed=1 / gain)
            if gain > 1:
                step_s = fmean(window.step_s for window in pairs.candidate)
                self._measured = _MeasuredSpeedup(kept, Speedup(gain, low, high, step_s))
            else:
                self._drop(kept, _not_faster(pairs.gains))
                self._won_trials.clear()
        yield from self._end_trial()

    def _end_trial(self) -> TakesSteps[None]:
        yield from self._activate(self.kept)
        self._target.end_trial()

    def _possible(self, changes: Changes) -> Changes:
        """Returns the default changes among these that have no obstacle."""
        return frozenset(
            name for name in changes if name in DEFAULT_CHANGES and not self._target.obstacle(name)
        )

    # The budget.

    def _improvable_share(self) -> float:
        """Returns the share of a step that the changes can shorten.

        On a GPU, the whole step counts, because the GPU may be busy while the host does other work.
        """
        return 1.0 if self._target.is_on_gpu else min(1.0, self._training_share)

    def _why_too_costly(self, changes: Changes) -> str | None:
        """Returns the reason to report if the budget does not allow a trial of these changes."""
        # If the candidate is much slower, its windows lose about one more window's worth of time.
        window_s = self._window_steps() * self._step_s
        cost_s = self._target.preparation_s(changes, self._step_s) + window_s
        steps_left = self._target.steps_left(self._step_s)
        is_length_known = not math.isinf(steps_left)
        if is_length_known:
            self._budget.remaining_s = steps_left * self._step_s * self._improvable_share()
        else:
            self._budget.remaining_s = 0
        return None if self._budget.allows(cost_s) else _too_costly(cost_s, is_length_known)

    def _wait_until_affordable(self, changes: Changes) -> TakesSteps[None]:
        while reason := self._why_too_costly(changes):
            self._drop(changes, reason)
            yield from self._sleep()
        for name in changes:
            self._drop_reasons.pop(name, None)

    def _charge_lost_time(self, timed: list[Window], relative_speed: float) -> None:
        """Charges the budget with the time that some windows lost by running at a lower speed."""
        total_s = sum(window.seconds for window in timed)
        self._budget.spend(total_s * max(0, 1 - relative_speed))

    def _sleep(self) -> TakesSteps[None]:
        self.sleeps_until = perf_counter() + POLL_S
        yield

    # Timing.

    def _time_pairs(
        self,
        baseline: Changes,
        candidate: Changes,
        is_done: Callable[[list[float]], bool],
        is_valid: Callable[[], bool],
    ) -> TakesSteps[WindowPairs | None]:
        """Times pairs of windows until `is_done`. Returns None if a window is invalid or untimed.

        The order is candidate, baseline, baseline, candidate, so that a steady drift in speed
        affects both equally.
        """
        pairs = WindowPairs()
        sides = [(candidate, pairs.candidate), (baseline, pairs.baseline)]
        self.is_timing = True
        try:
            while not is_done(pairs.gains):
                for changes, timed_windows in sides:
                    window = yield from self._time_window(changes)
                    if window is None or not is_valid():
                        return None
                    timed_windows.append(window)
                pairs.gains.append(
                    windows.gain(pairs.baseline[-1], pairs.candidate[-1], self._recent_steps)
                )
                sides.reverse()
        finally:
            self.is_timing = False
        return pairs

    def _activate(self, changes: Changes) -> TakesSteps[None]:
        """Switches to these changes, on all ranks in the same step."""
        if self._channel and changes != self._target.active:
            self._channel.announce(changes, self.steps)
            for _ in range(NOTICE_STEPS):
                yield
        self._target.active = changes

    def _window_steps(self) -> int:
        if self._step_s > LONG_STEP_S:
            return SHORTEST_WINDOW_STEPS
        return max(MIN_WINDOW_STEPS, math.ceil(WINDOW_S / self._step_s))

    def _time_window(self, changes: Changes) -> TakesSteps[Window | None]:
        """Times one window with these changes. Returns None if no step could be timed."""
        yield from self._activate(changes)
        settling_steps = 1 if self._step_s > LONG_STEP_S else SETTLING_STEPS
        for _ in range(settling_steps):
            previous = yield
        window_steps = self._window_steps()
        for _ in range(MAX_WINDOW_ATTEMPTS):
            steps = yield from self._collect_steps(previous, window_steps)
            seconds = self._target.seconds_between([previous, *steps])
            if window := windows.summarize(steps, seconds):
                if changes == self.kept:
                    self._step_s = window.step_s
                    self._training_share = window.training_s / window.seconds
                return window
            previous = steps[-1]
        return None

    def _collect_steps(self, previous: Step, count: int) -> TakesSteps[list[Step]]:
        """Returns the next `count` steps, or fewer if they take twice as long as expected."""
        deadline = previous.ended_at + 2 * count * self._step_s
        steps: list[Step] = []
        while len(steps) < count:
            step = yield
            steps.append(step)
            if len(steps) >= SHORTEST_WINDOW_STEPS and step.ended_at >= deadline:
                break
        return steps


def _not_faster(gains: list[float]) -> str:
    """Returns the reason to report for a change that lost its trial, with its range of gains."""
    lowest = units.ratio(min(gains))
    highest = units.ratio(max(gains))
    if lowest == highest:
        return f"{NOT_FASTER} ({lowest})"
    return f"{NOT_FASTER} (between {lowest} and {highest} in {len(gains)} comparisons)"


def _too_costly(cost_s: float, is_length_known: bool) -> str:
    """Returns the reason to report for a trial that the budget does not allow."""
    cost = f"trying it would take about {units.duration(cost_s, 2)}"
    if is_length_known:
        return f"{cost}, which the rest of the job would not repay"
    return f"{cost}, which is too long for a job of unknown length that has only run briefly"
