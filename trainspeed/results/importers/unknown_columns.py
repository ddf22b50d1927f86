"""A column that we do not understand may be a setting. Where it tells two rows apart, they must never be pooled."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace

from trainspeed.comparability import comparison_key
from trainspeed.names import printable
from trainspeed.privacy import without_paths
from trainspeed.record import Run
from trainspeed.results.importers.grid import Record, fold

# Folded headers that give a result, or say who measured it and when. Repeats of one case differ in those too.
NO_SETTING = re.compile(
    r"(peak|max|gpu|train|training|final|total|avg|mean)*"
    r"(runtime|duration|loss|accuracy|acc|memory|mem|vram|power|cost|mfu|tflops|speedup|efficiency)"
    r"(s|sec|min|h|gb|gib|mb|mib|w|usd|used|allocated)*"
    r"|no|id|index|unnamed\d*|run|trial|repeat|seed|date|timestamp|user|author|contributor|by|link|url|"
)
LONGEST_VALUE = 40


def _value(record: Record, header: str) -> str:
    return " ".join(record.others.get(header, "").split())


def _telling(rows: Sequence[tuple[Record, Run]]) -> list[str]:
    """The fewest that will do. One with few values is likelier a setting than one with a value for each row."""
    headers = dict.fromkeys(header for record, _ in rows for header in record.others)
    # A header in another script folds to nothing, as an empty one does.
    unknown = [h for h in headers if not NO_SETTING.fullmatch(fold(h)) or (not fold(h) and not h.isascii())]
    values = {header: [_value(record, header) for record, _ in rows] for header in unknown}
    if not (varying := [header for header in unknown if len(set(values[header])) > 1]):
        return []
    cases: list[object] = [comparison_key(run.row()) for _, run in rows]
    telling: list[str] = []
    for header in sorted(varying, key=lambda header: len(set(values[header]))):
        finer: list[object] = list(zip(cases, values[header], strict=True))
        if len(set(finer)) > len(set(cases)):
            cases, telling = finer, [*telling, header]
    return telling


def _short(text: str) -> str:
    text = printable(without_paths(text))
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}… {zlib.crc32(text.encode()):08x}"


def kept_apart(rows: Sequence[tuple[Record, Run]]) -> list[Run]:
    """The runs of one table, with such columns in their `variant`."""
    if not (telling := _telling(rows)):
        return [run for _, run in rows]
    return [
        replace(run, variant=" ".join(f"{_short(header)}={_short(_value(record, header))}" for header in telling))
        for record, run in rows
    ]
