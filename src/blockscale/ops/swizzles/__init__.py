"""Swizzles and their inverses, of plain scales and of quantized tensors."""
