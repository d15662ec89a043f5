"""Block-scaled casts for PyTorch, with Transformer Engine's bytes on GPUs and CPUs.

The public interface is the `__all__` of this module and of the modules that it exports, and those
of `blockscale.te` and `blockscale.testing`, which need an import of their own.
"""

from . import checkpoint, fused, multi_tensor, nn, optim
from .formats import Format, get_format
from .ops import (
    amax,
    dequantize,
    empty,
    fake_quantize,
    group_offsets,
    grouped_matmul,
    matmul,
    matmul_path,
    quantize,
    quantize_both,
    quantize_grouped,
    swizzle,
    swizzle_scales,
    unswizzle,
    unswizzle_scales,
)
from .tensor import QuantizedTensor

__version__ = "0.2.0"

__all__ = [
    "Format",
    "QuantizedTensor",
    "amax",
    "checkpoint",
    "dequantize",
    "empty",
    "fake_quantize",
    "fused",
    "get_format",
    "group_offsets",
    "grouped_matmul",
    "matmul",
    "matmul_path",
    "multi_tensor",
    "nn",
    "optim",
    "quantize",
    "quantize_both",
    "quantize_grouped",
    "swizzle",
    "swizzle_scales",
    "unswizzle",
    "unswizzle_scales",
]
