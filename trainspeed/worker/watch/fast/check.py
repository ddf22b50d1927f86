"""Holds a changed call of a model against the script's own, on a real batch, and leaves no trace of either.

Each pass gets copies of the trained weights, the buffers, the attributes and the arguments. Dropout is off in them.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed import equivalence
from trainspeed.accelerate.checkpointing import recomputation
from trainspeed.accelerate.checkpointing.snapshot import CannotCopy, Snapshot, may_be_state
from trainspeed.accelerate.compiled_blocks import late_logits
from trainspeed.accelerate.torch_private import call_uncompiled
from trainspeed.worker.torch import rounding
from trainspeed.worker.torch.dropout import turn_off_dropout
from trainspeed.worker.torch.evidence import spaced_values
from trainspeed.worker.watch import inputs

VALUES_PER_OUTPUT, VALUES_PER_WEIGHT = 4096, 256
# A change may take more memory than the script's own call only while the card is less full than this.
ROOMY = 0.8
COPIED_BYTES = 2**28
# However much a model magnifies rounding, its results may not move further. A new ResNet50's move by up to a half.
MOST_DIFFERENCE = 0.7
# One batch shows the effect of rounding less surely than the several updates that `tune` compares.
ROUNDING_FACTOR = 2.5
Call = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class Refused(Exception):
    """The text says why, as in "it was dropped, as …"."""


@dataclass
class Seen:
    values: dict[str, list[float]]
    # The types and layouts of the results and of the layers' attributes, and which arguments were changed in place.
    forms: list[Any]
    result_forms: list[tuple[torch.dtype, bool] | None]
    peak_bytes: int


def _form(tensor: Tensor) -> tuple[Any, ...]:
    order = sorted((axis for axis in range(tensor.dim()) if tensor.shape[axis] > 1), key=tensor.stride)
    return tensor.shape, tensor.dtype, order, tensor.requires_grad


def _dense(nested: Any) -> list[Tensor]:
    found = (late_logits.real(each) for _, each in inputs.tensors_in(nested) if isinstance(each, Tensor))
    return [each for each in found if each.layout == torch.strided and not each.is_nested]


def _sampled(tensors: list[Tensor], per_tensor: int) -> list[float]:
    """A mask may rightly be infinite. NaN stays, and then nothing agrees."""
    values = spaced_values([each for each in tensors if each.is_floating_point()], per_tensor)
    return (
        values.nan_to_num(torch.nan, 1, -1).clamp(-1e4, 1e4).tolist() if values.abs().gt(1e8).any() else values.tolist()
    )


def nodes_behind(results: list[Tensor]) -> Iterator[Any]:
    """Those of autograd's graph."""
    waiting = [each.grad_fn for each in results if each.grad_fn]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        waiting += (fresh := {each for each, _ in node.next_functions if each and each not in seen})
        seen |= fresh


def _backward(results: list[Tensor], leaves: list[Tensor]) -> None:
    """From the losses if it returns any, and else from a made-up gradient of every result."""
    trained = [each for each in results if each.requires_grad and each.is_floating_point()]
    trained = [each for each in trained if each.numel() == 1] or trained
    ours = set(map(id, leaves))
    if any(hasattr(node, "variable") and id(node.variable) not in ours for node in nodes_behind(trained)):
        raise Refused("the model uses weights that are not its own, so it cannot be checked without touching them")
    gradients = [rounding.noise(each, seed=0) if each.numel() > 1 else torch.ones_like(each) for each in trained]
    with torch.autocast(trained[0].device.type, enabled=False) if trained else contextlib.nullcontext():
        torch.autograd.backward(trained, gradients)


