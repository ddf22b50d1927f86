"""A compiled block works on copies of its buffers.

The compiler's second pass reads the graph's inputs again, and by then a buffer has its new values.
"""

import torch
from torch import Tensor, nn

from trainspeed.accelerate.checkpointing.snapshot import may_be_state


@torch.library.custom_op("trainspeed::copy", mutates_args=())
def copy(tensor: Tensor) -> Tensor:
    """The compiler would leave out a `clone`."""
    return tensor.clone()


copy.register_fake(torch.empty_like)


def lend_copies(block: nn.Module) -> list[tuple[nn.Module, str, Tensor, Tensor]]:
    lent = []
    for layer in block.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if may_be_state(buffer) and buffer.is_contiguous():
                lent.append((layer, name, buffer, torch.ops.trainspeed.copy(buffer)))
                setattr(layer, name, lent[-1][3])
    return lent


def take_back(lent: list[tuple[nn.Module, str, Tensor, Tensor]]) -> None:
    for layer, name, buffer, its_copy in lent:
        if getattr(layer, name) is its_copy:  # The block may have put another in its place.
            setattr(layer, name, buffer.copy_(its_copy.detach()))
