"""The launches of a grouped product: the table, any transposes, and the product itself."""

from dataclasses import replace
from typing import Any

import torch

from ....jobs import Kernel
from ....jobs.grouped import GroupedMatmulJob, GroupedOperand, Tensors, pitch
from ....layouts import cdiv, round_up
from ...memory.tiles import Tile
from ...runtime.launch import Hinted, Launch, Pointer, bind, multiprocessors_of, with_scratch
from ...swizzles import groups
from . import table, tile_rules
from .tile_rules import GroupTile
from .tokens import tokens_kernel
from .transpose import transpose_kernel
from .weights import weights_kernel

#: The numbers of the job's tensors, and of the scratch behind them.
_AT = {
    name: index
    for index, name in enumerate((*Tensors._fields, "summary", "pieces", "b_copy", "a_copy"))
}
_TABLE = {f"{name}_ptr": Pointer(_AT[name], torch.int32) for name in ("summary", "pieces")}
_BLOCK: int = table.BLOCK.value
#: About how many steps a program of a weight's gradient takes, which hides the start of its loads.
_STEPS = 64


def _length(job: GroupedMatmulJob, tile: GroupTile) -> int:
    """Of a piece of tokens."""
    return tile.depth if job.sums_tokens else tile.rows


def _most_pieces(job: GroupedMatmulJob, tile: GroupTile) -> int:
    return job.rows // _length(job, tile) + job.groups.count


def _copies(job: GroupedMatmulJob, tile: GroupTile) -> dict[str, tuple[int, int]]:
    """For each operand that is transposed first: at most how many pieces it has, and its pitch."""
    if job.sums_tokens:
        pieces = _most_pieces(job, tile)
        return {"b": (pieces, pitch(job.width)), "a": (pieces, pitch(job.columns))}
    pieces = job.groups.count * cdiv(job.columns, tile.depth)
    return {} if job.b.axis else {"b": (pieces, pitch(job.width))}


def _scale_arguments(job: GroupedMatmulJob, name: str, operand: GroupedOperand) -> dict[str, Any]:
    """The fields of `Scales`."""
    format, (line_stride, block_stride) = operand.format, operand.scale_strides
    if format.has_byte_scales and not format.has_tensor_scale:
        return {}
    if format.has_tensor_scale:
        group_stride = 1
    elif not operand.has_fp32_blocks:
        group_stride = block_stride if operand.axis == 0 else line_stride * format.is_one_block
    elif operand.axis == 0 and not job.sums_tokens:
        group_stride = block_stride * cdiv(job.columns, _BLOCK)
    else:
        group_stride = 0
    return {
        f"{name}_scales_ptr": Pointer(_AT[f"{name}_scales"], torch.float32),
        f"{name}_shift": max(format.block_lines, 1).bit_length() - 1,
        f"{name}_line_stride": 0 if format.takes_amax else line_stride,
        f"{name}_group_stride": group_stride if operand.sizes_dtype else 0,
        f"{name}_block_stride": block_stride if operand.has_fp32_blocks else None,
    }


def _tokens(operand: GroupedOperand) -> Pointer | None:
    return Pointer(_AT["tokens"], torch.int64) if operand.is_gathered else None


def _has_padded_lines(operand: GroupedOperand) -> bool:
    """Whether each group starts a new square block."""
    return operand.sizes_dtype is not None and operand.format.block_lines == _BLOCK


def _describe_table(job: GroupedMatmulJob, tile: GroupTile, arch: int) -> Launch:
    arguments = groups.arguments(job.groups, _AT["sizes"])
    arguments |= _TABLE | {"rows": job.rows, "expert_rows": job.expert_rows}
    for name, operand in (("a_sizes", job.a), ("b_sizes", job.b)):
        arguments[f"{name}_ptr"] = operand.sizes_dtype and Pointer(_AT[name], operand.sizes_dtype)
    scan = Tile(_length(job, tile), arguments.pop("CHUNK"), warps=1)
    return scan.launch(table.table_kernel, (job.groups.count, 1, 1), arch, arguments)


def _describe_copies(job: GroupedMatmulJob, tile: GroupTile, arch: int) -> list[Launch]:
    dtype = torch.uint8 if job.values_dtype == torch.uint8 else torch.int16
    copy, launches = Tile(tile.depth, 128, warps=4), []
    for name, (pieces, columns) in _copies(job, tile).items():
        arguments = _TABLE | {
            "x_ptr": Pointer(_AT[name], dtype, True),
            "tokens_ptr": _tokens(getattr(job, name)),
            "out_ptr": Pointer(_AT[f"{name}_copy"], dtype, True),
            "pitch": Hinted(columns),
            "count": job.groups.count,
            "expert_rows": job.expert_rows,
        }
        grid = pieces * cdiv(columns, copy.columns), 1, 1
        launches.append(copy.launch(transpose_kernel, grid, arch, arguments))
    return launches


