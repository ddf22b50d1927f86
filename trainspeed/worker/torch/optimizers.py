"""The optimizer of a run: the one asked for, or the model file's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from trainspeed.spec.config import DEFAULT_LR, SGD_OPTIONS, Config
from trainspeed.worker.faults import NotTrained, PartFailed
from trainspeed.worker.torch.model_file import Workload


def make_optimizer(workload: Workload, model: nn.Module, config: Config) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise NotTrained("The model has no trainable parameters; use --mode forward or infer")
    if workload.make_optimizer and not config.optimizer:
        if config.fused_optimizer:
            raise PartFailed("fused_optimizer", "the model file makes its own optimizer")
        optimizer = workload.make_optimizer(parameters)
    else:
        optimizer = _standard(parameters, config.optimizer or workload.default_optimizer, config)
    own_lr = None if config.optimizer else workload.default_lr
    for group in optimizer.param_groups:
        if lr := config.lr or own_lr:
            group["lr"] = lr
        if config.cuda_graph and "capturable" in group:
            group["capturable"] = True
    return optimizer


def _standard(parameters: list[nn.Parameter], name: str, config: Config) -> Optimizer:
    # `fused=False` would also turn off PyTorch's default multi-tensor update.
    options: dict[str, Any] = {"lr": DEFAULT_LR[name], "fused": config.fused_optimizer or None}
    if name != "sgd":
        return (AdamW if name == "adamw" else Adam)(parameters, **options)
    optimizer = SGD(parameters, **(SGD_OPTIONS | options))
    if config.fused_optimizer:
        # Fused SGD leaves its momentum uninitialised if loss scaling skips the first update.
        # Starting from zero gives the same first step.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
