"""Wraps every private PyTorch API that the rewrites use. It is tested on torch 2.11 to 2.16.

Importing this file does not fail if one of these APIs is missing. `CHECKS`, at the end, tests them
group by group, and a rewrite is unavailable if a group that it needs fails.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx import Node
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize

from trainspeed.core.worker import nested

Function = TypeVar("Function", bound=Callable[..., Any])
# Before torch 2.7, Dynamo cannot trace the checks that a rewritten layer makes on each call.
# `torch.__version__` compares by version number, and not as a string.
DYNAMO_CAN_TRACE_CHECKS = torch.__version__ >= "2.7"


def constant_when_compiled(function: Function) -> Function:
    """Makes Dynamo call the function once while tracing, and treat its result as a constant.

    Dynamo stores the result in the user's globals under the function's name, so the function gets
    a prefix that avoids name clashes.
    """
    function.__code__ = function.__code__.replace(co_name=f"_trainspeed_{function.__name__}")
    function.__name__ = function.__code__.co_name
    return torch.compiler.assume_constant_result(function)


# Modules and their hooks

_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# An attribute whose name contains one of these either holds options of the hooks above, or holds
# hooks that do not run when the module is called.
_IRRELEVANT_HOOK_NAMES = ("_with_kwargs", "_always_called", "state_dict", "_registration_")
# The recomputation of a checkpointed block may share these attributes with the forward pass.
SHAREABLE_MODULE_ATTRIBUTES = {
    "_modules",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
    "_non_persistent_buffers_set",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
}
# A call of nn.Conv2d goes through these methods.
CONV2D_METHODS = ("forward", "_conv_forward")
# nn.DataParallel calls this method to make a shallow copy of a module.
REPLICATE_METHOD = "_replicate_for_data_parallel"
# TorchScript calls this method, if a module has it, before it scripts the module.
PREPARE_SCRIPTABLE_METHOD = "__prepare_scriptable__"
# If this attribute is set, calling the module runs it instead of the hooks and `forward`.
COMPILED_CALL = "_compiled_call_impl"


def hooks_on(layer: Any) -> list[Any]:
    """Returns the forward and backward hooks that are registered on this layer."""
    registries = (
        layer._forward_hooks,
        layer._forward_pre_hooks,
        layer._backward_hooks,
        layer._backward_pre_hooks,
    )
    return [hook for registry in registries for hook in registry.values()]


def hooks_on_all_modules() -> list[Any]:
    """Returns the global forward and backward hooks, which run for every module."""
    registries = (
        module_globals._global_forward_hooks,
        module_globals._global_forward_pre_hooks,
        module_globals._global_backward_hooks,
        module_globals._global_backward_pre_hooks,
    )
    return [hook for registry in registries for hook in registry.values()]


def call_uncompiled(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the module's hooks and its forward, even if it has a compiled call."""
    return module._call_impl(*args, **kwargs)


def _check_hooks() -> bool:
    """Checks that the functions above find every kind of hook that this PyTorch has."""
    layer = nn.Identity()
    for name in (*vars(layer), *vars(module_globals)):
        is_call_hook = name.removeprefix("_global") in _CALL_HOOKS
        is_irrelevant = any(part in name for part in _IRRELEVANT_HOOK_NAMES)
        if name.endswith("_hooks") and not is_call_hook and not is_irrelevant:
            return False
    # `print` is just an arbitrary function. These hooks are never called.
    layer.register_forward_hook(print)
    layer.register_forward_pre_hook(print)
    layer.register_full_backward_hook(print)
    layer.register_full_backward_pre_hook(print)
    return hooks_on(layer) == [print] * 4 and isinstance(hooks_on_all_modules(), list)


def _check_compiled_calls() -> bool:
    """Checks that a compiled call replaces the forward, can be bypassed, and is not pickled."""
    layer = nn.Identity()
    # `str` stands in for a compiled call, so its result differs from that of the forward.
    setattr(layer, COMPILED_CALL, str)
    return (
        layer(1) == "1"
        and call_uncompiled(layer, (1,), {}) == 1
        and COMPILED_CALL not in layer.__getstate__()
    )


# Tensor subclasses


def make_wrapper_subclass(subclass: Any, template: Tensor, device: torch.device) -> Any:
    """Returns a `subclass` tensor with no data, and the shape, strides and dtype of `template`."""
    return Tensor._make_wrapper_subclass(
        subclass, template.shape, template.stride(), dtype=template.dtype, device=device
    )


