"""A rotary embedding's small tables would be computed afresh for each value that they turn."""

from __future__ import annotations

import torch
from torch.fx import Graph

from trainspeed.accelerate import conditions, nodes
from trainspeed.accelerate.torch_private import USE_EAGER_KERNEL


def apply(graph: Graph) -> None:
    for node in (*nodes.calls(graph, torch.ops.aten.cos.default), *nodes.calls(graph, torch.ops.aten.sin.default)):
        if nodes.are_plain(node) and not nodes.is_large(node) and conditions.is_on_ampere(nodes.value(node)):
            # Asking for it to be stored is not enough: Inductor stores nothing that is made without reading a tensor.
            node.meta[USE_EAGER_KERNEL] = True
