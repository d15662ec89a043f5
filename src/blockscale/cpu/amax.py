"""The largest finite magnitude of a matrix, or of each of its lines."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..formats import WHOLE
from ..jobs import Addresses, Kernel
from ..jobs.casts import AmaxJob
from .math import codec
from .math.scaling import Ranking
from .runtime.operands import Address, Panel, Rows
from .runtime.program import Program, Shape
from .simd import memory
from .simd.control import repeat
from .simd.vector import Value
from .steps import panels
from .steps.blocks import Blocks, Table, for_bands
from .steps.panels import View

#: The place of the output among the job's tensors.
_MAXIMA = 1


def raise_maxima(
    dtype: torch.dtype,
    axis: int,
    *,
    panel: Panel,
    source: Rows,
    ahead: Rows,
    table: Table,
    maxima: Value,
    line_bytes: Value,
) -> None:
    """The step. With no bytes between the `maxima` of two lines, all lines raise the same one."""
    bits, ranking = codec.width(dtype), Ranking.of_finite(dtype)
    largest, found = table.arrays(bits, 32)
    first = maxima + (panel.row if axis == 1 else panel.column) * line_bytes

    def raise_line(line: Value) -> None:
        memory.raise_to(first + line * line_bytes, found.load_scalar(line).as_float())

    def each_band(blocks: Blocks) -> None:
        blocks.find_largest(
            lambda row, column, count: ranking.ranks(source.load(row, column, bits, count)),
            largest,
            lambda row, column, elements: ahead.prefetch(row, column, bits, elements),
        )
        blocks.for_entries(lambda entry: found.store(entry, ranking.magnitude(largest.load(entry))))
        repeat(blocks.entries, raise_line)

    for_bands(panel, axis, WHOLE, each_band)


def add_amax(program: Program, view: View, maxima: Address, per_line: bool = False) -> None:
    axis = view.axis if per_line else 1
    program.add(
        raise_maxima,
        *(view.dtype, axis),
        panel=view.place,
        source=view.window,
        ahead=view.ahead,
        table=Table.reserve(program, view.panel, axis, 2),
        maxima=maxima,
        line_bytes=4 * per_line,
    )


def plan_amax(job: AmaxJob) -> Kernel:
    job, sizes = job.in_memory_order(), job.sizes
    # A maximum is the same in the transpose, and has a direction only by its lines or transform.
    results = tuple(
        replace(r, axis=r.axis if job.per_line or r.hadamard else 1, transposed=False)
        for r in job.results
    )
    job, matrix = replace(job, results=results), Shape(job.rows, job.columns)
    program = Program(matrix, panels.shape_for(matrix, job.dtype, results))
    for number, view in enumerate(panels.views(program, job, panels.plain_view(program, job))):
        maxima = Address.of_tensor(_MAXIMA, 4 * sum(sizes[:number]))
        add_amax(program, view, maxima, job.per_line)
    run, size = program.finish(), 4 * sum(sizes)

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        ctypes.memset(addresses[_MAXIMA], 0, size)
        run(tensors, addresses)

    return kernel
