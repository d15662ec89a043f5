"""What a family of operations gives `bench` to time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..formats import HADAMARD_POINTS, Format
from ..layouts import Direction, Layout, round_up
from ..ops.casts.requests import gemm_layout
from ..ops.planning import backends
from .timing import Call

if TYPE_CHECKING:
    from ..gpu.stream import Chunk

OPTIONS = ("amax_given", "delayed", "hadamard", "stochastic")
#: How often a timed round goes over the rotating inputs.
_LAPS = {"cuda": 8, "cpu": 1}
#: From this size two inputs keep the cache cold, and eight would not fit on every GPU.
_LARGE_ELEMENTS = 1 << 27


class Case(NamedTuple):
    operation: str
    #: Of the data: of each tensor of a list, and of each group.
    shape: tuple[int, int]
    format: Format
    #: `None` is what a GEMM wants of this format.
    layout: Layout | None = None
    dtype: torch.dtype = torch.bfloat16
    #: The length of the list, or the number of groups. `None` is one plain tensor.
    count: int | None = None  # type: ignore[assignment]
    grouped: bool = False
    #: In place of `shape`, the sizes of a list's flat tensors.
    sizes: tuple[int, ...] | None = None
    #: The `OPTIONS`. Of a decode, they describe the cast that made its input.
    amax_given: bool = False
    delayed: bool = False
    hadamard: bool = False
    stochastic: bool = False
    #: How many inputs take turns. `None` is enough to keep the cache cold.
    inputs: int | None = None
    #: What the cast is fused with. `shape` is then that of its values.
    function: str | None = None

    @property
    def scale_layout(self) -> Layout:
        return self.layout or gemm_layout(self.format)

    @property
    def options(self) -> list[str]:
        return [name for name in OPTIONS if getattr(self, name)]

    @property
    def rotation(self) -> int:
        return self.inputs or (2 if self.shape[0] * self.shape[1] >= _LARGE_ELEMENTS else 8)

    @property
    def direction(self) -> Direction:
        """Of an operation with one result."""
        return "columnwise" if "columnwise" in self.operation else "rowwise"

    @property
    def decodes(self) -> bool:
        return self.operation.startswith("dequantize")

    @property
    def bits(self) -> tuple[int, int]:
        """Of an element, as a cast or a decode reads it and as it writes it."""
        value, code = 8 * self.dtype.itemsize, self.format.element.bits
        return (code, value) if self.decodes else (value, code)

    def tiny(self, device: torch.device) -> Case:
        """For host time. A CPU's kernel runs inside the call, so there it has next to no work."""
        on_cpu = (HADAMARD_POINTS if self.hadamard else 1, 32)
        return self._replace(shape=(128, 128) if device.type == "cuda" else on_cpu)


class Rival(NamedTuple):
    calls: list[Call]
    same_bytes: bool | None


class Contest(NamedTuple):
    """The calls of one timed round, for each contender. Our results have been checked."""

    ours: list[Call]
    #: Each input read once and each output written once.
    nbytes: int
    #: Ways to only stream memory, and the bytes that each call moves. They may spoil outputs.
    roofs: list[list[Call]]
    roof_bytes: int
    #: Gives `None` where the peer lacks the operation or the shape.
    peer: Callable[[], Rival | None]
    #: Contests with the same key, unless it is `None`, have the same roof.
    roof_key: Hashable = None
    #: Of a fused cast: torch's operation, and then our cast.
    two_steps: list[Call] | None = None


class HostCalls(NamedTuple):
    """The same operation on tiny tensors."""

    with_out: Call
    allocating: Call
    repeats: int = 500


def rotating(
    workloads: Sequence[Any], device: torch.device, peer: Callable[[], Rival | None], key: Hashable
) -> Contest:
    """Workloads take turns, so that the cache is cold. Each has a `call`, its `nbytes`, its
    `roofs()` and a `check()`, and `peer` has one call for each."""
    laps = _LAPS[device.type]
    workloads[0].check()
    roofs, roof_bytes = zip(*(workload.roofs() for workload in workloads), strict=True)
    return Contest(
        [workload.call for workload in workloads] * laps,
        workloads[0].nbytes,
        [list(calls) * laps for calls in zip(*roofs, strict=True)],
        roof_bytes[0],
        lambda: (rival := peer()) and rival._replace(calls=rival.calls * laps),
        key,
    )


def copy_roofs(nbytes: int, device: torch.device) -> tuple[Call, list[Call], int]:
    """Ways to move `nbytes` in all between two buffers that may stay in the cache: torch's copy,
    and on a GPU our kernels. Then the bytes that a call moves."""
    size = round_up(nbytes // 2, 16)
    pair = [torch.randint(256, (size,), dtype=torch.uint8, device=device) for _ in range(2)]
    kernels: list[Call] = []
    if device.type == "cuda":
        from ..gpu.stream import FROM_CACHE

        kernels, _ = streams(pair, FROM_CACHE)
    return functools.partial(pair[1].copy_, pair[0]), kernels, 2 * size


def memory_roofs(
    x: torch.Tensor, codes: Sequence[torch.Tensor], bits: tuple[int, int], decodes: bool = False
) -> tuple[list[Call], int]:
    """`streams` from `x` to `codes`, or back if it `decodes`. On a CPU, a copy of `x`."""
    if x.device.type != "cuda":
        return [functools.partial(torch.zeros_like(x).copy_, x)], 2 * x.nbytes
    from ..gpu.stream import FROM_MEMORY

    return streams([*codes, x] if decodes else [x, *codes], FROM_MEMORY, bits)


def streams(
    tensors: Sequence[torch.Tensor], chunks: Iterable[Chunk], bits: tuple[int, int] = (8, 8)
) -> tuple[list[Call], int]:
    """For each of `chunks`, a GPU kernel that reads the first of `tensors` and writes the others,
    so many `bits` for each element. Then the bytes that a call moves."""
    from ..gpu.stream import Traffic, plan_streams

    # An odd end would make every access narrow.
    flat = [t.view(-1).view(torch.uint8)[: t.nbytes // 16 * 16] for t in tensors]
    (read, written), device, outputs = bits, tensors[0].device, len(tensors) - 1
    source_bytes, room = flat[0].nbytes, min(out.nbytes for out in flat[1:])
    out_bytes = min(room, source_bytes * written // read // 16 * 16)
    kernels = plan_streams(
        Traffic(read, written, outputs),
        source_bytes,
        out_bytes if written else room,
        chunks,
        device,
        backends.choose(device).arch or 0,
    )
    addresses = [tensor.data_ptr() for tensor in tensors]
    calls: list[Call] = [functools.partial(kernel, flat, addresses) for kernel in kernels]
    return calls, source_bytes + outputs * out_bytes
