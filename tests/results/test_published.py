"""The shipped results, and the checks against device peaks."""

import shutil
from collections import Counter
from dataclasses import replace

import pytest
from helpers import ROOT, make_run

from trainspeed.benchmark.report import similar_results
from trainspeed.core.optimizers import NO_OPTIMIZER
from trainspeed.features.estimate import matching_runs, prediction, rates, roofline
from trainspeed.features.plot.leaderboard import commands
from trainspeed.gpus import plausibility, specs
from trainspeed.results import evidence, neighbors, outliers, runfile, scaling_series
from trainspeed.results.flags import with_plausibility
from trainspeed.results.groups import group_comparable_runs
from trainspeed.results.store import Store

PUBLISHED = [runfile.read(path) for path in (ROOT / "results" / "published").rglob("*.json")]


def test_all_published_results_are_shipped_with_credit(tmp_path):
    assert Counter(run.method for run in PUBLISHED) == {
        "fms-acceleration": 4,
        "nemo-automodel": 1,
        "torchao-benchmark": 4,
        "mean-of-800-steps": 122,
        "scaling-table": 48,
        "speed-stats": 124,
        "gpu-insights-ver1": 37,
        "gpu-insights-ver2": 46,
        "llmq-benchmark": 15,
        "milabench-sizer": 29,
        "timm-benchmark": 64,
        "pytorch-gpu-benchmark": 272,
        "dlprim-benchmark": 42,
        "neusight": 28,
        "surogate-unsloth": 16,
        "torchtune": 2,
    }
    assert all(run.credit and run.ci_low_s is None and run.created_at is None for run in PUBLISHED)
    tracked = shutil.copy(ROOT / "results.db", tmp_path)
    assert {run.id for run in PUBLISHED} <= {row["id"] for row in Store(tracked).rows()}


def test_exactly_the_four_vgg_rows_are_implausible():
    doubted = {(run.model, run.device) for run in PUBLISHED if plausibility.why_impossible(run)}
    assert doubted == {(f"VGG{depth}BN", "Tesla P40") for depth in (11, 13, 16, 19)}
    assert sum("implausible" in run.flags for run in PUBLISHED) == 4


def test_only_these_published_gpus_have_no_specs():
    assert {run.device for run in PUBLISHED if not specs.lookup(run.device)} == {
        "unknown",
        "NVIDIA A100 80GB",
        "NVIDIA GeForce GTX 960",
        "AMD Radeon RX 5700",
        "AMD Radeon 680M",
        "AMD Radeon 780M",
    }


def published(method):
    return [run for run in PUBLISHED if run.method == method]


@pytest.mark.parametrize(
    ("method", "optimizer"),
    [
        ("pytorch-gpu-benchmark", NO_OPTIMIZER),
        ("dlprim-benchmark", NO_OPTIMIZER),
        ("neusight", NO_OPTIMIZER),
        ("surogate-unsloth", "adamw8bit"),
        ("torchtune", "adamw"),
    ],
)
def test_these_sources_have_only_gpu_bound_results_with_a_full_recipe(method, optimizer):
    assert {run.optimizer for run in published(method)} == {optimizer}
    for run in published(method):
        assert None not in (run.batch_size, run.input_size, run.precision, run.checkpointing)
        assert run.details["from"]
        assert not evidence.is_host_bound(run.row())
        assert run.throughput * run.step_time_s == pytest.approx(run.samples_per_step)


def test_a_result_without_an_optimizer_step_is_not_charged_for_one():
    run = next(run for run in published("dlprim-benchmark") if run.model == "VGG16")
    case = prediction.case_of_run(run.row())
    gpu = specs.lookup("Tesla T4")
    without = roofline.step_work(case.footprint, gpu, case.settings)
    with_sgd = roofline.step_work(case.footprint, gpu, {**case.settings, "optimizer": "sgd"})
    # SGD makes 11 passes over the weights, on top of the one that every step is charged.
    assert with_sgd["weights"][rates.MEMORY] / without["weights"][rates.MEMORY] == pytest.approx(12)
    assert not matching_runs.is_same_case(run.row(), {**case.settings, "optimizer": "sgd"})


