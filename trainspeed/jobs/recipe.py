"""Decide which parts of the tuned path a run uses on a given device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainspeed.config import SWITCHES, Config, option
from trainspeed.errors import InputError


def obstacle(part: str, config: Config, machine: Mapping[str, Any]) -> str | None:
    """Why a part makes no sense for this case on this device."""
    if part in ("cuda_graph", "cudnn_benchmark") and machine["device_type"] != "cuda":
        return f"needs a CUDA device, and this run is on {machine['device']}"
    if part == "fused_optimizer" and config.mode != "train":
        return "needs --mode train"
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
    tuned = machine["half"] if config.fast and "precision" not in failed else None
    parts: dict[str, Any] = {"precision": config.precision or tuned or "stock"}
    for part in SWITCHES:
        asked, reason = getattr(config, part), obstacle(part, config, machine)
        if asked and reason:
            raise InputError(f"{option(part)} {reason}; drop it, or use --fast, which adapts to the device.")
        parts[part] = (config.fast and not reason and part not in failed) if asked is None else asked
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
    return replace(config, **parts)
