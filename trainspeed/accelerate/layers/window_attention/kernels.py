"""Triton kernels for attention with a learned bias within small windows, forward and backward.

A window of 49 tokens fits in registers, so the attention scores are never written to memory. Each
token is read from and written to its own position in the image. That avoids the copies that would
shift the image and partition it into windows.

The first axis of the launch grid enumerates the pairs of a window and a head, so `program_id(0)` is
`window * num_heads + head`. The second axis splits the batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainspeed.accelerate import operators
from trainspeed.accelerate.torch_private import needs_plain_backward

# About this many programs are launched, which fills a large GPU several times. Each one loops over
# several images, and in the backward pass it sums their bias gradients.
TARGET_PROGRAMS = 2048
MAX_WINDOW_TOKENS = 64
HEAD_DIMS = (16, 32, 64)
# The kernels index tokens with 32-bit integers.
MAX_NUMEL = 2**31
# `tl.dot` needs at least this size in each dimension.
MIN_DOT_SIZE = 16


@triton.jit
def _load_window(token_indices, biases, num_heads, LENGTH: tl.constexpr, PADDED: tl.constexpr):
    """Returns this program's head, its tokens' positions in an image, their mask, and the bias.

    A window has LENGTH tokens and is padded to PADDED. The bias is -inf for the padding keys.
    """
    token = tl.arange(0, PADDED)
    mask = token < LENGTH
    position = tl.load(token_indices + tl.program_id(0) // num_heads * LENGTH + token, mask, 0)
    bias_offsets = (tl.program_id(0) * LENGTH + token[:, None]) * LENGTH + token[None, :]
    bias = tl.load(biases + bias_offsets, mask[:, None] & mask[None, :], 0.0)
    return (
        tl.program_id(0) % num_heads,
        position[:, None],
        mask[:, None],
        tl.where(mask[None, :], bias, float("-inf")),
    )


@triton.jit
def _load_and_softmax(qkv, offsets, mask, bias, channels, scale):
    """Returns one window's queries, keys, values and attention probabilities."""
    queries = tl.load(qkv + offsets, mask, 0.0)
    keys = tl.load(qkv + offsets + channels, mask, 0.0)
    values = tl.load(qkv + offsets + 2 * channels, mask, 0.0)
    scores = tl.dot(queries, tl.trans(keys)) * scale + bias
    exponentials = tl.exp(scores - tl.max(scores, 1)[:, None])
    probs = exponentials * (1 / tl.sum(exponentials, 1))[:, None]
    return queries, keys, values, probs


