"""Draws stacked panels of labeled horizontal bars, each with a line for its range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import CARETRIGHTBASE
from matplotlib.ticker import MaxNLocator

from trainspeed.core.names import device_key
from trainspeed.features.plot.charts import canvas
from trainspeed.features.plot.charts.canvas import Fill

BAR_HEIGHT_IN = 0.23
TITLE_LINE_HEIGHT_IN = 0.19
TITLE_PADDING_IN = 0.12
AXIS_HEIGHT_IN = 0.56
FOOTNOTE_LINE_HEIGHT_IN = 0.15
MIN_AXES_WIDTH_IN = 4
LABEL_PADDING_IN = 0.3
VALUE_PADDING_IN = 0.2
ARROW_SIZE_PT = 16
POINTS_PER_INCH = 72
# Titles and the footnote keep these distances from the edges of their space.
TEXT_MARGIN_X_IN = 0.15
TEXT_MARGIN_Y_IN = 0.08


class Bar(NamedTuple):
    """One bar. `label` is shown on its left, and `text` on its right."""

    label: str
    device: str
    value: float
    low: float
    high: float
    text: str
    # By default, a bar has the fill of its device.
    fill: Fill | None = None
    is_faint: bool = False
    is_cut_off: bool = False
    # The values of single runs, which are drawn as dots.
    points: Sequence[float] = ()


class Panel(NamedTuple):
    """Bars that share a title and an axis."""

    title: str
    bars: list[Bar]
    axis_label: str
    # Bars that are longer than this are cut off, and end in an arrow.
    axis_limit: float | None = None
    # Panels with the same model and axis label share a scale, so that their bars can be compared.
    model: str | None = None


def _line_count(text: str) -> int:
    return text.count("\n") + 1


def _cut_off(bar: Bar, limit: float | None) -> Bar:
    """Returns the bar as it is drawn, which is no longer than `limit`."""
    if limit is None or bar.value <= limit:
        return bar
    return bar._replace(value=limit, low=limit, high=limit, is_cut_off=True)


def _draw_bar(axes: Axes, position: int, bar: Bar, fill: Fill) -> None:
    alpha = 0.35 if bar.is_faint else 1
    axes.barh(
        position,
        bar.value,
        height=0.72,
        color=fill.color,
        hatch=fill.hatch,
        edgecolor="white",
        linewidth=0,
        alpha=alpha,
    )
    if bar.is_cut_off:
        axes.plot(
            bar.value,
            position,
            marker=CARETRIGHTBASE,
            markersize=ARROW_SIZE_PT,
            markeredgewidth=0,
            color=fill.color,
            alpha=alpha,
            clip_on=False,
        )
    if bar.high > bar.low:
        axes.plot(
            [bar.low, bar.high],
            [position, position],
            color=canvas.INK,
            marker="|",
            linewidth=1,
            clip_on=False,
        )
    if bar.points:
        positions = [position] * len(bar.points)
        axes.plot(bar.points, positions, "o", color=canvas.INK, markersize=3, clip_on=False)
    axes.annotate(
        bar.text,
        xy=(bar.high, position),
        xytext=(5 + ARROW_SIZE_PT if bar.is_cut_off else 5, 0),
        textcoords="offset points",
        va="center",
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
    )


def _axis_end(panel: Panel, panels: Sequence[Panel], reference: float | None) -> float:
    same_scale = [panel]
    if panel.model:
        same_scale = [
            other
            for other in panels
            if other.model == panel.model and other.axis_label == panel.axis_label
        ]
    return 1.005 * max(reference or 0, *(bar.high for other in same_scale for bar in other.bars))


def _fit_widths(
    panels: Sequence[Panel], reference: float | None, available: float
) -> tuple[float, float]:
    """Returns the width of the axes, and their width together with the texts, in inches.

    The axes are as wide as they can be while each text fits after its own bar. The second width is
    more than `available` only if the narrowest axes need that.
    """
    # Each pair has the share of the axis that a bar takes, and the inches needed after it.
    extents = [(1.0, VALUE_PADDING_IN)]
    for panel in panels:
        axis_end = _axis_end(panel, panels, reference)
        for bar in panel.bars:
            text_width = canvas.max_text_width([bar.text]) + VALUE_PADDING_IN
            if bar.is_cut_off:
                text_width += ARROW_SIZE_PT / POINTS_PER_INCH
            extents.append((bar.high / axis_end, text_width))
    total = max(available, *(share * MIN_AXES_WIDTH_IN + after for share, after in extents))
    axes_width = min((total - after) / share for share, after in extents if share)
    return axes_width, total


def _draw_panel(axes: Axes, panel: Panel, fills: dict[str, Fill], reference: float | None) -> None:
    for position, bar in enumerate(panel.bars):
        _draw_bar(axes, position, bar, bar.fill or fills[device_key(bar.device)])
    axes.set_yticks(range(len(panel.bars)), [canvas.shorten(bar.label) for bar in panel.bars])
    axes.set_ylim(len(panel.bars) - 0.5, -0.5)  # The first bar is at the top.
    if reference:
        axes.axvline(reference, color=canvas.INK, linewidth=0.8, linestyle="--")
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 2.5, 5, 10]))
    canvas.use_plain_numbers(axes.xaxis)
    axes.set_xlabel(panel.axis_label, color=canvas.FAINT_INK, size=8, labelpad=2)


def draw(panels: Sequence[Panel], footnote: str, reference: float | None = None) -> Figure:
    """Returns a figure of the panels, with a dashed line at `reference` if that is given.

    The layout is computed here, in inches, because matplotlib's automatic layout would take longer
    than all the drawing.
    """
    panels = [
        panel._replace(bars=[_cut_off(bar, panel.axis_limit) for bar in panel.bars])
        for panel in panels
    ]
    if all(bar.is_faint for panel in panels for bar in panel.bars):
        # A pale bar means something only beside one that is not.
        panels = [
            panel._replace(bars=[bar._replace(is_faint=False) for bar in panel.bars])
            for panel in panels
        ]
    all_bars = [bar for panel in panels for bar in panel.bars]
    fills = canvas.device_fills(bar.device for bar in all_bars)
    titles = [canvas.wrap(panel.title) for panel in panels]
    footnote = canvas.wrap(footnote, width=160, max_lines=12)

    # This is the margin for the labels on the left of the bars.
    left = canvas.max_text_width(canvas.shorten(bar.label) for bar in all_bars) + LABEL_PADDING_IN
    axes_width, width_with_texts = _fit_widths(panels, reference, canvas.WIDTH_IN - left)
    width = left + width_with_texts
    title_heights = [
        TITLE_PADDING_IN + TITLE_LINE_HEIGHT_IN * _line_count(title) for title in titles
    ]
    height = (
        sum(title_heights)
        + BAR_HEIGHT_IN * len(all_bars)
        + AXIS_HEIGHT_IN * len(panels)
        + FOOTNOTE_LINE_HEIGHT_IN * (_line_count(footnote) + 1)
    )

    figure = Figure(figsize=(width, height))
    # matplotlib takes positions as shares of the figure's size, from the bottom left.
    text_x = TEXT_MARGIN_X_IN / width
    y = height
    for panel, title, title_height in zip(panels, titles, title_heights, strict=True):
        title_y = (y - TEXT_MARGIN_Y_IN) / height
        figure.text(text_x, title_y, title, va="top", weight="bold", size=10)
        axes_height = BAR_HEIGHT_IN * len(panel.bars)
        y -= title_height + axes_height
        axes = figure.add_axes((left / width, y / height, axes_width / width, axes_height / height))
        _draw_panel(axes, panel, fills, reference)
        axes.set_xlim(0, _axis_end(panel, panels, reference))
        y -= AXIS_HEIGHT_IN
    footnote_y = TEXT_MARGIN_Y_IN / height
    figure.text(text_x, footnote_y, footnote, va="bottom", size=8, color=canvas.FAINT_INK)
    return figure
