"""Helpers to compare a rewrite with plain PyTorch.

Without a GPU, Triton's interpreter runs the kernels on the CPU.
"""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch import nn

import trainspeed
from trainspeed.accelerate import compiler, conditions, rewrite, torch_private


def _can_run_kernels():
    if torch.__version__ < "2.11" or rewrite.REWRITES["pooling"].load() is None:
        return False
    if ON_GPU:
        return conditions.can_run_kernels(torch.zeros(1).cuda())
    return os.environ.get("TRITON_INTERPRET") == "1"


def _let_interpreter_broadcast_conditions():
    """Works around a bug in Triton's interpreter, which its compiler does not have.

    The interpreter broadcasts a comparison of two scalars in their dtype instead of bool. Triton
    3.9 then refuses the result as a mask.
    """
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_keeping_bool(builder, *arguments):
        result = splat(builder, *arguments)
        if any(isinstance(value, TensorHandle) and value.data.dtype == bool for value in arguments):
            return TensorHandle(result.data.astype(bool), int1)
        return result

    InterpreterBuilder.create_splat = splat_keeping_bool


ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HAS_KERNELS = _can_run_kernels()
if ON_GPU:
    torch.backends.cudnn.allow_tf32 = False
elif HAS_KERNELS:
    _let_interpreter_broadcast_conditions()
needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11")
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="needs Triton and torch 2.11")


@contextlib.contextmanager
def treat_small_as_large(in_fp32=True):
    """Lowers the size thresholds, so that tiny models get the rewrites of large ones.

    Without a GPU, it also makes the CPU count as a supported GPU. Triton's interpreter has no bf16,
    so fp32 then takes the place of bf16, unless `in_fp32` is false.
    """

    def fp32_counts_as_bf16(node):
        return in_fp32 and torch_private.fake_value(node).dtype == torch.float32

    with contextlib.ExitStack() as stack:

        def patch(target, name, replacement):
            stack.enter_context(mock.patch.object(target, name, replacement))

        if HAS_KERNELS:
            from trainspeed.accelerate.passes import fused_batch_norm, nodes
            from trainspeed.accelerate.passes.fused_loss import kernels

            patch(nodes, "MIN_LARGE_NUMEL", 1000)
            patch(fused_batch_norm, "MIN_OUTPUT_NUMEL", 1)
        if HAS_KERNELS and not ON_GPU:
            patch(kernels, "BLOCK_SIZE", 64)
            patch(conditions, "can_run_kernels", lambda tensor: tensor.device.type == "cpu")
            patch(conditions, "kernel_autocast_dtype", _fp32_as_autocast_dtype)
            patch(nodes, "is_bf16_on_gpu", fp32_counts_as_bf16)
        yield


@contextlib.contextmanager
def bf16_kernels():
    """Lets the passes act on bf16 without a GPU, by widening the interpreter's matmul operands."""
    if ON_GPU:
        yield
        return
    from triton.language import bfloat16, float32
    from triton.runtime.interpreter import InterpreterBuilder

    from trainspeed.accelerate.passes import nodes

    dot = InterpreterBuilder.create_dot

    def widened_dot(builder, left, right, *others):
        if left.dtype.scalar == bfloat16:
            left = builder.cast_impl(left, float32)
            right = builder.cast_impl(right, float32)
        return dot(builder, left, right, *others)

    def is_bf16(node):
        return torch_private.fake_value(node).dtype == torch.bfloat16

    with (
        mock.patch.object(InterpreterBuilder, "create_dot", widened_dot),
        mock.patch.object(nodes, "is_bf16_on_gpu", is_bf16),
    ):
        yield


def _fp32_as_autocast_dtype(tensor):
    return None if tensor.is_meta or torch.is_autocast_enabled("cpu") else torch.float32


def matmul_in_fp32(left, right, dtype):
    """Computes the same as aten.mm.dtype, which runs only on a GPU."""
    return left.to(dtype) @ right.to(dtype)


def _fingerprint(graph):
    """Returns everything about a graph that a pass may change."""
    keys = (torch_private.REALIZE_KEY, torch_private.ORIGINAL_ATEN_KEY, torch_private.RECOMPUTE_KEY)
    subgraph_code = [
        child.code
        for child in graph.owning_module.children()
        if isinstance(child, torch.fx.GraphModule)
    ]
    metadata = [[node.meta.get(key) for key in keys] for node in graph.nodes]
    return str(graph), subgraph_code, metadata


