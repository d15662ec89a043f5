"""Numba kernels over explicit vectors. Swizzles move few bytes, and use torch's own operations."""

from ..reference import plan_swizzle, plan_swizzle_list
from .dequantize import plan_dequantize
from .quantize import plan_quantize

__all__ = ["plan_dequantize", "plan_quantize", "plan_swizzle", "plan_swizzle_list"]
