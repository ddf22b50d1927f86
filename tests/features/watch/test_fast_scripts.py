"""Runs whole scripts under `watch --fast`."""

import os
import re
import signal
from pathlib import Path

import pytest
import torch
from applying import apply_edits
from helpers import ROOT
from watching import plain, script, watch

HERE = Path(__file__).parent
FAST = ["--fast", "--json", "--no-save"]
# A job of this length repays compiling, so that is tried at once.
LONG_JOB = ["--steps", 1_000_000]
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
KEEP_EVERY_CHANGE = f"sys.path.insert(0, {str(HERE / 'ordinary')!r}); import common\n"
needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs torch 2.9")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    )


def numbers(pattern, done):
    assert done.returncode == 0, done.stderr
    return [float(number) for number in re.search(pattern, done.stdout).groups()]


def printed_result(done):
    return [float(number) for number in re.search("RESULT (.*)", done.stdout)[1].split()]


# These scripts are easy for --fast to harm. Each has a pattern that finds the numbers that it
# prints, and a test of those numbers.
CASES = {
    "offset_regression": (r"test_rmse=(\S+)", lambda error: error < 0.05),
    "finite_difference_pinn": (r"max_error=(\S+)", lambda error: error < 0.01),
    "ppo_ratio": (r"update: (\S+)%", lambda clipped: clipped == 0),
    "curriculum_no_grad": (r"\[0, 1, 2, 3, .* (\d+)\]", lambda level: level == 11),
    "scipy_sampler": (
        r"samples (\d+) distinct (\d+)",
        lambda samples, distinct: samples == distinct == 2880,
    ),
    "shared_stream": (r"skipped (\d+)", lambda skipped: skipped == 0),
    "head_dropped_later": (
        r"phase 1 (\S+), at the end (\S+); its grad is None",
        lambda before, after: before == after,
    ),
    "late_penalty": (r"done after (\d+)", lambda steps: steps == 2100),
    "resume_other_layout": (r"last_loss=(\S+)", lambda loss: loss < 3),
    "stateful_rnn": (r"last_100=(\S+)", lambda loss: loss < 1),
}


@pytest.mark.slow
@pytest.mark.compiler
@needs_recent_torch
@pytest.mark.parametrize("name", CASES)
def test_a_script_that_is_easy_to_harm_keeps_its_result(name, monkeypatch):
    monkeypatch.setenv("SLOW", "0.001")
    pattern, is_right = CASES[name]
    done = watch(*FAST, *LONG_JOB, HERE / "cases" / f"{name}.py")
    assert is_right(*numbers(pattern, done)), done.stdout
    assert not {"bf16", "tf32", "loader", "cuda_graph"} & set(done.row["kept"])


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flag"),
    [("small_gpu", ""), ("small_gpu", "--cuda-graph"), ("stateful_rnn", "--cuda-graph")],
)
def test_a_script_that_finishes_on_a_gpu_finishes_under_fast(name, flag):
    done = watch(*FAST, *LONG_JOB, *flag.split(), HERE / "cases" / f"{name}.py")
    assert done.returncode == 0 and done.row["stop_reason"] == "script", done.stderr
    assert (
        name == "small_gpu"
        or "replaces one of its own tensors" in done.row["dropped"]["cuda_graph"]
    )


# For each script, a change that must be kept, or else a part of the reason for not compiling.
ORDINARY = {
    "dropout_images": "compile",
    "gan_with_late_penalty": "compile",
    "global_state": "channels_last",
    "feature_gradients": "computed from another",
    "two_tasks": "out of a backward pass",
    "moving_codebook": "in place",
    "custom_function": "autograd.Function",
    "progressive": "compile",
    "lightning_closure": "compile",
    "checkpointed_trainer": "compile",
    "spawned_ranks": "out of a backward pass",
}


@pytest.mark.slow
@pytest.mark.compiler
@needs_recent_torch
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_script_ends_with_the_same_weights_and_random_state(name):
    file = HERE / "ordinary" / f"{name}.py"
    done = watch(*FAST, file)
    assert done.returncode == 0, done.stderr
    assert printed_result(done) == pytest.approx(printed_result(plain(file)), rel=1e-10)
    assert "fused_optimizer" in done.row["kept"]
    dropped = done.row["dropped"]
    assert ORDINARY[name] in done.row["kept"] or ORDINARY[name] in dropped["compile"], dropped


@pytest.mark.slow
def test_by_default_a_slow_loader_is_left_alone_and_its_flag_is_suggested():
    body = """
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 60
        def __getitem__(self, index):
            time.sleep(0.01)
            assert torch.utils.data.get_worker_info() is None
            return torch.full((4,), index / 60)
    for x in DataLoader(Slow(), shuffle=True):
        learn(x); update()
    """
    done = watch(*FAST, script(body))
    assert done.returncode == 0 and done.row["workers"] == 0 and done.row["precision"] == "stock"
    assert [hint["flag"] for hint in done.row["suggested_flags"]] == ["--loader"]
    assert "You could add --loader, for up to about" in done.text and "repeats samples" in done.text
    assert done.row["dropped"]["cudnn_benchmark"] and "cuDNN" not in done.text


