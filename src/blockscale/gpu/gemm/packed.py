"""Plain tokens times up to three packed weights, which are read in place and decoded in registers.

Tensors: `x`, then for each job the weight's buffers, any bias and the result.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.gemm import PackedJob
from ...layouts import cdiv, packed_length, round_up
from ..memory import tiles
from ..runtime.launch import (
    Hinted,
    Launch,
    Pointer,
    bind,
    device_arch,
    multiprocessors_of,
    with_scratch,
)
from . import few_tokens, many_tokens, tile_rules
from .arrange import COUNTERS, arrange_kernel
from .tile_rules import Chip, DotTile, Tile
from .weights import Shape, Weight


@triton.jit
def packed_kernel(
    x_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tokens: tl.tensor,
    depth: tl.tensor,
    row_bytes: tl.tensor,
    line_stride: tl.tensor,
    block_stride: tl.tensor,
    codes_0: tl.tensor,
    scales_0: tl.tensor,
    tensor_scale_0: tl.tensor,
    bias_0: tl.tensor,
    out_0: tl.tensor,
    rows_0: tl.tensor,
    codes_1: tl.tensor,
    scales_1: tl.tensor,
    tensor_scale_1: tl.tensor,
    bias_1: tl.tensor,
    out_1: tl.tensor,
    rows_1: tl.tensor,
    codes_2: tl.tensor,
    scales_2: tl.tensor,
    tensor_scale_2: tl.tensor,
    bias_2: tl.tensor,
    out_2: tl.tensor,
    rows_2: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    shape = Shape(tokens, depth, row_bytes, line_stride, block_stride)
    weight = Weight(codes_0, scales_0, tensor_scale_0, bias_0, out_0, rows_0)
    tile = tl.program_id(0)
    if TILE.uses_dot:
        tile //= TILE.splits * tl.cdiv(tokens.to(tl.int32), TILE.tokens)
    row = tile.to(tl.int64) * TILE.rows
    # Each weight has whole tiles of rows, and a program finds its own by passing the earlier ones.
    if rows_1 is not None:
        if row >= rows_0:
            row -= tl.cdiv(rows_0, TILE.rows) * TILE.rows
            weight = Weight(codes_1, scales_1, tensor_scale_1, bias_1, out_1, rows_1)
            if rows_2 is not None:
                if row >= rows_1:
                    row -= tl.cdiv(rows_1, TILE.rows) * TILE.rows
                    weight = Weight(codes_2, scales_2, tensor_scale_2, bias_2, out_2, rows_2)
    if TILE.uses_dot:
        many_tokens.multiply(x_ptr, parts_ptr, weight, row, shape, FORMAT, TILE, ARCH)
    else:
        few_tokens.multiply(x_ptr, weight, row, shape, FORMAT, TILE, ARCH)


def _arguments(jobs: Sequence[PackedJob], tile: Tile) -> tuple[dict[str, Any], int]:
    """Those of the weights, and the number of the call's tensors."""
    job = jobs[0]
    format, layout, _, (line_stride, block_stride) = job.weight
    row_bytes = packed_length(format.element, job.depth)
    arguments = dict.fromkeys(packed_kernel.arg_names) | {
        "tokens": job.tokens,
        "depth": job.depth,
        "row_bytes": Hinted(row_bytes) if tile.wide else row_bytes,
        "line_stride": None if layout == "swizzled" else line_stride,
        "block_stride": None if format.has_byte_scales else block_stride,
        "FORMAT": format.with_default_rule,
        "TILE": tile,
    }
    count = 1
    for number, each in enumerate(jobs):
        tensors = {
            "codes": (torch.uint8, tile.wide),
            "scales": (torch.uint8, tile.wide)
            if format.has_byte_scales
            else (torch.float32, False),
            "tensor_scale": (torch.float32 if format.has_tensor_scale else None, False),
            "bias": (each.bias_dtype, False),
            "out": (each.dtype, tile.uses_dot),
        }
        for name, (dtype, aligned) in tensors.items():
            if dtype is not None:
                arguments[f"{name}_{number}"] = Pointer(count, dtype, aligned)
                count += 1
        rows = each.weight.rows
        arguments[f"rows_{number}"] = Hinted(rows) if tile.uses_dot else rows
    return arguments, count


def _scratch(jobs: Sequence[PackedJob], tile: Tile) -> list[int]:
    """In words: the arranged tokens, and any parts of the sums, with their counters behind them."""
    if not isinstance(tile, DotTile):
        return []
    job = jobs[0]
    arranged = round_up(job.tokens, tile.tokens) * round_up(job.depth, tile.depth) * tile.terms // 2
    parts = tile_rules.tile_count(jobs, tile) * tile.splits * tile.rows * tile.tokens
    return [arranged, parts + COUNTERS.value] if tile.splits > 1 else [arranged]


def describe(jobs: Sequence[PackedJob], tile: Tile, arch: int) -> list[Launch]:
    job, (arguments, count) = jobs[0], _arguments(jobs, tile)
    x, launches = Pointer(0, job.input_dtype, tile.wide), []
    if isinstance(tile, DotTile):
        arranged = Pointer(count, torch.bfloat16 if tile.terms > 1 else job.input_dtype, True)
        parts = Pointer(count + 1, torch.int32, True) if tile.splits > 1 else None
        copy = {
            "x_ptr": x,
            "out_ptr": arranged,
            "parts_ptr": parts,
            "tokens": job.tokens,
            "depth": Hinted(job.depth) if tile.wide else job.depth,
            "first_counter": _scratch(jobs, tile)[1] - COUNTERS.value if parts else None,
            "BITS": job.weight.format.element.bits,
            "RUN": tile.run,
        }
        piece = tiles.Tile(16, tile.depth, warps=4)
        grid = cdiv(job.depth, tile.depth), round_up(job.tokens, tile.tokens) // piece.rows, 1
        launches.append(piece.launch(arrange_kernel, grid, arch, copy))
        x, arguments["parts_ptr"] = arranged, parts
    grid = tile_rules.tile_count(jobs, tile) * tile.splits, 1, 1
    arguments |= {"x_ptr": x, "ARCH": arch}
    return [
        *launches,
        Launch(packed_kernel, grid, arguments, tile.warps, arch >= 90, tile.registers),
    ]


def plan_packed(
    jobs: Sequence[PackedJob], device: torch.device, arch: int, tile: Tile | None = None
) -> Kernel:
    """For jobs with equal `facts_of_a_stack`. Benchmarks and tests may bring a `tile`."""
    target = device_arch(device) if device.type == "cuda" else arch
    chip = Chip(arch, target, multiprocessors_of(device))
    fit = functools.partial(tile_rules.fit, tile or tile_rules.choose(jobs, chip), jobs, chip)
    kernel = bind(lambda aligned: describe(jobs, fit(aligned), arch), device)
    return with_scratch(kernel, _scratch(jobs, fit(True)), device)
