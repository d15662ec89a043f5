"""Transformer Engine's element types and block sizes."""

import enum

import torch

__all__ = ["MXFP8_BLOCK_SCALING_SIZE", "NVFP4_BLOCK_SCALING_SIZE", "DType", "TE_DType"]

#: The elements that share an MXFP8 scale.
MXFP8_BLOCK_SCALING_SIZE = 32
#: The elements that share an NVFP4 scale.
NVFP4_BLOCK_SCALING_SIZE = 16


class DType(enum.IntEnum):
    """Transformer Engine's element types, with its numbers."""

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


#: The `DType` of each of torch's dtypes.
TE_DType = {
    torch.uint8: DType.kByte,
    torch.int32: DType.kInt32,
    torch.float32: DType.kFloat32,
    torch.float16: DType.kFloat16,
    torch.bfloat16: DType.kBFloat16,
    torch.float8_e4m3fn: DType.kFloat8E4M3,
    torch.float8_e5m2: DType.kFloat8E5M2,
}


def fp8_name(base: str, dtype: object) -> str:
    """The name of the format `base`, or of the same format with E5M2 elements."""
    if dtype == DType.kFloat8E4M3:
        return base
    if dtype == DType.kFloat8E5M2:
        return base + "_e5m2"
    raise ValueError(f"fp8_dtype must be DType.kFloat8E4M3 or DType.kFloat8E5M2, got {dtype!r}")


def refuse(option: str) -> NotImplementedError:
    return NotImplementedError(f"blockscale.te does not support {option}")
