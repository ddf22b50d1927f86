"""Samples the script's stack, to find the lines that take time outside its models and loaders."""

from __future__ import annotations

import _thread
import contextlib
import random
import sys
import time
from collections.abc import Callable
from types import FrameType

from trainspeed.features.watch.worker import places

# Each sample takes the GIL from the script, so samples become rarer as the training goes on. The
# interval is the training's age divided by `SAMPLES_PER_AGE`, within these bounds.
MIN_INTERVAL_S = 0.01
MAX_INTERVAL_S = 0.2
SAMPLES_PER_AGE = 150
MAX_SAMPLES_PER_STEP = 1000


def _is_in_optimizer(innermost_frame: FrameType | None, user_frame: FrameType) -> bool:
    """Returns whether the user's line is in an optimizer's method, but outside the timed part."""
    frame = innermost_frame
    while frame and frame is not user_frame:
        if frame.f_globals.get("__name__") == "torch.optim.optimizer":
            return True
        frame = frame.f_back
    return False


class StackSampler:
    """A background thread that notes which line of the user's code is running.

    `thread_to_sample` returns the id of the training thread, or None while that thread is in a
    model, a backward pass, an optimizer or a loader.
    """

    def __init__(self, thread_to_sample: Callable[[], int | None]) -> None:
        self._thread_to_sample = thread_to_sample
        self._started_at = 0.0
        self.is_running = False
        # Each sample has the function's name, the place, and the seconds that it stands for.
        self.samples: list[tuple[str, str, float]] = []

    def start(self) -> None:
        """Starts the thread, or returns it to its highest rate if it is already running."""
        self._started_at = time.perf_counter()
        if not self.is_running:
            self.is_running = True
            # This avoids `threading`, because a script may wait for every thread listed there.
            _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        jitter = random.Random(0)
        due_at = time.perf_counter()
        with contextlib.suppress(Exception):
            while self.is_running:
                time.sleep(max(0.0, due_at - time.perf_counter()))
                now = time.perf_counter()
                age_s = now - self._started_at
                interval_s = min(MAX_INTERVAL_S, max(MIN_INTERVAL_S, age_s / SAMPLES_PER_AGE))
                # A long call that holds the GIL delays this thread. The sample then stands for all
                # the samples that were due in the meantime.
                was_due_at = due_at
                while due_at <= now:
                    # The jitter keeps the samples from always hitting the same part of a step.
                    due_at += interval_s * jitter.uniform(0.7, 1.3)
                thread = self._thread_to_sample()
                if thread and len(self.samples) < MAX_SAMPLES_PER_STEP:
                    self._take_sample(thread, due_at - was_due_at)

    def _take_sample(self, thread: int, seconds: float) -> None:
        innermost_frame = sys._current_frames().get(thread)
        frame = next(places.user_frames(innermost_frame), None)
        if frame and not _is_in_optimizer(innermost_frame, frame):
            place = places.format_line(frame.f_code.co_filename, frame.f_lineno or 0)
            self.samples.append((frame.f_code.co_name, place, seconds))
