"""Compares --fast with other tools that train the same model, on the same GPU.

    python benchmarks/peers.py --script PATH/TO/TIMM/benchmark.py images
    python benchmarks/peers.py --script PATH/TO/NANOGPT/model.py nanogpt
    python benchmarks/peers.py --checkpoint FOLDER/FOR/LLAMA lora qlora lora-fp8
    python benchmarks/peers.py GPT2 Llama_1B

Name comparisons or groups of them. All sides first run once to fill the compiler's caches. The two
sides of each comparison are then timed in alternating rounds, and the medians are compared. A peer
runs in each of its variants, and its fastest variant counts.
"""

from __future__ import annotations

import argparse
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Any

from common import GIB, ROOT, make_parser, note, report
from sides import OurSide, ScriptSide

from trainspeed import Run
from trainspeed.benchmark.launch.launcher import Launcher

ROUND_S = 1.5
# A variant that is this much slower than the peer's best in the first round is not timed again.
FAR_BEHIND = 1.15
WARM_FIRST_STEP_S = 10


@dataclass(frozen=True)
class Peer:
    # The module in `peer_loops/` that trains the model.
    loop: str
    variants: tuple[str, ...]
    # These variants are timed once after the rounds, and are shown but not compared.
    extra_variants: tuple[str, ...] = ()
    # The option that gives the path which this peer needs, if it needs one.
    path_option: str | None = None


@dataclass(frozen=True)
class Comparison:
    # The fields of `Config`, for both sides.
    settings: dict[str, Any]
    peer: Peer
    target_ratio: float
    target_memory_gib: float | None = None
    target_first_step_s: float | None = None
    # If both sides do not fit on an 80 GB GPU at once, our side is started anew for each round.
    fits_beside_peer: bool = True
    # The settings in which the peer differs from our side.
    peer_changes: dict[str, Any] = field(default_factory=dict)
    # If this is set, our peak memory should be no higher than the peer's.
    compares_memory: bool = False


TIMM = Peer("timm_loop", ("default", "reduce-overhead"), path_option="script")
NANOGPT = Peer("nanogpt_loop", ("default", "reduce-overhead"), path_option="script")
UNSLOTH = Peer("unsloth_loop", ("Unsloth",), path_option="checkpoint")
TRAINSPEED = Peer("trainspeed_loop", ("trainspeed",))
TRANSFORMERS = Peer("transformers_loop", ("compiled",))
TRANSFORMERS_BERT = Peer("transformers_loop", ("compiled",), ("masked positions only",))
DIFFUSERS = Peer("peft_loop", ("blocks, autocast", "blocks", "plain"))
# The targets were set against loops without autocast, whose adapters compute in fp32.
PEFT = Peer("peft_loop", ("blocks", "plain"), ("blocks, autocast", "Liger"))


def tuned_image_model(model: str, batch_size: int, target_ratio: float) -> Comparison:
    settings = {"model": model, "batch_size": batch_size, "input_size": 224}
    return Comparison(settings, TIMM, target_ratio, target_first_step_s=WARM_FIRST_STEP_S)


def untuned_image_model(model: str) -> Comparison:
    return Comparison({"model": model, "batch_size": 128, "input_size": 224}, TIMM, 1.0)


def language_model(settings: dict[str, Any], target_ratio: float) -> Comparison:
    return Comparison(settings, TRANSFORMERS, target_ratio, fits_beside_peer=False)


