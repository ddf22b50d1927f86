"""A Triton kernel that runs an elementwise program on wide tensors and low-rank matmuls.

The program is a compile-time constant, so Triton generates a specialized kernel for each one.
"""

# Triton does not support `(*items, item)`, so tuples are extended with `+`.
# ruff: noqa: RUF005

import ast
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainspeed.accelerate.passes import fast_math

BLOCK_ROWS = 16
BLOCK_COLUMNS = 128
# A program computes this many blocks of consecutive rows, and prefetches each block's inputs.
BLOCKS_PER_PROGRAM = 8
NUM_STAGES = 2
NUM_WARPS = 4
# A GPU may have only 99 KiB of shared memory, and the kernel needs some of it for its results.
MAX_STAGED_BYTES = 80 * 1024
# `tl.dot` needs at least this size in each dimension.
MIN_DOT_SIZE = 16


@triton.jit
def _apply_op(NAME: tl.constexpr, first, second):
    """Returns the result of one instruction. A unary operation ignores `second`."""
    if NAME == "add":
        result = first + second
    elif NAME == "sub":
        result = first - second
    elif NAME == "mul":
        result = first * second
    elif NAME == "div":
        result = first / second
    elif NAME == "reciprocal":
        result = 1 / first
    elif NAME == "neg":
        result = -first
    elif NAME == "exp":
        result = fast_math.exp(first)
    elif NAME == "erf":
        result = tl.erf(first)
    elif NAME == "sigmoid":
        result = fast_math.sigmoid(first)
    else:
        # This is tanh. Its formula loses precision near 0, so a Taylor series is used there.
        formula = 1 - 2 * fast_math.sigmoid(-2 * first)
        result = tl.where(tl.abs(first) < 0.05, first - first * first * first / 3, formula)
    return result


@triton.jit
def _load_block(matrix, row, column, shape, strides):
    """Returns a block of a matrix, with zeros where the block extends beyond it."""
    mask = (row < shape[0]) & (column < shape[1])
    return tl.load(matrix + row * strides[0] + column * strides[1], mask, 0.0)


