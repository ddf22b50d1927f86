"""Tests how made-up steps become a run and its advice."""

import math
import pickle
import random
from dataclasses import replace

import pytest
from helpers import AMPERE, make_run

from trainspeed.core import model_counts
from trainspeed.core.config import Config
from trainspeed.core.counts import Setup
from trainspeed.core.footprint import Footprint
from trainspeed.core.machine import Host, Machine
from trainspeed.core.switches import REQUESTED_CHANGES
from trainspeed.features.watch import fitting, reporter, run_record, similar_runs
from trainspeed.features.watch.messages import (
    LEFT_OUT,
    NOT_FASTER,
    NOT_REQUESTED,
    TRIAL_ENDED,
    EditLine,
    FastResult,
    ModelEdit,
    OutlineCounts,
    OutOfMemory,
    Speedup,
    WatchedBatch,
    WatchedGrowth,
    WatchedLoader,
    WatchedMemory,
    WatchedModel,
    WatchedScript,
    WatchedStep,
)
from trainspeed.features.watch.report import advice, edits, output
from trainspeed.features.watch.report import fast as watch_fast
from trainspeed.features.watch.splitting import TrainingSplitter
from trainspeed.features.watch.timeline import MAX_BINS, MAX_BLOCKS, Timeline
from trainspeed.features.watch.worker.optimizers import Lead
from trainspeed.results.store import Store

GIB = 2**30


def step(seconds=0.1, wait_s=0.0, shape=(8, 4), tokens=None, others=0, evaluations=0, **spent):
    """Returns a step with one batch. `spent` gives the seconds of timed calls by category."""
    batch = WatchedBatch(
        optimizer=1, model=1, shape=shape, samples=shape[0], tokens=tokens, calls=1, ambiguity=None
    )
    return WatchedStep(
        seconds=seconds,
        wait_s=wait_s,
        host_s=seconds - wait_s,
        training_s=seconds - wait_s,
        loader_batches=1,
        other_batches=others,
        loader_samples=shape[0],
        batches=[batch],
        evaluations=evaluations,
        skipped=False,
        spent={(category, None): value for category, value in spent.items()},
        stack_samples=[],
    )


def make_script(**changes):
    """Returns the description of a script that needs no advice, apart from the changes."""
    machine = Machine(replace(AMPERE.device, name="NVIDIA GeForce RTX 3090"), Host(cores=16))
    defaults = {
        "autocast": "bf16",
        "is_fused": True,
        "loader": WatchedLoader(2, True, True, "a.py:1: loader"),
        "behind_share": 1.0,
        "setup": Setup("sgd"),
        "model": WatchedModel(10, 10, "fp32"),
    }
    return WatchedScript(machine, 1, **defaults | changes)


def make_training(steps, script=None, **known):
    timeline = Timeline(1)
    timeline.add(steps, is_last=True)
    return reporter.WatchedTraining(timeline, script or make_script(), "script", **known)


def as_run(training):
    return run_record.as_run(training, {"model": "x.py"}, Config(), None)


def test_pauses_are_sorted_by_their_cause():
    timeline = Timeline(5)
    steady = [step(0.1, 0.02)] * 50
    timeline.add(
        [
            step(3),
            step(0.5),
            *steady,
            step(4.08, 1, others=9),
            *steady,
            step(2.58, 0.5, restarts=2.5),
        ]
    )
    pauses = [step(1.58, checkpoints=1.5), step(9.08, compiling=0), step(2.08, evaluations=5)]
    timeline.add([*steady, *pauses, *steady], is_last=True)
    expected = {
        "start-up": 8.5,
        "data": 4,
        "step": 16.4,
        "evaluation": 6,
        "checkpoints": 1.5,
        "restarts": 2.5,
    }
    assert timeline.totals == pytest.approx(expected | {"compiling": 9, "other pauses": 0})
    assert [sample.step_time_s for sample in timeline.as_samples()] == pytest.approx(
        [0.1] * len(timeline.steady_blocks())
    )
    assert sum(map(sum, timeline.bins)) == pytest.approx(timeline.elapsed_s)


