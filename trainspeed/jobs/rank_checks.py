"""What the ranks' reports say about a job: its layout, whether weights stayed equal, and who was slow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from trainspeed.jobs.launch.workers import WorkerFault
from trainspeed.jobs.tune.equivalence import distance

# Equal updates leave equal weights, to within the rounding of different cards.
WEIGHT_TOLERANCE = 1e-6
STRAGGLER = 1.2

Ranks = Sequence[dict[str, Any]]


def layout(ranks: Ranks) -> dict[str, Any]:
    per_node, devices = Counter(rank["node"] for rank in ranks), sorted({rank["device"] for rank in ranks})
    return {
        "device": " + ".join(devices),  # A mixed job must not be ranked as its best card.
        "nodes": len(per_node),
        "devices_per_node": per_node[ranks[0]["node"]] if len(set(per_node.values())) == 1 else None,
        "rank_details": [{"node": rank["node"], "device": rank["device"]} for rank in ranks],
    }


def weight_spread(ranks: Ranks) -> float:
    """Each rank trains on its own batch, so their weights stay equal only if gradients are really averaged."""
    gaps = [distance(rank["weights"], ranks[0]["weights"]) for rank in ranks]
    for number, gap in enumerate(gaps):
        if not gap <= WEIGHT_TOLERANCE:
            raise WorkerFault("invalid", f"Rank {number}'s weights differ from rank 0's by {gap:.1e} after training")
    return max(gaps)


def communication(ranks: Ranks, step_s: float) -> dict[str, Any]:
    """From each rank's time for a step on its own."""
    found: dict[str, Any] = {"all_reduce_bytes_per_s": min(rank["bandwidth"] for rank in ranks)}
    if all(alone := [rank["alone_s"] for rank in ranks]):
        slowest = alone.index(max(alone))
        others = median(alone[:slowest] + alone[slowest + 1 :])
        found |= {"communication_s": max(0.0, step_s - max(alone)), "alone_s": alone}
        found |= {"straggler": slowest} if max(alone) > STRAGGLER * others else {}
    return found
