"""Watching a script. Times here come from `sleep`, and are held only to wide margins or to a made-up clock."""

import json
import os
import random
import signal
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest
from helpers import AMPERE, BENCHMARK, make_run, wait_until

import trainspeed
from trainspeed import protocol
from trainspeed.jobs.watch import reporter, timeline
from trainspeed.jobs.watch.timeline import Timeline
from trainspeed.machine import Host, Machine
from trainspeed.report.text import advice, watch_advice
from trainspeed.results.store import Store
from trainspeed.spec.config import Config
from trainspeed.watch_messages import WatchedLoader, WatchedScript, WatchedStep
from trainspeed.worker.watch.lead import Lead

HEAD = """
import os, sys, time
import torch
from torch.utils.data import DataLoader
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def learn(x):
    (loss := model(x).square().mean()).backward()
    return loss
def update():
    optimizer.step()
    optimizer.zero_grad()
"""
FOREVER = "for step in range(10**9):\n    learn(torch.randn(2, 4)); update(); time.sleep(0.002)\n"


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(body), "utf-8")
        return "train.py"

    return write


def watch(*arguments, **options):
    done = subprocess.run([*BENCHMARK, "watch", *map(str, arguments)], capture_output=True, text=True, **options)
    done.row = json.loads(done.stdout.splitlines()[-1]) if "--json" in arguments and done.stdout else None
    return done


def test_the_script_runs_as_under_python_and_gets_its_report(script, cli, db):
    body = """
    class Slow:
        def __len__(self):
            return 62
        def __getitem__(self, index):
            time.sleep(0.004)
            return {"x": torch.randn(4), "name": "a"}
    def main():
        train, test = DataLoader(Slow(), 4, shuffle=True), DataLoader(Slow(), 31)
        for epoch in range(3):
            for index, batch in enumerate(train):
                loss = learn(batch["x"])
                if index % 2:
                    update()
            print(loss.item(), sum(model(batch["x"]).sum().item() for batch in test))
            torch.save(model.state_dict(), "weights.pt")
        print(sys.argv, sys.path, __name__, __file__, input())
        raise ValueError("the end")
    main()
    """
    command = [script(body), "--steps", "1", "-b", "--json", "my secret"]
    plain = subprocess.run([sys.executable, *command], capture_output=True, text=True, input="typed")
    watched = subprocess.run([*BENCHMARK, "watch", *command], capture_output=True, text=True, input="typed")
    assert (watched.returncode, watched.stdout) == (1, plain.stdout) and watched.stderr.startswith(plain.stderr)
    assert "train = DataLoader" in watched.stderr.replace(", test", "") and "num_workers=0" in watched.stderr

    (run,) = trainspeed.load_runs()
    assert (run.method, run.batch_size, run.accumulation, run.limited_by) == ("watched", 4, 2, "data")
    assert run.step_time_s > run.data_wait_s >= 0.02 and run.speedup_if_fed > 1.5
    assert run.details["wall_s"]["evaluation"] > 0.3 and run.details["wall_s"]["checkpoints"] > 0
    assert "secret" not in (text := json.dumps(run.document())) and os.getcwd() not in text and "Slow" not in text
    assert "evaluation" in cli("plot", "--run", run.id).out
    assert "it is a watched script" in cli("submit", "--dry-run").err


def test_two_optimizers_and_no_loader_need_a_batch_size(script):
    body = """
    class Wrapper(torch.optim.Adam):
        def step(self):
            return torch.optim.Optimizer.profile_hook_step(lambda self: None)(self)
    other = Wrapper([torch.nn.Parameter(torch.ones(3))])
    try:
        for step in range(1000):
            learn(torch.randn(2, 4)); other.step(); update(); time.sleep(0.01)
    finally:
        print("reached", step)
    """
    done = watch("--steps", 12, "--json", script(body))
    assert done.returncode == 0 and done.stdout.startswith("reached 11\n")
    assert [done.row[name] for name in ("throughput", "stop_reason", "trainable_params")] == [None, "steps", 8]
    assert done.row["step_time_s"] >= 0.01 and "watch -b N" in done.stderr and "--steps ended the script" in done.stderr


