"""Compiles inside the checkpoint of a transformers block that checkpoints its own `forward`.

Dynamo cannot trace a checkpoint whose function has a Python side effect, and would leave the whole
block uncompiled. So the checkpoint runs eagerly, and the function that it is given is compiled.
Side effects are then repeated in the backward pass, as they are without compiling.

Older versions of transformers checkpoint a block's `__call__`, which has the same result.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from trainspeed.accelerate import torch_private

# transformers keeps `torch.utils.checkpoint.checkpoint`, with its options, in this attribute.
CHECKPOINT_ATTRIBUTE = "_gradient_checkpointing_func"


def call_function(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the function that a block checkpoints. This is what gets compiled."""
    return function(*args, **kwargs)


def is_bound_to(function: Any, block: nn.Module | None) -> bool:
    """Returns whether the function is a `partial` whose only positional argument is the block."""
    return type(function) is partial and len(function.args) == 1 and function.args[0] is block


def _checkpoints_in_forward(block: nn.Module) -> bool:
    attributes = vars(block)
    if CHECKPOINT_ATTRIBUTE not in attributes or not attributes.get("gradient_checkpointing"):
        return False
    return block.training and torch.is_grad_enabled() and type(block).__call__ is nn.Module.__call__


def call_block(
    call_compiled_block: Callable[..., Any],
    call_compiled_function: Callable[..., Any],
    block: nn.Module,
    args: Any,
    kwargs: Any,
) -> Any:
    """Calls a block that is compiled either whole, or inside its own checkpoint if it has one."""
    if not _checkpoints_in_forward(block):
        return call_compiled_block(block, args, kwargs)
    checkpoint = vars(block)[CHECKPOINT_ATTRIBUTE]

    def checkpoint_compiled(function: Any, *inputs: Any, **options: Any) -> Any:
        # A block binds itself and its keyword arguments to its `forward`. Any other function, such
        # as a sublayer that the block checkpoints, stays uncompiled.
        if not is_bound_to(function, block):
            return checkpoint(function, *inputs, **options)

        def compiled(*inputs: Any, **keywords: Any) -> Any:
            all_keywords = function.keywords | keywords
            return call_compiled_function(function.func, (block, *inputs), all_keywords)

        # `watch --fast` unwraps this, to compile the function together with its checkpoint.
        compiled.__wrapped__ = function  # type: ignore[attr-defined]
        return checkpoint(compiled, *inputs, **options)

    vars(block)[CHECKPOINT_ATTRIBUTE] = checkpoint_compiled
    try:
        return torch_private.call_uncompiled(block, args, kwargs)
    finally:
        vars(block)[CHECKPOINT_ATTRIBUTE] = checkpoint
