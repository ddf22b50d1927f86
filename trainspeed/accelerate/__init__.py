"""Speeds up a PyTorch model without changing what it computes or its `state_dict`.

The benchmark uses this package for --fast and --rewrite, and users can apply it to their own
models. The package itself is callable: `model = trainspeed.accelerate(model)`. Importing it does
not import torch. Start with `rewrite.py`, which defines a rewrite and lists all of them.
"""

from __future__ import annotations

import sys
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any


def __getattr__(name: str) -> ModuleType:
    """Imports the modules for fp8 on first use, because they import torch."""
    if name in ("float8", "float8_weights"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _require_module(model: Any, function_name: str) -> None:
    if not hasattr(model, "modules"):
        raise TypeError(f"{function_name}() takes an nn.Module, not {type(model).__name__}")


def compiler_options(model: Any) -> dict[str, Any]:
    """Returns the `options` to pass to `torch.compile` for an accelerated model.

    The options depend on the device, so move the model to its device first.
    """
    from trainspeed.accelerate import compiler

    _require_module(model, "compiler_options")
    return compiler.options(model)


def compile_blocks(model: Any, *, dynamic: bool = False) -> Any:
    """Compiles each kind of repeated block once, and returns the same model.

    Use this instead of `torch.compile` for a deep model. Pass `dynamic=True` if the shapes of the
    model's inputs vary.
    """
    from trainspeed.accelerate import compiled_blocks

    _require_module(model, "compile_blocks")
    if not compiled_blocks.repeated_blocks(model):
        warnings.warn(
            "compile_blocks() found no repeated block in this model. Use torch.compile instead.",
            stacklevel=2,
        )
    return compiled_blocks.install(model, dynamic)


def explain(model: Any) -> str:
    """Returns a few lines that say which layers are rewritten, which are not, and why not."""
    from trainspeed.accelerate import explanation

    _require_module(model, "explain")
    return "\n".join(explanation.describe_model(model))


class _CallableModule(ModuleType):
    """The class of this package, which makes `trainspeed.accelerate(model)` work."""

    def __call__(self, model: Any, *, checkpointing: bool = False) -> Any:
        """Applies the layer rewrites of --fast to the model in place, and returns the model.

        The speedup comes when the model is then compiled with `torch.compile`.
        """
        from trainspeed.accelerate import rewrite

        _require_module(model, "accelerate")
        requested = [rewrite.REWRITES["checkpointing"]] if checkpointing else []
        if checkpointing and not rewrite.candidates(model, requested):
            warnings.warn(
                "accelerate() found no repeated block that it can checkpoint in this model, so"
                " checkpointing will save no memory.",
                stacklevel=2,
            )
        return rewrite.install(model, [*requested, *rewrite.DEFAULT_REWRITES])


sys.modules[__name__].__class__ = _CallableModule
