"""A CUDA graph writes its results to the same memory at each replay. The script gets copies, which stay as they are."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# Each call that has not had its backward pass holds memory of its own.
MOST_OPEN_CALLS = 8


class _OpenCall:
    """It lives until its call's backward pass, or for as long as one could still come."""


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, call: _OpenCall) -> Tensor:
        ctx.call = call
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        OPEN_CALLS.discard(ctx.call)
        return gradient, None


# PyTorch keeps one pool of memory for the graphs of all models.
OPEN_CALLS: weakref.WeakSet[_OpenCall] = weakref.WeakSet()


def before_call() -> None:
    """Left to itself, PyTorch would take any backward pass for the end of a step, which in a GAN it is not."""
    if len(OPEN_CALLS) > MOST_OPEN_CALLS:
        raise RuntimeError("the script calls its model many times before a backward pass")
    if not OPEN_CALLS:
        torch.compiler.cudagraph_mark_step_begin()


def copied(result: Any) -> Any:
    OPEN_CALLS.add(call := _OpenCall())
    return tree_map_only(Tensor, lambda each: _Copy.apply(each, call), result)


def copy_gradients(weights: Iterable[Tensor]) -> None:
    """Of weights that had none before the backward pass. The others have been added to."""
    given: list[Any] = [weight for weight in weights if weight.grad is not None]
    for weight, copy in zip(given, torch._foreach_mul([each.grad for each in given], 1) if given else (), strict=True):
        weight.grad = copy
