"""The eager checkpoint: runs a block, frees its saved tensors, and recomputes them in backward.

torch.utils.checkpoint decides to free the saved tensors before the block runs. This one decides
afterwards, so a block that turns out to overwrite a weight or an argument simply keeps them.
"""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainspeed.accelerate import torch_private
from trainspeed.accelerate.checkpointing.samples import ActivationSamples
from trainspeed.accelerate.checkpointing.snapshot import CannotCopy, Snapshot, may_be_state

# Maps each attention backend to the function that says whether it is enabled.
ATTENTION_BACKENDS = {
    SDPBackend.MATH: cuda.math_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
}
MISMATCH_MESSAGE = (
    "The checkpointed block {name} computed something different when it ran again, so its"
    " gradients would be wrong. It depends on external state that has changed, such as a global"
    " variable or a random number generator. Make that state an attribute of the block, or turn"
    " checkpointing off."
)
MODIFIED_MESSAGE = (
    "A tensor that the backward pass needs has been modified by an inplace operation."
)
OVERWRITES_REASON = "modifies a weight or an argument in place"

# Holds the reason for each block whose last call was not checkpointed.
SKIP_REASONS: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
# Holds the name of each block in its model, for error messages.
BLOCK_NAMES: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
# Records whether a block's first call modified a tensor that is too large for a snapshot to copy.
_MODIFIES_LARGE_TENSORS: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def capture_rng_states(
    devices: set[torch.device], torch_generators_only: bool = False
) -> list[Callable[[], object]]:
    """Returns, for each global random generator, a function that restores its current state."""
    restorers: list[Callable[[], object]] = [partial(torch.set_rng_state, torch.get_rng_state())]
    if not torch_generators_only:
        restorers.append(partial(random.setstate, random.getstate()))
        if numpy := sys.modules.get("numpy"):
            restorers.append(partial(numpy.random.set_state, numpy.random.get_state()))
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = getattr(torch, device.type)
            restorers.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    return restorers


def _enabled_attention_backends() -> list[SDPBackend]:
    return [backend for backend, is_enabled in ATTENTION_BACKENDS.items() if is_enabled()]


def _default_device() -> torch.device:
    return torch.empty(0).device


class ForwardSettings:
    """The global state during a forward pass, which may have changed when it is recomputed.

    It consists of the random generators, autocast, the attention backends and the default device.
    A traced graph can draw only from PyTorch's generators, whose states are quicker to record.
    """

    def __init__(self, devices: set[torch.device], torch_generators_only: bool = False) -> None:
        self._capture_rng_states = partial(capture_rng_states, devices, torch_generators_only)
        self._rng_restorers = self._capture_rng_states()
        device_types = {"cpu", *(device.type for device in devices)}
        self._autocast_states = [
            (name, torch.get_autocast_dtype(name), torch.is_autocast_enabled(name))
            for name in device_types
            if torch.amp.is_autocast_available(name)
        ]
        self._attention_backends = _enabled_attention_backends()
        self._default_device = _default_device()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Restores the recorded state and enables gradients, until the context exits."""
        with contextlib.ExitStack() as stack:
            # These callbacks put the generators back into their current states on exit.
            for restore_current in self._capture_rng_states():
                stack.callback(restore_current)
            for restore_recorded in self._rng_restorers:
                restore_recorded()
            for device_type, dtype, was_enabled in self._autocast_states:
                if was_enabled or torch.is_autocast_enabled(device_type):
                    autocast = torch.autocast(device_type, dtype, was_enabled, cache_enabled=False)
                    stack.enter_context(autocast)
            if self._attention_backends != _enabled_attention_backends():
                stack.enter_context(sdpa_kernel(self._attention_backends))
            if self._default_device != _default_device():
                stack.enter_context(self._default_device)
            with torch.enable_grad(), torch_private.outside_vmap():
                yield


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    """Returns the tensor's shape, dtype and device. A nested tensor has no shape."""
    shape = None if tensor.is_nested else tensor.shape
    return shape, tensor.dtype, tensor.device


