"""Estimates a case on each of several GPUs, with the hours and the cost of a training job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainspeed.benchmark.launch.launcher import Launcher
from trainspeed.benchmark.sweeps.sweep import Entry
from trainspeed.core import command_line
from trainspeed.core.config import FLOAT_LIMITS, Config, check_positive_number
from trainspeed.core.errors import InputError
from trainspeed.core.footprint import OTHER
from trainspeed.core.observer import SILENT, Observer
from trainspeed.core.precisions import BF16, STOCK
from trainspeed.core.record import Row
from trainspeed.core.tasks import TaskDescription
from trainspeed.core.units import GIB
from trainspeed.features.estimate import assumed_task, memory, recipe_code, usual_script
from trainspeed.features.estimate.case_planner import CasePlanner, runnable_config
from trainspeed.features.estimate.config_search import ConfigSearch
from trainspeed.features.estimate.estimates import MEASURED, Estimator, GpuEstimate
from trainspeed.features.estimate.prediction import PlannedCase
from trainspeed.gpus import specs
from trainspeed.gpus.common import DEFAULT_GPUS
from trainspeed.gpus.specs import GpuSpecs
from trainspeed.results.groups import GROUP_COLUMNS
from trainspeed.results.store import Store

# A case is first planned for this GPU, because it supports every setting.
REFERENCE_GPU = "H200"
# This is the upper limit of --samples, --tokens and --epochs.
MAX_JOB_SIZE = 1e18


@dataclass(frozen=True)
class Job:
    """The size of a training job, and the prices of the GPUs to run it on."""

    # The samples in one epoch.
    samples: float | None = None
    epochs: float | None = None
    # One price per hour for all GPUs, or a price for each GPU by its name.
    prices: float | Mapping[str, float] | None = None
    # The tokens in one epoch, as an alternative to `samples`.
    tokens: float | None = None

    def __post_init__(self) -> None:
        sizes = {"--samples": self.samples, "--tokens": self.tokens, "--epochs": self.epochs}
        for option, value in sizes.items():
            if value is not None:
                check_positive_number(option, value, MAX_JOB_SIZE)
        prices = self.prices.values() if isinstance(self.prices, Mapping) else [self.prices]
        for price in prices:
            if price is not None:
                check_positive_number("--price-per-hour", price, FLOAT_LIMITS["price_per_hour"])
        if self.samples and self.tokens:
            raise InputError(
                "--samples and --tokens both give the size of an epoch; give one of them."
            )
        if not (self.samples or self.tokens) and (self.epochs or self.prices):
            raise InputError(
                "--epochs and --price-per-hour need the size of an epoch; "
                "give --samples or --tokens."
            )

    def total_samples(self, settings: Row) -> float | None:
        """Returns the number of samples in all epochs, or None if the job has no size."""
        samples = self.samples
        if self.tokens:
            if not settings["tokens_per_sample"]:
                raise InputError(
                    f"The samples of {settings['model']} are not made of tokens; give --samples."
                )
            samples = self.tokens / settings["tokens_per_sample"]
        if samples is None:
            return None
        if settings["world_size"] > 1:
            raise InputError(
                "The training time on several GPUs cannot be estimated, because it depends on "
                "their interconnect. Drop --samples and --tokens, and measure it with `scale`."
            )
        return samples * (self.epochs or 1)

    def price_of(self, gpu: GpuSpecs) -> float | None:
        if not isinstance(self.prices, Mapping):
            return self.prices
        for name, price in self.prices.items():
            if specs.find(name) == gpu:
                return price
        return None


def _chosen_options(original: Config, adjusted: Config) -> dict[str, Any]:
    """Returns the options that --fit chose. The batch size is always among them."""
    chosen = {"batch_size": adjusted.batch_size}
    for name, value in vars(adjusted).items():
        if value != getattr(original, name):
            chosen[name] = value
    return chosen


def _omits_attention_scores(result: GpuEstimate, case: PlannedCase, gpu: GpuSpecs) -> bool:
    stores_scores = case.footprint.attention_flops and not gpu.support.has_fused_attention
    return bool(stores_scores) and result.memory_basis != MEASURED


def _verdict(result: GpuEstimate, task: TaskDescription, case: PlannedCase, gpu: GpuSpecs) -> str:
    """Says whether the case fits. The answer is a plain "yes" only if it needs no condition."""
    if result.fits is False:
        return "NO"
    answer = "yes" if result.fits else "unknown"
    conditions = []
    if result.min_memory_gb and result.min_memory_gb > gpu.shared_memory_gib[0]:
        answer += f" with {result.min_memory_gb} GB"
    if _omits_attention_scores(result, case, gpu):
        answer = answer.replace("yes", "maybe")
        conditions.append("attention scores are not counted")
    if task.uncounted_inputs:
        conditions.append(f"{task.uncounted_inputs} are not counted")
    if result.usual_largest_batch:
        conditions.append(f"the usual script fits only up to batch {result.usual_largest_batch}")
    elif result.usual_fits is False:
        conditions.append("the usual script does not fit")
    if not conditions:
        return answer
    return f"{answer}, but {' and '.join(conditions)}"


def _estimate_on_gpu(entry: Entry, fit: bool, search: ConfigSearch) -> GpuEstimate:
    """Returns the estimate for the GPU of `search`, after applying --fit or `-b max`."""
    config = entry.config
    gpu = search.gpu
    if fit:
        if not (gpu.usable_bytes or config.memory_limit):
            raise InputError(
                f"--fit does not know how much memory the {gpu.name} has; "
                "give the amount with --memory-limit GIB."
            )
        config = search.fastest(config, may_change_batch=not entry.has_batch)

    case = search.planner.plan(config, gpu)
    if entry.wants_largest and not fit:
        largest = search.estimator.largest_batch(case, gpu)
        if largest is not None:
            config = replace(config, batch_size=max(case.min_batch_size, largest))
            case = case.at_batch(config.batch_size)

    result = search.estimator.estimate(case, gpu)
    caveats = result.caveats
    leaves_bf16_unused = result.precision == STOCK.name and gpu.support.half == BF16.name
    # Image models often train in fp32 and TF32, and other models hardly ever do.
    may_be_unintended = fit or (case.footprint.kind != OTHER and not config.precision)
    if may_be_unintended and result.throughput and leaves_bf16_unused:
        caveats += ("in_fp32",)
    hugging_face_task = search.planner.hugging_face_task()
    task = assumed_task.find(config.resolved_model(), hugging_face_task)
    if usual := usual_script.predict(config, case, gpu, search.planner):
        available = result.device_memory_bytes
        result = replace(
            result,
            usual_script=usual.difference,
            usual_peak_memory_bytes=sum(usual.parts.values()),
            usual_fits=memory.required_bytes(usual.parts) <= available if available else None,
        )
        if available and not result.usual_fits:
            largest = usual_script.largest_smaller_batch(
                config, case, gpu, search.planner, available
            )
            result = replace(result, usual_largest_batch=largest)
    is_maybe = result.fits and _omits_attention_scores(result, case, gpu)
    return replace(
        result,
        fits=None if is_maybe else result.fits,
        task=assumed_task.describe(task, case.settings),
        verdict=_verdict(result, task, case, gpu),
        code=recipe_code.generate(config, case.settings, gpu.support, hugging_face_task),
        caveats=caveats,
        command=command_line.command_for_config(runnable_config(config, gpu)),
        chosen=_chosen_options(entry.config, config) if fit else {},
        remedy=search.remedy(config, case) if result.fits is False else None,
    )


def _is_below_memory_limit(gpu: GpuSpecs, config: Config) -> bool:
    if not config.memory_limit or not gpu.memory_bytes:
        return False
    return gpu.memory_bytes < config.memory_limit * GIB


def estimate(
    entry: Entry,
    gpu_names: Sequence[str],
    job: Job,
    store: Store,
    launcher: Launcher,
    observer: Observer = SILENT,
    fit: bool = False,
) -> list[GpuEstimate]:
    """Returns an estimate for each GPU in `gpu_names` or in `job.prices`, fastest first.

    If neither names a GPU, the `DEFAULT_GPUS` that can run the case are used.
    """
    config = entry.config
    # The attributes of the class `Config` are the default values.
    if config.device != Config.device or config.framework != Config.framework:
        raise InputError(
            "`estimate` supports only PyTorch, and takes its GPUs from --on; "
            "drop --device and --framework."
        )
    requested_names = list(gpu_names)
    if isinstance(job.prices, Mapping):
        requested_names += job.prices.keys()
    gpus = {
        (gpu.name, gpu.shared_memory_gib): gpu
        for gpu in map(specs.find, requested_names or DEFAULT_GPUS)
    }

    planner = CasePlanner(config, launcher, observer)
    estimator = Estimator(store.rows(columns=GROUP_COLUMNS))
    # If the case itself is invalid, this raises the error once, before the loop over the GPUs.
    reference_case = planner.plan(replace(config, memory_limit=None), specs.find(REFERENCE_GPU))
    samples = job.total_samples(reference_case.settings)

    estimates = []
    for gpu in gpus.values():
        if not requested_names and _is_below_memory_limit(gpu, config):
            continue
        search = ConfigSearch(planner, estimator, gpu, reference_case.settings)
        try:
            result = _estimate_on_gpu(entry, fit, search)
        except InputError as error:
            if requested_names:
                raise
            observer.notice(f"Left out: {error}")
            continue
        estimates.append(result.for_job(samples, job.price_of(gpu)))
    if not estimates:
        raise InputError("None of the common GPUs can run this case; name others with --on.")

    def order(result: GpuEstimate) -> tuple[bool, float]:
        nothing_fits = fit and result.fits is False
        return nothing_fits, -(result.throughput or 0)

    return sorted(estimates, key=order)
