"""--fast beside timm's benchmark.py at its best flags, in one sitting.

    python benchmarks/peer.py --timm PATH/TO/pytorch-image-models/benchmark.py ResNet50:64 ResNet50:256

Every command first runs once, all at the same time, to fill the compiler's cache. Then each is timed alone.
"""

from __future__ import annotations

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from common import rows, timed, verdict

TIMM_NAMES = {"ResNet50": "resnet50", "VIT_b_16": "vit_base_patch16_224"}
BARS = {"ResNet50:64": 1.2, "ResNet50:256": 1.15, "VIT_b_16:128": 1.05}


def timm_speed(script: str, model: str, batch_size: str, flags: list[str], steps: int) -> float:
    command = [sys.executable, script, "--model", TIMM_NAMES[model], "-b", batch_size, "--img-size", "224"]
    command += ["--num-classes", "10", "--bench", "train", "--amp", "--amp-dtype", "bfloat16", "--channels-last"]
    _, done = timed([*command, "--no-retry", "--num-bench-iter", str(steps), "--torchcompile", *flags])
    if "train_samples_per_sec" not in done.stdout:
        sys.exit(f"timm's benchmark failed:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")
    return json.loads(done.stdout.rpartition("--result")[2])["train_samples_per_sec"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="MODEL:BATCH")
    parser.add_argument("--timm", required=True, metavar="FILE", help="timm's benchmark.py")
    parser.add_argument("--modes", nargs="+", default=["default", "reduce-overhead"], help="timm's compile modes")
    parser.add_argument("--db", help="keep our runs in this database")
    args = parser.parse_args()
    cases = [case.split(":") for case in args.cases]

    def timm(model: str, batch_size: str, mode: str, steps: int) -> float:
        return timm_speed(args.timm, model, batch_size, ["--torchcompile-mode", mode], steps)

    jobs = [partial(timm, *case, mode, 5) for case in cases for mode in args.modes]
    # Ours is not among them: Inductor picks kernels by timing them, and keeps what it chose on a shared card.
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: job(), jobs))
    for model, batch_size in cases:
        (row,) = rows("-m", model, "-b", batch_size, "-s", 224, "--fast", *(["--db", args.db] if args.db else []))
        theirs = {mode: timm(model, batch_size, mode, 100) for mode in args.modes}
        ratio, bar = row["throughput"] / max(theirs.values()), BARS.get(f"{model}:{batch_size}", 1.0)
        figure = f"{row['throughput']:,.0f} images/s {row['flags']} against timm's {theirs}, {ratio:.3f} x"
        verdict(f"{model} {batch_size} x 224 on {row['device']}", figure, f"{bar} x", ratio >= bar)


if __name__ == "__main__":
    main()
