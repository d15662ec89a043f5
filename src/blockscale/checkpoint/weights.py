"""A model's tensors under their unquantized names, read in slabs of rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..formats import Format
from ..layouts import SWIZZLE_OUTER, matrix_shape, packed_length
from ..ops import amax, dequantize, unswizzle
from ..tensor import Encoding, QuantizedTensor
from .dialects.base import Activations
from .files.container import DTYPES, FLOATS, StoredTensor
from .storage import Part, Shape, Storage

#: Elements of a slab. On a CPU its copies stay in cache, and on a GPU they outlast their launches.
_CPU_SLAB, _GPU_SLAB = 1 << 19, 1 << 25


def swapped(shape: Shape, transposed: bool = True) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape


def _slab_rows(shape: Shape, device: torch.device, whole: bool) -> Iterator[tuple[int, int, int]]:
    """The matrix, first row and row count of each slab. None cuts a block or a swizzle tile."""
    *lead, rows, columns = shape
    elements = _CPU_SLAB if device.type == "cpu" else _GPU_SLAB
    step = rows if whole else SWIZZLE_OUTER * max(1, elements // (SWIZZLE_OUTER * columns))
    for matrix in range(math.prod(lead)):
        for first in range(0, rows, step):
            yield matrix, first, min(step, rows - first)


class Scalar(NamedTuple):
    """A stored scale of a whole tensor."""

    value: torch.Tensor
    divides: bool = False

    def in_sense(self, divides: bool) -> torch.Tensor:
        """The value that a decode divides by, or else the one that it multiplies by."""
        if divides == self.divides:
            return self.value
        return self.value.reciprocal().clamp(max=torch.finfo(torch.float32).max)


@dataclass(frozen=True)
class Weight:
    """A tensor that is stored as it is. Subclasses are the quantized ones."""

    name: str
    #: Of the unquantized parameter.
    shape: Shape
    parts: dict[Part, StoredTensor]

    @property
    def format(self) -> Format | None:
        return None

    @property
    def format_name(self) -> str | None:
        """What reports call its format, which may have blocks that no `Format` has."""
        return self.format.name if self.format else None

    @property
    def dtype(self) -> torch.dtype | None:
        """What it is stored in, unless it is quantized."""
        return None if self.format else DTYPES[self.parts["data"].dtype]

    @property
    def nbytes(self) -> int:
        return sum(part.spec.nbytes for part in self.parts.values())

    @property
    def is_matrix(self) -> bool:
        """Whether it is one or more matrices that a cast can take."""
        castable = self.format is not None or self.parts["data"].dtype in FLOATS
        return castable and len(self.shape) >= 2 and 0 not in self.shape

    @property
    def transposed(self) -> bool:
        """Whether the stored matrices are the transposes of the parameter's."""
        return False

    @property
    def divisible(self) -> bool:
        """Whether a part of a stored matrix can be read on its own."""
        return True

    @property
    def movable(self) -> bool:
        """Whether its slabs are rowwise codes, with no more than one global scale among them."""
        return False

    @property
    def activations(self) -> Activations:
        """How the checkpoint declares the layer's inputs to be quantized."""
        return "none"

    def scalar(self, part: Part) -> Scalar | None:
        stored = self.parts.get(part)
        return None if stored is None else Scalar(stored.load().float().flatten())

    def slabs(self, device: torch.device, whole: bool) -> Iterator[torch.Tensor | QuantizedTensor]:
        """Consecutive rows of the stored matrices. With `whole`, each slab is one matrix."""
        rows, columns = self.shape[-2:]
        for matrix, first, count in _slab_rows(self.shape, device, whole):
            flat = self.parts["data"].read((matrix * rows + first) * columns, count * columns)
            yield flat.view(count, columns).to(device)

    def values(
        self, device: torch.device, transposed: bool = False, whole: bool = False
    ) -> Iterator[torch.Tensor]:
        """Slabs of the parameter's matrices or of their transposes. Codes decode to fp32."""
        flipped = transposed != self.transposed
        for slab in self.slabs(device, whole or flipped):
            if isinstance(slab, QuantizedTensor):
                slab = dequantize(slab, torch.float32)
            yield slab.T.contiguous() if flipped else slab

    def amax(self, device: torch.device) -> torch.Tensor:
        return torch.stack([amax(slab) for slab in self.values(device, self.transposed)]).max()


