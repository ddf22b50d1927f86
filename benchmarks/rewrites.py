"""Measures what --fast gains from each rewrite of `accelerate`.

    python benchmarks/rewrites.py NAME [NAME ...]

The sides with and without each rewrite compile at the same time, and are then timed in alternating
rounds. Name only a few rewrites at a time, so that all their sides fit on the GPU. `kernel_names`
is not listed because it saves only start-up time, and `recomputed_functions` saves only memory.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import fast_step
from common import ROOT, make_parser, report
from sides import ScriptSide

# Two compilations of one step differ by 1% to 3%, so a rewrite must gain or save more than that.
TARGET_GAIN = 1.03
TARGET_MEMORY_SAVING = 0.05


class Trial(NamedTuple):
    # The case in which the rewrite shows most.
    case: dict[str, Any]
    # These rewrites would hide its gain, so both sides leave them out.
    without: tuple[str, ...] = ()


RESNET18 = {"model": "ResNet18", "batch_size": 128}
RESNET50 = {"model": "ResNet50", "batch_size": 128}
MOBILENET = {"model": "MobileNetV3_s", "batch_size": 128}
VIT = {"model": "VIT_b_16", "batch_size": 32}
GPT2 = {"model": "GPT2", "batch_size": 2}
HF_GPT2 = {"model": fast_step.HF_GPT2, "batch_size": 8, "set": {"n_layer": 2}}
LLAMA = {"model": "Llama_1B", "batch_size": 1, "set": {"layers": 4}}
LORA = {"model": "Llama_8B", "batch_size": 2, "lora": 16, "checkpointing": True}
LONG_QLORA = LORA | {"weight_dtype": "nf4", "batch_size": 1, "input_size": 8192}
TRIALS = {
    "stem": Trial(RESNET18),
    "pooling": Trial(RESNET18),
    "stored_results": Trial(RESNET18),
    "fused_batch_norm": Trial(RESNET50),
    "relu_gradient": Trial(RESNET50),
    "depthwise": Trial(MOBILENET),
    "groups": Trial({"model": "RegNetY_8GF", "batch_size": 64}),
    "window_attention": Trial({"model": "Swin_t", "batch_size": 64}),
    "self_attention": Trial(VIT),
    "fused_gelu": Trial(VIT | {"batch_size": 128}),
    "fused_loss": Trial(GPT2),
    "vocabulary": Trial(GPT2 | {"batch_size": 4}, without=("fused_loss",)),
    "causal_attention": Trial(HF_GPT2),
    "default_loss": Trial(HF_GPT2),
    "tied_embedding": Trial(LLAMA),
    "fp32_gradients": Trial(LLAMA),
    "adapters": Trial(LORA),
    "summed_products": Trial(LONG_QLORA, without=("adapted_activations",)),
    "kept_results": Trial(LORA | {"model": "Flux", "batch_size": 1}),
    "adapted_activations": Trial(LONG_QLORA),
    "four_bit": Trial(LORA | {"weight_dtype": "nf4"}),
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("names", nargs="+", choices=TRIALS)
    names = parser.parse_args().names

    # Rewrites of one case share the side that has them all.
    sides: dict[str, ScriptSide] = {}

    def side_for(case: dict[str, Any], without: tuple[str, ...]) -> ScriptSide:
        key = json.dumps([case, sorted(without)])
        if key not in sides:
            sides[key] = fast_step.start(ROOT, case, without)
        return sides[key]

    pairs = {}
    for name in names:
        case, without = TRIALS[name]
        pairs[name] = [side_for(case, without), side_for(case, (name, *without))]
    for side in sides.values():
        side.ask("memory")  # This waits until the side has compiled.

    for name, pair in pairs.items():
        with_ms, without_ms = fast_step.median_step_times_ms(pair)
        gain = without_ms / with_ms
        with_gib, without_gib = (side.ask("memory") for side in pair)
        result = (
            f"{with_ms:.2f} against {without_ms:.2f} ms, {gain:.3f} x; "
            f"{with_gib:.2f} against {without_gib:.2f} GiB"
        )
        target = f"{TARGET_GAIN} x, or {TARGET_MEMORY_SAVING:.0%} less memory"
        is_met = gain >= TARGET_GAIN or with_gib <= (1 - TARGET_MEMORY_SAVING) * without_gib
        report(f"{name} in {TRIALS[name].case}", result, target, is_met)


if __name__ == "__main__":
    main()
