"""What a rewrite checks before it takes a layer's place."""

from __future__ import annotations

from importlib.util import find_spec

import torch
from torch import Tensor, nn


def has_triton() -> bool:
    return find_spec("triton") is not None


def is_recent() -> bool:
    """The depthwise kernels and the compiler's passes have been tried from this PyTorch on."""
    return has_triton() and torch.__version__ >= "2.11"


def widens(weight: Tensor) -> bool:
    """A 1 x 1 convolution with at least three times as many outputs as inputs, both in multiples of 64."""
    outputs, inputs, *size = weight.shape
    return size == [1, 1] and outputs >= 3 * inputs and outputs % 64 == inputs % 64 == 0


def is_on_ampere(tensor: Tensor) -> bool:
    """Or on a later NVIDIA card."""
    return bool(tensor.is_cuda and torch.version.cuda) and torch.cuda.get_device_capability(tensor.device)[0] >= 8


def is_autocast_on_ampere(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled() and is_on_ampere(tensor)


def origin(layer: nn.Module) -> str:
    """The full name of the class that wrote this layer's forward pass."""
    forward = type(layer).forward
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}".removesuffix(".forward")
