"""Tests that the compiler passes act where they should, and preserve results in corner cases."""

import copy
import random
import subprocess
from unittest import mock

import pytest
import torch
from harness import (
    DEVICE,
    ON_GPU,
    Compiler,
    assert_results_close,
    bf16_kernels,
    gradients,
    needs_kernels,
    randomized,
    treat_small_as_large,
    weighted_sum,
)
from helpers import ROOT, python
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.functional import cross_entropy, linear, relu, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.resnet import BasicBlock, Bottleneck

import trainspeed
from examples import ChannelsLastInput, TiedLanguageModel, low_rank_blocks, wide_mlp, with_functions
from trainspeed.accelerate import rewrite, torch_private
from trainspeed.accelerate.float8_weights import quantize_frozen_weights
from trainspeed.zoo import llama

pytestmark = needs_kernels
aten = torch.ops.aten


def compare(
    model, sample, call=lambda model, x: model(x), autocast=ON_GPU, only=None, **compile_kwargs
):
    """Asserts that a step compiled with our passes matches eager mode, and returns the compiler.

    If `only` names a pass, only that one runs, and Inductor is skipped.
    """

    def train_step(is_accelerated, has_autocast):
        duplicate = copy.deepcopy(model).to(DEVICE)
        x = sample.to(DEVICE).detach().requires_grad_()

        def run(x):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=has_autocast):
                return call(duplicate, x)

        if is_accelerated and only:
            run = compiler.before_autograd_only(
                run, [rewrite.named(only)], fullgraph=True, **compile_kwargs
            )
        elif is_accelerated:
            run = compiler(run, trainspeed.accelerate(duplicate), **compile_kwargs)
        output = run(x)
        weighted_sum(output).backward()
        return {"output": output, "input gradient": x.grad, **gradients(duplicate)}

    with treat_small_as_large(in_fp32=not autocast), Compiler().watching() as compiler:
        accelerated = train_step(is_accelerated=True, has_autocast=autocast)
    plain = train_step(is_accelerated=False, has_autocast=autocast)
    exact = train_step(is_accelerated=False, has_autocast=False)
    assert_results_close(accelerated, plain, exact, tolerance=0.01 if autocast else 1e-4)
    return compiler


# The fused loss.

TARGETS = torch.tensor([0, 199, -100, 5, 64, 7], device=DEVICE)
IGNORED = torch.full_like(TARGETS, -100)
CLASS_WEIGHTS = torch.linspace(0, 2, 200, device=DEVICE)


def flat_logits(head, x):
    return head(x).flatten(0, 1).float()


def input_changed_later(head, x):
    hidden = x * 1.0
    logits = flat_logits(lambda hidden: linear(hidden, head.weight.detach()), hidden)
    hidden.view(-1).mul_(3)
    return cross_entropy(logits, TARGETS) + hidden.sum()


def bias_changed_later(head, x):
    bias = head.bias * 1.0
    logits = flat_logits(lambda x: linear(x, head.weight, bias), x)
    bias += torch.arange(200, device=DEVICE)
    return cross_entropy(logits, TARGETS)


def targets_changed_in_between(head, x):
    targets = TARGETS.clone()
    logits = flat_logits(head, x)
    targets[0] = 3
    return cross_entropy(logits, targets)


def loss_without_gradients(head, x):
    logits = flat_logits(head, x)
    with torch.no_grad():
        loss = cross_entropy(logits, TARGETS)
    return loss * x.sum()


