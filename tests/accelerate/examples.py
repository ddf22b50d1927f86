"""Tiny models on which each rewrite acts. Every model takes one tensor and returns one tensor."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models.maxvit import RelativePositionalMultiHeadAttention
from torchvision.models.resnet import Bottleneck
from torchvision.models.swin_transformer import ShiftedWindowAttention

from trainspeed.zoo import gpt2, llama


class Example(NamedTuple):
    """A model, the shape of its input, and how to run it."""

    name: str
    build: Callable
    shape: tuple
    # An example that needs our kernels or passes runs under autocast on a GPU.
    needs_kernels: bool = False
    is_compiled: bool = False
    # If this is set, the example runs under autocast on the CPU too.
    needs_autocast: bool = False
    # These are the names of the opt-in rewrites to install.
    opt_in_rewrites: tuple = ()
    tolerance: float = 1e-4
    is_dynamic: bool = False


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 3, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


class MaskedAttention(nn.Module):
    """Runs attention with a padding mask, and then causal attention without a mask."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 48)

    def forward(self, x):
        positions = torch.arange(x.shape[1], device=x.device)
        is_causal = positions <= positions[:, None]
        lengths = 3 + torch.arange(len(x), device=x.device)[:, None, None, None]
        mask = is_causal & (positions < lengths)
        for options in ({"attn_mask": mask, "scale": 0.3}, {"is_causal": True}):
            heads = self.layer(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(*heads.unbind(), **options)
            x = attended.transpose(1, 2).flatten(2)
        return x


class StatefulBlock(nn.Module):
    """A block with state of several kinds."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8, bias=False)
        self.norm = nn.BatchNorm1d(8)
        self.dropout = nn.Dropout(0.2)
        self.register_buffer("level", torch.ones(8))

    def forward(self, x):
        hidden = self.dropout(self.norm(self.layer(x))).tanh() * self.level.clone()
        if self.training:
            self.level.mul_(0.5)
        return x + hidden


class Decoder(nn.Module):
    """Wraps a causal language model from transformers, and returns its loss."""

    def __init__(self, kind, **settings):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {
            "vocab_size": 40,
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
        }
        config = transformers.AutoConfig.for_model(
            kind, **sizes | {"bos_token_id": 1, "eos_token_id": 1} | settings
        )
        self.decoder = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, x):
        labels = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2]) % 40
        return self.decoder(inputs_embeds=x, labels=labels, use_cache=False).loss


class TiedLanguageModel(nn.Module):
    """A language model with a tied embedding.

    The input is added to the embeddings of fixed tokens, so that it gets a gradient too.
    """

    def __init__(self):
        super().__init__()
        self.shape = llama.Shape(1, 32, 64, 2, 1, True, 1)
        self.words = nn.Embedding(48, 32)
        self.head = nn.Linear(32, 48)
        self.rotary = llama.Block(self.shape)
        self.biased = gpt2.Block(32, 2)
        self.head.weight = self.words.weight

    def forward(self, x):
        tokens = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2]) ** 2 % 48
        angles = llama.rotation_angles(self.shape, x.shape[1], x.device)
        hidden = self.biased(self.rotary(self.words(tokens) + x, angles.cos(), angles.sin()))
        return self.head(hidden)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 100)

    def forward(self, x):
        targets = torch.arange(x.shape[0] * x.shape[1], device=x.device) ** 2 % 100
        return functional.cross_entropy(
            self.head(x).flatten(0, 1).to(x.dtype), targets, ignore_index=4
        )


class ChannelsLastInput(nn.Sequential):
    """Takes NHWC images, so that its layers get channels-last inputs."""

    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


def adapted(layer):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=["first", "second", "last"], init_lora_weights=False
    )
    return peft.inject_adapter_in_model(config, layer)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 32)
        self.second = nn.Linear(16, 32, bias=False)
        self.last = nn.Linear(32, 16)

    def forward(self, x):
        return self.last(self.first(x).tanh() * self.second(x))


def two_adapted_blocks():
    return nn.Sequential(adapted(Gated()), adapted(Gated()))


def four_bit_model(double_quant=True):
    pytest.importorskip("triton")
    bitsandbytes = pytest.importorskip("bitsandbytes")
    packing = {"quant_type": "nf4", "compress_statistics": double_quant}
    layer = bitsandbytes.nn.Linear4bit(64, 128, compute_dtype=torch.float32, **packing).to("cpu")
    # The library's inference kernel for such a CPU crashes under torch.func.
    layer.support_avx512bf16_for_cpu = False
    return nn.Sequential(layer, nn.Tanh(), nn.Linear(128, 3))


class LowRankAttention(nn.Module):
    """A narrow matmul and attention, whose results are much smaller than the weights."""

    def __init__(self, is_causal):
        super().__init__()
        self.down = nn.Linear(64, 2, bias=False)
        self.up = nn.Linear(2, 64)
        self.heads = nn.Linear(64, 192)
        self.is_causal = is_causal

    def forward(self, x):
        qkv = self.heads(x + self.up(self.down(x)))
        heads = qkv.unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            *heads.unbind(), is_causal=self.is_causal
        )
        return attended.transpose(1, 2).flatten(2)


def low_rank_blocks(is_causal=False):
    return nn.Sequential(LowRankAttention(is_causal), LowRankAttention(is_causal))


class CustomMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T.to(gradient.dtype), x.T.to(gradient.dtype) @ gradient


class WithFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.LayerNorm(8)
        self.weight = nn.Parameter(torch.eye(8))

    def forward(self, x):
        return x + CustomMatmul.apply(self.before(x), self.weight).sin()


def with_functions():
    return nn.Sequential(WithFunction(), WithFunction())


def timm_swin_block():
    swin = pytest.importorskip("timm.models.swin_transformer")
    return swin.SwinTransformerBlock(16, (4, 4), 1, window_size=2, shift_size=1, mlp_ratio=1)


def bottleneck():
    shortcut = nn.Sequential(nn.Conv2d(64, 256, 1, bias=False), nn.BatchNorm2d(256, momentum=0.3))
    return ChannelsLastInput(Bottleneck(64, 64, downsample=shortcut))


def separable():
    return ChannelsLastInput(
        nn.Conv2d(6, 6, 3, groups=6, bias=False),
        nn.Conv2d(6, 16, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(True),
    )


def gelu_mlp():
    return nn.Sequential(nn.Linear(16, 72), nn.GELU(), nn.Linear(72, 16))


def wide_mlp():
    pytest.importorskip("torchao")
    return nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512, bias=False))


COMPILED = {"needs_kernels": True, "is_compiled": True}
IN_FP8 = {"opt_in_rewrites": ("float8",), "tolerance": 0.15}
LANGUAGE = [Example("language", TiedLanguageModel, (2, 32, 32), **COMPILED, needs_autocast=True)]
SEPARABLE = [Example("separable", separable, (4, 8, 8, 6), **COMPILED)]
ADAPTED = [Example("adapters", lambda: adapted(Gated()), (2, 3, 16), **COMPILED)]
EXAMPLES = {
    "checkpointing": [
        Example(
            "blocks",
            lambda: nn.Sequential(StatefulBlock(), StatefulBlock()),
            (4, 8),
            opt_in_rewrites=("checkpointing",),
        )
    ],
    "float8": [Example("float8", wide_mlp, (2, 3, 512), **IN_FP8)],
    "stem": [Example("stem", lambda: nn.Sequential(nn.Conv2d(3, 5, 3, 2, 1)), (2, 3, 7, 8))],
    "pooling": [
        Example(
            "pooling",
            lambda: nn.Sequential(nn.Conv2d(2, 3, 1), nn.MaxPool2d(3, 2, 1)),
            (2, 2, 4, 4),
            needs_kernels=True,
        )
    ],
    "depthwise": [
        Example(
            "depthwise",
            lambda: nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=8)),
            (2, 8, 3, 4),
            needs_kernels=True,
        )
    ],
    "groups": [
        Example(
            "groups",
            lambda: nn.Sequential(nn.Conv2d(96, 96, 3, 2, 1, groups=4)),
            (2, 96, 3, 4),
            needs_kernels=True,
        )
    ],
    "self_attention": [Example("attention", SelfAttention, (2, 5, 12))],
    "window_attention": [
        Example(
            "torchvision's swin",
            lambda: nn.Sequential(ShiftedWindowAttention(16, [2, 2], [1, 1], 1)),
            (2, 2, 4, 16),
            needs_kernels=True,
        ),
        Example(
            "maxvit",
            lambda: nn.Sequential(RelativePositionalMultiHeadAttention(32, 16, 4)),
            (2, 2, 4, 32),
            needs_kernels=True,
        ),
        Example("timm's swin", timm_swin_block, (1, 4, 4, 16), needs_kernels=True),
    ],
    "four_bit": [
        Example("4 bits", four_bit_model, (2, 3, 64)),
        Example("4 bits with plain scales", lambda: four_bit_model(double_quant=False), (2, 3, 64)),
    ],
    "vocabulary": [Example("vocabulary", lambda: nn.Sequential(nn.Linear(4, 8193)), (2, 3, 4))],
    "default_loss": [Example("gpt2", lambda: Decoder("gpt2", n_positions=8), (2, 5, 32))],
    "causal_attention": [
        Example(
            "llama",
            lambda: Decoder("llama", intermediate_size=32, num_key_value_heads=2),
            (2, 8, 32),
            **COMPILED,
        )
    ],
    "attention_lengths": [
        Example("uneven attention", MaskedAttention, (3, 7, 16), **COMPILED, is_dynamic=True)
    ],
    "fused_loss": [Example("classifier", Classifier, (2, 3, 16), **COMPILED)],
    "fused_gelu": [Example("mlp", gelu_mlp, (2, 12, 16), **COMPILED)],
    "fused_batch_norm": [Example("bottleneck", bottleneck, (3, 4, 4, 64), **COMPILED)],
    "relu_gradient": SEPARABLE,
    "adapters": ADAPTED,
    "recomputed_functions": [
        Example("functions", with_functions, (3, 8), **COMPILED, opt_in_rewrites=("checkpointing",))
    ],
    "summed_products": ADAPTED,
    "kept_results": [
        Example(
            "checkpoints",
            low_rank_blocks,
            (2, 3, 64),
            **COMPILED,
            opt_in_rewrites=("checkpointing",),
        )
    ],
    "tied_embedding": LANGUAGE,
    "fp32_gradients": LANGUAGE,
    "stored_results": [
        *SEPARABLE,
        Example(
            "compiled float8", wide_mlp, (2, 8, 512), **COMPILED, needs_autocast=True, **IN_FP8
        ),
    ],
    "adapted_activations": [
        Example(
            "gated checkpoints",
            two_adapted_blocks,
            (4, 9, 16),
            **COMPILED,
            opt_in_rewrites=("checkpointing",),
        )
    ],
    "kernel_names": SEPARABLE,
}
