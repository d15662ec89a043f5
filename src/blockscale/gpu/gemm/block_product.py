"""A product of decoded operands, in which each block's sum takes the rest of its two scales."""

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.gemm import COARSE_SCALE_BITS, BlockProductJob, Operand
from ..math import codec
from ..memory import tiles
from ..memory.tiles import Tile
from ..runtime.launch import Hinted, Launch, Pointer, bind

_BLOCK = tl.constexpr(128)
_COARSE = tl.constexpr(COARSE_SCALE_BITS)


@triton.jit
def _rest(scales_ptr: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """What the decode left out of each scale, as a factor."""
    scales = tl.load(scales_ptr + offsets)
    coarse = codec.float_of(codec.bits_of(scales) & _COARSE)
    return tl.where((scales == coarse) | (coarse == 0), 1.0, tl.div_rn(scales, coarse))


@triton.jit
def block_product_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    needed_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    left_scales_ptr: tl.tensor,
    left_shift: tl.tensor,
    left_line_stride: tl.tensor,
    left_block_stride: tl.tensor,
    right_scales_ptr: tl.tensor,
    right_shift: tl.tensor,
    right_line_stride: tl.tensor,
    right_block_stride: tl.tensor,
    STEP: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if needed_ptr is not None:
        if tl.load(needed_ptr) == 0:
            return
    place = tiles.locate(rows, columns)
    # Lines past the end repeat the last one, so that only the depth needs a mask.
    left_line = tl.minimum(place.down * TILE.rows + tl.arange(0, TILE.rows), rows - 1)
    right_line = tl.minimum(place.across * TILE.columns + tl.arange(0, TILE.columns), columns - 1)
    total, passed = tl.full((TILE.rows, TILE.columns), 0, tl.float32), tl.cast(0, tl.int64)
    while passed < depth:
        along = (tl.multiple_of(passed, STEP) + tl.arange(0, STEP))[None, :]
        left = tl.load(left_ptr + left_line[:, None] * depth + along, along < depth, 0.0)
        right = tl.load(right_ptr + right_line[:, None] * depth + along, along < depth, 0.0)
        part, block = tl.dot(left, tl.trans(right)), passed // _BLOCK
        if left_scales_ptr is not None:
            offsets = (left_line >> left_shift) * left_line_stride + block * left_block_stride
            part *= _rest(left_scales_ptr, offsets)[:, None]
        if right_scales_ptr is not None:
            offsets = (right_line >> right_shift) * right_line_stride + block * right_block_stride
            part *= _rest(right_scales_ptr, offsets)[None, :]
        total += part
        passed += STEP
    if bias_ptr is not None:
        total += codec.widen(tl.load(bias_ptr + right_line))[None, :]
    tiles.write(out_ptr, codec.narrow(total, out_ptr.dtype.element_ty, ARCH), place, TILE, 16, 1)


def _scale_arguments(side: str, index: int, operand: Operand) -> dict[str, object]:
    """The decode has applied all other scales than fp32 ones of blocks."""
    line_stride, block_stride = operand.scale_strides
    return {
        f"{side}_scales_ptr": Pointer(index, torch.float32) if operand.has_fp32_blocks else None,
        f"{side}_shift": operand.format.block_lines.bit_length() - 1,
        f"{side}_line_stride": line_stride,
        f"{side}_block_stride": block_stride,
    }


def describe(job: BlockProductJob, arch: int) -> Launch:
    # Each narrow load takes registers for an address.
    step, tile = (16, Tile(32, 64, warps=4)) if job.depth % 8 else (64, Tile(64, 128, warps=4))
    has_bias = job.bias_dtype is not None
    arguments = {
        "left_ptr": Pointer(0, job.decoded_dtype, True),
        "right_ptr": Pointer(1, job.decoded_dtype, True),
        "out_ptr": Pointer(2, job.dtype, True),
        **_scale_arguments("left", 3, job.a),
        **_scale_arguments("right", 4, job.b),
        "bias_ptr": Pointer(5, job.dtype) if has_bias else None,
        "needed_ptr": Pointer(5 + has_bias, torch.uint8) if job.expects_powers_of_two else None,
        "rows": job.a.rows,
        "columns": job.b.rows,
        "depth": Hinted(job.depth),
        "STEP": step,
        "TILE": tile,
        "ARCH": arch,
    }
    _, grid = tiles.cover(tile, *job.shape)
    return Launch(block_product_kernel, grid, arguments, tile.warps)


def plan_block_product(job: BlockProductJob, device: torch.device, arch: int) -> Kernel:
    return bind(lambda aligned: describe(job, arch), device)
