"""Numba kernels over explicit vectors."""

from .dequantize import plan_dequantize
from .quantize import plan_quantize

__all__ = ["plan_dequantize", "plan_quantize"]
