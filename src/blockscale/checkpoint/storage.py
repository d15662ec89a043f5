"""How one format lies on disk in one dialect. The reader and the writer share this description."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch

from ..formats import E4M3, FORMATS, TENSOR_RANGE, WHOLE, Format
from ..layouts import SWIZZLE_INNER, SWIZZLE_OUTER, cdiv, packed_length, scale_extents
from ..names import leaf_of
from ..ops import unswizzle_scales
from ..tensor import QuantizedTensor
from .files.container import DTYPE_NAMES, DTYPES, FLOATS, Spec, StoredTensor

Part = Literal["data", "scales", "tensor_scale", "input_scale", "denominator"]
Shape = tuple[int, ...]
#: From a companion and its weight's shape: why the weight cannot be decoded, if it cannot.
Objection = Callable[[StoredTensor, Shape], str | None]


def input_range(format: Format) -> float:
    """Beside such weights, the largest input under a scale of 1. Such inputs are NVFP4 or FP8."""
    return TENSOR_RANGE if format.has_tensor_scale else E4M3.max


class Companion(NamedTuple):
    """A tensor that may come with a weight, and that decoding does not need."""

    template: str
    objection: Objection | None = None


@dataclass(frozen=True)
class Storage:
    """The tensors that stand for a stack of matrices `[..., N, K]`, blocked along K.

    A part's name follows the module's, and `{}` in it stands for the parameter's. `|`
    separates the spellings that are read, of which the first is written.
    """

    format_name: str
    #: What the dialect's config calls it.
    label: str
    data: str
    scales: str
    #: A writer takes the first, unless it has values of another.
    scale_dtypes: tuple[str, ...]
    tensor_scale: str | None = None
    input_scale: str | None = None
    #: Whether `tensor_scale` and `input_scale` divide on decode.
    divides: bool = False
    scalar_shape: Shape = ()
    #: The parameters that it can hold, as a regular expression.
    parameters: str = "weight"
    #: "blocks" gives each block of data an axis; "columns" transposes the bytes of data and
    #: scales; "grid" stores scales `[r, c]` as `[r, 1, c, 1]`.
    order: Literal["rows", "blocks", "columns", "grid", "swizzled"] = "rows"
    #: Whether the unquantized parameter is `[..., K, N]`.
    transposed: bool = False

    # The remaining fields describe storages that are only read.

    #: The rows and columns under one stored scale, where they are not the format's.
    block: tuple[int, int] | None = None
    #: With `block`: the rows are so many equal runs, and blocks start anew in each.
    runs: int = 1
    #: Dtypes in which FP4 codes may come, besides bytes.
    other_data_dtypes: tuple[str, ...] = ()
    #: A stored scalar by which the global scale is divided.
    denominator: str | None = None
    #: What the stored global scale and input scale are divided by. An input scale must come out
    #: as the largest input over 2688 beside NVFP4 weights, and over 448 beside any others.
    tensor_divisor: float = 1
    input_divisor: float = 1
    companions: tuple[Companion, ...] = ()

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def title(self) -> str:
        """What reports and errors call it."""
        if self.block is None or self.block == (WHOLE, WHOLE):
            return self.format_name
        return f"{self.format_name.partition('_')[0]}_{self.block[0]}x{self.block[1]}"

    @property
    def is_of_format(self) -> bool:
        """Whether a `QuantizedTensor` can hold its codes. If not, `format` is only the nearest."""
        length = self.format.block_length
        if self.tensor_scale and not self.format.has_tensor_scale:
            return False
        return self.block is None or length == WHOLE or self.block[1] % length == 0

    @property
    def data_dtype(self) -> str:
        element = self.format.element
        return DTYPE_NAMES[element.dtype] if element.bits == 8 else "U8"

    def suffixes(self, parameter: str) -> dict[Part, list[str]]:
        """Every spelling of each part, without the module's name."""
        if parameter not in self._suffixes:
            templates = ((part, getattr(self, part)) for part in get_args(Part))
            spellings = {part: t.replace("{}", parameter).split("|") for part, t in templates if t}
            self._suffixes[parameter] = spellings
        return self._suffixes[parameter]

    @functools.cached_property
    def _suffixes(self) -> dict[str, dict[Part, list[str]]]:
        return {}

    def names(self, weight: str) -> dict[Part, str]:
        module, dot, parameter = weight.rpartition(".")
        return {part: module + dot + ends[0] for part, ends in self.suffixes(parameter).items()}

    def owners(self, name: str, part: Part) -> Iterator[str]:
        """The weights whose `part` may have this name."""
        for template in getattr(self, part).split("|"):
            if "{}" in template and (found := _pattern(template, self.parameters).fullmatch(name)):
                yield (found[1] or "") + found[2]

    def holds(self, weight: str) -> bool:
        return re.fullmatch(self.parameters, leaf_of(weight)) is not None

    def shape_of(self, data: Shape) -> Shape | None:
        """The `[..., N, K]` that has data of this shape, if any has."""
        if len(data) < 2 + (self.order == "blocks"):
            return None
        *lead, rows, width = data
        if self.order == "blocks":
            width, rows = rows * width, lead.pop()
        elif self.order == "columns":
            width, rows = rows, width
        shape = (*lead, rows, width * 8 // self.format.element.bits)
        if rows % self.runs:
            return None
        return shape if self.specs(shape)["data"].shape == data else None

    def specs(self, shape: Shape) -> dict[Part, Spec]:
        *lead, rows, columns = shape
        format = self.format
        data: Shape = rows, packed_length(format.element, columns)
        scales: Shape = scale_extents(format, rows, columns, axis=1)
        if self.block:
            scales = self.runs * self._scale_rows(rows), cdiv(columns, self.block[1] or columns)
        if self.order == "blocks":
            data = rows, scales[1], packed_length(format.element, format.block_length)
        elif self.order == "columns":
            data, scales = data[::-1], scales[::-1]
        elif self.order == "grid":
            scales = () if scales == (1, 1) else (scales[0], 1, scales[1], 1)
        elif self.order == "swizzled":
            scales = 32 * cdiv(rows, SWIZZLE_OUTER), 16 * cdiv(scales[1], SWIZZLE_INNER)
        scales = self.scalar_shape if format.is_one_block else (*lead, *scales)
        scalar = Spec("F32", self.scalar_shape)
        specs: dict[Part, Spec] = {
            "data": Spec(self.data_dtype, (*lead, *data)),
            "scales": Spec(self.scale_dtypes[0], scales),
        }
        scalars: tuple[Part, ...] = ("tensor_scale", "denominator", "input_scale")
        return specs | {part: scalar for part in scalars if getattr(self, part)}

    def _scale_rows(self, rows: int) -> int:
        """Of one run."""
        assert self.block is not None
        return cdiv(rows // self.runs, self.block[0] or rows)

    def scale_row_of(self, row: torch.Tensor, rows: int) -> torch.Tensor:
        """With `block`: the row of stored scales for each of these rows of a matrix."""
        assert self.block is not None
        run = rows // self.runs
        return row // run * self._scale_rows(rows) + row % run // (self.block[0] or run)

    def unpack(
        self, data: torch.Tensor, scales: torch.Tensor, rows: int, columns: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The rowwise, linear buffers of a matrix, from its flat stored ones."""
        data, extents = data.view(torch.uint8), scale_extents(self.format, rows, columns, axis=1)
        scales = scales.view(torch.uint8) if self.format.has_byte_scales else scales.float()
        if self.order == "columns":
            return data.view(-1, rows).T.contiguous(), scales.view(-1, rows).T.contiguous()
        if self.order == "swizzled":
            scales = unswizzle_scales(scales, extents)
        return data.view(rows, -1), scales.view(extents)

    def pack(self, q: QuantizedTensor, scale_dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The inverse of `unpack`, but for the swizzle, which no written dialect has."""
        data, scales = q._raw_data, q._raw_scales
        if scale_dtype in FLOATS:
            scales = scales.to(DTYPES[scale_dtype])
        return (data.T, scales.T) if self.order == "columns" else (data, scales)


@functools.cache
def _pattern(template: str, parameters: str) -> re.Pattern[str]:
    before, after = map(re.escape, template.split("{}"))
    return re.compile(rf"(.*\.)?{before}({parameters}){after}", re.DOTALL)
