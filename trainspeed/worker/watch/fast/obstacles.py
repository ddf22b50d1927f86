"""Why a model must go without a change, from what it is and from what its first calls showed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainspeed import protocol
from trainspeed.accelerate import compiler, rewrite, torch_private
from trainspeed.worker.torch import precision
from trainspeed.worker.watch import places
from trainspeed.worker.watch.fast import remaining
from trainspeed.worker.watch.fast.model import Model, has_hooks

if TYPE_CHECKING:
    from trainspeed.worker.watch.fast.speeder import Speeder

STEPS_THAT_REPAY_PLANS = 20_000
ALREADY = "the script has it already"
ASKS_FOR_GRADIENTS = "the script asks for gradients by itself, or for second derivatives"
GIVES_CACHE = "the model returns a cache for generating, which would change; with use_cache=False it returns none"
NO_CARD = "it needs an NVIDIA or AMD card"
# Their layers wait for other ranks or devices, or hold only a part of their weights.
SHARDING = ("torch.distributed.", "deepspeed.", "megatron.", "fairscale.")


def _is_compiled(layer: nn.Module) -> bool:
    calls = (vars(layer).get(name) for name in ("forward", torch_private.COMPILED_CALL))
    return type(layer).__name__ == "OptimizedModule" or any(
        hasattr(call, "_torchdynamo_orig_callable") for call in calls
    )


def of_all_changes(model: Model, module: Any) -> str | None:
    layers = list(module.modules())
    if any(map(_is_compiled, layers)):
        return "the script compiles by itself"
    if torch.__version__ < "2.9":
        return "changing a model from outside needs torch 2.9"
    if torch_private.first_missing(["hooks", "transforms", "compiled calls"]) or model.device.type not in (
        "cpu",
        "cuda",
    ):
        return "we do not know it to be safe with this PyTorch and device"
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):
        return "the model is in TorchScript"
    is_shared = any(
        type(layer).__module__.startswith(SHARDING) or isinstance(layer, nn.SyncBatchNorm) for layer in layers
    )
    is_shared |= any(
        len(getattr(layer, "device_ids", None) or ()) > 1 or hasattr(layer, "_hf_hook") for layer in layers
    )
    weights = list(module.parameters())
    if is_shared or any(each.device != model.device or hasattr(each, "ds_id") for each in weights):
        return "the model is spread over several devices or ranks"
    if any(type(each) not in (nn.Parameter, Tensor) for each in weights if each.requires_grad):
        return "the model has weights of a kind that we do not know"
    return "the script has hooks on the model, which would see the difference" if has_hooks(module) else None


def _wants_exact_results() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def _of_less_precision(model: Model, module: Any, speeder: Speeder) -> str | None:
    if model.is_under_autocast or model.device.type in speeder.watcher.settings.autocast:
        return "the script has chosen its precision, with autocast"
    if any(each.dtype != torch.float32 for each in module.parameters() if each.is_floating_point()):
        return "the script has chosen its precision, by its weights' type"
    if model.device.type == "cuda" and not precision.with_tf32_flags(protocol.Setup()).tf32_convolution:
        return "the script has turned TF32 off, and so asks for full precision"
    return None


def _bf16(model: Model, module: Any, speeder: Speeder) -> str | None:
    if speeder.device.half != "bf16":
        return "this device has no fast bf16"
    if model.gives_probabilities:
        return "the model ends in a sigmoid, whose results bf16 would round to 1"
    return _of_less_precision(model, module, speeder) or (GIVES_CACHE if model.gives_cache else None)


def _tf32(model: Model, module: Any, speeder: Speeder) -> str | None:
    if not speeder.device.has_tf32:
        return "this device has no TF32"
    if precision.with_tf32_flags(protocol.Setup()).tf32_matmul:
        return ALREADY
    if "bf16" in speeder.kept and "bf16" not in model.left:
        return "bf16 has taken its place"
    if all(isinstance(layer, nn.modules.conv._ConvNd) for layer in module.modules() if _has_matrix(layer)):
        return "convolutions use it already"
    return _of_less_precision(model, module, speeder)


def _has_matrix(layer: nn.Module) -> bool:
    return any(weight.dim() > 1 for weight in layer.parameters(recurse=False))


def _convolutions(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.dim() in (4, 5)]


def _channels_last(model: Model, module: Any, speeder: Speeder) -> str | None:
    if not (weights := _convolutions(module)):
        return "the model has no convolution of images"
    if not all(weight.is_contiguous() for weight in weights):
        return ALREADY
    return None if model.takes_images else "the model is given no images whose layout could change"


def _cudnn_benchmark(model: Model, module: Any, speeder: Speeder) -> str | None:
    if model.device.type != "cuda" or not _convolutions(module):
        return NO_CARD if _convolutions(module) else "the model has no convolution of images"
    if torch.backends.cudnn.benchmark:
        return ALREADY
    if _wants_exact_results():
        return "the script asks for results that repeat"
    return "the shapes vary, and it would tune again for each" if model.is_dynamic else None


def _attention(model: Model, module: Any, speeder: Speeder) -> str | None:
    """cuDNN's attention is the fastest, but first makes a plan for each shape, which takes as long as a whole step."""
    if not model.is_dynamic:
        return "the shapes do not vary"
    # Only a 16-bit step uses it, so the script's own may not have.
    gets_it = "bf16" in speeder.kept and torch.backends.cuda.cudnn_sdp_enabled() and not _convolutions(module)
    if not (model.has_cudnn_attention or gets_it):
        return "the model does not use cuDNN's attention"
    return "over so many steps, its plans pay" if STEPS_THAT_REPAY_PLANS < remaining.steps() < math.inf else None


