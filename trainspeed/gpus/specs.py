"""The table of GPU specs, and lookups by the names that drivers report and that people type.

docs/gpus.md gives the sources of the numbers.
"""

from __future__ import annotations

import csv
import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from trainspeed.core import paths
from trainspeed.core.errors import InputError
from trainspeed.core.machine import Support
from trainspeed.core.names import canonical_device, device_key
from trainspeed.core.precisions import FP32, PRECISIONS, STOCK
from trainspeed.core.record import OTHER_TABLE_METHOD, Row
from trainspeed.core.units import GIB
from trainspeed.gpus import names
from trainspeed.gpus.support import of_specs

SPECS_FILE = Path(__file__).with_name("specs.csv")
# The columns of the table that hold peak TFLOP/s.
PEAK_COLUMNS = ("fp32", "tf32", "fp16", "bf16", "fp8")

# These GPUs ship with ECC turned on, which uses a sixteenth of their GDDR memory.
ECC_GPUS = re.compile(r"NVIDIA (A10G?|A16|A2|A40|L20|L4|L40S?|T4G)|Tesla (T4|P4|P40)")
# Programs see slightly less memory than a GPU has: 79.2 of an H100's 80 GiB, and 139.8 of an
# H200's 141 GiB.
VISIBLE_MEMORY_SHARE = 0.99
# macOS lets the GPU use two thirds of a Mac's memory up to this size, and three quarters of a
# larger one. Beyond that share (Metal's `recommendedMaxWorkingSetSize`), a training swaps or fails.
SMALL_MAC_GIB = 32

# The error for an ambiguous name lists at most this many GPUs.
MAX_MATCHES_LISTED = 12


def usable_shared_bytes(memory_gib: int) -> int:
    """Returns how much of a Mac's memory its GPU may use."""
    share = 2 / 3 if memory_gib <= SMALL_MAC_GIB else 3 / 4
    return round(share * memory_gib * GIB)


class GpuSpecs(NamedTuple):
    """The specifications of one GPU model."""

    # Both are normally the name that the driver reports. If the driver has one name for two memory
    # sizes, `name` may add the size to tell the two GPUs apart.
    name: str
    driver_name: str
    maker: str
    family: str
    # The peak dense TFLOP/s of each precision that the table gives for this GPU.
    tflops: dict[str, float]
    bandwidth_gb_s: float
    # This is None if the memory is shared with the host, or if its size is unknown.
    memory_bytes: int | None = None
    watts: float | None = None
    pcie_gb_s: float | None = None
    sources: str = ""
    # Other names that drivers report for this GPU, for example in a virtual machine.
    other_names: tuple[str, ...] = ()
    # The memory sizes that an Apple chip is sold with, smallest first. The CPU shares this memory.
    shared_memory_gib: tuple[int, ...] = ()

    @property
    def usable_bytes(self) -> int | None:
        """The memory that a program can use. For an Apple chip, it is that of the largest size."""
        if self.shared_memory_gib:
            return usable_shared_bytes(self.shared_memory_gib[-1])
        if self.memory_bytes is None:
            return None
        share = VISIBLE_MEMORY_SHARE
        if ECC_GPUS.fullmatch(self.name):
            share *= 15 / 16
        return round(share * self.memory_bytes)

    @property
    def support(self) -> Support:
        """What this GPU can do."""
        return of_specs(self.name, self.maker, self.family, tuple(self.tflops))

    def peak_column(self, precision: str | None) -> str:
        """Returns the key in `tflops` of the fastest arithmetic that this precision may use.

        An unknown precision, None, may use anything except fp8.
        """
        if precision is None:
            candidates = [column for column in self.tflops if column != "fp8"]
            return max(candidates, key=lambda column: self.tflops[column])
        if precision == STOCK.name and self.maker != "NVIDIA":
            # Only NVIDIA GPUs use TF32 by default.
            return FP32.peak_column
        # A precision that trainspeed does not define is looked up under its own name.
        column = PRECISIONS[precision].peak_column if precision in PRECISIONS else precision
        return column if column in self.tflops else FP32.peak_column


def _parse_row(row: Mapping[str, str]) -> GpuSpecs:
    def optional_number(column: str) -> float | None:
        return float(row[column]) if row.get(column) else None

    memory_gib = 0.0
    shared_memory_gib: tuple[int, ...] = ()
    if ";" in (row.get("memory_gb") or ""):
        shared_memory_gib = tuple(map(int, row["memory_gb"].split(";")))
    else:
        memory_gib = optional_number("memory_gb") or 0
    other_names = row.get("other_names", "").split(";")
    return GpuSpecs(
        name=row["device"],
        # The column "also_known_as" holds the driver's name, if that differs from "device".
        driver_name=row.get("also_known_as") or row["device"],
        maker=row["maker"],
        family=row["family"],
        tflops={column: float(row[column]) for column in PEAK_COLUMNS if row.get(column)},
        bandwidth_gb_s=float(row["bandwidth_gb_s"]),
        memory_bytes=round(memory_gib * GIB) or None,
        watts=optional_number("watts"),
        pcie_gb_s=optional_number("pcie_gb_s"),
        sources=row["sources"],
        other_names=tuple(name for name in other_names if name),
        shared_memory_gib=shared_memory_gib,
    )


