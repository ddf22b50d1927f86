"""Runs window attention with our Triton kernels.

It supports Swin's attention in torchvision and timm, and MaxViT's attention in torchvision.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainspeed.accelerate import conditions
from trainspeed.accelerate.conditions import KnownClass, full_name
from trainspeed.accelerate.layers.window_attention import kernels

TORCHVISION_SWIN = "torchvision.models.swin_transformer.ShiftedWindowAttention"
MAXVIT = "torchvision.models.maxvit.RelativePositionalMultiHeadAttention"
TIMM_SWIN = "timm.models.swin_transformer.WindowAttention"
KNOWN_CLASSES = {
    MAXVIT: KnownClass(
        methods=("forward", "get_relative_positional_bias"),
        allowed_names=(
            "shape n_heads head_dim to_qkv torch chunk reshape permute scale_factor einsum"
            " get_relative_positional_bias F softmax merge relative_position_index view"
            " relative_position_bias_table max_seq_len contiguous unsqueeze"
        ),
    ),
    TORCHVISION_SWIN: KnownClass(
        methods=("forward", "get_relative_position_bias"),
        allowed_names=(
            "get_relative_position_bias _get_relative_position_bias relative_position_bias_table"
            " relative_position_index shifted_window_attention qkv weight proj window_size"
            " num_heads shift_size attention_dropout dropout bias training shape F pad copy sum"
            " torch roll view permute reshape clone numel zero_ linear size normalize transpose"
            " clamp math log exp matmul new_zeros unsqueeze masked_fill float softmax contiguous"
        ),
    ),
    TIMM_SWIN: KnownClass(
        methods=("forward", "_get_rel_pos_bias"),
        allowed_names=(
            "shape qkv reshape num_heads permute unbind fused_attn _get_rel_pos_bias view expand"
            " torch nn functional scaled_dot_product_attention training attn_drop p scale"
            " transpose unsqueeze softmax proj proj_drop relative_position_bias_table"
            " relative_position_index window_area contiguous"
        ),
    ),
}
KNOWN_SUBLAYERS = {
    "torch.nn.modules.linear.Linear": KnownClass(),
    "torch.nn.modules.dropout.Dropout": KnownClass(),
    "torch.nn.modules.activation.Softmax": KnownClass(),
}
# A shifted window can contain tokens from opposite edges of the image. torchvision and timm both
# add this to the attention score of such a pair.
MASKED_SCORE = -100.0


def layers(model: nn.Module) -> list[nn.Module]:
    return conditions.find_layers_by_class(model, KNOWN_CLASSES)


def _is_torchvision_swin(layer: nn.Module) -> bool:
    return full_name(type(layer)) == TORCHVISION_SWIN


def _is_maxvit(layer: nn.Module) -> bool:
    return full_name(type(layer)) == MAXVIT


def _common_attributes(layer: Any) -> tuple[Any, Any, int, int]:
    """Returns the QKV and output projections, the number of heads, and the tokens per window."""
    if _is_maxvit(layer):
        return layer.to_qkv, layer.merge, layer.n_heads, layer.max_seq_len
    return layer.qkv, layer.proj, layer.num_heads, layer.window_size[0] * layer.window_size[1]


def obstacle(layer: Any) -> str | None:
    """Returns why the kernels cannot compute this layer, or None."""
    if reason := conditions.why_unknown(layer, KNOWN_CLASSES):
        return reason
    if reason := conditions.why_sublayer_unknown(layer.children(), KNOWN_SUBLAYERS):
        return reason
    qkv_proj, out_proj, num_heads, window_tokens = _common_attributes(layer)
    if type(qkv_proj) is not nn.Linear or type(out_proj) is not nn.Linear:
        return "has projections that are not nn.Linear"
    head_dim = qkv_proj.out_features // 3 // num_heads
    if head_dim not in kernels.HEAD_DIMS or window_tokens > kernels.MAX_WINDOW_TOKENS:
        return "has a head dimension other than 16, 32 or 64, or windows of over 64 tokens"

    if _is_maxvit(layer):
        has_usual_settings = type(layer.scale_factor) is float
    elif _is_torchvision_swin(layer):
        has_usual_settings = (
            0 <= layer.shift_size[0] < layer.window_size[0]
            and 0 <= layer.shift_size[1] < layer.window_size[1]
            and not layer.attention_dropout
            and not layer.dropout
        )
    else:
        has_usual_settings = (
            type(layer.softmax) is nn.Softmax
            and layer.softmax.dim == -1
            and layer.scale == head_dim**-0.5
            and type(layer.attn_drop) is nn.Dropout
            and not layer.attn_drop.p
            and not layer.fused_attn
        )
    if not has_usual_settings:
        return "has dropout, or a nonstandard scale, shift or softmax"
    return None


def _mask_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("mask")


def accepts(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the call is under autocast, with an input that consists of whole windows."""
    num_arguments = len(args) + len(kwargs)
    if not args or num_arguments > 2 or any(name != "mask" for name in kwargs):
        return False
    x = args[0]
    mask = _mask_argument(args, kwargs)
    qkv_proj, out_proj, num_heads, window_tokens = _common_attributes(layer)
    bias_table = layer.relative_position_bias_table
    weights = (qkv_proj.weight, qkv_proj.bias, out_proj.weight, out_proj.bias, bias_table)
    if not conditions.are_plain_tensors(x, mask, *weights):
        return False
    if not conditions.kernel_autocast_dtype(x):
        return False
    if x.numel() >= kernels.MAX_NUMEL or bias_table.shape[1:] != (num_heads,):
        return False

    if _is_maxvit(layer):
        # The input is [batch, windows, tokens, channels].
        return x.dim() == 4 and x.shape[2] == window_tokens and num_arguments == 1
    if _is_torchvision_swin(layer):
        # The input is [batch, height, width, channels].
        window_size = layer.window_size
        return (
            x.dim() == 4
            and x.shape[1] % window_size[0] == 0
            and x.shape[2] % window_size[1] == 0
            and num_arguments == 1
        )
    # timm's input is [batch * windows, tokens, channels], and its mask [windows, tokens, tokens].
    if x.dim() != 3 or x.shape[1] != window_tokens:
        return False
    if mask is None:
        return True
    return mask.shape[1:] == (window_tokens, window_tokens) and x.shape[0] % mask.shape[0] == 0


