"""Many cases: the grid, what is already done, and the largest batch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

from trainspeed.errors import InputError
from trainspeed.jobs.launch.workers import Launcher, WorkerFault
from trainspeed.jobs.model_case import Case, measure
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.record import Key, Row, Run, comparison_key
from trainspeed.spec import registry
from trainspeed.spec.config import LARGEST, TRAINING_ONLY, WHOLE_LIMITS, Config, option

AXES = ("model", "input_size", "mode", "precision", "batch_size")
MOST_CASES = 10_000
FIELDS = {field.name for field in fields(Config)}


@dataclass(frozen=True)
class Planned:
    config: Config
    # If so, the config's batch size is only where the search starts.
    wants_largest: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Planned:
        if unknown := settings.keys() - FIELDS:
            raise InputError(f"There is no option {min(unknown)!r}; docs/measuring.md lists them.")
        wants_largest = settings.get("batch_size") == LARGEST
        start: dict[str, Any] = {"batch_size": Config.batch_size} if wants_largest else {}
        return cls(Config(**{**settings, **start}), wants_largest)


def combinations(settings: Mapping[str, Any], names: Sequence[str] = AXES) -> list[dict[str, Any]]:
    """The settings once for each combination of the named lists. Models may be globs."""
    settings = {"model": Config.model, **settings}
    axes = {name: v if isinstance(v := settings[name], list) else [v] for name in names if name in settings}
    axes["model"] = [name for text in axes["model"] for name in registry.select(str(text))]
    if empty := [name for name, values in axes.items() if not values]:
        raise InputError(f"{option(empty[0])} has an empty list.")
    if (count := math.prod(map(len, axes.values()))) > MOST_CASES:
        raise InputError(f"These lists make {count:,} cases; the limit is {MOST_CASES:,}.")
    return [{**settings, **dict(zip(axes, values, strict=True))} for values in product(*axes.values())]


def grid(settings: Mapping[str, Any]) -> list[Planned]:
    """Every combination, checked. Where some train, the others leave the training options out."""
    combined, cases = combinations(settings), []
    some_train = any(case.get("mode") == "train" for case in combined)
    for case in combined:
        if some_train and case["mode"] != "train":
            case = {name: value for name, value in case.items() if name not in TRAINING_ONLY}
        cases.append(Planned.of(case))
    return list(dict.fromkeys(cases))


def _fits(config: Config, launcher: Launcher, observer: Observer) -> WorkerFault | None:
    """Two whole steps in a fresh worker: the second has the optimizer's state beside its activations."""
    try:
        with Case(replace(config, warmup=2), launcher, observer).start() as session:
            session.finish()
    except WorkerFault as fault:
        return fault
    return WorkerFault("oom", "It spills to the host") if session.facts["spilled"] else None


def largest_batch(config: Config, launcher: Launcher, observer: Observer = SILENT) -> int:
    """Or the smallest that the model takes, if none works: the run then records why."""
    case = Case(config, launcher, observer)
    try:
        case.plan()
    except WorkerFault:
        return config.batch_size
    if case.config.compile:
        observer.notice("Searching without --compile, which would compile anew for each batch size tried.")
        config = replace(config, compile=False)
    smallest, limit = case.counts["min_batch"], WHOLE_LIMITS["batch_size"][1]
    fits, fails, batch = smallest - 1, limit + 1, config.batch_size
    while fails - fits > 1:
        fault = _fits(replace(config, batch_size=batch), launcher, observer)
        observer.notice(f"{case.model.name} at batch {batch}: {fault or 'fits'}.")
        fits, fails = (fits, batch) if fault else (batch, fails)
        batch = min(4 * fits, limit) if fails > limit else (fits + fails) // 2
    return max(fits, smallest)


def run_case(case: Planned, launcher: Launcher, observer: Observer = SILENT) -> Run:
    if not case.wants_largest:
        return measure(case.config, launcher, observer)
    batch = largest_batch(case.config, launcher, observer)
    while True:
        run = measure(replace(case.config, batch_size=batch), launcher, observer)
        # At the very edge, fragmentation or compiling can tip a longer run over.
        if run.status != "oom" or batch <= 2:
            return replace(run, details={**run.details, "largest_batch": True}).sealed()
        observer.notice(f"Batch {batch} ran out of memory in the full run; trying a smaller one.")
        batch -= math.ceil(batch / 25)


class Done:
    """Which cases this machine has already measured. Those that failed or did not train are tried again."""

    def __init__(self, rows: list[Row], largest_ids: set[str], launcher: Launcher) -> None:
        self._rows = [(comparison_key(row), row) for row in rows if row["status"] in ("ok", "oom")]
        self._largest_ids, self._launcher = largest_ids, launcher
        self._machines: dict[object, dict[str, Any]] = {}

    def find(self, planned: Planned) -> Row | None:
        if not self._rows:
            return None
        config = planned.config
        case, place = Case(config, self._launcher), (config.device, config.threads, config.framework, config.procs)
        try:
            case.plan(self._machines.get(place))
        except WorkerFault:
            return None
        self._machines[place], wanted = case.machine, case.key()
        return next((row for key, row in reversed(self._rows) if self._is_same(planned, wanted, key, row)), None)

    def _is_same(self, planned: Planned, wanted: Key, key: Key, row: Row) -> bool:
        if planned.wants_largest:
            if row["id"] not in self._largest_ids:
                return False
            key = key._replace(batch_size=wanted.batch_size)
        if wanted.optimizer is None:  # A model file's own optimizer is known only once it has been built.
            key = key._replace(optimizer=None)
        if planned.config.fast and "fallback" in row["flags"]:  # It would fall back again.
            dropped = [name for name in Key._fields if getattr(key, name) is False and getattr(wanted, name) is True]
            key = key._replace(**dict.fromkeys(dropped, True))  # type: ignore[arg-type]
        return key == wanted
