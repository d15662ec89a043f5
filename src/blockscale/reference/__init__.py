"""The specification in plain torch, and the backend of any device that has no kernels."""

from .backend import plan_dequantize, plan_quantize
from .casts import dequantize, quantize
from .swizzle import swizzle, unswizzle

__all__ = ["dequantize", "plan_dequantize", "plan_quantize", "quantize", "swizzle", "unswizzle"]
