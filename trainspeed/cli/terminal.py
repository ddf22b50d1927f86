"""Printing. Results go to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import json
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from trainspeed.report.units import printable

UNLIMITED_WIDTH = 10_000


def console(*, stderr: bool = False) -> Console:
    """Without markup, so that names stay text; and without wrapping when piped."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else UNLIMITED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def note(text: str) -> None:
    console(stderr=True).print(Text(printable(text)), soft_wrap=True)


def warn(text: str) -> None:
    console(stderr=True).print(Text(printable(text), "yellow"), soft_wrap=True)


def error(text: str) -> None:
    console(stderr=True).print(Text(f"error: {printable(text)}", "red"), soft_wrap=True)


def shown(path: Path) -> str:
    """Relative where that is shorter."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, allow_nan=False)


def print_json(row: Mapping[str, Any]) -> None:
    print(json_line(row), flush=True)


def print_pairs(pairs: Iterable[tuple[str, str]], style: str = "cyan") -> None:
    """Names on the left; long values wrap beneath themselves."""
    out, listed = console(), [(printable(name), printable(value)) for name, value in pairs]
    indent = 3 + max([13, *(cell_len(name) for name, _ in listed)])
    for name, value in listed:
        for line in textwrap.wrap(value, max(30, out.width - indent), break_on_hyphens=False) or [""]:
            out.print(Text.assemble((set_cell_size(f"  {name}", indent), style), line), soft_wrap=True)
            name = ""


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Iterable[int] = ()) -> None:
    """A row of one cell is a heading for the rows below it."""
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    full = [line for line in lines if len(line) > 1]
    widths = [max(map(cell_len, column)) for column in zip(*full, strict=True)]
    right, margin = set(numeric), "  " if len(full) < len(lines) else ""
    text = Text()
    for number, line in enumerate(lines):
        if len(line) == 1:
            text.append(f"{line[0]}\n", "cyan")
            continue
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [gaps[i] + cell if i in right else cell + gaps[i] for i, cell in enumerate(line)]
        text.append(f"{margin}{'  '.join(cells)}".rstrip() + "\n", "" if number else "bold")
    console().print(text, soft_wrap=True, end="")
