"""bitsandbytes' 4-bit layer, as a plain product with weights that are unpacked just before it, in both passes.

The compiler can then join that product with an adapter's, and can keep the graph in its cache.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.accelerate import conditions, torch_private

FORWARD_USES = """fix_4bit_weight_quant_state_from_module weight quant_state device type support_avx512bf16_for_cpu
training requires_grad getattr _convert_weight_packed_for_cpu data compute_type_is_set set_compute_type dtype
compute_dtype to bias bnb matmul_4bit"""
NAME = "bitsandbytes.nn.modules.Linear4bit"
PACKED = "Tensor packed, Tensor scales, Tensor scales_of_scales, Tensor codes, Tensor offset, int[] sizes, str kind"


@torch.library.custom_op("trainspeed::unpack", mutates_args=(), schema=f"(Tensor rows, {PACKED}) -> Tensor")
def unpack(
    rows: Tensor,
    packed: Tensor,
    scales: Tensor,
    scales_of_scales: Tensor,
    codes: Tensor,
    offset: Tensor,
    sizes: list[int],
    kind: str,
) -> Tensor:
    """In the type of `rows`. As those are an operand, the compiler unpacks anew for each product, and keeps nothing."""
    (*shape, block, block_of_scales), library = sizes, torch.ops.bitsandbytes
    scales = library.dequantize_blockwise.default(scales, scales_of_scales, codes, block_of_scales, torch.float32)
    return library.dequantize_4bit.default(packed, scales.add_(offset), block, kind, shape, rows.dtype)


unpack.register_fake(lambda rows, *weight: rows.new_empty(weight[-2][:2]))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *weight: Any) -> Tensor:
        ctx.save_for_backward(*weight[:-2])
        ctx.settings = weight[-2:]
        return rows @ unpack(rows, *weight).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weight = (*ctx.saved_tensors, *ctx.settings)
        is_plain = not torch_private.needs_plain_backward(gradient)
        rows = gradient if is_plain else torch.empty(0, dtype=gradient.dtype, device=gradient.device)
        return gradient @ unpack(rows, *weight), *(None for _ in weight)


torch.library.define("trainspeed::four_bit_product", f"(Tensor rows, {PACKED}) -> Tensor")
torch.library.impl("trainspeed::four_bit_product", "CompositeImplicitAutograd", _Product.apply)


def layers(model: nn.Module) -> list[nn.Module]:
    return conditions.of_kinds(model, [NAME]) if "bitsandbytes" in sys.modules else []


def obstacle(layer: Any) -> str | None:
    if reason := conditions.why_unknown(layer, {NAME: conditions.Known()}):
        return reason
    if not conditions.uses_only(type(layer).forward, FORWARD_USES):
        return "has a forward from a version that we do not know"
    if not conditions.is_original(nn.Linear.forward, "torch"):
        return "may call a linear function that is patched"
    state = getattr(layer.weight, "quant_state", None)
    if state is None or not state.nested or getattr(state, "packing_format_for_cpu", False):
        return "has weights that are not packed with double quantisation"
    return None if layer.compute_dtype == state.dtype else "computes in another type than it was packed from"


def accepts(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    input, state = conditions.only_input(args, kwargs), layer.weight.quant_state
    if not (torch.is_grad_enabled() and conditions.are_plain(input, layer.bias)):
        return False
    if torch.is_autocast_enabled(input.device.type) and torch.get_autocast_dtype(input.device.type) != state.dtype:
        return False
    return layer.compute_type_is_set and input.dim() > 1 and input.shape[-1] == state.shape[1]


def forward(layer: Any, written: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    input, state = args[0], layer.weight.quant_state
    tensors = layer.weight.data.view(-1, 1), state.absmax, state.state2.absmax, state.state2.code, state.offset
    sizes = [*state.shape, state.blocksize, state.state2.blocksize]
    rows = input.to(state.dtype).reshape(-1, input.shape[-1])
    output = torch.ops.trainspeed.four_bit_product.default(rows, *tensors, sizes, state.quant_type)
    output = output.view(*input.shape[:-1], state.shape[0])
    return (output if layer.bias is None else output + layer.bias.to(state.dtype)).to(input.dtype)
