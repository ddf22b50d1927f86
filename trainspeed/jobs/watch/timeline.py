"""Sort a watched script's time into steady steps and all that interrupts them, in bounded memory."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from trainspeed.record import Sample
from trainspeed.watch_messages import WatchedStep

KINDS = ("start-up", "data", "step", "evaluation", "checkpoints", "restarts", "other pauses")
# So many steps are held back at first, and remembered later, to know what a usual one is.
FIRST_STEPS, RECENT_STEPS = 40, 200
# A step is still warming up, or holds a pause, if it takes so many times the usual one, and so much longer.
WARM, PAUSE, PAUSE_S = 1.5, 5, 0.05
MOST_PAUSES_IN_A_ROW = 2
BLOCK_S, FEWEST_BLOCKS, MOST_BLOCKS, MOST_BINS = 0.2, 24, 400, 120


@dataclass
class Block:
    """Steady steps, in sum."""

    steps: int = 0
    seconds: float = 0.0
    wait_s: float = 0.0
    host_s: float = 0.0
    at_s: float = 0.0

    def __add__(self, later: Block) -> Block:
        times = (self.seconds + later.seconds, self.wait_s + later.wait_s, self.host_s + later.host_s)
        return Block(self.steps + later.steps, *times, later.at_s)


def _pattern(step: WatchedStep) -> tuple[int, int, bool]:
    return step.batches, step.other_batches, bool(step.restart_s)


def _is_slow(work_s: float, usual_s: float) -> bool:
    return work_s > PAUSE * usual_s + PAUSE_S


class Timeline:
    def __init__(self, start_up_s: float) -> None:
        self.elapsed_s, self.steps, self.warmup_steps, self.skipped = 0.0, 1, 1, 0
        self.totals = dict.fromkeys(KINDS, 0.0)
        # The seconds of each kind in stretches of equal length, which doubles whenever there are too many.
        self.bins, self.bin_s = list[list[float]](), 0.05
        self.blocks, self._open, self._block_turns = list[Block](), Block(), 1
        # Workers deliver in turns, so a block is a whole number of turns.
        self.turn = 1
        # Of the steady steps: how many had each number of samples, and each number of batches.
        self.samples, self.batches = Counter[int | None](), Counter[int]()
        self._held, self._recent, self._is_warm = list[WatchedStep](), deque[WatchedStep](maxlen=RECENT_STEPS), False
        self._slow_in_a_row, self._unexplained_s = 0, 0.0
        # Whether a usual step has batches of several loaders.
        self.mixes_loaders = False
        self.spend("start-up", start_up_s)

    def spend(self, kind: str, seconds: float) -> None:
        if seconds <= 0:
            return
        start, self.elapsed_s = self.elapsed_s, self.elapsed_s + seconds
        self.totals[kind] += seconds
        while self.elapsed_s > MOST_BINS * self.bin_s:
            self.bins += [[0.0] * len(KINDS)] * (len(self.bins) % 2)
            self.bins = [
                list(map(sum, zip(*pair, strict=True))) for pair in zip(self.bins[::2], self.bins[1::2], strict=True)
            ]
            self.bin_s *= 2
        for index in range(int(start / self.bin_s), int(self.elapsed_s / self.bin_s) + 1):
            if index == len(self.bins):
                self.bins.append([0.0] * len(KINDS))
            overlap = min(self.elapsed_s, (index + 1) * self.bin_s) - max(start, index * self.bin_s)
            self.bins[index][KINDS.index(kind)] += overlap

    def add(self, steps: Sequence[WatchedStep], is_last: bool = False) -> None:
        self._held += steps
        self._recent.extend(steps)
        self.steps += len(steps)
        is_early = self.steps < FIRST_STEPS and sum(step.seconds for step in self._held) < 60
        if not self._held or (is_early and not is_last):
            return
        pattern = Counter(map(_pattern, self._recent)).most_common(1)[0][0]
        self.mixes_loaders = bool(pattern[1])
        usual_s = median(step.seconds - step.wait_s for step in self._recent if _pattern(step) == pattern)
        for step in self._held:
            self._sort(step, pattern, usual_s)
        self._held = []

    def _sort(self, step: WatchedStep, pattern: tuple[int, int, bool], usual_s: float) -> None:
        work_s = step.seconds - step.wait_s
        self._is_warm = self._is_warm or (work_s <= WARM * usual_s and not step.skipped)
        self.skipped += step.skipped
        # Several slow steps in a row are no pause: the training itself has become slower.
        self._slow_in_a_row = self._slow_in_a_row + 1 if _is_slow(work_s, usual_s) else 0
        is_paused = bool(step.checkpoint_s) or 0 < self._slow_in_a_row <= MOST_PAUSES_IN_A_ROW
        if not self._is_warm and _pattern(step) == pattern:
            self.warmup_steps += 1
            self.spend("start-up", step.seconds)
        elif _pattern(step) == pattern and not (is_paused and self._is_rare(step)):
            self.spend("data", step.wait_s)
            self.spend("step", work_s)
            if not step.skipped:
                self._count(step)
        else:
            self._sort_pause(step, pattern, usual_s)

    def _is_rare(self, step: WatchedStep) -> bool:
        """Saving in every step is a part of the step."""
        return not step.checkpoint_s or sum(bool(other.checkpoint_s) for other in self._recent) < len(self._recent) / 2

    def _sort_pause(self, step: WatchedStep, pattern: tuple[int, int, bool], usual_s: float) -> None:
        left = max(0.0, step.seconds - usual_s)
        has_evaluated = step.other_batches > pattern[1] or step.batches > pattern[0] + 2
        checkpoint_s = min(left, step.checkpoint_s)
        restart_s = min(left - checkpoint_s, step.restart_s)
        rest = "evaluation" if has_evaluated else "restarts" if step.restart_s and not checkpoint_s else "other pauses"
        self.spend(rest, left - checkpoint_s - restart_s)
        if rest == "other pauses" and not checkpoint_s:
            self._unexplained_s += left
        self.spend("checkpoints", checkpoint_s)
        self.spend("restarts", restart_s)
        self.spend("step", step.seconds - left)

    def _count(self, step: WatchedStep) -> None:
        self.samples[step.samples] += 1
        self.batches[step.batches] += 1
        self._open += Block(1, step.seconds, step.wait_s, step.host_s, self.elapsed_s)
        if self._open.steps < self._block_turns * self.turn:
            return
        self.blocks.append(self._open)
        self._open = Block()
        is_short = len(self.blocks) >= FEWEST_BLOCKS and median(block.seconds for block in self.blocks) < BLOCK_S
        if len(self.blocks) % 2 == 0 and (is_short or len(self.blocks) >= MOST_BLOCKS):
            self.blocks = [first + second for first, second in zip(self.blocks[::2], self.blocks[1::2], strict=True)]
            self._block_turns *= 2

    @staticmethod
    def is_steady(steps: Sequence[WatchedStep]) -> bool:
        """Whether no pause lies among these, as far as they alone can show."""
        work = [step.seconds - step.wait_s for step in steps]
        return bool(work) and not _is_slow(max(work), median(work))

    def left_out_share(self) -> float:
        """Of the time in steps, what lay in slow ones that no loader or checkpoint explains."""
        return self._unexplained_s / (self._unexplained_s + self.totals["step"] + self.totals["data"])

    def steady(self) -> list[Block]:
        return self.blocks or ([self._open] if self._open.steps else [])

    def as_samples(self) -> list[Sample]:
        return [
            Sample(block.steps, max(round(block.seconds, 7), 1e-7), round(block.at_s, 4)) for block in self.steady()
        ]
