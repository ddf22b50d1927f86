"""Fine-tuning with low-rank adapters, through peft."""

from __future__ import annotations

import re
import warnings

from torch import nn

from trainspeed.accelerate.checkpointing.blocks import repeated_blocks
from trainspeed.errors import InputError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"  # GPT-2's linear layer in transformers


def _is_convolution(layer: nn.Module) -> bool:
    """Of the kinds that peft can adapt."""
    return isinstance(layer, CONVOLUTIONS) and layer.groups == 1 and set(layer.dilation) == {1}


def _adapted_layers(model: nn.Module) -> set[nn.Module]:
    """The linear layers of the repeated blocks, or else their convolutions. Without blocks, all but the last."""
    inside = [layer for block in repeated_blocks(model) for layer in block.modules()]
    if not inside:
        inside = [layer for layer in model.modules() if _is_linear(layer) or _is_convolution(layer)][:-1]
    # torchvision's Swin reads these layers' weights without calling them, so an adapter would never run.
    uncalled = {
        layer for m in inside if type(m).__name__.startswith("ShiftedWindowAttention") for layer in m.children()
    }
    return set(filter(_is_linear, inside)) - uncalled or set(filter(_is_convolution, inside))


def add_adapters(model: nn.Module, rank: int, num_classes: int | None) -> None:
    """Freezes all else, but for a head with `num_classes` outputs, which is new and so has to be trained."""
    try:
        import peft
    except ImportError as error:
        raise InputError(f"--lora needs peft, which cannot be loaded ({error}): pip install peft") from error
    if not (layers := _adapted_layers(model)):
        raise InputError("--lora finds no linear layer or convolution to adapt in this model; drop it.")
    others = [m for m in model.modules() if m not in layers and (_is_linear(m) or _is_convolution(m))]
    heads = [layer for layer in others if len(layer.get_parameter("weight")) == num_classes]
    # One pattern, since peft takes a list of names as endings.
    names = "|".join(re.escape(name) for name, layer in model.named_modules() if layer in layers)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names), model)
    for parameter in model.parameters():
        if parameter.requires_grad:  # As peft's own wrapper does: small updates would vanish in 16 bits.
            parameter.data = parameter.data.float()
    for head in heads:
        head.requires_grad_(True)
