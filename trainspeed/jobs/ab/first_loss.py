"""Before a comparison is timed: do both sides compute the same thing?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from trainspeed.jobs.launch.workers import Launcher, WorkerFault
from trainspeed.jobs.model_case import Case
from trainspeed.spec.config import PARALLEL_ONLY, SWITCHES

# How far the first losses may differ, by the lower precision of the two sides.
LOSS_TOLERANCE = {"fp32": 1e-4, "stock": 5e-3, "tf32": 5e-3, "fp16": 1e-2, "bf16": 3e-2}
# The usual relative error of one layer's result.
ROUNDING = {"fp32": 1e-6, "stock": 3e-4, "tf32": 3e-4, "fp16": 3e-4, "bf16": 2e-3}
DRAWS, MARGIN = 3, 3


def is_one_workload(cases: Sequence[Case]) -> bool:
    shapes = {(c.model, c.config.batch_size, c.config.input_size, c.config.num_classes, c.config.mode) for c in cases}
    return len(shapes) == 1


def first_losses(case: Case, variants: Sequence[dict[str, Any]] = ({},)) -> list[float]:
    off: dict[str, Any] = dict.fromkeys((*SWITCHES, *PARALLEL_ONLY, "procs"))
    config = replace(case.config, **off, device=case.config.device.partition(",")[0])
    request = {"model": asdict(case.model), "config": asdict(config), "start_file": case.start_file}
    with case.launcher.start(config.timeout) as worker:
        worker.call("open", device=config.device, threads=config.threads)
        return [worker.call("first_loss", case.observer.progress, **request, **each)["loss"] for each in variants]


def _rounding(case: Case) -> float:
    is_ieee = case.config.precision == "stock" and not case.machine["tf32"]
    return ROUNDING["fp32" if is_ieee else case.config.precision or "stock"]


def _moved_by_rounding(cases: Sequence[Case]) -> float:
    """A deep ResNet at a small batch magnifies rounding errors, to 10% of its loss and more."""
    nudges = [{"nudge": max(map(_rounding, cases)), "seed": seed} for seed in range(DRAWS)]
    with Launcher() as own:
        case = next((case for case in cases if case.config.framework == "torch"), None)
        if case is None:  # This interpreter's PyTorch stands in.
            case = Case(replace(cases[0].config, framework="torch", device="cpu", procs=None), own)
            case.start_file = cases[0].start_file
        loss, *nudged = first_losses(case, [{}, *nudges])
    return max(abs(other - loss) for other in nudged)


def judge(cases: Sequence[Case], losses: Sequence[float]) -> str | None:
    """Raises on a mismatch. Returns a warning if the model is too sensitive for the tolerance."""
    tolerance = max(LOSS_TOLERANCE[case.config.precision or "stock"] for case in cases)
    gap = abs(losses[1] - losses[0])
    # A fresh model's output in `infer` may be 1e-14, which fp16 cannot hold.
    floor = 1e-4 if any(case.config.precision == "fp16" for case in cases) else 0
    if gap <= tolerance * max(abs(losses[0]), floor):
        return None
    if gap <= MARGIN * (moved := _moved_by_rounding(cases)):
        return (
            f"The first losses, {losses[0]:.6g} and {losses[1]:.6g}, prove little: at this batch and size rounding "
            f"alone moves the model's by {moved:.2g}."
        )
    cause = f"Its first loss is {losses[1]:.6g} and the baseline's {losses[0]:.6g}, over {tolerance:g} apart"
    raise WorkerFault("invalid", f"{cause}, so the sides do not compute the same thing")
