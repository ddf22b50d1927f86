"""Describes an NVIDIA card through its driver, for the frameworks that do not tell enough themselves."""

from __future__ import annotations

import ctypes
import uuid
from typing import Any

from trainspeed.errors import InputError

# CUdevice_attribute
_PROCESSORS, _MAJOR, _MINOR = 16, 75, 76


def _call(function: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise OSError(f"{function} returned {status}")


def count() -> int:
    """Of the cards that CUDA_VISIBLE_DEVICES leaves."""
    found = ctypes.c_int()
    try:
        _call("cuInit", 0)
        _call("cuDeviceGetCount", ctypes.byref(found))
    except OSError:
        return 0
    return found.value


def choose(wanted: str, seat: dict[str, int] | None = None) -> tuple[int | None, str | None]:
    """The card's index, or None for the CPU with the reason if `auto` ended there."""
    if wanted == "cpu":
        return None, None
    if not (cards := count()):
        return fall_back(wanted, "no GPU or GPU driver was found")
    listed = [int(index) for index in wanted.partition(":")[2].split(",") if index] or [0]
    if seat and len(listed) == 1:
        listed = list(range(listed[0], listed[0] + seat["local_size"]))
    if max(listed) >= cards:
        raise InputError(f"This run needs cuda:{max(listed)}, and the last GPU is cuda:{cards - 1}.")
    return listed[seat["local_rank"] if seat else 0], None


def fall_back(wanted: str, reason: str) -> tuple[None, str]:
    if wanted != "auto":
        raise InputError(f"Cannot use --device {wanted}: {reason}.")
    return None, reason


def describe(index: int) -> dict[str, Any]:
    """The same facts as `devices.describe`."""
    card, memory = ctypes.c_int(), ctypes.c_size_t()
    name, serial = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    _call("cuDeviceGet", ctypes.byref(card), index)
    _call("cuDeviceGetName", name, len(name), card)
    _call("cuDeviceGetUuid", serial, card)
    _call("cuDeviceTotalMem_v2", ctypes.byref(memory), card)

    def attribute(code: int) -> int:
        value = ctypes.c_int()
        _call("cuDeviceGetAttribute", ctypes.byref(value), code, card)
        return value.value

    major = attribute(_MAJOR)
    return {
        "device": name.value.decode(),
        "device_type": "cuda",
        "device_memory_bytes": memory.value,
        "device_arch": f"sm_{major}{attribute(_MINOR)}",
        "device_processors": attribute(_PROCESSORS),
        "half": "bf16" if major >= 8 else "fp16",
        "tf32": major >= 8,
        "uuid": str(uuid.UUID(bytes=serial.raw)),
    }
