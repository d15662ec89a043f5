"""The kernels of the matrix products that torch has no GEMM for."""
