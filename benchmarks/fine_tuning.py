"""Fine-tuning on one card: does it fit where we say, is our step a plain loop's, and how good are the estimates?

python benchmarks/fine_tuning.py small                recipes for an 8 GB card
python benchmarks/fine_tuning.py loops                our step against a plain loop of peft or diffusers
python benchmarks/fine_tuning.py fit --card H100      what --fit proposes, run under each limit
python benchmarks/fine_tuning.py unseen --card H100   estimates first, then the measurements

--db PATH keeps the runs, and --only N,N takes some of a check's cases.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from common import Peer, serve, verdict

import trainspeed
from trainspeed import Config
from trainspeed.jobs.launch.launcher import Launcher
from trainspeed.jobs.measuring.model_case import measure
from trainspeed.record import Run
from trainspeed.results.store import Store
from trainspeed.spec import command, registry

GIB = 2**30
LORA = {"lora": 16, "checkpointing": True, "batch_size": 1}
QLORA = LORA | {"weight_dtype": "nf4"}
SMALL = [QLORA | {"model": "Llama_8B", "input_size": 1024, "fast": True}, LORA | {"model": "SDXL"}]
FITTED = [{"model": "Llama_3B", "lora": 16}, {"model": "Qwen3_4B", "lora": 16}, {"model": "SDXL", "lora": 16}]
LIMITS = (8, 12, 16, 24)
# None of these may go into the estimator's constants. Once a run of one is in the database, it is no longer unseen.
UNSEEN = [
    {"model": "Llama_3B", "lora": 64, "batch_size": 2, "input_size": 2048},
    {"model": "Llama_1B", "batch_size": 3, "input_size": 6144, "checkpointing": True, "precision": "bf16"},
    {"model": "Llama_8B", "batch_size": 2, "input_size": 3072, "checkpointing": True, "optimizer": "adamw8bit"},
    QLORA | {"model": "Llama_3B", "batch_size": 12, "input_size": 768, "lora": 4},
    LORA | {"model": "Qwen3_4B", "batch_size": 6, "input_size": 1536, "precision": "bf16", "lora": 128},
    {"model": "Qwen3_4B", "batch_size": 4, "input_size": 1024},
    QLORA | {"model": "Qwen3_14B", "batch_size": 3, "input_size": 1280, "lora": 32},
    QLORA | {"model": "Qwen3_32B", "input_size": 3072, "lora": 8},
    {"model": "SD15", "batch_size": 12, "input_size": 768, "precision": "bf16", "checkpointing": True},
    {"model": "SDXL", "batch_size": 16, "checkpointing": True},
    LORA | {"model": "SDXL", "batch_size": 24, "input_size": 768, "lora": 32},
    LORA | {"model": "Flux", "input_size": 1152},
]
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "use_cache": False}
SECONDS_A_TURN = 2.5


def _plain_qlora(folder: str, batch_size: int) -> tuple[Any, Callable[[], Any]]:
    import bitsandbytes
    import peft
    import torch
    import transformers

    with torch.device("cuda"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parent in list(model.model.layers.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, torch.nn.Linear):
                packed = bitsandbytes.nn.Linear4bit(
                    layer.in_features, layer.out_features, False, torch.bfloat16, quant_type="nf4", device="meta"
                )
                packed.weight = bitsandbytes.nn.Params4bit(layer.weight.data, quant_type="nf4")
                setattr(parent, name, packed.to("cuda"))
    model.is_loaded_in_4bit = True
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    tokens = torch.randint(config.vocab_size, (batch_size, 1024), device="cuda")
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def _plain_sdxl(folder: str, batch_size: int) -> tuple[Any, Callable[[], Any]]:
    import diffusers
    import peft
    import torch

    from trainspeed.zoo.diffusion import SDXL  # only for the sizes of its layers

    with torch.device("cuda"):
        model = diffusers.UNet2DConditionModel(**SDXL.usual).to(torch.bfloat16).requires_grad_(False).train()
        model.add_adapter(peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        diffusers.training_utils.cast_training_params(model)
        model.enable_gradient_checkpointing()
        shapes = [(4, 128, 128), (77, 2048), (1280,), (6,)]
        latents, prompt, pooled, sizes = (torch.randn(batch_size, *shape).bfloat16() for shape in shapes)
        noise, times = torch.randn(latents.shape), torch.randint(1000, (batch_size,))
    added = {"text_embeds": pooled, "time_ids": sizes}
    return model, lambda: torch.nn.functional.mse_loss(
        model(latents, times, prompt, added_cond_kwargs=added).sample.float(), noise
    )


def plain_loop(name: str, folder: str, batch_size: str) -> None:
    import diffusers.training_utils  # noqa: F401
    import torch

    model, loss = {"qlora": _plain_qlora, "sdxl": _plain_sdxl}[name](folder, int(batch_size))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-5)

    def seconds_per_step(seconds: float) -> float:
        torch.cuda.synchronize()
        started, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - started < seconds:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            steps += 1
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    seconds_per_step(0), seconds_per_step(0)
    serve(lambda _: seconds_per_step(SECONDS_A_TURN))


class Checks:
    def __init__(self, args: argparse.Namespace, launcher: Launcher) -> None:
        self.args, self.launcher = args, launcher

    def chosen(self, cases: list[Any]) -> list[Any]:
        return [cases[int(index)] for index in self.args.only.split(",")] if self.args.only else cases

    def measured(self, case: dict[str, Any], steps: int = 4) -> Run:
        run = measure(config := Config(**case, warmup=2, steps=steps), self.launcher)
        if self.args.db and config.model in registry.registered():
            Store(self.args.db).save(run)
        return run

    def within(self, case: dict[str, Any], limit: float, estimate: str = "") -> None:
        run = self.measured(case | {"memory_limit": limit})
        figure = run.error or f"{(run.peak_memory_bytes or 0) / GIB:.2f} GiB{estimate}, {run.step_time_s:.3f} s a step"
        verdict(command.options(case), " ".join([figure, *run.flags]), f"trains in {limit} GB", run.status == "ok")

    def small(self) -> None:
        for case in self.chosen(SMALL):
            self.within(case, 8)

    def fit(self) -> None:
        for case, limit in self.chosen([(case, limit) for case in FITTED for limit in LIMITS]):
            (found,) = trainspeed.estimate(**case, on=self.args.card, fit=True, memory_limit=limit)
            self.within(case | found.chosen, limit, f" for an estimated {found.peak_memory_bytes / GIB:.2f}")

    def loops(self) -> None:
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            transformers.LlamaConfig(**LLAMA_8B, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
            # Batches that keep the card busy: a shared host varies by more than the bar.
            cases = [
                ("qlora", QLORA | {"model": folder, "batch_size": 8}),
                ("sdxl", LORA | {"model": "SDXL", "batch_size": 16}),
            ]
            for name, case in self.chosen(cases):
                peer = Peer(str(Path(__file__)), "plain", name, folder, str(case["batch_size"]))
                turns = [(peer.speed(), self.measured(case).step_time_s) for _ in range(self.args.turns)]
                peer.close()
                theirs, ours = (1000 * median(times) for times in zip(*turns, strict=True))
                figure = f"{ours:.1f} ms against {theirs:.1f}, {ours / theirs - 1:+.1%}, in turns of {turns}"
                verdict(name, figure, "2%", abs(ours / theirs - 1) <= 0.02)

    def unseen(self) -> None:
        cases, errors, held, memory = self.chosen(UNSEEN), [], 0, []
        guesses = [trainspeed.estimate(**case, on=self.args.card)[0] for case in cases]
        for case, guess in zip(cases, guesses, strict=True):
            speed = f"{guess.throughput:.3g} samples/s ({guess.throughput_low:.3g} to {guess.throughput_high:.3g})"
            print(f"{command.options(case)}: {guess.basis} {speed}, {guess.peak_memory_bytes / GIB:.2f} GiB")
        for case, guess in zip(cases, guesses, strict=True):
            run = self.measured(case)
            if not (run.throughput and run.peak_memory_bytes):
                sys.exit(f"{command.options(case)}: {run.error}")
            errors.append(guess.throughput / run.throughput - 1)
            memory.append(guess.peak_memory_bytes / run.peak_memory_bytes - 1)
            held += guess.throughput_low <= run.throughput <= guess.throughput_high
            figures = f"{run.throughput:.3g} samples/s, limited by {run.limited_by}"
            print(f"{command.options(case)}: {figures}; off by {errors[-1]:+.1%}, memory {memory[-1]:+.1%}", flush=True)
        verdict("median error", f"{median(map(abs, errors)):.1%}", "12%", median(map(abs, errors)) <= 0.12)
        verdict("the range", f"held {held} of {len(cases)}", "9 of 12", held >= 0.75 * len(cases))
        verdict("memory", f"at most {max(map(abs, memory)):.1%} off", "10%", max(map(abs, memory)) <= 0.1)


if __name__ == "__main__" and sys.argv[1:2] == ["plain"]:
    plain_loop(*sys.argv[2:])
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=["small", "loops", "fit", "unseen"])
    parser.add_argument("--card", default="H100")
    parser.add_argument("--db")
    parser.add_argument("--only")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    with Launcher() as shared:
        for check in arguments.checks:
            getattr(Checks(arguments, shared), check)()