def test_the_closest_command_says_how_it_differs_from_a_step_with_fp16_weights():
    run = next(run for run in published("pytorch-gpu-benchmark") if run.weight_dtype)
    command, note = commands.find_reproduction(run.row())
    assert "--precision fp16" in command
    assert "autocast instead of fp16 weights; it includes an optimizer step" in note


def test_the_gpus_with_training_results():
    names = {specs.gpu_name_of_row(run.row()) for run in PUBLISHED if run.mode == "train"}
    assert names >= {
        "Tesla T4",
        "NVIDIA L4",
        "NVIDIA GeForce RTX 4060 Ti 16GB",
        "NVIDIA GeForce RTX 4090",
        "NVIDIA GeForce RTX 5090",
        "AMD Radeon RX 6800",
        "Intel Arc A380 Graphics",
    }


def test_the_48_published_speedups_are_reproduced():
    runs = [run for run in PUBLISHED if run.method == "scaling-table"]
    computed = {}
    for series in scaling_series.find_scaling_series(
        group_comparable_runs(run.row() for run in runs)
    ):
        for group in series.groups:
            computed[group.row["id"]] = series.speedup(group)
    published = {run.id: run.details["speedup"] for run in runs}
    assert len(computed) == 48
    assert computed == pytest.approx(published, abs=0.01)


@pytest.mark.parametrize(("precision", "peak"), [("fp32", 66.9), ("stock", 494.5), ("bf16", 989)])
def test_the_share_of_the_peak_goes_by_precision(precision, peak):
    run = with_plausibility(make_run(device="NVIDIA H100 80GB HBM3", precision=precision))
    assert run.peak_share == pytest.approx(6 * 4.087156736e9 * 640 / 1e12 / peak)


@pytest.mark.parametrize(("seconds", "flags"), [(5e-4, ()), (92e-6, ("implausible",))])
def test_an_unknown_gpu_has_no_share_and_is_flagged_only_beyond_every_gpu(seconds, flags):
    run = with_plausibility(make_run(seconds))
    assert (run.peak_share, run.flags) == (None, flags)


def test_only_two_amd_gpus_are_far_below_their_specs(shipped):
    rows = {row["id"]: row for row in Store(shipped).rows()}
    assert {rows[run_id]["device"] for run_id, _ in outliers.find(list(rows.values()))} == {
        "AMD Instinct MI325X",
        "AMD Radeon RX 7700S",
    }


def test_memory_bandwidth_rules_a_time_out_too():
    assert "bandwidth" in plausibility.why_impossible(
        make_run(0.001, device="Tesla P40", macs=1, params=10**9)
    )


def comparison_lines(run, db):
    rows = Store(db).rows(neighbors.candidate_filter(run))
    return dict(similar_results.lines(run, neighbors.find(run, rows)))


def test_a_run_is_placed_among_the_published_ones(shipped):
    normal = comparison_lines(make_run(0.38, device="Tesla P40"), shipped)
    assert "167 samples/s, the median of 2 earlier runs" in normal["Same device"]
    assert "about the same" in normal["Same device"]
    assert "Likely cause" not in normal
    slow = comparison_lines(make_run(0.76, device="Tesla P40", flags=("throttled",)), shipped)
    assert "50% slower" in slow["Same device"]
    assert "throttled" in slow["Likely cause"]
    noisy = replace(make_run(0.76, device="Tesla P40"), ci_low_s=0.3, ci_high_s=1.5)
    uncertain = comparison_lines(noisy, shipped)
    assert "50% slower, but the measurements are too noisy" in uncertain["Same device"]
    assert "Likely cause" not in uncertain


def test_another_method_is_blamed_only_if_the_method_differs(db):
    earlier = make_run(0.2, method="watched")
    Store(db).save(earlier)
    faster = comparison_lines(make_run(0.1, method="watched"), db)
    assert faster["Likely cause"] == "the earlier runs were disturbed, or had a slower CPU"


def test_other_gpus_and_other_recipes_are_ratios(db):
    for run in (make_run(0.2, device="Other", batch_size=32), make_run(0.025, precision="bf16")):
        Store().save(run)
    lines = comparison_lines(make_run(0.1), db)
    assert lines["Other devices"] == "yours is 4.00 x as fast as Other (batch 32)"
    assert "Same device" not in lines
    assert "4.00 x as fast with bf16" in lines["Can go faster"]
