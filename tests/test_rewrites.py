"""Each rewritten layer against the original, in double precision."""

import copy
import os
import re

import pytest
import torch
from helpers import ROOT, python
from torch import nn
from torchvision.models import VisionTransformer

from trainspeed.accelerate import conditions
from trainspeed.accelerate.rewrites import candidates, rewrite

recent = pytest.mark.skipif(not conditions.is_recent(), reason="needs Triton and torch 2.11")


def assert_same(layer, sample, call=lambda layer, x: layer(x)):
    layer, results = layer.double(), []
    changed = rewrite(copy.deepcopy(layer))
    assert type(changed) is not type(layer) or "forward" in vars(changed)
    assert changed.state_dict().keys() == layer.state_dict().keys()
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
    layer, images = nn.Conv2d(3, 5, size, stride, padding), torch.randn(2, 3, *shape)
    assert_same(layer, images, lambda layer, x: layer(x).view(2, -1))
    last = images.double().to(memory_format=torch.channels_last)
    assert rewrite(layer)(last).is_contiguous(memory_format=torch.channels_last)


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
for shape in [(1, 1, 2, 2), (3, 5, 8, 12), (2, 80, 6, 4)]:
    for dtype in sys.argv[2:]:
        # Few distinct values, so that most windows have ties.
        images = torch.randint(-2, 2, shape, device=sys.argv[1]).to(getattr(torch, dtype)).requires_grad_()
        ours = pool(images)[0]
        theirs = torch.nn.functional.max_pool2d(images, 3, 2, 1)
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
from trainspeed.accelerate import conditions, rewrites, window_kernels
device, dtype, tolerance = sys.argv[1], getattr(torch, sys.argv[2]), float(sys.argv[3])
if device == "cpu":
    conditions.is_autocast_on_ampere = lambda _: True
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


DEPTHWISE_CHECK = """
import copy, torch
from trainspeed.accelerate import conditions, rewrites
device, dtype, tolerance = sys.argv[1], getattr(torch, sys.argv[2]), float(sys.argv[3])
conditions.is_autocast_on_ampere = lambda _: True
torch.get_autocast_dtype = lambda _: dtype
torch.manual_seed(0)
for size, stride, shape in [
    (3, 1, (9, 8, 2, 3)), (5, 1, (1, 40, 9, 4)), (7, 1, (2, 8, 8, 9)), (3, 2, (2, 8, 10, 5)), (5, 2, (5, 8, 9, 6)),
    (7, 2, (1, 8, 5, 1)),
]:
    channels, results = shape[1], []
    layer = torch.nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels, bias=size > 3).to(device)
    ours, sample = rewrites.rewrite(copy.deepcopy(layer)), torch.randn(shape, device=device)
    assert type(ours) is rewrites.Depthwise
    for each, x in ((layer.double(), sample.double()), (ours, sample)):
        output = each(x.requires_grad_())
        loss = output.square().sum()
        if size == 5 and device == "cpu":  # with a gradient penalty
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        results.append([output, x.grad, *(parameter.grad for parameter in each.parameters())])
    errors = [float(((ours - theirs).norm() / theirs.norm()).detach()) for theirs, ours in zip(*results)]
    assert all(error < tolerance for error in errors) and results[1][0].dtype == dtype, (size, stride, errors)
"""


@recent
def test_depthwise_kernels_in_tritons_interpreter():
    assert python(DEPTHWISE_CHECK, "cpu", "float32", 1e-5, env=os.environ | {"TRITON_INTERPRET": "1"}).wait() == 0


@pytest.mark.gpu
@recent
def test_depthwise_kernels_on_a_gpu():
    assert python(DEPTHWISE_CHECK, "cuda", "bfloat16", 0.01).wait() == 0


