"""The table of switches, which are the on/off optimizations in a recipe, such as --compile.

The flags, their help and their checks, --fast, `tune`, comparison keys, labels and printed code all
read this table. docs/architecture.md explains how to add a switch.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Switch:
    """The description of one switch."""

    # The name of its field in Config and in Run. Its flag is the same name with hyphens.
    name: str
    # How tables, charts and messages refer to it.
    label: str
    help: str
    # True if --fast turns it on.
    in_fast: bool = False
    # True if `tune` tries it.
    in_tune: bool = False
    # True if it helps only in compiled code on a GPU. --fast and `tune` then skip it elsewhere.
    helps_only_when_compiled: bool = False
    needs_cuda: bool = False
    needs_training: bool = False
    # What a model must contain for it to apply. This fills in "finds no … in this model".
    needs_in_model: str | None = None
    # If it does not work in a distributed run, this is the reason.
    why_not_distributed: str | None = None
    works_with_fsdp: bool = True
    # The lines that turn it on in a user's own script, where a variable `model` exists.
    code: tuple[str, ...] = ()


_TABLE = (
    Switch(
        name="channels_last",
        label="channels-last",
        help="use the channels-last memory format for inputs and weights",
        in_fast=True,
        in_tune=True,
        works_with_fsdp=False,
        code=("model = model._apply(channels_last)",),
    ),
    Switch(
        name="cudnn_benchmark",
        label="cuDNN autotuning",
        help="let cuDNN find the fastest algorithm for each convolution",
        in_fast=True,
        in_tune=True,
        needs_cuda=True,
        code=("torch.backends.cudnn.benchmark = True",),
    ),
    Switch(
        name="fused_optimizer",
        label="fused optimizer",
        help="use the fused optimizer, which updates all weights in a few kernels",
        in_fast=True,
        in_tune=True,
        needs_training=True,
        works_with_fsdp=False,
    ),
    Switch(
        name="rewrite",
        label="rewritten layers",
        help="replace common layers and the loss with faster, equivalent implementations",
        in_fast=True,
        in_tune=True,
        helps_only_when_compiled=True,
        needs_in_model="layer to rewrite",
        works_with_fsdp=False,
        code=("import trainspeed", "model = trainspeed.accelerate(model)"),
    ),
    Switch(
        name="compile",
        label="compiled",
        help="run the forward pass and the loss under torch.compile",
        in_fast=True,
        in_tune=True,
        works_with_fsdp=False,
    ),
    Switch(
        name="cuda_graph",
        label="CUDA graph",
        help="replay the whole step as one CUDA graph",
        in_fast=True,
        in_tune=True,
        needs_cuda=True,
        why_not_distributed="does not capture the communication between ranks",
    ),
    Switch(
        name="checkpointing",
        label="checkpointing",
        help=(
            "use activation checkpointing: save memory by recomputing the model's repeated blocks "
            "in the backward pass; not part of --fast"
        ),
        needs_training=True,
        needs_in_model="repeated block",
        code=(
            "from trainspeed.accelerate.checkpointing import checkpoint_blocks",
            "model = checkpoint_blocks(model)",
        ),
    ),
)
SWITCHES = {switch.name: switch for switch in _TABLE}

# The changes that `watch --fast` tries by default, with their labels. They keep a script's results
# the same, apart from the order of floating-point sums.
DEFAULT_CHANGES = {
    "channels_last": SWITCHES["channels_last"].label,
    "cudnn_benchmark": SWITCHES["cudnn_benchmark"].label,
    "attention": "attention without cuDNN",
    "fused_optimizer": SWITCHES["fused_optimizer"].label,
    "compile": "compiling",
    "rewrite": SWITCHES["rewrite"].label,
}
# The changes that `watch --fast` makes only on request, because they can change a script's results.
REQUESTED_CHANGES = {
    "bf16": "bf16",
    "tf32": "TF32",
    "loader": "loader workers and pinned memory",
    "cuda_graph": SWITCHES["cuda_graph"].label,
}
SCRIPT_CHANGES = REQUESTED_CHANGES | DEFAULT_CHANGES

# Increase this whenever a change in accelerate/ affects a model's speed, so that new runs are not
# aggregated with earlier ones.
REWRITE_VERSION = 11

# The switches that trainspeed has always recorded. A stored run without a value for one of these is
# a third-party result, and the value is unknown. A run without a value for any other switch was
# stored before that switch existed, so the switch was off.
ORIGINAL_SWITCHES = (
    "channels_last",
    "cudnn_benchmark",
    "fused_optimizer",
    "rewrite",
    "compile",
    "cuda_graph",
)
