"""Makes matmuls whose results are only added together accumulate into one tensor.

An adapter's result is as wide as that of its frozen layer. Accumulating avoids writing the two
separately and reading both back, in the forward pass as well as for the input's gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trainspeed.accelerate import operators
from trainspeed.accelerate.passes import nodes
from trainspeed.accelerate.passes.nodes import CAST, is_call_of
from trainspeed.accelerate.torch_private import fake_value

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default)
IDENTITIES = (aten.clone.default, aten.alias.default)


def _empty_sum(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    return lefts[0].new_empty((lefts[0].shape[0], rights[0].shape[1]))


@operators.define(
    "sum_of_products", "(Tensor[] lefts, Tensor[] rights, Tensor? bias) -> Tensor", _empty_sum
)
def sum_of_products(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    """Returns the sum of `lefts[i] @ rights[i]` over all i, plus the bias."""
    total = lefts[0] @ rights[0] if bias is None else torch.addmm(bias, lefts[0], rights[0])
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


class _Term(NamedTuple):
    """An operand of an addition that is the result of one or more matmuls."""

    # The matmul's node, followed by the reshapes and casts that lead from it to the addition.
    chain: list[Node]
    # The left and the right operand of each matmul.
    operand_pairs: list[tuple[Node, Node]]
    bias: Node | None


def _as_term(operand: Any) -> _Term | None:
    """Returns the matmul behind an operand of an addition, or None if there is none to fuse.

    The matmul's result must have no other user. Only its shape and its dtype may change on the way
    to the addition, and it must not lose precision.
    """
    chain = [operand]
    while is_call_of(chain[0], CAST, *RESHAPES, *IDENTITIES) and nodes.only_user(chain[0]):
        chain.insert(0, chain[0].args[0])
    matmul = chain[0]
    if not isinstance(matmul, Node) or not nodes.only_user(matmul) or matmul.kwargs:
        return None
    if not nodes.are_plain_tensors(*chain):
        return None
    lossless_dtypes = (fake_value(matmul).dtype, torch.float32)
    if any(fake_value(node).dtype not in lossless_dtypes for node in chain):
        return None

    args: Any = matmul.args
    if is_call_of(matmul, aten.mm.default):
        left, right = args
        return _Term(chain, [(left, right)], bias=None)
    if is_call_of(matmul, aten.addmm.default):
        bias, left, right = args
        return _Term(chain, [(left, right)], bias) if fake_value(bias).dim() == 1 else None
    if is_call_of(matmul, sum_of_products):
        lefts, rights, bias = args
        return _Term(chain, list(zip(lefts, rights, strict=True)), bias)
    return None


def _is_low_rank(operand_pair: tuple[Node, Node]) -> bool:
    """Returns whether a matmul's inner dimension is small, as in an adapter's up projection."""
    _, right = operand_pair
    rank, width = fake_value(right).shape
    if not isinstance(rank, int) or not isinstance(width, int):
        return False
    # In the backward pass, up to three adapters (of the queries, keys and values) share a matmul.
    max_rank = 3 * nodes.MAX_ADAPTER_RANK
    return rank <= max_rank and 2 * rank <= width


def _can_accumulate(add: Node, first: _Term, second: _Term) -> bool:
    """Returns whether the addition pairs up the same elements as adding the two matrices would."""
    # `sum_of_products` takes only one bias.
    if first.bias and second.bias:
        return False
    if not nodes.have_same_shape_and_dtype(first.chain[0], second.chain[0]):
        return False
    if not nodes.have_same_shape(add, first.chain[-1], second.chain[-1]):
        return False
    width = fake_value(first.chain[0]).shape[1]
    total = fake_value(add)
    if not isinstance(width, int) or total.dim() == 0:
        return False
    return statically_known_true(total.shape[-1] == width)


def _fuse_addition(graph: Graph, add: Node) -> None:
    """Replaces an addition of two matmuls with `sum_of_products`, if that is possible."""
    if add.kwargs or len(add.all_input_nodes) != 2 or not nodes.are_plain_tensors(add):
        return
    first, second = map(_as_term, add.args)
    if first is None or second is None or not _can_accumulate(add, first, second):
        return

    # Low-rank matmuls go first. The first matmul only writes the sum, whereas each later one
    # reads it too, which is a lot of memory traffic for a matmul with so little computation.
    pairs = first.operand_pairs + second.operand_pairs
    pairs.sort(key=lambda pair: not _is_low_rank(pair))
    lefts = [left for left, _ in pairs]
    rights = [right for _, right in pairs]
    reshapes = [node for node in first.chain if is_call_of(node, *RESHAPES)]
    dtype = fake_value(add).dtype

    with graph.inserting_before(add):
        result = nodes.add_call(graph, sum_of_products, lefts, rights, first.bias or second.bias)
        new_nodes = [result]
        if reshapes:
            final_shape = reshapes[-1].args[1]
            result = nodes.add_call(graph, aten.view.default, result, final_shape)
            new_nodes.append(result)
        if fake_value(result).dtype != dtype:
            result = nodes.add_call(graph, CAST, result, dtype)
            new_nodes.append(result)
    # The metadata says whether a node belongs to the forward or the backward pass, and whether a
    # checkpoint recomputes it.
    for node in new_nodes:
        node.meta = add.meta | {"val": fake_value(node)}
    add.replace_all_uses_with(result)
    for node in (add, *reversed(first.chain), *reversed(second.chain)):
        graph.erase_node(node)


def suits(model: torch.nn.Module) -> bool:
    """Returns whether the model has both frozen and trainable matrices, as one with adapters does.

    In other models, the kernel that reads the matmuls' results can add them just as cheaply.
    """
    is_trainable = [weight.requires_grad for weight in model.parameters() if weight.dim() == 2]
    return any(is_trainable) and not all(is_trainable)


def apply(graph: Graph) -> None:
    for add in nodes.find_calls(graph, aten.add.Tensor):
        _fuse_addition(graph, add)
