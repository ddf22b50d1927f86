"""Tests the search of `watch --fast` on a simulated job with a simulated clock."""

import math
from itertools import pairwise

import pytest

from trainspeed.features.watch.messages import NEVER_APPLIED, NOT_FASTER
from trainspeed.features.watch.worker.fast import budget, search, windows
from trainspeed.features.watch.worker.fast.context import Selection


class Job(Selection):
    """A simulated training job, which is the target of a search.

    `gains` gives the speedup of each possible change. Compiling takes `compile_s` the first time.
    """

    is_on_gpu = True

    def __init__(
        self,
        monkeypatch,
        gains,
        steps,
        is_length_known=False,
        compile_s=60,
        step_s=lambda step: 0.05,
        loading_s=lambda step: 0.0,
    ):
        super().__init__()
        self.gains = gains
        self.total_steps = steps
        self.is_length_known = is_length_known
        self.compile_s = compile_s
        self.step_s = step_s
        self.loading_s = loading_s
        self.failures = {}
        self.idle_changes = set()
        self.now = 0.0
        self.step = 0
        self.compiled_at = None
        for module in (budget, search):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        self.budget = budget.Budget(started_at=0.0)
        self.search = search.Search(self, self.budget, warmup_steps=2, channel=None)

    def compiles_attention(self):
        return True

    def run(self, until=None):
        while self.step < (until or self.total_steps):
            compiles = "compile" in self.active and self.compiled_at is None
            if compiles:
                self.compiled_at = self.now
                with self.budget.spending():
                    self.now += self.compile_s
            acting = self.active - self.idle_changes - self.failures.keys()
            self.used |= acting
            self.now += self.step_s(self.step) / math.prod(self.gains[change] for change in acting)
            loading_s = self.loading_s(self.step)
            self.now += loading_s
            self.step += 1
            if self.now >= self.search.sleeps_until:
                self.search.send(self.finished_step(loading_s, is_interrupted=compiles))
        return self.search

    def finished_step(self, loading_s, is_interrupted):
        return windows.Step(
            ended_at=self.now,
            event=None,
            size=1,
            loading_s=loading_s,
            training_s=0.0,
            begins_epoch=False,
            other_work=0,
            is_interrupted=is_interrupted,
        )

    def finish_observing(self):
        pass

    def end_trial(self):
        pass

    def obstacle(self, change):
        return self.failures.get(change) if change in self.gains else "impossible"

    def preparation_s(self, changes, step_s):
        return self.compile_s if "compile" in changes and self.compiled_at is None else 0

    def steps_left(self, step_s):
        return self.total_steps - self.step if self.is_length_known else math.inf

    def seconds_between(self, steps):
        return [later.ended_at - earlier.ended_at for earlier, later in pairwise(steps)]


def test_faster_changes_are_kept_and_the_speedup_is_theirs_together(monkeypatch):
    gains = {"fused_optimizer": 1.05, "channels_last": 1.3, "attention": 0.9}
    result = Job(monkeypatch, gains, steps=2000).run()
    assert result.kept == {"fused_optimizer", "channels_last"} and result.is_finished
    assert result.speedup()[:3] == pytest.approx([1.365] * 3)
    assert result.why_not_kept("attention") == f"{NOT_FASTER} (0.900 x)"


@pytest.mark.parametrize("compiles_attention", [True, False])
def test_the_rewrites_replace_the_choice_of_attention_only_if_they_reach_it(
    monkeypatch, compiles_attention
):
    job = Job(monkeypatch, {"attention": 1.2, "compile": 1.5, "rewrite": 1.1}, steps=20_000)
    job.compiles_attention = lambda: compiles_attention
    result = job.run()
    assert "rewrite" in result.kept and ("attention" in result.kept) != compiles_attention
    if compiles_attention:
        assert result.why_not_kept("attention").endswith("have taken its place")


def test_compiling_does_not_wait_for_the_speedup_of_the_smaller_changes(monkeypatch):
    job = Job(monkeypatch, {"attention": 1.2, "compile": 1.5}, steps=20_000, is_length_known=True)
    while job.compiled_at is None:
        job.run(until=job.step + 1)
    assert "attention" in job.search.kept and job.search.speedup() is None
    assert job.run().speedup()