@dataclass(frozen=True)
class PackedWeight(Weight):
    """A weight in one of the dialects."""

    storage: Storage
    inputs: Activations
    #: Besides the storage's own transposition, that of a `Conv1D` which was stored as a Linear.
    was_conv1d: bool = False

    @property
    def format(self) -> Format:
        return self.storage.format

    @property
    def format_name(self) -> str:
        return self.storage.title

    @property
    def activations(self) -> Activations:
        return self.inputs

    @property
    def transposed(self) -> bool:
        return self.storage.transposed or self.was_conv1d

    @property
    def divisible(self) -> bool:
        return self.storage.order != "columns"

    @property
    def movable(self) -> bool:
        shared = self.parts.get("scales" if self.format.is_one_block else "tensor_scale")
        return self.storage.is_of_format and (shared is None or shared.numel == 1)

    def scalar(self, part: Part) -> Scalar | None:
        storage = self.storage
        if found := super().scalar(part):
            if part == "input_scale":
                return Scalar(found.value / storage.input_divisor, storage.divides)
            if part == "tensor_scale":
                stored = super().scalar("denominator")
                divisor = stored.value if stored else storage.tensor_divisor
                return Scalar(found.value / divisor, storage.divides)
            return found
        # torchao's NVFP4 may go without.
        implied = part == "tensor_scale" and self.format.has_tensor_scale
        return Scalar(torch.ones(1, dtype=torch.float32, device="cpu")) if implied else None

    def slabs(self, device: torch.device, whole: bool) -> Iterator[torch.Tensor | QuantizedTensor]:
        storage, shape = self.storage, swapped(self.shape, self.transposed)
        columns, scalar = shape[-1], self.scalar("tensor_scale")
        multipliers = scalar.in_sense(divides=False) if scalar else None
        for matrix, first, count in _slab_rows(shape, device, whole or not self.divisible):
            data = self._read("data", matrix, first, count)
            multiplier = None if multipliers is None else multipliers[matrix % len(multipliers)]
            if storage.block and not storage.is_of_format:
                codes = data.view(count, columns).to(device).float()
                yield codes * self._repeated_scales(matrix, first, count, 1).to(device).float()
                continue
            if storage.block:
                scales = self._repeated_scales(matrix, first, count, self.format.block_length)
            else:
                scales = self._read("scales", matrix, first, count)
            q = QuantizedTensor.from_buffers(
                *storage.unpack(data, scales, count, columns),
                self.format,
                shape=(count, columns),
                tensor_scale=multiplier if self.format.has_tensor_scale else None,
            ).to(device)
            if multiplier is None or storage.is_of_format:
                yield q
            else:
                yield dequantize(q, torch.float32) * multiplier.to(device)

    def _read(self, part: Part, matrix: int, first: int, count: int) -> torch.Tensor:
        """What belongs to `count` rows of one stored matrix, as a vector."""
        stored, (rows, columns) = self.parts[part], swapped(self.shape, self.transposed)[-2:]
        if part == "scales" and self.format.is_one_block:
            return stored.read(matrix % stored.numel, 1)
        if part == "data" and self.storage.order != "columns":
            width = packed_length(self.format.element, columns)
            return stored.read((matrix * rows + first) * width, count * width)
        # In every order, what the first n rows of a matrix take is the size of an n-row one.
        start, end, size = (
            math.prod(self.storage.specs((n, columns))[part].shape)
            for n in (first, first + count, rows)
        )
        return stored.read(matrix * size + start, end - start)

    def _repeated_scales(self, matrix: int, first: int, count: int, length: int) -> torch.Tensor:
        """For each of these rows, the scale of every `length` elements."""
        storage, (rows, columns) = self.storage, swapped(self.shape, self.transposed)[-2:]
        assert storage.block is not None
        height, width = storage.specs((rows, columns))["scales"].shape
        down = storage.scale_row_of(torch.arange(first, first + count, device="cpu"), rows)
        top, bottom = int(down[0]), int(down[-1]) + 1
        scales = self.parts["scales"].read((matrix * height + top) * width, (bottom - top) * width)
        scales = scales.view(torch.uint8) if self.format.has_byte_scales else scales.float()
        starts = torch.arange(0, columns, length or columns, device="cpu")
        return scales.view(-1, width)[down - top][:, starts // (storage.block[1] or columns)]


@dataclass(frozen=True)
class SavedWeight(Weight):
    """A `QuantizedTensor` in a file of `save`."""

    encoding: Encoding
    divisible = False

    @property
    def format(self) -> Format:
        return self.encoding.format

    @property
    def movable(self) -> bool:
        is_plain = not (self.encoding.hadamard or self.format.has_line_scales)
        return self.encoding.axis == 1 and is_plain and len(self.shape) == 2

    def load(self, device: torch.device) -> QuantizedTensor:
        buffers = {part: stored.load() for part, stored in self.parts.items()}
        if not self.format.has_byte_scales:  # a file has no room for the gaps that cuBLAS wants
            spec = self.encoding.specs(self.shape)["scales"]
            spaced = buffers["scales"].new_empty_strided(spec.shape, spec.strides)
            buffers["scales"] = spaced.copy_(buffers["scales"])
        return QuantizedTensor(self.encoding, tuple(buffers.values())).to(device)

    def slabs(self, device: torch.device, whole: bool) -> Iterator[torch.Tensor | QuantizedTensor]:
        q = self.load(device)
        if self.movable:
            yield unswizzle(q) if q.layout == "swizzled" else q
        else:
            yield from dequantize(q, torch.float32).view(matrix_shape(q.shape)).split(q.shape[-2])


@dataclass(frozen=True)
class PartialWeight(Weight):
    """A layer that is stored within another weight."""

    within: Weight
    first_row: int

    @property
    def format(self) -> Format | None:
        return self.within.format

    @property
    def activations(self) -> Activations:
        return self.within.activations

    @property
    def nbytes(self) -> int:
        return self.within.nbytes * math.prod(self.shape) // math.prod(self.within.shape)


def decoded(weight: Weight, dtype: torch.dtype, device: torch.device) -> Iterator[torch.Tensor]:
    """Any weight's elements as `dtype`, in consecutive runs."""
    if type(weight) is Weight:
        stored = weight.parts["data"]
        for first in range(0, stored.numel, 8 * _CPU_SLAB):
            yield stored.read(first, min(8 * _CPU_SLAB, stored.numel - first)).to(dtype)
    elif weight.is_matrix:
        yield from (slab.to(dtype) for slab in weight.values(device))
    elif isinstance(weight, SavedWeight):
        yield dequantize(weight.load(device), dtype)
