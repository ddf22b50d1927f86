"""What a dataset holds: whether it changes as it is read, and whether other processes could read it too."""

from __future__ import annotations

import functools
import io
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor

from trainspeed.worker.watch import places

SIMPLE = (NoneType, bool, int, float, complex, str, bytes, range, slice)
COLLECTIONS = (list, tuple, dict, set, frozenset, deque)
# A long collection is looked into at so many places.
SAMPLED, MOST_PARTS = 16, 5000
# Up to these sizes, all of a collection's items are told apart and all of an array is read. The first is for a glance.
COMPARED, COMPARED_BYTES = (1000, 20_000), (2**14, 2**22)
# The objects of these libraries are data, or code without state, and are not looked into.
PLAIN_LIBRARIES = (
    *("numpy", "pandas", "pyarrow", "scipy", "tokenizers", "sentencepiece", "tiktoken", "re", "regex", "PIL"),
    *("pathlib", "datetime", "decimal", "enum", "logging", "array", "typing", "operator", "_abc"),
)
MAY_HOLD_FILES = ("pandas.io", "PIL")
PLAIN_TYPES = (*SIMPLE, *COLLECTIONS, torch.dtype, torch.device, type, ModuleType, BuiltinFunctionType, bytearray)
PLAIN_TYPES += (FunctionType, MethodType, functools.partial, Tensor)  # type: ignore[assignment]


def _is_plain_data(value: Any) -> bool:
    module = type(value).__module__
    may_hold_a_file = (module.startswith(MAY_HOLD_FILES) or type(value).__name__ == "NpzFile") and hasattr(
        value, "__dict__"
    )
    return module.partition(".")[0] in PLAIN_LIBRARIES and not may_hold_a_file


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)


def _of_function(function: FunctionType) -> Iterator[Any]:
    """What the script's own code reaches by name."""
    if places.is_own(function.__code__.co_filename):
        names = function.__globals__
        yield from (names[name] for name in _names_used(function.__code__) if name in names)
        yield from function.__defaults__ or ()
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # It has no value yet.
                continue


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, COLLECTIONS):
        items: Any = dict.values(value) if isinstance(value, dict) else value
        if isinstance(items, (list, tuple)) and len(items) > 4 * SAMPLED:
            return items[:: len(items) // SAMPLED]
        return islice(items, 4 * SAMPLED)
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type):
        is_own = places.is_own(getattr(sys.modules.get(value.__module__), "__file__", None) or "<none>")
        members = (member for name, member in vars(value).items() if is_own and not _is_bookkeeping(name))
        return [*(getattr(member, "fget", getattr(member, "__func__", member)) for member in members), *value.__bases__]
    if isinstance(value, ModuleType):  # such as one that holds the script's settings
        is_own = places.is_own(vars(value).get("__file__") or "<none>")
        return [member for name, member in vars(value).items() if is_own and not name.startswith("__")]
    if isinstance(value, (*SIMPLE, Tensor)) or _is_plain_data(value):
        return ()
    return type(value), *getattr(value, "__dict__", {}).values()


def _is_bookkeeping(name: str) -> bool:
    return name.startswith("__") and name not in ("__getitem__", "__getitems__", "__call__", "__iter__", "__len__")


def reachable(*roots: Any) -> Iterator[Any]:
    """The nearest first. None of their code is run."""
    waiting, seen = deque(roots), set[int]()
    while waiting and len(seen) < MOST_PARTS:
        value = waiting.popleft()
        if isinstance(value, SIMPLE):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            yield value
            waiting.extend(_parts(value))


def _is_array(value: Any) -> bool:
    return any(kind.__name__ == "ndarray" for kind in type(value).__mro__)


def _mark(value: Any, is_thorough: bool) -> Any:
    if isinstance(value, SIMPLE):
        return value if isinstance(value, (str, bytes)) else repr(value)
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, COLLECTIONS):
        items = dict.values(value) if isinstance(value, dict) else value
        return len(value), hash(tuple(map(id, items))) if len(value) <= COMPARED[is_thorough] else 0
    if _is_array(value) and value.flags.writeable:
        is_whole = value.nbytes <= COMPARED_BYTES[is_thorough]
        return id(value), zlib.crc32((value if is_whole else value.flat[:: value.size // 256 + 1]).tobytes())
    return id(value)


def fingerprint(*roots: Any, is_thorough: bool = True) -> int:
    """It changes with a counter, a cache or a setting in them."""
    return hash(tuple(_mark(value, is_thorough) for value in reachable(*roots)))


def _is_flat(value: Any) -> bool:
    return type(value) is tuple and all(isinstance(each, SIMPLE) for each in value)


def shows_every_change(*roots: Any) -> bool:
    """Whether a thorough fingerprint of them does. In a large table or a long list, it may miss one."""
    for count, value in enumerate(reachable(*roots)):
        if _is_array(value):
            is_seen = not value.flags.writeable or (value.nbytes <= COMPARED_BYTES[True] and not value.dtype.hasobject)
        elif isinstance(value, COLLECTIONS) and len(value) > 4 * SAMPLED:
            items = dict.values(value) if isinstance(value, dict) else value
            is_seen = len(value) <= COMPARED[True] and all(isinstance(each, SIMPLE) or _is_flat(each) for each in items)
        else:
            is_seen = (
                not type(value).__module__.startswith(("pandas", "scipy", "array")) and type(value) is not bytearray
            )
        if not is_seen or count >= MOST_PARTS - 1:
            return False
    return True


def _is_generator(value: Any) -> bool:
    return isinstance(value, (random.Random, torch.Generator)) or type(value).__module__.startswith("numpy.random")


def why_not_in_workers(roots: Iterable[Any], has_workers: bool) -> str | None:
    """With workers of its own, the script has shown that what it holds can be shared."""
    for value in reachable(*roots):
        if isinstance(value, Tensor) and value.device.type != "cpu":
            return "holds tensors on the GPU"
        if _is_generator(value) and not callable(value):
            return "has a random generator of its own, which each worker would repeat"
        if has_workers or isinstance(value, PLAIN_TYPES) or _is_plain_data(value):
            continue
        if isinstance(value, (io.IOBase, Iterator)) or not hasattr(value, "__dict__"):
            return f"holds a {type(value).__name__}, which workers may not be able to share"
    return None