@triton.jit
def _activate(
    tensors,
    lefts,
    rights,
    ranks,
    left_strides,
    right_strides,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUTS: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    CONSTANTS: tl.constexpr,
    OP_NAMES: tl.constexpr,
    FIRST_OPERANDS: tl.constexpr,
    SECOND_OPERANDS: tl.constexpr,
    OUTPUT_SLOTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Computes BLOCKS blocks of the outputs of `activate`."""
    PROGRAMS_PER_ROW: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    first_block = tl.program_id(0) // PROGRAMS_PER_ROW * BLOCKS
    first_column = tl.program_id(0) % PROGRAMS_PER_ROW * BLOCK_COLUMNS
    column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
    k = tl.arange(0, PADDED_RANK)
    right_blocks = ()
    for i in tl.static_range(len(rights)):
        right = _load_block(rights[i], k[:, None], column, (ranks[i], WIDTH), right_strides[i])
        right_blocks = right_blocks + (right,)

    for block in tl.range(BLOCKS, num_stages=STAGES):
        row = (first_block + block) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets = row.to(tl.int64) * WIDTH + column
        mask = (row < HEIGHT) & (column < WIDTH)

        slots = ()
        for i in tl.static_range(len(tensors)):
            if LAYOUTS[i] == "per row":
                value = tl.load(tensors[i] + row, row < HEIGHT)
            elif LAYOUTS[i] == "per column":
                value = tl.load(tensors[i] + column, column < WIDTH)
            else:
                value = tl.load(tensors[i] + offsets, mask)
            slots = slots + (value.to(tl.float32),)
        for i in tl.static_range(len(lefts)):
            left = _load_block(lefts[i], row, k[None, :], (HEIGHT, ranks[i]), left_strides[i])
            slots = slots + (tl.dot(left, right_blocks[i]),)
        for i in tl.static_range(len(CONSTANTS)):
            slots = slots + (tl.full((BLOCK_ROWS, BLOCK_COLUMNS), CONSTANTS[i], tl.float32),)
        for i in tl.static_range(len(OP_NAMES)):
            result = _apply_op(
                tl.constexpr(OP_NAMES[i]), slots[FIRST_OPERANDS[i]], slots[SECOND_OPERANDS[i]]
            )
            slots = slots + (result,)

        for i in tl.static_range(len(OUTPUT_SLOTS)):
            tl.store(tensors[i] + offsets, slots[OUTPUT_SLOTS[i]], mask)


_parse_program = functools.cache(ast.literal_eval)


def _layout(tensor: Tensor, height: int, width: int) -> str:
    if tensor.numel() == height * width:
        return "full"
    return "per column" if tensor.dim() == 1 else "per row"


def _num_stages(
    tensors: tuple[Tensor, ...], layouts: tuple[str, ...], rights: list[Tensor], padded_rank: int
) -> int:
    """Returns NUM_STAGES, or 1 if the blocks that are prefetched may not fit in shared memory."""
    rank_bytes = sum(padded_rank * right.element_size() for right in rights)
    element_bytes = sum(
        tensor.element_size()
        for tensor, layout in zip(tensors, layouts, strict=True)
        if layout == "full"
    )
    stage_bytes = BLOCK_ROWS * (BLOCK_COLUMNS * element_bytes + rank_bytes)
    total_bytes = NUM_STAGES * stage_bytes + BLOCK_COLUMNS * rank_bytes
    return NUM_STAGES if total_bytes <= MAX_STAGED_BYTES else 1


@torch.library.custom_op("trainspeed::activate", mutates_args=["written"])
def activate(
    written: list[Tensor],
    read: list[Tensor],
    lefts: list[Tensor],
    rights: list[Tensor],
    program: str,
) -> None:
    """Runs an elementwise program on contiguous tensors, and overwrites `written` with its outputs.

    The program keeps its values in numbered slots: the tensors of `written`, those of `read`, each
    `lefts[i] @ rights[i]`, the constants, and then the result of each operation. A tensor of `read`
    may also be a vector with a value for each column, or a column with a value for each row.

    `program` is the `repr` of five tuples: the constants, the names of the operations, and the
    slots of their first operands, of their second operands, and of the outputs.
    """
    constants, op_names, first_operands, second_operands, output_slots = _parse_program(program)
    height, width = written[0].shape
    tensors = (*written, *read)
    layouts = tuple(_layout(tensor, height, width) for tensor in tensors)
    ranks = tuple(len(right) for right in rights)
    padded_rank = triton.next_power_of_2(max([MIN_DOT_SIZE, *ranks]))
    rows_per_program = BLOCKS_PER_PROGRAM * BLOCK_ROWS
    grid = (triton.cdiv(height, rows_per_program) * triton.cdiv(width, BLOCK_COLUMNS),)
    with torch.cuda.device_of(written[0]):
        _activate[grid](
            tensors,
            tuple(lefts),
            tuple(rights),
            ranks,
            tuple(left.stride() for left in lefts),
            tuple(right.stride() for right in rights),
            HEIGHT=height,
            WIDTH=width,
            LAYOUTS=layouts,
            PADDED_RANK=padded_rank,
            CONSTANTS=constants,
            OP_NAMES=op_names,
            FIRST_OPERANDS=first_operands,
            SECOND_OPERANDS=second_operands,
            OUTPUT_SLOTS=output_slots,
            BLOCK_ROWS=BLOCK_ROWS,
            BLOCK_COLUMNS=BLOCK_COLUMNS,
            BLOCKS=BLOCKS_PER_PROGRAM,
            STAGES=_num_stages(tensors, layouts, rights, padded_rank),
            num_warps=NUM_WARPS,
            enable_fp_fusion=True,
        )
