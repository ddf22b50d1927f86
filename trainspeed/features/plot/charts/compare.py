"""The chart that compares devices, with one panel for each configuration."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainspeed.core import units
from trainspeed.core.comparability import ComparisonKey
from trainspeed.core.names import device_key, printable
from trainspeed.core.record import BENCHMARK_METHOD, Row
from trainspeed.features.plot.charts import bars
from trainspeed.features.plot.charts.bars import Bar, Panel
from trainspeed.features.plot.charts.canvas import Chart
from trainspeed.results import labels, selection
from trainspeed.results.evidence import is_host_bound, times_the_same_step
from trainspeed.results.flags import FLAGS
from trainspeed.results.groups import RunGroup, collect_by_key
from trainspeed.results.neighbors import nearest

# The results of one configuration, on any device and at any batch size.
Case = list[RunGroup]


class _Limits(NamedTuple):
    """The most panels and bars that a chart may have."""

    panels: int
    bars: int


UNFILTERED_LIMITS = _Limits(panels=5, bars=32)
FILTERED_LIMITS = _Limits(panels=16, bars=90)
# A title leaves out these fields of a comparison key both when they are unknown, and when they have
# their usual value.
UNLABELLED_SETTINGS = {
    "input_size": "input size",
    "num_classes": "classes",
    "optimizer": "optimizer",
    "clipped": "clipping",
    "nodes": "nodes",
}
# Up to this many of the user's own latest cases come before all others.
MAX_LEADING_LOCAL_CASES = 3
# A facet is one part of a result's label. These facets say how the result was measured.
MEASUREMENT_FACETS = ("threads", "software", "method")
# A result is marked if one of its runs has one of these flags.
DISTURBANCE_FLAGS = ("unsteady", "throttled", "busy", "spilled", "battery")
HOST_BOUND = "host-bound"
POSSIBLY_HOST_BOUND = "possibly host-bound"
HOST_BOUND_MEANINGS = {
    HOST_BOUND: "the GPU waited for the CPU, so the result says little about the GPU",
    POSSIBLY_HOST_BOUND: "another tool measured steps so short or images so small that the GPU "
    "may have waited for the CPU",
}
STEADY_STATE_NOTE = (
    '"Steady state" is the median step time after a warm-up, whether or not the run was steady.'
)


def _latest_local_run(case: Case) -> str:
    """Returns when the user last added a run to the case, or "" if never."""
    return max(group.latest_local for group in case)


def _devices(case: Iterable[RunGroup]) -> set[str]:
    return {group.key.device for group in case}


def _case_order(case: Case) -> tuple[bool, int, bool, int, str]:
    """Returns a sort key that puts the most informative cases first.

    Those are the cases that time trainspeed's step, on the most devices that were not host-bound.
    """
    busy_devices = _devices(group for group in case if not is_host_bound(group.row))
    times_our_step = any(times_the_same_step(group.key.method) for group in case)
    is_good_comparison = len(busy_devices) >= 2 and times_our_step
    is_imported = all(group.key.method != BENCHMARK_METHOD for group in case)
    return (
        not is_good_comparison,
        -max(len(busy_devices), 1),
        is_imported,
        -len(case),
        case[0].row["model"],
    )


def _ordered_cases(groups: Sequence[RunGroup]) -> list[Case]:
    """Returns all cases: first the user's own latest, and then the most informative."""
    cases = sorted(collect_by_key(groups, ComparisonKey.case).values(), key=_case_order)
    local_cases = [case for case in cases if _latest_local_run(case)]
    leading = sorted(local_cases, key=_latest_local_run, reverse=True)[:MAX_LEADING_LOCAL_CASES]
    leading_ids = {id(case) for case in leading}
    return leading + [case for case in cases if id(case) not in leading_ids]


def _comparable_to_baseline(cases: list[Case], baseline_key: str) -> list[Case]:
    """Returns the cases that have the baseline, preferring those that also have another result."""
    with_baseline = [case for case in cases if baseline_key in _devices(case)]
    return [case for case in with_baseline if len(case) > 1] or with_baseline


def _one_result_per_device(case: Case) -> Case:
    """Returns one result for each device and framework.

    Each is the result most similar to one anchor result. The anchor is the user's latest run, or
    else a result at the batch size that most devices ran.
    """
    devices_by_batch: dict[int | None, set[str]] = {}
    by_device: dict[object, list[RunGroup]] = {}
    for group in case:
        devices_by_batch.setdefault(group.key.batch_size, set()).add(group.key.device)
        by_device.setdefault((group.key.device, group.key.framework), []).append(group)

    def priority(group: RunGroup) -> tuple[str, int, bool, float]:
        device_count = len(devices_by_batch[group.key.batch_size])
        return (
            group.latest_local,
            device_count,
            group.key.method == BENCHMARK_METHOD,
            group.throughput,
        )

    anchor = max(case, key=priority)
    chosen = []
    for candidates in by_device.values():
        if any(group is anchor for group in candidates):
            chosen.append(anchor)
        else:
            chosen.append(nearest(candidates, anchor.key))
    return chosen


