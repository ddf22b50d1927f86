"""Figures that are possible, but that other figures cast doubt on. They are flagged, and still ranked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainspeed.compare import reference
from trainspeed.compare.pooling import Pool, grouped, pool
from trainspeed.compare.scaling import ladders
from trainspeed.record import Key, Row

MEANINGS = {
    "superlinear": "more devices were more than proportionally faster, so the one-device figure is probably too low",
    "too_slow": "far below what the card should do, as a card with under half its arithmetic rate was faster",
}
# A shorter step may have measured the host, which says nothing about the card.
SHORTEST_STEP_S = 0.05


def _is_outrun(slow: Pool, other: Pool) -> bool:
    """By a much weaker card, which had no advantage in memory bandwidth, and not much of one in batch size."""
    own, its = reference.peaks(slow.row["device"]), reference.peaks(other.row["device"])
    if not (own and its and slow.key.batch_size and other.key.batch_size):
        return False
    is_weaker = 2 * its.tflops["fp32"] < own.tflops["fp32"] and its.bandwidth_gb_s <= own.bandwidth_gb_s
    is_alike = other.key.batch_size <= 2 * slow.key.batch_size and other.key.framework == slow.key.framework
    return is_weaker and is_alike and other.throughput > slow.throughput


def find(rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """The id of each doubtful run, with its flag."""
    pools = pool(rows)
    for ladder in ladders(pools):
        for rung in filter(ladder.is_superlinear, ladder.rungs):
            yield from ((row["id"], "superlinear") for row in rung.rows)
    for case in grouped(pools, Key.case).values():
        fastest = {
            (p.key.device, p.key.batch_size, p.key.framework): p for p in sorted(case, key=lambda p: p.throughput)
        }
        for member in case:
            for row in (row for row in member.rows if row["step_time_s"] >= SHORTEST_STEP_S):
                if any(_is_outrun(Pool(member.key, [row]), other) for other in fastest.values()):
                    yield row["id"], "too_slow"
