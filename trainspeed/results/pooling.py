"""Pool the runs that share a comparison key."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from trainspeed.names import UNKNOWN_DEVICE
from trainspeed.record import Key, Row, comparison_key

UNRANKED_FLAGS = ("implausible", "batch_uncertain")


def why_unranked(row: Row) -> str | None:
    """Why a run is kept but never ranked, if it is."""
    if row["status"] != "ok":
        return str(row["status"])
    if flag := next((flag for flag in row["flags"] if flag in UNRANKED_FLAGS), None):
        return str(flag)
    if row["device"] == UNKNOWN_DEVICE:
        return "unknown device"
    return None if row["throughput"] else "no throughput"


@dataclass(frozen=True)
class Pool:
    key: Key
    rows: list[Row]

    @property
    def row(self) -> Row:
        """For the settings, which all share."""
        return self.rows[0]

    def middle(self, column: str) -> float | None:
        values = [row[column] for row in self.rows if row[column] is not None]
        return median(values) if values else None

    @cached_property
    def throughput(self) -> float:
        return float(median(row["throughput"] for row in self.rows))

    @cached_property
    def range(self) -> tuple[float, float]:
        """The slowest and the fastest run, in samples per second."""
        values = [row["throughput"] for row in self.rows]
        return min(values), max(values)


def pool(rows: Iterable[Row]) -> list[Pool]:
    """Pools of the runs that may be ranked."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        if why_unranked(row) is None:
            groups.setdefault(comparison_key(row), []).append(row)
    return [Pool(key, members) for key, members in groups.items()]
