"""The result of inspecting a model: its size, its FLOPs, and how it must be run."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainspeed.core.plan import CompiledForm
from trainspeed.core.registry import IMAGE_SIDE


@dataclass(frozen=True)
class Setup:
    """The settings that a model file or an environment variable can change.

    None means that a setting is unknown, or that it still has the value from the `Plan`.
    """

    optimizer: str | None = None
    lr: float | None = None
    threads: int | None = None
    tf32_convolution: bool | None = None
    tf32_matmul: bool | None = None
    deterministic: bool | None = None


@dataclass(frozen=True)
class Imports:
    """The code that a model imported, split into the user's own modules and installed ones."""

    # A hash of each of the two groups of modules.
    local_digest: str | None = None
    installed_digest: str | None = None
    # Where those modules came from.
    local_files: list[str] = field(default_factory=list)
    installed_packages: list[str] = field(default_factory=list)
    # True if the model's code reads files or environment variables. The same code may then build a
    # different model next time.
    reads_external_state: bool = False


@dataclass(frozen=True)
class Counts:
    """Everything that a worker learns by building a model and running one step of it."""

    input_size: int
    params: int
    # The multiply-adds of one sample's forward pass. If counting failed, this is None and
    # `why_uncounted` gives the reason.
    macs: int | None
    # The smallest batch size that works. Batch normalization may need two samples.
    min_batch_size: int
    # The multiply-adds according to the thop library.
    macs_thop: int | None = None
    # True if --num-classes applies to the model.
    has_classes: bool = True
    # What one sample is called, and what -s sets.
    unit: str | None = None
    size_means: str = IMAGE_SIDE
    # True if the model file creates the optimizer.
    has_own_optimizer: bool = False
    # The switches that would have no effect on this model. A worker fills in this field and
    # `compiled_form` only if its `Inspect` request has `with_acceleration` set.
    idle_switches: frozenset[str] = frozenset()
    # The settings after the model file has run, before any recipe is applied.
    setup: Setup = Setup()
    imports: Imports = field(default_factory=Imports)
    trainable_params: int | None = None
    weight_dtype: str | None = None
    flops_per_sample: int | None = None
    tokens_per_sample: int | None = None
    why_uncounted: str | None = None
    # Operations that look like matmuls, but are not included in the count.
    unknown_operations: list[str] = field(default_factory=list)
    # If `make_batch` ignores the requested batch size, this is the size that it always returns.
    fixed_batch_size: int | None = None
    # How the model is called: with one "tensor", a "tuple" of arguments or a "dict" of keywords.
    input_form: str = "tensor"
    takes_images: bool = True
    # The name of a hook that replaces `loss`: "train_step", or Lightning's "training_step".
    step_hook: str | None = None
    # True if the model runs its own backward pass and optimizer step.
    has_own_update: bool = False
    # True if the model file defines `make_loader`.
    has_loader: bool = False
    # False if tensor shapes depend on the data, as they do in a detector.
    has_fixed_shapes: bool = True
    compiled_form: CompiledForm = "whole"
    # If the model uses autocast itself, this maps each device type to the autocast precision.
    own_autocast: dict[str, str] = field(default_factory=dict)
    # The dtype that 4-bit weights are computed in, if the model's config names one.
    compute_dtype: str | None = None
    # Sentences that tell the user how the model was built.
    notes: list[str] = field(default_factory=list)
