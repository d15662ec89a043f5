"""Few tokens times the packed experts that they chose, with no index read on the host.

A program takes one choice, and some rows of one of its expert's matrices. To `few_tokens`, that is
a product of one token and one weight.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.gemm import Operand, PackedJob
from ...jobs.packed_experts import ChosenExpertsJob
from ...layouts import cdiv, packed_length, scale_extents
from .. import ptx
from ..math import codec
from ..runtime.launch import REGISTER_FILE, Launch, Pointer, bind, device_arch, multiprocessors_of
from . import few_tokens, tile_rules
from .tile_rules import Chip, Tile, WarpTile
from .weights import Shape, Weight


@triton.jit
def chosen_experts_kernel(
    x_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tensor_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    choices_per_token: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    row_bytes: tl.tensor,
    scale_lines: tl.tensor,
    line_stride: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    # Choices vary fastest, so that those of one expert meet its rows in L2.
    choice, part, parts = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    first_row = tl.program_id(1).to(tl.int64) * TILE.rows
    x_ptr += (choice // choices_per_token.to(tl.int32)).to(tl.int64) * depth
    out_ptr += (choice.to(tl.int64) * parts + part) * rows
    ptx.follow_previous_kernel(ARCH >= 90, False)  # `multiply` invites the next one
    expert = tl.load(chosen_ptr + choice)
    matrix = expert * parts + part
    codes_ptr += matrix * rows * row_bytes
    scales_ptr += matrix * scale_lines * line_stride
    if tensor_scale_ptr is not None:
        tensor_scale_ptr += matrix
    if bias_ptr is not None:
        bias_ptr += matrix * rows
    if (expert >= 0) & (expert < experts):
        one = tl.cast(1, tl.int64)
        weight = Weight(codes_ptr, scales_ptr, tensor_scale_ptr, bias_ptr, out_ptr, rows)
        shape = Shape(one, depth, row_bytes, line_stride, one)
        few_tokens.multiply(x_ptr, weight, first_row, shape, FORMAT, TILE, ARCH)
    else:
        row = first_row + tl.arange(0, TILE.rows)
        zeros = codec.narrow(tl.full(row.shape, 0, tl.float32), out_ptr.dtype.element_ty, ARCH)
        tl.store(out_ptr + row, zeros, row < rows)


def _tile(job: ChosenExpertsJob, chip: Chip, aligned: bool) -> Tile:
    """That of one token and a weight with the rows of all the choices."""
    lines, blocks = scale_extents(job.format, job.rows, job.depth, 1)
    weight = Operand(job.format, "linear", job.choices * job.parts * job.rows, (blocks, 1))
    jobs = [PackedJob((1, job.depth), job.dtype, weight, False, None, job.dtype)]
    # The prefetch of one-byte scales takes those of each matrix to be aligned.
    aligned &= not job.format.has_byte_scales or lines * blocks % 16 == 0
    tile = tile_rules.choose(jobs, chip)
    assert isinstance(tile, WarpTile)
    # Experts have short rows, and a warp spends as many instructions outside its loop as in one
    # step. So a program has two warps if that still fills the GPU. This is counted, and not timed.
    resident = REGISTER_FILE // (32 * tile.registers) * chip.multiprocessors
    if 2 * tile_rules.tile_count(jobs, tile) >= resident:
        tile = replace(tile, warps=2)
    return tile_rules.fit(tile, jobs, chip, aligned)


def describe(job: ChosenExpertsJob, chip: Chip, aligned: bool) -> Launch:
    format, tile = job.format, _tile(job, chip, aligned)
    lines, blocks = scale_extents(format, job.rows, job.depth, 1)
    scales = (torch.uint8, tile.wide) if format.has_byte_scales else (torch.float32, False)
    after_weight = 4 + format.has_tensor_scale
    arguments = {
        "x_ptr": Pointer(0, job.dtype, tile.wide),
        "chosen_ptr": Pointer(1, torch.int64),
        "codes_ptr": Pointer(2, torch.uint8, tile.wide),
        "scales_ptr": Pointer(3, *scales),
        "tensor_scale_ptr": Pointer(4, torch.float32) if format.has_tensor_scale else None,
        "bias_ptr": Pointer(after_weight, job.dtype) if job.has_bias else None,
        "out_ptr": Pointer(after_weight + job.has_bias, job.dtype),
        "choices_per_token": job.choices_per_token,
        "experts": job.experts,
        "rows": job.rows,
        "depth": job.depth,
        "row_bytes": packed_length(format.element, job.depth),
        "scale_lines": lines,
        "line_stride": blocks,
        "FORMAT": format.with_default_rule,
        "TILE": tile,
        "ARCH": chip.arch,
    }
    grid = job.choices, cdiv(job.rows, tile.rows), job.parts
    overlaps = chip.arch >= 90
    return Launch(chosen_experts_kernel, grid, arguments, tile.warps, overlaps, tile.registers)


def plan_chosen_experts(job: ChosenExpertsJob, device: torch.device, arch: int) -> Kernel:
    target = device_arch(device) if device.type == "cuda" else arch
    chip = Chip(arch, target, multiprocessors_of(device))
    return bind(lambda aligned: describe(job, chip, aligned), device)
