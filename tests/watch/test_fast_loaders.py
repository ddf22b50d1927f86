"""Under `watch --fast`, a loader gets other workers only where every sample still comes once and in its place."""

import itertools
import os
import random
import signal
import sqlite3

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

from trainspeed.worker.watch.fast import feeding, state
from trainspeed.worker.watch.fast.feeding import Feeder
from trainspeed.worker.watch.fast.pools import Pool, Workers

pytestmark = [pytest.mark.posix("fork"), pytest.mark.filterwarnings("ignore")]
TWO = Workers(2, False)
SEEN = []


class Numbers(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes, offset=0)

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index + self.offset


def served(loader, epochs, workers_at=lambda step: TWO, between=lambda step: None):
    """Its batches, as our hooks would have them served, and its feeder. No feeder acts if `workers_at` is None."""
    torch.manual_seed(0)
    feeder, batches = Feeder(loader), []
    for _ in range(epochs):
        iterator = feeder.new_iterator() or iter(loader)
        while True:
            between(len(batches))
            feeder.workers = (workers_at and not feeder.fault and workers_at(len(batches))) or None
            feeder.attend(iterator)
            if (batch := next(iterator, None)) is None:
                break
            batches.append(torch.as_tensor(batch).tolist())
    return [*batches, torch.rand(1).item()], feeder


