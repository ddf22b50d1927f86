"""Caches the footprints of traced models on disk, until their code or a library changes."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from trainspeed.core import __version__, encoding, paths, tasks
from trainspeed.core.footprint import Footprints
from trainspeed.features.estimate.messages import FindFootprint

LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft", "bitsandbytes", "diffusers")
# These folders of trainspeed hold the code that builds and traces a model.
TRACING_FOLDERS = (
    "accelerate/checkpointing",
    "accelerate/compiled_blocks",
    "benchmark/worker/torch",
    "core/worker",
    "features/estimate/worker",
    "zoo",
)


def _folder() -> Path:
    return paths.cache_folder() / "footprints"


def _cache_file(request: FindFootprint) -> Path:
    name = hashlib.sha256(encoding.encode(request).encode()).hexdigest()[:32]
    return _folder() / f"{name}.json"


def _installed_versions(packages: Iterable[str]) -> list[str]:
    versions = []
    for package in set(packages):
        for distribution in metadata.distributions(name=package):
            versions.append(f"{distribution.name} {distribution.version}")
    return sorted(versions)


def _fingerprint(request: FindFootprint, footprints: Footprints) -> list[object]:
    """Returns the versions and hashes of all code that the footprints depend on.

    The model's own file or config is not among them, because the request contains its hash.
    """
    imports = footprints.counts.imports
    source_files = [Path(tasks.__file__)]
    for folder in TRACING_FOLDERS:
        source_files += sorted((paths.PACKAGE / folder).glob("*.py"))
    source_files += map(Path, imports.local_files)
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in source_files]

    packages = list(LIBRARIES)
    if request.inspect.model.is_user_file:
        packages += imports.installed_packages
    return [__version__, _installed_versions(packages), hashes]


def load(request: FindFootprint) -> Footprints | None:
    """Returns the cached footprints, or None if they are missing, damaged or out of date."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        fingerprint, footprints = encoding.decode(_cache_file(request).read_bytes())
        if isinstance(footprints, Footprints) and fingerprint == _fingerprint(request, footprints):
            return footprints
    return None


def save(request: FindFootprint, footprints: Footprints) -> None:
    """Caches the footprints, unless the model's code reads external state such as other files.

    Such state may change the model's shape, and the fingerprint would not show that.
    """
    if footprints.counts.imports.reads_external_state:
        return
    with contextlib.suppress(OSError):
        file = _cache_file(request)
        os.makedirs(file.parent, exist_ok=True)
        with paths.atomic_write(file) as temporary_file:
            text = encoding.encode([_fingerprint(request, footprints), footprints])
            temporary_file.write_text(text, "utf-8")