class Check:
    """Of one call."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._model, self._device = model, next(model.parameters()).device
        self._shared = _too_large_to_copy(model)
        try:
            self._snapshot = Snapshot(model, args, kwargs)
        except CannotCopy as reason:
            raise Refused(f"the model cannot be checked: it {reason}") from None
        self.own = self._seen(call_uncompiled, contextlib.nullcontext)

    def _seen(self, call: Call, surroundings: Callable[[], Any], seed: int | None = None) -> Seen:
        leaves: list[Tensor] = []

        def copied(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor if id(tensor) in self._shared else _twin(tensor)
            leaves.append(_twin(tensor))
            return leaves[-1] if isinstance(tensor, nn.Parameter) else leaves[-1].clone()

        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            for set_back in recomputation.random_states({self._device}):
                stack.callback(set_back)
            stack.callback(torch.clear_autocast_cache)
            args, kwargs = stack.enter_context(self._snapshot.restored(copied))
            turn_off_dropout(self._model)
            if seed is not None:  # What is still random then counts as rounding does.
                torch.default_generator.manual_seed(seed)
                if self._device.type == "cuda":
                    torch.cuda.default_generators[self._device.index].manual_seed(seed)
            given = [(each, each._version) for each in _dense((args, kwargs))]
            with surroundings():
                result = call(self._model, args, kwargs)
                _backward([each for _, each in inputs.tensors_in(result) if isinstance(each, Tensor)], leaves)
            peak_bytes = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else 0
            return self._described(result, leaves, given, peak_bytes)

    def _described(self, result: Any, leaves: list[Tensor], given: list[tuple[Tensor, int]], peak_bytes: int) -> Seen:
        results, layers = _dense(result), list(self._model.modules())
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in leaves]
        held = [
            each
            for layer in layers
            for name, value in vars(layer).items()
            if name not in ("_parameters", "_modules")
            for each in _dense(value)
        ]
        values = {
            "losses": _sampled([each for each in results if each.numel() == 1], 1),
            "outputs": _sampled([each for each in results if each.numel() > 1], VALUES_PER_OUTPUT),
            "gradients": _sampled(gradients, VALUES_PER_WEIGHT),
            "gradients' sizes": _sampled([each.norm(dtype=torch.float64) for each in gradients], 1),
            "statistics": _sampled(held, VALUES_PER_WEIGHT),
        }
        forms = [type(result), *map(_form, (*results, *held)), *(each._version != version for each, version in given)]
        result_forms = [
            (each.dtype, each.is_contiguous()) if isinstance(each, Tensor) and each.layout == torch.strided else None
            for each in map(late_logits.real, torch.utils._pytree.tree_leaves(result))
        ]
        return Seen(values, forms, result_forms, peak_bytes)

    def hold(self, call: Call, surroundings: Callable[[], Any], rounds_to: torch.dtype, calls: int = 1) -> None:
        """Raises Refused unless that call does what the script's own does, each time."""
        seen = [self._seen(call, surroundings) for _ in range(calls)]
        nudged = self._seen(call_uncompiled, lambda: rounding.with_errors(self._model, rounds_to), seed=1)
        for ours in seen:
            self._compare(ours, nudged)

    def _compare(self, ours: Seen, nudged: Seen) -> None:
        if ours.forms != self.own.forms:
            raise Refused("the script would see other types or layouts in the model's results, arguments or attributes")
        if ours.peak_bytes > 1.02 * self.own.peak_bytes and ours.peak_bytes > ROOMY * _room(self._device):
            raise Refused("it needs more memory, and the card is nearly full")
        agreement = equivalence.agreement(ours.values, self.own.values, nudged.values, ROUNDING_FACTOR)
        tolerances = agreement.tolerances
        for name in ("losses", "outputs"):
            tolerances[name] = min(tolerances[name], MOST_DIFFERENCE)
        # Where rounding turns the gradients far, it also changes their sizes by chance.
        tolerances["gradients' sizes"] = max(tolerances["gradients' sizes"], 0.1 * tolerances["gradients"])
        if agreement.problem:
            raise Refused(f"its {agreement.problem}")


def _too_large_to_copy(model: nn.Module) -> set[int]:
    """The ids of a fine-tuned model's frozen weights. Where they are fewer, they may be a moving average."""
    frozen = [each for each in model.parameters() if not each.requires_grad]
    trained_bytes = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    is_affordable = sum(each.nbytes for each in frozen) <= max(2 * trained_bytes, COPIED_BYTES)
    return set() if is_affordable else {id(each) for each in frozen if not may_be_state(each)}


def _twin(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter):
        return tensor  # If it is trained, `_backward` refuses.
    values = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    values = values.copy_(tensor.detach()) if 0 not in tensor.stride() else tensor.detach()
    twin = (
        nn.Parameter(values, tensor.requires_grad)
        if isinstance(tensor, nn.Parameter)
        else values.requires_grad_(tensor.requires_grad)
    )
    vars(twin).update(vars(tensor))
    return twin


def _room(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
