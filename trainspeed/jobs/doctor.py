"""What `doctor` sees, and what of it will limit or disturb a run."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainspeed import protocol
from trainspeed.jobs import telemetry
from trainspeed.jobs.launch.workers import Launcher
from trainspeed.machine import Device
from trainspeed.spec.config import Config

SLOWING_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "NVIDIA_TF32_OVERRIDE": "0",
}


def _busy_cores() -> float | None:
    """How many cores other programs use just now."""

    def ticks() -> tuple[int, int]:
        counts = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
        return sum(counts) - counts[3] - counts[4], sum(counts)

    try:
        busy, total = ticks()
        time.sleep(0.3)
        busy_later, total_later = ticks()
    except (OSError, ValueError):
        return None
    return round((os.cpu_count() or 1) * (busy_later - busy) / max(1, total_later - total), 1)


def _setting(pattern: str) -> set[str]:
    try:
        return {path.read_text().strip() for path in Path("/sys").glob(pattern)}
    except OSError:
        return set()


def _described(device: Device) -> dict[str, Any]:
    """A device's columns, what it can do, and NVML's readings where there are any."""
    card, readings = telemetry.Card.find(device.uuid) if device.type == "cuda" else None, {}
    if card:
        device, reading = replace(device, driver=card.driver()), card.read()
        readings = card.limits() | {
            "other_load_percent": card.other_load(),
            "temperature_c": reading.temperature_c,
            "slowdowns": [text for bits, text in telemetry.SLOWDOWNS.items() if (reading.slowdowns or 0) & bits],
        }
    return dict(**device.columns(), half=device.half, tf32=device.has_tf32, **readings)


def survey(device: str, launcher: Launcher) -> dict[str, Any]:
    """What `doctor --json` prints, but for the database and the findings."""
    with launcher.start(Config.timeout) as worker:
        machine, inventory = worker.call(protocol.Open(device)), worker.call(protocol.Survey())
    return dict(
        **asdict(machine.host),
        **asdict(machine.software),
        **_described(machine.device),
        threads=machine.threads,
        cpu_reason=machine.cpu_reason,
        node=machine.node,
        devices={name: _described(each) for name, each in inventory.devices.items()},
        packages=inventory.packages,
        compiler=inventory.has_compiler,
        available_memory_bytes=inventory.available_memory_bytes,
        busy_cores=_busy_cores(),
        on_battery="Discharging" in _setting("class/power_supply/BAT*/status"),
    )


def _card_findings(name: str, card: dict[str, Any]) -> Iterator[str]:
    if "slowdowns" not in card:
        if name.startswith("cuda"):
            yield f"{name} gives no power, clock or load readings; those need an NVIDIA card and nvidia-ml-py."
        return
    if (card["other_load_percent"] or 0) >= telemetry.BUSY_PERCENT:
        yield f"{name} is {card['other_load_percent']}% busy with other work. Stop that before measuring."
    if card["slowdowns"]:
        yield f"{name} is slowed by {' and '.join(card['slowdowns'])}. Check its cooling and power supply."
    limit, default = card["power_limit_w"], card["default_power_limit_w"]
    if limit and default and limit < 0.95 * default:
        yield f"{name} is limited to {limit:.0f} W of its usual {default:.0f} W, so it will be slower than others."


def findings(facts: dict[str, Any]) -> Iterator[str]:
    if facts["cpu_reason"]:
        yield f"Runs will use the CPU: {facts['cpu_reason']}."
    for name, card in facts["devices"].items():
        yield from _card_findings(name, card)
    if (facts["busy_cores"] or 0) >= 0.5:
        yield f"Other programs keep {facts['busy_cores']} cores busy, which slows CPU runs and small GPU steps."
    if facts["threads"] > facts["cores"]:
        yield f"PyTorch uses {facts['threads']} threads on {facts['cores']} usable cores. Pass --threads."
    if facts["on_battery"]:
        yield "The machine runs on its battery, which lowers clocks. Plug it in."
    if (facts["available_memory_bytes"] or 2**40) < 6 * 2**30:
        yield "Under 6 GiB of host memory is free; large models and CPU runs may need a smaller batch."
    if not facts["compiler"]:
        yield "No C++ compiler was found, so --compile will fail and --fast will go without it. Install g++."
    if facts["device_type"] == "cuda" and not facts["packages"]["triton"]:
        yield "Triton is missing, so --compile will fail on the GPU and --fast will go without it."
    if facts["device_type"] == "cuda" and facts["os"].startswith(("Windows", "WSL")):
        yield "This system spills to host memory when the card is full: a too large batch is slow, not `oom`."
    for name, value in SLOWING_VARIABLES.items():
        if facts["variables"].get(name) == value:
            yield f"{name}={value} slows GPU runs. Unset it."