class _SavedSlot:
    """What autograd holds instead of a saved tensor. `tensor` is None while it is freed."""

    def __init__(self, tensor: Tensor) -> None:
        self.metadata = _metadata(tensor)
        self.fill(tensor)

    def fill(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._version = torch_private.version(tensor)

    def is_overwritten(self) -> bool:
        return self.tensor is not None and torch_private.version(self.tensor) != self._version


class _CheckpointedCall:
    """One call of a checkpointed block. `pack` and `unpack` are its saved-tensor hooks."""

    def __init__(self, original_forward: Callable[..., Any], snapshot: Snapshot, name: str) -> None:
        self._original_forward = original_forward
        self._snapshot = snapshot
        self._mismatch_message = MISMATCH_MESSAGE.format(name=name)
        self.samples = ActivationSamples()
        self._settings = ForwardSettings({tensor.device for tensor in snapshot.tensors})
        self._slots: list[weakref.ref[_SavedSlot]] = []
        self._has_freed_tensors = False

    def pack(self, tensor: Tensor) -> _SavedSlot:
        self.samples.add_saved(tensor)
        slot = _SavedSlot(tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def free_if_safe(self) -> bool:
        """Frees the saved tensors if a recomputation can restore them. Returns whether it did."""
        slots = [get_slot() for get_slot in self._slots]
        live_slots = [slot for slot in slots if slot is not None]
        if not self._snapshot.is_intact() or any(slot.is_overwritten() for slot in live_slots):
            return False
        for slot in live_slots:
            slot.tensor = None
        self._has_freed_tensors = True
        return True

    def unpack(self, slot: _SavedSlot) -> Tensor:
        if slot.tensor is None:
            self._recompute()
        # Autograd skips its own version check for tensors that go through saved-tensor hooks.
        if slot.is_overwritten():
            raise RuntimeError(MODIFIED_MESSAGE)
        tensor = slot.tensor
        assert tensor is not None
        # A recomputed tensor is freed again once autograd has it. A second read recomputes it.
        if self._has_freed_tensors:
            slot.tensor = None
        return tensor

    def _recompute(self) -> None:
        """Runs the block again, and fills the slots with the tensors that it saves."""
        # The slots are reversed so that `pop` takes them in the order that they were saved.
        unfilled_slots = self._slots[::-1]
        samples = ActivationSamples()

        def fill_next_slot(tensor: Tensor) -> Tensor:
            if not unfilled_slots:
                raise RuntimeError(self._mismatch_message)
            samples.add_saved(tensor)
            get_slot = unfilled_slots.pop()
            if slot := get_slot():
                if slot.metadata != _metadata(tensor):
                    raise RuntimeError(self._mismatch_message)
                slot.fill(tensor)
            return tensor.detach()

        with (
            self._settings.restored(),
            self._snapshot.restored() as (args, kwargs),
            saved_tensors_hooks(fill_next_slot, lambda tensor: tensor),
        ):
            samples.add_outputs(self._original_forward(*args, **kwargs))
            values_differ = samples.differ_from(self.samples)
        if unfilled_slots:
            raise RuntimeError(self._mismatch_message)

        def check_values() -> None:
            if values_differ:
                raise RuntimeError(self._mismatch_message)

        # Reading the result here would synchronize with the GPU once per block.
        torch_private.after_backward(check_values)


def _large_frozen_tensors(block: nn.Module) -> list[Tensor]:
    """Returns the block's frozen weights and buffers that are too large for a snapshot to copy."""
    large = []
    for tensor in (*block.parameters(), *block.buffers()):
        if type(tensor) not in (Tensor, nn.Parameter):
            continue
        is_dense = tensor.layout == torch.strided and not tensor.is_meta
        if is_dense and not tensor.requires_grad and not may_be_state(tensor):
            large.append(tensor)
    return large


def _display_name(block: nn.Module) -> str:
    class_name = type(block).__name__
    if block in BLOCK_NAMES:
        return f"{BLOCK_NAMES[block]} ({class_name})"
    return class_name


def _prepare_call(
    block: nn.Module,
    original_forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _CheckpointedCall | None:
    """Takes a snapshot for this call. If that is impossible, records why and returns None."""
    SKIP_REASONS.pop(block, None)
    if _MODIFIES_LARGE_TENSORS.get(block):
        SKIP_REASONS[block] = OVERWRITES_REASON
        return None
    try:
        snapshot = Snapshot(block, args, kwargs)
    except CannotCopy as reason:
        SKIP_REASONS[block] = str(reason)
        return None
    return _CheckpointedCall(original_forward, snapshot, _display_name(block))


# Compiled code would save different tensors than the recomputation does, which runs eagerly.
@torch.compiler.disable
def run(
    block: nn.Module,
    original_forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls the block with checkpointing, or without it if a recomputation would not be safe."""
    call = _prepare_call(block, original_forward, args, kwargs)
    if call is None:
        return original_forward(*args, **kwargs)

    # A modification through `.data` does not change a tensor's version counter. So on the block's
    # first call, the tensors that the snapshot has not copied are compared by value.
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    # Comparing synchronizes with the GPU, which would break the capture of a CUDA graph.
    compares_values = block not in _MODIFIES_LARGE_TENSORS and not is_capturing
    large_tensors = _large_frozen_tensors(block) if compares_values else []
    values_before = [tensor.clone() for tensor in large_tensors]

    with saved_tensors_hooks(call.pack, call.unpack):
        result = original_forward(*args, **kwargs)
    call.samples.add_outputs(result)

    if compares_values:
        _MODIFIES_LARGE_TENSORS[block] = not all(map(torch.equal, large_tensors, values_before))
    if _MODIFIES_LARGE_TENSORS.get(block) or not call.free_if_safe():
        SKIP_REASONS[block] = OVERWRITES_REASON
    return result
