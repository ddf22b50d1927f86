"""Traces a step as a GPU would run it, to find its FLOPs, memory traffic and peak memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.accelerate.blocks import repeated_blocks
from trainspeed.accelerate.checkpointing import checkpoint_blocks, mark_stateless_blocks
from trainspeed.accelerate.compiled_blocks import offloading
from trainspeed.benchmark.protocol import Inspect
from trainspeed.benchmark.worker.torch import precision
from trainspeed.benchmark.worker.torch.inspected_model import InspectedModel
from trainspeed.benchmark.worker.torch.model_file import ModelFile
from trainspeed.benchmark.worker.torch.shapes_only import CPU, META, shapes_only
from trainspeed.core import registry
from trainspeed.core.counts import Counts
from trainspeed.core.errors import InputError
from trainspeed.core.footprint import (
    ACTIVATION_FIELDS,
    DIFFUSION,
    FLOP_FIELDS,
    LANGUAGE,
    OTHER,
    TRAFFIC_FIELDS,
    Footprint,
    Footprints,
)
from trainspeed.core.tasks import HuggingFaceTask
from trainspeed.features.estimate.messages import FindFootprint
from trainspeed.features.estimate.worker.cuda_emulation import emulating_cuda
from trainspeed.features.estimate.worker.lifetimes import find_peaks
from trainspeed.features.estimate.worker.operator_recorder import OperatorRecorder, total_bytes

# A model that cannot run on the meta device is traced on the CPU with this batch size.
CPU_BATCH_SIZE = 2
PRIME_BATCH_SIZES = (5, 11, 17, 19, 23, 29, 31)
# Autocast usually shrinks the activations and their traffic to this fraction.
USUAL_AUTOCAST_SHARE = 0.6


def tracing_batch_size(model: nn.Module) -> int:
    """Returns a prime that divides no dimension of a weight.

    With that batch size, activations can be told from weight gradients by their shapes.
    """
    dimensions: set[int] = set()
    for weight in precision.initialized_parameters(model):
        dimensions.update(precision.unpacked_shape(weight))
    for prime in PRIME_BATCH_SIZES:
        if all(dimension % prime != 0 for dimension in dimensions):
            return prime
    return PRIME_BATCH_SIZES[0]


def _with_weight_sizes(footprint: Footprint, model: nn.Module) -> Footprint:
    weights = dict(model.named_parameters())
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    bytes_per_block = [total_bytes(block.parameters()) for block in repeated_blocks(model)]
    weight_bytes = total_bytes([*weights.values(), *model.buffers()])
    # Blocks that share a weight each count it, so their sum can exceed the total.
    bytes_outside_blocks = max(0, weight_bytes - sum(bytes_per_block))
    return replace(
        footprint,
        weight_bytes=weight_bytes,
        block_bytes=max(bytes_per_block, default=0),
        outer_bytes=bytes_outside_blocks,
        trained_bytes=total_bytes(trained.values()),
        trained_params=sum(weight.numel() for weight in trained.values()),
        trained_tensors=len(trained),
        adapter_params=sum(weight.numel() for name, weight in trained.items() if "lora_" in name),
    )


def _backward_under_function_mode(loss: Tensor) -> None:
    """Runs the backward pass with the current TorchFunctionMode still active.

    `loss.backward()` would turn the mode off, but checkpointed blocks need it when they run again.
    """
    engine: Any = torch.autograd.Variable._execution_engine
    engine.run_backward(
        (loss,),
        (torch.ones_like(loss),),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def trace_footprint(
    model: nn.Module,
    forward: Callable[[], Any],
    *,
    autocast: bool,
    device: torch.device,
    batch_size: int,
    kind: str,
) -> Footprint:
    """Runs one forward and backward pass, and returns the footprint of one sample.

    `forward` returns the loss of `batch_size` samples. `kind` is LANGUAGE, DIFFUSION or OTHER.
    The first two are meant for models whose time goes to large matmuls and fused attention, so a
    model that turns out not to use fused attention gets the kind OTHER.
    """
    model.zero_grad()
    recorder = OperatorRecorder(model, batch_size, on_meta=device == META)
    with recorder, emulating_cuda(autocast, recorder.record_attention):
        loss = forward()
        if isinstance(loss, Tensor) and loss.requires_grad:
            _backward_under_function_mode(loss)

    eager_peaks = find_peaks(recorder.lifetimes.allocations)
    compiled_peaks = find_peaks(recorder.lifetimes.compiled_allocations())
    footprint = Footprint(
        kind=kind if recorder.totals["attention_flops"] else OTHER,
        # A Footprint's "held" bytes are the memory in use when the activations are at their peak.
        # `held_once_bytes` is the part that does not grow with the batch, such as cast weights.
        held_bytes=eager_peaks.activation_bytes,
        held_once_bytes=eager_peaks.fixed_bytes_at_activation_peak,
        compiled_held_bytes=compiled_peaks.activation_bytes,
        **recorder.totals,
    )
    footprint = _with_weight_sizes(footprint, model)
    # The memory that does not grow with the batch peaks late in the backward pass, when it includes
    # the gradients. `late_bytes` is the part of this peak that is not gradients.
    gradient_bytes = footprint.trained_bytes
    late_bytes = max(0, eager_peaks.fixed_bytes - gradient_bytes)
    footprint = replace(footprint, late_bytes=late_bytes)
    return footprint.scaled((*FLOP_FIELDS, *TRAFFIC_FIELDS, *ACTIVATION_FIELDS), 1 / batch_size)


def _model_kind(request: Inspect, counts: Counts) -> str:
    if counts.tokens_per_sample:
        return LANGUAGE
    if registry.is_diffusion(request.model.name):
        return DIFFUSION
    return OTHER


def _build_for_tracing(request: Inspect, counts: Counts, device: torch.device) -> InspectedModel:
    file = ModelFile(request.model)
    batch_size = counts.fixed_batch_size or CPU_BATCH_SIZE
    inspected = InspectedModel(file, request, counts.input_size, device, batch_size)
    # Lazy parameters get their shapes from the first forward pass.
    if precision.has_lazy_parameters(inspected.model):
        inspected.forward()
    # The batch size for the meta device depends on the shapes of the weights.
    if device == META and not counts.fixed_batch_size:
        batch_size = tracing_batch_size(inspected.model)
    inspected.batch_size = batch_size
    inspected.inputs, inspected.target = file.batch(
        batch_size, counts.input_size, request.num_classes, device
    )
    return inspected


def _hugging_face_task(inspected: InspectedModel) -> HuggingFaceTask | None:
    if not inspected.file.ref.name.startswith(registry.HUGGING_FACE_PREFIX):
        return None
    hooks = inspected.file.module
    heads = getattr(hooks.text_config, "num_attention_heads", None)
    key_heads = getattr(hooks.text_config, "num_key_value_heads", None)
    return HuggingFaceTask(
        description=hooks.description,
        auto_class=hooks.auto_class,
        peft_task_type=hooks.peft_task_type,
        idle_parts=hooks.idle_parts(inspected.model),
        shares_keys=key_heads not in (None, heads),
    )


def _record_offloaded_inputs(model: nn.Module) -> dict[nn.Module, int]:
    """Returns a dictionary that will collect the bytes of each input that could be offloaded."""
    inputs_by_block = {}

    def record(block: nn.Module, args: tuple[Any, ...]) -> None:
        if args and offloading.is_worth_offloading(block, args[0]):
            inputs_by_block[block] = args[0].nbytes

    for block in repeated_blocks(model):
        block.register_forward_pre_hook(record)
    return inputs_by_block


def _trace_on(device: torch.device, request: FindFootprint, counts: Counts) -> Footprints:
    """Returns the model's footprint as it is, and with checkpointing if that applies."""
    inspected = _build_for_tracing(request.inspect, counts, device)

    def trace() -> Footprint:
        footprint = trace_footprint(
            inspected.model,
            inspected.forward,
            autocast=request.autocast and device == META,
            device=device,
            batch_size=inspected.batch_size,
            kind=_model_kind(request.inspect, counts),
        )
        if request.autocast and device != META:
            # Most CPUs are very slow in 16 bits, so autocast is not run and its saving is assumed.
            footprint = footprint.scaled(
                (*TRAFFIC_FIELDS, *ACTIVATION_FIELDS), USUAL_AUTOCAST_SHARE
            )
        if not inspected.trains:
            footprint = replace(footprint, trained_bytes=0, trained_params=0, trained_tensors=0)
        return footprint

    footprints = Footprints(counts, trace(), hugging_face_task=_hugging_face_task(inspected))
    # `idle_switches` names the switches that would have no effect on this model.
    has_blocks_to_checkpoint = "checkpointing" not in counts.idle_switches
    if not inspected.trains or not has_blocks_to_checkpoint:
        return footprints
    if not inspected.file.is_user_file:
        # As in a real run, a built-in model's blocks use the plain torch.utils.checkpoint, because
        # no user code can patch them.
        mark_stateless_blocks(inspected.model)
    checkpoint_blocks(inspected.model)
    inputs_by_block = _record_offloaded_inputs(inspected.model)
    checkpointed = trace()
    # Only the registry's models are known to be compiled by block under --fast.
    if inspected.file.ref.size and not inspected.file.is_user_file:
        offloaded_bytes = sum(list(inputs_by_block.values())[offloading.INPUTS_ON_GPU :])
        checkpointed = replace(
            checkpointed, offloaded_bytes=offloaded_bytes // inspected.batch_size
        )
    return replace(footprints, checkpointed=checkpointed)


def find_footprint(request: FindFootprint, counts: Counts) -> Footprints:
    """Returns the footprints of a model that has been counted."""
    if counts.macs is None:
        raise InputError(
            f"Cannot estimate {request.inspect.model.name}, because counting its FLOPs failed: "
            f"{counts.why_uncounted}."
        )
    # The meta device is tried first, because it takes no memory and does no arithmetic.
    with contextlib.suppress(Exception), shapes_only():
        return _trace_on(META, request, counts)
    # The model has failed on the meta device, usually because its shapes depend on its data. It has
    # to run with real values.
    return _trace_on(CPU, request, counts)
