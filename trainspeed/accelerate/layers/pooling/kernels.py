"""Triton kernels for 3x3 max pooling with stride 2 and padding 1.

The images must be channels-last, with an even height and width. Inductor's own backward kernel
computes indices element by element, and takes five times as long as its memory traffic requires.

The forward pass records where in its window each maximum was, with this numbering:

    0 1 2
    3 4 5
    6 7 8

In the kernels, `height` and `width` are those of the output. The input's are twice as large.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainspeed.accelerate import operators
from trainspeed.accelerate.layers.images import empty_images, to_kernel_layout
from trainspeed.accelerate.torch_private import needs_plain_backward

WINDOWS_PER_PROGRAM = 16
CHANNELS_PER_PROGRAM = 64
# The kernels index windows with 32-bit integers.
MAX_NUMEL = 2**31


@triton.jit
def _locate_windows(
    num_windows, height, width, channels, WINDOWS: tl.constexpr, CHANNELS: tl.constexpr
):
    """Returns the row, column, mask and two offsets of this program's windows.

    The offsets are those of each window's result in the output, and of its center in the input.
    """
    window = (tl.program_id(0) * WINDOWS + tl.arange(0, WINDOWS))[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    row_in_batch = window // width
    column = window % width
    offset = window.to(tl.int64) * channels + channel
    # The center is at input row `2 * row_in_batch`, and an input row has `2 * width` pixels.
    center = (row_in_batch.to(tl.int64) * width * 4 + column * 2) * channels + channel
    row = row_in_batch % height
    mask = (window < num_windows) & (channel < channels)
    return row, column, mask, offset, center


@triton.jit
def _pool_forward(
    images,
    maxima,
    argmaxes,
    num_windows,
    height,
    width,
    channels,
    WINDOWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Writes the maximum of each window, and its position in the window."""
    row, column, mask, offset, center = _locate_windows(
        num_windows, height, width, channels, WINDOWS, CHANNELS
    )
    maximum = tl.full((WINDOWS, CHANNELS), float("-inf"), tl.float32)
    # The search starts at the first position that is not padding. Positions 0, 1 and 2 are padding
    # in the top row of windows, and positions 0, 3 and 6 in the left column.
    first_position = tl.where(row > 0, 0, 3) + tl.where(column > 0, 0, 1)
    argmax = first_position + tl.zeros((WINDOWS, CHANNELS), tl.int32)
    for position in tl.static_range(9):
        dy = position // 3 - 1
        dx = position % 3 - 1
        in_image = mask & (row + dy >= 0) & (column + dx >= 0)
        pointer = images + center + (dy * 2 * width + dx) * channels
        value = tl.load(pointer, in_image, float("-inf")).to(tl.float32)
        # As in PyTorch, the first of several equal values is chosen, and NaN propagates.
        is_new_maximum = (value > maximum) | (value != value)
        maximum = tl.where(is_new_maximum, value, maximum)
        argmax = tl.where(is_new_maximum, position, argmax)
    tl.store(maxima + offset, maximum, mask)
    tl.store(argmaxes + offset, argmax.to(tl.int8), mask)


@triton.jit
def _load_window(grad_output, argmaxes, offset, mask):
    """Returns a window's gradient and the position of its maximum, which is -1 if it is masked."""
    gradient = tl.load(grad_output + offset, mask, 0.0).to(tl.float32)
    argmax = tl.load(argmaxes + offset, mask, -1)
    return gradient, argmax