# Each entry is a loss, and whether it should be fused.
LOSSES = {
    "mean": (lambda *a: cross_entropy(flat_logits(*a), TARGETS), True),
    "sum": (
        lambda *a: (
            3 * cross_entropy(flat_logits(*a), TARGETS.abs(), ignore_index=5, reduction="sum")
        ),
        True,
    ),
    "none": (
        lambda *a: nn.CrossEntropyLoss(reduction="none")(flat_logits(*a), TARGETS).square(),
        True,
    ),
    "mean of no label": (lambda *a: cross_entropy(flat_logits(*a), IGNORED), True),
    "sum of no label": (lambda *a: cross_entropy(flat_logits(*a), IGNORED, reduction="sum"), True),
    "own mean of no label": (
        lambda *a: cross_entropy(flat_logits(*a), IGNORED, reduction="sum") / (IGNORED > 0).sum(),
        True,
    ),
    "root of ignored losses": (
        lambda *a: cross_entropy(flat_logits(*a), TARGETS, reduction="none").sqrt(),
        True,
    ),
    "targets changed in between": (targets_changed_in_between, True),
    "empty batch": (lambda head, x: cross_entropy(flat_logits(head, x[:0]), TARGETS[:0]), False),
    "smoothing": (lambda *a: cross_entropy(flat_logits(*a), TARGETS, label_smoothing=0.1), False),
    "class weights": (lambda *a: cross_entropy(flat_logits(*a), TARGETS, CLASS_WEIGHTS), False),
    "older reduction": (
        lambda *a: cross_entropy(flat_logits(*a), TARGETS, size_average=False),
        False,
    ),
    "probabilities": (
        lambda *a: cross_entropy(flat_logits(*a), CLASS_WEIGHTS.expand(6, -1)),
        False,
    ),
    "fp64": (lambda *a: cross_entropy(flat_logits(*a).double(), TARGETS), False),
    "second reader": (
        lambda *a: cross_entropy(logits := flat_logits(*a), TARGETS) + logits.square().mean(),
        False,
    ),
    "logits changed in place": (lambda *a: cross_entropy(flat_logits(*a).mul_(2), TARGETS), False),
    "some of the words": (
        lambda head, x: cross_entropy(head(x)[..., :100].flatten(0, 1), TARGETS % 100),
        False,
    ),
    "shifted rows": (
        lambda head, x: cross_entropy(head(x)[:, :-1].reshape(4, -1), TARGETS[:4]),
        False,
    ),
    "words split over rows": (
        lambda *a: cross_entropy(flat_logits(*a).view(12, 100), TARGETS.repeat(2) % 100),
        False,
    ),
    "a bias for each row": (
        lambda head, x: cross_entropy(linear(x[0], head.weight, head(x[1])), TARGETS[:3]),
        False,
    ),
    "input changed later": (input_changed_later, False),
    "bias changed later": (bias_changed_later, False),
    "loss without gradients": (loss_without_gradients, False),
}


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("name", LOSSES)
def test_which_losses_are_fused(name):
    torch.manual_seed(0)
    call, is_fused = LOSSES[name]
    acted = compare(
        randomized(nn.Linear(16, 200)), torch.randn(2, 3, 16), call, only="fused_loss"
    ).acted
    assert bool(acted) == is_fused


@pytest.mark.parametrize("seed", range(12 if ON_GPU else 4))
def test_the_loss_at_any_shape(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    vocab_size = rng.choice([2, 63, 64, 129] + ([16384, 16385, 50257] if ON_GPU else []))
    count = rng.randint(1, 9)
    head = randomized(nn.Linear(8, vocab_size, bias=rng.random() < 0.5))
    targets = torch.randint(vocab_size, (2 * count,), device=DEVICE)[::2]

    loss = nn.CrossEntropyLoss(
        ignore_index=rng.choice([-100, 0]), reduction=("mean", "sum", "none")[seed % 3]
    )

    def call(head, x):
        return loss(head(x).float(), targets)

    assert compare(
        head, 3 * torch.randn(8, count).T, call, only="fused_loss", dynamic=bool(seed % 2)
    ).acted


def test_the_loss_of_a_frozen_layer_is_computed_in_chunks(monkeypatch):
    from trainspeed.accelerate.passes.fused_loss import kernels

    head = randomized(nn.Linear(8, 70)).requires_grad_(False)
    targets = torch.randint(-1, 70, (130,), device=DEVICE)
    monkeypatch.setattr(kernels, "LOGITS_PER_CHUNK", 1)
    with mock.patch.object(
        kernels, "_losses_and_grad_logits", wraps=kernels._losses_and_grad_logits
    ) as part:
        call = lambda head, x: cross_entropy(head(x).float(), targets, ignore_index=-1)  # noqa: E731
        compare(head, torch.randn(130, 8), call, only="fused_loss")
    assert [len(chunk.args[0]) for chunk in part.call_args_list] == [128, 2]


# Adapters.


class Adapters(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.down = nn.Linear(16, 2, bias=False)
        self.other_down = nn.Linear(16, 3, bias=False)
        self.up = nn.Linear(2, 16, bias=False)
        self.other_up = nn.Linear(3, 16, bias=False)

    def one(self, x):
        return self.up(self.down(x.float())) * 0.5

    def other(self, x):
        return self.other_up(self.other_down(x.float())) * 3


def input_changed_between_adapters(model, x):
    hidden = x * 1.0
    with torch.no_grad():
        first = model.one(hidden)
    hidden.mul_(2)
    return first + model.other(hidden) + model.one(hidden)


def copy_taken_before_a_change(model, x):
    hidden = x * 1.0
    kept = hidden.to(torch.float32, copy=True)
    hidden.mul_(2)
    return model.one(kept) + model.other(hidden)


def frozen_result_read_twice(model, x):
    frozen = model.frozen(x)
    return (frozen + model.one(x)) * frozen


ADAPTED = {
    "shared input": lambda model, x: (model.frozen(x) + model.one(x)) * model.other(x),
    "a sum of three": lambda model, x: model.frozen(x) + model.one(x) + model.other(x),
    "one adapter used twice": lambda model, x: model.one(model.one(x)) + model.other(x),
    "scaled by a tensor": lambda model, x: (
        model.frozen(x) + model.up(model.down(x)) * x + model.other(x)
    ),
    "two biases": lambda model, x: model.frozen(x) + model.frozen(x.tanh()) + model.one(x),
    "broadcast": lambda model, x: model.frozen(x[:1]) + model.one(x),
    "transposed": lambda model, x: model.frozen(x).transpose(0, 1) + model.one(x),
    "a weighted sum": lambda model, x: torch.add(model.frozen(x), model.one(x), alpha=3),
    "input changed between adapters": input_changed_between_adapters,
    "copy taken before a change": copy_taken_before_a_change,
    "frozen result read twice": frozen_result_read_twice,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (index > 1))
        for index, name in enumerate(ADAPTED)
    ],
)
def test_adapters(name):
    torch.manual_seed(0)
    acted = compare(
        randomized(Adapters()),
        torch.randn(3, 3, 16),
        ADAPTED[name],
        dynamic=name == "a sum of three",
    ).acted
    assert "adapters" in acted
    if name in ("shared input", "a sum of three"):
        assert "summed_products" in acted


