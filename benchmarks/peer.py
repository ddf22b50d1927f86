"""--fast beside timm's benchmark.py at its best flags, in one sitting.

    python benchmarks/peer.py --timm PATH/TO/benchmark.py ResNet50:64 ResNet50:256 VIT_b_16:128

Every command first runs once, all at the same time, to fill the compiler's caches. Then each is timed alone.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from common import rows, timed, verdict

# timm's name for the model, and the compile mode that is fastest for it on an H100.
TIMM_MODELS = {
    "ResNet50": ("resnet50", "reduce-overhead"),
    "VIT_b_16": ("vit_base_patch16_224", "default"),
    "Swin_t": ("swin_tiny_patch4_window7_224", "reduce-overhead"),
}
BARS = {"ResNet50:64": 1.2, "ResNet50:256": 1.03, "VIT_b_16:128": 1.05}


def timm_speed(script: str, model: str, batch_size: str, steps: int) -> float:
    name, mode = TIMM_MODELS[model]
    command = [sys.executable, script, "--model", name, "-b", batch_size, "--img-size", "224", "--num-classes", "10"]
    command += ["--bench", "train", "--amp", "--amp-dtype", "bfloat16", "--channels-last", "--no-retry"]
    _, done = timed([*command, "--num-bench-iter", str(steps), "--torchcompile", "--torchcompile-mode", mode])
    if "train_samples_per_sec" not in done.stdout:
        sys.exit(f"timm's benchmark failed:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")
    return json.loads(done.stdout.rpartition("--result")[2])["train_samples_per_sec"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="MODEL:BATCH")
    parser.add_argument("--timm", required=True, metavar="FILE", help="timm's benchmark.py")
    parser.add_argument("--db", help="keep our runs in this database")
    args = parser.parse_args()
    cases = [case.split(":") for case in args.cases]

    with ThreadPoolExecutor(2 * len(cases)) as pool:
        jobs = [pool.submit(timm_speed, args.timm, *case, 5) for case in cases]
        jobs += [pool.submit(rows, "-m", model, "-b", batch, "--fast", "--steps", 1) for model, batch in cases]
        for job in jobs:
            job.result()
    for model, batch_size in cases:
        started = time.perf_counter()
        (row,) = rows("-m", model, "-b", batch_size, "--fast", *(["--db", args.db] if args.db else []))
        start_up = time.perf_counter() - started - row["steps"] * row["mean_step_time_s"]
        ours, theirs = row["throughput"], timm_speed(args.timm, model, batch_size, 80)
        bar, name = BARS.get(f"{model}:{batch_size}", 1.0), f"{model} {batch_size} x 224 on {row['device']}"
        figure = f"{ours:,.0f} images/s {row['flags']} against timm's {theirs:,.0f}, {ours / theirs:.3f} x"
        verdict(name, figure, f"{bar} x", ours / theirs >= bar)
        if model == "ResNet50" and int(batch_size) >= 256:
            met = ours >= 1.15 * theirs or ("H100" in row["device"] and ours >= 6300)
            verdict("  as the best batch", f"{ours:,.0f}", "1.15 x, or 6,300 on an H100", met)
        verdict("  all but sampling, second time", f"{start_up:.1f} s", "at most 25 s", start_up <= 25)


if __name__ == "__main__":
    main()
