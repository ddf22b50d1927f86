"""Fuses a language model's head with its cross-entropy loss, if nothing else uses the logits.

The fused operator, which `kernels.py` defines, never stores the logits in fp32.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from trainspeed.accelerate.passes import nodes
from trainspeed.accelerate.passes.fused_loss import kernels
from trainspeed.accelerate.passes.nodes import is_call_of
from trainspeed.accelerate.torch_private import fake_value

# These calls may come between the head and the loss, to cast the logits or to flatten their batch.
CASTS_AND_RESHAPES = (
    "float",
    "to",
    "contiguous",
    "view",
    "reshape",
    "flatten",
    torch.flatten,
    torch.reshape,
)
# These arguments of `cross_entropy` must have their default values.
REQUIRED_DEFAULTS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}
SUPPORTED_ARGUMENTS = ("input", "target", "ignore_index", "reduction")


def _preserves_logits(node: Node, vocab_size: int) -> bool:
    """Returns whether the node passes each token's logits on, with their values unchanged."""
    if not node.args or not nodes.are_plain_tensors(node, node.args[0]):
        return False
    source = fake_value(node.args[0])
    result = fake_value(node)
    if source.dim() == 0 or not isinstance(source.shape[-1], int) or not result.requires_grad:
        return False
    width = source.shape[-1]

    if is_call_of(node, operator.getitem):
        # The `vocabulary` rewrite removes its padding with `logits[..., :vocab_size]`.
        # `-n % alignment` is the distance from n up to the next multiple of the alignment.
        padding = -vocab_size % kernels.VOCAB_ALIGNMENT
        return node.args[1] == (..., slice(None, vocab_size)) and width <= vocab_size + padding

    if not is_call_of(node, *CASTS_AND_RESHAPES) or result.dim() == 0:
        return False
    keeps_width = isinstance(result.shape[-1], int) and result.shape[-1] == width
    keeps_precision = result.dtype in (source.dtype, torch.float32)
    return keeps_width and keeps_precision and result.device == source.device


def _chain_from_head(logits: Any, vocab_size: int) -> list[Node]:
    """Returns the head's node and those that lead from it to the logits, or an empty list.

    Each node of the chain must have a single user.
    """
    chain = [logits]
    while nodes.only_user(chain[0]):
        if is_call_of(chain[0], functional.linear):
            return chain
        if not _preserves_logits(chain[0], vocab_size):
            break
        chain.insert(0, chain[0].args[0])
    return []


def _is_supported_loss(loss: Node, arguments: dict[str, Any]) -> bool:
    """Returns whether this is a plain fp32 training loss with one class index per row of logits."""
    if any(arguments[name] != default for name, default in REQUIRED_DEFAULTS.items()):
        return False
    if type(arguments["ignore_index"]) is not int:
        return False
    if arguments["reduction"] not in ("mean", "sum", "none"):
        return False
    if not nodes.are_plain_tensors(loss, arguments["input"], arguments["target"]):
        return False
    logits = fake_value(arguments["input"])
    targets = fake_value(arguments["target"])
    if logits.dim() != 2 or not isinstance(logits.shape[1], int):
        return False
    if targets.dim() != 1 or targets.dtype != torch.int64 or targets.device != logits.device:
        return False
    return fake_value(loss).dtype == torch.float32 and fake_value(loss).requires_grad


def _fuse(graph: Graph, loss: Node) -> None:
    """Replaces this loss and the head that feeds it with the fused operator, if possible."""
    arguments = nodes.bind_arguments(loss, (*REQUIRED_DEFAULTS, *SUPPORTED_ARGUMENTS))
    if arguments is None or not _is_supported_loss(loss, arguments):
        return
    vocab_size = fake_value(arguments["input"]).shape[1]
    chain = _chain_from_head(arguments["input"], vocab_size)
    if not chain:
        return
    head = chain[0]
    head_operands = nodes.linear_operands(head)
    # The fused operator takes the place of the loss, since the targets may be computed after the
    # head. So the head's inputs must still have the same values when the loss is computed.
    if head_operands is None or not nodes.can_move(head, loss):
        return

    operands = (
        *head_operands,
        arguments["target"],
        vocab_size,
        arguments["ignore_index"],
        arguments["reduction"],
        fake_value(head).dtype,
    )
    with graph.inserting_before(loss):
        fused = graph.call_function(kernels.linear_cross_entropy, operands)
    fused.meta.update(loss.meta)
    loss.replace_all_uses_with(fused)
    for node in (loss, *reversed(chain)):
        graph.erase_node(node)


def apply(graph: Graph) -> None:
    for loss in nodes.find_calls(graph, functional.cross_entropy):
        _fuse(graph, loss)
