"""Panels, the CPU's tiles: their shape, and the steps that bring the input to a result's form.

A transposed result is the plain cast of a transposed copy of the panel, so packing, noise and
scales need to know nothing of it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...formats import WHOLE, Format, Hadamard, hadamard_signs
from ...jobs.casts import Blocking, MatrixJob
from ...layouts import round_up
from ..math import codec
from ..runtime.operands import HERE, NEXT, TRANSPOSED, Address, Place, Window
from ..runtime.program import Program, Shape
from ..simd.vector import LANES
from . import copies, hadamard

# The sizes were chosen on an Ice Lake Xeon, for bf16 4096x7168.
#: Where blocks lie within rows, a panel is a run of elements that stays in the first-level cache.
#: fp32 waits on memory more, and shorter runs keep its reads and writes going at once.
_RUN = {2: 8192, 4: 1024}
#: A panel that must be a block high stays in the second-level cache.
_AREA_BYTES = 131072
#: Reads and transposed writes both cover several cache lines.
_SQUARE = Shape(256, 256)


def shape_for(
    matrix: Shape, dtype: torch.dtype, results: Sequence[Blocking], format: Format | None = None
) -> Shape:
    """A panel that holds whole blocks of `format`, unless they span the matrix.

    Its height is a power of two, so without a `format` it holds whole blocks or lies within one.
    """
    if any(result.transposed for result in results):
        return _SQUARE
    length, lines = (WHOLE, 1) if format is None else (format.block_length, format.block_lines)
    if lines > 1 or any(result.axis == 0 for result in results):
        height, area = max(length, LANES), _AREA_BYTES // dtype.itemsize
    else:
        height, area = 1, _RUN[dtype.itemsize]
    width = min(area // height, round_up(matrix.columns, LANES))
    return Shape(1 << ((area // width).bit_length() - 1), width)


class View(NamedTuple):
    """A panel in contiguous rows, turned and transformed as a result needs it."""

    window: Window
    #: What the steps that use `window` prefetch.
    ahead: Window
    dtype: torch.dtype
    place: Place
    #: These are in the result's orientation.
    axis: int
    matrix: Shape
    panel: Shape


def _input_at(job: MatrixJob, place: Place) -> Window:
    size = job.dtype.itemsize
    return Window(Address.of_tensor(0), place, job.row_stride * size, job.column_stride * size * 8)


def plain_view(program: Program, job: MatrixJob) -> View:
    source, bits = _input_at(job, HERE), codec.width(job.dtype)
    if job.column_stride != 1:
        target, step = program.stage(program.panel, bits), source.column_bits // 8
        program.add(
            copies.gather, bits, panel=HERE, source=source, column_bytes=step, target=target
        )
        source = target
    return View(source, _input_at(job, NEXT), job.dtype, HERE, 1, program.matrix, program.panel)


def views(program: Program, job: MatrixJob, plain: View) -> Iterator[View]:
    """Each result's view in turn. Its steps are added only when it is asked for."""
    for result in job.results:
        view = plain._replace(axis=result.axis)
        view = _transposed(program, view) if result.transposed else view
        yield _transformed(program, view, result.hadamard) if result.hadamard else view


def _transposed(program: Program, view: View) -> View:
    bits, panel = codec.width(view.dtype), view.panel.transposed
    target = program.stage(Shape(round_up(panel.rows, LANES), panel.columns), bits)
    square = program.scratch(LANES * LANES * view.dtype.itemsize)
    program.add(
        copies.transpose, bits, panel=HERE, source=view.window, square=square, target=target
    )
    # Steps prefetch in the shape of their own panel, which covers the input's only in a square.
    ahead = view.ahead if panel == view.panel else target
    return View(target, ahead, view.dtype, TRANSPOSED, 1 - view.axis, view.matrix.transposed, panel)


def _transformed(program: Program, view: View, kind: Hadamard) -> View:
    dtype = hadamard.transformed_dtype(view.dtype)
    target = program.stage(view.panel, codec.width(dtype))
    program.add(
        hadamard.transform,
        *(view.dtype, dtype, view.axis, False, hadamard_signs(kind)),
        panel=view.place,
        source=view.window,
        target=target,
        ahead=view.ahead,
    )
    return view._replace(window=target, dtype=dtype)
