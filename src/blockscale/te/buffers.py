"""Buffers in Transformer Engine's names and padded shapes, and blockscale's views of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from .. import ops
from ..checks import check_dense, checked_shape
from ..formats import Format, Hadamard
from ..layouts import DIRECTIONS, packed_length, round_up, scale_extents, swizzled_extents
from ..tensor import QuantizedTensor
from .dtypes import DType
from .places import as_matrix

#: A direction is the axis of the `[M, K]` matrix along which its blocks run.
AXES = ROWWISE, COLUMNWISE = 1, 0
_Shape = tuple[int, ...]


def checked_sizes(shape: Sequence[int]) -> _Shape:
    """Transformer Engine's tensors may have rank 0, which blockscale's may not."""
    return () if isinstance(shape, (tuple, list)) and not shape else checked_shape(shape)


class BufferNames(NamedTuple):
    """The attributes that hold one direction."""

    data: str
    scales: str
    amax: str = ""  # only NVFP4 has one


class Fields(TypedDict, total=False):
    """The constructors' keywords. Each becomes an attribute, with an underscore before its name."""

    quantizer: Any
    rowwise_data: Tensor | None
    rowwise_scale_inv: Tensor | None
    columnwise_data: Tensor | None
    columnwise_scale_inv: Tensor | None
    amax_rowwise: Tensor | None
    amax_columnwise: Tensor | None
    data: Tensor | None
    data_transpose: Tensor | None
    fp8_scale_inv: Tensor | None
    fp8_dtype: DType
    fp4_dtype: DType
    with_gemm_swizzled_scales: bool
    with_rht: Hadamard
    is_2D_scaled: bool
    row_scaled_nvfp4: bool
    nvfp4_use_4over6: bool
    nvfp4_e4m3_max: int


class Decodable:
    """A storage, or a tensor that views one."""

    def _decode(self, dtype: torch.dtype | None) -> Tensor:
        raise NotImplementedError


