"""Compiles each kind of repeated block once, instead of compiling the whole model.

A deep model then starts in seconds. The code between the blocks runs uncompiled, except for a
language model's head, which `late_logits` compiles together with the loss.
"""

from __future__ import annotations

import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.accelerate import compiler, forward, rewrite, torch_private
from trainspeed.accelerate.blocks import has_sublayers, repeated_blocks
from trainspeed.accelerate.compiled_blocks import late_logits, offloading, own_checkpoints

# Nothing is fused across the end of a block, which costs an extra elementwise kernel on its output.
# That is negligible next to the matmuls of a block with this many weights.
LARGE_BLOCK_WEIGHTS = 15_000_000
MIN_IDENTICAL_BLOCKS = 4
# Maps a module to the function that runs when the module is called.
CompiledCalls = dict[nn.Module, Callable[..., Any]]
# Returns the options for `torch.compile`. It is not called until the model first runs.
OptionsGetter = Callable[[], dict[str, Any]]


def _count_weights(module: nn.Module) -> int:
    """Returns the number of weights. A uint8 parameter packs two 4-bit weights into each byte."""
    count = 0
    for weight in module.parameters():
        if not nn.parameter.is_lazy(weight):
            weights_per_element = 2 if weight.dtype == torch.uint8 else 1
            count += weight.numel() * weights_per_element
    return count


def block_signature(block: nn.Module) -> tuple[Any, ...]:
    """Returns the block's class and parameter shapes. Blocks that agree on these share a graph."""
    shapes = [
        None if nn.parameter.is_lazy(weight) else weight.shape for weight in block.parameters()
    ]
    return type(block), *shapes


def suits(model: nn.Module, fewest_weights: int | None = None) -> bool:
    """Returns whether the model should be compiled block by block.

    It should if over a third of its weights are in large identical blocks, and no rewrite needs
    the whole model in one graph. `fewest_weights` overrides the size at which a block is large.
    """
    if torch_private.first_failed_check(["compiled calls", "compiler", "hooks"]):
        return False
    # A BatchNorm is fused with operations of the next block.
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        return False
    min_weights = LARGE_BLOCK_WEIGHTS if fewest_weights is None else fewest_weights
    large = [block for block in repeated_blocks(model) if _count_weights(block) >= min_weights]
    counts = Counter(block_signature(block) for block in large)
    identical = [block for block in large if counts[block_signature(block)] >= MIN_IDENTICAL_BLOCKS]
    weights_in_blocks = sum(_count_weights(block) for block in identical)
    return 3 * weights_in_blocks > _count_weights(model)


def compile_separately(
    function: Any,
    dynamic: bool | None,
    get_options: OptionsGetter,
    backend: Any,
    fullgraph: bool = False,
) -> Callable[..., Any]:
    """Returns a version of the function that is compiled on first use and has its own graph cache.

    Dynamo keeps only a few graphs per code object, and tries all of them on each call. So this
    compiles a copy of the function's code object.
    """

    @cache
    def get_compiled() -> Callable[..., Any]:
        duplicate = FunctionType(function.__code__.replace(), function.__globals__)
        compiled = torch.compile(
            duplicate, fullgraph=fullgraph, dynamic=dynamic, options=get_options(), backend=backend
        )
        return torch_private.with_specialized_floats(compiled) if dynamic else compiled

    def call(*arguments: Any) -> Any:
        if not torch_private.is_in_backward():
            return get_compiled()(*arguments)
        # A reentrant checkpoint first runs a block with gradients in the backward pass, so it
        # compiles there. Unlike a forward pass, that cannot be repeated after an error.
        with torch_private.eager_if_compiling_fails():
            return get_compiled()(*arguments)

    return call


