"""The machine a worker runs on: its processor, system and memory."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from trainspeed import privacy
from trainspeed.machine import Device, Host
from trainspeed.spec.precisions import BF16, FP16


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _kilobytes(path: str, name: str) -> int | None:
    match = re.search(rf"^{name}:\s+(\d+) kB", _read(path), re.MULTILINE)
    return int(match[1]) * 1024 if match else None


def _sysctl(name: str) -> str:
    return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def cpu_name() -> str:
    if sys.platform == "darwin":
        name = _sysctl("machdep.cpu.brand_string")
    elif sys.platform == "win32":
        import winreg

        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
    else:
        match = re.search(r"^model name\s*:(.+)", _read("/proc/cpuinfo"), re.MULTILINE)
        name = match[1] if match else ""
    return " ".join(name.split()) or f"{platform.machine()} CPU"


def cpu_features() -> set[str]:
    match = re.search(r"^(?:flags|Features)\s*:(.+)", _read("/proc/cpuinfo"), re.MULTILINE)
    return set(match[1].split()) if match else set()


def usable_cores() -> int:
    """The cores that this process may use, a container's quota included."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if quota := re.fullmatch(r"(\d+) (\d+)\s*", _read("/sys/fs/cgroup/cpu.max")):
        cores = min(cores, max(1, round(int(quota[1]) / int(quota[2]))))
    return cores


def total_memory() -> int | None:
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return None


def available_memory() -> int | None:
    return _kilobytes("/proc/meminfo", "MemAvailable")


def cap_memory() -> None:
    """Make an allocation beyond the free memory fail, where it would otherwise push the host into swap."""
    used, available = _kilobytes("/proc/self/status", "VmData"), available_memory()
    if sys.platform == "linux" and used and available:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or soft > used + available:
            resource.setrlimit(resource.RLIMIT_DATA, (used + available, hard))


def peak_resident_memory() -> int | None:
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _kilobytes("/proc/self/status", "VmHWM")


def version_of(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def describe_cpu() -> Device:
    """The processor as the device of a run."""
    features = cpu_features()
    # Emulated half precision is several times slower than fp32, so a CPU may have no `half` at all.
    half = None
    if features & {"avx512_bf16", "amx_bf16", "bf16"}:
        half = BF16.name
    elif features & {"avx512_fp16", "amx_fp16"}:
        half = FP16.name
    return Device(cpu_name(), "cpu", total_memory(), processors=usable_cores(), half=half)


def describe() -> Host:
    # Only the numbers of the kernel's release: a self-built one may be named after its owner.
    release = re.match(r"[\d.]*", platform.mac_ver()[0] or platform.release())
    system = "WSL" if "microsoft" in platform.release().lower() else platform.system()
    name = " ".join(filter(None, [system, release and release[0], platform.machine()]))
    variables = privacy.speed_variables(os.environ)
    return Host(cpu_name(), name, platform.python_version(), usable_cores(), total_memory(), variables)
