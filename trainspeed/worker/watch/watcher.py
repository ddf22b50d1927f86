"""Turns the updates and batches of one process into steps, and sends them to the reporter."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from trainspeed import encoding, protocol
from trainspeed.machine import Machine
from trainspeed.watch_messages import WatchedLoader, WatchedScript, WatchedSteps, Watching
from trainspeed.worker import host
from trainspeed.worker.torch import devices, parallel, precision
from trainspeed.worker.torch.optimizers import name_of
from trainspeed.worker.watch import places
from trainspeed.worker.watch.clocks import CudaClock, HostClock
from trainspeed.worker.watch.lead import Lead

SEND_EVERY_S = 1.0
# If so many messages lie unread, the reporter has gone.
MOST_UNREAD = 600
# The steps in which synchronisations are looked for, and how often an update checks whether the card is behind.
LOOKED_AT, BEHIND_EVERY = range(4, 8), 32
# Marks on the card cost the host about 0.1 ms a step. So for steps shorter than this, they are made only while the card
# is behind, when the host has time to spare. While the card keeps up, the host's clock tells the same times.
SHORT_STEP_S = 0.02
# More batches than this between two updates are an evaluation, whose waits are of no interest.
MOST_WAITS = 512
# In place of a mark, for a wait that the host's clock measures.
ON_HOST = object()


@dataclass
class _Interval:
    """What has happened since the latest update."""

    # For each loader: its batches, and their samples.
    fetched: dict[int, list[Any]] = field(default_factory=dict)
    # Two marks on the card for each wait. By the host's clock, the wait is `loading_s`.
    waits: list[Any] = field(default_factory=list)
    restart_s: dict[int, float] = field(default_factory=dict)
    checkpoint_s: float = 0.0
    loading_s: float = 0.0


class Watcher:
    def __init__(self, asked: Watching) -> None:
        self.asked, self.thread = asked, threading.get_ident()
        # What the hooks have seen.
        self.places: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
        self.autocast: dict[str, str | None] = {}
        self.backward_place: str | None = None
        self.depth, self.steps, self._has_updated = 0, 0, False
        self.stop_reason: str | None = None
        # The one in use, from the first update on, and the card's own if there is one.
        self.clock: HostClock | None = None
        self._card_clock: CudaClock | None = None

        self._interval, self._pending = _Interval(), deque[tuple[HostClock, Any, Any, list[Any], float, list[Any]]]()
        self._loader: tuple[int, WatchedLoader] | None = None
        self._lead = Lead()
        self._optimizers: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._synchronisations, self._behind, self._before_update = places.Synchronisations(), [0, 0], None
        self._is_behind, self._host_clock = True, HostClock()
        self._sent, self._last_step = 0, asked.steps

    def fetching(self) -> tuple[Any, float]:
        """A mark for the start of a wait, or None where no wait is measured; and the time."""
        mark = None
        if self.clock and threading.get_ident() == self.thread:
            if self.clock is self._host_clock:
                mark = ON_HOST
            elif len(self._interval.waits) < 2 * MOST_WAITS and not self.clock.is_paused():
                mark = self.clock.mark()
        return mark, time.perf_counter()

    def fetched(self, loader: tuple[int, WatchedLoader], samples: int | None, started: Any, seconds: float) -> None:
        flop_counter = self._interval.fetched.setdefault(loader[0], [0, 0])
        flop_counter[0] += 1
        flop_counter[1] = None if samples is None or flop_counter[1] is None else flop_counter[1] + samples
        self._loader, self.depth = loader, 0
        if started is not None and self.clock:
            self._interval.loading_s += seconds
            if started is not ON_HOST:
                self._interval.waits += started, self.clock.mark()

    def restarted(self, loader: int, seconds: float) -> None:
        self._interval.restart_s[loader] = self._interval.restart_s.get(loader, 0) + seconds

    def saved(self, seconds: float) -> None:
        self._interval.checkpoint_s += seconds

    def updating(self) -> None:
        self.depth += 1
        if self.steps % BEHIND_EVERY == 3 and self._card_clock and not self._card_clock.is_paused():
            self._before_update = self._card_clock.mark()

    def updated(self, optimizer: Any) -> bool:
        """Returns whether the script is to end here."""
        self._has_updated = True
        if self.depth > 1:  # One optimizer's step is inside another's.
            self.depth -= 1
            return False
        self.depth = 0
        if self._before_update is not None and self._card_clock:
            self._is_behind, self._before_update = not self._card_clock.has_passed(self._before_update), None
            self._behind[self._is_behind] += 1
        if id(optimizer) != self._lead.optimizer and optimizer not in self._optimizers:
            self._optimizers[optimizer] = None
            self._note_optimizers()
            if self._lead.optimizer not in map(id, self._optimizers):  # The new one replaces it.
                self._lead = Lead()
        if not self._lead.marks_a_step(id(optimizer)):
            return False
        if not self.clock:
            self._begin(optimizer)
        else:
            self.end_step(skipped=False)
        return self.is_over()

    def scaling(self) -> None:
        self._has_updated = False

    def scaled(self, optimizer: Any) -> None:
        """A GradScaler has updated this optimizer, or has left the update out."""
        if not self._has_updated and id(optimizer) == self._lead.optimizer:
            self._lead.marks_a_step(id(optimizer))
            self.end_step(skipped=True)

    def _begin(self, optimizer: Any) -> None:
        device = optimizer.param_groups[0]["params"][0].device
        self._card_clock = CudaClock(device) if device.type == "cuda" else None
        clock = self._card_clock or self._host_clock
        self._device, self.thread, self._first_update_at = device, threading.get_ident(), time.time()
        self._reports = bool(self.asked.folder) and not parallel.rank() and self._claim()
        self._world_size = torch.distributed.get_world_size() if parallel.has_joined() else 1
        if self._reports:
            described = devices.describe(device), host.describe(), devices.software(device)
            self._machine = Machine(*described, torch.get_num_threads())
        self._training_loader = self._loader
        self._began = self._sent_at = self._latest_at = time.perf_counter()
        self.clock, self._latest, self._interval, self.steps = clock, clock.mark(), _Interval(), 1
        self._sent_at -= SEND_EVERY_S  # The reporter learns of the card after the next step.

    def _claim(self) -> bool:
        """Of several processes that train without being ranks of one job, the first is reported."""
        try:
            os.mkdir(os.path.join(str(self.asked.folder), "claimed"))
        except OSError:
            return False
        return True

    def end_step(self, skipped: bool) -> None:
        if not self.clock or (self._card_clock and self._card_clock.is_paused()):
            return
        now = time.perf_counter()
        interval, loader = self._interval, self._loader[0] if self._loader else 0
        batches, samples = interval.fetched.pop(loader, (0, None))
        others = sum(count for count, _ in interval.fetched.values()) if interval.fetched else 0
        if others:  # They may be trained on, or be for validation.
            samples = None
        host_s, self._latest_at = now - self._latest_at - interval.loading_s, now
        figures = [batches, others, samples, interval.restart_s.get(loader, 0), interval.checkpoint_s, skipped, host_s]
        earlier, self._latest, self._interval = self._latest, self.clock.mark(), _Interval()
        self._pending.append((self.clock, earlier, self._latest, interval.waits, interval.loading_s, figures))
        if self._card_clock and self.steps % BEHIND_EVERY == 3:
            needed = self._card_clock if self._is_behind or host_s > SHORT_STEP_S else self._host_clock
            if needed is not self.clock:
                self.clock, self._latest = needed, needed.mark()
        if batches:
            self._training_loader = self._loader
        self.steps += 1
        if self.steps <= LOOKED_AT.stop and self._card_clock:
            self._look_for_synchronisations()
        if self.asked.max_time and not self.stop_reason and now - self._began >= self.asked.max_time:
            self._agree_on_last_step(now)
        if now - self._sent_at >= SEND_EVERY_S:
            (self._card_clock or self.clock).refresh()
            self.send()

    def _look_for_synchronisations(self) -> None:
        if self._synchronisations.is_on:
            self._synchronisations.count_step()
        if self.steps == LOOKED_AT.start:
            self._synchronisations.start()
        elif self.steps == LOOKED_AT.stop:
            self._synchronisations.stop()

    def _agree_on_last_step(self, now: float) -> None:
        """A rank that went on alone would wait for the others forever. They all get here within a second."""
        last = self.steps
        if self._world_size > 1:
            proposal = str(self.steps + 2 + round(self.steps / (now - self._began)))
            store = torch.distributed.distributed_c10d._get_default_store()
            last = int(store.compare_set("trainspeed/last step", "", proposal))
        if not self._last_step or last < self._last_step:
            self._last_step, self.stop_reason = last, "max_time"

    def is_over(self) -> bool:
        if self._last_step and self.steps >= self._last_step:
            self.stop_reason = self.stop_reason or "steps"
            return True
        return False

    def _note_optimizers(self) -> None:
        """Now, since by the script's end they may be gone."""
        optimizers = list(self._optimizers)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        weights = {id(weight): weight for group in groups for weight in group["params"]}.values()
        self._weights = sum(weight.numel() for weight in weights), precision.dtype_of_most(weights)
        is_fused = all(group.get("fused") for group in groups)
        self._optimizer = name_of(optimizers), is_fused, self.places.get(optimizers[0])

    def _described(self) -> WatchedScript:
        name, is_fused, place = self._optimizer
        dynamo = getattr(torch, "_dynamo", None)
        return WatchedScript(
            self._machine,
            self._world_size,
            *self._weights,
            autocast=self.autocast.get(self._device.type),
            setup=precision.with_tf32_flags(protocol.Setup(name, threads=torch.get_num_threads())),
            is_compiled=bool(dynamo and dynamo.utils.counters.get("stats", {}).get("unique_graphs")),
            is_fused=is_fused,
            optimizer_place=place,
            backward_place=self.backward_place,
            loader=self._training_loader and self._training_loader[1],
            synchronisations=self._synchronisations.in_every_step(),
            peak_memory_bytes=devices.peak_memory(self._device),
            behind_share=self._behind[True] / sum(self._behind) if sum(self._behind) else None,
        )

    def _finished_steps(self) -> list[list[Any]]:
        """Those that the device has got through."""
        steps = []
        while self._pending and self._pending[0][0].has_passed(self._pending[0][2]):
            clock, start, end, waits, loading_s, figures = self._pending.popleft()
            if isinstance(clock, CudaClock):
                steps.append([clock.between(start, end), sum(map(clock.between, waits[::2], waits[1::2])), *figures])
                clock.release([start, *waits])
            else:
                steps.append([end - start, loading_s, *figures])
        return steps

    def send(self, fault: str | None = None) -> None:
        if not self.clock:
            return
        steps, self._sent_at = [] if fault else self._finished_steps(), time.perf_counter()
        if not self._reports:
            return
        ended = self.stop_reason if self.is_over() else None
        text = encoding.encode(WatchedSteps(steps, self._first_update_at, self._described(), ended, fault))
        folder = str(self.asked.folder)
        with open(partial := os.path.join(folder, "partial"), "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(partial, os.path.join(folder, f"{self._sent}.json"))
        self._sent += 1
        self._reports = not os.path.exists(os.path.join(folder, f"{self._sent - MOST_UNREAD}.json"))

    def finish(self, fault: str | None = None) -> None:
        """Training is over, so now the last steps may be waited for."""
        self._synchronisations.stop()
        if self._card_clock and not fault:
            self._card_clock.mark().synchronize()
        self.send(fault)
