"""`watch --fast` compiles a block with its checkpoint only where the results stay the same."""

import copy
from functools import partial

import pytest
import torch
from test_fast_models import DEVICE, context_with, without_kernels  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainspeed.features.watch.worker.fast import graph_calls
from trainspeed.features.watch.worker.fast.compile_backend import Backend
from trainspeed.features.watch.worker.fast.model import TrackedModel

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11"),
    pytest.mark.usefixtures("without_kernels"),
]
LAYERS = 4
BATCH = torch.linspace(0, 90, 6 * 8, device=DEVICE).sin().view(6, 8)


class Block(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.linear = nn.Linear(8, 8)
        self.then = then
        self.gradient_checkpointing = True
        self._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)

    def compute(self, hidden, scale):
        noisy = nn.functional.dropout(self.norm(hidden), 0.3)
        return self.then(self, hidden + scale * self.linear(noisy).tanh())


class CheckpointsItsForward(Block):
    """This is how newer versions of transformers do it."""

    def forward(self, hidden, **kwargs):
        return self._gradient_checkpointing_func(partial(Block.compute, self, **kwargs), hidden)


class CheckpointsItsCall(Block):
    """This is how older versions do it."""

    forward = Block.compute

    def __call__(self, hidden, **kwargs):
        return self._gradient_checkpointing_func(partial(super().__call__, **kwargs), hidden)


class Net(nn.Module):
    def __init__(self, block_class, then):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(block_class(then) for _ in range(LAYERS))
        self.to(DEVICE)

    def forward(self, batch):
        hidden = self.first(batch)
        for block in self.blocks:
            hidden = block(hidden, scale=0.5)
        return hidden.square().mean()


def unchanged(block, hidden):
    return hidden


def with_graph_break(block, hidden):
    torch._dynamo.graph_break()
    return hidden.sin()


def with_side_effect(block, hidden):
    block.latest = hidden.detach().mean()
    return hidden.sin()


def plain_backward(net, loss):
    loss.backward()


def second_derivative(net, loss):
    (gradient,) = torch.autograd.grad(loss, net.first.weight, create_graph=True)
    gradient.square().sum().backward()


def after_an_update(net, loss):
    """An eager checkpoint allows this, and recomputes with the new weights."""
    with torch.no_grad():
        net.blocks[1].linear.weight.mul_(0.5)
    loss.backward()


def twice(net, loss):
    loss.backward(retain_graph=True)
    loss.backward()


def train_both(block_class, then, backward, monkeypatch):
    """Asserts that a step equals the plain one. Returns which graph calls were checkpoints."""
    torch.manual_seed(0)
    net = Net(block_class, then)
    twin = copy.deepcopy(net)
    model = TrackedModel(net, context_with(), on_freed=id)
    model(net, BATCH)
    model.finish_observing()
    model.selection.active = frozenset({"compile"})
    model(net, BATCH)
    assert model.latest_call and model.by_block, model.obstacles

    calls = []
    original_init = graph_calls._Call.__init__

    def recording_init(call, graph, inputs):
        calls.append(graph._is_checkpoint)
        original_init(call, graph, inputs)

    monkeypatch.setattr(graph_calls._Call, "__init__", recording_init)
    torch.manual_seed(1)
    loss = model(net, BATCH)
    with model.latest_call.settings():
        backward(net, loss)
    ours = [loss, torch.rand(1, device=DEVICE), *(weight.grad for weight in net.parameters())]
    torch.manual_seed(1)
    loss = twin(BATCH)
    backward(twin, loss)
    plain = [loss, torch.rand(1, device=DEVICE), *(weight.grad for weight in twin.parameters())]
    torch.testing.assert_close(ours, plain)
    assert all(block._gradient_checkpointing_func.func is checkpoint for block in net.blocks)
    return calls


@pytest.mark.parametrize(
    ("block_class", "backward"),
    [
        (CheckpointsItsCall, plain_backward),
        (CheckpointsItsForward, second_derivative),
        (CheckpointsItsForward, after_an_update),
        (CheckpointsItsForward, twice),
    ],
)
def test_each_block_is_called_once_and_gets_the_same_gradients(block_class, backward, monkeypatch):
    assert train_both(block_class, unchanged, backward, monkeypatch) == [True] * LAYERS


@pytest.mark.parametrize(
    ("block_class", "then"),
    [(CheckpointsItsCall, with_graph_break), (CheckpointsItsForward, with_side_effect)],
)
def test_any_other_block_is_compiled_inside_its_own_checkpoint(block_class, then, monkeypatch):
    calls = train_both(block_class, then, plain_backward, monkeypatch)
    assert len(calls) >= 2 * LAYERS and not any(calls)


@pytest.mark.parametrize("is_declined", [False, True])
def test_a_checkpoint_that_runs_eagerly_after_all_repeats_its_dropout(is_declined):
    def forward(hidden):
        dropped = checkpoint(
            lambda hidden: nn.functional.dropout(hidden).sin(), hidden, use_reentrant=False
        )
        return dropped.square().sum()

    backend = Backend(may_compile=lambda _: not is_declined, on_failure=lambda *_: None)
    gradients = []
    for function in (forward, torch.compile(forward, backend=backend)):
        hidden = BATCH.clone().requires_grad_()
        torch.manual_seed(0)
        gradients += torch.autograd.grad(function(hidden), hidden, create_graph=True)
    torch.testing.assert_close(*gradients)
