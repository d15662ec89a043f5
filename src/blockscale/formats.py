"""Number formats as frozen values. Every limit that a kernel needs is derived here."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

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
    def group(self) -> int:
        """The fewest codes that fill whole bytes."""
        return 8 // (self.bits & -self.bits)

    @property
    def has_nan(self) -> bool:
        return self.max_code < self.nan_code

    @property
    def nan_code(self) -> int:
        """What a cast writes for a NaN of either sign, if the type has one."""
        return self.sign_bit - 1

    @property
    def max(self) -> float:
        return self.magnitude(self.max_code)

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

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
E2M3 = Element("e2m3", 2, 3, max_code=0x1F, has_inf=False, dtype=torch.uint8)
E3M2 = Element("e3m2", 3, 2, max_code=0x1F, has_inf=False, dtype=torch.uint8)
E2M1 = Element("e2m1", 2, 1, max_code=0x7, has_inf=False, dtype=torch.float4_e2m1fn_x2)

#: The side of a block that spans the whole tensor.
WHOLE = 0
#: The largest magnitude under a tensor scale of 1: E2M1's largest times E4M3's.
TENSOR_RANGE = E2M1.max * E4M3.max
#: The points of the Hadamard transform. Bit i of the mask is set if input i is negated.
HADAMARD_POINTS, HADAMARD_SIGNS = 16, 0xD7E8
#: Whether blocks are transformed. "unsigned" is the transform that negates no input.
Hadamard = bool | Literal["unsigned"]
#: Philox4x32-10, the generator of stochastic rounding.
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS, PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
#: The rule "search" clamps `importance=` to this, under which no sum of errors overflows.
MAX_IMPORTANCE = 2.0**64

_E8M0, _E4M3, _FP32 = torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float32
_SCALE_TYPES = {_E8M0: "e8m0", _E4M3: "e4m3", _FP32: "fp32"}
#: The rule "4over6", with any of its three changes.
_FOUR_OVER_SIX = tuple(
    "4over6" + "".join(itertools.compress(("_256", "_mse", "_fast"), flags))
    for flags in itertools.product((False, True), repeat=3)
)
_OTHER_RULES = {
    _E8M0: ("up", "floor", "even", "search"),
    _E4M3: ("search", *_FOUR_OVER_SIX),
    _FP32: ("exact", "pow2"),
}
#: NVFP4's steps take a block's maximum to between about 7 and 3.5. A larger MX scale has no value
#: in the block's range that the default lacks.
_SEARCH_STEPS = {_E8M0: (0, -1), _E4M3: (0, -1, 1, -2, 2, 3, 4, 5, 6)}
_DEFINITIONS = {
    "mxfp8": (E4M3, (1, 32), _E8M0, "up"),
    "mxfp8_e5m2": (E5M2, (1, 32), _E8M0, "up"),
    "mxfp8_32x32": (E4M3, (32, 32), _E8M0, "up"),
    "mxfp6": (E2M3, (1, 32), _E8M0, "up"),
    "mxfp6_e3m2": (E3M2, (1, 32), _E8M0, "up"),
    "mxfp4": (E2M1, (1, 32), _E8M0, "up"),
    "nvfp4": (E2M1, (1, 16), _E4M3, "nearest"),
    "nvfp4_16x16": (E2M1, (16, 16), _E4M3, "nearest"),
    "nvfp4_4over6": (E2M1, (1, 16), _E4M3, "4over6"),
    "fp8": (E4M3, (WHOLE, WHOLE), _FP32, "exact"),
    "fp8_e5m2": (E5M2, (WHOLE, WHOLE), _FP32, "exact"),
    "fp8_row": (E4M3, (1, WHOLE), _FP32, "exact"),
    "fp8_1x128": (E4M3, (1, 128), _FP32, "pow2"),
    "fp8_128x128": (E4M3, (128, 128), _FP32, "pow2"),
}
#: What only an option of Transformer Engine asks for. `bench` and `selftest` run these on request.
_RARE_DEFINITIONS = {
    "mxfp8_e5m2_32x32": (E5M2, (32, 32), _E8M0, "up", False),
    "nvfp4_row": (E2M1, (1, 16), _E4M3, "nearest", True),
    "fp8_e5m2_1x128": (E5M2, (1, 128), _FP32, "pow2", False),
    "fp8_e5m2_128x128": (E5M2, (128, 128), _FP32, "pow2", False),
}
_ALL = {name: (*fields, False) for name, fields in _DEFINITIONS.items()} | _RARE_DEFINITIONS
_NAMES = {fields: name for name, fields in _ALL.items()}
_NAMES |= {
    (element, block, scale_dtype, rule, by_line): f"{name}:{rule}"
    for name, (element, block, scale_dtype, default, by_line) in _ALL.items()
    for rule in _OTHER_RULES[scale_dtype]
    if default != "4over6"
    and (element, block, scale_dtype, rule, by_line) not in _NAMES
    and (rule != "search" or (block[0] == 1 and not by_line))
}
_CHOICES = (
    f"the formats are {', '.join(_ALL)}; an MX format's scale rule may be up, floor or "
    "even, and an fp8 format's exact or pow2, as in 'mxfp4:floor'; nvfp4 and the MX formats with "
    "blocks of one line also take search; nvfp4, nvfp4_16x16 and nvfp4_row take 4over6, which may "
    "be followed by _256, _mse and _fast, in that order"
)


@dataclass(frozen=True, repr=False)
class Format:
    """A block-scaled format. Get one from `get_format`, and vary it with `replace`."""

    #: The type of the codes, with its `name` (such as "e4m3"), `bits` and `max`.
    element: Element
    #: Rows and columns of a rowwise block. A side of 0 spans the whole tensor.
    block: tuple[int, int]
    #: `torch.float8_e8m0fnu` in MX, `torch.float8_e4m3fn` in NVFP4 and `torch.float32` in FP8.
    scale_dtype: torch.dtype
    #: How a block's scale follows from its largest magnitude, such as "up" or "pow2".
    scale_rule: str
    #: Whether each line of NVFP4 has a `tensor_scale` of its own.
    has_line_scales: bool = False
    #: Follows from the other fields, and `get_format` turns it back into this value.
    name: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        fields = self.element, self.block, self.scale_dtype, self.scale_rule, self.has_line_scales
        name = _NAMES.get(fields)
        if name is None:
            raise ValueError(
                f"no format has element={self.element!r}, block={self.block!r}, "
                f"scale_dtype={self.scale_dtype!r} and scale_rule={self.scale_rule!r}"
                f"{' with line scales' * bool(self.has_line_scales)}; {_CHOICES}"
            )
        object.__setattr__(self, "name", name)

    @property
    def block_length(self) -> int:
        return self.block[1]

    @property
    def block_lines(self) -> int:
        """How many rows share a rowwise block, or columns a columnwise one."""
        return self.block[0]

    @property
    def scale_type(self) -> str:
        return _SCALE_TYPES[self.scale_dtype]

    @property
    def has_byte_scales(self) -> bool:
        return self.scale_dtype != _FP32

    @property
    def has_tensor_scale(self) -> bool:
        """Whether an fp32 multiplies the scales of all blocks, or of those of each line."""
        return self.scale_dtype == _E4M3

    @property
    def tensor_range(self) -> float:
        """What the largest magnitude becomes under the tensor scale."""
        return E2M1.max * 256 if "_256" in self.scale_rule else TENSOR_RANGE

    @property
    def is_one_block(self) -> bool:
        return self.block_lines == WHOLE

    @property
    def is_one_block_a_line(self) -> bool:
        return self.block == (1, WHOLE)

    @property
    def takes_amax(self) -> bool:
        """Whether a cast needs the largest magnitude of the whole tensor."""
        return (self.has_tensor_scale and not self.has_line_scales) or self.is_one_block

    @property
    def takes_line_amax(self) -> bool:
        """Whether it needs that of each line."""
        return self.has_line_scales or self.is_one_block_a_line

    @property
    def is_four_over_six(self) -> bool:
        return self.scale_rule in _FOUR_OVER_SIX

    @property
    def squares_errors(self) -> bool:
        """Whether four over six adds up the squares of errors, and not their magnitudes."""
        return "_mse" in self.scale_rule

    @property
    def scales_errors(self) -> bool:
        """Whether it measures them before the tensor scale is undone, which saves a division."""
        return "_fast" in self.scale_rule

    @property
    def search_steps(self) -> tuple[int, ...]:
        """What the rule "search" adds to the default rule's scale byte, in the order tried. The
        first of least error wins. Any other rule has no steps."""
        return _SEARCH_STEPS[self.scale_dtype] if self.scale_rule == "search" else ()

    @property
    def compares_scales(self) -> bool:
        """Whether a cast rounds each block under several scales, and compares the errors."""
        return self.is_four_over_six or self.scale_rule == "search"

    @property
    def with_default_rule(self) -> Format:
        return VARIANTS[self.name.partition(":")[0]]

    def scale_cap(self, dtype: torch.dtype) -> float:
        """For input of `dtype`: what replaces an fp32 encoding scale that overflows, and the most
        that a search lets a block decode to."""
        return torch.finfo(_FP32 if self.block_length == WHOLE else dtype).max

    def replace(self, **changes: Any) -> Format:
        """A copy with changes such as `scale_rule="floor"`. It must be a format with a name."""
        return dataclasses.replace(self, **changes)

    def __hash__(self) -> int:
        # A format is part of the key of every warm call, and a string caches its hash.
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_format, (self.name,)

    def __repr__(self) -> str:
        return f"Format({self.name})"


#: Every format, with each of its scale rules.
VARIANTS = {name: Format(*fields) for fields, name in _NAMES.items()}
#: The named formats, and the main ones among them.
NAMED = {name: VARIANTS[name] for name in _ALL}
FORMATS = {name: VARIANTS[name] for name in _DEFINITIONS}
_BY_NAME = {f"{name}:{format.scale_rule}": format for name, format in NAMED.items()} | VARIANTS
_BY_NAME["nvfp4:4over6"] = NAMED["nvfp4_4over6"]


def get_format(format: Format | str) -> Format:
    """The format of a name in docs/formats.md, such as "nvfp4". A `Format` is returned as it is.

    A name takes a scale rule after a colon, as in "mxfp4:floor", "nvfp4:search" or "fp8:pow2".
    """
    if isinstance(format, Format):
        return format
    if not isinstance(format, str):
        raise TypeError(
            f"format must be a Format or a name such as 'mxfp8', got {type(format).__name__}"
        )
    if format not in _BY_NAME:
        raise ValueError(f"unknown format {format!r}; {_CHOICES}")
    return _BY_NAME[format]


def check_takes(format: Format, option: str, takes: Callable[[Format], bool]) -> None:
    """Raise unless `takes(format)`, and name the formats that do take `option`."""
    if not takes(format):
        names = ", ".join(name for name, other in NAMED.items() if takes(other))
        raise ValueError(f"{option} does not apply to {format.name}; it applies to {names}")


def as_hadamard(value: object) -> Hadamard:
    """A checked argument, as jobs and encodings hold it."""
    return "unsigned" if isinstance(value, str) else bool(value)


def hadamard_signs(hadamard: Hadamard) -> int:
    return 0 if hadamard == "unsigned" else HADAMARD_SIGNS
