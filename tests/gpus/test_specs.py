"""Tests finding GPUs by name, and the estimates that are made from their specs."""

import subprocess

import pytest
from helpers import make_run, python

import trainspeed
from trainspeed import InputError
from trainspeed.core import units
from trainspeed.core.machine import Device
from trainspeed.features.doctor import probe
from trainspeed.features.doctor.messages import Probed
from trainspeed.features.estimate import estimates, expectation
from trainspeed.gpus import specs
from trainspeed.results.store import Store


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("4090", "NVIDIA GeForce RTX 4090"),
        ("rtx4070tisuper", "NVIDIA GeForce RTX 4070 Ti SUPER"),
        ("1080ti", "NVIDIA GeForce GTX 1080 Ti"),
        ("4090 mobile", "NVIDIA GeForce RTX 4090 Laptop GPU"),
        ("3090 24GB", "NVIDIA GeForce RTX 3090"),
        ("5060 ti 16g", "NVIDIA GeForce RTX 5060 Ti 16GB"),
        ("h100", "NVIDIA H100 80GB HBM3"),
        ("H100-PCIe", "NVIDIA H100 PCIe"),
        ("a100 sxm4 80gb", "NVIDIA A100-SXM4-80GB"),
        ("a10g", "NVIDIA A10G"),
        ("a6000", "NVIDIA RTX A6000"),
        ("6000 ada", "NVIDIA RTX 6000 Ada Generation"),
        ("nvidia p40", "Tesla P40"),
        ("MI300X", "AMD Instinct MI300X"),
        ("7900xtx", "AMD Radeon RX 7900 XTX"),
        ("Intel(R) Arc(TM) A770 Graphics", "Intel Arc A770 Graphics"),
        ("3080 laptop 16GB", "NVIDIA GeForce RTX 3080 Laptop GPU 16GB"),
        ("DGX Spark", "NVIDIA GB10"),
        ("m1 max", "Apple M1 Max GPU"),
        ("3060", "NVIDIA GeForce RTX 3060"),
        ("GB300", "NVIDIA GB300"),
        ("MI300X VF", "AMD Instinct MI300X"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert specs.find(typed).name == name


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("A100", "A100-SXM4-40GB"),
        ("4060 Ti", "Ti 16GB, .* Ti 8GB"),
        ("4099", "Did you mean"),
        ("12 GB", "--memory-limit 12`"),
        ("", "Unknown GPU"),
    ],
)
def test_an_ambiguous_name_lists_its_candidates(typed, message):
    with pytest.raises(InputError, match=message):
        specs.find(typed)


def test_every_gpu_is_found_by_its_name_and_has_sources():
    for gpu in specs.all_gpus():
        assert specs.find(gpu.name) == specs.lookup(gpu.name) == gpu
        assert gpu.sources
        assert gpu.tflops["fp32"] == min(gpu.tflops.values())


@pytest.mark.parametrize(
    ("reported", "gib", "name"),
    [
        ("NVIDIA GeForce RTX 4060 Ti", 7.7, "NVIDIA GeForce RTX 4060 Ti 8GB"),
        ("NVIDIA GeForce RTX 4060 Ti", 15.7, "NVIDIA GeForce RTX 4060 Ti 16GB"),
        ("NVIDIA GeForce RTX 3060", 7.8, "NVIDIA GeForce RTX 3060 8GB"),
        ("NVIDIA GeForce RTX 3060", 0, "NVIDIA GeForce RTX 3060"),
        ("NVIDIA GeForce RTX 3080", 11.7, "NVIDIA GeForce RTX 3080 12GB"),
        ("NVIDIA H100", 93.1, "NVIDIA H100 94GB"),
        ("NVIDIA GH200 120GB", 95, "NVIDIA GH200 480GB"),
        ("AMD Instinct MI300X VF", 191, "AMD Instinct MI300X"),
        ("AMD Instinct MI250X / MI250", 64, "AMD Instinct MI250X"),
        ("Intel(R) Arc(TM) Pro B70 Graphics", 32, "Intel Arc Pro B70 Graphics"),
    ],
)
def test_a_drivers_name_and_the_runs_memory_pick_the_specs(reported, gib, name):
    assert specs.lookup(reported, round(gib * 2**30)).name == name


@pytest.mark.parametrize(
    ("name", "cores", "boost_mhz", "watts"),
    [
        ("3050 Ti laptop", 2560, 1695, 80),
        ("3060 laptop", 3840, 1702, 115),
        ("4050 laptop", 2560, 2370, 115),
        ("4090 laptop", 9728, 2040, 150),
        ("5050 laptop", 2560, 2662, 100),
        ("5060 laptop", 3328, 2497, 100),
        ("5070 laptop", 4608, 2347, 100),
        ("RTX PRO 2000 laptop", 3328, 2497, 100),
    ],
)
def test_a_laptop_gpu_has_the_rates_of_its_highest_power_limit(name, cores, boost_mhz, watts):
    gpu = specs.find(name)
    # Each core does one multiply-add in a cycle.
    assert gpu.tflops["fp32"] == pytest.approx(2 * cores * boost_mhz / 1e6, rel=1e-3)
    assert gpu.watts == watts


