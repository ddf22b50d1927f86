"""Tests that the inputs of checkpointed blocks leave the GPU, and that the training is the same.

Without a GPU, `LateLink` stands in for the link to the host.
"""

import copy
import gc

import pytest
import torch
from harness import DEVICE, ON_GPU, gradients, needs_recent_torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import trainspeed
from trainspeed.accelerate.compiled_blocks import offloading

pytestmark = needs_recent_torch
LAYERS = 5
WIDTH = 32
INPUT_BYTES = 2 * 6 * WIDTH * 2


class LateLink:
    """Makes each copy only when it is waited for, so a missing wait gives NaN."""

    def __init__(self):
        self.free_bytes = 2**30
        self.running_copies = 0

    def is_capturing(self):
        return False

    def empty_host_tensor(self, like):
        return torch.empty_like(like)

    def start_copy(self, source, destination):
        destination.data.fill_(torch.nan)
        self.running_copies += 1

        def wait():
            destination.data.copy_(source)
            self.running_copies -= 1

        return wait


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).relu())


@pytest.fixture
def link(monkeypatch):
    """Makes every block large enough. It skips generating kernels, which would take a minute."""
    original_compile = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, dynamic, **_: original_compile(
            function, backend="aot_eager", dynamic=dynamic
        ),
    )
    monkeypatch.setattr(offloading, "MIN_WEIGHTS_PER_FEATURE", 1)
    link = offloading.HostLink(torch.device("cuda", 0)) if ON_GPU else LateLink()
    monkeypatch.setattr(offloading, "fast_host_link", lambda device: link)
    return link


def plain_and_offloading(width=WIDTH, checkpointing=True):
    torch.manual_seed(0)
    plain = nn.Sequential(*(Block(width) for _ in range(LAYERS))).to(DEVICE, torch.bfloat16)
    model = trainspeed.accelerate(copy.deepcopy(plain), checkpointing=checkpointing)
    return plain, trainspeed.accelerate.compile_blocks(model)


def batch(seed=0, shape=(2, 6, WIDTH)):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(DEVICE, torch.bfloat16)


def run_blocks(model, hidden):
    """Returns the output, and weak references to the memory of the blocks' inputs."""
    inputs = []
    for block in model:
        inputs.append(StorageWeakRef(hidden.untyped_storage()))
        hidden = block(hidden)
    return hidden, inputs


def count_alive(storages):
    gc.collect()
    return sum(not storage.expired() for storage in storages)


def loss_of(output):
    return output.float().square().mean()


def twice_forward(model):
    (loss_of(model(batch(0))) + loss_of(model(batch(1)))).backward()


def twice_backward(model):
    loss = loss_of(model(batch()))
    loss.backward(retain_graph=True)
    loss_of(model(batch(1))).backward()
    loss.backward()


def first_forward_first(model):
    first, second = loss_of(model(batch(0))), loss_of(model(batch(1)))
    first.backward()
    second.backward()


def partly_backward(model):
    loss_of(model(batch())).backward(inputs=list(model[3].parameters()))


def under_other_hooks(model):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(model(batch()))
    loss.backward()


@pytest.mark.parametrize(
    "train",
    [
        twice_backward,
        *(
            pytest.param(train, marks=pytest.mark.slow)
            for train in (twice_forward, first_forward_first, partly_backward, under_other_hooks)
        ),
    ],
)
def test_the_gradients_are_the_same_and_the_host_memory_is_given_back(link, train):
    plain, model = plain_and_offloading()
    free_bytes = link.free_bytes
    train(plain)
    train(model)
    torch.testing.assert_close(gradients(model), gradients(plain))
    gc.collect()
    assert link.free_bytes == free_bytes
    assert getattr(link, "running_copies", 0) == 0


def test_only_the_last_input_stays_on_the_device(link):
    _, model = plain_and_offloading()
    model(batch())  # Compiling keeps its example inputs for a while.
    output, inputs = run_blocks(model, batch())
    assert output.requires_grad and count_alive(inputs) == 1
    assert "offloaded the inputs of 4 checkpointed blocks" in trainspeed.accelerate.explain(model)


def test_inputs_beyond_the_share_of_host_memory_stay_on_the_device(link):
    plain, model = plain_and_offloading()
    model(batch())
    link.free_bytes = 2.5 * INPUT_BYTES
    output, inputs = run_blocks(model, batch())
    assert count_alive(inputs) == LAYERS - 2
    loss_of(output).backward()
    loss_of(plain(batch())).backward()
    torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.slow
def test_if_memory_cannot_be_pinned_the_training_goes_on(link, monkeypatch):
    def refuse(like):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(link, "empty_host_tensor", refuse)
    plain, model = plain_and_offloading()
    twice_forward(plain)
    twice_forward(model)
    torch.testing.assert_close(gradients(model), gradients(plain))
    assert "offloaded" not in trainspeed.accelerate.explain(model)


def test_an_input_that_is_modified_before_its_copy_raises_as_in_pytorch(link):
    _, model = plain_and_offloading()
    hidden = model[0](batch())
    hidden += model[1](hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss_of(model[2](hidden)).backward()


def test_small_blocks_and_those_without_checkpointing_are_left_alone(link, monkeypatch):
    _, checkpointed = plain_and_offloading()
    _, not_checkpointed = plain_and_offloading(checkpointing=False)
    assert offloading.is_worth_offloading(checkpointed[0], batch())
    assert not offloading.is_worth_offloading(not_checkpointed[0], batch())
    monkeypatch.setattr(offloading, "MIN_WEIGHTS_PER_FEATURE", 4 * WIDTH + 1)
    assert not offloading.is_worth_offloading(checkpointed[0], batch())


@pytest.mark.slow
def test_the_code_that_estimate_prints_offloads_too(link):
    peft = pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=WIDTH,
        intermediate_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear")).train()
    trainspeed.accelerate.compile_blocks(trainspeed.accelerate(model, checkpointing=True))
    tokens = torch.arange(12, device=DEVICE).view(2, 6)
    free_bytes = link.free_bytes
    loss = model(input_ids=tokens, labels=tokens).loss
    assert free_bytes - link.free_bytes == (LAYERS - 1) * INPUT_BYTES
    loss.backward()
    assert link.free_bytes == free_bytes


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_copies_of_large_inputs(link):
    plain, model = plain_and_offloading(width=256)
    shape = (16, 4096, 256)
    static_batch = batch(0, shape)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        loss_of(model(static_batch)).backward()
    model.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output, inputs = run_blocks(model, static_batch)
        assert count_alive(inputs[1:]) == 1
        loss_of(output).backward()
    for seed in (1, 2):
        static_batch.copy_(batch(seed, shape))
        graph.replay()
        plain.zero_grad()
        loss_of(plain(static_batch)).backward()
        torch.testing.assert_close(gradients(model), gradients(plain))
