"""Serves a DataLoader's batches from workers of our own. The script's loader itself is never changed.

The script's sampler still chooses every batch, in the script's process. We take over the rest of its indices, so a
change can come in the middle of an epoch, and each batch still comes once and in its place.
"""

from __future__ import annotations

import ast
import copy
import linecache
import math
import multiprocessing
import os
import pickle
import shutil
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from trainspeed.worker import faults, host
from trainspeed.worker.watch import inputs, loaders
from trainspeed.worker.watch.fast import state
from trainspeed.worker.watch.fast.pools import KEEPS_STATE, Pool, StateChanged, Workers

NOTED_BATCHES = 4
# A tensor from a worker holds a file open. Up to this size, a script may well keep one from every step.
SMALL_BYTES = 2**20
MOST_WORKERS, MOST_WORKERS_PER_CORE = 32, 8
# Up to this many batches, starting workers for each epoch is a part of the cost.
SHORT_EPOCH = 48


def _ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _is_under_main_guard() -> bool:
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"):
        frame = frame.f_back
    source = "".join(linecache.getlines(frame.f_code.co_filename)) if frame else ""
    guards = (node for node in ast.parse(source).body if isinstance(node, ast.If))
    return any(
        ast.unparse(node.test) == "__name__ == '__main__'" and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        for node in guards
    )


def _changing_samplers(loader: Any) -> list[Any]:
    """Those that may heed the training. A library's samplers know only of epochs, but may wrap one of the script's."""
    found, sampler = [], loader._index_sampler
    while sampler is not None:
        if not type(sampler).__module__.startswith(("torch.", "accelerate.", "transformers.", "lightning.")):
            return [sampler]
        found += [sampler.weights] if hasattr(sampler, "weights") else []
        sampler = vars(sampler).get("batch_sampler", vars(sampler).get("sampler"))
    return found


def obstacle(loader: Any) -> str | None:
    """Why its workers must stay as they are."""
    if isinstance(loader.dataset, IterableDataset):
        return "it reads an IterableDataset, whose samples could come twice or not at all with other workers"
    if type(loader)._get_iterator is not DataLoader._get_iterator or not getattr(loader, "in_order", True):
        return "it is of a kind that we do not know"
    if reason := state.why_not_in_workers([loader.dataset, loader.collate_fn], has_workers=loader.num_workers > 0):
        return f"its dataset {reason}"
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if not loader.num_workers and method != "fork" and not _is_under_main_guard():
        return 'workers would run the whole script again, as it has no `if __name__ == "__main__":`'
    return None


