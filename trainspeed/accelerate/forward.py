"""The `forward` of a rewritten layer, which runs either the rewrite or the original code.

It is set on the instance, so the layer keeps its class, and other tools can wrap it like any other
method.

Several names in this file are a stored format, because models that users have saved whole with
`torch.save` refer to them. Do not rename or move any of these (tests/test_released.py loads such
models):

- `_blank_layer` and `Forward`, with their arguments
- the methods `reduce_layer`, `replicate_layer` and `leave_layer` of `Forward`
- the attribute `_trainspeed_forward`
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, Protocol

import torch
from torch import nn

from trainspeed.accelerate import torch_private

# This attribute of a layer still holds its Forward after another tool has wrapped `layer.forward`.
FORWARD_ATTRIBUTE = "_trainspeed_forward"
# These are all the attributes that `attach` sets on a layer.
ATTACHED_ATTRIBUTES = (
    "forward",
    FORWARD_ATTRIBUTE,
    "__reduce_ex__",
    torch_private.REPLICATE_METHOD,
    torch_private.PREPARE_SCRIPTABLE_METHOD,
)


class Rewrite(Protocol):
    """The part of `rewrite.Rewrite` that a `Forward` uses."""

    def load(self) -> Any: ...


def _instance_forward(layer: nn.Module) -> Any:
    """Returns the `forward` that is set on this instance, or None."""
    forward = layer.__dict__.get("forward")
    if type(forward) is MethodType and type(forward.__self__) is Forward:
        # `enable_graph_sharing` has replaced the Forward with its bound `__call__`.
        return forward.__self__
    return forward


def enable_graph_sharing(layer: nn.Module) -> None:
    """Lets this layer share a compiled graph with other layers that have the same rewrite.

    Dynamo compiles a separate graph for each callable object that is set as a `forward`, whereas
    bound methods of the same function share one.
    """
    forward = vars(layer).get("forward")
    if type(forward) is Forward:
        vars(layer)["forward"] = forward.__call__


def runs_class_forward(layer: nn.Module) -> bool:
    """Returns whether calling the layer computes the same as the `forward` of its class."""
    if "forward" not in layer.__dict__:
        return True
    forward = _instance_forward(layer)
    return type(forward) is Forward and forward.earlier is None


def attach(layer: nn.Module, rewrite: Rewrite | None) -> nn.Module:
    """Gives the layer a `Forward` that runs this rewrite, and returns the layer.

    A rewrite that the layer already has is replaced. Any other forward that was set on the
    instance is wrapped.
    """
    earlier = _instance_forward(layer)
    if isinstance(earlier, Forward):
        earlier = earlier.earlier
    forward = Forward(layer, rewrite, earlier)
    attributes = vars(layer)
    attributes["forward"] = forward
    attributes[FORWARD_ATTRIBUTE] = forward
    attributes["__reduce_ex__"] = forward.reduce_layer
    attributes[torch_private.REPLICATE_METHOD] = forward.replicate_layer
    attributes[torch_private.PREPARE_SCRIPTABLE_METHOD] = forward.leave_layer
    return layer


def _blank_layer(layer_class: type[nn.Module], rewrite: Rewrite | None) -> nn.Module:
    """Returns an uninitialized layer with the rewrite attached, for pickle or `copy` to fill in."""
    return attach(layer_class.__new__(layer_class), rewrite)


def _without_attached(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns a layer's attributes without those that `attach` has set."""
    return {name: value for name, value in attributes.items() if name not in ATTACHED_ATTRIBUTES}


