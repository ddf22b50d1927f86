"""Printing. Results go to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainspeed.report.words import printable

UNLIMITED_WIDTH = 10_000


def console(*, stderr: bool = False) -> Console:
    """Without markup, so that names stay text; and without wrapping when piped."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else UNLIMITED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def warn(text: str) -> None:
    console(stderr=True).print(Text(printable(text), "yellow"), soft_wrap=True)


def error(text: str) -> None:
    console(stderr=True).print(Text(f"error: {printable(text)}", "red"), soft_wrap=True)


def print_json(row: Mapping[str, Any]) -> None:
    print(json.dumps(row, allow_nan=False), flush=True)


def _print(table: Table) -> None:
    out = console()
    for segments in out.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        if line.plain:
            out.print(line, soft_wrap=True)


def print_pairs(pairs: Iterable[tuple[str, str]], style: str = "cyan") -> None:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style=style, min_width=14, no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in pairs:
        grid.add_row(Text(f"  {printable(name)}"), Text(printable(value)))
    _print(grid)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Iterable[int] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    right = set(numeric)
    for index, title in enumerate(header):
        is_number = index in right
        table.add_column(Text(title), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _print(table)