LOADERS = {
    "no workers": {"batch_size": 3, "shuffle": True},
    "workers": {"batch_size": 3, "shuffle": True, "num_workers": 1, "drop_last": True},
    "persistent": {"batch_size": 3, "shuffle": True, "num_workers": 1, "persistent_workers": True},
    "unbatched": {"batch_size": None, "sampler": WeightedRandomSampler([1.0] * 23, 9)},
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_batches_and_the_random_state_are_the_scripts_own_whenever_the_workers_change(kind):
    chance = random.Random(0)
    plan = [each for _ in range(9) for each in [chance.choice([None, TWO, Workers(1, False)])] * chance.randint(1, 6)]
    own, _ = served(DataLoader(Numbers(), **LOADERS[kind]), 3, None)
    ours, feeder = served(DataLoader(Numbers(), **LOADERS[kind]), 3, lambda step: plan[step % len(plan)])
    assert ours == own and feeder.fault is None and feeder.worker_ids()


class Counting(Numbers):
    def __getitem__(self, index):
        self.offset += 1
        return index + self.offset


class Noting(Numbers):
    def __getitem__(self, index):
        SEEN.append(index)
        return index


class OnlyHere(Numbers):
    def __getitem__(self, index):
        if index > 9 and os.getpid() != self.process:
            self.fail()
        return index


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (Counting, "keeps state"),
        (Noting, "keeps state"),
        (lambda: OnlyHere(process=os.getpid(), fail=lambda: 1 / 0), "ZeroDivisionError"),
        pytest.param(
            lambda: OnlyHere(process=os.getpid(), fail=lambda: os._exit(1)),
            "our workers failed",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_when_our_workers_fail_the_script_still_gets_every_batch(make, fault):
    own, _ = served(DataLoader(make(), 3), 2, None)
    SEEN.clear()
    ours, feeder = served(DataLoader(make(), 3), 2)
    assert ours == own and fault in feeder.fault and len(SEEN) in (0, 46)


def test_workers_that_cannot_even_be_set_up_are_our_fault(monkeypatch):
    def pool(loader, workers, seed):
        if workers:
            raise OSError("Too many open files")
        return Pool(loader, workers, seed)

    own, _ = served(DataLoader(Numbers(), 3), 2, None)
    monkeypatch.setattr(feeding, "Pool", pool)
    ours, feeder = served(DataLoader(Numbers(), 3), 2)
    assert ours == own and "Too many open files" in feeder.fault


@pytest.mark.parametrize(("step", "is_kept"), [(4, False), (8, True)], ids=["within an epoch", "between two"])
def test_a_change_that_the_script_makes_to_its_dataset_is_seen_at_once(step, is_kept):
    def run(workers_at):
        data, calls = Numbers(), itertools.count()
        change_at = step + is_kept  # An epoch's end takes a call of its own.
        return served(
            DataLoader(data, 3), 2, workers_at, lambda _: next(calls) == change_at and setattr(data, "offset", 100)
        )

    ours, feeder = run(lambda step: TWO)
    assert ours == run(None)[0] and (feeder.fault is None) == is_kept


class Ordered(Numbers):
    def __getitem__(self, index):
        return self.order[index + 1]


def test_workers_start_anew_for_each_epoch_if_a_change_to_the_dataset_could_be_missed():
    def run(workers_at):
        data, calls = Ordered(order=np.arange(10**6)), itertools.count()
        return served(DataLoader(data, 3), 2, workers_at, lambda _: next(calls) == 9 and data.order.put(5, -1))

    ours, feeder = run(lambda step: TWO)
    assert ours == run(None)[0] and not feeder.stays_alive and feeder.fault is None


def test_a_sampler_may_fill_one_list_again_and_a_kept_batch_holds_no_file():
    class Buckets:
        def __iter__(self):
            bucket = []
            for index in range(20):
                bucket.append(index)
                if len(bucket) == 4:
                    yield bucket
                    bucket.clear()

    loader = DataLoader(Numbers(), batch_sampler=Buckets())
    feeder, iterator = Feeder(loader), iter(loader)
    feeder.workers = TWO
    feeder.attend(iterator)
    batches = [next(iterator) for _ in range(5)]
    assert torch.cat(batches).tolist() == list(range(20)) and not any(batch.is_shared() for batch in batches)


def test_the_scripts_signal_handlers_do_not_run_in_our_workers():
    before = signal.signal(signal.SIGUSR1, print)
    try:
        loader = DataLoader(Numbers(), 23, collate_fn=lambda _: int(signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN))
        assert served(loader, 1)[0][0] == 1
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_batch_that_cannot_be_pickled_is_left_alone():
    feeder = Feeder(loader := DataLoader(Numbers()))
    feeder.note_batch({"make": lambda: loader}, is_first=True)
    assert "pickled" in feeder.fault


def test_the_scripts_own_errors_come_through_in_their_place():
    def indices():
        yield from ([0], [1])
        raise KeyError("the sampler's")

    for loader, error in [
        (DataLoader(Numbers(), batch_sampler=indices()), KeyError),
        (DataLoader(Subset([5, 6], [0, 1, 2])), IndexError),
    ]:
        feeder, iterator = Feeder(loader), iter(loader)
        feeder.workers = TWO
        feeder.attend(iterator)
        assert len([next(iterator), next(iterator)]) == 2
        with pytest.raises(error):
            next(iterator)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(9))


def test_what_workers_could_not_share_is_left_alone(tmp_path):
    np.savez(tmp_path / "rows.npz", rows=np.ones(3))
    with np.load(tmp_path / "rows.npz") as archive:
        assert "may not be able to share" in feeding.obstacle(DataLoader(Numbers(archive=archive)))
    with open(tmp_path / "data", "wb") as file, sqlite3.connect(":memory:") as connection:
        reasons = {
            "IterableDataset": Stream(),
            "tensors on the GPU": TensorDataset(torch.ones(3, device="meta")),
            "BufferedWriter": Subset(Numbers(file=file), [0]),
            "Connection": Numbers(sources={"main": connection}),
            "random generator": Numbers(chance=np.random.default_rng(0)),
            "list_iterator": Numbers(rest=iter([1])),
        }
        assert [word for word, data in reasons.items() if word not in feeding.obstacle(DataLoader(data))] == []
    plain = Numbers(rows=np.ones(3), folder=tmp_path, names=["a"] * 1000, scale=lambda x: x * random.random())
    assert feeding.obstacle(DataLoader(plain)) is None


def test_a_fingerprint_changes_with_a_count_anywhere():
    data = Numbers(counts=[0] * 5000, table=np.zeros(9), tensor=torch.zeros(2), cache={})
    changes = [
        lambda: None,
        lambda: data.counts.__setitem__(1234, 1),
        lambda: data.table.fill(1),
        lambda: data.tensor.add_(1),
        lambda: data.cache.update(a=1),
    ]
    prints = [(change(), state.fingerprint(data))[1] for change in changes]
    assert len(set(prints)) == len(changes) and prints[-1] == state.fingerprint(data)
