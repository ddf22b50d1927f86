"""`watch --fast` checks each change to a model or an optimizer, and hides it from the script."""

import copy
import os
import pickle
import weakref
from time import perf_counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainspeed.features.watch import messages as reasons
from trainspeed.features.watch.messages import WatchOptions
from trainspeed.features.watch.worker.fast import compile_backend, graph_calls
from trainspeed.features.watch.worker.fast.budget import Budget
from trainspeed.features.watch.worker.fast.context import Context
from trainspeed.features.watch.worker.fast.fused_optimizer import OptimizerFuser
from trainspeed.features.watch.worker.fast.model import COMPILED_CHANGES, RECOMPILES, TrackedModel

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs torch 2.9")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGES = torch.linspace(0, 90, 8 * 3 * 8 * 8, device=DEVICE).sin().view(8, 3, 8, 8)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def without_kernels(monkeypatch):
    """Compiles graphs only with AOTAutograd, which has the limits tested here, and is quick."""
    torch.compiler.reset()
    aot_eager = torch._dynamo.lookup_backend("aot_eager")

    def compile_graph(graph, inputs, options):
        # On a GPU, this option also decides how a checkpoint repeats its random numbers.
        with torch._inductor.config.patch(fallback_random=options["fallback_random"]):
            return aot_eager(graph, inputs)

    monkeypatch.setattr(torch._inductor, "compile", compile_graph)


def to_logits(net, features):
    return net.head(features.flatten(1))


class Net(nn.Module):
    def __init__(self, then=to_logits, counts_calls=True):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout2d(0.1)
        )
        self.head = nn.Linear(144, 5)
        self.other_head = nn.Linear(144, 5)
        self.then = then
        self.calls = 0 if counts_calls else None
        self.to(DEVICE)

    def forward(self, images):
        if self.calls is not None:
            self.calls += 1
        return self.then(self, self.body(images))


def context_with(remaining_s=1e6, requested=()):
    budget = Budget(perf_counter())
    budget.remaining_s = remaining_s
    return Context(
        WatchOptions(None, is_fast=True, requested=frozenset(requested)),
        budget,
        report_pause=lambda _: None,
    )


def observed(net, context=None):
    """Returns a tracked model that has observed three unchanged calls."""
    model = TrackedModel(net, context or context_with(), on_freed=id)
    for _ in range(3):
        model(net, IMAGES)
    model.finish_observing()
    return model


def changed(net, *changes, context=None):
    """Returns a model with these changes active despite any obstacle, to test later safeguards."""
    model = observed(net, context)
    model.obstacles.clear()
    model.selection.active = frozenset(changes)
    return model


def is_channels_last(features):
    return not features.is_contiguous()


def test_the_script_gets_its_own_layouts_and_the_check_leaves_no_trace():
    net = Net(lambda net, features: {"features": features, "logits": to_logits(net, features)})
    model = changed(net, "channels_last")
    twin = copy.deepcopy(net)
    attributes = [list(vars(layer)) for layer in net.modules()]
    results = []
    for call in (lambda: model(net, IMAGES), lambda: twin(IMAGES)):
        torch.manual_seed(1)
        results.append([call(), torch.rand(1, device=DEVICE)])
    torch.testing.assert_close(results[0], results[1], check_stride=True)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    assert model.applied == {"channels_last"} and net.calls == twin.calls == 4
    assert all(weight.grad is None and weight.is_contiguous() for weight in net.parameters())
    assert [list(vars(layer)) for layer in net.modules()] == attributes


def test_evaluation_runs_unchanged():
    net = Net(lambda net, features: features * (1 + is_channels_last(features) * 1e-4))
    model = changed(net, "channels_last")
    model(net, IMAGES)
    assert model.latest_call
    net.eval()
    assert torch.equal(model(net, IMAGES), net(IMAGES))
    net.train().body[-1].p = 0.0
    with torch.no_grad():
        assert torch.equal(model(net, IMAGES), net(IMAGES))


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        ctx.factor = 0.7 if is_channels_last(features) else 1
        return features.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor


