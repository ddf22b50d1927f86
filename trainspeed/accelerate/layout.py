"""Images as our kernels take them: shaped [count, channels, height, width], with the channels last in memory.

An operator must keep that shape. Inductor takes any tensor of four dimensions for such images, and would copy another.
"""

from __future__ import annotations

import torch
from torch import Tensor


def new_images(like: Tensor, channels: int, height: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    shape = (like.shape[0], channels, height, width)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def dense(tensor: Tensor) -> Tensor:
    """Without gaps, and with an image's channels last."""
    return tensor.contiguous(memory_format=torch.channels_last if tensor.dim() == 4 else torch.contiguous_format)
