"""Run the product as a user does, and print figures beside their bars."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
BENCHMARK = [sys.executable, str(ROOT / "TrainingBenchmark.py")]
PLOT = [sys.executable, str(ROOT / "plot.py")]


def timed(command: list[str], **options: Any) -> tuple[float, subprocess.CompletedProcess[str]]:
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, **options)
    return time.perf_counter() - started, done


def rows(*arguments: object, statuses: tuple[int, ...] = (0,), **options: Any) -> list[dict[str, Any]]:
    """The JSON rows of a command. Nothing is stored unless the arguments name a database."""
    words = [str(argument) for argument in arguments]
    _, done = timed([*BENCHMARK, *words, "--json", *([] if "--db" in words else ["--no-save"])], **options)
    if done.returncode not in statuses:
        sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def verdict(what: str, figure: str, bar: str, met: bool) -> bool:
    print(f"{'met   ' if met else 'MISSED'}  {what}: {figure} (bar: {bar})", flush=True)
    return met