def gate_and_value(model, x):
    return model.frozen(x) + model.one(x), model.frozen(x.flip(2)) + model.other(x)


def result_that_feeds_a_matmul(model, gate, value):
    both = gate.tanh() * value
    return both * (model.frozen(both) + linear(both, model.frozen.weight.T))


def activated(activation):
    return lambda model, gate, value: model.frozen(activation(gate) * value)


# Each function takes two sums of matmuls. The pass fuses only those in the first table.
ACTIVATIONS = {
    "silu": activated(functional.silu),
    "gelu": activated(functional.gelu),
    "gelu by tanh": activated(lambda gate: functional.gelu(gate, approximate="tanh")),
    "sigmoid of large values": activated(lambda gate: torch.sigmoid(100 * gate)),
    "tanh of small values": activated(lambda gate: 1e5 * torch.tanh(gate / 1e5)),
    "a row for all": lambda model, gate, value: model.frozen(gate * value * model.frozen.bias),
    "two results": lambda model, gate, value: (
        model.frozen(gate.tanh() * value) * model.frozen(2 - gate - value)
    ),
}
OTHER_USES = {
    "results that are joined": lambda model, gate, value: torch.stack([gate * value, gate - value]),
    "a matmul that is read later": lambda model, gate, value: (
        (gate * value) @ (gate - value).mT @ gate
    ),
    "a result that feeds a matmul": result_that_feeds_a_matmul,
    "a transposed matmul": lambda model, gate, value: (
        model.frozen(gate.mT * value) * model.frozen(gate - value)
    ),
    "a weighted sum": lambda model, gate, value: model.frozen(torch.add(gate, value, alpha=3)),
    "a scale for each sample": lambda model, gate, value: model.frozen(
        gate * value * torch.arange(5.0, device=DEVICE)[:, None, None]
    ),
    "an unknown step": activated(torch.sin),
}