def keep_features_as_attribute(net, features):
    net.latest = features
    return to_logits(net, features)


def out_of_memory(net, features):
    if is_channels_last(features):
        raise torch.OutOfMemoryError("CUDA out of memory")
    return features


def draw_by_layout(net, features):
    torch.rand(1 + 999 * is_channels_last(features))
    return features


OUTSIDE = nn.Parameter(torch.ones(1, device=DEVICE))
UNSAFE = {
    "outputs differ": lambda net, features: nn.functional.dropout(features, 0.1),
    "different random numbers": draw_by_layout,
    "gradients differ": lambda net, features: WrongGradient.apply(features),
    "raised RuntimeError: view": lambda net, features: features.view(8, -1),
    "different types or layouts in": keep_features_as_attribute,
    "different types or layouts": lambda net, features: SimpleNamespace(features=features),
    "ran out of memory": out_of_memory,
    "weights that are not its own": lambda net, features: features * OUTSIDE,
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_an_unsafe_change_is_never_used(reason):
    net = Net(UNSAFE[reason])
    model = changed(net, "channels_last")
    twin = Net(UNSAFE[reason])
    twin.load_state_dict(net.state_dict())
    results = []
    for call in (lambda: model(net, IMAGES), lambda: twin(IMAGES)):
        torch.manual_seed(1)
        result = call()
        results.append(getattr(result, "features", result))
    assert reason in model.obstacles["channels_last"] and not model.applied and OUTSIDE.grad is None
    assert torch.equal(*results) and all(map(torch.equal, net.buffers(), twin.buffers()))


def test_a_check_that_runs_out_of_memory_frees_what_it_took():
    taken = []

    def then(net, features):
        if is_channels_last(features):
            cycle = [features]
            cycle.append(cycle)
            taken.append(weakref.ref(features))
        return out_of_memory(net, features)

    net = Net(then)
    changed(net, "channels_last")(net, IMAGES)
    assert taken and [reference() for reference in taken] == [None]


@pytest.mark.parametrize("batch", [4, 8], ids=["at a new shape", "at a known shape"])
def test_a_change_that_fails_after_its_check_is_undone_without_a_trace(batch):
    net = Net()
    model = changed(net, "channels_last")
    model(net, IMAGES)
    net.then = out_of_memory
    twin = copy.deepcopy(net)
    results = []
    for call in (lambda: model(net, IMAGES[:batch]), lambda: twin(IMAGES[:batch])):
        torch.manual_seed(1)
        results.append(call())
    assert model.obstacles == {"channels_last": reasons.OUT_OF_MEMORY}
    assert torch.equal(*results) and all(map(torch.equal, net.buffers(), twin.buffers()))


def test_buffers_that_the_script_resizes_or_that_cannot_be_copied_do_not_stop_a_call():
    net = Net()
    net.register_buffer("history", torch.zeros(2, device=DEVICE))
    net.register_buffer("spread", torch.zeros(1, device=DEVICE).expand(4))
    model = changed(net, "channels_last")
    model(net, IMAGES)
    net.history.resize_(5).fill_(3)
    model(net, IMAGES)
    assert model.latest_call and not model.obstacles and net.history.tolist() == [3] * 5


def test_an_error_of_the_script_is_not_blamed_on_a_change():
    net = Net()
    model = changed(net, "channels_last")
    model(net, IMAGES)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        model(net, IMAGES[:, :, :6])
    assert raised.value.__context__ is None and not model.obstacles


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_model_that_checkpoints_is_checked_too(is_reentrant):
    net = Net(
        lambda net, features: checkpoint(net.head, features.flatten(1), use_reentrant=is_reentrant)
    )
    model = changed(net, "channels_last")
    model(net, IMAGES).sum().backward()
    assert not model.obstacles and model.latest_call


def test_a_leaf_that_the_forward_pass_makes_is_not_an_outside_weight():
    net = Net(lambda net, features: to_logits(net, features.detach().requires_grad_()))
    model = changed(net, "channels_last")
    model(net, IMAGES)
    assert not model.obstacles and model.latest_call


def test_an_input_that_the_model_makes_a_leaf_gets_its_gradient():
    class Sensitive(Net):
        def forward(self, images):
            return super().forward(images.requires_grad_())

    net = Sensitive()
    model = TrackedModel(net, context_with(), on_freed=id)
    model(net, IMAGES.clone())
    model.finish_observing()
    model.selection.active = frozenset({"channels_last"})
    images = IMAGES.clone()
    model(net, images).sum().backward()
    assert images.grad is not None and "arguments" in model.obstacles["channels_last"]


def test_a_call_that_adds_to_the_scripts_own_cache_runs_unchanged():
    class Decoder(Net):
        def forward(self, images, past=None):
            return super().forward(images)

    net = Decoder()
    model = changed(net, "channels_last")
    model(net, IMAGES, past=type("DynamicCache", (), {})())
    assert model.latest_call is None and not model.obstacles


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("wrap", [nn.Parameter, torch.Tensor.requires_grad_])
def test_an_outside_weight_is_found_inside_a_checkpoint(wrap, is_reentrant):
    outside = wrap(torch.ones(1, device=DEVICE))
    net = Net(lambda net, x: checkpoint(lambda x: x * outside, x, use_reentrant=is_reentrant))
    model = changed(net, "channels_last")
    model(net, IMAGES)
    assert "not its own" in model.obstacles["channels_last"] and outside.grad is None


def test_a_check_does_not_move_a_moving_average():
    def then(net, features):
        net.average.data.mul_(0.5)
        return features

    net = Net(then)
    net.average = nn.Parameter(torch.ones(2**17, device=DEVICE), requires_grad=False)
    model = changed(net, "channels_last")
    model(net, IMAGES)
    assert model.latest_call and net.average[0] == 0.5**4


GENERATOR = torch.Generator()
CALL_LOG = []


class Noisy(Net):
    def forward(self, images):
        CALL_LOG.append(torch.rand(1, generator=GENERATOR).item())
        return super().forward(images) * CALL_LOG[-1]


def test_a_check_leaves_the_global_variables_of_a_model_as_they_were():
    GENERATOR.manual_seed(0)
    CALL_LOG.clear()
    net = Noisy()
    model = changed(net, "channels_last")
    model(net, IMAGES)
    GENERATOR.manual_seed(0)
    assert model.latest_call
    assert [torch.rand(1, generator=GENERATOR).item() for _ in range(4)] == CALL_LOG


# Compiling.


def two_heads(net, features):
    return to_logits(net, features), net.other_head(features.flatten(1))


def both_heads(net, outputs):
    (outputs[0].square().sum() + outputs[1].sin().sum()).backward()


def one_head(net, outputs):
    outputs[0].square().sum().backward()


def penalty(net, outputs):
    loss = outputs[0].square().sum() + outputs[1].sin().sum()
    gradients = torch.autograd.grad(loss, list(net.parameters()), create_graph=True)
    (loss + sum(gradient.square().sum() for gradient in gradients)).backward()


def update_between_passes(net, outputs):
    outputs[0].square().sum().backward(retain_graph=True)
    with torch.no_grad():
        net.head.weight.mul_(0.5)
    outputs[1].sin().sum().backward()


def backward_twice(net, outputs):
    loss = outputs[0].square().sum() + outputs[1].sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()


BACKWARD_PASSES = {
    both_heads: None,
    backward_twice: None,
    one_head: reasons.UNUSED_OUTPUT,
    update_between_passes: reasons.UNUSED_OUTPUT,
    penalty: reasons.SECOND_DERIVATIVE,
}


@pytest.mark.parametrize("backward", BACKWARD_PASSES, ids=lambda backward: backward.__name__)
def test_a_compiled_model_gives_eager_gradients_in_any_later_backward_pass(
    backward, without_kernels
):
    net = Net(two_heads, counts_calls=False).double()
    images = IMAGES.double()
    model = TrackedModel(net, context_with(), on_freed=id)
    for _ in range(3):
        both_heads(net, model(net, images))
    model.finish_observing()
    model.selection.active = frozenset({"compile"})
    both_heads(net, model(net, images))
    twin = copy.deepcopy(net)

    results = []
    for module, call in ((net, lambda: model(net, images)), (twin, lambda: twin(images))):
        torch.manual_seed(1)
        module.zero_grad()
        backward(module, call())
        results.append(
            [[weight.grad for weight in module.parameters()], module.state_dict(), torch.rand(1)]
        )
    torch.testing.assert_close(results[0], results[1])
    assert "compile" in model.latest_call.changes
    assert model.obstacles.get("compile") == BACKWARD_PASSES[backward]


def test_a_compiled_backward_pass_that_runs_out_of_memory_is_run_eagerly(
    without_kernels, monkeypatch
):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    net = Net(counts_calls=False)
    net.body[-1].p = 0.0
    model = changed(net, "compile")
    twin = copy.deepcopy(net)
    loss = model(net, IMAGES).square().sum()
    monkeypatch.setattr(graph_calls._Call, "_compiled_backward", fail)
    loss.backward()
    twin(IMAGES).square().sum().backward()
    torch.testing.assert_close(net.head.weight.grad, twin.head.weight.grad, atol=1e-3, rtol=1e-4)
    assert model.obstacles["compile"] == reasons.OUT_OF_MEMORY


def test_a_loss_that_the_script_keeps_holds_no_input_and_cannot_go_backward_again(without_kernels):
    net = Net(counts_calls=False)
    model = changed(net, "compile")
    model(net, IMAGES)
    images = IMAGES.clone()
    reference = weakref.ref(images)
    logits = model(net, images)
    logits.backward(torch.ones_like(logits))
    del images
    assert "compile" in model.latest_call.changes and reference() is None
    with pytest.raises(RuntimeError, match="a second time"):
        logits.backward(torch.ones_like(logits))


def moving_buffer(net, features):
    result = features * net.scale.clone()
    net.scale.data.mul_(0.9)
    return result


NOT_COMPILED = {
    "computed from another": keep_features_as_attribute,
    "shares its memory": lambda net, features: features.chunk(2),
    "in place": moving_buffer,
    "autograd.Function": lambda net, features: WrongGradient.apply(features.contiguous()),
}


@pytest.mark.parametrize("reason", NOT_COMPILED)
def test_a_graph_that_the_script_could_tell_from_eager_code_is_not_compiled(
    reason, without_kernels
):
    net = Net(NOT_COMPILED[reason], counts_calls=False)
    net.register_buffer("scale", torch.ones(1, device=DEVICE))
    model = changed(net, "compile")
    model(net, IMAGES)
    assert reason in model.obstacles["compile"] and not model.applied


@pytest.mark.slow
def test_a_model_that_is_compiled_again_and_again_is_undone(without_kernels):
    net = Net(lambda net, features: features * (net.calls if net.calls % 20 in range(20) else 0))
    model = changed(net, "compile")
    for _ in range(12):
        model(net, IMAGES)
    assert model.obstacles == dict.fromkeys(COMPILED_CHANGES, RECOMPILES) and net.calls == 15


def test_a_rare_shape_and_a_gradient_penalty_are_not_compiled_and_a_saved_model_is_plain(
    without_kernels,
):
    net = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh()).to(DEVICE)
    model = changed(net, "compile", "rewrite")
    were_compiled = []
    for images in (IMAGES, IMAGES[:3], IMAGES.clone().requires_grad_()):
        model(net, images)
        were_compiled.append(bool(model.latest_call))
    assert were_compiled == [True, False, False] and not model.obstacles
    assert b"trainspeed" not in pickle.dumps(net)


