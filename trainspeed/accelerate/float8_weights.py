"""Stores frozen linear layers in fp8, which halves their memory and uses fp8 matmuls.

This changes the numerical results, so it is opt-in. Saved models refer to `FrozenFloat8Linear`, so
its name, its module and its attributes are a stored format.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from trainspeed.accelerate import conditions, operators, torch_private
from trainspeed.accelerate.rewrite import Model
from trainspeed.core.errors import InputError
from trainspeed.core.worker import linear_layers
from trainspeed.gpus.worker.cuda_support import cuda_support

FLOAT8 = torch.float8_e4m3fn
# The largest value of FLOAT8 is 1.75 * 2**8.
FLOAT8_MAX_EXPONENT = 8
# Adding this to an fp32 number's bits raises its exponent if its significand is above 1.75.
CARRY_ABOVE_FLOAT8_MAX = 0x001FFFFF
FP32_EXPONENT_MASK = 0x7F800000
FP32_SIGNIFICAND_BITS = 23
# A row of zeros gets its scale from this value, to avoid a division by zero.
SMALLEST_MAXIMUM = 1e-30
# In a narrower layer, computing the scales and casting cost more than the fp8 matmul saves.
MIN_FEATURES = 512
# The dimensions of an fp8 matmul must be multiples of this.
ALIGNMENT = 16
# Older versions may lack the fp8 matmul on the CPU, or return its result in a tuple.
MIN_TORCH_VERSION = "2.8"
LAYER_REQUIREMENT = (
    f"plain linear layer whose sizes are at least {MIN_FEATURES} and multiples of {ALIGNMENT}"
)


def are_supported_sizes(sizes: Iterable[int]) -> bool:
    """Returns whether a weight of this shape is worth running in fp8."""
    return all(size >= MIN_FEATURES and size % ALIGNMENT == 0 for size in sizes)


def _scale_for(maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the smallest power of two that brings `maximum` into the range of fp8.

    Multiplying or dividing by a power of two adds no rounding error, and bf16 holds it exactly.

    The compiler repeats this computation in each kernel that needs the scale. The kernel that finds
    the maximum sees it in fp32, and the others see it rounded to `dtype`. If they disagreed, a row
    would be off by a factor of two. The result must therefore be the same whether or not `maximum`
    has been rounded to `dtype`, so the threshold is raised by half a unit in the last place (ULP).
    The scale is computed with integer operations, because a GPU's division and log are not exact.
    """
    half_ulp = int(torch.finfo(dtype).eps / 2 * 2**FP32_SIGNIFICAND_BITS)
    bits = maximum.float().clamp(min=SMALLEST_MAXIMUM).view(torch.int32)
    exponent_bits = (bits + (CARRY_ABOVE_FLOAT8_MAX - half_ulp)) & FP32_EXPONENT_MASK
    return (exponent_bits.view(torch.float32) * 2**-FLOAT8_MAX_EXPONENT).bfloat16()


def _matmul(rows: Tensor, weight: Tensor, weight_scale: Tensor, fast_accumulation: bool) -> Tensor:
    """Returns `rows @ weight.T` in bf16, for a contiguous weight that holds fp8 values as bytes.

    Each row has its own scale, so that a token with huge activations does not round the others
    away. Those scales are applied outside the matmul, where the compiler can fuse them into the
    next kernel. The matmul itself then needs only the per-tensor scales that every fp8 GPU has.
    """
    row_scales = _scale_for(rows.abs().amax(dim=1, keepdim=True), rows.dtype)
    product = torch_private.SCALED_MM(
        (rows / row_scales).to(FLOAT8, memory_format=torch.contiguous_format),
        weight.view(FLOAT8).t(),
        scale_a=torch.ones((), dtype=torch.float32, device=rows.device),
        scale_b=weight_scale.float(),
        out_dtype=torch.bfloat16,
        use_fast_accum=fast_accumulation,
    )
    return product * row_scales


def _empty_transposed(weight: Tensor, grad_output: Tensor) -> Tensor:
    return weight.new_empty(weight.shape[::-1])


@operators.define(
    "transpose_quantized", "(Tensor weight, Tensor grad_output) -> Tensor", _empty_transposed
)
def _transpose_with_kernel(weight: Tensor, grad_output: Tensor) -> Tensor:
    """Returns the transposed weight.

    `grad_output` is not used. Without that dependency, the compiler could transpose the weight in
    the forward pass, and save the copy.
    """
    from trainspeed.accelerate import transposition

    return transposition.transposed(weight)


