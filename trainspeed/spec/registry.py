"""Turn what the user typed after -m into a model file."""

from __future__ import annotations

import difflib
import glob
import hashlib
import os
import re
import runpy
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from trainspeed import paths
from trainspeed.errors import InputError

ZOO = paths.PACKAGE / "zoo"
IMAGE_SIDE = "image side"


@dataclass(frozen=True)
class ModelRef:
    name: str
    file: str
    variant: str | None = None
    size: int | None = None
    # Only a user's file has one: its content, not its name, says which workload it is.
    content_hash: str | None = None
    # What one sample is and what -s sets, for a model of the registry. A user's file says so itself.
    unit: str | None = None
    size_means: str = IMAGE_SIDE


@cache
def registered() -> dict[str, ModelRef]:
    table = runpy.run_path(str(paths.SHIPPED / "models.py"))["MODELS"]
    return {
        name: ModelRef(name, str(ZOO / m.file), m.variant, m.size, unit=m.unit, size_means=m.size_means)
        for name, m in table.items()
    }


def _fold(name: str) -> str:
    """Without case and separators, except between digits: RegNet's 1_6GF is not its 16GF."""
    return re.sub(r"(?<!\d)_|_(?!\d)", "", re.sub(r"[\s_.-]+", "_", name.casefold()))


@cache
def _spellings() -> dict[str, str]:
    models = registered().values()
    return {_fold(m.variant or m.name): m.name for m in models} | {_fold(m.name): m.name for m in models}


def canonical_model(name: str) -> str:
    """The registry's spelling of a name; an unknown name comes back as it is."""
    return _spellings().get(_fold(name), name)


def resolve(text: str) -> ModelRef:
    text = text.strip()
    if text.casefold().startswith("timm:"):
        variant = text[5:].casefold()
        if not re.fullmatch(r"[\w.]+", variant):
            raise InputError(f"{text!r} is not a timm model name; write it like timm:resnet50.")
        return ModelRef(f"timm:{variant}", str(ZOO / "timm_model.py"), variant)
    if is_file(text):
        return _user_file(Path(text).expanduser())
    if model := registered().get(canonical_model(text)):
        return model
    close = difflib.get_close_matches(_fold(text), _spellings(), n=6)
    names = list(dict.fromkeys(_spellings()[spelling] for spelling in close))[:3]
    hint = f" Did you mean {' or '.join(names)}?" if names else ""
    raise InputError(f"Unknown model {text!r}.{hint} The `models` command lists them all.")


def is_file(text: str) -> bool:
    return text.casefold().endswith(".py") or "/" in text or "\\" in text


def file_content(path: Path) -> bytes:
    """The same file checked out on Windows is the same code."""
    return path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def with_imports(model: ModelRef, local_digest: str | None) -> ModelRef:
    """A user's model is its file and the local modules that it imports."""
    if not (model.content_hash and local_digest):
        return model
    return replace(model, content_hash=hashlib.sha256(f"{model.content_hash}{local_digest}".encode()).hexdigest()[:16])


def _user_file(path: Path) -> ModelRef:
    try:
        content = file_content(path)
    except OSError as error:
        raise InputError(f"Cannot read the model file {path}: {error.strerror}. Check the path.") from error
    return ModelRef(path.name, str(path.resolve()), content_hash=hashlib.sha256(content).hexdigest()[:16])


def select(text: str) -> list[str]:
    """The models that a comma-separated list of names, globs and files stands for."""
    items = [text] if os.path.isfile(text) else [item.strip() for item in text.split(",")]
    found: list[str] = []
    for item in items:
        if not re.search(r"[*?\[]", item) or os.path.isfile(item) or item.casefold().startswith("timm:"):
            model = resolve(item)
            found.append(item if model.content_hash else model.name)
        elif matches := sorted(glob.glob(item)) if is_file(item) else _matching(item):
            found += matches
        else:
            raise InputError(f"No model matches {item!r}. The `models` command lists them all.")
    return list(dict.fromkeys(found))


def _matching(pattern: str) -> list[str]:
    return [
        model.name
        for model in registered().values()
        if any(fnmatchcase(name.casefold(), pattern.casefold()) for name in (model.name, model.variant or ""))
    ]
