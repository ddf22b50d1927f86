"""Tests whether `estimate` says if a job fits, with which settings, and how long it takes."""

import json
import re
import shlex
import subprocess

import pytest
import torch
from helpers import make_run, python

import trainspeed
from trainspeed import Config
from trainspeed.benchmark.model_case import inspection
from trainspeed.benchmark.worker.torch import counting
from trainspeed.benchmark.worker.torch.model_file import ModelFile
from trainspeed.core import model_counts, units
from trainspeed.core.footprint import TRACED_LORA_RANK
from trainspeed.features.estimate.estimates import CAVEATS
from trainspeed.features.estimate.messages import FindFootprint
from trainspeed.features.estimate.report import CAVEAT_LABELS
from trainspeed.features.estimate.worker import footprint
from trainspeed.results.store import Store

GIB = 2**30


def command_options(row):
    return row["command"].removeprefix("python TrainingBenchmark.py ")


@pytest.mark.parametrize(
    ("arguments", "gib", "tokens_per_s"),
    [
        # These were measured on an H200, and are not in this test's database.
        ("-m Llama_8B --lora 16 --checkpointing -b 2", 22.4, 6932),
        (
            "-m Llama_8B --lora 16 --checkpointing -b 1 -s 3072 --fast --weight-dtype nf4",
            6.58,
            None,
        ),
        # This is the peak without selective checkpointing.
        ("-m Flux --lora 16 --checkpointing -b 1 --fast --weight-dtype fp8", 14.85, None),
        ("-m Llama_8B --lora 16 --checkpointing -b 2 --fast", 16.24, 12_965),
        ("-m Llama_8B --lora 16 --checkpointing -b 2 --fast --weight-dtype nf4", 6.70, 12_902),
        ("-m Llama_8B --lora 16 --checkpointing -b 2 --fast --weight-dtype fp8", 9.82, 18_390),
        ("-m Llama_8B --lora 16 -b 2 -s 4096 --fast", 50.12, 16_250),
        ("-m Llama_1B --precision bf16", None, 38_559),
    ],
)
def test_against_measured_runs(estimate, arguments, gib, tokens_per_s):
    row = estimate(f"{arguments} --on H200").row
    assert row["basis"] == "estimated"
    assert tokens_per_s is None or row["tokens_per_s"] == pytest.approx(tokens_per_s, rel=0.12)
    assert gib is None or row["peak_memory_bytes"] == pytest.approx(gib * GIB, rel=0.05)


def test_compiling_and_nf4_save_memory_and_weights_get_no_fragmentation_margin(estimate):
    qlora = estimate(
        "-m Llama_8B --lora 16 --weight-dtype nf4 --checkpointing -s 512 --on 4080"
    ).row
    assert qlora["peak_memory_bytes"] == pytest.approx(6.8 * GIB, rel=0.05)
    assert qlora["memory_parts"]["weights"] == pytest.approx(5.3 * GIB + 4 * 41_943_040, rel=0.01)
    compiled = estimate("-m GPT2 -b 40 --fast --on 4090").row
    assert compiled["fits"] and compiled["peak_memory_bytes"] < 19 * GIB
    assert estimate("-m Llama_8B --lora 8 -b 1 -s 384 --on A10G").row["fits"]


def test_fit_gives_a_recipe_its_cost_and_a_command_that_reproduces_it(estimate):
    row = estimate(
        '-m Llama_8B --lora 16 --fit --on "RTX 3060" --tokens 50e6 --price-per-hour 0.1'
    ).row
    assert row["fits"] is True and row["checkpointing"] is True
    assert (row["weight_dtype"], row["input_size"]) == ("nf4", 2048)
    assert (row["hours"], row["cost"]) == pytest.approx(
        (50e6 / row["tokens_per_s"] / 3600, row["hours"] / 10)
    )
    same = estimate(f"{command_options(row)} --on 3060").row
    assert same["peak_memory_bytes"] == row["peak_memory_bytes"]
    assert same["throughput"] == row["throughput"]
    text = estimate("-m Llama_8B --lora 16 --fit --on 3060,H200", as_json=False).out
    assert text.count("--fit had to quantize the frozen weights") == 1 and row["command"] in text


