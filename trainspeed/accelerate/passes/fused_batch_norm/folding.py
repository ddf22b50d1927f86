"""One operator for a 1x1 convolution, its BatchNorm, and an optional shortcut and ReLU.

The convolution is "widening": its output has several times as many channels as its input. With x
for one pixel of the input, the operator computes:

    y = W x                                     the convolution
    z = gamma * inv_std * (y - y_mean) + beta   the BatchNorm, with inv_std = rsqrt(y_var + eps)
    output = relu(z + shortcut)                 or just z, if there is no shortcut

y is linear in x, so y_mean is W x_mean, and y_var is the diagonal of W cov(x) W^T. Both can be
computed from the narrow input. The BatchNorm can then be folded into the convolution's weight, and
neither pass needs y:

    z = folded_weight (x - x_mean) + beta       with folded_weight = diag(gamma * inv_std) W

In a ResNet's bottleneck, this reduces the reads and writes of output-sized tensors from 19 to 11,
at the cost of a few small matmuls. The folding needs the kernel in `kernels.py`. Without that
kernel, the compiler adds copies and sums, and the result is 5% slower than not folding.
"""

import math
from typing import Any

import torch
from torch import Tensor

from trainspeed.accelerate import operators
from trainspeed.accelerate.passes.fused_batch_norm.kernels import convolve

# A matmul that sums over all pixels has too few output tiles to fill the GPU. So the pixels are
# split until there are about TARGET_TILES tiles of TILE_SIZE x TILE_SIZE outputs.
TILE_SIZE = 128
TARGET_TILES = 256
# The gradient of beta is a sum over all pixels. It is first summed within chunks of this size.
PIXELS_PER_CHUNK = 64


@torch.library.custom_op("trainspeed::products_over_rows", mutates_args=())
def split_k_matmul(left: Tensor, right: Tensor, splits: int) -> Tensor:
    """Returns `splits` partial results in fp32, whose sum is `left.T @ right`.

    The rows of both matrices, which are the matmul's inner dimension K, are cut into `splits` equal
    parts. Each part gives one partial result.
    """
    left = left.unflatten(0, (splits, -1)).mT
    right = right.unflatten(0, (splits, -1))
    with torch.autocast(left.device.type, enabled=False):
        if left.dtype == torch.float32:
            return torch.bmm(left, right)
        out_dtype = torch.float32
        return torch.bmm(left, right, out_dtype)


@split_k_matmul.register_fake
def _empty_partial_results(left: Tensor, right: Tensor, splits: int) -> Tensor:
    return left.new_empty((splits, left.shape[1], right.shape[1]), dtype=torch.float32)


