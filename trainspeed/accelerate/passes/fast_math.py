"""Triton functions that take fewer instructions than Triton's own, and are almost as exact."""

import triton
import triton.language as tl


@triton.jit
def exp(x):
    """Returns e ** x, or 0 where that is a subnormal number."""
    return tl.exp2(1.4426950409 * x)


@triton.jit
def reciprocal(x):
    """Returns 1 / x for a positive x."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def sigmoid(x):
    return reciprocal(1 + tl.exp2(-1.4426950409 * x))
