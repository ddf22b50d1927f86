"""Decide which parts of the tuned path a run uses on a given device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainspeed.errors import InputError
from trainspeed.spec.config import PARALLEL_ONLY, SWITCHES, Config, option
from trainspeed.spec.frameworks import FRAMEWORKS


def obstacle(part: str, config: Config, machine: Mapping[str, Any]) -> str | None:
    """Why a part makes no sense for this case on this device."""
    if part in SWITCHES and part not in (framework := FRAMEWORKS[config.framework]).parts:
        return f"is not available with {framework.title}"
    if part in ("cuda_graph", "cudnn_benchmark") and machine["device_type"] != "cuda":
        return f"needs a CUDA device, and this run is on {machine['device']}"
    if part == "fused_optimizer" and config.mode != "train":
        return "needs --mode train"
    if part == "cuda_graph" and "backend" in machine:
        return "does not capture the communication between ranks"
    if part in ("channels_last", "fused_optimizer", "compile", "rewrite") and config.strategy == "fsdp":
        return "does not go with --strategy fsdp, whose shards run on the plain eager path"
    if part == "rewrite" and not machine.get("rewritable", True):
        return "finds no layer to rewrite in this model"
    return None


def resolve(config: Config, machine: Mapping[str, Any], failed: Mapping[str, str]) -> Config:
    """The config with every part decided. `machine` holds the facts of the device and of the model.

    Parts in `failed` have been tried, and stay off.
    """
    if config.precision == "tf32" and not machine["tf32"]:
        raise InputError(
            f"--precision tf32 needs an NVIDIA GPU of the Ampere generation or later, not {machine['device']}; "
            "use fp32 or bf16."
        )
    framework = FRAMEWORKS[config.framework]
    has_half = machine["half"] in framework.precisions and "precision" not in failed
    tuned = machine["half"] if config.fast and has_half else None
    if config.strategy == "fsdp" and "fp16" in (config.precision, tuned):
        if config.precision == "fp16":
            raise InputError("--strategy fsdp does not go with fp16's loss scaling here; use bf16, or ddp.")
        tuned = None
    parts: dict[str, Any] = {"precision": config.precision or tuned or "stock"}
    for part in SWITCHES:
        asked, reason = getattr(config, part), obstacle(part, config, machine)
        if asked and reason:
            raise InputError(f"{option(part)} {reason}; drop it, or use --fast, which adapts to the device.")
        parts[part] = (config.fast and not reason and part not in failed) if asked is None else asked
    parts["compile"] |= framework.always_compiles
    if config.rewrite is None and not (parts["compile"] and machine["device_type"] == "cuda"):
        parts["rewrite"] = False  # The rewrites are made for a GPU, and only pay once they are compiled.
    if parts["cuda_graph"] and parts["precision"] == "fp16" and config.mode == "train":
        # Only a fused update can be skipped on overflow without asking the device, which a graph cannot.
        if config.fused_optimizer is not False and "fused_optimizer" not in failed:
            parts["fused_optimizer"] = True
        elif config.cuda_graph:
            raise InputError("--cuda-graph in fp16 needs a fused optimizer; use --optimizer sgd, or bf16.")
        else:
            parts["cuda_graph"] = False
    return replace(config, **parts, **_parallel(config, machine))


def _parallel(config: Config, machine: Mapping[str, Any]) -> dict[str, Any]:
    is_team = "backend" in machine
    for name in PARALLEL_ONLY:
        if getattr(config, name) and not is_team:
            raise InputError(f"{option(name)} needs several ranks; add --procs 2, or start the run with torchrun.")
    if config.sync_bn and machine["device_type"] != "cuda":
        raise InputError("--sync-bn needs CUDA devices: PyTorch has no SyncBatchNorm for the CPU.")
    if config.compression == "bf16" and machine["device_type"] != "cuda" and config.strategy != "fsdp":
        raise InputError("--compression bf16 needs NCCL; on the CPU use fp16.")
    return {
        "strategy": (config.strategy or "ddp") if is_team and config.mode == "train" else None,
        "accumulation": None if config.accumulation == 1 else config.accumulation,
        "sync_bn": config.sync_bn or None,
    }


def effective_precision(asked: str | None, facts: Mapping[str, Any]) -> str | None:
    """A variable or a model file can switch TF32 behind our back, as NVIDIA's containers do."""
    settings = facts.get("settings", {})
    if asked not in ("stock", "fp32", "tf32") or not facts.get("tf32") or "tf32_matmul" not in settings:
        return asked
    if facts["variables"].get("NVIDIA_TF32_OVERRIDE") == "0":
        return "fp32"
    return "tf32" if settings["tf32_matmul"] else "stock" if settings["tf32_convolution"] else "fp32"
