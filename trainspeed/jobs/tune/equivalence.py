"""Does a recipe train the same model as plain eager PyTorch at the same precision?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from trainspeed.jobs.launch.workers import Launcher
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.spec.config import SWITCHES, Config
from trainspeed.spec.registry import ModelRef

# Relative distances that always pass. Rounding alone moves some models further than this, so a distance
# also passes up to ROUNDING_FACTOR times that between the eager model at this precision and in fp32.
TOLERANCE = {"losses": 0.01, "weights": 0.02, "statistics": 0.01, "outputs": 0.01}
ROUNDING_FACTOR = 1.5
# How far a lower precision itself may move the losses.
PRECISION_TOLERANCE = 0.1


@dataclass(frozen=True)
class Agreement:
    distances: dict[str, float]
    tolerances: dict[str, float]

    @property
    def problem(self) -> str | None:
        for name, distance in self.distances.items():
            if not distance <= self.tolerances[name]:
                return f"{name} differ from the eager model's by {distance:.1%}, over {self.tolerances[name]:.1%}"
        return None


def distance(values: Sequence[float], reference: Sequence[float]) -> float:
    """‖values - reference‖ / ‖reference‖"""
    if len(values) != len(reference):
        return math.inf
    return math.dist(values, reference) / (math.hypot(*reference) or 1e-30)


def agreement(candidate: dict[str, Any], eager: dict[str, Any], exact: dict[str, Any]) -> Agreement:
    distances = {name: distance(candidate[name], eager[name]) for name in eager}
    tolerances = {name: max(TOLERANCE[name], ROUNDING_FACTOR * distance(eager[name], exact[name])) for name in eager}
    result = "losses" if "losses" in eager else "outputs"
    name = f"{result} (against fp32)"
    return Agreement(
        distances | {name: distance(candidate[result], exact[result])}, tolerances | {name: PRECISION_TOLERANCE}
    )


class Referee:
    """Compares decided configs with the eager model, whose traces it keeps."""

    def __init__(self, model: ModelRef, launcher: Launcher, observer: Observer = SILENT) -> None:
        self.model, self.launcher, self.observer = model, launcher, observer
        self._traces: dict[tuple[Config, int], dict[str, Any]] = {}

    def trace(self, config: Config, seed: int = 0) -> dict[str, Any]:
        if (config, seed) not in self._traces:
            with self.launcher.start(config.timeout) as worker:
                worker.call("open", device=config.device, threads=config.threads)
                self._traces[config, seed] = worker.call(
                    "trace", self.observer.progress, model=asdict(self.model), config=asdict(config), seed=seed
                )
        return self._traces[config, seed]

    def compare(self, config: Config) -> Agreement:
        off: dict[str, Any] = dict.fromkeys(SWITCHES, False)
        eager = replace(config, **off)
        return agreement(self.trace(config), self.trace(eager), self.trace(replace(eager, precision="fp32"), seed=1))