def test_fit_prefers_changes_that_keep_the_results(estimate):
    def chosen(arguments):
        return {
            name: value
            for name, value in estimate(f"--fit {arguments}").row["chosen"].items()
            if name != "batch_size"
        }

    assert chosen("-m Llama_8B --lora 16 --on H200") == {}
    assert chosen("-m Llama_8B --lora 16 --on 4090") == {"checkpointing": True}
    assert chosen("-m Llama_3B --on 4090")["optimizer"] == "adamw8bit"
    assert chosen("-m Llama_1B --on 4080")["weight_dtype"] == "bf16"
    assert estimate("-m Llama_3B --lora 16 --on T4 --fit").row["weight_dtype"] == "fp16"


@pytest.mark.parametrize(
    "given",
    [
        "-b 4",
        "--no-checkpointing",
        "--weight-dtype bf16",
        "--optimizer adamw",
        "-s 8192",
        "--lora 256",
    ],
)
def test_fit_keeps_what_was_given(estimate, given):
    lora = "" if "--lora" in given else "--lora 16"
    assert given in estimate(f"-m Llama_8B {lora} {given} --fit --on 3060").row["command"]


def test_if_nothing_fits_it_says_what_comes_nearest(estimate):
    row = estimate("-m Llama_70B --lora 16 --fit --on 4090").row
    assert (row["fits"], row["weight_dtype"], row["batch_size"]) == (False, "nf4", 1)
    assert row["chosen"]["fast"] and "the job needs a GPU with about 4" in row["remedy"]
    assert (
        "this one needs the least memory"
        in estimate("-m Llama_70B --lora 16 --fit --on 4090", as_json=False).out
    )


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("-m ResNet50 -b 512 --on 4090", "-b"),
        ("-m Llama_8B --lora 16 --on 4090", "--checkpointing"),
        ("-m Llama_8B --lora 16 --checkpointing --on 3060", "nf4"),
        ("-m Llama_8B --on 4090", "--lora 16"),
        ("-m Llama_8B --lora 16 -s 1024 --on 4090 --memory-limit 8", "--fast"),
    ],
)
def test_a_case_that_does_not_fit_names_a_change_that_fits(estimate, case, change):
    row = estimate(case).row
    options = row["remedy"].removeprefix("the job would fit with ").partition(", and then use")[0]
    assert not row["fits"] and change in options and estimate(f"{case} {options}").row["fits"]


def test_where_no_change_fits_it_names_the_smallest_recipe_and_all_that_it_needs(estimate):
    case = "-m Qwen3_32B --procs 4 --strategy fsdp --on T4 --weight-dtype fp32"
    options, needed = re.match(
        r"even with (.*), the job needs a GPU with about (\S+) GiB", estimate(case).row["remedy"]
    ).groups()
    smallest = estimate(f"{case} {options}").row
    assert "--lora 16" in options and not smallest["fits"]
    assert float(needed) * GIB > max(
        smallest["device_memory_bytes"], smallest["peak_memory_bytes"] + 0.8 * GIB
    )


@pytest.mark.parametrize(
    ("gpu", "saves"), [("4080", True), ("T4", False), ("1080 Ti", False), ("7900 XTX", False)]
)
def test_the_fused_loss_saves_memory_only_where_it_runs(estimate, gpu, saves):
    case = f"-m Llama_8B --lora 16 --weight-dtype nf4 --checkpointing -s 4096 --on '{gpu}'"
    with_it, without = (estimate(f"{case} --fast {more}").row for more in ("", "--no-rewrite"))
    assert (with_it["peak_memory_bytes"] < without["peak_memory_bytes"]) == saves
    assert with_it["compile"] == (gpu != "1080 Ti")
    assert ("--fast" in estimate(f"{case} --memory-limit 10").row["remedy"]) == saves