def gated(name):
    use = (ACTIVATIONS | OTHER_USES)[name]
    return lambda model, x: checkpoint(
        lambda x: use(model, *gate_and_value(model, x)), x, use_reentrant=False
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "silu"))
        for name in ACTIVATIONS | OTHER_USES
    ],
)
def test_activations_between_adapted_layers(name):
    torch.manual_seed(0)
    compiler = compare(randomized(Adapters()), torch.randn(5, 16, 16), gated(name))
    assert "adapted_activations" in compiler.acted or name in OTHER_USES
    if name == "silu" and not ON_GPU:
        assert [module.code.count("trainspeed.activate") for module in compiler.graphs] == [1, 1]


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="on a GPU, the test above has Inductor too")
@pytest.mark.parametrize(
    "name", ["silu", "two results", "a matmul that is read later", "a result that feeds a matmul"]
)
def test_matmul_results_are_overwritten_only_when_nothing_else_needs_them(name):
    """This runs all of Inductor, because only its generated code writes in place."""
    torch.manual_seed(0)
    model = randomized(Adapters())
    sample = torch.randn(5, 16, 16)
    run = gated(name)

    def train_step(function):
        model.zero_grad()
        x = sample.clone().requires_grad_()
        output = function(model, x)
        weighted_sum(output).backward()
        return {"output": output, "input gradient": x.grad, **gradients(model)}

    with treat_small_as_large(), Compiler().watching() as compiler:
        options = trainspeed.accelerate.compiler_options(model) | {"fx_graph_cache": False}
        accelerated = train_step(torch.compile(run, options=options))
    assert_results_close(accelerated, train_step(run))
    assert "adapted_activations" in compiler.acted or name in OTHER_USES


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "is_fused"), [(4, True), (5, False)])
def test_too_many_adapters_for_shared_memory_are_not_fused(layers, is_fused):
    def layer():
        frozen = nn.Linear(16, 80, bias=False).requires_grad_(False)
        return nn.ModuleList([frozen, nn.Linear(16, 4, bias=False), nn.Linear(4, 80, bias=False)])

    def call(model, x):
        product = 1
        for frozen, down, up in model[:-1]:
            product = product * (frozen(x) + up(down(x))).tanh()
        return model[-1](product)

    torch.manual_seed(0)
    model = nn.ModuleList([*(layer() for _ in range(layers)), nn.Linear(80, 8)])
    compiler = compare(
        model, torch.randn(32, 16), lambda model, x: checkpoint(call, model, x, use_reentrant=False)
    )
    assert ("adapted_activations" in compiler.acted) == is_fused


class Float8MLP(nn.Module):
    """A checkpointed MLP with fp8 weights and adapters. It is gated, or else it has biases."""

    def __init__(self, is_gated):
        super().__init__()
        peft = pytest.importorskip("peft")
        self.gate = nn.Linear(512, 528, bias=not is_gated)
        self.up = nn.Linear(512, 528, bias=False) if is_gated else None
        self.down = nn.Linear(528, 512, bias=not is_gated)
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["gate", "up", "down"])
        peft.inject_adapter_in_model(config, self.bfloat16())
        quantize_frozen_weights(randomized(self))

    def block(self, x):
        if self.up is None:
            return self.down(functional.gelu(self.gate(x), approximate="tanh"))
        return self.down(functional.silu(self.gate(x)) * self.up(x))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


@pytest.mark.slow
@pytest.mark.parametrize("is_gated", [True, False])
def test_activations_between_layers_with_fp8_weights(is_gated):
    torch.manual_seed(0)
    model = Float8MLP(is_gated).to(DEVICE)
    # The tokens differ in size, so that each has its own scale. Their number is a multiple of 8,
    # because Inductor may otherwise pad the matmuls on a GPU, which keeps the pass from acting.
    sample = torch.randn(2, 20, 512) * torch.logspace(-1, 0.5, 20)[:, None]
    results = []
    with treat_small_as_large(in_fp32=False), bf16_kernels(), Compiler().watching() as compiler:
        for function in (compiler(model, model), model):
            model.zero_grad()
            x = sample.to(DEVICE, torch.bfloat16).requires_grad_()
            output = function(x)
            weighted_sum(output).backward()
            results.append({"output": output, "input gradient": x.grad, **gradients(model)})
    assert_results_close(*results, tolerance=0.03)
    assert "adapted_activations" in compiler.acted
    if not ON_GPU:
        assert [module.code.count("trainspeed.activate") for module in compiler.graphs] == [1, 1]


@pytest.mark.skipif(ON_GPU, reason="reads the graphs, which only the CPU's harness keeps")
@pytest.mark.parametrize(
    ("length", "is_causal", "repeated"),
    [(3, False, 0), (3, True, 2), pytest.param(32, False, 2, marks=pytest.mark.slow)],
)
def test_a_checkpoint_keeps_only_a_small_output_of_full_attention(length, is_causal, repeated):
    blocks = randomized(low_rank_blocks(is_causal))
    model = rewrite.install(blocks, [rewrite.named("checkpointing")])
    _, backward = compare(model, torch.randn(2, length, 64)).graphs
    assert sum(map(torch_private.is_attention, backward.graph.nodes)) == repeated
    assert backward.code.count("aten.addmm.default") == 4, "the wide matmuls are recomputed"


