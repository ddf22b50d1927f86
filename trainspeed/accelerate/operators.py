"""Defines custom operators that cost the CPU little to call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def define(name: str, schema: str, fake: Function) -> Callable[[Function], Any]:
    """Returns a decorator that turns a function into the operator `trainspeed::name`.

    The operator must not modify its arguments, and has no gradient. `fake` returns empty tensors
    like its results. `torch.library.custom_op` would add an autograd layer in Python, which
    more than doubles the cost of a call. A fine-tune makes a thousand such calls in a step.
    """

    def register(function: Function) -> Any:
        full_name = f"trainspeed::{name}"
        torch.library.define(full_name, schema)
        torch.library.register_kernel(full_name, None, function)
        torch.library.register_fake(full_name, fake)
        return getattr(torch.ops.trainspeed, name).default

    return register
