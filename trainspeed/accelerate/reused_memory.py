"""A pass over memory with several results writes them over the products that it has read. No value changes.

Going back through a gated activation reads three wide tensors and writes three, and all six make the peak of a LoRA's
memory. Inductor overwrites a tensor only if a single result is made from it. But it does scatter in place where that
is safe, so each result is here scattered over the whole of a product.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from trainspeed.accelerate import nodes, summed_products, torch_private
from trainspeed.accelerate.nodes import is_call_of, value

aten = torch.ops.aten
suits = summed_products.suits


def options(model: torch.nn.Module) -> dict[str, bool]:
    """Inductor's search for the order that needs least memory misjudges a tensor that is overwritten."""
    return {torch_private.REORDERS_FOR_MEMORY: False}


def _is_elementwise(node: Node) -> bool:
    is_of_kind = nodes.is_pointwise(node) or is_call_of(node, aten.reshape.default)
    return is_of_kind and nodes.is_large(node) and value(node).is_contiguous()


def _joined_with(product: Node) -> set[Node]:
    """The elementwise operations that read it, and all others that share a large tensor with those."""
    found, waiting = set(), list(product.users)
    while waiting:
        if (node := waiting.pop()) not in found and _is_elementwise(node):
            found.add(node)
            waiting += [*node.users, *node.all_input_nodes]
    return found


def _depending_on(results: list[Node], group: set[Node]) -> list[Node]:
    """What lies before the last result, but needs one of them."""
    found: list[Node] = []
    for node in nodes.between(results[0], results[-1]):
        if node not in group and any(each in results or each in found for each in node.all_input_nodes):
            found.append(node)
    return found


def _overwrite(graph: Graph, product: Node, result: Node) -> Node:
    shape, strides = list(value(result).shape), list(value(result).stride())
    written = nodes.call(graph, aten.as_strided_scatter.default, product, result, shape, strides)
    return nodes.call(graph, aten.reshape.default, written, shape)


def _apply_to(graph: Graph, group: set[Node]) -> None:
    read = sorted({each for node in group for each in node.all_input_nodes})
    products = [each for each in read if is_call_of(each, summed_products.SUM) and group.issuperset(each.users)]
    results = sorted(node for node in group if not group.issuperset(node.users))
    if not 2 <= len(results) <= len(products):
        return
    if len({(value(each).numel(), value(each).dtype) for each in (*products, *results)}) > 1:
        return
    later = _depending_on(results, group)
    if not set(later).isdisjoint(read):  # A result is needed to make one of the products.
        return
    place = results[-1].next
    for product, result in zip(products, results, strict=False):
        readers = [user for user in result.users if user not in group]
        with graph.inserting_before(place):
            written = _overwrite(graph, product, result)
        for reader in readers:
            reader.replace_input_with(result, written)
    for node in later:
        place.prepend(node)


def apply(graph: Graph) -> None:
    seen: set[Node] = set()
    for product in nodes.calls(graph, summed_products.SUM):
        if seen.isdisjoint(group := _joined_with(product)):
            seen |= group
            _apply_to(graph, group)
