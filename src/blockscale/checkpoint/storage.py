"""How one format lies on disk in one dialect. The reader and the writer share this description."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Literal

import torch

from ..formats import FORMATS, Format
from ..layouts import SWIZZLE_INNER, SWIZZLE_OUTER, cdiv, packed_length, scale_extents
from ..ops import unswizzle_scales
from ..tensor import QuantizedTensor
from .container import DTYPE_NAMES, DTYPES, FLOATS, Spec

Part = Literal["data", "scales", "tensor_scale", "input_scale"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Storage:
    """The tensors that stand for a stack of matrices `[..., N, K]`, blocked along K.

    A part's name follows the module's, and `{}` in it stands for the parameter's.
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
    #: Whether those two divide on decode.
    divides: bool = False
    scalar_shape: Shape = ()
    #: The parameters that it can hold, as a regular expression.
    parameters: str = "weight"
    #: "blocks" gives each block of data an axis; "columns" transposes the bytes of data and
    #: scales; "grid" stores scales `[r, c]` as `[r, 1, c, 1]`.
    order: Literal["rows", "blocks", "columns", "grid", "swizzled"] = "rows"
    #: Whether the unquantized parameter is `[..., K, N]`.
    transposed: bool = False

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def data_dtype(self) -> str:
        element = self.format.element
        return DTYPE_NAMES[element.dtype] if element.bits == 8 else "U8"

    def names(self, weight: str) -> dict[Part, str]:
        module, dot, parameter = weight.rpartition(".")
        parts: tuple[Part, ...] = ("data", "scales", "tensor_scale", "input_scale")
        templates = {part: getattr(self, part) for part in parts}
        return {p: module + dot + t.format(parameter) for p, t in templates.items() if t}

    def owner(self, name: str, part: Part) -> str | None:
        """The weight whose `part` would have this name."""
        template = getattr(self, part)
        if not template or "{}" not in template:
            return None
        found = _pattern(template, self.parameters).fullmatch(name)
        return (found[1] or "") + found[2] if found else None

    def holds(self, weight: str) -> bool:
        return re.fullmatch(self.parameters, weight.rpartition(".")[2]) is not None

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
        return shape if self.specs(shape)["data"].shape == data else None

    def specs(self, shape: Shape) -> dict[Part, Spec]:
        *lead, rows, columns = shape
        format = self.format
        data: Shape = rows, packed_length(format.element, columns)
        scales: Shape = scale_extents(format, rows, columns, axis=1)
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
        if self.tensor_scale:
            specs["tensor_scale"] = scalar
        if self.input_scale:
            specs["input_scale"] = scalar
        return specs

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
        data, scales = q._buffers[:2]
        if scale_dtype in FLOATS:
            scales = scales.to(DTYPES[scale_dtype])
        return (data.T, scales.T) if self.order == "columns" else (data, scales)


@functools.cache
def _pattern(template: str, parameters: str) -> re.Pattern[str]:
    before, after = map(re.escape, template.split("{}"))
    return re.compile(rf"(.*\.)?{before}({parameters}){after}", re.DOTALL)
