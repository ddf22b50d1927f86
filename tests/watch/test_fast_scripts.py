"""`watch --fast` on whole scripts."""

import json
import re
from pathlib import Path

import pytest
import torch
from watching import plain, script, watch

STARVED = """
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 200
    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.full((4,), index / 200)
loader = DataLoader(Slow(), 2, shuffle=True)
def train():
    for epoch in range(2):
        for x in loader:
            learn(x); update(); time.sleep(0.005)
    print(model.weight.tolist(), loader.num_workers, optimizer.state_dict()["param_groups"], torch.rand(1))
"""
ONLY_LOADER = ["--fast", "--json", "--no-save", "--no-fused-optimizer", "--no-compile"]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.posix("fork")
def test_a_starved_loader_is_mended_and_the_training_stays_the_same():
    done = watch(*ONLY_LOADER, script(STARVED + "train()"))
    Path("quick.py").write_text(Path("train.py").read_text().replace("time.sleep", "float"))
    assert done.stdout.startswith(plain("quick.py").stdout)
    assert done.row["kept"] == ["loader"] and done.row["speedup"] > 1.5 and done.row["workers"] >= 2
    line = int(re.match(r"# train\.py:(\d+), .*\nnum_workers=\d+, persistent_workers=True", done.row["code"])[1])
    assert "DataLoader(" in Path("train.py").read_text().splitlines()[line - 1]
    assert done.row["dropped"]["compile"] == "you left it out" and "Kept the loader's workers" in done.text


@pytest.mark.posix("fork")
@pytest.mark.slow
def test_a_second_start_begins_from_the_decisions_and_plain_watch_points_to_fast():
    name = script(STARVED.replace("range(2)", "range(6)") + "train()")
    first, second = (watch(*ONLY_LOADER, name) for _ in range(2))
    assert ["earlier start's decisions" in done.text for done in (first, second)] == [False, True]
    assert 2 <= first.row["workers"] <= second.row["workers"] and second.row["speedup_interval"][0] > 1.5
    watched = watch("--json", "--no-save", "--steps", 20, name)
    assert "`watch --fast` tries" in watched.text and watched.row["workers"] == 0 and "speedup" not in watched.row


@pytest.mark.slow
@pytest.mark.parametrize(("start", "is_mended"), [("", False), ('if __name__ == "__main__": ', True)])
def test_spawned_workers_need_a_main_guard(start, is_mended):
    spawning = 'torch.multiprocessing.set_start_method("spawn", force=True)\n'
    body = STARVED.replace("range(2)", "range(2 if __name__ == '__main__' else 1 / 0)")
    done = watch(*ONLY_LOADER, "--steps", 60, script(f"{body}{spawning}{start}train()"))
    assert ("loader" in done.row["kept"]) == is_mended and done.returncode == 0
    assert is_mended or "__main__" in done.row["dropped"]["loader"]


@pytest.mark.slow
def test_a_dataset_that_counts_its_reads_is_left_alone():
    body = STARVED.replace("time.sleep(0.02)", "time.sleep(0.02); self.reads = getattr(self, 'reads', 0) + 1")
    done = watch(*ONLY_LOADER, script(body + "train(); print(loader.dataset.reads)"))
    assert "\n400\n" in done.stdout and "keeps state" in done.row["dropped"]["loader"]
    assert (done.row["speedup"], done.row["code"]) == (1, "")


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="needs torch 2.9")
def test_compiling_is_skipped_where_it_cannot_repay_and_kept_where_it_does():
    body = """
    class Slow(nn.Linear):
        def forward(self, x):
            if not torch.compiler.is_compiling():
                time.sleep(0.02)
            return super().forward(x)
    model = nn.Sequential(Slow(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    steps = int(sys.argv[1])
    for step in range(steps):
        learn(torch.randn(2, 4)); update()
    print(__import__("pickle").dumps(model).count(b"trainspeed"))
    """
    # Other trials could use up a short script's steps, and which are made depends on the CPU.
    options = ["--fast", "--json", "--no-save", "--no-bf16", "--no-fused-optimizer"]
    short, long = (watch(*options, script(body), steps) for steps in (100, 8000))
    late_penalty = body + "if steps < 0: torch.autograd.grad(learn(1), model.parameters(), create_graph=True)"
    assert "second derivatives" in watch(*options, script(late_penalty), 100).row["dropped"]["compile"]
    assert "could not repay" in short.row["dropped"]["compile"]
    assert "compile" in long.row["kept"] and long.row["compile"] and "model.compile()" in long.row["code"]
    assert long.stdout.startswith("0\n") and long.row["speedup"] > 3 and long.row["advice"] == []


@pytest.mark.posix("fork")
@pytest.mark.slow
def test_a_script_that_compiles_by_itself_keeps_its_model_and_gets_the_other_changes():
    body = STARVED.replace("range(2)", "range(8)") + "model = torch.compile(model, backend='eager')\ntrain()"
    row = watch("--fast", "--json", "--no-save", "--no-fused-optimizer", script(body)).row
    assert row["kept"] == ["loader"] and row["dropped"]["compile"] == "the script compiles by itself"


@pytest.mark.posix("fork")
@pytest.mark.slow
def test_ranks_decide_alike(monkeypatch):
    """The second rank's loader keeps up, and by itself that rank would try nothing."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    body = (
        STARVED.replace("time.sleep(0.02)", "time.sleep(0.02 * (os.environ['RANK'] == '0'))")
        + """
import json, multiprocessing
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
train()
json.dump([len(multiprocessing.active_children()), model.module.weight.tolist()], open(os.environ["RANK"], "w"))
torch.distributed.destroy_process_group()
"""
    )
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=1",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = watch(
        *ONLY_LOADER, *torchrun, script(body.replace("model.weight.tolist()", "0").replace("range(2)", "range(5)"))
    )
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(Path(rank).read_text()) for rank in "01")
    assert first == second and first[0] >= 2 and done.row["kept"] == ["loader"] and done.row["world_size"] == 2


def test_leaving_a_part_out_needs_fast(cli):
    done = cli("watch", "--no-bf16", script(""))
    assert done.status == 2 and "--no-bf16 needs --fast" in done.err
