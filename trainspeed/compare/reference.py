"""What is known of the registry's models without loading a framework. `scripts/refresh.py` writes both tables."""

from __future__ import annotations

import csv
import math
from dataclasses import fields
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from trainspeed import protocol
from trainspeed.spec import registry

COUNTS_FILE = Path(__file__).with_name("counts.csv")
FOOTPRINTS_FILE = Path(__file__).with_name("footprints.csv")


def _read(path: Path) -> list[dict[str, str]]:
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Counts(NamedTuple):
    params: int
    macs: int


@cache
def _counts() -> dict[str, dict[int, list[int]]]:
    table: dict[str, dict[int, list[int]]] = {}
    for row in _read(COUNTS_FILE):
        model, size, *numbers = row.values()
        table.setdefault(model, {})[int(size)] = list(map(int, numbers))
    return table


def counts_by_size(model: str, num_classes: int) -> dict[int, Counts]:
    """For the few sizes in the table; nothing for a model outside the registry."""
    more = num_classes - 10
    return {
        size: Counts(params + more * params_per_class, macs + more * macs_per_class)
        for size, (params, macs, params_per_class, macs_per_class) in _counts().get(model, {}).items()
    }


def footprint_row(model: str, autocast: bool, found: protocol.CountsAndFootprint) -> dict[str, object]:
    """Of a training step at the model's own size."""
    counts = found.counts
    return {
        "model": model,
        "autocast": int(autocast),
        "optimizer": counts.setup.optimizer,
        "has_classes": int(counts.has_classes),
        "has_fixed_shapes": int(counts.has_fixed_shapes),
        "idle_switches": " ".join(sorted(counts.idle_switches)),
        **vars(found.footprint),
    }


@cache
def _footprints() -> dict[tuple[str, bool], dict[str, str]]:
    return {(row["model"], row["autocast"] == "1"): row for row in _read(FOOTPRINTS_FILE)}


@cache
def models() -> set[str]:
    return {name for name, _ in _footprints()}


def _macs_at(by_size: dict[int, Counts], size: int) -> float:
    """On the power law between the nearest sizes of the table."""
    low, high = max(each for each in by_size if each <= size), min(each for each in by_size if each >= size)
    share = math.log(size / low) / math.log(high / low) if low < high else 0
    return float(by_size[low].macs * (by_size[high].macs / by_size[low].macs) ** share)


@lru_cache(maxsize=4096)
def footprint_of(name: str, size: int | None, num_classes: int, autocast: bool) -> protocol.CountsAndFootprint | None:
    """A training step of a registry model as it is built by default, if the tables cover its size."""
    row, model = _footprints().get((name, autocast)), registry.registered().get(name)
    if not (row and model and model.size):
        return None
    size, by_size = size or model.size, counts_by_size(name, num_classes)
    if not min(by_size) <= size <= max(by_size):
        return None
    usual = protocol.Footprint(**{field.name: int(row[field.name]) for field in fields(protocol.Footprint)})
    ten_classes, params = (
        counts_by_size(name, 10)[model.size],
        by_size[min(by_size, key=lambda s: abs(s - size))].params,
    )
    work, weights = _macs_at(by_size, size) / ten_classes.macs, params / ten_classes.params
    area = (size / model.size) ** (2 if model.size_means == registry.IMAGE_SIDE else 1)
    factors = {"product_flops": work, "convolution_flops": work, "depthwise_flops": work, "traffic_bytes": area}
    factors |= {"held_bytes": area, "weight_bytes": weights, "trained_bytes": weights, "held_once_bytes": weights}
    counts = protocol.Counts(
        *(size, params, round(work * ten_classes.macs), 1),
        has_classes=row["has_classes"] == "1",
        has_fixed_shapes=row["has_fixed_shapes"] == "1",
        unit=model.unit,
        idle_switches=frozenset(row["idle_switches"].split()),
        setup=protocol.Setup(row["optimizer"]),
        weight_dtype=model.weight_dtype or "fp32",
        tokens_per_sample=size if model.unit == registry.SEQUENCE else None,
    )
    scaled = {name: round(value * factors.get(name, 1)) for name, value in vars(usual).items()}
    return protocol.CountsAndFootprint(counts, protocol.Footprint(**scaled))
