"""Tests the functions of `import trainspeed`, called as they would be from a notebook."""

import contextlib
import copy

import pytest
import torch
from helpers import make_run
from torch import nn

import trainspeed
from trainspeed import InputError
from trainspeed.benchmark.launch import launcher as launching
from trainspeed.features.tune import search
from trainspeed.results.store import Store
from trainspeed.zoo import in_memory

SHORT = {"device": "cpu", "threads": 1, "steps": 3, "warmup": 1}
CELL = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3)
    def forward(self, x, scale):
        return self.norm(self.layer(x)) * scale
"""


@pytest.fixture(autouse=True)
def one_launcher(launcher, monkeypatch):
    monkeypatch.setattr(launching, "Launcher", lambda *_, **__: contextlib.nullcontext(launcher))


def from_cell(text=CELL):
    """Returns a module whose class is defined as it would be in a notebook's cell."""
    names = {"torch": torch, "__name__": "__main__"}
    exec(text, names)
    return names["Net"]()


def data(samples=5):
    inputs = {"x": torch.randn(samples, 6), "scale": torch.tensor(2.0)}
    return {
        "inputs": inputs,
        "target": torch.randn(samples, 3),
        "loss": lambda out, y: 7 + (out - y).square().mean(),
    }


def test_a_module_from_a_cell_is_measured_and_left_as_it_was():
    module = from_cell().eval()
    before = copy.deepcopy(module.state_dict())
    run = trainspeed.run(module, **data(), **SHORT)
    assert (run.status, run.model, run.batch_size, run.macs) == ("ok", "Net", 5, 18)
    assert run.first_loss > 7
    assert all(map(torch.equal, before.values(), module.state_dict().values()))
    assert not module.training and module.layer.weight.grad is None
    assert "Net, batch 5, input size 6, train" in str(run)
    assert "samples/s" in repr(run) and len(repr(run)) < 250

    again = trainspeed.sweep(from_cell(), batch_size=[5, 9], resume=True, **data(3), **SHORT)
    assert again[0] == run and (again[1].batch_size, again[1].model_hash) == (9, run.model_hash)
    edited = from_cell(CELL.replace("* scale", "+ scale"))
    assert trainspeed.run(edited, **data(), **SHORT).model_hash != run.model_hash


def test_the_hash_covers_what_a_cell_takes_from_its_notebook():
    cell = (
        CELL.replace("* scale", "* helper()")
        + "\ndef helper():\n    return REPEAT * OPTIONS['gain']\n"
    )
    versions = [(1, 2), (1, 2), (30, 2), (1, 3)]
    modules = [
        from_cell(cell + f"REPEAT, OPTIONS = {repeat}, dict(gain={gain})")
        for repeat, gain in versions
    ]
    hashes = [in_memory._fingerprint(module, None, None) for module in modules]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(InputError, match="only for an nn"):
        trainspeed.run("ResNet50", inputs=torch.ones(1))
    with pytest.raises(InputError, match="not function"):
        trainspeed.run(lambda x: x)
    module = from_cell()
    module.batches = (batch for batch in [])
    with pytest.raises(InputError, match="cannot be copied"):
        trainspeed.run(module, **data())


def test_tune_ab_and_estimate_take_a_module_too(monkeypatch):
    monkeypatch.setattr(search, "CONFIRM_S", 0.1)
    fixed_options = {
        "precision": "stock",
        "compile": False,
        "fused_optimizer": False,
        "channels_last": False,
        "batch_size": 5,
    }
    tuned = trainspeed.tune(from_cell(), device="cpu", threads=1, **fixed_options, **data())
    assert tuned.best.status == "ok"
    assert "model(**inputs)" in tuned.code
    assert trainspeed.load_runs() == tuned.runs
    assert tuned.command == ""

    sides = {"candidate": {"fused_optimizer": True}, "max_time": 0.01, "warmup": 1}
    comparison = trainspeed.ab(from_cell(), device="cpu", threads=1, **sides, **data())
    assert comparison.verdict == "inconclusive" and comparison.candidate.fused_optimizer

    (estimate,) = trainspeed.estimate(from_cell(), on="4090", **data())
    assert (estimate.basis, estimate.batch_size, estimate.fits) == ("estimated", 5, True)
    assert "host_bound" in estimate.caveats


def test_load_runs_takes_the_filters_of_plot(db):
    runs = [
        make_run(device="NVIDIA GeForce RTX 4090"),
        make_run(model="VGG16", batch_size=32),
        make_run(batch_size=8),
    ]
    for run in runs:
        Store(db).save(run)
    assert trainspeed.load_runs(model="resnet*", device="4090") == runs[:1]
    assert trainspeed.load_runs(batch_size=[8, 32]) == runs[1:]
    assert trainspeed.load_runs(precision="bf16") == []
    with pytest.raises(InputError, match="no filter 'card'"):
        trainspeed.load_runs(card="4090")


def test_accelerate_keeps_the_state_dict_and_the_results():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU())
    images = torch.randn(2, 3, 9, 9)
    keys = list(model.state_dict())
    expected = model(images)
    assert trainspeed.accelerate(model) is model
    is_stem_changed = "changed stem: model[0]" in trainspeed.accelerate.explain(model)
    assert is_stem_changed == (torch.__version__ >= "2.7")
    assert list(model.state_dict()) == keys and torch.allclose(model(images), expected, atol=1e-6)


def test_a_sweep_leaves_out_a_case_that_the_model_refuses_as_the_command_does(
    model_file, launcher, monkeypatch
):
    monkeypatch.setattr(launching, "Launcher", lambda *_: contextlib.nullcontext(launcher))
    model = model_file(
        extra="def build(size, num_classes):\n    assert size != 16\n    return Tiny(num_classes)"
    )
    short = {"batch_size": 2, "device": "cpu", "steps": 2}
    with pytest.warns(UserWarning, match="Left out .* cannot take size 16"):
        runs = trainspeed.sweep(model, input_size=[16, 8], **short)
    assert [run.input_size for run in runs] == [8]
    with (
        pytest.raises(InputError, match=r"None of the cases can run\..* size 16"),
        pytest.warns(UserWarning),
    ):
        trainspeed.sweep(model, input_size=[16], **short)