def test_compiling_waits_until_the_budget_allows_it(without_kernels):
    context = context_with(remaining_s=0)
    net = Net(counts_calls=False)
    model = changed(net, "compile", context=context)
    model(net, IMAGES)
    assert not model.applied and context.budget.spent_s == 0
    context.budget.remaining_s = 1e6
    model(net, IMAGES)
    assert model.applied == {"compile"} and context.budget.spent_s > 0


def test_compiling_is_postponed_if_the_traced_graph_is_larger_than_expected(without_kernels):
    def long_frozen_part(net, features):
        scale = features.detach()
        for _ in range(300):
            scale = scale.cos()
        return features * scale

    context = context_with()
    net = Net(long_frozen_part, counts_calls=False)
    model = changed(net, "compile", context=context)
    first_estimate_s = model.expected_compile_s()
    context.budget.remaining_s = 4 * first_estimate_s
    model(net, IMAGES)
    assert not model.applied
    assert not model.obstacles
    assert model.expected_compile_s() >= 2 * first_estimate_s


def test_the_check_does_not_count_as_a_reader_of_a_models_logits(without_kernels):
    def with_loss(net, features):
        logits = net.words(features.flatten(1))
        return nn.functional.cross_entropy(logits, torch.arange(8, device=DEVICE)), logits

    net = Net(with_loss)
    net.words = nn.Linear(144, 8192, device=DEVICE)
    model = changed(net, "compile")
    model.by_block = True
    _, logits = model(net, IMAGES)
    assert not model.obstacles and not logits.delayed.call.is_materialized


