"""Defines the requests that the parent process sends to a worker, and their replies.

A `Request[X]` is answered with an `X`, by the backend's method with the request's name in snake
case. For example, `time_block` answers `TimeBlock`. A feature defines its own requests in its
`messages.py`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from trainspeed.core.counts import Counts, Setup
from trainspeed.core.machine import Machine
from trainspeed.core.plan import Plan
from trainspeed.core.registry import ModelRef

Reply = TypeVar("Reply")


class Request(Generic[Reply]):
    """The base class of all requests. Its type parameter is the type of the reply."""

    # A feature's request names the module that answers it. That module has a function with the
    # request's name in snake case, which takes the backend and the request.
    answered_in: ClassVar[str | None] = None

    @classmethod
    def method(cls) -> str:
        """Returns the class's name in snake case."""
        # The pattern matches just before each capital letter except the first.
        return re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()


# Opening a device.


@dataclass(frozen=True)
class RankPlace:
    """A rank's position in its job and on its node."""

    rank: int
    local_rank: int
    # The number of ranks on this node.
    local_size: int
    node: int = 0
    # A free port, for a framework whose ranks cannot rendezvous through a file.
    port: int = 0


@dataclass(frozen=True)
class Open(Request[Machine]):
    """Opens a device, and returns a description of the machine."""

    device: str
    threads: int | None = None
    rank_place: RankPlace | None = None


# Counting a model, and timing it.


@dataclass(frozen=True)
class Inspect(Request[Counts]):
    """Builds a model, and counts its parameters and operations."""

    model: ModelRef
    input_size: int | None
    num_classes: int
    mode: str
    # The device is used only for a model that has to run on real data to be counted.
    device: str
    # The batch size matters only for a model that needs a particular one.
    batch_size: int = 2
    # True to find out what `trainspeed.accelerate` can do for the model. Only then does the worker
    # import that package.
    with_acceleration: bool = False


@dataclass(frozen=True)
class Prepared:
    """The reply to `Prepare`."""

    # The number of steps that already ran, to compile, settle the loss scale or capture a graph.
    steps: int
    setup: Setup


@dataclass(frozen=True)
class Prepare(Request[Prepared]):
    """Builds the model, the batch and the step that a plan describes."""

    plan: Plan
    # A file with the weights and the batch to start from. Both sides of `ab` share one.
    start_file: str | None = None


@dataclass(frozen=True)
class BlockTime:
    """The reply to `TimeBlock`."""

    seconds: float
    # How long the device kept working after the host had issued the last step.
    backlog_s: float
    # True if loss scaling skipped an update, in which case the block does not count.
    skipped: bool = False


@dataclass(frozen=True)
class TimeBlock(Request[BlockTime]):
    """Times a number of steps between two synchronizations of the device."""

    steps: int


@dataclass(frozen=True)
class Finished:
    """The reply to `Finish`."""

    first_step_s: float | None = None
    compile_s: float | None = None
    first_loss: float | None = None
    final_loss: float | None = None
    # The share of the trainable parameters that got a gradient.
    trained_share: float | None = None
    loss_scale: float | None = None
    peak_memory_bytes: int | None = None
    # True if GPU memory overflowed into host memory.
    spilled: bool = False
    # Under DDP, a sample of the weights, which must be the same on all ranks.
    weights: list[float] = field(default_factory=list)
    # PyTorch's settings after the steps, because a forward pass can change them too.
    setup: Setup | None = None
    # Lines that say what the rewrites changed in the model, and what they left alone and why.
    rewrites: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Finish(Request[Finished]):
    """Ends the timing. In training mode, it fails unless the model has really trained."""


# Profiling, after the timing.


@dataclass(frozen=True)
class BusyTime(Request[float | None]):
    """Profiles some steps, and returns the seconds per step during which a kernel was running."""

    steps: int


@dataclass(frozen=True)
class Profiled:
    """The reply to `Profile`. Its times are per step."""

    busy_s: float | None
    # This is stored in the run's details. It has the kernels by kind, and the trace file's name.
    details: dict[str, Any]
    forward_s: float | None = None
    backward_s: float | None = None
    update_s: float | None = None


@dataclass(frozen=True)
class Profile(Request[Profiled]):
    """Profiles some steps in full, and writes their trace to a file."""

    steps: int
    trace_file: str


# Running several ranks.


@dataclass(frozen=True)
class Join(Request[str]):
    """Joins the job's process group, and returns the name of its backend, such as "nccl"."""

    world_size: int
    timeout: float
    one_machine: bool
    # The ranks rendezvous through this file. If it is None, they use torchrun's store, with keys
    # that start with `prefix`.
    file: str | None
    prefix: str


@dataclass(frozen=True)
class Links:
    """The reply to `TimeLinks`."""

    # The bus bandwidth of an all-reduce.
    bytes_per_s: float
    # This rank's step time without synchronizing gradients, or None if it cannot run that way.
    alone_s: float | None


@dataclass(frozen=True)
class TimeLinks(Request[Links]):
    """Measures the cost of the communication between ranks."""

    steps: int


@dataclass(frozen=True)
class OpenSharedStore(Request[None]):
    """Connects to torchrun's key-value store, through which the ranks' parents communicate."""

    timeout: float


@dataclass(frozen=True)
class Post(Request[None]):
    """Sets a key in torchrun's store."""

    key: str
    text: str


@dataclass(frozen=True)
class Read(Request[list[str | None]]):
    """Reads keys from torchrun's store. A key that is still unset after `wait_s` gives None."""

    keys: list[str]
    wait_s: float


# Messages that are not requests.


@dataclass(frozen=True)
class Answer:
    """Carries the reply to a request that succeeded."""

    value: Any


@dataclass(frozen=True)
class Fault:
    """Describes why a request failed."""

    # "input" for a user's mistake, "missing" for a missing module, or else the status that the
    # run gets: "oom", "failed" or "invalid".
    kind: str
    message: str
    # The name of the switch that caused the fault, or "precision".
    part: str | None = None
    traceback: str = ""


@dataclass(frozen=True)
class Progress:
    """Says how far a worker has got.

    The parent sends an empty one to a worker that is busy or seems stuck. The worker's listener
    thread fills it in and sends it back.
    """

    # A counter that rises as the worker goes on. The rank with the lowest one is the one that hung.
    reached: int = -1
    # A status to show to the user during compilation.
    text: str = ""


@dataclass(frozen=True)
class Started:
    """Says that the worker has imported its framework and is ready for requests."""

    pid: int


@dataclass(frozen=True)
class Exited:
    """Says that the worker's process has ended. The status is None if it is unknown."""

    status: int | None
