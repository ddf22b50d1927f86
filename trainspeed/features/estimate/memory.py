"""The model of a step's GPU memory, which `estimate`, the leaderboard and `watch` share.

A step's peak memory is split into named parts, and a memory curve gives those parts at any batch
size. A curve is predicted from a model's footprint, calibrated on a run, or built from what a
watched script had allocated. `required_bytes` says how much GPU memory the parts need.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from trainspeed.core.footprint import Footprint
from trainspeed.core.machine import CONTEXT_BYTES
from trainspeed.core.precisions import low_precision_dtype
from trainspeed.features.estimate.roofline import Settings, optimizer_of, uses_compiler_passes

# The allocator loses this share of the memory that each step allocates and frees to fragmentation.
FRAGMENTATION = 0.15
# cuBLAS keeps workspaces for the forward and the backward pass.
WORKSPACE_BYTES = 64 * 2**20
# A host with 16 GiB may hold this much of the checkpointed blocks' inputs. A larger one holds
# more, so its GPU then needs less than the estimate.
MAX_OFFLOADED_BYTES = 2 * 2**30
# These parts have the same size in every step, so they cause no fragmentation. Only measured
# curves have a "resident" part.
CONSTANT_PARTS = ("weights", "gradients", "optimizer_state", "resident")
PARTS_LEAST_CERTAIN_FIRST = ("activations", "other", "gradients", "optimizer_state", "weights")

# Maps a batch size to the bytes of each part of the peak.
MemoryCurve = Callable[[int], Mapping[str, float]]


class _Moment(NamedTuple):
    """The bytes that are allocated at one point of a step, besides weights and optimizer state."""

    gradients: float
    activations: float
    other: float


def _activation_bytes(footprint: Footprint, settings: Settings, batch_size: int) -> int:
    """Returns a batch's peak activation memory, which a footprint calls "held" bytes."""
    if not settings["compile"]:
        return batch_size * footprint.held_bytes
    if not uses_compiler_passes(settings):
        return batch_size * footprint.compiled_held_bytes
    # The fused loss writes the gradient of the logits over the logits.
    held_bytes = batch_size * (footprint.compiled_held_bytes - footprint.logits_bytes)
    if settings["strategy"] == "fsdp":
        # FSDP's hooks split a block's graph, and its input may then stay on the GPU.
        return held_bytes
    return held_bytes - min(batch_size * footprint.offloaded_bytes, MAX_OFFLOADED_BYTES)


def _fsdp_gathered_bytes(footprint: Footprint, settings: Settings) -> float:
    """Returns the bytes that FSDP holds unsharded.

    They are the weights outside the blocks, the weights of the running block and of the next one,
    and one block's gradients.
    """
    trained_share = footprint.trained_bytes / footprint.weight_bytes
    weights_outside_blocks = footprint.outer_bytes
    gathered = weights_outside_blocks + (2 + trained_share) * footprint.block_bytes
    if settings["gather_dtype"] and not low_precision_dtype(settings["weight_dtype"]):
        return gathered / 2  # The fp32 weights are gathered in 16 bits.
    return gathered


def _fullest_moment(
    footprint: Footprint, settings: Settings, batch_size: int, gradient_bytes: float
) -> _Moment:
    """Returns what is allocated at the point of a step that needs the most memory.

    That point is the start of the backward pass, its end, or the optimizer step.
    """
    # With accumulation, the gradients are still allocated when the next backward pass starts. With
    # DDP they are too, because they are stored in DDP's buckets. Each new gradient is copied into
    # the existing one at once, so there is never a second full set.
    keeps_gradients = settings["accumulation"] or settings["strategy"] == "ddp"

    # `held_once_bytes` is memory that does not grow with the batch, such as autocast's copies of
    # the weights. `late_bytes` is what the end of the backward pass holds besides the gradients.
    other_at_start: float = footprint.held_once_bytes
    other_at_end: float = footprint.late_bytes
    if settings["strategy"] == "fsdp":
        # FSDP gathers in autocast's dtype, so there are no casts of the weights. The gradients of
        # the weights outside the blocks are unsharded too.
        outer_gradients = (
            2 * footprint.outer_bytes * footprint.trained_bytes / footprint.weight_bytes
        )
        other_at_start = _fsdp_gathered_bytes(footprint, settings)
        other_at_end = other_at_start + outer_gradients

    # Fused optimizers and those with a quantized state need no temporary tensors. The others need
    # as much temporary memory as the gradients take.
    updates_in_place = settings["fused_optimizer"] or optimizer_of(settings).state_number_bytes
    backward_start = _Moment(
        gradients=gradient_bytes if keeps_gradients else 0,
        activations=_activation_bytes(footprint, settings, batch_size),
        other=other_at_start,
    )
    backward_end = _Moment(gradients=gradient_bytes, activations=0, other=other_at_end)
    optimizer_step = _Moment(
        gradients=gradient_bytes, activations=0, other=0 if updates_in_place else gradient_bytes
    )
    return max(backward_start, backward_end, optimizer_step, key=sum)


