"""Put what the workers reported together into a Run, leaving out whatever is private."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timezone
from statistics import fmean
from typing import Any

import trainspeed
from trainspeed import privacy, summary
from trainspeed.jobs import planning, telemetry
from trainspeed.jobs.launch import ranks
from trainspeed.jobs.launch.workers import WorkerFault
from trainspeed.jobs.sampling import stop_reason
from trainspeed.jobs.session import Session
from trainspeed.names import UNKNOWN_DEVICE, canonical_device
from trainspeed.record import COLUMNS, Run, timestamp
from trainspeed.results import plausibility
from trainspeed.spec.config import Config
from trainspeed.spec.frameworks import FRAMEWORKS
from trainspeed.spec.registry import ModelRef

DETAILS = (
    "cores",
    "host_memory_bytes",
    "variables",
    "settings",
    "trained_share",
    "loss_scale",
    "profile",
    "fallbacks",
    "images",
    "rank_details",
    "weight_spread",
    "alone_s",
    "straggler",
)
# Below this share of the parameters, the backward pass is far cheaper than the counts assume.
PARTLY_TRAINED = 0.5


def assemble(
    model: ModelRef,
    config: Config,
    facts: Mapping[str, Any],
    sessions: Sequence[Session],
    fallbacks: Mapping[str, str],
    fault: WorkerFault | None = None,
) -> Run:
    def scrub(text: str) -> str:
        return privacy.scrub(text, [os.path.dirname(model.file)])

    known: dict[str, Any] = asdict(config) | {"profile": None, "steps": None, "repeats": None}
    if config.mode == "train":
        known["optimizer"] = config.optimizer or facts.get("default_optimizer")
    known |= facts
    for session in sessions[:1]:
        known |= session.facts
    known |= {
        "precision": planning.effective_precision(config.precision, known),
        "model": model.name,
        "model_hash": model.content_hash,
        "clipped": bool(config.clip) if config.mode == "train" else None,
        "flags": ("fallback",) if fallbacks else (),
        "fallbacks": {part: scrub(reason) for part, reason in fallbacks.items()},
    }
    run = base_run(ranks.planned_layout(config) | known)
    if fault:
        return failed(run, fault, scrub(str(fault)))
    return plausibility.checked(_with_measurements(_with_telemetry(run, sessions), sessions)).sealed()


def base_run(facts: Mapping[str, Any]) -> Run:
    """A run made now, from those of the facts that are columns or details."""
    known: dict[str, Any] = {"nodes": 1, "devices_per_node": facts.get("world_size", 1), **facts} | {
        "created_at": timestamp(datetime.now(timezone.utc)),
        "device": canonical_device(facts.get("device", UNKNOWN_DEVICE)),
        "trainspeed_version": trainspeed.__version__,
    }
    details = {name: known[name] for name in DETAILS if known.get(name) not in (None, {})}
    return Run(**{name: value for name, value in known.items() if name in COLUMNS}, details=details)


def failed(run: Run, fault: WorkerFault, cause: str) -> Run:
    has_half = "bf16" in FRAMEWORKS[run.framework].precisions
    remedy = f" at batch {run.batch_size}; try a smaller -b or -s" + ", or --precision bf16" * has_half
    return replace(run, status=fault.status, error=f"{cause}{remedy * (fault.status == 'oom')}.").sealed()


def _with_measurements(run: Run, sessions: Sequence[Session]) -> Run:
    samples = summary.joined(session.sampler.samples for session in sessions)
    raised = {
        "partly_trained": run.details.get("trained_share", 1) < PARTLY_TRAINED,
        "straggler": "straggler" in run.details,
        "host_bound": run.limited_by == "host",
        "spilled": any(session.facts.get("spilled") for session in sessions),
    }
    run = replace(
        run,
        warmup_steps=sessions[0].sampler.warmup_steps,
        stop_reason=stop_reason(session.sampler for session in sessions),
        peak_memory_bytes=max(session.facts.get("peak_memory_bytes") or 0 for session in sessions) or None,
        flags=(*run.flags, *(flag for flag, is_raised in raised.items() if is_raised)),
        details={**run.details, "warmup": [[s.steps, s.seconds] for s in sessions[0].sampler.warmup]},
    )
    return summary.with_samples(run, samples)


def _with_telemetry(run: Run, sessions: Sequence[Session]) -> Run:
    reports = [telemetry.summarise(s.readings, s.other_load, s.card.limits()) for s in sessions if s.card]
    if not reports:
        return run
    columns = {
        name: round(fmean(values), 1)
        for name in reports[0][0]
        if (values := [report[0][name] for report in reports if report[0][name] is not None])
    }
    _, details, _ = max(reports, key=lambda report: len(report[2]))
    flags = set(run.flags).union(*(report[2] for report in reports))
    return replace(run, **columns, flags=tuple(flags), details={**run.details, "telemetry": details})  # type: ignore[arg-type]
