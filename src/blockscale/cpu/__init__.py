"""Numba kernels over explicit vectors. Swizzles and lists use the reference's torch operations."""
