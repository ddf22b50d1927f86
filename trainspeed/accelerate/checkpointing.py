"""Activation checkpointing: a repeated block keeps only its input, and runs again in the backward pass.

`checkpoint_blocks(model)` changes a model in place. Its `state_dict` stays as it was.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _has_layers(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())


def _kind(module: nn.Module) -> object:
    """Two plain Sequentials are of one kind only if they hold the same kinds of layer."""
    return tuple(map(type, module)) if type(module) is nn.Sequential else type(module)


def _is_stage(module: nn.Module) -> bool:
    """Whether it holds blocks, as an encoder or a ResNet's stage does, and so is not one itself."""
    if isinstance(module, CONTAINERS):
        return not isinstance(module, nn.Sequential) or any(map(_has_layers, module))
    for stack in (inner for inner in module.modules() if isinstance(inner, CONTAINERS)):
        kinds = [type(child) for child in stack.children() if _has_layers(child) and not isinstance(child, CONTAINERS)]
        if len(set(kinds)) < len(kinds):
            return True
    return False


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that have layers of their own, are no stage, and occur at least twice."""
    counts = Counter(map(_kind, model.modules()))

    def below(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if counts[_kind(child)] > 1 and _has_layers(child) and not _is_stage(child):
                yield child
            else:
                yield from below(child)

    return list(dict.fromkeys(below(model)))


@contextlib.contextmanager
def _spare_statistics(block: nn.Module) -> Iterator[None]:
    """The second pass updates copies of the running statistics, or each batch would count twice."""
    norms = [layer for layer in block.modules() if isinstance(layer, _NormBase)]
    kept = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in kept:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in kept:
            setattr(norm, name, buffer)


def _forward(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    run = partial(type(block).forward, block, **keywords)
    if not torch.is_grad_enabled():
        return run(*arguments)
    # DenseNet passes a list that it goes on to fill, and the second pass must see it as it was.
    arguments = tuple(list(each) if isinstance(each, list) else each for each in arguments)
    if torch.compiler.is_compiling():  # The compiler repeats no update by itself.
        return checkpoint(run, *arguments, use_reentrant=False)
    return checkpoint(
        run, *arguments, use_reentrant=False, context_fn=lambda: (contextlib.nullcontext(), _spare_statistics(block))
    )


def checkpoint_blocks(model: nn.Module) -> nn.Module:
    for block in repeated_blocks(model):
        block.forward = partial(_forward, block)
    return model
