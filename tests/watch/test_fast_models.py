"""Under `watch --fast`, a change to a model is checked first, and the script sees nothing of it."""

import copy
import math
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from trainspeed.machine import Device
from trainspeed.worker.watch.fast import fusing, obstacles, remaining, turns
from trainspeed.worker.watch.fast.model import NONE, Model
from trainspeed.worker.watch.fast.speeder import Speeder
from trainspeed.worker.watch.training import Settings

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs torch 2.9")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGES = torch.linspace(0, 90, 8 * 3 * 8 * 8, device=DEVICE).sin().view(8, 3, 8, 8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, then=lambda net, features: net.head(features.flatten(1))):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout(0.1))
        self.head, self.then, self.calls = nn.Linear(144, 5), then, 0
        self.to(DEVICE)

    def forward(self, images):
        self.calls += 1
        return self.then(self, self.body(images))


def sped(net, *changes):
    """After a few calls as they were written. The speeder has only what a model needs of it."""
    speeder = Speeder.__new__(Speeder)
    settings = SimpleNamespace(graphs=lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"], autocast={})
    vars(speeder).update(
        watcher=SimpleNamespace(spend=lambda *_: None, activity=0, settings=settings),
        model_changes=NONE,
        on_trial=list(changes),
        failures={},
        is_acting=False,
        asks_for_gradients=False,
        keeps_graphs=False,
        safely=lambda action, *arguments: action(*arguments),
        device=Device(half="bf16"),
    )
    model = Model(net, speeder, id)
    for _ in range(3):
        model(net, IMAGES)
    model.settle()
    speeder.model_changes = frozenset(changes)
    return model, speeder


def test_the_script_gets_its_own_types_and_layouts_and_the_check_leaves_no_trace():
    torch.manual_seed(0)
    net = Net(lambda net, features: {"features": features, "logits": net.head(features.flatten(1))})
    model, speeder = sped(net, "bf16", "channels_last")
    twin, attributes = copy.deepcopy(net), [list(vars(layer)) for layer in net.modules()]
    torch.manual_seed(1)
    ours, random_state = model(net, IMAGES), torch.rand(1, device=DEVICE)
    torch.manual_seed(1)
    with torch.autocast(DEVICE, torch.bfloat16):
        by_hand = twin(IMAGES.contiguous(memory_format=torch.channels_last))
    assert speeder.failures == {} and random_state == torch.rand(1, device=DEVICE)
    assert all(each.dtype == torch.float32 and each.is_contiguous() for each in ours.values())
    assert torch.equal(ours["logits"], by_hand["logits"].float()) and net.calls == twin.calls == 4
    assert all(map(torch.equal, net.state_dict().values(), twin.state_dict().values()))
    assert all(weight.grad is None and weight.is_contiguous() for weight in net.parameters())
    assert [list(vars(layer)) for layer in net.modules()] == attributes


def test_evaluation_keeps_its_own_precision():
    net = Net()
    model, _ = sped(net, "bf16")
    model(net, IMAGES)
    net.eval()
    assert torch.equal(model(net, IMAGES), net(IMAGES))
    net.train().body[-1].p = 0.0
    with torch.no_grad():
        assert torch.equal(model(net, IMAGES), net(IMAGES))


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * (0.7 if gradient.dtype == torch.bfloat16 else 1))


def keeping(net, features):
    net.latest = features
    return net.head(features.flatten(1))


def out_of_memory(net, features):
    if features.dtype == torch.bfloat16:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return features


