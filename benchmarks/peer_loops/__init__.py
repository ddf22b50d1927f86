"""Other tools' training loops. Each module has a class `Loop`, which is made from a case's settings
and has a method `seconds_per_step(variant)`.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROUND_S = 1.5


def _run_steps(step: Callable[[], torch.Tensor], count: int) -> float:
    """Runs some steps, and returns the seconds that each took."""
    synchronize = getattr(torch, DEVICE.type).synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(count):
        loss = step()
    synchronize()
    seconds = time.perf_counter() - started
    if not loss.isfinite():
        sys.exit("The peer's loss is not finite.")
    return seconds / count


def time_training(
    compute_loss: Callable[[], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    use_autocast: bool,
    fewest_steps: int = 1,
) -> float:
    """Times one round, and returns the seconds per step, or infinity if the step does not fit."""

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=use_autocast):
            loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss.detach()

    try:
        # The first steps may compile, and must get their memory back from the driver.
        rough_step_s = min(_run_steps(step, 1) for _ in range(2))
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        return _run_steps(step, max(fewest_steps, math.ceil(ROUND_S / rough_step_s)))
    except torch.OutOfMemoryError:
        return math.inf
    finally:
        optimizer.zero_grad()
        torch.cuda.empty_cache()  # The other side needs the memory now.
