"""A process that builds the step of --fast from some checkout, and times it on request.

`rewrites.py` and `release.py` start it with `start`.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from common import GIB
from sides import ScriptSide, serve

# This model name stands for transformers' GPT-2 without dropout.
HF_GPT2 = "transformers' GPT-2"
# A GPU at its power limit changes its clock from one long step to the next, so rounds are short.
ROUNDS = 5
ROUND_S = 0.4
FEWEST_STEPS = 3


def start(checkout: Path, case: dict[str, Any], without: tuple[str, ...] = ()) -> ScriptSide:
    """Starts a side for a case, leaving out the rewrites that `without` names."""
    # Many sides compile at once, and share the host's cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    return ScriptSide(__file__, {"checkout": str(checkout), "case": case, "without": without})


def median_step_times_ms(sides: list[ScriptSide]) -> list[float]:
    """Times the sides in alternating rounds."""
    rounds = [[side.ask("step") for side in sides] for _ in range(ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def _import_from(checkout: str, file_name: str) -> Any:
    """Finds a module by its file name, because an older checkout may keep it in another folder."""
    matches = Path(checkout, "trainspeed").rglob(file_name)
    (path,) = (match for match in matches if match.parent.name != "ab")  # It has a planning.py too.
    return import_module(".".join(path.relative_to(checkout).with_suffix("").parts))


def _disable_rewrites(names: list[str]) -> None:
    from trainspeed.accelerate import rewrite

    for table in (rewrite.DEFAULT_REWRITES, rewrite.PASSES):
        table[:] = [row for row in table if row.name not in names]


def _save_gpt2_config() -> str:
    import transformers

    folder = tempfile.mkdtemp()
    transformers.GPT2Config(attn_pdrop=0, resid_pdrop=0, embd_pdrop=0).save_pretrained(folder)
    return folder


def _build_step(checkout: str, case: dict[str, Any]) -> Callable[[int], float]:
    """Returns a function that runs a number of steps, and returns the seconds per step."""
    from trainspeed import Config

    protocol = _import_from(checkout, "protocol.py")
    backend = _import_from(checkout, "worker/torch/backend.py").Backend()
    config = Config(**case, fast=True)
    counts = backend.inspect(_import_from(checkout, "model_case.py").inspection(config))
    machine = backend.open(protocol.Open(config.device))
    planning = _import_from(checkout, "planning.py")
    plan = planning.Planner(config.resolved_model(), machine, counts).decide(config)
    backend.prepare(protocol.Prepare(plan))
    return lambda steps: backend.time_block(protocol.TimeBlock(steps)).seconds / steps


def main(checkout: str, case: dict[str, Any], without: list[str]) -> None:
    sys.path.insert(0, checkout)
    import torch

    if without:
        _disable_rewrites(without)
    if case["model"] == HF_GPT2:
        case["model"] = _save_gpt2_config()
    seconds_per_step = _build_step(checkout, case)
    torch.cuda.empty_cache()
    steps = None

    def answer(request: str) -> float:
        nonlocal steps
        if request == "graph breaks":
            return sum(torch._dynamo.utils.counters["graph_break"].values())
        if request == "memory":
            return torch.cuda.max_memory_allocated() / GIB
        # This step also brings the GPU's clock up after the other sides' rounds.
        rough_step_s = seconds_per_step(1)
        steps = steps or max(FEWEST_STEPS, round(ROUND_S / rough_step_s))
        return 1000 * seconds_per_step(steps)

    serve(answer)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