def test_a_gpu_has_no_more_room_than_its_runs_report(estimate):
    for gpu, gib in (("H200", 139.8), ("H100", 79.18)):
        assert estimate(f"--on {gpu}").row["device_memory_bytes"] == pytest.approx(
            gib * GIB, rel=0.002
        )
    assert estimate("-m Llama_70B --lora 16 --fit --on H200").row["weight_dtype"] == "fp8"


def test_every_caveat_has_a_label():
    assert CAVEAT_LABELS.keys() == CAVEATS.keys()


def test_fit_says_where_it_leaves_a_gpu_in_fp32(estimate):
    assert "in_fp32" in estimate("-m SD15 --fit --on H100").row["caveats"]
    assert "in_fp32" in estimate("-m GPT2 --on L4").row["caveats"]
    assert "in_fp32" not in estimate("-m SD15 --fit --on H100 --precision bf16").row["caveats"]


@pytest.mark.parametrize("case", ["-m Llama_3B", "-m Llama_3B --lora 16 --precision bf16"])
def test_a_gpu_without_bf16_is_refused_with_an_option_that_works(estimate, case):
    error = estimate(f"{case} --on T4").error
    option = re.search(r"has no hardware support for bf16.*; use (--\S+ \w+)", error)[1]
    assert estimate(f"{case} --on T4 {option}").row


@pytest.mark.slow
def test_fit_runs_a_4_bit_config_in_fp16_on_a_gpu_without_bf16(estimate, tmp_path):
    pytest.importorskip("bitsandbytes")
    packed = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    packed |= {"bnb_4bit_compute_dtype": "bfloat16", "bnb_4bit_use_double_quant": True}
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    transformers = pytest.importorskip("transformers")
    transformers.LlamaConfig(**sizes, quantization_config=packed).save_pretrained(tmp_path / "m")
    case = f"-m {(tmp_path / 'm').as_posix()} --lora 4 -s 32 --on T4"
    assert estimate(case).row["precision"] == "fp16"


def test_several_gpus_get_their_memory_and_no_speed(estimate):
    one, ddp, fsdp = (
        estimate(f"-m Llama_8B --checkpointing -s 512 --on H100 {more}").row
        for more in ("", "--procs 8", "--procs 8 --strategy fsdp")
    )
    assert ddp["memory_parts"]["weights"] == one["memory_parts"]["weights"]
    assert fsdp["memory_parts"]["optimizer_state"] == pytest.approx(
        one["memory_parts"]["optimizer_state"] / 8
    )
    assert fsdp["peak_memory_bytes"] < one["peak_memory_bytes"] / 3
    assert ddp["throughput"] is fsdp["tokens_per_s"] is None and "--procs 8" in fsdp["command"]
    assert "Tokens/s" not in estimate("-m Llama_8B --procs 2", as_json=False).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m GPT2 --tokens 1e6 --samples 1e3", "give one of them"),
        ("-m ResNet50 --tokens 1e6", "not made of tokens"),
        ("-m GPT2 --tokens 1e6 --procs 2", "time on several GPUs cannot be estimated"),
        ("-m GPT2 --tokens nan", "must be a number"),
    ],
)
def test_refusals(estimate, arguments, message):
    assert message in estimate(arguments).error


def test_running_out_under_a_limit_says_nothing_of_the_whole_gpu(estimate, shipped):
    limited = {"device": "NVIDIA GeForce RTX 4090", "memory_limit_bytes": 8 * GIB}
    Store(shipped).save(make_run(batch_size=50, status="oom", error="Out of memory.", **limited))
    assert estimate("--on 4090").row["fits"]
    assert estimate("--on 4090 --memory-limit 8").row["largest_batch"] == 49


