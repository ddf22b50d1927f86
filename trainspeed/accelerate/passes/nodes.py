"""Helpers for the passes to inspect and create FX nodes, and to check that a change is safe."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trainspeed.accelerate import conditions, torch_private
from trainspeed.accelerate.torch_private import fake_value

CAST = torch.ops.prims.convert_element_type.default
# A tensor with fewer elements than this stays in the GPU's cache, so its traffic costs little.
MIN_LARGE_NUMEL = 2**22
# A matmul with a higher rank than this is not taken to be part of a low-rank adapter (LoRA).
MAX_ADAPTER_RANK = 256


# Finding graphs and nodes


def collect_graphs(graph: Graph, outer_nodes: dict[Node, Node]) -> list[Graph]:
    """Returns the graph and the subgraphs of its checkpointed blocks, recursively.

    It also fills `outer_nodes`, which maps each input of a subgraph to the node that the enclosing
    graph passes for that input. A subgraph that is called more than once is left out, because its
    inputs have no single such node.
    """
    graphs = [graph]
    for node in filter(torch_private.is_checkpoint, graph.nodes):
        args: Any = node.args
        get_subgraph, *inputs = args
        subgraph = getattr(graph.owning_module, get_subgraph.target).graph
        references = graph.find_nodes(op="get_attr", target=get_subgraph.target)
        if len(get_subgraph.users) == 1 and len(references) == 1:
            placeholders = subgraph.find_nodes(op="placeholder", sort=False)
            outer_nodes.update(zip(placeholders, inputs, strict=True))
            graphs += collect_graphs(subgraph, outer_nodes)
    return graphs


def transform_all_graphs(graph: Graph, transform: Callable[[Graph], None]) -> None:
    """Applies a transform to the graph and to the subgraphs of its checkpointed blocks."""
    for current in collect_graphs(graph, outer_nodes={}):
        transform(current)
        # The compiler regenerates the code of the outermost graph only.
        if current is not graph and current.owning_module:
            current.owning_module.recompile()


def find_calls(graph: Graph, function: Any) -> list[Node]:
    """Returns the nodes that call this function."""
    return [node for node in graph.nodes if node.op == "call_function" and node.target is function]


def only_user(node: Node) -> Node | None:
    """Returns the node's user if it has exactly one, or else None."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def users_through_views(node: Node) -> list[Node]:
    """Returns the nodes that use this node or a view of it, other than the views themselves."""
    users = []
    for user in node.users:
        if is_view(user):
            users += users_through_views(user)
        else:
            users.append(user)
    return users


def nodes_between(first: Node, last: Node) -> Iterator[Node]:
    """Yields the nodes after `first` and before `last`, in the graph's order."""
    node = first.next
    while node is not last:
        yield node
        node = node.next


# What a node calls


def is_call_of(node: Any, *targets: Any) -> bool:
    """Returns whether the node calls one of the targets, which are functions or method names."""
    return (
        isinstance(node, Node)
        and node.op in ("call_function", "call_method")
        and node.target in targets
    )


def bind_arguments(node: Node, expected_names: Iterable[str]) -> dict[str, Any] | None:
    """Returns the arguments of a call to a Python function by name, including its defaults.

    Returns None if the function's parameters are not the expected ones, as could happen in another
    version of PyTorch.
    """
    signature = inspect.signature(node.target)  # type: ignore[arg-type]
    bound = signature.bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments if bound.arguments.keys() == set(expected_names) else None


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def is_trainspeed_op(node: Node) -> bool:
    """Returns whether the node calls one of our custom operators."""
    return getattr(node.target, "namespace", None) == "trainspeed"


def is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


# What a node returns


def are_plain_tensors(*nodes: Any) -> bool:
    """Returns whether all the nodes return dense tensors that are known not to be empty.

    Tensor subclasses and the wrappers of torch.func do not count.
    """
    return all(
        torch_private.is_plain_value(result) and statically_known_true(result.numel() > 0)
        for result in map(fake_value, nodes)
    )


def has_static_shape(node: Any) -> bool:
    """Returns whether the node returns a plain tensor with no dynamic dimension."""
    return are_plain_tensors(node) and all(isinstance(size, int) for size in fake_value(node).shape)


