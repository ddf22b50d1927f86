"""A widening 1 x 1 convolution, its BatchNorm and the shortcut and ReLU after them, as one operator.

The output y = W x is linear in the input, so its mean is W mean(x) and its variance W cov(x) W'. Both come from the
narrow input, and the normalisation is then folded into the weights. The backward pass folds likewise. In a ResNet's
bottleneck, 19 passes over the wide tensor become 11, for a few small matrix products.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from trainspeed.accelerate import conditions, nodes
from trainspeed.accelerate.nodes import arguments, only_user, value
from trainspeed.accelerate.pointwise import is_pointwise
from trainspeed.accelerate.storing import in_bands
from trainspeed.accelerate.widening_kernels import convolve

# The outputs that repay the small products, and that the kernel's 32-bit offsets reach.
FEWEST_VALUES, MOST_VALUES = 2**25, 2**30
# A product over the pixels has few outputs, so the pixels are cut into enough parts to fill the card.
TILE, TILES = 128, 256


@torch.library.custom_op("trainspeed::products_over_rows", mutates_args=())
def products_over_rows(first: Tensor, second: Tensor, parts: int) -> Tensor:
    """first' second in fp32, in parts that are still to be added up."""
    first, second = first.unflatten(0, (parts, -1)).mT, second.unflatten(0, (parts, -1))
    with torch.autocast(first.device.type, enabled=False):
        return torch.bmm(first, second) if first.dtype == torch.float32 else torch.bmm(first, second, torch.float32)


@products_over_rows.register_fake
def _empty_products(first: Tensor, second: Tensor, parts: int) -> Tensor:
    return first.new_empty((parts, first.shape[1], second.shape[1]), dtype=torch.float32)


def _over_rows(first: Tensor, second: Tensor) -> Tensor:
    tiles = math.ceil(first.shape[1] / TILE) * math.ceil(second.shape[1] / TILE)
    parts = math.gcd(first.shape[0], 2 ** max(0, int(math.log2(TILES / tiles))))
    return products_over_rows(first, second, parts).sum(0)


def _rows(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).flatten(0, 2)


class _Normalised(torch.autograd.Function):
    """The images are in 16 bits. The weight, [outputs, inputs], and all that is small are in fp32."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, gain: Tensor, bias: Tensor, shortcut: Tensor | None, epsilon: float
    ) -> Any:
        rows = _rows(images)
        centre = rows.float().mean(0)
        covariance = _over_rows(rows, rows) / rows.shape[0] - centre[:, None] * centre
        with_inputs = products_over_rows(weight.T, covariance, 1)[0]  # each output's covariance with each input
        mean, variance = (weight * centre).sum(1), (with_inputs * weight).sum(1).clamp_min(0)
        inverse = torch.rsqrt(variance + epsilon)
        folded = ((gain * inverse)[:, None] * weight).to(rows.dtype)
        output = convolve(images, folded, bias - (folded * centre).sum(1), shortcut, shortcut is not None, None, None)
        clamped = None if shortcut is None else output
        ctx.save_for_backward(images, weight, gain, centre, with_inputs, inverse, folded, clamped)
        ctx.mark_non_differentiable(mean, variance)
        return output, mean, variance

    @staticmethod
    def backward(ctx: Any, of_output: Tensor, *_: Any) -> Any:
        images, weight, gain, centre, with_inputs, inverse, folded, clamped = ctx.saved_tensors
        rows, bands = _rows(images), in_bands(_rows(of_output))
        if clamped is not None:
            bands = torch.where(in_bands(_rows(clamped)) > 0, bands, 0)
        of_bias, count = bands.float().sum(1).sum(0), rows.shape[0]
        of_folded = _over_rows(bands.flatten(0, 1), rows) - of_bias[:, None] * centre
        of_gain = inverse * (of_folded * weight).sum(1)
        # The gradient by y is gain * inverse * (of_sum - its mean) - pull * (y - its mean) / count.
        pull = (gain * inverse**2 * of_gain)[:, None]
        of_weight = (gain * inverse)[:, None] * of_folded - pull * with_inputs
        back = weight.to(rows.dtype).T @ (-pull / count * weight).to(rows.dtype)
        shifts = -(back * centre).sum(1) - (of_bias[:, None] / count * folded).sum(0)
        of_sum = bands.reshape(images.shape[0], *images.shape[2:], -1).permute(0, 3, 1, 2)
        of_images = convolve(of_sum, folded.T.contiguous(), shifts, None, False, images, back)
        return of_images, of_weight, of_gain, of_bias, None if clamped is None else of_sum, None


torch.library.define(
    "trainspeed::widen_and_normalise",
    "(Tensor images, Tensor weight, Tensor gain, Tensor bias, Tensor? shortcut, float epsilon, ScalarType dtype)"
    " -> (Tensor, Tensor, Tensor)",
)


@torch.library.impl("trainspeed::widen_and_normalise", "CompositeImplicitAutograd")
def _widen_and_normalise(
    images: Tensor,
    weight: Tensor,
    gain: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    epsilon: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the mean and unbiased variance for the running statistics. A ReLU follows a shortcut."""
    output, mean, variance = _Normalised.apply(images.to(dtype), weight.flatten(1), gain, bias, shortcut, epsilon)
    count = images.numel() // images.shape[1]
    return output, mean, variance * (count / (count - 1))


def _is_widening(node: Any) -> bool:
    if not (is_pointwise(node) and only_user(node) and node.args[2] is None):
        return False
    weight, size = value(node.args[1]), value(node).numel()
    is_large = isinstance(size, int) and FEWEST_VALUES <= size <= MOST_VALUES
    return is_large and weight.dtype == torch.float32 and conditions.widens(weight)


def _shortcut_and_relu(norm: Node) -> tuple[Any, list[Node]]:
    """What is added to the BatchNorm's result, and the nodes that add and clamp."""
    add = only_user(norm)
    if not (add and add.target in (operator.add, operator.iadd) and add.args[0] is norm):
        return None, []
    relu, ours, theirs = only_user(add), value(norm), value(add.args[1])
    is_alike = isinstance(theirs, Tensor) and (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
    if is_alike and relu and relu is add.next and relu.target in (functional.relu, torch.relu):
        return add.args[1], [add, relu]
    return None, []


def _fuse(graph: Graph, norm: Node) -> None:
    given = arguments(norm)
    convolution, small = given["input"], [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
    is_usual = all(part is not None and value(part).dtype == torch.float32 for part in small)
    if not (given["training"] is True and is_usual and _is_widening(convolution)):
        return
    # The convolution moves down to the ReLU, so nothing else may use its input, and perhaps change it on the way.
    shortcut, after = _shortcut_and_relu(norm) if only_user(convolution.args[0]) else (None, [])
    replaced = [convolution, norm, *after]
    with graph.inserting_before(replaced[-1]):
        operands = (*convolution.args[:2], *small[:2], shortcut, given["eps"], value(convolution).dtype)
        fused = graph.call_function(torch.ops.trainspeed.widen_and_normalise.default, operands)
        output, *statistics = (graph.call_function(operator.getitem, (fused, index)) for index in range(3))
        for running, latest in zip(small[2:], statistics, strict=True):
            graph.call_function(torch.ops.aten.lerp_.Scalar, (running, latest, given["momentum"]))
    output.meta.update(replaced[-1].meta)
    replaced[-1].replace_all_uses_with(output)
    for node in reversed(replaced):
        graph.erase_node(node)


def fuse_batch_norms(graph: Graph) -> None:
    for norm in nodes.calls(graph, functional.batch_norm):
        _fuse(graph, norm)
