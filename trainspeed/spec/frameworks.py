"""What each framework can do. Whatever it cannot is refused by name, never swapped for something else."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from trainspeed.errors import InputError
from trainspeed.spec.config import PRECISIONS, SWITCHES, Config, option
from trainspeed.spec.registry import ModelRef

TORCHVISION_FILES = ("classifier.py", "auxiliary_heads.py", "vit.py", "maxvit.py")
_PYTORCH_ONLY = ("accumulation", "compression", "sync_bn", "profile")


@dataclass(frozen=True)
class Framework:
    title: str
    install: str
    precisions: tuple[str, ...] = PRECISIONS
    parts: tuple[str, ...] = SWITCHES
    # Config fields that must be left alone.
    lacks: tuple[str, ...] = ()
    models: str = "all models"
    runs: Callable[[ModelRef], bool] = lambda model: True
    has_ranks: bool = True
    has_loader: bool = True
    always_compiles: bool = False


def _is_resnet(model: ModelRef) -> bool:
    return not model.content_hash and model.name.startswith(("ResNet", "ResNeXt", "WideResNet", "ResNeSt"))


def _is_torchvisions(model: ModelRef) -> bool:
    return not model.content_hash and os.path.basename(model.file) in TORCHVISION_FILES


FRAMEWORKS = {
    "torch": Framework("PyTorch", "pip install torch torchvision"),
    "oneflow": Framework(
        "OneFlow",
        "in a Python 3.10 environment, pip install oneflow==0.9.0 flowvision==0.2.1 numpy==1.26.4 "
        "nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11==11.10.3.66, and name its interpreter with --python",
        precisions=("stock", "fp32"),
        parts=("compile",),
        lacks=_PYTORCH_ONLY,
        models="the registry's ResNets, ResNeXts, WideResNets and ResNeSts",
        runs=_is_resnet,
    ),
    "jax": Framework(
        "JAX",
        "in a new environment, pip install torch==2.11.0 torchvision==0.26.0 torchax==0.0.13 jax "
        "('jax[cuda13]' for a GPU), and name its interpreter with --python",
        precisions=("stock", "fp32", "tf32", "bf16"),
        parts=("compile",),
        lacks=_PYTORCH_ONLY,
        models="the registry's torchvision models",
        runs=_is_torchvisions,
        has_ranks=False,
        has_loader=False,
        always_compiles=True,
    ),
}


def _refusal(what: str, framework: Framework, remedy: str = "drop it") -> InputError:
    return InputError(f"{what} is not available with {framework.title}; {remedy}, or use --framework torch.")


def check(config: Config, model: ModelRef) -> None:
    framework = FRAMEWORKS[config.framework]
    if not framework.runs(model):
        raise _refusal(model.name, framework, f"take one of {framework.models}")
    if config.precision and config.precision not in framework.precisions:
        raise _refusal(f"--precision {config.precision}", framework, f"take one of {', '.join(framework.precisions)}")
    for name in (*framework.lacks, *(part for part in SWITCHES if part not in framework.parts)):
        if getattr(config, name) and (name, getattr(config, name)) != ("accumulation", 1):
            raise _refusal(option(name), framework)
    if framework.always_compiles and config.compile is False:
        raise _refusal("--no-compile", framework)
    if (config.procs or 1) > 1 and not framework.has_ranks:
        raise _refusal("--procs", framework)
    if config.framework != "torch" and config.strategy == "fsdp":
        raise _refusal("--strategy fsdp", framework)
    if config.framework != "torch" and config.device.startswith(("mps", "xpu")):
        raise _refusal(f"--device {config.device}", framework, "take cpu or cuda")


def check_loader(config: Config) -> None:
    if not (framework := FRAMEWORKS[config.framework]).has_loader:
        raise InputError(f"{framework.title} has no data loader to time; use --framework torch or oneflow.")