FAMILIES = ["ConvNeXt_t", "Swin_t", "EfficientNet_B0", "MobileNetV3_l"]
UNTUNED = ["DenseNet121", "RegNetY_8GF", "VGG16", "MaxVIT_t", "ResNeXt50", "EfficientNetV2_s"]
GPT2 = {"model": "GPT2", "batch_size": 32, "input_size": 1024}
HF_GPT2 = GPT2 | {
    "model": "hf:openai-community/gpt2",
    "set": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
LLAMA_1B = {"model": "Llama_1B", "batch_size": 8, "input_size": 2048}
BERT = {"model": "BERT_base", "batch_size": 160, "input_size": 128}
LORA: dict[str, Any] = {"lora": 16, "checkpointing": True}
LLAMA_LORA = LORA | {"model": "Llama_8B", "batch_size": 2, "input_size": 2048}
FLUX_LORA = LORA | {"model": "Flux", "batch_size": 1}
FP8 = {"weight_dtype": "fp8"}
BF16 = {"weight_dtype": "bf16"}

COMPARISONS = {
    "ResNet50": tuned_image_model("ResNet50", 256, 1.25),
    "VIT_b_16": tuned_image_model("VIT_b_16", 128, 1.25),
    **{model: tuned_image_model(model, 128, 1.2) for model in FAMILIES},
    **{model: untuned_image_model(model) for model in UNTUNED},
    "GPT2": language_model(GPT2, 1.45),
    "nanogpt": Comparison(GPT2, NANOGPT, 1.15),
    "hf-gpt2": language_model(HF_GPT2, 1.35),
    "Llama_1B": language_model(LLAMA_1B, 1.2),
    "Llama_1B-fp8": language_model(LLAMA_1B | {"precision": "fp8"}, 1.45),
    "BERT_base": Comparison(BERT, TRANSFORMERS_BERT, 1.3),
    "lora": Comparison(LLAMA_LORA, UNSLOTH, 1.2, compares_memory=True),
    "lora-fp8": Comparison(LLAMA_LORA | FP8, UNSLOTH, 1.7, target_memory_gib=12, peer_changes=BF16),
    "lora-fp8-both": Comparison(LLAMA_LORA | FP8, UNSLOTH, 1.0),
    "lora-long": Comparison(LLAMA_LORA | {"checkpointing": False, "input_size": 4096}, PEFT, 1.35),
    "qlora": Comparison(LLAMA_LORA | {"weight_dtype": "nf4"}, UNSLOTH, 1.2, compares_memory=True),
    "sdxl1": Comparison(LORA | {"model": "SDXL", "batch_size": 1}, DIFFUSERS, 1.2),
    "sdxl4": Comparison(LORA | {"model": "SDXL", "batch_size": 4}, DIFFUSERS, 1.2),
    "flux1": Comparison(FLUX_LORA, DIFFUSERS, 1.2),
    "flux1-fp8": Comparison(
        FLUX_LORA | FP8 | {"memory_limit": 24},
        TRAINSPEED,
        1.25,
        peer_changes=BF16 | {"memory_limit": None},
    ),
    "flux4": Comparison(LORA | {"model": "Flux", "batch_size": 4}, DIFFUSERS, 1.2),
}
GROUPS = {"images": ["ResNet50", "VIT_b_16", *FAMILIES], "families": FAMILIES, "untuned": UNTUNED}
TARGET_MEAN_RATIOS = {"families": 1.35, "untuned": 1.25}


def start_peer(loop: str, settings: dict[str, Any]) -> closing[ScriptSide]:
    script = ROOT / "benchmarks" / "peer_loop.py"
    return closing(ScriptSide(script, {"loop": loop, **settings}))


def _start_peer_of(comparison: Comparison, args: argparse.Namespace) -> closing[ScriptSide]:
    settings = comparison.settings | {"fast": True} | comparison.peer_changes
    if option := comparison.peer.path_option:
        settings[option] = getattr(args, option)
    return start_peer(comparison.peer.loop, settings)


def _start_ours(launcher: Launcher, comparison: Comparison) -> OurSide:
    return OurSide(launcher, **comparison.settings, fast=True, max_time=3.0)


def fill_caches(comparison: Comparison, args: argparse.Namespace) -> None:
    with Launcher() as launcher:
        _start_ours(launcher, comparison).close()
    with _start_peer_of(comparison, args) as peer:
        for variant in comparison.peer.variants:
            peer.ask(variant)


@dataclass
class Timings:
    """The seconds per step that each round has measured."""

    ours: list[float]
    peer_by_variant: dict[str, list[float]]

    def time_peer(self, peer: ScriptSide) -> None:
        first_times = [times[0] for times in self.peer_by_variant.values() if times]
        limit = FAR_BEHIND * min(first_times, default=math.inf)
        for variant, times in self.peer_by_variant.items():
            if not times or times[0] <= limit:
                times.append(peer.ask(variant))


def compare(name: str, args: argparse.Namespace) -> float:
    """Runs one comparison, prints it, and returns how many times faster our side is."""
    comparison = COMPARISONS[name]
    timings = Timings([], {variant: [] for variant in comparison.peer.variants})
    with Launcher() as launcher, _start_peer_of(comparison, args) as peer:
        ours = None
        for rounds_left in reversed(range(args.rounds)):
            timings.time_peer(peer)
            ours = ours or _start_ours(launcher, comparison)
            timings.ours.append(ours.seconds_per_step(ROUND_S))
            if not rounds_left:
                run = ours.finish(args.db)
            if not (rounds_left and comparison.fits_beside_peer):
                ours.close()
                ours = None
        memory_limit_gib = comparison.target_memory_gib
        if comparison.compares_memory:
            memory_limit_gib = peer.ask("memory")
        extras = {variant: peer.ask(variant) for variant in comparison.peer.extra_variants}

    peer_times = {variant: median(times) for variant, times in timings.peer_by_variant.items()}
    ratio = min(peer_times.values()) / median(timings.ours)
    _report_speed(name, run, ratio, median(timings.ours), peer_times | extras)
    _report_costs(comparison, run, memory_limit_gib)
    return ratio


def _report_speed(
    name: str, run: Run, ratio: float, our_time: float, peer_times: dict[str, float]
) -> None:
    target = COMPARISONS[name].target_ratio
    variants = "; ".join(f"{variant} {1000 * time:.1f}" for variant, time in peer_times.items())
    result = f"{ratio:.3f} x, {1000 * our_time:.1f} ms against {variants}"
    report(f"{name} on {run.device}", result, f"{target} x", ratio >= target)


def _report_costs(comparison: Comparison, run: Run, memory_limit_gib: float | None) -> None:
    assert run.peak_memory_bytes and run.first_step_s
    memory_gib = run.peak_memory_bytes / GIB
    note(f"{memory_gib:.2f} GiB, first step {run.first_step_s:.1f} s, flags {list(run.flags)}")
    if limit := memory_limit_gib:
        report("  memory", f"{memory_gib:.2f} GiB", f"{limit:.2f} GiB", memory_gib <= limit)
    if limit := comparison.target_first_step_s:
        result = f"{run.first_step_s:.1f} s"
        report("  first step with a warm cache", result, f"{limit} s", run.first_step_s <= limit)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("names", nargs="+", choices=[*COMPARISONS, *GROUPS])
    parser.add_argument("--script", metavar="FILE", help="the peer's own script, if it needs one")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="where Unsloth's Llama 8B is kept")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="comparisons that compile at once")
    parser.add_argument("--db", help="keep our runs in this database")
    args = parser.parse_args()

    names = [name for given in args.names for name in GROUPS.get(given, [given])]
    comparisons = [COMPARISONS[name] for name in names]
    peers = {comparison.peer for comparison in comparisons}
    for peer in peers:
        if peer.path_option and not getattr(args, peer.path_option):
            parser.error(f"{peer.loop.removesuffix('_loop')} needs --{peer.path_option}")
    if peers >= {TIMM, NANOGPT}:
        parser.error("timm and nanoGPT each need their own --script; compare with one at a time")

    with ThreadPoolExecutor(args.jobs) as executor:
        list(executor.map(functools.partial(fill_caches, args=args), comparisons))
    ratios = {name: compare(name, args) for name in names}
    for group, target in TARGET_MEAN_RATIOS.items():
        if ratios.keys() >= set(GROUPS[group]):
            mean = geometric_mean(ratios[name] for name in GROUPS[group])
            report(f"geometric mean of {group}", f"{mean:.3f} x", f"{target} x", mean >= target)


if __name__ == "__main__":
    main()
