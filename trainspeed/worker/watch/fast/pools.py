"""Workers of ours over a script's dataset. They load the batches whose indices they are handed."""

from __future__ import annotations

import os
import signal
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, _utils, get_worker_info

from trainspeed.worker.watch.fast import state

# A worker that is silent for this long has hung, as one may that was forked while a lock was held.
PATIENCE_S = 60
KEEPS_STATE = "its dataset or its sampler keeps state, or changes during an epoch"


class Workers(NamedTuple):
    number: int
    pins_memory: bool


class StateChanged(Exception):
    pass


class _InWorker:
    """Starts a worker and collates its batches. It ends our workers if their copies of the dataset change."""

    def __init__(self, start: Callable[[int], None] | None, collate: Callable[[Any], Any]) -> None:
        self._start, self._collate, self._at_first = start, collate, 0

    def _fingerprint(self) -> int:
        return state.fingerprint(get_worker_info().dataset, self._collate)  # type: ignore[union-attr]

    def start(self, number: int) -> None:
        for each in signal.valid_signals() - {signal.SIGTERM, getattr(signal, "SIGCHLD", None)}:
            if callable(
                signal.getsignal(each)
            ):  # The script's handler, which may save a checkpoint, is for the script.
                signal.signal(each, signal.SIG_IGN)
        if self._start:
            self._start(number)
        self._at_first = self._fingerprint()

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._fingerprint() != self._at_first:
            raise StateChanged(KEEPS_STATE)
        return batch


class _Relay:
    """Our loader's sampler. It remembers the indices whose batches have not been delivered yet."""

    def __init__(self) -> None:
        self.rest: Iterator[Any] = iter(())
        self.pending: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        while (indices := next(self.rest, self)) is not self:
            self.pending.append(indices)
            yield indices


def _end_workers(iterator: Any, owner: int) -> None:
    if os.getpid() == owner:
        iterator._shutdown_workers()


class Pool:
    """A DataLoader of ours over the script's dataset. `workers` is None for the script's own settings."""

    def __init__(self, loader: Any, workers: Workers | None, seed: int) -> None:
        self.workers, self.relay, self.is_busy = workers, _Relay(), False
        number, pins_memory = workers or (loader.num_workers, loader.pin_memory)
        settings: dict[str, Any] = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
        if workers:
            guard = _InWorker(loader.worker_init_fn, loader.collate_fn)
            settings = {"collate_fn": guard.collate, "worker_init_fn": guard.start}
        if number:
            settings |= {"timeout": loader.timeout or (PATIENCE_S if workers else 0), "persistent_workers": True}
            settings |= {
                "prefetch_factor": loader.prefetch_factor,
                "multiprocessing_context": loader.multiprocessing_context,
            }
        settings |= (
            {"batch_sampler": self.relay}
            if loader.batch_sampler is not None
            else {"sampler": self.relay, "batch_size": None}
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of more workers than cores, which slow storage needs
            generator = torch.Generator().manual_seed(seed)
            self._loader = DataLoader(
                loader.dataset, num_workers=number, pin_memory=pins_memory, generator=generator, **settings
            )
        self._iterator: Any = None

    def begin(self, rest: Iterator[Any]) -> None:
        self.relay.rest, self.relay.pending, self.is_busy = rest, deque(), True

    def start(self) -> None:
        """Past our hooks, which would count these batches twice."""
        if self._iterator is not None:
            self._iterator._reset(self._loader)
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._iterator = self._loader._get_iterator()
        if self._loader.num_workers:  # Left to the garbage collector, each worker would be waited for for seconds.
            weakref.finalize(self, _end_workers, self._iterator, os.getpid()).atexit = False
        if self.workers and self._iterator._worker_pids_set:
            # PyTorch would raise a worker's death anywhere in the script. Without this, it shows at the next batch.
            _utils.signal_handling._remove_worker_pids(id(self._iterator))
            self._iterator._worker_pids_set = False

    def worker_ids(self) -> tuple[int, ...]:
        return tuple(worker.pid for worker in getattr(self._iterator, "_workers", ()))

    def __next__(self) -> Any:
        try:
            return self._iterator._next_data()
        except StopIteration:
            self.is_busy = False
            raise
