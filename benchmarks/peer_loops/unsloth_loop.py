"""Unsloth's LoRA of Llama 8B in a plain loop, with its own checkpointing and fused loss.

Unsloth loads its model from a folder. If `checkpoint` does not exist, it is written with random
weights, which takes 15 GiB.
"""

from __future__ import annotations

import multiprocessing
import os
from pathlib import Path
from typing import Any

import filelock
import torch

from peer_loops import DEVICE, time_training

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_random_llama(folder: Path) -> None:
    import tokenizers
    import transformers

    from peer_loops.peft_loop import LLAMA_8B

    config = transformers.LlamaConfig(**LLAMA_8B, max_position_embeddings=8192)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    model.save_pretrained(unfinished)
    words = {"<pad>": 0, "<start>": 1, "<end>": 2, "<unknown>": 3}
    vocabulary = tokenizers.models.WordLevel(words, unk_token="<unknown>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary),
        pad_token="<pad>",
        bos_token="<start>",
        eos_token="<end>",
    )
    tokenizer.save_pretrained(unfinished)
    unfinished.rename(folder)


def _ensure_checkpoint(folder: Path) -> None:
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            # Unsloth has to be imported before transformers, so another process writes the folder.
            context = multiprocessing.get_context("spawn")
            process = context.Process(target=save_random_llama, args=(folder,))
            process.start()
            process.join()


class Loop:
    def __init__(self, settings: dict[str, Any]) -> None:
        folder = Path(settings["checkpoint"]).resolve()
        _ensure_checkpoint(folder)
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{folder}.compiled"
        from unsloth import FastLanguageModel

        model, _ = FastLanguageModel.from_pretrained(
            str(folder),
            max_seq_length=settings["input_size"],
            dtype=torch.bfloat16,
            load_in_4bit=settings.get("weight_dtype") == "nf4",
            load_in_fp8=settings.get("weight_dtype") == "fp8",
        )
        self._model = FastLanguageModel.get_peft_model(
            model,
            r=settings["lora"],
            lora_alpha=2 * settings["lora"],
            target_modules=PROJECTIONS,
            use_gradient_checkpointing="unsloth",
        ).train()
        shape = (settings["batch_size"], settings["input_size"])
        self._tokens = torch.randint(model.config.vocab_size, shape, device=DEVICE)
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=5e-5, fused=True)

    def seconds_per_step(self, _: str) -> float:
        def compute_loss() -> torch.Tensor:
            return self._model(input_ids=self._tokens, labels=self._tokens).loss

        return time_training(compute_loss, self._optimizer, use_autocast=True)
