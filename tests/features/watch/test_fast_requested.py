"""The changes that the user requests from `watch --fast` act as the user's own edit would."""

import os
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from watching import script, watch

from trainspeed.features.watch.worker.requested import loader_workers

MIB = 2**20
LAUNCHER_VARIABLES = (*loader_workers.LOCAL_SIZE_VARIABLES, "WORLD_SIZE", "SLURM_CPUS_ON_NODE")


@pytest.fixture
def machine(monkeypatch):
    """Simulates a machine without a GPU, whose launcher and rank both have 16 cores."""
    simulated = SimpleNamespace(own_cores=16, launcher_cores=16, shared_bytes=2**40, gpus=0)
    for name in LAUNCHER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(
        loader_workers.host,
        "usable_cores",
        lambda process=0: simulated.launcher_cores if process else simulated.own_cores,
    )
    monkeypatch.setattr(loader_workers.host, "free_shared_memory", lambda: simulated.shared_bytes)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: simulated.gpus)
    return simulated


def configured(dataset, batch_size=1, **options):
    loader = DataLoader(dataset, batch_size, **options)
    loader_workers.LoaderWorkers().configure(loader)
    return loader


@pytest.mark.parametrize(
    ("variables", "own_cores", "workers"),
    [
        ({}, 16, 15),
        ({}, 2, 2),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "32"}, 16, 3),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16, 3),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x8)", "SLURM_CPUS_ON_NODE": "8"}, 8, 3),
        ({"WORLD_SIZE": "8"}, 16, 2),
    ],
    ids=["alone", "two cores", "torchrun", "mpirun", "mpirun with binding", "srun", "Lightning"],
)
def test_a_rank_gets_workers_for_its_own_share_of_the_cores(
    machine, monkeypatch, variables, own_cores, workers
):
    machine.own_cores = own_cores
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert configured(range(10_000)).num_workers == workers


@pytest.mark.filterwarnings("ignore")
def test_workers_are_never_removed_or_made_persistent_and_a_short_epoch_gets_few(machine):
    machine.gpus = 1
    loader = configured(range(16))
    assert (loader.num_workers, loader.pin_memory, loader.persistent_workers) == (2, True, False)
    assert configured(range(16), num_workers=24).num_workers == 24
    assert configured(range(7)).num_workers == 0


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(1000))


def test_an_iterable_dataset_is_left_alone(machine):
    machine.gpus = 1
    loader = configured(Stream())
    assert (loader.num_workers, loader.pin_memory) == (0, False)


class Images(Dataset):
    reads = 0

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        self.reads += 1
        return {"image": torch.rand(MIB // 4), "label": index}


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
@pytest.mark.parametrize(("batch_size", "workers"), [(64, 0), (4, 2), (1, 14)])
def test_the_batches_fit_into_a_small_dev_shm(machine, batch_size, workers):
    machine.shared_bytes = 64 * MIB
    dataset = Images()
    random_state = torch.get_rng_state()
    assert configured(dataset, batch_size).num_workers == workers
    assert dataset.reads == 0 and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.posix("fork")
@pytest.mark.slow
def test_each_request_acts_from_the_first_step():
    body = """
    from torch.utils.checkpoint import checkpoint
    class Partly(nn.Module):
        def __init__(self):
            super().__init__()
            self.rough, self.exact = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        def forward(self, x):
            x = self.rough(x)
            seen.add((torch.is_grad_enabled(), x.dtype))
            with torch.autocast("cpu", enabled=False):
                return checkpoint(self.exact, x.float(), use_reentrant=False), x
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            return torch.full((4,), level), torch.utils.data.get_worker_info() is not None
    net, seen = Partly(), set()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for level in (0.0, 1.0, 2.0):
        for x, is_from_worker in DataLoader(Rows()):
            assert is_from_worker and x[0, 0] == level and torch.backends.cuda.matmul.allow_tf32
            with torch.no_grad():
                rollout = net(x)[1].numpy()
            exact, rough = net(x)
            assert (rough.detach().numpy() == rollout).all()
            exact.sum().backward(); update()
    assert seen == {(True, torch.bfloat16), (False, torch.bfloat16)}
    """
    done = watch(
        "--fast",
        "--bf16",
        "--tf32",
        "--loader",
        "--cuda-graph",
        "--json",
        "--no-save",
        script(body),
    )
    assert done.returncode == 0, done.stderr
    assert done.row["kept"][:2] == ["bf16", "loader"] and done.row["precision"] == "bf16"
    # Before torch 2.9, --fast does not examine the model, so a CUDA graph has another reason.
    need_a_gpu = "TF32" if torch.__version__ < "2.9" else "TF32, CUDA graph"
    assert f"{need_a_gpu}: it needs an NVIDIA or AMD GPU" in done.text
    assert "Requested bf16, loader workers and pinned memory" in done.text
    assert re.search(r"Data loader \d+ workers?; memory is (not )?pinned", done.text)
    assert f"#{done.row['model_hash'][:4]} is a hash of the script's path" in done.text


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--no-bf16"], "--no-bf16 needs --fast"),
        (["--loader"], "--loader needs --fast"),
        (["--fast", "--cuda-graph", "--no-compile"], "cannot be combined with --no-compile"),
    ],
)
def test_flags_that_cannot_act_are_refused(cli, flags, error):
    done = cli("watch", *flags, script(""))
    assert done.status == 2 and error in done.err


def test_a_model_with_16_bit_weights_keeps_its_precision():
    from trainspeed.features.watch.worker.requested.autocast import Autocast

    autocast = Autocast()
    layer = nn.Linear(2, 2).half()
    assert autocast.call(nn.Module.__call__, layer, torch.ones(2).half()).dtype == torch.float16
    assert not autocast.has_trained