def _asks_for_gradients(speeder: Speeder) -> bool:
    """It may begin to do so only later, and an error in a backward pass could not be undone."""
    words = ("create_graph", "autograd.grad", "autograd.functional", "retain_grad")
    return speeder.asks_for_gradients or places.own_code_mentions(*words)


def _compile(model: Model, module: Any, speeder: Speeder) -> str | None:
    if not speeder.device.has_triton:
        return "it needs a card since Volta"
    if _asks_for_gradients(speeder):
        return ASKS_FOR_GRADIENTS
    if model.gives_cache:
        return GIVES_CACHE
    # Compiled whole, the model is one step of the backward pass, for all its results at once.
    if not model.by_block and any(each != passes[0] for passes in model.passes_of_results for each in passes):
        return "the script leaves some of the model's results out of a backward pass"
    return "anomaly detection is on" if torch.is_anomaly_enabled() else None


def _rewrite(model: Model, module: Any, speeder: Speeder) -> str | None:
    if model.device.type != "cuda":
        return NO_CARD
    if _wants_exact_results():
        return "the script asks for results that repeat"
    has_work = rewrite.candidates(module, rewrite.USUAL) or compiler.has_work_for_passes(module)
    return None if has_work else "the model has no layer to rewrite"


def _cuda_graph(model: Model, module: Any, speeder: Speeder) -> str | None:
    if model.device.type != "cuda" or speeder.ranks.count > 1:
        return NO_CARD if speeder.ranks.count == 1 else "it is not safe with several ranks"
    if model.is_dynamic or model.by_block:
        return "the shapes vary" if model.is_dynamic else "the model is compiled by block"
    if speeder.keeps_graphs or places.own_code_mentions("retain_graph"):
        return "the script goes backward through a model twice"
    return _compile(model, module, speeder)


OBSTACLES: dict[str, Callable[[Model, Any, Speeder], str | None]] = {
    "bf16": _bf16,
    "tf32": _tf32,
    "channels_last": _channels_last,
    "cudnn_benchmark": _cudnn_benchmark,
    "attention": _attention,
    "rewrite": _rewrite,
    "compile": _compile,
    "cuda_graph": _cuda_graph,
}


def of(change: str, model: Model, speeder: Speeder) -> str | None:
    if (module := model.module()) is None:
        return "the model is gone"
    if change in ("bf16", "channels_last") and model.passes_of_results and _asks_for_gradients(speeder):
        return ASKS_FOR_GRADIENTS  # It would get copies of the results, from which the others were not made.
    return of_all_changes(model, module) or OBSTACLES[change](model, module, speeder)
