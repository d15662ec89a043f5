"""The kernels of swizzles and their inverses."""
