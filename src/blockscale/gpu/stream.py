"""The roof of the benchmarks: a kernel that moves a cast's bytes and computes nothing."""

import functools

import torch
import triton
import triton.language as tl

from ..jobs import Kernel
from ..layouts import cdiv
from . import ptx
from .launch import Hinted, Launch, Pointer, bind

#: Elements of a program, warps, and the elements that are prefetched (`None`: all). No one
#: choice is the fastest for every mix of reads and writes, so a benchmark tries them all.
CONFIGURATIONS = ((4096, 8, 8 << 20), (4096, 4, 8 << 20), (4096, 4, None), (2048, 4, None))


@triton.jit
def stream_kernel(
    source_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    size: tl.tensor,
    prefetch_size: tl.tensor,
    ELEMENTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * ELEMENTS
    if ARCH >= 90:
        if start < prefetch_size:
            PER_LINE: tl.constexpr = 1024 // source_ptr.dtype.element_ty.primitive_bitwidth
            lines = start + tl.arange(0, ELEMENTS // PER_LINE) * PER_LINE
            ptx.prefetch_to_l2(source_ptr + tl.minimum(lines, size - 1))
        ptx.wait_for_previous_kernel()
        ptx.allow_next_kernel()
    offsets = start + tl.arange(0, ELEMENTS)
    values = tl.load(source_ptr + offsets, mask=offsets < size)
    tl.store(first_ptr + offsets, values, mask=offsets < size)
    if second_ptr is not None:
        tl.store(second_ptr + offsets, values, mask=offsets < size)


def describe(
    dtypes: tuple[torch.dtype, ...],
    size: int,
    configuration: tuple[int, int, int | None],
    arch: int,
    aligned: bool,
) -> Launch:
    """Copies `size` integers of `dtypes[0]` into one or two tensors of the other `dtypes`."""
    elements, warps, prefetched = configuration
    pointers = [Pointer(index, dtype, aligned) for index, dtype in enumerate(dtypes)]
    arguments = {
        "source_ptr": pointers[0],
        "first_ptr": pointers[1],
        "second_ptr": pointers[2] if len(pointers) > 2 else None,
        "size": Hinted(size),
        "prefetch_size": prefetched or size,
        "ELEMENTS": elements,
        "ARCH": arch,
    }
    return Launch(stream_kernel, (cdiv(size, elements), 1, 1), arguments, warps, overlap=arch >= 90)


def plan_streams(
    dtypes: tuple[torch.dtype, ...], size: int, device: torch.device, arch: int
) -> list[Kernel]:
    return [
        bind(functools.partial(describe, dtypes, size, c, arch), device) for c in CONFIGURATIONS
    ]
