"""Fuses a widening 1x1 convolution with its BatchNorm, and with a shortcut and ReLU if they follow.

A convolution is "widening" if it at least triples the number of channels, as the last one of a
ResNet's bottleneck block does. This file finds the pattern in the graph, and `folding.py` defines
the operator that replaces it.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from trainspeed.accelerate.passes import nodes
from trainspeed.accelerate.passes.fused_batch_norm import folding
from trainspeed.accelerate.passes.nodes import is_call_of, only_user
from trainspeed.accelerate.torch_private import fake_value

# With a smaller output, the extra matmuls of the fused operator cost more than the fusion saves.
MIN_OUTPUT_NUMEL = 2**25
# The kernel uses 32-bit offsets.
MAX_OUTPUT_NUMEL = 2**30
# These are the stride, padding, dilation and groups that a default nn.Conv2d passes to conv2d.
DEFAULT_CONV_SETTINGS = ((1, 1), (0, 0), (1, 1), 1)
# These are the parameters of `functional.batch_norm`.
PER_CHANNEL_ARGUMENTS = ("weight", "bias", "running_mean", "running_var")
BATCH_NORM_ARGUMENTS = ("input", *PER_CHANNEL_ARGUMENTS, "training", "momentum", "eps")


def is_widening_weight(weight: Tensor) -> bool:
    """Returns whether this is the weight of a 1x1 convolution that at least triples the channels.

    Both numbers of channels must be multiples of 64.
    """
    out_channels, in_channels, *kernel_size = weight.shape
    is_aligned = out_channels % 64 == 0 and in_channels % 64 == 0
    return kernel_size == [1, 1] and out_channels >= 3 * in_channels and is_aligned


def _is_plain_convolution(node: Any) -> bool:
    """Returns whether the node is a default nn.Conv2d that trains in bf16 with channels last."""
    if not is_call_of(node, torch.conv2d) or node.args[3:] != DEFAULT_CONV_SETTINGS or node.kwargs:
        return False
    if not nodes.are_plain_tensors(node, *node.all_input_nodes):
        return False
    output = fake_value(node)
    if output.dim() != 4 or not output.is_contiguous(memory_format=torch.channels_last):
        return False
    return nodes.has_static_shape(node.args[1]) and nodes.trains_in_bf16(node)


def _is_fusable_convolution(node: Any) -> bool:
    """Returns whether the node is a large widening convolution with no bias and a single user."""
    if not _is_plain_convolution(node) or not only_user(node) or not nodes.has_static_shape(node):
        return False
    weight = fake_value(node.args[1])
    bias = node.args[2]
    return (
        bias is None
        and MIN_OUTPUT_NUMEL <= fake_value(node).numel() <= MAX_OUTPUT_NUMEL
        and weight.dtype == torch.float32
        and is_widening_weight(weight)
    )


def _is_fusable_norm(norm: Node, arguments: dict[str, Any]) -> bool:
    """Returns whether the BatchNorm is training, with fp32 parameters and running statistics."""
    per_channel = [arguments[name] for name in PER_CHANNEL_ARGUMENTS]
    if not nodes.are_plain_tensors(norm, *per_channel):
        return False
    if any(fake_value(node).dtype != torch.float32 for node in per_channel):
        return False
    if any(type(arguments[name]) not in (int, float) for name in ("momentum", "eps")):
        return False
    return arguments["training"] is True and fake_value(norm).requires_grad


def _following_add_and_relu(norm: Node) -> list[Node]:
    """Returns the two nodes of `relu(norm + shortcut)`, or an empty list if they do not follow."""
    add: Any = only_user(norm)
    if not is_call_of(add, operator.add, operator.iadd) or add.args[0] is not norm:
        return []
    shortcut_node = add.args[1]
    if shortcut_node is norm or not nodes.has_static_shape(shortcut_node):
        return []
    relu: Any = only_user(add)
    if not is_call_of(relu, functional.relu, torch.relu):
        return []
    normalized = fake_value(norm)
    shortcut = fake_value(shortcut_node)
    output = fake_value(relu)
    if shortcut.shape != normalized.shape or shortcut.dtype != normalized.dtype:
        return []
    if output.stride() != normalized.stride() or not output.requires_grad:
        return []
    return [add, relu]


def _can_run_at_last_node(pattern: list[Node]) -> bool:
    """Returns whether the whole pattern can run at the position of its last node."""
    *earlier_nodes, last = pattern
    return all(nodes.can_move(node, last, moving_along=pattern) for node in earlier_nodes)


def _fuse(graph: Graph, norm: Node) -> None:
    """Replaces this BatchNorm and the nodes around it with the fused operator, if possible."""
    arguments = nodes.bind_arguments(norm, BATCH_NORM_ARGUMENTS)
    if arguments is None or not _is_fusable_norm(norm, arguments):
        return
    conv = arguments["input"]
    if not _is_fusable_convolution(conv):
        return

    pattern = [conv, norm]
    shortcut = None
    add_and_relu = _following_add_and_relu(norm)
    if add_and_relu and _can_run_at_last_node(pattern + add_and_relu):
        pattern += add_and_relu
        add, _ = add_and_relu
        shortcut = add.args[1]
    elif not _can_run_at_last_node(pattern):
        return

    images, conv_weight = conv.args[:2]
    operands = (
        images,
        conv_weight,
        arguments["weight"],
        arguments["bias"],
        shortcut,
        arguments["eps"],
        fake_value(conv).dtype,
    )
    last = pattern[-1]
    with graph.inserting_before(last):
        fused = graph.call_function(folding.fused_conv_batch_norm, operands)
        output = graph.call_function(operator.getitem, (fused, 0))
        mean = graph.call_function(operator.getitem, (fused, 1))
        variance = graph.call_function(operator.getitem, (fused, 2))
        # BatchNorm updates each running statistic by `running += momentum * (batch - running)`.
        lerp_ = torch.ops.aten.lerp_.Scalar
        graph.call_function(lerp_, (arguments["running_mean"], mean, arguments["momentum"]))
        graph.call_function(lerp_, (arguments["running_var"], variance, arguments["momentum"]))
    output.meta.update(last.meta)
    last.replace_all_uses_with(output)
    for node in reversed(pattern):
        graph.erase_node(node)


def apply(graph: Graph) -> None:
    for norm in nodes.find_calls(graph, functional.batch_norm):
        _fuse(graph, norm)
