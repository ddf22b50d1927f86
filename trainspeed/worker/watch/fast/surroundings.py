"""What is different while a model's forward or backward pass runs with our changes. Outside them, nothing is."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from trainspeed.accelerate import torch_private

# A block that needs more graphs than this differs from call to call.
MOST_GRAPHS_OF_A_BLOCK = 4
_ABSENT = object()


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def tf32() -> Iterator[None]:
    """Where it was off. PyTorch has an older and a newer name for this, and raises if they disagree."""
    matmul = torch.backends.cuda.matmul
    newer = matmul.fp32_precision
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = newer == "tf32"
        matmul.fp32_precision = newer


@contextlib.contextmanager
def attention_without_cudnn() -> Iterator[None]:
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def cudnn_benchmark() -> contextlib.AbstractContextManager[None]:
    return _setting(torch.backends.cudnn, "benchmark", True)


@contextlib.contextmanager
def compiler_settings(by_block: bool) -> Iterator[None]:
    """Whatever can go wrong must do so in the forward pass, which can be run again as it was written."""
    from torch._dynamo import config
    from torch._functorch import config as autograd

    with contextlib.ExitStack() as stack:
        stack.enter_context(_setting(config, "fail_on_recompile_limit_hit", True))
        if by_block:
            stack.enter_context(_setting(config, "recompile_limit", MOST_GRAPHS_OF_A_BLOCK))
        stack.enter_context(_setting(autograd, "force_non_lazy_backward_lowering", True))
        stack.enter_context(_setting(autograd, "donated_buffer", False))  # or `retain_graph` would raise
        yield


class Lent:
    """The attributes that `install` sets on a model's layers. They are taken off at once, and lent for each pass."""

    def __init__(self, model: nn.Module, install: Callable[[], object]) -> None:
        before = {layer: dict(vars(layer)) for layer in model.modules()}
        self._changes: list[tuple[weakref.ref[nn.Module], dict[str, Any], dict[str, Any]]] = []
        try:
            install()
        finally:
            for layer, own in before.items():
                if ours := {name: value for name, value in vars(layer).items() if own.get(name, _ABSENT) is not value}:
                    self._changes.append((weakref.ref(layer), ours, {name: own.get(name, _ABSENT) for name in ours}))
                    _put(layer, self._changes[-1][2])

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        lent = []
        try:
            for reference, ours, own in self._changes:
                # The script may have replaced or patched a layer since.
                layer = reference()
                if layer is not None and all(vars(layer).get(name, _ABSENT) is value for name, value in own.items()):
                    lent.append((layer, own))
                    vars(layer).update(ours)
            yield
        finally:
            for layer, own in lent:
                _put(layer, own)


def _put(layer: nn.Module, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if value is _ABSENT:
            vars(layer).pop(name, None)
        else:
            vars(layer)[name] = value


class Compiled:
    """A model in the compiled form that `--fast` gives it: `call` runs inside `lent()`."""

    def __init__(self, model: nn.Module, changes: frozenset[str], by_block: bool, is_dynamic: bool) -> None:
        from trainspeed.accelerate import compiled_blocks, compiler, rewrite

        options = compiler.options(model) if "rewrite" in changes else {}
        options |= {"triton.cudagraphs": True} if "cuda_graph" in changes else {}

        dynamic = is_dynamic or None  # Left to choose, the compiler lets a size or a number vary once it has done so.

        def install() -> None:
            if "rewrite" in changes:
                rewrite.install(model, rewrite.USUAL)
            for layer, call in compiled_blocks.calls(model, dynamic, options.copy).items() if by_block else ():
                setattr(layer, torch_private.COMPILED_CALL, call)

        self.lent, self.settings = Lent(model, install), functools.partial(compiler_settings, by_block)
        self.call: Callable[..., Any] = torch_private.call_uncompiled
        if not by_block:
            self.call = compiled_blocks.compiled_apart(self.call, dynamic, options.copy)
