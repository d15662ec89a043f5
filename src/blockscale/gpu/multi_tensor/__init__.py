"""The kernels that take a list of flat tensors in one launch."""