@pytest.mark.parametrize(
    ("desktop", "laptops"),
    [
        ("3050 6GB", ["3050", "3050 Ti", "A1000", "A2000", "A2000 8GB"]),
        ("4060", ["4050", "4060", "RTX 1000 Ada", "RTX 2000 Ada"]),
        ("4060 Ti 8GB", ["4070", "RTX 3000 Ada"]),
        ("5050", ["5050", "RTX PRO 1000"]),
        ("5060", ["5060", "5070", "RTX PRO 2000"]),
        ("5070", ["5070 Ti", "RTX PRO 3000"]),
    ],
)
def test_a_laptop_gpu_has_the_pcie_rate_of_the_desktop_gpu_with_its_chip(desktop, laptops):
    rates = {specs.find(f"{name} laptop").pcie_gb_s for name in laptops}
    assert rates == {specs.find(desktop).pcie_gb_s}


def test_running_out_of_memory_on_the_8gb_variant_does_not_affect_the_16gb_one(shipped):
    small = {"device": "NVIDIA GeForce RTX 4060 Ti", "device_memory_bytes": 8 * 2**30}
    Store(shipped).save(make_run(batch_size=50, status="oom", error="Out of memory.", **small))
    both_sizes = trainspeed.estimate(on="4060 Ti 8,4060 Ti 16", db=shipped)
    fits = {estimate.device.split()[-1]: estimate.fits for estimate in both_sizes}
    assert fits == {"8GB": False, "16GB": True}


def test_a_third_party_result_is_used_if_all_its_recorded_settings_match(shipped):
    case = {
        "on": "3090",
        "batch_size": 512,
        "precision": "fp16",
        "channels_last": True,
        "db": shipped,
    }
    (exact,) = trainspeed.estimate(**case)
    (compiled,) = trainspeed.estimate(compile=True, **case)
    assert (round(exact.throughput), exact.fits, exact.caveats) == (1218, True, ("other_tool",))
    (nearby,) = trainspeed.estimate(**case | {"batch_size": 480})
    assert compiled.basis == nearby.basis == "estimated"
    assert nearby.throughput == pytest.approx(1218, rel=0.12)


def test_a_run_on_one_gpu_corrects_the_memory_and_the_hosts_limit_on_others(shipped):
    case = {"model": "ResNet18", "input_size": 32, "batch_size": 1024, "on": "L40S", "db": shipped}
    (before,) = trainspeed.estimate(**case)
    run = {"model": "ResNet18", "input_size": 32, "device": "NVIDIA H200", "limited_by": "host"}
    Store(shipped).save(
        make_run(0.05, batch_size=1024, peak_memory_bytes=2 * before.peak_memory_bytes, **run)
    )
    assert trainspeed.estimate(**case)[0].peak_memory_bytes == pytest.approx(
        2 * before.peak_memory_bytes
    )
    assert before.device_memory_bytes == pytest.approx(0.99 * 45 * 2**30)
    (host_bound,) = trainspeed.estimate(**case | {"batch_size": 2})
    Store(shipped).save(make_run(0.005, batch_size=2, **run))
    assert (
        trainspeed.estimate(**case | {"batch_size": 2})[0].throughput > 1.2 * host_bound.throughput
    )


def test_a_measured_row_is_used_and_an_estimate_is_marked_and_never_stored(cli, shipped):
    before = trainspeed.load_runs(shipped)
    prices = ["--price-per-hour", "4090=0.5,1080ti=0.1"]
    job = ["--samples", 1e6, "--epochs", 36, *prices, "--db", shipped]
    guess, known = cli("estimate", "-m", "ResNet50", *job, "--json").rows
    assert (guess["basis"], known["basis"]) == ("estimated", "measured")
    assert round(known["throughput"]) == 180
    assert guess["throughput_low"] < guess["throughput"] < guess["throughput_high"]
    assert (guess["hours"], guess["cost"]) == pytest.approx(
        (1e4 / guess["throughput"], 5e3 / guess["throughput"])
    )
    # The README's run on an H100 took 5.43 GiB.
    assert guess["peak_memory_bytes"] == pytest.approx(5.43 * 2**30, rel=0.05)
    assert 200 < guess["largest_batch"] < 280
    lines = cli("estimate", *job).out.splitlines()
    assert "~" + units.approximate(guess["throughput"]) in lines[2] and " 180 " in lines[3]
    assert trainspeed.load_runs(shipped) == before


