"""A large weight's gradient, written once where it is needed, with no further pass over it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from trainspeed.accelerate.nodes import CAST, call, calls, erase_unused, is_large, only_user, users, value

aten = torch.ops.aten
# An embedding's gradient is one of these, by PyTorch's version.
MASKED_SCATTER = aten._unsafe_masked_index_put_accumulate.default
SCATTERS = (MASKED_SCATTER, aten.index_put.default, aten._unsafe_index_put.default)


def _adds_to_zeros(node: Any) -> bool:
    if not (isinstance(node, Node) and node.target in SCATTERS):
        return False
    start: Any = node.args[0]
    adds = node.target is MASKED_SCATTER or node.args[3:] == (True,)
    return adds and start.target is aten.full.default and start.args[1] == 0


def add_embeddings_in_place(graph: Graph) -> None:
    """An embedding that shares its weight with the last layer adds its few rows to that layer's gradient."""
    for total in filter(is_large, calls(graph, aten.add.Tensor)):
        terms: Any = total.args
        other, rows = sorted(terms, key=_adds_to_zeros)
        if not (_adds_to_zeros(rows) and only_user(rows)) or len(total.all_input_nodes) != 2 or total.kwargs:
            continue
        if (value(rows).shape, value(rows).dtype) == (value(other).shape, value(other).dtype):
            total.target, total.args = rows.target, (other, *rows.args[1:])
            graph.erase_node(rows)


def _in_fp32(graph: Graph, node: Any) -> Node | None:
    """The same product, transposed or not, with a result in fp32. None if the node is anything else."""
    if not only_user(node):
        return None
    with graph.inserting_before(node):  # and no later, so that its inputs are freed as early as before
        if node.target is aten.permute.default and (product := _in_fp32(graph, node.args[0])):
            return call(graph, node.target, product, node.args[1])
        if node.target is aten.mm.default:
            return call(graph, aten.mm.dtype, *node.args, torch.float32)
        is_fp8 = node.target is aten._scaled_mm.default and node.args[4:7] == (None, None, torch.bfloat16)
        if is_fp8 and all(value(scale).numel() == 1 for scale in node.args[2:4]):
            product = call(graph, node.target, *node.args[:6], torch.float32, *node.args[7:])
            # cuBLAS takes 8-bit operands in one layout only, and this is how Inductor knows to keep it.
            product.meta["eager_input_vals"] = node.meta["eager_input_vals"]
            return product
    return None


def skip_casts(graph: Graph) -> None:
    """A product adds up in fp32. If its result is wanted in fp32, it need not go through bf16 on the way."""
    for cast in filter(is_large, calls(graph, CAST)):
        widens = (value(cast.args[0]).dtype, value(cast).dtype) == (torch.bfloat16, torch.float32)
        # Any other user would make the cast as it reads, which costs nothing.
        is_stored = all(user.op == "output" or user.target in SCATTERS for user in users(cast))
        if widens and is_stored and (result := _in_fp32(graph, cast.args[0])):
            cast.replace_all_uses_with(result)
            erase_unused(graph, cast)
