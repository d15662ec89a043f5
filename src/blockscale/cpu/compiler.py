"""Joins vector code to Numba's loops, and keeps what is compiled on disk."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..formats import Format, get_format
from .vector import Value


class Variant(NamedTuple):
    """What vector code is specialised for. It passes through Numba as its `name`, a literal."""

    format: Format
    dtype: torch.dtype
    #: Whether a cast decodes its codes again, and stores the values.
    round_trip: bool = False

    @property
    def name(self) -> str:
        return f"{self.format.name} {str(self.dtype).removeprefix('torch.')} {self.round_trip:d}"

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def result_bytes(self) -> int:
        """Of one element that a cast stores."""
        return self.dtype.itemsize if self.round_trip else 1

    @classmethod
    def from_name(cls, name: str) -> Variant:
        format, dtype, round_trip = name.split()
        return cls(get_format(format), getattr(torch, dtype), round_trip == "1")


def vector_step(build: Callable[..., None]) -> Any:
    """Make `build(variant, *values)` callable from a kernel as `step(variant.name, *arguments)`.

    `build` runs once, at compile time, and the code that it emits is inlined. Each integer
    argument reaches it as a `Value`, also within named tuples.
    """

    def resolve(typing_context: Any, name: Any, *arguments: Any) -> Any:
        if not isinstance(name, types.StringLiteral):
            return None
        variant = Variant.from_name(name.literal_value)
        packed = types.StarArgTuple.from_types(arguments)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            build(variant, *_unpack(builder, packed, values[1]))
            return context.get_dummy_value()

        return types.void(name, packed), generate

    resolve.__name__ = resolve.__qualname__ = build.__name__
    return intrinsic(prefer_literal=True)(resolve)


def _unpack(builder: Any, numba_type: Any, value: Any) -> Any:
    if not isinstance(numba_type, types.BaseTuple):
        return Value(builder, value)
    members = zip(numba_type, cgutils.unpack_tuple(builder, value), strict=True)
    items = [_unpack(builder, *member) for member in members]
    return (
        numba_type.instance_class(*items) if isinstance(numba_type, types.BaseNamedTuple) else items
    )


@functools.cache
def source_hash() -> str:
    """Of all the code that ends up in a kernel. Numba itself watches only the kernel's file."""
    package = Path(__file__).parent
    digest = hashlib.sha256()
    for path in [*sorted(package.glob("*.py")), package.parent / "formats.py"]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def compile_kernel(function: Callable[..., None], *key: object) -> Any:
    """A `nogil` kernel, cached on disk. Each `key` must be called with one signature only."""
    # Numba names cache files after the function. Files of their own also keep two processes
    # that compile different variants at once from taking the same slot of a shared index.
    parts = [function.__name__, *map(str, key), source_hash()]
    function.__qualname__ = "_".join(parts).replace(" ", "_")
    return numba.njit(nogil=True, cache=True, error_model="numpy")(function)
