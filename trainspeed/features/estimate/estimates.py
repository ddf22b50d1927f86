"""Estimates the speed and memory of a case on a GPU.

A number is measured if the database has a matching run, and predicted otherwise. Estimates are
never stored.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from trainspeed.core.footprint import DIFFUSION, Footprint
from trainspeed.core.record import BENCHMARK_METHOD, Row
from trainspeed.core.stats import Estimate
from trainspeed.features.estimate import fitting, memory, prediction, roofline
from trainspeed.features.estimate.matching_runs import (
    RelatedRuns,
    is_same_case,
    summarize_related_runs,
)
from trainspeed.features.estimate.prediction import PlannedCase
from trainspeed.features.estimate.speed_model import SpeedModel
from trainspeed.gpus import specs
from trainspeed.gpus.specs import GpuSpecs
from trainspeed.results import evidence
from trainspeed.results.groups import RunGroup, group_comparable_runs

MEASURED = "measured"
ESTIMATED = "estimated"
# A CPU may launch kernels this many times faster or slower than the typical one.
HOST_SPEED_SPREAD = 1.8
SECONDS_PER_HOUR = 3600
# Runs with an earlier `rewrite_version` kept the inputs of all checkpointed blocks on the GPU.
FIRST_VERSION_THAT_OFFLOADS = 10

CAVEATS = {
    "host_bound": (
        "the GPU probably waits for the CPU to launch kernels, so a faster GPU helps little. "
        "Try a larger batch size or --fast"
    ),
    "in_fp32": (
        "the model computes in fp32, which is the default, also with --fit. "
        "Add --precision bf16 or --fast to train faster, which can change the GPUs' order"
    ),
    "other_maker": (
        "there are few measurements of non-NVIDIA GPUs, "
        "and they often run far slower than their specs suggest"
    ),
    "unfused_attention": (
        "PyTorch has no fused attention kernel for this GPU, so a run also stores the attention "
        "scores. They are not counted here, and long sequences may not fit"
    ),
    "laptop": (
        "a laptop GPU's speed depends on its power limit, and the specs may be for the highest"
    ),
    "other_tool": (
        "this was measured by another tool, whose training step may differ slightly from ours"
    ),
    "older_rewrites": (
        "this was measured with an older version of --fast than another GPU was, "
        "so the two speeds are not comparable"
    ),
    "no_runs": (
        "the database has no runs to calibrate on, so the estimate uses only the GPU's specs"
    ),
    "no_diffusion_runs": (
        "the database has no GPU-bound run of a diffusion model, so the range is wide"
    ),
    "no_fp8_runs": (
        "the database has no run with fp8 weights, so the speed and the memory are less certain"
    ),
    "several_cards": (
        "the memory shown is for each GPU. The speed depends on the interconnect, "
        "so measure it with `scale`"
    ),
    "probed": (
        "this GPU's peak rates were measured by `doctor --probe`, "
        "and are lower than published specs would be"
    ),
}


@dataclass(frozen=True)
class GpuEstimate:
    """The speed and memory of one case on one GPU, and the time and cost of a job there."""

    device: str
    # Says whether the speed is "measured" or "estimated".
    basis: str
    model: str
    batch_size: int
    input_size: int
    precision: str
    # These are in samples per second, and None for several GPUs. A prediction has an 80% range.
    # A measurement has the range of its runs, or the confidence interval of its only run.
    throughput: float | None
    throughput_low: float | None
    throughput_high: float | None
    tokens_per_s: float | None
    peak_memory_bytes: int
    memory_basis: str
    device_memory_bytes: int | None
    # These are None if the GPU's memory is unknown, and `fits` also if the verdict is "maybe". For
    # an Apple chip, they are for the largest memory that it is sold with, and `min_memory_gb` is
    # the smallest with which the case fits.
    fits: bool | None
    largest_batch: int | None
    min_memory_gb: int | None = None
    hours: float | None = None
    price_per_hour: float | None = None
    cost: float | None = None
    # These are keys of `CAVEATS`.
    caveats: tuple[str, ...] = ()
    run_ids: tuple[str, ...] = ()
    credit: str | None = None
    step_time_s: float | None = None
    # The parts add up to `peak_memory_bytes`.
    memory_parts: dict[str, int] = field(default_factory=dict)
    lora: int | None = None
    weight_dtype: str | None = None
    optimizer: str | None = None
    checkpointing: bool = False
    compile: bool = False
    # The command that runs this case.
    command: str | None = None
    # The options that --fit chose.
    chosen: dict[str, Any] = field(default_factory=dict)
    # What to change if the case does not fit.
    remedy: str | None = None
    # The head, the loss and the input that the estimate assumes, and what it leaves out.
    task: str | None = None
    # `fits` in words, with every condition under which it holds.
    verdict: str | None = None
    # The lines of transformers, diffusers and peft that give this recipe in a user's own script.
    code: str | None = None
    # What the usual script does differently, its peak, and whether that fits. All three are None
    # if it needs the same memory.
    usual_script: str | None = None
    usual_peak_memory_bytes: int | None = None
    usual_fits: bool | None = None
    # If the usual script does not fit, this is the largest batch size at which it does, or 0.
    usual_largest_batch: int | None = None

    def row(self) -> dict[str, Any]:
        """Returns the fields as a dict, as `--json` prints them."""
        return asdict(self)

    def for_job(self, samples: float | None, price_per_hour: float | None) -> GpuEstimate:
        """Returns a copy with the hours and the cost of processing this many samples."""
        hours = None
        cost = None
        if samples is not None and self.throughput:
            hours = samples / self.throughput / SECONDS_PER_HOUR
            if price_per_hour is not None:
                cost = hours * price_per_hour
        return replace(self, hours=hours, price_per_hour=price_per_hour, cost=cost)


def expected_throughput(row: Row, other_rows: Iterable[Row]) -> tuple[Estimate, list[str]] | None:
    """Returns the throughput that a finished run should have reached, and the caveats.

    Returns None unless the run is a benchmark on one known GPU, and its model's footprint (the
    FLOPs, memory traffic and memory of a step) is in model_footprints.csv.
    """
    gpu = specs.lookup_row(row)
    if not gpu or row["world_size"] != 1 or row["method"] != BENCHMARK_METHOD:
        return None
    footprint = prediction.footprint_from_table(row)
    if not footprint:
        return None
    return Estimator(list(other_rows)).predict_throughput(PlannedCase(row, footprint), gpu)


def _measurement_priority(group: RunGroup) -> tuple[bool, bool, str]:
    """Returns a sort key that is highest for the most trustworthy group.

    trainspeed's own runs come first, and then third-party runs that time the same training step.
    A tie goes to the group with the latest run.
    """
    method = group.key.method
    return (
        method == BENCHMARK_METHOD,
        evidence.times_the_same_step(method),
        group.rows[-1]["created_at"] or "",
    )


def _measured_speed(group: RunGroup) -> tuple[Estimate, list[str]]:
    """Returns the throughput of a group of runs, and its caveats."""
    caveats = []
    if evidence.is_host_bound(group.row):
        caveats.append("host_bound")
    if not evidence.times_the_same_step(group.key.method):
        caveats.append("other_tool")
    return Estimate(group.throughput, *group.spread), caveats


def _smallest_shared_memory(gpu: GpuSpecs, required_bytes: float) -> int | None:
    """Returns the smallest memory size of an Apple chip that has room for this many bytes."""
    for size in gpu.shared_memory_gib:
        if required_bytes <= specs.usable_shared_bytes(size):
            return size
    return None


def _without_speed(estimate: GpuEstimate) -> GpuEstimate:
    """Removes the speed from a multi-GPU estimate, because it depends on the GPUs' network."""
    return replace(
        estimate,
        throughput=None,
        throughput_low=None,
        throughput_high=None,
        tokens_per_s=None,
        step_time_s=None,
        caveats=("several_cards",),
    )