def disable_torch_function_subclass() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the `__torch_function__` of tensor subclasses is not called."""
    return torch._C.DisableTorchFunctionSubclass()


# Modes and transforms, which record PyTorch's operations or change their meaning


def _function_modes() -> list[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)]


def _dispatch_modes() -> list[Any]:
    count = torch._C._len_torch_dispatch_stack()
    return [torch._C._get_dispatch_stack_at(index) for index in range(count)]


# The result can be a constant because Dynamo enters these transforms while it traces, and traces
# again if they change.
@constant_when_compiled
def _is_transformed() -> bool:
    """Returns whether torch.jit.trace, torch.export, torch.func or forward-mode AD is active."""
    is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
    return (
        torch.jit.is_tracing()
        or is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def ops_have_usual_meaning() -> bool:
    """Returns whether PyTorch's operations currently have their ordinary meaning.

    They do not under torch.func, forward-mode AD, torch.jit.trace or torch.export, or under a
    function or dispatch mode. Two kinds of mode are harmless: the one that sets a default device,
    and trainspeed's own, which only observe.
    """
    if _is_transformed():
        return False
    modes = _function_modes()
    # Dynamo does not trace code that runs under a dispatch mode, so there is none while it traces.
    if not torch.compiler.is_dynamo_compiling():
        modes += _dispatch_modes()
    harmless_modules = ("torch.utils._device", "trainspeed.")
    return all(type(mode).__module__.startswith(harmless_modules) for mode in modes)


def needs_plain_backward(gradient: Tensor) -> bool:
    """Returns whether a backward pass must use ordinary PyTorch operations instead of a kernel.

    Our backward kernels support neither double backward nor batched gradients.
    """
    functorch = torch._C._functorch
    return (
        functorch.is_legacy_batchedtensor(gradient)
        or functorch.is_functorch_wrapped_tensor(gradient)
        or torch.is_grad_enabled()
    )


def after_backward(action: Callable[[], None]) -> None:
    """Runs an action when the current backward pass ends, or immediately if none is running."""
    is_outside_backward = torch._C._current_graph_task_id() == -1
    if is_outside_backward:
        action()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(action)


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """Suspends vmap.

    A backward pass with batched gradients runs under vmap, which forbids random operations even
    in a forward pass that is recomputed inside it.
    """
    vmap_key = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with torch._C._ExcludeDispatchKeyGuard(vmap_key), torch._C._DisableFuncTorch():
        yield


def _check_transforms() -> bool:
    """Calls each function of this section once."""
    after_backward(lambda: None)
    with outside_vmap():
        needs_plain_backward(torch.zeros(1, device="cpu"))
    with torch.device("cpu"):
        sees_device_mode = any("Device" in type(mode).__name__ for mode in _function_modes())
    return (
        sees_device_mode
        and isinstance(forward_ad._current_level, int)
        and isinstance(_dispatch_modes(), list)
        and isinstance(ops_have_usual_meaning(), bool)
    )


# In-place changes and other side effects


def version(tensor: Tensor) -> int:
    """Returns a counter that grows whenever the tensor or a view of it is modified in place."""
    return 0 if tensor.is_inference() else tensor._version


def _check_version_counter() -> bool:
    with torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        return version(tensor) < version(tensor.add_(1))


def is_parametrize_cache_enabled() -> bool:
    """Returns whether the caller is inside `torch.nn.utils.parametrize.cached()`."""
    return bool(parametrize._cache_enabled)


def get_side_effects_wrapper() -> Callable[..., Any] | None:
    """Returns a wrapper that allows side effects in a compiled checkpoint, if PyTorch has one.

    `wrapper(function, *args)` calls a function that may modify objects outside the checkpoint. The
    modifications happen in the forward pass only, and not in the recomputation.
    """
    dynamo_utils = import_module("torch._dynamo.utils")
    return getattr(dynamo_utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)


# Saved tensors


def replace_saved_tensor(
    output: Tensor, tensor: Tensor, replacement: Any, unpack: Callable[[Any], Tensor]
) -> None:
    """Makes the compiled graph behind `output` hold `replacement`, wherever it has saved `tensor`.

    The backward pass then calls `unpack(replacement)`. Nothing is replaced if other saved-tensor
    hooks are in charge.
    """
    for saved in getattr(output.grad_fn, "_raw_saved_tensors", ()):
        is_plain = saved.unpack_hook is None and type(saved.data) is Tensor
        if is_plain and saved.data.device == tensor.device and saved.data.is_set_to(tensor):
            saved.register_hooks(lambda _: replacement, unpack)


def _check_saved_tensors() -> bool:
    attributes = dir(torch._C._autograd.SavedTensor)
    has_attributes = {"data", "unpack_hook", "register_hooks"}.issubset(attributes)
    return has_attributes and hasattr(torch._C._FunctionBase, "_raw_saved_tensors")


# Compiler options

# Each of these Inductor options takes a custom pass. They are listed in the order that they run.
# The pass gets the forward graph as Dynamo captured it:
BEFORE_AUTOGRAD = "pre_grad_custom_pass"
# The pass gets the joint forward and backward graph, before or after Inductor's own passes on it:
AFTER_AUTOGRAD = "joint_custom_pre_pass"
BEFORE_PARTITION = "joint_custom_post_pass"
# The pass gets the forward graph and the backward graph separately, just before code generation:
BEFORE_KERNELS = "post_grad_custom_post_pass"

# Inductor writes an intermediate result to memory, instead of fusing it into its users, if it takes
# more reads or operations than these options allow.
READS_THRESHOLD = "realize_reads_threshold"
ACCUMULATED_READS_THRESHOLD = "realize_acc_reads_threshold"
OP_COUNT_THRESHOLD = "realize_opcount_threshold"


def inductor_option(name: str) -> Any:
    """Returns the current value of an Inductor option."""
    return getattr(import_module("torch._inductor.config"), name)


def with_specialized_floats(compiled: Function) -> Function:
    """Wraps a compiled function so that Dynamo treats Python floats as constants.

    With dynamic shapes, Dynamo would otherwise make floats such as a norm's epsilon dynamic too,
    and would then have to trace twice.
    """
    return import_module("torch._dynamo.config").patch(specialize_float=True)(compiled)


def is_in_backward() -> bool:
    """Returns whether this thread is running a backward pass, as when a checkpoint recomputes."""
    return torch._C._current_graph_task_id() != -1


def eager_if_compiling_fails() -> Any:
    """Returns a context in which Dynamo runs a function eagerly if it cannot compile it."""
    config = import_module("torch._dynamo.config")
    settings = {"suppress_errors": True, "fail_on_recompile_limit_hit": False}
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def with_dynamic_dims(tensor: Tensor, count: int) -> Tensor:
    """Returns a view of the tensor whose first `count` sizes the compiler expects to vary."""
    view = tensor.view_as(tensor)
    for dim in range(count):
        torch._dynamo.maybe_mark_dynamic(view, dim)
    return view


def custom_pass_class() -> Any:
    """Returns Inductor's abstract base class for custom passes."""
    return import_module("torch._inductor.custom_graph_pass").CustomGraphPass


