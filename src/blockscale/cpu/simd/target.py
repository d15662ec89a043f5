"""What the CPU that Numba compiles for can do."""

import functools

from numba.core.registry import cpu_target


@functools.cache
def _description() -> tuple[str, str, str]:
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def has_avx512() -> bool:
    """32 registers of 16 floats, and a mask for any access."""
    return "+avx512bw" in _description()[2]


def register_bits() -> int:
    return 512 if has_avx512() else 256 if "+avx2" in _description()[2] else 128


def multiplies_bf16() -> bool:
    features = _description()[2]
    return "+avx512bf16" in features or "+bf16" in features


def widens_fp16() -> bool:
    """Whether instructions do that, and narrow. Elsewhere LLVM calls a library that Numba lacks."""
    triple, _, features = _description()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))
