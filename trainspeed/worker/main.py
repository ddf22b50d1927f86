"""A worker's request loop: one JSON line in, one out, on pipes that the model cannot print to."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from trainspeed.spec.config import FRAMEWORK_NAMES
from trainspeed.worker import faults

BACKENDS = {name: f"trainspeed.worker.{name}.backend" for name in FRAMEWORK_NAMES}


def load_backend(framework: str) -> ModuleType:
    return importlib.import_module(BACKENDS[framework])


def write_message(descriptor: int, message: dict[str, Any]) -> None:
    # The first newline ends whatever a killed worker left half written.
    data = memoryview(f"\n{json.dumps(message)}\n".encode())
    while data:
        data = data[os.write(descriptor, data) :]


def read_messages(descriptor: int) -> Iterator[dict[str, Any]]:
    pending = b""
    while chunk := os.read(descriptor, 65536):
        *lines, pending = (pending + chunk).split(b"\n")
        for line in filter(None, lines):
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def _listen(requests: int, replies: int, inbox: queue.SimpleQueue[dict[str, Any]], backends: list[Any]) -> None:
    for message in read_messages(requests):
        if message["op"] == "progress":  # asked of a worker that seems stuck
            write_message(replies, {"progress": backends[0].progress() if backends else 0})
        else:
            inbox.put(message)
    # The pipe closes when the parent is done or dead, whatever the model is doing.
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def serve(framework: str, requests: int, replies: int) -> None:
    faulthandler.enable()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # When the host runs out of memory, the kernel ends this process first.
    inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    backends: list[Any] = []
    threading.Thread(target=_listen, args=(requests, replies, inbox, backends), daemon=True).start()
    while True:
        request = inbox.get()
        try:
            if not backends:
                backends.append(load_backend(framework).Backend())
            reply = {"result": getattr(backends[0], request.pop("op"))(**request)}
        except (Exception, SystemExit) as error:
            reply = {"fault": faults.describe(error)}
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        write_message(replies, reply)


def main(framework: str) -> None:
    """A spawned worker: the protocol arrives on standard input and output, and moves out of the way."""
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    serve(framework, requests, replies)
