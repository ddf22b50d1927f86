"""Runs the 3x3 max pooling with stride 2 that follows a ResNet's stem with our Triton kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from trainspeed.accelerate import conditions
from trainspeed.accelerate.layers.images import match_memory_format
from trainspeed.accelerate.layers.pooling import kernels

KNOWN_CLASSES = {"torch.nn.modules.pooling.MaxPool2d": conditions.KnownClass()}


def _has_supported_window(layer: Any) -> bool:
    return (
        layer.kernel_size in (3, (3, 3))
        and layer.stride in (2, (2, 2))
        and layer.padding in (1, (1, 1))
    )


def layers(model: nn.Module) -> list[nn.Module]:
    """Returns the max pooling layers with a kernel size of 3, stride 2 and padding 1."""
    pooling_layers = conditions.find_layers_by_class(model, KNOWN_CLASSES)
    return [layer for layer in pooling_layers if _has_supported_window(layer)]


def obstacle(layer: Any) -> str | None:
    """Returns why the kernels cannot compute this layer, or None."""
    if reason := conditions.why_unknown(layer, KNOWN_CLASSES):
        return reason
    is_supported = (
        _has_supported_window(layer)
        and layer.dilation in (1, (1, 1))
        and not layer.ceil_mode
        and not layer.return_indices
    )
    if not is_supported:
        return (
            "has an unsupported kernel size, stride, padding, dilation, ceil_mode or return_indices"
        )
    return None


def accepts(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the input is a batch of images with even sides that requires a gradient."""
    images = conditions.single_argument(args, kwargs)
    if not conditions.are_plain_tensors(images) or images.dim() != 4:
        return False
    if not conditions.can_run_kernels(images):
        return False
    has_even_sides = images.shape[2] % 2 == 0 and images.shape[3] % 2 == 0
    # Only the backward kernel is faster than PyTorch's, so nothing is gained without a gradient.
    return has_even_sides and images.numel() < kernels.MAX_NUMEL and images.requires_grad


def forward(
    layer: Any, original_forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    images = args[0]
    maxima = kernels.pool(images)[0]
    return match_memory_format(maxima, images)
