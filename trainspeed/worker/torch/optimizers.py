"""The optimizer of a run: the one asked for, or the model file's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from trainspeed.spec.config import DEFAULT_LR, SGD_OPTIONS
from trainspeed.spec.plan import Plan
from trainspeed.worker.faults import NotTrained, PartFailed
from trainspeed.worker.torch.model_file import ModelFile


def make_optimizer(file: ModelFile, model: nn.Module, plan: Plan) -> Optimizer:
    named, fused = plan.workload.optimizer, plan.recipe.has("fused_optimizer")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise NotTrained("The model has no trainable parameters; use --mode forward or infer")
    if file.make_optimizer and not named:
        if fused:
            raise PartFailed("fused_optimizer", "the model file makes its own optimizer")
        optimizer = file.make_optimizer(parameters)
    else:
        optimizer = _standard(parameters, named or file.default_optimizer, fused)
    own_lr = None if named else file.default_lr
    for group in optimizer.param_groups:
        if lr := plan.workload.lr or own_lr:
            group["lr"] = lr
        if plan.recipe.has("cuda_graph") and "capturable" in group:
            group["capturable"] = True
    return optimizer


def _standard(parameters: list[nn.Parameter], name: str, fused: bool) -> Optimizer:
    # `fused=False` would also turn off PyTorch's default multi-tensor update.
    options: dict[str, Any] = {"lr": DEFAULT_LR[name], "fused": fused or None}
    if name != "sgd":
        return (AdamW if name == "adamw" else Adam)(parameters, **options)
    optimizer = SGD(parameters, **(SGD_OPTIONS | options))
    if fused:
        # Fused SGD leaves its momentum uninitialised if loss scaling skips the first update.
        # Starting from zero gives the same first step.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
