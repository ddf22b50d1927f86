"""Pads attention to one of a few sequence lengths, when the length varies from step to step.

cuDNN has the fastest attention kernels, but it builds an execution plan for each new length, which
can take as long as a whole training step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from trainspeed.accelerate import operators
from trainspeed.accelerate.passes import nodes
from trainspeed.accelerate.torch_private import fake_value
from trainspeed.gpus.worker.cuda_support import cuda_support

SDPA = functional.scaled_dot_product_attention
DEFAULT_OPTIONS = {
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}
# Lengths are padded to a multiple of this. 64 would not do: with a mask, cuDNN can return NaN
# gradients at an odd multiple of 64 (pytorch/pytorch#196678).
LENGTH_MULTIPLE = 128


def _pad_sequence(heads: Tensor, padding: int) -> Tensor:
    """Appends zero tokens to a tensor of shape [batch, heads, tokens, head_dim].

    The result's memory is ordered as [batch, tokens, heads, head_dim].
    """
    return functional.pad(heads.transpose(1, 2), (0, 0, 0, 0, 0, padding)).transpose(1, 2)


@operators.define_composite(
    "padded_attention",
    "(Tensor queries, Tensor keys, Tensor values, Tensor? mask, bool is_causal, float? scale,"
    " bool enable_gqa) -> Tensor",
)
def padded_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> Tensor:
    """Computes attention on padded sequences, and returns the result for the real tokens."""
    length = queries.shape[2]
    # A length that is already a multiple is padded too, because the compiler would need a separate
    # graph for a padding of zero.
    padding = LENGTH_MULTIPLE - length % LENGTH_MULTIPLE
    queries = _pad_sequence(queries, padding)
    keys = _pad_sequence(keys, padding)
    values = _pad_sequence(values, padding)
    if mask is not None:
        # No real query attends to a padding key.
        mask = functional.pad(mask, (0, padding), value=False)
        # A padding query attends to all keys, because a fully masked row would give NaN.
        mask = functional.pad(mask, (0, 0, 0, padding), value=True)
    output = SDPA(
        queries,
        keys,
        values,
        attn_mask=mask,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    # Slicing between transposes gives the output's gradient its usual memory layout, in which the
    # tokens come before the heads. The layout must not vary, because PyTorch 2.11 reuses one cuDNN
    # plan for all tensors of the same shape.
    return output.transpose(1, 2).narrow(1, 0, length).transpose(1, 2)


def _has_supported_options(options: dict[str, Any]) -> bool:
    """Returns whether the options other than the mask are known constants, without dropout."""
    if options.keys() != DEFAULT_OPTIONS.keys():
        return False
    for name, option in options.items():
        if name != "attn_mask" and isinstance(option, Node):
            return False
    return not options["dropout_p"]


def _can_pad(attention: Node, options: dict[str, Any]) -> bool:
    """Returns whether this is masked or causal bf16 attention over one dynamic sequence length."""
    if len(attention.args) != 3 or not _has_supported_options(options):
        return False
    if not nodes.are_plain_tensors(attention, *attention.args):
        return False
    queries, keys, _ = map(fake_value, attention.args)
    if queries.dim() != 4 or keys.dim() != 4 or not nodes.trains_in_bf16(attention):
        return False
    query_length = queries.shape[2]
    has_static_length = isinstance(query_length, int)
    if has_static_length:
        return False

    other_lengths = [keys.shape[2]]
    mask_node = options["attn_mask"]
    if mask_node is not None:
        mask = fake_value(mask_node)
        if not nodes.are_plain_tensors(mask_node) or mask.dtype != torch.bool or mask.dim() != 4:
            return False
        other_lengths += mask.shape[2:]
    if not all(statically_known_true(length == query_length) for length in other_lengths):
        return False
    # Either a mask or causality, but not both, must hide the padding keys from the real queries.
    has_mask = mask_node is not None
    return has_mask != options["is_causal"]


def _only_reader(node: Node) -> Node | None:
    """Returns the node's only user, apart from those that ask for its size, or else None."""
    readers = [user for user in node.users if not nodes.is_call_of(user, "size")]
    return readers[0] if len(readers) == 1 else None


def _result_layout_is_irrelevant(attention: Node) -> bool:
    """Returns whether the result is only transposed and then reshaped or made contiguous.

    The padded result is a slice of a larger tensor, so a `view` that works on PyTorch's own result
    could fail on it. A `reshape` may come before the transpose, as it works on any layout.
    """
    transpose: Any = _only_reader(attention)
    if nodes.is_call_of(transpose, "reshape"):
        transpose = _only_reader(transpose)
    if not nodes.is_call_of(transpose, "transpose", "permute"):
        return False
    return nodes.is_call_of(nodes.only_user(transpose), "contiguous", "reshape", "flatten")


def suits(model: nn.Module) -> bool:
    """Returns whether PyTorch picks cuDNN's attention. Other kernels take any length for free."""
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    return all(cuda_support(index).prefers_cudnn_attention for index in gpus)


def _transform(graph: Graph) -> None:
    for attention in nodes.find_calls(graph, SDPA):
        options: dict[str, Any] = DEFAULT_OPTIONS | dict(attention.kwargs)
        if _can_pad(attention, options) and _result_layout_is_irrelevant(attention):
            attention.target = padded_attention
            attention.args = (
                *attention.args,
                options["attn_mask"],
                options["is_causal"],
                options["scale"],
                options["enable_gqa"],
            )
            attention.kwargs = {}


def apply(graph: Graph) -> None:
    nodes.transform_all_graphs(graph, _transform)
