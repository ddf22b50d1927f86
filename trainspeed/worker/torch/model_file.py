"""A model file, with the defaults for whatever it leaves out."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainspeed.errors import InputError
from trainspeed.spec.config import OPTIMIZERS, WHOLE_LIMITS, check_whole
from trainspeed.spec.registry import ModelRef
from trainspeed.worker import faults

DEFAULT_SIZE = 224


def tensors(tree: Any) -> list[Tensor]:
    if hasattr(tree, "__dataclass_fields__") and not isinstance(tree, Mapping):
        tree = vars(tree)
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def call(model: Any, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def cross_entropy(output: Any, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(output if isinstance(output, Tensor) else tensors(output)[0], target)


def _execute(path: str) -> types.ModuleType:
    with open(path, "rb") as file:
        source: str | bytes = (raw := file.read())
    if raw.startswith((b"\xff\xfe", b"\xfe\xff")):  # what PowerShell's `>` writes
        source = raw.decode("utf-16")
    module = sys.modules["trainspeed_model"] = types.ModuleType("trainspeed_model")
    module.__file__ = path
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


class ModelFile:
    def __init__(self, ref: ModelRef) -> None:
        self.ref = ref
        self.is_users = ref.content_hash is not None
        self.adjust: Callable[[nn.Module], nn.Module] = lambda model: model
        self._variant = () if ref.variant is None else (ref.variant,)
        if self.is_users:
            sys.path.insert(0, os.path.dirname(ref.file))  # for the modules beside it
            # Their folder stays untouched, and an edit within a second of the last is not hidden by stale bytecode.
            sys.dont_write_bytecode = True
        with self._blamed("cannot be loaded"):
            self.module = _execute(ref.file)
            self.default_size: int = ref.size or getattr(self.module, "SIZE", DEFAULT_SIZE)
            if not self.is_users and hasattr(self.module, "default_size"):
                self.default_size = self.module.default_size(ref.variant)
        if not callable(getattr(self.module, "build", None)):
            raise InputError(f"{ref.name} must define build(size, num_classes), returning an nn.Module.")
        check_whole(f"SIZE in {ref.name}", self.default_size, *WHOLE_LIMITS["input_size"])
        self.loss = getattr(self.module, "loss", cross_entropy)
        self.make_optimizer = getattr(self.module, "make_optimizer", None)
        self.default_optimizer: str = getattr(self.module, "OPTIMIZER", "sgd")
        self.default_lr: float | None = getattr(self.module, "LR", None)
        self.has_classes = bool(getattr(self.module, "HAS_CLASSES", True))
        self.unit: str | None = getattr(self.module, "SAMPLE_UNIT", ref.unit)
        self.size_means: str = getattr(self.module, "SIZE_MEANS", ref.size_means)
        for name, text in {"SAMPLE_UNIT": self.unit or "sample", "SIZE_MEANS": self.size_means}.items():
            if not (isinstance(text, str) and re.fullmatch(r"[\w -]{1,40}", text)):
                raise InputError(f"{name} in {ref.name} must be a few words of text, not {text!r:.60}.")
        if self.default_optimizer not in OPTIMIZERS:
            raise InputError(f"OPTIMIZER in {ref.name} must be one of {', '.join(OPTIMIZERS)}.")

    def explain(self, error: BaseException) -> str:
        return faults.one_line(error, self.ref.file if self.is_users else None)

    @contextlib.contextmanager
    def _blamed(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) or faults.is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.ref.name} {what}: {self.explain(error)}. Fix the file; --debug shows the traceback."
            ) from error

    def build(self, size: int, num_classes: int, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        # Large models initialise many times faster on a GPU, but a user's code may count on the CPU.
        in_place = device.type == "meta" or (device.type == "cuda" and not self.is_users)
        try:
            with device if in_place else contextlib.nullcontext():
                model = self.module.build(size, num_classes, *self._variant)
        except (NotImplementedError, RuntimeError, TypeError) as error:
            if self.is_users or not in_place or faults.is_out_of_memory(error):
                raise
            # RegNet and others compute their layout with tensors, whose values they read back.
            model = self.module.build(size, num_classes, *self._variant)
        if not isinstance(model, nn.Module):
            raise InputError(f"build() in {self.ref.name} must return an nn.Module, not {type(model).__name__}.")
        return self.adjust(model).to(device)

    def batch(
        self, batch_size: int, size: int, num_classes: int, device: torch.device, rank: int = 0
    ) -> tuple[Any, Any]:
        torch.manual_seed(1 + rank)
        if not hasattr(self.module, "make_batch"):
            images = torch.randn(batch_size, 3, size, size, device=device)
            return images, torch.randint(num_classes, (batch_size,), device=device)
        batch = self.module.make_batch(batch_size, size, num_classes)
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"make_batch() in {self.ref.name} must return a pair: (inputs, target).")
        leading = {size for tensor in tensors(batch) for size in tensor.shape[:2]}
        if leading and not any(count % batch_size == 0 for count in leading if count):
            raise InputError(
                f"make_batch() in {self.ref.name} ignores batch_size={batch_size}, which would make the "
                "throughput wrong. Return tensors with that many samples."
            )
        inputs, target = tree_map_only(Tensor, lambda tensor: tensor.to(device), tuple(batch))
        return inputs, target
