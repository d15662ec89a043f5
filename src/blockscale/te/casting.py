"""`Quantizer`: allocates Transformer Engine's tensors, and has blockscale's casts fill them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import ops
from ..checks import check_device, check_flag, check_float_dtype, check_hadamard, check_input
from ..formats import Format
from ..layouts import DIRECTIONS
from ..ops.casts.options import TensorOptions, gather
from ..ops.casts.quantize import cast as run_cast
from ..ops.casts.requests import Request
from ..ops.planning.plans import PLAIN_TYPES
from ..tensor import QuantizedTensor
from .buffers import AXES, COLUMNWISE, ROWWISE, Decodable, QuantizedTensorStorage, set_swizzled
from .dtypes import DType
from .places import as_matrix

_Self = TypeVar("_Self", bound="Quantizer")
_address = Tensor.data_ptr
_is_compiling = torch.compiler.is_dynamo_compiling
#: Stands in a pickle for the process group, which cannot be saved.
LOST_GROUP = "not saved"


class Targets(NamedTuple):
    """What a cast into one of Transformer Engine's tensors writes."""

    #: What the rest was derived from: the source's shape and dtype, and the attributes of the
    #: storage and of the quantizer, any of which a user may replace.
    source: tuple[torch.Size, torch.dtype]
    attributes: tuple[Any, ...]
    buffers: list[Tensor]
    #: Of the buffers, whose `data` may be assigned to.
    addresses: list[int]
    request: Request
    #: Whether the cast is of the source's transpose.
    transposes: bool
    #: Whether the source has rank 0, and is cast as a vector.
    is_scalar: bool
    views: list[QuantizedTensor]
    #: What `Quantizer._amax_buffers` gave.
    amax_buffers: Any


