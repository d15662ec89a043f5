"""The public functions: they check, allocate, and hand a job to a backend."""

from .allocate import empty
from .amax import amax
from .dequantize import dequantize
from .fake_quantize import fake_quantize
from .groups import group_offsets
from .quantize import quantize, quantize_both, quantize_grouped
from .swizzle import swizzle, unswizzle
from .swizzle_scales import swizzle_scales, unswizzle_scales

__all__ = [
    "amax",
    "dequantize",
    "empty",
    "fake_quantize",
    "group_offsets",
    "quantize",
    "quantize_both",
    "quantize_grouped",
    "swizzle",
    "swizzle_scales",
    "unswizzle",
    "unswizzle_scales",
]
