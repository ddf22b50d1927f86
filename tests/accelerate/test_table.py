"""Tests the table of rewrites, the private PyTorch APIs that they need, and `explain`."""

import ast
import copy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchvision
from harness import HAS_KERNELS, needs_kernels, needs_recent_torch, treat_small_as_large
from torch import nn

import trainspeed
from trainspeed.accelerate import compiler, conditions, rewrite, torch_private

pytestmark = needs_recent_torch
FOLDER = Path(rewrite.__file__).parent


@pytest.fixture
def fresh_rewrites():
    rewrite._try_to_load.cache_clear()
    yield
    rewrite._try_to_load.cache_clear()


def stem():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2))


@needs_kernels
def test_this_pytorch_has_all_that_the_rewrites_need():
    assert torch_private.first_failed_check(torch_private.CHECKS) is None
    assert torch_private.get_side_effects_wrapper()
    assert {
        row.name: row.why_unavailable()
        for row in rewrite.REWRITES.values()
        if row.why_unavailable() and row.name != "float8"
    } == {}
    assert None not in (
        torch_private.SCALED_MM,
        torch_private.MASKED_INDEX_PUT,
        torch_private.UNSAFE_INDEX_PUT,
    )


@needs_kernels
@pytest.mark.parametrize(
    ("key", "file"),
    [
        (torch_private.REALIZE_KEY, "_inductor/graph.py"),
        (torch_private.EAGER_INPUTS_KEY, "_inductor/graph.py"),
        (torch_private.ORIGINAL_ATEN_KEY, "_inductor/utils.py"),
        (torch_private.RECOMPUTE_KEY, "_functorch/partitioners.py"),
        (torch_private.CHECKPOINT_ID_KEY, "_functorch/partitioners.py"),
        (torch_private.PREPARE_SCRIPTABLE_METHOD, "jit/_script.py"),
    ],
)
def test_pytorch_reads_the_metadata_keys_that_we_set(key, file):
    assert f'"{key}"' in (Path(torch.__file__).parent / file).read_text("utf-8")


