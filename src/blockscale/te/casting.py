"""`Quantizer`: allocates Transformer Engine's tensors, and has blockscale's casts fill them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from .. import ops, tensor
from ..checks import check_device, check_flag, check_float_dtype, check_hadamard, check_input
from ..formats import Format
from ..layouts import DIRECTIONS
from ..ops.casts.options import TensorOptions, gather
from ..ops.casts.quantize import cast as run_cast
from ..ops.casts.requests import Request
from ..ops.planning.plans import PLAIN_TYPES
from . import edits
from .places import Place, as_matrix
from .storage import QuantizedTensorStorage
from .tensors import QuantizedTensor
from .views import QuantizedView, StraightThrough

__all__ = ["Quantizer"]

_Self = TypeVar("_Self", bound="Quantizer")
_address = torch.Tensor.data_ptr


#: Stands in a pickle for the process group, which cannot be saved.
LOST_GROUP = "not saved"


class Targets(NamedTuple):
    """What a cast into one of Transformer Engine's tensors writes."""

    #: All that the rest was derived from: the source's shape and dtype, and what `_state` gave.
    source: tuple[torch.Size, torch.dtype]
    state: tuple[Any, ...]
    buffers: list[torch.Tensor]
    #: Of the buffers, whose `data` may be assigned to.
    addresses: list[int]
    request: Request
    #: Whether the cast is of the source's transpose.
    transposes: bool
    #: Whether the source has rank 0, and is cast as a vector.
    is_scalar: bool
    views: list[tensor.QuantizedTensor]
    #: Where a quantizer keeps the maxima, if it does.
    maxima: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the tensor has other buffers."""


class Quantizer:
    """Its attributes may be changed between calls."""

    _TENSOR: ClassVar[type[QuantizedTensor]]
    _STORAGE: ClassVar[type[QuantizedTensorStorage]]

    def __init__(self, *, rowwise: bool, columnwise: bool) -> None:
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise
        self.internal = self.optimize_for_gemm = False
        self._format()

    def _format(self) -> Format:
        """It also refuses the options that blockscale lacks."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """The attributes that its results have."""
        raise NotImplementedError

    def _maxima(self, dst: Any) -> Any:
        return None

    def _options(
        self, x: torch.Tensor, targets: Targets, skip: torch.Tensor | None
    ) -> TensorOptions:
        """For the cast of `x`, after any pass that must come before it."""
        return gather(x, skip=skip)

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        if rowwise is not None:
            self.rowwise_usage = rowwise
        if columnwise is not None:
            self.columnwise_usage = columnwise

    def copy(self: _Self) -> _Self:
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

    def _directions(self) -> list[bool]:
        if not (self.rowwise_usage or self.columnwise_usage):
            raise ValueError("a quantizer needs rowwise or columnwise usage, and has neither")
        return [False] * bool(self.rowwise_usage) + [True] * bool(self.columnwise_usage)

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
        """Zeros in the directions in use, by default on the GPU if there is one."""
        check_float_dtype("dtype", dtype)
        if device is None:
            device = "cuda" if torch.cuda.is_available() and not pin_memory else "cpu"
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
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
        whole, format = self._STORAGE(shape, dtype), self._format()
        vars(whole).update(self._settings(), _quantizer=self.copy())
        whole._with_gemm_swizzled_scales = self._swizzles(format)
        for columnwise in self._directions():
            whole._allocate(format, columnwise, device, pinned)
        return whole if self.internal else self._TENSOR._over(whole, device)

    def quantize(self, tensor: torch.Tensor, *, out: Any = None, dtype: Any = None) -> Any:
        """A new tensor with a straight-through gradient, or `out`. `dtype` has no effect, as in
        Transformer Engine."""
        if out is not None:
            return self.update_quantized(tensor, out)
        if torch.compiler.is_dynamo_compiling():
            return _eagerly(self.quantize, tensor)
        check_source(tensor, "tensor")
        if tensor.requires_grad and torch.is_grad_enabled() and not self.internal:
            return StraightThrough.apply(tensor, self.quantize)
        new = self._allocate(tensor.shape, tensor.dtype, tensor.device)
        return self.update_quantized(tensor, new)

    def __call__(self, tensor: torch.Tensor) -> Any:
        return self.quantize(tensor)

    def update_quantized(
        self, src: torch.Tensor, dst: Any, *, noop_flag: torch.Tensor | None = None
    ) -> Any:
        """Cast `src` into `dst`, which takes this quantizer's directions and layout, unless it
        is a part of a tensor.

        `noop_flag` is one fp32 or int32 element on the device. Unless it is zero, nothing is cast.
        """
        if torch.compiler.is_dynamo_compiling():
            return _eagerly(self.update_quantized, src, dst, noop_flag=noop_flag)
        if type(src) not in PLAIN_TYPES and isinstance(
            src, (QuantizedTensorStorage, QuantizedView)
        ):
            src = src._decode(None)
        if noop_flag is not None:
            check_source(src, "src")
            check_flag("noop_flag", noop_flag, src.device)
        if not isinstance(dst, self._STORAGE):
            raise TypeError(f"dst must be a {self._TENSOR.__name__}, got {type(dst).__name__}")
        if not isinstance(dst, QuantizedView):
            self._update(src, dst, noop_flag)
            return dst
        if dst._is_whole:
            self._update(src, dst._whole, noop_flag)
        else:
            self._update_view(src, dst, noop_flag)
        torch._C._increment_version((dst,))
        return dst

    def _update_view(
        self, src: torch.Tensor, dst: QuantizedView, noop_flag: torch.Tensor | None
    ) -> None:
        _check_fits(src, dst.shape, dst.device)
        whole, place = dst._whole, Place.of(dst)
        if place.is_all_of(whole._shape, whole._dtype):
            self._update(src.detach().reshape(whole._shape), whole, noop_flag)
        else:
            edits.assign(whole, place, src.detach(), self, noop_flag)

    def _update(
        self, src: torch.Tensor, dst: QuantizedTensorStorage, noop_flag: torch.Tensor | None
    ) -> None:
        targets, before, state = dst._targets, None, self._state(dst)
        try:
            if (
                targets is None
                or not isinstance(src, torch.Tensor)
                or targets.source != (src.shape, src.dtype)
                or len(targets.state) != len(state)
                or not all(map(operator.is_, targets.state, state))
                or targets.addresses != [*map(_address, targets.buffers)]
            ):
                if noop_flag is not None:
                    self._check_skippable(dst)
                before = vars(dst).copy()
                targets = self._prepare(src, dst)
            if targets.is_scalar:
                src = src.detach().view(1)
            options = self._options(src, targets, noop_flag)
            x = _transposed(src) if targets.transposes else src
            run_cast(x, targets.request, targets.views, options)
        except Exception:
            if before is not None:  # `_prepare` replaces buffers, and writes into no old one
                vars(dst).clear()
                vars(dst).update(before)
            raise

    def _check_skippable(self, dst: QuantizedTensorStorage) -> None:
        """The host cannot tell whether the cast runs, so `dst` must be right either way."""
        for columnwise in self._directions():
            if not dst._has(columnwise):
                raise ValueError(
                    f"dst has no {'columnwise' if columnwise else 'rowwise'} data, and a skipped "
                    "cast would leave that without values; cast once without noop_flag"
                )
        self._check_settings(dst, "a cast with noop_flag")

    def _check_settings(self, dst: QuantizedTensorStorage, cast: str) -> None:
        """For a cast that may leave old bytes, which must keep their meaning."""
        for name, value in self._settings().items():
            if getattr(dst, name) != value and (self.columnwise_usage or name != "_with_rht"):
                raise ValueError(
                    f"{cast} may leave old bytes, so it cannot change {name} from "
                    f"{getattr(dst, name)!r} to {value!r}; first cast all of the tensor that way"
                )

    @staticmethod
    def _cast_list(xs: Sequence[torch.Tensor], each: Sequence[Targets]) -> None:
        """Into targets with one request, which needs no further options."""
        format, layout, axes, transposed, _ = each[0].request
        if len(each[0].views) == 2:
            pairs = [own.views for own in each]
            ops.quantize_both(list(xs), format, layout=layout, transposed=transposed, out=pairs)
        else:
            sources = [_transposed(x) if each[0].transposes else x for x in xs]
            views = [own.views[0] for own in each]
            ops.quantize(sources, format, direction=DIRECTIONS[axes[0]], layout=layout, out=views)

    def _state(self, dst: Any) -> tuple[Any, ...]:
        """Users may replace any attribute of either object."""
        return *dst._read_state(dst), *vars(self).values()

    def _prepare(self, src: torch.Tensor, dst: Any) -> Targets:
        format = self._format()
        self._conform(src, dst, format)
        maxima = self._maxima(dst)
        views = [dst._view(own, format, src.dtype) for own in self._directions()]
        buffers = [own for own in dst._read_state(dst) if isinstance(own, torch.Tensor)]
        addresses = [*map(_address, buffers)]
        is_pair = len(views) == 2
        axes, transposed = (
            (1, 0) if is_pair else (views[0]._encoding.axis,),
            is_pair and dst._TRANSPOSES,
        )
        request = Request(format.name, views[0].layout, axes, transposed, views[-1].hadamard)
        transposes = dst._TRANSPOSES and not self.rowwise_usage
        source, state = (src.shape, src.dtype), self._state(dst)
        targets = Targets(
            source, state, buffers, addresses, request, transposes, not src.shape, views, maxima
        )
        dst._targets = targets
        return targets

    def _conform(self, src: torch.Tensor, dst: QuantizedTensorStorage, format: Format) -> None:
        """Give `dst` this quantizer's directions and layout."""
        _check_fits(src, dst._shape, dst._device())
        if dst._format().block != format.block and not format.has_byte_scales:
            raise ValueError(f"dst has blocks of {dst._format().block}, and not of {format.block}")
        directions, settings = self._directions(), self._settings()
        if settings.get("_with_rht"):
            check_hadamard(True, src.shape or (1,), axis=0)
        vars(dst).update(settings, _quantizer=self if self is dst._quantizer else self.copy())
        dst._set_swizzled(self._swizzles(format))
        for columnwise in directions:
            if not dst._has(columnwise):
                dst._allocate(format, columnwise, src.device)
        for columnwise in {False, True}.difference(directions):
            dst._drop(columnwise)


def check_source(x: torch.Tensor, name: str) -> None:
    """Transformer Engine casts rank 0 too."""
    check_input(x[None] if isinstance(x, torch.Tensor) and x.dim() == 0 else x, name)


def _check_fits(src: torch.Tensor, shape: torch.Size, device: torch.device) -> None:
    check_source(src, "src")
    check_device("src", src, device)
    if src.shape != shape:
        raise ValueError(f"src must have dst's shape {tuple(shape)}, got {tuple(src.shape)}")


def _transposed(x: torch.Tensor) -> torch.Tensor:
    return x.detach().reshape(as_matrix(x.shape)).T


def _eagerly(function: Any, *arguments: Any, **options: Any) -> Any:
    """Outside a compiled graph, which cannot hold these tensors."""
    return torch.compiler.disable(function)(*arguments, **options)
