"""Counts the matmuls and convolutions of a step, forward and backward, as they are dispatched.

"Matmul" stands for both here. `attention_flops` says how much of attention counts.
"""

from __future__ import annotations

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from trainspeed.benchmark.worker.torch import attention_flops
from trainspeed.benchmark.worker.torch.attention_flops import FLOPS_PER_MAC, FULL_SHARE
from trainspeed.core.worker import nested

# An ATen operator with such a name and no formula is reported as left out of the count. The
# lookarounds exclude "convert", the interpolations such as "bilinear", and `linalg_vector_norm`.
MATMUL_LIKE_NAMES = re.compile(
    r"mm(_|$)|mv(_|$)|matmul|conv(?!ert)|(?<!i)linear|attention|attn|lstm|gru|rnn|dot|dist|fft"
    r"|^_?linalg_(?!vector_norm)|cholesky|solve|geqrf|ormqr"
)
# Any operator from outside ATen may hide a matmul, and is reported too, except for these.
OPERATORS_WITHOUT_MATMULS = re.compile(
    r"^(profiler|prim|prims|c10d|_c10d_functional)::|^torchvision::(nms|_?(ps_)?roi_)"
    r"|^bitsandbytes::(de)?quantize|^trainspeed::transpose_quantized"
)


def _matmul_macs(left: Tensor, right: Tensor, *_: Any) -> int:
    """Returns the multiply-adds of `left @ right`, for vectors, matrices or stacks of matrices."""
    columns = right.shape[-1] if right.dim() > 1 else 1
    # A sparse operand takes multiply-adds only for its nonzero values.
    if left.layout != torch.strided:
        return left._nnz() * columns
    if right.layout != torch.strided:
        return left.shape[-2] * right._nnz()
    if left.dim() >= 3 and right.dim() != 3:
        # This is a grouped matmul, in which each column meets only one matrix of the stack.
        return math.prod(left.shape[1:]) * columns
    return left.numel() * columns


def _addmm_macs(addend: Tensor, left: Tensor, right: Tensor) -> int:
    return _matmul_macs(left, right)


def _convolution_backward_macs(
    output_gradient: Tensor, images: Tensor, weight: Tensor, *options: Any
) -> int:
    """Replaces PyTorch's formula, which is many times too high for grouped convolutions."""
    # The options are bias_sizes, stride, padding, dilation, transposed, output_padding, groups and
    # output_mask.
    is_transposed = options[4]
    needs_input_gradient, needs_weight_gradient, _ = options[-1]
    # Each of these values takes part in one multiply-add for each value of `weight[0]`.
    num_values = images.numel() if is_transposed else output_gradient.numel()
    macs_per_gradient = num_values * math.prod(weight.shape[1:])
    return macs_per_gradient * (needs_input_gradient + needs_weight_gradient)


def _trilinear_macs(*arguments: Any) -> int:
    """Counts nn.Bilinear and its gradients, at one multiply-add for each weight and sample."""
    # The operator takes three tensors, and then for each the dimensions to insert into it.
    shapes = []
    for tensor, new_dimensions in zip(arguments[:3], arguments[3:6], strict=True):
        shape = list(tensor.shape)
        for dimension in new_dimensions:
            shape.insert(dimension, 1)
        shapes.append(shape)
    broadcast_shape = map(max, *shapes)
    return math.prod(broadcast_shape)


def _euclidean_distance_macs(left: Tensor, right: Tensor) -> int:
    return left.numel() * right.shape[-2]


# The multiply-adds of the ATen operators that PyTorch's counter lacks, or sometimes gets wrong.
MAC_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["mm", "mv", "dot", "vdot", "_int_mm", "_grouped_mm"], _matmul_macs),
    **dict.fromkeys(["addmm", "addmm_", "addmv", "addmv_", "addbmm", "baddbmm_"], _addmm_macs),
    "_sparse_addmm": _addmm_macs,
    "convolution_backward": _convolution_backward_macs,
    "_trilinear": _trilinear_macs,
    "_euclidean_dist": _euclidean_distance_macs,
}


