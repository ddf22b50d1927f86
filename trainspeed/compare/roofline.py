"""A first guess at a step from the model's footprint and the card's sheet. `prediction` corrects it by real runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainspeed.compare.cards import Card
from trainspeed.protocol import Footprint
from trainspeed.spec.optimizers import OPTIMIZERS, USUAL_OPTIMIZER, Optimizer
from trainspeed.spec.precisions import FP32, STOCK

# The usual shares of the peak. Convolutions can pass it, as Winograd's method saves arithmetic.
PRODUCT_SHARE, CONVOLUTION_SHARE, DEPTHWISE_SHARE_OF_FP32, BANDWIDTH_SHARE = 0.7, 0.9, 0.03, 0.7
# Convolutions do not fill the largest tensor cores: their share falls as this power of the peak, from this peak on.
FALLING, FILLED_TFLOPS = 0.35, 40
# The compiler fuses away about half of the traffic between products.
COMPILED_TRAFFIC = 0.45
# A card cannot finish an operation sooner than this, and a usual host issues one no sooner than that.
CARD_OPERATION_S, HOST_OPERATION_S = 1e-5, 4e-5

# The columns of a run that say how it ran.
Settings = Mapping[str, Any]


def _optimizer(settings: Settings) -> Optimizer:
    """A model file may bring one of its own, and most of those cost what Adam does."""
    return OPTIMIZERS.get(settings["optimizer"] or USUAL_OPTIMIZER, OPTIMIZERS["adam"])


def _kind(card: Card, unit: str) -> str:
    has_tensor_cores = card.tflops[unit] > 2.1 * card.tflops[FP32.peak] or (unit != FP32.peak and "tf32" in card.tflops)
    return "tensor" if has_tensor_cores else "plain"


def parts(footprint: Footprint, card: Card, settings: Settings) -> dict[str, float]:
    """The seconds of a step, by what they go to."""
    batches = settings["accumulation"] or 1
    samples, unit = settings["batch_size"] * batches, card.unit_for(settings["precision"] or STOCK.name)
    # Stock PyTorch uses TF32 for convolutions alone.
    product_unit = FP32.peak if settings["precision"] in (None, STOCK.name) else unit
    products = PRODUCT_SHARE * card.tflops[product_unit] * 1e12
    filling = min(
        1, (FILLED_TFLOPS / card.tflops["tf32" if "tf32" in card.tflops and unit != FP32.peak else unit]) ** FALLING
    )
    convolutions = CONVOLUTION_SHARE * filling * card.tflops[unit] * 1e12
    again = 4 / 3 if settings["checkpointing"] else 1
    bandwidth, fusing = BANDWIDTH_SHARE * card.bandwidth_gb_s * 1e9, COMPILED_TRAFFIC if settings["compile"] else 1
    update = _optimizer(settings).passes[not settings["fused_optimizer"]] * footprint.trained_bytes
    return {
        f"{_kind(card, product_unit)} products": again * samples * footprint.product_flops / products,
        f"{_kind(card, unit)} convolutions": again * samples * footprint.convolution_flops / convolutions,
        "depthwise": again
        * samples
        * footprint.depthwise_flops
        / (DEPTHWISE_SHARE_OF_FP32 * card.tflops[FP32.peak] * 1e12),
        "activations": samples * fusing * footprint.traffic_bytes / bandwidth,
        "weights": (update + batches * footprint.weight_bytes) / bandwidth,
        "launches": batches * fusing * footprint.operations * CARD_OPERATION_S,
    }


def host_seconds(footprint: Footprint, settings: Settings) -> float:
    """What a usual CPU takes to issue the step. A graph is issued at once."""
    if settings["cuda_graph"]:
        return 0.0
    operations = footprint.operations * (settings["accumulation"] or 1)
    return operations * HOST_OPERATION_S * (COMPILED_TRAFFIC if settings["compile"] else 1)


def peak_memory(footprint: Footprint, settings: Settings) -> float:
    """The larger of two moments: the turn to the backward pass, and the update."""
    trained, activations = footprint.trained_bytes, settings["batch_size"] * footprint.held_bytes
    always = footprint.weight_bytes + _optimizer(settings).state_copies * trained
    turn = activations + footprint.held_once_bytes + (trained if settings["accumulation"] else 0)
    update = trained * (1 if settings["fused_optimizer"] else 2)
    return always + max(turn, update)