def test_a_slow_step_at_a_new_shape_is_neither_warm_up_nor_a_leak():
    """cuDNN's attention behaves like this on batches that are grouped by length."""
    script = make_script(growth=[WatchedGrowth(on_gpu=False, bytes_per_step=4e6)])
    durations = [3] * 4 + [0.2] * 96
    shrinking = [step(seconds, shape=(8, 900 - index)) for index, seconds in enumerate(durations)]
    uneven = make_training(shrinking, script)
    even = make_training([step(seconds, shape=(8, 900)) for seconds in durations], script)
    assert (uneven.timeline.warmup_steps, even.timeline.warmup_steps) == (2, 4)
    names = [[piece.name for piece in advice.advise(as_run(each), each)] for each in (uneven, even)]
    assert names == [[], ["memory_growth"]]


def test_after_a_trial_of_fast_only_the_later_steps_are_steady():
    fast = FastResult(
        ["compile"], gains=[(["compile"], 2.0)], speedup=Speedup(1.5, 1.4, 1.6, 0.1), cost_s=5.0
    )
    steps = [*[step(0.3)] * 30, *[step(0.2)] * 30, step(0.1, **{TRIAL_ENDED: 0}), *[step(0.1)] * 59]
    training = make_training(steps, make_script(fast=fast))
    run = as_run(training)
    assert (run.step_time_s, run.steps, run.details["speedup"]) == pytest.approx((0.1, 60, 1.5))
    lines = dict(watch_fast.lines(run, training))
    assert lines["Speedup"] == "1.50 x (1.40 to 1.60), from 53.33 to 80.00 samples/s"
    assert lines["Trial cost"] == "5.0 s, which the speedup repays in 100 steps"

    unfinished = as_run(make_training(steps, make_script(fast=replace(fast, speedup=None))))
    assert unfinished.details["speedup"] == 2
    assert "speedup_interval" not in unfinished.details


def test_fast_suggests_only_the_flags_that_could_act_and_would_pay():
    def suggested(limited_by, busy_share, could_request=REQUESTED_CHANGES, reason=NOT_REQUESTED):
        fast = FastResult(
            dropped=dict.fromkeys(REQUESTED_CHANGES, reason), could_request=list(could_request)
        )
        run = make_run(limited_by=limited_by, device_busy_share=busy_share)
        return {each.flag: each.gain for each in watch_fast.suggestions(run, fast, None)}

    assert suggested("device", 1.0) == {"--bf16": 2.0, "--tf32": 1.5}
    assert suggested("host", 0.4) == {"--cuda-graph": 2.5}
    assert (
        suggested("device", 1.0, could_request=["loader"])
        == suggested("device", 1.0, reason=LEFT_OUT)
        == {}
    )


@pytest.mark.parametrize(
    ("workers", "possible_workers", "wait_s", "gain"),
    [(0, 2, 0.099, 2.0), (0, 16, 0.099, 16.2), (2, 6, 0.099, 3.0), (0, 16, 0.05, 2.0)],
    ids=["two new workers", "sixteen new workers", "three times as many", "more than needed"],
)
def test_the_gain_of_the_loader_flag_is_capped_by_its_workers(
    workers, possible_workers, wait_s, gain
):
    fast = FastResult(dropped={"loader": NOT_REQUESTED}, could_request=["loader"])
    loader = WatchedLoader(workers, True, True, None, possible_workers=possible_workers)
    training = make_training([step(0.1, wait_s)] * 50, make_script(fast=fast, loader=loader))
    lines = dict(watch_fast.lines(as_run(training), training))
    assert lines["You could add"].startswith(f"--loader, for up to about {gain} x.")


def test_the_loader_flag_reports_the_workers_and_whether_memory_is_pinned():
    def loader_line(fast):
        training = make_training([step()] * 9, make_script(fast=fast))
        return dict(watch_fast.lines(as_run(training), training)).get("Data loader")

    expected = "2 workers; memory is pinned"
    assert loader_line(FastResult(["loader"], untried=["loader"])) == expected
    assert loader_line(FastResult(dropped={"loader": "/dev/shm is too small"})) == expected
    assert loader_line(FastResult(dropped={"loader": NOT_REQUESTED})) is None


def test_a_progress_line_says_that_the_script_is_still_running():
    intro = "trainspeed: your script is still running, and the report will follow when it ends."
    assert reporter._progress_line([]) == f"{intro} No optimizer step has been timed yet."
    warming_up = reporter._progress_line([make_training([])])
    assert warming_up.startswith(f"{intro} There are too few steps after the warm-up")
    steady = reporter._progress_line([make_training([step(0.1)] * 50)])
    assert steady.startswith(f"{intro} It has made 50 optimizer steps so far. Recent steps took")


