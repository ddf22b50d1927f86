"""Runs bitsandbytes' Linear4bit as a plain matmul with a weight that is dequantized just before it.

The backward pass dequantizes the weight again. The compiler can then fuse the matmul with an
adapter's, and can cache the graph.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.accelerate import conditions, operators, torch_private
from trainspeed.accelerate.layers.four_bit.kernels import (
    QUANTIZED_WEIGHT_SCHEMA,
    WEIGHTS_PER_WORD,
    unpack,
)

CLASS_NAME = "bitsandbytes.nn.modules.Linear4bit"
# These are the names that the known versions of `Linear4bit.forward` use.
FORWARD_NAMES = (
    "fix_4bit_weight_quant_state_from_module weight quant_state device type"
    " support_avx512bf16_for_cpu training requires_grad getattr _convert_weight_packed_for_cpu"
    " data compute_type_is_set set_compute_type dtype compute_dtype to bias bnb matmul_4bit"
)


class _FourBitMatmul(torch.autograd.Function):
    """Multiplies a matrix by a frozen 4-bit weight, and saves only the quantized weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, *quantized_weight: Any) -> Tensor:
        *tensors, sizes = quantized_weight
        ctx.save_for_backward(*tensors)
        ctx.sizes = sizes
        return input @ unpack(input, *quantized_weight).T

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        quantized_weight = (*ctx.saved_tensors, ctx.sizes)
        like = grad_output
        if torch_private.needs_plain_backward(grad_output):
            # `unpack` supports neither autograd nor vmap, so it must not get `grad_output`. An
            # empty tensor gives it the same dtype and device.
            like = torch.empty(0, dtype=grad_output.dtype, device=grad_output.device)
        grad_input = grad_output @ unpack(like, *quantized_weight)
        return grad_input, *(None for _ in quantized_weight)


@operators.define_composite(
    "four_bit_matmul", f"(Tensor input, {QUANTIZED_WEIGHT_SCHEMA}) -> Tensor"
)
def _four_bit_matmul(input: Tensor, *quantized_weight: Any) -> Tensor:
    return _FourBitMatmul.apply(input, *quantized_weight)


def layers(model: nn.Module) -> list[nn.Module]:
    if "bitsandbytes" not in sys.modules:
        return []
    return conditions.find_layers_by_class(model, [CLASS_NAME])


def obstacle(layer: Any) -> str | None:
    """Returns why the layer's code or its quantization format is not supported, or None."""
    if reason := conditions.why_unknown(layer, {CLASS_NAME: conditions.KnownClass()}):
        return reason
    if not conditions.uses_only_names(type(layer).forward, FORWARD_NAMES):
        return "has a forward method from an unsupported version of bitsandbytes"
    if not conditions.is_unpatched(nn.Linear.forward, "torch"):
        return "may call nn.Linear.forward, which is patched"
    quant_state = getattr(layer.weight, "quant_state", None)
    if quant_state is None or getattr(quant_state, "packing_format_for_cpu", False):
        return "has weights that are not quantized in the GPU format"
    num_weights = quant_state.shape[0] * quant_state.shape[1]
    if num_weights % WEIGHTS_PER_WORD != 0:
        return f"has a number of weights that is not a multiple of {WEIGHTS_PER_WORD}"
    if layer.compute_dtype != quant_state.dtype:
        return "has a compute_dtype that differs from the dtype that it was quantized from"
    return None


def accepts(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether gradients are enabled and the matmul would run in the weight's dtype."""
    input = conditions.single_argument(args, kwargs)
    quant_state = layer.weight.quant_state
    if not torch.is_grad_enabled() or not conditions.are_plain_tensors(input, layer.bias):
        return False
    if not conditions.can_run_kernels(input):
        return False
    device_type = input.device.type
    has_autocast = torch.is_autocast_enabled(device_type)
    if has_autocast and torch.get_autocast_dtype(device_type) != quant_state.dtype:
        return False
    return layer.compute_type_is_set and input.dim() > 1 and input.shape[-1] == quant_state.shape[1]


def quantized_operands(packed: Tensor, quant_state: Any) -> tuple[Any, ...]:
    """Returns the arguments of `unpack` that describe a weight, from bitsandbytes' QuantState."""
    tensors = (packed, quant_state.code, quant_state.absmax)
    sizes = [*quant_state.shape, quant_state.blocksize]
    # `nested` means double quantization. Without it, the arguments for it are None and 0.
    if not quant_state.nested:
        return *tensors, None, None, None, [*sizes, 0]
    # With double quantization, the scales have a quantization state of their own.
    scale_state = quant_state.state2
    scale_tensors = (scale_state.code, scale_state.absmax, quant_state.offset)
    return *tensors, *scale_tensors, [*sizes, scale_state.blocksize]


def forward(
    layer: Any, original_forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    input = args[0]
    quant_state = layer.weight.quant_state
    rows = input.to(quant_state.dtype).reshape(-1, input.shape[-1])
    quantized_weight = quantized_operands(layer.weight.data, quant_state)
    output = _four_bit_matmul(rows, *quantized_weight)
    output = output.view(*input.shape[:-1], quant_state.shape[0])
    if layer.bias is not None:
        output = output + layer.bias.to(quant_state.dtype)
    return output.to(input.dtype)
