"""Tests how `watch` reads a script's batches, and how it attributes the time of a step."""

import json
from pathlib import Path

import pytest
from watching import advice, script, watch

import trainspeed


@pytest.mark.slow
def test_each_training_gets_a_row_with_its_own_batch():
    done = watch("--json", Path(__file__).with_name("trainings.py"))
    trainings = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    assert done.returncode == 0, done.stderr
    assert len(done.rows) == len(trainings), done.stderr
    wrong = {}
    for (name, expected), row, run in zip(
        trainings, done.rows, trainspeed.load_runs(), strict=True
    ):
        reported = row | {"updates": run.details["updates"]}
        for unit, rate in [("samples", row["throughput"]), ("tokens", row["tokens_per_s"])]:
            reported[unit] = rate * row["step_time_s"] if rate else rate
        if row["tokens_per_s"]:
            reported["tokens_per_s"] = True
        actual = {key: reported[key] for key in expected}
        if actual != pytest.approx(expected):
            wrong[name] = actual
        assert ("padding" in advice(row)) == (expected.get("padding_share") == 0.4), name
        assert bool(row["why_no_batch"]) == (row["throughput"] is None), name
    assert wrong == {}
    assert (
        "steps/s. For samples/s, use `watch -b N`: the model is called several times" in done.text
    )


@pytest.mark.slow
def test_time_outside_the_model_is_named_and_each_cause_has_its_line():
    body = """
    import gc
    from safetensors.torch import save_file
    def own_batches():
        for _ in range(30):
            time.sleep(0.02)
            yield torch.randn(8, 4)
    def train(batches, also=lambda step: None):
        global optimizer
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, x in enumerate(batches):
            learn(x); update(); also(step)
    rows = torch.randn(30, 8, 4)
    train(own_batches())
    train(rows, lambda step: step % 10 == 5 and gc.collect())
    def save(step):
        if step % 10 == 5:
            save_file({"a": torch.ones(2**20)}, "a.safetensors")
    train(rows, save)
    with torch.autograd.set_detect_anomaly(True):
        train(rows)
    train(rows)
    """
    slow, collecting, saving, detecting, healthy = watch("--json", script(body)).rows
    assert slow["limited_by"] == "host"
    assert slow["batch_size"] == 8
    assert slow["outside"][0]["function"] == "own_batches"
    assert "time.sleep(0.02)" in slow["outside"][0]["place"]
    assert slow["outside"][0]["share"] > 0.5
    assert "gc.collect()" in advice(collecting)["garbage_collection"]["place"]
    assert saving["wall_s"]["checkpoints"] > 0
    assert saving["overall_throughput"] < saving["throughput"]
    assert "set_detect_anomaly" in advice(detecting)["anomaly_detection"]["place"]
    assert [*advice(slow), *advice(saving), *advice(healthy)] == []
    assert "time.sleep" not in json.dumps([run.document() for run in trainspeed.load_runs()])


@pytest.mark.slow
def test_recompiling_distributed_checkpoints_and_a_stateful_loader_on_slow_storage():
    body = """
    import torch.distributed.checkpoint as checkpoints
    from torchdata.stateful_dataloader import StatefulDataLoader
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.02)
            return torch.ones(4)
    compiled = torch.compile(model, backend="aot_eager", dynamic=False)
    for step in range(60):
        compiled(torch.randn(2, 1 + step // 10, 4)).sum().backward(); update()
        if step == 35:
            checkpoints.save(model.state_dict(), checkpoint_id="saved")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in StatefulDataLoader(Slow(range(400)), 4, num_workers=2):
        learn(x); update()
    """
    compiling, waiting = watch("--json", script(body)).rows
    piece = advice(compiling)["recompiling"]
    assert "recompiled in 5 steps" in piece["text"]
    assert "compiled =" in piece["place"]
    assert compiling["wall_s"]["checkpoints"] > 0
    assert compiling["step_time_s"] < 0.02
    assert compiling["batch_size"] == 2
    assert (waiting["limited_by"], waiting["workers"]) == ("data", 2)
    piece = advice(waiting)["workers"]
    assert "use the CPU only" in piece["text"]
    assert "StatefulDataLoader(" in piece["place"]
