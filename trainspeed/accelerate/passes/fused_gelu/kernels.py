"""An MLP whose GELU is computed by Triton matmul kernels, before they store their results.

The forward kernel stores the GELU's result and its derivative (the "slope"), instead of its input.
The backward kernel then only has to multiply by that slope. It also sums the gradient of the bias.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from trainspeed.accelerate import operators
from trainspeed.accelerate.passes import fast_math

# The GPU's tensor memory accelerator needs each row to start at a multiple of 16 bytes.
ALIGNMENT = 8
# A program computes a square tile of the result.
TILE_SIZE = 128
# It steps through the matmul's inner dimension in blocks of this size.
BLOCK_K = 64
# With these options, two programs fit on an SM, so the GELU of one overlaps the other's matmul.
FORWARD_OPTIONS = {"num_stages": 3, "num_warps": 8, "maxnreg": 128}
BACKWARD_OPTIONS = {"num_stages": 3, "num_warps": 4}


@triton.jit
def _gelu_and_slope(x, IS_TANH: tl.constexpr):
    """Returns `x * cdf(x)` and its derivative, for the normal distribution or its approximation."""
    if IS_TANH:
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        square = x * x
        cdf = fast_math.sigmoid(x * (1.5957691216 + 0.0713548163 * square))
        density = cdf * (1 - cdf) * (1.5957691216 + 0.2140644489 * square)
    else:
        # This is formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8. Unlike
        # `erf`, it shares its exponential with the derivative.
        density = 0.3989422804 * fast_math.exp(-0.5 * x * x)
        t = fast_math.reciprocal(1 + 0.2316419 * tl.abs(x))
        polynomial = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
        polynomial = 0.31938153 + t * (-0.356563782 + t * polynomial)
        tail = density * t * polynomial
        cdf = tl.where(x > 0, 1 - tail, tail)
    return x * cdf, cdf + x * density


@triton.jit
def _matmul_with_gelu(
    input,
    weight,
    bias,
    activations,
    slopes,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    IS_TANH: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes one tile of the results of `linear_gelu`."""
    tiles_per_row = tl.cdiv(OUT_FEATURES, TILE_SIZE)
    row = tl.program_id(0) // tiles_per_row * TILE_SIZE
    column = tl.program_id(0) % tiles_per_row * TILE_SIZE
    total = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
    for k in range(0, IN_FEATURES, BLOCK_K):
        total = tl.dot(input.load([row, k]), weight.load([column, k]).T, total)

    columns = column + tl.arange(0, TILE_SIZE)[None, :]
    total += tl.load(bias + columns, columns < OUT_FEATURES, 0).to(tl.float32)
    activation, slope = _gelu_and_slope(total, IS_TANH)
    activations.store([row, column], activation.to(activations.dtype))
    slopes.store([row, column], slope.to(slopes.dtype))