def operator_macs(func: Any, args: Any, kwargs: Any, result: Any) -> int | None:
    """Returns the multiply-adds of one call of an operator, or None if there is no formula."""
    packet = func.overloadpacket
    if func.namespace == "aten" and packet.__name__ in MAC_FORMULAS:
        return MAC_FORMULAS[packet.__name__](*args)
    if packet._qualified_op_name == "bitsandbytes::gemm_4bit":
        activations, _, weight_shape = args[:3]
        return int(activations.numel() * weight_shape[0])
    if packet in flop_registry:
        return flop_registry[packet](*args, **kwargs, out_val=result) // FLOPS_PER_MAC
    return None


def _may_hide_matmul(func: Any) -> bool:
    packet = func.overloadpacket
    if func.namespace == "aten":
        return bool(MATMUL_LIKE_NAMES.search(packet.__name__))
    return not OPERATORS_WITHOUT_MATMULS.search(packet._qualified_op_name)


def _count_operand_gradients(operator_name: str, inputs: list[Tensor]) -> int:
    """Returns how many of a matmul's two operands need a gradient."""
    if not torch.is_grad_enabled():
        return 0
    # These operators take their operands first. The others take them last, after any bias.
    has_operands_first = any(word in operator_name for word in ("conv", "grouped", "4bit"))
    operands = inputs[:2] if has_operands_first else inputs[-2:]
    return sum(operand.requires_grad for operand in operands)


def _recomputing_function() -> str | None:
    """Returns the function of `torch.utils.checkpoint` that is rerunning a block, if one is.

    Call this only during a backward pass. The answer is "backward" for a reentrant checkpoint.
    """
    # During a backward pass, a checkpoint turns gradients back on to rerun its block.
    if not torch.is_grad_enabled():
        return None
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_filename.endswith("checkpoint.py"):
            return frame.f_code.co_name
        frame = frame.f_back
    return None


@dataclass
class Matmul:
    """One dispatched matmul or convolution."""

    macs: int
    is_backward: bool = False
    # How many of its two operands need a gradient. Each gradient costs as much as the matmul.
    num_gradients: int = 0
    # In attention, the share of the scores that the mask lets through.
    needed_share: Fraction = FULL_SHARE
    # Whether a checkpoint is running it for the second time. Then only its gradients count.
    is_recomputation: bool = False

    def masked_macs(self) -> Fraction:
        """Returns the multiply-adds that a mask saves, in this matmul and its gradients."""
        num_passes = self.num_gradients + (0 if self.is_recomputation else 1)
        needed = attention_flops.needed_macs(self.macs, self.needed_share)
        return num_passes * (self.macs - needed)


