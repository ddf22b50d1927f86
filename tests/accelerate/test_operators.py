"""Tests that the compiler's cache cannot run an earlier version's code for our operators."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from harness import needs_kernels, treat_small_as_large
from helpers import ROOT
from test_contract import Trial

from examples import EXAMPLES
from trainspeed.accelerate import operators
from trainspeed.accelerate.passes.nodes import is_trainspeed_op

pytestmark = needs_kernels

COMPILED_FP8_LAYER = """
import torch
from trainspeed.accelerate.float8_weights import FrozenFloat8Linear

layer = FrozenFloat8Linear(torch.ones(512, 512), None)
print(torch.compile(layer)(torch.ones(2, 512)).mean().item())
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float8", "pooling", "depthwise", "window_attention", "four_bit"])
def test_a_layers_operator_has_the_version_in_its_name(name):
    trial = Trial(EXAMPLES[name][0], is_accelerated=True)
    model = trial.accelerate(trial.model())
    targets = []

    def backend(module, _):
        targets.extend(node.target for node in module.graph.nodes if is_trainspeed_op(node))
        return module

    with treat_small_as_large():
        trial.call(torch.compile(model, backend=backend), trial.sample())
    assert targets
    assert all(operators.source_hash()[:8] in str(target) for target in targets)


@pytest.mark.slow
@pytest.mark.compiler
def test_an_upgrade_takes_effect_under_plain_torch_compile_with_a_warm_cache(tmp_path):
    shutil.copytree(ROOT / "trainspeed", tmp_path / "trainspeed")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}

    def run():
        command = [sys.executable, "-c", COMPILED_FP8_LAYER]
        return float(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert run() == 512
    file = tmp_path / "trainspeed" / "accelerate" / "float8_weights.py"
    file.write_text(
        file.read_text("utf-8").replace("return product *", "return -product *"), "utf-8"
    )
    assert run() == -512
