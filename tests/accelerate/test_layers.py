"""Tests the layer rewrites over many shapes, strides and dtypes, and where each one falls back."""

import copy
import random
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import (
    DEVICE,
    ON_GPU,
    assert_results_close,
    gradients,
    needs_kernels,
    needs_recent_torch,
    randomized,
    treat_small_as_large,
    weighted_sum,
)
from torch import nn
from torchvision.models.maxvit import RelativePositionalMultiHeadAttention
from torchvision.models.swin_transformer import ShiftedWindowAttention

import trainspeed
from trainspeed.accelerate import conditions, rewrite
from trainspeed.core.errors import InputError

pytestmark = needs_recent_torch
SEEDS = range(24 if ON_GPU else 8)
# The interpreter has no bf16.
HALF_DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [None]


def images_with_any_strides(rng, shape):
    """Returns random images with a random order of dimensions in memory, and sometimes gaps."""
    order = rng.choice([(0, 1, 2, 3), (0, 2, 3, 1), (0, 2, 3, 1), tuple(rng.sample(range(4), 4))])
    step = rng.choice([1, 1, 2])
    whole = torch.randn(*(shape[axis] for axis in order[:3]), step * shape[order[3]], device=DEVICE)
    return whole[..., ::step].permute(*map(order.index, range(4)))


def assert_same(
    row,
    layer,
    sample,
    call=lambda layer, x: layer(x),
    autocast=None,
    is_rewritten=True,
    tolerance=1e-4,
):
    """Asserts that a rewrite preserves a layer's results, and runs only if `is_rewritten`."""

    def train_step(layer, dtype):
        x = sample.detach().requires_grad_()
        torch.manual_seed(0)
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            output = call(layer, x)
        weighted_sum(output).backward()
        strides = [
            stride for stride, size in zip(output.stride(), output.shape, strict=True) if size > 1
        ]
        return {"output": output, "strides": strides, "input gradient": x.grad, **gradients(layer)}

    layer = layer.to(DEVICE)
    implementation = rewrite.named(row).load()
    with (
        treat_small_as_large(),
        mock.patch.object(implementation, "forward", wraps=implementation.forward) as forward,
    ):
        accelerated = train_step(
            rewrite.install(copy.deepcopy(layer), [rewrite.named(row)]), autocast
        )
    assert forward.called == is_rewritten
    exact = train_step(copy.deepcopy(layer), None)
    assert_results_close(
        accelerated, train_step(layer, autocast), exact, 0.005 if autocast else tolerance
    )