@pytest.mark.slow
@pytest.mark.posix("fork")
def test_a_probe_on_one_rank_makes_no_rank_wait():
    """A rank that asked the store for a key that is missing would wait for it."""
    body = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    store = dist.distributed_c10d._get_default_store()
    class NeverWaits:
        set, add = store.set, store.add
        def get(self, key):
            assert store.check([key])
            return store.get(key)
    dist.distributed_c10d._get_default_store = NeverWaits
    model, fused = nn.parallel.DistributedDataParallel(model), []
    step = sys.modules["torch.optim.sgd"]._fused_sgd
    sys.modules["torch.optim.sgd"]._fused_sgd = lambda *a, **k: (fused.append(1), step(*a, **k))[1]
    for epoch in range(6):
        for _ in range(30):
            learn(torch.ones(2, 4)); update()
        if dist.get_rank() == 0:
            probe = nn.Linear(4, 2)
            its_optimizer = torch.optim.RMSprop(probe.parameters())
            for _ in range(30):
                probe(torch.ones(4)).sum().backward(); its_optimizer.step()
    print("rank", dist.get_rank(), "fused", len(fused) > 100, flush=True)
    dist.barrier(); dist.destroy_process_group()
    """
    name = script(body)
    Path(name).write_text(
        Path(name).read_text().replace("torch.set_num_threads(1)", KEEP_EVERY_CHANGE)
    )
    done = watch(*FAST, "--no-compile", *TORCHRUN, name)
    assert done.returncode == 0 and "trainspeed failed" not in done.stdout, done.stderr
    assert done.stdout.count("fused True") == 2


@pytest.mark.slow
@pytest.mark.compiler
@needs_recent_torch
@pytest.mark.posix("signals")
def test_a_job_that_is_killed_while_compiling_reports_that_time():
    body = """
    def compile_slowly(*_):
        time.sleep(3)
        os.kill(os.getpid(), 9)
    import torch._inductor
    torch._inductor.compile = compile_slowly
    while True:
        learn(torch.ones(2, 4)); update()
    """
    done = watch(*FAST, "--max-time", 100_000, "--no-fused-optimizer", script(body))
    assert done.returncode == -signal.SIGKILL
    assert done.row["trying_s"] >= 3
    assert done.row["wall_s"]["compiling"] >= 3


EDITED = {
    "images and volumes, made on the optimizer's line": """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.flat, self.deep = nn.Conv2d(2, 2, 3, padding=1), nn.Conv3d(1, 2, 1)
        def forward(self, x):
            return self.deep(self.flat(x)[:, None]).sum(1)
    net = Net(); optimizer = torch.optim.AdamW(net.parameters())
    for step in range(150):
        loss = net(torch.ones(2, 2, 4, 4)).view(-1).sum()
        loss.backward(); update()
    """,
    "an attribute, in statements of several lines": """
    class Trainer:
        def __init__(self):
            self.net = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Flatten())
            self.optimizers = dict(
                main=torch.optim.SGD(
                    self.net.parameters(), 0.01
                ),
            )
        def fit(self):
            for x in DataLoader(torch.ones(150, 2, 4, 4)):
                loss = nn.functional.mse_loss(
                    self.net(x), torch.ones(1, 8)
                )
                loss.backward(); self.optimizers["main"].step()
    Trainer().fit()
    """,
}


@pytest.mark.slow
@pytest.mark.compiler
@needs_recent_torch
@pytest.mark.posix("fork")
@pytest.mark.parametrize("kind", EDITED)
def test_the_printed_edits_run(kind):
    file = Path(script(EDITED[kind]))
    source = file.read_text().replace(
        "torch.set_num_threads(1)", f"{KEEP_EVERY_CHANGE}torch.set_default_dtype(torch.float32)"
    )
    file.write_text(source)
    done = watch(*FAST, "--bf16", "--loader", file)
    assert {"bf16", "channels_last", "fused_optimizer", "compile"} <= set(done.row["kept"]), (
        done.stderr
    )
    assert "no safe edit" not in done.text

    edited = apply_edits(source, done.row["code"])
    file.write_text(edited)
    for word in ("autocast", "channels_last", "fused=True", ".compile("):
        assert word in edited, edited
    row = watch("--json", "--no-save", file).row
    assert (row["stop_reason"], row["precision"]) == ("script", "bf16")
    assert (row["fused_optimizer"], row["compile"]) == (True, True)
    assert row["workers"] == done.row["workers"]


LIBRARY = """
import torch
from torch import nn
def main():
    net = nn.Conv2d(2, 2, 3)
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(100):
        net(torch.ones(2, 2, 4, 4)).sum().backward(); optimizer.step()
"""


@pytest.mark.slow
@needs_recent_torch
def test_no_edit_is_printed_for_a_model_that_only_a_library_holds():
    Path("site-packages").mkdir()
    Path("site-packages/tool.py").write_text(LIBRARY)
    body = KEEP_EVERY_CHANGE
    body += "sys.path.append('site-packages')\nfrom tool import main\nsys.exit(main())"
    row = watch(*FAST, "--no-compile", script(body)).row
    assert {"channels_last", "fused_optimizer"} <= set(row["kept"]) and row["code"] == ""


@pytest.mark.slow
@needs_recent_torch
def test_a_script_that_compiles_by_itself_keeps_its_model_and_gets_the_other_changes():
    body = f"{KEEP_EVERY_CHANGE}model = torch.compile(model, backend='eager')\n"
    body += "for _ in range(100):\n    learn(torch.ones(2, 4).float()); update()"
    row = watch(*FAST, script(body)).row
    assert row["kept"] == ["fused_optimizer"]
    assert row["dropped"]["compile"] == "the script compiles the model itself"
