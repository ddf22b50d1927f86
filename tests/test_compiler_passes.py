"""The passes that choose what the compiler stores change the graphs, and make no result less exact."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.resnet import BasicBlock

import trainspeed
from trainspeed.accelerate import conditions
from trainspeed.accelerate.float8 import to_float8
from trainspeed.zoo import gpt2, llama

pytestmark = pytest.mark.skipif(not conditions.is_recent(), reason="needs Triton and torch 2.11")


class Checkpointed(gpt2.Block):
    def forward(self, hidden):
        return checkpoint(super().forward, hidden, use_reentrant=False)


def convolutions():
    blocks = [BasicBlock(8, 8), MBConv(MBConvConfig(4, 3, 1, 8, 8, 1), 0.0, nn.BatchNorm2d)]
    return nn.Sequential(*blocks, nn.Conv2d(8, 8, 1), nn.ReLU(True)), torch.randn(4, 8, 8, 8).permute(0, 3, 1, 2)


class TiedLlama(llama.Llama):
    """The sample is added to its words' vectors, so that the input has a gradient too."""

    def __init__(self):
        super().__init__(llama.Shape(1, 64, 128, 4, 2, True, 1))
        self.words, self.head = nn.Embedding(48, 64), nn.Linear(64, 48, bias=False)
        self.head.weight = self.words.weight

    def forward(self, sample):
        tokens = torch.arange(4 * 32, device=sample.device).view(4, 32) ** 2 % 48
        angles = llama.rotation_angles(self.shape, 32, sample.device)
        return self.head(self.norm(self.blocks[0](self.words(tokens) + sample, angles.cos(), angles.sin())))


CASES = {
    "llama": lambda: (TiedLlama(), torch.randn(4, 32, 64)),
    "transformer": lambda: (gpt2.Block(32, 2), torch.randn(4, 32, 32)),
    "checkpointed": lambda: (Checkpointed(32, 2), torch.randn(4, 32, 32)),
    "convolutions": convolutions,
}


def product_in_fp32(first, second, dtype):
    """What aten.mm.dtype does, which runs only on a GPU."""
    return first.to(dtype) @ second.to(dtype)


