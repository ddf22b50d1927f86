"""The ranking in words."""

from __future__ import annotations

from trainspeed import units
from trainspeed.compare.ranking import BASES, Place, Ranking
from trainspeed.report import labels

METHOD = "The 95% interval is for the average case; one model can differ by far more."


def split(place: Place) -> str:
    """Where one index would mislead."""
    words = [f"{place.only} only"] if place.only else []
    if place.is_split and place.half and place.full:
        words.append(f"16-bit {units.number(place.half.value)}, stock {units.number(place.full.value)}")
    if place.is_mostly_inference:
        words.append("mostly inference")
    return ", ".join(words)


def _cells(place: Place) -> list[str]:
    index = place.index
    span = (
        f"{units.number(index.low)} to {units.number(index.high)}"
        if index.low and index.high and index.low < index.high
        else ""
    )
    is_apart = place.is_split or not (place.half and place.full)
    kinds = [units.number(kind.value) if kind and is_apart else "" for kind in (place.half, place.full)]
    return [labels.device(place.row()), units.number(index.value), span, *kinds, str(place.cases), place.basis]


def table(ranking: Ranking) -> tuple[list[str], list[list[str]], range]:
    return ["Card", "Index", "95%", "16-bit", "Stock", "Cases", "Basis"], list(map(_cells, ranking.places)), range(1, 6)


def notes(ranking: Ranking) -> list[str]:
    bases = "; ".join(f"{name}: {BASES[name]}" for name in BASES if any(p.basis == name for p in ranking.places))
    found = [
        f"{labels.device({'device': ranking.baseline})} is 1; --baseline picks another card. {METHOD}",
        f"{bases}.",
    ]
    found.append(
        "The index is the mean of 16-bit and stock. They are given where they disagree, or where one is missing."
    )
    unit = next(place for place in ranking.places if place.device == ranking.baseline)
    if unit.only and any(place.only != unit.only for place in ranking.places):
        found.append(
            f"The baseline has {unit.only} cases only, so every card that has such cases is ranked by them alone."
        )
    if inferred := [labels.device(p.row()) for p in ranking.places if p.is_mostly_inference]:
        found.append(f"Most of their cases are inference, not training: {', '.join(inferred)}.")
    if ranking.unlinked:
        names = ", ".join(labels.device({"device": name}) for name in ranking.unlinked)
        found.append(f"Not ranked, with no device-bound case that is like a ranked card's: {names}.")
    return found
