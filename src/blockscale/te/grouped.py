"""`GroupedTensor`: flat buffers that hold several tensors, and its members as views of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import check_flag, check_list_like
from ..formats import FLOAT_DTYPES
from .buffers import COLUMNWISE, ROWWISE, BufferNames, QuantizedTensorStorage, checked_sizes
from .casting import Quantizer, check_fits, default_device
from .places import as_matrix
from .sharers import Membership, Sharers

__all__ = ["GroupedTensor"]

_Shape = tuple[int, ...]
#: The attributes that hold each direction.
NAMES = {
    ROWWISE: BufferNames("rowwise_data", "scale_inv", "amax"),
    COLUMNWISE: BufferNames("columnwise_data", "columnwise_scale_inv", "columnwise_amax"),
}
BUFFERS = (*NAMES[ROWWISE], *NAMES[COLUMNWISE], "scale")


def _member_shapes(quantizer: Quantizer, shape: _Shape, axis: int) -> list[_Shape]:
    """Of one member's buffers, in the order of `BufferNames`. Only NVFP4 has the last."""
    storage, format = quantizer._STORAGE, quantizer._format()
    padded, _ = storage._scale_shapes(format, shape, axis)
    maxima = as_matrix(shape)[1 - axis] if format.has_line_scales else 1
    return [storage._data_shape(format, shape, axis), padded] + [
        (maxima,)
    ] * format.has_tensor_scale