def _foreign_names(tree):
    """Yields the imported names, and the attributes that the file uses but does not define."""
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    defined |= {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr not in defined:
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield from f"{getattr(node, 'module', '')}.{alias.name}".split(".")


def test_private_pytorch_names_are_used_in_one_file_only():
    # These belong to timm and to named tuples.
    not_from_pytorch = {"_get_rel_pos_bias", "_make"}
    for file in FOLDER.rglob("*.py"):
        names = _foreign_names(ast.parse(file.read_text("utf-8")))
        private = {name for name in names if name.startswith("_") and not name.endswith("__")}
        private -= not_from_pytorch
        assert file.name == "torch_private.py" or not private, file


@pytest.mark.parametrize(
    "damage",
    [
        lambda patch: patch.delattr(torch._C, "_are_functorch_transforms_active"),
        lambda patch: patch.setattr(torch.autograd.forward_ad, "_current_level", None),
        lambda patch: patch.setattr(
            torch.nn.modules.module, "_global_novel_hooks", {}, raising=False
        ),
        lambda patch: patch.delattr(nn.Module, "_replicate_for_data_parallel"),
    ],
)
def test_with_a_private_name_missing_or_changed_the_training_goes_on(
    fresh_rewrites, monkeypatch, damage
):
    damage(monkeypatch)
    model = trainspeed.accelerate(stem(), checkpointing=True)
    assert "forward" not in vars(model[0]) and model(torch.randn(1, 3, 8, 8)).requires_grad
    assert "unavailable: stem, pooling" in trainspeed.accelerate.explain(model)


@needs_kernels
def test_only_the_pass_that_needs_a_missing_name_is_off(fresh_rewrites, monkeypatch):
    model = stem().cuda() if torch.cuda.is_available() else stem()
    with treat_small_as_large():
        monkeypatch.delattr(torch, "_assert_async")
        rewrite._try_to_load.cache_clear()
        names = [row.name for row in compiler.passes_for(model)]
        assert "fused_loss" not in names and "fused_batch_norm" in names
        assert (
            "unavailable: fused loss (this PyTorch version lacks the expected internal API"
            " for assertions" in trainspeed.accelerate.explain(model)
        )
        monkeypatch.setattr(torch_private, "BEFORE_KERNELS", "renamed_pass")
        assert trainspeed.accelerate.compiler_options(model) == {}


def test_a_model_that_was_saved_with_a_rewrite_runs_where_it_is_unavailable(
    fresh_rewrites, monkeypatch
):
    model = trainspeed.accelerate(stem())
    images = torch.randn(1, 3, 8, 8)
    monkeypatch.setitem(sys.modules, "trainspeed.accelerate.layers.stem", None)
    rewrite._try_to_load.cache_clear()
    assert torch.equal(copy.deepcopy(model)(images), nn.Conv2d.forward(model[0], images))


def test_an_unknown_rewrite_or_no_module_raises():
    with pytest.raises(KeyError):
        rewrite.named("novel")
    for function in (
        trainspeed.accelerate,
        trainspeed.accelerate.explain,
        trainspeed.accelerate.compiler_options,
    ):
        with pytest.raises(TypeError, match=r"takes an nn\.Module, not str"):
            function("ResNet50")


def test_explain_describes_the_current_state_of_the_model():
    model = torchvision.models.VisionTransformer(8, 4, 3, 3, 12, 24)
    assert trainspeed.accelerate.explain(model).startswith(
        "changed no layer\nleft stem off: conv_proj, because it has not been"
    )
    trainspeed.accelerate(model, checkpointing=True)
    model.encoder.layers[-1].mlp.register_forward_hook(print)
    lines = [
        line
        for line in trainspeed.accelerate.explain(model).splitlines()
        if HAS_KERNELS or not line.startswith("unavailable")
    ]
    assert lines == [
        "changed checkpointing: encoder.layers.encoder_layer_0 and encoder.layers.encoder_layer_1",
        "changed stem: conv_proj",
        "changed self attention: 3 MultiheadAttention layers"
        " (first encoder.layers.encoder_layer_0.self_attention,"
        " last encoder.layers.encoder_layer_2.self_attention),"
        " for calls with no mask and need_weights=False",
        "left checkpointing off: encoder.layers.encoder_layer_2,"
        " because it contains a layer with a hook, which would run twice",
        "no compiler passes: they need an NVIDIA GPU (Ampere or newer),"
        " but the model is on the CPU",
    ]


@needs_kernels
def test_explain_names_the_rewrites_that_are_inactive_on_this_device():
    model = trainspeed.accelerate(torchvision.models.resnet18())
    lines = trainspeed.accelerate.explain(model).splitlines()
    assert [line for line in lines if line.startswith("inactive")] == [
        "inactive here: pooling needs an NVIDIA GPU (Ampere or newer), but the model is on the CPU"
    ]


@pytest.mark.parametrize(
    ("capability", "version", "expected"),
    [
        (7, "2.11", "an NVIDIA GPU (Ampere or newer), but the model is on Tesla T4"),
        (8, "2.9", "PyTorch 2.11 or later, but this is 2.9"),
        (8, "2.11", "Triton, which is not installed"),
    ],
)
def test_on_a_gpu_only_the_missing_requirement_is_named(monkeypatch, capability, version, expected):
    weight = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0))
    monkeypatch.setattr(conditions, "can_run_kernels", lambda tensor: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    properties = SimpleNamespace(name="Tesla T4", major=capability, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    model = SimpleNamespace(parameters=lambda: [weight])
    assert compiler.unmet_kernel_requirement(model).startswith(expected)


@pytest.mark.slow
def test_a_runs_summary_gives_the_same_answer(cli):
    out = cli(
        "-m", "SqueezeNet1_1", "-b", 2, "-s", 32, "--device", "cpu", "--steps", 2, "--rewrite"
    ).out
    assert "  Rewrites       changed stem: features.0\n" in out
