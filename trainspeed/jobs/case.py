"""What a model and a data loader share as things to time. A plain run and `ab` know only this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from typing import Generic, TypeVar

from trainspeed.jobs.launch.workers import Launcher, WorkerFault
from trainspeed.jobs.observer import Observer
from trainspeed.jobs.sampling import Sampler
from trainspeed.record import Run
from trainspeed.spec.config import Config
from trainspeed.spec.plan import Plan


class Session(ABC):
    """The life of one fresh worker, or of one job of ranks."""

    sampler: Sampler
    plan: Plan | None = None

    @abstractmethod
    def sample(self) -> None: ...

    @abstractmethod
    def finish(self, diagnose: bool = False) -> None:
        """Ends the timing, and only then looks for what limited it."""

    @abstractmethod
    def close(self) -> None: ...


AnySession = TypeVar("AnySession", bound=Session)


class Case(ABC, Generic[AnySession]):
    def __init__(self, config: Config, launcher: Launcher, observer: Observer) -> None:
        self.config, self.launcher, self.observer = config, launcher.for_framework(config.framework), observer

    @abstractmethod
    def start(self) -> AnySession:
        """A fresh session, warmed up. The caller closes it."""

    @abstractmethod
    def run(self, sessions: Sequence[AnySession]) -> Run:
        """From finished sessions."""

    @abstractmethod
    def failed_run(self, fault: WorkerFault) -> Run: ...

    def measure(self) -> Run:
        """Raises InputError for a case that cannot be run. Any other fault becomes the run's status."""
        sessions: list[AnySession] = []
        try:
            while len(sessions) < self.config.repeats:
                with closing(self.start()) as session:
                    # Repeats that came before a fallback measured another recipe.
                    sessions = [earlier for earlier in sessions if earlier.plan == session.plan]
                    session.sample()
                    session.finish(diagnose=not sessions)
                sessions.append(session)
        except WorkerFault as fault:
            return self.failed_run(fault)
        return self.run(sessions)
