"""A smoke test of the scripts in `benchmarks/`. mypy checks the names that they use."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import closing
from importlib import metadata

import pytest
from helpers import ROOT, python

FOLDER = ROOT / "benchmarks"
INDEX = (FOLDER / "README.md").read_text("utf-8")
SCRIPTS = re.findall(r"(?m)^\| `(\w+\.py)`", INDEX)


def test_the_index_names_every_file():
    assert {file.name for file in FOLDER.glob("*.py")} == set(re.findall(r"`(\w+\.py)`", INDEX))


@pytest.mark.slow
def test_every_script_loads_and_prints_its_help():
    code = f"""
import runpy
sys.path.insert(0, {str(FOLDER)!r})
for script in sys.argv[1:]:
    sys.argv = [script, "--help"]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as exit:
        assert exit.code == 0, script
"""
    process = python(code, *(FOLDER / script for script in SCRIPTS), stdout=subprocess.PIPE)
    output, _ = process.communicate()
    assert process.returncode == 0
    assert re.findall(r"(?m)^usage: (\S+)", output) == SCRIPTS


@pytest.mark.slow
def test_the_simulated_gate_meets_its_target():
    command = [sys.executable, FOLDER / "gate.py", "simulated"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.startswith("met ")


@pytest.mark.slow
@pytest.mark.compiler
def test_the_sides_of_a_comparison_can_be_timed(launcher, model_file, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import fast_step
    import peers
    from sides import OurSide

    case = {"model": str(model_file()), "batch_size": 4, "device": "cpu"}
    with closing(OurSide(launcher, **case, max_time=0.1)) as side:
        assert side.seconds_per_step(0.01) > 0
        assert side.finish(db=None).status == "ok"
    with peers.start_peer("trainspeed_loop", case) as peer:
        assert peer.ask("trainspeed") > 0
    with closing(fast_step.start(ROOT, case, without=("stem",))) as side:
        assert side.ask("step") > 0
        # torch 2.4 cannot trace this step in one graph.
        assert side.ask("graph breaks") == 0 or metadata.version("torch").startswith("2.4.")


@pytest.mark.slow
def test_the_printed_code_trains_tiny_models(published_db, db):
    pytest.importorskip("bitsandbytes")
    shutil.copy(published_db, db)
    command = [sys.executable, FOLDER / "printed_code.py", "--tiny"]
    assert subprocess.check_output(command, text=True).count("3 steps, loss 5.") == 4


@pytest.mark.slow
def test_the_independent_clock_waits_until_the_trials_have_ended(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Linear(4, 4)\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "while True:\n"
        "    model(torch.ones(4)).sum().backward()\n"
        "    optimizer.step()\n"
    )
    clock = [FOLDER / "clock.py", "10", "4", script]
    watch = [ROOT / "TrainingBenchmark.py", "watch", "--fast", "--no-compile", "--no-save"]

    def first_timed_step(*command):
        output = subprocess.check_output([sys.executable, *command], text=True)
        return json.loads(re.search(r"(?m)^{.*}$", output)[0])["first_step"]

    assert first_timed_step(*clock) == 10
    assert first_timed_step(*watch, "--steps", "1000000", *clock) > 10