class Estimator:
    """Estimates any case on any GPU from the runs of a database, and caches what it works out."""

    def __init__(self, rows: Sequence[Row], *, for_one_model: bool = True) -> None:
        """Takes the stored runs. Pass `for_one_model=False` to estimate many different models.

        The regression is fitted to at most `speed_model.MAX_RUN_GROUPS` groups of runs. With
        `for_one_model`, the runs of the estimated model are the last to be left out.
        """
        self._rows = rows
        self._for_one_model = for_one_model
        self._speed_models: dict[Footprint | None, SpeedModel] = {}
        self._related: dict[object, RelatedRuns] = {}
        self._largest_batches: dict[object, int] = {}
        self._same_case: dict[object, list[Row]] = {}

    def estimate(self, case: PlannedCase, gpu: GpuSpecs) -> GpuEstimate:
        """Returns the speed and memory of a case, measured if possible and otherwise predicted."""
        settings = case.settings
        batch_size = settings["batch_size"]
        tokens_per_sample = settings["tokens_per_sample"]
        measured = self._measured_group(case)
        speed, caveats = (
            _measured_speed(measured) if measured else self.predict_throughput(case, gpu)
        )

        if measured and self._has_newer_rewrites_elsewhere(case, measured):
            caveats.append("older_rewrites")

        parts = self.memory_parts(case, batch_size)
        measured_peak = measured.median_of("peak_memory_bytes") if measured else None
        if measured_peak:
            parts = memory.adjust_to_peak(parts, measured_peak)
        largest_batch = self.largest_batch(case, gpu)

        estimate = GpuEstimate(
            device=gpu.name,
            basis=MEASURED if measured else ESTIMATED,
            model=settings["model"],
            batch_size=batch_size,
            input_size=settings["input_size"],
            precision=settings["precision"],
            lora=settings["lora"],
            weight_dtype=settings["weight_dtype"],
            optimizer=settings["optimizer"],
            checkpointing=settings["checkpointing"],
            compile=settings["compile"],
            throughput=speed.value,
            throughput_low=speed.low,
            throughput_high=speed.high,
            tokens_per_s=tokens_per_sample * speed.value if tokens_per_sample else None,
            step_time_s=prediction.samples_per_device_step(settings) / speed.value,
            peak_memory_bytes=sum(parts.values()),
            memory_parts=parts,
            memory_basis=MEASURED if measured_peak else ESTIMATED,
            device_memory_bytes=self.available_bytes(case, gpu),
            fits=None if largest_batch is None else batch_size <= largest_batch,
            largest_batch=largest_batch,
            min_memory_gb=_smallest_shared_memory(gpu, memory.required_bytes(parts)),
            caveats=tuple(caveats),
            run_ids=tuple(row["id"] for row in measured.rows) if measured else (),
            credit=measured.row["credit"] if measured else None,
        )
        return _without_speed(estimate) if settings["world_size"] > 1 else estimate

    def predict_throughput(self, case: PlannedCase, gpu: GpuSpecs) -> tuple[Estimate, list[str]]:
        """Returns the predicted throughput, and the keys of the `CAVEATS` that apply to it."""
        speed_model = self.speed_model(case)
        value, low, high = speed_model.throughput(case, gpu)
        assert low and high  # An `Estimate` may lack a range, but a prediction always has one.

        caveats = []
        if gpu.maker != "NVIDIA":
            caveats.append("other_maker")
        if case.footprint.attention_flops and not gpu.support.has_fused_attention:
            caveats.append("unfused_attention")
        if "Laptop" in gpu.name or "Max-Q Design" in gpu.name:
            caveats.append("laptop")
        if not speed_model.groups:
            caveats.append("no_runs")
        if case.footprint.kind == DIFFUSION and not speed_model.has_diffusion_runs:
            caveats.append("no_diffusion_runs")
        if case.footprint.fp8_flops and not speed_model.has_fp8_runs:
            caveats.append("no_fp8_runs")
        if gpu.sources == "probe":
            caveats.append("probed")

        # The regression assumes that the CPU launches kernels fast enough, so the CPU's own rate
        # caps the prediction. A CPU's time for a step cannot be longer than a whole measured step
        # with the same kernels to launch. The time is 0 with a CUDA graph, which sets no cap.
        typical_host_s = roofline.host_seconds(case.footprint, case.settings)
        host_s = min(typical_host_s, self._related_runs(case).shortest_step_s)
        if host_s:
            host_throughput = prediction.samples_per_device_step(case.settings) / host_s
            if host_throughput < value:
                caveats.append("host_bound")
            value = min(value, host_throughput)
            low = min(low, host_throughput / HOST_SPEED_SPREAD)
            high = min(high, host_throughput * HOST_SPEED_SPREAD)
        return Estimate(value, low, high), caveats

    def speed_model(self, case: PlannedCase) -> SpeedModel:
        """Returns the regression that predicts the speed of a case."""
        # Most cases share one regression, which looks up each run's footprint in
        # model_footprints.csv. If this case is not in that file, its stored runs need the footprint
        # that was traced for it. The case then gets a regression of its own.
        has_runs = self._related_runs(case).has_run_with_same_footprint
        needs_own_regression = has_runs and not prediction.footprint_from_table(case.settings)
        key = case.footprint if needs_own_regression else None
        if key not in self._speed_models:
            prefers_model = needs_own_regression or self._for_one_model
            self._speed_models[key] = SpeedModel(
                self.run_groups,
                traced_case=case if needs_own_regression else None,
                preferred_model=case.settings["model"] if prefers_model else None,
            )
        return self._speed_models[key]

    def memory_parts(self, case: PlannedCase, batch_size: int) -> dict[str, int]:
        """Returns the predicted bytes of each part of the peak memory."""
        return self._memory_curve(case)(batch_size)

    @staticmethod
    def available_bytes(case: PlannedCase, gpu: GpuSpecs) -> int | None:
        """Returns the GPU memory that the case may use, or None if that is unknown."""
        limits = [gpu.usable_bytes, case.settings["memory_limit_bytes"]]
        return min((limit for limit in limits if limit), default=None)

    def largest_batch(self, case: PlannedCase, gpu: GpuSpecs) -> int | None:
        """Returns the largest batch size that fits, or None if the GPU's memory is unknown.

        The result is 0 if not even one sample fits. Stored runs on this GPU correct the predicted
        size. It is raised to the largest batch that ran successfully, and then lowered to below
        the smallest batch that ran out of memory.
        """
        available = self.available_bytes(case, gpu)
        if not available:
            return None
        key = (available, gpu.support.runs_our_kernels, case.key())
        if key not in self._largest_batches:
            self._largest_batches[key] = fitting.largest_batch(self._memory_curve(case), available)

        largest = self._largest_batches[key]
        if gpu.shared_memory_gib:
            return largest  # The stored runs may be from a Mac with another amount of memory.
        upper_bounds = []
        # `name` adds the memory size to `driver_name` only if the GPU is sold in several sizes.
        has_several_memory_sizes = gpu.name != gpu.driver_name
        for row in self._runs_of_same_case(case):
            if has_several_memory_sizes and not row["device_memory_bytes"]:
                continue  # The run may have had a different amount of memory.
            if row["memory_limit_bytes"] != case.settings["memory_limit_bytes"]:
                continue
            # A "spilled" run went on only because its memory overflowed to the host.
            if row["status"] == "oom" or "spilled" in row["flags"]:
                upper_bounds.append(row["batch_size"] - 1)
            elif row["status"] == "ok":
                largest = max(largest, row["batch_size"])
        return min([largest, *upper_bounds])

    @cached_property
    def run_groups(self) -> list[RunGroup]:
        """The groups of comparable runs that show the speed of a GPU."""
        return evidence.gpu_speed_groups(self._rows)

    @cached_property
    def _runs_by_model(self) -> dict[str, dict[str, list[Row]]]:
        """The single-device runs, by model and then by GPU."""
        by_model: dict[str, dict[str, list[Row]]] = {}
        for row in self._rows:
            if row["batch_size"] and row["world_size"] == 1:
                by_gpu = by_model.setdefault(prediction.model_id(row), {})
                by_gpu.setdefault(specs.gpu_name_of_row(row), []).append(row)
        return by_model

    def _runs_by_gpu(self, case: PlannedCase) -> dict[str, list[Row]]:
        """Returns the single-device runs of the case's model on each GPU."""
        return self._runs_by_model.get(prediction.model_id(case.settings), {})

    def _runs_of_same_case(self, case: PlannedCase) -> list[Row]:
        """Returns the runs of the case on its GPU, at any batch size."""
        gpu_name = specs.gpu_name_of_row(case.settings)
        rows = self._runs_by_gpu(case).get(gpu_name)
        if not rows:
            return []
        key = (gpu_name, case.key())
        if key not in self._same_case:
            self._same_case[key] = [row for row in rows if is_same_case(row, case.settings)]
        return self._same_case[key]

    def _related_runs(self, case: PlannedCase) -> RelatedRuns:
        key = (roofline.uses_compiler_passes(case.settings), case.key())
        if key not in self._related:
            rows = [row for gpu_rows in self._runs_by_gpu(case).values() for row in gpu_rows]
            self._related[key] = summarize_related_runs(rows, case.settings)
        return self._related[key]

    def _memory_curve(self, case: PlannedCase) -> Callable[[int], dict[str, int]]:
        """Returns the case's memory curve, calibrated on a run on any GPU if there is one."""
        predict = partial(memory.predict_parts, case.footprint, case.settings)
        run = self._related_runs(case).memory_run
        if not run:
            return predict
        is_from_before_offloading = (run["rewrite_version"] or 0) < FIRST_VERSION_THAT_OFFLOADS
        if run["rewrite"] and case.footprint.offloaded_bytes and is_from_before_offloading:
            return predict
        return memory.calibrated_curve(predict, run["batch_size"], run["peak_memory_bytes"])

    def _has_newer_rewrites_elsewhere(self, case: PlannedCase, measured: RunGroup) -> bool:
        """Returns whether some GPU has run this case with a later version of the rewrites."""
        # The first rewrites had no version.
        version = measured.row["rewrite_version"] or 0
        return any(
            (row["rewrite_version"] or 0) > version and is_same_case(row, case.settings)
            for rows in self._runs_by_gpu(case).values()
            for row in rows
        )

    def _measured_group(self, case: PlannedCase) -> RunGroup | None:
        """Returns the best group of runs of exactly this case, GPU and batch size, if any."""
        rows = [
            row
            for row in self._runs_of_same_case(case)
            if row["batch_size"] == case.settings["batch_size"] and evidence.is_undisturbed(row)
        ]
        return max(group_comparable_runs(rows), key=_measurement_priority, default=None)
