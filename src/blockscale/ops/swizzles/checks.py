"""Checks a swizzle of plain scale tensors, and states it as the backends see it."""

from collections.abc import Sequence
from typing import Any

import torch

from ...checks import check_dense, check_device, check_group_sizes, checked_shape
from ...jobs.swizzles import ScaleLines
from ...layouts import grouped_swizzled_size, may_overlap_itself, swizzled_size

Tensors = Sequence[torch.Tensor]
Shape = tuple[int, ...]


def check_item(
    source: torch.Tensor,
    shape: Any,
    axis: int,
    inverse: bool,
    sizes: torch.Tensor | None,
    out: torch.Tensor | None,
    index: str = "",
) -> Shape:
    """Check one matrix of a call, and return the shape of its result. `index` is as in "[3]"."""
    name = ("flat" if inverse else "scales") + index
    check_dense(name, source)
    if source.dtype.itemsize != 1:
        raise TypeError(
            f"{name} must have a one-byte dtype such as torch.uint8, torch.float8_e8m0fnu or "
            f"torch.float8_e4m3fn, got {source.dtype}"
        )
    linear = checked_shape(shape, f"shape{index}") if inverse else tuple(source.shape)
    if len(linear) != 2:
        subject = f"shape{index} must be that of" if inverse else f"{name} must be"
        raise ValueError(f"{subject} a matrix, got shape {linear}")

    rows, columns = linear
    if sizes is None:
        size = swizzled_size(rows, columns, axis)
    else:
        check_group_sizes(sizes, source.device, rows)
        size = grouped_swizzled_size(rows, columns, axis, sizes.shape[0])
    if inverse and source.numel() != size:
        groups = "" if sizes is None else f" in {sizes.shape[0]} groups"
        raise ValueError(
            f"shape{index} {linear} does not fit {name}: {'rowwise' if axis else 'columnwise'} "
            f"scales of that shape{groups} swizzle into {size} bytes, and it has {source.numel()}"
        )

    result = linear if inverse else (size,)
    if out is not None:
        _check_out(f"out{index}", out, result, source)
    return result


def _check_out(name: str, out: torch.Tensor, shape: Shape, source: torch.Tensor) -> None:
    check_dense(name, out)
    if out.dtype not in (source.dtype, torch.uint8):
        allowed = " or ".join(dict.fromkeys([str(source.dtype), "torch.uint8"]))
        raise TypeError(f"{name} must have dtype {allowed}, got {out.dtype}")
    if tuple(out.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(out.shape)}")
    check_device(name, out, source.device)
    if len(shape) == 1 and not out.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {out.stride()}")


def check_list(
    sources: Tensors, shapes: Sequence[Any] | None, axis: int, outs: Tensors | None
) -> list[Shape]:
    """The same for a list, which is unswizzled if it has `shapes`."""
    results = []
    for i, source in enumerate(sources):
        shape, out = None if shapes is None else shapes[i], None if outs is None else outs[i]
        if outs is not None:
            check_dense(f"out[{i}]", out)
        results.append(check_item(source, shape, axis, shapes is not None, None, out, f"[{i}]"))
        if source.device != sources[0].device:
            name = "scales" if shapes is None else "flat"
            raise ValueError(
                f"a list's tensors must share one device, but {name}[0] is on "
                f"{sources[0].device} and {name}[{i}] on {source.device}"
            )
    return results


def scale_lines(
    source: torch.Tensor, result: Shape, axis: int, out: torch.Tensor | None, index: str = ""
) -> ScaleLines:
    """The linear side of a checked item whose result has that shape."""
    if len(result) == 1:
        shape, strides = tuple(source.shape), source.stride()
    elif out is None:
        shape, strides = result, (result[1], 1)
    else:
        shape, strides = result, out.stride()
        if may_overlap_itself(shape, strides):
            raise ValueError(f"the elements of out{index} overlap: its strides are {strides}")
    return ScaleLines(shape[1 - axis], shape[axis], strides[1 - axis], strides[axis])
