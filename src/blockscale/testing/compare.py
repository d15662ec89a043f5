"""Byte comparisons that say where the first difference is."""

from typing import Any

import torch

from ..tensor import QuantizedTensor
from .backends import linear_parts
from .tensor import TestTensor

_Comparable = QuantizedTensor | TestTensor | torch.Tensor | tuple[QuantizedTensor, ...]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: The most codes of a block that a message shows.
_SHOWN = 32


def assert_same_bytes(actual: _Comparable, expected: _Comparable) -> None:
    """Raise `AssertionError` unless both hold the same bytes, on whatever devices.

    For quantized tensors it names the first block that differs, with its scale and codes on both
    sides; swizzle padding counts too. Plain tensors are compared bit for bit, so signs of zero
    and NaNs matter. The guards of a `TestTensor` are checked as well. Pairs are compared item by
    item.
    """
    actual, expected = _checked(actual), _checked(expected)
    if isinstance(actual, tuple) and isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bytes(*pair)
    elif isinstance(actual, QuantizedTensor) and isinstance(expected, QuantizedTensor):
        _compare_fields(actual, expected, "format", "direction", "layout", "hadamard", "shape")
        _compare_fields(actual._encoding, expected._encoding, "groups")
        _compare_blocks(actual, expected.to(actual.device))
    elif isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        _compare_fields(actual, expected, "dtype", "shape")
        _compare_elements(actual.detach(), expected.detach().to(actual.device))
    else:
        raise TypeError(
            "assert_same_bytes takes two quantized or two plain tensors, "
            f"got {type(actual).__name__} and {type(expected).__name__}"
        )


def _checked(value: _Comparable) -> Any:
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


def _raw(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.view(_INTEGERS[buffer.element_size()])


def _compare_part(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    try:
        _compare_elements(actual, expected)
    except AssertionError as error:
        raise AssertionError(f"in {name}, {error}") from None


def _compare_blocks(actual: QuantizedTensor, expected: QuantizedTensor) -> None:
    parts = {name: (part, expected._parts()[name]) for name, part in actual._parts().items()}
    unequal = [name for name, pair in parts.items() if not torch.equal(*map(_raw, pair))]
    if not unequal:
        return
    if actual.group_sizes is not None:
        _compare_part(unequal[0], *parts[unequal[0]])
    if "tensor_scale" in unequal and actual.format.has_line_scales:
        _compare_part("tensor_scale", *parts["tensor_scale"])
    if "tensor_scale" in unequal:
        got, wanted = map(_scale_text, parts["tensor_scale"])
        raise AssertionError(f"tensor_scale is {got}, expected {wanted}")
    format, axis = actual.format, actual._encoding.axis
    sides = [[part.movedim(axis, 1) for part in linear_parts(q)[:2]] for q in (actual, expected)]
    (codes, scales), (wanted_codes, wanted_scales) = sides
    # How many lines and elements of them one stored scale stands for.
    height = 1 if format.has_byte_scales else format.block_lines or max(1, codes.shape[0])
    length = format.block_length or max(1, codes.shape[1])
    padding = 0, scales.shape[1] * length - codes.shape[1], 0, len(scales) * height - len(codes)
    wrong = torch.nn.functional.pad(codes != wanted_codes, padding)
    wrong = wrong.reshape(len(scales), height, scales.shape[1], length)
    differs = (wrong.any(3).any(1) | (_raw(scales) != _raw(wanted_scales))).movedim(1, axis)
    if not differs.any():
        _compare_padding(*parts[unequal[0]], in_data="data" in unequal)

    block = _first(differs)
    outer, inner = block[1 - axis], block[axis]
    line, start = divmod(int(wrong[outer, :, inner].flatten().byte().argmax()), length)
    line, start = line + outer * height, inner * length + start // _SHOWN * _SHOWN
    stop = min(start + min(length, _SHOWN), codes.shape[1])
    place = f"[{line}, {start}:{stop}]" if axis == 1 else f"[{start}:{stop}, {line}]"

    def describe(codes: torch.Tensor, scales: torch.Tensor) -> str:
        shown = bytes(codes[line : line + 1, start:stop].flatten().tolist())
        return f"scale {_scale_text(scales[outer, inner])}, codes {shown.hex(' ').upper()}"

    raise AssertionError(
        f"{int(differs.sum())} of {differs.numel()} blocks differ; "
        f"the first is block {list(block)}, elements {place}\n"
        f"  actual:   {describe(codes, scales)}\n"
        f"  expected: {describe(wanted_codes, wanted_scales)}"
    )


def _scale_text(scale: torch.Tensor) -> str:
    if scale.dtype == torch.uint8:
        return f"{int(scale):02X}"
    return f"{float(scale)} (0x{int(_raw(scale)) % 2**32:08X})"


def _compare_padding(actual: torch.Tensor, expected: torch.Tensor, in_data: bool) -> None:
    got, wanted = actual.flatten(), expected.flatten()
    (byte,) = _first(got != wanted)
    padding = "a row's padding" if in_data else "the swizzle's padding"
    raise AssertionError(
        f"the blocks agree, but {padding} at byte {byte} is "
        f"{int(got[byte]):02X}, expected {int(wanted[byte]):02X}"
    )