@triton.jit
def _pool_backward(
    grad_output,
    argmaxes,
    grad_input,
    num_windows,
    height,
    width,
    channels,
    WINDOWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Writes the input's gradient for the pixels at positions 4, 5, 7 and 8 of each window.

    These 2x2 squares tile the input. Each overlaps four windows: its own, and the neighbors to the
    right, below, and diagonally below.
    """
    row, column, mask, offset, center = _locate_windows(
        num_windows, height, width, channels, WINDOWS, CHANNELS
    )
    has_right = mask & (column + 1 < width)
    has_below = mask & (row + 1 < height)
    grad_here, argmax_here = _load_window(grad_output, argmaxes, offset, mask)
    grad_right, argmax_right = _load_window(grad_output, argmaxes, offset + channels, has_right)
    grad_below, argmax_below = _load_window(
        grad_output, argmaxes, offset + width * channels, has_below
    )
    grad_diagonal, argmax_diagonal = _load_window(
        grad_output, argmaxes, offset + (width + 1) * channels, has_right & has_below
    )
    # A pixel gets the gradient of each window whose maximum it is. For example, position 5 of this
    # window is also position 3 of the window to the right.
    below_center = center + 2 * width * channels
    tl.store(grad_input + center, tl.where(argmax_here == 4, grad_here, 0.0), mask)
    tl.store(
        grad_input + center + channels,
        tl.where(argmax_here == 5, grad_here, 0.0) + tl.where(argmax_right == 3, grad_right, 0.0),
        mask,
    )
    tl.store(
        grad_input + below_center,
        tl.where(argmax_here == 7, grad_here, 0.0) + tl.where(argmax_below == 1, grad_below, 0.0),
        mask,
    )
    from_here = tl.where(argmax_here == 8, grad_here, 0.0)
    from_right = tl.where(argmax_right == 6, grad_right, 0.0)
    grad_corner = from_here + from_right
    from_below = tl.where(argmax_below == 2, grad_below, 0.0)
    from_diagonal = tl.where(argmax_diagonal == 0, grad_diagonal, 0.0)
    grad_corner += from_below + from_diagonal
    tl.store(grad_input + below_center + channels, grad_corner, mask)


def _launch(kernel: Any, tensors: list[Tensor], output_shape: torch.Size) -> None:
    """Launches the forward or the backward kernel. `output_shape` is that of the pooled images."""
    batch, channels, height, width = output_shape
    num_windows = batch * height * width
    grid = (
        triton.cdiv(num_windows, WINDOWS_PER_PROGRAM),
        triton.cdiv(channels, CHANNELS_PER_PROGRAM),
    )
    with torch.cuda.device_of(tensors[0]):
        kernel[grid](
            *tensors,
            num_windows,
            height,
            width,
            channels,
            WINDOWS=WINDOWS_PER_PROGRAM,
            CHANNELS=CHANNELS_PER_PROGRAM,
            enable_fp_fusion=True,
        )


def _empty_outputs(images: Tensor) -> tuple[Tensor, Tensor]:
    _, channels, height, width = images.shape
    maxima = empty_images(images, channels, height // 2, width // 2)
    argmaxes = empty_images(images, channels, height // 2, width // 2, torch.int8)
    return maxima, argmaxes


def _empty_gradient(grad_output: Tensor, argmaxes: Tensor) -> Tensor:
    _, channels, height, width = argmaxes.shape
    return empty_images(grad_output, channels, 2 * height, 2 * width)


@torch.library.custom_op(
    operators.versioned_name("pool"), mutates_args=(), schema="(Tensor images) -> (Tensor, Tensor)"
)
def pool(images: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the maximum of each window, and its position in the window, from 0 to 8."""
    maxima, argmaxes = _empty_outputs(images)
    _launch(_pool_forward, [to_kernel_layout(images), maxima, argmaxes], argmaxes.shape)
    return maxima, argmaxes


@torch.library.custom_op("trainspeed::pool_backward", mutates_args=())
def pool_backward(grad_output: Tensor, argmaxes: Tensor) -> Tensor:
    """Returns the gradient of the images."""
    grad_input = _empty_gradient(grad_output, argmaxes)
    tensors = [to_kernel_layout(grad_output), to_kernel_layout(argmaxes), grad_input]
    _launch(_pool_backward, tensors, argmaxes.shape)
    return grad_input


def _plain_backward(grad_output: Tensor, argmaxes: Tensor) -> Tensor:
    """Computes `pool_backward` with ordinary operations, which are differentiable."""
    batch, channels, height, width = argmaxes.shape
    center_rows = 2 * torch.arange(height, device=argmaxes.device)[:, None]
    center_columns = 2 * torch.arange(width, device=argmaxes.device)
    rows = center_rows + argmaxes // 3 - 1
    columns = center_columns + argmaxes % 3 - 1
    indices = (rows * 2 * width + columns).flatten(2)
    zeros = grad_output.new_zeros((batch, channels, 4 * height * width))
    grad_input = zeros.scatter_add(2, indices, grad_output.reshape(batch, channels, -1))
    return grad_input.view(batch, channels, 2 * height, 2 * width)


def _setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    _, argmaxes = output
    ctx.save_for_backward(argmaxes)


def _backward(ctx: Any, grad_output: Tensor, _: Any) -> Tensor:
    (argmaxes,) = ctx.saved_tensors
    if needs_plain_backward(grad_output):
        return _plain_backward(grad_output, argmaxes)
    return pool_backward(grad_output, argmaxes)


pool.register_fake(_empty_outputs)
pool_backward.register_fake(_empty_gradient)
pool.register_autograd(_backward, setup_context=_setup_context)