def _assign_panels(cases: list[Case], limits: _Limits, may_merge: bool) -> list[list[RunGroup]]:
    """Returns the results of each panel, fastest first, for as many cases as the limits allow.

    Each case gets a panel. With `may_merge`, cases that have only one result and differ only in
    their model share a panel.
    """
    panels: dict[object, list[RunGroup]] = {}
    free_bars = limits.bars
    for case in cases:
        case_key = case[0].key.case()
        panel_key: object = case_key
        is_users_latest = case is cases[0] and _latest_local_run(case)
        if may_merge and len(case) == 1 and not is_users_latest:
            key_without_model = case_key._replace(workload="")
            panel_key = (key_without_model, units.throughput_unit([case[0].row]))

        if panel_key not in panels and len(panels) >= limits.panels:
            continue
        if panels and len(case) > free_bars:
            continue  # A case is shown whole or not at all. Only the first one may lose bars.
        ordered = sorted(
            case, key=lambda group: (group.latest_local, group.throughput), reverse=True
        )
        kept = ordered[:free_bars]
        panels.setdefault(panel_key, []).extend(kept)
        free_bars -= len(kept)
    return [sorted(panel, key=lambda group: -group.throughput) for panel in panels.values()]


def _baseline_results(
    groups: Sequence[RunGroup], baseline_key: str | None, case_key: ComparisonKey
) -> list[RunGroup]:
    """Returns the baseline device's results of a case.

    They are all from one framework, PyTorch if possible, so that a panel's bars are comparable.
    """
    results = [
        group
        for group in groups
        if group.key.device == baseline_key and group.key.case() == case_key
    ]
    frameworks = {group.key.framework for group in results}
    framework = "torch" if "torch" in frameworks else min(frameworks, default=None)
    return [group for group in results if group.key.framework == framework]


def _outlier_flags(group: RunGroup) -> list[str]:
    return [
        name
        for name, flag in FLAGS.items()
        if flag.is_outlier and any(name in row["flags"] for row in group.rows)
    ]


def _host_bound_text(group: RunGroup) -> str:
    """Returns the words that mark a host-bound result, or "" for any other."""
    if not is_host_bound(group.row):
        return ""
    # Third-party results do not record whether the CPU was the limit, so it is only a guess.
    return HOST_BOUND if group.key.method == BENCHMARK_METHOD else POSSIBLY_HOST_BOUND


def _count_flagged(group: RunGroup, name: str) -> int:
    return sum(name in row["flags"] for row in group.rows)


def remarks(group: RunGroup) -> str:
    """Returns the words that mark a result as host-bound or disturbed, or "" if it is neither."""
    words = [_host_bound_text(group)]
    for name in DISTURBANCE_FLAGS:
        count = _count_flagged(group, name)
        if count == len(group.rows):
            words.append(name)
        elif count:
            words.append(f"{name} in {units.count(count, 'run')}")
    return ", ".join(filter(None, words))


def mark_meanings(shown: Sequence[RunGroup]) -> list[str]:
    """Returns a sentence for each of the words that `remarks` gives to these results."""
    used = {_host_bound_text(group) for group in shown}
    meanings = {mark: meaning for mark, meaning in HOST_BOUND_MEANINGS.items() if mark in used}
    for name in DISTURBANCE_FLAGS:
        if any(_count_flagged(group, name) for group in shown):
            meanings[name] = FLAGS[name].meaning
    return [f"{mark.capitalize()}: {meaning}." for mark, meaning in meanings.items()]


def result_bar(
    group: RunGroup, label: str, baseline_results: Sequence[RunGroup] = (), marks_own: bool = True
) -> Bar:
    """Returns the bar of a result: its ratio to the nearest baseline result, or its throughput."""
    if baseline_results:
        baseline = nearest(baseline_results, group.key)
        divisor = baseline.throughput
        words = [units.ratio(group.throughput / divisor)]
        if baseline.key.batch_size != group.key.batch_size:
            words.append(f"(against batch {baseline.key.batch_size})")
        if baseline.key.framework != group.key.framework:
            words.append(f"(against {labels.software(baseline.row)})")
    else:
        divisor = 1.0
        words = [units.number(group.throughput)]

    if len(group.rows) > 1:
        words.append(f"({len(group.rows)} runs)")
    if marks := remarks(group):
        words.append(marks)
    words += map(labels.flag, _outlier_flags(group))
    if marks_own and group.latest_local:
        words.append("your run")
    low, high = group.spread
    return Bar(
        label=label,
        device=group.row["device"],
        value=group.throughput / divisor,
        low=low / divisor,
        high=high / divisor,
        text="  ".join(words),
        is_faint=is_host_bound(group.row),
    )


