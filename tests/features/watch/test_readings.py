"""Tests updates by hand, reinforcement learning and the phases of a step.

The true times come from each script's own clock. The margins allow for a busy machine.
"""

import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from watching import plain, script, watch

import trainspeed
from trainspeed.features.watch.messages import (
    BACKWARD,
    FORWARD,
    UPDATE,
    WatchedStep,
    WatchOptions,
)
from trainspeed.features.watch.worker import training, watcher

HERE = Path(__file__).parent
MARGIN = 0.1


def printed(done, label):
    return float(re.search(rf"OUT {label} (\d+)", done.stdout)[1])


def watch_loops(*names):
    """Checks the speed of each loop, and yields its name, its own clock and its row."""
    done = watch("--json", HERE / "loops.py", *names)
    assert done.returncode == 0, done.stderr
    loops = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    assert len(done.rows) == len(names), done.stderr
    for (name, expected, clock), row, run in zip(
        loops, done.rows, trainspeed.load_runs(), strict=True
    ):
        row["passes"] = row["accumulation"] or 1
        row["updates"] = run.details["updates"]
        row["collector"] = row["collector"] and row["collector"].partition(",")[0]
        assert {key: row[key] for key in expected} == expected, name
        speed = clock["samples"] / (clock["loop"] - clock.get("evaluation", 0))
        assert row["throughput"] == pytest.approx(speed, rel=MARGIN), name
        yield name, clock, row


@pytest.mark.slow
def test_a_script_without_an_optimizer_gets_the_speed_that_it_prints():
    done = watch("--json", HERE / "cases/manual_update.py")
    assert done.row["throughput"] == pytest.approx(printed(done, "samples/s"), rel=MARGIN)
    assert (done.row["batch_size"], done.row["params"]) == (8, 17)


@pytest.mark.slow
def test_updates_by_hand_are_told_from_accumulation_and_from_other_backward_passes():
    loops = watch_loops(
        "accumulation_with_a_visible_write",
        "accumulation_with_only_a_visible_reset",
        "accumulation_with_no_visible_sign",
        "autograd_grad_with_a_gradient_penalty",
        "backward_passes_that_train_nothing_before_an_optimizer",
    )
    assert len(list(loops)) == 5


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--fast"]])
def test_updates_by_hand_give_the_same_weights_and_end_at_the_limit(options):
    Path("train.py").write_text(
        "import sys, torch\n"
        "torch.manual_seed(0)\n"
        "model = torch.nn.Linear(4, 1)\n"
        "weight = torch.ones(4, requires_grad=True)\n"
        "weights = list(model.parameters()) if sys.argv[1] == 'model' else [weight]\n"
        "for step in range(40):\n"
        "    x = torch.randn(8, 4)\n"
        "    (model(x) if sys.argv[1] == 'model' else x @ weight).square().mean().backward()\n"
        "    for each in weights:\n"
        "        each.data -= 0.1 * each.grad\n"
        "        each.grad = None\n"
        "    print(weights[0].tolist())\n"
    )
    kind = "model" if options else "tensor"
    done = watch(*options, "--steps", 30, "--json", "train.py", kind)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[:-2] == plain("train.py", kind).stdout.splitlines()[:30]
    assert (done.row["stop_reason"], done.row["optimizer"]) == ("steps", "manual")
    assert ("because the trials need a torch.optim optimizer" in done.text) == bool(options)
    assert "ended before" not in done.text


@pytest.mark.slow
def test_collecting_is_part_of_the_step_and_its_function_is_named():
    done = watch("--json", HERE / "cases/rollouts.py")
    assert done.row["throughput"] == pytest.approx(printed(done, "samples/s"), rel=MARGIN)
    share = printed(done, "collecting takes") / 100
    assert done.row["collecting_share"] == pytest.approx(share, rel=MARGIN)
    assert done.row["wall_s"]["evaluation"] == 0
    assert re.search(r"collecting takes \d+% of the step time, in collect, rollouts", done.text)


@pytest.mark.slow
def test_collecting_is_told_from_evaluation():
    for name, clock, row in watch_loops(
        "ppo_with_no_telling_names_and_an_evaluation_in_every_round",
        "ppo_in_eval_mode_with_a_callback_that_evaluates",
        "dqn_with_a_target_network_and_unnamed_evaluation_episodes",
        "validation_of_single_samples_in_training_mode",
        "validation_in_eval_mode_from_the_start",
        "rollouts_that_only_evaluate_a_policy_that_learns_offline",
        "validation_from_a_loader_in_a_function_that_collects",
    ):
        # An evaluation before the first step counts as start-up.
        assert 0.6 < row["wall_s"]["evaluation"] / clock["evaluation"] < 1.2, name
        share = clock.get("collecting", 0) / (clock["loop"] - clock["evaluation"])
        assert (row["collecting_share"] or 0) == pytest.approx(share, rel=MARGIN), name


@pytest.mark.slow
def test_a_dictionary_of_images_and_boxes_gives_the_batch_of_images():
    done = watch("--json", HERE / "cases/detector_dict.py")
    assert done.row["batch_size"] == printed(done, "batch")
    assert done.row["params"] == printed(done, "batch 8, parameters")
    assert done.row["peak_shape"] == [8, 3, 32, 32]


# The phases of a step.


class QueueClock:
    """Stands in for the CUDA events of a GPU that is far behind the host.

    An event is a list that holds the seconds of all work that was queued before it.
    """

    def __init__(self):
        self.device = torch.device("cpu")
        self.queued_s = 0.0
        self.events = 0
        self.is_finished = False

    def record_event(self):
        self.events += 1
        return [self.queued_s]

    def has_passed(self, event):
        return self.is_finished

    def seconds_between(self, first, second):
        assert self.is_finished, "Reading an event early would wait for the GPU."
        return second[0] - first[0]

    def release(self, events):
        for event in events:
            # An event that is read or released again raises an error.
            event.pop()

    def is_capturing(self):
        return False

    def refresh_stream(self):
        pass


