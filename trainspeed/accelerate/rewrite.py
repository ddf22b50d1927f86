"""Defines what a rewrite is, lists all rewrites, and installs them in a model.

A rewrite replaces part of a model with a faster form of the same computation. It applies only to
cases that it knows to be safe. Everything else runs the original code.

Each row of the table below names a module of this package. There are two kinds.

A layer rewrite replaces a layer's `forward`. Its module defines four functions:

    layers(model)
        Returns the layers that the rewrite is meant for, including those that it cannot handle.
    obstacle(layer)
        Returns the reason why the rewrite cannot handle this layer, or None if it can. This is
        checked again on every call of the layer.
    accepts(layer, args, kwargs)
        Returns whether the rewrite can handle a call with these arguments.
    forward(layer, original_forward, args, kwargs)
        Returns the same result as `original_forward(*args, **kwargs)`.

If the rewrite can find out only during a call that it does not apply, the module also defines
`why_last_call_was_skipped(layer)`, which returns the reason for `explain` to print.

A compiler pass transforms the FX graphs of `torch.compile`. Its module defines `apply(graph)`,
which must verify all of its conditions before it changes a node. It may also define:

    suits(model)
        Returns whether the pass is worth running on this model.
    options(model)
        Returns additional Inductor options.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from torch import nn

from trainspeed.accelerate import forward, torch_private
from trainspeed.accelerate.torch_private import (
    AFTER_AUTOGRAD,
    BEFORE_AUTOGRAD,
    BEFORE_KERNELS,
    BEFORE_PARTITION,
)

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Rewrite:
    """A row of the table of rewrites."""

    # The name of the module that implements the rewrite.
    name: str
    # The stage of compilation at which a pass runs, or None for a layer rewrite.
    stage: str | None = None
    # The private PyTorch features that the rewrite needs, as keys of `torch_private.CHECKS`.
    needs: tuple[str, ...] = ()
    # If the rewrite handles only some calls, `explain` prints this description of them.
    supported_calls: str | None = None
    # True if the layer rewrite acts only where `conditions.can_run_kernels` holds.
    needs_gpu: bool = False
    # True if the rewrite calls the layer's existing forward instead of replacing it. That forward
    # may then come from a subclass, or have been set on the instance.
    wraps_forward: bool = False
    # True if the rewrite is applied only when the user asks for it.
    opt_in: bool = False

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    @property
    def module_name(self) -> str:
        if self.stage:
            return f"trainspeed.accelerate.passes.{self.name}"
        # Users import the opt-in rewrites themselves, so those are at the top of the package.
        if self.opt_in:
            return f"trainspeed.accelerate.{self.name}"
        return f"trainspeed.accelerate.layers.{self.name}"

    def load(self) -> Any:
        """Returns the module that implements the rewrite, or None if it is unavailable."""
        return _try_to_load(self).module

    def why_unavailable(self) -> str | None:
        """Returns why the rewrite cannot be used with the installed libraries, or None."""
        return _try_to_load(self).error

    def __reduce__(self) -> Any:
        """Pickles only the name, so a saved model gets the row of the version that loads it."""
        return named, (self.name,)


_UNDER_AUTOCAST_ON_AMPERE = "under autocast, on an NVIDIA GPU (Ampere or newer)"
# A layer gets the first rewrite that can handle it, and the passes of a stage run in this order.
# The names are a stored format: models that users have saved with `torch.save` contain them.
_TABLE = (
    Rewrite(
        "checkpointing",
        needs=("versions", "parametrisations"),
        wraps_forward=True,
        opt_in=True,
    ),
    Rewrite("float8", opt_in=True),
    Rewrite("stem"),
    Rewrite(
        "pooling", supported_calls="in training, on an NVIDIA GPU (Ampere or newer)", needs_gpu=True
    ),
    Rewrite("depthwise", supported_calls=_UNDER_AUTOCAST_ON_AMPERE, needs_gpu=True),
    Rewrite("groups", supported_calls=_UNDER_AUTOCAST_ON_AMPERE, needs_gpu=True),
    Rewrite("self_attention", supported_calls="with no mask and need_weights=False"),
    Rewrite("window_attention", supported_calls=_UNDER_AUTOCAST_ON_AMPERE, needs_gpu=True),
    Rewrite(
        "four_bit",
        supported_calls="with gradients enabled, on an NVIDIA GPU (Ampere or newer)",
        needs_gpu=True,
    ),
    Rewrite("vocabulary"),
    Rewrite("default_loss", wraps_forward=True),
    Rewrite("causal_attention", BEFORE_AUTOGRAD, needs=("real tensors",)),
    Rewrite("attention_lengths", BEFORE_AUTOGRAD),
    Rewrite("fused_loss", BEFORE_AUTOGRAD, needs=("assertions",)),
    Rewrite("fused_gelu", BEFORE_AUTOGRAD),
    Rewrite("fused_batch_norm", BEFORE_AUTOGRAD),
    Rewrite("relu_gradient", BEFORE_AUTOGRAD),
    Rewrite("adapters", BEFORE_AUTOGRAD),
    Rewrite("recomputed_functions", AFTER_AUTOGRAD),
    Rewrite("summed_products", BEFORE_PARTITION),
    Rewrite("kept_results", BEFORE_PARTITION),
    Rewrite("adapted_activations", BEFORE_KERNELS, needs=("operators in place",)),
    Rewrite("tied_embedding", BEFORE_KERNELS),
    Rewrite("fp32_gradients", BEFORE_KERNELS),
    Rewrite("stored_results", BEFORE_KERNELS, needs=("storing rules",)),
    Rewrite("kernel_names", BEFORE_KERNELS),
)
REWRITES = {rewrite.name: rewrite for rewrite in _TABLE}
PASSES = [rewrite for rewrite in _TABLE if rewrite.stage]
LAYER_REWRITES = [rewrite for rewrite in _TABLE if not rewrite.stage]
# The layer rewrites that `accelerate(model)` applies by default.
DEFAULT_REWRITES = [rewrite for rewrite in LAYER_REWRITES if not rewrite.opt_in]
# Saved models may still name these layer rewrites. Such a layer runs its original code.
DELETED_REWRITES = ("class_token",)


def named(name: str) -> Rewrite | None:
    """Returns the rewrite with this name, or None if it has been deleted.

    Saved models refer to this function, so its name and module are a stored format.
    """
    return None if name in DELETED_REWRITES else REWRITES[name]


class _LoadResult(NamedTuple):
    """A rewrite's module, or the reason why it could not be loaded."""

    module: Any = None
    error: str | None = None


