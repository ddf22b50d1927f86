"""Does a recipe train the same model as plain eager PyTorch at the same precision?"""

from __future__ import annotations

from dataclasses import dataclass

from trainspeed import protocol
from trainspeed.jobs.launch.launcher import Launcher
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.protocol import Trajectory
from trainspeed.spec.plan import Plan
from trainspeed.spec.precisions import FP32
from trainspeed.stats import distance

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
        for name, gap in self.distances.items():
            if not gap <= self.tolerances[name]:
                return f"{name} differ from the eager model's by {gap:.1%}, over {self.tolerances[name]:.1%}"
        return None


def agreement(candidate: Trajectory, eager: Trajectory, exact: Trajectory) -> Agreement:
    distances, tolerances = {}, {}
    names = ("losses", "weights", "statistics") if eager.losses else ("outputs",)
    for name in names:
        distances[name] = distance(getattr(candidate, name), getattr(eager, name))
        tolerances[name] = max(TOLERANCE[name], ROUNDING_FACTOR * distance(getattr(eager, name), getattr(exact, name)))
    against_exact = f"{names[0]} (against fp32)"
    distances[against_exact] = distance(getattr(candidate, names[0]), getattr(exact, names[0]))
    tolerances[against_exact] = PRECISION_TOLERANCE
    return Agreement(distances, tolerances)


class Referee:
    """Compares plans with the eager model, whose traces it keeps."""

    def __init__(self, launcher: Launcher, timeout: float, observer: Observer = SILENT) -> None:
        self.launcher, self.timeout, self.observer = launcher, timeout, observer
        self._traces: dict[protocol.Trace, Trajectory] = {}

    def trace(self, plan: Plan, seed: int = 0) -> Trajectory:
        if (request := protocol.Trace(plan, seed)) not in self._traces:
            with self.launcher.start(self.timeout) as worker:
                worker.call(protocol.Open(plan.layout.device, plan.layout.threads))
                self._traces[request] = worker.call(request, self.observer.progress)
        return self._traces[request]

    def compare(self, plan: Plan) -> Agreement:
        eager, exact = plan.with_recipe(plan.recipe.precision), plan.with_recipe(FP32.name)
        return agreement(self.trace(plan), self.trace(eager), self.trace(exact, seed=1))