def test_fast_gives_no_advice_that_a_trial_has_answered():
    def advised(reason):
        fast = FastResult(dropped={"fused_optimizer": reason})
        training = make_training(
            [step()] * 9, make_script(fast=fast, is_fused=False, setup=Setup("adamw"))
        )
        return [piece.name for piece in advice.advise(as_run(training), training)]

    assert (advised("you turned it off"), advised(f"{NOT_FASTER} (1.00 x)")) == (["fused"], [])


def test_the_edits_move_a_model_to_its_gpu_before_choosing_the_compilers_options():
    model = ModelEdit(
        "net", EditLine("a.py", 3, frozenset()), ["compile", "rewrite"], is_on_current_gpu=True
    )
    assert edits.code(make_run(), FastResult(model.changes, model_edits=[model])).splitlines() == [
        "# a.py:3, before that line:",
        "import trainspeed",
        "trainspeed.accelerate(net.cuda())",
        "net.compile(options=trainspeed.accelerate.compiler_options(net))",
    ]


@pytest.mark.parametrize(
    "lengths", [[30, 30, 30, 30, 300] * 24, [30] * 96 + [300] * 24, [300] * 24 + [30] * 96]
)
def test_a_long_step_counts_like_any_other(lengths):
    steps = [step(length / 1000, shape=(8, length), tokens=6 * length) for length in [30, *lengths]]
    run = as_run(make_training(steps))
    assert (run.throughput, run.tokens_per_s, run.details["padding_share"]) == pytest.approx(
        (8 / 0.084, 6000, 0.25)
    )
    assert not any(begins for _, begins in TrainingSplitter().split(steps, is_last=True))
    assert run.flags == ()


def test_a_stall_without_a_cause_counts_and_so_does_a_short_last_batch():
    run = as_run(
        make_training([step(), *[*[step(0.01)] * 8, step(1), step(0.005, shape=(2, 4))] * 20])
    )
    assert (run.batch_size, run.throughput) == (8, pytest.approx(74 / 1.085))


