"""Memory with guards and a host mirror. It knows no format."""

from collections.abc import Sequence

import torch
from typing_extensions import Self

from ..layouts import span

_GUARD_BYTES = 512  # a multiple of every alignment that a kernel looks for
_GUARD = 0xA5


class Buffer:
    """One allocation on `device`, and its mirror on the host. They differ even on a CPU.

    Both start as `POISON`, which is a NaN in every float type that has one, between guard bytes
    that `check_guards` verifies. `offset` shifts the start off its alignment by so many bytes.
    """

    POISON = 0xFF

    def __init__(self, nbytes: int, device: torch.device | str = "cpu", *, offset: int = 0) -> None:
        if nbytes < 0 or offset < 0:
            raise ValueError(f"nbytes and offset must not be negative, got {nbytes} and {offset}")
        self.nbytes = nbytes
        self._start = _GUARD_BYTES + offset
        self._inside = slice(self._start, self._start + nbytes)
        size = self._start + nbytes + _GUARD_BYTES
        self._host = torch.full((size,), _GUARD, dtype=torch.uint8, device="cpu")
        self._host[self._inside] = self.POISON
        self._device = self._host.to(device, copy=True)

    @property
    def device(self) -> torch.device:
        """Where the allocation is. The mirror is always on the CPU."""
        return self._device.device

    def to_host(self) -> Self:
        """Copy the device's contents to the mirror."""
        self._host[self._inside] = self._device[self._inside]
        return self

    def to_device(self) -> Self:
        """Copy the mirror's contents to the device. Damage to a guard stays to be found."""
        self._device[self._inside] = self._host[self._inside]
        return self

    def device_view(
        self,
        dtype: torch.dtype = torch.uint8,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """The device's bytes as a tensor: by default flat, and with a shape, contiguous."""
        return self._view(self._device, dtype, shape, strides)

    def host_view(
        self,
        dtype: torch.dtype = torch.uint8,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """The mirror's bytes as a tensor, with the arguments of `device_view`."""
        return self._view(self._host, dtype, shape, strides)

    def _view(
        self,
        memory: torch.Tensor,
        dtype: torch.dtype,
        shape: Sequence[int] | None,
        strides: Sequence[int] | None,
    ) -> torch.Tensor:
        if self.nbytes % dtype.itemsize or self._start % dtype.itemsize:
            raise ValueError(
                f"{self.nbytes} bytes at offset {self._start - _GUARD_BYTES} are not whole, "
                f"aligned elements of {dtype}"
            )
        flat = memory[self._inside].view(dtype)
        if shape is None:
            return flat
        if strides is None:
            strides = torch.empty(tuple(shape), device="meta").stride()
        needed = span(shape, strides) * dtype.itemsize
        if needed > self.nbytes:
            raise ValueError(f"this view needs {needed} bytes, and the buffer has {self.nbytes}")
        return flat.as_strided(tuple(shape), tuple(strides))

    def check_guards(self) -> None:
        """Raise `AssertionError` if a byte next to the buffer has changed, on either side."""
        for place, memory in (("device", self._device), ("host", self._host)):
            before = (memory[: self._inside.start] != _GUARD).nonzero()
            after = (memory[self._inside.stop :] != _GUARD).nonzero()
            if len(before) or len(after):
                byte = int(before[-1]) - self._start if len(before) else self.nbytes + int(after[0])
                raise AssertionError(
                    f"{len(before) + len(after)} bytes outside a {place} buffer of {self.nbytes} "
                    f"bytes were written; the nearest is at offset {byte}"
                )