OUTSIDE = nn.Parameter(torch.ones(1, device=DEVICE))
UNSAFE = {
    "outputs differ": ("bf16", lambda net, features: (features + 1000) - 1000),
    "gradients differ": ("bf16", lambda net, features: WrongGradient.apply(features)),
    "raised RuntimeError: view": ("channels_last", lambda net, features: features.view(8, -1)),
    "other types or layouts in": ("bf16", keeping),
    "other types or layouts": ("bf16", lambda net, features: SimpleNamespace(features=features)),
    "ran out of memory": ("bf16", out_of_memory),
    "weights that are not its own": ("bf16", lambda net, features: features * OUTSIDE),
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_an_unsafe_change_is_never_used(reason):
    change, then = UNSAFE[reason]
    net = Net(then)
    model, speeder = sped(net, change)
    twin = Net(then)
    twin.load_state_dict(net.state_dict())
    results = []
    for call in (lambda: model(net, IMAGES), lambda: twin(IMAGES)):
        torch.manual_seed(1)
        result = call()
        results.append(getattr(result, "features", result))
    assert reason in speeder.failures[change] and not speeder.model_changes and OUTSIDE.grad is None
    assert torch.equal(*results) and all(map(torch.equal, net.buffers(), twin.buffers()))


def test_a_change_that_fails_only_at_a_later_batch_is_undone_without_a_trace():
    net = Net(lambda net, features: out_of_memory(net, features) if len(features) < 8 else features)
    model, speeder = sped(net, "bf16")
    model(net, IMAGES)
    assert not speeder.failures and model(net, IMAGES[:4]).dtype == torch.float32
    assert speeder.failures == {"bf16": "it ran out of memory"} and net.body[1].num_batches_tracked == 5


def test_a_change_that_fails_late_at_a_known_shape_updates_the_statistics_once():
    net = Net(lambda net, features: out_of_memory(net, features) if net.calls > 6 else features)
    model, speeder = sped(net, "bf16")
    for _ in range(3):
        model(net, IMAGES)
    twin = copy.deepcopy(net)
    assert not speeder.failures
    model(net, IMAGES), twin(IMAGES)
    assert speeder.failures == {"bf16": "it ran out of memory"}
    assert all(map(torch.equal, net.buffers(), twin.buffers()))


def test_buffers_that_the_script_resizes_or_that_cannot_be_copied_do_not_stop_a_call():
    net = Net()
    net.register_buffer("history", torch.zeros(2, device=DEVICE))
    net.register_buffer("spread", torch.zeros(1, device=DEVICE).expand(4))
    model, speeder = sped(net, "bf16")
    model(net, IMAGES)
    net.history.resize_(5).fill_(3)
    model(net, IMAGES)
    assert model.latest_way and not speeder.failures and net.history.tolist() == [3] * 5


def test_the_scripts_own_error_is_its_own():
    net = Net()
    model, speeder = sped(net, "bf16")
    model(net, IMAGES)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        model(net, IMAGES[:, :, :6])
    assert raised.value.__context__ is None and not speeder.failures


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_model_that_checkpoints_is_checked_too(is_reentrant):
    net = Net(lambda net, features: checkpoint(net.head, features.flatten(1), use_reentrant=is_reentrant))
    model, speeder = sped(net, "bf16")
    model(net, IMAGES).sum().backward()
    assert not speeder.failures and model.latest_way


@pytest.fixture
def without_kernels(monkeypatch):
    compile_ = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda call, dynamic, options: compile_(call, backend="eager", dynamic=dynamic)
    )


@pytest.mark.slow
def test_a_model_that_is_compiled_again_and_again_is_undone(without_kernels):
    net = Net(lambda net, features: features * net.calls)
    model, speeder = sped(net, "compile")
    for _ in range(7):
        model(net, IMAGES)
    assert speeder.failures == {"compile": "it was compiled again and again"} and net.calls == 10


def test_a_rare_shape_and_a_gradient_penalty_are_not_compiled_and_a_saved_model_is_plain(without_kernels):
    net = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh()).to(DEVICE)
    model, speeder = sped(net, "compile", "rewrite")
    ways = [(model(net, each), model.latest_way)[1] for each in (IMAGES, IMAGES[:3], IMAGES.clone().requires_grad_())]
    assert [bool(way) for way in ways] == [True, False, False] and not speeder.failures
    assert b"trainspeed" not in pickle.dumps(net)