def fail_to_compile(*_):
    raise RuntimeError("no compiler")


def test_a_loss_outside_the_model_that_fails_to_compile_runs_eagerly(without_kernels, monkeypatch):
    net = Checkpointed(is_reentrant=False)
    net.head = nn.Linear(8, 8192, device=DEVICE)
    model = trained_by_block(net)
    monkeypatch.setattr(torch._inductor, "compile", fail_to_compile)
    targets = torch.arange(8, device=DEVICE)
    loss = nn.functional.cross_entropy(model(net, ROWS)[0], targets)
    torch.testing.assert_close(loss, nn.functional.cross_entropy(net(ROWS)[0], targets))
    assert "no compiler" in model.obstacles["compile"]


ROWS = IMAGES[0, 0]


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.head = nn.Identity()
        self.is_reentrant = is_reentrant
        self.to(DEVICE)

    def forward(self, rows):
        rows = self.stem(rows)
        for block in self.blocks:
            rows = checkpoint(block, rows, use_reentrant=self.is_reentrant)
        return (self.head(rows),)


def trained_by_block(net, calls_per_step=1):
    """Returns a tracked model after its first call with compiling turned on."""
    context = context_with()
    model = TrackedModel(net, context, on_freed=id)
    for _ in range(3):
        sum(model(net, ROWS)[0].sum() for _ in range(calls_per_step)).backward()
        context.backward_passes += 1
    model.finish_observing()
    model.by_block = True
    model.selection.active = frozenset({"compile"})
    model(net, ROWS)
    net.zero_grad()
    return model


