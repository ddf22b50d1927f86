"""The few places where we listen to PyTorch. A fault in any of ours ends the watching, and never the training."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from trainspeed import encoding, watch_messages
from trainspeed.worker import faults
from trainspeed.worker.torch import precision
from trainspeed.worker.watch import places
from trainspeed.worker.watch.watcher import LOOKED_AT, Watcher


class _Loading:
    """Kept on a DataLoader's iterator."""

    def __init__(self) -> None:
        # Workers are given their indices ahead of time, and deliver in the same order.
        self.sizes: deque[int | None] = deque(maxlen=4096)
        self.loader: tuple[int, watch_messages.WatchedLoader] | None = None
        self.is_fresh = True
        # Whether the number of indices is the number of samples, whether it is at most that, and whether a batch's
        # first dimension has been seen to count its samples.
        self.is_exact = self.is_bounded = self.has_samples_first = False

    def samples_in(self, batch: Any) -> int | None:
        indices = self.sizes.popleft() if self.sizes else None
        if self.is_exact or indices is None:
            return indices
        first = next((leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.dim()), None)
        length = None if first is None else len(first)
        self.has_samples_first = self.has_samples_first or length == indices
        if self.is_bounded:  # A stream's last batch may be short.
            return min(indices, length) if length and self.has_samples_first else indices
        return indices if length == indices else None


def _loading(iterator: Any) -> _Loading:
    try:
        return iterator._trainspeed
    except AttributeError:
        iterator._trainspeed = _Loading()
        return iterator._trainspeed


