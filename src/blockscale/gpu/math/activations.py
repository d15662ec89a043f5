"""Activations and their slopes, on fp32 tiles. Nothing here touches memory.

Each is `x * gate(x)`, and each gate keeps its relative precision where it is small, so that a
large `up` or gradient magnifies no error.
"""

import math

import triton
import triton.language as tl

from .. import ptx

_LOG2_E = tl.constexpr(math.log2(math.e))
#: The tanh form's gate is the sigmoid of x * (linear + cubic * x^2).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
_DENSITY_AT_ZERO = tl.constexpr(1 / math.sqrt(2 * math.pi))
#: log2 of the normal distribution's tail beyond t, from the highest power of t. A minimax fit: the
#: tail's relative error is 4e-6 up to t = 4.5, and it falls to zero for any larger t.
_TAIL = tl.constexpr((
    -1.72646292e-06, 5.95697638e-05, -0.000915604326, 0.00845303292,
    -0.0538542322, -0.458566698, -1.15120889, -1.0,
))  # fmt: skip
_DEGREE = tl.constexpr(7)


@triton.jit
def _exp2(values: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    return ptx.rough_exp2(values) if ARCH >= 89 else tl.exp2(values)


@triton.jit
def gate(x: tl.tensor, FUNCTION: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if FUNCTION == "gelu":
        exponent = tl.fma(tl.abs(x), _TAIL.value[0], _TAIL.value[1])
        for power in tl.static_range(2, _DEGREE + 1):
            exponent = tl.fma(tl.abs(x), exponent, _TAIL.value[power])
        tail = _exp2(exponent, ARCH)
        result = tl.where(x > 0, 1 - tail, tail)
    else:
        if FUNCTION == "silu":
            exponent = x * -_LOG2_E
        else:
            exponent = x * tl.fma(x * x, -_LOG2_E * _CUBIC, -_LOG2_E * _LINEAR)
        total = 1 + _exp2(exponent, ARCH)
        result = ptx.rough_reciprocal(total) if ARCH >= 89 else 1 / total
    return result


@triton.jit
def slope(x: tl.tensor, gated: tl.tensor, FUNCTION: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Of the activation, given the `gate` of x."""
    if FUNCTION == "gelu":
        rise = _DENSITY_AT_ZERO * _exp2(x * x * (-0.5 * _LOG2_E), ARCH)
    else:
        rise = tl.fma(-gated, gated, gated)
        if FUNCTION == "gelu_tanh":
            rise *= tl.fma(x * x, 3 * _CUBIC, _LINEAR)
    return tl.fma(x, rise, gated)
