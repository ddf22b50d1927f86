"""Compiles a transformers block together with its checkpoint, where that gives the same result.

An eager checkpoint calls the compiled block twice, and passes each saved tensor through Python
hooks. That costs the CPU about as much as launching the block's kernels, and a LoRA fine-tune is
often limited by the CPU. In a compiled checkpoint, the backward graph recomputes the block itself.

Dynamo refuses a checkpoint whose function has a Python side effect or a graph break. Such a block
keeps the script's own checkpoint, and is compiled inside it.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainspeed.accelerate import compiled_blocks, torch_private
from trainspeed.accelerate.compiled_blocks.own_checkpoints import CHECKPOINT_ATTRIBUTE, is_bound_to


def _call_in_checkpoint(forward: Any, block: nn.Module, args: Any, kwargs: Any) -> Any:
    """Checkpoints the block's `forward`, or its whole call if `forward` is None."""

    def run() -> Any:
        if forward is None:
            return torch_private.call_uncompiled(block, args, kwargs)
        return forward(block, *args, **kwargs)

    return checkpoint(run, use_reentrant=False)


class _CompiledCheckpoint:
    """The compiled checkpoint that all blocks with one class and one set of shapes share."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        self._compiled = compiled
        self._has_failed = False

    def checkpoint(
        self,
        get_block: Callable[[], nn.Module | None],
        original: Callable[..., Any],
        function: Any,
        /,
        *args: Any,
        **options: Any,
    ) -> Any:
        """Stands in for `original`, the block's own checkpoint function."""
        from torch._dynamo.exc import TorchDynamoException

        block = get_block()
        call = inspect.unwrap(function)
        if self._has_failed or options or type(call) is not partial or not torch.is_grad_enabled():
            return original(function, *args, **options)
        # Depending on its version, transformers checkpoints a block's `forward` or its `__call__`.
        if is_bound_to(call, block):
            forward = call.func
        elif not call.args and call.func == nn.Module.__call__.__get__(block):
            forward = None
        else:
            return original(function, *args)
        try:
            return self._compiled(forward, block, args, call.keywords)
        except TorchDynamoException:
            # Tracing or compiling has failed, so none of the block has run.
            self._has_failed = True
        return original(function, *args)


def _has_plain_checkpoint(block: nn.Module) -> bool:
    function = vars(block).get(CHECKPOINT_ATTRIBUTE)
    if type(function) is not partial or function.func is not checkpoint or function.args:
        return False
    # An eager checkpoint would update a buffer twice in each step.
    has_buffers = next(block.buffers(), None) is not None
    return function.keywords == {"use_reentrant": False} and not has_buffers


def install(
    blocks: Iterable[nn.Module], dynamic: bool | None, options: dict[str, Any], backend: Any
) -> None:
    """Replaces the checkpoint function of those blocks that have a plain, non-reentrant one."""
    if torch.__version__ < "2.11":
        return
    by_signature = {}
    for block in filter(_has_plain_checkpoint, blocks):
        signature = compiled_blocks.block_signature(block)
        if signature not in by_signature:
            compiled = compiled_blocks.compile_separately(
                _call_in_checkpoint, dynamic, options.copy, backend, fullgraph=True
            )
            by_signature[signature] = _CompiledCheckpoint(compiled)
        original = vars(block)[CHECKPOINT_ATTRIBUTE]
        replacement = partial(by_signature[signature].checkpoint, weakref.ref(block), original)
        vars(block)[CHECKPOINT_ATTRIBUTE] = replacement
