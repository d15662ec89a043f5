"""Transformer Engine's element types and block sizes, and the formats that its options name."""

import enum
import os

import torch

__all__ = [
    "MXFP8_BLOCK_SCALING_SIZE",
    "NVFP4_BLOCK_SCALING_SIZE",
    "DType",
    "TE_DType",
    "TE_DType_To_Torch",
]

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
#: The inverse of `TE_DType`.
TE_DType_To_Torch = {number: dtype for dtype, number in TE_DType.items()}


def with_e5m2(name: str) -> str:
    """The name of the same format with E5M2 elements."""
    family, separator, block = name.partition("_")
    return f"{family}_e5m2{separator}{block}"


def fp8_name(base: str, dtype: object) -> str:
    """The name of the format `base`, or of the same format with E5M2 elements."""
    if dtype == DType.kFloat8E4M3:
        return base
    if dtype == DType.kFloat8E5M2:
        return with_e5m2(base)
    raise ValueError(f"fp8_dtype must be DType.kFloat8E4M3 or DType.kFloat8E5M2, got {dtype!r}")


def nvfp4_name(is_square: bool, is_row_scaled: bool) -> str:
    if is_square and is_row_scaled:
        raise ValueError("row-scaled NVFP4 cannot have 2D blocks")
    return "nvfp4_16x16" if is_square else "nvfp4_row" if is_row_scaled else "nvfp4"


def four_over_six_rule(e4m3_max: object, error_mode: object) -> str:
    if e4m3_max not in (448, 256):
        raise ValueError(f"nvfp4_e4m3_max must be 448 or 256, got {e4m3_max!r}")
    if (mode := str(error_mode).upper()) not in ("MAE", "MSE"):
        raise ValueError(f"nvfp4_4over6_err_mode must be 'MAE' or 'MSE', got {error_mode!r}")
    is_fast = os.environ.get("NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH") == "1"
    return "4over6" + "_256" * (e4m3_max == 256) + "_mse" * (mode == "MSE") + "_fast" * is_fast


def refuse(option: str) -> NotImplementedError:
    return NotImplementedError(f"blockscale.te does not support {option}")