def test_an_apple_chip_is_held_to_the_memory_sizes_that_it_is_sold_with(estimate):
    assert estimate("-m Llama_70B --lora 16 --fit --on M1").row["fits"] is False
    case = "-m ResNet50 -b 128"
    assert estimate(f"{case} --on M2").row["min_memory_gb"] == 24
    small, large = estimate(f"{case} --on 'M2 16GB,M2 24GB'").rows
    assert (small["fits"], large["fits"]) == (False, True)
    assert large["device_memory_bytes"] == 16 * GIB
    assert "sold with 8 or 16 GB" in estimate("--on 'M1 64GB'").error


def test_a_mac_is_fitted_to_the_memory_that_it_is_said_to_have(estimate):
    row = estimate("-m Llama_3B --lora 16 --fit --on 'M4 Max' --memory-limit 16").row
    assert row["verdict"].startswith("maybe") and row["peak_memory_bytes"] < 16 * GIB
    assert "--memory-limit" not in row["command"]


def test_diffusion_has_seconds_per_step(estimate):
    row = estimate("-m SDXL --lora 16 --checkpointing -b 2 -s 768 --on 4090").row
    assert row["step_time_s"] == pytest.approx(2 / row["throughput"])
    assert "s/step" in estimate("-m SDXL --lora 16 --fit --on 4090", as_json=False).out


def test_a_named_model_needs_no_torch(shipped):
    code = """
import subprocess
sys.modules["torch"] = subprocess.Popen = None
from trainspeed.cli import main
cases = ["-m Qwen3_14B --lora 8 -s 5000 --fit", "-m Flux --lora 32 -s 512", "-m ResNet50 --fit"]
sys.exit(sum(main(["estimate", *case.split(), "--db", sys.argv[1]]) for case in cases))
"""
    process = python(code, shipped, stdout=subprocess.PIPE)
    assert "Tokens/s" in process.communicate()[0] and process.returncode == 0


@pytest.mark.parametrize(
    ("name", "size", "weight_dtype", "lora"),
    [
        ("GPT2", 300, "bf16", 64),
        pytest.param("Llama_1B", 5000, "nf4", 4, marks=pytest.mark.slow),
        pytest.param("Flux", 512, "bf16", None, marks=pytest.mark.slow),
        pytest.param("SD15", 768, "fp32", None, marks=pytest.mark.slow),
    ],
)
def test_the_scaled_table_agrees_with_a_trace(name, size, weight_dtype, lora):
    if name == "Flux" and torch.__version__ < "2.5":
        pytest.skip("Flux needs torch 2.5")
    pytest.importorskip("peft")
    request = inspection(
        Config(name, 1, size, weight_dtype=weight_dtype, lora=lora and TRACED_LORA_RANK)
    )
    counts = counting.inspect(ModelFile(request.model), request, lambda: torch.device("cpu"))
    traced = footprint.find_footprint(FindFootprint(request, False), counts).at_rank(lora)
    from_table = model_counts.stored_footprints(name, size, 10, False, weight_dtype, lora)
    assert from_table.counts.params == traced.counts.params
    for field in ("product_flops", "held_bytes", "traffic_bytes", "weight_bytes", "operations"):
        assert getattr(from_table.checkpointed, field) == pytest.approx(
            getattr(traced.checkpointed, field), rel=0.1
        ), field


def test_a_model_is_traced_once_until_its_code_changes(
    estimate, model_file, tmp_path, monkeypatch, launcher
):
    (tmp_path / "sizes.py").write_text("WIDTH = 8")
    extra = (
        "import sizes\n"
        "def build(size, classes): return nn.Sequential(nn.Flatten(), nn.Linear(192, sizes.WIDTH))"
    )
    arguments = f"-m {shlex.quote(str(model_file(extra=extra)))} --num-classes 8 --on 4090"
    first = estimate(arguments).row
    with monkeypatch.context() as without_workers:
        without_workers.setattr(launcher, "start", None)
        assert estimate(arguments).row == first
    (tmp_path / "sizes.py").write_text("WIDTH = 80")
    assert (
        estimate(arguments).row["memory_parts"]["weights"] == 10 * first["memory_parts"]["weights"]
    )


