"""Tests sweeps, suites, --resume, `-b max` and profiling."""

import contextlib
import csv
import json
import shlex
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import ROOT, make_run

import trainspeed
from trainspeed.benchmark import diagnosis
from trainspeed.benchmark.sweeps.sweep_table import results_table
from trainspeed.benchmark.worker.torch import profiling
from trainspeed.benchmark.worker.torch.step import Step
from trainspeed.core import registry
from trainspeed.core.plan import Layout
from trainspeed.results import runfile
from trainspeed.results.store import Store


def columns(result, *names):
    """Returns a tuple of the named values for each row that a command printed."""
    return [tuple(row[name] for name in names) for row in result.rows]


def test_lists_and_globs_make_the_grid(cli):
    grid = ["-m", "resnet1*,ResNet18", "-b", "8,max", "--mode", "train,infer"]
    result = cli(*grid, "--clip", 1, "--dry-run", "--json")
    assert len(result.rows) == 12
    assert {row["model"] for row in result.rows} == {"ResNet18", "ResNet101", "ResNet152"}
    assert cli("-b", "8,0", "--dry-run").status == cli("-m", "nothing*").status == 2
    assert "limit is 10,000" in cli("-m", "*", "-b", ",".join(map(str, range(1, 200)))).error


def test_every_case_has_a_fresh_worker_and_faults_do_not_stop_the_rest(quick, tmp_path):
    forward = f"""
    print(os.getpid(), file=open({str(tmp_path / "pids")!r}, "a"), flush=True)
    if len(x) == 3: os._exit(1)
    if len(x) == 4: torch.empty(2**48)
    if len(x) == 5: time.sleep(600)
    """
    result = quick("-b", "2,3,4,5,6", "--timeout", 3, forward=forward)
    assert [row["status"] for row in result.rows] == ["ok", "failed", "oom", "failed", "ok"]
    assert result.status == 1
    assert len(set((tmp_path / "pids").read_text().split())) == len(trainspeed.load_runs()) == 5
    assert "[2/5, 0:" in result.err


def test_a_case_that_cannot_be_built_is_named_and_a_missing_device_stops_all(quick):
    result = quick("-s", "2,8")
    assert (result.status, columns(result, "input_size")) == (1, [(8,)])
    assert "cannot take size 2" in result.error
    assert quick("-s", "8,9", "--device", "cuda:99").error.count("Cannot use") == 1


def test_resume_skips_only_what_this_machine_has_done(quick, cli):
    forward = "if len(x) == 3: os._exit(1)"
    quick("-b", "2,3", forward=forward)
    result = quick("-b", "2,3,4", "--precision", "stock,fp32", "--resume", forward=forward)
    assert columns(result, "precision", "batch_size") == [
        ("stock", 3),
        ("stock", 4),
        *(("fp32", b) for b in (2, 3, 4)),
    ]
    assert quick("-b", "2,4", "--resume", forward=forward).rows == []
    assert len(quick("-b", 2, "--resume", forward=forward, extra="# another file").rows) == 1
    cli("import", "test.db", "--db", "other.db")
    assert len(quick("-b", 2, "--resume", "--db", "other.db", forward=forward).rows) == 1


@pytest.mark.slow
def test_the_largest_batch_counts_the_optimizers_state(quick):
    # The first step, which has no momentum yet, would take a larger batch than the second.
    forward = (
        "self.calls = getattr(self, 'calls', 0) + 1\n"
        "if len(x) > (90 if self.calls == 1 else 77): raise MemoryError"
    )
    assert columns(quick("-b", "max", forward=forward), "status", "batch_size") == [("ok", 77)]
    assert quick("-b", "max", "--resume", forward=forward).rows == []
    nothing_fits = quick("-b", "max", forward="raise MemoryError")
    assert columns(nothing_fits, "status", "batch_size") == [("oom", 1)]


def test_the_published_suite_is_the_largest_published_batch_of_each_model(cli):
    largest = {}
    for run in map(runfile.read, (ROOT / "results/published/gpu-table").iterdir()):
        if run.input_size == registry.resolve(run.model).size:
            largest[run.model] = max(largest.get(run.model, 0), run.batch_size)
    listed = cli("--suite", "published", "--dry-run", "--json")
    assert sorted(columns(listed, "model", "batch_size")) == sorted(largest.items())
    assert len(largest) == 58
    narrowed = cli("--suite", "quick", "-m", "vgg*", "-b", 8, "--dry-run")
    assert narrowed.out == "VGG16, batch 8, 224 px, train, stock\n"


