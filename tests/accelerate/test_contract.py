"""Checks that every rewrite gives the same results as plain PyTorch, in every situation.

examples.py has the models, and situations.py has the things that users do with them.
"""

import contextlib
import copy
import functools
import gc
import subprocess
import warnings
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import (
    DEVICE,
    HAS_KERNELS,
    ON_GPU,
    Compiler,
    assert_results_close,
    gradients,
    needs_recent_torch,
    randomized,
    treat_small_as_large,
    weighted_sum,
)
from helpers import python
from situations import SITUATIONS
from torch import distributed

import trainspeed
from examples import EXAMPLES
from trainspeed.accelerate import rewrite, torch_private

pytestmark = needs_recent_torch
ALL_EXAMPLES = list(dict.fromkeys(example for row in rewrite.REWRITES for example in EXAMPLES[row]))
EAGER_EXAMPLES = [example for example in ALL_EXAMPLES if not example.is_compiled]


@functools.cache
def build_model(example):
    torch.manual_seed(0)
    return randomized(example.build()).to(DEVICE)


def unsharded(tensor):
    """Returns the full tensor of a DTensor, and anything else unchanged."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Trial:
    """Runs an example in a situation, either with the rewrites or with plain PyTorch."""

    def __init__(self, example, is_accelerated, allows_autocast=True):
        if example.needs_kernels and not HAS_KERNELS:
            pytest.skip("needs Triton and torch 2.11")
        self.example = example
        self.is_accelerated = is_accelerated
        self.allows_autocast = allows_autocast
        wants_autocast = example.needs_autocast or (example.needs_kernels and ON_GPU)
        self.has_autocast = allows_autocast and wants_autocast
        self.compiler = Compiler()
        self.cleanup = contextlib.ExitStack()
        self.hook_calls = Counter()
        # A situation may set these two.
        self.only_evaluates = False
        self.has_own_autocast = False

    def model(self):
        model = copy.deepcopy(build_model(self.example))
        torch.manual_seed(1)
        return model

    def sample(self, dtype=torch.float32):
        return torch.randn(self.example.shape).to(DEVICE, dtype).requires_grad_()

    def accelerate(self, model):
        """Applies the rewrites, unless this is the plain side of the comparison."""
        if not self.is_accelerated:
            return model
        rewrite.install(model, map(rewrite.named, self.example.opt_in_rewrites))
        return trainspeed.accelerate(model)

    def call(self, function, x, compiles=True, model=None, then=lambda output: output):
        """Returns `then(function(x))`, with autocast and compilation if the example needs them."""

        def run(x):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self.has_autocast):
                return then(function(x))

        if compiles and self.is_accelerated and self.example.is_compiled:
            model = function if model is None else model
            dynamic = True if self.example.is_dynamic else None
            run = self.compiler(run, model, dynamic=dynamic)
        return run(x)

    def train(self, model, x=None, compiles=True):
        """Runs one step, and returns its results by name."""
        x = self.sample() if x is None else x
        self.hook_calls.clear()
        if self.only_evaluates:
            with torch.no_grad():
                return self._results_of(lambda: {"output": self.call(model, x, compiles)})

        def step():
            output = self.call(model, x, compiles)
            weighted_sum(output).backward()
            results = {"output": output, "input gradient": x.grad, "hooks": dict(self.hook_calls)}
            return results | {name: unsharded(tensor) for name, tensor in gradients(model).items()}

        return self._results_of(step)

    def _results_of(self, step):
        outcome = self.outcome(step)
        return {"raised": outcome} if isinstance(outcome, type) else outcome

    def outcome(self, function):
        """Returns the function's result, or the class of the exception that it raises."""
        try:
            return function()
        except Exception as error:
            self.last_error = error
            # The compiler raises its own exception classes for the same mistakes.
            return Exception if self.example.is_compiled else type(error)

    def count_hook_call(self, name):
        self.hook_calls[name] += 1

    def layer_groups(self):
        """Returns the groups of layer names that a situation should modify together.

        Each layer is a group of its own, unless the model would be compiled for every group.
        """
        names = [name for name, _ in build_model(self.example).named_modules()]
        return [names] if self.example.is_compiled else [[name] for name in names]

    def patched_classes(self):
        return [
            type(layer)
            for layer in build_model(self.example).modules()
            if type(layer).forward.__name__ == "<lambda>"
        ]

    def init_process_group(self):
        """Starts a process group with only this process, and returns its device mesh."""
        backend = "nccl" if ON_GPU else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        self.cleanup.callback(distributed.destroy_process_group)
        return distributed.device_mesh.init_device_mesh(DEVICE, (1,))

    def run(self, situation):
        assert torch_private.ops_have_usual_meaning(), "an earlier test has left a transform on"
        with (
            self.cleanup,
            treat_small_as_large(in_fp32=not self.has_autocast),
            self.compiler.watching(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return self._results_of(lambda: situation(self))


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


def compare(example, situation):
    """Asserts that the rewrites do not change the results, and returns the accelerated trial."""
    plain = Trial(example, is_accelerated=False)
    accelerated = Trial(example, is_accelerated=True)
    expected = plain.run(situation)
    actual = accelerated.run(situation)
    if any(name.endswith("raised") for name in actual.keys() - expected.keys()):
        raise accelerated.last_error
    if "raised" in expected:
        pytest.skip(f"plain PyTorch cannot do this either: {str(plain.last_error)[:60]}")
    exact = None
    tolerance = example.tolerance
    if plain.has_autocast or plain.has_own_autocast:
        exact = Trial(example, is_accelerated=False, allows_autocast=False).run(situation)
        tolerance = max(tolerance, 0.01)
    assert_results_close(actual, expected, exact, tolerance)
    return accelerated


def _is_quick(example, situation):
    """Returns whether `make test` runs this case, instead of `make test-slow`.

    It runs plain use of every example. Of the other situations, it runs those that do not compile,
    in one order only, on the first example of each rewrite.
    """
    if situation == "plain_use":
        return True
    is_first_example = any(example is examples[0] for examples in EXAMPLES.values())
    compiles = example.is_compiled or "compiled" in situation
    return is_first_example and not compiles and not situation.endswith("before")


def _cases():
    for example in ALL_EXAMPLES:
        for situation in SITUATIONS:
            marks = [] if _is_quick(example, situation) else [pytest.mark.slow]
            yield pytest.param(example, situation, id=f"{example.name}-{situation}", marks=marks)


# In the other situations, a layer rewrite may rightly fall back to the original code.
LAYERS_MUST_ACT_IN = (
    "plain_use",
    "deep_copy, after",
    "saved_whole, after",
    "shallow_copies",
    "ddp, before",
)


def rows_that_must_act(example, situation):
    for row in rewrite.REWRITES.values():
        is_obsolete = row.name == "recomputed_functions" and torch.__version__ >= "2.12"
        situations = ["plain_use"] if row.stage else LAYERS_MUST_ACT_IN
        if example in EXAMPLES[row.name] and situation in situations and not is_obsolete:
            yield row


@pytest.mark.parametrize(("example", "situation"), list(_cases()))
def test_rewrites_match_plain_pytorch(example, situation):
    """The rewrite must also act, or else the test would compare PyTorch with itself."""
    # Building the model skips the test if a library is missing.
    Trial(example, is_accelerated=True).model()
    rows = list(rows_that_must_act(example, situation))
    assert [row.why_unavailable() for row in rows] == [None] * len(rows)
    forwards = {}
    with contextlib.ExitStack() as stack:
        for row in rows:
            if not row.stage:
                spy = mock.patch.object(row.load(), "forward", wraps=row.load().forward)
                forwards[row.name] = stack.enter_context(spy)
        trial = compare(example, SITUATIONS[situation])
    acted = trial.compiler.acted | {name for name, forward in forwards.items() if forward.called}
    assert {row.name for row in rows} <= acted


END_OF_GRAPH = "end of graph"


def traced_calls(trial, model):
    """Returns the targets of all the calls in Dynamo's graphs, with a marker after each graph."""
    calls = []

    def backend(module, inputs):
        calls.extend(str(node.target) for node in module.graph.nodes if node.op.startswith("call"))
        calls.append(END_OF_GRAPH)
        return module.forward

    torch.compiler.reset()
    trial.run(lambda _: trial.call(torch.compile(model, backend=backend), trial.sample()))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("row", rewrite.LAYER_REWRITES, ids=lambda row: row.name)
def test_each_layer_rewrite_acts_under_the_compiler(row):
    for example in EXAMPLES[row.name]:
        trial = Trial(example, is_accelerated=True)
        accelerated = traced_calls(trial, trial.accelerate(trial.model()))
        plain = traced_calls(trial, trial.model())
        assert accelerated.count(END_OF_GRAPH) == 1
        assert accelerated != plain or row.name == "default_loss"


@pytest.mark.parametrize("example", EAGER_EXAMPLES, ids=lambda example: example.name)
@pytest.mark.slow
def test_a_deleted_model_is_freed_at_once(example):
    # A library may log an error when it is first imported. That traceback would keep the frames
    # that build the model alive, so a throwaway model is built first.
    example.build()
    trial = Trial(example, is_accelerated=True)
    model = trial.accelerate(trial.model())

    def train_and_discard_results(trial, model=model):
        trial.train(model)
        return {}

    trial.run(train_and_discard_results)
    del train_and_discard_results
    gc.collect()
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert [weight() for weight in weights] == [None] * len(weights)
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_model_that_outlives_our_modules_exits_quietly():
    code = (
        "import torch, trainspeed.accelerate.forward as forward, trainspeed\n"
        "model = trainspeed.accelerate(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2)))\n"
        "torch.kept = forward, model\n"
        "del model"
    )
    process = python(code, stderr=subprocess.PIPE)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0


@pytest.mark.slow
def test_models_saved_whole_train_in_a_new_process(tmp_path):
    files = []
    for example in EAGER_EXAMPLES:
        if example.needs_kernels and not HAS_KERNELS:
            continue
        trial = Trial(example, is_accelerated=True)
        file = tmp_path / f"{len(files)}.pt"
        torch.save([trial.accelerate(trial.model()), trial.sample(), trial.has_autocast], file)
        files.append(file)
    folder = str(Path(__file__).parent)
    code = f"sys.path.insert(0, {folder!r}); import loading; loading.main(sys.argv[1:])"
    assert python(code, *files, stdout=subprocess.PIPE).wait() == 0
    from loading import train_saved_model

    for file in files:
        assert_results_close(torch.load(file.with_suffix(".out")), train_saved_model(file))