def _title_and_labels(results: Sequence[RunGroup], show_all: bool) -> tuple[str, list[str]]:
    """Returns a panel's title and the label of each of its bars.

    Without `show_all`, the method and PyTorch's version are left to the footnote.
    """
    omitted: Sequence[str]
    if show_all:
        omitted = ()
    elif all(group.key.framework == "torch" for group in results):
        omitted = MEASUREMENT_FACETS
    else:
        omitted = ("method", "threads")
    has_one_model = len({group.key.workload for group in results}) == 1
    # With one model, each bar's label names its device even if all bars have the same device.
    always = ["device"] if has_one_model else []
    return labels.title_and_labels([group.row for group in results], always=always, never=omitted)


def _unit(results: Sequence[RunGroup]) -> str:
    return units.throughput_unit(group.row for group in results)


def scale_name(rows: Sequence[Row]) -> str | None:
    """Returns the model, input size and mode that all the rows have, or None if they differ."""
    names = {f"{row['model']} {row['input_size']} {row['mode']}" for row in rows}
    return names.pop() if len(names) == 1 else None


def _panel(results: list[RunGroup], baseline_results: list[RunGroup], show_all: bool) -> Panel:
    title, bar_labels = _title_and_labels(results, show_all)
    panel_bars = [
        result_bar(group, label, baseline_results)
        for group, label in zip(results, bar_labels, strict=True)
    ]
    if baseline_results:
        axis_label = f"Throughput relative to {labels.device(baseline_results[0].row)}"
    else:
        axis_label = f"Throughput ({_unit(results)})"
    model = scale_name([group.row for group in results])
    return Panel(title, panel_bars, printable(axis_label), model=model)


def number_cells(group: RunGroup) -> list[str]:
    """Returns a result's cells in the terminal's table: its throughput, range and run count."""
    run_count = len(group.rows)
    range_text = " to ".join(map(units.number, group.range)) if run_count > 1 else ""
    return [units.number(group.throughput), range_text, str(run_count)]


def _table(
    panels: Sequence[Panel], panel_results: Sequence[list[RunGroup]], with_ratios: bool
) -> tuple[list[str], list[list[str]]]:
    """Returns the header and the rows of the table for the terminal."""
    main_unit = _unit(panel_results[0])
    header = ["Result", main_unit.capitalize(), "Range", "Runs"]
    if with_ratios:
        header.append("Ratio")
    header.append("")  # The last column has the remarks.

    cells = []
    for panel, results in zip(panels, panel_results, strict=True):
        unit = _unit(results)
        cells.append([panel.title if unit == main_unit else f"{panel.title} ({unit})"])
        for group, bar in zip(results, panel.bars, strict=True):
            row = [bar.label, *number_cells(group)]
            if with_ratios:
                row.append(units.ratio(bar.value))
            row.append(remarks(group))
            cells.append(row)
    return header, cells


def _no_comparison_note(group: RunGroup) -> str:
    note = "No other device has a result that matches your latest run."
    if group.row["device_type"] != "cpu":
        note += " To compare your GPU with others, try --ranking or `estimate`."
    return note


def outlier_notes(group: RunGroup, name: str) -> list[str]:
    return [
        f"{name}, is {labels.flag(flag)}: {FLAGS[flag].meaning}." for flag in _outlier_flags(group)
    ]


def _left_out_notes(cases: Sequence[Case], shown: Sequence[RunGroup]) -> list[str]:
    shown_ids = {id(group) for group in shown}
    hidden = [group for case in cases for group in case if id(group) not in shown_ids]
    if not hidden:
        return []
    count = units.count(len(hidden), "result")
    models = selection.format_choices({group.row["model"] for group in hidden})
    return [f"Left out {count} of {models}. To see them, filter with -m, -s or --device."]


def how_measured(groups: Iterable[RunGroup]) -> str:
    """Describes the software and the method with which each device was measured."""
    devices_by_method: dict[str, list[str]] = {}
    for group in groups:
        devices = devices_by_method.setdefault(labels.describe(group.row, MEASUREMENT_FACETS), [])
        device = labels.device(group.row)
        if device not in devices:
            devices.append(device)
    listed = "; ".join(
        f"{printable(', '.join(devices))} ({method})"
        for method, devices in devices_by_method.items()
    )
    return " ".join([f"Software and timing method: {listed}.", *method_meanings([listed])])


