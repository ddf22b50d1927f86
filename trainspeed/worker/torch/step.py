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
from trainspeed.spec.plan import Plan, Recipe
from trainspeed.worker.faults import OTHER_SHAPES, NotTrained
from trainspeed.worker.torch import parallel
from trainspeed.worker.torch.model_file import ModelFile, call, tensors
from trainspeed.worker.torch.optimizers import make_optimizer
from trainspeed.worker.torch.switches import MODEL_CHANGES

NEVER = 2**31 - 1


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def set_backend_flags(recipe: Recipe) -> None:
    """`stock` leaves PyTorch's defaults: TF32 for convolutions, IEEE fp32 for matrix products."""
    if recipe.arithmetic.tf32 is not None:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = recipe.arithmetic.tf32
    torch.backends.cudnn.benchmark = recipe.has("cudnn_benchmark")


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
        if weights.keys() != (names := model.state_dict()).keys() and len(weights) == len(names):
            weights = dict(zip(names, weights.values(), strict=True))  # Its layers may only have been renamed.
        if [tensor.shape for tensor in batch] != [tensor.shape for tensor in theirs]:
            raise NotTrained(OTHER_SHAPES)
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise NotTrained(OTHER_SHAPES) from error
        if not parallel.rank():  # The other ranks keep batches of their own.
            for own, shared in zip(batch, theirs, strict=True):
                own.detach().copy_(shared)


class Step:
    """The model, its batch and its optimizer. `run()` is one step, and returns the loss or the output."""

    def __init__(self, file: ModelFile, plan: Plan, device: torch.device, start_file: str | None = None) -> None:
        self.workload, self.layout = workload, layout = plan.workload, plan.layout
        recipe, shape = plan.recipe, (workload.input_size, workload.num_classes)
        self.model = file.build(*shape, device)
        self.model.train(workload.mode != "infer")
        self.inputs, self.target = file.batch(workload.batch_size, *shape, device, parallel.rank())
        set_backend_flags(recipe)  # after the model file, which may have set them its own way
        if any(map(nn.parameter.is_lazy, self.model.parameters())):  # They take their shapes from a first pass.
            with torch.no_grad():
                call(self.model, self.inputs)
        if start_file:
            share_start(self.model, tensors((self.inputs, self.target)), start_file)
        for name, change in MODEL_CHANGES.items():
            if recipe.has(name):
                change.apply(self.model)
        if recipe.has("channels_last"):
            self.inputs = tree_map_only(Tensor, _channels_last, self.inputs)

        if layout.sync_bn:
            self.model = parallel.synchronize_batch_norm(self.model)
        # Inside this, a backward pass keeps its gradients to itself.
        self.unshared: Callable[[], Any] = contextlib.nullcontext
        if layout.strategy == "fsdp":
            parallel.shard(self.model, plan, device)
            self.unshared = partial(parallel.unsharded_gradients, self.model)

        self.autocast: Callable[[], Any] = contextlib.nullcontext
        if recipe.arithmetic.autocast:
            dtype = getattr(torch, recipe.arithmetic.autocast)
            # A graph must not keep casts of the weights that were cached before its capture.
            self.autocast = partial(torch.autocast, device.type, dtype, cache_enabled=not recipe.has("cuda_graph"))
        self.loss = file.loss
        self.scaler: torch.amp.GradScaler | None = None
        self.forward: Callable[[Any, Any], Any] = self._output
        self.run: Callable[[], Any] = self._evaluate
        if workload.trains:
            self.optimizer = make_optimizer(file, self.model, plan)
            self.forward, self.run = self._loss, self._train
            if recipe.arithmetic.scales_loss:
                # A scale that grew would overflow now and then, and those steps would skip their update.
                self.scaler = torch.amp.GradScaler(device.type, growth_interval=NEVER)
        if recipe.has("compile"):
            options = rewrites.compiler_options(self.model) if recipe.has("rewrite") else None
            self.forward = torch.compile(self.forward, dynamic=False, options=options)
        if layout.strategy == "ddp":
            self.forward = replica = parallel.replicate(self.model, self.forward, layout.compression)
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
        for _ in range((self.layout.accumulation or 1) - 1):
            with self.unshared():
                self.backward_pass(self._batch_loss())
        return self._batch_loss()

    def _batch_loss(self) -> Tensor:
        with self.autocast():
            return self.forward(self.inputs, self.target)

    def backward_pass(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise NotTrained("The loss does not depend on any weight; look for detach() or no_grad()")
        if self.layout.accumulation:
            loss = loss / self.layout.accumulation
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self) -> None:
        if self.workload.clip:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.workload.clip)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def _evaluate(self) -> Any:
        with torch.inference_mode() if self.workload.mode == "infer" else torch.no_grad(), self.autocast():
            return self.forward(self.inputs, self.target)

    def loss_scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def capture(self) -> None:
        """From now on `run()` replays the whole step, update included, as one CUDA graph."""
        if self.workload.trains:
            self.optimizer.zero_grad()
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because NCCL's watchdog and the compiler's threads may call CUDA meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            result = self.run()

        def replay() -> Any:
            graph.replay()
            return result

        self.run = replay
