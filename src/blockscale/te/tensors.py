"""The storages as `torch.Tensor`s, with the shape and the dtype of what was cast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..formats import FLOAT_DTYPES
from .storage import QuantizedTensorStorage
from .storages import (
    Float8BlockwiseQTensorStorage,
    Float8TensorStorage,
    MXFP8TensorStorage,
    NVFP4TensorStorage,
)

__all__ = [
    "Float8BlockwiseQTensor",
    "Float8Tensor",
    "MXFP8Tensor",
    "NVFP4Tensor",
    "QuantizedTensor",
]

_aten = torch.ops.aten


class QuantizedTensor(QuantizedTensorStorage, torch.Tensor):
    """torch's operations see its decoded values. One that writes it casts the result again."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        *,
        requires_grad: bool = False,
        device: Any = None,
        **fields: Any,
    ) -> QuantizedTensor:
        if device is None:
            buffers = [value for value in fields.values() if isinstance(value, torch.Tensor)]
            if not buffers:
                raise ValueError(f"a {cls.__name__} needs its data; make_empty allocates one")
            device = buffers[0].device
        return torch.Tensor._make_wrapper_subclass(
            cls, tuple(shape), dtype=dtype, device=device, requires_grad=requires_grad
        )

    def __init__(
        self, *arguments: Any, requires_grad: bool = False, device: Any = None, **fields: Any
    ) -> None:
        super().__init__(*arguments, **fields)

    def _with(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        changed: dict[int, torch.Tensor] = {}  # so that shared buffers stay shared

        def once(buffer: torch.Tensor) -> torch.Tensor:
            if id(buffer) not in changed:
                changed[id(buffer)] = change(buffer)
            return changed[id(buffer)]

        return type(self)(self.shape, self.dtype, **self._fields(once))

    def _overwrite(self, source: Any) -> QuantizedTensor:
        """Keeps the directions and the layout, as aliases share buffers but not flags."""
        source = source.to(self.device)
        if self._can_take_bytes(source):
            alias = source._with(lambda buffer: buffer)
            alias._set_swizzled(self._with_gemm_swizzled_scales)
            for name in self._buffer_names():
                own, theirs = getattr(self, name), getattr(alias, name)
                if own is not None and theirs is not None:
                    own.copy_(theirs)
            return self
        kept = self._get_quantizer()
        quantizer, values = kept.copy(), source.expand(self.shape)
        quantizer.set_usage(rowwise=self._has(False), columnwise=self._has(True))
        quantizer.optimize_for_gemm = self._with_gemm_swizzled_scales
        quantizer.update_quantized(values if values.dtype in FLOAT_DTYPES else values.float(), self)
        self._quantizer = kept
        return self

    def _can_take_bytes(self, source: Any) -> bool:
        """A second cast would change them, and so would loading a state dict."""
        if type(source) is not type(self) or source.shape != self.shape:
            return False
        flags = self._OPTIONS.keys() - {"_with_gemm_swizzled_scales"}
        has_directions = all(map(source._has, self._directions()))
        return has_directions and all(getattr(source, n) == getattr(self, n) for n in flags)

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch's would leave the old buffers behind, as under `Module.to`."""
        new: Any = value
        if type(value) is not type(self):
            quantizer = self._get_quantizer().copy()
            quantizer.internal = False
            new = quantizer(value.detach() if isinstance(value, torch.Tensor) else value)
        torch.Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.__init__(new.shape, new.dtype, **new._fields(lambda buffer: buffer))  # type: ignore[misc]
        self._targets = None

    def record_stream(self, stream: Any) -> None:
        for name in self._buffer_names():
            if (buffer := getattr(self, name)) is not None:
                buffer.record_stream(stream)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The gradient passes straight through."""
        if self.requires_grad and torch.is_grad_enabled():
            values: torch.Tensor = StraightThrough.apply(self, lambda own: own._decode(dtype))  # type: ignore[no-untyped-call]
            return values
        return self._decode(dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        """torch would write into a view, which here is a decoded copy."""
        values = self._decode(None)
        values[index] = value
        self.copy_(values)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return super().__repr__()

    def tolist(self) -> Any:
        return self._decode(None).tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rebuild, (type(self), self.requires_grad, self.__getstate__())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if not isinstance(first, QuantizedTensor):
            return _on_values(operation, args, kwargs)
        if operation.overloadpacket in (_aten.to, _aten.contiguous):  # whole when autograd is off
            return operation.decompose(*args, **kwargs)
        if operation is _aten.clone.default:
            return first._with(torch.clone)
        if operation is _aten._to_copy.default and kwargs.get("dtype") in (None, first.dtype):
            device, eager = kwargs.get("device", first.device), kwargs.get("non_blocking", False)
            return first._with(lambda own: own.to(device, non_blocking=eager, copy=True))
        if not operation.is_view:
            return _on_values(operation, args, kwargs)
        with torch.inference_mode(first.is_inference()):  # a view must be of its base's kind
            if operation in (_aten.detach.default, _aten.alias.default):
                return first._with(lambda buffer: buffer)
            return _on_values(operation, args, kwargs)


def rebuild(kind: Any, requires_grad: bool, state: dict[str, Any]) -> QuantizedTensor:
    """Unpickles, with any attributes that a user or `Parameter` added."""
    if not issubclass(kind, QuantizedTensor):
        raise TypeError(f"a saved tensor must be a QuantizedTensor, got {kind.__name__}")
    fields = {name[1:]: state[name] for name in kind._buffer_names()}
    new: QuantizedTensor = kind(
        state["_shape"], state["_dtype"], requires_grad=requires_grad, **fields
    )
    vars(new).update(state)
    return new


def _on_values(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on decoded values, and cast those that it writes back."""
    decoded: dict[int, torch.Tensor] = {}

    def decode(own: QuantizedTensor) -> torch.Tensor:
        if id(own) not in decoded:
            decoded[id(own)] = own._decode(None)
        return decoded[id(own)]

    parameters = operation._schema.arguments
    named = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    targets = [named.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    written = [own for own in pytree.tree_leaves(targets) if isinstance(own, QuantizedTensor)]
    if written and torch.Tag.inplace_view in operation.tags:
        raise NotImplementedError(f"{operation} cannot change the shape of a quantized tensor")
    if written and operation is _aten.copy_.default:  # rounded once, not through the nominal dtype
        return args[0]._overwrite(args[1])

    plain_args, plain_kwargs = pytree.tree_map_only(QuantizedTensor, decode, (args, kwargs))
    result = operation(*plain_args, **plain_kwargs)
    owners = {id(decoded[id(own)]): own._overwrite(decoded[id(own)]) for own in written}
    return pytree.tree_map_only(torch.Tensor, lambda own: owners.get(id(own), own), result)


class StraightThrough(torch.autograd.Function):
    """A cast or a decode, whose gradient is that of its result."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, convert: Callable[[Any], Any]) -> Any:
        return convert(source)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class MXFP8Tensor(QuantizedTensor, MXFP8TensorStorage):
    pass


class NVFP4Tensor(QuantizedTensor, NVFP4TensorStorage):
    pass


class Float8BlockwiseQTensor(QuantizedTensor, Float8BlockwiseQTensorStorage):
    pass


class Float8Tensor(QuantizedTensor, Float8TensorStorage):
    pass
