"""Moves the saved inputs of checkpointed blocks to pinned host memory until backward needs them.

A block's input is copied to the host during the next block's forward pass, and copied back during
that next block's backward pass. So only a few inputs are on the GPU at any time, and the GPU does
not wait for the copies as long as a block takes longer than a copy.
"""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.accelerate import rewrite, torch_private
from trainspeed.accelerate.checkpointing.recomputation import MODIFIED_MESSAGE
from trainspeed.core import host
from trainspeed.core.worker import nested

# A block's forward pass does about as many FLOPs for each byte of a 16-bit input as the block has
# weights for each input feature. At this number, an H100 needs a link of 20 GB/s to hide the
# copies, and an RTX 4090 one of 5 GB/s. Language models reach it at about 3 billion parameters.
MIN_WEIGHTS_PER_FEATURE = 32_000
# Nothing is offloaded over a slower link, such as a riser cable or an external GPU's.
MIN_BYTES_PER_SECOND = 5e9
PROBE_BYTES = 2**24
PROBE_REPEATS = 5
# Pinned memory cannot be swapped out, so all GPUs together may fill only this share of the host's.
HOST_MEMORY_SHARE = 1 / 8
# The GPU holds the input of the running block, and the one that is being copied.
INPUTS_ON_GPU = 2

# Holds the blocks during whose call an input has been offloaded. `explain` counts them.
OFFLOADED_BLOCKS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class HostLink:
    """Copies tensors between one GPU and pinned host memory, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        host_bytes = host.total_memory() or 0
        # This much more host memory may be filled.
        self.free_bytes = HOST_MEMORY_SHARE * host_bytes / torch.cuda.device_count()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def empty_host_tensor(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu", pin_memory=True)

    def start_copy(self, source: Tensor, destination: Tensor) -> Callable[[], None]:
        """Starts a copy after the work that is queued on the current stream.

        Returns a function that makes that stream wait for the copy. Call it before reading the
        destination, and before freeing either tensor.
        """
        compute_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(compute_stream)
        with torch.cuda.stream(self._stream):
            destination.copy_(source, non_blocking=True)
        return functools.partial(compute_stream.wait_event, self._stream.record_event())

    def measure_bytes_per_second(self) -> float:
        on_gpu = torch.empty(PROBE_BYTES, dtype=torch.uint8, device=self._device)
        on_host = self.empty_host_tensor(on_gpu)
        torch.cuda.synchronize(self._device)
        seconds = []
        for _ in range(PROBE_REPEATS):
            started = time.perf_counter()
            on_host.copy_(on_gpu)
            seconds.append(time.perf_counter() - started)
        return PROBE_BYTES / min(seconds)


@functools.cache
def fast_host_link(device: torch.device) -> HostLink | None:
    """Returns the device's link to the host, or None if offloading is not possible or too slow."""
    if device.type != "cuda" or torch_private.first_failed_check(["saved tensors"]):
        return None
    # Earlier versions cannot allocate pinned memory while a CUDA graph is being captured.
    if torch.__version__ < "2.11":
        return None
    # An integrated GPU already uses the host's memory.
    if torch.cuda.get_device_properties(device).is_integrated:
        return None
    link = HostLink(device)
    # Some systems, such as WSL, may refuse to pin memory.
    with contextlib.suppress(RuntimeError):
        if link.measure_bytes_per_second() >= MIN_BYTES_PER_SECOND:
            return link
    return None


