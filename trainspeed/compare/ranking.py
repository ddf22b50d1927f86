"""One index for each card, fitted to the cases that cards share: log speed = the case's term + the card's.

The 16-bit cases and the stock ones are fitted apart. In one fit, a card that has only stock cases would inherit the
gain from 16 bits of the cards that it is linked through.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy

from trainspeed.compare import cards, evidence
from trainspeed.compare.pooling import Pool
from trainspeed.names import UNKNOWN_DEVICE, device_key
from trainspeed.record import OWN_METHOD, Row
from trainspeed.stats import Estimate, t_critical

THIN_CASES = 4
# The 16-bit and the 32-bit index disagree if one is so many times the other.
DISAGREEMENT = 1.25
BASES = {
    "measured": "it has runs of our own",
    "outside": "all its figures come from other tools",
    "thin": f"it has under {THIN_CASES} like cases, or is linked to the others only by a mix of 16-bit and stock ones",
}

Cases = Sequence[Sequence[Pool]]


@dataclass(frozen=True)
class Place:
    device: str
    index: Estimate
    cases: int
    basis: str
    # From the 16-bit cases alone, and from the stock, TF32 and fp32 ones alone.
    half: Estimate | None
    full: Estimate | None
    # The one kind of case that links it to the other cards, if it has not both.
    only: str | None
    # How many of its cases each method gave.
    methods: dict[str, int]
    # How many timed no training, but only the forward pass.
    inference_cases: int

    @property
    def is_split(self) -> bool:
        return bool(
            self.half and self.full and abs(math.log(self.half.value / self.full.value)) > math.log(DISAGREEMENT)
        )

    @property
    def is_mostly_inference(self) -> bool:
        return 2 * self.inference_cases > self.cases

    def row(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "index": self.index.value,
            "index_low": self.index.low,
            "index_high": self.index.high,
            "cases": self.cases,
            "basis": self.basis,
            "index_16bit": self.half and self.half.value,
            "index_stock": self.full and self.full.value,
            "methods": self.methods,
            "inference_cases": self.inference_cases,
        }


@dataclass(frozen=True)
class Ranking:
    baseline: str = ""
    places: list[Place] = field(default_factory=list)
    # Devices that have results, but no chain of like cases to the baseline.
    unlinked: list[str] = field(default_factory=list)


def _linked(cases: Cases, baseline: str) -> list[str]:
    """The baseline, and then every card that a chain of cases joins to it."""
    reached, waiting = {baseline: None}, [{figure.key.device for figure in case} for case in cases]
    while touching := [group for group in waiting if not group.isdisjoint(reached)]:
        waiting = [group for group in waiting if group.isdisjoint(reached)]
        reached |= dict.fromkeys(sorted(set().union(*touching)))
    return list(reached)


class Fit:
    """By least squares, for the cards that are linked to the anchor, whose term is 0."""

    def __init__(self, cases: Cases, anchor: str) -> None:
        linked = _linked(cases, anchor)
        self.cards = {card: index for index, card in enumerate(linked)} if len(linked) > 1 else {}
        if not (place := self.cards):
            return
        links, sums = numpy.zeros((len(place), len(place))), numpy.zeros(len(place))
        total, freedom = 0.0, 1 - len(place)
        for case in (case for case in cases if case[0].key.device in place):
            # Taking each case's mean away removes its own term.
            members, logs = (
                [place[figure.key.device] for figure in case],
                numpy.log([figure.throughput for figure in case]),
            )
            logs -= logs.mean()
            links[numpy.ix_(members, members)] += numpy.eye(len(case)) - 1 / len(case)
            sums[members] += logs
            total, freedom = total + logs @ logs, freedom + len(case) - 1
        self._spread = numpy.pad(numpy.linalg.inv(links[1:, 1:]), (1, 0))
        self._terms = self._spread @ sums
        # The 95% interval comes from how far the cases stray from the fit.
        strays = max(0.0, float(total - self._terms @ sums))
        self._reach = t_critical(min(freedom, 200)) * math.sqrt(strays / freedom) if freedom else math.nan

    def difference(self, card: str, share: float, base: str, base_share: float) -> tuple[float, float]:
        """A share of one card's term less a share of another's, and how far its interval reaches."""
        weights = numpy.zeros(len(self.cards))
        for name, weight in ((card, share), (base, -base_share)):
            if weight:
                weights[self.cards[name]] += weight
        variance = float(weights @ self._spread @ weights)
        return float(weights @ self._terms), self._reach * math.sqrt(variance) if variance > 0 else 0.0


def _ratio(card: str, own: Sequence[Fit], base: str, bases: Sequence[Fit]) -> Estimate:
    """Of two cards, each by the geometric mean of its fits. The fits are taken to be independent."""
    parts = [
        fit.difference(card, (fit in own) / len(own), base, (fit in bases) / len(bases))
        for fit in dict.fromkeys([*own, *bases])
    ]
    value, reach = math.exp(sum(term for term, _ in parts)), math.hypot(*(reach for _, reach in parts))
    return Estimate(value) if math.isnan(reach) else Estimate(value, value / math.exp(reach), value * math.exp(reach))


def _is_half(case: Sequence[Pool]) -> bool:
    return evidence.is_16_bit(case[0].row["precision"])


def _best_linked(cases: Cases, among: Sequence[str] = ()) -> str:
    """A card with both kinds of case that shares one with the most others, as its ratios are the most direct."""
    neighbours: dict[str, set[str]] = {}
    kinds: dict[str, set[bool]] = {}
    for case in cases:
        for figure in case:
            neighbours.setdefault(figure.key.device, set()).update(other.key.device for other in case)
            kinds.setdefault(figure.key.device, set()).add(_is_half(case))
    count = Counter(figure.key.device for case in cases for figure in case)
    return max(sorted(among or neighbours), key=lambda card: (len(kinds[card]), len(neighbours[card]), count[card]))


def _by_kind(cases: Cases, anchor: str) -> list[Fit]:
    """The 16-bit fit, and the stock one."""
    return [Fit([case for case in cases if _is_half(case) == kind], anchor) for kind in (True, False)]


def _anchor(cases: Cases) -> str:
    """A card with one kind of case counts as gaining what the anchor does from 16 bits. So it must gain little."""
    half, full = _by_kind(cases, first := _best_linked(cases))
    gains = {
        card: _ratio(card, [half], first, [half]).value / _ratio(card, [full], first, [full]).value
        for card in half.cards.keys() & full.cards.keys()
    }
    return _best_linked(cases, [card for card in gains if gains[card] <= median(gains.values())])


def _is_usual(figure: Pool) -> bool:
    """Nobody trains in 16 bits on a card that has no faster units for them."""
    card = cards.of(figure.row["device"])
    return not (card and evidence.is_16_bit(figure.row["precision"]) and card.unit_for(None) == "fp32")


def _basis(own: Sequence[Pool]) -> str:
    if len(own) < THIN_CASES:
        return "thin"
    return "measured" if any(row["method"] == OWN_METHOD for figure in own for row in figure.rows) else "outside"


def rank(rows: Iterable[Row], baseline: str | None = None) -> Ranking:
    """`baseline` is a device's name."""
    rows = list(rows)
    names = {device_key(row["device"]): row["device"] for row in rows if row["device"] != UNKNOWN_DEVICE}
    if not (cases := evidence.shared(filter(_is_usual, evidence.pools(rows)))):
        return Ranking(unlinked=sorted(names.values()))
    base = device_key(baseline) if baseline else _best_linked(cases)
    linked = set(_linked(cases, base))
    if not (cases := [case for case in cases if case[0].key.device in linked]):
        return Ranking(names[base], unlinked=sorted(names.values()))
    anchor = _anchor(cases)
    (half, full), mixed = _by_kind(cases, anchor), Fit(cases, anchor)
    bases = [fit for fit in (half, full) if base in fit.cards] or [mixed]
    by_card: dict[str, list[Pool]] = {}
    for figure in (figure for case in cases for figure in case):
        by_card.setdefault(figure.key.device, []).append(figure)
    places = []
    for card, own in by_card.items():
        # By the kinds that it shares with the baseline, or else by what it has.
        kinds = [fit for fit in (half, full) if card in fit.cards]
        fits = [fit for fit in bases if card in fit.cards] or kinds or [mixed]
        places.append(
            Place(
                device=names[card],
                index=_ratio(card, fits, base, bases),
                cases=len(own),
                basis=_basis(own) if kinds else "thin",
                half=_ratio(card, [half], base, [half]) if half in kinds and half in bases else None,
                full=_ratio(card, [full], base, [full]) if full in kinds and full in bases else None,
                only=None if len(kinds) != 1 else "16-bit" if half in kinds else "stock",
                methods=dict(Counter(figure.row["method"] for figure in own).most_common()),
                inference_cases=sum(figure.row["mode"] != "train" for figure in own),
            )
        )
    places.sort(key=lambda place: -place.index.value)
    return Ranking(names[base], places, sorted(name for card, name in names.items() if card not in linked))