class _FrozenMatmul(torch.autograd.Function):
    """Multiplies a matrix by a frozen fp8 weight, and saves only that weight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
        ctx.save_for_backward(weight, weight_scale)
        return _matmul(rows, weight, weight_scale, fast_accumulation=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        weight, weight_scale = ctx.saved_tensors
        # cuBLAS accepts fp8 operands in only one layout, so the weight has to be transposed. A
        # stored copy would take all the memory that fp8 saves.
        if conditions.can_run_kernels(weight):
            transposed = _transpose_with_kernel(weight, grad_output)
        else:
            transposed = weight.t().contiguous()
        return _matmul(grad_output, transposed, weight_scale, fast_accumulation=False), None, None


# The compiler can cache a graph that contains this operator, but not one that contains the class.
@operators.define_composite(
    "frozen_float8_matmul", "(Tensor rows, Tensor weight, Tensor scale) -> Tensor"
)
def _frozen_matmul(rows: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return _FrozenMatmul.apply(rows, weight, scale)


class FrozenFloat8Linear(nn.Linear):
    """A linear layer whose weight is `float8_weight` times `weight_scale`, and cannot be trained.

    It is an nn.Linear so that peft can adapt it.
    """

    weight_scale: Tensor

    def __init__(self, weight: Tensor, bias: Any) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        scale = _scale_for(weight.detach().abs().amax(), weight.dtype)
        values = (weight.detach().float() / scale).to(FLOAT8).contiguous()
        # The values are stored as bytes, because `model.to(dtype)` would widen a float8 tensor.
        self.float8_weight = nn.Parameter(values.view(torch.uint8), requires_grad=False)
        # The scale has the dtype of the model's other weights, and follows their casts.
        self.register_buffer("weight_scale", scale.to(weight.dtype))
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """An empty tensor, from which other code can read the layer's dtype and device.

        Code that tries to compute with it fails, where the raw bytes would give wrong results.
        """
        return self.weight_scale.new_empty(0)

    def forward(self, input: Tensor) -> Tensor:
        device_type = input.device.type
        dtype = self.weight_scale.dtype
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        rows = input.reshape(-1, input.shape[-1])
        output = _frozen_matmul(rows, self.float8_weight, self.weight_scale)
        output = output.view(*input.shape[:-1], self.out_features).to(dtype)
        return output if self.bias is None else output + self.bias.to(dtype)


def check_support(device: torch.device) -> None:
    """Raises `InputError` unless this PyTorch and this device can run fp8 weights."""
    if torch.__version__ < MIN_TORCH_VERSION:
        raise InputError(
            f"fp8 weights need torch {MIN_TORCH_VERSION} or later, and this is {torch.__version__}."
        )
    if device.type in ("cpu", "meta"):
        return
    if device.type != "cuda" or not cuda_support(device.index).has_fp8_weights:
        raise InputError(f"fp8 weights need an NVIDIA Ada or newer GPU, which {device} is not.")


def _refuse_to_merge(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "An adapter cannot be merged into fp8 weights. Save the adapter, load it into the original "
        "model, and merge it there."
    )


def _excluded_layers(model: Any) -> set[nn.Module]:
    """Returns the output head, the adapters' own layers, and layers that an adapter reads."""
    layers: set[nn.Module] = set()
    if hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None:
        layers.update(model.get_output_embeddings().modules())
    for module in model.modules():
        if not hasattr(module, "base_layer"):
            continue
        # Plain LoRA only calls its base layer. DoRA and most other methods read its weight.
        is_plain_lora = hasattr(module, "lora_A") and not getattr(module, "lora_variant", None)
        layers.update(
            layer
            for layer in module.modules()
            if not (is_plain_lora and layer is module.base_layer)
        )
    return layers


def quantize_frozen_weights(model: Model) -> Model:
    """Converts the model's wide, frozen linear layers to fp8 in place, and returns the model.

    Call it after adding the adapters, which freezes the other weights. The model may still be on
    the CPU. The conversion cannot be undone.
    """
    replaceable: Any = linear_layers.replaceable(model, set(model.modules()))
    layers = {
        layer
        for layer in replaceable - _excluded_layers(model)
        if not layer.weight.requires_grad and are_supported_sizes(layer.weight.shape)
    }
    if not layers:
        raise InputError(
            f"quantize_frozen_weights() found no frozen {LAYER_REQUIREMENT}. Add the adapters "
            "first, and call it only once. It leaves out layers with hooks, such as those of a "
            "`device_map`, and layers with DoRA or any adapter other than plain LoRA."
        )
    for device in {layer.weight.device for layer in layers}:
        check_support(device)

    def convert(layer: Any) -> nn.Module:
        return FrozenFloat8Linear(linear_layers.weight_of(layer), layer.bias)

    linear_layers.replace(model, layers, convert)
    for module in model.modules():
        if isinstance(getattr(module, "base_layer", None), FrozenFloat8Linear):
            module.merge = _refuse_to_merge  # type: ignore[assignment]
    return model
