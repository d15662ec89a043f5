"""A quantized tensor in guarded buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .. import reference
from ..checks import check_float_dtype, checked_shape
from ..formats import Format, get_format
from ..layouts import Direction, Layout, block_axis, span
from ..tensor import Encoding, QuantizedTensor
from .buffer import Buffer


class TestTensor:
    """Has one `Buffer` for each buffer of its format, poisoned until something fills it.

    `offset` shifts every buffer off its alignment by so many elements.
    """

    __test__ = False  # not a pytest class

    def __init__(
        self,
        shape: Sequence[int],
        format: Format | str,
        *,
        direction: Direction = "rowwise",
        layout: Layout = "linear",
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
        offset: int = 0,
    ) -> None:
        check_float_dtype("dtype", dtype)
        self._encoding = Encoding(get_format(format), direction, layout, dtype)
        self._specs = self._encoding.specs(checked_shape(shape))
        self._buffers = {}
        for name, spec in self._specs.items():
            size = spec.dtype.itemsize
            nbytes = span(spec.shape, spec.strides) * size
            self._buffers[name] = Buffer(nbytes, device, offset=offset * size)
        views = tuple(self.view(name, spec.dtype) for name, spec in self._specs.items())
        #: The device's buffers, to pass to an operation.
        self.quantized = QuantizedTensor(self._encoding, views)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._buffers)

    def buffer(self, name: str) -> Buffer:
        if name not in self._buffers:
            raise ValueError(
                f"{self._encoding.format.name} has no buffer {name!r}; "
                f"it has {', '.join(self._buffers)}"
            )
        return self._buffers[name]

    def view(self, name: str, dtype: torch.dtype, *, host: bool = False) -> torch.Tensor:
        """A buffer in its shape. `dtype` must be its own, or `uint8` for a one-byte buffer."""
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

    def fill_random(self, generator: torch.Generator | None = None) -> TestTensor:
        """Fill both sides with codes and scales that decode to finite values of its dtype."""
        format, direction, layout, dtype = self._encoding
        element = format.element

        data = self.view("data", torch.uint8, host=True)
        data.random_(0, element.max_code + 1, generator=generator)
        data += torch.empty_like(data).random_(0, 2, generator=generator) * element.sign_bit

        shape = Encoding(format, direction, "linear", dtype).specs(data.shape)["scales"].shape
        highest = 127 + math.floor(math.log2(torch.finfo(dtype).max / element.max))
        scales = torch.empty(shape, dtype=torch.uint8, device="cpu")
        scales.random_(
            0 if dtype != torch.float16 else highest - 24, highest + 1, generator=generator
        )
        if layout == "swizzled":
            scales = reference.swizzle(scales, block_axis(direction))
        self.view("scales", torch.uint8, host=True).copy_(scales)
        return self.to_device()

    def to_host(self) -> TestTensor:
        for buffer in self._buffers.values():
            buffer.to_host()
        return self

    def to_device(self) -> TestTensor:
        for buffer in self._buffers.values():
            buffer.to_device()
        return self

    def check_guards(self) -> None:
        for name, buffer in self._buffers.items():
            try:
                buffer.check_guards()
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
