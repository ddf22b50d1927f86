"""Finds a `Config` that fits a GPU: the fastest one for --fit, or the nearest one as a remedy."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainspeed.core import command_line, units
from trainspeed.core.config import Config
from trainspeed.core.errors import InputError
from trainspeed.core.footprint import OTHER
from trainspeed.core.model_counts import DIFFUSION_SIZE_MULTIPLE
from trainspeed.core.precisions import BF16, FP8, FP32, NF4
from trainspeed.core.record import Row
from trainspeed.features.estimate import fitting, memory
from trainspeed.features.estimate.case_planner import CasePlanner
from trainspeed.features.estimate.estimates import Estimator
from trainspeed.features.estimate.prediction import PlannedCase
from trainspeed.gpus.specs import GpuSpecs

EIGHT_BIT_OPTIMIZER = "adamw8bit"
# --fit prefers a smaller batch that reaches this share of the best speed, to leave memory to spare.
NEARLY_AS_FAST = 0.97
# A remedy may suggest LoRA at this rank, and an input size as small as this.
SUGGESTED_LORA_RANK = 16
MIN_SUGGESTED_INPUT_SIZE = 256
# This many bisections bring a suggested input size to within about 6% of the largest that fits.
# Each may have to trace the model again.
INPUT_SIZE_BISECTIONS = 4
# A remedy starts with these words if some change is enough.
WOULD_FIT = "the job would fit with"

# New values for some fields of a `Config`.
Change = dict[str, Any]


class _Candidate(NamedTuple):
    """A changed `Config`, and the case that it gives on the GPU."""

    config: Config
    case: PlannedCase


@dataclass
class ConfigSearch:
    """Searches the variations of a `Config` for those that fit one GPU."""

    planner: CasePlanner
    estimator: Estimator
    gpu: GpuSpecs
    # The settings that the unchanged `Config` has on a GPU that supports all of them.
    original_settings: Row

    def fastest(self, config: Config, may_change_batch: bool) -> Config:
        """Returns the fastest `Config` that fits, among those that alter the training least.

        A tier is a list of changes that alter the training equally much. A later tier is tried only
        if nothing in the earlier ones fits, and after the last one, all are tried again with
        --fast. Options that the user gave are kept. If nothing fits, returns the `Config` that
        needs the least memory.
        """
        # `config.set` holds the model's arguments from --set, which may give a dtype too.
        user_chose_dtype = config.weight_dtype is not None or "dtype" in (config.set or "")
        tiers = self._tiers(
            config,
            may_change_weights=not user_chose_dtype,
            may_change_optimizer=config.optimizer is None,
        )
        if not config.fast:
            tiers += [[change | {"fast": True} for change in tier] for tier in tiers]
        required: dict[Config, float] = {}
        for tier in tiers:
            speeds: dict[Config, float] = {}
            for fit in fitting.search(self._candidates(config, tier), self._largest_batch):
                changed, case = fit.candidate
                smallest = case.min_batch_size if may_change_batch else config.batch_size
                smallest_config = replace(changed, batch_size=smallest)
                required[smallest_config] = self._required_bytes(case, smallest)
                for batch_size in _batch_sizes_to_try(case, fit.batch_size, may_change_batch):
                    speed, _ = self.estimator.predict_throughput(
                        case.at_batch(batch_size), self.gpu
                    )
                    speeds[replace(changed, batch_size=batch_size)] = speed.value
            if speeds:
                return _smallest_batch_among_fastest(speeds)
        return min(required, key=required.__getitem__, default=config)

    def remedy(self, config: Config, case: PlannedCase) -> str:
        """Describes the first change that makes a case fit, with as large a batch as it allows.

        If no change is enough, describes how much memory the most economical change needs.
        """
        available = self.estimator.available_bytes(case, self.gpu) or 0
        required: dict[Config, float] = {}
        # This is the least memory that any candidate needs for an empty batch.
        lower_bound = math.inf
        for start in self._starting_points(config, case.footprint.kind):
            if start.input_size != config.input_size and lower_bound > available:
                break  # Not even an empty batch fits, so a smaller input cannot help.
            tiers = self._tiers(start, may_change_weights=True, may_change_optimizer=True)
            candidates = self._candidates(start, [change for tier in tiers for change in tier])
            for fit in fitting.search(candidates, self._largest_batch, config.batch_size):
                changed, changed_case = fit.candidate
                lower_bound = min(lower_bound, self._required_bytes(changed_case, batch_size=0))
                batch_size = max(fit.batch_size, changed_case.min_batch_size)
                changed = replace(changed, batch_size=batch_size)
                if fit.batch_size >= changed_case.min_batch_size:
                    return self._describe_fit(config, _Candidate(changed, changed_case))
                required[changed] = self._required_bytes(changed_case, batch_size)
        return _describe_shortfall(config, required, lower_bound, available)

    def _describe_fit(self, config: Config, candidate: _Candidate) -> str:
        if candidate.config.input_size != config.input_size:
            candidate = self._with_largest_input(candidate)
        changed, case = candidate
        peak = units.memory(sum(self.estimator.memory_parts(case, changed.batch_size).values()))
        return f"{WOULD_FIT} {_options_between(config, changed)}, and then use about {peak}"

    def _with_largest_input(self, candidate: _Candidate) -> _Candidate:
        """Enlarges the input of a candidate that fits, and that did not at twice its size."""
        fitting_size = candidate.case.settings["input_size"]
        too_large = 2 * fitting_size
        for _ in range(INPUT_SIZE_BISECTIONS):
            middle = (fitting_size + too_large) // 2
            # Language models take any size, so this rounding suits them too.
            size = middle - middle % DIFFUSION_SIZE_MULTIPLE
            if size <= fitting_size:
                break
            larger = replace(candidate.config, input_size=size)
            try:
                attempt = _Candidate(larger, self.planner.plan(larger, self.gpu))
            except InputError:
                break
            if self._largest_batch(attempt) >= larger.batch_size:
                candidate = attempt
                fitting_size = size
            else:
                too_large = size
        return candidate

    def _largest_batch(self, candidate: _Candidate) -> int:
        return self.estimator.largest_batch(candidate.case, self.gpu) or 0

    def _required_bytes(self, case: PlannedCase, batch_size: int) -> float:
        return memory.required_bytes(self.estimator.memory_parts(case, batch_size))

    def _tiers(
        self, config: Config, may_change_weights: bool, may_change_optimizer: bool
    ) -> list[list[Change]]:
        """Returns the changes of weight dtype and optimizer, in tiers.

        Each tier alters the training more than the one before it.
        """
        half = self.gpu.support.frozen_dtype
        dtype = self.original_settings["weight_dtype"]
        weights_are_frozen = bool(config.lora) or config.mode != "train"
        lossless: list[Change] = [{}]
        rounded: list[Change] = []
        in_8_bits: list[Change] = []
        in_4_bits: list[Change] = []

        if dtype == NF4:
            may_change_weights = False
        if may_change_weights and weights_are_frozen:
            if dtype not in (half, FP8.name):
                # Models are published in 16 bits, so frozen weights lose nothing in them.
                lossless.append({"weight_dtype": half})
            if dtype != FP8.name and self.gpu.support.has_fp8_weights:
                in_8_bits.append({"weight_dtype": FP8.name})
            in_4_bits.append({"weight_dtype": NF4})
        elif may_change_weights and dtype != half:
            if half == BF16.name:
                rounded.append({"weight_dtype": half})
            elif dtype != FP32.name:
                # This GPU has no bf16, so the weights are trained in fp32.
                lossless.append({"weight_dtype": FP32.name})

        if may_change_optimizer and self.original_settings["optimizer"] in ("adam", "adamw"):
            return [
                lossless,
                rounded,
                _with_8_bit_optimizer(lossless + rounded),
                in_8_bits,
                _with_8_bit_optimizer(in_8_bits),
                in_4_bits,
                _with_8_bit_optimizer(in_4_bits),
            ]
        return [lossless, rounded, in_8_bits, in_4_bits]

    def _candidates(self, config: Config, changes: list[Change]) -> Iterator[_Candidate]:
        """Yields the result of each change, first as it is and then with checkpointing.

        Combinations that the model or the GPU does not support are left out.
        """
        additions: list[Change] = [{}]
        if config.checkpointing is None and config.mode == "train":
            additions.append({"checkpointing": True})
        for change in changes:
            for addition in additions:
                try:
                    changed = replace(config, **change, **addition)
                    case = self.planner.plan(changed, self.gpu)
                except InputError:
                    continue
                yield _Candidate(changed, case)

    def _starting_points(self, config: Config, model_kind: str) -> Iterator[Config]:
        """Yields `config`, then with --fast, then with LoRA, then with ever smaller inputs."""
        if not config.checkpointing:
            # A remedy may turn checkpointing on even if the user turned it off.
            config = replace(config, checkpointing=None)
        yield config
        if model_kind == OTHER:
            return  # The remaining changes are for language and diffusion models.
        if not config.fast and config.compile is None and self.gpu.support.runs_our_kernels:
            yield replace(config, fast=True)
        if not config.lora and config.mode == "train":
            config = replace(config, lora=SUGGESTED_LORA_RANK)
            yield config
        input_size = self.original_settings["input_size"] // 2
        while input_size >= MIN_SUGGESTED_INPUT_SIZE:
            yield replace(config, input_size=input_size)
            input_size //= 2


def _with_8_bit_optimizer(changes: list[Change]) -> list[Change]:
    return [change | {"optimizer": EIGHT_BIT_OPTIMIZER} for change in changes]


def _batch_sizes_to_try(case: PlannedCase, largest: int, may_change_batch: bool) -> list[int]:
    """Returns the batch sizes whose speeds are worth comparing, up to `largest`."""
    if not may_change_batch:
        batch_size = case.settings["batch_size"]
        return [batch_size] if batch_size <= largest else []
    powers_of_two = {2**exponent for exponent in range(largest.bit_length())}
    return sorted(size for size in powers_of_two | {largest} if size >= case.min_batch_size)


def _smallest_batch_among_fastest(speeds: dict[Config, float]) -> Config:
    threshold = NEARLY_AS_FAST * max(speeds.values())
    fast_enough = [config for config, speed in speeds.items() if speed >= threshold]
    return min(fast_enough, key=lambda config: config.batch_size)


def _describe_shortfall(
    config: Config, required: dict[Config, float], lower_bound: float, available: int
) -> str:
    """Describes how much memory the smallest of the candidates in `required` needs."""
    nearest = min(required, key=required.__getitem__)
    text = f"the job needs a GPU with about {units.memory(required[nearest])} free"
    if options := _options_between(config, nearest):
        text = f"even with {options}, {text}"
    if lower_bound > available:
        text += f", and more than {units.memory(lower_bound)} at any input size"
    if config.strategy == "fsdp":
        text += ". With more GPUs, each one needs less memory"
    return text


def _options_between(config: Config, changed: Config) -> str:
    """Returns the command-line options that turn `config` into `changed`."""
    new_values = {
        name: value
        for name, value in vars(changed).items()
        if value and value != getattr(config, name)
    }
    return command_line.options(new_values)
