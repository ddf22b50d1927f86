"""What the parent asks of a worker, and what comes back.

`Request[X]` is answered with an X, by the backend's method of the same name: `FirstLoss` by `first_loss`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from trainspeed.footprint import Footprint
from trainspeed.machine import Device, Machine
from trainspeed.spec.plan import CompiledForm, Plan
from trainspeed.spec.registry import IMAGE_SIDE, ModelRef

Reply = TypeVar("Reply")


class Request(Generic[Reply]):
    @classmethod
    def method(cls) -> str:
        return re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()


# Taking a device.


@dataclass(frozen=True)
class RankPlace:
    """A rank's place in its job."""

    rank: int
    local_rank: int
    local_size: int
    node: int = 0
    # A free port, for a framework whose ranks cannot meet in a file.
    port: int = 0


@dataclass(frozen=True)
class Open(Request[Machine]):
    device: str
    threads: int | None = None
    rank_place: RankPlace | None = None


@dataclass(frozen=True)
class Inventory:
    devices: dict[str, Device]
    packages: dict[str, str | None]
    has_compiler: bool
    available_memory_bytes: int | None


@dataclass(frozen=True)
class Survey(Request[Inventory]):
    """What `doctor` shows beyond the chosen device."""


@dataclass(frozen=True)
class Probed:
    # By the unit that did the products.
    tflops: dict[str, float]
    bandwidth_gb_s: float
    # From pinned memory. None where the device shares the host's.
    upload_gb_s: float | None


@dataclass(frozen=True)
class Probe(Request[Probed]):
    """The rates of the opened device, each over so many seconds."""

    seconds: float


# Counting a model, and timing it.


@dataclass(frozen=True)
class Setup:
    """What the model file and the environment have a say in. None is unknown, or as planned."""

    optimizer: str | None = None
    lr: float | None = None
    threads: int | None = None
    tf32_convolution: bool | None = None
    tf32_matmul: bool | None = None
    deterministic: bool | None = None


@dataclass(frozen=True)
class Imports:
    """What a model has imported: hashes of the user's own modules and of installed ones, and where they came from."""

    local_digest: str | None = None
    installed_digest: str | None = None
    local_files: list[str] = field(default_factory=list)
    installed_packages: list[str] = field(default_factory=list)
    # Its code reads files or variables, so that the same code may build another model next time.
    reads: bool = False


@dataclass(frozen=True)
class Counts:
    input_size: int
    params: int
    # None where counting failed, for the reason in `why_uncounted`.
    macs: int | None
    min_batch: int
    macs_thop: int | None = None
    has_classes: bool = True
    unit: str | None = None
    size_means: str = IMAGE_SIDE
    has_own_optimizer: bool = False
    # The switches that find nothing to change in this model.
    idle_switches: frozenset[str] = frozenset()
    # As the model file leaves it, before any recipe.
    setup: Setup = Setup()
    imports: Imports = field(default_factory=Imports)
    trainable_params: int | None = None
    weight_dtype: str | None = None
    flops_per_sample: int | None = None
    tokens_per_sample: int | None = None
    why_uncounted: str | None = None
    # Operations that look like matrix products, but that the count leaves out.
    unknown_operations: list[str] = field(default_factory=list)
    # The one batch size that `make_batch` gives, whatever it is asked for.
    only_batch: int | None = None
    # How the model is called: with one "tensor", a "tuple" of arguments or a "dict" of keywords.
    input_form: str = "tensor"
    takes_images: bool = True
    # The hook that does more than `loss` would: "train_step", or Lightning's "training_step".
    step_hook: str | None = None
    has_own_update: bool = False
    has_loader: bool = False
    has_fixed_shapes: bool = True
    compiled_form: CompiledForm = "whole"
    # The precision of an autocast inside the model, by the type of device that it is for.
    own_autocast: dict[str, str] = field(default_factory=dict)
    # What 4-bit weights are computed in, if the model's config says.
    compute_dtype: str | None = None
    # In place of `flops_per_sample` where a rewrite leaves out most of a ViT's last block.
    flops_with_class_token: int | None = None
    # What the user should know of how the model was built, in sentences.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Inspect(Request[Counts]):
    """`device` is only for a model that must really run to be counted, and `batch_size` for one that needs its own."""

    model: ModelRef
    input_size: int | None
    num_classes: int
    mode: str
    device: str
    batch_size: int = 2


@dataclass(frozen=True)
class Footprints:
    counts: Counts
    plain: Footprint
    # None where there is nothing to checkpoint.
    checkpointed: Footprint | None = None

    def at_rank(self, rank: int | None) -> Footprints:
        if not rank:
            return self
        plain, checkpointed = self.plain.at_rank(rank), self.checkpointed and self.checkpointed.at_rank(rank)
        params = self.counts.params + plain.adapter_params - self.plain.adapter_params
        return Footprints(replace(self.counts, params=params), plain, checkpointed)


@dataclass(frozen=True)
class FindFootprint(Request[Footprints]):
    """For an estimate. Nothing runs on a GPU."""

    inspect: Inspect
    autocast: bool


@dataclass(frozen=True)
class Prepared:
    # The steps that compiling, loss scaling or a graph have already run.
    steps: int
    setup: Setup


