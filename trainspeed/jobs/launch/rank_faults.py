"""Make one answer, or one fault that names its rank, out of what each rank reported."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from trainspeed.errors import InputError, TrainspeedError
from trainspeed.jobs.launch.workers import Worker, WorkerFault

# What a rank reported: {"result": …}, {"fault": …}, or, from one that is still busy, {"stuck": how far it got}.
Report = dict[str, Any]
# After a rank dies, the others fail like this. They are not the cause.
_LOST_PEER = re.compile(r"(?i)connection (closed|reset)|broken pipe|DistBackendError|DistNetworkError|NCCL|gloo")


def poll(worker: Worker, seconds: float) -> Report | None:
    try:
        result = worker.poll(seconds, patient=True)
    except InputError as error:
        return {"fault": {"status": "input", "message": str(error), "part": None}}
    except WorkerFault as fault:
        return {"fault": {"status": fault.status, "message": str(fault), "part": fault.part}}
    return None if result is None else {"result": result}


def _names(ranks: Sequence[int]) -> str:
    return f"Rank {ranks[0]}" if len(ranks) == 1 else f"Ranks {', '.join(map(str, ranks[:16]))}"


def failure(reports: Sequence[Report | None], op: str, timeout: float) -> TrainspeedError | None:
    """None stands for a rank whose own parent said nothing."""
    faults = [(rank, report["fault"]) for rank, report in enumerate(reports) if report and "fault" in report]
    causes = [(rank, fault) for rank, fault in faults if not _LOST_PEER.search(fault["message"])]
    causes.sort(key=lambda cause: "(Aborted)" in cause[1]["message"])  # OneFlow aborts when it loses a peer.
    if (silent := [rank for rank, report in enumerate(reports) if report is None]) and not causes:
        return WorkerFault("failed", f"{_names(silent)} never joined or went silent; look at that node's output")
    for rank, fault in (causes or faults)[:1]:
        if fault["status"] == "input":
            return InputError(fault["message"])
        return WorkerFault(fault["status"], f"Rank {rank}: {fault['message']}", fault["part"])
    if stuck := {rank: report["stuck"] for rank, report in enumerate(reports) if report and "stuck" in report}:
        behind = _names([rank for rank, progress in stuck.items() if progress == min(stuck.values())])
        what = "never joined" if op in ("open", "join") else "hung"
        return WorkerFault("failed", f"{behind} {what}: no answer for {timeout:g} s. If only slow, raise --timeout")
    return None


def merge(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Rank 0's result, with the worst of each figure that may differ, and all of them under `ranks`."""
    merged = {**results[0], "ranks": list(results)}
    for name in ("seconds", "skipped", "peak_memory_bytes", "spilled", "first_step_s", "compile_s"):
        if values := [result[name] for result in results if result.get(name) is not None]:
            merged[name] = max(values)
    return merged
