"""Runs depthwise convolutions with our Triton kernels.

cuDNN's kernels for them are far slower than the memory bandwidth allows.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from trainspeed.accelerate import conditions
from trainspeed.accelerate.layers.depthwise import kernels
from trainspeed.accelerate.layers.images import match_memory_format


def layers(model: nn.Module) -> list[nn.Module]:
    """Returns the convolutions that have one group per channel."""
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    return [
        layer
        for layer in convolutions
        if layer.groups > 1 and layer.groups == layer.in_channels == layer.out_channels
    ]


def obstacle(layer: Any) -> str | None:
    """Returns why the kernels cannot compute this convolution, or None."""
    if reason := conditions.why_unknown(layer, conditions.KNOWN_CONV2D):
        return reason
    if layer.kernel_size not in ((3, 3), (5, 5), (7, 7)) or layer.stride not in ((1, 1), (2, 2)):
        return "does not have a kernel size of 3, 5 or 7 and a stride of 1 or 2"
    half = layer.kernel_size[0] // 2
    if layer.padding != (half, half) or layer.padding_mode != "zeros" or layer.dilation != (1, 1):
        return "is dilated, or is not zero-padded by half its kernel size"
    if layer.groups % 8 != 0:
        return "has a number of channels that is not a multiple of 8"
    return None


def accepts(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the input is a batch of images, under autocast on a supported GPU."""
    images = conditions.single_argument(args, kwargs)
    if not conditions.are_plain_tensors(images, layer.weight, layer.bias):
        return False
    if not conditions.kernel_autocast_dtype(images):
        return False
    return (
        layer.weight.shape == (layer.groups, 1, *layer.kernel_size)
        and images.dim() == 4
        and images.shape[1] == layer.groups
        and images.numel() < kernels.MAX_NUMEL
    )


def forward(
    layer: Any, original_forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    input = args[0]
    stride = layer.stride[0]
    # The operator also computes input gradients, for which it upsamples. A forward pass does not.
    upsample = 1
    out_height, out_width = ((side - 1) // stride + 1 for side in input.shape[2:])
    images = input.to(conditions.kernel_autocast_dtype(input))
    # The kernel takes its weights as [kernel height, kernel width, channels] in fp32.
    weights = layer.weight[:, 0].permute(1, 2, 0).float().contiguous()
    output = kernels.depthwise(images, weights, stride, upsample, out_height, out_width)
    if layer.bias is not None:
        output = output + layer.bias.to(output.dtype)[:, None, None]
    return match_memory_format(output, input, layer.weight)