def have_same_shape(*nodes: Node) -> bool:
    """Returns whether the nodes' results have equal shapes, for all values of the dynamic sizes."""
    first, *others = map(fake_value, nodes)
    for other in others:
        if other.dim() != first.dim():
            return False
        for size, first_size in zip(other.shape, first.shape, strict=True):
            if not statically_known_true(size == first_size):
                return False
    return True


def have_same_shape_and_dtype(*nodes: Node) -> bool:
    dtypes = {fake_value(node).dtype for node in nodes}
    return len(dtypes) == 1 and have_same_shape(*nodes)


def is_large(node: Any) -> bool:
    """Returns whether the node returns a large tensor of static shape, on a supported GPU."""
    return (
        has_static_shape(node)
        and fake_value(node).numel() >= MIN_LARGE_NUMEL
        and conditions.can_run_kernels(fake_value(node))
    )


def is_bf16_on_gpu(node: Node) -> bool:
    """Returns whether the node returns a bf16 tensor on a GPU that can run our kernels."""
    result = fake_value(node)
    return result.dtype == torch.bfloat16 and conditions.can_run_kernels(result)


def trains_in_bf16(node: Node) -> bool:
    """Returns whether the node returns a bf16 tensor that requires a gradient, on a supported GPU.

    fp16 is excluded because the fused operators have small intermediate values that would
    underflow in it.
    """
    return is_bf16_on_gpu(node) and fake_value(node).requires_grad


class LinearOperands(NamedTuple):
    input: Node
    weight: Node
    bias: Node | None


def linear_operands(linear: Node) -> LinearOperands | None:
    """Returns the operands of a `linear` node, if it is like an nn.Linear that trains in bf16."""
    args: Any = linear.args
    if len(args) < 2 or not linear.kwargs.keys() <= {"bias"}:
        return None
    input, weight = args[:2]
    bias: Any = args[2] if len(args) > 2 else linear.kwargs.get("bias")
    if not are_plain_tensors(linear, input) or not trains_in_bf16(linear):
        return None
    if not has_static_shape(weight) or fake_value(weight).dim() != 2:
        return None
    if bias is not None:
        out_features = fake_value(weight).shape[0]
        if not has_static_shape(bias) or fake_value(bias).shape != (out_features,):
            return None
    return LinearOperands(input, weight, bias)


# Whether a change is safe


def uses_only_plain_autograd(graph: Graph) -> bool:
    """Returns whether a graph from Dynamo needs nothing but ordinary reverse-mode gradients.

    torch.func and forward-mode AD appear in the graph as calls that neither take nor return a
    tensor, so any unknown call of that kind makes the answer False.
    """
    harmless_calls = torch_private.harmless_state_changes()
    data_types = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list)
    for node in graph.nodes:
        if node.op == "call_module" or node.target is torch.autograd.grad:
            return False
        if node.op == "call_function" and node.target not in harmless_calls:
            result_and_inputs = map(fake_value, (node, *node.all_input_nodes))
            if not any(isinstance(item, data_types) for item in result_and_inputs):
                return False
    return True


def _storages(node: Node) -> list[torch.UntypedStorage]:
    """Returns the storages of the plain tensors that the node returns."""
    result = fake_value(node)
    items = result if isinstance(result, tuple | list) else [result]
    return [item.untyped_storage() for item in items if torch_private.is_plain_value(item)]


def may_access_memory_of(node: Node, others: Iterable[Node]) -> bool:
    """Returns whether an input of the node may share memory with the result of one of the others.

    If none does, the node cannot modify those results.
    """
    other_storages = [storage for other in others for storage in _storages(other)]
    for input_node in node.all_input_nodes:
        input = fake_value(input_node)
        if isinstance(input, Tensor) and not torch_private.is_plain_value(input):
            # A tensor subclass could wrap any memory.
            return True
        for storage in _storages(input_node):
            if any(storage is other_storage for other_storage in other_storages):
                return True
    return False


def can_move(node: Node, destination: Node, moving_along: Iterable[Node] = ()) -> bool:
    """Returns whether the node's inputs would have the same values at a later place in the graph.

    They would if no node between `node` and `destination` accesses their memory. The nodes in
    `moving_along` are ignored, because the caller moves them to the destination too.
    """
    for other in nodes_between(node, destination):
        if other not in moving_along and may_access_memory_of(other, node.all_input_nodes):
            return False
    return True


# Creating nodes


def add_call(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a call to the graph, and gives the new node its fake result."""
    node = graph.call_function(target, args, kwargs)
    torch_private.propagate_fake_tensors(node)
    return node
