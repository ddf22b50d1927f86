"""The `linear_cross_entropy` operator, which fuses a language model's head with its loss.

One Triton kernel computes the losses from the 16-bit logits, and overwrites the logits with their
gradient. So the logits never exist in fp32, and the backward pass is just two matmuls.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from trainspeed.accelerate import operators, torch_private
from trainspeed.accelerate.passes import fast_math

# The kernel processes a row of logits in blocks of this size. A small vocabulary gets half of it.
BLOCK_SIZE = 16384
MAX_SMALL_VOCAB_SIZE = 2**16
NUM_WARPS = 32
# The vocabulary is padded to a multiple of this.
VOCAB_ALIGNMENT = 64
# A frozen head computes about this many logits at a time, in a multiple of CHUNK_ALIGNMENT rows.
LOGITS_PER_CHUNK = 2**27
CHUNK_ALIGNMENT = 128
TOKEN_LOSSES_SCHEMA = (
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, int vocab_size, int ignore_index)"
    " -> (Tensor, Tensor)"
)


@triton.jit
def _update_online_softmax(block, maxima, sums):
    """Adds a block of logits to each lane's running maximum and sum of exp(logit - maximum)."""
    new_maxima = tl.maximum(maxima, tl.max(block, 1))
    rescaled_sums = sums * fast_math.exp(maxima - new_maxima)
    return new_maxima, rescaled_sums + tl.sum(fast_math.exp(block - new_maxima[:, None]), 1)


