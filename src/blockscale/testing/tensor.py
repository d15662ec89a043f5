"""A quantized tensor in guarded buffers."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from typing_extensions import Self

from .. import reference
from ..checks import checked_shape
from ..formats import E4M3, Format, Hadamard, get_format
from ..layouts import BufferSpec, Direction, Layout, block_axis, matrix_shape, span
from ..reference import codec
from ..tensor import Encoding, QuantizedTensor
from .buffer import Buffer

_SCALAR = BufferSpec((), (), torch.float32, torch.float32)
_SECOND = "columnwise_"


class TestTensor:
    """A quantized tensor with a `Buffer` for each part, poisoned until something fills it.

    The parts: "data" and "scales" and, where the format has or takes them, "tensor_scale", "amax"
    and the delayed "scale". With `direction="both"` the names of the second result start with
    "columnwise_", and what both results share is allocated once, under both names. `hadamard`
    then applies to the second result, as in `quantize_both`.

    `offset` shifts every buffer off its alignment by so many elements.
    """

    __test__ = False  # not a pytest class

    def __init__(
        self,
        shape: Sequence[int],
        format: Format | str,
        *,
        direction: Direction | Literal["both"] = "rowwise",
        layout: Layout = "linear",
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
        offset: int = 0,
        hadamard: Hadamard = False,
    ) -> None:
        self._format, self._shape = get_format(format), checked_shape(shape)
        sides: dict[str, tuple[Direction, Hadamard]] = (
            {"": ("rowwise", False), _SECOND: ("columnwise", hadamard)}
            if direction == "both"
            else {"": (direction, hadamard)}
        )
        self._encodings = {
            prefix: Encoding.of(self._shape, format, block_axis(side), layout, dtype, transformed)
            for prefix, (side, transformed) in sides.items()
        }
        takes = {"amax": self._format.takes_amax, "scale": self._format.is_one_block}
        scalars = {name: _SCALAR for name in takes if takes[name]}
        self._specs: dict[str, BufferSpec] = {}
        self._buffers: dict[str, Buffer] = {}
        # One view of each, since torch.compile refuses to write two that alias.
        views: dict[Buffer, torch.Tensor] = {}
        results = []
        for prefix, encoding in self._encodings.items():
            specs = encoding.specs(self._shape)
            for name, spec in (specs | scalars).items():
                size = spec.dtype.itemsize
                of_the_tensor = self._format.is_one_block if name == "scales" else name != "data"
                of_the_tensor &= self._format.takes_amax
                self._specs[prefix + name] = spec
                self._buffers[prefix + name] = (
                    self._buffers[name]
                    if prefix and of_the_tensor and not hadamard
                    else Buffer(span(spec.shape, spec.strides) * size, device, offset=offset * size)
                )
            for name, spec in specs.items():
                views.setdefault(self._buffers[prefix + name], self.view(prefix + name, spec.dtype))
            buffers = tuple(views[self._buffers[prefix + name]] for name in specs)
            results.append(QuantizedTensor(encoding, buffers))
        #: The device's buffers, to pass to an operation. For both directions, a pair.
        self.quantized: Any = tuple(results) if direction == "both" else results[0]

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the buffers."""
        return tuple(self._buffers)

    def buffer(self, name: str) -> Buffer:
        """The buffer of one of `names`."""
        if name not in self._buffers:
            raise ValueError(
                f"{self._format.name} has no buffer {name!r}; it has {', '.join(self._buffers)}"
            )
        return self._buffers[name]

    def view(self, name: str, dtype: torch.dtype, *, host: bool = False) -> torch.Tensor:
        """A buffer in its shape, or its mirror if `host`. One-byte types may go as `uint8`."""
        buffer, spec = self.buffer(name), self._specs[name]
        if dtype not in (spec.dtype, spec.view_dtype):
            raise TypeError(
                f"{name} has dtype {spec.view_dtype}, held as {spec.dtype}; got {dtype}"
            )
        return (buffer.host_view if host else buffer.device_view)(dtype, spec.shape, spec.strides)

    def scalar(self, name: str) -> float:
        """The device's value of a buffer that is a single fp32."""
        buffer, spec = self.buffer(name), self._specs[name]
        if spec.dtype != torch.float32 or buffer.nbytes != 4:
            raise TypeError(
                f"{name} is not a single fp32: it is {spec.view_dtype} of shape {spec.shape}"
            )
        return buffer.device_view(torch.float32).item()

    def fill_random(self, generator: torch.Generator | None = None) -> Self:
        """Fill both sides with codes and scales that decode to finite values of its dtype."""
        for prefix, encoding in self._encodings.items():
            for name, values in _random_buffers(encoding, self._shape, generator).items():
                target = self.view(prefix + name, values.dtype, host=True)
                target.copy_(values.view(target.shape))
        return self.to_device()

    def to_host(self) -> Self:
        """Copy each buffer from the device to its mirror."""
        for buffer in self._buffers.values():
            buffer.to_host()
        return self

    def to_device(self) -> Self:
        """Copy each buffer from its mirror to the device."""
        for buffer in self._buffers.values():
            buffer.to_device()
        return self

    def check_guards(self) -> None:
        """Raise `AssertionError`, with the buffer's name, if a byte next to one has changed."""
        for name, buffer in self._buffers.items():
            try:
                buffer.check_guards()
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None


def _random_buffers(
    encoding: Encoding, shape: Sequence[int], generator: torch.Generator | None
) -> dict[str, torch.Tensor]:
    format, element = encoding.format, encoding.format.element

    def integers(size: Sequence[int], low: int, high: int) -> torch.Tensor:
        empty = torch.empty(size, dtype=torch.uint8, device="cpu")
        return empty.random_(low, high + 1, generator=generator)

    def floats(size: Sequence[int]) -> torch.Tensor:
        empty = torch.empty(size, dtype=torch.float32, device="cpu")
        return empty.uniform_(1e-3, 1e-1, generator=generator)

    size = matrix_shape(shape)
    codes = integers(size, 0, element.max_code) + integers(size, 0, 1) * element.sign_bit
    buffers = {"data": codec.pack(codes, element)}
    scale_shape = encoding._replace(layout="linear").specs(shape)["scales"].shape
    if format.scale_type == "e8m0":
        # The inverse transform adds 16 values.
        largest = torch.finfo(encoding.dtype).max / (16 if encoding.hadamard else 1)
        highest = 127 + math.floor(math.log2(largest / element.max))
        scales = integers(scale_shape, highest - 24 if largest < 2**16 else 0, highest)
    elif format.has_tensor_scale:
        scales = integers(scale_shape, 0, E4M3.max_code)
        buffers["tensor_scale"] = floats(encoding.specs(shape)["tensor_scale"].shape)
        if format.takes_amax:
            buffers["amax"] = buffers["tensor_scale"] * format.tensor_range
    else:
        scales = floats(scale_shape)
        if format.is_one_block:
            buffers |= {"amax": scales * element.max, "scale": 1 / scales}
    if encoding.layout == "swizzled":
        scales = reference.swizzle(scales, encoding.axis)
    return buffers | {"scales": scales}