def test_a_block_that_fails_to_compile_in_the_backward_pass_runs_eagerly(
    without_kernels, monkeypatch
):
    net = Checkpointed(is_reentrant=True)
    twin = copy.deepcopy(net)
    model = trained_by_block(net)
    model.observations.has_varying_shapes = True
    loss = model(net, ROWS[:5])[0].sum()
    monkeypatch.setattr(torch._inductor, "compile", fail_to_compile)
    with model.latest_call.settings():
        loss.backward()
    twin(ROWS[:5])[0].sum().backward()
    assert "compile" in model.latest_call.changes
    torch.testing.assert_close(net.stem.weight.grad, twin.stem.weight.grad)


def test_checkpointed_blocks_are_not_compiled_if_two_calls_share_a_backward_pass(without_kernels):
    model = trained_by_block(Checkpointed(is_reentrant=False), calls_per_step=2)
    assert "several times" in model.obstacles["compile"] and not model.applied


@pytest.mark.compiler
@pytest.mark.slow
def test_a_compiled_call_rounds_to_16_bits_where_the_eager_call_does():
    """In reinforcement learning, a call with gradients is compared with an earlier one without."""

    class Policy(nn.Linear):
        def forward(self, images):
            return (super().forward(images) + 30).sin()

    net = Policy(8, 8).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        model = changed(net, "compile")
        compiled = model(net, IMAGES)
        with torch.no_grad():
            torch.testing.assert_close(compiled, net(IMAGES), atol=0.01, rtol=0)
    assert model.applied == {"compile"}