@functools.cache
def _try_to_load(rewrite: Rewrite) -> _LoadResult:
    """Imports a rewrite's module, provided that PyTorch has the private features that it needs."""
    # These are keys of `torch_private.CHECKS`, which every rewrite of that kind needs.
    checks = ["passes"] if rewrite.stage else ["hooks", "transforms", "replicas"]
    if not rewrite.opt_in:
        # The default rewrites are faster only under torch.compile.
        checks.append("compiler")
    if missing := torch_private.first_failed_check([*checks, *rewrite.needs]):
        return _LoadResult(
            error=f"this PyTorch version lacks the expected internal API for {missing}"
        )
    try:
        return _LoadResult(module=import_module(rewrite.module_name))
    except Exception as error:  # Triton or another library is missing or has changed.
        first_line = str(error).partition("\n")[0]
        return _LoadResult(error=first_line)


def installed_in(layer: nn.Module) -> Rewrite | None:
    """Returns the rewrite that is installed in this layer, if there is one."""
    installed_forward = vars(layer).get(forward.FORWARD_ATTRIBUTE)
    return installed_forward.rewrite if installed_forward else None


def obstacle(rewrite: Rewrite, layer: nn.Module) -> str | None:
    """Returns why the rewrite cannot handle this layer, or None. The rewrite must be available."""
    if rewrite.wraps_forward or installed_in(layer) is rewrite or forward.runs_class_forward(layer):
        return rewrite.load().obstacle(layer)
    return "has its forward method overridden on the instance"


def _target_layers(model: nn.Module, rewrite: Rewrite) -> list[nn.Module]:
    """Returns the layers that a rewrite is meant for, or none if the rewrite is unavailable."""
    module = rewrite.load()
    return module.layers(model) if module else []


def candidates(model: nn.Module, rewrites: Iterable[Rewrite]) -> list[nn.Module]:
    """Returns the layers that these rewrites would change."""
    layers = []
    for rewrite in rewrites:
        for layer in _target_layers(model, rewrite):
            if not obstacle(rewrite, layer):
                layers.append(layer)
    return layers


def install(model: Model, rewrites: Iterable[Rewrite]) -> Model:
    """Installs the rewrites in the model in place, and returns the model.

    Each layer keeps its class, its parameters and its hooks. Only its `forward` is replaced.
    """
    for rewrite in rewrites:
        for layer in _target_layers(model, rewrite):
            installed = installed_in(layer)
            # An installed rewrite is replaced only by one that comes earlier in the table.
            if installed and _TABLE.index(installed) <= _TABLE.index(rewrite):
                continue
            # A rewrite that wraps the forward is installed despite an obstacle, such as a hook,
            # because the obstacle may be gone by the time the layer is called.
            if rewrite.wraps_forward or not obstacle(rewrite, layer):
                forward.attach(layer, rewrite)
    return model