@triton.jit
def _matmul_with_slopes(
    grad_output,
    weight,
    slopes,
    grad_inner,
    partial_sums,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes one tile of the results of `linear_gelu_backward`."""
    tiles_per_row = tl.cdiv(IN_FEATURES, TILE_SIZE)
    tile_row = tl.program_id(0) // tiles_per_row
    row = tile_row * TILE_SIZE
    column = tl.program_id(0) % tiles_per_row * TILE_SIZE
    total = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
    for k in range(0, OUT_FEATURES, BLOCK_K):
        total = tl.dot(grad_output.load([row, k]), weight.load([k, column]), total)

    gradient = total * slopes.load([row, column]).to(tl.float32)
    grad_inner.store([row, column], gradient.to(grad_inner.dtype))
    columns = column + tl.arange(0, TILE_SIZE)
    sums_ptr = partial_sums + tile_row * IN_FEATURES + columns
    tl.store(sums_ptr, tl.sum(gradient, 0), columns < IN_FEATURES)


def _grid(result: Tensor) -> tuple[int]:
    rows, columns = result.shape
    return (triton.cdiv(rows, TILE_SIZE) * triton.cdiv(columns, TILE_SIZE),)


def _descriptor(
    matrix: Tensor, rows: int = TILE_SIZE, columns: int = TILE_SIZE
) -> TensorDescriptor:
    """Returns a descriptor for blocks of this shape. Out-of-bounds loads give 0."""
    if not matrix.is_contiguous() or matrix.data_ptr() % (ALIGNMENT * matrix.element_size()):
        matrix = matrix.clone(memory_format=torch.contiguous_format)
    return TensorDescriptor.from_tensor(matrix, [rows, columns])


def _empty_activations(input: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (len(input), len(weight))
    return input.new_empty(shape), input.new_empty(shape)


@operators.define(
    "linear_gelu",
    "(Tensor input, Tensor weight, Tensor bias, bool is_tanh) -> (Tensor, Tensor)",
    _empty_activations,
)
def linear_gelu(
    input: Tensor, weight: Tensor, bias: Tensor, is_tanh: bool
) -> tuple[Tensor, Tensor]:
    """Returns the GELU of a linear layer's output, and the GELU's slope there."""
    activations, slopes = _empty_activations(input, weight)
    with torch.cuda.device_of(input):
        _matmul_with_gelu[_grid(activations)](
            _descriptor(input, columns=BLOCK_K),
            _descriptor(weight, columns=BLOCK_K),
            bias.contiguous(),
            _descriptor(activations),
            _descriptor(slopes),
            *weight.shape,
            IS_TANH=is_tanh,
            TILE_SIZE=TILE_SIZE,
            BLOCK_K=BLOCK_K,
            enable_fp_fusion=True,
            **FORWARD_OPTIONS,
        )
    return activations, slopes


def _empty_gradients(grad_output: Tensor, weight: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = slopes.shape
    grad_inner = slopes.new_empty((rows, columns))
    partial_sums = slopes.new_empty((triton.cdiv(rows, TILE_SIZE), columns), dtype=torch.float32)
    return grad_inner, partial_sums


@operators.define(
    "linear_gelu_backward",
    "(Tensor grad_output, Tensor weight, Tensor slopes) -> (Tensor, Tensor)",
    _empty_gradients,
)
def linear_gelu_backward(
    grad_output: Tensor, weight: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns `(grad_output @ weight) * slopes`, and its column sums for each row of tiles."""
    grad_inner, partial_sums = _empty_gradients(grad_output, weight, slopes)
    with torch.cuda.device_of(slopes):
        _matmul_with_slopes[_grid(grad_inner)](
            _descriptor(grad_output, columns=BLOCK_K),
            _descriptor(weight, rows=BLOCK_K),
            _descriptor(slopes),
            _descriptor(grad_inner),
            partial_sums,
            *weight.shape,
            TILE_SIZE=TILE_SIZE,
            BLOCK_K=BLOCK_K,
            enable_fp_fusion=True,
            **BACKWARD_OPTIONS,
        )
    return grad_inner, partial_sums


class _MLP(torch.autograd.Function):
    """Applies a linear layer, a GELU and another linear layer to the rows of a matrix."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        up_weight: Tensor,
        up_bias: Tensor,
        down_weight: Tensor,
        down_bias: Tensor | None,
        is_tanh: bool,
    ) -> Tensor:
        activations, slopes = linear_gelu(input, up_weight, up_bias, is_tanh)
        # Like a linear layer, this saves an operand only for the gradient of the other one. The
        # model may modify an operand in place if it is not saved.
        needs_grad_input, needs_grad_up_weight, *_ = ctx.needs_input_grad
        saved_input = input if needs_grad_up_weight else None
        saved_up_weight = up_weight if needs_grad_input else None
        ctx.save_for_backward(saved_input, saved_up_weight, down_weight, activations, slopes)
        return functional.linear(activations, down_weight, down_bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        # The compiler removes the gradients that are computed here but not needed.
        input, up_weight, down_weight, activations, slopes = ctx.saved_tensors
        grad_down_weight = grad_output.T @ activations
        has_trained_down_bias = ctx.needs_input_grad[4]
        grad_down_bias = grad_output.sum(0) if has_trained_down_bias else None
        grad_inner, partial_sums = linear_gelu_backward(grad_output, down_weight, slopes)
        grad_input = None if up_weight is None else grad_inner @ up_weight
        grad_up_weight = None if input is None else grad_inner.T @ input
        grad_up_bias = partial_sums.sum(0)
        return grad_input, grad_up_weight, grad_up_bias, grad_down_weight, grad_down_bias, None


@operators.define_composite(
    "gelu_mlp",
    "(Tensor input, Tensor up_weight, Tensor up_bias, Tensor down_weight, Tensor? down_bias,"
    " bool is_tanh, ScalarType dtype) -> Tensor",
)
def gelu_mlp(
    input: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor | None,
    is_tanh: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the output of the whole MLP, whose matmuls run in `dtype`."""
    rows = input.to(dtype).reshape(-1, input.shape[-1])
    parameters = [
        None if parameter is None else parameter.to(dtype)
        for parameter in (up_weight, up_bias, down_weight, down_bias)
    ]
    output = _MLP.apply(rows, *parameters, is_tanh)
    return output.view(*input.shape[:-1], len(down_weight))