@pytest.mark.compiler
def test_a_build_that_is_killed_leaves_nothing_under_the_name_that_the_cache_looks_for(
    tmp_path, monkeypatch
):
    from torch._inductor import cpp_builder

    def killed_compiler(command, cwd):
        with open(command.split(" -o ")[1].split()[0], "wb") as file:
            file.write(b"half")
        raise KeyboardInterrupt

    compile_backend._make_cpp_builds_atomic()
    (source := tmp_path / "kernel.cpp").write_text("int kernel() { return 1; }")
    builder = cpp_builder.CppBuilder(
        "kernel", [str(source)], cpp_builder.CppOptions(), str(tmp_path)
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cpp_builder, "run_compile_cmd", killed_compiler)
        builder.build()
    assert not os.path.exists(builder.get_target_file_path())
    builder.build()
    assert os.path.getsize(builder.get_target_file_path()) > 1000


@pytest.mark.gpu
def test_cuda_graphs_train_a_gan_as_it_was_written():
    """The generator's call awaits its backward pass while the critic runs one.

    The critic's gradients accumulate over two backward passes.
    """

    def trained(requested):
        torch.manual_seed(0)
        context = context_with(requested=requested)
        nets = [
            nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.Tanh())
            for _ in "GD"
        ]
        generator, critic = (TrackedModel(net.cuda(), context, on_freed=id) for net in nets)
        optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in nets]
        verdicts = []

        def learn(images, target):
            verdicts.append(critic(nets[1], images))
            (verdicts[-1] - target).square().mean().backward()

        for step in range(8):
            nets[1].zero_grad()
            learn(IMAGES + step, 1)
            fake = generator(nets[0], IMAGES * (step + 1))
            learn(fake.detach(), 0)
            optimizers[1].step()
            nets[0].zero_grad()
            learn(fake, 1)
            optimizers[0].step()
        for model in (generator, critic):
            has_graph = "cuda_graph" in model.applied and "cuda_graph" in model.forced_changes
            assert has_graph == bool(requested), model.obstacles
        return verdicts, [net.state_dict() for net in nets]

    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.testing.assert_close(trained(["cuda_graph"]), trained([]), atol=5e-3, rtol=5e-3)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


# What the first calls show.


@pytest.mark.parametrize(
    ("passes", "is_compiled"), [([[0, 1]], True), ([[0]], False), ([[0], [1]], False)]
)
def test_a_model_is_compiled_whole_only_if_all_its_outputs_go_into_one_backward_pass(
    passes, is_compiled
):
    context = context_with()
    net = Net(lambda net, features: (features, net.head.bias * 2))
    model = TrackedModel(net, context, on_freed=id)
    outputs = model(net, IMAGES)
    for used in passes:
        context.backward_passes += 1
        sum(outputs[index].sum() for index in used).backward()
    model.finish_observing()
    assert ("compile" not in model.obstacles) == is_compiled


def test_images_that_another_output_is_computed_from_keep_their_layout():
    model = observed(Net(lambda net, features: (features, to_logits(net, features))))
    assert model.obstacles["channels_last"] == reasons.DEPENDENT_OUTPUTS


@pytest.mark.parametrize(
    ("name", "has_cache"), [("cache", True), ("past_key_values", True), ("cache", False)]
)
def test_a_decoders_cache_is_seen_under_any_name(name, has_cache):
    cache = type("DynamicCache", (), {})() if has_cache else None
    model = observed(Net(lambda net, features: {name: cache, "features": features}))
    assert ("use_cache=False" in model.obstacles.get("compile", "")) == has_cache


