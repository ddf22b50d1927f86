"""Ladders of runs that differ only in their number of devices."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from trainspeed.record import Key
from trainspeed.results.pooling import Pool, grouped


@dataclass(frozen=True)
class Ladder:
    # Fewest devices first.
    rungs: list[Pool]
    one_device: Pool | None

    def speedup(self, rung: Pool) -> float | None:
        return rung.throughput / self.one_device.throughput if self.one_device else None

    def efficiency(self, rung: Pool) -> float | None:
        speedup = self.speedup(rung)
        return speedup and speedup / rung.key.world_size


def _without_devices(key: Key) -> Key:
    return key._replace(world_size=1, nodes=None, devices_per_node=None)


def ladders(pools: Iterable[Pool]) -> list[Ladder]:
    """Every ladder with a run on several devices, longest first."""
    found = []
    for rungs in grouped(pools, _without_devices).values():
        rungs.sort(key=lambda rung: (rung.key.world_size, rung.key.nodes or 0))
        if rungs[-1].key.world_size > 1:
            found.append(Ladder(rungs, rungs[0] if rungs[0].key.world_size == 1 else None))
    return sorted(found, key=lambda ladder: -len(ladder.rungs))
