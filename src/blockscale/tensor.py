"""`QuantizedTensor`: the buffers of a cast, and what is needed to read them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .checks import (
    check_buffer,
    check_dense,
    check_float_dtype,
    check_hadamard,
    check_no_line_scales,
    check_not_negated,
    check_not_searched,
    checked_grouping,
    checked_shape,
)
from .formats import Format, Hadamard, as_hadamard, check_takes, get_format
from .layouts import (
    DIRECTIONS,
    BufferSpec,
    Direction,
    Grouping,
    Layout,
    block_axis,
    buffer_specs,
    check_layout,
    span,
)
from .torch_private import GetAttrKey, register_pytree_node

_PICKLE_VERSION = 1


class Encoding(NamedTuple):
    """All of a quantized tensor but its buffers. With no shape in it, it suits dynamic ones.

    Pickled layers hold its fields in this order.
    """

    format: Format
    direction: Direction
    layout: Layout
    dtype: torch.dtype
    hadamard: Hadamard = False
    #: The codes at the end of each packed row that stand for no element.
    unused: int = 0
    groups: Grouping | None = None

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        format: Format | str,
        axis: int,
        layout: Layout,
        dtype: torch.dtype,
        hadamard: Hadamard = False,
        groups: Grouping | None = None,
    ) -> Encoding:
        """For a tensor of `shape`. It checks that the rest fit that shape and each other."""
        format = get_format(format)
        check_float_dtype("dtype", dtype)
        check_layout(format, layout)
        if hadamard and groups is not None and axis == 0:
            raise ValueError(
                "hadamard=True needs rowwise blocks when there are groups: down the columns it "
                "needs sizes that are multiples of 16, and the host cannot see them"
            )
        if groups is not None:
            check_no_line_scales(format, "a cast in groups")
        check_hadamard(hadamard, shape, axis)
        if hadamard:
            check_not_searched(format, "hadamard=True")
        unused = 0
        while (shape[-1] + unused) % format.element.group != 0:  # an int, even of a symbolic size
            unused += 1
        return cls(format, DIRECTIONS[axis], layout, dtype, as_hadamard(hadamard), unused, groups)

    @property
    def axis(self) -> int:
        return block_axis(self.direction)

    def specs(self, shape: Sequence[int]) -> dict[str, BufferSpec]:
        return buffer_specs(self.format, shape, self.axis, self.layout, self.groups)

    @property
    def buffer_names(self) -> tuple[str, ...]:
        rest = ("tensor_scale",) if self.format.has_tensor_scale else ()
        return ("data", "scales", *rest, *(() if self.groups is None else ("group_sizes",)))


def _unpacked(shape: torch.Size, format: Format, unused: int = 0) -> torch.Size:
    bits = format.element.bits
    if bits == 8 or not shape:
        return shape
    return torch.Size([*shape[:-1], shape[-1] * 8 // bits - unused])


class QuantizedTensor:
    """Element codes and block scales: an immutable container of mutable buffers.

    Get one from a cast, from `blockscale.empty` or from `from_buffers`. It is a pytree node
    whose leaves are the buffers, with those of one-byte elements as `uint8`.
    """

    __slots__ = ("__weakref__", "_buffers", "_encoding", "_signature")

    def __init__(self, encoding: Encoding, buffers: tuple[torch.Tensor, ...]) -> None:
        # Unchecked, because pytree leaves can be anything. Operations check what they use.
        self._encoding = encoding
        #: In the order of `encoding.buffer_names`, which is also that of a job's tensors.
        self._buffers = buffers
        self._signature: Hashable = None

    @classmethod
    def from_buffers(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: Format | str,
        *,
        direction: Direction = "rowwise",
        layout: Layout = "linear",
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.bfloat16,
        tensor_scale: torch.Tensor | None = None,
        hadamard: Hadamard = False,
        group_sizes: torch.Tensor | None = None,
    ) -> QuantizedTensor:
        """Check existing buffers and wrap them, without a copy.

        They may be `uint8` or of the format's own dtypes. `shape` and `dtype` are those of the
        tensor that was cast; `shape` defaults to that of all the codes in `data`.
        """
        format = get_format(format)
        named = {"data": data, "scales": scales}
        if tensor_scale is not None:
            check_takes(format, "tensor_scale", lambda other: other.has_tensor_scale)
            named["tensor_scale"] = tensor_scale
        elif format.has_tensor_scale:
            raise ValueError(
                f"{format.name} needs tensor_scale, the fp32 value amax / {format.tensor_range:g}"
            )
        for name, tensor in named.items():
            check_dense(name, tensor)
            check_not_negated(name, tensor)
        shape = checked_shape(_unpacked(data.shape, format) if shape is None else shape)
        groups = checked_grouping(group_sizes, data.device, shape)
        if group_sizes is not None:
            named["group_sizes"] = group_sizes
        encoding = Encoding.of(
            shape, format, block_axis(direction), layout, dtype, hadamard, groups
        )
        buffers = []
        for name, spec in encoding.specs(shape).items():
            # An alias, so that resizing the caller's tensor cannot undo these checks.
            buffer = named[name].detach()
            if spec.dtype == torch.float32 and buffer.numel() == math.prod(spec.shape) == 1:
                buffer = buffer.view(spec.shape)
            if buffer.dtype == spec.view_dtype:
                buffer = buffer.view(spec.dtype)
            check_buffer(name, buffer, spec, data.device)
            buffers.append(buffer)
        return cls(encoding, tuple(buffers))

    @property
    def _raw_data(self) -> torch.Tensor:
        """`data` as it is held, which takes no view."""
        return self._buffers[0]

    @property
    def _raw_scales(self) -> torch.Tensor:
        return self._buffers[1]

    def _with_scales(self, scales: torch.Tensor, encoding: Encoding) -> QuantizedTensor:
        data, _, *rest = self._buffers
        return QuantizedTensor(encoding, (data, scales, *rest))

    @property
    def data(self) -> torch.Tensor:
        """The element codes, as a view in torch's dtype for them."""
        return self._raw_data.view(self._encoding.format.element.dtype)

    @property
    def scales(self) -> torch.Tensor:
        """The block scales, as a view in torch's dtype for them. They multiply on decode."""
        return self._raw_scales.view(self._encoding.format.scale_dtype)

    @property
    def tensor_scale(self) -> torch.Tensor | None:
        """The fp32 scale of the whole tensor, or of each group or line. Only NVFP4 has one."""
        return self._buffers[2] if self._encoding.format.has_tensor_scale else None

    @property
    def hadamard(self) -> Hadamard:
        """Whether the blocks were transformed before the cast."""
        return self._encoding.hadamard

    @property
    def group_sizes(self) -> torch.Tensor | None:
        """The rows of each group, or `None` for a tensor that was cast as a whole."""
        return None if self._encoding.groups is None else self._buffers[-1]

    @property
    def format(self) -> Format:
        return self._encoding.format

    @property
    def direction(self) -> Direction:
        return self._encoding.direction

    @property
    def layout(self) -> Layout:
        return self._encoding.layout

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor that was cast."""
        return _unpacked(self._raw_data.shape, self._encoding.format, self._encoding.unused)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the tensor that was cast."""
        return self._encoding.dtype

    @property
    def device(self) -> torch.device:
        return self._raw_data.device

    @property
    def nbytes(self) -> int:
        """The size of all buffers, swizzle padding included."""
        return sum(buffer.numel() * buffer.element_size() for buffer in self._buffers)

    def to(
        self, device: torch.device | str | int, *, non_blocking: bool = False
    ) -> QuantizedTensor:
        """The same bytes on `device`. If it is already there, the result is this tensor."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"to() takes a device, got {device!r}; dequantize() gives other dtypes")

        def move(buffer: torch.Tensor) -> torch.Tensor:
            return buffer.to(device=device, non_blocking=non_blocking)

        data, scales, *rest = self._buffers
        moved = move(data)
        if moved is data:
            return self
        if self.format.has_byte_scales:
            return QuantizedTensor(self._encoding, (moved, move(scales), *map(move, rest)))
        # A copy would close the gaps that cuBLAS wants, so they travel too. They are laid out
        # first, since the host must not read what a non-blocking copy has yet to bring.
        shape, strides, *_ = self._encoding.specs(self.shape)["scales"]
        flat = scales.new_empty(span(shape, strides))
        flat.as_strided(shape, strides).copy_(scales)
        scales = move(flat).as_strided(shape, strides)
        return QuantizedTensor(self._encoding, (moved, scales, *map(move, rest)))

    def _check(self, name: str) -> None:
        """Raise unless the buffers fit each other. A `tree_map` may have replaced them."""
        check_dense(f"{name}.data", self._raw_data)
        specs = self._encoding.specs(checked_shape(self.shape))
        for (part, spec), buffer in zip(specs.items(), self._buffers, strict=True):
            check_buffer(f"{name}.{part}", buffer, spec, self.device)

    def _check_whole(self, name: str, advice: str) -> None:
        """`_check`, for what cannot take groups."""
        self._check(name)
        if self._encoding.groups is not None:
            raise ValueError(f"{name} was cast in groups; {advice}")

    def _named(self, name: str) -> dict[str, torch.Tensor]:
        """The buffers, as an error names them."""
        return {f"{name}.{part}": buffer for part, buffer in self._parts().items()}

    def _parts(self) -> dict[str, torch.Tensor]:
        return dict(zip(self._encoding.buffer_names, self._buffers, strict=True))

    def _read_signature(self) -> Hashable:
        """Everything that a plan may assume of this tensor. Kept, as it cannot change."""
        key: list[Hashable] = [self.format.name, *self._encoding[1:]]
        for buffer in self._buffers:
            key += buffer.shape, buffer.stride(), buffer.dtype, buffer.device, buffer.is_neg()
        self._signature = frozenset([tuple(key)])  # unlike a tuple, it keeps its hash
        return self._signature

    def __copy__(self) -> QuantizedTensor:
        """Itself, since it is immutable and a copy would share the buffers."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that `torch.load(weights_only=True)` needs just this class.
        return {
            "version": _PICKLE_VERSION,
            "format": self.format.name,
            "direction": self.direction,
            "layout": self.layout,
            "shape": tuple(self.shape),
            "dtype": self.dtype,
            "hadamard": self.hadamard,
            **self._parts(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        version = fields.pop("version")
        if version != _PICKLE_VERSION:
            raise ValueError(
                f"this QuantizedTensor was saved in version {version} of the format and this "
                f"blockscale reads version {_PICKLE_VERSION}; upgrade blockscale"
            )
        loaded = QuantizedTensor.from_buffers(**fields)
        self._encoding, self._buffers, self._signature = loaded._encoding, loaded._buffers, None

    def __repr__(self) -> str:
        fields = f"{self.format.name}, {self.direction}, {self.layout}, dtype={self.dtype}"
        if self.hadamard:
            fields += ", unsigned hadamard" if self.hadamard == "unsigned" else ", hadamard"
        if self._encoding.groups is not None:
            fields += f", groups={self._encoding.groups[0]}"
        if isinstance(self._raw_data, torch.Tensor):
            fields += f", shape={tuple(self.shape)}, device={self.device}"
        return f"QuantizedTensor({fields})"


def _flatten(q: QuantizedTensor) -> tuple[list[Any], Encoding]:
    return list(q._buffers), q._encoding


def _flatten_with_keys(q: QuantizedTensor) -> tuple[list[tuple[Any, Any]], Encoding]:
    return [(GetAttrKey(name), leaf) for name, leaf in q._parts().items()], q._encoding


def _unflatten(leaves: Iterable[Any], encoding: Encoding) -> QuantizedTensor:
    return QuantizedTensor(encoding, tuple(leaves))


def _to_json(encoding: Encoding) -> dict[str, Any]:
    """For `torch.export.save`, which stores the structure of a program's results."""
    values: dict[str, Any] = {
        "format": encoding.format.name,
        "dtype": str(encoding.dtype).removeprefix("torch."),
    }
    if encoding.groups is not None:
        values["groups"] = encoding.groups[0], str(encoding.groups[1]).removeprefix("torch.")
    return encoding._asdict() | values


def _from_json(fields: dict[str, Any]) -> Encoding:
    values = {"format": get_format(fields["format"]), "dtype": getattr(torch, fields["dtype"])}
    if groups := fields.get("groups"):
        values["groups"] = groups[0], getattr(torch, groups[1])
    return Encoding(**fields | values)


register_pytree_node(
    QuantizedTensor,
    _flatten,
    _unflatten,
    serialized_type_name="blockscale.QuantizedTensor",
    to_dumpable_context=_to_json,
    from_dumpable_context=_from_json,
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([QuantizedTensor])