@pytest.mark.parametrize("seed", range(40))
def test_stem(seed):
    rng = random.Random(seed)
    size, stride, padding = rng.choice(
        [(7, 2, 3), (3, 2, 1), (3, 2, 0), (11, 4, 2), (4, 4, 0), (14, 14, 0), (2, 2, 3)]
    )
    torch.manual_seed(seed)
    layer = nn.Conv2d(
        rng.randint(1, 4), rng.choice([1, 5]), size, stride, padding, bias=rng.random() < 0.5
    )
    layer.to(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
    shape = (rng.randint(1, 3), layer.in_channels, rng.randint(14, 35), rng.randint(14, 35))
    assert_same(
        "stem",
        layer,
        images_with_any_strides(rng, shape),
        autocast=rng.choice([None, *HALF_DTYPES]),
    )


@needs_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = (
        rng.randint(1, 3),
        rng.choice([1, 5, 80]),
        2 * rng.randint(1, 4),
        2 * rng.randint(1, 6),
    )
    dtype = rng.choice([torch.float32, torch.float16, *filter(None, HALF_DTYPES)])
    # Rounding leaves few distinct values, so that most windows have ties.
    images = images_with_any_strides(rng, shape).round_()
    images[0, 0, 1, 1] = rng.choice([0, float("nan"), float("inf")])
    tolerance = 1e-6 if dtype == torch.float32 else 0.005
    assert_same(
        "pooling",
        nn.MaxPool2d(3, 2, 1),
        images,
        lambda layer, x: layer(x.to(dtype)),
        tolerance=tolerance,
    )


@needs_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_depthwise(seed):
    rng = random.Random(seed)
    size = (3, 5, 7)[seed % 3]
    stride = 1 + seed % 2
    torch.manual_seed(seed)
    channels = rng.choice([8, 8, 40])
    layer = nn.Conv2d(
        channels, channels, size, stride, size // 2, groups=channels, bias=rng.random() < 0.5
    )
    layer.to(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
    shape = (
        rng.choice([1, 2, 9] if size == 3 else [1, 2]),
        channels,
        rng.randint(1, 10),
        rng.randint(1, 5),
    )
    assert_same(
        "depthwise", layer, images_with_any_strides(rng, shape), autocast=rng.choice(HALF_DTYPES)
    )


@needs_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_groups(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups = rng.randint(4, 5)
    width = (24, 56, 31, 112)[seed % 4]
    size = rng.choice([1, 3, (3, 1)])
    stride = rng.choice([1, 2, (1, 2)])
    dilation = rng.randint(1, 2)
    padding = "same" if stride == 1 else 2
    layer = nn.Conv2d(
        groups * width, groups * width, size, stride, padding, dilation, groups, rng.random() < 0.5
    )
    layer.to(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
    shape = (rng.randint(1, 2), groups * width, rng.randint(1, 6), rng.randint(1, 5))
    assert_same(
        "groups", layer, images_with_any_strides(rng, shape), autocast=rng.choice(HALF_DTYPES)
    )


@needs_kernels
@pytest.mark.parametrize(
    ("groups", "width"), [(4, 32), (4, 64), (4, 40), (4, 168), (32, 4), (2, 56), (48, 1)]
)
def test_groups_that_would_gain_nothing_are_left(groups, width):
    layer = nn.Conv2d(groups * width, groups * width, 3, groups=groups, device="meta")
    assert rewrite.named("groups").load().layers(layer) == []


@needs_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_window_attention(seed, monkeypatch):
    # With few programs, each one processes several images, and the last one processes fewer.
    monkeypatch.setattr(rewrite.named("window_attention").load().kernels, "TARGET_PROGRAMS", 16)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    heads = rng.randint(1, 2)
    head_dim = rng.choice([16, 32, 64])
    num_windows = (rng.randint(1, 2), 2)
    if seed % 2:
        window = rng.choice([[7, 7], [4, 2], [8, 8]])
        shift = [rng.randrange(size) for size in window]
        bias = rng.random() < 0.5
        layer = ShiftedWindowAttention(heads * head_dim, window, shift, heads, bias, bias)
    else:
        swin = pytest.importorskip("timm.models.swin_transformer")
        window = [4, 4]
        sizes = {"window_size": 4, "shift_size": rng.choice([0, 2]), "mlp_ratio": 1}
        layer = swin.SwinTransformerBlock(
            heads * head_dim, (4 * num_windows[0], 4 * num_windows[1]), heads, **sizes
        )
    shape = (
        rng.randint(1, 5),
        window[0] * num_windows[0],
        window[1] * num_windows[1],
        heads * head_dim,
    )
    assert_same(
        "window_attention",
        randomized(layer),
        images_with_any_strides(rng, shape),
        autocast=rng.choice(HALF_DTYPES),
    )


@needs_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_maxvit_window_attention(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    heads = rng.randint(1, 3)
    head_dim = rng.choice([16, 32])
    length = rng.choice([4, 49])
    layer = randomized(RelativePositionalMultiHeadAttention(heads * head_dim, head_dim, length))
    windows = images_with_any_strides(
        rng, (rng.randint(1, 2), rng.randint(1, 3), length, heads * head_dim)
    )
    assert_same("window_attention", layer, windows, autocast=rng.choice(HALF_DTYPES))


@needs_kernels
def test_windows_that_need_padding_are_left():
    layer = ShiftedWindowAttention(32, [4, 4], [2, 2], 1)
    images = torch.randn(1, 6, 6, 32, device=DEVICE)
    assert_same("window_attention", layer, images, autocast=HALF_DTYPES[0], is_rewritten=False)


@pytest.mark.parametrize(
    ("options", "is_rewritten"),
    [
        ({"need_weights": False}, True),
        ({"need_weights": False, "attn_mask": None, "is_causal": False}, True),
        ({}, False),
        ({"need_weights": False, "attn_mask": torch.eye(5, device=DEVICE).bool()}, False),
        ({"need_weights": False, "key_padding_mask": torch.eye(2, 5, device=DEVICE).bool()}, False),
    ],
)
def test_self_attention_with_the_same_dropout_masks(options, is_rewritten):
    def call(layer, x):
        return nn.functional.dropout(layer(x, x, x, **options)[0], 0.3)

    layer = randomized(nn.MultiheadAttention(12, 3, 0.2, batch_first=True))
    assert_same(
        "self_attention",
        layer,
        torch.randn(2, 5, 12, device=DEVICE),
        call,
        is_rewritten=is_rewritten,
    )


def test_other_layers_are_left_alone():
    layers = [
        nn.Conv2d(3, 3, 3, 1),
        nn.Conv2d(8, 8, 3, 2),
        nn.Conv2d(3, 3, 3, 2, groups=3),
        nn.Conv2d(3, 3, 3, (2, 1)),
    ]
    model = nn.Sequential(
        *layers, nn.MaxPool2d(3, 2), nn.MultiheadAttention(4, 2), nn.LazyConv2d(3, 3, 2)
    )
    assert rewrite.candidates(model, rewrite.DEFAULT_REWRITES) == []


def test_a_later_version_of_a_library_with_a_new_step_is_left_alone():
    known_classes = rewrite.named("window_attention").load().KNOWN_CLASSES
    names = known_classes[conditions.full_name(ShiftedWindowAttention)].allowed_names
    forward = ShiftedWindowAttention.forward
    assert conditions.is_unpatched(forward, "torchvision", names)
    assert not conditions.is_unpatched(forward, "torchvision", names.replace("shift_size", ""))


@pytest.mark.parametrize("rows", [32, 6])
def test_float8_matches_torchao(rows):
    float8 = pytest.importorskip("torchao.float8")
    from trainspeed.accelerate.float8 import to_float8

    torch.manual_seed(0)
    plain = randomized(nn.Sequential(nn.Linear(512, 528))).to(DEVICE)
    x = torch.randn(rows, 512, device=DEVICE)
    results = []
    torchao_model = float8.convert_to_float8_training(
        copy.deepcopy(plain), config=float8.Float8LinearConfig(pad_inner_dim=True)
    )
    for model in (to_float8(plain), torchao_model):
        input = x.clone().requires_grad_()
        output = model(input)
        weighted_sum(output).backward()
        results.append({"output": output, "input gradient": input.grad, **gradients(model)})
    assert_results_close(*results, tolerance=1e-6)


def test_float8_leaves_subclasses_and_wins_over_the_vocabulary_in_either_order():
    pytest.importorskip("torchao")
    from trainspeed.accelerate.float8 import to_float8

    class Scaled(nn.Linear):
        pass

    for first, second in ((to_float8, trainspeed.accelerate), (trainspeed.accelerate, to_float8)):
        model = second(first(nn.Sequential(Scaled(512, 512), nn.Linear(512, 8208))))
        assert [rewrite.installed_in(layer) for layer in model] == [None, rewrite.named("float8")]
    with pytest.raises(
        InputError,
        match=r"found no nn\.Linear .* the first such layer has the unsupported class .*Scaled",
    ):
        to_float8(model[:1])


@needs_kernels
@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ("depthwise", "convolution"),
        ("fused_batch_norm", "convolution"),
        ("pooling", "pooling"),
        ("window_attention", "attention"),
        ("fused_loss", "reduction"),
        ("four_bit", "elementwise"),
        ("adapted_activations", "elementwise"),
    ],
)
def test_a_profile_knows_what_kind_our_kernels_are(row, kind):
    from trainspeed.benchmark.worker.torch.profiling import kernel_kind

    source = Path(rewrite.named(row).load().__file__).with_name("kernels.py").read_text()
    launched = re.findall(r"(?:(?<!def )_launch\(\s*|^ +(?=_\w+\[))(\w+)", source, re.MULTILINE)
    assert {kernel_kind(name) for name in launched} == {kind}
