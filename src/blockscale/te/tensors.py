"""The storages as `torch.Tensor`s, with the shape and the dtype of what was cast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..formats import FLOAT_DTYPES
from .storage import (
    Float8BlockwiseQTensorStorage,
    Float8TensorStorage,
    MXFP8TensorStorage,
    NVFP4TensorStorage,
    QuantizedTensorStorage,
)

__all__ = [
    "Float8BlockwiseQTensor",
    "Float8Tensor",
    "MXFP8Tensor",
    "NVFP4Tensor",
    "QuantizedTensor",
]

_aten = torch.ops.aten


class QuantizedTensor(QuantizedTensorStorage, torch.Tensor):  # type: ignore[misc]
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

    def _with(self, change: Callable[[torch.Tensor], torch.Tensor], device: Any = None) -> Any:
        changed: dict[int, torch.Tensor] = {}  # so that shared buffers stay shared

        def once(buffer: torch.Tensor) -> torch.Tensor:
            if id(buffer) not in changed:
                changed[id(buffer)] = change(buffer)
            return changed[id(buffer)]

        return type(self)(self.shape, self.dtype, device=device, **self._fields(once))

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

    def tolist(self) -> Any:
        return self._decode(None).tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        fields = self._fields(lambda buffer: buffer) | {"requires_grad": self.requires_grad}
        return _rebuild, (type(self), tuple(self.shape), self.dtype, fields)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, QuantizedTensor):
            if operation in (_aten.detach.default, _aten.alias.default):
                return first._with(lambda buffer: buffer)
            if operation is _aten.clone.default:
                return first._with(torch.clone)
            if operation is _aten._to_copy.default and kwargs.get("dtype") in (None, first.dtype):
                device, eager = (
                    kwargs.get("device", first.device),
                    kwargs.get("non_blocking", False),
                )
                return first._with(lambda own: own.to(device, non_blocking=eager, copy=True))
        return _on_values(operation, args, kwargs)


def _rebuild(kind: Any, shape: Any, dtype: torch.dtype, fields: dict[str, Any]) -> Any:
    return kind(shape, dtype, **fields)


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
        source = args[1].to(args[0].device).expand(args[0].shape)
        return args[0].quantize_(source if source.dtype in FLOAT_DTYPES else source.float())

    plain_args, plain_kwargs = pytree.tree_map_only(QuantizedTensor, decode, (args, kwargs))
    result = operation(*plain_args, **plain_kwargs)
    owners = {id(decoded[id(own)]): own.quantize_(decoded[id(own)]) for own in written}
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
