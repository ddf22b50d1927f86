"""Our own --fast as a peer, to compare one of its options with another."""

from __future__ import annotations

import atexit
from typing import Any

from sides import OurSide

from peer_loops import ROUND_S
from trainspeed.benchmark.launch.launcher import Launcher


class Loop:
    def __init__(self, settings: dict[str, Any]) -> None:
        launcher = Launcher()
        atexit.register(launcher.close)
        self._side = OurSide(launcher, **settings)
        atexit.register(self._side.close)

    def seconds_per_step(self, _: str) -> float:
        return self._side.seconds_per_step(ROUND_S)
