"""The storages as `torch.Tensor`s, with the shape and the dtype of what was cast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from typing_extensions import Unpack

from ..layouts import DIRECTIONS
from . import parts, storages
from .buffers import COLUMNWISE, ROWWISE, Fields, QuantizedTensorStorage
from .places import Place
from .views import QuantizedView

__all__ = [
    "Float8BlockwiseQTensor",
    "Float8Tensor",
    "MXFP8Tensor",
    "NVFP4Tensor",
    "QuantizedTensor",
]


def _shared_flag(name: str) -> property:
    return property(
        lambda self: getattr(self._whole, name),
        lambda self, value: setattr(self._whole, name, value),
    )


def _shared_buffer(name: str) -> property:
    def read(self: QuantizedTensor) -> Any:
        buffer = getattr(self._whole, name)
        if self._is_whole:
            return buffer
        part = parts.buffer_of(self._whole, Place.of(self), name)
        if part is None or part.untyped_storage() is buffer.untyped_storage():
            return part
        with torch.inference_mode():  # torch then refuses a write, which this copy would lose
            return part.clone()

    def replace(self: QuantizedTensor, buffer: torch.Tensor | None) -> None:
        if not self._is_whole:
            raise RuntimeError(f"a view cannot have its own {name}; replace that of its base")
        setattr(self._whole, name, buffer)

    return property(read, replace)


class QuantizedTensor(QuantizedView, QuantizedTensorStorage):
    """A storage as a `torch.Tensor`, or a view of one that splits no block.

    It has the attributes of its class's storage, and takes the same arguments. `device` defaults
    to that of the buffers.
    """

    _STORAGE: ClassVar[type[QuantizedTensorStorage]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._TENSOR_CLASSES.setdefault(cls._STORAGE, cls)
        for name in cls._BUFFERS:
            setattr(cls, name, _shared_buffer(name))
        for name in cls._flag_names() - vars(cls).keys():
            setattr(cls, name, _shared_flag(name))

    @classmethod
    def _flag_names(cls) -> set[str]:
        return {*cls._FLAGS, "_with_gemm_swizzled_scales", "_quantizer"}

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        *,
        requires_grad: bool = False,
        device: Any = None,
        **fields: Unpack[Fields],
    ) -> QuantizedTensor:
        if device is None:
            buffers = [value for value in fields.values() if isinstance(value, torch.Tensor)]
            if not buffers:
                raise ValueError(f"a {cls.__name__} needs its data; make_empty allocates one")
            device = buffers[0].device
        whole = cls._STORAGE(shape, dtype, **fields)
        return cls._viewing(whole, device, requires_grad=requires_grad)

    def __init__(self, *arguments: Any, **fields: Any) -> None:
        """`__new__` has passed them to the storage."""

    def __copy__(self) -> QuantizedTensor:
        new = self._viewing(self._whole, self.device, Place.of(self), self.requires_grad)
        vars(new).update(vars(self))
        return new

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """Free or make directions, for this tensor and for all that share its storage."""
        for axis, wanted in (ROWWISE, rowwise_usage), (COLUMNWISE, columnwise_usage):
            if wanted and not parts.keeps_blocks(self._whole, Place.of(self), axis):
                direction = DIRECTIONS[axis]
                raise RuntimeError(f"this view cannot have {direction} data; its clone() can")
        self._whole.update_usage(rowwise_usage, columnwise_usage)

    def _as_storage(self) -> QuantizedTensorStorage | None:
        if self._is_whole:
            return self._whole
        place = Place.of(self)  # the storage may have got other directions since it was taken
        return parts.take(self._whole, place) if parts.stays_quantized(self._whole, place) else None

    def _take_bytes(self, source: Any) -> bool:
        whole, place = self._whole, Place.of(self)
        if not isinstance(source, QuantizedTensor) or source.shape != self.shape:
            return False
        has_outer_scale = whole._format().takes_amax or whole._format().has_line_scales
        if has_outer_scale and not place.is_all_of(whole._shape, whole._dtype):
            return False  # the source's scale would have to serve the rest too
        other = source._as_storage()
        if type(other) is not type(whole) or other is None:
            return False
        flags = whole._FLAGS.keys() - {"_with_gemm_swizzled_scales", "_transpose_invalid"}
        if any(getattr(other, name) != getattr(whole, name) for name in flags) or not all(
            other._has(axis) and parts.keeps_blocks(whole, place, axis) for axis in whole._axes()
        ):
            return False
        may_overlap = source._whole is whole
        parts.put(whole, place, other._map_buffers(torch.clone) if may_overlap else other)
        return True

    def _converted(self, value: Any) -> Any:
        quantizer = self._get_quantizer().copy()
        quantizer.internal = False
        return quantizer(value.detach() if isinstance(value, torch.Tensor) else value)


def rebuild(kind: Any, requires_grad: bool, state: dict[str, Any]) -> QuantizedTensor:
    """Opens the pickles of release 0.1.0, where a tensor held its storage's attributes itself."""
    if not issubclass(kind, QuantizedTensor):
        raise TypeError(f"a saved tensor must be a QuantizedTensor, got {kind.__name__}")
    attributes = dict(state)
    whole = kind._STORAGE(attributes.pop("_shape"), attributes.pop("_dtype"))
    for name in attributes.keys() & {*kind._BUFFERS, *kind._flag_names()}:
        setattr(whole, name, attributes.pop(name))
    new: QuantizedTensor = kind._viewing(whole, whole._device(), requires_grad=requires_grad)
    vars(new).update(attributes)
    return new


class MXFP8Tensor(QuantizedTensor, storages.MXFP8TensorStorage):
    """The result of an `MXFP8Quantizer`."""

    _STORAGE = storages.MXFP8TensorStorage


class NVFP4Tensor(QuantizedTensor, storages.NVFP4TensorStorage):
    """The result of an `NVFP4Quantizer`."""

    _STORAGE = storages.NVFP4TensorStorage


class Float8BlockwiseQTensor(QuantizedTensor, storages.Float8BlockwiseQTensorStorage):
    """The result of a `Float8BlockQuantizer`."""

    _STORAGE = storages.Float8BlockwiseQTensorStorage


class Float8Tensor(QuantizedTensor, storages.Float8TensorStorage):
    """The result of a `Float8Quantizer` or a `Float8CurrentScalingQuantizer`."""

    _STORAGE = storages.Float8TensorStorage

    @property
    def _transpose_invalid(self) -> bool:
        """A view that is no box of the matrix has no transpose, even if its base has."""
        has_transpose = self._whole._has(COLUMNWISE)
        return not (has_transpose and parts.keeps_blocks(self._whole, Place.of(self), COLUMNWISE))

    @_transpose_invalid.setter
    def _transpose_invalid(self, value: bool) -> None:
        vars(self._whole).update(_transpose_invalid=value)
