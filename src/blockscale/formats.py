"""Number formats as frozen values. Every limit that a kernel needs is derived here."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

#: The dtypes that casts read and decodes write.
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Element:
    """A narrow float: a sign bit, then exponent and mantissa fields, with subnormals."""

    name: str
    exponent_bits: int = field(repr=False)
    mantissa_bits: int = field(repr=False)
    #: The code of the largest finite value. Codes above it are Inf (the first, if any) and NaN.
    max_code: int = field(repr=False)
    has_inf: bool = field(repr=False)
    dtype: torch.dtype = field(repr=False)

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def sign_bit(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def nan_code(self) -> int:
        """What a cast writes for a NaN of either sign."""
        return self.sign_bit - 1

    @property
    def max(self) -> float:
        return self.magnitude(self.max_code)

    @property
    def min_subnormal(self) -> float:
        return self.magnitude(1)

    def magnitude(self, code: int) -> float:
        """The value of a code whose sign bit is clear."""
        if code > self.max_code:
            return float("inf" if self.has_inf and code == self.max_code + 1 else "nan")
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        significand = mantissa + (1 << self.mantissa_bits if exponent else 0)
        return significand * 2.0 ** (max(exponent, 1) - self.bias - self.mantissa_bits)


E4M3 = Element("e4m3", 4, 3, max_code=0x7E, has_inf=False, dtype=torch.float8_e4m3fn)
E5M2 = Element("e5m2", 5, 2, max_code=0x7B, has_inf=True, dtype=torch.float8_e5m2)

_NAMES = {
    (E4M3, (1, 32), torch.float8_e8m0fnu, "up"): "mxfp8",
    (E5M2, (1, 32), torch.float8_e8m0fnu, "up"): "mxfp8_e5m2",
}


@dataclass(frozen=True, repr=False)
class Format:
    """A block-scaled format. Get one from `get_format`, and vary it with `replace`."""

    element: Element
    #: Rows and columns of a rowwise block.
    block: tuple[int, int]
    scale_dtype: torch.dtype
    scale_rule: str
    #: Follows from the other fields, and `get_format` turns it back into this value.
    name: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        name = _NAMES.get((self.element, self.block, self.scale_dtype, self.scale_rule))
        if name is None:
            raise ValueError(
                f"no format has element={self.element!r}, block={self.block!r}, "
                f"scale_dtype={self.scale_dtype!r} and scale_rule={self.scale_rule!r}; "
                f"the formats are {', '.join(_NAMES.values())}"
            )
        object.__setattr__(self, "name", name)

    @property
    def block_length(self) -> int:
        return self.block[1]

    def replace(self, **changes: Any) -> Format:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def __hash__(self) -> int:
        # A format is part of the key of every warm call, and a string caches its hash.
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_format, (self.name,)

    def __repr__(self) -> str:
        return f"Format({self.name})"


FORMATS = {name: Format(*fields) for fields, name in _NAMES.items()}


def get_format(format: Format | str) -> Format:
    """The format of this name. A `Format` is returned as it is."""
    if isinstance(format, Format):
        return format
    if not isinstance(format, str):
        raise TypeError(
            f"format must be a Format or a name such as 'mxfp8', got {type(format).__name__}"
        )
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[format]
