"""`burn` on CPU workers, with faults that the tests plant in one of them."""

import json
import signal
import subprocess

import pytest
import torch
from helpers import BENCHMARK

from trainspeed import Config
from trainspeed.benchmark import model_case
from trainspeed.features.burn import verdicts
from trainspeed.features.burn.device_burn import DeviceBurn
from trainspeed.gpus import discovery
from trainspeed.results.store import Store

# A worker runs this model file when it is asked to count it, and keeps what the file has patched.
PLANTING_FILE = """
import itertools, os, time, torch
from torch import nn

def flip_lowest_bit(tensor):
    tensor.detach().view(-1).view(torch.uint8)[0] ^= 1

def after(owner, name, act, when=lambda call: True):
    original = getattr(owner, name)
    calls = itertools.count(1)
    def patched(*args, **kwargs):
        result = original(*args, **kwargs)
        if when(next(calls)):
            act(args, result)
        return result
    setattr(owner, name, patched)

def flip_weight(args, result):
    flip_lowest_bit(args[0].param_groups[0]["params"][-1])

def flip_result(args, result):
    flip_lowest_bit(result)

def build(size, num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))
"""


@pytest.fixture
def burn(cli, tmp_path, monkeypatch):
    """Returns a function that burns some CPU workers, with a fault planted in the second."""

    def run(fault="", *options, workers=2):
        file = tmp_path / "planted.py"
        file.write_text(f"{PLANTING_FILE}\n{fault}\n")
        real_open = DeviceBurn._open

        def open_and_plant(self):
            real_open(self)
            if self.name == "cpu:1":
                self.worker.call(model_case.inspection(Config(str(file), 2, 8, device="cpu")))

        monkeypatch.setattr(DeviceBurn, "_open", open_and_plant)
        # Workers that share a busy machine can differ by more than 10% in speed.
        monkeypatch.setattr(verdicts, "MAX_BELOW_TWINS", 0.6)
        devices = ",".join(["cpu"] * workers)
        return cli("burn", "--device", devices, "--duration", 0.5, "--json", *options)

    return run


def checks_of(row):
    return {check["name"]: check for check in row["checks"]}


def failures(result):
    return [
        (row["index"], check["name"])
        for row in result.rows
        for check in row["checks"]
        if check["verdict"] == "fail"
    ]


@pytest.mark.slow
def test_healthy_twins_pass_and_each_is_stored_as_a_run(burn, db, tmp_path):
    report = tmp_path / "my report.md"
    result = burn("", "--label", "rack | <b>7", "--report", report)
    assert result.status == 0
    for row in result.rows:
        assert row["verdict"] == "pass"
        outcomes = {name: check["verdict"] for name, check in checks_of(row).items()}
        assert outcomes.pop("counters") == "not checked"
        assert set(outcomes.values()) == {"pass"} and len(outcomes) == 6
    runs = {run.id: run for run in Store(db).runs()}
    assert runs.keys() == {row["run_id"] for row in result.rows}
    assert {(run.status, run.label) for run in runs.values()} == {("ok", "rack | <b>7")}
    text = report.read_text("utf-8")
    assert "**Verdict: pass. Not checked: counters. Only the CPU was tested, and no GPU.**" in text
    assert "(my%20report-chart.png)" in text
    assert "rack | <b>7" not in text
    assert (tmp_path / "my report-chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "check", "reason"),
    [
        (
            "after(torch.optim.AdamW, 'step', flip_weight, lambda call: call == 12)",
            "training repeats",
            "ended in 2 different weights",
        ),
        (
            "after(torch, 'mm', flip_result, lambda call: call == 2)",
            "matmuls",
            "1 of",
        ),
        (
            "after(torch, 'bitwise_xor', flip_result, lambda call: call == 7)",
            "memory",
            "1 word read back wrong",
        ),
        (
            "after(torch.distributed, 'all_reduce', lambda args, _: flip_lowest_bit(args[0]))",
            "between GPUs",
            "wrong values",
        ),
        ("after(torch.optim.SGD, 'step', lambda *_: time.sleep(2))", "speed", "below its twin"),
        ("after(torch, 'mm', lambda *_: os.kill(os.getpid(), 9))", "worker", "The worker"),
        ("after(torch, 'mm', lambda *_: time.sleep(999))", "worker", "hung"),
        ("torch.optim.AdamW.step = lambda self: None", "worker", "did not change"),
        ("torch.mm = lambda *args, **kwargs: None", "matmuls", "were wrong"),
    ],
    ids=[
        *("weight", "matmul", "memory", "all-reduce"),
        *("slow", "killed", "hung", "no update", "no matmul"),
    ],
)
def test_a_fault_fails_the_right_device_for_the_right_reason(burn, fault, check, reason):
    result = burn(fault, "--timeout", 15 if reason == "hung" else 120)
    assert result.status == 1
    assert failures(result) == [("cpu:1", check)]
    healthy, faulty = result.rows
    assert (healthy["verdict"], faulty["verdict"]) == ("pass", "fail")
    assert reason in checks_of(faulty)[check]["detail"]
    assert healthy["run_id"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "failing"), [(2, ["cpu:0", "cpu:1"]), (3, ["cpu:1"])], ids=["tie", "outvoted"]
)
def test_an_error_that_repeats_exactly_is_found_by_the_twins(burn, workers, failing):
    fault = "after(torch.optim.AdamW, 'step', flip_weight, lambda call: call % 6 == 0)"
    result = burn(fault, workers=workers)
    assert failures(result) == [(name, "training repeats") for name in failing]


