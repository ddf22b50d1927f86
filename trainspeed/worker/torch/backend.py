"""The requests that a PyTorch worker answers."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

import torch

from trainspeed.errors import InputError
from trainspeed.spec.config import Config
from trainspeed.spec.registry import ModelRef
from trainspeed.worker import faults, host
from trainspeed.worker.faults import NotTrained, PartFailed
from trainspeed.worker.loader.requests import LoaderRequests
from trainspeed.worker.torch import counting, devices, parallel, profiling, trajectory
from trainspeed.worker.torch.model_file import Workload
from trainspeed.worker.torch.trainer import Trainer, broken_part


def preload() -> None:
    """What the fork server imports once. None of it touches a device."""
    for name in ("torchvision", "torch._dynamo", "thop"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def _software(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    cudnn = torch.backends.cudnn.version() if on_gpu and not torch.version.hip else None
    major, rest = divmod(cudnn or 0, 10000 if (cudnn or 0) >= 90000 else 1000)
    return {
        "framework_version": str(torch.__version__),
        "torch_version": str(torch.__version__),
        "torchvision_version": host.version_of("torchvision"),
        "cuda_version": torch.version.cuda if on_gpu else None,
        "rocm_version": torch.version.hip if on_gpu else None,
        "cudnn_version": f"{major}.{rest // 100}.{rest % 100}" if cudnn else None,
    }


class Backend(LoaderRequests):
    def __init__(self) -> None:
        self.seat: dict[str, int] = {}
        self.has_begun_joining = False

    def open(self, device: str, threads: int | None = None, seat: dict[str, int] | None = None) -> dict[str, Any]:
        """Takes the device, and describes it with the machine and the software. A rank has a `seat`."""
        self.seat = seat or {}
        if seat:
            self.device, reason = devices.for_rank(device, seat["local_rank"], seat["local_size"])
            if seat["local_size"] > 1:
                threads = threads or max(1, host.usable_cores() // seat["local_size"])
        else:
            self.device, reason = devices.choose(device)
        if threads:
            torch.set_num_threads(threads)
        devices.activate(self.device)
        facts = host.describe() | _software(self.device) | devices.describe(self.device)
        return facts | {"threads": torch.get_num_threads(), "cpu_reason": reason, "node": self.seat.get("node")}

    def join(self, world_size: int, meeting: dict[str, Any], timeout: float) -> dict[str, Any]:
        self.has_begun_joining = True
        return {"backend": parallel.join(self.device, self.seat["rank"], world_size, meeting, timeout)}

    def progress(self) -> int:
        return self.has_begun_joining + parallel.collectives_issued()

    def links(self, steps: int) -> dict[str, Any]:
        bandwidth = parallel.all_reduce_bandwidth(self.trainer.step.model, self.device)
        return {"bandwidth": bandwidth, "alone_s": self.trainer.alone_step_time(steps)}

    def open_mailbox(self, timeout: float) -> dict[str, Any]:
        self.mailbox = parallel.Mailbox(timeout)
        return {}

    def post(self, key: str, text: str) -> dict[str, Any]:
        self.mailbox.post(key, text)
        return {}

    def read(self, keys: list[str], wait_s: float) -> dict[str, Any]:
        return {"texts": self.mailbox.read(keys, wait_s)}

    def survey(self) -> dict[str, Any]:
        """What `doctor` shows beyond the chosen device."""
        cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        cards += [f"xpu:{index}" for index in range(torch.xpu.device_count())]
        cards += ["mps"] if torch.backends.mps.is_available() else []
        compilers = [os.environ.get("CXX"), "g++", "clang++", "cl"]
        return {
            "devices": {name: devices.describe(torch.device(name)) for name in [*cards, "cpu"]},
            "packages": {name: host.version_of(name) for name in ("thop", "timm", "triton", "nvidia-ml-py")},
            "compiler": any(shutil.which(name) for name in compilers if name),
            "available_memory_bytes": host.available_memory(),
        }

    def inspect(self, model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
        case = Config(**config)

        def real_device() -> torch.device:
            self.open(case.device.partition(",")[0])
            return self.device

        workload = Workload(ModelRef(**model))
        classes = {} if getattr(workload.module, "HAS_CLASSES", True) else {"num_classes": None}
        return (
            counting.inspect(workload, case, real_device)
            | classes
            | {"default_optimizer": None if workload.make_optimizer else workload.default_optimizer}
        )

    def first_loss(
        self, model: dict[str, Any], config: dict[str, Any], start_file: str, **nudge: Any
    ) -> dict[str, Any]:
        workload = Workload(ModelRef(**model))
        return {"loss": trajectory.first_loss(workload, Config(**config), self.device, start_file, **nudge)}

    def prepare(self, model: dict[str, Any], config: dict[str, Any], start_file: str | None = None) -> dict[str, Any]:
        self.config, self.workload = Config(**config), Workload(ModelRef(**model))
        self.workload.start_file = start_file
        with self._blaming_parts():
            self.trainer = Trainer(self.workload, self.config, self.device, bool(self.seat))
            facts: dict[str, Any] = {"setup_steps": self.trainer.set_up()}
        if self.config.mode == "train":
            optimizer = self.trainer.step.optimizer
            lr = optimizer.param_groups[0].get("lr")
            facts |= {"optimizer": type(optimizer).__name__.lower(), "lr": None if lr is None else float(lr)}
        # A model file may have changed these.
        return facts | {"threads": torch.get_num_threads(), "settings": self._settings()}

    def _settings(self) -> dict[str, bool]:
        settings = {"deterministic": torch.are_deterministic_algorithms_enabled()}
        if self.device.type == "cuda":
            # Reading fails once a model file has used the newer `fp32_precision` settings.
            with contextlib.suppress(RuntimeError):
                settings["tf32_convolution"] = torch.backends.cudnn.allow_tf32
                settings["tf32_matmul"] = torch.backends.cuda.matmul.allow_tf32
        return settings

    def block(self, steps: int) -> dict[str, Any]:
        with contextlib.nullcontext() if self.trainer.steps_done else self._blaming_parts():
            return self.trainer.block(steps)

    def finish(self) -> dict[str, Any]:
        return self.trainer.finish()

    def busy_time(self, steps: int) -> dict[str, Any]:
        return {"busy_s": profiling.busy_seconds_per_step(self.trainer, steps)}

    def profile(self, steps: int, trace_file: str) -> dict[str, Any]:
        return profiling.profile(self.trainer, steps, None if parallel.rank() else trace_file)

    def trace(self, model: dict[str, Any], config: dict[str, Any], seed: int) -> dict[str, Any]:
        self.config, self.workload = Config(**config), Workload(ModelRef(**model))
        with self._blaming_parts():
            return trajectory.trace(self.workload, self.config, self.device, seed)

    @contextlib.contextmanager
    def _blaming_parts(self) -> Iterator[None]:
        """An error up to the end of the first step may be the recipe's fault, not the model's."""
        try:
            yield
        except (InputError, NotTrained, PartFailed):
            raise
        except Exception as error:
            if faults.is_out_of_memory(error):
                raise
            if part := broken_part(self.workload, self.config, self.device):
                raise PartFailed(part, self.workload.explain(error)) from error
            raise
