"""Times some steps under one recipe, and judges a change from turns with and without it."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from trainspeed import stats
from trainspeed.watch_messages import INTERRUPTED

# A change must gain this much. From the second figure on, one pair of turns is enough to tell.
SMALLEST_GAIN, PLAIN_GAIN, MOST_PAIRS = 1.01, 1.2, 6


class Step(NamedTuple):
    # Its end by the host's clock, and as a mark on the card.
    ended_at: float
    mark: Any
    # The elements of its models' inputs. Steps of uneven size are compared by their time for each.
    size: int
    loading_s: float
    training_s: float
    begins_epoch: bool
    # Calls with gradients off, and batches of other loaders.
    other_work: int
    has_saved: bool
    has_compiled: bool

    def has_paused(self, usual_other_work: int) -> bool:
        """For the script's own evaluation or checkpoint."""
        return self.has_saved or self.other_work > 2 * usual_other_work


class Turn(NamedTuple):
    """Of the steps in it that did nothing but train."""

    seconds: list[float]
    sizes: list[int]
    # Of their time, what the host spent in the loader, and in the models and the optimizers.
    loading_share: float
    training_share: float
    # The seconds and the size of the other steps, that began an epoch.
    restarts: tuple[float, int]

    @property
    def rate(self) -> float:
        return sum(self.seconds) / sum(self.sizes)

    @property
    def step_s(self) -> float:
        return sum(self.seconds) / len(self.seconds)


def turn_of(steps: Sequence[Step], seconds: Sequence[float]) -> Turn | None:
    usual_other_work = min((step.other_work for step in steps), default=0)
    timed = zip(steps, seconds, strict=True)
    plain = [(step, time) for step, time in timed if not (step.has_compiled or step.has_paused(usual_other_work))]
    # Where every step begins an epoch, that is a part of the step.
    restarts = [] if all(step.begins_epoch for step, _ in plain) else [pair for pair in plain if pair[0].begins_epoch]
    if not (plain := [pair for pair in plain if not (restarts and pair[0].begins_epoch)]):
        return None
    usual_s, usual_size = median(time - step.loading_s for step, time in plain), median(step.size for step, _ in plain)
    longest_s = INTERRUPTED * max(0, usual_s) + 0.002
    plain = [
        (step, time) for step, time in plain if time - step.loading_s <= longest_s * max(1, step.size / usual_size)
    ]
    total_s = sum(time for _, time in plain)
    return Turn(
        [time for _, time in plain],
        [step.size for step, _ in plain],
        loading_share=min(0.99, sum(step.loading_s for step, _ in plain) / total_s),
        training_share=sum(step.training_s for step, _ in plain) / total_s,
        restarts=(sum(time for _, time in restarts), sum(step.size for step, _ in restarts)),
    )


def is_faster(gains: Sequence[float], are_alike: bool, most_pairs: int = MOST_PAIRS) -> bool | None:
    """None while more turns are needed. `are_alike` says whether the turns' steps were of like size."""
    gain, low, high = stats.geometric_mean_interval(gains, confidence=0.8)
    if low is None or high is None:
        is_plain = are_alike and not 1 / PLAIN_GAIN < gain < PLAIN_GAIN
        return gain > 1 if is_plain else None
    if high < SMALLEST_GAIN or (low > 1 and gain >= SMALLEST_GAIN):
        return high >= SMALLEST_GAIN
    return False if len(gains) >= most_pairs else None
