"""A recipe as a command that reproduces it, and as lines for one's own training script."""

from __future__ import annotations

import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from trainspeed import paths
from trainspeed.record import Run
from trainspeed.spec.config import Config, option
from trainspeed.spec.plan import Plan
from trainspeed.spec.precisions import PRECISIONS, STOCK, Precision
from trainspeed.spec.switches import SWITCHES

OPTIMIZERS = {
    "sgd": "SGD(model.parameters(), lr={lr:g}, momentum=0.9, weight_decay=5e-4",
    "adam": "Adam(model.parameters(), lr={lr:g}",
    "adamw": "AdamW(model.parameters(), lr={lr:g}",
}


def command(plan: Plan) -> str:
    """With every option that differs from its default. A job on several nodes also needs its torchrun."""
    workload, layout, model = plan.workload, plan.layout, plan.workload.model
    words = ["python", "TrainingBenchmark.py"] if paths.IN_CHECKOUT else ["trainspeed"]
    words += ["-m", paths.shown(Path(model.file)) if model.content_hash else model.name]
    words += ["-b", str(workload.batch_size), "-s", str(workload.input_size)]
    values = {
        **{name: getattr(workload, name) for name in ("num_classes", "mode", "optimizer", "lr", "clip")},
        **{name: getattr(layout, name) for name in ("framework", "python", "device", "threads")},
        "procs": layout.world_size if layout.world_size > 1 and layout.nodes == 1 else None,
        **{name: getattr(layout, name) for name in ("strategy", "accumulation", "compression", "sync_bn")},
        "precision": None if plan.recipe.arithmetic is STOCK else plan.recipe.precision,
        **{name: plan.recipe.has(name) for name in SWITCHES},
    }
    if "," in layout.device:  # A list of GPUs would otherwise make a rank of each.
        values["procs"] = layout.world_size
    for name, value in values.items():
        if value and value != getattr(Config, name, None):
            words += [option(name)] if value is True else [option(name), str(value)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _set_up(run: Run, precision: Precision) -> list[str]:
    lines = []
    if precision.tf32 is not None:
        lines += [f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {precision.tf32}"]
    lines += [line for name, switch in SWITCHES.items() if getattr(run, name) for line in switch.code]
    if run.compile:
        options = ", options=compiler_options(model)" if run.rewrite else ""
        lines += [f"model = torch.compile(model, dynamic=False{options})"]
    if run.mode != "train":
        return [*lines, "model.eval()"] if run.mode == "infer" else lines
    options = ", fused=True" if run.fused_optimizer else ""
    if run.cuda_graph and run.optimizer != "sgd":
        options += ", capturable=True"
    if options and run.optimizer in OPTIMIZERS:
        lines += [f"optimizer = torch.optim.{OPTIMIZERS[run.optimizer].format(lr=run.lr)}{options})"]
    if precision.scales_loss:
        lines += [f'scaler = torch.amp.GradScaler("{run.device_type}")']
        if run.fused_optimizer and run.optimizer == "sgd":
            lines += ["for p in model.parameters():  # in case the first update is skipped"]
            lines += ['    optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)']
    return lines


def _step(run: Run, precision: Precision) -> list[str]:
    lines = []
    if run.channels_last:
        lines += ["if torch.is_tensor(inputs) and inputs.dim() == 4:"]
        lines += ["    inputs = inputs.contiguous(memory_format=torch.channels_last)"]
    contexts = {"train": [], "forward": ["torch.no_grad()"], "infer": ["torch.inference_mode()"]}[run.mode]
    if precision.autocast:
        options = ", cache_enabled=False" if run.cuda_graph else ""
        contexts += [f'torch.autocast("{run.device_type}", torch.{precision.autocast}{options})']
    work = "loss = loss_fn(model(inputs), targets)" if run.mode == "train" else "return model(inputs)"
    forward = [f"with {', '.join(contexts)}:", f"    {work}"] if contexts else [work]
    if run.mode != "train":
        return lines + forward
    scaled = precision.scales_loss
    lines += ["optimizer.zero_grad()", *forward, "scaler.scale(loss).backward()" if scaled else "loss.backward()"]
    if run.clip:
        lines += ["scaler.unscale_(optimizer)"] if scaled else []
        lines += [f"torch.nn.utils.clip_grad_norm_(model.parameters(), {run.clip:g})"]
    lines += ["scaler.step(optimizer)", "scaler.update()"] if scaled else ["optimizer.step()"]
    return [*lines, "return loss.detach()"]


_GRAPH = """
# A graph fixes the batch's shape and the learning rate. Setting it up runs three real steps.
static, stream, graph = (inputs.clone(), targets.clone()), torch.cuda.Stream(), torch.cuda.CUDAGraph()
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    for _ in range(3):
        step(*static)
with torch.cuda.graph(graph, stream=stream):
    result = step(*static)

def step(inputs, targets):
    static[0].copy_(inputs)
    static[1].copy_(targets)
    graph.replay()
    return result
"""


def code(run: Run) -> str:
    """Defines `step(inputs, targets)`."""
    precision = PRECISIONS[run.precision or STOCK.name]
    needs = "model, loss_fn and optimizer" if run.mode == "train" else "model"
    if run.cuda_graph:
        needs += ", and one batch as inputs and targets"
    lines = [f"# Given your {needs}:", "import torch", *_set_up(run, precision), "", "def step(inputs, targets):"]
    body = textwrap.indent("\n".join(_step(run, precision)), "    ")
    return "\n".join([*lines, body, _GRAPH if run.cuda_graph else ""])
