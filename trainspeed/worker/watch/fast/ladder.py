"""Which changes are tried, in what order, and which are kept.

The ladder is a generator that is sent each step of the script. Every choice in it comes from figures that all ranks
have agreed on, so they all take the same turns.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Generator
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from trainspeed import paths, units
from trainspeed.spec.switches import SCRIPT_CHANGES
from trainspeed.watch_messages import NOT_FASTER
from trainspeed.worker import host
from trainspeed.worker.watch.fast import turns
from trainspeed.worker.watch.fast.feeding import SHORT_EPOCH
from trainspeed.worker.watch.fast.model import with_dependents
from trainspeed.worker.watch.fast.pools import Workers
from trainspeed.worker.watch.fast.turns import Step, Turn

if TYPE_CHECKING:
    from trainspeed.worker.watch.fast.speeder import Speeder

Result = TypeVar("Result")
Steps = Generator[None, Step, Result]
# A turn takes so many seconds and steps. Long steps need fewer, and the script's own turn is longer.
TURN_S, TURN_STEPS, LONG_STEP_S, FIRST_TURNS = 0.3, 5, 1.0, 3
SETTLING_STEPS, MOST_REPEATS, MOST_LOADER_PAIRS = 2, 5, 3
# The loader is worth a trial from this share of a step on.
NOTABLE_LOADING = 0.05
# Compiling takes at least so long, and saves at most this share of a step.
COMPILING_S, COMPILING_BY_BLOCK_S, COMPILING_FROM_CACHE_S, MOST_SAVED = 30, 15, 5, 0.5
SMALL_SHARE, LONGEST_GRAPHED_STEP_S = 0.2, 0.2
NOTHING_TO_GAIN = "the loader keeps up, or has all the workers that fit"
NO_WORKERS = Workers(0, False)


class Recipe(NamedTuple):
    changes: frozenset[str] = frozenset()
    workers: Workers | None = None

    def plus(self, *changes: str) -> Recipe:
        return self._replace(changes=self.changes.union(changes))


class Length(NamedTuple):
    """Of a turn: the steps before those that are timed, and what the number of those is a multiple of."""

    settling: int
    multiple: int = 1
    is_whole_epochs: bool = False
    most_pairs: int = turns.MOST_PAIRS


class Timed(NamedTuple):
    own: Turn
    # Over all ranks: the seconds for each element without and with the starts of epochs, and a step's elements.
    rate: float
    whole_rate: float
    size: float

    def is_like(self, other: Timed) -> bool:
        return math.isclose(self.size, other.size, rel_tol=0.1)


class Ladder:
    def __init__(self, speeder: Speeder) -> None:
        self._speeder, self._ranks = speeder, speeder.ranks
        self.recipe = Recipe()
        # The changes of each trial that won, with its gain; and why each other change is not in use.
        self.gains: list[tuple[list[str], float]] = []
        self.dropped = dict.fromkeys(speeder.watcher.asked.left_out, "you left it out")
        # The script's own turns, the latest with the recipe so far, and the time that trials have lost.
        self.own_turns: list[Turn] = []
        self.latest: Timed | None = None
        self.lost_s, self.is_from_cache = 0.0, False
        self._step_s = self._loading_share = self._training_share = 0.0
        # The step time at which each of these was no faster. A much shorter step is worth another trial.
        self._failed_workers: dict[Workers, float] = {}

    def climb(self) -> Steps[None]:
        yield from self._time_own_steps()
        self._speeder.settle()
        yield from self._try_earlier_decisions()
        yield from self._try_loader()
        yield from self._try("bf16")
        # cuDNN tunes only what it has not met, so that must come with a new layout.
        if (yield from self._try("channels_last", "cudnn_benchmark")) and self._forget_slowness_of("bf16"):
            yield from self._try("bf16")  # Tensor cores want both.
        yield from self._try("tf32")
        yield from self._try("attention")
        yield from self._try_loader()
        yield from self._try_compiling()
        yield from self._try("fused_optimizer")
        yield from self._try_loader(is_last=True)

    # Timing.

    def _time_own_steps(self) -> Steps[None]:
        for _ in range(self._speeder.first_steps):
            step = yield
        later = yield
        self._step_s = max(self._ranks.gather(later.ended_at - step.ended_at))
        for _ in range(FIRST_TURNS):
            if timed := (yield from self._turn(self.recipe, Length(settling=1))):
                self._note(timed)
        if not self.latest:
            raise RuntimeError("the script has no steps that do nothing but train")

    def _note(self, timed: Timed) -> None:
        """A turn with the recipe so far."""
        self.latest, turn = timed, timed.own
        figures = zip(*self._ranks.gather([turn.step_s, turn.loading_share, turn.training_share]), strict=True)
        self._step_s, self._loading_share, self._training_share = map(max, figures)
        if self.recipe == Recipe():
            self.own_turns.append(turn)

    def _turn(self, recipe: Recipe, length: Length) -> Steps[Timed | None]:
        """None if a change has failed, or if no step could be timed."""
        count = 2 if self._step_s > LONG_STEP_S else max(TURN_STEPS, math.ceil(TURN_S / self._step_s))
        self._speeder.use(recipe)
        for _ in range(MOST_REPEATS):
            steps = []
            for _ in range(length.settling + length.multiple * math.ceil(count / length.multiple)):
                steps.append((yield))
                if self._speeder.failures and self._ranks.count == 1:
                    break
            seconds = self._speeder.seconds_of(steps)
            self._count_lost_time(steps, seconds)
            turn = turns.turn_of(steps[length.settling :], seconds[length.settling :])
            totals = turn and [sum(turn.seconds), sum(turn.sizes), len(turn.sizes), *turn.restarts]
            found = self._ranks.gather([self._speeder.failures, totals])
            if failures := {change: reason for each, _ in found for change, reason in each.items()}:
                self.drop_failed(failures)
                return None
            if turn and all(totals for _, totals in found):
                time, size, number, restart_s, restart_size = map(sum, zip(*(each for _, each in found), strict=True))
                return Timed(turn, time / size, (time + restart_s) / (size + restart_size), size / number)
        return None

    def _count_lost_time(self, steps: list[Step], seconds: list[float]) -> None:
        """Beyond what those steps would have taken with the recipe so far."""
        if self.latest:
            usual, rate = min(step.other_work for step in steps), self.latest.own.rate
            self.lost_s += max(
                0,
                sum(
                    time - rate * step.size
                    for step, time in zip(steps, seconds, strict=True)
                    if step.has_compiled or not (step.has_paused(usual) or step.begins_epoch)
                ),
            )

    def _length(self, candidate: Recipe) -> Length:
        if candidate.workers == self.recipe.workers or not candidate.workers:
            return Length(1 if self._step_s > LONG_STEP_S else SETTLING_STEPS)
        feeder = self._speeder.feeder
        epoch = max(self._ranks.gather(feeder.epoch_length() if feeder else math.inf))
        if epoch <= SHORT_EPOCH:
            return Length(SETTLING_STEPS, epoch, is_whole_epochs=True, most_pairs=MOST_LOADER_PAIRS)
        # Batches that lie ready hide a slow loader, and workers deliver in rounds.
        return Length(
            SETTLING_STEPS + 2 * candidate.workers.number, candidate.workers.number, most_pairs=MOST_LOADER_PAIRS
        )

    def _trial(self, candidate: Recipe, names: list[str]) -> Steps[bool]:
        """Takes turns with and without, and keeps the candidate if it is faster."""
        assert self.latest
        length, gains = self._length(candidate), list[float]()
        self._speeder.on_trial, is_faster = names, None
        while is_faster is None and (ours := (yield from self._turn(candidate, length))):
            if not gains and ours.is_like(self.latest) and self.latest.rate > turns.PLAIN_GAIN * ours.rate:
                gains, is_faster = [self.latest.rate / ours.rate], True
            elif plain := (yield from self._turn(self.recipe, length)):
                self._note(plain)
                gains.append(plain.whole_rate / ours.whole_rate if length.is_whole_epochs else plain.rate / ours.rate)
                is_faster = turns.is_faster(gains, ours.is_like(plain), length.most_pairs)
            else:
                break
        self._speeder.on_trial = []
        if is_faster and ours:
            for name in self.recipe.changes - candidate.changes:
                self.dropped[name] = f"{SCRIPT_CHANGES['rewrite']} have taken its place"
            self.recipe = candidate
            self.gains.append((names, geometric_mean(gains)))
            self.dropped = {name: reason for name, reason in self.dropped.items() if name not in names}
            self._note(ours)
        elif is_faster is not None:
            reason = f"{NOT_FASTER} ({units.ratio(geometric_mean(gains))})"
            self.dropped |= {name: reason for name in names if name not in self.kept}
        self._speeder.use(self.recipe, is_final=True)
        self._store_decisions()
        return bool(is_faster)

    # Failures.

    @property
    def kept(self) -> set[str]:
        return {*self.recipe.changes, *(["loader"] if self.recipe.workers else [])}

    def drop_failed(self, failures: dict[str, str]) -> None:
        self._speeder.failures = {}
        for change, reason in failures.items():
            self.undo(change, reason)

    def undo(self, change: str, reason: str) -> None:
        gone = with_dependents(change)
        self.dropped |= {name: reason for name in gone if name == change or name in self.kept}
        self.recipe = Recipe(self.recipe.changes - gone, None if change == "loader" else self.recipe.workers)
        self.gains = [
            (left, gain) for names, gain in self.gains if (left := [name for name in names if name not in gone])
        ]

    # The rungs.

    def _can_try(self, change: str) -> bool:
        if change in self.kept:
            return False
        reason = self.dropped.get(change) or self._ranks.first_reason(self._speeder.obstacle(change))
        if reason:
            self.dropped[change] = reason
        return not reason

    def _try(self, change: str, *companions: str) -> Steps[bool]:
        """The companions come along where they can, and are not tried without it."""
        names = [name for name in (change, *companions) if self._can_try(name)]
        if change not in names:
            self.dropped |= dict.fromkeys(names, f"it is tried only together with {SCRIPT_CHANGES[change]}")
            return False
        candidate = self.recipe.plus(*names)
        if "rewrite" in names:  # One of the rewrites keeps cuDNN's attention to a few lengths, which is better still.
            candidate = candidate._replace(changes=candidate.changes - {"attention"})
        return (yield from self._trial(candidate, names))

    def _forget_slowness_of(self, change: str) -> bool:
        """Whether it was no faster. What has been kept since may have changed that."""
        was_no_faster = self.dropped.get(change, "").startswith(NOT_FASTER)
        if was_no_faster:
            del self.dropped[change]
        return was_no_faster

    def _why_compiling_cannot_repay(self, least_s: float | None = None) -> str | None:
        least_s = least_s or (COMPILING_BY_BLOCK_S if self._speeder.is_by_block() else COMPILING_S)
        steps = min(self._ranks.gather(self._speeder.steps_left(self._step_s)))
        # A card may go on with the model's work while the host is elsewhere.
        share = self._training_share if self._speeder.device.type == "cpu" else 1
        if share < SMALL_SHARE:
            return f"the model and the optimizer take only {share:.0%} of a step"
        if steps * self._step_s * share * MOST_SAVED >= least_s:
            return None
        return f"the {units.duration(steps * self._step_s, 2)} of training that were left could not repay it"

    def _try_compiling(self) -> Steps[None]:
        """All three at once, as each form takes a compilation, and only with a graph may the host keep up."""
        if self._can_try("compile") and (reason := self._why_compiling_cannot_repay()):
            self.dropped["compile"] = reason
        if self._step_s > LONGEST_GRAPHED_STEP_S and self._can_try("cuda_graph"):
            self.dropped["cuda_graph"] = "the steps are so long that launching them costs little"
        for _ in range(3):  # A part that fails is dropped, and the rest is tried again.
            yield from self._try("compile", "rewrite", "cuda_graph")
        # If the host was the limit, it may have hidden what 16 bits gain.
        if "cuda_graph" in self.kept and not self._why_compiling_cannot_repay() and self._forget_slowness_of("bf16"):
            yield from self._try("bf16")

    def _try_loader(self, is_last: bool = False) -> Steps[None]:
        """Again and again, since the loader may become the limit as the step gets shorter.

        Pinned memory and workers that stay alive gain little, and show best in the final, shortest step.
        """
        while self._loading_share >= NOTABLE_LOADING or (is_last and not self.recipe.workers):
            if not self.dropped.get("loader", NOT_FASTER).startswith((NOT_FASTER, NOTHING_TO_GAIN)):
                return
            if reason := self._ranks.first_reason(self._speeder.obstacle("loader")):
                self.dropped["loader"] = reason
                return
            assert self._speeder.feeder
            waiting_share = self._loading_share if self._loading_share >= NOTABLE_LOADING else 0
            workers = self._speeder.feeder.better_workers(waiting_share, self._speeder.device.type == "cuda")
            workers = min(Workers(*each) if each else NO_WORKERS for each in self._ranks.gather(workers))
            if workers == NO_WORKERS or self._step_s > self._failed_workers.get(workers, math.inf) / turns.PLAIN_GAIN:
                self.dropped.setdefault("loader", NOTHING_TO_GAIN)
                return
            if not (yield from self._trial(self.recipe._replace(workers=workers), ["loader"])):
                self._failed_workers[workers] = self._step_s
                self._store_decisions()
                return

    # A second start.

    def _store_decisions(self) -> None:
        if (file := self._speeder.decisions_file()) and self.recipe != Recipe():
            slower = {name: reason for name, reason in self.dropped.items() if reason.startswith(NOT_FASTER)}
            stored = {"changes": sorted(self.recipe.changes), "workers": self.recipe.workers, "slower": slower}
            host.optional(lambda: _write(file, stored | {"failed_workers": list(self._failed_workers.items())}))

    def _try_earlier_decisions(self) -> Steps[None]:
        """All at once. They are checked and timed again, since the data and the machine may have changed."""
        file = self._speeder.decisions_file()
        if not (stored := self._ranks.gather(file and host.optional(lambda: _read(file)))[0]):
            return
        candidate = Recipe(frozenset(stored["changes"]), stored["workers"] and Workers(*stored["workers"]))
        names = [
            name for name in SCRIPT_CHANGES if name in candidate.changes or (name == "loader" and candidate.workers)
        ]
        if any(self._ranks.first_reason(self._speeder.obstacle(name)) for name in names):
            return
        if "compile" in names and self._why_compiling_cannot_repay(COMPILING_FROM_CACHE_S):
            return
        left_out = dict(self.dropped)
        self.is_from_cache = yield from self._trial(candidate, names)
        self.dropped = left_out | (stored["slower"] if self.is_from_cache else {})
        if self.is_from_cache:
            self._failed_workers = {Workers(*workers): step_s for workers, step_s in stored["failed_workers"]}
            self._store_decisions()


def _write(file: Any, decisions: dict[str, Any]) -> None:
    os.makedirs(file.parent, exist_ok=True)
    with paths.replacing(file) as partial:
        partial.write_text(json.dumps(decisions), "utf-8")


def _read(file: Any) -> Any:
    return json.loads(file.read_text("utf-8"))
