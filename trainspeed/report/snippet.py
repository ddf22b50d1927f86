"""A recipe as a command that reproduces it, and as lines for one's own training script."""

from __future__ import annotations

import shlex
import textwrap

from trainspeed import paths
from trainspeed.record import Run
from trainspeed.spec.config import SWITCHES, Config, option

SHOWN_IF_CHANGED = ("num_classes", "mode", "device", "threads", "optimizer", "lr", "clip")
OPTIMIZERS = {
    "sgd": "SGD(model.parameters(), lr={lr:g}, momentum=0.9, weight_decay=5e-4",
    "adam": "Adam(model.parameters(), lr={lr:g}",
    "adamw": "AdamW(model.parameters(), lr={lr:g}",
}


def command(config: Config) -> str:
    words = ["python", "TrainingBenchmark.py"] if paths.IN_CHECKOUT else ["trainspeed"]
    words += ["-m", config.model, "-b", str(config.batch_size), "-s", str(config.input_size)]
    for name in SHOWN_IF_CHANGED:
        if (value := getattr(config, name)) != getattr(Config, name):
            words += [option(name), str(value)]
    words += [] if config.precision == "stock" else ["--precision", str(config.precision)]
    return shlex.join([*words, *(option(part) for part in SWITCHES if getattr(config, part))])


def _set_up(run: Run) -> list[str]:
    lines = []
    if run.precision in ("fp32", "tf32"):
        lines += [
            f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {run.precision == 'tf32'}"
        ]
    if run.cudnn_benchmark:
        lines += ["torch.backends.cudnn.benchmark = True"]
    if run.rewrite:
        lines += ["from trainspeed.measure.rewrites import compiler_options, rewrite", "model = rewrite(model)"]
    if run.channels_last:
        lines += ["model = model.to(memory_format=torch.channels_last)"]
    if run.compile:
        lines += [
            f"model = torch.compile(model, dynamic=False{', options=compiler_options(model)' * bool(run.rewrite)})"
        ]
    if run.mode != "train":
        return [*lines, "model.eval()"] if run.mode == "infer" else lines
    if run.optimizer in OPTIMIZERS and (run.fused_optimizer or (run.cuda_graph and run.optimizer != "sgd")):
        options = ", fused=True" * bool(run.fused_optimizer)
        options += ", capturable=True" * bool(run.cuda_graph and run.optimizer != "sgd")
        lines += [f"optimizer = torch.optim.{OPTIMIZERS[run.optimizer].format(lr=run.lr)}{options})"]
    if run.precision == "fp16":
        lines += [f'scaler = torch.amp.GradScaler("{run.device_type}")']
        if run.fused_optimizer and run.optimizer == "sgd":
            lines += ["for p in model.parameters():  # in case the first update is skipped"]
            lines += ['    optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)']
    return lines


def _step(run: Run) -> list[str]:
    lines = []
    if run.channels_last:
        lines += ["if torch.is_tensor(inputs) and inputs.dim() == 4:"]
        lines += ["    inputs = inputs.contiguous(memory_format=torch.channels_last)"]
    contexts = {"train": [], "forward": ["torch.no_grad()"], "infer": ["torch.inference_mode()"]}[run.mode]
    if dtype := {"fp16": "float16", "bf16": "bfloat16"}.get(run.precision or ""):
        contexts += [
            f'torch.autocast("{run.device_type}", torch.{dtype}{", cache_enabled=False" * bool(run.cuda_graph)})'
        ]
    work = "loss = loss_fn(model(inputs), targets)" if run.mode == "train" else "return model(inputs)"
    forward = [f"with {', '.join(contexts)}:", f"    {work}"] if contexts else [work]
    if run.mode != "train":
        return lines + forward
    scaled = run.precision == "fp16"
    lines += ["optimizer.zero_grad()", *forward, "scaler.scale(loss).backward()" if scaled else "loss.backward()"]
    if run.clip:
        lines += ["scaler.unscale_(optimizer)"] * scaled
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
    needs = "model, loss_fn and optimizer" if run.mode == "train" else "model"
    lines = [f"# Given your {needs}{', and one batch as inputs and targets' * bool(run.cuda_graph)}:", "import torch"]
    body = textwrap.indent("\n".join(_step(run)), "    ")
    return "\n".join([*lines, *_set_up(run), "", "def step(inputs, targets):", body, _GRAPH if run.cuda_graph else ""])
