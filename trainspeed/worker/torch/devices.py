"""Choose a PyTorch device, and say what it is and what it can do."""

from __future__ import annotations

import os
import shutil
import warnings
from typing import Any

import torch

from trainspeed.errors import InputError
from trainspeed.worker import faults, host


def _cuda_problem(device: torch.device) -> str | None:
    if not torch.backends.cuda.is_built():
        card = ", although an NVIDIA driver is installed" if shutil.which("nvidia-smi") else ""
        return f"this build of PyTorch has no CUDA or ROCm support{card} (pytorch.org lists the GPU builds)"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"no GPU is visible with CUDA_VISIBLE_DEVICES={visible!r}"
        return str(caught[0].message).splitlines()[0] if caught else "no GPU or GPU driver was found"
    if (device.index or 0) >= count:
        return f"only {', '.join(f'cuda:{index}' for index in range(count))} can be used"
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if faults.is_out_of_memory(error):
            return None  # The card works but is full; the run records that.
        return (
            f"this build of PyTorch cannot run on the {torch.cuda.get_device_name(device)} "
            f"({faults.one_line(error)}); for Maxwell, Pascal and Volta cards install the cu126 build"
        )
    return None


def problem(device: torch.device) -> str | None:
    """Why the device cannot be used, if it cannot."""
    if device.type == "cuda":
        return _cuda_problem(device)
    if device.type == "mps" and not torch.backends.mps.is_available():
        return "MPS needs macOS on a Mac with a supported GPU"
    if device.type == "xpu" and (device.index or 0) >= torch.xpu.device_count():
        return f"PyTorch sees {torch.xpu.device_count()} Intel GPUs"
    return None


def choose(wanted: str) -> tuple[torch.device, str | None]:
    """The device, and the reason if `auto` ended on the CPU."""
    if wanted != "auto":
        if reason := problem(torch.device(wanted)):
            raise InputError(f"Cannot use --device {wanted}: {reason}. `doctor` lists the devices.")
        return torch.device(wanted), None
    reasons = []
    for kind in ("cuda", "mps", "xpu"):
        reasons.append(problem(torch.device(kind)))
        if reasons[-1] is None:
            return torch.device(kind), None
    return torch.device("cpu"), reasons[0]


def for_rank(wanted: str, local_rank: int, local_size: int) -> tuple[torch.device, str | None]:
    """Ranks take the GPUs that `wanted` lists, or consecutive ones from the first."""
    if "," in wanted:
        return choose(f"cuda:{wanted.partition(':')[2].split(',')[local_rank]}")
    kind, _, first = wanted.partition(":")
    if kind in ("auto", "cuda") and (count := torch.cuda.device_count()):
        if int(first or 0) + local_size > count:
            usable = max(0, count - int(first or 0))
            raise InputError(
                f"{local_size} ranks need {local_size} GPUs, and there are {usable}; ranks cannot share one."
            )
        return choose(f"cuda:{int(first or 0) + local_rank}")
    return choose(wanted)


def activate(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).set_device(device.index or 0)
    elif device.type == "cpu":
        host.cap_memory()


def synchronizer(device: torch.device) -> Any:
    return getattr(torch, device.type).synchronize


def _describe_cuda(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(device.index or 0)
    name, arch = card.name, f"sm_{card.major}{card.minor}"
    if torch.version.hip:
        arch = card.gcnArchName.split(":")[0]
        if name.endswith("Graphics"):  # Many different AMD cards report this one name.
            name = f"{name} ({arch}, {card.multi_processor_count} CUs)"
        native_bf16 = arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))
    else:
        native_bf16 = card.major >= 8
    return {
        "device": name,
        "device_memory_bytes": card.total_memory,
        "device_arch": arch,
        "device_processors": card.multi_processor_count,
        "half": "bf16" if native_bf16 else "fp16",
        "tf32": card.major >= 8 and not torch.version.hip,
        # For NVML, whose own numbering ignores CUDA_VISIBLE_DEVICES. Never stored.
        "uuid": str(getattr(card, "uuid", "")) or None,
    }


def describe(device: torch.device) -> dict[str, Any]:
    """Columns of the run, and `half` (the 16-bit type that is fast here), `tf32` and `uuid`."""
    if device.type == "cuda":
        facts = _describe_cuda(device)
    elif device.type == "xpu":
        card = torch.xpu.get_device_properties(device.index or 0)
        facts = {
            "device": card.name,
            "device_memory_bytes": card.total_memory,
            "device_processors": card.gpu_eu_count,
            "driver": card.driver_version,
            "half": "bf16",
        }
    elif device.type == "mps":
        facts = {
            "device": f"{host.cpu_name()} GPU",
            "device_memory_bytes": host.total_memory(),
            "half": "fp16",
        }
    else:
        facts = host.describe_cpu() | {"device_arch": torch.backends.cpu.get_cpu_capability()}
    return {"device_type": device.type, "tf32": False, "uuid": None} | facts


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
