"""Triton kernels for sm_80 to sm_120."""

from .dequantize import plan_dequantize
from .quantize import plan_quantize
from .swizzle import plan_swizzle, plan_swizzle_list

__all__ = ["plan_dequantize", "plan_quantize", "plan_swizzle", "plan_swizzle_list"]
