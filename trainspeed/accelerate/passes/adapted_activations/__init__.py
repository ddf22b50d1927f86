"""Fuses the activation between two LoRA layers with the adapters' up projections.

One kernel computes the adapters' up projections, adds them to the frozen layers' results, and
applies the activation function. The backward pass gets a kernel of the same kind. The adapters'
results, which are as large as the activation's input, are then never written to memory.

The kernel also writes its outputs over the matmul results that it reads. Inductor would hold six
tensors of that size for the gradient of a gated activation, and those six determine the peak memory
of LoRA training.

The earlier pass `summed_products` turns a frozen layer and its adapter into one node, a sum of
matmuls. A layer with fp8 weights stays a matmul of its own, followed by its scales. This pass finds
the group of elementwise nodes that follows either kind of node, and translates the group into a
small program that the kernel runs.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from trainspeed.accelerate import torch_private
from trainspeed.accelerate.passes import nodes, summed_products

# Importing the kernels registers the operator `trainspeed::activate`.
from trainspeed.accelerate.passes.adapted_activations import kernels  # noqa: F401
from trainspeed.accelerate.passes.nodes import CAST, is_call_of
from trainspeed.accelerate.passes.summed_products import sum_of_products
from trainspeed.accelerate.torch_private import SCALED_MM, fake_value

aten = torch.ops.aten
suits = summed_products.suits
# Maps each operator that the kernel implements to its name in a program.
OP_NAMES = {
    aten.add.Tensor: "add",
    aten.sub.Tensor: "sub",
    aten.mul.Tensor: "mul",
    aten.div.Tensor: "div",
    aten.reciprocal.default: "reciprocal",
    aten.neg.default: "neg",
    aten.exp.default: "exp",
    aten.erf.default: "erf",
    aten.sigmoid.default: "sigmoid",
    aten.tanh.default: "tanh",
}
# The kernel computes in fp32 on a flat list of elements, so it has nothing to do for these.
NO_OPS = (aten.reshape.default, CAST)
MATMULS = (sum_of_products, aten.mm.default, aten.addmm.default, SCALED_MM)
# An up projection with a higher rank is left to cuBLAS.
MAX_FUSED_RANK = 64
# The kernel holds a block of each up projection's weight in shared memory, which is scarce.
MAX_LOW_RANK_TERMS = 4


class _Instruction(NamedTuple):
    """An operation of a program. The operands are slots, and are equal for a unary operation."""

    name: str
    first_operand: int
    second_operand: int


class _LowRankTerm(NamedTuple):
    """A low-rank matmul that the kernel computes itself."""

    # The matmul's own node, or the sum of matmuls of which it is the first term.
    node: Any
    left: Node
    right: Node


class _Program(NamedTuple):
    """A group of elementwise nodes, translated for the kernel.

    `kernels.activate` describes the order of the slots.
    """

    constants: list[Any]
    instructions: list[_Instruction]
    # Maps each node and each constant to its slot.
    slots: dict[Any, int]

    def serialize(self, output_slots: list[int]) -> str:
        """Returns the text that `kernels.activate` takes as its `program`."""
        constants = tuple(float(constant) for constant in self.constants)
        names, first_operands, second_operands = zip(*self.instructions, strict=True)
        return repr((constants, names, first_operands, second_operands, tuple(output_slots)))


def _quantizes_to_fp8(node: Node) -> bool:
    """Returns whether the node is the `abs` of `abs().amax()`, or a division that is cast to fp8.

    These are the two places where an fp8 layer reads its input.
    """
    user: Any = nodes.only_user(node)
    if is_call_of(node, aten.abs.default):
        return is_call_of(user, aten.amax.default)
    is_cast_quotient = is_call_of(node, aten.div.Tensor) and is_call_of(user, CAST)
    return is_cast_quotient and fake_value(user).dtype == torch.float8_e4m3fn


def _is_large_elementwise(node: Node) -> bool:
    is_elementwise = nodes.is_pointwise(node) or is_call_of(node, aten.reshape.default)
    return is_elementwise and nodes.is_large(node) and fake_value(node).is_contiguous()


def _elementwise_group(matmul: Node) -> set[Node]:
    """Returns the elementwise nodes that use the matmul, and all that are connected to those."""
    group = set()
    to_visit = list(matmul.users)
    while to_visit:
        node = to_visit.pop()
        if node not in group and _is_large_elementwise(node) and not _quantizes_to_fp8(node):
            group.add(node)
            to_visit += [*node.users, *node.all_input_nodes]
    return group


def _matches_matmul_output(node: Node, matmul: Node) -> bool:
    """Returns whether the kernel can index this tensor like the matmul's output.

    The tensor must be contiguous, have as many elements as the matmul's output, and be of at least
    its precision.
    """
    if not nodes.has_static_shape(node):
        return False
    tensor = fake_value(node)
    matmul_output = fake_value(matmul)
    return (
        tensor.dtype in (matmul_output.dtype, torch.float32)
        and tensor.is_contiguous()
        and tensor.numel() == matmul_output.numel()
    )


def _is_broadcast(source: Node, group: set[Node], matmul: Node) -> bool:
    """Returns whether the group uses this tensor as one value for each row, or for each column."""
    if not nodes.has_static_shape(source):
        return False
    tensor = fake_value(source)
    if not tensor.is_contiguous() or not tensor.is_floating_point():
        return False
    height, width = fake_value(matmul).shape
    user_shapes = [fake_value(user).shape for user in source.users if user in group]
    if tensor.shape == (height, 1):
        return all(shape == (height, width) for shape in user_shapes)
    return tensor.shape == (width,) and all(shape[-1] == width for shape in user_shapes)


def _is_finite_number(argument: Any) -> bool:
    return type(argument) in (int, float) and math.isfinite(argument)


def _kernel_implements(node: Node) -> bool:
    if is_call_of(node, *NO_OPS):
        return True
    if node.target not in OP_NAMES or node.kwargs:
        return False
    return all(isinstance(argument, Node) or _is_finite_number(argument) for argument in node.args)


def _must_be_stored(output: Node, group: set[Node]) -> bool:
    """Returns whether every user of this output outside the group reads it from memory anyway.

    Inductor could fuse any other user with the group, which our kernel would prevent.
    """
    return all(
        user in group
        or is_call_of(user, *MATMULS)
        or nodes.is_trainspeed_op(user)
        or _quantizes_to_fp8(user)
        for user in nodes.users_through_views(output)
    )


def _low_rank_term(matmul: Any) -> _LowRankTerm | None:
    """Returns the part of a matmul that the kernel can compute itself, if there is one."""
    if is_call_of(matmul, aten.mm.default):
        term = _LowRankTerm(matmul, *matmul.args)
    elif is_call_of(matmul, sum_of_products) and len(matmul.args[0]) > 1:
        # `summed_products` puts the low-rank terms first.
        lefts, rights, _ = matmul.args
        term = _LowRankTerm(matmul, lefts[0], rights[0])
    else:
        return None
    if nodes.has_static_shape(term.right) and len(fake_value(term.right)) <= MAX_FUSED_RANK:
        return term
    return None


def _translate(inputs: list[Node], terms: list[_LowRankTerm], group: set[Node]) -> _Program:
    """Returns the program that computes the group from these inputs and low-rank terms."""
    ordered_nodes = sorted(group)
    constants: list[Any] = []
    for node in ordered_nodes:
        if node.target in OP_NAMES:
            for argument in node.args:
                if not isinstance(argument, Node) and argument not in constants:
                    constants.append(argument)

    operands = [*inputs, *terms, *constants]
    slots = {operand: slot for slot, operand in enumerate(operands)}
    instructions: list[_Instruction] = []

    def add_instruction(name: str, first: Any, second: Any) -> int:
        instructions.append(_Instruction(name, slots[first], slots[second]))
        return len(operands) + len(instructions) - 1

    for term in terms:
        if term.node in inputs:
            # The input holds the other terms of the sum.
            slots[term.node] = add_instruction("add", term.node, term)
        else:
            slots[term.node] = slots[term]
    for node in ordered_nodes:
        if node.target in OP_NAMES:
            slots[node] = add_instruction(OP_NAMES[node.target], node.args[0], node.args[-1])
        else:
            # A reshape or a cast needs no instruction, and shares the slot of its input.
            slots[node] = slots[node.args[0]]
    return _Program(constants, instructions, slots)


def _early_users(outputs: list[Node], group: set[Node]) -> list[Node]:
    """Returns the nodes outside the group that depend on an output and precede the last output.

    The kernel produces all outputs at once, so these nodes have to move after the kernel's call.
    """
    users: list[Node] = []
    if len(outputs) == 1:
        return users
    for node in nodes.nodes_between(outputs[0], outputs[-1]):
        needs_output = any(source in outputs or source in users for source in node.all_input_nodes)
        if needs_output and node not in group:
            users.append(node)
    return users


def _remove_term(graph: Graph, term: _LowRankTerm) -> None:
    """Removes a low-rank matmul from the graph, once the kernel has taken its place."""
    if is_call_of(term.node, sum_of_products):
        lefts, rights, bias = term.node.args
        term.node.args = (lefts[1:], rights[1:], bias)
    else:
        graph.erase_node(term.node)


def _insert_kernel(
    graph: Graph,
    inputs: list[Node],
    terms: list[_LowRankTerm],
    outputs: list[Node],
    program: _Program,
    output_slots: list[int],
) -> None:
    """Adds the kernel's call at the insertion point, and redirects the outputs' users to it."""
    num_written = len(output_slots)
    call = nodes.add_call(
        graph,
        torch_private.auto_functionalized_op(),
        torch.ops.trainspeed.activate.default,
        written=inputs[:num_written],
        read=inputs[num_written:],
        lefts=[term.left for term in terms],
        rights=[term.right for term in terms],
        program=program.serialize(output_slots),
    )
    # The call returns the operator's result, which is None, and then the new values of `written`.
    written = nodes.add_call(graph, operator.getitem, call, 1)
    results_by_slot = {
        slot: nodes.add_call(graph, operator.getitem, written, index)
        for index, slot in enumerate(output_slots)
    }
    for output in outputs:
        result = results_by_slot[program.slots[output]]
        reshaped = nodes.add_call(graph, aten.reshape.default, result, fake_value(output).shape)
        output.replace_all_uses_with(reshaped)


def _fuse_group(graph: Graph, group: set[Node], first_matmul: Node) -> None:
    """Replaces a group of elementwise nodes with one call of the kernel, if that is possible."""
    # Nodes sort by their position in the graph.
    sources = sorted({source for node in group for source in node.all_input_nodes} - group)
    outputs = sorted(node for node in group if not group.issuperset(node.users))
    # The kernel may replace or overwrite a matmul's result only if the group alone uses it.
    matmuls = [
        node for node in sources if is_call_of(node, *MATMULS) and group.issuperset(node.users)
    ]
    terms = [term for term in map(_low_rank_term, matmuls) if term]
    if len(terms) > MAX_LOW_RANK_TERMS:
        return
    # Between fp8 layers, another kernel has to read our kernel's outputs again to quantize them.
    # That pays off only if our kernel avoids writing a low-rank term to memory.
    if is_call_of(first_matmul, SCALED_MM) and not terms:
        return
    computed_in_kernel = [term.node for term in terms if is_call_of(term.node, aten.mm.default)]
    overwritable = [node for node in matmuls if node not in computed_in_kernel]
    broadcast = [node for node in sources if _is_broadcast(node, group, first_matmul)]
    read_only = [node for node in sources if node not in matmuls and node not in broadcast]
    inputs = overwritable + read_only + broadcast

    dtype = fake_value(first_matmul).dtype
    is_supported = (
        # Inductor could fuse the computation of any other large source with the group.
        all(node.op == "placeholder" for node in read_only)
        and all(_kernel_implements(node) for node in group)
        and all(_matches_matmul_output(node, first_matmul) for node in (*read_only, *group))
        and nodes.have_same_shape_and_dtype(first_matmul, *matmuls)
        and all(fake_value(output).dtype == dtype for output in outputs)
        and all(_must_be_stored(output, group) for output in outputs)
    )
    if not is_supported:
        return

    program = _translate(inputs, terms, group)
    output_slots = list(dict.fromkeys(program.slots[output] for output in outputs))
    # Each distinct output overwrites the result of one matmul.
    if not program.instructions or len(output_slots) > len(overwritable):
        return
    early_users = _early_users(outputs, group)
    # One kernel cannot compute the group if one of its inputs depends on one of its outputs.
    if not set(early_users).isdisjoint(sources):
        return

    insertion_point = outputs[-1].next
    with graph.inserting_before(insertion_point):
        _insert_kernel(graph, inputs, terms, outputs, program, output_slots)
    for node in early_users:
        insertion_point.prepend(node)
    for node in sorted(group, reverse=True):
        graph.erase_node(node)
    for term in terms:
        _remove_term(graph, term)


def apply(graph: Graph) -> None:
    visited: set[Node] = set()
    matmuls = [node for node in graph.nodes if is_call_of(node, sum_of_products, SCALED_MM)]
    for matmul in filter(nodes.is_bf16_on_gpu, matmuls):
        group = _elementwise_group(matmul)
        if group and visited.isdisjoint(group):
            visited |= group
            _fuse_group(graph, group, matmul)
