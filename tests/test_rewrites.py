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
