"""What only a CUDA device can show."""

import pytest

import trainspeed
from trainspeed import Config
from trainspeed.jobs.equivalence import Referee
from trainspeed.jobs.measurement import Case

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(quick):
    return lambda *arguments, **options: quick("--device", "cuda", *arguments, **options)


def test_the_card_and_its_readings_are_recorded(cli):
    pytest.importorskip("pynvml")
    row = cli("-m", "ResNet18", "--duration", 2, "--json").row
    names = "device_arch device_processors device_memory_bytes driver cuda_version cudnn_version"
    assert all(row[name] for name in f"{names} sm_clock_mhz temperature_c joules_per_sample".split()), row
    assert 20 < row["power_w"] < 1500 and 2**29 < row["peak_memory_bytes"] < 2**32


@pytest.mark.parametrize(
    ("precision", "tf32"), [("stock", (True, False)), ("fp32", (False, False)), ("tf32", (True, True))]
)
def test_fp32_is_not_one_thing(on_gpu, precision, tf32):
    assert on_gpu("--precision", precision).status == 0
    settings = trainspeed.load_runs()[0].details["settings"]
    assert (settings["tf32_convolution"], settings["tf32_matmul"]) == tf32


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16", "clip": 1.0},
        {"precision": "bf16", "optimizer": "adamw", "channels_last": True},
        {"mode": "infer"},
    ],
)
def test_a_graph_does_what_the_eager_step_does(launcher, model_file, options):
    case = Case(Config(str(model_file()), 8, device="cuda", cuda_graph=True, **options), launcher)
    case.open().close()
    assert Referee(case.model, launcher).compare(case.config).problem is None


def test_a_model_that_cannot_be_captured(on_gpu):
    named = on_gpu("--cuda-graph", forward="x.sum().item()")
    assert named.row["status"] == "failed" and "--cuda-graph failed" in named.error
    row = on_gpu("--fast", "--no-compile", forward="x.sum().item()").row
    assert (row["status"], row["cuda_graph"], row["channels_last"]) == ("ok", False, True)


def test_out_of_memory(on_gpu):
    assert on_gpu(forward="torch.empty(2**40, device=x.device)").row["status"] == "oom"


@pytest.mark.parametrize("name", ["RegNetX_400MF", "MaxVIT_t", "timm:test_vit"])
def test_models_built_on_the_card(cli, name):
    assert cli("-m", name, "-b", 2, "--steps", 1, "--warmup", 0, "--precision", "fp16").status == 0