def test_estimates_and_the_ranking_need_no_torch(shipped):
    code = """
import subprocess
sys.modules["torch"] = subprocess.Popen = None
from trainspeed.cli import main
db = ["--db", sys.argv[1]]
status = main(["estimate", "-m", "GPT2", "--fast", *db])
sys.exit(status + main(["plot", "--ranking", "--json", *db]))
"""
    process = python(code, shipped, stdout=subprocess.PIPE)
    assert "Tokens/s" in process.communicate()[0] and process.returncode == 0


def test_a_case_that_ran_out_of_memory_never_fits(cli, shipped):
    command = ["estimate", "--on", "4090", "--db", shipped, "--json"]
    assert cli(*command).row["fits"] and not cli(*command, "-m", "Llama_8B").row["fits"]
    failed = make_run(
        device="NVIDIA GeForce RTX 4090", batch_size=50, status="oom", error="Out of memory."
    )
    Store(shipped).save(failed)
    assert [cli(*command).row[name] for name in ("fits", "largest_batch")] == [False, 49]
    assert cli(*command, "-b", "max").row["batch_size"] == 49


def test_an_estimate_without_enough_evidence_has_a_caveat_or_is_refused(cli, shipped):
    command = ["estimate", "--db", shipped, "--json", "--on"]
    assert cli(*command, "H100", "-m", "ResNet18", "-s", 32).row["caveats"] == ["host_bound"]
    apple, nvidia = (cli(*command, name).row for name in ("M4 Max", "4080"))
    assert (apple["caveats"], apple["fits"]) == (["other_maker"], True)
    assert (
        apple["throughput_high"] / apple["throughput"]
        > nvidia["throughput_high"] / nvidia["throughput"]
    )
    assert "no hardware support for bf16" in cli(*command, "T4", "--precision", "bf16").error
    assert "give --samples or --tokens" in cli(*command, "T4", "--epochs", 3).error


def test_a_users_file_is_traced_as_a_gpu_would_run_it(cli, shipped, model_file):
    extra = """
    SIZE = 224
    def build(size, num_classes):
        import torchvision
        return torchvision.models.resnet50(num_classes=num_classes)
    """
    command = ["estimate", "--on", "4090", "--precision", "bf16", "--db", shipped, "--json", "-m"]
    traced = cli(*command, model_file(extra=extra)).row
    stored = cli(*command, "ResNet50").row
    assert traced["peak_memory_bytes"] == pytest.approx(stored["peak_memory_bytes"], rel=0.01)
    assert traced["throughput_low"] < stored["throughput"] < traced["throughput_high"]
    assert (
        cli(*command, "ResNet50", "--checkpointing").row["peak_memory_bytes"]
        < 0.6 * stored["peak_memory_bytes"]
    )


@pytest.mark.parametrize(
    ("share", "verdict"), [(1, "within that range"), (0.3, "below that range")]
)
def test_a_run_on_a_gpu_without_results_is_compared_with_the_estimate(shipped, share, verdict):
    (guess,) = trainspeed.estimate(on="4070", db=shipped)
    run = make_run(64 / guess.throughput / share, device="NVIDIA GeForce RTX 4070")
    lines = dict(
        expectation.comparison_lines(
            run, *estimates.expected_throughput(run.row(), Store(shipped).rows())
        )
    )
    assert lines["Expected"].endswith(verdict) and ("Likely cause" in lines) == (share < 1)


@pytest.mark.slow
def test_a_probe_is_compared_with_the_specs_and_replaces_missing_specs(
    cli, shipped, tmp_path, monkeypatch
):
    probed = Probed({"fp32": 55, "bf16": 40}, 900, 3)
    low = [reading.name for reading in probe.readings(probed, specs.find("4090")) if reading.is_low]
    assert low == ["bf16 products", "host to device"]

    monkeypatch.setattr(specs.paths, "cache_folder", lambda: tmp_path)
    specs.save_probed(probe.specs_from_rates(Device("Novel X9", "cuda", 2**34), probed))
    assert "probed" in cli("estimate", "--on", "novel x9", "--db", shipped, "--json").row["caveats"]

    monkeypatch.setattr(probe, "SECONDS_PER_RATE", 0.05)
    readings = cli("doctor", "--probe", "--device", "cpu", "--json").row["probe"]
    assert [readings[0]["name"], readings[-1]["name"]] == ["fp32 products", "memory"]
    assert readings[0]["value"] > 0


@pytest.mark.parametrize(
    ("value", "text"),
    [(8.512, "8.51 x"), (0.5, "0.500 x"), (0.00082, "0.000820 x"), (0.05, "0.0500 x")],
)
def test_every_ratio_has_the_same_form(value, text):
    assert units.ratio(value) == text


def test_a_chips_name_rules_out_other_chips_but_none_of_its_boards():
    with pytest.raises(InputError, match="A100 80GB PCIe, NVIDIA A100-SXM4-80GB"):
        specs.find("A100 80GB")
    with pytest.raises(InputError, match="several GPUs: Tesla P100-PCIE-12GB, "):
        specs.find("P100")
