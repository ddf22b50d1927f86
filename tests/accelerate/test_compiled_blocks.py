"""Tests that compiling by block preserves training, with one graph for each kind of block."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torchvision
from harness import (
    DEVICE,
    assert_results_close,
    gradients,
    needs_recent_torch,
    randomized,
    weighted_sum,
)
from helpers import AMPERE, planner
from torch import nn
from torch.nn.functional import cross_entropy

import trainspeed
from trainspeed import Config
from trainspeed.accelerate import compiled_blocks, compiler
from trainspeed.accelerate.compiled_blocks.late_logits import LateLogits
from trainspeed.zoo import gpt2, llama

pytestmark = needs_recent_torch
VOCAB_SIZE = 40
TOKENS = torch.arange(12, device=DEVICE).view(2, 6) * 3
TARGETS = TOKENS.flatten().flip(0)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Collects the compiled graphs. It skips generating kernels, which would take a minute."""
    compiled_graphs = []
    original_compile = torch.compile

    def backend(module, inputs):
        compiled_graphs.append(module)
        return module

    torch.compiler.reset()
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, dynamic, **_: original_compile(function, backend=backend, dynamic=dynamic),
    )
    monkeypatch.setattr(compiler, "MIN_VOCAB_SIZE", VOCAB_SIZE)
    return compiled_graphs


def decoder(layers=3):
    return randomized(llama.Llama(llama.Shape(layers, 16, 32, 2, 1, False, 1), VOCAB_SIZE)).to(
        DEVICE
    )


def head_alone():
    return randomized(nn.Sequential(nn.Embedding(VOCAB_SIZE, 8), nn.Linear(8, VOCAB_SIZE))).to(
        DEVICE
    )


def train_step(model, use):
    results = use(model, model(TOKENS))
    weighted_sum(results[0]).backward()
    return {f"result {index}": result * 1 for index, result in enumerate(results)} | gradients(
        model
    )


def plain_loss(model, logits):
    return (cross_entropy(logits.flatten(0, 1).float(), TARGETS),)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: 2 * logits)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def changed_in_place(model, logits):
    rows = logits.view(-1, VOCAB_SIZE)
    copied = logits[:, :-1].contiguous()
    logits.div_(3)
    return cross_entropy(rows, TARGETS), copied


def read_after_an_update(model, logits):
    (loss,) = plain_loss(model, logits)
    (gradient,) = torch.autograd.grad(loss, model[1].weight)
    model[1].weight.detach().sub_(gradient)
    return model(TOKENS), logits.detach()


def loss_without_gradients(model, logits):
    with torch.no_grad():
        rows = logits.view(-1, VOCAB_SIZE)
        loss = cross_entropy(rows, TARGETS)
    return logits * loss, torch.tensor(loss.requires_grad)


def saved(model, logits):
    torch.save(logits.detach(), file := io.BytesIO())
    return logits, torch.load(io.BytesIO(file.getvalue()))


# Each entry is a use of the logits, and whether it should lead to a compiled loss.
USES = {
    "plain": (plain_loss, True),
    "shifted": (
        lambda _, y: (nn.CrossEntropyLoss()(y[..., :-1, :].reshape(-1, y.size(-1)), TARGETS[:10]),),
        True,
    ),
    "capped": (lambda m, y: plain_loss(m, torch.tanh(y / 3.0) * 3.0), True),
    "with options": (
        lambda _, y: (cross_entropy(y.view(12, -1), TARGETS, reduction="none", ignore_index=3),),
        True,
    ),
    "read as well": (lambda m, y: (*plain_loss(m, y), y.argmax(-1), y), True),
    "read after an update": (read_after_an_update, True),
    "another loss": (lambda _, y: (y.log_softmax(-1),), False),
    "in a list": (lambda _, y: (torch.cat([y, y.float()]),), False),
    "as the target": (lambda _, y: (cross_entropy(y.view(12, -1), y.view(12, -1)),), False),
    "indexed by a tensor": (lambda _, y: (cross_entropy(y[TOKENS >= 0], TARGETS),), False),
    "in an own function": (
        lambda m, y: plain_loss(m, Doubled.apply(y.view(2, 6, VOCAB_SIZE))),
        False,
    ),
    "changed in place": (changed_in_place, False),
    "without gradients": (loss_without_gradients, False),
    "saved": (saved, False),
}