def _matmul_over_pixels(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left.T @ right` in fp32, for two matrices with a row per pixel."""
    tiles = math.ceil(left.shape[1] / TILE_SIZE) * math.ceil(right.shape[1] / TILE_SIZE)
    ideal_splits = TARGET_TILES / tiles
    # Round down to a power of two, which is at least 1.
    exponent = max(0, int(math.log2(ideal_splits)))
    max_splits = 2**exponent
    # The splits must have equal sizes, so their number must divide the number of pixels.
    num_pixels = left.shape[0]
    splits = math.gcd(num_pixels, max_splits)
    return split_k_matmul(left, right, splits).sum(0)


def _as_rows(images: Tensor) -> Tensor:
    """Reshapes NCHW images to [pixels, channels]."""
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def _as_chunks(rows: Tensor) -> Tensor:
    """Reshapes [pixels, channels] to [chunks, pixels per chunk, channels].

    Inductor fuses two loops only if they have the same shape. With this shape, one kernel both
    applies the ReLU's mask to the gradient and sums the masked gradient within each chunk.
    """
    # The chunks are smaller if PIXELS_PER_CHUNK does not divide the number of pixels.
    chunk_size = math.gcd(rows.shape[0], PIXELS_PER_CHUNK)
    return rows.unflatten(0, (-1, chunk_size))


class _ConvBatchNorm(torch.autograd.Function):
    """Computes the fused operation, and the batch's mean and biased variance.

    The names are those of the formulas at the top of this file. `weight` is W, as [out_channels,
    in_channels]. `gamma` and `beta` are the BatchNorm's weight and bias. These three are fp32, and
    the images have a 16-bit dtype.
    """

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weight: Tensor,
        gamma: Tensor,
        beta: Tensor,
        shortcut: Tensor | None,
        eps: float,
    ) -> Any:
        x = _as_rows(images)
        x_mean = x.float().mean(0)
        x_cov = _matmul_over_pixels(x, x) / x.shape[0] - x_mean[:, None] * x_mean
        # cov(y, x) = W cov(x). With one split, this is a plain matmul that autocast leaves in fp32.
        yx_cov = split_k_matmul(weight.T, x_cov, splits=1)[0]
        y_mean = (weight * x_mean).sum(1)
        # This is the diagonal of cov(y, x) W^T. Rounding errors could make it negative.
        y_var = (yx_cov * weight).sum(1).clamp_min(0)
        inv_std = torch.rsqrt(y_var + eps)

        folded_weight = ((gamma * inv_std)[:, None] * weight).to(x.dtype)
        # z = folded_weight (x - x_mean) + beta = folded_weight x + folded_bias
        folded_bias = beta - (folded_weight * x_mean).sum(1)
        # The shortcut and the ReLU are fused together or not at all.
        has_relu = shortcut is not None
        output = convolve(
            images,
            folded_weight,
            folded_bias,
            shortcut=shortcut,
            relu=has_relu,
            # Only the backward pass adds a second convolution.
            second_images=None,
            second_weight=None,
        )
        relu_output = output if has_relu else None
        ctx.save_for_backward(
            images, weight, gamma, x_mean, yx_cov, inv_std, folded_weight, relu_output
        )
        ctx.mark_non_differentiable(y_mean, y_var)
        return output, y_mean, y_var

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *unused_grads: Any) -> Any:
        images, weight, gamma, x_mean, yx_cov, inv_std, folded_weight, relu_output = (
            ctx.saved_tensors
        )
        x = _as_rows(images)
        num_pixels = x.shape[0]
        # The gradient of z is that of the output, except where the ReLU has returned zero.
        grad_z = _as_chunks(_as_rows(grad_output))
        if relu_output is not None:
            grad_z = torch.where(_as_chunks(_as_rows(relu_output)) <= 0, 0, grad_z)

        # From z = folded_weight (x - x_mean) + beta, with sums over all pixels:
        #     grad_beta = sum(grad_z)
        #     grad_folded_weight = sum(grad_z (x - x_mean)^T) = sum(grad_z x^T) - grad_beta x_mean^T
        grad_beta = grad_z.float().sum(1).sum(0)
        grad_z_times_x = _matmul_over_pixels(grad_z.flatten(0, 1), x)
        grad_folded_weight = grad_z_times_x - grad_beta[:, None] * x_mean
        # Row i of folded_weight is gamma[i] * inv_std[i] * W[i].
        grad_gamma = inv_std * (grad_folded_weight * weight).sum(1)

        # The usual backward pass of a BatchNorm gives, for N pixels:
        #     grad_y = gamma * inv_std * (grad_z - grad_beta / N) - var_factor * (y - y_mean) / N
        # The second term is the gradient that flows through y_var. grad_y is never materialized.
        # It is substituted into the two formulas below instead.
        var_factor = (gamma * inv_std**2 * grad_gamma)[:, None]

        # grad_weight = sum(grad_y x^T), in which sum((y - y_mean) x^T) / N is cov(y, x).
        grad_weight = (gamma * inv_std)[:, None] * grad_folded_weight - var_factor * yx_cov

        # grad_x = W^T grad_y
        #        = folded_weight^T (grad_z - grad_beta / N) + x_weight (x - x_mean),
        # with x_weight = -W^T diag(var_factor / N) W, because y - y_mean = W (x - x_mean).
        # That is a 1x1 convolution of grad_z, plus a 1x1 convolution of x, plus a bias.
        x_weight = weight.to(x.dtype).T @ (-var_factor / num_pixels * weight).to(x.dtype)
        # The bias is -x_weight x_mean - folded_weight^T grad_beta / N.
        x_mean_term = -(x_weight * x_mean).sum(1)
        grad_beta_term = (grad_beta[:, None] / num_pixels * folded_weight).sum(0)
        bias = x_mean_term - grad_beta_term

        # `convolve` takes NCHW images, so the chunks of pixels are reshaped back.
        batch, _, height, width = images.shape
        grad_z = grad_z.reshape(batch, height, width, -1).permute(0, 3, 1, 2)
        grad_images = convolve(
            grad_z,
            folded_weight.T.contiguous(),
            bias,
            shortcut=None,
            relu=False,
            second_images=images,
            second_weight=x_weight,
        )
        # The shortcut is added to z, so the two have the same gradient.
        grad_shortcut = None if relu_output is None else grad_z
        return grad_images, grad_weight, grad_gamma, grad_beta, grad_shortcut, None


# This is the operator that the pass inserts.
@operators.define_composite(
    "fused_conv_batch_norm",
    "(Tensor images, Tensor weight, Tensor gamma, Tensor beta, Tensor? shortcut, float eps,"
    " ScalarType dtype) -> (Tensor, Tensor, Tensor)",
)
def fused_conv_batch_norm(
    images: Tensor,
    weight: Tensor,
    gamma: Tensor,
    beta: Tensor,
    shortcut: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and the mean and unbiased variance that update the running statistics.

    If a shortcut is given, it is added to the normalized result, and a ReLU follows.
    """
    output, mean, variance = _ConvBatchNorm.apply(
        images.to(dtype), weight.flatten(1), gamma, beta, shortcut, eps
    )
    num_pixels = images.numel() // images.shape[1]
    return output, mean, variance * (num_pixels / (num_pixels - 1))
