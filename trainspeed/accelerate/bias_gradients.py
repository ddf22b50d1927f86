"""A bias's gradient is the sum of a large gradient's rows. Made in bands of rows, that is summed on the way.

Inductor joins two loops only if they have the same shape.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from trainspeed.accelerate import conditions, nodes
from trainspeed.accelerate.nodes import CAST, call, is_call_of, only_user, value

aten = torch.ops.aten
RESHAPE = aten.reshape.default
# The rows that one thread adds up.
BAND, NARROWEST_BAND = 64, 16


def in_bands(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, math.gcd(rows.shape[0], BAND)))


def _sums_rows(total: Node) -> bool:
    """Of a large matrix, in a type that PyTorch too adds up in fp32."""
    rows = total.args[0]
    if not (list(total.args[1:2]) == [[0]] and is_call_of(rows, RESHAPE) and nodes.is_large(rows)):
        return False
    is_in_fp32 = value(rows).dtype in conditions.FLOATS and value(total).dtype in (value(rows).dtype, torch.float32)
    return is_in_fp32 and value(rows).dim() == 2 and len(value(rows)) % NARROWEST_BAND == 0


def _sum_where_made(graph: Graph, total: Node) -> None:
    rows: Any = total.args[0]
    source = rows.args[0]
    while is_call_of(source, RESHAPE) and only_user(source):
        source = source.args[0]
    is_made_here = is_call_of(source, CAST, aten.cat.default, aten.clone.default) and only_user(source)
    # The residual stream's cast is better off in the kernel that makes the stream.
    is_stream = is_call_of(source, CAST) and not only_user(source.args[0])
    if not is_made_here or is_stream or not value(source).is_contiguous():
        return
    shape = in_bands(torch.empty(value(rows).shape, device="meta")).shape
    with graph.inserting_before(rows):
        bands = call(graph, aten.mul.Tensor, call(graph, RESHAPE, source, shape), 1)
    with graph.inserting_before(total):
        sums = call(graph, aten.sum.dim_IntList, bands, [1], dtype=torch.float32)
    rows.update_arg(0, bands)
    total.args, total.kwargs = (sums, *total.args[1:]), dict(total.kwargs) | {"dtype": value(total).dtype}


def apply(graph: Graph) -> None:
    for total in filter(_sums_rows, nodes.calls(graph, aten.sum.dim_IntList)):
        _sum_where_made(graph, total)
