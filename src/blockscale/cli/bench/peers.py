"""The same operations in torchao, at their fastest, for `bench` to time beside ours."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from ...formats import Format
from ...layouts import Direction, Layout


def installed() -> str | None:
    return f"torchao {metadata.version('torchao')}" if importlib.util.find_spec("torchao") else None


def cast(
    format: Format, layout: Layout, results: tuple[str, ...]
) -> Callable[[torch.Tensor], list[tuple[torch.Tensor, torch.Tensor]]]:
    """Gives codes and scales for each of `results`: "rowwise", "columnwise" or "transposed"."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    rule, swizzled = ScaleCalculationMode.RCEIL, layout == "swizzled"

    def one(x: torch.Tensor, result: str) -> tuple[torch.Tensor, torch.Tensor]:
        source = x if result == "rowwise" else x.T.contiguous()
        scales, codes = to_mx(source, format.element.dtype, format.block_length, rule)
        scales = scales.view(torch.uint8)  # Inductor cannot store E8M0 on a CPU
        if swizzled:
            scales = to_blocked(scales)
        if result == "columnwise":
            return codes.T.contiguous(), scales if swizzled else scales.T.contiguous()
        return codes, scales

    return _compile(lambda x: [one(x, result) for result in results])


def decode(
    format: Format, layout: Layout, dtype: torch.dtype
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """For rowwise codes, and scales as `uint8`."""
    from torchao.prototype.mx_formats.mx_tensor import to_dtype
    from torchao.prototype.mx_formats.utils import from_blocked

    def run(codes: torch.Tensor, scales: torch.Tensor) -> Any:
        if layout == "swizzled":
            scales = from_blocked(scales, codes.shape[0], codes.shape[1] // format.block_length)
        return to_dtype(codes, scales, format.element.dtype, format.block_length, dtype)

    return _compile(run)


def swizzle(
    shape: tuple[int, int], direction: Direction, inverse: bool, device: torch.device
) -> Callable[[torch.Tensor], torch.Tensor]:
    """For one `uint8` tensor whose linear side has `shape`."""
    from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

    def lines(scales: torch.Tensor) -> torch.Tensor:
        return scales if direction == "rowwise" else scales.T

    if inverse:
        extents = shape if direction == "rowwise" else shape[::-1]
        return _compile(lambda flat: lines(from_blocked(flat, *extents)).contiguous())
    if device.type == "cuda":
        return lambda scales: to_blocked(lines(scales), use_triton_kernel=True)
    return _compile(lambda scales: to_blocked(lines(scales)))


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # past its limit of recompilations, Dynamo would run the peer eagerly
    return torch.compile(function, fullgraph=True, dynamic=False)
