"""Fuses the activation between two LoRA layers with the adapters' up projections.

One kernel computes the adapters' up projections, adds them to the frozen layers' results, and
applies the activation function. The backward pass gets a kernel of the same kind. The adapters'
results, which are as large as the activation's input, are then never written to memory.

The kernel also writes its outputs over the matmul results that it reads. Inductor would hold six
tensors of that size for the gradient of a gated activation, and those six determine the peak memory
of LoRA training.

The earlier pass `summed_products` turns a frozen layer and its adapter into one node, a sum of
matmuls. This pass finds the group of elementwise nodes that follows such a node, and translates the
group into a small program that the kernel runs.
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
from trainspeed.accelerate.torch_private import fake_value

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
MATMULS = (sum_of_products, aten.mm.default, aten.addmm.default)
# An up projection with a higher rank is left to cuBLAS.
MAX_FUSED_RANK = 64


class _Instruction(NamedTuple):
    """An operation of a program. The operands are slots, and are equal for a unary operation."""

    name: str
    first_operand: int
    second_operand: int


class _Program(NamedTuple):
    """A group of elementwise nodes, translated for the kernel.

    The kernel keeps its values in numbered slots: first the input tensors, then the constants, and
    then the result of each instruction.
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


def _is_large_elementwise(node: Node) -> bool:
    is_elementwise = nodes.is_pointwise(node) or is_call_of(node, aten.reshape.default)
    return is_elementwise and nodes.is_large(node) and fake_value(node).is_contiguous()


def _elementwise_group(matmul: Node) -> set[Node]:
    """Returns the elementwise nodes that use the matmul, and all that are connected to those."""
    group = set()
    to_visit = list(matmul.users)
    while to_visit:
        node = to_visit.pop()
        if node not in group and _is_large_elementwise(node):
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


def _is_finite_number(argument: Any) -> bool:
    return type(argument) in (int, float) and math.isfinite(argument)


def _kernel_implements(node: Node) -> bool:
    if is_call_of(node, *NO_OPS):
        return True
    if node.target not in OP_NAMES or node.kwargs:
        return False
    return all(isinstance(argument, Node) or _is_finite_number(argument) for argument in node.args)


def _must_be_stored(output: Node, group: set[Node]) -> bool:
    """Returns whether only matmuls and custom operators use this output outside the group.

    Inductor could fuse any other user with the group, which our kernel would prevent.
    """
    return all(
        user in group or is_call_of(user, *MATMULS) or nodes.is_trainspeed_op(user)
        for user in nodes.users_through_views(output)
    )


def _has_low_rank_term(matmul: Any) -> bool:
    """Returns whether this is a sum of matmuls whose first term the kernel can compute itself.

    Only the first term is checked, because `summed_products` puts the low-rank terms first.
    """
    if not is_call_of(matmul, sum_of_products):
        return False
    _, rights, _ = matmul.args
    if len(rights) < 2 or not nodes.has_static_shape(rights[0]):
        return False
    rank = len(fake_value(rights[0]))
    return rank <= MAX_FUSED_RANK


def _translate(inputs: list[Node], group: set[Node]) -> _Program:
    """Returns the program that computes the group from these inputs."""
    ordered_nodes = sorted(group)
    constants: list[Any] = []
    for node in ordered_nodes:
        if node.target in OP_NAMES:
            for argument in node.args:
                if not isinstance(argument, Node) and argument not in constants:
                    constants.append(argument)

    slots = {operand: slot for slot, operand in enumerate([*inputs, *constants])}
    instructions: list[_Instruction] = []
    for node in ordered_nodes:
        first_operand = slots[node.args[0]]
        if node.target in OP_NAMES:
            second_operand = slots[node.args[-1]]
            slots[node] = len(inputs) + len(constants) + len(instructions)
            instructions.append(_Instruction(OP_NAMES[node.target], first_operand, second_operand))
        else:
            # A reshape or a cast needs no instruction, and shares the slot of its input.
            slots[node] = first_operand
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


def _remove_low_rank_terms(matmuls: list[Any]) -> tuple[list[Node], list[Node]]:
    """Removes the low-rank term from each sum that has one, and returns those terms' operands."""
    removed_lefts = []
    removed_rights = []
    for matmul in matmuls:
        if _has_low_rank_term(matmul):
            lefts, rights, bias = matmul.args
            removed_lefts.append(lefts[0])
            removed_rights.append(rights[0])
            matmul.args = (lefts[1:], rights[1:], bias)
    return removed_lefts, removed_rights


def _insert_kernel(
    graph: Graph,
    inputs: list[Node],
    outputs: list[Node],
    program: _Program,
    output_slots: list[int],
) -> None:
    """Adds the kernel's call at the insertion point, and redirects the outputs' users to it."""
    lefts, rights = _remove_low_rank_terms(inputs)
    num_written = len(output_slots)
    call = nodes.add_call(
        graph,
        torch_private.auto_functionalized_op(),
        torch.ops.trainspeed.activate.default,
        written=inputs[:num_written],
        read=inputs[num_written:],
        lefts=lefts,
        rights=rights,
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
    # The kernel may overwrite a matmul's result only if nothing outside the group uses it.
    matmuls = [
        node for node in sources if is_call_of(node, *MATMULS) and group.issuperset(node.users)
    ]
    # The kernel adds the i-th low-rank term to its i-th input, so those inputs must come first.
    matmuls.sort(key=_has_low_rank_term, reverse=True)
    inputs = matmuls + [node for node in sources if node.op == "placeholder"]

    dtype = fake_value(first_matmul).dtype
    is_supported = (
        # Each source must be either a matmul that may be overwritten or an input of the graph.
        len(inputs) == len(sources)
        and all(_kernel_implements(node) for node in group)
        and all(_matches_matmul_output(node, first_matmul) for node in (*sources, *group))
        and nodes.have_same_shape_and_dtype(first_matmul, *matmuls)
        and all(fake_value(output).dtype == dtype for output in outputs)
        and all(_must_be_stored(output, group) for output in outputs)
    )
    if not is_supported:
        return

    program = _translate(inputs, group)
    output_slots = list(dict.fromkeys(program.slots[output] for output in outputs))
    # Each distinct output overwrites the result of one matmul.
    if not program.instructions or len(output_slots) > len(matmuls):
        return
    early_users = _early_users(outputs, group)
    # One kernel cannot compute the group if one of its inputs depends on one of its outputs.
    if not set(early_users).isdisjoint(sources):
        return

    insertion_point = outputs[-1].next
    with graph.inserting_before(insertion_point):
        _insert_kernel(graph, inputs, outputs, program, output_slots)
    for node in early_users:
        insertion_point.prepend(node)
    for node in sorted(group, reverse=True):
        graph.erase_node(node)


def apply(graph: Graph) -> None:
    visited: set[Node] = set()
    for matmul in filter(nodes.is_bf16_on_gpu, nodes.find_calls(graph, sum_of_products)):
        group = _elementwise_group(matmul)
        if group and visited.isdisjoint(group):
            visited |= group
            _fuse_group(graph, group, matmul)