@pytest.mark.slow
def test_a_device_on_which_nothing_could_run_is_inconclusive(burn):
    fault = """
def no_memory(*args, **kwargs):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory")
torch.mm = torch.bitwise_xor = torch.optim.AdamW.step = torch.optim.SGD.step = no_memory
"""
    result = burn(fault)
    assert (result.status, [row["verdict"] for row in result.rows]) == (3, ["pass", "inconclusive"])
    checks = checks_of(result.rows[1])
    for name in ("training repeats", "matmuls", "memory", "speed"):
        assert checks[name]["verdict"] == "not checked"
        assert "memory" in checks[name]["detail"]


@pytest.mark.slow
@pytest.mark.posix("SIGINT")
def test_ctrl_c_gives_the_verdict_so_far():
    command = [*BENCHMARK, "burn", "--device", "cpu", "--duration", "600", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        next(line for line in process.stderr if "0 errors" in line and ", 0%" not in line)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Verdict so far: pass" in err and "Traceback" not in err
    assert checks_of(json.loads(out))["training repeats"]["verdict"] == "pass"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--device cuda:0,0", "twice"),
        ("--device cuda,cuda:0", "twice"),
        ("--device cpu,cuda:0", "mixes"),
        ("--device gpu", "--device must be"),
        ("--device cpu,", "--device must be"),
        ("--duration 0", "--duration must be"),
        ("--report missing/report.md", "folder"),
        ("--report results.db", "Markdown"),
    ],
)
def test_bad_arguments_are_refused_before_the_burn(cli, arguments, cause):
    result = cli("burn", *arguments.split())
    assert result.status == 2 and cause in result.error


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_unusable_gpu_is_inconclusive_and_the_cpu_does_not_stand_in(cli, monkeypatch, device):
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        pytest.skip("needs a machine whose PyTorch has no GPU")
    monkeypatch.setattr(discovery, "find_gpus", lambda: [discovery.Gpu(discovery.NVIDIA)])
    result = cli("burn", "--device", device, "--json")
    assert (result.status, result.row["verdict"], result.row["run_id"]) == (3, "inconclusive", None)
    assert {check["verdict"] for check in result.row["checks"]} == {"not checked"}
    assert "Cannot use --device cuda" in checks_of(result.row)["worker"]["detail"]


@pytest.mark.gpu
@pytest.mark.slow
def test_a_real_gpu_passes(cli):
    result = cli("burn", "--duration", 5, "--json")
    assert result.status == 0, result.out
    for name in ("worker", "training repeats", "matmuls"):
        assert checks_of(result.row)[name]["verdict"] == "pass"