def _check_custom_passes() -> bool:
    for stage in (BEFORE_AUTOGRAD, AFTER_AUTOGRAD, BEFORE_PARTITION, BEFORE_KERNELS):
        inductor_option(stage)
    return (
        custom_pass_class().__abstractmethods__ == {"__call__", "uuid"}
        and issubclass(_fake_tensor_module().FakeTensor, Tensor)
        and bool(harmless_state_changes())
    )


def _check_thresholds() -> bool:
    names = (READS_THRESHOLD, ACCUMULATED_READS_THRESHOLD, OP_COUNT_THRESHOLD)
    return all(isinstance(inductor_option(name), int | None) for name in names)


# Nodes of FX graphs

# These are keys of `node.meta`. A version of PyTorch that does not know a key ignores it.
# Makes Inductor write the node's result to memory.
REALIZE_KEY = "inductor_realize_to_strides"
# Holds the node's inputs with the strides that they have in eager mode.
EAGER_INPUTS_KEY = "eager_input_vals"
# Holds the ATen operator that was decomposed into this node.
ORIGINAL_ATEN_KEY = "original_aten"
# Holds the node's CheckpointPolicy.
RECOMPUTE_KEY = "recompute"
# Identifies the checkpointed region that the node belongs to.
CHECKPOINT_ID_KEY = "ac_graph_id"


def _aten_op(name: str) -> Any:
    """Returns an ATen operator. If this PyTorch lacks it, returns None, which matches no node."""
    return getattr(getattr(torch.ops.aten, name, None), "default", None)


SCALED_MM = _aten_op("_scaled_mm")
# Depending on the version of PyTorch, an embedding's gradient uses one of these or `index_put`.
MASKED_INDEX_PUT = _aten_op("_unsafe_masked_index_put_accumulate")
UNSAFE_INDEX_PUT = _aten_op("_unsafe_index_put")


def _fake_tensor_module() -> Any:
    return import_module("torch._subclasses.fake_tensor")


def fake_value(node: Any) -> Any:
    """Returns the node's result as a fake tensor, which has a shape and a dtype but no data.

    Returns None if the result is unknown, or if the argument is not a node.
    """
    if not isinstance(node, Node):
        return None
    # Dynamo's graphs use the key "example_value", and the graphs of later stages use "val".
    return node.meta.get("example_value", node.meta.get("val"))


def is_plain_value(result: Any) -> bool:
    """Returns whether this is a dense fake tensor, and not a subclass or a torch.func wrapper."""
    return type(result) is _fake_tensor_module().FakeTensor and result.layout == torch.strided


