"""One side of an A/B comparison: a case, and the interpreter and environment that run it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainspeed import privacy
from trainspeed.errors import InputError
from trainspeed.jobs import loader_case, model_case, sweep
from trainspeed.jobs.case import Case
from trainspeed.jobs.launch.workers import Launcher
from trainspeed.jobs.observer import Observer
from trainspeed.spec import refusals
from trainspeed.spec.config import TRAINING_ONLY, Config, check_whole

LOADER_KEYS = ("workers", "pipeline", "data")
# The comparison itself decides these, for both sides alike.
NOT_FOR_A_SIDE = ("steps", "duration", "repeats", "profile")


def is_variable(key: str) -> bool:
    return key.isupper()


@dataclass(frozen=True)
class Side:
    config: Config
    feed: loader_case.Feed | None = None
    python: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, common: Mapping[str, Any], own: Mapping[str, Any]) -> Side:
        if own.get("mode", "train") != "train":
            common = {name: value for name, value in common.items() if name not in TRAINING_ONLY}
        settings = {**common, **own}
        if refused := [name for name in NOT_FOR_A_SIDE if name in settings]:
            raise InputError(
                f"`ab` chooses its own blocks and processes, so {refused[0]} does not apply; use --max-time."
            )
        environment = {name: str(settings.pop(name)) for name in list(settings) if is_variable(name)}
        python, feed = settings.pop("python", None), None
        if loader := {name: settings.pop(name) for name in LOADER_KEYS if name in settings}:
            feed = loader_case.Feed(**{"workers": 1, **loader})
            check_whole("workers", feed.workers, 0, loader_case.MOST_WORKERS)
            if not isinstance(feed.pipeline, str) or feed.pipeline not in loader_case.PIPELINES:
                raise InputError(f"pipeline must be one of {', '.join(loader_case.PIPELINES)}, not {feed.pipeline!r}.")
            settings.setdefault("batch_size", loader_case.PIPELINES[feed.pipeline])
        entry = sweep.Entry.of(settings)
        if entry.wants_largest:
            raise InputError("`ab` needs a fixed batch size, not max.")
        if feed:
            refusals.check_loader(entry.config)
        else:
            model_case.check(entry.config)
        return cls(entry.config, feed, python and str(python), environment)

    def case(self, launcher: Launcher, observer: Observer) -> Case[Any]:
        if self.feed:
            return loader_case.LoaderCase(self.feed, self.config, launcher, observer)
        return model_case.ModelCase(self.config, launcher, observer)

    def variant(self) -> str | None:
        """The environment as the run records it. A value that may be private becomes a short hash."""
        known = privacy.speed_variables(self.environment)
        hidden = {
            name: "#" + hashlib.sha256(value.encode()).hexdigest()[:3] for name, value in self.environment.items()
        }
        return " ".join(f"{name}={value}" for name, value in sorted((hidden | known).items())) or None