@triton.jit
def _losses_and_gradients(
    logits,
    targets,
    losses,
    ignore_index,
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Computes the loss of one row of logits, and overwrites the row with its gradient.

    A row has WIDTH columns, of which those from VOCAB_SIZE on are padding. Only the last block of
    a row needs masks, so it is handled outside the loops.
    """
    FULL_BLOCKS: tl.constexpr = (VOCAB_SIZE - 1) // BLOCK_SIZE
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    # A block is arranged as [lanes, 8]. A lane holds 8 consecutive logits of each block, and keeps
    # its own running maximum and sum. The lanes are combined after the last block.
    offsets = tl.arange(0, BLOCK_SIZE // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    last_offsets = FULL_BLOCKS * BLOCK_SIZE + offsets
    target = tl.load(targets + row)
    is_valid_target = (target >= 0) & (target < VOCAB_SIZE)
    target_logit = tl.load(logits + target, is_valid_target, float("nan")).to(tl.float32)

    # The loss is logsumexp(logits) - target_logit.
    last_block = tl.load(logits + last_offsets, last_offsets < WIDTH).to(tl.float32)
    last_block = tl.where(last_offsets < VOCAB_SIZE, last_block, float("-inf"))
    # The initial maximum is finite, because a lane of padding would give -inf - -inf = NaN.
    maxima = tl.full((BLOCK_SIZE // 8,), -1e38, tl.float32)
    sums = tl.zeros((BLOCK_SIZE // 8,), tl.float32)
    maxima, sums = _update_online_softmax(last_block, maxima, sums)
    for index in tl.range(FULL_BLOCKS, loop_unroll_factor=2):
        block = tl.load(logits + index * BLOCK_SIZE + offsets).to(tl.float32)
        maxima, sums = _update_online_softmax(block, maxima, sums)
    maximum = tl.max(maxima)
    logsumexp = maximum + tl.log(tl.sum(sums * fast_math.exp(maxima - maximum)))
    tl.store(losses + row, tl.where(target == ignore_index, 0.0, logsumexp - target_logit))

    # The gradient is softmax(logits), minus 1 at the target. For an ignored row, an infinite
    # logsumexp makes it zero.
    logsumexp = tl.where(target == ignore_index, float("inf"), logsumexp)
    # All threads must have read the logits before any thread overwrites them.
    tl.debug_barrier()
    tl.store(logits + last_offsets, fast_math.exp(last_block - logsumexp), last_offsets < WIDTH)
    # This loop runs backward, because the end of the row is still in the cache.
    for index in tl.range(FULL_BLOCKS, loop_unroll_factor=2):
        pointer = logits + (FULL_BLOCKS - 1 - index) * BLOCK_SIZE + offsets
        tl.store(pointer, fast_math.exp(tl.load(pointer).to(tl.float32) - logsumexp))
    # The target's gradient must be stored after the softmax value that it replaces.
    tl.debug_barrier()
    target_ptr = logits + target
    target_gradient = fast_math.exp(target_logit - logsumexp) - 1
    tl.store(target_ptr, target_gradient, is_valid_target & (target != ignore_index))


def _losses_and_grad_logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocab_size: int,
    ignore_index: int,
) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and that loss's gradient with respect to the token's logits."""
    logits = functional.linear(hidden, weight, bias)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    grid = (len(hidden),)
    # With half the block size, two programs fit on an SM. That is faster only for short
    # rows, because longer ones would push each other out of the cache between their two reads.
    block_size = BLOCK_SIZE // 2 if vocab_size <= MAX_SMALL_VOCAB_SIZE else BLOCK_SIZE
    with torch.cuda.device_of(logits):
        _losses_and_gradients[grid](
            logits,
            targets.contiguous(),
            losses,
            ignore_index,
            VOCAB_SIZE=vocab_size,
            WIDTH=len(weight),
            BLOCK_SIZE=block_size,
            num_warps=NUM_WARPS,
            enable_fp_fusion=True,
        )
    # The kernel has overwritten the logits with their gradient.
    return losses, logits


# The operator for a trainable head

token_losses = torch.library.custom_op(
    "trainspeed::word_losses", _losses_and_grad_logits, mutates_args=(), schema=TOKEN_LOSSES_SCHEMA
)


def _empty_outputs(hidden: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    losses = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    grad_logits = hidden.new_empty((hidden.shape[0], weight.shape[0]))
    return losses, grad_logits


def _setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    hidden, weight = inputs[:2]
    _, grad_logits = output
    ctx.save_for_backward(hidden, weight, grad_logits)
    ctx.mark_non_differentiable(grad_logits)


def _backward(ctx: Any, grad_losses: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    hidden, weight, grad_logits = ctx.saved_tensors
    # By the chain rule, each row of `grad_logits` must be scaled by its token's `grad_losses`. For
    # the two matmuls, it is cheaper to scale the much smaller [tokens, hidden size] tensor instead.
    token_scales = grad_losses[:, None]
    grad_hidden = None
    grad_weight = None
    grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_hidden = ((grad_logits @ weight) * token_scales).to(hidden.dtype)
    if ctx.needs_input_grad[1]:
        grad_weight = grad_logits.T @ (hidden * token_scales).to(hidden.dtype)
    if ctx.needs_input_grad[2]:
        grad_bias = (grad_logits * token_scales).sum(0).to(hidden.dtype)
    return grad_hidden, grad_weight, grad_bias, None, None, None


token_losses.register_fake(_empty_outputs)
token_losses.register_autograd(_backward, setup_context=_setup_context)


# The operator for a frozen head


@torch.library.custom_op(
    "trainspeed::frozen_word_losses", mutates_args=(), schema=TOKEN_LOSSES_SCHEMA
)
def frozen_token_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocab_size: int,
    ignore_index: int,
) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and that loss's gradient with respect to its row of `hidden`.

    A frozen head needs no other gradient, so the logits are computed in chunks and never saved.
    """
    losses, grad_hidden = _empty_frozen_outputs(hidden)
    rows_that_fit = LOGITS_PER_CHUNK // len(weight)
    # Round down to a multiple of CHUNK_ALIGNMENT, but not to zero.
    chunk_size = max(1, rows_that_fit // CHUNK_ALIGNMENT) * CHUNK_ALIGNMENT
    for start in range(0, len(hidden), chunk_size):
        chunk = slice(start, start + chunk_size)
        losses[chunk], grad_logits = _losses_and_grad_logits(
            hidden[chunk], weight, bias, targets[chunk], vocab_size, ignore_index
        )
        torch.mm(grad_logits, weight, out=grad_hidden[chunk])
        # This frees the chunk's memory before the next chunk is allocated.
        del grad_logits
    return losses, grad_hidden


def _empty_frozen_outputs(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    losses = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    grad_hidden = hidden.new_empty(hidden.shape)
    return losses, grad_hidden


def _setup_frozen_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    _, grad_hidden = output
    ctx.save_for_backward(grad_hidden)
    ctx.mark_non_differentiable(grad_hidden)


def _frozen_backward(ctx: Any, grad_losses: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    (unscaled_grad_hidden,) = ctx.saved_tensors
    grad_hidden = (unscaled_grad_hidden * grad_losses[:, None]).to(unscaled_grad_hidden.dtype)
    return grad_hidden, None, None, None, None, None


frozen_token_losses.register_fake(_empty_frozen_outputs)
frozen_token_losses.register_autograd(_frozen_backward, setup_context=_setup_frozen_context)


# The operator that the pass inserts, which calls one of the two above


@operators.define_composite(
    "linear_cross_entropy",
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, int vocab_size, int ignore_index,"
    " str reduction, ScalarType dtype) -> Tensor",
)
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocab_size: int,
    ignore_index: int,
    reduction: str,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the cross-entropy of the first `vocab_size` outputs of a linear layer.

    The layer's matmul runs in `dtype`.
    """
    # Append rows of zeros to the weight, up to the next multiple of VOCAB_ALIGNMENT.
    padding = -weight.shape[0] % VOCAB_ALIGNMENT
    weight = functional.pad(weight.to(dtype), (0, 0, 0, padding))
    if bias is not None:
        bias = functional.pad(bias.to(dtype), (0, padding))
    hidden = hidden.to(dtype).reshape(-1, hidden.shape[-1])
    is_trainable = weight.requires_grad or (bias is not None and bias.requires_grad)
    compute_losses = token_losses if is_trainable else frozen_token_losses
    losses, _ = compute_losses(hidden, weight, bias, targets, vocab_size, ignore_index)

    is_counted = targets != ignore_index
    is_valid = ~is_counted | ((targets >= 0) & (targets < vocab_size))
    torch_private.assert_on_device(is_valid.all(), "a target of cross_entropy is out of bounds")
    # If all targets are ignored, the mean divides by zero. This `where` keeps the resulting
    # infinity out of the gradients.
    losses = torch.where(is_counted, losses, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / is_counted.sum()
