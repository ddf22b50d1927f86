"""Runs an optimizer's update in its fused form. Between updates, its settings and state are the script's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def _can_fuse(weight: Any) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and weight.device.type in ("cuda", "cpu")
    if not is_plain or (gradient := weight.grad) is None:
        return is_plain
    axes = (axis for axis in range(weight.dim()) if weight.shape[axis] > 1)
    return not gradient.is_sparse and all(gradient.stride(axis) == weight.stride(axis) for axis in axes)


def obstacle(optimizer: Any) -> str | None:
    groups = optimizer.param_groups
    if all(group.get("fused") for group in groups):
        return "the script has it already"
    if type(optimizer) not in KNOWN:
        return f"PyTorch has no fused form of {type(optimizer).__name__} that we know"
    if any(group.get(name) is not None for group in groups for name in ("fused", "foreach")):
        return "the script has chosen its optimizer's form"
    if any(group.get("capturable") or group["differentiable"] or isinstance(group["lr"], Tensor) for group in groups):
        return "its optimizer has settings that we do not know to be safe"
    if not all(_can_fuse(weight) for group in groups for weight in group["params"]):
        return "it has weights or gradients that are not dense"
    return None


class Fusing:
    """For one optimizer, which it does not keep alive. The fused form counts its steps on the weights' device."""

    def __init__(self) -> None:
        # By a weight's id: the script's count, that count's version, and our copy of it.
        self._counts: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._groups: list[dict[str, Any]] = []
        self._lent: list[tuple[Tensor, dict[str, Any], Tensor]] = []

    def before_update(self, optimizer: Any, has_closure: bool = False) -> None:
        self.restore()  # in case the last update raised
        for group in optimizer.param_groups:
            weights = [weight for weight in group["params"] if weight.requires_grad or weight.grad is not None]
            states = [optimizer.state.get(weight) for weight in weights]
            # A weight's first update makes its state, in the script's own form.
            needs_state = type(optimizer) is not torch.optim.SGD or group["momentum"]
            is_new = (not state and weight.grad is not None for weight, state in zip(weights, states, strict=True))
            if needs_state and (
                not all(states) if has_closure else any(is_new)
            ):  # A closure makes the gradients later.
                continue
            if group["fused"] is not None or any(
                weight.grad is not None and weight.grad.is_sparse for weight in weights
            ):
                continue
            group["fused"] = True
            self._groups.append(group)
            for weight, state in zip(weights, states, strict=True):
                if state and "step" in state and not weight.is_cpu:
                    self._lend(weight, state)

    def _lend(self, weight: Tensor, state: dict[str, Any]) -> None:
        own, known = state["step"], self._counts.get(id(weight))
        if not known or known[0] is not own or known[1] != own._version:
            known = self._counts[id(weight)] = own, own._version, own.to(weight.device, torch.float32)
        self._lent.append((weight, state, own))
        state["step"] = known[2]

    def after_update(self) -> None:
        if updated := [(weight, own) for weight, _, own in self._lent if weight.grad is not None]:
            torch._foreach_add_([own for _, own in updated], torch.tensor(1.0, device="cpu"), alpha=1.0)
            for weight, own in updated:
                self._counts[id(weight)] = own, own._version, self._counts[id(weight)][2]
        self.restore()

    def restore(self) -> None:
        for group in self._groups:
            group["fused"] = None
        for _, state, own in self._lent:
            state["step"] = own
        self._groups, self._lent = [], []
