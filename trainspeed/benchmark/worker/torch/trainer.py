"""Drives a PyTorch step: its first steps, its timed blocks, and the checks between them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from statistics import median

import torch

from trainspeed.benchmark.protocol import BlockTime, Finished
from trainspeed.benchmark.worker import faults
from trainspeed.benchmark.worker.faults import NotTrained, PartFailed
from trainspeed.benchmark.worker.proof import VALUES_COMPARED_ACROSS_RANKS, require_finite_output
from trainspeed.benchmark.worker.step_timer import StepTimer
from trainspeed.benchmark.worker.timing import time_block
from trainspeed.benchmark.worker.torch import devices, eager_layers, parallel, switches
from trainspeed.benchmark.worker.torch.evidence import ModelEvidence, spaced_values
from trainspeed.benchmark.worker.torch.model_file import ModelFile
from trainspeed.benchmark.worker.torch.step import Step
from trainspeed.core import units
from trainspeed.core.plan import Plan, Recipe
from trainspeed.core.precisions import STOCK
from trainspeed.core.switches import SWITCHES
from trainspeed.core.worker import nested

STEPS_BEFORE_CAPTURE = 3
BLOCKS_TIMED_WITHOUT_SYNC = 5
MIN_LOSS_SCALE = 2.0**-10
# A run counts as compiled only if the eager layers hold no more than this share of the weights.
MAX_EAGER_SHARE = 0.75


def compile_progress() -> str:
    """Returns a few words on how far torch.compile has got.

    There is no total to compare with, as the number of kernels is known only after the first step.
    """
    metrics = sys.modules.get("torch._inductor.metrics")
    num_kernels = getattr(metrics, "generated_kernel_count", 0)
    if not num_kernels:
        return "tracing the model"
    return f"{units.count(num_kernels, 'kernel')} so far"


class Trainer(StepTimer):
    """Builds the `Step` of a plan and times it.

    Call `set_up`, then `run_timed_block` as often as needed, and then `finish`.
    """

    def __init__(
        self, file: ModelFile, plan: Plan, device: torch.device, start_file: str | None = None
    ) -> None:
        self.plan = plan
        self.device = device
        self._spill_threshold = devices.spill_threshold(device)
        if plan.layout.memory_limit_bytes:
            devices.limit_memory(device, plan.layout.memory_limit_bytes)

        if plan.recipe.has("cuda_graph"):
            # bitsandbytes packs its weights on the default stream, whichever stream is current.
            torch.cuda.set_stream(torch.cuda.default_stream())
        self.step = Step(file, plan, device, start_file)
        if plan.recipe.has("cuda_graph"):
            # The default stream cannot be captured, so the steps run on another.
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream())

        evidence = None
        if plan.workload.trains:
            evidence = ModelEvidence(self.step.model, may_clear_gradients=not self.step.has_phases)
        super().__init__(evidence, devices.synchronizer(device))
        self.loss_scale = self.step.loss_scale()

    def set_up(self) -> int:
        """Runs the steps that compiling, loss scaling and a CUDA graph need. Returns how many."""
        recipe = self.plan.recipe
        if recipe.has("compile") or self.step.scaler:
            # The first step compiles. Loss scaling skips updates until its scale is small enough.
            while self.run_timed_block(1).skipped:
                pass
        if recipe.has("compile"):
            self._check_is_compiled()
        if recipe.has("cuda_graph"):
            self._capture_cuda_graph()
        return self.steps_done

    def _check_is_compiled(self) -> None:
        """Runs the step after the compiling one, and raises if it is mostly eager after all."""
        if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise PartFailed(
                "compile", "torch.compile ran the model eagerly; is TORCHDYNAMO_DISABLE set?"
            )
        block, eager_share = eager_layers.run_and_measure_eager_share(
            self.step.model, lambda: self.run_timed_block(1)
        )
        if eager_share > MAX_EAGER_SHARE:
            raise PartFailed(
                "compile",
                f"torch.compile left the layers with {eager_share:.0%} of the weights in eager "
                "mode; TORCH_LOGS=graph_breaks shows why",
            )
        self.record_compile_time(block.seconds)

    def _capture_cuda_graph(self) -> None:
        while self.steps_done < STEPS_BEFORE_CAPTURE:
            self.run_timed_block(1)
        # Replays allocate nothing, so the peak memory is that of the capture.
        devices.reset_peak_memory(self.device)
        try:
            self.step.capture()
        except RuntimeError as error:
            raise PartFailed("cuda_graph", faults.one_line(error.__context__ or error)) from error
        if self.proof:
            # The replays must show that they train too, and not only the steps before the capture.
            self.proof.expect_weights_to_move()

    def run_timed_block(self, steps: int) -> BlockTime:
        """Times a block of steps, and then checks its result."""
        if parallel.has_joined():
            # No rank's clock should run while it waits for another rank to start.
            parallel.barrier(self.device)
        is_first_block = self.steps_done == 0
        block = self.time(self.step.run, steps)

        # The loss scale falls exactly when a step has overflowed and skipped its update.
        previous_scale = self.loss_scale
        self.loss_scale = self.step.loss_scale()
        skipped = self.loss_scale < previous_scale
        if self.proof:
            assert isinstance(block.last_result, torch.Tensor)
            self.proof.observe(block.last_result.item(), steps, updated=not skipped)
        else:
            outputs = nested.tensors(block.last_result)
            require_finite_output(all(torch.isfinite(output).all() for output in outputs))
        if self.loss_scale < MIN_LOSS_SCALE:
            raise NotTrained(
                "The gradients overflow in fp16 at every loss scale; try --precision bf16 or fp32"
            )

        if is_first_block and not self.plan.recipe.has("cuda_graph"):
            # The workspaces that autotuning has tried should not count as the model's memory.
            devices.reset_peak_memory(self.device)
        return BlockTime(block.seconds, block.backlog_s, skipped)

    def finish(self) -> Finished:
        """Returns the answer to a `Finish` request, or raises NotTrained."""
        model = self.step.model
        recipe = self.plan.recipe
        # A GPU's peak is reset after the first step, so it means something only after a second.
        has_peak = self.steps_done > 1 or self.device.type == "cpu"
        peak_memory_bytes = devices.peak_memory(self.device) if has_peak else None
        spilled = devices.has_spilled(self.device, self._spill_threshold)
        weights = []
        if self.plan.layout.strategy == "ddp":
            # The parent compares these values to check that the ranks agree.
            weights = spaced_values(model.parameters(), VALUES_COMPARED_ACROSS_RANKS).tolist()
        rewrites = switches.explain_rewrites(model, recipe)
        return self.final_report(
            loss_scale=self.loss_scale if self.step.scaler else None,
            peak_memory_bytes=peak_memory_bytes,
            spilled=spilled,
            weights=weights,
            rewrites=rewrites,
        )

    def step_time_without_sync(self, steps: int) -> float | None:
        """Returns the seconds of a step in which the ranks do not exchange their gradients.

        The ranks' weights diverge in such steps, so call this only after `finish`. It returns None
        under FSDP, where a shard cannot step on its own.
        """
        if self.plan.layout.strategy == "fsdp":
            return None
        no_sync = self.step.unshared
        # The whole measurement runs under `no_sync`, so accumulation must not enter it once more.
        self.step.unshared = contextlib.nullcontext
        with no_sync():
            block_seconds = [
                time_block(self.step.run, steps, self.synchronize).seconds
                for _ in range(1 + BLOCKS_TIMED_WITHOUT_SYNC)
            ]
        self.step.unshared = no_sync
        # The first block is a warm-up.
        return median(block_seconds[1:]) / steps


def find_failing_part(file: ModelFile, plan: Plan, device: torch.device) -> str | None:
    """Returns the switch, or "precision", that made the first step fail, or None if neither did.

    The parts are added to the plain step one after another, because two parts that each work alone
    may fail together.
    """
    recipe = plan.recipe
    workload = plan.workload
    fixed_batch_size = file.fixed_batch_size(
        workload.batch_size, workload.input_size, workload.num_classes
    )
    small_plan = plan.single_process().with_batch(fixed_batch_size or min(workload.batch_size, 2))

    def fails(precision: str, switch_names: Sequence[str] = ()) -> bool:
        try:
            Step(file, small_plan.with_recipe(precision, switch_names), device).run()
        except Exception:
            return True
        return False

    # The recipe is not at fault if it is the plain default, or if the plain step fails too.
    if recipe == Recipe() or fails(STOCK.name):
        return None
    if fails(recipe.precision):
        return "precision"
    added_switches = []
    for name in SWITCHES:
        # Compiling takes too long to try again, and a CUDA graph reports its own failure.
        if recipe.has(name) and name not in ("compile", "cuda_graph"):
            added_switches.append(name)
            if fails(recipe.precision, added_switches):
                return name
    return "compile" if recipe.has("compile") else None
