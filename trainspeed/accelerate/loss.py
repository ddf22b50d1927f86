"""Finds a vocabulary's layer that feeds nothing but a cross-entropy, and puts `loss_kernels` in their place.

The loss is usually outside the model, so this looks in the compiler's graph and not among the layers.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from trainspeed.accelerate import loss_kernels, nodes
from trainspeed.accelerate.nodes import arguments, value

# Between the layer and the loss, these may change the logits' type and join their rows.
KEEP_THE_ROWS = ("float", "to", "contiguous", "view", "reshape", "flatten", torch.flatten, torch.reshape)
PLAIN = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


def _passes_on(node: Node, words: int) -> bool:
    if not node.args or not isinstance(source := value(node.args[0]), torch.Tensor):
        return False
    if node.target is operator.getitem:  # The padding is cut off.
        return node.args[1] == (..., slice(None, words)) and source.shape[-1] <= words + -words % loss_kernels.MULTIPLE
    result = value(node)
    is_alike = source.shape[-1:] == result.shape[-1:] and source.device == result.device
    return node.target in KEEP_THE_ROWS and is_alike and result.dtype in (source.dtype, torch.float32)


def _layer_behind(logits: Any, words: int) -> Node | None:
    while len(logits.users) == 1:
        if logits.target is functional.linear:
            return logits if nodes.trains_in_bf16(logits) and len(logits.args) >= 2 else None
        if not _passes_on(logits, words):
            break
        logits = logits.args[0]
    return None


def _fuse(graph: Graph, node: Node) -> None:
    given = arguments(node)
    logits, targets = value(given["input"]), value(given["target"])
    if logits is None or targets is None or any(given[name] != usual for name, usual in PLAIN.items()):
        return
    if logits.dim() != 2 or targets.dtype != torch.int64 or value(node).dtype != torch.float32:
        return
    if not isinstance(words := logits.shape[1], int) or not (layer := _layer_behind(given["input"], words)):
        return
    hidden, weight, bias = (*layer.args, layer.kwargs.get("bias"))[:3]
    settings = (words, given["ignore_index"], given["reduction"], value(layer).dtype)
    with graph.inserting_before(node):
        fused = graph.call_function(
            torch.ops.trainspeed.linear_cross_entropy.default, (hidden, weight, bias, given["target"], *settings)
        )
    fused.meta.update(node.meta)
    node.replace_all_uses_with(fused)
    graph.erase_node(node)
    nodes.erase_unused(graph, given["input"])


def fuse_losses(graph: Graph) -> None:
    for node in nodes.calls(graph, functional.cross_entropy):
        _fuse(graph, node)
