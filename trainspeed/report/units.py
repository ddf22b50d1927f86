"""Numbers and settings as people read them."""

from __future__ import annotations

import math

from trainspeed.record import Row
from trainspeed.spec.config import SWITCHES
from trainspeed.spec.frameworks import FRAMEWORKS

PART_NAMES = {
    "channels_last": "channels-last",
    "cudnn_benchmark": "cuDNN autotuning",
    "fused_optimizer": "fused optimizer",
    "rewrite": "rewritten layers",
    "compile": "compiled",
    "cuda_graph": "CUDA graph",
}


def printable(text: object) -> str:
    """A user's text without control characters, which would steer a terminal or break a table."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def number(value: float, digits: int = 3) -> str:
    """At least so many significant digits, and never an exponent."""
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{min(decimals, 12)}f}"


def duration(seconds: float, digits: int = 4) -> str:
    return f"{number(seconds, digits)} s" if seconds >= 1 else f"{number(seconds * 1000, digits)} ms"


def memory(count: float) -> str:
    return f"{number(count / 2**30)} GiB" if count >= 2**30 else f"{number(count / 2**20)} MiB"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"


def shape(row: Row) -> str:
    return " x ".join(str(value) for value in (row["batch_size"], row["input_size"]) if value)


def recipe(row: Row) -> str:
    parts = [PART_NAMES[part] for part in SWITCHES if row[part]]
    if all(row[part] for part in SWITCHES if part != "rewrite"):
        parts = ["--fast" if row["rewrite"] else "--fast without rewrites"]
    return ", ".join([row["precision"] or "precision unknown", *parts])


def case(row: Row) -> str:
    how = f"{row['pipeline']} pipeline" if row["mode"] == "loader" else f"{row['mode']}, {recipe(row)}"
    if row["framework"] != "torch" and row["framework"] in FRAMEWORKS:
        how += f", in {FRAMEWORKS[row['framework']].title}"
    return printable(f"{row['model']} {shape(row)}, {how}")
