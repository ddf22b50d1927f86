"""Layers that compute the same function from the same parameters, in a form that GPUs run faster.

`rewrite(model)` changes a model in place. Its `state_dict` stays as it was.
"""

from __future__ import annotations

import math
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.utils import _pair

from trainspeed.accelerate import causal, class_token, conditions, windows


def _space_to_depth(images: Tensor, block: int) -> Tensor:
    """Each block x block square becomes one pixel, whose channels come last."""
    count, channels, height, width = images.shape
    squares = images.reshape(count, channels, height // block, block, width // block, block)
    return squares.permute(0, 2, 4, 3, 5, 1).flatten(3)


def _laid_out_like(input: Tensor, output: Tensor) -> Tensor:
    """Our results have their channels last. A model whose images do not may go on to `view` them."""
    return output.contiguous() if input.is_contiguous() else output


class Stem(nn.Conv2d):
    """A strided convolution of three channels leaves tensor cores nearly idle.

    Folding the stride into the channels gives the same sums as a dense convolution of stride 1.
    """

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and layer.in_channels <= 4
            and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            and all(isinstance(p, tuple) and p[0] == p[1] for p in (layer.kernel_size, layer.stride, layer.padding))
            and layer.kernel_size[0] >= layer.stride[0] > 1
        )

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 4:
            return super().forward(input)
        size, stride, padding = self.kernel_size[0], self.stride[0], int(self.padding[0])
        taps = math.ceil(size / stride)
        bottom, right = (
            ((length + 2 * padding - size) // stride + taps) * stride - length - padding for length in input.shape[2:]
        )
        images = _space_to_depth(functional.pad(input, (padding, right, padding, bottom)), stride)
        weight = _space_to_depth(functional.pad(self.weight, (0, taps * stride - size) * 2), stride)
        if taps == 1:
            return _laid_out_like(input, functional.linear(images, weight.flatten(1), self.bias).permute(0, 3, 1, 2))
        images, weight = (functional.pad(t, (0, -t.shape[-1] % 8)) for t in (images, weight))
        output = functional.conv2d(images.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), self.bias)
        return _laid_out_like(input, output)


