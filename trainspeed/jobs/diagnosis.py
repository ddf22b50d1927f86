"""Did a run measure the card, or the host that feeds it?"""

from __future__ import annotations

from typing import Any

# A card that is busy for less of a step than this is waiting for the host.
BUSY_ENOUGH = 0.75
# Without a profiler, a backlog below this share of a step shows a card that keeps up with ease.
NO_BACKLOG = 0.05


def device_lags(backlog_s: float, step_s: float) -> bool:
    """Whether the card still had most of a step to do when the host had issued a whole block.

    That alone proves it busy enough, which spares most runs the profiler.
    """
    return backlog_s >= BUSY_ENOUGH * step_s


def limit(backlog_s: float, step_s: float, busy_s: float | None) -> dict[str, Any]:
    """`busy_s` is the time per step in which a kernel ran, where it was measured."""
    if busy_s:
        share = min(1.0, busy_s / step_s)
        return {"limited_by": "device" if share >= BUSY_ENOUGH else "host", "device_busy_share": share}
    if device_lags(backlog_s, step_s):
        return {"limited_by": "device"}
    return {"limited_by": "host" if backlog_s < NO_BACKLOG * step_s else None}