class Forward:
    """A layer's `forward`, which runs the rewrite on each call that the rewrite can handle.

    It behaves like a bound method, except that it holds its layer by a weak reference. That avoids
    a reference cycle, so `del model` frees the memory immediately.

    `earlier` is the forward that another tool had set on the instance before this one, or None.
    """

    # Another tool may wrap this object with `functools.wraps`, which copies its __dict__. The
    # attributes are slots so that the __dict__ stays empty and none of them is copied.
    __slots__ = (
        "__dict__",
        "_layer_attributes",
        "_layer_class",
        "earlier",
        "get_layer",
        "implementation",
        "rewrite",
    )

    def __init__(
        self, layer: nn.Module, rewrite: Rewrite | None, earlier: Callable[..., Any] | None
    ) -> None:
        self.rewrite = rewrite
        # This is the rewrite's module. It is None if a saved model is loaded on a machine where
        # the rewrite is unavailable, or by a version that no longer has the rewrite.
        self.implementation: Any = rewrite.load() if rewrite else None
        self.earlier = earlier
        self._layer_class = type(layer)
        self._layer_attributes = vars(layer)
        self.get_layer: Callable[[], Any] = weakref.ref(layer, self._on_layer_freed)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.get_layer(), args, kwargs)

    if not torch_private.DYNAMO_CAN_TRACE_CHECKS:
        __call__ = torch.compiler.disable(__call__)

    def _run(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original_forward = self._original_forward(layer)
        implementation = self.implementation
        can_rewrite = (
            implementation is not None
            and torch_private.ops_have_usual_meaning()
            and implementation.obstacle(layer) is None
            and implementation.accepts(layer, args, kwargs)
        )
        if can_rewrite:
            return implementation.forward(layer, original_forward, args, kwargs)
        return original_forward(*args, **kwargs)

    def _original_forward(self, layer: nn.Module) -> Callable[..., Any]:
        """Returns the forward that the layer would have without the rewrite."""
        if self.earlier is None:
            return functools.partial(type(layer).forward, layer)
        return self.earlier

    def _on_layer_freed(
        self, _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """Replaces the freed layer with a new one that has the same attributes.

        The caller may still hold this forward, as in `f = make_model().forward`.
        """
        # At exit, Python may already have cleared this module's globals, including `sys`. That is
        # why `is_finalizing` is bound as a default argument.
        if is_finalizing():
            return
        replacement = self._layer_class.__new__(self._layer_class)
        vars(replacement).update(_without_attached(self._layer_attributes))
        # The old attributes refer to this forward. Clearing them breaks that cycle, which would
        # otherwise keep the weights alive until the garbage collector runs.
        self._layer_attributes.clear()
        self.get_layer = lambda: replacement

    # The next methods imitate a bound method for libraries that inspect `forward`. transformers
    # reads its signature and its code, and Hugging Face Accelerate reads its `__func__`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original_method(), name)

    def _original_method(self) -> Callable[..., Any]:
        if self.earlier is None:
            return MethodType(self._layer_class.forward, self.get_layer())
        return self.earlier

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original_method())

    @property
    def __func__(self) -> Callable[..., Any]:
        @functools.wraps(self._layer_class.forward)
        def function(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._run(layer, args, kwargs)

        return function

    # The next methods give a copy of the layer its own Forward. Otherwise the copy would run with
    # the original's weights.

    def __reduce__(self) -> Any:
        return Forward, (self.get_layer(), self.rewrite, self.earlier)

    def _is_only_instance_forward(self) -> bool:
        """Returns whether no other tool's forward wraps this one or is wrapped by it.

        Such a forward belongs to the original layer, so a shallow copy cannot be given its own.
        """
        return self.earlier is None and _instance_forward(self.get_layer()) is self

    def reduce_layer(self, protocol: int) -> Any:
        """Serves as the layer's `__reduce_ex__`, which pickle and the `copy` module call.

        Without it, `copy.copy` would share this forward between the layer and its copy.
        """
        layer = self.get_layer()
        reduced = type(layer).__reduce_ex__(layer, protocol)  # type: ignore[call-arg]
        # By pickle's protocol, the optional third item is the object's state.
        state = reduced[2] if len(reduced) > 2 else None
        if self._is_only_instance_forward() and isinstance(state, dict):
            return _blank_layer, (type(layer), self.rewrite), _without_attached(state)
        return reduced

    def replicate_layer(self) -> nn.Module:
        """Returns the shallow copy of the layer that nn.DataParallel asks for."""
        layer = self.get_layer()
        replicate = getattr(type(layer), torch_private.REPLICATE_METHOD)
        replica = replicate(layer)
        if self._is_only_instance_forward():
            attach(replica, self.rewrite)
        return replica

    def leave_layer(self) -> nn.Module:
        """Removes the rewrite from the layer for good, when TorchScript is about to script it.

        TorchScript needs the source code of the original forward.
        """
        layer = self.get_layer()
        if self._is_only_instance_forward():
            for name in ATTACHED_ATTRIBUTES:
                del vars(layer)[name]
        prepare_scriptable = getattr(type(layer), torch_private.PREPARE_SCRIPTABLE_METHOD, None)
        return prepare_scriptable(layer) if prepare_scriptable else layer
