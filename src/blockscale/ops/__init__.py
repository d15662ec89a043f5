"""The public functions: they check, allocate, and hand a job to a backend."""

from .allocate import empty
from .dequantize import dequantize
from .fake_quantize import fake_quantize
from .quantize import quantize, quantize_both

__all__ = ["dequantize", "empty", "fake_quantize", "quantize", "quantize_both"]
