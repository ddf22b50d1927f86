"""The requests that a JAX worker answers. PyTorch builds and counts the model, and XLA runs it."""

from __future__ import annotations

import importlib
import os
from typing import Any

from trainspeed.errors import InputError
from trainspeed.spec.config import Config
from trainspeed.spec.frameworks import FRAMEWORKS
from trainspeed.spec.registry import ModelRef
from trainspeed.worker import cuda_driver, faults, host, numpy_backend
from trainspeed.worker.torch import backend


def preload() -> None:
    """JAX itself is imported after the fork: it reads its settings on import, and then starts threads."""
    backend.preload()


def _load_jax(card: int | None, threads: int) -> Any:
    os.environ["PJRT_NPROC"] = str(threads)
    # By default the first process takes three quarters of the card, and leaves too little for the other side.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "1.0")
    if card is None:
        os.environ["JAX_PLATFORMS"] = "cpu"
    jax = importlib.import_module("jax")
    try:
        importlib.import_module("torchax").default_env()
    except ModuleNotFoundError:
        raise
    except Exception as error:
        version = importlib.import_module("torch").__version__
        cause = f"torchax does not load beside torch {version} ({faults.one_line(error)})"
        raise InputError(f"{cause}: {FRAMEWORKS['jax'].install}") from error
    return jax


class Backend(numpy_backend.Backend):
    def open(self, device: str, threads: int | None = None) -> dict[str, Any]:
        threads = threads or numpy_backend.default_threads()
        self.card, reason = cuda_driver.choose(device)
        jax = _load_jax(self.card, threads)
        if self.card is not None and jax.default_backend() != "gpu":
            self.card, reason = cuda_driver.fall_back(
                device, "this JAX has no CUDA support (pip install 'jax[cuda13]')"
            )
        jax.config.update("jax_default_device", jax.devices()[self.card or 0])
        versions = {f"{name}_version": host.version_of(name) for name in ("torch", "torchvision")}
        return self.machine(threads, reason) | versions | {"framework_version": jax.__version__}

    def inspect(self, model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
        return backend.Backend().inspect(model, config | {"device": "cpu"})

    def prepare(self, model: dict[str, Any], config: dict[str, Any], start_file: str | None = None) -> dict[str, Any]:
        tf32 = {"tf32_convolution": config["precision"] != "fp32", "tf32_matmul": config["precision"] == "tf32"}
        return super().prepare(model, config, start_file) | {"settings": {} if self.card is None else tf32}

    def build(self, model: ModelRef, config: Config, start_file: str | None) -> numpy_backend.Step:
        from trainspeed.worker.jax.step import Step

        return Step(model, config, start_file)
