"""Runs the matmuls of linear layers in fp8 through torchao, with one scale per tensor.

Unlike the other rewrites, this one changes the numerical results, so it is opt-in.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.accelerate import conditions, operators, rewrite, torch_private
from trainspeed.accelerate.float8_weights import ALIGNMENT, MIN_FEATURES, are_supported_sizes
from trainspeed.core import extras
from trainspeed.core.errors import InputError
from trainspeed.gpus.worker.cuda_support import cuda_support

torchao_float8 = extras.import_optional("torchao.float8", "--precision fp8")
Float8Linear = torchao_float8.float8_linear.Float8Linear
matmul_with_hp_or_float8_args: Any = torchao_float8.float8_linear.matmul_with_hp_or_float8_args


def _torchao_configs(pad_inner_dim: bool) -> tuple[Any, Any]:
    """Returns the two configuration objects that torchao's matmul takes as its last arguments."""
    config = torchao_float8.Float8LinearConfig(pad_inner_dim=pad_inner_dim)
    layer = Float8Linear(ALIGNMENT, ALIGNMENT, device="meta", config=config)
    return layer.linear_mm_config, layer.config


UNPADDED_CONFIGS = _torchao_configs(pad_inner_dim=False)
PADDED_CONFIGS = _torchao_configs(pad_inner_dim=True)


class _Float8Matmul(matmul_with_hp_or_float8_args):
    """torchao's fp8 matmul, extended to support double backward and batched gradients.

    torchao's backward pass supports neither, so in those cases the gradients do not use fp8.
    """

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        if not torch_private.needs_plain_backward(grad_output):
            return matmul_with_hp_or_float8_args.backward(ctx, grad_output)
        # `weight` is the transposed weight that `_float8_matmul` passes: [in, out] features.
        input, weight = (tensor.to(grad_output.dtype) for tensor in ctx.saved_tensors)
        input_rows = input.reshape(-1, input.shape[-1])
        grad_weight = input_rows.T @ grad_output.reshape(-1, grad_output.shape[-1])
        grad_input = grad_output @ weight.T
        return grad_input, grad_weight, None, None


def _float8_matmul(input: Tensor, weight: Tensor) -> Tensor:
    # The weight's gradient is a matmul over the input's rows, so their number must be aligned too.
    num_rows = input.numel() // input.shape[-1]
    configs = PADDED_CONFIGS if num_rows % ALIGNMENT else UNPADDED_CONFIGS
    return _Float8Matmul.apply(input, weight.t(), *configs)


@operators.define_composite("float8_matmul", "(Tensor input, Tensor weight) -> Tensor")
def _float8_matmul_operator(input: Tensor, weight: Tensor) -> Tensor:
    return _float8_matmul(input, weight)


def layers(model: nn.Module) -> list[nn.Module]:
    """Returns the linear layers that are wide enough for fp8."""
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return [
        layer for layer in linears if are_supported_sizes((layer.in_features, layer.out_features))
    ]


@torch_private.constant_when_compiled
def _device_supports_float8(device_type: str, index: int | None) -> bool:
    if device_type != "cuda":
        return device_type in ("cpu", "meta")
    return cuda_support(index).has_fp8


def obstacle(layer: Any) -> str | None:
    """Returns why the layer cannot run in fp8, or None."""
    if reason := conditions.why_unknown(layer, conditions.KNOWN_LINEAR):
        return reason
    device = layer.weight.device
    if not _device_supports_float8(device.type, device.index):
        return "is on a device that does not support fp8"
    return None


def accepts(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the call has one plain input that matches the weight's shape and dtype."""
    input = conditions.single_argument(args, kwargs)
    weight = layer.weight
    if not conditions.are_plain_tensors(input, weight, layer.bias) or input.is_meta:
        return False
    if weight.dim() != 2 or not are_supported_sizes(weight.shape):
        return False
    if input.shape[-1:] != weight.shape[1:]:
        return False
    return input.dtype == weight.dtype or torch.is_autocast_enabled(input.device.type)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `functional.linear` with an fp8 matmul."""
    if torch.is_autocast_enabled(input.device.type):
        input = input.to(torch.get_autocast_dtype(input.device.type))
    if torch.compiler.is_compiling():
        # The compiler cannot cache a graph that contains torchao's class, so an operator hides it.
        output = _float8_matmul_operator(input, weight)
    else:
        output = _float8_matmul(input, weight)
    if bias is None:
        # torchao returns a view, which the caller would not be allowed to modify in place.
        return output.clone()
    return output + bias.to(output.dtype)


def forward(
    layer: Any, original_forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    return linear(args[0], layer.weight, layer.bias)


def to_float8(model: rewrite.Model) -> rewrite.Model:
    """Makes the model's wide linear layers use fp8 matmuls, in place, and returns the model."""
    table_row = rewrite.REWRITES["float8"]
    if reason := table_row.why_unavailable():
        raise InputError(
            f"--precision fp8 is unavailable: {reason.rstrip('.')}. You can use bf16 instead."
        )
    if not rewrite.candidates(model, [table_row]):
        explanation = ""
        if wide_layers := layers(model):
            explanation = (
                f", because the first such layer {rewrite.obstacle(table_row, wide_layers[0])}"
            )
        raise InputError(
            f"--precision fp8 found no nn.Linear with at least {MIN_FEATURES} input and output"
            f" features that it can convert in this model{explanation}. Use bf16 instead."
        )
    return rewrite.install(model, [table_row])
