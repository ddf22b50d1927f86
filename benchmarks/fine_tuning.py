"""Checks the memory, the step time and the estimates of fine-tuning on one GPU.

python benchmarks/fine_tuning.py small               the recipes for an 8 GB GPU fit
python benchmarks/fine_tuning.py loops               our eager step is as fast as a plain loop's
python benchmarks/fine_tuning.py fit --gpu H100      what --fit proposes trains within each limit
python benchmarks/fine_tuning.py unseen --gpu H100   estimates hold for cases never measured
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from contextlib import closing
from statistics import fmean, median
from typing import Any, TypeVar

from common import GIB, make_parser, note, report, report_error
from peers import start_peer
from sides import OurSide

import trainspeed
from trainspeed import Config, Run
from trainspeed.benchmark.launch.launcher import Launcher
from trainspeed.benchmark.model_case import measure
from trainspeed.core import command_line, registry
from trainspeed.core.metrics import step_time
from trainspeed.results.store import Store

Case = dict[str, Any]
Item = TypeVar("Item")

LORA: Case = {"lora": 16, "checkpointing": True, "batch_size": 1}
QLORA = LORA | {"weight_dtype": "nf4"}
SMALL_GPU_CASES = [
    QLORA | {"model": "Llama_8B", "input_size": 3072, "fast": True},
    LORA | {"model": "SDXL"},
]
FIT_MODELS = ("Llama_3B", "Qwen3_4B", "SDXL")
FIT_LIMITS_GIB = (8, 12, 16, 24)
STEPS_PER_ROUND = 3


def sized(model: str, batch_size: int, input_size: int | None, **settings: Any) -> Case:
    return {"model": model, "batch_size": batch_size, "input_size": input_size, **settings}


# The database has runs of these cases, so another blind test needs other ones.
UNSEEN_CASES = [
    sized("Llama_3B", 2, 2048, lora=64),
    sized("Llama_1B", 3, 6144, checkpointing=True, precision="bf16"),
    sized("Llama_8B", 2, 3072, checkpointing=True, optimizer="adamw8bit"),
    QLORA | sized("Llama_3B", 12, 768, lora=4),
    LORA | sized("Qwen3_4B", 6, 1536, precision="bf16", lora=128),
    sized("Qwen3_4B", 4, 1024),
    QLORA | sized("Qwen3_14B", 3, 1280, lora=32),
    QLORA | sized("Qwen3_32B", 1, 3072, lora=8),
    sized("SD15", 12, 768, precision="bf16", checkpointing=True),
    sized("SDXL", 16, 1024, checkpointing=True),
    LORA | sized("SDXL", 24, 768, lora=32),
    LORA | sized("Flux", 1, 1152),
]


class Checks:
    """Each public method is one of the checks on the command line."""

    def __init__(self, args: argparse.Namespace, launcher: Launcher) -> None:
        self._args = args
        self._launcher = launcher

    def small(self) -> None:
        for case in self._selected(SMALL_GPU_CASES):
            self._check_fit(case, limit_gib=8)

    def fit(self) -> None:
        combinations = [(model, limit) for model in FIT_MODELS for limit in FIT_LIMITS_GIB]
        for model, limit_gib in self._selected(combinations):
            case: Case = {"model": model, "lora": 16}
            estimate = self._estimate(case | {"fit": True, "memory_limit": limit_gib})
            self._check_fit(case | estimate.chosen, limit_gib)
            note(f"The estimate was {estimate.peak_memory_bytes / GIB:.2f} GiB.")

    def loops(self) -> None:
        import transformers
        from peer_loops.peft_loop import LLAMA_8B

        with tempfile.TemporaryDirectory() as folder:
            config = transformers.LlamaConfig(**LLAMA_8B, architectures=["LlamaForCausalLM"])
            config.save_pretrained(folder)
            # These batches keep the GPU busy. The speed of a shared host varies by more than 2%.
            cases = [
                ("qlora", QLORA | sized(folder, 8, 1024)),
                ("sdxl", LORA | sized("SDXL", 16, 1024)),
            ]
            for name, case in self._selected(cases):
                self._compare_with_plain_loop(name, case)

    def unseen(self) -> None:
        cases = self._selected(UNSEEN_CASES)
        estimates = [self._estimate(case) for case in cases]
        for case, estimate in zip(cases, estimates, strict=True):
            print(
                f"{command_line.options(case)}: {estimate.basis} {estimate.throughput:.3g} "
                f"samples/s ({estimate.throughput_low:.3g} to {estimate.throughput_high:.3g}), "
                f"{estimate.peak_memory_bytes / GIB:.2f} GiB"
            )

        speed_errors = []
        memory_errors = []
        within_range = 0
        for case, estimate in zip(cases, estimates, strict=True):
            run = self._measure(case)
            if not (run.throughput and run.peak_memory_bytes):
                sys.exit(f"{command_line.options(case)}: {run.error}")
            speed_errors.append(estimate.throughput / run.throughput - 1)
            memory_errors.append(estimate.peak_memory_bytes / run.peak_memory_bytes - 1)
            within_range += estimate.throughput_low <= run.throughput <= estimate.throughput_high
            note(
                f"{command_line.options(case)}: {run.throughput:.3g} samples/s, limited by "
                f"{run.limited_by}; off by {speed_errors[-1]:+.1%}, memory {memory_errors[-1]:+.1%}"
            )

        median_error = median(map(abs, speed_errors))
        report("median error", f"{median_error:.1%}", "12%", median_error <= 0.12)
        is_met = within_range >= 0.75 * len(cases)
        report("within the range", f"{within_range} of {len(cases)}", "9 of 12", is_met)
        worst_error = max(map(abs, memory_errors))
        report("largest memory error", f"{worst_error:.1%}", "10%", worst_error <= 0.1)

    def _selected(self, cases: list[Item]) -> list[Item]:
        if not self._args.only:
            return cases
        return [cases[int(index)] for index in self._args.only.split(",")]

    def _estimate(self, case: Case) -> Any:
        return trainspeed.estimate(**case, on=self._args.gpu)[0]

    def _measure(self, case: Case) -> Run:
        config = Config(**case, warmup=2, steps=4)
        run = measure(config, self._launcher)
        if self._args.db and config.model in registry.registered():
            Store(self._args.db).save(run)
        return run

    def _check_fit(self, case: Case, limit_gib: float) -> None:
        run = self._measure(case | {"memory_limit": limit_gib})
        result = run.error
        if not result:
            memory_gib = (run.peak_memory_bytes or 0) / GIB
            result = f"{memory_gib:.2f} GiB, {run.step_time_s:.3f} s per step {list(run.flags)}"
        report(command_line.options(case), result, f"trains in {limit_gib} GB", run.status == "ok")

    def _compare_with_plain_loop(self, name: str, case: Case) -> None:
        """Neither side uses autocast, so both compute their adapters in fp32."""
        with (
            start_peer("peft_loop", case | {"steps": STEPS_PER_ROUND}) as peer,
            closing(OurSide(self._launcher, **case, warmup=2)) as ours,
        ):
            sampler = ours.session.sampler
            loop_times = []
            for _ in range(self._args.rounds):
                loop_times.append(peer.ask("plain"))
                for _ in range(STEPS_PER_ROUND):
                    sampler.take_sample()
        our_ms = 1000 * step_time(sampler.samples).value
        our_mean_ms = 1000 * fmean(sample.step_time_s for sample in sampler.samples)
        # Only some rounds include a full garbage collection, so their median would be unstable.
        loop_ms = 1000 * fmean(loop_times)
        result = f"{our_ms:.1f} ms (mean {our_mean_ms:.1f}) against {loop_ms:.1f}"
        report_error(name, result, our_ms / loop_ms - 1, tolerance=0.02)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("checks", nargs="+", choices=["small", "loops", "fit", "unseen"])
    parser.add_argument("--gpu", default="H100", help="the name of this GPU")
    parser.add_argument("--db", help="keep the runs in this database")
    parser.add_argument("--only", metavar="N,N", help="run only these cases of a check")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Launcher() as launcher:
        for name in args.checks:
            getattr(Checks(args, launcher), name)()


if __name__ == "__main__":
    main()
