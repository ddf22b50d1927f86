"""Loads the runs that a view of `plot` needs, and writes its table, chart or page."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from trainspeed.core import paths, terminal, units
from trainspeed.core.errors import InputError
from trainspeed.core.record import COLUMNS, Row, Run
from trainspeed.features.plot import categories, latest, machines, ranking_text
from trainspeed.features.plot.guide import Guide
from trainspeed.features.plot.leaderboard import site
from trainspeed.features.plot.legacy_table import LEGACY_HEADER, fits_legacy, legacy_row
from trainspeed.features.plot.ranking_text import RankingReport
from trainspeed.features.plot.view_table import VIEWS
from trainspeed.results import ownership, selection, table_formats, tables
from trainspeed.results.groups import (
    GROUP_COLUMNS,
    RATIO_ONLY,
    RunGroup,
    group_comparable_runs,
    why_unranked,
)
from trainspeed.results.scaling_series import find_scaling_series
from trainspeed.results.store import Store

if TYPE_CHECKING:
    from trainspeed.features.plot.charts.canvas import Chart

# How the note on unranked runs words each reason of `why_unranked`, after the number of runs.
UNRANKED_REASONS = {
    "oom": "that ran out of memory",
    "failed": "that failed",
    "invalid": "in which the model did not train",
    "implausible": "faster than the GPU's specs allow",
    "batch_uncertain": "whose batch size may be the total over all GPUs",
    "unknown device": "on an unknown device",
    "no batch size": "with no batch size",
}
ONLY_SCORES_NOTE = "They are third-party scores in an unknown unit, which only --ranking uses."
# An exported ranking also has each GPU's index in both categories of image models.
EXTRA_INDEX_COLUMNS = {
    "index_16bit": categories.HALF_IMAGES,
    "index_stock": categories.STOCK_IMAGES,
}


class _TextTable(NamedTuple):
    """A table for people to read, in Markdown or LaTeX."""

    header: Sequence[str]
    cells: list[list[str]]
    numeric_columns: Sequence[int]


def show(args: argparse.Namespace, filters: selection.Filters) -> None:
    """Writes the view that `args` asks for, of the runs that pass the filters."""
    store = Store(args.db, warn=terminal.warn)
    if args.out and args.out.resolve() == store.path.resolve():
        raise InputError(f"--out {args.out} is the database itself; name another file.")
    if args.view == "ranking":
        # --device chooses the ranking's rows, which still rest on the runs of all GPUs.
        filters = {name: text for name, text in filters.items() if name != "device"}
    run = None
    with store.open() as db:
        if args.view == "run":
            (run,) = db.runs({"id": [selection.find_id(db, args.run)]})
            rows = [run.row()]
        else:
            rows = db.rows(selection.resolve_filters(db, filters), _columns_to_load(args))
    if not rows:
        raise InputError(
            f"{store.path} holds no runs yet; run a benchmark or `import` results first."
        )

    is_filtered = bool(filters)
    if args.html:
        terminal.say(f"Wrote {site.write(rows, args.html)}")
    elif args.table and args.view == "ranking":
        _write_ranking_table(args, rows, is_filtered)
    elif args.table:
        _write_results_table(args, rows)
    else:
        _write_chart(args, store, rows, run, is_filtered)


def _columns_to_load(args: argparse.Namespace) -> Sequence[str]:
    exports_all_columns = args.table in ("csv", "json") and args.view != "ranking"
    if args.html or args.legacy or exports_all_columns:
        return list(COLUMNS)
    return GROUP_COLUMNS


def _unranked_note(rows: Sequence[Row]) -> str | None:
    """Returns a note that counts the runs that are never ranked, by reason, if there are any."""
    reasons = Counter(why_unranked(row) for row in rows)
    del reasons[None]  # These runs are ranked.
    del reasons[RATIO_ONLY]  # These are third-party scores, which count in --ranking.
    if not reasons:
        return None
    listed = ", ".join(
        f"{count} {UNRANKED_REASONS.get(str(reason), reason)}"
        for reason, count in reasons.most_common()
    )
    return f"Left out unranked runs: {listed}. To list them, use --table md --raw."


def _run_groups(rows: Sequence[Row]) -> list[RunGroup]:
    """Returns the groups of comparable runs, or raises `InputError` if no run can be ranked."""
    groups = group_comparable_runs(rows)
    if not groups:
        reason = _unranked_note(rows) or ONLY_SCORES_NOTE
        raise InputError(f"None of the selected runs can be ranked. {reason}")
    return groups


def _ranking_report(
    args: argparse.Namespace, guide: Guide, rows: Sequence[Row], is_filtered: bool
) -> RankingReport:
    """Returns the ranking that --work, --baseline and --device ask for."""
    category = args.work or categories.STOCK_IMAGES
    title = categories.CATEGORY_TITLES[category]
    # Estimates are for one fixed reference job, which a filter on the runs may exclude. So a
    # filtered ranking has only measured GPUs.
    ranking = guide.ranking(category, with_estimates=not is_filtered)
    if not ranking.gpus:
        raise InputError(
            f"No two GPUs have matching results for {title}, apart from any host-bound runs. "
            "Try another --work, or run the benchmark with "
            f"`{categories.reference_options(category)}` on each GPU."
        )

    known = ranking.gpus + ranking.unranked_devices(rows)
    chosen = selection.gpus_in_ranking(args.device, known) if args.device else []
    baseline = ranking.baseline
    if args.baseline:
        baseline = selection.baseline_gpu(args.baseline, known)
    elif chosen and baseline not in chosen:
        baseline = next((name for name in chosen if name in ranking.gpus), chosen[0])
    if baseline not in ranking.gpus:
        # The baseline may share cases with other unranked GPUs. If so, rank only those GPUs.
        ranking = guide.ranking(category, with_estimates=False, baseline=baseline)
    if baseline not in ranking.gpus:
        raise InputError(
            f"{baseline} is not in the ranking for {title}. Choose another --baseline or --work."
        )
    entries = ranking.entries(baseline)
    unranked_devices = ranking.unranked_devices(rows)
    if chosen or not args.all:
        shown = {baseline, *(chosen or guide.main_gpus)}
        entries = [entry for entry in entries if entry.device in shown]
    if chosen:
        unranked_devices = [name for name in chosen if name not in ranking.gpus]
    return RankingReport(
        category=category,
        baseline=baseline,
        entries=entries,
        unranked_devices=unranked_devices,
        uses_estimates=ranking.uses_estimates,
        hidden_count=0 if chosen else len(ranking.gpus) - len(entries),
    )


def _write_ranking_table(args: argparse.Namespace, rows: Sequence[Row], is_filtered: bool) -> None:
    guide = Guide(rows)
    report = _ranking_report(args, guide, rows, is_filtered)
    records: list[dict[str, Any]] = [
        entry.row() | {"work": report.category} for entry in report.entries
    ]
    for column, category in EXTRA_INDEX_COLUMNS.items():
        ranking = guide.ranking(category, with_estimates=not is_filtered)
        for record in records:
            record[column] = None
            if record["device"] in ranking.gpus and report.baseline in ranking.gpus:
                record[column] = ranking.ratio(record["device"], report.baseline).value
    if args.table == "csv":
        for record in records:
            # A CSV cell can hold a list of names, but not a mapping.
            record["methods"] = list(record["methods"])
            record["disagreements"] = list(record["disagreements"])
    cells = ranking_text.cells(report, conflict_marker=ranking_text.INLINE_MARKER)
    _write_table(
        args, records, _TextTable(ranking_text.HEADER, cells, ranking_text.NUMERIC_COLUMNS)
    )


def _write_results_table(args: argparse.Namespace, rows: Sequence[Row]) -> None:
    note = None if args.raw else _unranked_note(rows)
    # If no run at all can be ranked, the code below raises an error, so no warning is needed.
    if note and not all(why_unranked(row) for row in rows):
        terminal.warn(note)

    if args.legacy:
        records = _legacy_records(rows, include_unranked=args.raw)
        cells = [[str(value) for value in record.values()] for record in records]
        _write_table(args, records, _TextTable(LEGACY_HEADER, cells, numeric_columns=()))
    elif args.view == "scaling":
        _write_table(args, _scaling_records(rows))
    elif args.raw:
        _write_table(args, rows)
    else:
        groups = tables.sort_groups(_run_groups(rows))
        _write_table(args, [tables.summary_row(group) for group in groups])


def _legacy_records(rows: Sequence[Row], include_unranked: bool) -> Sequence[Row]:
    selected = [row for row in rows if include_unranked or not why_unranked(row)]
    records = [legacy_row(row) for row in selected if fits_legacy(row)]
    cause = "the legacy table holds only training runs with default settings and 10 classes"
    if not records:
        raise InputError(f"None of the selected runs can be exported: {cause}. Remove --legacy.")
    if len(records) < len(selected):
        terminal.warn(f"Left out {units.count(len(selected) - len(records), 'run')}: {cause}.")
    return records


def _scaling_records(rows: Sequence[Row]) -> Sequence[Row]:
    all_series = find_scaling_series(_run_groups(rows))
    if not all_series:
        raise InputError("No selected case ran on several devices. Run `scale` to measure that.")
    without_speedup = sum(series.one_device is None for series in all_series)
    if without_speedup:
        cases = units.count(without_speedup, "case")
        terminal.warn(f"The speedup is missing for {cases} with no matching one-device run.")
    return tables.scaling_rows(all_series)


@contextlib.contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    """Yields standard output, or a file that replaces `path` once it is complete."""
    if not path:
        yield sys.stdout
        return
    with (
        paths.atomic_write(path) as temporary_path,
        open(temporary_path, "w", encoding="utf-8", newline="") as file,
    ):
        yield file


def _write_table(
    args: argparse.Namespace, records: Sequence[Row], text_table: _TextTable | None = None
) -> None:
    """Writes the records in the format of --table.

    Markdown and LaTeX show `text_table`, which defaults to the main columns of the records.
    """
    with _open_output(args.out) as out:
        if args.json:
            out.writelines(terminal.json_line(record) + "\n" for record in records)
        elif args.table == "csv":
            table_formats.write_csv(records, out)
        elif args.table == "json":
            table_formats.write_json(records, out)
        else:
            render = table_formats.markdown if args.table == "md" else table_formats.latex
            header, cells, numeric_columns = text_table or tables.format_table(records)
            out.write(render(header, cells, numeric_columns))
    if args.out:
        terminal.say(f"Wrote {args.out}")


def _chart_function(module_name: str) -> Callable[..., Chart]:
    return import_module(f"trainspeed.features.plot.charts.{module_name}").chart


def _chart_of_run(run: Run) -> Chart:
    is_watched_script = "timeline" in run.details
    draw = _chart_function("watched" if is_watched_script else "single")
    return draw(run)


def _chart_by_label(store: Store, rows: Sequence[Row]) -> Chart:
    rows = ownership.mark_own(rows, ownership.own_ids(store))
    chart = _chart_function("by_label")(_run_groups([units.in_tokens(row) for row in rows]))
    # A machine whose runs have failed has no bar, so it is named here.
    unranked = [row for row in rows if machines.label_of(row) and why_unranked(row)]
    if note := _unranked_note(unranked):
        names = selection.format_choices({row["label"] for row in unranked})
        chart.notes.append(f"{note} Their labels: {names}.")
    return chart


def _chart_of_view(
    args: argparse.Namespace, store: Store, rows: Sequence[Row], is_filtered: bool
) -> Chart:
    if args.by:
        return _chart_by_label(store, rows)
    is_plain_compare = args.view == "compare" and not (is_filtered or args.baseline or args.all)
    if is_plain_compare and (latest_cases := latest.select(store, rows)):
        chart = _chart_function("latest")(latest_cases)
        if note := _unranked_note(latest_cases.recent_rows):
            chart.notes.append(note)
        return chart

    view = VIEWS[args.view]
    draw = _chart_function(args.view)
    if view.chart_input == "ranking":
        return draw(_ranking_report(args, Guide(rows), rows, is_filtered))
    rows = [units.in_tokens(row) for row in rows]
    if view.chart_input == "rows":
        return draw(rows)

    groups = _run_groups(rows)
    if view.chart_options:  # Of the remaining views, only --compare has options.
        chart = draw(groups, is_filtered, baseline=args.baseline, show_all=args.all)
    else:
        chart = draw(groups)
    if note := _unranked_note(rows):
        chart.notes.append(note)
    return chart


def save_chart_of_runs(store: Store, run_ids: Sequence[str], path: Path) -> None:
    """Saves the chart that compares some of the user's ranked runs with other GPUs."""
    from trainspeed.features.plot.charts import canvas

    cases = latest.select(store, store.rows(columns=GROUP_COLUMNS), run_ids)
    with canvas.styled():
        _chart_function("latest")(cases).save(path)


def _write_chart(
    args: argparse.Namespace, store: Store, rows: Sequence[Row], run: Run | None, is_filtered: bool
) -> None:
    """Saves the chart, and prints its numbers and notes."""
    # matplotlib is slow to import, and tables do not need it.
    from trainspeed.features.plot.charts import canvas

    path = args.out or Path(f"{args.view}.png")
    with canvas.styled():
        chart = _chart_of_run(run) if run else _chart_of_view(args, store, rows, is_filtered)
        chart.save(path)
    terminal.print_table(chart.header, chart.cells, chart.numeric_columns)
    for note in chart.notes:
        terminal.say(note)
    terminal.say(f"Wrote {path}")
