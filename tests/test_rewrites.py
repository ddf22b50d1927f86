"""Each rewritten layer against the original, in double precision."""

import copy
import os

import pytest
import torch
from helpers import python
from torch import nn

from trainspeed.accelerate.rewrites import candidates, rewrite


def assert_same(layer, sample, call=lambda layer, x: layer(x)):
    layer, results = layer.double(), []
    changed = rewrite(copy.deepcopy(layer))
    assert type(changed) is not type(layer) and changed.state_dict().keys() == layer.state_dict().keys()
    for each in (layer, changed):
        x = sample.double().requires_grad_()
        output = call(each, x)
        torch.manual_seed(0)
        output.backward(torch.randn(output.shape, dtype=torch.double))
        results.append([output, x.grad, *(parameter.grad for parameter in each.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(7, 2, 3), (3, 2, 1), (3, 2, 0), (11, 4, 2), (4, 4, 0), (14, 14, 0)]
)
@pytest.mark.parametrize("shape", [(32, 32), (29, 35)])
def test_stem(size, stride, padding, shape):
    assert_same(nn.Conv2d(3, 5, size, stride, padding), torch.randn(2, 3, *shape))


@pytest.mark.parametrize(
    "options", [{"need_weights": False}, {}, {"need_weights": False, "attn_mask": torch.eye(5).bool()}]
)
def test_attention(options):
    layer = nn.MultiheadAttention(12, 3, batch_first=True)
    assert_same(layer, torch.randn(2, 5, 12), lambda layer, x: layer(x, x, x, **options)[0])


def test_other_layers_are_left_alone():
    layers = [nn.Conv2d(3, 3, 3, 1), nn.Conv2d(8, 8, 3, 2), nn.Conv2d(3, 3, 3, 2, groups=3), nn.Conv2d(3, 3, 3, (2, 1))]
    assert candidates(nn.Sequential(*layers, nn.MaxPool2d(3, 2), nn.MultiheadAttention(4, 2))) == []


POOL_CHECK = """
import torch
from trainspeed.accelerate.pool_kernels import pool
torch.manual_seed(0)
for shape in [(1, 2, 2, 1), (3, 8, 12, 5), (2, 6, 4, 80)]:
    for dtype in sys.argv[2:]:
        # Few distinct values, so that most windows have ties.
        images = torch.randint(-2, 2, shape, device=sys.argv[1]).to(getattr(torch, dtype)).requires_grad_()
        ours = pool(images)[0]
        theirs = torch.nn.functional.max_pool2d(images.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
        gradient = torch.randint_like(ours, -9, 9)
        assert torch.equal(ours, theirs)
        assert torch.equal(*(torch.autograd.grad(output, images, gradient)[0] for output in (ours, theirs)))
"""


def test_the_pool_kernels_in_tritons_interpreter():
    pytest.importorskip("triton", "3.2")
    assert python(POOL_CHECK, "cpu", "float32", env=os.environ | {"TRITON_INTERPRET": "1"}).wait() == 0


@pytest.mark.gpu
def test_the_pool_kernels_on_a_gpu():
    assert python(POOL_CHECK, "cuda", "float32", "bfloat16", "float16").wait() == 0


WINDOW_CHECK = """
import copy, torch
from timm.models.swin_transformer import SwinTransformerBlock
from torchvision.models.swin_transformer import ShiftedWindowAttention
from trainspeed.accelerate import rewrites, window_kernels, windows
device, dtype, tolerance = sys.argv[1], getattr(torch, sys.argv[2]), float(sys.argv[3])
if device == "cpu":
    windows.runs_on = lambda _: True
window_kernels.PROGRAMS = 16  # so that a program takes several images, and the last takes fewer
launches, launch = [], window_kernels._launch
window_kernels._launch = lambda *arguments: launches.append(launch(*arguments))
torch.manual_seed(0)
cases = [
    (ShiftedWindowAttention(64, [7, 7], [3, 3], 2), (3, 14, 14, 64), 2),
    (ShiftedWindowAttention(32, [4, 2], [2, 1], 2), (5, 4, 6, 32), 2),
    (ShiftedWindowAttention(64, [8, 8], [0, 0], 1), (1, 8, 16, 64), 2),
    (ShiftedWindowAttention(32, [4, 4], [2, 2], 1), (1, 6, 6, 32), 0),
    (SwinTransformerBlock(32, (8, 8), 2, window_size=4, shift_size=2), (3, 8, 8, 32), 2),
    (SwinTransformerBlock(32, (8, 8), 1, window_size=4), (2, 8, 8, 32), 2),
]
for layer, shape, kernels in cases:
    for name, parameter in layer.named_parameters():
        torch.nn.init.normal_(parameter, std=1 if "table" in name else 0.2)
    sample, gradient, results = torch.randn(shape, device=device), torch.randn(shape, device=device), []
    launches.clear()
    for each in (copy.deepcopy(layer).to(device), rewrites.rewrite(copy.deepcopy(layer)).to(device)):
        x = sample.clone().requires_grad_()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32 and bool(results)):
            output = each(x)
        output.backward(gradient)
        results.append([output, x.grad, *(parameter.grad for parameter in each.parameters())])
    errors = [float(((ours - theirs).norm() / theirs.norm()).detach()) for theirs, ours in zip(*results)]
    assert all(error < tolerance for error in errors) and len(launches) == kernels, (shape, errors)
"""


def test_window_attention_in_tritons_interpreter():
    pytest.importorskip("triton", "3.2")
    assert python(WINDOW_CHECK, "cpu", "float32", 1e-5, env=os.environ | {"TRITON_INTERPRET": "1"}).wait() == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_window_attention_on_a_gpu(dtype, tolerance):
    assert python(WINDOW_CHECK, "cuda", dtype, tolerance).wait() == 0