class Hooks:
    def __init__(self, asked: watch_messages.Watching) -> None:
        self.watcher, self.is_on = Watcher(asked), True

    def safely(self, action: Callable[..., Any], *arguments: Any) -> Any:
        if not self.is_on:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self.finish(faults.one_line(error))
            return None

    def start_afresh(self) -> None:
        """In a forked child. The parent's watcher is kept, since freeing its CUDA events here would abort the child."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.watcher))  # even as the interpreter ends
        self.watcher = Watcher(self.watcher.asked)

    def stay_uncompiled(self, _: Any) -> None:
        """A script may compile its whole step, and our part must stay outside that. The guard costs others too much."""
        if "safely" not in vars(self):
            self.safely = torch._disable_dynamo(functools.partial(Hooks.safely, self))  # type: ignore[method-assign]

    def finish(self, fault: str | None = None) -> None:
        if not self.is_on:
            return
        self.is_on = False
        try:
            self.watcher.finish(fault)
        except Exception as error:
            if os.path.isdir(self.watcher.asked.folder or ""):
                print(f"trainspeed has stopped watching: {fault or faults.one_line(error)}.", file=sys.stderr)

    def around(
        self, owner: Any, name: str, before: Callable[..., Any] | None, after: Callable[..., Any] | None
    ) -> None:
        """`before` gets the first argument. `after` gets that, what `before` returned, and the result."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def listening(*arguments: Any, **keywords: Any) -> Any:
            first = arguments[0] if arguments else None
            noted = before and self.safely(before, first)
            result = original(*arguments, **keywords)
            if after:
                self.safely(after, first, noted, result)
            return result

        setattr(owner, name, listening)

    def at_first(self, owner: Any, name: str, before: Callable[..., Any]) -> None:
        """Listens during the first steps only, and then costs nothing."""

        def listen(first: Any) -> None:
            before(first)
            if self.watcher.steps >= LOOKED_AT.start and getattr(owner, name) is ours:
                setattr(owner, name, original)

        original = getattr(owner, name)
        self.around(owner, name, listen, None)
        ours = getattr(owner, name)

    # Optimizers.

    def before_update(self, *_: Any) -> None:
        self.safely(self.watcher.updating)

    def after_update(self, optimizer: Any, *_: Any) -> None:
        if self.safely(self.watcher.updated, optimizer):
            self.safely(self.finish)
            raise SystemExit(0)

    def listen_to_scalers(self) -> None:
        scaled_step = torch.amp.GradScaler.step

        @functools.wraps(scaled_step)
        def recording_skips(scaler: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            self.safely(self.watcher.scaling)
            result = scaled_step(scaler, optimizer, *arguments, **keywords)
            self.safely(self.watcher.scaled, optimizer)
            return result

        torch.amp.GradScaler.step = recording_skips  # type: ignore

    def note_place(self, made: Any) -> None:
        self.watcher.places[made] = places.current()

    def note_backward(self, _: Any) -> None:
        self.watcher.backward_place = places.current()

    def note_autocast(self, context: Any) -> None:
        if context._enabled:
            self.watcher.autocast[context.device] = precision.NAMES.get(context.fast_dtype)

    # Loaders.

    def after_iter(self, loader: Any, started: float, iterator: Any) -> None:
        facts = (
            loader.num_workers,
            bool(loader.pin_memory),
            bool(loader.persistent_workers),
            self.watcher.places.get(loader),
        )
        loading = _loading(iterator)
        loading.loader, loading.is_fresh = (id(loader), watch_messages.WatchedLoader(*facts)), True
        loading.is_bounded = loader.batch_sampler is not None
        loading.is_exact = loading.is_bounded and not isinstance(loader.dataset, IterableDataset)
        self.watcher.restarted(id(loader), time.perf_counter() - started)

    def listen_to_batches(self) -> None:
        """Written out, without `around`: these run in every step, where each call counts."""
        next_index, next_batch = _BaseDataLoaderIter._next_index, _BaseDataLoaderIter.__next__

        @functools.wraps(next_index)
        def recording_size(iterator: Any) -> Any:
            index = next_index(iterator)
            if loading := getattr(iterator, "_trainspeed", None):
                loading.sizes.append(len(index) if isinstance(index, (list, tuple)) else None)
            return index

        @functools.wraps(next_batch)
        def timing(iterator: Any) -> Any:
            started = self.safely(self.watcher.fetching)
            batch = next_batch(iterator)
            self.safely(self.after_batch, iterator, started, batch)
            return batch

        _BaseDataLoaderIter._next_index, _BaseDataLoaderIter.__next__ = recording_size, timing  # type: ignore

    def after_batch(self, iterator: Any, started: tuple[Any, float], batch: Any) -> None:
        loading, seconds = getattr(iterator, "_trainspeed", None), time.perf_counter() - started[1]
        if not (loading and loading.loader):
            return
        self.watcher.fetched(loading.loader, loading.samples_in(batch), started[0], seconds)
        if loading.is_fresh:
            loading.is_fresh = False
            self.watcher.restarted(loading.loader[0], seconds)


def install(asked: str) -> None:
    hooks = Hooks(encoding.decode(asked))

    def now(_: Any) -> float:
        return time.perf_counter()

    register_optimizer_step_pre_hook(hooks.before_update)
    register_optimizer_step_post_hook(hooks.after_update)
    hooks.around(torch, "compile", hooks.stay_uncompiled, None)
    hooks.listen_to_scalers()
    hooks.around(torch.optim.Optimizer, "__init__", hooks.note_place, None)
    hooks.at_first(torch.autograd, "backward", hooks.note_backward)
    hooks.at_first(torch.autocast, "__enter__", hooks.note_autocast)
    hooks.around(torch, "save", now, lambda _, started, __: hooks.watcher.saved(time.perf_counter() - started))
    torch.serialization.save = torch.save  # Pickle looks it up there, when a script saves in another process.
    hooks.around(DataLoader, "__init__", hooks.note_place, None)
    hooks.around(DataLoader, "__iter__", now, hooks.after_iter)
    hooks.around(_BaseDataLoaderIter, "_reset", lambda iterator: _loading(iterator).sizes.clear(), None)
    hooks.listen_to_batches()
    atexit.register(hooks.finish)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hooks.start_afresh)
