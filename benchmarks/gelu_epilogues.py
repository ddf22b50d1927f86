"""Times an MLP's first matmul with its bias and GELU, as separate kernels and fused in three ways.

It also times the matmul of the backward pass that is followed by the GELU's and the bias's
gradients. It needs nvmath-python for cuBLASLt, and nvidia-cudnn-frontend for cuDNN's graph API.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from common import make_parser
from torch import Tensor
from torch.nn import functional
from torch.utils.benchmark import Timer

WIDTH = 768
INNER_WIDTH = 3072
# The number of tokens in a batch, and the GELU's `approximate` argument.
CASES = {"GPT2": (32 * 1024, "tanh"), "VIT_b_16": (128 * 197, "none")}
ROUNDS = 3
CALLS_PER_ROUND = 200
CUDNN_PLANS = 6

Kernel = Callable[[], object]


class Operands(NamedTuple):
    approximate: str
    # The MLP's input in the forward pass, and the gradient of its output in the backward pass.
    narrow: Tensor
    first_weight: Tensor
    bias: Tensor
    second_weight: Tensor
    pre_activation: Tensor


def make_operands(tokens: int, approximate: str) -> Operands:
    randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    return Operands(
        approximate=approximate,
        narrow=randn(tokens, WIDTH),
        first_weight=0.02 * randn(INNER_WIDTH, WIDTH),
        bias=randn(INNER_WIDTH),
        second_weight=0.02 * randn(WIDTH, INNER_WIDTH),
        pre_activation=randn(tokens, INNER_WIDTH),
    )


def separate(operands: Operands, is_forward: bool) -> list[Kernel]:
    """Returns a cuBLAS matmul followed by the compiler's elementwise kernels."""

    def forward() -> tuple[Tensor, Tensor]:
        pre_activation = functional.linear(operands.narrow, operands.first_weight, operands.bias)
        return pre_activation, functional.gelu(pre_activation, approximate=operands.approximate)

    def backward() -> tuple[Tensor, Tensor]:
        gradient = torch.ops.aten.gelu_backward(
            operands.narrow @ operands.second_weight,
            operands.pre_activation,
            approximate=operands.approximate,
        )
        return gradient, gradient.sum(0)

    return [torch.compile(forward if is_forward else backward, dynamic=False)]


def cublaslt(operands: Operands, is_forward: bool) -> list[Kernel]:
    """Returns cuBLASLt's algorithms. Its GELU is always the tanh approximation."""
    from nvmath.linalg.advanced import Matmul, MatmulEpilog

    # cuBLASLt's matrices are column-major, so it computes the transposed result.
    if is_forward:
        matmul = Matmul(operands.first_weight, operands.narrow.T)
        epilog = MatmulEpilog.GELU_AUX_BIAS
        inputs = {"bias": operands.bias}
    else:
        matmul = Matmul(operands.second_weight.T, operands.narrow.T)
        epilog = MatmulEpilog.DGELU_BGRAD
        inputs = {"gelu_aux": operands.pre_activation.T}
    matmul.plan(epilog=epilog, epilog_inputs=inputs)
    matmul.autotune(iterations=3)
    return [matmul.execute]


def cudnn_graph(operands: Operands, is_forward: bool) -> list[Kernel]:
    """Returns cuDNN's first plans. Its backward graph leaves the bias's gradient to PyTorch."""
    import cudnn

    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.BFLOAT16,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
    )
    buffers = {}

    def as_input(matrix: Tensor) -> Any:
        node = graph.tensor_like(matrix[None])
        buffers[node] = matrix
        return node

    def as_output(node: Any) -> Tensor:
        node.set_output(True).set_data_type(cudnn.data_type.BFLOAT16)
        buffers[node] = torch.empty_like(operands.pre_activation)
        return buffers[node]

    gelu = "gelu_approx_tanh" if operands.approximate == "tanh" else "gelu"
    weight = operands.first_weight.T if is_forward else operands.second_weight
    product = graph.matmul(as_input(operands.narrow), as_input(weight))
    if is_forward:
        pre_activation = graph.bias(product, as_input(operands.bias[None]))
        as_output(pre_activation)
        result = as_output(getattr(graph, gelu)(pre_activation))
    else:
        gelu_backward = getattr(graph, f"{gelu}_backward")
        result = as_output(gelu_backward(product, as_input(operands.pre_activation)))
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A])
    graph.check_support()

    def run(index: int, workspace: Tensor) -> object:
        graph.execute_plan_at_index(buffers, workspace, index)
        return None if is_forward else result.sum(0)

    kernels: list[Kernel] = []
    for index in range(min(CUDNN_PLANS, graph.get_execution_plan_count())):
        try:
            graph.build_plan_at_index(index)
        except cudnn.cudnnGraphNotSupportedError:
            continue
        size = graph.get_workspace_size_plan_at_index(index)
        kernels.append(partial(run, index, torch.empty(size + 1, dtype=torch.uint8, device="cuda")))
    return kernels


def ours(operands: Operands, is_forward: bool) -> list[Kernel]:
    """Returns the Triton kernel of the pass "fused gelu", which saves the GELU's slope."""
    from trainspeed.accelerate.passes.fused_gelu import kernels

    def forward() -> object:
        is_tanh = operands.approximate == "tanh"
        return kernels.linear_gelu(operands.narrow, operands.first_weight, operands.bias, is_tanh)

    def backward() -> object:
        slopes = operands.pre_activation
        _, sums = kernels.linear_gelu_backward(operands.narrow, operands.second_weight, slopes)
        return sums.sum(0)

    return [forward if is_forward else backward]


def microseconds(kernel: Kernel, calls: int) -> float:
    return 1e6 * Timer("kernel()", globals={"kernel": kernel}).timeit(calls).mean


def build_all() -> dict[str, dict[str, list[Kernel]]]:
    """Returns the kernels of each library, by case and direction."""
    kernels: dict[str, dict[str, list[Kernel]]] = {}
    for model, case in CASES.items():
        operands = make_operands(*case)
        for direction in ("forward", "backward"):
            name = f"{model}, {direction}"
            kernels[name] = {}
            for build in (separate, cublaslt, cudnn_graph, ours):
                try:
                    built = build(operands, direction == "forward")
                    for kernel in built:
                        kernel()
                except Exception as error:
                    print(f"{name}: {build.__name__} failed: {error!r}", flush=True)
                    continue
                if built:
                    kernels[name][build.__name__] = built
    return kernels


def time_all(kernels: dict[str, dict[str, list[Kernel]]]) -> None:
    for name, by_library in kernels.items():
        fastest = [min(built, key=partial(microseconds, calls=10)) for built in by_library.values()]
        rounds = [[microseconds(each, CALLS_PER_ROUND) for each in fastest] for _ in range(ROUNDS)]
        results = [
            f"{library} {median(times):.0f} us"
            for library, times in zip(by_library, zip(*rounds, strict=True), strict=True)
        ]
        print(f"{name}: {', '.join(results)}", flush=True)


if __name__ == "__main__":
    make_parser(__doc__).parse_args()
    time_all(build_all())