def propagate_fake_tensors(node: Any) -> None:
    """Runs a new node on its fake inputs, and records the fake result on the node."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fake_value)
    # An input may be a tuple that starts with None, so its last leaf provides the fake mode.
    fake_input = nested.leaves(fake_value(node.all_input_nodes[0]))[-1]
    with fake_input.fake_mode:
        node.meta["val"] = node.target(*args, **kwargs)


def with_real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which a pass can compute with real tensors instead of fake ones."""
    return _fake_tensor_module().unset_fake_temporarily()


def harmless_state_changes() -> tuple[Any, ...]:
    """Returns functions that take and return no tensors, and do not change how autograd works."""
    return (
        torch.amp.autocast_mode._enter_autocast,
        torch.amp.autocast_mode._exit_autocast,
        torch._C._set_grad_enabled,
        torch._C._log_api_usage_once,
        torch._assert,
        torch._check,
        torch.ops.aten._assert_scalar.default,
    )


def is_checkpoint(node: Node) -> bool:
    """Returns whether the node calls a checkpointed subgraph.

    The first argument of such a node names the subgraph, and the others are the subgraph's inputs.
    """
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def _checkpoint_policy() -> Any:
    return import_module("torch.utils.checkpoint").CheckpointPolicy


def may_be_recomputed(node: Node) -> bool:
    """Returns whether the node is in a checkpoint that prefers recomputation but allows saving."""
    return node.meta.get(RECOMPUTE_KEY) is _checkpoint_policy().PREFER_RECOMPUTE


def are_in_same_checkpoint(first: Node, second: Node) -> bool:
    """Returns whether both nodes may be recomputed as parts of the same checkpoint."""
    checkpoint_id = first.meta.get(CHECKPOINT_ID_KEY)
    if checkpoint_id is None or checkpoint_id != second.meta.get(CHECKPOINT_ID_KEY):
        return False
    return may_be_recomputed(first) and may_be_recomputed(second)


def copy_checkpoint_tags(source: Node, destination: Node) -> None:
    """Puts `destination` in the same checkpoint as `source`, with the same policy."""
    destination.meta |= {key: source.meta[key] for key in (RECOMPUTE_KEY, CHECKPOINT_ID_KEY)}


def mark_must_save(node: Node) -> None:
    """Makes a checkpoint save the node's result instead of recomputing it."""
    node.meta[RECOMPUTE_KEY] = _checkpoint_policy().MUST_SAVE


def is_attention(node: Node) -> bool:
    """Returns whether the node is the forward pass of a fused attention kernel."""
    names = ("cudnn_attention", "flash_attention", "efficient_attention", "flash_attention_for_cpu")
    operators = [_aten_op(f"_scaled_dot_product_{name}") for name in names]
    return node.op == "call_function" and node.target in operators


def is_causal(attention: Any) -> bool:
    """Returns the `is_causal` argument of a node for which `is_attention` is true."""
    names = [argument.name for argument in attention.target._schema.arguments]
    arguments = dict(zip(names, attention.args, strict=False)) | dict(attention.kwargs)
    return bool(arguments.get("is_causal"))


def auto_functionalized_op() -> Any:
    """Returns the higher-order operator that calls a mutating operator in a functional graph.

    `op(operator, **operands)` returns the operator's result, followed by modified copies of the
    operands that it mutates. Inductor omits each copy whose original is not needed afterwards.
    """
    return import_module("torch._higher_order_ops.auto_functionalize").auto_functionalized


def assert_on_device(condition: Tensor, message: str) -> None:
    """Asserts a condition without synchronizing with the device."""
    torch._assert_async(condition, message)


def _check_assertions() -> bool:
    return callable(torch._assert_async) and "msg" in torch.ops.aten._assert_async.overloads()


# Each check passes if its group of private APIs works as expected. The keys appear in messages.
CHECKS: dict[str, Callable[[], object]] = {
    "hooks": _check_hooks,
    "transforms": _check_transforms,
    "replicas": lambda: isinstance(getattr(nn.Identity(), REPLICATE_METHOD)(), nn.Identity),
    "compiled calls": _check_compiled_calls,
    "compiler": lambda: DYNAMO_CAN_TRACE_CHECKS,
    "parametrisations": lambda: isinstance(parametrize._cache_enabled, int),
    "versions": _check_version_counter,
    "saved tensors": _check_saved_tensors,
    "passes": _check_custom_passes,
    "real tensors": lambda: isinstance(with_real_tensors(), contextlib.AbstractContextManager),
    "assertions": _check_assertions,
    "limit on reads": lambda: isinstance(inductor_option(READS_THRESHOLD), int),
    "operators in place": lambda: callable(auto_functionalized_op()),
    "storing rules": _check_thresholds,
}


def first_failed_check(groups: Iterable[str]) -> str | None:
    """Returns the first of these keys of `CHECKS` whose check fails or raises, or None."""
    for group in groups:
        check = CHECKS[group]
        try:
            if not check():
                return group
        except Exception:
            return group
    return None
