"""The footprint of one step of a model: its FLOPs, its memory traffic and its memory use."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from trainspeed.core.counts import Counts
from trainspeed.core.tasks import HuggingFaceTask

# LoRA adapters are traced at this rank, and the result is then scaled to the real rank. No other
# layer is likely to have this width, so it identifies the adapters' matmuls.
TRACED_LORA_RANK = 13
# Adapters are stored in fp32.
ADAPTER_BYTES_PER_PARAM = 4

# The kinds of model. The first two spend most of their time in large matmuls and fused attention.
LANGUAGE = "language"
DIFFUSION = "diffusion"
OTHER = "other"


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The cost of one step in eager PyTorch, including whatever checkpointing recomputes.

    The fields are columns of model_footprints.csv. In their names, "product" means matmul.
    """

    kind: str = OTHER

    # FLOPs per sample, by the type of operation.
    product_flops: int = 0
    attention_flops: int = 0
    convolution_flops: int = 0
    # Depthwise convolutions and the low-rank matmuls of LoRA's adapters are counted separately,
    # because both leave most of a GPU idle.
    depthwise_flops: int = 0
    adapter_flops: int = 0
    # The FLOPs of matmuls with a dimension that is not a multiple of 8, such as GPT-2's vocabulary
    # of 50,257. They are also included in `product_flops`.
    unaligned_flops: int = 0
    # The FLOPs of matmuls with fp8 weights. They are also included in `product_flops`.
    fp8_flops: int = 0

    # Bytes read and written per sample: in total, by the adapters, and by all other matmuls.
    traffic_bytes: int = 0
    adapter_traffic_bytes: int = 0
    product_traffic_bytes: int = 0
    # Bytes of weights that matmuls read, per batch.
    weight_read_bytes: int = 0
    # Bytes read and written to cast and unpack the weights, per batch.
    weight_traffic_bytes: int = 0

    # Peak activation memory per sample, in eager mode and when compiled.
    held_bytes: int = 0
    compiled_held_bytes: int = 0
    # The part of `compiled_held_bytes` that a fused loss saves by overwriting the logits with their
    # gradient.
    logits_bytes: int = 0
    # The part of `compiled_held_bytes` that waits in host memory if the model is compiled by block.
    offloaded_bytes: int = 0
    # Memory at the activations' peak that does not grow with the batch, such as cast weights.
    held_once_bytes: int = 0
    # Memory that is held late in the step, at the end of the backward pass, besides the gradients.
    late_bytes: int = 0

    weight_bytes: int = 0
    # The weights of the largest repeated block. FSDP gathers each block as one unit.
    block_bytes: int = 0
    # The weights outside all repeated blocks, such as embeddings. FSDP gathers them as one unit.
    outer_bytes: int = 0
    # The size of the trainable weights.
    trained_bytes: int = 0
    trained_params: int = 0
    trained_tensors: int = 0
    adapter_params: int = 0

    # The number of operations that the CPU has to launch, and how many of them are matmuls.
    operations: int = 0
    products: int = 0

    def scaled(self, names: Iterable[str], factor: float) -> Footprint:
        """Returns a copy with the named fields multiplied by `factor`."""
        changes: dict[str, Any] = {name: round(factor * getattr(self, name)) for name in names}
        return replace(self, **changes)

    def at_rank(self, rank: int) -> Footprint:
        """Converts this footprint from the LoRA rank at which it was traced to `rank`."""
        adapter_params = self.adapter_params * rank // TRACED_LORA_RANK
        extra_params = adapter_params - self.adapter_params
        extra_bytes = ADAPTER_BYTES_PER_PARAM * extra_params
        return replace(
            self.scaled(["adapter_flops"], rank / TRACED_LORA_RANK),
            adapter_params=adapter_params,
            trained_params=self.trained_params + extra_params,
            trained_bytes=self.trained_bytes + extra_bytes,
            weight_bytes=self.weight_bytes + extra_bytes,
        )


# The names of the per-sample fields of a Footprint, in three groups.
FLOP_FIELDS = (
    "product_flops",
    "attention_flops",
    "convolution_flops",
    "depthwise_flops",
    "adapter_flops",
    "unaligned_flops",
    "fp8_flops",
)
TRAFFIC_FIELDS = ("traffic_bytes", "adapter_traffic_bytes", "product_traffic_bytes")
ACTIVATION_FIELDS = ("held_bytes", "compiled_held_bytes", "logits_bytes", "offloaded_bytes")


@dataclass(frozen=True)
class Footprints:
    """A model's counts, with its footprint without and with activation checkpointing."""

    counts: Counts
    plain: Footprint
    # This is None if the model has nothing to checkpoint.
    checkpointed: Footprint | None = None
    # This is set for a model that was built from a Hugging Face config.
    hugging_face_task: HuggingFaceTask | None = field(default=None, kw_only=True)

    def at_rank(self, rank: int | None) -> Footprints:
        """Converts both footprints to a LoRA rank. Without a rank, nothing changes."""
        if not rank:
            return self
        plain = self.plain.at_rank(rank)
        checkpointed = self.checkpointed.at_rank(rank) if self.checkpointed else None
        params = self.counts.params + plain.adapter_params - self.plain.adapter_params
        counts = replace(self.counts, params=params)
        return replace(self, counts=counts, plain=plain, checkpointed=checkpointed)
