"""Compares a new run with the most similar stored results, to show whether its speed is normal.

A group is a set of stored runs that are comparable with each other. A recipe is a precision and a
set of switches, and the stock recipe keeps the framework's defaults.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from trainspeed.core import units
from trainspeed.core.comparability import comparison_key
from trainspeed.core.frameworks import FRAMEWORKS
from trainspeed.core.record import WATCHED_METHOD, Run
from trainspeed.gpus.telemetry import is_power_limit_lowered
from trainspeed.results import flags, labels, normal_speed, ownership
from trainspeed.results.groups import RunGroup, throughput_interval
from trainspeed.results.neighbors import Neighbors, closest_in_speed

MAX_OTHER_DEVICES = 5
# Another recipe is suggested if it has been faster than the run by more than this factor.
MIN_SUGGESTED_SPEEDUP = 1.05


def lines(
    run: Run, neighbors: Neighbors, similar_gpus: Iterable[tuple[str, str]] = ()
) -> Iterator[tuple[str, str]]:
    """Yields the comparison as pairs of a label and a text.

    The lines in `similar_gpus` are placed after those about the measured devices.
    """
    assert run.throughput
    if neighbors.same_device:
        yield from _same_device_lines(run, neighbors.same_device, run.throughput)
    yield from _other_device_lines(run, neighbors.other_devices, run.throughput)
    yield from similar_gpus
    # The benchmark's options do not apply to a user's own script.
    if run.method != WATCHED_METHOD:
        yield from _recipe_lines(run, neighbors, run.throughput)


def _intervals_overlap(run: Run, normal: normal_speed.NormalSpeed) -> bool:
    """Returns whether the run's interval reaches the normal speed, or a single earlier run's."""
    low, high = throughput_interval(run.row())
    normal_low = normal_high = normal.median
    if len(normal.rows) == 1:
        normal_low, normal_high = throughput_interval(normal.rows[0])
    return low <= normal_high and normal_low <= high


def _same_device_lines(run: Run, groups: list[RunGroup], speed: float) -> Iterator[tuple[str, str]]:
    """Yields how the run compares with the normal speed of the same kind of device."""
    normal = normal_speed.of_groups(groups)
    counted_ids = {row["id"] for row in normal.rows}
    groups = [group for group in groups if any(row["id"] in counted_ids for row in group.rows)]
    is_slower = speed < normal.median
    verdict = "about the same"
    may_be_noise = _intervals_overlap(run, normal)
    if not normal.includes(speed):
        verdict = f"{abs(speed / normal.median - 1):.0%} {'slower' if is_slower else 'faster'}"
        if may_be_noise:
            verdict += ", but the measurements are too noisy to be sure"
    elif normal.tolerance > normal_speed.MIN_TOLERANCE:
        verdict = f"within their usual spread of ±{normal.tolerance:.0%}"

    median = units.speed({**run.row(), "throughput": normal.median}, digits=3)
    source = " in 1 earlier run"
    if len(normal.rows) > 1:
        source = f", the median of {len(normal.rows):,} earlier runs"
    if ownership.is_own(normal.rows[0]):
        source += " of yours"
    yield "Same device", f"{median}{source}{_note_for_groups(run, groups)}; yours is {verdict}"
    if not (normal.includes(speed) or may_be_noise):
        yield "Likely cause", _likely_causes(run, groups, is_slower)


def _note_for_group(run: Run, group: RunGroup) -> str:
    """Returns a note in parentheses on how a group differs from the run, or an empty string."""
    row = run.row()
    # A facet is one part of a run's label.
    differing_facets = []
    for name in ("batch", "software", "method"):
        describe_facet = labels.FACETS[name]
        if describe_facet(row) != describe_facet(group.row):
            differing_facets.append(name)
    description = labels.describe(group.row, differing_facets)
    return f" ({description})" if description else ""


def _note_for_groups(run: Run, groups: list[RunGroup]) -> str:
    """Returns the note that all the groups share, or a general one if their notes differ."""
    notes = {_note_for_group(run, group) for group in groups}
    if len(notes) == 1:
        return notes.pop()
    batch_size = groups[0].key.batch_size
    batch_note = "" if batch_size == run.batch_size else f"batch {batch_size}, "
    return f" ({batch_note}several versions or methods)"


def _likely_causes(run: Run, groups: list[RunGroup], is_slower: bool) -> str:
    """Returns what may explain why the run is much slower or faster than the groups."""
    key = comparison_key(run.row())
    causes = []
    if is_slower:
        causes += [flag.cause for flag in flags.look_up(run.flags).values() if flag.cause]
        telemetry = run.details.get("telemetry", {})
        if is_power_limit_lowered(telemetry):
            causes.append(f"its power limit is lowered to {telemetry['power_limit_w']:.0f} W")
    elif all(group.key.method != key.method for group in groups):
        causes.append("the earlier runs were timed by another method, which may count warm-up")
    if groups[0].key.batch_size != key.batch_size:
        causes.append("the batch size differs")
    if all(group.key.version != key.version for group in groups):
        causes.append(f"the earlier runs used {labels.software(groups[0].row)}")
    if causes:
        return "; ".join(causes)
    if is_slower:
        return "other programs, poor cooling, a power limit or a slower CPU; run `doctor` to check"
    return "the earlier runs were disturbed, or had a slower CPU"


def _other_device_lines(
    run: Run, groups: list[RunGroup], speed: float
) -> Iterator[tuple[str, str]]:
    """Yields a line for each of the devices that are closest in speed, the fastest first."""
    for index, group in enumerate(closest_in_speed(groups, speed, MAX_OTHER_DEVICES)):
        label = "Other devices" if index == 0 else ""
        ratio = units.ratio(speed / group.throughput)
        text = f"yours is {ratio} as fast as {labels.device(group.row)}"
        yield label, text + _note_for_group(run, group)


def _recipe_lines(run: Run, neighbors: Neighbors, speed: float) -> Iterator[tuple[str, str]]:
    """Yields how the run compares with other recipes on this device, and what else to try."""
    if neighbors.stock_recipe:
        speedup = speed / neighbors.stock_recipe.throughput
        yield (
            "Against stock",
            f"{units.ratio(speedup)} as fast as the stock settings on this device",
        )
    best = neighbors.best_recipe
    if best and best.throughput > MIN_SUGGESTED_SPEEDUP * speed:
        speedup = best.throughput / speed
        recipe = labels.describe(best.row, ["recipe", "batch"])
        yield "Can go faster", f"this device has run {units.ratio(speedup)} as fast with {recipe}"
    elif comparison_key(run.row()).is_stock():
        suggestion = "try --fast"
        if run.framework in FRAMEWORKS and FRAMEWORKS[run.framework].has_tune:
            suggestion += ", or `tune` to search for the fastest settings"
        yield "Can go faster", suggestion
