"""The kernels of a transformer block that are neither casts nor products."""