@pytest.mark.skipif(ON_GPU, reason="reads the graphs, which only the CPU's harness keeps")
def test_a_checkpoint_repeats_what_a_function_in_it_computes():
    model = rewrite.install(randomized(with_functions()), [rewrite.named("checkpointing")])
    _, backward = compare(model, torch.randn(3, 8)).graphs
    assert backward.code.count("aten.mm.default") == 2 * 3, (
        "each block's matmul, and its two gradients"
    )


def test_only_what_lies_within_one_checkpoint_is_marked():
    graph = torch.fx.Graph()
    recompute = torch.utils.checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
    keep = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
    tags = [
        None,
        (recompute, 1),
        None,
        None,
        (recompute, 1),
        None,
        (recompute, 2),
        None,
        (keep, 2),
        None,
    ]
    nodes = [graph.call_function(aten.rand.default, ([1],)) for _ in tags]
    for node, tag in zip(nodes, tags, strict=True):
        node.meta |= zip(
            (torch_private.RECOMPUTE_KEY, torch_private.CHECKPOINT_ID_KEY), tag or (), strict=False
        )
    rewrite.named("recomputed_functions").load().apply(graph)
    tagged = [index for index, node in enumerate(nodes) if torch_private.may_be_recomputed(node)]
    assert tagged == [1, 2, 3, 4, 6]


