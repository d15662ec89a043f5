"""`QuantizedView`: a `torch.Tensor` that is a place in a storage, and torch's operations on it.

No tensor holds buffers, flags or values itself. All aliases and views of a cast point to one
storage and ask it at every use, so none can go stale.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from typing_extensions import Self

from .. import torch_private
from ..torch_private import mark_written, schema_of, tree_leaves, tree_map_only
from . import edits, parts
from .buffers import Decodable, QuantizedTensorStorage
from .casting import Quantizer, StraightThrough, check_fits
from .places import Place

__all__ = ["QuantizedView"]

_aten = torch.ops.aten
#: Views whose schemas do not say so.
_UNMARKED_VIEWS = (
    _aten.unsafe_split.Tensor,
    _aten.unsafe_split_with_sizes.default,
    torch_private.unsafe_view_op,
)


class QuantizedView(Tensor, Decodable):
    """A view of a quantized tensor. torch's operations read its decoded values, and what they
    write is cast again.

    A view that splits blocks has this class itself, and any other is a `QuantizedTensor`.
    """

    __torch_function__ = torch_private.no_torch_function

    #: The tensor class of each storage class.
    _TENSOR_CLASSES: ClassVar[dict[type, type[QuantizedView]]] = {}

    _whole: QuantizedTensorStorage
    #: Whether this view is all of `_whole`, in that shape.
    _is_whole: bool

    @classmethod
    def _viewing(
        cls,
        whole: QuantizedTensorStorage,
        device: Any,
        place: Place | None = None,
        requires_grad: bool = False,
    ) -> Self:
        shape, strides, offset, dtype = place or (whole._shape, None, None, whole._dtype)
        new: Self = torch_private.make_wrapper_subclass(
            cls,
            shape,
            strides,
            offset,
            dtype=dtype,
            device=device,
            requires_grad=requires_grad,
            storage_size=0,  # so that code which wants its address can tell that it has none
        )
        new._whole = whole
        new._is_whole = place is None or (
            shape == whole._shape and place.is_all_of(shape, whole._dtype)
        )
        return new

    def _owner(self) -> QuantizedTensorStorage:
        return self._whole

    def _as_storage(self) -> QuantizedTensorStorage | None:
        """This view's bytes, if it splits no block."""
        return None

    def _decode(self, dtype: torch.dtype | None) -> Tensor:
        if self._is_whole:
            return self._whole._decode(dtype)
        place = Place.of(self)
        if self.dtype != self._whole._dtype:
            values = edits.Decoded(self._whole, [place]).at(place)
        else:
            decoded = edits.Decoded(self._whole, [place], dtype=dtype)
            values = decoded.at(place._replace(dtype=dtype or self.dtype))
        return values.to(dtype or self.dtype, copy=True)  # free of the other rows and of overlaps

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """Decode to `dtype`, by default this tensor's. The gradient passes straight through."""
        if self.requires_grad and torch.is_grad_enabled():
            values: Tensor = StraightThrough.apply(self, lambda q: q._decode(dtype))
            return values
        return self._decode(dtype)

    def _cast_from(self, src: Tensor, quantizer: Quantizer, noop_flag: Tensor | None) -> None:
        whole = self._whole
        if self._is_whole:
            quantizer._update(src, whole, noop_flag)
        else:
            check_fits(src, self.shape, self.device)
            if (place := Place.of(self)).is_all_of(whole._shape, whole._dtype):
                quantizer._update(src.detach().reshape(whole._shape), whole, noop_flag)
            else:
                edits.assign(whole, place, src.detach(), quantizer, noop_flag)
        mark_written((self,))

    def _copy(self, source: Any) -> None:
        source = torch.as_tensor(source, device=self.device)  # it may be a number
        if not self._take_bytes(source):
            values = source._decode(None) if isinstance(source, QuantizedView) else source
            edits.assign(self._whole, Place.of(self), values.expand(self.shape))

    def _take_bytes(self, source: Any) -> bool:
        """Copy the bytes of `source` if that is possible, since a second cast would change them."""
        return False

    def _converted(self, value: Any) -> Any:
        """What stands for `value` as the data of a tensor of this class."""
        raise TypeError(
            f"the data of a QuantizedView cannot become a {type(value).__name__}; "
            "its clone() is a plain tensor"
        )

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        # torch's setter would leave the old storage behind, as under `Module.to`.
        new: Any = value if type(value) is type(self) else self._converted(value)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self._whole, self._is_whole = new._whole, new._is_whole

    def record_stream(self, stream: Any) -> None:
        for buffer in self._whole._present_buffers():
            buffer.record_stream(stream)

    def share_memory_(self) -> QuantizedView:
        for buffer in self._whole._present_buffers():
            buffer.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(buffer.is_shared() for buffer in self._whole._present_buffers())

    def tolist(self) -> Any:
        return self._decode(None).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy, since a write to it could not arrive."""
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def _refuse_memory(self, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError(
            f"a {type(self).__name__} has no values in memory to share or to edit; "
            "dequantize() gives a plain copy"
        )

    __dlpack__ = apply_ = map_ = map2_ = _refuse_memory

    def __format__(self, format_spec: str) -> str:
        return format(self.item() if self.dim() == 0 else str(self), format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        values = self._decode(None) if self._whole._axes() else None
        return f"{type(self).__name__}({self._whole._format().name}, data={values})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As with torch's views, all of the storage is saved, and once for all that share it."""
        return rebuild_view, (type(self), tuple(Place.of(self)), self.requires_grad, vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedView:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of autograd's graph can be deep-copied; detach() it")
        whole = deepcopy(self._whole, memo)
        new = self._viewing(whole, self.device, Place.of(self), self.requires_grad)
        memo[id(self)] = new
        vars(new).update(deepcopy(vars(self), memo))
        new.grad = deepcopy(self.grad, memo)
        return new

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        # With autograd off, composite operations come whole, and many return a view or their input.
        if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in operation.tags:
            raise NotImplementedError(
                f"{operation} cannot change the shape or share the memory of a quantized tensor"
            )
        if not isinstance(first, QuantizedView):
            return _on_values(operation, args, kwargs)
        if operation.is_view or operation in _UNMARKED_VIEWS:
            return _take_views(operation, first, args[1:], kwargs)
        if operation is _aten.copy_.default:
            first._copy(args[1])
            return first
        keeps_dtype = kwargs.get("dtype") in (None, first.dtype)
        is_move = keeps_dtype and operation == torch_private.to_copy_op
        if (is_move or operation is _aten.clone.default) and (source := first._as_storage()):
            options = {name: kwargs[name] for name in ("device", "non_blocking") if name in kwargs}
            copy = source._map_buffers(lambda buffer: buffer.to(**options, copy=True))
            return first._viewing(copy, copy._device())
        return _on_values(operation, args, kwargs)


def rebuild_view(
    kind: Any, place: tuple[Any, ...], requires_grad: bool, state: dict[str, Any]
) -> QuantizedView:
    """Unpickles, with any attributes that a user or `Parameter` added."""
    if not issubclass(kind, QuantizedView):
        raise TypeError(f"a saved tensor must be a QuantizedView, got {kind.__name__}")
    whole = state["_whole"]
    new: QuantizedView = kind._viewing(whole, whole._device(), Place(*place), requires_grad)
    vars(new).update(state)
    return new


def _take_views(operation: Any, base: QuantizedView, args: Any, kwargs: dict[str, Any]) -> Any:
    whole = base._whole

    def wrap(kind: type[QuantizedView], place: Place) -> Any:
        with torch.inference_mode(base.is_inference()):  # a view must be of its base's kind
            return kind._viewing(whole, base.device, place)

    if operation in (_aten.detach.default, _aten.alias.default):
        return wrap(type(base), Place.of(base))
    memory = torch.empty(whole._shape, dtype=whole._dtype, device="meta")
    size = memory.nbytes

    def view_like(model: Tensor) -> Any:
        place = Place.of(model)
        if model.is_neg() or model.is_conj() or model.layout != torch.strided:
            raise NotImplementedError(f"{operation} needs a plain tensor, such as dequantize()'s")
        if not place.is_empty and place.end * model.itemsize > size:
            raise RuntimeError(
                f"{operation} reaches past the end of a {tuple(whole._shape)} tensor"
            )
        is_quantized = parts.stays_quantized(whole, place)
        return wrap(base._TENSOR_CLASSES[type(whole)] if is_quantized else QuantizedView, place)

    models = operation(Place.of(base).select(memory), *args, **kwargs)
    return tree_map_only(Tensor, view_like, models)


def _views_in(arguments: Any) -> list[QuantizedView]:
    return [view for view in tree_leaves(arguments) if isinstance(view, QuantizedView)]


def _written(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[QuantizedView]:
    """The schema tells all but the results of collectives and running statistics."""
    schema = schema_of(operation)
    if operation.namespace == "c10d":
        return _views_in(args[0]) if schema.name.endswith("_") else []
    named = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if named.get("training"):
        names += "running_mean", "running_var"
    return _views_in([named.get(name) for name in names])


def _on_values(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on decoded values, and cast those that it writes back."""
    views, written = _views_in((args, kwargs)), _written(operation, args, kwargs)
    is_collective = bool(written) and operation.namespace == "c10d"
    if is_collective and "recv" in schema_of(operation).name:  # waiting for it could deadlock
        raise NotImplementedError("a quantized tensor cannot receive; copy_ a plain one into it")
    decoded = {
        whole: edits.Decoded(
            whole,
            [Place.of(view) for view in views if view._whole is whole],
            [Place.of(view) for view in written if view._whole is whole],
        )
        for whole in dict.fromkeys(view._whole for view in views)
    }
    plain = {id(view): decoded[view._whole].at(Place.of(view)) for view in views}
    args, kwargs = tree_map_only(QuantizedView, lambda q: plain[id(q)], (args, kwargs))
    result = operation(*args, **kwargs)
    if is_collective:
        _wait(result)
    for view in written:
        if plain[id(view)].shape != view.shape:
            raise RuntimeError(
                f"{operation} gives shape {tuple(plain[id(view)].shape)}, and a quantized tensor "
                f"of shape {tuple(view.shape)} cannot be resized"
            )
    for values in decoded.values():
        values.cast_back()
    owners = {id(plain[id(view)]): view for view in written}
    return tree_map_only(Tensor, lambda t: owners.get(id(t), t), result)


def _wait(result: Any) -> None:
    """For a collective, whose handle comes last. One that ran on the current stream has none."""
    handle = result[-1] if isinstance(result, tuple) else result
    if handle is not None and (work := torch.distributed.Work.unbox(handle)) is not None:
        work.wait()
