"""How a multi-tensor kernel reaches its chunk of flat tensors.

A row of the table has an item's addresses, its size, and two bits for the dtype of each tensor. So
one launch serves any mix of dtypes and alignments, and a program branches on what it finds. On an
H100 that is as fast as a kernel that is compiled for fp32 alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.multi_tensor import AnyJob, Dtypes
from ...layouts import cdiv
from .. import ptx
from ..math import codec
from ..runtime import tables
from ..runtime.launch import Launch
from . import scalars

_KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int16: 3}
FP32, BF16, FP16, INT16 = map(tl.constexpr, _KINDS.values())
#: Of a row, after its addresses: the size and the dtypes.
CONSTANTS = tl.constexpr(2)

# Kernels quote these names, because Triton refuses a global that it does not know.
#: An address and the kind of its elements.
Slot = tuple[tl.tensor, tl.tensor]
Slots = tuple[Slot, ...]
#: What a kernel has read once, and hands to its body.
Values = tuple[Any, ...]
#: The first element in the tensor, the offsets from there, and how many elements are left.
Span = tuple[tl.tensor, tl.tensor, tl.tensor]


@dataclass(frozen=True)
class Tile:
    elements: int
    warps: int
    arch: int
    #: Programmatic dependent launch.
    overlap: bool
    #: The elements that a program takes at a time under masks, where each needs an address.
    piece: int

    @classmethod
    def of(cls, elements: int, warps: int, arch: int) -> "Tile":
        """Kernels read only fields, because Triton's cache does not see what a property gives."""
        return cls(elements, warps, arch, arch >= 90, 64 * warps)

    @property
    def size(self) -> tuple[int, int]:
        return 1, self.elements


def programs(job: AnyJob, tile: Tile) -> list[int]:
    """An empty tensor has one too, so that it has a norm and no grid is empty."""
    return [max(1, cdiv(size, tile.elements)) for size in job.sizes]


def describe(function: Any, job: AnyJob, tile: Tile, grid: int, **others: Any) -> Launch:
    """Parameters that are neither the table's nor among `others` are scalars of the job."""
    arguments = tables.ARGUMENTS | {"items": len(job.sizes), "TILE": tile} | others
    arguments = {
        name: arguments[name] if name in arguments else scalars.argument(job, name)
        for name in function.arg_names
    }
    return Launch(function, (grid, 1, 1), arguments, tile.warps, tile.overlap)


def bind(
    job: AnyJob, roles: Sequence[Dtypes], launches: Sequence[Launch], device: torch.device
) -> Kernel:
    """`roles` are the job's lists, in order, that the kernel has a column of the table for."""
    kinds = [0] * len(job.sizes)
    for column, dtypes in enumerate(roles):
        for item, dtype in enumerate(dtypes):
            kinds[item] |= _KINDS[dtype] << 2 * column
    kernel = tables.bind_list(
        lambda aligned: list(launches),
        [bool(dtypes) for dtypes in roles],
        programs(job, launches[0].arguments["TILE"]),
        list(zip(job.sizes, kinds, strict=True)),
        device,
    )
    return scalars.encoding(job, kernel)


@triton.jit
def find(
    table_ptr: tl.tensor, owners_ptr: tl.tensor, ROLES: tl.constexpr, TILE: tl.constexpr
) -> tuple["Slots", tl.tensor, tl.tensor]:
    """Each role's slot, where this program's chunk starts, and its length. It then waits for the
    previous kernel."""
    row_ptr, chunk = tables.find(table_ptr, owners_ptr, ROLES + CONSTANTS)
    start = chunk.to(tl.int64) * TILE.elements
    count = tl.minimum(tl.load(row_ptr + ROLES) - start, TILE.elements).to(tl.int32)
    kinds = tl.load(row_ptr + ROLES + 1).to(tl.int32)
    slots: "Slots" = ()  # noqa: UP037
    for role in tl.static_range(ROLES):
        slots += ((tl.load(row_ptr + role), (kinds >> 2 * role) & 3),)
    ptx.follow_previous_kernel(TILE.overlap)
    return slots, start, count


@triton.jit
def is_whole(
    slots: "Slots", count: tl.tensor, ROLES: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Whether the chunk is full, and aligned in the first `ROLES` roles."""
    low_bits = slots[0][0]
    for role in tl.static_range(1, ROLES):
        low_bits |= slots[role][0]
    return (count == TILE.elements) & (low_bits & 15 == 0)


@triton.jit
def apply(
    BODY: tl.constexpr,
    slots: "Slots",
    start: tl.tensor,
    count: tl.tensor,
    values: "Values",
    ROLES: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Run `BODY` on the chunk: at once if it is whole, or else in masked pieces."""
    if is_whole(slots, count, ROLES, TILE):
        BODY(slots, (start, tl.arange(0, TILE.elements), count), values, True, OPTIONS, TILE)
    else:
        while count > 0:
            BODY(slots, (start, tl.arange(0, TILE.piece), count), values, False, OPTIONS, TILE)
            start += TILE.piece
            count -= TILE.piece


@triton.jit
def _pointers(slot: "Slot", span: "Span", DTYPE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    base = slot[0].to(tl.pointer_type(DTYPE))
    if WHOLE:
        # Four elements to an access in every dtype, so that no tile changes hands between threads.
        base = tl.multiple_of(base, DTYPE.primitive_bitwidth // 2)
    return base + span[0] + span[1]


@triton.jit
def load_as(slot: "Slot", span: "Span", DTYPE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    if WHOLE:
        values = tl.load(_pointers(slot, span, DTYPE, WHOLE))
    else:
        values = tl.load(_pointers(slot, span, DTYPE, WHOLE), mask=span[1] < span[2], other=0)
    return values


@triton.jit
def store_as(slot: "Slot", span: "Span", values: tl.tensor, WHOLE: tl.constexpr) -> None:
    if WHOLE:
        tl.store(_pointers(slot, span, values.dtype, WHOLE), values)
    else:
        tl.store(_pointers(slot, span, values.dtype, WHOLE), values, mask=span[1] < span[2])


@triton.jit
def load(slot: "Slot", span: "Span", WHOLE: tl.constexpr) -> tl.tensor:
    """As fp32, and zero past the end."""
    if slot[1] == FP32:
        values = load_as(slot, span, tl.float32, WHOLE)
    elif slot[1] == BF16:
        values = codec.widen(load_as(slot, span, tl.int16, WHOLE).to(tl.bfloat16, bitcast=True))
    else:
        values = codec.widen(load_as(slot, span, tl.float16, WHOLE))
    return values


@triton.jit
def store(
    slot: "Slot", span: "Span", values: tl.tensor, WHOLE: tl.constexpr, TILE: tl.constexpr
) -> None:
    if slot[1] == FP32:
        store_as(slot, span, values, WHOLE)
    elif slot[1] == BF16:
        store_as(slot, span, codec.narrow(values, tl.bfloat16, TILE.arch), WHOLE)
    else:
        store_as(slot, span, codec.narrow(values, tl.float16, TILE.arch), WHOLE)


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the magnitudes, with NaN above Inf."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def inside(values: tl.tensor, span: "Span", WHOLE: tl.constexpr) -> tl.tensor:
    """Zero past the end, where a factor of Inf has made NaN of the zeros that were loaded."""
    return values if WHOLE else tl.where(span[1] < span[2], values, 0.0)