@pytest.mark.slow
def test_the_same_model_by_name_and_by_folder(shipped, tmp_path):
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "vocab_size": 128_256,
    }
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "dtype": "bfloat16", **sizes, **heads})
    )
    case = {
        "on": "4090",
        "lora": 16,
        "checkpointing": True,
        "batch_size": 4,
        "input_size": 2048,
        "db": shipped,
    }
    (folder,) = trainspeed.estimate(tmp_path, **case)
    (named,) = trainspeed.estimate("Llama_1B", weight_dtype="bf16", **case)
    assert folder.throughput == pytest.approx(named.throughput, rel=0.15)
    assert folder.peak_memory_bytes == pytest.approx(named.peak_memory_bytes, rel=0.02)


def test_the_table_shows_each_gpus_memory_and_says_what_the_totals_are_for(estimate):
    arguments = "-m ResNet50 -b max --samples 1e6 --epochs 3 --price-per-hour 4090=0.4"
    usable = units.memory(estimate(arguments).row["device_memory_bytes"])
    title, header, row, *notes = estimate(arguments, as_json=False).out.splitlines()
    assert re.fullmatch(r"ResNet50, batch \d+, 224 px, precision stock", title)
    assert re.search("Peak memory +Usable memory .* Total hours +Total cost", header)
    assert f" {usable} " in row
    assert (
        "Total hours and total cost are for the whole job: 3 epochs of 1,000,000 samples, "
        "at your --price-per-hour."
    ) in notes


def test_a_gpu_that_is_too_small_shows_no_speed_except_in_json(estimate):
    arguments = "-m ResNet50 -b 400 --samples 1e6 --price-per-hour 1 --on 4090,L40S"
    assert all(row["throughput"] and row["cost"] for row in estimate(arguments).rows)
    fitting, too_small = estimate(arguments, as_json=False).out.splitlines()[2:4]
    assert " yes " in fitting and " to " in fitting
    assert re.fullmatch(r"RTX 4090 +~[\d.]+ GiB +[\d.]+ GiB +NO +~\d+ +estimated *", too_small)


def test_a_memory_limit_lists_only_the_gpus_that_have_that_much(estimate):
    result = estimate("-m ResNet50 --memory-limit 12")
    devices = " ".join(row["device"] for row in result.rows)
    assert "RTX 3060" in devices and "1080 Ti" not in devices and "Left out" not in result.err


def test_offloaded_inputs_are_left_out_as_far_as_a_small_host_can_hold_them(estimate):
    case = "-m Llama_8B --lora 16 --weight-dtype nf4 --checkpointing --fast"
    assert estimate(f"{case} -b 1 -s 3072 --on 4060").row["fits"]
    peaks = [
        estimate(f"{case} -b {b} -s 2048 --on 4090").row["peak_memory_bytes"] for b in (1, 2, 8, 9)
    ]
    inputs_per_sample = 30 * 2048 * 4096 * 2
    assert (peaks[3] - peaks[2]) - (peaks[1] - peaks[0]) == pytest.approx(
        inputs_per_sample, rel=0.01
    )


def test_a_suggested_sequence_length_is_nearly_the_longest_that_fits(estimate):
    case = "-m Llama_8B --lora 16 --on 4060"
    remedy = estimate(f"{case} -s 16384 --fit").row["remedy"]
    length = int(re.search(r"-s (\d+)", remedy)[1])
    assert estimate(f"{case} -s {length} --fit").row["fits"]
    assert not estimate(f"{case} -s {round(1.07 * length)} --fit").row["fits"]


def test_a_run_from_before_offloading_does_not_raise_the_memory_at_its_own_length(estimate):
    case = "-m Llama_8B --lora 16 --weight-dtype nf4 --checkpointing --fast -b 1 --on 4060"
    peaks = [estimate(f"{case} -s {size}").row["peak_memory_bytes"] for size in (2047, 2048)]
    assert peaks[1] == pytest.approx(peaks[0], rel=0.001)
