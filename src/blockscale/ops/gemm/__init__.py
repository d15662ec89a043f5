"""The product of two quantized matrices."""
