"""Fuses the GELU of a transformer's MLP into the matmuls of the forward and backward passes.

The pass looks for a linear layer, a GELU and another linear layer in a row, and replaces them with
the operator that `kernels.py` defines.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.nn import functional

from trainspeed.accelerate.passes import nodes
from trainspeed.accelerate.passes.fused_gelu import kernels
from trainspeed.accelerate.passes.nodes import is_call_of
from trainspeed.accelerate.torch_private import fake_value
from trainspeed.gpus.support import HOPPER

# cuBLAS's matmul is faster than ours, and in a wider model that outweighs the gain from fusing.
# This is the largest width at which our kernels have been measured to be faster overall.
MAX_WIDTH = 1280
DROPOUT_ARGUMENTS = ("input", "p", "training", "inplace")


def suits(model: nn.Module) -> bool:
    """Returns whether the model is on Hopper GPUs, the only ones that the kernels are tuned for."""
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    return all(torch.cuda.get_device_capability(gpu)[0] == HOPPER[0] for gpu in gpus)


def _is_noop_dropout(node: Any) -> bool:
    if not is_call_of(node, functional.dropout):
        return False
    arguments = nodes.bind_arguments(node, DROPOUT_ARGUMENTS)
    return arguments is not None and (arguments["p"] == 0 or arguments["training"] is False)


def _mlp_around(gelu: Node) -> list[Any]:
    """Returns the nodes from the first linear layer to the second one, or an empty list.

    Each node must be the only user of the one before it, and must follow it directly. Nothing can
    then read or modify a tensor in between, or change the autocast or gradient mode.
    """
    chain = [gelu.prev, gelu]
    while _is_noop_dropout(chain[-1].next):
        chain.append(chain[-1].next)
    chain.append(chain[-1].next)
    if not is_call_of(chain[0], functional.linear) or not is_call_of(chain[-1], functional.linear):
        return []
    for node in chain[:-1]:
        user = node.next
        if nodes.only_user(node) is not user or user.args[:1] != (node,) or node in user.args[1:]:
            return []
    return chain


def _fuse(graph: Graph, gelu: Node) -> None:
    chain = _mlp_around(gelu)
    if not chain or not gelu.kwargs.keys() <= {"approximate"} or not nodes.is_large(gelu):
        return
    first = nodes.linear_operands(chain[0])
    second = nodes.linear_operands(chain[-1])
    if first is None or second is None or first.bias is None:
        return
    inner_width, input_width = fake_value(first.weight).shape
    output_width = len(fake_value(second.weight))
    if max(input_width, output_width) > MAX_WIDTH:
        return
    if any(width % kernels.ALIGNMENT for width in (input_width, inner_width, output_width)):
        return

    is_tanh = gelu.kwargs.get("approximate") == "tanh"
    last = chain[-1]
    last.target = kernels.gelu_mlp
    last.args = (*first, second.weight, second.bias, is_tanh, fake_value(last).dtype)
    last.kwargs = {}
    for node in reversed(chain[:-1]):
        graph.erase_node(node)


def _transform(graph: Graph) -> None:
    for gelu in nodes.find_calls(graph, functional.gelu):
        _fuse(graph, gelu)


def apply(graph: Graph) -> None:
    nodes.transform_all_graphs(graph, _transform)
