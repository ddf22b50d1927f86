"""A Triton kernel that dequantizes bitsandbytes' 4-bit weights.

With double quantization, in which the scales are quantized too, bitsandbytes needs three kernels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainspeed.accelerate import operators

# The kernel reads the packed weights as 32-bit words.
WEIGHTS_PER_WORD = 8
WORDS_PER_PROGRAM = 512
NUM_WARPS = 4
# These operator arguments describe a quantized weight. `unpack` explains them.
QUANTIZED_WEIGHT_SCHEMA = (
    "Tensor packed, Tensor codebook, Tensor scales, Tensor? scale_codebook, Tensor? scale_scales,"
    " Tensor? scale_offset, int[] sizes"
)


@triton.jit
def _unpack(
    packed,
    codebook,
    scales,
    scale_codebook,
    scale_scales,
    scale_offset,
    weights,
    num_words,
    BLOCK_SIZE: tl.constexpr,
    SCALE_BLOCK_SIZE: tl.constexpr,
    WORDS: tl.constexpr,
):
    """Dequantizes WORDS words of 8 weights each."""
    words = packed.to(tl.pointer_type(tl.int32))
    word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)[:, None]
    position = tl.arange(0, 8)[None, :]
    mask = word < num_words
    block = word // (BLOCK_SIZE // 8)
    scale = tl.load(scales + block, mask, 0)
    if SCALE_BLOCK_SIZE:
        # With double quantization, the loaded scale is an 8-bit code that must be decoded first.
        scale = tl.load(scale_codebook + scale.to(tl.int32))
        scale = scale * tl.load(scale_scales + block // SCALE_BLOCK_SIZE, mask)
        scale = scale + tl.load(scale_offset)
    # Shifting and masking extracts each weight's 4-bit code from its word. The first weight of each
    # byte is in the upper four bits, so `position ^ 1` swaps each pair of positions.
    codes = (tl.load(words + word, mask, 0) >> (4 * (position ^ 1))) & 15
    tl.store(weights + word.to(tl.int64) * 8 + position, tl.load(codebook + codes) * scale, mask)


def _empty_weights(like: Tensor, *quantized_weight: Any) -> Tensor:
    *_, sizes = quantized_weight
    return like.new_empty(sizes[:2])


@operators.define("unpack", f"(Tensor like, {QUANTIZED_WEIGHT_SCHEMA}) -> Tensor", _empty_weights)
def unpack(
    like: Tensor,
    packed: Tensor,
    codebook: Tensor,
    scales: Tensor,
    scale_codebook: Tensor | None,
    scale_scales: Tensor | None,
    scale_offset: Tensor | None,
    sizes: list[int],
) -> Tensor:
    """Returns the dequantized weight matrix.

    Args:
        like: The matmul's other operand, whose dtype the result gets. Because of this argument,
            the compiler dequantizes again for each matmul instead of keeping the result.
        packed: The 4-bit codes.
        codebook: The 16 values that a weight can have before it is scaled.
        scales: One scale per block of weights. With double quantization, these are 8-bit codes.
        scale_codebook: With double quantization, the 256 values that a scale's code stands for.
        scale_scales: With double quantization, one scale per block of scales.
        scale_offset: With double quantization, the number that is added to every scale.
        sizes: The output features, the input features, the block size of the weights, and the
            block size of the scales, which is 0 without double quantization.
    """
    out_features, in_features, block_size, scale_block_size = sizes
    weights = like.new_empty((out_features, in_features))
    num_words = out_features * in_features // WEIGHTS_PER_WORD
    grid = (triton.cdiv(num_words, WORDS_PER_PROGRAM),)
    with torch.cuda.device_of(weights):
        _unpack[grid](
            packed,
            codebook,
            scales,
            scale_codebook,
            scale_scales,
            scale_offset,
            weights,
            num_words,
            BLOCK_SIZE=block_size,
            SCALE_BLOCK_SIZE=scale_block_size,
            WORDS=WORDS_PER_PROGRAM,
            num_warps=NUM_WARPS,
            # Without fused multiply-adds, the result is bit-identical to that of bitsandbytes.
            enable_fp_fusion=False,
        )
    return weights
