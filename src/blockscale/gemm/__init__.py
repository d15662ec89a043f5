"""The product of two quantized matrices, by torch's GEMMs."""

from .paths import matmul_path
from .product import matmul

__all__ = ["matmul", "matmul_path"]