def _of_tokens(
    job: GroupedMatmulJob, tile: GroupTile, multiprocessors: int
) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments that only this kernel has."""
    depth, width = pitch(job.columns), job.width
    if job.b.axis:
        strides = width * depth, depth, tile.depth
        lines = round_up(width, _BLOCK) if _has_padded_lines(job.b) else width
    else:
        step = pitch(width) * tile.depth
        strides, lines = (cdiv(depth, tile.depth) * step, tile.depth, step), 0
    in_one_block = job.has_square_experts and tile.columns <= _BLOCK
    arguments = {
        "tokens_ptr": _tokens(job.a),
        "bias_ptr": job.bias_dtype and Pointer(_AT["bias"], job.bias_dtype),
        "rows": job.rows,
        "pitch": Hinted(depth),
        **dict(
            zip(("expert_stride", "line_stride", "step_stride"), map(Hinted, strides), strict=True)
        ),
        "a_is_padded": int(_has_padded_lines(job.a)),
        "expert_lines": lines,
        "TILE": replace(tile, whole=depth % tile.depth == 0, in_one_block=in_one_block),
    }
    tiles = _most_pieces(job, tile) * cdiv(width, tile.columns)
    return min(tiles, tile.resident * multiprocessors or tiles), arguments


def _of_weights(
    job: GroupedMatmulJob, tile: GroupTile, multiprocessors: int
) -> tuple[int, dict[str, Any]]:
    count, tiles = job.groups.count, cdiv(job.columns, tile.rows) * cdiv(job.width, tile.columns)
    # Uneven groups need several programs for each multiprocessor, to even out.
    span = min(_STEPS * count // _most_pieces(job, tile), count * tiles // (8 * multiprocessors))
    span = max(span, 1)
    arguments = {
        "span": span,
        "height": job.columns,
        "a_step_stride": Hinted(pitch(job.columns) * tile.depth),
        "b_step_stride": Hinted(pitch(job.width) * tile.depth),
        "TILE": tile,
    }
    return cdiv(count, span) * tiles, arguments


def describe(
    job: GroupedMatmulJob, tile: GroupTile, arch: int, multiprocessors: int
) -> list[Launch]:
    """For the job's tensors, followed by `scratch`."""
    kernel = weights_kernel if job.sums_tokens else tokens_kernel
    programs, own = (_of_weights if job.sums_tokens else _of_tokens)(job, tile, multiprocessors)
    arguments = dict.fromkeys(kernel.arg_names) | own | _TABLE
    for name, operand in (("a", job.a), ("b", job.b)):
        values = name if operand.axis else f"{name}_copy"
        arguments[f"{name}_ptr"] = Pointer(_AT[values], job.values_dtype, True)
        arguments[name.upper()] = (
            operand.format.element if job.values_dtype == torch.uint8 else None
        )
        arguments |= _scale_arguments(job, name, operand)
    arguments |= {
        "out_ptr": Pointer(_AT["out"], job.dtype, True),
        "count": job.groups.count,
        "width": Hinted(job.width),
        "ARCH": arch,
    }
    product = Launch(kernel, (programs, 1, 1), arguments, tile.warps, arch >= 90)
    return [_describe_table(job, tile, arch), *_describe_copies(job, tile, arch), product]


def scratch(job: GroupedMatmulJob, tile: GroupTile) -> list[int]:
    """In words."""
    piece = tile.depth * job.values_dtype.itemsize // 4
    spare = max(tile.size)  # lines, which the last tile of a weight's gradient may read
    copies = [(pieces * lines + spare) * piece for pieces, lines in _copies(job, tile).values()]
    return [job.groups.count + table.SUMMARY, _most_pieces(job, tile) * table.FIELDS.value, *copies]


def plan_grouped_matmul(
    job: GroupedMatmulJob, device: torch.device, arch: int, tile: GroupTile | None = None
) -> Kernel:
    """Benchmarks and tests may bring a `tile`."""
    tile = tile or tile_rules.choose(job, arch)
    launches = describe(job, tile, arch, multiprocessors_of(device))
    return with_scratch(bind(lambda aligned: launches, device), scratch(job, tile), device)
