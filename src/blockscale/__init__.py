"""Block-scaled casts for PyTorch, with Transformer Engine's bytes on GPUs and CPUs.

The names in `__all__`, here and in `checkpoint`, `multi_tensor`, `optim` and `testing`, are
 the public interface.
"""

from . import checkpoint, multi_tensor, optim
from .formats import Format, get_format
from .ops import (
    amax,
    dequantize,
    empty,
    fake_quantize,
    quantize,
    quantize_both,
    swizzle,
    swizzle_scales,
    unswizzle,
    unswizzle_scales,
)
from .tensor import QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "Format",
    "QuantizedTensor",
    "amax",
    "checkpoint",
    "dequantize",
    "empty",
    "fake_quantize",
    "get_format",
    "multi_tensor",
    "optim",
    "quantize",
    "quantize_both",
    "swizzle",
    "swizzle_scales",
    "unswizzle",
    "unswizzle_scales",
]
