"""The specification in plain torch, and the backend of any device that has no kernels."""

from .backend import plan_dequantize, plan_quantize, plan_swizzle, plan_swizzle_list
from .casts import dequantize, quantize
from .swizzle import swizzle, unswizzle

__all__ = [
    "dequantize",
    "plan_dequantize",
    "plan_quantize",
    "plan_swizzle",
    "plan_swizzle_list",
    "quantize",
    "swizzle",
    "unswizzle",
]
