"""Which code a model file has brought into this worker, beside itself."""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from trainspeed.protocol import Imports
from trainspeed.spec.registry import file_content

# These have their versions recorded, or are ours. PyTorch also generates `_remote_module…` in a temporary folder.
NOT_THE_MODELS = ("torch", "torchvision", "thop", "trainspeed", "trainspeed_model")


@cache
def _holds_packages(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def _is_installed(file: Path, own_folder: Path) -> bool:
    """Whether it lies in a folder that pip fills, other than one that also holds the model file."""
    return any(_holds_packages(folder) for folder in file.parents if not own_folder.is_relative_to(folder))


def _digest(files: Mapping[str, Path]) -> str | None:
    digest = hashlib.sha256()
    for name, file in sorted(files.items()):
        digest.update(name.encode() + hashlib.sha256(file_content(file)).digest())
    return digest.hexdigest()[:16] if files else None


def imported_since(earlier: Collection[str], own_folder: Path) -> Imports:
    local, installed = {}, {}
    for name, module in list(sys.modules.items()):
        if name in earlier or name.partition(".")[0] in NOT_THE_MODELS or name.startswith("_remote_module"):
            continue
        path = inspect.getattr_static(module, "__file__", None)  # A lazy module would load if it were asked.
        if not isinstance(path, str) or not (file := Path(path).resolve()).is_file():
            continue
        is_standard = name.partition(".")[0] in sys.stdlib_module_names or name.startswith("_sysconfigdata")
        if is_standard and file.parent != own_folder:
            continue
        if _is_installed(file, own_folder):
            installed[name] = file
        else:
            local[name] = file
    packages = sorted({name.partition(".")[0] for name in installed})
    return Imports(_digest(local), _digest(installed), [str(file) for file in local.values()], packages)