def _read_csv(path: Path) -> list[GpuSpecs]:
    with open(path, encoding="utf-8", newline="") as file:
        return [_parse_row(row) for row in csv.DictReader(file)]


@cache
def all_gpus() -> list[GpuSpecs]:
    """Returns the specs of every GPU in the table."""
    return _read_csv(SPECS_FILE)


@cache
def upper_bound() -> GpuSpecs:
    """Returns specs that no GPU reaches, for checking a run on an unknown one.

    They are twice the best known numbers, which leaves room for the next generation.
    """
    best_tflops = max(gpu.tflops[gpu.peak_column(None)] for gpu in all_gpus())
    best_bandwidth = max(gpu.bandwidth_gb_s for gpu in all_gpus())
    return GpuSpecs(
        name="any GPU",
        driver_name="any GPU",
        maker="",
        family="",
        tflops={FP32.peak_column: 2 * best_tflops},
        bandwidth_gb_s=2 * best_bandwidth,
    )


@cache
def _gpus_by_key() -> dict[str, list[GpuSpecs]]:
    """Indexes the table by the `device_key` of every name that a driver may report."""
    index: dict[str, list[GpuSpecs]] = {}
    for gpu in all_gpus():
        reported = [gpu.name, gpu.driver_name, *gpu.other_names]
        # Some of AMD's drivers omit the maker.
        reported += [name.removeprefix("AMD ") for name in reported]
        for key in {device_key(name) for name in reported}:
            index.setdefault(key, []).append(gpu)
    return index


def lookup(device: str, memory_bytes: int | None = None) -> GpuSpecs | None:
    """Returns the specs for the name that a driver reports, or None if the GPU is unknown.

    If the name covers several memory sizes, the one closest to `memory_bytes` is chosen. Without
    `memory_bytes`, the first in the table is chosen. For a name that a person typed, use `resolve`.
    """
    candidates = _gpus_by_key().get(device_key(device), [])
    if len(candidates) > 1 and memory_bytes:
        return min(candidates, key=lambda gpu: abs((gpu.memory_bytes or 0) - memory_bytes))
    return candidates[0] if candidates else None


def lookup_row(row: Row) -> GpuSpecs | None:
    """Returns the specs of the GPU that a run used, or None if it is unknown."""
    gpu = lookup(row["device"], row["device_memory_bytes"])
    if gpu is None and row.get("method") == OTHER_TABLE_METHOD:
        # An import from before this GPU or this spelling was known has the name as it was typed.
        return lookup(standard_name(row["device"]))
    return gpu


def gpu_name_of_row(row: Row) -> str:
    """Returns the table's name for a run's GPU, or else the name that the run stored.

    The table has one name for all aliases of a GPU, and a separate name for each memory size.
    """
    gpu = lookup_row(row)
    return gpu.name if gpu else str(row["device"])


def _probed_file() -> Path:
    return paths.cache_folder() / "probed-cards.csv"


def _probed_gpus() -> list[GpuSpecs]:
    """Returns the GPUs that are not in the table, but that `doctor --probe` has measured here."""
    try:
        return _read_csv(_probed_file())
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _probed_row(gpu: GpuSpecs) -> dict[str, object]:
    return {
        "device": gpu.name,
        "maker": gpu.maker,
        "family": gpu.family,
        "sources": gpu.sources,
        **{column: gpu.tflops.get(column) for column in PEAK_COLUMNS},
        "bandwidth_gb_s": gpu.bandwidth_gb_s,
        "memory_gb": None if gpu.memory_bytes is None else gpu.memory_bytes / GIB,
    }