class FlopCounter(TorchDispatchMode):
    """A dispatch mode that records every matmul. `counting_flops` is the usual way to enter it."""

    def __init__(self) -> None:
        super().__init__()
        self.matmuls: list[Matmul] = []
        # The names of operators and kernels that look like matmuls but could not be counted.
        self.unknown_operations: set[str] = set()
        # Whether each trainable weight that the step has used has received a gradient, by its id.
        self._has_gradient: dict[int, bool] = {}
        self._used_frozen_weight = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        macs = operator_macs(func, args, kwargs, result)
        if macs is None and _may_hide_matmul(func):
            self.unknown_operations.add(func.overloadpacket._qualified_op_name)

        in_backward_pass = torch._C._current_graph_task_id() != -1
        recomputed_by = _recomputing_function() if in_backward_pass else None
        # A reentrant checkpoint runs its first pass under no_grad, so only its second pass shows
        # which gradients are needed. The second pass of any other checkpoint is ignored.
        if not in_backward_pass or recomputed_by == "backward":
            self._record_forward(func, args, result, macs, is_recomputation=in_backward_pass)
        elif macs and not recomputed_by:
            self.matmuls.append(Matmul(macs, is_backward=True))
        return result

    def _record_forward(
        self, func: Any, args: Any, result: Any, macs: int | None, is_recomputation: bool
    ) -> None:
        name = func.overloadpacket.__name__
        inputs = list(nested.operator_tensors(args))
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter):
                self._watch_weight(tensor)
        matmul = None
        if macs:
            num_gradients = _count_operand_gradients(name, inputs)
            matmul = Matmul(macs, num_gradients=num_gradients, is_recomputation=is_recomputation)
            self.matmuls.append(matmul)
        output = next(nested.operator_tensors(result), None)
        attention_flops.track_operator(name, inputs, output, matmul)

    def _watch_weight(self, weight: Tensor) -> None:
        """Finds out whether a weight really gets a gradient.

        A step can freeze a weight for a while, as a GAN does, or cut it off with `detach` or
        `no_grad`.
        """
        key = id(weight)
        if not weight.requires_grad:
            self._used_frozen_weight = True
        elif key not in self._has_gradient:
            self._has_gradient[key] = False
            weight.register_hook(lambda _: self._has_gradient.update({key: True}))

    def assume_backward_pass(self) -> None:
        """Counts a backward pass without running it, at one matmul for each operand's gradient.

        This is right only for a model whose loss depends on everything that it computes.
        """
        macs = sum(matmul.macs * matmul.num_gradients for matmul in self.matmuls)
        self.matmuls.append(Matmul(macs, is_backward=True))
        self._has_gradient.clear()

    def macs(self, with_backward: bool = True) -> int:
        """Returns the multiply-adds so far, with attention counted as if it had no mask."""
        return sum(
            matmul.macs
            for matmul in self.matmuls
            if not matmul.is_recomputation and (with_backward or not matmul.is_backward)
        )

    def flops(self) -> int:
        """Returns the FLOPs so far, without the attention scores that a mask hides."""
        masked_macs = int(sum(matmul.masked_macs() for matmul in self.matmuls))
        macs = self.macs() - masked_macs
        trains_every_weight = not self._used_frozen_weight and all(self._has_gradient.values())
        if trains_every_weight:
            # The first layer's input needs no gradient. The usual rule of 6 FLOPs per multiply-add
            # includes that gradient, so it is added for each matmul that has only one gradient.
            macs += sum(matmul.macs for matmul in self.matmuls if matmul.num_gradients == 1)
        return FLOPS_PER_MAC * macs


@contextlib.contextmanager
def _reporting_triton_matmuls(names: set[str]) -> Iterator[None]:
    """Adds to `names` each Triton kernel with a matmul that the model launches itself.

    Such a kernel bypasses the dispatcher, so the counter cannot see it.
    """
    kernel_class: Any = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)
    if not kernel_class:
        yield
        return
    original_run = kernel_class.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if "dot(" in kernel.src:
            names.add(f"triton::{kernel.__name__}")
        return original_run(kernel, *args, **kwargs)

    kernel_class.run = run
    try:
        yield
    finally:
        kernel_class.run = original_run


@contextlib.contextmanager
def counting_flops() -> Iterator[FlopCounter]:
    """Counts the matmuls in a `with` block, which should be inside `unfused_kernels`."""
    counter = FlopCounter()
    with counter, _reporting_triton_matmuls(counter.unknown_operations):
        yield counter


@contextlib.contextmanager
def unfused_kernels(model: nn.Module) -> Iterator[None]:
    """Turns off the fused kernels of attention and RNNs, whose matmuls the counter cannot see.

    The fast path of nn.MultiheadAttention stays off afterwards.
    """
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
    rnn_backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn] if is_recurrent else []
    were_enabled = [backend.enabled for backend in rnn_backends]
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # The backends' own `flags()` would read the old TF32 settings, which can raise.
        for backend in rnn_backends:
            backend.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for backend, was_enabled in zip(rnn_backends, were_enabled, strict=True):
            backend.enabled = was_enabled
