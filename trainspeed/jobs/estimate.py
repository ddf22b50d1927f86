"""Estimate a case on cards that are not here. Only a model that the tables do not cover needs a worker, on the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trainspeed import protocol
from trainspeed.compare import cards, reference
from trainspeed.compare.cards import Card
from trainspeed.compare.estimates import CardEstimate, Estimator
from trainspeed.compare.pooling import POOL_COLUMNS
from trainspeed.compare.prediction import Question
from trainspeed.errors import InputError
from trainspeed.jobs.launch.launcher import Launcher
from trainspeed.jobs.measuring.model_case import inspection
from trainspeed.jobs.measuring.planning import Planner
from trainspeed.jobs.observer import SILENT, Observer
from trainspeed.jobs.sweeps.sweep import Entry
from trainspeed.machine import Device, Machine
from trainspeed.record import Run
from trainspeed.results.store import Store
from trainspeed.spec.config import REAL_LIMITS, Config, check_real
from trainspeed.spec.precisions import BF16, FP8, FP16, FP32, PRECISIONS, TF32

COMMON_CARDS = (
    *(
        "B200",
        "H200",
        "H100",
        "A100 SXM 80",
        "A100 SXM 40",
        "RTX PRO 6000 Workstation Blackwell",
        "L40S",
        "A10",
        "L4",
        "T4",
    ),
    *("5090", "5080", "5070 Ti", "5060 Ti 16", "4090", "4080", "4070", "3090", "3060", "V100 SXM 16", "1080 Ti"),
)
LARGEST_JOB = 1e18


@dataclass(frozen=True)
class Job:
    """The samples of an epoch, and prices per hour: one for all cards, or one for each name."""

    samples: float | None = None
    epochs: float | None = None
    prices: float | Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        for name, value in (("--samples", self.samples), ("--epochs", self.epochs)):
            if value is not None:
                check_real(name, value, LARGEST_JOB)
        for price in self.prices.values() if isinstance(self.prices, Mapping) else [self.prices]:
            if price is not None:
                check_real("--price-per-hour", price, REAL_LIMITS["price_per_hour"])
        if self.samples is None and (self.epochs or self.prices):
            raise InputError("Hours and cost need --samples, the size of an epoch.")

    def price(self, card: Card) -> float | None:
        if not isinstance(self.prices, Mapping):
            return self.prices
        return next((price for name, price in self.prices.items() if cards.find(name) == card), None)


def machine_with(card: Card) -> Machine:
    kind = {"Apple": "mps", "Intel": "xpu"}.get(card.maker, "cuda")
    half = next((name for name in (BF16.name, FP16.name) if name in card.tflops), FP16.name if kind == "mps" else None)
    return Machine(
        Device(
            card.driver_name,
            kind,
            card.memory_bytes,
            half=half,
            has_tf32=TF32.peak in card.tflops,
            has_fp8=FP8.peak in card.tflops,
        )
    )


class _Case:
    def __init__(self, config: Config, launcher: Launcher, observer: Observer) -> None:
        self.config, self.model, self.launcher, self.observer = config, config.resolved_model(), launcher, observer
        self._footprints: dict[bool, protocol.CountsAndFootprint] = {}

    def _find_footprint(self, autocast: bool) -> protocol.CountsAndFootprint:
        config = self.config
        is_plain = config.mode == "train" and not (
            config.lora or config.set or config.weight_dtype or config.checkpointing
        )
        if is_plain and not self.model.content_hash:
            tabled = reference.footprint_of(self.model.name, config.input_size, config.num_classes, autocast)
            if tabled:
                return tabled
        self.observer.phase("Following a step of the model")
        request = protocol.FindFootprint(
            inspection(replace(config, device="cpu")), autocast, bool(config.checkpointing)
        )
        with self.launcher.start(config.timeout) as worker:
            return worker.call(request, self.observer.progress)

    def question(self, card: Card, batch_size: int | None = None) -> Question:
        config, machine = replace(self.config, batch_size=batch_size or self.config.batch_size), machine_with(card)
        arithmetic = Planner(self.model, machine).decide(config).recipe.arithmetic
        if (autocast := bool(arithmetic.autocast)) not in self._footprints:
            self._footprints[autocast] = self._find_footprint(autocast)
        found = self._footprints[autocast]
        planner = Planner(self.model, machine, found.counts)
        settings = planner.as_run(planner.decide(config)).settings()
        needed = PRECISIONS[settings["precision"]].peak
        if needed not in (*card.tflops, FP32.peak, TF32.peak, FP16.peak):
            raise InputError(f"{card.name} has no fast {needed}; use --precision fp16, or --fast.")
        return Question(Run(**settings, **machine.columns()).row(), found.footprint)


def estimate(
    entry: Entry, on: Sequence[str], job: Job, store: Store, launcher: Launcher, observer: Observer = SILENT
) -> list[CardEstimate]:
    """Fastest first. Without `on`, the cards that have a price, or else the common ones that can run the case."""
    config = entry.config
    if (config.procs or 1) > 1 or config.strategy or config.compression or config.sync_bn:
        raise InputError(
            "`estimate` is for one device: how a job scales depends on its network. Measure it with `scale`."
        )
    if config.device != Config.device or config.framework != Config.framework:
        raise InputError("`estimate` is for PyTorch, on the cards that --on names; drop --device and --framework.")
    priced = list(job.prices) if isinstance(job.prices, Mapping) else []
    chosen = {card.name: card for card in map(cards.find, [*on, *priced] or COMMON_CARDS)}
    case, estimator = _Case(config, launcher, observer), Estimator(store.rows(columns=POOL_COLUMNS))
    case.question(cards.find("H200"))  # Whatever is wrong with the case itself is said once, and not for each card.
    found = []
    for card in chosen.values():
        try:
            asked = case.question(card)
        except InputError as error:
            if on or priced:
                raise
            observer.notice(f"Left out: {error}")
            continue
        if entry.wants_largest:
            asked = case.question(card, estimator.largest_batch(asked, card))
        found.append(
            estimator.estimate(asked, card).for_job(job.samples and job.samples * (job.epochs or 1), job.price(card))
        )
    return sorted(found, key=lambda each: -each.throughput)