@pytest.mark.filterwarnings("ignore:compile_blocks")
@pytest.mark.parametrize("use", USES)
def test_late_logits_behave_as_real_ones(use, graphs):
    model = head_alone()
    function, is_compiled = USES[use]
    plain = train_step(copy.deepcopy(model), function)
    assert type(trainspeed.accelerate.compile_blocks(model)(TOKENS)) is LateLogits
    assert_results_close(train_step(model, function), plain)
    assert bool(graphs) == is_compiled


def test_logits_that_are_read_in_every_step_are_not_computed_twice():
    with pytest.warns(UserWarning, match="no repeated block"):
        model = trainspeed.accelerate.compile_blocks(head_alone())
    train_step(model, USES["read as well"][0])
    assert type(model(TOKENS)) is torch.Tensor


def test_a_head_with_a_hook_or_without_gradients_returns_real_logits():
    model = compiled_blocks.install(head_alone())
    with torch.no_grad():
        assert type(model(TOKENS)) is torch.Tensor
    model[1].register_forward_hook(lambda layer, inputs, output: output * 0)
    assert type(logits := model(TOKENS)) is torch.Tensor and not logits.any()


def test_a_frozen_head_that_changes_before_its_logits_are_read_is_an_error():
    model = compiled_blocks.install(head_alone())
    model[1].requires_grad_(False)
    logits = model(TOKENS)
    model[1].weight.zero_()
    with pytest.raises(RuntimeError, match="changed in place before its logits were read"):
        logits.sum()


@pytest.mark.parametrize(
    "kind",
    [
        "whole",
        pytest.param("lora", marks=pytest.mark.slow),
        pytest.param("qlora", marks=pytest.mark.slow),
    ],
)
def test_all_blocks_share_one_graph(kind, graphs):
    model = decoder()
    if kind == "qlora":
        pytest.importorskip("bitsandbytes")
        from trainspeed.benchmark.worker.torch import quantization

        layers = [layer for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]
        quantization.quantize(model, layers, [], "fp32", torch.device(DEVICE))
    if kind != "whole":
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=2, target_modules=["query", "gate"], init_lora_weights=False), model
        )
    plain = train_step(model, plain_loss)
    model.zero_grad()
    trainspeed.accelerate.compile_blocks(trainspeed.accelerate(model, checkpointing=True))
    assert_results_close(train_step(model, plain_loss), plain)
    assert len(graphs) == 2  # One is for the blocks, and one for the loss.


class Adding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        x += self.layer(x.tanh().detach())


def test_a_first_block_that_changes_its_input_in_place_gets_its_gradient():
    def run(blocks):
        x = torch.ones(2, 4, device=DEVICE)
        for block in blocks:
            block(x)
        weighted_sum(x).backward()
        return gradients(blocks)

    model = nn.ModuleList([Adding(), Adding()]).to(DEVICE)
    plain = run(copy.deepcopy(model))
    assert_results_close(run(compiled_blocks.install(model)), plain)


def test_the_compiler_options_are_chosen_at_the_models_first_call(monkeypatch):
    seen_dtypes = []

    def options(model):
        seen_dtypes.append(model.head.weight.dtype)
        return {}

    monkeypatch.setattr(compiler, "options", options)
    model = compiled_blocks.install(decoder()).double()
    train_step(model, plain_loss)
    assert seen_dtypes == [torch.float64]


def test_a_copy_is_plain_and_the_model_is_freed_at_once():
    model = compiled_blocks.install(decoder())
    assert type(copy.deepcopy(model)(TOKENS)) is torch.Tensor
    gc.disable()
    block = weakref.ref(model.blocks[0])
    del model
    is_freed = block() is None
    gc.enable()
    assert is_freed


def test_only_models_of_large_identical_blocks_are_compiled_by_block():
    with torch.device("meta"):
        assert compiled_blocks.suits(llama.Llama(llama.SHAPES["llama_1b"]))
        whole = [
            torchvision.models.resnet152(),
            torchvision.models.vit_b_16(),
            nn.Sequential(*(gpt2.Block(768, 12) for _ in range(12))),
        ]
        assert not any(map(compiled_blocks.suits, whole))


def test_transformers_gives_up_the_cuda_graph_for_its_blocks_only_in_a_heavy_step():
    plans = planner(AMPERE, compiled_form="blocks, if no graph", flops_per_sample=10**13)
    cases = [{"batch_size": 1}, {"batch_size": 4}, {"batch_size": 4, "cuda_graph": True}]
    recipes = [plans.decide(Config(fast=True, **case)).recipe for case in cases]
    assert [recipe.has("cuda_graph") for recipe in recipes] == [True, False, True]