@pytest.mark.slow
def test_spawned_workers_uneven_batches_and_skipped_updates(script):
    body = """
    if __name__ == "__main__":
        sizes = [[*range(2 + 4 * (index % 2))] for index in range(40)]
        loader = DataLoader(torch.randn(6, 4), batch_sampler=sizes, num_workers=1, multiprocessing_context="spawn")
        scaler = torch.amp.GradScaler("cpu")
        for index, x in enumerate(loader):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x).float().square().mean() * (float("inf") if index in (10, 11) else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad(); time.sleep(0.02)
    """
    script(body)
    row = watch("--json", "-m", "train").row
    assert [row[name] for name in ("model", "accumulation", "precision", "workers")] == ["train", None, "bf16", 1]
    assert row["throughput"] * row["step_time_s"] == pytest.approx(4, rel=0.1)
    assert trainspeed.load_runs()[0].details["skipped_updates"] == 2


@pytest.mark.posix("signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_is_the_scripts_and_the_run_is_kept(script, tmp_path, number):
    body = FOREVER + "    if step == 700: open('going', 'w').close()"
    command, heeding = [*BENCHMARK, "watch", "-b", "2", script(body)], lambda: signal.signal(number, signal.SIG_DFL)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding)
    wait_until(lambda: (tmp_path / "going").exists() or process.poll() is not None)
    process.send_signal(number)
    # With PyTorch loaded, Python itself ends on Ctrl-C with either status.
    assert "Throughput" in process.communicate()[1] and (
        process.returncode == -number or (number, process.returncode) == (signal.SIGINT, 1)
    )
    assert trainspeed.load_runs()[0].throughput


