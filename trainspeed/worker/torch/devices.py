"""Choose a PyTorch device, and say what it is and what it can do."""

from __future__ import annotations

import os
import shutil
import warnings
from dataclasses import replace
from typing import Any

import torch

from trainspeed.machine import Device
from trainspeed.protocol import Seat
from trainspeed.spec.precisions import BF16, FP16
from trainspeed.worker import cards, faults, host


def _choose_cuda(wanted: str, seat: Seat | None) -> torch.device | str:
    """The card, or why none can be used."""
    if not torch.backends.cuda.is_built():
        card = ", although an NVIDIA driver is installed" if shutil.which("nvidia-smi") else ""
        return f"this build of PyTorch has no CUDA or ROCm support{card} (pytorch.org lists the GPU builds)"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"no GPU is visible with CUDA_VISIBLE_DEVICES={visible!r}"
        return str(caught[0].message).splitlines()[0] if caught else cards.NO_GPU
    device = torch.device("cuda", cards.index(wanted, count, seat))
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if not faults.is_out_of_memory(error):  # Otherwise the card works but is full; the run records that.
            return (
                f"this build of PyTorch cannot run on the {torch.cuda.get_device_name(device)} "
                f"({faults.one_line(error)}); for Maxwell, Pascal and Volta cards install the cu126 build"
            )
    return device


def _choose_other(wanted: str) -> torch.device | str:
    device = torch.device(wanted)
    if device.type == "mps" and not torch.backends.mps.is_available():
        return "MPS needs macOS on a Mac with a supported GPU"
    if device.type == "xpu" and (device.index or 0) >= torch.xpu.device_count():
        return f"PyTorch sees {torch.xpu.device_count()} Intel GPUs"
    return device


def choose(wanted: str, seat: Seat | None = None) -> tuple[torch.device, str | None]:
    """The device, and the reason if `auto` ended on the CPU."""
    first = _choose_cuda(wanted, seat) if wanted.startswith(("auto", "cuda")) else _choose_other(wanted)
    if isinstance(first, torch.device):
        return first, None
    _, reason = cards.fall_back(wanted, first)
    for other in map(_choose_other, ("mps", "xpu")):
        if isinstance(other, torch.device):
            return other, None
    return torch.device("cpu"), reason


def activate(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).set_device(device.index or 0)
    elif device.type == "cpu":
        host.cap_memory()


def synchronizer(device: torch.device) -> Any:
    return getattr(torch, device.type).synchronize


def _describe_cuda(device: torch.device) -> Device:
    card = torch.cuda.get_device_properties(device.index or 0)
    name, processors, uuid = card.name, card.multi_processor_count, str(getattr(card, "uuid", "")) or None
    if not torch.version.hip:
        return cards.nvidia(name, card.total_memory, card.major, card.minor, processors, uuid)
    arch = card.gcnArchName.split(":")[0]
    if name.endswith("Graphics"):  # Many different AMD cards report this one name.
        name = f"{name} ({arch}, {processors} CUs)"
    half = BF16 if arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")) else FP16
    return Device(name, "cuda", card.total_memory, arch, processors, half=half.name, uuid=uuid)


def describe(device: torch.device) -> Device:
    if device.type == "cuda":
        return _describe_cuda(device)
    if device.type == "xpu":
        card = torch.xpu.get_device_properties(device.index or 0)
        return Device(card.name, "xpu", card.total_memory, None, card.gpu_eu_count, card.driver_version, BF16.name)
    if device.type == "mps":
        return Device(f"{host.cpu_name()} GPU", "mps", host.total_memory(), half=FP16.name)
    return replace(host.describe_cpu(), arch=torch.backends.cpu.get_cpu_capability())


def reset_peak_memory(device: torch.device) -> None:
    if reset := getattr(getattr(torch, device.type), "reset_peak_memory_stats", None):
        reset()


def peak_memory(device: torch.device) -> int | None:
    if device.type == "cpu":
        return host.peak_resident_memory()
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # MPS keeps no peak, but its cache does not shrink.
    peak = getattr(getattr(torch, device.type), "max_memory_allocated", None)
    return peak() if peak else None


def has_spilled(device: torch.device) -> bool:
    """Whether more memory is in use than the card has. Windows and macOS then borrow the host's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved() > torch.cuda.get_device_properties(device.index or 0).total_memory
    if device.type == "mps" and hasattr(torch.mps, "recommended_max_memory"):
        return torch.mps.driver_allocated_memory() > torch.mps.recommended_max_memory()
    return False
