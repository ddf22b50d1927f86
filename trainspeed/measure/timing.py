"""What exactly is timed."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple


class Block(NamedTuple):
    seconds: float
    # How long the device still worked after the host had issued the last step.
    backlog_s: float
    last_result: object


def time_block(step: Callable[[], object], steps: int, synchronize: Callable[[], object]) -> Block:
    synchronize()
    start = time.perf_counter()
    for _ in range(steps - 1):
        step()
    result = step()
    issued = time.perf_counter()
    synchronize()
    end = time.perf_counter()
    return Block(end - start, end - issued, result)