class Quantizer:
    """Casts tensors to one format. Its attributes may be changed between calls.

    Attributes:
        rowwise_usage, columnwise_usage: the directions to cast, as `rowwise` and `columnwise` set.
        optimize_for_gemm: swizzles the scales, if the format has that layout.
        internal: gives storages in place of tensors.
    """

    dtype: DType
    #: The subclass of `te.QuantizedTensor` that it gives, and that class's storage.
    _TENSOR: ClassVar[Any]
    _STORAGE: ClassVar[type[QuantizedTensorStorage]]

    def __init__(self, *, rowwise: bool, columnwise: bool) -> None:
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise
        self.internal = self.optimize_for_gemm = False
        self._format()

    def _format(self) -> Format:
        """Raises for the options that blockscale lacks."""
        raise NotImplementedError

    def _flags(self) -> dict[str, Any]:
        """The attributes that say how to read its results."""
        return {"_fp8_dtype": self.dtype}

    def _amax_buffers(self, dst: Any) -> Any:
        return None

    def _cast_options(self, x: Tensor, targets: Targets, skip: Tensor | None) -> TensorOptions:
        """For the cast of `x`, after any pass that must come before it."""
        return gather(x, skip=skip)

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Choose the directions of later casts. `None` leaves one as it is."""
        if rowwise is not None:
            self.rowwise_usage = rowwise
        if columnwise is not None:
            self.columnwise_usage = columnwise

    def copy(self: _Self) -> _Self:
        """A shallow copy: tensors such as `scale` are shared."""
        new = object.__new__(type(self))
        vars(new).update(vars(self))
        return new

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Quantizer:
        new, group = self.copy(), getattr(self, "amax_reduction_group", None)
        memo[id(group)] = group  # shared, since it cannot be copied
        vars(new).update(deepcopy(vars(self), memo))
        return new

    def __getstate__(self) -> dict[str, Any]:
        if getattr(self, "amax_reduction_group", None) is None:
            return vars(self)
        return vars(self) | {"amax_reduction_group": LOST_GROUP}

    def _axes(self) -> list[int]:
        if not (self.rowwise_usage or self.columnwise_usage):
            raise ValueError("a quantizer needs rowwise or columnwise usage, and has neither")
        return [ROWWISE] * bool(self.rowwise_usage) + [COLUMNWISE] * bool(self.columnwise_usage)

    def _swizzles(self, format: Format) -> bool:
        return bool(self.optimize_for_gemm) and format.has_byte_scales

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> Any:
        """A quantized tensor of zeros, by default on the GPU if there is one.

        `shape` and `dtype` are those of the tensors that will be cast into it.
        """
        check_float_dtype("dtype", dtype)
        device = default_device("cpu" if device is None and pin_memory else device)
        if self.internal and requires_grad:
            raise ValueError("with internal=True the result is no tensor, and has no gradient")
        result = self._allocate(shape, dtype, device, pin_memory)
        # If it is filled in parts, stray values in the rest must not decide a shared scale.
        for buffer in result._owner()._present_buffers():
            buffer.zero_()
        return result.requires_grad_() if requires_grad else result

    def _allocate(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, pinned: bool = False
    ) -> Any:
        whole, format = self._new_storage(shape, dtype), self._format()
        for axis in self._axes():
            whole._allocate(format, axis, device, pinned)
        return self._wrapped(whole, device)

    def _new_storage(self, shape: Sequence[int], dtype: torch.dtype) -> QuantizedTensorStorage:
        """With this quantizer's flags, and no buffers yet."""
        whole = self._STORAGE(shape, dtype)
        vars(whole).update(self._flags(), _quantizer=self.copy())
        whole._with_gemm_swizzled_scales = self._swizzles(self._format())
        return whole

    def _wrapped(self, whole: QuantizedTensorStorage, device: torch.device) -> Any:
        return whole if self.internal else self._TENSOR._viewing(whole, device)

    def quantize(self, tensor: Tensor, *, out: Any = None, dtype: Any = None) -> Any:
        """Cast `tensor` into `out`, or into a new tensor with a straight-through gradient. `dtype`
        has no effect, as in Transformer Engine."""
        if out is not None:
            return self.update_quantized(tensor, out)
        if _is_compiling():  # a graph cannot hold these tensors
            return torch.compiler.disable(self.quantize)(tensor)
        check_source(tensor, "tensor")
        if tensor.requires_grad and torch.is_grad_enabled() and not self.internal:
            return StraightThrough.apply(tensor, self.quantize)
        new = self._allocate(tensor.shape, tensor.dtype, tensor.device)
        return self.update_quantized(tensor, new)

    def __call__(self, tensor: Tensor) -> Any:
        return self.quantize(tensor)

    def update_quantized(self, src: Tensor, dst: Any, *, noop_flag: Tensor | None = None) -> Any:
        """Cast `src` into `dst`, which takes this quantizer's directions and layout, unless it
        is a part of a tensor.

        `noop_flag` is one fp32 or int32 element on the device. Unless it is zero, nothing is cast.
        """
        if _is_compiling():
            return torch.compiler.disable(self.update_quantized)(src, dst, noop_flag=noop_flag)
        if type(src) not in PLAIN_TYPES and isinstance(src, Decodable):
            src = src._decode(None)
        if noop_flag is not None:
            check_source(src, "src")
            check_flag("noop_flag", noop_flag, src.device)
        if not isinstance(dst, self._STORAGE):
            raise TypeError(f"dst must be a {self._TENSOR.__name__}, got {type(dst).__name__}")
        if isinstance(dst, Tensor):  # it may be only a part of its storage
            dst._cast_from(src, self, noop_flag)
        else:
            self._update(src, dst, noop_flag)
        return dst

    def _update(self, src: Tensor, dst: QuantizedTensorStorage, noop_flag: Tensor | None) -> None:
        if dst._membership is not None:
            form = self._axes(), self._swizzles(self._format()), self._flags()
            dst._membership.before_write(dst, *form)
        targets, before, attributes = dst._targets, None, self._attributes(dst)
        try:
            if (
                targets is None
                or not isinstance(src, Tensor)
                or targets.source != (src.shape, src.dtype)
                or len(targets.attributes) != len(attributes)
                or not all(map(operator.is_, targets.attributes, attributes))
                or targets.addresses != [*map(_address, targets.buffers)]
            ):
                if noop_flag is not None:
                    self._check_skippable(dst)
                before = vars(dst).copy()
                targets = self._prepare(src, dst)
            if targets.is_scalar:
                src = src.detach().view(1)
            options = self._cast_options(src, targets, noop_flag)
            x = _transposed(src) if targets.transposes else src
            run_cast(x, targets.request, targets.views, options)
            dst._writes += 1
        except Exception:
            if before is not None:  # `_prepare` replaces buffers, and writes into no old one
                vars(dst).clear()
                vars(dst).update(before)
            raise

    def _check_skippable(self, dst: QuantizedTensorStorage) -> None:
        """The host cannot tell whether the cast runs, so `dst` must be right either way."""
        for axis in self._axes():
            if not dst._has(axis):
                raise ValueError(
                    f"dst has no {DIRECTIONS[axis]} data, and a skipped cast would leave that "
                    "without values; cast once without noop_flag"
                )
        self._check_flags(dst, "a cast with noop_flag")

    def _check_flags(self, dst: QuantizedTensorStorage, cast: str) -> None:
        """For a cast that may leave old bytes, which must keep their meaning."""
        for name, value in self._flags().items():
            if getattr(dst, name) != value and (self.columnwise_usage or name != "_with_rht"):
                raise ValueError(
                    f"{cast} may leave old bytes, so it cannot change {name} from "
                    f"{getattr(dst, name)!r} to {value!r}; first cast all of the tensor that way"
                )

    def _attributes(self, dst: Any) -> tuple[Any, ...]:
        return *dst._buffers_and_flags(dst), *vars(self).values()

    def _prepare(self, src: Tensor, dst: QuantizedTensorStorage) -> Targets:
        """Give `dst` this quantizer's directions and layout, and keep the targets with it."""
        format = self._format()
        check_fits(src, dst._shape, dst._device())
        if dst._format().block != format.block and not format.has_byte_scales:
            raise ValueError(f"dst has blocks of {dst._format().block}, and not of {format.block}")
        if dst._format().has_line_scales != format.has_line_scales:
            raise ValueError(f"dst has the maxima of {dst._format().name}, not of {format.name}")
        axes, flags = self._axes(), self._flags()
        if flags.get("_with_rht"):
            check_hadamard(True, src.shape or (1,), COLUMNWISE)
        vars(dst).update(flags, _quantizer=self if self is dst._quantizer else self.copy())
        set_swizzled([dst], self._swizzles(format))
        for axis in axes:
            if not dst._has(axis):
                dst._allocate(format, axis, src.device)
        for axis in set(AXES).difference(axes):
            dst._drop(axis)

        amax_buffers = self._amax_buffers(dst)
        views = [dst._view(axis, format, src.dtype) for axis in axes]
        buffers, is_pair = dst._present_buffers(), len(views) == 2
        cast_axes = AXES if is_pair else (views[0]._encoding.axis,)
        transposed, hadamard = is_pair and dst._TRANSPOSES, views[-1].hadamard
        dst._targets = targets = Targets(
            source=(src.shape, src.dtype),
            attributes=self._attributes(dst),
            buffers=buffers,
            addresses=[*map(_address, buffers)],
            request=Request(format.name, views[0].layout, cast_axes, transposed, hadamard),
            transposes=dst._TRANSPOSES and not self.rowwise_usage,
            is_scalar=not src.shape,
            views=views,
            amax_buffers=amax_buffers,
        )
        return targets


