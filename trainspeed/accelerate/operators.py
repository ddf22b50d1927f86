"""Helpers that name and register our custom operators."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Function = Callable[..., Any]


@functools.cache
def source_hash() -> str:
    """Returns a hash of all the source files of this package."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _overload_name() -> str:
    return f"v{source_hash()[:12]}"


def versioned_name(name: str) -> str:
    """Returns the full name for an operator whose Python code or gradient the compiler traces.

    PyTorch's compiler cache knows an operator only by its name. If that stayed the same after an
    upgrade of trainspeed, the cache would go on running the earlier version's code. Call such an
    operator through its Python object, because `torch.ops.trainspeed.NAME` leaves out the version.
    """
    return f"trainspeed::{name}.{_overload_name()}"


def define_composite(name: str, schema: str) -> Callable[[Function], Any]:
    """Returns a decorator that turns a differentiable function into an operator.

    Dynamo records a call of the operator as one node. AOTAutograd then traces through the function,
    so the operator gets a `versioned_name`.
    """

    def register(function: Function) -> Any:
        torch.library.define(versioned_name(name), schema)
        torch.library.impl(versioned_name(name), "CompositeImplicitAutograd", function)
        return getattr(getattr(torch.ops.trainspeed, name), _overload_name())

    return register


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
