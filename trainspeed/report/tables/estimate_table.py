"""Estimates for people. Each predicted figure is marked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainspeed import units
from trainspeed.compare.estimates import CAVEATS, ESTIMATED, CardEstimate
from trainspeed.report import labels


def _mark(basis: str) -> str:
    return "~" if basis == ESTIMATED else ""


def _fits(found: CardEstimate) -> str:
    return "unknown" if found.fits is None else "yes" if found.fits else "NO"


def _cells(found: CardEstimate) -> dict[str, str]:
    scale = found.tokens_per_s / found.throughput if found.tokens_per_s else 1
    value, low, high = (units.rough(scale * x) for x in (found.throughput, found.throughput_low, found.throughput_high))
    return {
        "Card": labels.device(found.row()),
        "Batch": str(found.batch_size),
        "Precision": found.precision,
        "Tokens/s" if found.tokens_per_s else "Samples/s": _mark(found.basis) + value,
        "Range": f"{low} to {high}" if low != high else "",
        "Memory": _mark(found.memory_basis) + units.memory(found.peak_memory_bytes),
        "Fits": _fits(found),
        "Largest batch": ""
        if found.largest_batch is None
        else f"~{found.largest_batch:,}"
        if found.largest_batch
        else "none",
        "Hours": _mark(found.basis) + units.rough(found.hours) if found.hours and found.fits is not False else "",
        "Cost": _mark(found.basis) + units.rough(found.cost) if found.cost and found.fits is not False else "",
        "Basis": " ".join([found.basis, *found.caveats]),
    }


def table(estimates: Sequence[CardEstimate]) -> tuple[str, list[str], list[list[str]], list[int]]:
    """The title, the header, the cells and the number columns."""
    lines, first = list(map(_cells, estimates)), estimates[0]
    shared = [name for name in ("Batch", "Precision") if len({line[name] for line in lines}) == 1]
    title = [first.model, f"size {first.input_size}", *(f"{name.lower()} {lines[0][name]}" for name in shared)]
    header = [name for name in lines[0] if name not in shared and any(line[name] for line in lines)]
    numeric = [index for index, name in enumerate(header) if name not in ("Card", "Precision", "Fits", "Basis")]
    return ", ".join(title), header, [[line[name] for name in header] for line in lines], numeric


def notes(estimates: Sequence[CardEstimate]) -> Iterator[str]:
    yield "~ is an estimate, not a measurement; its range should hold four cases in five. Data loading is not included."
    for name in dict.fromkeys(name for found in estimates for name in found.caveats):
        yield f"{name}: {CAVEATS[name]}."
    for credit in dict.fromkeys(found.credit for found in estimates if found.credit):
        devices = ", ".join(labels.device(found.row()) for found in estimates if found.credit == credit)
        yield f"{devices}: measured by {credit}."
