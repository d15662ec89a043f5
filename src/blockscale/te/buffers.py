"""Buffers in Transformer Engine's names and padded shapes, and blockscale's views of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from .. import ops, tensor
from ..checks import check_dense, checked_shape
from ..formats import Format
from ..layouts import (
    block_axis,
    matrix_shape,
    packed_length,
    round_up,
    scale_extents,
    swizzled_extents,
)
from .places import as_matrix

if TYPE_CHECKING:
    from .quantizer import Quantizer, Targets

__all__ = ["QuantizedTensorStorage"]

_Shape = tuple[int, ...]


def checked_sizes(shape: Sequence[int]) -> _Shape:
    """Transformer Engine's tensors may have rank 0, which blockscale's own may not."""
    return () if isinstance(shape, (tuple, list)) and not shape else checked_shape(shape)


class QuantizedTensorStorage:
    """One or both directions of a cast. Throughout, `columnwise` picks the direction."""

    #: The attributes of each direction's data and scales.
    _NAMES: ClassVar = (
        ("_rowwise_data", "_rowwise_scale_inv"),
        ("_columnwise_data", "_columnwise_scale_inv"),
    )
    #: The constructor's further keywords, which are attributes with an underscore, and defaults.
    _OPTIONS: ClassVar[dict[str, Any]] = {}
    _FURTHER_BUFFERS: ClassVar[tuple[str, ...]] = ()
    #: Whether the columnwise direction is held as the rowwise cast of the transpose.
    _TRANSPOSES: ClassVar[bool] = True

    _read_state: ClassVar[Callable[[Any], tuple[Any, ...]]]

    _with_gemm_swizzled_scales = False
    _with_rht = False
    #: What the last update wrote into.
    _targets: Targets | None = None

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        *,
        quantizer: Quantizer | None = None,
        **fields: Any,
    ) -> None:
        self._shape, self._dtype = torch.Size(checked_sizes(shape)), dtype
        self._quantizer = quantizer
        known = dict.fromkeys(self._buffer_names()) | self._OPTIONS
        if unknown := [name for name in fields if f"_{name}" not in known]:
            raise TypeError(f"{type(self).__name__} takes no {unknown[0]}=")
        for name, default in known.items():
            setattr(self, name, fields.get(name[1:], default))

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._read_state = operator.attrgetter(*cls._buffer_names(), *cls._OPTIONS)

    @classmethod
    def _buffer_names(cls) -> list[str]:
        return [*dict.fromkeys(cls._NAMES[0] + cls._NAMES[1]), *cls._FURTHER_BUFFERS]

    @classmethod
    def _names_of(cls, columnwise: bool) -> tuple[str, ...]:
        """A direction's data, its scales, and its maximum if it has one."""
        return *cls._NAMES[columnwise], *cls._FURTHER_BUFFERS[columnwise : columnwise + 1]

    def _owner(self) -> QuantizedTensorStorage:
        """The storage that has the buffers, which for a tensor is another object."""
        return self

    def _present_buffers(self) -> list[torch.Tensor]:
        return [own for name in self._buffer_names() if (own := getattr(self, name)) is not None]

    def _options(self) -> dict[str, Any]:
        """The constructor's keywords that are no buffers."""
        return {name[1:]: getattr(self, name) for name in (*self._OPTIONS, "_quantizer")}

    def _with(self, change: Callable[[torch.Tensor], torch.Tensor]) -> QuantizedTensorStorage:
        """A storage with each buffer changed."""
        fields = self._options()
        changed: dict[int, torch.Tensor] = {}  # so that shared buffers stay shared
        for name in self._buffer_names():
            if (buffer := getattr(self, name)) is not None:
                if id(buffer) not in changed:
                    changed[id(buffer)] = change(buffer)
                fields[name[1:]] = changed[id(buffer)]
        return type(self)(self._shape, self._dtype, **fields)

    def __copy__(self) -> QuantizedTensorStorage:
        """It shares the buffers, and so must share the flags that say how to read them."""
        new = object.__new__(type(self))
        new.__dict__ = self.__dict__
        return new

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_targets"}

    def _format(self) -> Format:
        """One that decodes these buffers."""
        raise NotImplementedError

    def _has(self, columnwise: bool) -> bool:
        return getattr(self, self._NAMES[columnwise][0]) is not None

    def _directions(self) -> list[bool]:
        return [columnwise for columnwise in (False, True) if self._has(columnwise)]

    def _device(self) -> torch.device:
        for name in self._buffer_names():
            if (buffer := getattr(self, name)) is not None:
                return torch.device(buffer.device)
        raise RuntimeError(f"this {type(self).__name__} holds no data in either direction")

    @classmethod
    def _cast_of(cls, shape: Sequence[int], columnwise: bool) -> tuple[_Shape, Any]:
        """The shape and the direction of blockscale's cast that a direction is."""
        if columnwise and cls._TRANSPOSES:
            return as_matrix(shape)[::-1], "rowwise"
        return tuple(shape) or (1,), "columnwise" if columnwise else "rowwise"

    @classmethod
    def _data_shape(cls, format: Format, shape: Sequence[int], columnwise: bool) -> _Shape:
        if not shape:
            return ()
        if columnwise and cls._TRANSPOSES and format.element.bits == 8:
            return shape[-1], *shape[:-1]
        own, _ = cls._cast_of(shape, columnwise)
        return *own[:-1], packed_length(format.element, own[-1])

    @classmethod
    def _scale_shapes(
        cls, format: Format, shape: Sequence[int], columnwise: bool
    ) -> tuple[_Shape, _Shape]:
        """With and without the padding."""
        if format.is_one_block:
            return (1,), (1, 1)
        own, direction = cls._cast_of(shape, columnwise)
        extents = scale_extents(format, *matrix_shape(own), block_axis(direction))
        if format.has_byte_scales:
            step = 1 if direction == "rowwise" else -1
            return swizzled_extents(*extents)[::step], extents[::step]
        down, across = extents if format.block_lines > 1 else extents[::-1]
        return (down, round_up(across, 4)), (down, across)

    def _allocate(
        self, format: Format, columnwise: bool, device: Any, pinned: bool = False
    ) -> None:
        data_name, scales_name = self._NAMES[columnwise]
        options = {"device": device, "pin_memory": pinned}
        shape = self._data_shape(format, self._shape, columnwise)
        setattr(self, data_name, torch.empty(shape, dtype=torch.uint8, **options))
        if getattr(self, scales_name) is None:
            padded, real = self._scale_shapes(format, self._shape, columnwise)
            dtype = torch.uint8 if format.has_byte_scales else torch.float32
            new = torch.empty if padded == real or format.is_one_block else torch.zeros
            setattr(self, scales_name, new(padded, dtype=dtype, **options))

    def _drop(self, columnwise: bool) -> None:
        for name in set(self._names_of(columnwise)) - set(self._names_of(not columnwise)):
            setattr(self, name, None)
        self._targets = None

    def _view(
        self,
        columnwise: bool,
        format: Format | None = None,
        dtype: torch.dtype | None = None,
        tensor_scale: torch.Tensor | None = None,
    ) -> tensor.QuantizedTensor:
        """A direction as blockscale's tensor, on the same memory."""
        format = format or self._format()
        shape, direction = self._cast_of(self._shape, columnwise)
        padded, real = self._scale_shapes(format, self._shape, columnwise)
        expected = self._data_shape(format, self._shape, columnwise), padded
        data, scales = buffers = [getattr(self, name) for name in self._NAMES[columnwise]]
        for name, buffer, own in zip(self._NAMES[columnwise], buffers, expected, strict=True):
            check_dense(name, buffer)
            if buffer.shape != own and not buffer.numel() == 1 == torch.Size(own).numel():
                raise ValueError(f"{name} must have shape {own}, got {tuple(buffer.shape)}")
        if self._with_gemm_swizzled_scales:
            scales = scales.view(-1)
        elif not format.is_one_block:
            scales = scales[: real[0], : real[1]]
            scales = scales if format.has_byte_scales or format.block_lines > 1 else scales.T
        if format.has_tensor_scale and tensor_scale is None:
            tensor_scale = data.new_empty((), dtype=torch.float32)  # for a cast to write
        return tensor.QuantizedTensor.from_buffers(
            data.view(*shape[:-1], packed_length(format.element, shape[-1])),
            scales,
            format,
            direction=direction,
            layout="swizzled" if self._with_gemm_swizzled_scales else "linear",
            shape=shape,
            dtype=dtype or self._dtype,
            tensor_scale=tensor_scale,
            hadamard=columnwise and self._with_rht,
        )

    def _decodable(self, columnwise: bool) -> tensor.QuantizedTensor:
        return self._view(columnwise)

    def _decode(self, dtype: torch.dtype | None) -> torch.Tensor:
        self._device()
        columnwise = not self._has(False)
        values = ops.dequantize(self._decodable(columnwise), dtype or self._dtype)
        if columnwise and self._TRANSPOSES:
            values = values.T.contiguous()
        return values if values.shape == self._shape else values.view(self._shape)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """From the rowwise direction if there is one, and by default in the nominal dtype."""
        return self._decode(dtype)

    def quantize_(self, tensor: torch.Tensor, *, noop_flag: torch.Tensor | None = None) -> Any:
        """Cast `tensor` into this one, with a copy of the quantizer that last did."""
        return self._get_quantizer().update_quantized(tensor, self, noop_flag=noop_flag)

    def _get_quantizer(self) -> Quantizer:
        if self._quantizer is None:
            raise RuntimeError(f"this {type(self).__name__} has no quantizer to cast with")
        return self._quantizer

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """Free each direction that is set to False, and make one set to True if it is missing."""
        usages = (False, rowwise_usage), (True, columnwise_usage)
        if not any(self._has(own) if wanted is None else wanted for own, wanted in usages):
            raise RuntimeError("update_usage would leave neither direction, and so no data")
        for columnwise, wanted in usages:
            if wanted and not self._has(columnwise):
                self._transpose_into(columnwise)
        for columnwise, wanted in usages:
            if wanted is not None and not wanted:
                self._drop(columnwise)

    def _has_square_blocks(self) -> bool:
        return self._format().block_lines != 1

    def _transpose_into(self, columnwise: bool) -> None:
        """A square block is one in either direction, so only the order of the bytes differs."""
        if not (self._TRANSPOSES and self._has_square_blocks()) or self._with_rht:
            raise RuntimeError(
                f"this {type(self).__name__} has no {'columnwise' if columnwise else 'rowwise'} "
                "data, and the other direction has other blocks; quantize the input again"
            )
        format, swizzled = self._format(), self._with_gemm_swizzled_scales
        self._allocate(format, columnwise, self._device())
        self._set_swizzled(False)
        source, target = self._view(not columnwise), self._view(columnwise)
        (data, scales, *_), (new_data, new_scales, *_) = source._buffers, target._buffers
        rows, columns = matrix_shape(source.shape)
        codes = data.view(rows, data.shape[-1])
        if format.element.bits == 8:
            new_data.view(columns, rows).copy_(codes.T)
        else:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)[:, :columns]
            codes = torch.nn.functional.pad(codes.T, (0, rows % 2))
            new_data.view(codes[:, ::2].shape).copy_(codes[:, ::2] | codes[:, 1::2] << 4)
        if format.has_byte_scales:  # they are repeated for each line of a block
            side = format.block_lines
            new_scales.copy_(scales[::side].T.repeat_interleave(side, dim=0)[:columns])
        elif not format.is_one_block:
            new_scales.copy_(scales.T)
        self._set_swizzled(swizzled)

    def _set_swizzled(self, swizzled: bool) -> None:
        set_swizzled([self], swizzled)

    def __repr__(self) -> str:
        values = self._decode(None) if self._directions() else None
        return f"{type(self).__name__}({self._format().name}, data={values})"


def set_swizzled(tensors: Sequence[QuantizedTensorStorage], swizzled: bool) -> None:
    """Give these tensors new scales in that layout, where they have one: a launch for each
    direction of a device."""
    changed = [
        own
        for own in dict.fromkeys(own._owner() for own in tensors)
        if own._with_gemm_swizzled_scales != swizzled and own._format().has_byte_scales
    ]
    batches: dict[Any, list[Any]] = {}
    for own in changed:
        for columnwise in own._directions():
            name, q = own._NAMES[columnwise][1], own._view(columnwise)
            batches.setdefault((q.device, q.direction), []).append((own, name, q))
    for (_, direction), batch in batches.items():
        sources = [q._buffers[1] for *_, q in batch]
        olds = [getattr(own, name) for own, name, _ in batch]
        if swizzled:
            flats = ops.swizzle_scales(sources, direction)
            news = [flat.view(old.shape) for flat, old in zip(flats, olds, strict=True)]
        else:  # their padding is zero, and stays so
            news = ops.unswizzle_scales(sources, [old.shape for old in olds], direction)
        for (own, name, _), new in zip(batch, news, strict=True):
            setattr(own, name, new)
    for own in changed:
        own._with_gemm_swizzled_scales = swizzled
