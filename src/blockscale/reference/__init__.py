"""The specification in plain torch, and the backend of any device that has no kernels."""

from .backend import plan_amax, plan_dequantize, plan_quantize, plan_swizzle, plan_swizzle_list
from .casts import dequantize, find_amax, quantize
from .fused import plan_fused
from .gemm import plan_matmul
from .multi_tensor import plan_adam, plan_histories, plan_norm, plan_scale, plan_sgd
from .swizzle import swizzle, unswizzle

__all__ = [
    "dequantize",
    "find_amax",
    "plan_adam",
    "plan_amax",
    "plan_dequantize",
    "plan_fused",
    "plan_histories",
    "plan_matmul",
    "plan_norm",
    "plan_quantize",
    "plan_scale",
    "plan_sgd",
    "plan_swizzle",
    "plan_swizzle_list",
    "quantize",
    "swizzle",
    "unswizzle",
]