def steps_on_a_queue(monkeypatch, program):
    """Runs 70 steps of a program. Returns the split steps, and each step's number of events."""
    clock = QueueClock()
    original_init = training.Training.__init__

    def init(self, **keywords):
        original_init(self, **keywords)
        self.clock = clock
        self.is_finding_synchronizations = False

    monkeypatch.setattr(training.Training, "__init__", init)
    monkeypatch.setattr(watcher, "_is_stream_capturing", bool)
    monkeypatch.setattr(watcher, "SEND_EVERY_S", 3600)
    follower = watcher.Watcher(WatchOptions(folder=None), training.Settings(), lambda: None)
    messages = []
    monkeypatch.setattr(follower._outbox, "write", messages.append)
    models = {name: nn.Linear(4, 1) for name in "ab"}
    optimizers = {name: torch.optim.SGD(models[name].parameters(), 0.1) for name in "ab"}
    for optimizer in optimizers.values():
        follower.note_optimizer(optimizer)

    events = []
    for _ in range(70):
        events_before = clock.events
        for action, name, seconds in program:
            if action == FORWARD:
                follower.before_forward(models[name], ((torch.ones(8, 4),), {}))
            elif action == BACKWARD:
                follower.before_backward(True, lambda *_: None)
            elif action == UPDATE:
                follower.before_update(has_closure=False)
            clock.queued_s += seconds
            follower.is_in_timed_call = False
            if action == BACKWARD:
                follower.after_backward(True)
            elif action == UPDATE:
                follower.after_update(optimizers[name])
        events.append(clock.events - events_before)
    clock.is_finished = True
    follower.stop()
    follower.flush("script")
    steps = [WatchedStep._make(step) for message in messages for step in message.steps]
    return [step for step in steps if step.phases], events


PASSES = [(FORWARD, "a", 2), ("loss", None, 1), (BACKWARD, None, 5)]
OTHER_PASSES = [(FORWARD, "b", 10), (BACKWARD, None, 20)]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ([*PASSES, ("clip", None, 1), (UPDATE, "a", 3), ("average", None, 7)], (3, 5, 4)),
        ([*PASSES, ("copy", None, 7), *PASSES, (UPDATE, "a", 3)], (6, 10, 3)),
        ([*PASSES, (UPDATE, "a", 3), *OTHER_PASSES, (UPDATE, "b", 4)], (13, 25, 7)),
        ([*PASSES, (FORWARD, "b", 10), (UPDATE, "a", 3)], None),
    ],
    ids=["clipping", "accumulation", "two optimizers", "a model call before the update"],
)
def test_the_phases_come_from_the_devices_clock(monkeypatch, program, expected):
    steps, _ = steps_on_a_queue(monkeypatch, program)
    assert len(steps) == (3 if expected else 0)
    for step in steps:
        assert step.phases == dict(zip((FORWARD, BACKWARD, UPDATE), expected, strict=True))
        assert step.seconds == sum(seconds for _, _, seconds in program)


def test_only_one_step_in_32_records_more_than_its_end(monkeypatch):
    _, events = steps_on_a_queue(monkeypatch, [*PASSES, (UPDATE, "a", 3)])
    assert sorted(events[8:40]) == [1] * 31 + [5]


TIMED_PHASES = """
class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        work("forward_s", 2)
        return x.clone()
    @staticmethod
    def backward(context, gradient):
        work("backward_s", 4)
        return gradient
model.to(device).register_forward_hook(lambda module, inputs, output: Slow.apply(output))
optimizer.register_step_pre_hook(lambda *_: work("update_s", 1))
for step in range(140):
    learn(torch.ones(8, 4, device=device)); update()
"""


@pytest.mark.slow
def test_on_a_cpu_the_phases_agree_with_the_scripts_clock():
    head = """
import atexit, collections, json
device, totals = "cpu", collections.Counter()
atexit.register(lambda: print(json.dumps(totals)))
def work(phase, units):
    began = time.perf_counter()
    time.sleep(0.006 * units)
    totals[phase] += (time.perf_counter() - began) / 140
"""
    done = watch("--json", script(head + TIMED_PHASES))
    expected = json.loads(done.stdout.splitlines()[0])
    assert {name: done.row[name] for name in expected} == pytest.approx(expected, abs=0.004)
    assert re.search(r"Phases forward pass .*, backward pass .*, update ", done.text)


@pytest.mark.gpu
def test_on_a_gpu_the_phases_are_those_of_the_queued_work():
    head = """
device = "cuda"
def work(phase, units):
    torch.cuda._sleep(10_000_000 * units)
"""
    row = watch("--json", script(head + TIMED_PHASES)).row
    shares = [row[name] / row["step_time_s"] for name in ("forward_s", "backward_s", "update_s")]
    assert shares == pytest.approx([2 / 7, 4 / 7, 1 / 7], abs=0.02)


def test_time_inside_an_optimizers_wrapper_is_not_a_slow_line():
    import sys

    import torch

    from trainspeed.features.watch.worker.stack_sampler import _is_in_optimizer

    user_frame = sys._getframe()
    found = [_is_in_optimizer(user_frame, user_frame)]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    optimizer.register_step_pre_hook(
        lambda *_: found.append(_is_in_optimizer(sys._getframe(), user_frame))
    )
    optimizer.step()
    assert found == [False, True]
