"""What the JAX and OneFlow workers share: timed blocks, and proof of training from the weights alone."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from trainspeed.spec.config import DEFAULT_LR, Config
from trainspeed.spec.registry import ModelRef
from trainspeed.worker import cuda_driver, host
from trainspeed.worker.faults import FIRST_STEPS, NotTrained
from trainspeed.worker.timing import time_block

# A change below this share of a tensor's largest value may be rounding.
ROUNDING = 1e-5


class Step(Protocol):
    def run(self) -> Any:
        """Issues one step, and returns the loss or the output."""

    def synchronize(self) -> None: ...

    def fetch(self, result: Any) -> np.ndarray: ...

    def weights(self) -> list[np.ndarray]: ...

    def first_loss(self) -> float:
        """Without dropout or an update. Outside `train`, the mean size of the output."""

    def card_memory(self) -> int | None: ...


def spaced(weights: Sequence[np.ndarray], per_tensor: int = 4096) -> list[np.ndarray]:
    return [tensor.ravel()[:: tensor.size // per_tensor + 1].astype(np.float64) for tensor in weights]


def moved_beyond_decay(before: np.ndarray, after: np.ndarray) -> bool:
    """A compiled step hides its gradients. Without them, weight decay could only scale a tensor as a whole."""
    scale = before @ after / (before @ before) if before.any() else 0.0
    return bool(np.abs(after - scale * before).max() > ROUNDING * np.abs(before).max())


def default_threads(ranks: int = 1) -> int:
    """Set, not left to the framework, since neither can say what it chose."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked) if asked.isdecimal() else host.usable_cores() // ranks)


class Backend:
    card: int | None = None
    is_rank = False

    def build(self, model: ModelRef, config: Config, start_file: str | None) -> Step:
        raise NotImplementedError

    def before_block(self) -> None:
        """Ranks wait for each other here."""

    def progress(self) -> int:
        return 0

    def machine(self, threads: int, cpu_reason: str | None) -> dict[str, Any]:
        if self.card is None:
            host.cap_memory()
        device = host.describe_cpu() if self.card is None else cuda_driver.describe(self.card)
        return host.describe() | device | {"threads": threads, "cpu_reason": cpu_reason, "node": 0}

    def first_loss(self, model: dict[str, Any], config: dict[str, Any], start_file: str) -> dict[str, Any]:
        return {"loss": self.build(ModelRef(**model), Config(**config), start_file).first_loss()}

    def prepare(self, model: dict[str, Any], config: dict[str, Any], start_file: str | None = None) -> dict[str, Any]:
        self.config = case = Config(**config)
        self.step = self.build(ModelRef(**model), case, start_file)
        self.facts: dict[str, Any] = {}
        self.steps_done = 0
        # The first weights, until they have been seen to move.
        self.unmoved = spaced(self.step.weights()) if case.mode == "train" else None
        if case.compile:
            self.facts["compile_s"] = max(0.0, self.block(1)["seconds"] - self.block(1)["seconds"])
        optimizer = case.optimizer or "sgd"
        update = {"optimizer": optimizer, "lr": case.lr or DEFAULT_LR[optimizer]} if case.mode == "train" else {}
        return update | {"setup_steps": self.steps_done}

    def block(self, steps: int) -> dict[str, Any]:
        self.before_block()
        block = time_block(self.step.run, steps, self.step.synchronize)
        self.facts.setdefault("first_step_s", block.seconds)
        self.steps_done += steps
        result = self.step.fetch(block.last_result)
        if self.config.mode == "train":
            self._observe(float(result))
        elif not np.isfinite(result).all():
            raise NotTrained("The model's output is not finite; try --precision fp32")
        return {"seconds": block.seconds, "backlog_s": block.backlog_s, "skipped": False}

    def _observe(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise NotTrained(f"The loss became {loss}; try a smaller --lr, --clip 1, or a larger batch or size")
        self.facts.setdefault("first_loss", loss)
        self.facts["final_loss"] = loss
        if self.unmoved and any(map(moved_beyond_decay, self.unmoved, spaced(self.step.weights()))):
            self.unmoved = None
        if self.steps_done >= FIRST_STEPS:
            self._require_training()

    def _require_training(self) -> None:
        if self.unmoved:
            raise NotTrained("No gradient moved the weights in the first steps; check --lr")

    def finish(self) -> dict[str, Any]:
        self._require_training()
        if self.config.strategy:
            self.facts["weights"] = np.concatenate(spaced(self.step.weights(), 64)).tolist()
        memory = host.peak_resident_memory() if self.card is None else self.step.card_memory()
        return self.facts | {"peak_memory_bytes": memory, "spilled": False}

    def busy_time(self, steps: int) -> dict[str, Any]:
        """There is no profiler here, so the backlog alone says what limited the run."""
        return {"busy_s": None}
