"""Two tables that checks need without loading a framework: device peaks, and the registry's counts.

docs/results.md gives the sources of peaks.csv. `scripts/refresh.py counts` writes counts.csv.
"""

from __future__ import annotations

import csv
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from trainspeed.names import canonical_device, device_key
from trainspeed.spec.precisions import FP32, PRECISIONS, STOCK

COUNTS_FILE = Path(__file__).with_name("counts.csv")
# Of cards that have no row in peaks.csv.
SHORT_NAMES = {"pro6000maxq": "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"}


def _read(path: Path) -> list[dict[str, str]]:
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Peaks(NamedTuple):
    name: str
    # Dense TFLOP/s. A precision without faster units than fp32's is left out.
    tflops: dict[str, float]
    bandwidth_gb_s: float

    def unit_for(self, precision: str | None) -> str:
        """The fastest arithmetic that a run at this precision may use."""
        if precision is None:
            return max(self.tflops, key=self.tflops.__getitem__)
        unit = PRECISIONS[precision].peak if precision in PRECISIONS else precision
        if precision == STOCK.name and self.name.startswith("AMD"):  # ROCm uses TF32 only when it is asked to.
            unit = FP32.peak
        return unit if unit in self.tflops else "fp32"


@cache
def _peaks() -> dict[str, Peaks]:
    table = {}
    for row in _read(Path(__file__).with_name("peaks.csv")):
        tflops = {each.peak: float(row[each.peak]) for each in PRECISIONS.values() if row[each.peak]}
        for name in filter(None, (row["device"], row["also_known_as"])):
            table[device_key(name)] = Peaks(name, tflops, float(row["bandwidth_gb_s"]))
    return table


def peaks(device: str) -> Peaks | None:
    return _peaks().get(device_key(device))


@lru_cache(maxsize=4096)
def device_name(text: str) -> str:
    """The driver's own name for a known card, however it was typed: `4090`, `rtx4090`, `RTX 4090`."""
    known = peaks(text) or peaks(f"RTX {text}") or peaks(f"GTX {text}")
    return known.name if known else SHORT_NAMES.get(device_key(text)) or canonical_device(text)


@cache
def beyond_any_card() -> Peaks:
    """A limit for an unknown card: twice the best known figures, which leaves room for the next generation."""
    known = _peaks().values()
    tflops = max(rate for card in known for rate in card.tflops.values())
    return Peaks("any card", {FP32.peak: 2 * tflops}, 2 * max(card.bandwidth_gb_s for card in known))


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
