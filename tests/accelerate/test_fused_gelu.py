"""Tests the pass that fuses an MLP's GELU into its matmuls."""

import random

import pytest
import torch
from harness import DEVICE, ON_GPU, needs_kernels, randomized
from test_passes import compare
from torch import nn
from torch.nn.functional import dropout, gelu, linear
from torch.utils.checkpoint import checkpoint

pytestmark = [
    needs_kernels,
    pytest.mark.skipif(
        ON_GPU and torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
    ),
]


def mlp(input_width=16, inner_width=72, output_width=24, approximate="none"):
    up = nn.Linear(input_width, inner_width)
    down = nn.Linear(inner_width, output_width)
    return randomized(nn.Sequential(up, nn.GELU(approximate), down))


def is_fused(model, shape, *args):
    compiler = compare(model, torch.randn(shape), *args, only="fused_gelu")
    return "fused_gelu" in compiler.acted


def activations_used_twice(model, x):
    activations = gelu(model[0](x))
    return model[2](activations) + activations.mean()


def input_changed_in_between(model, x):
    hidden = x * 1.0
    inner = linear(hidden, model[0].weight.detach(), model[0].bias)
    hidden.mul_(3)
    return model[2](gelu(inner))


def activations_as_weight(model, x):
    activations = gelu(model[0](x.flatten(0, 1)))
    return linear(activations, activations)


def frozen(model, x):
    parameters = [parameter.detach() for parameter in model.parameters()]
    return linear(gelu(linear(x, *parameters[:2])), *parameters[2:])


def as_matmul_operand(tensor):
    """Returns a copy that autocast does not have to cast, and that a matmul saves as it is."""
    return tensor.to(torch.bfloat16 if torch.is_autocast_enabled(DEVICE) else tensor.dtype) * 1.0


def frozen_with_residual_in_place(model, x):
    hidden = as_matmul_operand(x)
    hidden += frozen(model, hidden)[..., :16]
    return hidden


def weight_changed_afterward(model, x):
    weight = as_matmul_operand(model[0].weight)
    output = model[2](gelu(linear(x.detach(), weight, model[0].bias)))
    return output + weight.mul_(2).sum() + x.sum()


# Each entry is a way to call the MLP, and whether that should be fused.
CALLS = {
    "transposed input": (lambda m, x: m(x.transpose(0, 1)), True),
    "transposed output": (lambda m, x: m(x).transpose(0, 2).contiguous(), True),
    "summed output": (lambda m, x: m(x).sum(), True),
    "output changed in place": (lambda m, x: m(x).mul_(2), True),
    "checkpointed": (lambda m, x: checkpoint(m, x, use_reentrant=False), True),
    "frozen": (frozen, True),
    "frozen, with a residual in place": (frozen_with_residual_in_place, True),
    "weight changed afterward": (weight_changed_afterward, True),
    "no second bias": (lambda m, x: linear(gelu(m[0](x)), m[2].weight), True),
    "dropout of 0": (lambda m, x: m[2](dropout(gelu(m[0](x)), 0.0)), True),
    "dropout in evaluation": (lambda m, x: m[2](dropout(gelu(m[0](x)), training=False)), True),
    "dropout": (lambda m, x: m[2](dropout(gelu(m[0](x)), 1.0)), False),
    "no first bias": (lambda m, x: m[2](gelu(linear(x, m[0].weight))), False),
    "activations used twice": (activations_used_twice, False),
    "activations as the weight": (activations_as_weight, False),
    "input changed in between": (input_changed_in_between, False),
}


@pytest.mark.parametrize("name", CALLS)
def test_which_mlps_are_fused(name):
    call, expected = CALLS[name]
    assert is_fused(mlp(), (2, 12, 16), call) == expected


@pytest.mark.parametrize("widths", [(12, 72, 24), (16, 76, 24), (16, 72, 20), (1288, 72, 24)])
def test_unaligned_and_wide_layers_are_left(widths):
    assert not is_fused(mlp(*widths), (24, widths[0]))


@pytest.mark.parametrize("seed", range(4))
def test_an_mlp_at_any_shape(seed):
    generator = random.Random(seed)
    widths = [8 * generator.randint(2, limit) for limit in (20, 40, 20)]
    model = mlp(*widths, approximate=("none", "tanh")[seed % 2])
    assert is_fused(model, (generator.randint(70, 300), widths[0]))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_gelu_and_its_slope_are_exact_from_tail_to_tail(approximate):
    from trainspeed.accelerate.passes.fused_gelu.kernels import linear_gelu

    # With a weight of zero, the GELU's input is the bias, which no matmul has rounded.
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    tails = torch.tensor([-1e6, -100, -30, 0, 1e-6, 30, 100, 1e6])
    bias = torch.cat([torch.linspace(-8, 8, 248), tails]).to(DEVICE, dtype)
    zeros = bias.new_zeros((len(bias), 8))
    activations, slopes = linear_gelu(zeros[:1], zeros, bias, approximate == "tanh")

    x = bias.double().requires_grad_()
    expected = gelu(x, approximate=approximate)
    expected.sum().backward()
    tolerances = {"atol": 1e-5, "rtol": 4 * torch.finfo(dtype).eps, "check_dtype": False}
    torch.testing.assert_close(activations[0], expected, **tolerances)
    torch.testing.assert_close(slopes[0], x.grad, **tolerances)


@pytest.mark.skipif(ON_GPU, reason="reads the graphs, which only the CPU's harness keeps")
def test_a_checkpoint_recomputes_the_activations_and_their_slopes():
    call, _ = CALLS["checkpointed"]
    graphs = compare(mlp(), torch.randn(24, 16), call).graphs
    assert [graph.code.count("trainspeed.linear_gelu.default") for graph in graphs] == [1, 1]
