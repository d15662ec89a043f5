"""The public functions: they check, allocate, and hand a job to a backend."""

from .casts.allocate import empty
from .casts.amax import amax
from .casts.dequantize import dequantize
from .casts.fake_quantize import fake_quantize
from .casts.groups import group_offsets
from .casts.quantize import quantize, quantize_both, quantize_grouped
from .gemm.paths import matmul_path
from .gemm.product import matmul
from .swizzles.scales import swizzle_scales, unswizzle_scales
from .swizzles.tensors import swizzle, unswizzle

__all__ = [
    "amax",
    "dequantize",
    "empty",
    "fake_quantize",
    "group_offsets",
    "matmul",
    "matmul_path",
    "quantize",
    "quantize_both",
    "quantize_grouped",
    "swizzle",
    "swizzle_scales",
    "unswizzle",
    "unswizzle_scales",
]