@dataclass(frozen=True)
class Prepare(Request[Prepared]):
    plan: Plan
    # Weights and a batch, shared with the other side of a comparison.
    start_file: str | None = None


@dataclass(frozen=True)
class BlockTime:
    seconds: float
    backlog_s: float
    # Loss scaling skipped an update, so the block does not count.
    skipped: bool = False


@dataclass(frozen=True)
class TimeBlock(Request[BlockTime]):
    steps: int


@dataclass(frozen=True)
class Finished:
    first_step_s: float | None = None
    compile_s: float | None = None
    first_loss: float | None = None
    final_loss: float | None = None
    trained_share: float | None = None
    loss_scale: float | None = None
    peak_memory_bytes: int | None = None
    spilled: bool = False
    # Under DDP, a sample of the weights, which all ranks must share.
    weights: list[float] = field(default_factory=list)
    # As the steps have left it: a forward pass can change PyTorch's settings too.
    setup: Setup | None = None
    # What the rewrites changed in the model, and what they left and why.
    rewrites: list[str] = field(default_factory=list)
    has_class_token_rewrite: bool = False


@dataclass(frozen=True)
class Finish(Request[Finished]):
    """Ends the timing. It fails unless the model has trained."""


# After the timing.


@dataclass(frozen=True)
class BusyTime(Request[float | None]):
    """The seconds of each step in which a kernel runs."""

    steps: int


@dataclass(frozen=True)
class Profiled:
    busy_s: float | None
    # What the run's details hold: the kernels by kind, and the name of the trace.
    details: dict[str, Any]
    forward_s: float | None = None
    backward_s: float | None = None
    update_s: float | None = None


@dataclass(frozen=True)
class Profile(Request[Profiled]):
    steps: int
    trace_file: str


# Do two recipes, or two sides, compute the same thing?


@dataclass(frozen=True)
class FirstStep:
    loss: float
    # A sample of the gradients' direction, or outside `train` of the output. Empty where the framework hides it.
    values: list[float] = field(default_factory=list)
    # How many weights the backward pass reached, where that is known.
    reached: int | None = None


@dataclass(frozen=True)
class FirstLoss(Request[FirstStep]):
    """`nudge` first changes each weight at random by about that share. `seed` drives all that is random."""

    plan: Plan
    start_file: str
    nudge: float = 0
    seed: int = 0


@dataclass(frozen=True)
class Trajectory:
    """In `train`, the first losses and how each weight and the running statistics moved. Otherwise the outputs."""

    losses: list[float] = field(default_factory=list)
    weights: list[list[float]] = field(default_factory=list)
    statistics: list[float] = field(default_factory=list)
    outputs: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Trace(Request[Trajectory]):
    plan: Plan
    seed: int
    # With errors added, as large as rounding makes them.
    rounds_otherwise: bool = False


# Several ranks.


@dataclass(frozen=True)
class Join(Request[str]):
    """Answered with the backend's name. Ranks meet in `file`, or else in torchrun's store under `prefix`."""

    world_size: int
    timeout: float
    one_machine: bool
    file: str | None
    prefix: str


@dataclass(frozen=True)
class Links:
    bytes_per_s: float
    # This rank's step when it shares no gradients, where it can step so.
    alone_s: float | None


@dataclass(frozen=True)
class TimeLinks(Request[Links]):
    steps: int


@dataclass(frozen=True)
class OpenSharedStore(Request[None]):
    """torchrun's key-value store, through which the ranks' parents agree."""

    timeout: float


@dataclass(frozen=True)
class Post(Request[None]):
    key: str
    text: str


@dataclass(frozen=True)
class Read(Request[list[str | None]]):
    keys: list[str]
    wait_s: float


# The data loader.


@dataclass(frozen=True)
class Images:
    count: int
    mean_bytes: int
    # Tells a user's data sets apart. The generated set has none.
    digest: str | None


@dataclass(frozen=True)
class OpenLoader(Request[Images]):
    folder: str
    generate: bool
    pipeline: str
    size: int
    batch_size: int
    workers: int
    # For temporary files. The parent removes it, however the worker ends.
    scratch: str


@dataclass(frozen=True)
class OpenOwnLoader(Request[None]):
    """The one that a model file's `make_loader` returns."""

    model: ModelRef
    size: int
    batch_size: int
    workers: int
    scratch: str


@dataclass(frozen=True)
class Load(Request[float]):
    """The seconds that so many batches take."""

    steps: int


@dataclass(frozen=True)
class CloseLoader(Request[None]):
    """Lets the loader's processes remove their temporary files."""


# What travels besides the requests.


@dataclass(frozen=True)
class Answer:
    value: Any


@dataclass(frozen=True)
class Fault:
    # "input", "missing" (a module), or the run's status: "oom", "failed" or "invalid".
    kind: str
    message: str
    # The switch, or "precision", that is to blame.
    part: str | None = None
    traceback: str = ""


@dataclass(frozen=True)
class Progress:
    """Sent to a worker that is busy or seems stuck, whose listening thread sends back how far it has got."""

    # A count that a rank which hangs lets fall behind the others'.
    reached: int = -1
    # For the user, while it compiles.
    text: str = ""


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Exited:
    status: int | None