@pytest.mark.parametrize(
    ("allocated", "free", "fraction", "has_spare_memory"),
    [(40, 60, 1, True), (55, 45, 1, False), (40, 20, 1, False), (40, 60, 0.5, False)],
)
def test_a_checkpoint_saves_more_only_on_a_gpu_with_much_free_memory(
    monkeypatch, allocated, free, fraction, has_spare_memory
):
    results = {
        "memory_allocated": allocated,
        "memory_reserved": allocated,
        "get_per_process_memory_fraction": fraction,
    }
    for name, result in (results | {"mem_get_info": (free, 100)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda _, result=result: result)
    kept_results = rewrite.named("kept_results").load()
    assert kept_results.has_spare_memory(nn.Linear(1, 1, bias=False), None) == has_spare_memory
    assert not kept_results.has_spare_memory(nn.Linear(1, 1), None), (
        "its gradients and their moments are still to come"
    )


# 4-bit weights.


@pytest.mark.parametrize("double_quant", [True, False])
@pytest.mark.parametrize(
    ("kind", "block", "shape"), [("nf4", 64, (200, 104)), ("fp4", 128, (3, 8))]
)
def test_unpacked_weights_match_bitsandbytes(kind, block, shape, double_quant):
    library = pytest.importorskip("bitsandbytes.functional")
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    torch.manual_seed(0)
    weights = (torch.randn(shape) * torch.rand(shape[0], 1)).to(DEVICE, dtype)
    packed, state = library.quantize_4bit(
        weights, blocksize=block, compress_statistics=double_quant, quant_type=kind
    )
    four_bit = rewrite.named("four_bit").load()
    accelerated = four_bit.unpack(weights, *four_bit.quantized_operands(packed, state))
    torch.testing.assert_close(
        accelerated, library.dequantize_4bit(packed, state), atol=0, rtol=0 if ON_GPU else 1e-6
    )


def by_jvp(loss_of, x):
    return torch.func.jvp(loss_of, (x,), (x.sin(),))[1]


def by_dual_numbers(loss_of, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss_of(forward_ad.make_dual(x, x.sin()))).tangent


@pytest.mark.parametrize("tangent", [by_jvp, by_dual_numbers])
def test_a_graph_with_tangents_is_left(tangent):
    from trainspeed.accelerate.passes import nodes

    head = nn.Linear(16, 200).to(DEVICE)
    x = torch.randn(6, 16, device=DEVICE)
    verdicts = []

    def backend(module, inputs):
        verdicts.append(nodes.uses_only_plain_autograd(module.graph))
        return lambda *_: [x] * len(module.graph.output_node().args[0])

    torch.compiler.reset()
    torch.compile(
        lambda: tangent(lambda x: cross_entropy(head(x), TARGETS), x),
        backend=backend,
        fullgraph=True,
    )()
    assert verdicts == [False]


@pytest.mark.skipif(
    ON_GPU, reason="a failed assertion makes the GPU unusable, so the next test uses a subprocess"
)
@pytest.mark.parametrize("target", [200, -1])
def test_a_target_out_of_range_raises(target):
    def call(head, x):
        return cross_entropy(head(x), torch.tensor([target]))

    with pytest.raises(RuntimeError, match="target of cross_entropy is out of bounds"):
        compare(nn.Linear(16, 200), torch.randn(1, 16), call, only="fused_loss")


@pytest.mark.gpu
def test_a_target_out_of_range_raises_on_a_gpu_too():
    folders = [str(ROOT / "tests"), str(ROOT / "tests" / "accelerate")]
    code = f"sys.path[:0] = {folders}\nimport test_passes"
    process = python(f"{code}\ntest_passes.train_with_invalid_target()", stderr=subprocess.PIPE)
    assert "target of cross_entropy is out of bounds" in process.communicate()[1]
    assert process.returncode


def train_with_invalid_target():
    compare(
        nn.Linear(16, 200),
        torch.randn(2, 3, 16),
        lambda *a: cross_entropy(flat_logits(*a), TARGETS + 1),
    )


# The fused BatchNorm.


def conv_and_norm(outputs=192, momentum=0.3, **options):
    return nn.Sequential(
        nn.Conv2d(64, outputs, 1, **{"bias": False} | options),
        nn.BatchNorm2d(outputs, momentum=momentum),
    )


def input_changed_before_the_norm(model, x):
    images = x * 1.0
    # Modifying the convolution's input is valid only under autocast, which saves a copy of it.
    wide = model[0](images if torch.is_autocast_enabled(DEVICE) else x)
    images += 1
    return model[1](wide) + images.sum()


def statistics_read_before_the_shortcut(model, x):
    wide = model(x)
    shortcut = x.repeat(1, 3, 1, 1) * model[1].running_mean[:, None, None].clone()
    return relu(wide + shortcut.to(wide.dtype).contiguous(memory_format=torch.channels_last))


def added_to_itself(model, x):
    wide = model(x)
    return relu(wide + wide)


def read_twice(model, x):
    wide = model(x)
    return relu(wide + x.repeat(1, 3, 1, 1).to(wide.dtype)) * wide


def call_model(model, x):
    return model(x)


# Each entry has a model, a way to call it, and two expected counts: all the fused layers, and those
# that are fused with a shortcut.
NORMS = {
    "bottlenecks": (
        lambda: nn.Sequential(
            Bottleneck(64, 64, downsample=conv_and_norm(256)), Bottleneck(256, 64)
        ),
        call_model,
        (3, 2),
    ),
    "changed in place": (lambda: nn.Sequential(conv_and_norm(), nn.SiLU(True)), call_model, (1, 0)),
    "read twice": (conv_and_norm, read_twice, (1, 0)),
    "added to itself": (conv_and_norm, added_to_itself, (1, 0)),
    "one norm for both branches": (
        conv_and_norm,
        lambda model, x: relu(model(x) + model(x.sin())),
        (2, 0),
    ),
    "statistics read before the shortcut": (
        conv_and_norm,
        statistics_read_before_the_shortcut,
        (1, 0),
    ),
    "stride": (lambda: conv_and_norm(stride=2), call_model, (0, 0)),
    "evaluation": (lambda: conv_and_norm(bias=True).eval(), call_model, (0, 0)),
    "empty batch": (conv_and_norm, lambda model, x: model(x[:0]), (0, 0)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_widening_convolution_and_its_batch_norm(name):
    torch.manual_seed(0)
    build, call, expected = NORMS[name]
    shape = (33, 14, 14, 64) if ON_GPU else (3, 3, 5, 64)
    (graph,) = compare(
        randomized(build()),
        torch.randn(shape).permute(0, 3, 1, 2) + 1,
        call,
        only="fused_batch_norm",
    ).graphs
    fused = [node for node in graph.graph.nodes if "fused_conv_batch_norm" in str(node.target)]
    assert (len(fused), sum(node.args[4] is not None for node in fused)) == expected


def test_a_convolution_whose_input_is_changed_before_its_norm_is_left(monkeypatch):
    monkeypatch.setattr(
        rewrite.named("fused_batch_norm").load(), "_is_plain_convolution", lambda _: True
    )
    images = torch.randn(3, 3, 5, 64).permute(0, 3, 1, 2)
    assert not compare(
        conv_and_norm(), images, input_changed_before_the_norm, True, "fused_batch_norm"
    ).acted


@pytest.mark.parametrize("seed", range(8 if ON_GPU else 2))
def test_a_widening_convolution_at_any_shape(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = (rng.randint(2, 5), rng.randint(2, 9), rng.randint(2, 9), 128)
    outputs = rng.choice([192, 256, 320])
    sample = torch.randn(shape)[..., :: rng.choice([1, 2])][..., :64]
    assert compare(
        randomized(ChannelsLastInput(conv_and_norm(outputs))), sample, only="fused_batch_norm"
    ).acted


# Causal masks.


def attend(mask_of):
    def call(model, x):
        heads = model(x).view(2, 2, 4, 8)
        return scaled_dot_product_attention(heads, heads.sin(), heads.cos(), attn_mask=mask_of(x))

    return call


def lower(_=None, diagonal=0):
    return torch.ones(4, 4, dtype=torch.bool, device=DEVICE).tril(diagonal)


def modified_mask(through):
    def mask_of(_):
        through(mask := lower())[0].fill_(True)
        return mask

    return mask_of


GIVEN = lower()
MASKS = {
    "causal": (lower, True),
    "from positions": (
        lambda _: torch.arange(4, device=DEVICE)[:, None] >= torch.arange(4, device=DEVICE),
        True,
    ),
    "one more diagonal": (lambda _: lower(diagonal=1), False),
    "one row for all": (lambda _: lower()[:1], False),
    "of numbers": (lambda _: lower().float(), False),
    "changed in place": (modified_mask(lambda mask: mask), False),
    "changed through a view": (modified_mask(lambda mask: mask.T), False),
    "made from the input": (lambda x: lower() & (x.sum() < 1e9), False),
    "given": (lambda _: GIVEN, False),
}


@pytest.mark.parametrize("name", MASKS)
def test_which_masks_are_dropped(name):
    torch.manual_seed(0)
    mask_of, is_dropped = MASKS[name]
    model = nn.Linear(8, 8)
    compiler = compare(model, torch.randn(16, 8), attend(mask_of), only="causal_attention")
    assert bool(compiler.acted) == is_dropped


# Sums, casts and scatters, which are rewritten after autograd.


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool, torch.float32], ids=str)
def test_a_sum_of_rows_is_as_exact_as_its_type(dtype):
    values = (2**30 + torch.randn(2, 32, 32, dtype=torch.float64, device=DEVICE) * 1000).to(
        torch.int32
    )

    def total(values):
        return values.to(dtype).reshape(-1, 32).sum(0, keepdim=True)

    with treat_small_as_large(), Compiler().watching() as compiler:
        accelerated = compiler(total, nn.Linear(1, 1).to(DEVICE))(values)
    torch.testing.assert_close(
        accelerated, total(values), atol=0, rtol=1e-6 if dtype == torch.float32 else 0
    )


def test_the_gradient_of_a_large_weight_from_an_empty_batch_is_zero():
    assert (
        "fp32_gradients" not in compare(nn.Linear(32, 64), torch.randn(0, 32), autocast=True).acted
    )


def test_a_pass_that_fails_is_left_out_and_the_training_goes_on(monkeypatch):
    from trainspeed.accelerate.compiler import Stage

    monkeypatch.setattr(rewrite.named("fused_loss").load(), "apply", lambda graph: 1 / 0)
    with pytest.warns(UserWarning, match="pass 'fused loss', which raised ZeroDivisionError"):
        Stage([rewrite.named("fused_loss")])(torch.fx.Graph())


# What the passes make of whole blocks.


def convolutions():
    blocks = [BasicBlock(8, 8), MBConv(MBConvConfig(4, 3, 1, 8, 8, 1), 0.0, nn.BatchNorm2d)]
    return ChannelsLastInput(*blocks, nn.Conv2d(8, 8, 1), nn.ReLU(True))


def test_the_graphs_of_convolutions(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(rewrite.named("depthwise").load(), "accepts", lambda *_: ON_GPU)
    compiler = compare(convolutions(), torch.randn(4, 8, 8, 8), fullgraph=True)
    assert {
        "relu_gradient",
        "stored_results",
        "kernel_names",
    } <= compiler.acted
    if not ON_GPU:
        forward, backward = compiler.graphs
        assert any(node.meta.get(torch_private.REALIZE_KEY) for node in backward.graph.nodes)
        assert forward.code.count("aten.relu.default") == 2, "those that follow no BatchNorm"
        origins = [
            str(node.meta.get(torch_private.ORIGINAL_ATEN_KEY)) for node in backward.graph.nodes
        ]
        named = {origin.removeprefix("aten.").split(".")[0] for origin in origins}
        assert "native_batch_norm_backward" in named and not named & {
            "permute",
            "expand",
            "view",
            "as_strided",
        }


def test_the_graphs_of_a_language_model():
    torch.manual_seed(0)
    compiler = compare(
        randomized(TiedLanguageModel()), torch.randn(4, 32, 32), autocast=True, fullgraph=True
    )
    assert {"tied_embedding", "fp32_gradients"} <= compiler.acted
    if not ON_GPU:
        _, backward = compiler.graphs
        assert backward.code.count("_matmul_in_fp32(") == 10, (
            "the gradients of the weights of 1,000 values or more"
        )
        (scatter,) = (node for node in backward.graph.nodes if "index_put" in str(node.target))
        assert scatter.args[0].target is not aten.full.default, "it adds to the head's gradient"


def test_an_fp8_matmul_keeps_its_operands_layout():
    from torch.fx.experimental.proxy_tensor import make_fx

    from trainspeed.accelerate.passes import fp32_gradients, nodes

    def fp8_matmul(x):
        scale = x.abs().max()
        rows = (x.view(-1, 64) / scale).to(torch.float8_e4m3fn)
        return torch._scaled_mm(rows, rows.T, scale, scale, None, None, torch.bfloat16).float()

    x = torch.randn(2, 16, 64, device=DEVICE)
    module = make_fx(
        fp8_matmul, {aten._to_copy.default: lambda x, dtype: nodes.CAST(x, dtype)}, "fake"
    )(x)
    with treat_small_as_large():
        fp32_gradients.apply(module.graph)
    module.recompile()
    torch.testing.assert_close(module(x), fp8_matmul(x), rtol=0.01, atol=0)
    (result,) = module.graph.output_node().all_input_nodes
    assert result.target is aten._scaled_mm.default
    assert [operand.stride() for operand in result.meta["eager_input_vals"][0][:2]] == [
        (64, 1),
        (1, 64),
    ]


def test_compiled_float8_is_the_eager_one():
    """test_contract.py needs a wide tolerance for fp8. This test uses fp8 on both sides."""
    torch.manual_seed(0)
    model = rewrite.install(randomized(wide_mlp()).to(DEVICE), [rewrite.named("float8")])
    x = torch.randn(2, 8, 512)
    results = []
    with treat_small_as_large(False), Compiler().watching() as compiler:
        for function in (model, compiler(model, model)):
            model.zero_grad()
            output = function(x.to(DEVICE))
            weighted_sum(output).backward()
            results.append({"output": output, **gradients(model)})
    assert_results_close(*results, tolerance=0.02)
    assert "stored_results" in compiler.acted


@pytest.mark.gpu
def test_gradients_in_fp8_are_as_exact_as_the_eager_ones():
    """The feed-forward weights are large enough for every pass."""
    pytest.importorskip("torchao")
    from trainspeed.accelerate.float8 import to_float8

    torch.manual_seed(0)
    shape = llama.Shape(1, 1024, 4096, 8, 8, True, 1)
    model = llama.Block(shape).cuda()
    sample = torch.randn(16, 256, 1024).cuda()
    results = []
    angles = llama.rotation_angles(shape, 256, sample.device)
    eager = to_float8(copy.deepcopy(model))
    accelerated = trainspeed.accelerate(copy.deepcopy(eager))
    for variant in (
        model,
        eager,
        torch.compile(accelerated, options=trainspeed.accelerate.compiler_options(accelerated)),
    ):
        with torch.autocast("cuda", torch.bfloat16, enabled=variant is not model):
            variant(sample, angles.cos(), angles.sin()).square().mean().backward()
        results.append([parameter.grad for parameter in variant.parameters()])
    for exact, eager, compiled in zip(*results, strict=True):
        assert (compiled - exact).norm() < 1.5 * (eager - exact).norm() < exact.norm()
