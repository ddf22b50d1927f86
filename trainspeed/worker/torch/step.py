"""One PyTorch step under a recipe: precision, layout, compilation and CUDA graph."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainspeed.accelerate import rewrites
from trainspeed.spec.config import Config
from trainspeed.worker.faults import NotTrained
from trainspeed.worker.torch import parallel
from trainspeed.worker.torch.model_file import Workload, call, tensors
from trainspeed.worker.torch.optimizers import make_optimizer

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
NEVER = 2**31 - 1


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def set_backend_flags(config: Config) -> None:
    """`stock` leaves PyTorch's defaults: TF32 for convolutions, IEEE fp32 for matrix products."""
    if config.precision in ("fp32", "tf32"):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = config.precision == "tf32"
    torch.backends.cudnn.benchmark = bool(config.cudnn_benchmark)


def share_start(model: nn.Module, batch: list[Tensor], file: str) -> None:
    """The first process writes its weights and batch, and later ones read them: seeds differ between versions."""
    if file.endswith(".npz"):
        from trainspeed.worker import start_arrays  # It needs numpy.

        for own, array in start_arrays.exchange(file, model.state_dict(), batch, parallel.rank()):
            own.copy_(torch.from_numpy(array))
    elif not os.path.exists(file):
        torch.save([dict(model.state_dict()), batch], file)
    else:
        weights, theirs = torch.load(file, map_location="cpu", weights_only=True)
        model.load_state_dict(weights)
        if not parallel.rank():  # The other ranks keep batches of their own.
            for own, shared in zip(batch, theirs, strict=True):
                own.detach().copy_(shared)


class Step:
    """The model, its batch and its optimizer. `run()` is one step, and returns the loss or the output."""

    def __init__(self, workload: Workload, config: Config, device: torch.device) -> None:
        assert config.input_size
        self.config = config
        self.model = workload.build(config.input_size, config.num_classes, device)
        self.model.train(config.mode != "infer")
        self.inputs, self.target = workload.batch(
            config.batch_size, config.input_size, config.num_classes, device, parallel.rank()
        )
        set_backend_flags(config)  # after the model file, which may have set them its own way
        if any(map(nn.parameter.is_lazy, self.model.parameters())):  # They take their shapes from a first pass.
            with torch.no_grad():
                call(self.model, self.inputs)
        if workload.start_file:
            share_start(self.model, tensors((self.inputs, self.target)), workload.start_file)
        if config.rewrite:
            rewrites.rewrite(self.model)
        if config.channels_last:
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.inputs = tree_map_only(Tensor, _channels_last, self.inputs)

        if config.sync_bn:
            self.model = nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        # Inside this, a backward pass keeps its gradients to itself.
        self.unshared: Callable[[], Any] = contextlib.nullcontext
        if config.strategy == "fsdp":
            parallel.shard(self.model, config, device)
            self.unshared = partial(parallel.unsharded_gradients, self.model)

        self.autocast: Callable[[], Any] = contextlib.nullcontext
        if dtype := HALF_TYPES.get(config.precision or ""):
            # A graph must not keep casts of the weights that were cached before its capture.
            self.autocast = partial(torch.autocast, device.type, dtype, cache_enabled=not config.cuda_graph)
        self.loss = workload.loss
        self.scaler: torch.amp.GradScaler | None = None
        self.forward: Callable[[Any, Any], Any] = self._output
        self.run: Callable[[], Any] = self._evaluate
        if config.mode == "train":
            self.optimizer = make_optimizer(workload, self.model, config)
            self.forward, self.run = self._loss, self._train
            if config.precision == "fp16":
                # A scale that grew would overflow now and then, and those steps would skip their update.
                self.scaler = torch.amp.GradScaler(device.type, growth_interval=NEVER)
        if config.compile:
            options = rewrites.compiler_options(self.model) if config.rewrite else None
            self.forward = torch.compile(self.forward, dynamic=False, options=options)
        if config.strategy == "ddp":
            self.forward = replica = parallel.replicate(self.model, self.forward, config)
            self.unshared = replica.no_sync
        self.uncaptured = self.run

    def _output(self, inputs: Any, target: Any) -> Any:
        return call(self.model, inputs)

    def _loss(self, inputs: Any, target: Any) -> Tensor:
        return self.loss(call(self.model, inputs), target)

    def _train(self) -> Tensor:
        loss = self.forward_pass()
        self.backward_pass(loss)
        self.update()
        return loss.detach()

    def forward_pass(self) -> Tensor:
        """With accumulation, this includes the backward passes of all batches but the last."""
        self.optimizer.zero_grad()
        for _ in range((self.config.accumulation or 1) - 1):
            with self.unshared():
                self.backward_pass(self._batch_loss())
        return self._batch_loss()

    def _batch_loss(self) -> Tensor:
        with self.autocast():
            return self.forward(self.inputs, self.target)

    def backward_pass(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise NotTrained("The loss does not depend on any weight; look for detach() or no_grad()")
        if self.config.accumulation:
            loss = loss / self.config.accumulation
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self) -> None:
        if self.config.clip:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.config.clip)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def _evaluate(self) -> Any:
        with torch.inference_mode() if self.config.mode == "infer" else torch.no_grad(), self.autocast():
            return self.forward(self.inputs, self.target)

    def loss_scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def capture(self) -> None:
        """From now on `run()` replays the whole step, update included, as one CUDA graph."""
        if self.config.mode == "train":
            self.optimizer.zero_grad()
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because NCCL's watchdog and the compiler's threads may call CUDA meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            result = self.run()

        def replay() -> Any:
            graph.replay()
            return result

        self.run = replay
