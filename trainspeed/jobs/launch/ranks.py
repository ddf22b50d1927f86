"""Several ranks that answer as one worker does.

With --procs this process is the parent of all ranks. Under torchrun every process is the parent of one;
they exchange each answer, so that all take the same decisions.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from typing import Any

from trainspeed.jobs.launch import rank_faults
from trainspeed.jobs.launch.rank_faults import Report
from trainspeed.jobs.launch.workers import TICK_S, Launcher, Worker, WorkerFault
from trainspeed.spec.config import Config

# After the first fault, the other ranks have this long to report theirs: the first may be only a victim.
GRACE_S = 1.0
JOIN_S = 120.0
LAST_WORD_S = 15.0


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def is_first_rank() -> bool:
    """Whether this process is the one that prints and saves."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def planned_layout(config: Config) -> dict[str, int]:
    """For the row of a job that fails before its ranks can say where they are."""
    if not under_torchrun():
        return {"world_size": config.procs or 1}
    names = {"world_size": "WORLD_SIZE", "nodes": "GROUP_WORLD_SIZE", "devices_per_node": "LOCAL_WORLD_SIZE"}
    return {column: int(os.environ[name]) for column, name in names.items()}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Relay:
    """This process's line to the other processes of a torchrun job, through a worker that holds no device."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.worker, self.turn = launcher.start(timeout + JOIN_S), 0
        self.worker.call("open_mailbox", timeout=min(timeout, JOIN_S))

    @classmethod
    def of(cls, launcher: Launcher, timeout: float) -> Relay:
        launcher.relay = launcher.relay or cls(launcher, timeout)
        return launcher.relay

    def post(self, name: object, value: Any) -> None:
        self.worker.call("post", key=f"{self.turn}/{name}", text=json.dumps(value))

    def read(self, names: list[Any], wait_s: float = 0) -> list[Any]:
        texts = self.worker.call("read", keys=[f"{self.turn}/{name}" for name in names], wait_s=wait_s)["texts"]
        return [text and json.loads(text) for text in texts]

    def leave(self) -> None:
        """torchrun ends all ranks as soon as one fails, so none may exit before rank 0 has saved."""
        self.turn = -1
        with contextlib.suppress(WorkerFault):
            self.post(os.environ["RANK"], True)
            self.read(list(range(int(os.environ["WORLD_SIZE"]))) if is_first_rank() else [0], LAST_WORD_S)


class Team:
    def __init__(self, config: Config, launcher: Launcher) -> None:
        self.timeout, self._op = config.timeout, ""
        self._relay = Relay.of(launcher, config.timeout) if under_torchrun() else None
        self._folder = tempfile.mkdtemp(prefix="trainspeed-")
        if self._relay:
            self.size, here = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
            seats = {int(os.environ["RANK"]): int(os.environ["LOCAL_RANK"])}
            node, meeting = (
                int(os.environ["GROUP_RANK"]),
                {"prefix": f"{os.environ['TORCHELASTIC_RESTART_COUNT']}/{self._relay.turn}"},
            )
        else:
            self.size = here = config.procs or 1
            seats = {rank: rank for rank in range(self.size)}
            node, meeting = 0, {"file": os.path.join(self._folder, "meeting")}
        self._meeting = {**meeting, "one_machine": here == self.size}
        shared = {"local_size": here, "node": node} | ({"port": _free_port()} if config.framework == "oneflow" else {})
        self._seats = {rank: {"rank": rank, "local_rank": local, **shared} for rank, local in seats.items()}
        self._workers: dict[int, Worker] = {rank: launcher.start(config.timeout) for rank in seats}

    def send(self, op: str, **arguments: Any) -> None:
        self._op = op
        for rank, worker in self._workers.items():
            worker.send(op, **arguments, **({"seat": self._seats[rank]} if op == "open" else {}))

    def call(self, op: str, tick: Callable[[], None] | None = None, **arguments: Any) -> dict[str, Any]:
        self.send(op, **arguments)
        return self.receive(tick)

    def receive(self, tick: Callable[[], None] | None = None) -> dict[str, Any]:
        op = self._op
        timeout = min(self.timeout, JOIN_S) if op in ("open", "join") else self.timeout
        if self._relay:
            self._relay.turn += 1
        own = self._own_reports(timeout, tick)
        reports = self._exchange(own, timeout, tick) if self._relay else [own[rank] for rank in range(self.size)]
        if error := rank_faults.failure(reports, op, timeout):
            raise error
        result = rank_faults.merge([report["result"] for report in reports if report])
        if op == "open":
            joined = self.call("join", tick, world_size=self.size, meeting=self._meeting, timeout=self.timeout)
            result |= {"backend": joined["backend"], "world_size": self.size}
        return result

    def _own_reports(self, timeout: float, tick: Callable[[], None] | None) -> dict[int, Report]:
        reports: dict[int, Report] = {}
        give_up_at = float("inf")
        while waiting := {rank: worker for rank, worker in self._workers.items() if rank not in reports}:
            if time.monotonic() > give_up_at or any(worker.is_overdue(timeout) for worker in waiting.values()):
                return reports | {rank: {"stuck": worker.progress()} for rank, worker in waiting.items()}
            for rank, worker in waiting.items():
                if report := rank_faults.poll(worker, TICK_S / len(waiting)):
                    reports[rank] = report
            if len(reports) < len(self._workers):
                if any("fault" in report for report in reports.values()) or self._is_alarmed():
                    give_up_at = min(give_up_at, time.monotonic() + GRACE_S)
                if tick:
                    tick()
        return reports

    def _is_alarmed(self) -> bool:
        return bool(self._relay and self._relay.read(["alarm"])[0])

    def _exchange(self, own: dict[int, Report], timeout: float, tick: Callable[[], None] | None) -> list[Report | None]:
        assert self._relay
        ((rank, report),) = own.items()
        self._relay.post(rank, report)
        if "result" not in report:
            self._relay.post("alarm", True)
        give_up_at = time.monotonic() + timeout + LAST_WORD_S
        while not all(reports := self._relay.read(list(range(self.size)), TICK_S)) and time.monotonic() < give_up_at:
            if self._is_alarmed():
                give_up_at = min(give_up_at, time.monotonic() + LAST_WORD_S)
            if tick:
                tick()
        return reports

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        shutil.rmtree(self._folder, ignore_errors=True)
