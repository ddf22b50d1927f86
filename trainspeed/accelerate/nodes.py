"""Reading the nodes of the compiler's graphs."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.fx import Graph, Node

from trainspeed.accelerate import conditions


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


def trains_in_bf16(node: Node) -> bool:
    """The fused operators have small values on the way, which would underflow in fp16."""
    result = value(node)
    return result.dtype == torch.bfloat16 and result.requires_grad and conditions.is_on_ampere(result)
