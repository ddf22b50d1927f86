"""A run loads a feature or `accelerate` only if it asks for one."""

import os
import re
import subprocess

import pytest
from helpers import BENCHMARK

OPTIONAL_PACKAGES = (
    "trainspeed.accelerate",
    "trainspeed.features.plot.leaderboard",
    "trainspeed.features.watch",
    "trainspeed.results.importers",
)
RESNET18 = ["-m", "ResNet18", "-b", "2", "-s", "32", "--steps", "3", "--device", "cpu"]


def modules_imported_by(*arguments):
    """Runs the benchmark, and returns the modules that the parent or any worker imported."""
    # Every process inherits the variable, and `--debug` shows what the workers print.
    environment = os.environ | {"PYTHONVERBOSE": "1"}
    process = subprocess.run(
        [*BENCHMARK, *arguments, "--debug"], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-2000:]
    return set(re.findall(r"import '(trainspeed[\w.]*)'", process.stderr))


def optional_modules(modules):
    return sorted(name for name in modules if name.startswith(OPTIONAL_PACKAGES))


@pytest.mark.slow
def test_a_plain_run_imports_no_optional_package():
    modules = modules_imported_by(*RESNET18)
    assert "trainspeed.benchmark.planning" in modules, "the parent's imports were not seen"
    assert "trainspeed.benchmark.worker.torch.step" in modules, "no worker's imports were seen"
    assert optional_modules(modules) == []


@pytest.mark.slow
def test_a_worker_imports_accelerate_when_the_run_needs_it():
    modules = modules_imported_by(*RESNET18, "--checkpointing")
    assert "trainspeed.accelerate.checkpointing" in optional_modules(modules)
