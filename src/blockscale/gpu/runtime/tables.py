"""One launch for a list of tensors, through a table on the device.

A table has a row of int64 for each item of the list: its first program, the address of each of
its tensors, then constants such as sizes. A separate vector gives each program's item, its
owner. That vector is long, and stays the same when the tensors move.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from ...caches import Cache
from ...jobs import Addresses, Kernel
from ...torch_private import cuda_graph_stream, current_device, current_raw_stream, is_capturing
from .launch import Launch, Pointer, bind

#: Weighed in bytes. Each entry counts 64 KiB more, so that there are at most 1024.
cache = Cache(64 << 20)
_ENTRY_WEIGHT = 64 << 10
#: What the replays of CUDA graphs read: cached tables, and the pinned sources of captured uploads.
#: Nothing tells when a graph is destroyed, so these live until exit, outside any graph's pool.
_captured: set[torch.Tensor] = set()
_serials = itertools.count(1)
_ECHO_SLOTS = 4096
#: The number, among a launch's tensors, of the first one that is neither the table nor the owners.
FIRST_DIRECT = 2
#: What a kernel must be given to call `find`.
ARGUMENTS: dict[str, Any] = {
    "table_ptr": Pointer(0, torch.int64),
    "owners_ptr": Pointer(1, torch.int32),
}


@triton.jit
def find(
    table_ptr: tl.tensor, owners_ptr: tl.tensor, FIELDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to the addresses and constants of this program's item, and its number there.

    No kernel writes a table, so this may come before `ptx.follow_previous_kernel`.
    """
    program = tl.program_id(0)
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


@functools.cache
def _echoes() -> tuple[torch.Tensor, NDArray[np.int64]]:
    """Pinned words that all uploads share: a new pinned allocation can take a millisecond."""
    with torch.inference_mode(False):
        words = torch.zeros(_ECHO_SLOTS, dtype=torch.int64, device="cpu", pin_memory=True)
    return words, words.numpy()


class _Upload:
    """An array, sent to the device on the current stream without waiting for it."""

    __slots__ = ("_serial", "address", "aligned", "source", "streams", "tensor")

    def __init__(self, array: NDArray[Any], aligned: bool, device: torch.device) -> None:
        pinned = device.type == "cuda"  # the interpreter's tables stay on the CPU
        size = (array.nbytes + 7) // 8 + 1
        self.source = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        words = self.source.numpy()
        words.view(array.dtype)[: array.size] = array.ravel()
        words[-1] = self._serial = next(_serials)
        self.tensor = self.source.to(device, non_blocking=True)
        self.address, self.aligned = self.tensor.data_ptr(), aligned
        #: The streams on which it is known to be ready, and safe from the allocator.
        self.streams: set[int] = set()

    def report_arrival(self) -> None:
        """Have the device echo a word. An event would do, but a capture forbids to query one."""
        _echoes()[0][self._serial % _ECHO_SLOTS].copy_(self.tensor[-1], non_blocking=True)
        del self.source  # torch hands it out again once the copy is done

    def has_arrived(self) -> bool:
        """False again once a later upload has taken the slot, which costs only a new upload."""
        return bool(_echoes()[1][self._serial % _ECHO_SLOTS] == self._serial)


def _remember(key: Hashable, upload: _Upload) -> _Upload:
    return cache.put(key, upload, upload.tensor.nbytes + _ENTRY_WEIGHT)


def _resident(key: Any, build: Callable[[Any], _Upload], device: torch.device) -> _Upload:
    """The upload for `key`, safe to read on the current stream of `device`, which is current."""
    upload: _Upload | None = cache.get(key)
    if device.type != "cuda":
        return upload or _remember(key, build(key))
    if is_capturing():
        if upload is not None and upload.has_arrived():
            _captured.add(upload.tensor)
            return upload
        # Each replay fills this one anew, so it is a temporary, and no eager call may find it.
        upload = build(key)
        _captured.add(upload.source)
        return upload
    stream = current_raw_stream(device.index)
    if upload is not None and stream in upload.streams:
        return upload
    if upload is not None and upload.has_arrived():
        upload.tensor.record_stream(torch.cuda.current_stream())
    elif cuda_graph_stream(device.index) == stream:
        # `torch.compile` runs a graph's first call in the graph's pool, where nothing may stay.
        return build(key)
    else:
        upload = build(key)
        upload.report_arrival()
        _remember(key, upload)
    upload.streams.add(stream)
    return upload


def bind_list(
    describe: Callable[[bool], Launch | list[Launch]],
    roles: Sequence[bool],
    programs: Sequence[int],
    constants: Sequence[Sequence[int]],
    device: torch.device,
) -> Kernel:
    """Launches, on one table, for a list whose item i has `programs[i]` and `constants[i]`.

    A role is a column of addresses, such as the inputs or the results; one that is `False` holds
    zeros. The kernel's tensors are those of the first role, then those of the next, and last any
    that a launch takes directly. `describe(True)` may assume that all are aligned.
    """
    counts = np.array(programs, dtype=np.int64)
    columns = 1 + np.flatnonzero(roles)
    listed = len(columns) * len(counts)
    no_addresses = np.zeros((len(counts), len(roles)), np.int64)
    template = np.column_stack([counts.cumsum() - counts, no_addresses, np.array(constants)])
    token, index = object(), device.index if device.type == "cuda" else None

    def build_table(key: tuple[object, bytes]) -> _Upload:
        rows = template.copy()
        located = np.frombuffer(key[1], np.int64).reshape(len(columns), -1)
        rows[:, columns] = located.T
        return _Upload(rows, not (np.bitwise_or.reduce(located)[counts > 0] & 15).any(), device)

    def build_owners(key: object) -> _Upload:
        return _Upload(np.arange(len(counts), dtype=np.int32).repeat(counts), True, device)

    @functools.cache
    def launcher(aligned: bool) -> Kernel:
        return bind(lambda direct_aligned: describe(aligned and direct_aligned), device)

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        if index is not None and current_device() != index:
            with torch.cuda.device(index):
                return kernel(tensors, addresses)
        table = _resident((token, bytes(addresses[:listed])), build_table, device)
        owners = _resident(token, build_owners, device)
        direct = table.tensor, owners.tensor, *tensors[listed:]
        launcher(table.aligned)(direct, [table.address, owners.address, *addresses[listed:]])
        return None

    return kernel
