"""A block and its arguments as a call found them. The second pass works on a copy, so that it updates nothing twice."""

from __future__ import annotations

import contextlib
import copy
import enum
import numbers
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.accelerate import torch_private

CONSTANTS = (NoneType, numbers.Number, str, bytes, range, slice, enum.Enum, type, FunctionType, BuiltinFunctionType)
CONSTANTS += (torch.dtype, torch.device, torch.Size)  # type: ignore[assignment]
# A frozen weight or a buffer of integers that is larger than this is a table or a packed weight, and is not copied.
SMALL = 2**16


class UnknownArgument(Exception):
    """We cannot copy it, so a second pass might not find it as the first did."""


class _Changed:
    """Stands for a tensor that was changed after the first pass. That matters only if the second pass reads it."""

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(
            "A checkpointed block reads a tensor that was changed in place between its forward and its backward pass."
            " Change a copy of that tensor, or turn checkpointing off."
        )

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        return cls().data


def _is_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator) or type(value).__module__.startswith(("random", "numpy.random"))


def _is_python_object(value: Any) -> bool:
    """All its state is in its attributes, as in a decoder's cache."""
    return hasattr(value, "__dict__") and not callable(value) and type(value).__new__ is object.__new__


def _rebuilt(value: Any, change: Callable[[Tensor], Any], done: dict[int, Any], enters_objects: bool) -> Any:
    """A copy of its containers around changed tensors. `done` keeps what is shared shared."""
    if isinstance(value, CONSTANTS):
        return value
    if id(value) in done:
        return done[id(value)]

    def inner(part: Any) -> Any:
        return _rebuilt(part, change, done, enters_objects)

    if isinstance(value, Tensor):
        result = change(value)
    elif type(value) in (dict, OrderedDict, defaultdict):
        result = done[id(value)] = value.copy()
        for key, part in value.items():
            result[key] = inner(part)
    elif type(value) in (list, deque):
        result = done[id(value)] = value.copy()
        for index, part in enumerate(value):
            result[index] = inner(part)
    elif type(value) in (tuple, set):
        result = type(value)(map(inner, value))
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        result = value._make(map(inner, value))
    elif _is_generator(value):
        result = copy.deepcopy(value)
    elif not enters_objects:
        result = value
    elif _is_python_object(value):
        result = done[id(value)] = copy.copy(value)
        vars(result).update({name: inner(part) for name, part in vars(value).items()})
    else:
        raise UnknownArgument(type(value).__name__)
    done[id(value)] = result
    return result


def _copy_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach().clone(), requires_grad=False)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def may_be_state(tensor: Tensor) -> bool:
    """Such as running statistics or a codebook. A block can change those through `.data`, which leaves no trace."""
    if tensor.requires_grad or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.numel() <= SMALL or (type(tensor) is Tensor and tensor.is_floating_point())


class Snapshot:
    """It copies the block's state and its first input. Of other tensors it only notes whether they change."""

    def __init__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        # For those that are not copies, by id.
        self._versions: dict[int, int] = {}
        # The copy takes the place of the input, which is usually freed, and which later code may overwrite.
        first = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        is_plain = type(first) is Tensor and not (first.is_nested or vars(first))

        def keep_argument(tensor: Tensor) -> Tensor:
            is_counter = tensor.dim() == 0 and may_be_state(tensor)  # as in the cache of a recurrent layer
            return self._keep(tensor, is_counter or (is_plain and tensor is first))

        done: dict[int, Any] = {}
        self._call = _rebuilt((args, kwargs), keep_argument, done, True)
        self._layers = list(block.modules())
        attributes = [vars(layer) for layer in self._layers]
        self._attributes = _rebuilt(attributes, lambda t: self._keep(t, may_be_state(t)), done, False)

    def _keep(self, tensor: Tensor, copies: bool) -> Tensor:
        kept = _copy_of(tensor) if copies and tensor.layout == torch.strided else None
        if kept is None or kept.stride() != tensor.stride():  # With other strides, other operations may be chosen.
            # A result that a block holds from an earlier step would otherwise keep that step's graph, and so on.
            kept = tensor.detach().requires_grad_() if tensor.grad_fn and not vars(tensor) else tensor
            self._versions[id(kept)] = torch_private.version(kept)
        self.tensors.append(kept)
        return kept

    def _is_changed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._versions and self._versions[id(tensor)] != torch_private.version(tensor)

    def is_intact(self) -> bool:
        return not any(map(self._is_changed, self.tensors))

    def _for_second_pass(self, tensor: Tensor) -> Any:
        if id(tensor) in self._versions:
            return _Changed() if self._is_changed(tensor) else tensor
        return _copy_of(tensor) if isinstance(tensor, nn.Parameter) else tensor.clone()

    @contextlib.contextmanager
    def restored(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Gives the block its earlier state for a while, and yields the arguments."""
        done: dict[int, Any] = {}
        call = _rebuilt(self._call, self._for_second_pass, done, True)
        earlier = _rebuilt(self._attributes, self._for_second_pass, done, False)
        latest = [vars(layer) for layer in self._layers]
        self._give(earlier)
        try:
            yield call
        finally:
            self._give(latest)

    def _give(self, attributes: list[dict[str, Any]]) -> None:
        for layer, its_own in zip(self._layers, attributes, strict=True):
            object.__setattr__(layer, "__dict__", its_own)