class Compiler:
    """Compiles functions with our passes.

    `graphs` collects the resulting graphs, and `acted` the names of the passes that changed one.
    """

    def __init__(self):
        self.graphs = []
        self.acted = set()
        torch.compiler.reset()

    def __call__(self, function, model, **compile_kwargs):
        options = trainspeed.accelerate.compiler_options(model) | {"fx_graph_cache": False}
        if ON_GPU:
            compile_kwargs["options"] = options
        else:
            compile_kwargs["backend"] = self.backend_without_codegen(options)
        return torch.compile(function, **compile_kwargs)

    def before_autograd_only(self, function, passes, **compile_kwargs):
        """Compiles with only these passes and without Inductor, which is much quicker."""

        def backend(module, inputs):
            compiler.Stage(passes)(module.graph)
            module.recompile()
            self.graphs.append(module)
            return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

        return torch.compile(function, backend=backend, **compile_kwargs)

    @contextlib.contextmanager
    def watching(self):
        """Records which passes act, and fails the test if one raises, which normally only warns."""

        def watched(name, apply):
            def run(graph):
                before = _fingerprint(graph)
                try:
                    apply(graph)
                    graph.lint()
                except Exception as error:
                    pytest.fail(f"{name} raised {error!r}")
                if _fingerprint(graph) != before:
                    self.acted.add(name)

            return run

        with contextlib.ExitStack() as stack:
            for row in rewrite.PASSES:
                if module := row.load():
                    watched_apply = watched(row.name, module.apply)
                    stack.enter_context(mock.patch.object(module, "apply", watched_apply))
            yield self

    def backend_without_codegen(self, options):
        """Returns a backend that runs Inductor's passes, and then runs the graph eagerly.

        Generating kernels for the CPU would take most of a minute.
        """
        from functorch.compile import make_boxed_func
        from torch._inductor.compile_fx import compile_fx, view_to_reshape

        def inner_compile(module, inputs, **_):
            view_to_reshape(module)
            if stage := options.get(torch_private.BEFORE_KERNELS):
                stage(module.graph)
            for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.dtype):
                node.target = matmul_in_fp32
            module.recompile()
            self.graphs.append(module)
            return make_boxed_func(module)

        def backend(module, inputs):
            return compile_fx(module, inputs, inner_compile, options | {"pattern_matcher": False})

        return backend


def randomized(model):
    """Randomizes all the weights, because zeros and ones could hide a wrong gradient."""
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            continue
        if parameter.dim() > 1:
            fan_in = parameter[0].numel()
            nn.init.normal_(parameter, mean=0, std=fan_in**-0.5)
        else:
            nn.init.normal_(parameter, mean=0.5, std=0.3)
    return model


def weighted_sum(output):
    """Returns a loss in which each element of the output has a different weight."""
    factors = torch.arange(output.numel(), device=output.device).sin().view(output.shape) + 0.5
    return (output * factors).sum()


def gradients(model):
    """Returns the model's gradients and copies of its buffers, by name."""
    results = {f"gradient of {name}": weight.grad for name, weight in model.named_parameters()}
    return results | {f"buffer {name}": buffer.clone() for name, buffer in model.named_buffers()}


def _assert_tensor_close(name, actual, plain, exact, tolerance):
    assert actual.shape == plain.shape, name
    assert actual.dtype == plain.dtype, name
    assert actual.device == plain.device, name
    if plain.is_meta:
        return
    actual, plain, exact = (tensor.detach().double() for tensor in (actual, plain, exact))
    assert torch.equal(actual.isfinite(), plain.isfinite()), name
    actual, plain, exact = (tensor.nan_to_num(0, 0, 0) for tensor in (actual, plain, exact))
    error = (actual - exact).norm()
    allowed = 3 * (plain - exact).norm() + tolerance * exact.norm() + 1e-6
    assert error <= allowed, f"{name} is off by {error / exact.norm():.2g}"


def assert_results_close(actual, plain, exact=None, tolerance=1e-4):
    """Asserts that two dictionaries of results agree, entry by entry.

    If plain PyTorch rounds to 16 bits too, pass the full-precision results as `exact`. The actual
    results may then be about as far from those as the plain ones are.
    """
    assert actual.keys() == plain.keys()
    for name, expected in plain.items():
        if not isinstance(expected, torch.Tensor):
            assert not isinstance(actual[name], torch.Tensor) and actual[name] == expected, name
        elif exact is None:
            _assert_tensor_close(name, actual[name], expected, expected, tolerance)
        else:
            # In a tensor with few elements, PyTorch's own rounding error may be small by luck.
            slack = 5 if expected.numel() < 8 else 1
            _assert_tensor_close(name, actual[name], expected, exact.get(name), slack * tolerance)
