"""Evidence that the timed steps trained the model. It is gathered between blocks, never inside one."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.worker.faults import FIRST_STEPS, NotTrained
from trainspeed.worker.torch.model_file import tensors

WATCHED_PER_TENSOR = 4096


def _local(tensor: Tensor) -> Tensor:
    """Under FSDP, this rank's shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def spaced_values(chosen: Iterable[Tensor], per_tensor: int) -> Tensor:
    """Evenly spaced values of every tensor. A whole copy would add to the peak memory."""
    parts = [_local(t.detach()).flatten()[:: t.numel() // per_tensor + 1].to(torch.float32, copy=True) for t in chosen]
    return torch.cat(parts).cpu() if parts else torch.empty(0)


def _watched_weights(model: nn.Module) -> Tensor:
    return spaced_values(model.parameters(), WATCHED_PER_TENSOR)


def check_finite(output: Any) -> None:
    if not all(torch.isfinite(tensor).all() for tensor in tensors(output)):
        raise NotTrained("The model's output is not finite; check the model, or try --precision fp32")


class Proof:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.first_loss: float | None = None
        self.final_loss: float | None = None
        self.losses: list[float] = []  # at the end of each block that updated the weights
        self.trained_share = 0.0
        self.expect_change()

    def expect_change(self) -> None:
        """The weights must move from where they are now."""
        self._before: Tensor | None = _watched_weights(self.model)
        self._steps = 0

    def observe(self, loss: Tensor, steps: int, updated: bool) -> None:
        self.final_loss = loss.item()
        if not math.isfinite(self.final_loss):
            raise NotTrained(f"The loss became {self.final_loss}; try a smaller --lr, or --clip 1")
        if self.first_loss is None:
            self.first_loss = self.final_loss
        if not updated:
            return
        self.losses.append(self.final_loss)
        self._steps += steps
        if not self.trained_share:
            self.trained_share = self._share_with_gradients()
        if self._before is not None and not torch.equal(self._before, _watched_weights(self.model)):
            self._before = None
        if self._steps >= FIRST_STEPS:
            self.require()

    def _share_with_gradients(self) -> float:
        """The share of the parameters that the backward pass reached; 0 if every gradient is zero."""
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        if not any((g.coalesce().values() if g.is_sparse else _local(g)).any() for g in reversed(gradients)):
            return 0.0
        return sum(g.numel() for g in gradients) / sum(p.numel() for p in self.model.parameters())

    def require(self) -> None:
        if not self.trained_share:
            raise NotTrained("Every gradient was zero in the first steps; check the model and its loss")
        if self._before is not None:
            raise NotTrained("The weights did not change in the first steps; check the optimizer and --lr")