@pytest.mark.slow
def test_a_users_suite_ends_with_a_table_and_a_comparison_with_other_devices(
    cli, model_file, tmp_path
):
    (tmp_path / "sub").mkdir()
    digest = registry.resolve(str(model_file(name="sub/tiny.py"))).content_hash
    Store().save(
        make_run(
            1000.0, model="tiny.py", model_hash=digest, input_size=8, batch_size=2, device="Abacus"
        )
    )
    text = (
        '[defaults]\r\nsteps = 3\r\ndevice = "cpu"\r\n'
        '[[case]]\r\nmodel = "tiny.py"\r\nbatch-size = [2, 4]\r\n'
    )
    (tmp_path / "sub/suite.toml").write_bytes(text.encode("utf-16"))
    result = cli("--suite", "sub/suite.toml")
    assert result.status == 0
    assert "batch 4" in result.out
    assert "Saved 2 runs" in result.out
    assert "Abacus" in result.out
    assert "some at another batch size" in result.out
    assert "95% interval" in result.out
    # One line gives a command that exports the two runs.
    export = result.out.partition("as a table: python plot.py ")[2].splitlines()[0]
    assert cli("plot", *shlex.split(export)).status == 0
    chart = result.out.partition("To draw them: python plot.py ")[2].splitlines()[0]
    assert chart.endswith("--batch") and cli("plot", *shlex.split(chart)).status == 0
    with open("runs.csv", encoding="utf-8-sig") as file:
        assert sorted(row["batch_size"] for row in csv.DictReader(file)) == ["2", "4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[case]\n", "not valid TOML"),
        ("model = 'ResNet50'", "needs at least one [[case]]"),
        ("[[case]]\n[[case]]\nbach = 4", "case 2: there is no option 'bach'"),
        ("[[case]]\nbatch_size = '4'", "case 1: --batch-size must be a whole number"),
        ("[[case]]\nbatch_size = []", "empty list"),
        ("[[case]]\nlr = [1, 2]", "--lr must be a number"),
        ("[[case]]\nfast = 'no'", "true or false"),
        ("[[case]]\ndevice = ['cpu']", "--device must be"),
    ],
)
def test_a_bad_suite_is_refused_before_any_work(cli, tmp_path, text, message):
    (tmp_path / "suite.toml").write_text(text)
    result = cli("--suite", "suite.toml")
    assert result.status == 2
    assert "suite.toml" in result.error
    assert message in result.error


def test_a_profile_adds_phases_kernels_and_a_trace(cli, model_file, tmp_path):
    result = cli("-m", model_file(), "--device", "cpu", "--steps", 6, "--profile")
    (run,) = trainspeed.load_runs()
    (trace,) = tmp_path.glob("*.trace.json")
    assert run.steps == 6
    assert min(run.forward_s, run.backward_s, run.update_s) > 0
    kernel_kinds = {group["kind"] for group in run.details["profile"]["kinds"]}
    assert {"convolution", "normalisation"} <= kernel_kinds
    (optimizer,) = (row for row in run.details["profile"]["kinds"] if row["kind"] == "optimizer")
    assert any(name.startswith("aten::") for name, _ in optimizer["top"])
    assert "normalisation" not in result.out
    assert trace.name in result.out
    events = json.loads(trace.read_text())["traceEvents"]
    assert any("conv" in event["name"] for event in events)


def test_under_accumulation_each_backward_pass_counts_as_one():
    clock = SimpleNamespace(now=0.0)

    def spend(seconds):
        clock.now += seconds

    step = Step.__new__(Step)
    vars(step).update(
        has_phases=True, uncaptured=None, layout=Layout(accumulation=4), optimizers=[]
    )
    vars(step).update(
        unshared=contextlib.nullcontext, _batch_loss=lambda: spend(1), update=lambda: spend(5)
    )
    step.backward_pass = lambda loss: spend(2)
    with mock.patch.object(profiling, "time", SimpleNamespace(perf_counter=lambda: clock.now)):
        assert profiling._median_phase_seconds(SimpleNamespace(step=step, synchronize=list), 2) == [
            4,
            8,
            5,
        ]


@pytest.mark.parametrize(
    ("backlog", "busy", "limit"),
    [
        (3.0, None, "device"),
        (0.01, 0.15, "host"),
        (0.01, 0.95, "device"),
        (0.01, None, "host"),
        (0.3, None, None),
    ],
)
def test_what_limited_a_step(backlog, busy, limit):
    assert diagnosis.find_bottleneck(backlog, 1.0, busy).limited_by == limit


def test_overlapping_kernels_count_once():
    assert profiling.union_length([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.slow
def test_a_resumed_sweep_is_not_compared_with_its_own_earlier_cases(cli, model_file):
    case = ["-m", model_file(), "--device", "cpu", "--steps", 2, "--warmup", 1, "--resume"]
    cli(*case, "-b", "2,3")
    assert "earlier runs" not in cli(*case, "-b", "2,3,4").out


def test_resume_tries_a_diverged_case_again_and_keeps_the_status_of_one_that_does_not_fit(quick):
    forward = "if len(x) == 9: raise MemoryError"
    extra = "def make_optimizer(p): return torch.optim.SGD(p, lr=0.0)"
    first_sweep = quick("-b", "4,9", forward=forward, extra=extra)
    assert [row["status"] for row in first_sweep.rows] == ["invalid", "oom"]
    result = quick("-b", "4,9", "--lr", 0.1, "--resume", forward=forward, extra=extra)
    assert (columns(result, "batch_size", "status"), result.status) == ([(4, "ok")], 1)


@pytest.mark.slow
def test_a_batch_that_spills_is_flagged_and_is_not_the_largest(quick):
    forward = (
        "from trainspeed.benchmark.worker.torch import devices\n"
        "devices.has_spilled = lambda *_, count=len(x): count > 70"
    )
    result = quick("-b", 71, forward=forward)
    assert "spilled" in result.row["flags"]
    assert "Use a smaller batch" in result.err
    assert quick("-b", "max", forward=forward).row["batch_size"] == 70


def test_the_tables_notes_are_words_instead_of_stored_names():
    row = make_run().row() | {"status": "oom", "flags": ["host_bound", "partly_trained"]}
    table = results_table([row])
    assert table.cells[-1][-1] == "out of memory, host-bound, partly trained"


@pytest.mark.slow
def test_a_dry_run_and_a_summary_name_clipping_and_accumulation(cli, model_file):
    options = ["--accumulation", 4, "--clip", 2]
    listed = cli("-m", "ResNet50", "--procs", 4, *options, "--dry-run").out
    assert "--clip 2" in listed and "--accumulation 4 --procs 4" in listed
    assert "clip 2" in cli("-m", model_file(), "--device", "cpu", "--steps", 2, *options).out