class StraightThrough(torch.autograd.Function):
    """A cast or a decode, whose gradient is that of its result."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, convert: Callable[[Any], Any]) -> Any:
        return convert(source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def cast_list(xs: Sequence[Tensor], each: Sequence[Targets]) -> None:
    """Into targets with one request, which needs no further options."""
    format, layout, axes, transposed, _ = each[0].request
    if len(axes) == 2:
        pairs = [targets.views for targets in each]
        ops.quantize_both(list(xs), format, layout=layout, transposed=transposed, out=pairs)
    else:
        sources = [_transposed(x) if each[0].transposes else x for x in xs]
        views = [targets.views[0] for targets in each]
        ops.quantize(sources, format, direction=DIRECTIONS[axes[0]], layout=layout, out=views)


def default_device(device: torch.device | str | int | None) -> torch.device:
    """With its index. For `None` it is the GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def check_source(x: Tensor, name: str) -> None:
    """Transformer Engine casts rank 0 too."""
    check_input(x[None] if isinstance(x, Tensor) and x.dim() == 0 else x, name)


def check_fits(src: Tensor, shape: torch.Size, device: torch.device) -> None:
    check_source(src, "src")
    check_device("src", src, device)
    if src.shape != shape:
        raise ValueError(f"src must have dst's shape {tuple(shape)}, got {tuple(src.shape)}")


def _transposed(x: Tensor) -> Tensor:
    return x.detach().reshape(as_matrix(x.shape)).T
