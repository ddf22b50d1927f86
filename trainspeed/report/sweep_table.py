"""The closing table of a sweep, and where its device stands among the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from trainspeed.compare.neighbours import Neighbours
from trainspeed.compare.pooling import interval
from trainspeed.record import Row, Run
from trainspeed.report import labels, units

HEADER = ("Case", "Samples/s", "±", "Step ms", "Memory", "Notes")


def cells(rows: Sequence[Row], lead: str = "model") -> list[list[str]]:
    title, names = labels.split(rows, always=[lead], never=["method"])
    lines = [[title]]
    for row, name in zip(rows, names, strict=True):
        figures = [""] * 4
        if speed := row["throughput"]:
            margin = max(abs(end / speed - 1) for end in interval(row))
            memory = units.memory(row["peak_memory_bytes"]) if row["peak_memory_bytes"] else ""
            figures = [
                units.number(speed, 4),
                (f"{margin:.1%}" if margin < 1 else ">100%") * bool(row["ci_low_s"]),
                units.number(1000 * row["step_time_s"], 4),
                memory,
            ]
        lines.append([name, *figures, " ".join([row["status"]] * (row["status"] != "ok") + row["flags"])])
    return lines


def placement(found: Sequence[tuple[Run, Neighbours]]) -> Iterator[list[str]]:
    """For each device with runs of the same cases: its speed against ours, as a geometric mean."""
    ratios: dict[str, list[float]] = {}
    inexact = set()
    for run, near in found:
        for pool in [*near.same_card[:1], *near.other_cards]:
            assert run.throughput
            name = labels.device(pool.row) + " (earlier runs)" * (pool in near.same_card)
            ratios.setdefault(name, []).append(run.throughput / pool.throughput)
            if pool.key.batch_size != run.batch_size:
                inexact.add(name)
    for name, values in sorted(ratios.items(), key=lambda pair: geometric_mean(pair[1])):
        spread = f"{units.number(min(values))} to {units.number(max(values))}" if len(values) > 1 else ""
        note = "some at another batch size" if name in inexact else ""
        yield [name, f"{units.number(geometric_mean(values))} x", spread, str(len(values)), note]
