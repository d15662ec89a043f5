"""Swizzles and their inverses. One tensor, its groups and a list are all lists of matrices."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..jobs import Addresses, Kernel
from ..jobs.swizzles import ScaleLines, SwizzleJob, SwizzleListJob
from ..layouts import SWIZZLE_INNER, SWIZZLE_OUTER, round_up
from .runtime.operands import HERE, NEXT, Address, Field
from .runtime.program import Code, Program, Shape
from .steps import tiles

# The sizes were chosen on a Zen 5 EPYC, for 8 MiB of scales.
#: The scales in a panel, so that two panels of each side fit in L1.
_AREA = 1 << 13
#: The most consecutive blocks in a panel. A swizzle takes a third longer with 512. The inverse
#: writes parts of cache lines, and with 64 takes three times as long if lines are 2048 bytes apart.
_BLOCKS, _INVERSE_BLOCKS = 64, 512
#: A scale's time, in those of an element of a cast.
_COST = 0.25


class _Fields(NamedTuple):
    """Of each matrix, by the names of the step's operands."""

    linear_offset: Any
    outer_stride: Any
    inner_stride: Any
    swizzled_offset: Any
    padded_inner: Any


class _Method(NamedTuple):
    dense: tiles.Dense
    panel: Shape
    short_words: int = 0

    @classmethod
    def of(cls, lines: ScaleLines, inverse: bool) -> "_Method":
        """Sides are powers of two, so a list has few methods."""
        height, width = (1 << (side - 1).bit_length() for side in (lines.outer, lines.inner))
        if lines.inner_stride == 1:
            width = min(max(width, SWIZZLE_INNER), _INVERSE_BLOCKS if inverse else _BLOCKS)
            panel = Shape(max(_AREA // width, SWIZZLE_OUTER), width)
            return cls("inner", panel, tiles.short_words(lines.inner, lines.outer_stride))
        height = min(max(height, SWIZZLE_OUTER), _AREA // SWIZZLE_INNER)
        return cls("outer" if lines.outer_stride == 1 else None, Shape(height, _AREA // height))


def _program(method: _Method, inverse: bool) -> Program:
    source, result = Address.of_tensor(0), Address.of_tensor(1)
    program = Program(method.panel, method.panel)
    program.add(
        tiles.reorder,
        *(inverse, method.dense, method.short_words),
        panel=HERE,
        ahead=NEXT,
        linear=result if inverse else source,
        swizzled=source if inverse else result,
        **{name: Field(number) for number, name in enumerate(_Fields._fields)},
    )
    return program


def plan_swizzle_list(job: SwizzleListJob) -> Kernel:
    methods: dict[_Method, int] = {}
    choices = [
        methods.setdefault(_Method.of(lines, job.inverse), len(methods)) for lines in job.items
    ]
    fields = [
        _Fields(
            offset if job.inverse else 0,
            lines.outer_stride,
            lines.inner_stride,
            0 if job.inverse else offset,
            round_up(lines.inner, SWIZZLE_INNER),
        )
        for lines, offset in zip(job.items, job.offsets or [0] * len(job.items), strict=True)
    ]
    code = Code([_program(method, job.inverse) for method in methods], 1 if job.offsets else 2)
    return code.bind(choices, [(lines.outer, lines.inner) for lines in job.items], fields, _COST)


def plan_swizzle(job: SwizzleJob) -> Kernel:
    if job.groups is None:
        return plan_swizzle_list(SwizzleListJob((job.lines,), job.axis, job.inverse))
    lines, (rows, columns) = job.lines, job.shape
    code = Code([_program(_Method.of(lines, job.inverse), job.inverse)])
    row_stride = lines.outer_stride if job.axis == 1 else lines.inner_stride

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        _, out, sizes = tensors
        # As `group_edges`, at a fraction of torch's cost. An empty first group is always an item.
        edges = np.array([0, 0, *sizes.tolist()], np.int64).clip(0, rows).cumsum().clip(max=rows)
        heights: Any = np.diff(edges)
        same = np.ones_like(heights)
        outer, inner = (heights, columns * same) if job.axis == 1 else (columns * same, heights)
        padded_inner: Any = round_up(inner, SWIZZLE_INNER)
        lengths: Any = round_up(outer, SWIZZLE_OUTER) * padded_inner
        ends = lengths.cumsum()
        strides = lines.outer_stride * same, lines.inner_stride * same
        fields = _Fields(edges[:-1] * row_stride, *strides, ends - lengths, padded_inner)
        shapes = np.column_stack((outer, inner))
        code.bind(0 * same, shapes, np.column_stack(fields), _COST)(tensors, addresses)
        if not job.inverse:
            ctypes.memset(addresses[1] + int(ends[-1]), 0, out.numel() - int(ends[-1]))
        elif edges[-1] < rows:
            out.data.view(torch.uint8)[int(edges[-1]) :].zero_()

    return kernel
