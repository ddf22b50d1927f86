"""The first few updates of a recipe, for comparing it with the eager model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from trainspeed.protocol import FirstLoss, FirstStep, Trace, Trajectory
from trainspeed.worker.torch import rounding
from trainspeed.worker.torch.batches import tensors
from trainspeed.worker.torch.dropout import turn_off_dropout
from trainspeed.worker.torch.evidence import spaced_values
from trainspeed.worker.torch.model_file import ModelFile
from trainspeed.worker.torch.trainer import Trainer

UPDATES = 6  # three before a graph's capture, and three replays
VALUES_PER_TENSOR = 256
# Rounding moves a value by up to half of its last place, which on average is this share of the type's epsilon.
USUAL_ERROR = 0.36
ADAPTERS_START = 0.02
BRANCHES_START = 0.02
# A BatchNorm's results then lie around twice their spread, so that a ReLU cuts only one in forty.
NORMS_GAIN, NORMS_SHIFT = 0.125, 0.25


def fill_empty_matrices(model: nn.Module) -> None:
    """ViT's head starts at zero, so its first loss would be the same whatever came before it."""
    for weight in model.parameters():
        if weight.dim() == 2 and not weight.any():
            weight.detach().copy_((torch.arange(weight.numel()) % 7 - 3).view(weight.shape) / 128)


def _end_of_branch(block: nn.Module) -> nn.Module | None:
    """The last layer before a residual block adds its shortcut, in the blocks of torchvision and timm."""
    kind = type(block).__name__
    if kind.endswith(("Bottleneck", "BasicBlock")):
        return getattr(block, "bn3" if kind.endswith("Bottleneck") else "bn2", None)
    has_shortcut = any(getattr(block, name, False) for name in ("use_res_connect", "has_skip", "apply_residual"))
    if has_shortcut or kind == "ResBottleneckBlock":  # a MobileNet's, an EfficientNet's, an MNASNet's or a RegNet's
        return next((layer for layer in reversed([*block.modules()]) if isinstance(layer, nn.BatchNorm2d)), None)
    return None


def _start_adapters_away_from_zero(model: nn.Module) -> None:
    """From zero, their first updates are lost in rounding the eager model's 16-bit sums, but not in a fused sum."""
    matrices = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight) and weight.dim() > 1]
    if not all(weight.requires_grad for weight in matrices):
        for seed, weight in enumerate(matrices):
            if weight.requires_grad and not weight.any():
                weight.detach().copy_(ADAPTERS_START * rounding.noise(weight, seed))


def make_repeatable(model: nn.Module, trains: bool = True) -> nn.Module:
    """Turns off dropout, and chooses a start from which two runs can agree.

    As usually initialised, a deep network of BatchNorms and ReLUs magnifies rounding errors until its gradients in bf16
    have nothing in common with those in fp32. It does not if it is nearly linear, and its residual branches are small.
    """
    turn_off_dropout(model)
    _start_adapters_away_from_zero(model)
    ends = set(map(_end_of_branch, model.modules()))
    for layer in model.modules():
        if not (isinstance(layer, nn.BatchNorm2d) and layer.affine):
            continue
        if layer in ends:
            nn.init.constant_(layer.weight, BRANCHES_START)
        elif trains and layer.weight.requires_grad:  # With running statistics, small gains would fade the input out.
            nn.init.constant_(layer.weight, NORMS_GAIN)
            nn.init.constant_(layer.bias, NORMS_SHIFT)
    return model


def _values(chosen: Iterable[Tensor]) -> Tensor:
    return spaced_values([tensor for tensor in chosen if tensor.is_floating_point()], VALUES_PER_TENSOR).double()


def trace(file: ModelFile, request: Trace, device: torch.device) -> Trajectory:
    """The request's seed drives whatever randomness remains."""
    file.adjust = partial(make_repeatable, trains=request.plan.workload.trains)
    trainer = Trainer(file, request.plan, device)
    model = trainer.step.model
    weights, statistics = [_values([each]) for each in model.parameters()], _values(model.buffers())
    torch.manual_seed(request.seed)
    with (
        rounding.with_errors(model, torch.float32, USUAL_ERROR)
        if request.rounds_otherwise
        else contextlib.nullcontext()
    ):
        trainer.set_up()
        if not trainer.proof:
            return Trajectory(outputs=_values(tensors(trainer.step.run())).tolist())
        while len(trainer.proof.losses) < UPDATES:
            trainer.block(1)
    return Trajectory(
        trainer.proof.losses,
        weights=[(_values([each]) - start).tolist() for each, start in zip(model.parameters(), weights, strict=True)],
        statistics=(_values(model.buffers()) - statistics).nan_to_num().tolist(),
    )


def first_loss(file: ModelFile, request: FirstLoss, device: torch.device) -> FirstStep:
    """Of the shared weights and batch, without dropout. Outside `train`, the mean size of the output.

    It comes from the very step that would be timed, compiled and captured as the recipe says.
    """
    trainer = Trainer(file, request.plan, device, request.start_file)
    model = trainer.step.model
    turn_off_dropout(model)
    fill_empty_matrices(model)
    # Both sides have the same weights, so this order is the same however their layers are named or listed.
    matrices = sorted((p for p in model.parameters() if p.dim() > 1), key=lambda p: (p.shape, p.flatten()[:4].tolist()))
    torch.manual_seed(request.seed)
    if request.nudge:
        for weight in filter(Tensor.is_floating_point, model.parameters()):
            weight.detach().add_(weight.detach() * (request.nudge * torch.randn(weight.shape)).to(weight))
    start = [tensor.detach().to("cpu", copy=True) for tensor in (*model.parameters(), *model.buffers())]
    if trainer.set_up():  # Its steps have moved the weights.
        with torch.inference_mode():
            for tensor, values in zip((*model.parameters(), *model.buffers()), start, strict=True):
                tensor.copy_(values)
    torch.manual_seed(request.seed)
    result = trainer.step.run()
    if not request.plan.workload.trains:
        output = tensors(result)[0].float()
        return FirstStep(float(output.abs().mean()), _values([output]).tolist())
    gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
    values = _values(gradient for gradient in gradients if not gradient.is_sparse)
    direction = values / values.norm()  # Clipping and loss scaling change only the length.
    reached = sum(gradient.numel() for gradient in gradients) or None
    return FirstStep(float(result), direction.tolist() if direction.isfinite().all() else [], reached)
