"""Applies a recipe's switches to a model, and finds out which of them would change it.

Every import of `trainspeed.accelerate` is inside a function, so that a run which asks for no
acceleration never loads that package.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainspeed.core.plan import CompiledForm, Recipe, is_compiled_by_block

# The channels-last memory format of an image batch and of a volume batch, by number of dimensions.
_CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def import_accelerate() -> None:
    """Imports the parts of `trainspeed.accelerate` that the functions here use.

    Call this before a model file runs, so that the import is not affected by the file's global
    settings or by a dispatch mode.
    """
    for name in ("checkpointing", "compiled_blocks", "compiler", "conditions", "explanation"):
        importlib.import_module(f"trainspeed.accelerate.{name}")


def channels_last(tensor: Tensor) -> Tensor:
    """Returns a 4D or 5D tensor in channels-last format, and any other tensor unchanged."""
    memory_format = _CHANNELS_LAST_FORMATS.get(tensor.dim())
    if memory_format is None:
        return tensor
    return tensor.to(memory_format=memory_format)  # type: ignore[call-overload]


def _convert_weights_to_channels_last(model: nn.Module) -> None:
    # `model.to` takes a single memory format, so it fails on a model with 4D and 5D weights.
    model._apply(channels_last)


def _install_rewrites(model: nn.Module) -> None:
    from trainspeed.accelerate import rewrite

    rewrite.install(model, rewrite.DEFAULT_REWRITES)


def _can_rewrite(model: nn.Module) -> bool:
    from trainspeed.accelerate import compiler, rewrite

    has_layer_to_rewrite = bool(rewrite.candidates(model, rewrite.DEFAULT_REWRITES))
    return has_layer_to_rewrite or compiler.has_work_for_passes(model)


def _install_checkpointing(model: nn.Module) -> None:
    from trainspeed.accelerate import rewrite

    rewrite.install(model, [rewrite.REWRITES["checkpointing"]])


def _can_checkpoint(model: nn.Module) -> bool:
    from trainspeed.accelerate import rewrite

    return bool(rewrite.candidates(model, [rewrite.REWRITES["checkpointing"]]))


class ModelChange(NamedTuple):
    """How one switch changes a model before its first step."""

    apply: Callable[[nn.Module], object]
    # Returns whether `apply` would change the model. It is None unless the switch's row in
    # core/switches.py sets `needs_in_model`.
    has_effect: Callable[[nn.Module], bool] | None = None


# The switches that change the model, in the order in which they are applied.
MODEL_CHANGES = {
    "rewrite": ModelChange(_install_rewrites, _can_rewrite),
    "channels_last": ModelChange(_convert_weights_to_channels_last),
    "checkpointing": ModelChange(_install_checkpointing, _can_checkpoint),
}


def idle_switches(model: nn.Module) -> frozenset[str]:
    """Returns the names of the switches that would find nothing to change in the model."""
    return frozenset(
        name
        for name, change in MODEL_CHANGES.items()
        if change.has_effect and not change.has_effect(model)
    )


def compiled_form(model: nn.Module) -> CompiledForm:
    """Returns how the model is compiled once it is rewritten: as a whole, or block by block."""
    from trainspeed.accelerate import compiled_blocks, conditions

    if not compiled_blocks.suits(model):
        return "whole"
    # During a CUDA graph's capture, transformers passes its blocks a mask that they do not get
    # otherwise, so they would be compiled again.
    if conditions.find_layers_by_class(model, ["transformers.modeling_utils.PreTrainedModel"]):
        return "blocks, if no graph"
    return "blocks"


def compiles_by_block(model: nn.Module, recipe: Recipe) -> bool:
    """Returns whether the recipe compiles each kind of repeated block, and not the whole model."""
    if not (recipe.has("compile") and recipe.has("rewrite")):
        return False
    return is_compiled_by_block(compiled_form(model), recipe.has("cuda_graph"))


def uses_accelerate(recipe: Recipe) -> bool:
    """Returns whether the recipe asks for anything that `trainspeed.accelerate` provides."""
    return recipe.has("rewrite") or recipe.has("checkpointing") or recipe.precision_spec.float8


def explain_rewrites(model: nn.Module, recipe: Recipe) -> list[str]:
    """Returns the lines of `accelerate.explain` for the rewrites that the recipe asks for."""
    if not uses_accelerate(recipe):
        return []
    from trainspeed.accelerate import explanation, rewrite

    rewrites = []
    if recipe.has("checkpointing"):
        rewrites.append(rewrite.REWRITES["checkpointing"])
    if recipe.precision_spec.float8:
        rewrites.append(rewrite.REWRITES["float8"])
    if recipe.has("rewrite"):
        rewrites += rewrite.DEFAULT_REWRITES
    lines = explanation.describe_layers(model, rewrites)
    if compiles_by_block(model, recipe):
        lines.append("compiled each kind of block once")
    if recipe.has("rewrite") and recipe.has("compile"):
        lines += explanation.describe_passes(model)
    return lines
