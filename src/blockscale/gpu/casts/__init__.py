"""The kernels of casts, decodes and maxima, and the rules that choose their tiles."""
