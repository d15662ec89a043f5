"""Guarded buffers, byte comparisons and the reference, for tests of casts and their users."""

from .backends import reference_dequantize, reference_quantize, use_backend
from .buffer import Buffer
from .compare import assert_same_bytes
from .tensor import TestTensor

__all__ = [
    "Buffer",
    "TestTensor",
    "assert_same_bytes",
    "reference_dequantize",
    "reference_quantize",
    "use_backend",
]