def test_the_check_does_not_count_as_a_reader_of_a_models_logits(without_kernels):
    def with_loss(net, features):
        logits = net.words(features.flatten(1))
        return nn.functional.cross_entropy(logits, torch.arange(8, device=DEVICE)), logits

    net = Net(with_loss)
    net.words = nn.Linear(144, 8192, device=DEVICE)
    model, speeder = sped(net, "compile")
    model.by_block = True
    _, logits = model(net, IMAGES)
    assert not speeder.failures and not logits.value.product.is_made


@pytest.mark.gpu
def test_cuda_graphs_train_a_gan_as_it_was_written():
    """Its generator's pass stays open across a backward pass, and its critic's gradients add up over two."""

    def trained(changes):
        torch.manual_seed(0)
        nets = [
            nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.Tanh()).cuda()
            for _ in range(2)
        ]
        (first, speeder), optimizers, kept = (
            sped(nets[0], *changes),
            [torch.optim.SGD(net.parameters(), 0.1) for net in nets],
            [],
        )
        second = Model(nets[1], speeder, id)
        with mock.patch.object(speeder, "model_changes", NONE):
            [second(nets[1], IMAGES) for _ in range(3)]
        second.settle()
        vars(speeder).update(models={0: first, 1: second})

        def learn(images, target):
            kept.append(verdict := second(nets[1], images))
            with speeder.backward(False, False, True):
                (verdict - target).square().mean().backward()

        for step in range(8):
            nets[1].zero_grad()
            learn(IMAGES + step, 1)
            fake = first(nets[0], IMAGES * step)
            learn(fake.detach(), 0)
            optimizers[1].step()
            nets[0].zero_grad()
            learn(fake, 1)
            optimizers[0].step()
        assert not speeder.failures and bool(first.latest_way) == bool(changes)
        return kept, [net.state_dict() for net in nets]

    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.testing.assert_close(trained(["compile", "cuda_graph"]), trained([]), atol=5e-3, rtol=5e-3)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize(("passes", "is_compiled"), [([[0, 1]], True), ([[0]], False), ([[0], [1]], False)])
def test_a_model_is_compiled_whole_only_if_all_its_results_go_into_one_backward_pass(passes, is_compiled, monkeypatch):
    monkeypatch.setattr(obstacles.places, "own_code_mentions", lambda *_: False)
    net = Net(lambda net, features: (features, net.head.bias * 2))
    speeder = sped(net)[1]
    model = Model(net, speeder, id)
    results = model(net, IMAGES)
    for number, used in enumerate(passes):
        speeder.watcher.activity = number
        sum(results[index].sum() for index in used).backward()
    assert (obstacles.of("compile", model, speeder) is None) == is_compiled


def test_a_decoders_cache_is_seen_under_any_name():
    cache = type("DynamicCache", (), {})()
    forms = [{"cache": cache}, {"past_key_values": cache}, {"cache": None}]
    for form, has_cache in zip(forms, (True, True, False), strict=True):
        net = Net(lambda net, features, form=form: form | {"x": features})
        assert (obstacles.of("bf16", *sped(net)) == obstacles.GIVES_CACHE) == has_cache


def test_the_name_of_a_layer_in_an_edit_is_python_that_gives_it():
    layers = nn.ModuleList([nn.Tanh(), nn.Tanh()])
    named = nn.ModuleDict({"plain": nn.Tanh(), "two words": nn.Tanh(), "in": nn.Tanh()})
    settings = Settings()
    settings.note_model_names()
    for layer in (*layers, *named.values()):
        assert eval(settings.model_names[layer]) is layer


