"""A norm's backward pass can start from the residual stream, which the next layer needs stored anyway."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from trainspeed.accelerate import nodes
from trainspeed.accelerate.nodes import calls, is_call_of
from trainspeed.accelerate.torch_private import CHECKPOINT_NUMBER, RECOMPUTE

aten = torch.ops.aten
# From a norm's first step to its mean and its factor.
STATISTICS = (operator.getitem, aten.mean.dim, aten.add.Tensor, aten.add.Scalar, aten.rsqrt.default)


def _first_steps(graph: Graph) -> list[Node]:
    """Of each LayerNorm and RMSNorm."""
    squares = [node for node in calls(graph, aten.pow.Tensor_Scalar) if node.args[1] == 2]
    averaged = [node for node in squares if any(user.target is aten.mean.dim for user in node.users)]
    return calls(graph, aten.var_mean.correction) + averaged


def _comes_from(node: Any, first_step: Node) -> bool:
    while is_call_of(node, *STATISTICS) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node is first_step


def _steps(source: Node, operation: Any, first_step: Node) -> list[Node]:
    """Those that join it with the norm's own statistics. Other operands might change before the backward pass."""
    joining = [user for user in source.users if is_call_of(user, operation) and user.args[0] is source]
    return [node for node in joining if _comes_from(node.args[1], first_step)]


def apply(graph: Graph) -> None:
    for first_step in _first_steps(graph):
        stream: Any = first_step.args[0]
        is_checkpointed = RECOMPUTE in stream.meta or RECOMPUTE in first_step.meta
        if not is_call_of(stream, aten.add.Tensor) or is_checkpointed or not nodes.is_large(stream):
            continue
        centred = _steps(stream, aten.sub.Tensor, first_step)
        scaled = [node for each in centred or [stream] for node in _steps(each, aten.mul.Tensor, first_step)]
        stream.meta[RECOMPUTE] = CheckpointPolicy.MUST_SAVE
        for node in (*centred, *scaled):
            node.meta |= {RECOMPUTE: CheckpointPolicy.MUST_RECOMPUTE, CHECKPOINT_NUMBER: 0}