def _partition_into_windows(grid: Tensor, window_size: Sequence[int]) -> Tensor:
    """Rearranges a [height, width] tensor to [windows, tokens per window]."""
    tiles = grid.unflatten(1, (-1, window_size[1])).unflatten(0, (-1, window_size[0]))
    return tiles.transpose(1, 2).flatten(2).flatten(0, 1)


def _torchvision_swin_forward(layer: Any, x: Tensor) -> Tensor:
    """Computes torchvision's layer, which takes whole images and shifts and partitions them.

    The images are not moved here. The kernel gets the indices of each window's tokens instead.
    """
    _, height, width, _ = x.shape
    window_size = layer.window_size
    # torchvision does not shift along an axis that a single window covers.
    row_shift = 0 if window_size[0] >= height else layer.shift_size[0]
    column_shift = 0 if window_size[1] >= width else layer.shift_size[1]
    rows = torch.arange(height, device=x.device) + row_shift
    columns = torch.arange(width, device=x.device) + column_shift
    token_indices = rows[:, None] % height * width + columns % width
    token_indices = _partition_into_windows(token_indices, window_size)

    # A token's region is 2 if the shift has wrapped its row around the edge, plus 1 if the shift
    # has wrapped its column. Tokens of different regions must not attend to each other.
    regions = 2 * (rows[:, None] // height) + columns // width
    regions = _partition_into_windows(regions, window_size)
    is_same_region = regions[:, None, :, None] == regions[:, None, None, :]
    mask = torch.where(is_same_region, 0.0, MASKED_SCORE)
    biases = (layer.get_relative_position_bias() + mask).float()

    qkv = functional.linear(x, layer.qkv.weight, layer.qkv.bias).flatten(1, 2)
    attended = kernels.window_attention(qkv, token_indices.int(), biases)
    attended = attended.unflatten(1, (height, width))
    return functional.linear(attended, layer.proj.weight, layer.proj.bias)


def _attend_in_partitioned_windows(qkv: Tensor, biases: Tensor) -> Tensor:
    """Runs the kernel on `qkv` of shape [batch * windows, tokens per window, 3 * channels]."""
    num_windows = biases.shape[0]
    window_tokens = qkv.shape[1]
    token_indices = torch.arange(num_windows * window_tokens, device=qkv.device, dtype=torch.int32)
    token_indices = token_indices.view(num_windows, -1)
    qkv_by_image = qkv.unflatten(0, (-1, num_windows)).flatten(1, 2)
    attended = kernels.window_attention(qkv_by_image, token_indices, biases)
    return attended.reshape(*qkv.shape[:2], -1)


def _timm_swin_forward(layer: Any, x: Tensor, mask: Tensor | None) -> Tensor:
    biases = layer._get_rel_pos_bias().float()
    if mask is not None:
        biases = biases + mask[:, None]
    attended = _attend_in_partitioned_windows(layer.qkv(x), biases)
    return layer.proj_drop(layer.proj(attended))


def _maxvit_forward(layer: Any, x: Tensor) -> Tensor:
    # MaxViT scales the scores by `scale_factor`, and the kernel by 1 / sqrt(head_dim). The ratio of
    # the two is folded into the weights of the queries.
    weight = layer.to_qkv.weight
    bias = layer.to_qkv.bias
    channels = layer.to_qkv.out_features // 3
    is_query = torch.arange(3 * channels, device=x.device) < channels
    head_dim = channels // layer.n_heads
    factors = torch.where(is_query, layer.scale_factor * head_dim**0.5, 1.0)
    weight = weight * factors[:, None]
    if bias is not None:
        bias = bias * factors

    qkv = functional.linear(x, weight, bias).flatten(0, 1)
    attended = _attend_in_partitioned_windows(qkv, layer.get_relative_positional_bias().float())
    return layer.merge(attended.unflatten(0, x.shape[:2]))


def forward(
    layer: Any, original_forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    if _is_maxvit(layer):
        return _maxvit_forward(layer, args[0])
    if _is_torchvision_swin(layer):
        return _torchvision_swin_forward(layer, args[0])
    return _timm_swin_forward(layer, args[0], _mask_argument(args, kwargs))
