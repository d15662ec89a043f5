"""One launch for a list of tensors, through a table on the device.

A table has a row of int64 for each item of the list: its first program, the address of each of
its tensors, then facts such as sizes. After the rows comes the item of each program, as int32.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from ..caches import Cache
from ..jobs import Kernel
from .launch import Launch, Pointer, bind

#: Weighed in bytes. Each entry counts 64 KiB more, so that there are at most 1024.
cache = Cache(64 << 20)
_ENTRY_WEIGHT = 64 << 10
#: What CUDA graphs have captured. Nothing tells us when a graph is destroyed.
_captured: set["_Table"] = set()


def arguments(items: int) -> dict[str, Any]:
    """What a kernel must be given to call `find`. Its other tensors are numbered from 1."""
    return {"table_ptr": Pointer(0, torch.int64), "items": items}


@triton.jit
def find(
    table_ptr: tl.tensor, items: tl.tensor, FIELDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to the addresses and facts of this program's item, and its number in that item.

    No kernel writes a table, so this may come before `ptx.follow_previous_kernel`.
    """
    program = tl.program_id(0)
    owners_ptr = (table_ptr + items * (1 + FIELDS)).to(tl.pointer_type(tl.int32))
    row_ptr = row(table_ptr, tl.load(owners_ptr + program), FIELDS)
    return row_ptr, program - first_program(row_ptr)


@triton.jit
def row(table_ptr: tl.tensor, item: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    return table_ptr + item.to(tl.int64) * (1 + FIELDS) + 1


@triton.jit
def first_program(row_ptr: tl.tensor) -> tl.tensor:
    return tl.load(row_ptr - 1).to(tl.int32)


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    result = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        result = tl.multiple_of(result, 16)
    return result


class _Table:
    """Sent to the device on the current stream, without waiting for it."""

    __slots__ = ("_arrival", "_source", "address", "aligned", "streams", "tensor")

    def __init__(
        self, rows: NDArray[np.int64], owners: NDArray[np.int32], device: torch.device
    ) -> None:
        size = rows.size + (len(owners) + 1) // 2
        pinned = device.type == "cuda"  # the interpreter's tables stay on the CPU
        self._source = torch.empty(size + 2, dtype=torch.int64, device="cpu", pin_memory=pinned)
        words = self._source.numpy()
        words[: rows.size] = rows.ravel()
        words[rows.size :].view(np.int32)[: len(owners)] = owners
        words[size:] = 1, 0
        self.tensor = self._source.to(device, non_blocking=True)
        self.address = self.tensor.data_ptr()
        self._arrival = words[-1:]
        self.aligned = False
        #: The streams on which it is known to be ready, and safe from the allocator.
        self.streams: set[int] = set()

    def report_arrival(self) -> None:
        """Have the device echo a word. An event would do, but a capture forbids to query one."""
        self._source[-1:].copy_(self.tensor[-2:-1], non_blocking=True)

    def has_arrived(self) -> bool:
        return bool(self._arrival[0])


def bind_list(
    describes: Sequence[Callable[[bool], Launch]],
    roles: Sequence[bool],
    programs: Sequence[int],
    facts: Sequence[Sequence[int]],
    device: torch.device,
) -> Kernel:
    """Launches, on one table, for a list whose item i has `programs[i]` programs and `facts[i]`.

    The kernel's tensors are those of every item in the first role, then those in the next, and
    after them any that a launch takes directly. A role that is `False` has no tensors, and zeros
    for addresses. `describe(True)` may assume that all are aligned.
    """
    counts = np.array(programs, dtype=np.int64)
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    columns = 1 + np.flatnonzero(roles)
    listed = len(columns) * len(counts)
    template = np.column_stack(
        [counts.cumsum() - counts, np.zeros((len(counts), len(roles)), np.int64), np.array(facts)]
    )
    token, pack = object(), struct.Struct(f"{listed}q").pack

    def build(addresses: bytes) -> _Table:
        rows = template.copy()
        located = np.frombuffer(addresses, np.int64).reshape(len(columns), -1)
        rows[:, columns] = located.T
        table = _Table(rows, owners, device)
        table.aligned = not (np.bitwise_or.reduce(located)[counts > 0] & 15).any()
        return table

    def remember(key: tuple[Any, ...], table: _Table) -> _Table:
        return cache.put(key, table, table.tensor.nbytes + _ENTRY_WEIGHT)

    @functools.cache
    def launchers(aligned: bool) -> list[Kernel]:
        def bound(describe: Callable[[bool], Launch]) -> Kernel:
            return bind(lambda direct_aligned: describe(aligned and direct_aligned), device)

        return [bound(describe) for describe in describes]

    def table_on_gpu(key: tuple[Any, ...], addresses: bytes) -> _Table:
        table: _Table | None = cache.get(key)
        if torch._C._cuda_isCurrentStreamCapturing():
            # A table made here is filled by the replay, so no eager call may find it.
            if table is None or not table.has_arrived():
                table = build(addresses)
            _captured.add(table)
            return table
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        if table is not None and stream in table.streams:
            return table
        if table is not None and table.has_arrived():
            table.tensor.record_stream(torch.cuda.current_stream())
        else:
            table = build(addresses)
            table.report_arrival()
            remember(key, table)
        table.streams.add(stream)
        return table

    def kernel(tensors: Sequence[torch.Tensor], addresses: list[int]) -> None:
        packed = pack(*addresses[:listed])
        key = token, packed
        if device.type != "cuda":
            table = cache.get(key) or remember(key, build(packed))
        elif torch._C._cuda_getDevice() == device.index:
            table = table_on_gpu(key, packed)
        else:
            with torch.cuda.device(device):
                table = table_on_gpu(key, packed)
        direct = (table.tensor, *tensors[listed:]), [table.address, *addresses[listed:]]
        for launch in launchers(table.aligned):
            launch(*direct)

    return kernel