@triton.jit
def _attention_forward(
    qkv,
    token_indices,
    biases,
    output,
    batch,
    images_per_program,
    image_tokens,
    num_heads,
    scale,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """Computes the attention of one window and one head, for a few images."""
    head, position, mask, bias = _load_window(token_indices, biases, num_heads, LENGTH, PADDED)
    channels = num_heads * HEAD_DIM
    channel = head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    first_image = tl.program_id(1) * images_per_program
    end_image = tl.minimum(batch, (tl.program_id(1) + 1) * images_per_program)
    for image in range(first_image, end_image):
        row = (image * image_tokens + position).to(tl.int64)
        offsets = row * 3 * channels + channel
        _, _, values, probs = _load_and_softmax(qkv, offsets, mask, bias, channels, scale)
        tl.store(output + row * channels + channel, tl.dot(probs.to(values.dtype), values), mask)


@triton.jit
def _attention_backward(
    qkv,
    token_indices,
    biases,
    grad_output,
    grad_qkv,
    grad_biases,
    batch,
    images_per_program,
    image_tokens,
    num_heads,
    scale,
    LENGTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """Computes the gradients of one window and one head, for a few images.

    It recomputes the probabilities, and writes the sum of its images' bias gradients to its own
    slice of `grad_biases`.
    """
    head, position, mask, bias = _load_window(token_indices, biases, num_heads, LENGTH, PADDED)
    channels = num_heads * HEAD_DIM
    channel = head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    grad_bias = tl.zeros((PADDED, PADDED), tl.float32)
    first_image = tl.program_id(1) * images_per_program
    end_image = tl.minimum(batch, (tl.program_id(1) + 1) * images_per_program)
    for image in range(first_image, end_image):
        row = (image * image_tokens + position).to(tl.int64)
        offsets = row * 3 * channels + channel
        queries, keys, values, probs = _load_and_softmax(qkv, offsets, mask, bias, channels, scale)
        grad_attended = tl.load(grad_output + row * channels + channel, mask, 0.0)
        # The forward pass is: scores = queries @ keys.T * scale + bias, probs = softmax(scores),
        # and attended = probs @ values. The next lines go back through these steps.
        grad_probs = tl.dot(grad_attended, tl.trans(values))
        grad_scores = probs * (grad_probs - tl.sum(probs * grad_probs, 1)[:, None])
        grad_bias += grad_scores
        # `grad_dot` is the gradient of `queries @ keys.T`.
        grad_dot = (grad_scores * scale).to(keys.dtype)
        # These are the gradients of the queries, the keys and the values, in that order.
        tl.store(grad_qkv + offsets, tl.dot(grad_dot, keys), mask)
        tl.store(grad_qkv + offsets + channels, tl.dot(tl.trans(grad_dot), queries), mask)
        grad_values_ptr = grad_qkv + offsets + 2 * channels
        tl.store(grad_values_ptr, tl.dot(tl.trans(probs.to(keys.dtype)), grad_attended), mask)
    token = tl.arange(0, PADDED)
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    bias_offsets = (program * LENGTH + token[:, None]) * LENGTH + token[None, :]
    tl.store(grad_biases + bias_offsets, grad_bias, mask & (token < LENGTH)[None, :])


def _images_per_program(qkv: Tensor, biases: Tensor) -> int:
    batch = len(qkv)
    num_windows, num_heads = biases.shape[:2]
    return min(batch, triton.cdiv(batch * num_windows * num_heads, TARGET_PROGRAMS))


def _launch(
    kernel: Any, qkv: Tensor, token_indices: Tensor, biases: Tensor, *other_tensors: Tensor
) -> None:
    """Launches the forward or the backward kernel, which differ only in `other_tensors`."""
    batch, image_tokens, qkv_channels = qkv.shape
    num_windows, num_heads, window_tokens, _ = biases.shape
    images_per_program = _images_per_program(qkv, biases)
    head_dim = qkv_channels // 3 // num_heads
    scale = head_dim**-0.5
    padded_tokens = max(MIN_DOT_SIZE, triton.next_power_of_2(window_tokens))
    grid = (num_windows * num_heads, triton.cdiv(batch, images_per_program))
    with torch.cuda.device_of(qkv):
        kernel[grid](
            qkv.contiguous(),
            token_indices.contiguous(),
            biases.contiguous(),
            *other_tensors,
            batch,
            images_per_program,
            image_tokens,
            num_heads,
            scale,
            LENGTH=window_tokens,
            PADDED=padded_tokens,
            HEAD_DIM=head_dim,
            enable_fp_fusion=True,
        )


def _empty_output(qkv: Tensor, token_indices: Tensor, biases: Tensor) -> Tensor:
    batch, image_tokens, qkv_channels = qkv.shape
    return qkv.new_empty((batch, image_tokens, qkv_channels // 3))


@torch.library.custom_op(operators.versioned_name("window_attention"), mutates_args=())
def window_attention(qkv: Tensor, token_indices: Tensor, biases: Tensor) -> Tensor:
    """Returns the attention within each window, as [batch, tokens, channels].

    Args:
        qkv: The queries, keys and values, as [batch, tokens, 3 * channels].
        token_indices: The tokens of each window, as [windows, length]. Each token occurs once.
        biases: What is added to the scores, as [windows, heads, length, length] in fp32.
    """
    output = _empty_output(qkv, token_indices, biases)
    _launch(_attention_forward, qkv, token_indices, biases, output)
    return output


@torch.library.custom_op(
    "trainspeed::window_attention_backward",
    mutates_args=(),
    schema=(
        "(Tensor qkv, Tensor token_indices, Tensor biases, Tensor grad_output) -> (Tensor, Tensor)"
    ),
)
def window_attention_backward(
    qkv: Tensor, token_indices: Tensor, biases: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `qkv` and `biases`."""
    grad_qkv = qkv.new_empty(qkv.shape)
    batch_splits = triton.cdiv(len(qkv), _images_per_program(qkv, biases))
    partial_sums = biases.new_empty((batch_splits, *biases.shape))
    grad_output = grad_output.contiguous()
    _launch(_attention_backward, qkv, token_indices, biases, grad_output, grad_qkv, partial_sums)
    return grad_qkv, partial_sums.sum(0)


def _empty_gradients(
    qkv: Tensor, token_indices: Tensor, biases: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), biases.new_empty(biases.shape)


def _plain_attention(qkv: Tensor, token_indices: Tensor, biases: Tensor) -> Tensor:
    """Computes `window_attention` with ordinary operations, which support double backward."""
    num_heads = biases.shape[1]
    windows = qkv[:, token_indices].unflatten(3, (3, num_heads, -1))
    # Each of these is [batch, windows, heads, length, head_dim].
    queries, keys, values = windows.permute(3, 0, 1, 4, 2, 5)
    scale = queries.shape[-1] ** -0.5
    probs = (queries @ keys.mT * scale + biases).softmax(-1)
    attended = probs.to(values.dtype) @ values
    attended = attended.transpose(2, 3).flatten(3).flatten(1, 2)
    # The tokens are in the order of their windows. This inverse permutation undoes that order.
    image_order = token_indices.flatten().argsort()
    return attended[:, image_order]


def _requiring_grad(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, Tensor]:
    qkv, token_indices, biases = ctx.saved_tensors
    if needs_plain_backward(grad_output):
        qkv = _requiring_grad(qkv)
        biases = _requiring_grad(biases)
        with torch.enable_grad():
            output = _plain_attention(qkv, token_indices, biases)
        grad_qkv, grad_biases = torch.autograd.grad(
            output, [qkv, biases], grad_output, create_graph=torch.is_grad_enabled()
        )
    else:
        grad_qkv, grad_biases = window_attention_backward(qkv, token_indices, biases, grad_output)
    return grad_qkv, None, grad_biases


window_attention.register_fake(_empty_output)
window_attention_backward.register_fake(_empty_gradients)
window_attention.register_autograd(_backward, setup_context=_setup_context)