@pytest.mark.slow
def test_what_the_script_does_itself_is_respected():
    def reason(net):
        return observed(net).obstacles.get("channels_last", "")

    hooked = Net()
    clipping = Net()
    compiled = Net()
    hooked.head.register_forward_hook(lambda *_: None)
    clipping.head.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    compiled.other_head = torch.compile(compiled.other_head)
    assert reason(Net()) == "" and "hooks" in reason(hooked) and "hooks" in reason(clipping)
    assert "already" in reason(Net().to(memory_format=torch.channels_last))
    assert "compiles" in reason(compiled)


# The fused optimizer.

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "Adam": lambda weights: torch.optim.Adam(weights, amsgrad=True),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, 0.9),
}


def update(optimizer, fuser):
    """Returns whether the update was fused."""
    is_fused = fuser is not None and fuser.before_update(optimizer)
    optimizer.step()
    if fuser:
        fuser.after_update()
    return is_fused


def assert_same_optimizers(fused, plain):
    assert fused.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    torch.testing.assert_close(fused.state_dict()["state"], plain.state_dict()["state"])
    torch.testing.assert_close(fused.param_groups[0]["params"], plain.param_groups[0]["params"])


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_a_fused_update_leaves_the_optimizer_as_the_script_has_it(optimizer_name):
    def trained(fuser):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)).to(DEVICE)
        optimizer = OPTIMIZERS[optimizer_name](layers.parameters())
        were_fused = []
        for step in range(8):
            optimizer.zero_grad()
            used_layers = layers[: 1 + step % 3]
            sum(layer(IMAGES[0, :, :3, 0]).square().sum() for layer in used_layers).backward()
            were_fused.append(update(optimizer, None if step == 5 else fuser))
        return optimizer, were_fused

    optimizer, were_fused = trained(OptimizerFuser())
    assert were_fused == [False, False, False, True, True, False, True, True]
    assert_same_optimizers(optimizer, trained(None)[0])


def transposed(tensor):
    return tensor.T.contiguous().T


def transpose_state(optimizer, weight):
    state = optimizer.state[weight]
    state.update({name: transposed(value) for name, value in state.items() if name != "step"})


def replace_gradient(change):
    return lambda optimizer, weight: setattr(weight, "grad", change(weight.grad))


LAYOUTS = {
    "state from a checkpoint": transpose_state,
    "a transposed gradient": replace_gradient(transposed),
    "an expanded gradient": replace_gradient(lambda gradient: gradient[:1].expand(3, 4)),
    "a transposed weight": lambda optimizer, weight: setattr(
        weight, "data", transposed(weight.data)
    ),
}


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_update_is_fused_only_while_all_layouts_agree(optimizer_name, layout):
    def trained(fuser):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(3, 4, device=DEVICE))
        optimizer = OPTIMIZERS[optimizer_name]([weight])
        were_fused = []
        for step in range(4):
            weight.grad = torch.randn(3, 4, device=DEVICE)
            if step == 3:
                LAYOUTS[layout](optimizer, weight)
            were_fused.append(update(optimizer, fuser))
        return optimizer, were_fused

    optimizer, were_fused = trained(OptimizerFuser())
    assert were_fused == [False, True, True, False]
    assert_same_optimizers(optimizer, trained(None)[0])


@pytest.mark.slow
@pytest.mark.parametrize("replaces_state", [False, True])
def test_a_cuda_graph_is_given_up_if_it_would_be_recorded_at_each_call(replaces_state, monkeypatch):
    class Recurrent(nn.Linear):
        state = None

        def forward(self, inputs):
            return super().forward(inputs + self.state)

    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)
    failures = []
    backend = compile_backend.Backend(lambda _: True, lambda *failure: failures.append(failure))
    model = Recurrent(4, 4)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, options={"triton.cudagraphs": True})
    states = [torch.randn(2, 4) for _ in range(12)]
    batches = [torch.randn(2, 4) for _ in range(12)]
    for state, batch in zip(states, batches, strict=True):
        model.state = state if replaces_state else states[0]
        compiled(batch).sum().backward()
    expected = {("cuda_graph", graph_calls.REPLACED_TENSOR)} if replaces_state else set()
    assert set(failures) == expected