@pytest.mark.posix("gloo on the loopback interface")
@pytest.mark.slow
def test_ranks_end_together_and_give_one_row(script):
    body = """
    meeting, rank = f"file://{os.getcwd()}/meet", int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", init_method=meeting, world_size=2, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(model)
    for x in DataLoader(torch.randn(10**6, 4), 3):
        learn(x); update(); time.sleep(0.005)
    """
    command = [*BENCHMARK, "watch", "--max-time", "0.3", script(body)]
    variables = os.environ | {
        "TORCHELASTIC_RUN_ID": "x",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [subprocess.Popen(command, env=variables | {"RANK": rank}) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    (run,) = trainspeed.load_runs()
    assert (run.world_size, run.samples_per_step, run.stop_reason) == (2, 6, "max_time")


def test_our_fault_does_not_stop_the_training(script):
    body = """
    for step in range(20):
        learn(torch.randn(2, 4)); update()
        if step == 10:
            sys.modules["trainspeed.worker.watch.watcher"].Watcher.end_step = None
    print("finished")
    """
    done = watch(script(body))
    assert (done.returncode, done.stdout) == (0, "finished\n") and "stopped watching early" in done.stderr


def test_a_script_that_never_steps_keeps_its_status_and_its_sitecustomize(tmp_path, db, cli):
    (tmp_path / "sitecustomize.py").write_text("MARK = 7")
    (tmp_path / "idle.py").write_text(
        "import sys, sitecustomize\nassert 'torch' not in sys.modules\nsys.exit(sitecustomize.MARK)"
    )
    done = watch("idle.py", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 7 and "saw no update" in done.stderr and not db.exists()
    assert "Leave `python` out" in cli("watch", "python", "idle.py").error


def step(seconds=0.1, wait_s=0.0, batches=1, other_batches=0, restart_s=0.0, checkpoint_s=0.0):
    return WatchedStep(seconds, wait_s, batches, other_batches, 8 * batches, restart_s, checkpoint_s, False, 0.01)


def test_pauses_are_sorted_by_their_cause():
    line, steady = Timeline(5), [step(0.1, 0.02)] * 50
    line.add([step(3), step(0.5), *steady, step(4.08, 1, other_batches=9), *steady, step(2.58, 0.5, restart_s=2.5)])
    line.add([*steady, step(1.58, checkpoint_s=1.5), step(9.08), *steady], is_last=True)
    expected = {"start-up": 8.5, "data": 4, "step": 16.32, "evaluation": 4, "checkpoints": 1.5, "restarts": 2.5}
    assert line.totals == pytest.approx(expected | {"other pauses": 9})
    assert [sample.step_time_s for sample in line.as_samples()] == pytest.approx([0.1] * len(line.blocks))
    assert sum(map(sum, line.bins)) == pytest.approx(line.elapsed_s)


def test_bursts_of_workers_average_out_and_memory_stays_bounded():
    rng, line = random.Random(0), Timeline(1)
    line.turn = 4
    for _ in range(500):
        waits = [rng.gauss(0.2, 0.005) * (index % 4 == 0) for index in range(100)]
        line.add([step(0.01 + wait_s, wait_s) for wait_s in waits])
    assert len(line.blocks) < timeline.MOST_BLOCKS and len(line.bins) <= timeline.MOST_BINS + 1
    run = reporter.as_run(reporter.Watched(line, seen()), {"model": "x.py"}, Config(), None)
    assert (run.step_time_s, run.speedup_if_fed) == pytest.approx((0.06, 6), rel=0.01)


def seen(**changes):
    machine = Machine(AMPERE.device, Host(cores=16))
    good = {"autocast": "bf16", "is_fused": True, "loader": WatchedLoader(2, True, True, "a.py:1: loader")}
    good |= {
        "synchronisations": [],
        "behind_share": 1.0,
        "optimizer_place": "a.py:2: sgd",
        "backward_place": "a.py:3: b",
    }
    others = {"setup": protocol.Setup("sgd"), "is_compiled": False, "peak_memory_bytes": None}
    return WatchedScript(machine, 1, 10, "fp32", **good | others | changes)


@pytest.mark.parametrize(
    ("wait_s", "changes", "limit", "names"),
    [
        (0, {}, "device", []),
        (0.06, {"autocast": None, "is_fused": False}, "data", ["workers", "mixed_precision", "fused"]),
        (0, {"behind_share": 0.0, "is_fused": False}, "host", ["host", "fused"]),
        (0, {"synchronisations": ["a.py:9: total += loss.item()"]}, "device", ["synchronisation"]),
        (
            0,
            {"synchronisations": ["a.py:8: x.to(d)"], "loader": WatchedLoader(2, False, True, "")},
            "device",
            ["pin_memory"],
        ),
    ],
)
def test_the_verdict_and_the_advice_follow_from_what_was_seen(wait_s, changes, limit, names):
    line, script = Timeline(1), seen(**changes)
    line.add([step(0.1, wait_s)] * 50)
    run = reporter.as_run(reporter.Watched(line, script), {"model": "x.py"}, Config(), None)
    assert (run.limited_by, [piece.name for piece in watch_advice.advise(run, script)]) == (limit, names)


@pytest.mark.parametrize(("variables", "precision"), [({}, "tf32"), ({"NVIDIA_TF32_OVERRIDE": "0"}, "fp32")])
def test_a_variable_that_turns_tf32_off_changes_the_recorded_precision(variables, precision):
    line, script = Timeline(1), seen(autocast=None, setup=protocol.Setup(tf32_convolution=True, tf32_matmul=True))
    line.add([step()] * 50)
    script = replace(script, machine=Machine(AMPERE.device, Host(variables=variables)))
    assert reporter.as_run(reporter.Watched(line, script), {"model": "x.py"}, Config(), None).precision == precision


def test_history_and_ab_follow_a_script_through_its_changes(cli, db):
    script = {"model": "train.py", "model_hash": "ab12", "method": "watched", "input_size": None}
    before, after = make_run(0.2, **script), make_run(0.1, precision="bf16", batch_size=128, workers=8, **script)
    for run in (before, after):
        Store(db).save(run)
    assert "+300.0%" in cli("plot", "--history").out
    assert cli("ab", "--runs", before.id, after.id, "--json").row["ratio"] == pytest.approx(4)


@pytest.mark.gpu
def test_on_a_card_a_synchronisation_is_found_and_hidden_loading_is_no_wait(script):
    body = """
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.005)
            return torch.ones(4)
    model.cuda()
    for x in DataLoader(Slow(range(60)), pin_memory=True):
        total = learn(x.cuda(non_blocking=True)).item()
        torch.cuda._sleep(50_000_000)
        update()
    """
    done = watch("--json", script(body))
    assert done.row["limited_by"] == "device" and done.row["speedup_if_fed"] < 1.03, done.stderr
    (found,) = (piece for piece in done.row["advice"] if piece["name"] == "synchronisation")
    assert "total = learn" in found["place"] and "UserWarning" not in done.stderr


@pytest.mark.slow
def test_a_compiled_step_is_counted_and_computes_the_same(script):
    body = """
    @torch.compile(backend="aot_eager")
    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        update()
        return loss
    print([step(x).item() for x in DataLoader(torch.randn(60, 4), 3)])
    """
    plain, done = (
        subprocess.run([sys.executable, script(body)], capture_output=True, text=True),
        watch("--json", "train.py"),
    )
    assert done.stdout.startswith(plain.stdout) and done.stderr.count(
        "\n", 0, done.stderr.index("\ntrain.py")
    ) == plain.stderr.count("\n")
    assert [done.row[name] for name in ("compile", "precision", "batch_size")] == [True, "bf16", 3]
    assert trainspeed.load_runs()[0].details["updates"] == 20


@pytest.mark.posix("fork")
@pytest.mark.slow
def test_workers_forked_after_the_first_update_never_free_our_marks(script):
    """Freeing a CUDA event in a forked child aborts it. Here a mark that does likewise stands in."""
    body = """
    class Mark(float):
        def __del__(self, parent=os.getpid(), current=os.getpid, abort=os.abort):
            if current() != parent:
                abort()
    sys.modules["trainspeed.worker.watch.clocks"].HostClock.mark = lambda _: Mark(time.perf_counter())
    for epoch in range(2):
        for x in DataLoader(torch.randn(24, 4), 2, num_workers=1, multiprocessing_context="fork"):
            learn(x); update()
    """
    done = watch("--json", script(body))
    assert done.returncode == 0 and done.row["batch_size"] == 2, done.stderr


@pytest.mark.parametrize(
    ("updates", "steps"),
    [
        ("DG" * 4, "D.D.D.D."),
        ("DDDG" * 3, "DDDG...G...G"),
        ("abcdefghijklmnopqrstuvwxyz" * 2, ("a" + "." * 25) * 2),
        ("A" * 30 + "B" * 22, "A" * 30 + "." * 19 + "BBB"),
        ("A" * 30 + "BAA", "A" * 30 + ".AA"),
    ],
)
def test_a_step_is_one_round_of_all_optimizers(updates, steps):
    lead = Lead()
    assert "".join(name if lead.marks_a_step(ord(name)) else "." for name in updates) == steps


@pytest.mark.slow
def test_two_scalers_a_short_batch_of_a_stream_and_saving_in_another_process(script):
    body = """
    import pickle
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.randn(70, 4))
    other = torch.optim.SGD([model.bias], 0.1)
    pairs = [(torch.amp.GradScaler("cpu"), each) for each in (optimizer, other)]
    for epoch in range(20):
        for x in DataLoader(Stream(), 32):
            for scaler, each in pairs:
                scaler.scale(model(x).mean()).backward(); scaler.step(each)
            for scaler, each in pairs:
                scaler.update(); each.zero_grad()
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    """
    done = watch("--json", script(body))
    assert done.returncode == 0 and "skipped_updates" not in trainspeed.load_runs()[0].details
    # An epoch's first step is left out with its restart.
    assert done.row["throughput"] * done.row["step_time_s"] == pytest.approx((32 + 6) / 2, rel=0.05)


@pytest.mark.parametrize(
    "batches",
    [
        "(torch.cat(pair) for pair in zip(DataLoader(torch.randn(160, 4), 8), DataLoader(torch.randn(40, 4), 2)))",
        "DataLoader(torch.randn(2, 2, 8, 4), None, sampler=[(0, 1)] * 20)",
    ],
)
@pytest.mark.slow
def test_a_doubtful_batch_size_is_asked_for(script, batches):
    done = watch("--json", script(f"for x in {batches}:\n    learn(x); update()"))
    assert done.row["throughput"] is None and "watch -b N" in done.stderr


def test_slow_steps_are_training_if_they_last_and_are_warned_of_if_they_recur():
    slowed, stalling = Timeline(1), Timeline(1)
    slowed.add([step(0.01)] * 150 + [step(1)] * 50)
    stalling.add(([step(0.01)] * 9 + [step(1)]) * 20)
    assert slowed.totals["other pauses"] == pytest.approx(2 * 0.99)
    runs = [
        reporter.as_run(reporter.Watched(line, seen()), {"model": "x.py"}, Config(), None)
        for line in (slowed, stalling)
    ]
    assert ["pauses" in dict(advice.of_watched(run)) for run in runs] == [False, True]
