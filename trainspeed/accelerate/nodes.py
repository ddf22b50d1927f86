"""Reading and making the nodes of the compiler's graphs."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.fx import Graph, Node

from trainspeed.accelerate import conditions

CAST = torch.ops.prims.convert_element_type.default
# The smallest tensor that does not simply stay in the cache.
FEWEST_VALUES = 2**22


def value(node: Any) -> Any:
    """A tensor without data, of the shape and type that the node will have."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def calls(graph: Graph, function: Any) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target is function]


def arguments(node: Node) -> dict[str, Any]:
    call = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    call.apply_defaults()
    return call.arguments


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def users(node: Node) -> list[Node]:
    """Of it, and of its views."""
    return [each for user in node.users for each in (users(user) if is_view(user) else [user])]


def is_large(node: Node) -> bool:
    result = value(node)
    is_known = isinstance(result, torch.Tensor) and isinstance(result.numel(), int)
    return is_known and result.numel() >= FEWEST_VALUES and conditions.is_on_ampere(result)


def call(graph: Graph, target: Any, *operands: Any, **options: Any) -> Node:
    """A new node that knows its shape and type."""
    node = graph.call_function(target, operands, options)
    with value(operands[0]).fake_mode:
        node.meta["val"] = target(*(value(each) if isinstance(each, Node) else each for each in operands), **options)
    return node


def erase_unused(graph: Graph, node: Any) -> None:
    """Erases an unused node, then its first argument if that is now unused, and so on."""
    while not node.users:
        source = node.args[0]
        graph.erase_node(node)
        node = source


def shorten_kernel_names(graph: Graph) -> None:
    """Inductor names a kernel after its operations, and this leaves the views out.

    Triton cuts a file's name at 150 characters. Inductor then misses that kernel's file, and compiles it again.
    """
    for node in graph.nodes:
        if getattr(node.meta.get("original_aten"), "is_view", False):
            del node.meta["original_aten"]


def trains_in_bf16(node: Node) -> bool:
    """The fused operators have small values on the way, which would underflow in fp16."""
    result = value(node)
    return result.dtype == torch.bfloat16 and result.requires_grad and conditions.is_on_ampere(result)
