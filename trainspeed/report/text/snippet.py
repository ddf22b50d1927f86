"""A recipe as lines for one's own training script."""

from __future__ import annotations

import textwrap

from trainspeed.protocol import Counts
from trainspeed.record import Run
from trainspeed.spec.optimizers import OPTIMIZERS
from trainspeed.spec.plan import CompiledForm, is_by_block
from trainspeed.spec.precisions import PRECISIONS, STOCK, Precision, narrow_weights
from trainspeed.spec.switches import SWITCHES


def _set_up(run: Run, precision: Precision, step_hook: str | None, form: CompiledForm) -> list[str]:
    lines = []
    if precision.tf32 is not None:
        lines += [f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {precision.tf32}"]
    if precision.float8:
        lines += ["from trainspeed.accelerate.float8 import to_float8", "model = to_float8(model)"]
    lines += [line for name, switch in SWITCHES.items() if getattr(run, name) for line in switch.code]
    if run.compile and run.rewrite and is_by_block(form, bool(run.cuda_graph)):
        lines += ["model = trainspeed.accelerate.compile_blocks(model)"]
    elif run.compile:
        passes = ", options=trainspeed.accelerate.compiler_options(model)" if run.rewrite else ""
        compiled = {None: "model", "training_step": "model.training_step"}.get(step_hook, "train_step")
        lines += [f"{compiled} = torch.compile({compiled}, dynamic=False{passes})"]
    if run.mode != "train":
        return [*lines, "model.eval()"] if run.mode == "infer" else lines
    if (optimizer := OPTIMIZERS.get(run.optimizer or "")) and not step_hook:
        needed = {"fused": run.fused_optimizer, "capturable": run.cuda_graph and optimizer.counts_steps}
        if options := "".join(f", {name}=True" for name in needed if needed[name]):
            usual = ", ".join(f"{name}={value:g}" for name, value in {"lr": run.lr, **optimizer.options}.items())
            lines += [f"optimizer = torch.optim.{optimizer.class_name}(model.parameters(), {usual}{options})"]
    if precision.scales_loss:
        lines += [f'scaler = torch.amp.GradScaler("{run.device_type}")']
        if run.fused_optimizer and run.optimizer == "sgd":
            lines += ["for p in model.parameters():  # in case the first update is skipped"]
            lines += ['    optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)']
    return lines


def _step(run: Run, precision: Precision, step_hook: str | None, input_form: str) -> list[str]:
    lines = ["inputs = tree_map_only(torch.Tensor, channels_last, inputs)"] if run.channels_last else []
    if input_form == "dict":
        lines.insert(0, "inputs = dict(inputs)")
    contexts = {"train": [], "forward": ["torch.no_grad()"], "infer": ["torch.inference_mode()"]}[run.mode]
    if precision.autocast:
        options = ", cache_enabled=False" if run.cuda_graph or step_hook else ""
        contexts += [f'torch.autocast("{run.device_type}", torch.{precision.autocast}{options})']
    output = {"tensor": "model(inputs)", "tuple": "model(*inputs)", "dict": "model(**inputs)"}[input_form]
    work = {
        None: f"loss = loss_fn({output}, targets)" if run.mode == "train" else f"return {output}",
        "training_step": "loss = model.training_step((inputs, targets), 0)",
        "train_step": "return train_step(model, inputs, targets, optimizer)",
    }[step_hook]
    forward = [f"with {', '.join(contexts)}:", f"    {work}"] if contexts else [work]
    if work.startswith("return"):
        return lines + forward
    scaled = precision.scales_loss
    lines += ["optimizer.zero_grad()", *forward, "scaler.scale(loss).backward()" if scaled else "loss.backward()"]
    if run.clip:
        lines += ["scaler.unscale_(optimizer)"] if scaled else []
        lines += [f"torch.nn.utils.clip_grad_norm_(model.parameters(), {run.clip:g})"]
    lines += ["scaler.step(optimizer)", "scaler.update()"] if scaled else ["optimizer.step()"]
    return [*lines, "return loss.detach()"]


_CHANNELS_LAST = """
def channels_last(tensor):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats.get(tensor.dim(), torch.preserve_format))
"""

_GRAPH = """
# A graph fixes the batch's shape and the learning rate. Setting it up runs three real steps.
static = tree_map_only(torch.Tensor, torch.clone, ({inputs}, targets))
stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    for _ in range(3):
        step(*static)
with torch.cuda.graph(graph, stream=stream):
    result = step(*static)

def step(inputs, targets):
    for held, new in zip(tree_leaves(static), tree_leaves(({inputs}, targets))):
        if torch.is_tensor(held):
            held.copy_(new)
    graph.replay()
    return result
"""


def code(run: Run, counts: Counts | None = None) -> str:
    """Defines `step(inputs, targets)`. `counts` says how the model is called, if not with one tensor."""
    precision = PRECISIONS[run.precision or STOCK.name]
    if narrow_weights(run.weight_dtype) and not run.autocast_too:  # The weights alone gave it that precision.
        precision = STOCK
    input_form, step_hook = counts.input_form if counts else "tensor", None
    if counts and run.mode == "train":
        step_hook = "train_step" if counts.has_own_update else counts.step_hook
    needs = {None: "model, loss_fn and optimizer", "training_step": "model and optimizer"}.get(
        step_hook, "model, train_step and optimizer"
    )
    needs = needs if run.mode == "train" else "model"
    if narrow_weights(run.weight_dtype):
        needs += f", with the weights in {run.weight_dtype}"
    if run.cuda_graph:
        needs += ", and one batch as inputs and targets"
    lines = [f"# Given your {needs}:", "import torch"]
    if run.channels_last or run.cuda_graph:
        lines += ["from torch.utils._pytree import tree_leaves, tree_map_only"]
    form = counts.compiled_form if counts else "whole"
    lines += [*([_CHANNELS_LAST] if run.channels_last else []), *_set_up(run, precision, step_hook, form)]
    body = textwrap.indent("\n".join(_step(run, precision, step_hook, input_form)), "    ")
    graph = _GRAPH.format(inputs="dict(inputs)" if input_form == "dict" else "inputs") if run.cuda_graph else ""
    return "\n".join([*lines, "", "def step(inputs, targets):", body, graph])