def save_probed(gpu: GpuSpecs) -> None:
    """Saves a GPU's measured specs in the cache folder, replacing its earlier measurements."""
    rows = [_probed_row(other) for other in _probed_gpus() if other.name != gpu.name]
    rows.append(_probed_row(gpu))
    with (
        paths.atomic_write(_probed_file()) as temporary,
        open(temporary, "w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, fieldnames=list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@lru_cache(maxsize=4096)
def resolve(text: str) -> tuple[GpuSpecs, ...]:
    """Returns every GPU in the table that a typed name, such as "4070ti super", can mean.

    All commands read typed names through this function. An unknown name gives no GPU, and an
    ambiguous one, such as "A100", gives several.
    """
    return _resolve_among(text, all_gpus())


def find(text: str) -> GpuSpecs:
    """Returns the one GPU that a typed name means, which may also be one that was probed here.

    Raises InputError if the name matches no GPU or several.
    """
    probed = _probed_gpus()
    matches = resolve(text) or _resolve_among(text, probed)
    if not matches:
        raise _unknown_name_error(text, [*all_gpus(), *probed])
    if len(matches) > 1:
        raise InputError(f"{text!r} matches several GPUs: {list_names(matches)}. Use a full name.")
    return _with_typed_memory(matches[0], text)


def _with_typed_memory(gpu: GpuSpecs, text: str) -> GpuSpecs:
    """Returns an Apple chip with only the memory size that the text gives, as in "M3 Max 36GB"."""
    size = names.memory_size(text)
    if size is None or not gpu.shared_memory_gib:
        return gpu
    if size not in gpu.shared_memory_gib:
        sizes = " or ".join(map(str, gpu.shared_memory_gib))
        raise InputError(f"The {gpu.name} is sold with {sizes} GB of memory, and not with {size}.")
    return gpu._replace(shared_memory_gib=(size,))


@lru_cache(maxsize=4096)
def standard_name(text: str) -> str:
    """Returns the name to store for a typed one, which is the driver's name for that GPU.

    A name that is unknown or ambiguous only has its spelling normalized.
    """
    matches = resolve(text)
    if len({gpu.driver_name for gpu in matches}) != 1:
        return canonical_device(text)
    gpu = matches[0]
    words = names.words(text)
    if words != names.words(gpu.name) and not _is_nickname(text, gpu):
        # An alias is a name that a driver reports, and may be that of a product of its own.
        for alias in gpu.other_names:
            if names.words(alias) == words:
                return alias
    # The driver's name can cover several memory sizes, so a size that was typed stays in the name.
    return gpu.name if len(matches) == 1 else gpu.driver_name


def _memory_gib(gpu: GpuSpecs) -> int | None:
    return round(gpu.memory_bytes / GIB) if gpu.memory_bytes else None


def _is_nickname(text: str, gpu: GpuSpecs) -> bool:
    """Returns whether the text is one of this GPU's nicknames, with or without its memory size."""
    typed = names.words(text) - {str(_memory_gib(gpu))}
    return any(names.words(nickname) == typed for nickname in names.nicknames_of(gpu.name))


def _resolve_among(text: str, gpus: Sequence[GpuSpecs]) -> tuple[GpuSpecs, ...]:
    """Tries rules from the strictest to the loosest, and returns the first matches that it gets."""
    key = device_key(text)
    words = names.words(text)
    rules: list[Callable[[GpuSpecs], bool]] = [
        lambda gpu: device_key(gpu.name) == key,
        lambda gpu: _is_nickname(text, gpu),
        lambda gpu: device_key(gpu.driver_name) == key,
        lambda gpu: any(names.words(alias) == words for alias in gpu.other_names),
        lambda gpu: names.words(gpu.name) == words,
        lambda gpu: names.words(gpu.driver_name) == words,
        lambda gpu: names.is_short_for(text, gpu.name, _memory_gib(gpu)),
    ]
    same_brand = [gpu for gpu in gpus if names.has_same_brand(text, gpu.name, gpu.maker)]
    for rule in rules:
        if matches := [gpu for gpu in same_brand if rule(gpu)]:
            # A laptop GPU is chosen only if the text asks for one, or if there is no other.
            unwanted = names.LAPTOP_WORDS - words
            desktop = [gpu for gpu in matches if names.words(gpu.name).isdisjoint(unwanted)]
            return tuple(desktop or matches)
    return ()


def list_names(gpus: Sequence[GpuSpecs]) -> str:
    """Returns the names of GPUs as a list for a message, shortened if there are many."""
    text = ", ".join(gpu.name for gpu in gpus[:MAX_MATCHES_LISTED])
    if len(gpus) > MAX_MATCHES_LISTED:
        text += f" and {len(gpus) - MAX_MATCHES_LISTED} more"
    return text


def _similar_names(text: str, gpus: Sequence[GpuSpecs]) -> list[str]:
    """Returns the names that have all the words of the text, or else those spelled most like it."""
    words = names.words(text)
    same_brand = [gpu.name for gpu in gpus if names.has_same_brand(text, gpu.name, gpu.maker)]
    if longer := [name for name in same_brand if words and words <= names.words(name)]:
        return longer[:MAX_MATCHES_LISTED]
    by_spelling = {" ".join(sorted(names.words(name))): name for name in same_brand}
    similar = difflib.get_close_matches(" ".join(sorted(words)), by_spelling, cutoff=0.7)
    return [by_spelling[spelling] for spelling in similar]


def _unknown_name_error(text: str, gpus: Sequence[GpuSpecs]) -> InputError:
    if size := re.fullmatch(r"\s*(\d+)\s*(GB|GiB|G)\s*", text, re.IGNORECASE):
        hint = f"Name a GPU, or use `estimate --memory-limit {size[1]}` for any GPU of that size."
    elif similar := _similar_names(text, gpus):
        hint = f"Did you mean {' or '.join(similar)}?"
    else:
        hint = "To add it, run `doctor --probe` on that GPU to measure its peak rates."
    return InputError(f"Unknown GPU {text!r}. {hint}")