class _SavedInput:
    """What autograd holds in place of a block's input, which is on the GPU or on the host."""

    def __init__(self, tensor: Tensor, link: HostLink, previous: _SavedInput | None) -> None:
        self._wait_for_copy: Callable[[], None] | None = None
        self._on_host: Tensor | None = None
        self._on_gpu: Tensor | None = tensor.detach()
        self._link = link
        self._device = tensor.device
        self._version = torch_private.version(tensor)
        self._is_unpacked = False
        self.is_in_cuda_graph = link.is_capturing()
        # The backward pass needs the previous block's input next.
        self._get_previous = weakref.ref(previous) if previous else lambda: None

    def _is_modified(self) -> bool:
        return self._on_gpu is not None and torch_private.version(self._on_gpu) != self._version

    def _finish_copy(self) -> None:
        if self._wait_for_copy:
            self._wait_for_copy()
            self._wait_for_copy = None

    def start_offload(self) -> bool:
        """Starts the copy to the host. Returns False if this input has to stay on the GPU."""
        if self._on_gpu is None or self._on_host is not None or self._is_unpacked:
            return False
        if self._on_gpu.nbytes > self._link.free_bytes:
            return False
        try:
            self._on_host = self._link.empty_host_tensor(self._on_gpu)
        except RuntimeError:  # The system cannot pin any more memory.
            return False
        self._link.free_bytes -= self._on_host.nbytes
        self._wait_for_copy = self._link.start_copy(self._on_gpu, self._on_host)
        return True

    def finish_offload(self) -> None:
        """Frees the tensor on the GPU. A modified tensor stays, so that `unpack` raises."""
        self._finish_copy()
        if not self._is_modified():
            self._on_gpu = None

    def _start_reload(self) -> None:
        if self._on_gpu is None:
            assert self._on_host is not None
            self._on_gpu = torch.empty_like(self._on_host, device=self._device)
            self._wait_for_copy = self._link.start_copy(self._on_host, self._on_gpu)
            self._version = torch_private.version(self._on_gpu)

    def unpack(self) -> Tensor:
        """Returns the input on the GPU, and starts to bring the previous block's input back."""
        self._is_unpacked = True
        self._start_reload()
        self._finish_copy()
        # Autograd skips its own version check for tensors that go through saved-tensor hooks.
        if self._is_modified():
            raise RuntimeError(MODIFIED_MESSAGE)
        if previous := self._get_previous():
            previous._start_reload()
        assert self._on_gpu is not None
        return self._on_gpu

    def __del__(self) -> None:
        # A backward pass may end before it needs this input, whose copy could still be running.
        self._finish_copy()
        if self._on_host is not None:
            self._link.free_bytes += self._on_host.nbytes


def is_worth_offloading(block: nn.Module, input: Any) -> bool:
    """Returns whether the block is checkpointed, and computes for longer than its input's copy."""
    if rewrite.installed_in(block) is not rewrite.REWRITES["checkpointing"]:
        return False
    if type(input) is not Tensor or input.dim() != 3 or input.element_size() != 2:
        return False
    if not input.is_contiguous():
        return False
    linear_layers = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
    weights = sum(layer.in_features * layer.out_features for layer in linear_layers)
    return weights >= MIN_WEIGHTS_PER_FEATURE * input.shape[-1]


class Offloader:
    """Offloads the inputs of one model's blocks."""

    def __init__(self) -> None:
        self._get_latest: Callable[[], _SavedInput | None] = lambda: None

    def call_block(self, call: Callable[..., Any], block: nn.Module, args: Any, kwargs: Any) -> Any:
        """Returns `call(block, args, kwargs)`. Also offloads the previous block's input."""
        input: Any = args[0] if args else None
        if not torch.is_grad_enabled() or not is_worth_offloading(block, input):
            return call(block, args, kwargs)
        link = fast_host_link(input.device)
        if link is None:
            return call(block, args, kwargs)

        previous = self._get_latest()
        # A CUDA graph must not copy a tensor that belongs to a step outside it, or the reverse.
        if previous and previous.is_in_cuda_graph != link.is_capturing():
            previous = None
        with contextlib.ExitStack() as stack:
            if previous and previous.start_offload():
                stack.callback(previous.finish_offload)
                OFFLOADED_BLOCKS.add(block)
            result = call(block, args, kwargs)

        saved_input = _SavedInput(input, link, previous)
        if outputs := nested.tensors(result):
            torch_private.replace_saved_tensor(outputs[0], input, saved_input, _SavedInput.unpack)
        # Only autograd keeps the object alive, so it is freed here if nothing was replaced.
        self._get_latest = weakref.ref(saved_input)
        return result