class Feeder:
    """For one of the script's loaders, which it does not keep alive."""

    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        # None while the script's own settings hold.
        self.workers: Workers | None = None
        self.fault: str | None = None
        self._pool: Pool | None = None
        self.stays_alive = False
        self._pool_state = self._pools_made = self.batch_bytes = self._batches_noted = self._noted_state = 0
        self._feed: Callable[[], _Feed | None] = lambda: None

    def keeps_workers_alive(self) -> bool:
        """From epoch to epoch. They hold a copy of the dataset, so we must be sure to see any change to that."""
        loader: Any = self.loader()
        return bool(loader.persistent_workers or state.shows_every_change(loader.dataset, loader.collate_fn))

    def note_batch(self, batch: Any, is_first: bool) -> None:
        """Before anything is changed. Between two epochs the script may change its dataset as it likes."""
        self.batch_bytes = max(self.batch_bytes, _bytes_of(batch))
        has_workers = self.loader().num_workers  # type: ignore[union-attr]
        if not (self._batches_noted or has_workers or host.optional(lambda: pickle.dumps(batch))):
            self.fault = "its batches cannot be sent from a worker, as they cannot be pickled"
        if self._batches_noted < NOTED_BATCHES:
            before, self._noted_state = self._noted_state, self.shared_state()
            if self._batches_noted and not is_first and before != self._noted_state:
                self.fault = KEEPS_STATE
            self._batches_noted += 1

    def shared_state(self, is_thorough: bool = True) -> int:
        """What workers would see too late if it changed. The script's own workers never see its dataset change."""
        loader: Any = self.loader()
        dataset = [] if loader.num_workers else [loader.dataset, loader.collate_fn]
        return state.fingerprint(*_changing_samplers(loader), *dataset, is_thorough=is_thorough)

    def epoch_length(self) -> float:
        return host.optional(lambda: len(self.loader())) or math.inf  # type: ignore[arg-type]

    def _room_for_workers(self) -> int:
        """In time, a forked worker may copy much of what the script holds. Its batches lie in shared memory."""
        each = max(2**27, (host.resident_memory() or 0) // 4, 4 * self.batch_bytes)
        shared = host.optional(lambda: shutil.disk_usage("/dev/shm").free) or math.inf
        return int(min((host.available_memory() or 0) / each, shared / max(1, 4 * self.batch_bytes)) / _ranks_here())

    def better_workers(self, waiting_share: float, is_on_card: bool) -> Workers | None:
        """Twice as many as would just keep up. More than the cores help only if they wait, as for slow storage."""
        loader: Any = self.loader()
        now, cores = (
            self.workers.number if self.workers else loader.num_workers,
            max(1, host.usable_cores() // _ranks_here()),
        )
        number = now
        if waiting_share:
            most = cores if now < cores else min(4 * now, MOST_WORKERS_PER_CORE * cores)
            wanted = math.ceil(2 * max(1, now) / (1 - waiting_share))
            number = max(now, min(wanted, most, MOST_WORKERS, now + self._room_for_workers()))
        better = Workers(number, is_on_card or loader.pin_memory)
        is_own = number == loader.num_workers and better.pins_memory == loader.pin_memory
        restarts_often = (
            not loader.persistent_workers and self.epoch_length() <= SHORT_EPOCH and self.keeps_workers_alive()
        )
        return None if not number or better == self.workers or (is_own and not restarts_often) else better

    def worker_ids(self) -> tuple[int, ...]:
        return self._pool.worker_ids() if self._pool else ()

    def pool(self, workers: Workers | None, seed: int) -> Pool:
        loader: Any = self.loader()
        dataset_state, kept = state.fingerprint(loader.dataset, loader.collate_fn), self._pool
        is_idle = workers and kept and (kept.workers, self._pool_state) == (workers, dataset_state) and not kept.is_busy
        if kept and is_idle and self.stays_alive:
            return kept
        self.stays_alive = self.keeps_workers_alive()
        self._pools_made += 1
        pool = Pool(self.loader(), workers, (seed + self._pools_made) % 2**63)
        if workers:
            self._pool, self._pool_state = pool, dataset_state
        return pool

    def give_up(self, fault: str) -> None:
        self.workers, self.fault, self._pool = None, self.fault or fault, None

    def let_go(self) -> None:
        """Of workers that are no longer wanted."""
        if self._pool and self._pool.workers != self.workers:
            self._pool = None

    def new_iterator(self) -> Any:
        """One that starts no workers, and draws the same random numbers as the script's own. None to leave it."""
        loader: Any = self.loader()
        if not self.workers or not loader.num_workers or loader.persistent_workers or self._is_in_use():
            return None
        twin = copy.copy(loader)
        twin.num_workers = twin.timeout = 0
        iterator = _SingleProcessDataLoaderIter(twin)
        first = list(islice(iterator._sampler_iter, 1))  # With workers, the sampler begins at once.
        iterator._sampler_iter = chain(first, iterator._sampler_iter)
        self.attend(iterator)
        return iterator

    def _is_in_use(self) -> bool:
        """By an epoch that is still going on. A second one beside it is left to the script's own workers."""
        feed = self._feed()
        return bool(feed and feed.is_going_on())

    def attend(self, iterator: Any) -> None:
        """Before each batch, and for a new epoch."""
        if (feed := vars(iterator).get("_next_data")) and feed.is_of(iterator):
            return
        vars(iterator).pop("_next_data", None)
        if self.workers and type(iterator) in (_SingleProcessDataLoaderIter, _MultiProcessingDataLoaderIter):
            if self._is_in_use():
                return
            if self._pool:
                self._pool.is_busy = False
            iterator._next_data = feed = _Feed(self, iterator)
            self._feed = weakref.ref(feed)


class _Feed:
    """Takes the place of one iterator's `_next_data`, for the rest of its epoch."""

    def __init__(self, feeder: Feeder, iterator: Any) -> None:
        self._feeder, self._iterator, self._seed = feeder, weakref.ref(iterator), iterator._base_seed
        self._loader: Any = feeder.loader()  # A script may keep only the iterator.
        self._errors: list[Exception] = []
        self._rest = _counted(iterator._sampler_iter, loaders.sizes_of(iterator), self._errors)
        self._nothing = iterator._sampler_iter = iter(list[Any]())
        # The script's own workers first deliver what they have been asked for. Then come our pools, in this order.
        self._own_have_more = type(iterator) is _MultiProcessingDataLoaderIter
        self._pools: deque[Pool] = deque()
        self._workers: Workers | bool | None = False
        self._state: int | None = None
        self._has_ended = False

    def is_of(self, iterator: Any) -> bool:
        """An iterator with persistent workers serves the next epoch too, with new indices."""
        return iterator._sampler_iter is self._nothing

    def is_going_on(self) -> bool:
        return not self._has_ended and (iterator := self._iterator()) is not None and self.is_of(iterator)

    def _add_pool(self, workers: Workers | None, rest: Iterator[Any]) -> None:
        self._pools.append(pool := self._feeder.pool(workers, self._seed))
        self._workers = workers
        pool.begin(rest)
        pool.start()

    def _follow_feeder(self) -> None:
        if self._workers != self._feeder.workers:
            for pool in self._pools:
                pool.relay.rest = iter(())
            self._add_pool(self._feeder.workers, self._rest)

    def _look_for_changes(self) -> None:
        if self._workers:
            before, self._state = self._state, self._feeder.shared_state(is_thorough=False)
            if before not in (None, self._state):
                raise StateChanged(KEEPS_STATE)

    def _start_over(self, error: Exception) -> None:
        """With the script's own settings, from the first batch that it has not had. A fault of its own comes again."""
        self._feeder.give_up(
            KEEPS_STATE if KEEPS_STATE in str(error) else f"our workers failed with {faults.one_line(error)}"
        )
        pending = [indices for pool in self._pools for indices in pool.relay.pending]
        self._pools.clear()
        self._rest = chain(pending, self._rest)
        self._add_pool(None, self._rest)

    def __call__(self) -> Any:
        try:
            return self._next()
        except StopIteration:
            self._has_ended = True
            raise
        except _OurFault as fault:
            self._start_over(fault.args[0])
        return self()

    def _next(self) -> Any:
        try:
            self._follow_feeder()
            self._look_for_changes()
        except Exception as error:
            raise _OurFault(error) if self._workers or self._feeder.workers else error from None
        while self._own_have_more:
            try:
                return _MultiProcessingDataLoaderIter._next_data(self._iterator())  # type: ignore[arg-type]
            except StopIteration:
                self._own_have_more = False
        while self._pools:
            pool = self._pools[0]
            try:
                batch = next(pool)
            except StopIteration:
                self._pools.popleft()
                continue
            except Exception as error:
                if pool.workers:
                    raise _OurFault(error) from None
                pool.relay.pending.popleft()
                raise
            pool.relay.pending.popleft()
            return _out_of_shared_memory(batch) if pool.workers and not self._loader.num_workers else batch
        raise self._errors.pop() if self._errors else StopIteration


class _OurFault(Exception):
    """Holds an error that came from our workers or from starting them."""


def _counted(all_indices: Iterator[Any], sizes: deque[int | None], errors: list[Exception]) -> Iterator[Any]:
    """An error of the script's sampler is kept until the batches before it have been delivered."""
    try:
        for indices in all_indices:
            sizes.append(loaders.size_of(indices))
            yield list(indices) if type(indices) is list else copy.deepcopy(indices)  # It may fill the same list again.
    except Exception as error:
        errors.append(error)


def _out_of_shared_memory(batch: Any) -> Any:
    for _, each in inputs.tensors_in(batch):
        if type(each) is torch.Tensor and not each.is_sparse and each.is_shared() and each.nbytes <= SMALL_BYTES:
            each.data = each.data.clone()
    return batch


def _bytes_of(batch: Any) -> int:
    return sum(each.nbytes for _, each in inputs.tensors_in(batch) if type(each) is torch.Tensor and not each.is_sparse)
