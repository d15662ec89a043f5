"""What a family of operations gives `bench` to time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ...formats import Format
from ...layouts import Layout
from ...ops import backends
from .timing import Call

if TYPE_CHECKING:
    from ...gpu.stream import Chunk


class Case(NamedTuple):
    operation: str
    #: Of the data: of each tensor of a list, and of each group.
    shape: tuple[int, int]
    format: Format
    layout: Layout = "swizzled"
    dtype: torch.dtype = torch.bfloat16
    #: The length of the list, or the number of groups. `None` is one plain tensor.
    count: int | None = None  # type: ignore[assignment]
    grouped: bool = False
    #: In place of `shape`, the sizes of a list's flat tensors.
    sizes: tuple[int, ...] | None = None


class Rival(NamedTuple):
    calls: list[Call]
    same_bytes: bool | None


class Contest(NamedTuple):
    """The calls of one timed round, for each contender. Ours have been checked."""

    ours: list[Call]
    #: Each input read once and each output written once.
    nbytes: int
    #: Ways to only stream memory, and the bytes that each call moves. They may spoil outputs.
    roofs: list[list[Call]]
    roof_bytes: int
    #: Gives `None` where the peer lacks the operation or the shape.
    peer: Callable[[], Rival | None]


class HostCalls(NamedTuple):
    """The same operation on tiny tensors."""

    with_out: Call
    allocating: Call
    repeats: int = 500


def streams(tensors: Sequence[torch.Tensor], size: int, chunks: Iterable[Chunk]) -> list[Call]:
    """For each of `chunks`, a GPU kernel that copies the first of `tensors` into the others."""
    from ...gpu.stream import plan_streams

    device, dtypes = tensors[0].device, tuple(tensor.dtype for tensor in tensors)
    kernels = plan_streams(dtypes, size, chunks, device, backends.choose(device).arch or 0)
    addresses = [tensor.data_ptr() for tensor in tensors]
    return [functools.partial(kernel, tensors, addresses) for kernel in kernels]
