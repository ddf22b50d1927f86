"""Compiles a model without changing it for the script.

The compiled calls and rewritten layers are attached only during a forward or backward pass. Between
passes the model holds nothing of trainspeed's, so the script can copy and save it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from trainspeed.accelerate import compiled_blocks, compiler, rewrite, torch_private
from trainspeed.features.watch.worker.fast import compiled_checkpoints
from trainspeed.features.watch.worker.fast.backend_flags import overridden
from trainspeed.features.watch.worker.fast.compile_backend import Backend

# A repeated block, such as a transformer block, that needs more graphs than this differs too much
# from call to call to be compiled. Reentrant checkpointing needs each graph twice, with and without
# gradients.
MAX_GRAPHS_PER_BLOCK = 8
# This value stands for an attribute that a layer does not have.
_ABSENT = object()


class _LayerPatch(NamedTuple):
    """The attributes that compiling or rewriting sets on one layer, with their original values."""

    layer: weakref.ref[nn.Module]
    replacements: dict[str, Any]
    originals: dict[str, Any]


class CompiledModel:
    """A model that is compiled either whole or block by block.

    `call` must run inside `installed()`. So must the backward pass, because checkpointed blocks run
    again during it.
    """

    def __init__(
        self,
        model: nn.Module,
        changes: frozenset[str],
        by_block: bool,
        is_dynamic: bool,
        fills_cache: bool,
        backend: Backend,
    ) -> None:
        self.backend = backend
        self._by_block = by_block
        options = compiler.options(model) if "rewrite" in changes else {}
        if "cuda_graph" in changes:
            options["triton.cudagraphs"] = True
        # With None, the compiler lets a size vary once it has seen that size change.
        dynamic = True if is_dynamic else None

        # Rewriting and compiling set attributes on the layers. Those attributes are taken off again
        # below, and kept as patches that `installed` applies for one pass at a time.
        attributes_before = {layer: dict(vars(layer)) for layer in model.modules()}
        try:
            if "rewrite" in changes:
                rewrite.install(model, rewrite.DEFAULT_REWRITES)
            if by_block:
                block_calls = compiled_blocks.build_compiled_calls(
                    model, dynamic, options.copy, backend, fills_cache
                )
                for layer, call in block_calls.items():
                    setattr(layer, torch_private.COMPILED_CALL, call)
                compiled_checkpoints.install(block_calls, dynamic, options, backend)
        finally:
            self._patches = _extract_patches(attributes_before)

        # By block, the model itself runs uncompiled, and calls its compiled blocks.
        self.call: Callable[..., Any] = torch_private.call_uncompiled
        if not by_block:
            self.call = compiled_blocks.compile_separately(
                self.call, dynamic, options.copy, backend
            )

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Patches the model's layers and configures Dynamo, for the duration of one pass."""
        from torch._dynamo import config

        with contextlib.ExitStack() as stack:
            stack.enter_context(overridden(self.backend, "is_in_pass", True))
            stack.enter_context(overridden(config, "fail_on_recompile_limit_hit", True))
            # DDP would split the graph into parts that `compile_backend` cannot compile.
            stack.enter_context(overridden(config, "optimize_ddp", False))
            if self._by_block:
                stack.enter_context(overridden(config, "recompile_limit", MAX_GRAPHS_PER_BLOCK))
            for patch in self._patches:
                layer = patch.layer()
                # The script may have replaced or patched the layer since it was compiled.
                if layer is not None and _has_attributes(layer, patch.originals):
                    vars(layer).update(patch.replacements)
                    stack.callback(_set_attributes, layer, patch.originals)
            yield


def _extract_patches(attributes_before: dict[nn.Module, dict[str, Any]]) -> list[_LayerPatch]:
    """Restores the layers' earlier attributes, and returns what had been set on them since."""
    patches = []
    for layer, before in attributes_before.items():
        replacements = {
            name: value
            for name, value in vars(layer).items()
            if before.get(name, _ABSENT) is not value
        }
        if replacements:
            originals = {name: before.get(name, _ABSENT) for name in replacements}
            patches.append(_LayerPatch(weakref.ref(layer), replacements, originals))
            _set_attributes(layer, originals)
    return patches


def _has_attributes(layer: nn.Module, attributes: dict[str, Any]) -> bool:
    return all(vars(layer).get(name, _ABSENT) is value for name, value in attributes.items())


def _set_attributes(layer: nn.Module, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if value is _ABSENT:
            vars(layer).pop(name, None)
        else:
            vars(layer)[name] = value
