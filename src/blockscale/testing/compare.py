"""Byte comparisons that say where the first difference is."""

from __future__ import annotations

import torch

from ..layouts import block_axis
from ..tensor import QuantizedTensor
from .backends import linear_parts
from .tensor import TestTensor

_Comparable = QuantizedTensor | TestTensor | torch.Tensor
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bytes(actual: _Comparable, expected: _Comparable) -> None:
    """Raise `AssertionError` unless both hold the same bytes, on whatever devices.

    For quantized tensors it names the first block that differs, with its scale and codes on both
    sides; swizzle padding counts too. Plain tensors are compared bit for bit, so signs of zero
    and NaNs matter. The guards of a `TestTensor` are checked as well.
    """
    actual, expected = _checked(actual), _checked(expected)
    if isinstance(actual, QuantizedTensor) and isinstance(expected, QuantizedTensor):
        _compare_fields(actual, expected, "format", "direction", "layout", "shape")
        _compare_blocks(actual, expected.to(actual.device))
    elif isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        _compare_fields(actual, expected, "dtype", "shape")
        _compare_elements(actual.detach(), expected.detach().to(actual.device))
    else:
        raise TypeError(
            "assert_same_bytes takes two quantized or two plain tensors, "
            f"got {type(actual).__name__} and {type(expected).__name__}"
        )


def _checked(value: _Comparable) -> QuantizedTensor | torch.Tensor:
    if isinstance(value, TestTensor):
        value.check_guards()
        return value.quantized
    return value


def _compare_fields(actual: object, expected: object, *fields: str) -> None:
    for field in fields:
        got, wanted = getattr(actual, field), getattr(expected, field)
        if got != wanted:
            raise AssertionError(f"{field} is {got}, expected {wanted}")


def _first(differs: torch.Tensor) -> tuple[int, ...]:
    flat = differs.flatten().to(torch.uint8).argmax().cpu()
    return tuple(int(i) for i in torch.unravel_index(flat, differs.shape or (1,)))[: differs.dim()]


def _compare_elements(actual: torch.Tensor, expected: torch.Tensor) -> None:
    size = actual.element_size()
    bits = [tensor.view(_INTEGERS[size]) for tensor in (actual, expected)]
    differs = bits[0] != bits[1]
    if differs.any():
        index = _first(differs)
        got, wanted = (
            f"{tensor[index].item()} (0x{int(raw[index]) % 256**size:0{2 * size}X})"
            for tensor, raw in zip((actual, expected), bits, strict=True)
        )
        raise AssertionError(
            f"{int(differs.sum())} of {differs.numel()} elements differ; "
            f"the first, at {list(index)}, is {got}, expected {wanted}"
        )


def _compare_blocks(actual: QuantizedTensor, expected: QuantizedTensor) -> None:
    if all(map(torch.equal, actual._buffers, expected._buffers)):
        return
    axis, length = block_axis(actual.direction), actual.format.block_length
    (codes, scales), (wanted_codes, wanted_scales) = linear_parts(actual), linear_parts(expected)
    wrong = (codes != wanted_codes).movedim(axis, 1)
    wrong = torch.nn.functional.pad(wrong, (0, -wrong.shape[1] % length))
    differs = wrong.unflatten(1, (-1, length)).any(2).movedim(1, axis) | (scales != wanted_scales)
    if not differs.any():
        got, wanted = actual._buffers[1], expected._buffers[1]
        (byte,) = _first(got != wanted)
        raise AssertionError(
            f"the blocks agree, but the swizzle's padding at byte {byte} is "
            f"{int(got[byte]):02X}, expected {int(wanted[byte]):02X}"
        )

    block = _first(differs)
    line, start = block[1 - axis], block[axis] * length
    stop = min(start + length, codes.shape[axis])
    place = f"[{line}, {start}:{stop}]" if axis == 1 else f"[{start}:{stop}, {line}]"

    def describe(codes: torch.Tensor, scales: torch.Tensor) -> str:
        block_codes = bytes(codes.select(1 - axis, line)[start:stop].tolist())
        return f"scale {int(scales[block]):02X}, codes {block_codes.hex(' ').upper()}"

    raise AssertionError(
        f"{int(differs.sum())} of {differs.numel()} blocks differ; "
        f"the first is block {list(block)}, elements {place}\n"
        f"  actual:   {describe(codes, scales)}\n"
        f"  expected: {describe(wanted_codes, wanted_scales)}"
    )