def predict_parts(footprint: Footprint, settings: Settings, batch_size: int) -> dict[str, int]:
    """Predicts the bytes of each part of the peak memory on one GPU."""
    shards = settings["world_size"] if settings["strategy"] == "fsdp" else 1
    optimizer = optimizer_of(settings)
    state_bytes = optimizer.state_bytes(footprint.trained_params, footprint.trained_bytes)
    fullest = _fullest_moment(footprint, settings, batch_size, footprint.trained_bytes / shards)
    return {
        "weights": round(footprint.weight_bytes / shards),
        "gradients": round(fullest.gradients),
        "optimizer_state": round(state_bytes / shards),
        "activations": round(fullest.activations),
        "other": round(fullest.other + WORKSPACE_BYTES),
    }


def adjust_to_peak(predicted: Mapping[str, int], peak_bytes: float) -> dict[str, int]:
    """Returns the parts, changed to add up to `peak_bytes`.

    The part whose prediction is least certain takes the difference, as far as it can.
    """
    adjusted = dict(predicted)
    remaining = round(peak_bytes) - sum(predicted.values())
    for name in PARTS_LEAST_CERTAIN_FIRST:
        change = max(remaining, -adjusted[name])  # No part may become negative.
        adjusted[name] += change
        remaining -= change
    return adjusted


def calibrated_curve(
    predict: Callable[[int], dict[str, int]], run_batch_size: int, run_peak_bytes: int
) -> Callable[[int], dict[str, int]]:
    """Returns the curve `predict`, corrected so that it goes through the peak of a real run."""
    error_per_sample = (run_peak_bytes - sum(predict(run_batch_size).values())) / run_batch_size
    # A negative correction must not take the peak below what an empty batch needs, unless the run
    # itself used less.
    lowest_peak = min(sum(predict(0).values()), run_peak_bytes)

    def curve(batch_size: int) -> dict[str, int]:
        predicted = predict(batch_size)
        # The correction stops growing at the run's batch size, because the error may have come
        # from something that does not grow with the batch.
        correction = error_per_sample * min(batch_size, run_batch_size)
        peak = sum(predicted.values()) + correction
        return adjust_to_peak(predicted, max(lowest_peak, peak))

    return curve


def measured_curve(
    resident_bytes: int, activation_bytes: Callable[[int], float], optimizer_step_bytes: int
) -> MemoryCurve:
    """Returns the curve of a step whose allocations were measured.

    `resident_bytes` stay allocated throughout the step. The activations, which are a function of
    the batch size, are freed before the optimizer step allocates its temporary tensors. So only
    the larger of those two counts.
    """

    def curve(batch_size: int) -> dict[str, float]:
        temporary_bytes = max(activation_bytes(batch_size), optimizer_step_bytes)
        return {"resident": resident_bytes, "temporary": temporary_bytes}

    return curve


def required_bytes(peak_parts: Mapping[str, float], context_bytes: float = CONTEXT_BYTES) -> float:
    """Returns the GPU memory that a peak needs, including fragmentation and the CUDA context."""
    reserved = sum(
        size if name in CONSTANT_PARTS else size * (1 + FRAGMENTATION)
        for name, size in peak_parts.items()
    )
    return context_bytes + reserved
