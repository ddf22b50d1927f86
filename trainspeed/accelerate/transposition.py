"""A Triton kernel that transposes a matrix of bytes, about as fast as the GPU can copy it.

PyTorch's eager kernel takes ten times as long, and Inductor's takes 1.5 times as long.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_ROWS = 64
BLOCK_COLUMNS = 128
NUM_WARPS = 4


@triton.jit
def _transpose(source, result, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < height) & (column < width)
    tl.store(result + column * height + row, tl.load(source + row * width + column, mask), mask)


def transposed(matrix: Tensor) -> Tensor:
    """Returns `matrix.T.contiguous()`."""
    height, width = matrix.shape
    result = matrix.new_empty((width, height))
    grid = (triton.cdiv(height, BLOCK_ROWS), triton.cdiv(width, BLOCK_COLUMNS))
    with torch.cuda.device_of(matrix):
        _transpose[grid](
            matrix.contiguous(),
            result,
            height,
            width,
            ROWS=BLOCK_ROWS,
            COLUMNS=BLOCK_COLUMNS,
            num_warps=NUM_WARPS,
            enable_fp_fusion=True,
        )
    return result
