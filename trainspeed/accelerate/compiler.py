"""Builds the `torch.compile` options that run our passes on the compiler's graphs.

Some rewrites must be compiler passes. Only the graph shows that an operation's result has a single
user, and only the graph contains the loss, which is usually computed outside the model.
"""

from __future__ import annotations

import hashlib
import warnings
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from trainspeed.accelerate import operators, rewrite, torch_private
from trainspeed.accelerate.rewrite import Rewrite
from trainspeed.gpus.worker.cuda_support import cuda_support

# A linear layer with at least this many outputs is taken to be a language model's head.
MIN_VOCAB_SIZE = 8192
RESNET_BLOCK_NAMES = ("Bottleneck", "BasicBlock")


class Stage:
    """An Inductor custom pass that runs all our passes for one stage of compilation."""

    def __init__(self, passes: list[Rewrite]) -> None:
        self.passes = passes

    def __call__(self, graph: Graph) -> None:
        from trainspeed.accelerate.passes import nodes

        is_before_autograd = self.passes[0].stage == torch_private.BEFORE_AUTOGRAD
        if is_before_autograd and not nodes.uses_only_plain_autograd(graph):
            return
        for graph_pass in self.passes:
            try:
                graph_pass.load().apply(graph)
            except Exception as error:
                # The graph is still correct, because a pass rewires nodes only as its last step.
                message = (
                    f"trainspeed skipped its compiler pass '{graph_pass.label}', which raised"
                    f" {error!r}. Compilation continues without it."
                )
                warnings.warn(message, stacklevel=1)

    def uuid(self) -> bytes:
        """Returns a key for Inductor's cache, which changes with the passes and their code."""
        names = " ".join(graph_pass.name for graph_pass in self.passes)
        return hashlib.sha256((operators.source_hash() + names).encode()).digest()


def why_no_passes(model: nn.Module) -> str | None:
    """Returns why no compiler pass can run on this model, or None if passes can run."""
    if missing := torch_private.first_failed_check(["passes"]):
        return f"this PyTorch version lacks the expected internal API for {missing}"
    if requirement := unmet_kernel_requirement(model):
        return f"they need {requirement}"
    return None


def unmet_kernel_requirement(model: nn.Module) -> str | None:
    """Returns the first thing that our GPU kernels need and this model lacks, or None."""
    from trainspeed.accelerate import conditions

    weights = list(model.parameters())
    if any(conditions.can_run_kernels(weight) for weight in weights):
        return None
    gpu = "an NVIDIA GPU (Ampere or newer)"
    if not weights:
        return f"weights on {gpu}, but the model has no weights"
    device = next((weight.device for weight in weights if weight.is_cuda), weights[0].device)
    if device.type == "cpu":
        return f"{gpu}, but the model is on the CPU"
    if device.type != "cuda":
        return f"{gpu}, but the model is on the device '{device.type}'"
    if not cuda_support(device.index).runs_our_kernels:
        return f"{gpu}, but the model is on {torch.cuda.get_device_name(device)}"
    if torch.__version__ < "2.11":
        return f"PyTorch 2.11 or later, but this is {torch.__version__}"
    return "Triton, which is not installed or cannot find a C compiler and Python.h"


def passes_for(model: nn.Module) -> list[Rewrite]:
    """Returns the passes that are available and that suit this model."""
    if why_no_passes(model):
        return []
    available = [graph_pass for graph_pass in rewrite.PASSES if graph_pass.load()]
    return [graph_pass for graph_pass in available if _suits(graph_pass, model)]


def _suits(graph_pass: Rewrite, model: nn.Module) -> bool:
    implementation = graph_pass.load()
    return not hasattr(implementation, "suits") or implementation.suits(model)


def _options_without_passes(model: nn.Module) -> dict[str, Any]:
    """Returns the Inductor options to use where our passes cannot run."""
    is_resnet = any(type(layer).__name__ in RESNET_BLOCK_NAMES for layer in model.modules())
    if is_resnet and not torch_private.first_failed_check(["limit on reads"]):
        # By default, Inductor sums a residual block's gradients again in every kernel that reads
        # the sum. A lower threshold makes it store the sum instead.
        return {torch_private.READS_THRESHOLD: 2}
    return {}


def options(model: nn.Module) -> dict[str, Any]:
    """Returns the options for `torch.compile`, for the device that the model is currently on."""
    passes = passes_for(model)
    if not passes:
        return _options_without_passes(model)
    # This makes `Stage` a virtual subclass of Inductor's abstract class for custom passes.
    torch_private.custom_pass_class().register(Stage)
    passes_by_stage: dict[str, list[Rewrite]] = {}
    for graph_pass in passes:
        passes_by_stage.setdefault(str(graph_pass.stage), []).append(graph_pass)
    inductor_options = {stage: Stage(group) for stage, group in passes_by_stage.items()}
    for graph_pass in passes:
        if hasattr(graph_pass.load(), "options"):
            inductor_options |= graph_pass.load().options(model)
    return inductor_options


def has_work_for_passes(model: nn.Module) -> bool:
    """Returns whether the passes are likely to find something to change in this model.

    They are if it has a LayerNorm or RMSNorm (as a transformer does), a language model's head, or
    a widening 1x1 convolution.
    """
    fused_batch_norm = rewrite.REWRITES["fused_batch_norm"].load()
    # The passes need torch 2.11 and Triton. Without Triton, `fused_batch_norm` fails to load.
    if fused_batch_norm is None or torch.__version__ < "2.11":
        return False
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
            return True
        if isinstance(layer, nn.Linear) and layer.out_features >= MIN_VOCAB_SIZE:
            return True
        if (
            isinstance(layer, nn.Conv2d)
            and layer.bias is None
            and not nn.parameter.is_lazy(layer.weight)
            and fused_batch_norm.is_widening_weight(layer.weight)
        ):
            return True
    return False