class QuantizedTensorStorage(Decodable):
    """One or both directions of a cast, which a quantizer with `internal=True` gives.

    `shape` and `dtype` are those of the tensor that was cast, and `quantizer` is what `quantize_`
    casts with. Each subclass lists the other keywords that it takes.
    """

    _NAMES: ClassVar = {
        ROWWISE: BufferNames("_rowwise_data", "_rowwise_scale_inv"),
        COLUMNWISE: BufferNames("_columnwise_data", "_columnwise_scale_inv"),
    }
    #: The attributes that say how to read the buffers, and their defaults.
    _FLAGS: ClassVar[dict[str, Any]] = {}
    #: Whether the columnwise direction is held as the rowwise cast of the transpose.
    _TRANSPOSES: ClassVar[bool] = True
    #: Each distinct name of `_NAMES`.
    _BUFFERS: ClassVar[tuple[str, ...]] = ()
    _buffers_and_flags: ClassVar[Callable[[Any], tuple[Any, ...]]]

    _with_gemm_swizzled_scales = False
    _with_rht: Hadamard = False
    #: The `Quantizer` that last wrote this storage, and the `Targets` that it left for next time.
    _quantizer: Any
    _targets: Any = None
    #: Counts casts and copies into it: under torch's dispatch, its buffers' versions do not.
    _writes = 0
    #: Its `Membership`, if it views a `GroupedTensor`.
    _membership: Any = None

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, **fields: Unpack[Fields]
    ) -> None:
        self._shape, self._dtype = torch.Size(checked_sizes(shape)), dtype
        known = dict.fromkeys(("_quantizer", *self._BUFFERS)) | self._FLAGS
        if unknown := [name for name in fields if f"_{name}" not in known]:
            raise TypeError(f"{type(self).__name__} takes no {unknown[0]}=")
        for name, default in known.items():
            setattr(self, name, fields.get(name[1:], default))

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._BUFFERS = (*dict.fromkeys(name for axis in AXES for name in cls._NAMES[axis] if name),)
        cls._buffers_and_flags = operator.attrgetter(*cls._BUFFERS, *cls._FLAGS)

    def _owner(self) -> QuantizedTensorStorage:
        """The storage that has the buffers, which for a tensor is another object."""
        return self

    def _present_buffers(self) -> list[Tensor]:
        return [buffer for name in self._BUFFERS if (buffer := getattr(self, name)) is not None]

    def _like(self, shape: Sequence[int], buffers: dict[str, Tensor]) -> QuantizedTensorStorage:
        """A storage with this one's flags and quantizer."""
        flags = {name: getattr(self, name) for name in (*self._FLAGS, "_quantizer")}
        fields: Any = {name[1:]: value for name, value in (flags | buffers).items()}
        return type(self)(shape, self._dtype, **fields)

    def _map_buffers(self, change: Callable[[Tensor], Tensor]) -> QuantizedTensorStorage:
        """A buffer that both directions share stays shared."""
        changed = {old: change(old) for old in dict.fromkeys(self._present_buffers())}
        present = [name for name in self._BUFFERS if getattr(self, name) is not None]
        return self._like(self._shape, {name: changed[getattr(self, name)] for name in present})

    def __copy__(self) -> QuantizedTensorStorage:
        """The copy shares the buffers, and so must share the flags that say how to read them."""
        new = object.__new__(type(self))
        new.__dict__ = self.__dict__
        if self._membership is not None:
            self._membership.enrol(new)
        return new

    def __getstate__(self) -> dict[str, Any]:
        unsaved = "_targets", "_membership"
        return {name: value for name, value in vars(self).items() if name not in unsaved}

    def _format(self) -> Format:
        """A format that decodes these buffers."""
        raise NotImplementedError

    def _has(self, axis: int) -> bool:
        return getattr(self, self._NAMES[axis].data) is not None

    def _axes(self) -> list[int]:
        return [axis for axis in AXES if self._has(axis)]

    def _device(self) -> torch.device:
        for buffer in self._present_buffers():
            return buffer.device
        raise RuntimeError(f"this {type(self).__name__} holds no data in either direction")

    @classmethod
    def _held_as(cls, shape: Sequence[int], axis: int) -> tuple[_Shape, int]:
        """The shape and the axis of the blockscale cast that holds a direction."""
        if axis == COLUMNWISE and cls._TRANSPOSES:
            return as_matrix(shape)[::-1], ROWWISE
        return tuple(shape) or (1,), axis

    @classmethod
    def _data_shape(cls, format: Format, shape: Sequence[int], axis: int) -> _Shape:
        if not shape:
            return ()
        if axis == COLUMNWISE and cls._TRANSPOSES and format.element.bits == 8:
            return shape[-1], *shape[:-1]
        shape, _ = cls._held_as(shape, axis)
        return *shape[:-1], packed_length(format.element, shape[-1])

    @classmethod
    def _scale_shapes(cls, format: Format, shape: Sequence[int], axis: int) -> tuple[_Shape, ...]:
        """With and without the padding."""
        if format.is_one_block:
            return (1,), (1, 1)
        shape, axis = cls._held_as(shape, axis)
        extents = scale_extents(format, *as_matrix(shape), axis)
        if format.has_byte_scales:
            step = 1 if axis == ROWWISE else -1
            return swizzled_extents(*extents)[::step], extents[::step]
        down, across = extents if format.block_lines > 1 else extents[::-1]
        return (down, round_up(across, 4)), (down, across)

    def _allocate(self, format: Format, axis: int, device: Any, pinned: bool = False) -> None:
        names, options = self._NAMES[axis], {"device": device, "pin_memory": pinned}
        shape = self._data_shape(format, self._shape, axis)
        setattr(self, names.data, torch.empty(shape, dtype=torch.uint8, **options))
        if getattr(self, names.scales) is None:
            padded, real = self._scale_shapes(format, self._shape, axis)
            dtype = torch.uint8 if format.has_byte_scales else torch.float32
            new = torch.empty if padded == real or format.is_one_block else torch.zeros
            setattr(self, names.scales, new(padded, dtype=dtype, **options))

    def _drop(self, axis: int) -> None:
        for name in set(self._NAMES[axis]) - set(self._NAMES[1 - axis]):
            setattr(self, name, None)
        self._targets = None

    def _view(
        self,
        axis: int,
        format: Format | None = None,
        dtype: torch.dtype | None = None,
        tensor_scale: Tensor | None = None,
    ) -> QuantizedTensor:
        """A direction as blockscale's tensor, on the same memory."""
        format, names = format or self._format(), self._NAMES[axis]
        shape, held_axis = self._held_as(self._shape, axis)
        padded, (rows, columns) = self._scale_shapes(format, self._shape, axis)
        data = self._checked_buffer(names.data, self._data_shape(format, self._shape, axis))
        scales = self._checked_buffer(names.scales, padded)
        if self._with_gemm_swizzled_scales:
            scales = scales.view(-1)
        elif not format.is_one_block:
            scales = scales[:rows, :columns]
            scales = scales if format.has_byte_scales or format.block_lines > 1 else scales.T
        if format.has_tensor_scale and tensor_scale is None:
            lines = rows if format.has_line_scales else 1
            tensor_scale = data.new_empty((lines, 1), dtype=torch.float32)  # for a cast to write
        return QuantizedTensor.from_buffers(
            data.view(*shape[:-1], packed_length(format.element, shape[-1])),
            scales,
            format,
            direction=DIRECTIONS[held_axis],
            layout="swizzled" if self._with_gemm_swizzled_scales else "linear",
            shape=shape,
            dtype=dtype or self._dtype,
            tensor_scale=tensor_scale,
            hadamard=axis == COLUMNWISE and self._with_rht,
        )

    def _checked_buffer(self, name: str, shape: _Shape) -> Tensor:
        buffer: Tensor = getattr(self, name)
        check_dense(name, buffer)
        if buffer.shape != shape and not buffer.numel() == 1 == torch.Size(shape).numel():
            raise ValueError(f"{name} must have shape {shape}, got {tuple(buffer.shape)}")
        return buffer

    def _view_to_decode(self, axis: int) -> QuantizedTensor:
        return self._view(axis)

    def _decode(self, dtype: torch.dtype | None) -> Tensor:
        self._device()  # raises if there are no buffers
        axis = ROWWISE if self._has(ROWWISE) else COLUMNWISE
        values = ops.dequantize(self._view_to_decode(axis), dtype or self._dtype)
        if axis == COLUMNWISE and self._TRANSPOSES:
            values = values.T.contiguous()
        return values if values.shape == self._shape else values.view(self._shape)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """Decode the rowwise direction if there is one, by default to the dtype that was cast."""
        return self._decode(dtype)

    def quantize_(self, tensor: Tensor, *, noop_flag: Tensor | None = None) -> Any:
        """Cast `tensor` into this one, with a copy of the quantizer that last did."""
        return self._get_quantizer().update_quantized(tensor, self, noop_flag=noop_flag)

    def _get_quantizer(self) -> Any:
        if self._quantizer is None:
            raise RuntimeError(f"this {type(self).__name__} has no quantizer to cast with")
        return self._quantizer

    def get_data_tensors(self, rowwise_data: bool = True, columnwise_data: bool = True) -> Any:
        """The codes of both directions as a pair, or of one alone. Missing codes are `None`."""
        rowwise, columnwise = (getattr(self, self._NAMES[axis].data) for axis in AXES)
        if rowwise_data and columnwise_data:
            return rowwise, columnwise
        if not (rowwise_data or columnwise_data):
            raise ValueError("get_data_tensors needs rowwise_data or columnwise_data")
        return rowwise if rowwise_data else columnwise

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """Free each direction that is set to False, and make one set to True if it is missing."""
        usages = (ROWWISE, rowwise_usage), (COLUMNWISE, columnwise_usage)
        if not any(self._has(axis) if wanted is None else wanted for axis, wanted in usages):
            raise RuntimeError("update_usage would leave neither direction, and so no data")
        for axis, wanted in usages:
            if wanted and not self._has(axis):
                self._transpose_into(axis)
        for axis, wanted in usages:
            if wanted is not None and not wanted:
                self._drop(axis)

    def _transpose_into(self, axis: int) -> None:
        """A square block is a block in either direction, so only the order of the bytes differs."""
        format, swizzled = self._format(), self._with_gemm_swizzled_scales
        if not self._TRANSPOSES or format.block_lines == 1 or self._with_rht:
            raise RuntimeError(
                f"this {type(self).__name__} has no {DIRECTIONS[axis]} data, and the other "
                "direction has other blocks; quantize the input again"
            )
        self._allocate(format, axis, self._device())
        set_swizzled([self], False)
        source, target = self._view(1 - axis), self._view(axis)
        rows, columns = as_matrix(source.shape)
        codes, scales = source._raw_data.view(rows, source._raw_data.shape[-1]), source._raw_scales
        if format.element.bits == 8:
            target._raw_data.view(columns, rows).copy_(codes.T)
        else:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)[:, :columns]
            codes = torch.nn.functional.pad(codes.T, (0, rows % 2))
            target._raw_data.view(codes[:, ::2].shape).copy_(codes[:, ::2] | codes[:, 1::2] << 4)
        if format.has_byte_scales:  # they are repeated for each line of a block
            side = format.block_lines
            target._raw_scales.copy_(scales[::side].T.repeat_interleave(side, dim=0)[:columns])
        elif not format.is_one_block:
            target._raw_scales.copy_(scales.T)
        set_swizzled([self], swizzled)

    def __repr__(self) -> str:
        values = self._decode(None) if self._axes() else None
        return f"{type(self).__name__}({self._format().name}, data={values})"


def set_swizzled(tensors: Sequence[QuantizedTensorStorage], swizzled: bool) -> None:
    """Give new scales in that layout to the tensors whose format has it. It takes a launch for
    each direction on each device."""
    changed = [
        storage
        for storage in dict.fromkeys(tensor._owner() for tensor in tensors)
        if storage._with_gemm_swizzled_scales != swizzled and storage._format().has_byte_scales
    ]
    batches: dict[Any, list[Any]] = {}
    for storage in changed:
        for axis in storage._axes():
            name, q = storage._NAMES[axis].scales, storage._view(axis)
            batches.setdefault((q.device, q.direction), []).append((storage, name, q._raw_scales))
    for (_, direction), batch in batches.items():
        sources = [scales for *_, scales in batch]
        shapes = [getattr(storage, name).shape for storage, name, _ in batch]
        if swizzled:
            results = list(map(Tensor.view, ops.swizzle_scales(sources, direction), shapes))
        else:  # their padding is zero, and stays so
            results = ops.unswizzle_scales(sources, shapes, direction)
        for (storage, name, _), scales in zip(batch, results, strict=True):
            setattr(storage, name, scales)
    for storage in changed:
        storage._with_gemm_swizzled_scales = swizzled