def method_meanings(texts: Iterable[str]) -> list[str]:
    """Returns the sentence that explains "steady state", if one of the texts has those words."""
    is_used = any(labels.METHODS[BENCHMARK_METHOD] in text for text in texts)
    return [STEADY_STATE_NOTE] if is_used else []


def legend(shown: Sequence[RunGroup]) -> str:
    """Explains how to read the bars of measured results."""
    text = (
        "Longer bars are faster. A line shows the range of several runs, or one run's 95% interval."
    )
    if any(is_host_bound(group.row) for group in shown):
        text += " Beside other bars, a host-bound one is pale."
    return " ".join([text, *mark_meanings(shown)])


def _footnote(shown: Sequence[RunGroup], total_count: int, show_all: bool) -> str:
    text = legend(shown)
    if len(shown) < total_count:
        text += f" {len(shown)} of {total_count} results shown."
    if not show_all:
        text += f" {how_measured(shown)}"
    return text


def _unrecorded_settings(key: ComparisonKey, others: Sequence[ComparisonKey]) -> list[str]:
    """Returns the settings that are unknown for a case, but known for one of the others."""
    names = []
    for field, name in UNLABELLED_SETTINGS.items():
        if getattr(key, field) is None and any(getattr(each, field) is not None for each in others):
            names.append(name)
    if None in key.switches and any(None not in each.switches for each in others):
        names.append("speed options")
    return names


def _with_distinct_titles(panels: list[Panel], results: list[list[RunGroup]]) -> list[Panel]:
    """Tells apart panels that have the same title, by adding the settings that are unknown."""
    keys = [groups[0].key for groups in results]
    keys_by_title: dict[str, list[ComparisonKey]] = {}
    for panel, key in zip(panels, keys, strict=True):
        keys_by_title.setdefault(panel.title, []).append(key)
    distinct = []
    for panel, key in zip(panels, keys, strict=True):
        title = panel.title
        if names := _unrecorded_settings(key, keys_by_title[title]):
            title += f" (not recorded: {', '.join(names)})"
        distinct.append(panel._replace(title=title))
    return distinct


def chart(
    groups: Sequence[RunGroup],
    is_filtered: bool,
    baseline: str | None = None,
    show_all: bool = False,
) -> Chart:
    """Draws throughputs, or their ratios to the device `baseline`.

    A device has one bar in each panel, unless `show_all` asks for a bar for every result.
    """
    cases = _ordered_cases(groups)
    notes = []
    baseline_key = None
    if baseline:
        device_names = {group.row["device"] for group in groups}
        baseline_key = device_key(selection.baseline_device(baseline, device_names))
    if baseline_key:
        comparable = _comparable_to_baseline(cases, baseline_key)
        if left_out := len(cases) - len(comparable):
            count = units.count(left_out, "case")
            notes.append(f"Left out {count} that cannot be compared with the baseline.")
        cases = comparable
    if not show_all:
        cases = [_one_result_per_device(case) for case in cases]

    limits = FILTERED_LIMITS if is_filtered else UNFILTERED_LIMITS
    panel_results = _assign_panels(cases, limits, may_merge=not baseline_key)
    panels = []
    for results in panel_results:
        baseline_results = _baseline_results(groups, baseline_key, results[0].key.case())
        panels.append(_panel(results, baseline_results, show_all))
    panels = _with_distinct_titles(panels, panel_results)

    if _latest_local_run(cases[0]) and len(_devices(cases[0])) == 1:
        notes.insert(0, _no_comparison_note(panel_results[0][0]))
        title = f"{panels[0].title} (no matching result on another device)"
        panels[0] = panels[0]._replace(title=title)
    for panel, results in zip(panels, panel_results, strict=True):
        for group, bar in zip(results, panel.bars, strict=True):
            notes += outlier_notes(group, f"{panel.title}, {bar.label}")
    shown = [group for results in panel_results for group in results]
    notes += mark_meanings(shown)
    notes += _left_out_notes(cases, shown)
    if not show_all:
        notes.append(how_measured(shown))
        notes.append("Use --all to draw a bar for every batch size, version and method.")

    footnote = _footnote(shown, len(groups), show_all)
    figure = bars.draw(panels, footnote, reference=1.0 if baseline_key else None)
    header, cells = _table(panels, panel_results, with_ratios=bool(baseline_key))
    return Chart(figure, header, cells, numeric_columns=range(1, len(header) - 1), notes=notes)
