"""What clients ask before they choose a recipe.

Every recipe is available on every device: where there is no GEMM for a format, the operands are
cast to it and multiplied as bf16.
"""

import functools

import torch

from .recipes import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling, Recipe

__all__ = [
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "get_default_fp8_recipe",
    "get_default_recipe",
    "get_device_compute_capability",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_non_tn_fp8_gemm_supported",
    "is_nvfp4_available",
]


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """True, on any device. With `return_reason`, it comes with an empty string."""
    return check_fp8_support() if return_reason else True


def check_fp8_support() -> tuple[bool, str]:
    """True and an empty reason, on any device."""
    return True, ""


is_bf16_available = is_fp8_block_scaling_available = is_fp8_available
is_mxfp8_available = is_nvfp4_available = is_fp8_available
check_fp8_block_scaling_support = check_mxfp8_support = check_nvfp4_support = check_fp8_support


def is_non_tn_fp8_gemm_supported() -> bool:
    """False, on any device: a `Float8Tensor`'s columnwise data is always its transpose."""
    return False


_capability = functools.cache(torch.cuda.get_device_capability)


def get_device_compute_capability() -> tuple[int, int]:
    """Of the current GPU, or `(0, 0)` if there is none."""
    return _capability(torch.cuda.current_device()) if torch.cuda.is_available() else (0, 0)


def get_default_recipe() -> Recipe:
    """MXFP8 on compute capability 10 and 11, current scaling from 12, and else delayed scaling."""
    major, _ = get_device_compute_capability()
    if major < 10:
        return DelayedScaling()
    return MXFP8BlockScaling() if major < 12 else Float8CurrentScaling()


get_default_fp8_recipe = get_default_recipe
