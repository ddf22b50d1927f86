"""Selective checkpointing: saves the results in a block that are small but slow to recompute.

These are the results of narrow matmuls, such as an adapter's down projection, and of attention
that is not causal. The pass runs only if the GPU has plenty of free memory.
"""

from __future__ import annotations

import operator

import torch
from torch import nn
from torch.fx import Graph, Node

from trainspeed.accelerate import torch_private
from trainspeed.accelerate.passes import nodes
from trainspeed.accelerate.passes.nodes import is_call_of
from trainspeed.accelerate.torch_private import fake_value

# The saved results may take this fraction of the bytes of the graph's inputs (mostly weights). An
# fp8 weight counts as 16 bits, so that quantizing a model does not make it recompute more.
MAX_SAVED_FRACTION = 0.1
# The weights, their gradients and the optimizer's state must leave this fraction of the GPU free.
MIN_FREE_FRACTION = 0.4
# Training allocates a gradient and two optimizer moments for each trainable parameter.
TENSORS_PER_PARAMETER = 3


def has_spare_memory(model: nn.Module, device: torch.device) -> bool:
    """Returns whether enough of the GPU's memory will still be free once training has started."""
    free, total = torch.cuda.mem_get_info(device)
    # The memory that PyTorch's allocator has already reserved is not counted in `free`.
    available = free + torch.cuda.memory_reserved(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    trainable_bytes = sum(
        weight.numel() * weight.element_size()
        for weight in model.parameters()
        if weight.requires_grad and not nn.parameter.is_lazy(weight)
    )
    needed = torch.cuda.memory_allocated(device) + TENSORS_PER_PARAMETER * trainable_bytes
    return needed < (1 - MIN_FREE_FRACTION) * min(available, allowed)


def suits(model: nn.Module) -> bool:
    """Returns whether every GPU that holds a part of the model has memory to spare."""
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    return all(has_spare_memory(model, gpu) for gpu in gpus)


def _is_narrow_matmul(node: Node) -> bool:
    """Returns whether this is a matmul whose output is much narrower than its input."""
    if not is_call_of(node, torch.ops.aten.mm.default) or not nodes.has_static_shape(node.args[1]):
        return False
    in_features, out_features = fake_value(node.args[1]).shape
    # Up to three adapters (of the queries, keys and values) share one down projection.
    is_low_rank = out_features <= 3 * nodes.MAX_ADAPTER_RANK
    is_much_narrower = 4 * out_features <= in_features
    return is_low_rank and is_much_narrower


def _is_full_attention(node: Node) -> bool:
    """Returns whether this is attention that is not causal, or selects one of its outputs.

    Causal attention does half the work. At the lengths whose outputs fit the budget, recomputing it
    takes about 2% of a step, and saving it takes as much memory as the blocks' inputs.
    """
    producer = node.args[0] if is_call_of(node, operator.getitem) else node
    if not isinstance(producer, Node) or not torch_private.is_attention(producer):
        return False
    return not torch_private.is_causal(producer)


def _has_dynamic_shape(node: Node) -> bool:
    result = fake_value(node)
    if not isinstance(result, torch.Tensor):
        return False
    return not all(isinstance(size, int) for size in result.shape)


def _budgeted_bytes(tensor_nodes: list[Node]) -> int:
    """Returns the size of the nodes' results, with at least two bytes for each element."""
    tensors = [fake_value(node) for node in tensor_nodes if nodes.has_static_shape(node)]
    return sum(tensor.numel() * max(tensor.element_size(), 2) for tensor in tensors)


def apply(graph: Graph) -> None:
    """Saves all narrow matmuls if they fit the budget, and then likewise all attention outputs."""
    recomputed = [node for node in graph.nodes if torch_private.may_be_recomputed(node)]
    budget = MAX_SAVED_FRACTION * _budgeted_bytes(graph.find_nodes(op="placeholder"))
    for is_candidate in (_is_narrow_matmul, _is_full_attention):
        candidates = [node for node in recomputed if is_candidate(node)]
        # The memory that a result of dynamic shape takes is unknown.
        if any(_has_dynamic_shape(node) for node in candidates):
            continue
        cost = _budgeted_bytes(candidates)
        if cost <= budget:
            budget -= cost
            for node in candidates:
                torch_private.mark_must_save(node)
