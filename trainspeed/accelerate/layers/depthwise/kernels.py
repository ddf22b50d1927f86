"""Triton kernels for a depthwise convolution and its two gradients, on channels-last images.

Each thread works on a column of several rows, so a value that it loads once is used in up to
`kernel_size` multiplications. The padding is always half the kernel size. The number of channels
must be a multiple of 8, which lets a thread load 16 bytes at once. The kernels take that number
divided by 8, so that Triton can see the alignment.

The output's rows are split into "bands" of ROWS consecutive rows. A program works on blocks of
[LANES, CHANNELS] values, and a "lane" is one row of such a block. `kx` and `ky` are a column and a
row of the filter. `out_top` is a band's first output row, and `top` is the matching input row.
"""

# Triton does not support `(*items, item)`, so tuples are extended with `+`.
# ruff: noqa: RUF005

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import grad

from trainspeed.accelerate import operators
from trainspeed.accelerate.layers.images import empty_images, to_kernel_layout
from trainspeed.accelerate.torch_private import needs_plain_backward


class Tile(NamedTuple):
    """The size of one program, which works on a [lanes, channels] block of values."""

    lanes: int
    channels: int
    warps: int


CONVOLVE_TILE = Tile(lanes=16, channels=32, warps=4)
WEIGHT_GRADIENT_TILE = Tile(lanes=32, channels=32, warps=8)
# The kernels use 32-bit offsets, which can point slightly beyond the end of the images.
MAX_NUMEL = 2**30
# Triton does not specialize on these arguments, so one compiled kernel serves all shapes.
SHAPE_ARGUMENTS = ["batch", "height", "width", "out_height", "out_width", "channels_div_8"]


