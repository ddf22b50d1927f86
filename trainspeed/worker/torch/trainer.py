"""Drives a PyTorch step: set-up, timed blocks and the checks between them."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from trainspeed.spec.config import PARALLEL_ONLY, SWITCHES, Config
from trainspeed.worker import faults
from trainspeed.worker.faults import NotTrained, PartFailed
from trainspeed.worker.timing import time_block
from trainspeed.worker.torch import devices, parallel
from trainspeed.worker.torch.evidence import Proof, check_finite, spaced_values
from trainspeed.worker.torch.model_file import Workload
from trainspeed.worker.torch.step import Step

STEPS_BEFORE_CAPTURE = 3
ALONE_BLOCKS = 5
SMALLEST_LOSS_SCALE = 2.0**-10


class Trainer:
    def __init__(self, workload: Workload, config: Config, device: torch.device, is_rank: bool = False) -> None:
        self.config, self.device, self.is_rank = config, device, is_rank
        if config.cuda_graph:
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        self.step = Step(workload, config, device)
        self.proof = Proof(self.step.model) if config.mode == "train" else None
        self.synchronize = devices.synchronizer(device)
        self.loss_scale = self.step.loss_scale()
        self.steps_done = 0
        self.first_step_s: float | None = None
        self.compile_s: float | None = None

    def set_up(self) -> int:
        """Runs the steps that compiling, loss scaling and graph capture need first. Returns their number."""
        started = time.perf_counter()
        if self.config.compile or self.step.scaler:
            while (block := self.block(1))["skipped"]:
                pass
        if self.config.compile:
            if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
                raise PartFailed("compile", "torch.compile ran the model eagerly; is TORCHDYNAMO_DISABLE set?")
            block = self.block(1)
            self.compile_s = max(0.0, time.perf_counter() - started - self.steps_done * block["seconds"])
        if self.config.cuda_graph:
            self._capture()
        return self.steps_done

    def _capture(self) -> None:
        while self.steps_done < STEPS_BEFORE_CAPTURE:
            self.block(1)
        devices.reset_peak_memory(self.device)  # Replays allocate nothing, so the capture sets the peak.
        try:
            self.step.capture()
        except RuntimeError as error:
            raise PartFailed("cuda_graph", faults.one_line(error.__context__ or error)) from error
        if self.proof:
            self.proof.expect_change()

    def block(self, steps: int) -> dict[str, Any]:
        if self.is_rank:
            parallel.barrier(self.device)  # so that no rank's clock runs while it waits for another to start
        block = time_block(self.step.run, steps, self.synchronize)
        scale = self.step.loss_scale()
        skipped, self.loss_scale = scale < self.loss_scale, scale
        if self.proof:
            assert isinstance(block.last_result, torch.Tensor)
            self.proof.observe(block.last_result, steps, updated=not skipped)
        else:
            check_finite(block.last_result)
        if scale < SMALLEST_LOSS_SCALE:
            raise NotTrained("The gradients overflow in fp16 at every loss scale; try --precision bf16")
        if not self.steps_done:
            self.first_step_s = block.seconds
            if not self.config.cuda_graph:
                devices.reset_peak_memory(self.device)  # Autotuning's trial workspaces are not the model's.
        self.steps_done += steps
        return {"seconds": block.seconds, "backlog_s": block.backlog_s, "skipped": skipped}

    def finish(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"first_step_s": self.first_step_s, "compile_s": self.compile_s}
        if self.proof:
            self.proof.require()
            facts |= {
                "first_loss": self.proof.first_loss,
                "final_loss": self.proof.final_loss,
                "trained_share": self.proof.trained_share,
                "loss_scale": self.loss_scale if self.step.scaler else None,
            }
        if self.steps_done > 1 or self.device.type == "cpu":
            facts["peak_memory_bytes"] = devices.peak_memory(self.device)
        if self.config.strategy == "ddp":
            facts["weights"] = spaced_values(self.step.model.parameters(), 64).tolist()
        return facts | {"spilled": devices.has_spilled(self.device)}

    def alone_step_time(self, steps: int) -> float | None:
        """A step that shares no gradients. The ranks' weights part ways here, so it comes after `finish`."""
        if self.config.strategy == "fsdp":  # A shard cannot step alone.
            return None
        unshared = self.step.unshared
        self.step.unshared = contextlib.nullcontext
        with unshared():
            times = [time_block(self.step.run, steps, self.synchronize).seconds for _ in range(ALONE_BLOCKS + 1)]
        self.step.unshared = unshared
        return median(times[1:]) / steps


def broken_part(workload: Workload, config: Config, device: torch.device) -> str | None:
    """The part of the recipe that broke the first step, found by trying the plain step and then each part."""
    off: dict[str, Any] = dict.fromkeys(SWITCHES, False) | {"precision": "stock"}
    alone: dict[str, Any] = dict.fromkeys(PARALLEL_ONLY)
    plain = replace(config, batch_size=min(config.batch_size, 2), **off, **alone)
    parts = [part for part, value in off.items() if getattr(config, part) != value]

    def fails(**changes: Any) -> bool:
        try:
            Step(workload, replace(plain, **changes), device).run()
        except Exception:
            return True
        return False

    if not parts or fails():
        return None
    cheap = [part for part in parts if part not in ("compile", "cuda_graph")]
    return next(
        (part for part in cheap if fails(**{part: getattr(config, part)})), "compile" if config.compile else None
    )