def without_kernels(options, graphs):
    """Inductor up to its last pass. Making kernels for a CPU would take most of a minute."""
    from functorch.compile import make_boxed_func
    from torch._inductor.compile_fx import compile_fx, view_to_reshape

    def inner_compile(module, inputs, **_):
        view_to_reshape(module)
        options["post_grad_custom_post_pass"](module.graph)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.dtype):
            node.target = product_in_fp32
        module.recompile()
        graphs.append(module)
        return make_boxed_func(module)

    options = options | {"fx_graph_cache": False, "pattern_matcher": False}
    return lambda module, inputs: compile_fx(module, inputs, inner_compile, options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_gradients_are_as_exact_as_the_eager_ones(monkeypatch, case, device):
    from trainspeed.accelerate import nodes

    monkeypatch.setattr(nodes, "FEWEST_VALUES", 1000)
    monkeypatch.setattr(conditions, "is_on_ampere", lambda _: True)
    monkeypatch.setattr(conditions, "is_autocast_on_ampere", lambda tensor: tensor.is_cuda)
    torch.manual_seed(0)
    torch.compiler.reset()
    (model, sample), graphs, results = CASES[case](), [], []
    model, sample = model.to(device), sample.to(device)
    ours = trainspeed.accelerate(copy.deepcopy(model))
    options = trainspeed.accelerate.compiler_options(ours)
    how = {"options": options} if device == "cuda" else {"backend": without_kernels(options, graphs)}
    for each in (copy.deepcopy(model).double(), model, torch.compile(ours, fullgraph=True, **how)):
        x = sample.to(next(each.parameters()).dtype).detach().requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            output = each(x)
        output.backward(torch.arange(output.numel(), device=device).sin().view(output.shape).to(output.dtype))
        gradients = [[p.grad.flatten() for p in each.parameters() if (p.dim() == 1) == small] for small in (0, 1)]
        results.append([output.detach(), x.grad, *map(torch.cat, gradients)])
    for exact, eager, compiled in zip(*results, strict=True):
        assert (compiled - exact).norm() < 2 * (eager - exact).norm()
    if device == "cuda":
        return

    forward, backward = graphs
    assert any(node.meta.get("inductor_realize_to_strides") for node in backward.graph.nodes)
    if case == "convolutions":
        assert forward.code.count("aten.convolution.default") == 4, "two 3 x 3, the depthwise and the last"
        assert forward.code.count("aten.relu.default") == 2, "those that follow no BatchNorm"
        named = {
            str(node.meta.get("original_aten")).removeprefix("aten.").split(".")[0] for node in backward.graph.nodes
        }
        assert "native_batch_norm_backward" in named and not named & {"permute", "expand", "view", "as_strided"}
    elif case == "llama":
        assert backward.code.count("_product_in_fp32(") == 8, (
            "the gradients of the block's seven weights and the head's"
        )
        (scatter,) = (node for node in backward.graph.nodes if "index_put" in str(node.target))
        assert scatter.args[0].target is not torch.ops.aten.full.default, "it adds to the head's gradient"
        tables = [node for node in forward.graph.nodes if node.name in ("cos", "sin")]
        assert [node.meta["should_fallback"] for node in tables] == [True, True]
    else:
        assert "(2, 64, 128)" in backward.code, "the GELU's gradient is made in two bands"
    if streams := {"transformer": 1, "llama": 3}.get(case):
        sums = [node for node in forward.graph.output_node().args[0][1:] if node.target is torch.ops.aten.add.Tensor]
        assert [node.meta["recompute"].name for node in sums] == ["MUST_SAVE"] * streams, "each norm's input, once"


@pytest.mark.gpu
def test_no_kernel_computes_a_rotary_table_again():
    from torch._inductor.utils import run_and_get_code

    def turned(heads):
        angles = llama.rotation_angles(llama.SHAPES["llama_1b"], 32, heads.device)
        return llama.rotate(heads, angles.cos(), angles.sin())

    heads, options = torch.randn(2, 32, 4, 64).cuda(), trainspeed.accelerate.compiler_options(nn.Linear(1, 1).cuda())
    result, (code,) = run_and_get_code(torch.compile(turned, options=options), heads)
    torch.testing.assert_close(result, turned(heads), atol=1e-4, rtol=0)
    assert "tl.load" in code and "math.cos" not in code


def test_an_8_bit_product_keeps_its_operands_layout_and_seeks_a_scale_once(monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    from trainspeed.accelerate import gradients, nodes, storing

    def product(x):
        scale, again = x.abs().max(), x.view(-1, 64).abs().max()
        rows = (x.view(-1, 64) / scale).to(torch.float8_e4m3fn)
        return torch._scaled_mm(rows, rows.T, scale, again, None, None, torch.bfloat16).float()

    monkeypatch.setattr(gradients, "is_large", lambda _: True)
    x, aten = torch.randn(2, 16, 64), torch.ops.aten
    module = make_fx(product, {aten._to_copy.default: lambda x, dtype: nodes.CAST(x, dtype)}, "fake")(x)
    storing.find_scales_once(module.graph)
    gradients.skip_casts(module.graph)
    module.recompile()
    torch.testing.assert_close(module(x), product(x), rtol=0.01, atol=0)
    assert [node.args[0].op for node in nodes.calls(module.graph, aten.abs.default)] == ["placeholder"] * 2
    (result,) = module.graph.output_node().all_input_nodes
    assert result.target is aten._scaled_mm.default
    assert [operand.stride() for operand in result.meta["eager_input_vals"][0][:2]] == [(64, 1), (1, 64)]


@pytest.mark.gpu
def test_gradients_in_fp8_are_as_exact_as_the_eager_ones():
    """The feed-forward weights are large enough for every pass."""
    pytest.importorskip("torchao")
    torch.manual_seed(0)
    shape = llama.Shape(1, 1024, 4096, 8, 8, True, 1)
    model, sample, results = llama.Block(shape).cuda(), torch.randn(16, 256, 1024).cuda(), []
    angles, eager = llama.rotation_angles(shape, 256, sample.device), to_float8(copy.deepcopy(model))
    ours = trainspeed.accelerate(copy.deepcopy(eager))
    for each in (model, eager, torch.compile(ours, options=trainspeed.accelerate.compiler_options(ours))):
        with torch.autocast("cuda", torch.bfloat16, enabled=each is not model):
            each(sample, angles.cos(), angles.sin()).square().mean().backward()
        results.append([parameter.grad for parameter in each.parameters()])
    for exact, eager, compiled in zip(*results, strict=True):
        assert (compiled - exact).norm() < 1.5 * (eager - exact).norm() < exact.norm()
