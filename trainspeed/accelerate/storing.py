"""Tells the compiler which large tensors to store, and in what shape. No value changes.

Inductor joins two loops only if they have the same shape, and it counts a read of a few channels' statistics as it
counts a read of a whole batch. Left alone, it makes passes over memory that are not needed.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch.fx import Graph, Node
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy

from trainspeed.accelerate import conditions
from trainspeed.accelerate.nodes import CAST, call, calls, is_large, is_view, only_user, users, value

aten = torch.ops.aten
RESHAPE = aten.reshape.default
PRODUCTS = (
    aten.mm.default,
    aten.mm.dtype,
    aten.addmm.default,
    aten._scaled_mm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
)
# The rows that one thread adds up.
BAND = 64
# Around a BatchNorm, Inductor's own rules store too much, and these options all but turn them off.
HANDS_OFF = {"realize_reads_threshold": 16, "realize_acc_reads_threshold": 24, "realize_opcount_threshold": 90}
# Then a result that is used twice is computed twice, if it comes from no more large tensors than this.
MOST_SOURCES = 2


def in_bands(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, math.gcd(rows.shape[0], BAND)))


def _is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _reads_from_memory(node: Node) -> bool:
    return node.target in PRODUCTS or getattr(node.target, "namespace", None) == "trainspeed"


def choose_what_to_store(graph: Graph) -> None:
    sources: dict[Node, set[Node]] = {}
    decides_all = config.realize_reads_threshold == HANDS_OFF["realize_reads_threshold"]
    for node in filter(is_large, graph.nodes):
        sources[node] = {node}
        if is_view(node) or _is_pointwise(node):
            read, readers = set().union(*(sources.get(each, ()) for each in node.all_input_nodes)), users(node)
            is_needed = any(map(_reads_from_memory, readers)) or (
                decides_all and len(readers) > 1 and len(read) > MOST_SOURCES
            )
            if is_needed and not is_view(node):
                node.meta["inductor_realize_to_strides"] = True
            else:
                sources[node] = read


def store_rotations(graph: Graph) -> None:
    """A rotary embedding's small tables would otherwise be computed afresh for each value that they turn."""
    for node in (*calls(graph, aten.cos.default), *calls(graph, aten.sin.default)):
        if not is_large(node) and conditions.is_on_ampere(value(node)):
            # This leaves it to PyTorch's own kernel. Inductor stores nothing that is made without reading a tensor.
            node.meta["should_fallback"] = True


def _sum_where_made(graph: Graph, total: Node) -> None:
    rows: Any = total.args[0]
    if not (total.args[1] == [0] and rows.target is RESHAPE and is_large(rows) and value(rows).dim() == 2):
        return
    source = rows.args[0]
    while source.target is RESHAPE and only_user(source):
        source = source.args[0]
    is_made_here = source.target in (CAST, aten.cat.default, aten.clone.default) and only_user(source)
    # The residual stream's cast is better off in the kernel that makes the stream.
    is_stream = source.target is CAST and not only_user(source.args[0])
    if not is_made_here or is_stream or not value(source).is_contiguous() or len(value(rows)) % 16:
        return
    with value(rows).fake_mode:
        shape = in_bands(value(rows)).shape
    with graph.inserting_before(rows):
        bands = call(graph, aten.mul.Tensor, call(graph, RESHAPE, source, shape), 1)
    rows.update_arg(0, bands)
    with graph.inserting_before(total):
        total.update_arg(0, call(graph, aten.sum.dim_IntList, bands, [1], dtype=torch.float32))
    total.kwargs = {"dtype": value(total).dtype}


def sum_where_made(graph: Graph) -> None:
    """A bias's gradient is the sum of a large gradient's rows. Made in bands of rows, that is summed on the way."""
    for total in calls(graph, aten.sum.dim_IntList):
        _sum_where_made(graph, total)


def relus_from_their_inputs(graph: Graph) -> None:
    """A ReLU's gradient reads its output. Taken from the input, it reads nothing that the BatchNorm's does not."""
    for norm in calls(graph, functional.batch_norm):
        if (relu := only_user(norm)) and relu.target is functional.relu:
            relu.target, relu.args, relu.kwargs = torch.threshold, (norm, 0, 0), {}


def _norms_statistics(graph: Graph) -> list[Node]:
    """The first step of each LayerNorm and RMSNorm."""
    squares = [node for node in calls(graph, aten.pow.Tensor_Scalar) if node.args[1] == 2]
    averaged = [node for node in squares if any(user.target is aten.mean.dim for user in node.users)]
    return calls(graph, aten.var_mean.correction) + averaged


def keep_norms_inputs(graph: Graph) -> None:
    """A norm's backward pass can start from the residual stream, which the next layer needs stored anyway."""
    for statistics in _norms_statistics(graph):
        stream: Any = statistics.args[0]
        is_checkpointed = "recompute" in stream.meta or "recompute" in statistics.meta
        if stream.target is not aten.add.Tensor or is_checkpointed or not is_large(stream):
            continue
        stream.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        centred = [user for user in stream.users if user.target is aten.sub.Tensor]
        scaled = [user for node in centred or [stream] for user in node.users if user.target is aten.mul.Tensor]
        for node in (*centred, *scaled):
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def find_scales_once(graph: Graph) -> None:
    """An 8-bit product seeks its input's largest value in both passes. In one shape, the compiler merges the two."""
    for sizes in calls(graph, aten.abs.default):
        source: Any = sizes.args[0]
        if (largest := only_user(sizes)) and largest.target is aten.max.default and source.target is aten.view.default:
            with graph.inserting_before(sizes):
                largest.update_arg(0, call(graph, aten.abs.default, source.args[0]))
            graph.erase_node(sizes)
