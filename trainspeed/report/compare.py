"""Throughput per model and device."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from trainspeed.report import words
from trainspeed.results.pooling import Pool


def draw(pools: Sequence[Pool], path: Path) -> None:
    figure = Figure(figsize=(10, 1.5 + 0.5 * len(pools)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(pools)), [pool.throughput for pool in pools])
    labels = [f"{words.case(pool.row)}\n{pool.row['device']}" for pool in pools]
    axes.set_yticks(range(len(pools)), labels, parse_math=False)
    axes.set_xlabel("Throughput (samples/s)")
    figure.savefig(path)