LOSS_CHECK = """
import torch
from torch.nn.functional import cross_entropy
from trainspeed.accelerate import loss_kernels, nodes, passes, rewrites
device, tolerance = sys.argv[1], float(sys.argv[2])
if device == "cpu":
    nodes.trains_in_bf16, loss_kernels.BLOCK = lambda _: True, 4096
torch.manual_seed(0)
hidden = torch.randn(2, 3, 16, device=device, requires_grad=True)
target = torch.tensor([0, 8199, -100, 5, 4096, 7], device=device)
cases = [
    (True, lambda logits: cross_entropy(logits.flatten(0, 1).float(), target)),
    (True, lambda logits: 3 * cross_entropy(logits.view(6, -1), target.abs(), ignore_index=5, reduction="sum")),
    (True, lambda logits: torch.nn.CrossEntropyLoss(reduction="none")(logits.reshape(6, -1), target).square().sum()),
    (False, lambda logits: cross_entropy(logits.view(6, -1), target, label_smoothing=0.1)),
    (False, lambda logits: cross_entropy(logits.view(6, -1), target) + logits.square().mean()),
    (False, lambda logits: cross_entropy(logits[..., :100].flatten(0, 1), target % 100)),
    (False, lambda logits: cross_entropy(2 * logits.view(6, -1), target)),
    (False, lambda logits: cross_entropy(logits[:, :-1].reshape(4, -1), target[:4])),
]

def backend(module, inputs):
    passes.options(layer)["pre_grad_custom_pass"](module.graph)
    module.recompile()
    assert ("linear_cross_entropy" in module.code) == is_fused, module.code
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

for number, (is_fused, loss_of) in enumerate(cases):
    layer, results = torch.nn.Linear(16, 8200, bias=number > 0, device=device), []
    def step():
        return loss_of(layer(hidden))
    for is_ours in (False, True):
        if is_ours and number != 1:
            rewrites.rewrite(layer)
        torch.compiler.reset()
        with torch.autocast(device, torch.bfloat16, enabled=is_ours and device == "cuda"):
            value = torch.compile(step, backend=backend, fullgraph=True)() if is_ours else step()
        results.append([value, *torch.autograd.grad(value, [hidden, *layer.parameters()])])
    errors = [float(((ours - theirs).norm() / theirs.norm()).detach()) for theirs, ours in zip(*results)]
    assert all(error < tolerance for error in errors), (number, errors)
"""


@recent
def test_the_fused_loss_in_tritons_interpreter():
    assert python(LOSS_CHECK, "cpu", 1e-5, env=os.environ | {"TRITON_INTERPRET": "1"}).wait() == 0


@pytest.mark.gpu
@recent
def test_the_fused_loss_on_a_gpu():
    assert python(LOSS_CHECK, "cuda", 0.01).wait() == 0