def test_a_change_that_was_dropped_for_its_noise_is_reported_with_its_range():
    reason = search._not_faster([1.4, 0.8, 1.16])
    assert reason == f"{NOT_FASTER} (between 0.800 x and 1.40 x in 3 comparisons)"


@pytest.mark.parametrize("workers", range(2, 17))
def test_a_loader_that_delivers_in_bursts_earns_nothing(monkeypatch, workers):
    """The change saves 0.5 ms of an average step of 41 ms."""
    job = Job(
        monkeypatch,
        {"fused_optimizer": 2},
        steps=3000,
        step_s=lambda step: 0.001,
        loading_s=lambda step: 0 if step % workers else 0.04 * workers,
    )
    result = job.run()
    assert all(gain < 1.05 for _, gain in result.gains())
    assert result.speedup() is None or result.speedup().value < 1.05


@pytest.mark.parametrize("warm_step", range(5, 150, 4))
def test_a_disk_cache_that_warms_up_earns_nothing(monkeypatch, warm_step):
    job = Job(
        monkeypatch,
        {"fused_optimizer": 1.05},
        3000,
        step_s=lambda step: 0.25 if step < warm_step else 0.01,
    )
    result = job.run()
    assert math.prod(gain for _, gain in result.gains()) == pytest.approx(1.05)
    assert result.speedup().value == pytest.approx(1.05)


@pytest.mark.parametrize(
    ("steps", "is_length_known", "compiled_after_s"),
    [
        (700, False, None),
        (700, True, None),
        (5000, False, None),
        (8000, False, 300),
        (8000, True, 0),
    ],
)
def test_compiling_adds_at_most_a_fifth_unless_the_known_length_repays_it(
    monkeypatch, steps, is_length_known, compiled_after_s
):
    job = Job(monkeypatch, {"compile": 1.5}, steps, is_length_known)
    result = job.run()
    if compiled_after_s is None:
        assert job.compiled_at is None and "would take about 60 s" in result.why_not_kept("compile")
    else:
        assert job.compiled_at == pytest.approx(compiled_after_s, abs=5)
        assert result.kept == {"compile"}
        assert job.budget.spent_s == pytest.approx(60, abs=1)


def test_a_much_slower_change_costs_little(monkeypatch):
    job = Job(monkeypatch, {"channels_last": 0.2}, steps=400)
    assert not job.run().kept and 0.5 < job.budget.spent_s < 0.2 * job.budget.elapsed_s


def test_a_change_that_never_acted_is_not_kept(monkeypatch):
    job = Job(
        monkeypatch,
        {"channels_last": 1.3, "cudnn_benchmark": 1.1, "fused_optimizer": 1.2},
        steps=2000,
    )
    job.idle_changes = {"cudnn_benchmark", "fused_optimizer"}
    result = job.run()
    assert result.kept == {"channels_last"}
    assert {result.why_not_kept(change) for change in job.idle_changes} == {NEVER_APPLIED}


def test_the_speedup_is_measured_again_after_a_late_failure(monkeypatch):
    job = Job(
        monkeypatch, {"channels_last": 1.3, "compile": 2.0}, steps=20_000, is_length_known=True
    )
    assert job.run(until=2000).speedup().value == pytest.approx(2.6)
    job.failures["compile"] = "it failed"
    assert job.search.speedup() is None
    assert job.run().speedup().value == pytest.approx(1.3)
    assert job.search.why_not_kept("compile") == "it failed"


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([1.5], None),
        ([14.0, 1.0], None),
        ([14.0, 1.0, 1.0, 1.0, 1.0, 1.0], False),
        ([0.7, 0.7], False),
        ([1.03, 1.032, 1.02], True),
        ([1.001, 1.002, 1.001], False),
        ([1.2, 0.9, 1.2], None),
        ([1.2, 0.9] * 3, False),
    ],
)
def test_a_change_is_kept_only_if_its_gain_stands_out_from_the_noise(gains, verdict):
    assert windows.is_faster(gains) is verdict
