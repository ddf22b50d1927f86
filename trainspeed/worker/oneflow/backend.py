"""The requests that a OneFlow worker answers.

OneFlow starts threads and meets the other ranks while it is imported, so that waits until the worker has its seat.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from trainspeed.errors import InputError
from trainspeed.spec.config import Config
from trainspeed.spec.frameworks import FRAMEWORKS
from trainspeed.spec.registry import ModelRef
from trainspeed.worker import cuda_driver, faults, host, numpy_backend
from trainspeed.worker.loader.requests import LoaderRequests

# The wheel needs these even on the CPU, and does not look in the packages that hold them.
LIBRARIES = ("cublas/lib/libcublasLt.so.11", "cublas/lib/libcublas.so.11", "cudnn/lib/libcudnn.so.8")
MEETING = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK")


def preload() -> None:
    for path in (Path(folder, "nvidia", name) for folder in sys.path for name in LIBRARIES):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))


def _load_oneflow(seat: dict[str, int] | None = None) -> Any:
    # A cluster may have set these for another job, which a lone worker must not try to join.
    for name in MEETING:
        os.environ.pop(name, None)
    if seat:
        values = ("127.0.0.1", seat["port"], seat["local_size"], seat["rank"], seat["local_rank"])
        os.environ.update(zip(MEETING, map(str, values), strict=True))
    preload()
    try:
        return importlib.import_module("oneflow")
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        cause = f"OneFlow does not load ({faults.one_line(error)})"
        raise InputError(f"{cause}: {FRAMEWORKS['oneflow'].install}") from error


def _choose(device: str, seat: dict[str, int] | None) -> tuple[int | None, str | None]:
    card, reason = cuda_driver.choose(device, seat)
    if seat and card not in (None, seat["local_rank"]):
        raise InputError("OneFlow's ranks take the GPUs in order; choose them with CUDA_VISIBLE_DEVICES.")
    if card is not None and (host.version_of("oneflow") or "").startswith("0.9.0"):
        facts = cuda_driver.describe(card)
        if int(facts["device_arch"].removeprefix("sm_")) >= 90:  # Its newest code is Ampere's, which sm_8x can run.
            return cuda_driver.fall_back(device, f"OneFlow 0.9.0 has no code for the {facts['device']}")
    return card, reason


class Backend(numpy_backend.Backend, LoaderRequests):
    framework = "oneflow"

    def open(self, device: str, threads: int | None = None, seat: dict[str, int] | None = None) -> dict[str, Any]:
        self.card, reason = _choose(device, seat)
        self.is_rank = bool(seat)
        ranks = seat["local_size"] if seat else 1
        threads = min(threads or numpy_backend.default_threads(ranks), os.cpu_count() or 1)
        self.flow = flow = _load_oneflow(seat)
        flow.set_num_threads(threads)
        if self.card is not None and not flow.cuda.is_available():
            self.card, reason = cuda_driver.fall_back(device, "this build of OneFlow has no CUDA support")
        self.device = "cpu" if self.card is None else f"cuda:{self.card}"
        return self.machine(threads, reason) | {"framework_version": flow.__version__}

    def join(self, **_: Any) -> dict[str, Any]:
        return {"backend": "oneflow"}

    def before_block(self) -> None:
        if self.is_rank:
            self.flow.comm.barrier()

    def links(self, steps: int) -> dict[str, Any]:
        """OneFlow's DDP cannot step without sharing its gradients."""
        from trainspeed.worker.oneflow.step import all_reduce_bandwidth

        return {"bandwidth": all_reduce_bandwidth(self.step.weights(), self.device), "alone_s": None}

    def inspect(self, model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
        _load_oneflow()
        from trainspeed.worker.oneflow.models import inspect

        return inspect(ModelRef(**model), Config(**config))

    def build(self, model: ModelRef, config: Config, start_file: str | None) -> numpy_backend.Step:
        from trainspeed.worker.oneflow.step import Step

        return Step(model, config, self.device, start_file)