def _bind_weakly(function: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """Binds `function(module, args, kwargs)` to a module without keeping the module alive."""
    get_module = weakref.ref(module)
    return lambda *args, **kwargs: function(get_module(), args, kwargs)


class _RequireGrad(torch.autograd.Function):
    """Returns an alias of a tensor. The alias requires a gradient, which backward discards.

    The second argument must be a tensor that requires a gradient, because only then does autograd
    make the result require one. Its value is ignored.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, _: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def _call_block(compiled: Callable[..., Any], block: nn.Module, args: Any, kwargs: Any) -> Any:
    """Calls a compiled block in such a way that the first block shares the others' graph.

    If the layers before the blocks are frozen, the first block is the only one whose input does
    not require a gradient. To avoid a separate graph for it, its input is made to require one.
    """
    input: Any = args[0] if args else None
    is_first_trained_block = (
        type(input) is Tensor
        and not input.requires_grad
        and input.is_floating_point()
        and torch.is_grad_enabled()
        and any(weight.requires_grad for weight in block.parameters())
    )
    if not is_first_trained_block:
        return compiled(block, args, kwargs)
    alias = _RequireGrad.apply(input, torch.empty(0, requires_grad=True))
    version_before = torch_private.version(input)
    result = compiled(block, (alias, *args[1:]), kwargs)
    if torch_private.version(input) != version_before:
        # The block has modified its input in place. The caller's tensor needs the autograd history
        # of that modification, which only the alias has.
        input.copy_(alias.clone())
    return result


def _has_norm(block: nn.Module) -> bool:
    return any("Norm" in type(layer).__name__ for layer in block.modules())


def _blocks_worth_compiling(model: nn.Module) -> list[nn.Module]:
    """Returns the repeated blocks that contain a norm, or all of them if none does.

    When some blocks have a norm, the others are usually just a pair of small layers, such as those
    that embed a diffusion model's time step.
    """
    blocks = repeated_blocks(model)
    blocks_with_norm = [block for block in blocks if _has_norm(block)]
    return blocks_with_norm or blocks


def _takes_one_input(layer: nn.Module) -> bool:
    """Returns whether the layer's `forward` has exactly one named parameter besides `self`."""
    _, *parameters = inspect.signature(type(layer).forward).parameters.values()
    catch_alls = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return sum(parameter.kind not in catch_alls for parameter in parameters) == 1


def _parts_without_cache(layer: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost sublayers that take only hidden states, and have layers of their own.

    In a decoder's block, these are the MLP and each attention projection that has an adapter.
    """
    for child in layer.children():
        if has_sublayers(child) and _takes_one_input(child):
            yield child
        else:
            yield from _parts_without_cache(child)


def build_compiled_calls(
    model: nn.Module,
    dynamic: bool | None,
    get_options: OptionsGetter,
    backend: Any = "inductor",
    fills_cache: bool = False,
    offloader: offloading.Offloader | None = None,
) -> CompiledCalls:
    """Returns the function to run in place of each block and each language model head.

    Blocks that fill a key/value cache cannot share a graph, because each writes to its own entry.
    With `fills_cache`, only their parts that never see the cache are compiled.
    """
    blocks = _blocks_worth_compiling(model)
    if fills_cache:
        blocks = [part for block in blocks for part in _parts_without_cache(block)]
    compiled_calls: CompiledCalls = {}
    call_by_signature = {}
    for block in blocks:
        signature = block_signature(block)
        if signature not in call_by_signature:
            compiled_block, compiled_function = (
                compile_separately(function, dynamic, get_options, backend)
                for function in (torch_private.call_uncompiled, own_checkpoints.call_function)
            )
            call_whole_block = partial(_call_block, compiled_block)
            if offloader:
                call_whole_block = partial(offloader.call_block, call_whole_block)
            call_by_signature[signature] = partial(
                own_checkpoints.call_block, call_whole_block, compiled_function
            )
        compiled_calls[block] = _bind_weakly(call_by_signature[signature], block)

    layers_in_blocks = {layer for block in blocks for layer in block.modules()}
    for layer in layers_in_blocks.difference(blocks):
        forward.enable_graph_sharing(layer)

    for layer in model.modules():
        is_head = isinstance(layer, nn.Linear) and layer.out_features >= compiler.MIN_VOCAB_SIZE
        if is_head and layer not in layers_in_blocks:
            # With `dynamic=True`, the size of the vocabulary and `ignore_index` would vary too, and
            # the loss could not be fused. So the head itself marks the sizes that vary.
            loss_dynamic = None if dynamic else dynamic
            compiled_loss = compile_separately(
                late_logits.compute_loss, loss_dynamic, get_options, backend
            )
            head = late_logits.LazyHead(compiled_loss, is_dynamic=bool(dynamic))
            compiled_calls[layer] = _bind_weakly(head, layer)
    return compiled_calls


def _current_options(get_model: Callable[[], nn.Module | None]) -> dict[str, Any]:
    model = get_model()
    return {} if model is None else compiler.options(model)


def install(model: rewrite.Model, dynamic: bool = False) -> rewrite.Model:
    """Compiles the model's blocks in place, as `nn.Module.compile` does, and returns the model.

    A copy of the model, or one that is saved and loaded again, is not compiled.
    """
    # The options depend on the device, and a trainer moves the model only after receiving it. So
    # they are looked up when the model first runs.
    get_options = cache(partial(_current_options, weakref.ref(model)))
    calls = build_compiled_calls(model, dynamic, get_options, offloader=offloading.Offloader())
    for module, call in calls.items():
        setattr(module, torch_private.COMPILED_CALL, call)
    return model
