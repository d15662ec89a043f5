"""Casts and decodes against the reference on the CPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from ...formats import FLOAT_DTYPES, Format
from ...layouts import Direction, Layout
from ...ops import dequantize, fake_quantize, quantize, quantize_both
from ...testing import TestTensor, assert_same_bytes, reference_dequantize, reference_quantize

_LAYOUTS: tuple[Layout, ...] = ("linear", "swizzled")


def checks(formats: list[Format], device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    """Every operation on whole and on ragged tiles. Dtypes and layouts take turns, since each
    combination is a compilation."""
    operations: dict[str, Callable[[torch.Tensor, Format, Layout], None]] = {
        "rowwise": functools.partial(_single, "rowwise"),
        "columnwise": functools.partial(_single, "columnwise"),
        "transposed": lambda x, format, layout: _single("rowwise", x.T, format, layout),
        "both": functools.partial(_both, False),
        "both transposed": functools.partial(_both, True),
        "fake_quantize": _round_trip,
    }
    cases = itertools.product(
        enumerate(formats), enumerate(operations), enumerate(((512, 256), (131, 200)))
    )
    for (i, format), (j, operation), (k, shape) in cases:
        dtype, layout = FLOAT_DTYPES[(i + j + k) % 3], _LAYOUTS[(i + j // 2 + k) % 2]
        name = f"{format.name} {operation} {shape[0]}x{shape[1]} {dtype} {layout}"
        x = _sample(shape, dtype).to(device)
        yield name, functools.partial(operations[operation], x, format, layout)


def _sample(shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    """Normal values of many magnitudes, then 16-bit patterns in order: all, if there is room."""
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-20, 12, (shape[0], 1), generator=generator)
    x = (torch.randn(shape, generator=generator) * 2.0**exponents).to(dtype)
    tail = x.view(-1)[x.numel() // 2 :]
    patterns = torch.linspace(-(2**15), 2**15 - 1, len(tail), dtype=torch.float64).to(torch.int16)
    tail.copy_(patterns.view(torch.float16 if dtype == torch.float16 else torch.bfloat16))
    return x


def _guarded(x: torch.Tensor, format: Format, direction: Direction, layout: Layout) -> TestTensor:
    return TestTensor(
        x.shape, format, direction=direction, layout=layout, dtype=x.dtype, device=x.device
    )


def _single(direction: Direction, x: torch.Tensor, format: Format, layout: Layout) -> None:
    out = _guarded(x, format, direction, layout)
    quantize(x, format, direction=direction, layout=layout, out=out.quantized)
    expected = reference_quantize(x.cpu(), format, direction=direction, layout=layout)
    assert_same_bytes(out, expected)
    assert_same_bytes(dequantize(out.quantized), reference_dequantize(expected))


def _both(transposed: bool, x: torch.Tensor, format: Format, layout: Layout) -> None:
    wanted: list[tuple[torch.Tensor, Direction]] = [(x, "rowwise")]
    wanted.append((x.T, "rowwise") if transposed else (x, "columnwise"))
    outs = [_guarded(source, format, direction, layout) for source, direction in wanted]
    quantize_both(
        x, format, layout=layout, transposed=transposed, out=[out.quantized for out in outs]
    )
    for out, (source, direction) in zip(outs, wanted, strict=True):
        assert_same_bytes(
            out, reference_quantize(source.cpu(), format, direction=direction, layout=layout)
        )


def _round_trip(x: torch.Tensor, format: Format, layout: Layout) -> None:
    assert_same_bytes(
        fake_quantize(x, format), reference_dequantize(reference_quantize(x.cpu(), format))
    )
