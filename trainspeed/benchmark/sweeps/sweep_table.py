"""Builds the table of results that ends a sweep, and the command that exports them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from trainspeed.core import command_line, paths, units
from trainspeed.core.comparability import comparison_key
from trainspeed.core.record import Row
from trainspeed.results import labels, tables
from trainspeed.results.groups import throughput_interval

# The command that exports a sweep names at most this many models. With more, it exports all.
MAX_MODELS_IN_COMMAND = 10


class Table(NamedTuple):
    """The arguments of `terminal.print_table`."""

    header: list[str]
    cells: list[list[str]]
    numeric_columns: range


def results_table(rows: Sequence[Row], leading_facet: str = "model") -> Table:
    """Returns a table with a line for each run, under a title with what the runs have in common.

    A line's name lists the settings in which its run differs from the others. It always includes
    `leading_facet`, which is a key of `labels.FACETS`, such as "model".
    """
    title, names = labels.title_and_labels(rows, always=[leading_facet], never=["method"])
    speed_title = units.throughput_unit(rows).capitalize()
    header = ["Case", speed_title, "95% interval", "Step ms", "Memory", "Notes"]
    lines = [
        [name, *_number_cells(row), labels.notes_in_words(row)]
        for row, name in zip(rows, names, strict=True)
    ]
    token_rates = [tables.tokens_per_s(row) for row in rows]
    if any(token_rates):
        header.insert(1, "Tokens/s")
        for line, token_rate in zip(lines, token_rates, strict=True):
            line.insert(1, token_rate)
    # A line with one cell is printed as a heading. All columns but "Case" and "Notes" are numbers.
    return Table(header, [[title], *lines], numeric_columns=range(1, len(header) - 1))


def _number_cells(row: Row) -> list[str]:
    """Returns the cells for a run's throughput, its confidence interval, step time and memory."""
    if not row["throughput"]:
        return ["", "", "", ""]
    return [
        units.number(row["throughput"], digits=4),
        _format_interval(row),
        units.number(1000 * row["step_time_s"], digits=4),
        units.memory(row["peak_memory_bytes"]) if row["peak_memory_bytes"] else "",
    ]


def _format_interval(row: Row) -> str:
    if not row["ci_low_s"]:
        return ""
    return units.relative_interval(row["throughput"], *throughput_interval(row))


def export_command(rows: Sequence[Row], database: str | None) -> str:
    """Returns the command that writes the local runs of these models and devices to a CSV file."""
    return f"{_plot_command(rows, database)} --raw --out runs.csv"


def chart_command(rows: Sequence[Row], database: str | None) -> str:
    """Returns the command that draws those runs, against the batch size if a case has several."""
    batch_sizes_by_case = defaultdict(set)
    for row in rows:
        batch_sizes_by_case[comparison_key(row).case()].add(row["batch_size"])
    varies_batch_size = any(len(sizes) > 1 for sizes in batch_sizes_by_case.values())
    return f"{_plot_command(rows, database)} {'--batch' if varies_batch_size else '--compare'}"


def _plot_command(rows: Sequence[Row], database: str | None) -> str:
    options = {}
    models = dict.fromkeys(row["model"] for row in rows)
    if len(models) <= MAX_MODELS_IN_COMMAND:
        options["model"] = ",".join(models)
    options["device"] = ",".join(dict.fromkeys(row["device"] for row in rows))
    options["source"] = "local"
    if database:
        options["db"] = database
    program = "python plot.py" if paths.IN_CHECKOUT else "trainspeed plot"
    return f"{program} {command_line.options(options)}"