def test_a_check_does_not_move_a_moving_average():
    def then(net, features):
        net.average.data.mul_(0.5)
        return features

    net = Net(then)
    net.average = nn.Parameter(torch.ones(2**17, device=DEVICE), requires_grad=False)
    model, _ = sped(net, "channels_last")
    model(net, IMAGES)
    assert model.latest_way and net.average[0] == 0.5**4


def test_a_weight_that_a_closure_trains_for_the_first_time_gets_a_plain_update():
    layer, ours = nn.Linear(2, 2).to(DEVICE), fusing.Fusing()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1, 0.9)
    for trains_bias in (False, False, True):
        layer.bias.requires_grad_(trains_bias)
        ours.before_update(optimizer, has_closure=True)
        optimizer.step(lambda: layer(IMAGES[0, 0, :2, :2]).sum().backward())
        ours.after_update()
    assert len(optimizer.state) == 2


@pytest.mark.slow
def test_what_the_script_does_itself_is_respected():
    def reason(net, change="bf16"):
        model, speeder = sped(net)
        return obstacles.of(change, model, speeder) or ""

    hooked, halved = Net(), Net()
    hooked.head.register_forward_hook(lambda *_: None)
    halved.unused = nn.Linear(1, 1).to(DEVICE).bfloat16()
    assert reason(Net()) == "" and "hooks" in reason(hooked) and "weights' type" in reason(halved)
    assert "sigmoid" in reason(Net(lambda net, features: features.sigmoid().view(-1)))
    assert "already" in reason(Net().to(memory_format=torch.channels_last), "channels_last")
    with torch.autocast(DEVICE, torch.bfloat16):
        assert "autocast" in reason(Net())
    assert "compiles" in obstacles.of_all_changes(sped(hooked)[0], nn.Sequential(torch.compile(Net())))


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, torch.optim.Adam, lambda weights: torch.optim.SGD(weights, 0.1, 0.9)]
)
def test_a_fused_update_leaves_the_optimizer_as_the_script_has_it(kind):
    def trained(is_fused):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)).to(DEVICE)
        optimizer, ours, were_fused = kind(layers.parameters()), fusing.Fusing(), []
        for step in range(8):
            optimizer.zero_grad()
            sum(layer(IMAGES[0, :, :3, 0]).square().sum() for layer in layers[: 1 + step % 3]).backward()
            if is_fused and step != 5:
                ours.before_update(optimizer)
            were_fused.append(optimizer.param_groups[0]["fused"])
            optimizer.step()
            ours.after_update()
        return optimizer, layers, were_fused

    (own, plain, _), (optimizer, layers, were_fused) = trained(False), trained(True)
    assert were_fused == [None, None, None, True, True, None, True, True] and fusing.obstacle(own) is None
    assert optimizer.state_dict()["param_groups"] == own.state_dict()["param_groups"]
    torch.testing.assert_close(
        [optimizer.state_dict()["state"], layers.state_dict()], [own.state_dict()["state"], plain.state_dict()]
    )


def test_the_steps_that_remain_are_read_from_the_scripts_loops():
    options, loader, found = SimpleNamespace(epochs=4), DataLoader(range(10), 2), []

    def train():
        for _index, _batch in enumerate(loader):
            steps = remaining.steps()
        return steps

    for epoch in range(1, options.epochs + 1):
        found.append((epoch, train()))
    while len(found) == 4:
        found.append(train())
    assert found == [(1, 20), (2, 15), (3, 10), (4, 5), math.inf]


@pytest.mark.parametrize(
    ("gains", "are_alike", "verdict"),
    [
        ([1.5], True, True),
        ([1.5], False, None),
        ([1.1], True, None),
        ([0.7], True, False),
        ([1.03, 1.032], True, True),
        ([1.001, 1.002], True, False),
        ([1.2, 0.9], True, None),
        ([1.2, 0.9] * 3, True, False),
    ],
)
def test_a_change_is_kept_only_if_its_gain_stands_out_from_the_noise(gains, are_alike, verdict):
    assert turns.is_faster(gains, are_alike) is verdict