def test_batches_that_are_filled_to_a_number_of_tokens_are_one_training():
    steps = [
        step(shape=(960 // length, length), tokens=960)
        for length in (10, 20, 40)
        for _ in range(50)
    ]
    assert not any(begins for _, begins in TrainingSplitter().split(steps, is_last=True))


@pytest.mark.parametrize("stay", [0, 0.8], ids=["shuffled", "in runs"])
def test_the_interval_covers_the_true_speed_of_uneven_steps(stay):
    rng = random.Random(0)
    covered = 0
    for _ in range(100):
        lengths = [30]
        for _ in range(300):
            lengths.append(
                lengths[-1] if rng.random() < stay else rng.choice([30, 30, 30, 30, 300])
            )
        run = as_run(make_training([step(length / 1000, shape=(8, length)) for length in lengths]))
        covered += run.ci_low_s <= 0.084 <= run.ci_high_s
    assert 90 <= covered < 100


def test_bursts_of_workers_average_out_and_memory_stays_bounded():
    rng = random.Random(0)
    timeline = Timeline(1)
    sizes = []
    timeline.steps_per_round = 4
    for index in range(200):
        waits = [rng.gauss(0.2, 0.005) * (index % 4 == 0) for index in range(100)]
        timeline.add([step(0.01 + wait_s, wait_s, (8, rng.randrange(10**6))) for wait_s in waits])
        if index in (49, 199):
            sizes.append(len(pickle.dumps(timeline)))
    assert len(timeline.steady_blocks()) < MAX_BLOCKS
    assert len(timeline.bins) <= MAX_BINS + 1
    run = as_run(reporter.WatchedTraining(timeline, make_script()))
    assert (run.step_time_s, run.speedup_if_fed) == pytest.approx((0.06, 6), rel=0.01)
    assert sizes[1] < 1.3 * sizes[0]


@pytest.mark.parametrize(
    ("wait_s", "changes", "limit", "names"),
    [
        (0, {}, "device", []),
        (
            0.06,
            {"autocast": None, "is_fused": False},
            "data",
            ["workers", "mixed_precision", "fused"],
        ),
        (0, {"behind_share": 0.0, "is_fused": False}, "host", ["host", "fused"]),
        (0, {"synchronizations": ["a.py:9: total += loss.item()"]}, "device", ["synchronisation"]),
        (
            0,
            {"synchronizations": ["a.py:8: x.to(d)"], "loader": WatchedLoader(2, False, True, "")},
            "device",
            ["pin_memory"],
        ),
    ],
)
def test_the_verdict_and_the_advice_follow_from_the_observations(wait_s, changes, limit, names):
    training = make_training([step(0.1, wait_s)] * 50, make_script(**changes))
    run = as_run(training)
    assert run.limited_by == limit
    assert [piece.name for piece in advice.advise(run, training)] == names


@pytest.mark.parametrize(
    ("busy", "words"), [(0.02, "Try num_workers=33"), (0.95, "already keep 16 cores busy")]
)
def test_workers_are_judged_by_their_cpu_time(busy, words):
    training = make_training(
        [step(0.1, 0.05)] * 50, make_script(loader=WatchedLoader(16, True, True, None))
    )
    training.worker_load.busy_share = lambda: busy
    assert words in advice.advise(as_run(training), training)[0].text


def test_the_number_of_workers_that_a_script_already_has_is_never_advised():
    loader = WatchedLoader(16 * advice.MAX_WORKERS_PER_CORE, True, True, None)
    training = make_training([step(0.1, 0.05)] * 50, make_script(loader=loader))
    training.worker_load.busy_share = lambda: 0.01
    text = advice.advise(as_run(training), training)[0].text
    assert "__getitem__" in text and "Try num_workers" not in text


@pytest.mark.parametrize(("wait_s", "gets_workers"), [(0.0002, False), (0.002, True)])
def test_workers_are_not_advised_for_a_loader_that_is_faster_than_they_are(wait_s, gets_workers):
    script = make_script(loader=WatchedLoader(0, True, False, None))
    training = make_training([step(2 * wait_s, wait_s)] * 50, script)
    first = advice.advise(as_run(training), training)[0]
    assert first.name == "workers" and ("Try num_workers" in first.text) == gets_workers


@pytest.mark.parametrize(
    ("workers_that_fit", "ending"),
    [
        (None, "Try num_workers=5."),
        (5, "Try num_workers=5."),
        (3, "before you use that many. Until then, try num_workers=3."),
        (0, "enlarge /dev/shm with --shm-size=8g before you use that many."),
    ],
)
def test_no_more_workers_are_suggested_than_fit_in_shared_memory(workers_that_fit, ending):
    loader = WatchedLoader(
        2, True, True, None, free_shared_bytes=2**26, workers_that_fit=workers_that_fit
    )
    training = make_training([step(0.1, 0.045)] * 50, make_script(loader=loader))
    assert advice.advise(as_run(training), training)[0].text.endswith(ending)


@pytest.mark.parametrize("has_spilled", [False, True])
def test_spilling_to_host_memory_is_flagged_and_is_the_first_advice(has_spilled):
    training = make_training([step()] * 50, make_script(has_spilled=has_spilled, autocast=None))
    run = as_run(training)
    assert ("spilled" in run.flags) == has_spilled
    assert (advice.advise(run, training)[0].name == "spilled") == has_spilled


@pytest.mark.parametrize(
    ("variables", "precision"), [({}, "tf32"), ({"NVIDIA_TF32_OVERRIDE": "0"}, "fp32")]
)
def test_a_variable_that_turns_tf32_off_changes_the_recorded_precision(variables, precision):
    script = make_script(autocast=None, setup=Setup(tf32_convolution=True, tf32_matmul=True))
    script = replace(script, machine=Machine(AMPERE.device, Host(variables=variables)))
    assert as_run(make_training([step()] * 50, script)).precision == precision


def footprint(held_bytes, flops=0):
    return Footprint(
        product_flops=flops,
        traffic_bytes=10**8,
        held_bytes=held_bytes,
        weight_bytes=GIB,
        trained_bytes=GIB,
        operations=500,
    )


def test_mfu_counts_every_batch_at_its_own_length_or_is_left_out():
    counts = OutlineCounts(
        [8, 100], 8, 10**9, 2 * 10**10, [0, 1e8, 1e6], {"as written": footprint(1, 2 * 10**10)}
    )
    steps = [step(shape=(8, length), tokens=length) for length in [100] + [100, 300] * 20]
    training = make_training(steps, counts=counts)
    run = as_run(training)
    assert run.flops_per_sample == (2e10 + 1.2e11) / 2
    assert run.tflops == pytest.approx(80 * 7e10 / 1e12)
    assert 0 < run.peak_share < 1
    assert similar_runs.estimate_speed(run, training, [])[0].value > 0
    images = [step(shape=(8, 3, side, side)) for side in [10, 12] * 20]
    assert (
        as_run(
            make_training(images, counts=replace(counts, shape=[8, 3, 10, 10], by_length=None))
        ).tflops
        is None
    )


def test_a_model_of_the_registry_is_compared_with_its_benchmark_runs(db):
    params = model_counts.counts_by_size("ResNet50", 1000)[224].params
    stock = Setup("sgd", tf32_convolution=True, tf32_matmul=False)
    script = make_script(
        autocast=None, is_fused=False, setup=stock, model=WatchedModel(params, params, "fp32", 1000)
    )
    training = make_training([step(0.2, shape=(64, 3, 224, 224))] * 50, script)
    run = as_run(training)
    Store(db).save(make_run(0.1, device=run.device, device_type="cuda"))
    outcome = output.RunReporter(type("Arguments", (), {"db": db, "no_save": True, "json": False}))
    lines = dict(output._comparison_lines(run, training, outcome, []))
    assert "ResNet50, batch 64, 224 px" in lines["Benchmarks"]
    assert "yours is 50% slower" in lines["Same device"]


@pytest.mark.parametrize(
    ("room", "gaps", "expected"),
    [
        (14, 0, [("smaller_batch", 8), ("mixed_precision", 16), ("checkpointing", 32)]),
        (45, 2, [("allocator", 32)]),
        (4.6, 0, [("fused", 1)]),
        (3, 0, [("smaller_state", None)]),
    ],
)
def test_the_changes_that_fit_come_cheapest_first(room, gaps, expected):
    parts = {"weights": GIB, "gradients": 0, "optimizer_state": 0, "activations": GIB, "other": 0}
    failure = OutOfMemory(
        WatchedMemory(parts, "forward pass", (32, 9)), 32, GIB, int(room * GIB), gaps * GIB, GIB, 0
    )
    sizes = {"as written": 0.5 if room < 5 else 1, "autocast": 0.5, "checkpointing": 0.25}
    counts = OutlineCounts(
        [32, 9], 32, 1, 1, None, {name: footprint(math.floor(GIB * x)) for name, x in sizes.items()}
    )
    training = make_training(
        [], make_script(is_fused=False, setup=Setup("adamw")), out_of_memory=failure, counts=counts
    )
    assert [change[:2] for change in fitting.changes_that_fit(training)] == expected
    assert len(advice.advise(as_run(training), training)) == len(expected)


def test_history_and_ab_follow_a_script_through_its_changes(cli, db):
    script = {"model": "train.py", "model_hash": "ab12", "method": "watched", "input_size": None}
    before = make_run(0.2, **script)
    after = make_run(0.1, precision="bf16", batch_size=128, workers=8, **script)
    for run in (before, after):
        Store(db).save(run)
    assert "+300.0%" in cli("plot", "--history").out
    assert cli("ab", "--runs", before.id, after.id, "--json").row["ratio"] == pytest.approx(4)


@pytest.mark.parametrize(
    ("updates", "steps"),
    [
        ("DG" * 4, "D.D.D.D."),
        ("DDDG" * 3, "DDDG...G...G"),
        ("abcdefghijklmnopqrstuvwxyz" * 2, ("a" + "." * 25) * 2),
        ("A" * 30 + "B" * 22, "A" * 30 + "." * 19 + "BBB"),
        ("A" * 30 + "BAA", "A" * 30 + ".AA"),
    ],
)
def test_a_step_is_one_round_of_all_optimizers(updates, steps):
    lead = Lead()
    assert "".join(name if lead.count_update(ord(name)) else "." for name in updates) == steps


def test_a_script_without_an_input_size_is_compared_with_its_earlier_runs(db):
    earlier = as_run(make_training([step(0.1, shape=(64, 16))] * 50))
    training = make_training([step(0.2, shape=(64, 16))] * 50)
    assert earlier.input_size is None
    Store(db).save(earlier)
    outcome = output.RunReporter(type("Arguments", (), {"db": db, "no_save": True, "json": False}))
    lines = dict(output._comparison_lines(as_run(training), training, outcome, []))
    assert "yours is 50% slower" in lines["Same device"]