WIDENING_CHECK = """
import copy, torch
from torch import nn
from timm.models.resnet import Bottleneck as TimmsBottleneck
from torchvision.models.resnet import Bottleneck
from trainspeed.accelerate import nodes, passes, rewrites, widening
device, widening.FEWEST_VALUES = sys.argv[1], 1
if device == "cpu":
    nodes.trains_in_bf16 = lambda _: True
torch.manual_seed(0)

def normalised(outputs=192, **options):
    return nn.Sequential(nn.Conv2d(64, outputs, 1, **{"bias": False} | options), nn.BatchNorm2d(outputs, momentum=0.3))

class UsedTwice(Bottleneck):
    def forward(self, x):
        wide = self.bn3(self.conv3(x[:, :64]))
        return self.relu(wide + x) * wide

# The model, its input's channels, and how many layers are fused.
cases = [
    (nn.Sequential(Bottleneck(64, 64, downsample=normalised(256)), TimmsBottleneck(256, 64)), 64, 3),
    (nn.Sequential(normalised(), nn.SiLU(True)), 64, 1),
    (UsedTwice(256, 64), 256, 1),
    (nn.Sequential(normalised(bias=True), nn.ReLU(True), nn.Conv2d(192, 64, 1), normalised(stride=2)), 64, 0),
    (normalised().eval(), 64, 0),
]

def backend(module, inputs):
    passes.options(normalised())["pre_grad_custom_pass"](module.graph)
    module.recompile()
    assert module.code.count("widen_and_normalise.default(") == fused, module.code
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

for number, (model, channels, fused) in enumerate(cases):
    for parameter in model.parameters():
        nn.init.normal_(parameter, *((0.5, 0.5) if parameter.dim() == 1 else (0, 0.1)))
    shape = (3, 5, 5, channels) if device == "cpu" else (33, 14, 14, channels)
    sample, results = torch.randn(shape, device=device).permute(0, 3, 1, 2) + 1, []
    for way in ("exact", "eager", "ours"):
        each = copy.deepcopy(model).to(device, torch.float64 if way == "exact" else torch.float32)
        x = sample.to(next(each.parameters()).dtype).detach().requires_grad_()
        torch.compiler.reset()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            output = (torch.compile(each, backend=backend, fullgraph=True) if way == "ours" else each)(x)
        output.backward(torch.arange(output.numel(), device=device).sin().view(output.shape).to(output.dtype))
        weights = torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None])
        results.append([output.detach(), x.grad, weights, *(b for b in each.buffers() if b.dim())])
    for exact, eager, ours in zip(*results, strict=True):
        rounding = (eager - exact).norm() + (1e-5 if device == "cpu" else 1e-3) * exact.norm()
        assert (ours - exact).norm() <= 2 * rounding, (number, exact.shape, (ours - exact).norm(), rounding)
"""


@recent
def test_a_widening_convolution_and_its_batch_norm_in_tritons_interpreter():
    assert python(WIDENING_CHECK, "cpu", env=os.environ | {"TRITON_INTERPRET": "1"}).wait() == 0


@pytest.mark.gpu
@recent
def test_a_widening_convolution_and_its_batch_norm_on_a_gpu():
    assert python(WIDENING_CHECK, "cuda").wait() == 0


def small_vit(library, **options):
    if library == "timm":
        return pytest.importorskip("timm.models.vision_transformer").VisionTransformer(
            16, 4, num_classes=3, embed_dim=12, depth=2, num_heads=3, **options
        )
    return VisionTransformer(16, 4, 2, 3, 12, 24, num_classes=3, **options)


@pytest.mark.parametrize(("library", "options"), [("torchvision", {}), ("timm", {"init_values": 1, "reg_tokens": 2})])
def test_a_vits_last_block_works_on_the_class_token_alone(library, options):
    model = small_vit(library, **options)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    assert_same(model, torch.randn(2, 3, 16, 16))
    seen, last = [], model.blocks[-1] if library == "timm" else model.encoder.layers[-1]
    rewrite(model)
    last.register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
    model(torch.randn(2, 3, 16, 16).double())
    assert seen[0] > 16, "a hook must still see every token"


@pytest.mark.parametrize(
    ("library", "options"),
    [("torchvision", {"attention_dropout": 0.1}), ("timm", {"global_pool": "avg"}), ("timm", {"qk_norm": True})],
)
def test_other_vits_keep_their_last_block(library, options):
    assert "forward" not in vars(rewrite(small_vit(library, **options)))


@recent
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("depthwise", "convolution"),
        ("widening", "convolution"),
        ("pool", "pooling"),
        ("window", "attention"),
        ("loss", "reduction"),
    ],
)
def test_a_profile_knows_what_kind_our_kernels_are(family, kind):
    from trainspeed.worker.torch.profiling import kind_of

    source = (ROOT / "trainspeed" / "accelerate" / f"{family}_kernels.py").read_text()
    launched = re.findall(r"(?:(?<!def )_launch\(|^ +(?=_\w+\[))(\w+)", source, re.MULTILINE)
    assert {kind_of(name) for name in launched} == {kind}