class Pool(nn.MaxPool2d):
    """The pooling after a ResNet's stem, by the kernels of `pool_kernels`."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
            return False
        shape = [_pair(value) for value in (layer.kernel_size, layer.stride, layer.padding, layer.dilation)]
        return shape == [(3, 3), (2, 2), (1, 1), (1, 1)] and conditions.has_triton()

    def forward(self, input: Tensor) -> Tensor:
        is_even = input.dim() == 4 and input.shape[2] % 2 == input.shape[3] % 2 == 0
        if not (is_even and input.is_cuda and input.requires_grad) or input.dtype == torch.float64:
            return super().forward(input)
        return _laid_out_like(input, torch.ops.trainspeed.pool(input)[0])


class Depthwise(nn.Conv2d):
    """By the kernels of `depthwise_kernels`, as cuDNN's are far slower than the memory allows."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if type(layer) is not nn.Conv2d or not layer.groups == layer.in_channels == layer.out_channels:
            return False
        size = layer.kernel_size[0]
        return (
            size in (3, 5, 7)
            and layer.groups % 8 == 0
            and layer.stride in ((1, 1), (2, 2))
            and (layer.kernel_size, layer.padding) == ((size, size), (size // 2, size // 2))
            and (layer.dilation, layer.padding_mode) == ((1, 1), "zeros")
            and conditions.is_recent()
        )

    def forward(self, input: Tensor) -> Tensor:
        # The kernels' offsets have 32 bits, and reach a little beyond the images.
        fits = input.dim() == 4 and input.shape[1] == self.groups and 0 < input.numel() < 2**30
        if not (fits and conditions.is_autocast_on_ampere(input)) or input.dtype == torch.float64:
            return super().forward(input)
        images, stride = input.to(torch.get_autocast_dtype(input.device.type)), self.stride[0]
        height, width = ((length - 1) // stride + 1 for length in input.shape[2:])
        weights = self.weight[:, 0].permute(1, 2, 0).float().contiguous()
        output = torch.ops.trainspeed.depthwise(images, weights, stride, 1, height, width)
        if self.bias is not None:
            output = output + self.bias.to(output.dtype)[:, None, None]
        return _laid_out_like(input, output)


class SelfAttention(nn.MultiheadAttention):
    """PyTorch's own layer turns its input sequence-first and back, and copies it several times on the way."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.MultiheadAttention
            and layer.batch_first
            and layer.in_proj_weight is not None
            and layer.bias_k is None
            and not layer.add_zero_attn
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:  # type: ignore[override]
        is_plain = options.get("need_weights") is False and all(v is None or v is False for v in options.values())
        if more or not is_plain or query is not key or key is not value or query.dim() != 3:
            return super().forward(query, key, value, *more, **options)
        packed = functional.linear(query, self.in_proj_weight, self.in_proj_bias)
        queries, keys, values = (t.transpose(1, 2) for t in packed.unflatten(2, (3, self.num_heads, -1)).unbind(2))
        dropout = self.dropout if self.training else 0.0
        attended = functional.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
        return self.out_proj(attended.transpose(1, 2).flatten(2)), None


class Vocabulary(nn.Linear):
    """Tensor cores slow down severalfold on an odd width, such as GPT-2's 50,257 words. Only the product is padded."""

    MULTIPLE, FEWEST_WORDS = 64, 8192

    @classmethod
    def suits(cls, layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Linear
            and layer.out_features >= cls.FEWEST_WORDS
            and layer.out_features % cls.MULTIPLE > 0
        )

    def forward(self, input: Tensor) -> Tensor:
        spare = -self.out_features % self.MULTIPLE
        bias = None if self.bias is None else functional.pad(self.bias, (0, spare))
        padded = functional.linear(input, functional.pad(self.weight, (0, 0, 0, spare)), bias)
        return padded[..., : self.out_features].contiguous()


# Each faster class, and the module that registers its operators.
CLASSES: dict[Any, str | None] = {
    Stem: None,
    Pool: "pool_kernels",
    Depthwise: "depthwise_kernels",
    SelfAttention: None,
    Vocabulary: None,
}


def _faster_class(layer: nn.Module) -> type[nn.Module] | None:
    return next((kind for kind in CLASSES if kind.suits(layer)), None)


def _may_suit_a_pass(layer: nn.Module) -> bool:
    """Whether `passes` are likely to find work around it."""
    if isinstance(layer, nn.Conv2d) and not nn.parameter.is_lazy(layer.weight):
        is_likely = layer.bias is None and conditions.widens(layer.weight)
    elif isinstance(layer, nn.Linear):
        is_likely = layer.out_features >= Vocabulary.FEWEST_WORDS
    else:
        is_likely = isinstance(layer, nn.LayerNorm | nn.RMSNorm)
    return is_likely and conditions.is_recent()


def candidates(model: nn.Module) -> list[nn.Module]:
    tests = (_faster_class, windows.replacement, class_token.replacement, causal.suits, _may_suit_a_pass)
    return [layer for layer in model.modules() if any(test(layer) for test in tests)]


def rewrite(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if kind := _faster_class(layer):
            if kernels := CLASSES[kind]:
                import_module(f"trainspeed.accelerate.{kernels}")
            layer.__class__ = kind
        elif forward := windows.replacement(layer):
            import_module("trainspeed.accelerate.window_kernels")
            layer.forward = partial(forward, layer)
        elif forward := class_token.replacement(layer):
            layer.forward = partial(forward, layer)
        elif causal.suits(layer):
            causal.leave_masks_out(layer)
        elif causal.lacks_loss_name(layer):
            causal.name_loss(layer)
    return model


def compiler_options(model: nn.Module) -> dict[str, Any]:
    """Options for `torch.compile` that suit a rewritten model, on the device where it now is."""
    if conditions.is_recent() and any(map(conditions.is_on_ampere, model.parameters())):
        from trainspeed.accelerate import passes

        return passes.options(model)
    # Inductor would otherwise sum a residual block's gradients afresh in each kernel that reads them.
    is_residual = any(type(layer).__name__ in ("Bottleneck", "BasicBlock") for layer in model.modules())
    return {"realize_reads_threshold": 2} if is_residual else {}
