"""Triton kernels for sm_80 to sm_120."""

from .adam import plan_adam
from .amax import plan_amax
from .cast_groups import plan_grouped, plan_grouped_dequantize
from .cast_lists import plan_quantize_list
from .dequantize import plan_dequantize
from .fused import plan_fused
from .histories import plan_histories
from .norm import plan_norm
from .quantize import plan_quantize
from .scale import plan_scale
from .sgd import plan_sgd
from .swizzle import plan_swizzle, plan_swizzle_list

__all__ = [
    "plan_adam",
    "plan_amax",
    "plan_dequantize",
    "plan_fused",
    "plan_grouped",
    "plan_grouped_dequantize",
    "plan_histories",
    "plan_norm",
    "plan_quantize",
    "plan_quantize_list",
    "plan_scale",
    "plan_sgd",
    "plan_swizzle",
    "plan_swizzle_list",
]
