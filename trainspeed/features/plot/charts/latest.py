"""The chart of the user's latest case or sweep, beside measured and estimated GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trainspeed.core import units
from trainspeed.core.names import printable
from trainspeed.features.estimate.nearby_gpus import GpuSpeed
from trainspeed.features.estimate.speed_model import RANGE_PROBABILITY
from trainspeed.features.plot.charts import bars, canvas, compare
from trainspeed.features.plot.charts.bars import Bar, Panel
from trainspeed.features.plot.charts.canvas import Chart, Fill
from trainspeed.features.plot.latest import Selection, ShownCase
from trainspeed.results import labels
from trainspeed.results.groups import RunGroup

OWN_FILL = Fill(canvas.ORANGE)
MEASURED_FILL = Fill(canvas.BLUE)
ESTIMATED_FILL = Fill("#BBBBBB", hatch="////")
# A bar is cut off if it is this many times longer than those of the user and the nearby GPUs.
MAX_LENGTH_FACTOR = 2.5
# Even a nearby GPU's bar is cut off if it is this many times longer than the user's.
MAX_FACTOR_OVER_OWN = 20
ESTIMATE_NOTE = (
    "An estimate is a prediction from the GPU's specs and the stored results. "
    f"Its range should hold the true speed {RANGE_PROBABILITY:.0%} of the time."
)


class _Entry(NamedTuple):
    """A bar, and the cells after its label in the terminal's table."""

    bar: Bar
    cells: list[str]


def _measured_entry(group: RunGroup, case: ShownCase) -> _Entry:
    facets = ["device"]
    if group.key.batch_size != case.row["batch_size"]:
        facets.append("batch")
    if group.key.framework != case.row["framework"]:
        facets.append("software")
    label = labels.describe(group.row, facets)
    if group is case.own:
        label += " (yours)"
    bar = compare.result_bar(group, label, marks_own=False)
    bar = bar._replace(fill=OWN_FILL if group is case.own else MEASURED_FILL)
    return _Entry(bar, [*compare.number_cells(group), compare.remarks(group)])


def _nearby_entry(speed: GpuSpeed) -> _Entry:
    label = f"{speed.name} ({speed.basis})"
    if speed.measured_by:
        value = units.number(speed.value)
        bar = Bar(label, speed.name, speed.value, speed.low, speed.high, value, MEASURED_FILL)
        return _Entry(bar, [value, "", "", ""])
    value = f"~{units.approximate(speed.value)}"
    text = f"{value}  ({speed.range_text()})"
    bar = Bar(label, speed.name, speed.value, speed.low, speed.high, text, ESTIMATED_FILL)
    return _Entry(bar, [value, speed.range_text(), "", ""])


def _groups(case: ShownCase) -> list[RunGroup]:
    return [case.own, *case.measured] if case.own else case.measured


def _entries(case: ShownCase) -> list[_Entry]:
    entries = [_measured_entry(group, case) for group in _groups(case)]
    entries += map(_nearby_entry, case.nearby)
    return sorted(entries, key=lambda entry: -entry.bar.value)


def _axis_limit(case: ShownCase, panel_bars: Sequence[Bar]) -> float | None:
    """Returns where to cut off the bars that would dwarf the user's and those near it."""
    if not case.own:
        return None
    longest = max([case.own.throughput, *(speed.high for speed in case.nearby)])
    own_limit = MAX_FACTOR_OVER_OWN * case.own.throughput
    threshold = min(MAX_LENGTH_FACTOR * longest, own_limit)
    whole = [bar.high for bar in panel_bars if bar.value <= threshold]
    if len(whole) == len(panel_bars):
        return None
    # The margin keeps a bar that is cut off visibly longer than any other.
    limit = 1.25 * max(whole)
    # If all other bars are far longer than the user's, they should still look it.
    nearest_cut = min(bar.value for bar in panel_bars if bar.value > threshold)
    return max(limit, own_limit / 2) if nearest_cut > own_limit else limit


def _with_ratio_if_cut_off(bar: Bar, case: ShownCase, limit: float | None) -> Bar:
    """Adds the ratio to the user's speed, where the bar's length no longer shows it."""
    if not case.own or not limit or bar.value <= limit:
        return bar
    ratio = units.number(bar.value / case.own.throughput, digits=2)
    return bar._replace(text=f"{bar.text}  ({ratio} x yours)")


def _title(case: ShownCase) -> str:
    omitted = ["device", *compare.MEASUREMENT_FACETS]
    if case.row["framework"] != "torch":
        omitted.remove("software")
    title, _ = labels.title_and_labels([case.row], never=omitted)
    if case.own and not case.measured and not case.nearby:
        title += " (no matching result on another device)"
    return title


def _footnote(cases: Sequence[ShownCase], panels: Sequence[Panel], how_measured: str) -> str:
    sentences = [compare.legend([group for case in cases for group in _groups(case)])]
    if _has_estimates(cases):
        sentences.append(
            "A hatched bar is an estimate and was not measured; "
            f"its line is an {RANGE_PROBABILITY:.0%} range."
        )
    if any(panel.axis_limit for panel in panels):
        sentences.append("A bar that ends in an arrow is cut off.")
    return " ".join([*sentences, how_measured])


def _has_estimates(cases: Sequence[ShownCase]) -> bool:
    return any(not speed.measured_by for case in cases for speed in case.nearby)


def chart(selection: Selection) -> Chart:
    """Draws a panel for each case, with the user's bar highlighted and the estimates hatched."""
    cases = selection.cases
    main_unit = units.throughput_unit([cases[0].row])
    panels = []
    cells = []
    notes = []
    for case in cases:
        entries = _entries(case)
        panel_bars = [entry.bar for entry in entries]
        title = _title(case)
        unit = units.throughput_unit([case.row])
        axis_label = printable(f"Throughput ({unit})")
        limit = _axis_limit(case, panel_bars)
        panel_bars = [_with_ratio_if_cut_off(bar, case, limit) for bar in panel_bars]
        panels.append(Panel(title, panel_bars, axis_label, limit, compare.scale_name([case.row])))
        cells.append([title if unit == main_unit else f"{title} ({unit})"])
        cells += [[entry.bar.label, *entry.cells] for entry in entries]
        for group in _groups(case):
            notes += compare.outlier_notes(group, f"{title}, {labels.device(group.row)}")

    how_measured = compare.how_measured(group for case in cases for group in _groups(case))
    if _has_estimates(cases):
        notes.append(ESTIMATE_NOTE)
    notes += compare.mark_meanings([group for case in cases for group in _groups(case)])
    notes += [how_measured, *selection.notes]
    figure = bars.draw(panels, _footnote(cases, panels, how_measured))
    header = ["Result", main_unit.capitalize(), "Range", "Runs", ""]
    return Chart(figure, header, cells, numeric_columns=range(1, 4), notes=notes)