@triton.jit
def _load_column(pointer, row_stride, top, height, mask, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """Returns a tuple of COUNT rows, starting at row `top + FIRST`.

    `pointer` points at row `top`. Rows that are outside the image are zero.
    """
    rows = ()
    for row in tl.static_range(FIRST, FIRST + COUNT):
        in_image = mask & (top + row >= 0) & (top + row < height)
        rows = rows + (tl.load(pointer + row * row_stride, in_image, 0.0).to(tl.float32),)
    return rows


@triton.jit
def _zero_accumulators(COUNT: tl.constexpr, LANES: tl.constexpr, CHANNELS: tl.constexpr):
    """Returns a tuple of COUNT blocks of zeros."""
    sums = ()
    for _ in tl.static_range(COUNT):
        sums = sums + (tl.zeros((LANES, CHANNELS), tl.float32),)
    return sums


@triton.jit(do_not_specialize=SHAPE_ARGUMENTS)
def _convolve(
    images,
    weights,
    output,
    batch,
    height,
    width,
    out_height,
    out_width,
    channels_div_8,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    UPSAMPLE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Convolves the images with a SIZE x SIZE filter per channel.

    Each lane computes one column of one band of one image. If UPSAMPLE is 2, the images are treated
    as having a zero between any two pixels.
    """
    PADDING: tl.constexpr = SIZE // 2
    # A band's outputs need INPUT_ROWS rows of the input, of which ROWS_ABOVE lie above the band.
    ROWS_ABOVE: tl.constexpr = PADDING // UPSAMPLE
    INPUT_ROWS: tl.constexpr = ROWS_ABOVE + ((ROWS - 1) * STRIDE + PADDING) // UPSAMPLE + 1
    channels = 8 * channels_div_8
    channel_tiles = tl.cdiv(8 * channels_div_8, CHANNELS)
    bands = tl.cdiv(out_height, ROWS)
    lane = (tl.program_id(0) // channel_tiles * LANES + tl.arange(0, LANES))[:, None]
    channel = (tl.program_id(0) % channel_tiles * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    # The lanes enumerate (image, band, output column), and the column varies fastest.
    image = lane // out_width // bands
    out_top = lane // out_width % bands * ROWS
    out_column = lane % out_width
    top = out_top * STRIDE // UPSAMPLE
    mask = (image < batch) & (channel < channels)

    sums = _zero_accumulators(ROWS, LANES, CHANNELS)
    for kx in range(SIZE):
        # This is a column of the upsampled image, in which only every UPSAMPLE-th one holds data.
        column = out_column * STRIDE + kx - PADDING
        in_image = mask & (column >= 0) & (column % UPSAMPLE == 0) & (column // UPSAMPLE < width)
        pixel = (image * height + top) * width + column // UPSAMPLE
        pointer = images + (pixel * channels + channel)
        inputs = _load_column(
            pointer, width * channels, top, height, in_image, -ROWS_ABOVE, INPUT_ROWS
        )
        # Adding `0 * lane` broadcasts the offsets to all lanes.
        weights_ptr = weights + (kx * channels + channel + 0 * lane)
        filter_column = _load_column(weights_ptr, SIZE * channels, 0, SIZE, mask, 0, SIZE)
        new_sums = ()
        for row in tl.static_range(ROWS):
            total = sums[row]
            for ky in tl.static_range(SIZE):
                # This filter row meets row `row * STRIDE + ky - PADDING` of the upsampled image,
                # counted from `top`. The rows of zeros that upsampling inserts are skipped.
                if (row * STRIDE + ky + PADDING) % UPSAMPLE == 0:
                    pixels = inputs[
                        (row * STRIDE + ky - PADDING + ROWS_ABOVE * UPSAMPLE) // UPSAMPLE
                    ]
                    total += filter_column[ky] * pixels
            new_sums = new_sums + (total,)
        sums = new_sums

    out_pixel = (image * out_height + out_top) * out_width + out_column
    pointer = output + (out_pixel * channels + channel)
    for row in tl.static_range(ROWS):
        row_ptr = pointer + row * out_width * channels
        tl.store(row_ptr, sums[row], mask & (out_top + row < out_height))


@triton.jit(do_not_specialize=SHAPE_ARGUMENTS)
def _convolve_for_weights(
    images,
    grad_output,
    partial_sums,
    batch,
    height,
    width,
    out_height,
    out_width,
    channels_div_8,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    IMAGES: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Computes partial sums of the weights' gradient.

    Each program walks along one band of ROWS output rows in IMAGES images. Each lane handles one
    of those images and one column of the filter.
    """
    PADDING: tl.constexpr = SIZE // 2
    INPUT_ROWS: tl.constexpr = (ROWS - 1) * STRIDE + SIZE
    channels = 8 * channels_div_8
    channel_tiles = tl.cdiv(8 * channels_div_8, CHANNELS)
    bands = tl.cdiv(out_height, ROWS)
    # `split` enumerates (group of IMAGES images, band), and indexes this program's partial sum.
    split = tl.program_id(0) // channel_tiles
    lane = tl.arange(0, LANES)[:, None]
    channel = (tl.program_id(0) % channel_tiles * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    image = split // bands * IMAGES + lane % IMAGES
    kx = lane // IMAGES
    out_top = split % bands * ROWS
    top = out_top * STRIDE
    mask = (image < batch) & (kx < SIZE) & (channel < channels)

    sums = _zero_accumulators(SIZE, LANES, CHANNELS)
    for out_column in range(out_width):
        column = out_column * STRIDE + kx - PADDING
        pixel = (image * height + top) * width + column
        pointer = images + (pixel * channels + channel)
        in_image = mask & (column >= 0) & (column < width)
        inputs = _load_column(
            pointer, width * channels, top, height, in_image, -PADDING, INPUT_ROWS
        )
        out_pixel = (image * out_height + out_top) * out_width + out_column
        pointer = grad_output + (out_pixel * channels + channel)
        gradients = _load_column(pointer, out_width * channels, out_top, out_height, mask, 0, ROWS)
        new_sums = ()
        for ky in tl.static_range(SIZE):
            total = sums[ky]
            for row in tl.static_range(ROWS):
                total += gradients[row] * inputs[row * STRIDE + ky]
            new_sums = new_sums + (total,)
        sums = new_sums

    filter_column = tl.arange(0, LANES // IMAGES)[:, None]
    pointer = partial_sums + ((split * SIZE * SIZE + filter_column) * channels + channel)
    for ky in tl.static_range(SIZE):
        sum_over_images = tl.sum(tl.reshape(sums[ky], (LANES // IMAGES, IMAGES, CHANNELS)), 1)
        row_ptr = pointer + ky * SIZE * channels
        tl.store(row_ptr, sum_over_images, (filter_column < SIZE) & (channel < channels))


def _rows_per_band(stride: int) -> int:
    """Returns how many output rows a lane computes, given the stride or the upsampling factor.

    Common image heights are multiples of 7, so bands of 7 rows waste no work. A factor of 2 gets 4
    rows instead: upsampling needs an even number of rows, and a stride more registers per row.
    """
    return 7 if stride == 1 else 4


def _launch(
    kernel: Any,
    tile: Tile,
    programs_per_channel_tile: int,
    tensors: list[Tensor],
    out_shape: torch.Size,
    **constants: int,
) -> None:
    """Launches either kernel. `tensors[0]` is the convolution's input."""
    batch, channels, height, width = tensors[0].shape
    _, _, out_height, out_width = out_shape
    grid = (programs_per_channel_tile * triton.cdiv(channels, tile.channels),)
    with torch.cuda.device_of(tensors[0]):
        kernel[grid](
            *map(to_kernel_layout, tensors),
            batch,
            height,
            width,
            out_height,
            out_width,
            channels // 8,
            **constants,
            LANES=tile.lanes,
            CHANNELS=tile.channels,
            num_warps=tile.warps,
            num_stages=1,
            enable_fp_fusion=True,
        )


def _empty_output(
    images: Tensor, weights: Tensor, stride: int, upsample: int, out_height: int, out_width: int
) -> Tensor:
    return empty_images(images, images.shape[1], out_height, out_width)


@torch.library.custom_op(operators.versioned_name("depthwise"), mutates_args=())
def depthwise(
    images: Tensor, weights: Tensor, stride: int, upsample: int, out_height: int, out_width: int
) -> Tensor:
    """Returns the depthwise convolution of the images.

    `weights` is [kernel size, kernel size, channels] in fp32. An `upsample` of 2 inserts a zero
    between any two input pixels, which the input gradient of a strided convolution needs.
    """
    output = _empty_output(images, weights, stride, upsample, out_height, out_width)
    rows = _rows_per_band(stride * upsample)
    total_lanes = len(output) * triton.cdiv(out_height, rows) * out_width
    _launch(
        _convolve,
        CONVOLVE_TILE,
        programs_per_channel_tile=triton.cdiv(total_lanes, CONVOLVE_TILE.lanes),
        tensors=[images, weights, output],
        out_shape=output.shape,
        SIZE=len(weights),
        STRIDE=stride,
        UPSAMPLE=upsample,
        ROWS=rows,
    )
    return output


def _images_per_program(kernel_size: int) -> int:
    """Returns how many images fit in the lanes, if each image takes a lane per filter column."""
    return WEIGHT_GRADIENT_TILE.lanes // triton.next_power_of_2(kernel_size)


def _empty_sums(images: Tensor, grad_output: Tensor, kernel_size: int, stride: int) -> Tensor:
    batch, channels, out_height, _ = grad_output.shape
    images_per_program = _images_per_program(kernel_size)
    rows = _rows_per_band(stride)
    batch_splits = (batch + images_per_program - 1) // images_per_program
    bands = (out_height + rows - 1) // rows
    shape = (batch_splits * bands, kernel_size * kernel_size, channels)
    return images.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("trainspeed::depthwise_weight_sums", mutates_args=())
def weight_sums(images: Tensor, grad_output: Tensor, kernel_size: int, stride: int) -> Tensor:
    """Returns partial sums of the weights' gradient, which the caller adds up along dimension 0."""
    partial_sums = _empty_sums(images, grad_output, kernel_size, stride)
    _launch(
        _convolve_for_weights,
        WEIGHT_GRADIENT_TILE,
        programs_per_channel_tile=len(partial_sums),
        tensors=[images, grad_output, partial_sums],
        out_shape=grad_output.shape,
        SIZE=kernel_size,
        STRIDE=stride,
        IMAGES=_images_per_program(kernel_size),
        ROWS=_rows_per_band(stride),
    )
    return partial_sums


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    images, weights, stride, *_ = inputs
    ctx.save_for_backward(images, weights)
    ctx.stride = stride


def _plain_gradients(
    images: Tensor, weights: Tensor, grad_output: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the images and the weights, using differentiable operations."""
    kernel_size, _, channels = weights.shape
    conv_weight = weights.permute(2, 0, 1)[:, None].to(images.dtype)
    options = {"stride": stride, "padding": kernel_size // 2, "groups": channels}
    grad_images = grad.conv2d_input(images.shape, conv_weight, grad_output, **options)
    grad_conv_weight = grad.conv2d_weight(images, conv_weight.shape, grad_output, **options)
    return grad_images, grad_conv_weight[:, 0].permute(1, 2, 0).float()


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    """Returns the gradients of a `depthwise` call with an `upsample` of 1.

    Only this function calls `depthwise` with an `upsample` of 2, and that call is never
    differentiated.
    """
    images, weights = ctx.saved_tensors
    grad_images = None
    grad_weights = None
    if needs_plain_backward(grad_output):
        grad_images, grad_weights = _plain_gradients(images, weights, grad_output, ctx.stride)
    else:
        grad_output = to_kernel_layout(grad_output)
        if ctx.needs_input_grad[0]:
            _, _, height, width = images.shape
            # This is a transposed convolution: upsample by the stride, and use the flipped filter.
            grad_images = depthwise(
                grad_output,
                weights.flip(0, 1),
                stride=1,
                upsample=ctx.stride,
                out_height=height,
                out_width=width,
            )
        if ctx.needs_input_grad[1]:
            partial_sums = weight_sums(images, grad_output, len(weights), ctx.stride)
            grad_weights = partial_sums.sum(0).view_as(weights)
    return grad_images, grad_weights, None, None, None, None


depthwise.register_fake(_empty_output)
weight_sums.register_fake(_empty_sums)
depthwise.register_autograd(_backward, setup_context=_setup_context)