class GroupedTensor:
    """Several tensors of one format, whose buffers follow each other in flat vectors.

    Get one from `group_quantize` or from `make_grouped_tensor_with_shapes`. It is a container, and
    no `torch.Tensor`.

    Attributes:
        rowwise_data, scale_inv, columnwise_data, columnwise_scale_inv: the members' buffers, each
            in the padded shape of a single tensor. Without a `quantizer`, the first has the values.
        amax, columnwise_amax, scale: fp32, with an element for each member where the format has
            them.
        logical_shape: of the members as one matrix.
        first_dims, last_dims: the members' sizes on the device, or `None` where all are equal.
    """

    rowwise_data: Any
    scale_inv: Any
    amax: Any
    columnwise_data: Any
    columnwise_scale_inv: Any
    columnwise_amax: Any
    scale: Any

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        num_tensors: int,
        shapes: Sequence[_Shape] | None = None,
        quantizer: Quantizer | None = None,
        data: Tensor | None = None,
        columnwise_data: Tensor | None = None,
        scale_inv: Tensor | None = None,
        columnwise_scale_inv: Tensor | None = None,
        amax: Tensor | None = None,
        columnwise_amax: Tensor | None = None,
        scale: Tensor | None = None,
        first_dims: Tensor | None = None,
        last_dims: Tensor | None = None,
        tensor_offsets: Tensor | None = None,
        with_gemm_swizzled_scales: bool = False,
    ) -> None:
        self.logical_shape, self.fake_dtype, self.num_tensors = tuple(shape), dtype, num_tensors
        self.tensor_shapes = shapes
        # A copy, since it tells how to read the buffers.
        self.quantizer = None if quantizer is None else quantizer.copy()
        self.rowwise_data, self.columnwise_data = data, columnwise_data
        self.scale_inv, self.columnwise_scale_inv = scale_inv, columnwise_scale_inv
        self.amax, self.columnwise_amax, self.scale = amax, columnwise_amax, scale
        self.first_dims, self.last_dims, self._offsets = first_dims, last_dims, tensor_offsets
        self._with_gemm_swizzled_scales = with_gemm_swizzled_scales
        self.quantized_tensors: list[Any] | None = None
        self._sharers = Sharers(self)

    @staticmethod
    def make_grouped_tensor_with_shapes(
        num_tensors: int,
        shapes: Sequence[Sequence[int]],
        quantizer: Quantizer | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> GroupedTensor:
        """Zeros, with a member for each of the matrices in `shapes`. `dtype` defaults to fp32."""
        members = [checked_sizes(shape) for shape in shapes]
        if not members or len(members) != num_tensors or any(len(shape) != 2 for shape in members):
            raise ValueError(f"shapes must be those of {num_tensors} matrices, got {members}")
        device, dtype = default_device(device), dtype or torch.float32
        (heights, widths), elements = zip(*members, strict=True), sum(map(math.prod, members))
        first_dims, last_dims = (
            torch.tensor(sizes, device=device) if len(set(sizes)) > 1 else None
            for sizes in (heights, widths)
        )
        logical = sum(heights), widths[0]
        if last_dims is not None:
            logical = (heights[0], sum(widths)) if first_dims is None else (1, elements)
        new = GroupedTensor(
            logical, dtype, num_tensors=num_tensors, shapes=members, quantizer=quantizer,
            first_dims=first_dims, last_dims=last_dims,
        )  # fmt: skip
        if quantizer is None:
            new.rowwise_data = torch.zeros(elements, dtype=dtype, device=device)
        else:
            new._allocate(quantizer, members, device)
        new.quantized_tensors = new.split_into_quantized_tensors()
        return new

    def _allocate(self, quantizer: Quantizer, members: list[_Shape], device: torch.device) -> None:
        format = quantizer._format()
        if self.fake_dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be that of a cast's input, got {self.fake_dtype}")
        self._with_gemm_swizzled_scales = quantizer._swizzles(format)
        dtypes = (
            torch.uint8,
            torch.uint8 if format.has_byte_scales else torch.float32,
            torch.float32,
        )
        for axis in quantizer._axes():
            each = zip(*(_member_shapes(quantizer, shape, axis) for shape in members), strict=True)
            for name, shapes, dtype in zip(NAMES[axis], each, dtypes, strict=False):
                size = sum(map(math.prod, shapes))
                setattr(self, name, torch.zeros(size, dtype=dtype, device=device))
        if format.is_one_block and len(self._axes()) == 2:
            self.columnwise_scale_inv = self.scale_inv

    def _axes(self) -> list[int]:
        return [axis for axis, names in NAMES.items() if getattr(self, names.data) is not None]

    def has_data(self) -> bool:
        """Whether it has the rowwise direction, or plain values."""
        return self.rowwise_data is not None

    def has_columnwise_data(self) -> bool:
        """Whether it has the columnwise direction."""
        return self.columnwise_data is not None

    def all_same_first_dim(self) -> bool:
        """Whether it has no `first_dims`."""
        return self.first_dims is None

    def all_same_last_dim(self) -> bool:
        """Whether it has no `last_dims`."""
        return self.last_dims is None

    def all_same_shape(self) -> bool:
        """Whether it has neither."""
        return self.all_same_first_dim() and self.all_same_last_dim()

    def varying_both_dims(self) -> bool:
        """Whether it has both."""
        return not (self.all_same_first_dim() or self.all_same_last_dim())

    def get_common_first_dim(self) -> int:
        """The rows of each member."""
        if not self.all_same_first_dim():
            raise RuntimeError("the members differ in their rows, which first_dims has")
        return self.logical_shape[0] // (self.num_tensors if self.last_dims is None else 1)

    def get_common_last_dim(self) -> int:
        """The columns of each member."""
        if not self.all_same_last_dim():
            raise RuntimeError("the members differ in their columns, which last_dims has")
        return self.logical_shape[1]

    def get_dtype(self) -> torch.dtype:
        """That of the tensors that were cast."""
        return self.fake_dtype

    @property
    def tensor_offsets(self) -> Tensor | None:
        """The element at which each member starts, and their end. `None` if all are alike."""
        if self._offsets is not None or self.all_same_shape():
            return self._offsets
        rows: Any = self.get_common_first_dim() if self.first_dims is None else self.first_dims
        columns = self.get_common_last_dim() if self.last_dims is None else self.last_dims
        return torch.nn.functional.pad((rows * columns).cumsum(0), (1, 0))

    def _shapes(self) -> Sequence[_Shape]:
        if self.tensor_shapes is not None:
            return self.tensor_shapes
        first, last, count = self.first_dims, self.last_dims, self.num_tensors
        heights = [self.get_common_first_dim()] * count if first is None else first.tolist()
        widths = [self.get_common_last_dim()] * count if last is None else last.tolist()
        return list(zip(heights, widths, strict=True))

    def _parts(self, name: str, shapes: Sequence[_Shape]) -> list[Tensor]:
        buffer, sizes = getattr(self, name), [*map(math.prod, shapes)]
        if buffer is None or buffer.numel() < sum(sizes):
            raise ValueError(
                f"{name} must have {sum(sizes)} elements for these members, got "
                f"{None if buffer is None else buffer.numel()}"
            )
        return [*map(Tensor.view, buffer.view(-1)[: sum(sizes)].split(sizes), shapes)]

    def split_into_quantized_tensors(self) -> list[Any]:
        """The members, as views of the buffers. It reads sizes that are only on the device."""
        shapes, axes = self._shapes(), self._axes()
        if not axes:
            raise RuntimeError("this GroupedTensor holds no data in either direction")
        if self.quantizer is None:
            return self._parts(NAMES[axes[0]].data, shapes)
        wholes = self._storages(shapes)
        for index, whole in enumerate(wholes):
            Membership(self._sharers, index).enrol(whole)
        return [whole._quantizer._wrapped(whole, whole._device()) for whole in wholes]

    def _storages(self, shapes: Sequence[_Shape]) -> list[QuantizedTensorStorage]:
        axes = self._axes()
        quantizer = self._conforming(axes)
        if self.tensor_shapes is None:
            check_rows(quantizer, [rows for rows, _ in shapes])
        wholes = [quantizer._new_storage(shape, self.fake_dtype) for shape in shapes]
        for axis in axes:
            each = zip(*(_member_shapes(quantizer, shape, axis) for shape in shapes), strict=True)
            for flat, own, of_part in zip(NAMES[axis], wholes[0]._NAMES[axis], each, strict=False):
                for whole, part in zip(wholes, self._parts(flat, of_part), strict=True):
                    setattr(whole, own, part)
        for whole in wholes if quantizer._format().is_one_block else ():
            vars(whole).update(_transpose_invalid=COLUMNWISE not in axes)
        return wholes

    def _replace(self, **attributes: Any) -> None:
        """In its shallow copies too, which would otherwise miss the scales of a later cast."""
        codes = NAMES[self._axes()[0]].data
        for group in self._sharers.groups:
            if getattr(group, codes) is getattr(self, codes):
                vars(group).update(attributes, quantized_tensors=None)

    def _rejoin(self, indexes: Iterable[int]) -> None:
        """Before these members are written. One that views the codes beside buffers of its own,
        as after a swizzle of either side, takes the group's buffers and layout again."""
        buffers = [getattr(self, name) for name in BUFFERS]
        memories = {buffer.untyped_storage() for buffer in buffers if buffer is not None}
        strays = [
            (index, member)
            for index in indexes
            for member in self._sharers.members[index]
            if len({part.untyped_storage() in memories for part in member._present_buffers()}) > 1
        ]
        fresh = self._storages(self._shapes()) if strays else []
        for index, member in strays:
            if member._shape == fresh[index]._shape:
                vars(member).update(vars(fresh[index]))

    def _check_write(
        self,
        member: QuantizedTensorStorage,
        axes: Sequence[int],
        swizzled: bool,
        flags: dict[str, Any],
    ) -> None:
        """A write to shared codes must reach the scales and the other direction too."""

        def shares(axis: int, part: str) -> bool:
            own = getattr(self, getattr(NAMES[axis], part))
            other = getattr(member, getattr(member._NAMES[axis], part))
            return other is not None and other.untyped_storage() is own.untyped_storage()

        held = self._axes()
        if not any(shares(axis, "data") for axis in held):
            return
        if (
            swizzled != self._with_gemm_swizzled_scales
            or any(flags[name] != value for name, value in self._conforming(held)._flags().items())
            or not all(a in axes and shares(a, "data") and shares(a, "scales") for a in held)
        ):
            raise ValueError(
                "a GroupedTensor would misread its member after this write, since they would "
                "differ in format, directions or scales. Split it anew after a swizzle and cast "
                "with its own quantizer, or write to the member's clone()"
            )

    def _conforming(self, axes: Sequence[int]) -> Quantizer:
        """A copy of the quantizer that casts to these directions, in this tensor's layout."""
        assert self.quantizer is not None
        quantizer = self.quantizer.copy()
        quantizer.set_usage(rowwise=ROWWISE in axes, columnwise=COLUMNWISE in axes)
        quantizer.optimize_for_gemm = self._with_gemm_swizzled_scales
        return quantizer

    def quantize(self, tensors: Sequence[Tensor], noop_flag: Tensor | None = None) -> list[Any]:
        """Cast each of `tensors` into its member, and return the members."""
        if self.quantizer is None:
            raise RuntimeError("this GroupedTensor has no quantizer to cast with")
        members = self.split_into_quantized_tensors()
        check_list_like("tensors", tensors, "the GroupedTensor", members)
        for tensor, member in zip(tensors, members, strict=True):  # before any is written
            check_fits(tensor, member._owner()._shape, member._owner()._device())
        if noop_flag is not None:
            check_flag("noop_flag", noop_flag, tensors[0].device)
        self._rejoin(range(self.num_tensors))  # in one split, and not in one for each member
        for tensor, member in zip(tensors, members, strict=True):
            member.quantize_(tensor, noop_flag=noop_flag)
        return members

    def copy(self) -> GroupedTensor:
        """A shallow copy: the buffers are shared."""
        new = object.__new__(type(self))
        vars(new).update(vars(self))
        self._sharers.groups.add(new)
        return new

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sharers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """pickle gives each view a memory of its own, so the members are taken anew."""
        vars(self).update(state, _sharers=Sharers(self))
        if self.quantized_tensors is not None:
            self.quantized_tensors = self.split_into_quantized_tensors()

    def clear(self) -> None:
        """Drop the buffers and the members."""
        self.__setstate__(GroupedTensor((0, 0), self.fake_dtype, num_tensors=0).__getstate__())

    def __repr__(self) -> str:
        format = "plain" if self.quantizer is None else self.quantizer._format().name
        return f"GroupedTensor({format}, {self.num_tensors} members, shape={self.logical_shape})"


def check_rows(quantizer: Quantizer, sizes: Sequence[int]) -> None:
    """For sizes that `group_quantize` takes."""
    format = quantizer._format()
    is_packed_down = quantizer.columnwise_usage and format.has_tensor_scale
    if is_packed_down and any(size % format.block_length for size in sizes):
        raise ValueError(
            f"columnwise NVFP4 needs groups with multiples of 16 rows, got {list(sizes)}"
        )
