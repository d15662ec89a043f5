"""Rounds a matrix so that its outputs change least on the inputs that it was seen to get.

With the inputs' Hessian H = A^T A and A lower triangular, the loss of a row's error e is |A e|^2.
Term j of that depends on the columns up to j alone. So the columns are rounded in turn, each to
where its term is least, which makes up for the errors before it. This is GPTQ without an inverse.
Matrices are held transposed here, `[in, out]`, so that a column is contiguous.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...formats import E4M3, Element, Format
from ...ops import quantize
from ...tensor import QuantizedTensor
from .hessian import Factor

#: Columns that get the errors of all earlier ones in one large product.
_PANEL = 256
#: The columns that are ordered together, where scales do not decide that.
_LEAST_BLOCK = 16
_EXPONENT_BITS = 0x7F800000
_LARGEST_E8M0 = 254

#: From a block's index in the matrix, its `[block, out]` values and its corner of A: its scales.
_Scales = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]


def block_of(format: Format) -> int:
    """How many columns must be rounded in a row, since they share a scale that is chosen."""
    return format.block_length if format.has_byte_scales else _LEAST_BLOCK


def round_matrix(
    weight: torch.Tensor, factor: Factor, format: Format, amax: torch.Tensor | None
) -> QuantizedTensor:
    """`weight` is `[out, in]` in fp32, and `amax` is for a format with a global scale."""
    rows, columns = weight.shape
    if format.has_byte_scales and format.block_lines == 1:
        stored = weight.new_empty((len(factor.corners), rows), dtype=torch.uint8)
        tensor_scale = quantize(weight[:1], _first_rule(format), amax=amax).tensor_scale
        scales, choose = stored.T, _search(format, amax, tensor_scale, stored)
    else:  # scales span several blocks or rows, so they are settled first
        plain = quantize(weight, format, amax=amax)
        scales, tensor_scale, choose = plain._raw_scales, plain.tensor_scale, _settled(plain)
    padded = F.pad(weight.T, (0, 0, 0, len(factor.order) - columns))
    elements = _round_columns(padded[factor.order], factor, format.element, choose)
    data = _encode(elements[factor.order.argsort()[:columns]].T, format.element)
    if format.has_byte_scales:
        scales = scales.contiguous()
    return QuantizedTensor.from_buffers(
        data, scales, format, shape=weight.shape, dtype=weight.dtype, tensor_scale=tensor_scale
    )


def _round_columns(
    weight: torch.Tensor, factor: Factor, element: Element, choose: _Scales
) -> torch.Tensor:
    """The elements' values, without their scales. All is in the factor's order."""
    size, feedback = factor.corners.shape[1], factor.feedback
    errors, elements = weight, torch.empty_like(weight)  # a block's errors replace its values
    block, correction = _Block(weight[:size], element), factor.correction(weight)
    for panel in range(0, len(weight), _PANEL):
        wanted = weight[panel : panel + _PANEL]
        wanted = wanted.addmm(feedback[panel : panel + _PANEL, :panel], errors[:panel])
        if correction is not None:
            wanted += correction[panel : panel + _PANEL]
        for first, values in zip(range(panel, len(weight), size), wanted.split(size), strict=False):
            end, place = first + size, first // size
            values.addmm_(feedback[first:end, panel:first], errors[panel:first])
            scales = choose(factor.blocks[place], values, factor.corners[place])
            elements[first:end] = block.round(values, scales, factor.within[place])
            errors[first:end].addcmul_(elements[first:end], scales, value=-1)
    return elements


class _Block:
    """Rounds the columns of one block in turn. That is a hundred tiny operations on the same
    buffers, so their views are made once, and a GPU replays them as a graph."""

    def __init__(self, like: torch.Tensor, element: Element) -> None:
        self._element, self._scratch = element, torch.empty_like(like[0])
        self._values = values = torch.zeros_like(like)
        self._within = within = like.new_zeros(len(like), len(like))
        self._steps = [
            (values[j], values[j + 1 :], within[j + 1 :, j, None]) for j in range(len(like))
        ]
        self._replay = _as_graph(self._in_turn, like.device) if like.is_cuda else None

    def round(
        self, values: torch.Tensor, scales: torch.Tensor, within: torch.Tensor
    ) -> torch.Tensor:
        """`within` is the block's corner of A with a unit diagonal, less that diagonal."""
        scaled = values / scales
        # A column goes to scaled + within @ (scaled - rounded).
        torch.addmm(scaled, self._within.copy_(within), scaled, out=self._values)
        (self._replay or self._in_turn)()
        return self._values

    def _in_turn(self) -> None:
        for column, later, shares in self._steps:
            later.addcmul_(shares, _round_(column, self._element, self._scratch), value=-1)


def _as_graph(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """`torch.cuda.graph` would also empty the allocator's cache, for each matrix."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    return graph.replay


def _round_(values: torch.Tensor, element: Element, scratch: torch.Tensor) -> torch.Tensor:
    """To the element's nearest values, in place: a large addend pushes the lower bits out."""
    values.clamp_(-element.max, element.max)
    torch.bitwise_and(values.view(torch.int32), _EXPONENT_BITS, out=scratch.view(torch.int32))
    binade = scratch.clamp_min_(2.0 ** (1 - element.bias))
    addend = 1.5 * 2 ** (23 - element.mantissa_bits)
    return values.add_(binade, alpha=addend).sub_(binade, alpha=addend)


def _scale_values(
    stored: torch.Tensor, format: Format, tensor_scale: torch.Tensor | None
) -> torch.Tensor:
    values = stored.view(format.scale_dtype).float()
    return values if tensor_scale is None else values * tensor_scale


def _first_rule(format: Format) -> Format:
    """What gives the tensor scale, and the scales around which a search looks."""
    return format.with_default_rule if format.search_steps else format


def _search(
    format: Format, amax: torch.Tensor | None, tensor_scale: torch.Tensor | None, out: torch.Tensor
) -> _Scales:
    """Chooses among the rule's scales by the block's own Hessian, and notes the bytes in `out`."""
    first_rule = _first_rule(format)
    steps = torch.tensor(format.search_steps or (0,), device=out.device)[:, None]
    largest = E4M3.max_code if format.has_tensor_scale else _LARGEST_E8M0
    every_byte = torch.arange(largest + 1, dtype=torch.uint8, device=out.device)
    table = _scale_values(every_byte, format, tensor_scale)
    scaled, rounded, scratch = table.new_empty(3, format.block_length, len(steps), out.shape[1])

    def choose(index: int, values: torch.Tensor, corner: torch.Tensor) -> torch.Tensor:
        first = quantize(values, first_rule, direction="columnwise", amax=amax)._raw_scales
        candidates = (first + steps).clamp_(1, largest)
        scales = table[candidates]
        torch.div(values[:, None], scales, out=scaled)
        errors = scaled.sub_(_round_(rounded.copy_(scaled), format.element, scratch))
        terms = torch.mm(corner, errors.flatten(1), out=scratch.flatten(1))
        losses = terms.square_().sum(0).view_as(scales).mul_(scales.square())
        out[index] = chosen = candidates.gather(0, losses.min(0, keepdim=True).indices)[0]
        return table[chosen]

    return choose


def _settled(plain: QuantizedTensor) -> _Scales:
    format, (rows, columns) = plain.format, plain.shape
    scales = _scale_values(plain._raw_scales, format, plain.tensor_scale)
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)  # NVFP4's may be zero
    if not format.has_byte_scales:
        scales = scales.repeat_interleave(format.block_lines or rows, dim=0)[:rows]
    by_block, size = scales.T.contiguous(), block_of(format)
    return lambda index, *_: by_block[index * size // (format.block_length or columns)]


def _encode(values: torch.Tensor, element: Element) -> torch.Tensor:
    """The packed codes of a matrix of values that the element has."""
    if element.bits == 8:
        return values.to(element.dtype, memory_format=torch.contiguous_format)
    # Such an element is the bottom of E4M3's range, with zeros in its last bits.
    shift = E4M3.mantissa_bits - element.mantissa_bits
    wide = _encode(values * 2.0 ** (element.bias - E4M3.bias), E4M3).view(torch.uint8)
    codes = (wide & E4M3.nan_code) >> shift | (wide >> 7) * element.sign_bit
    groups = codes.unflatten(1, (-1, element.group)).unbind(-1)
    words = sum(part.int() << place * element.bits for place, part in enumerate(groups))
    assert isinstance(words, torch.Tensor)
    used = words[..., None].view(torch.uint8)[..., : element.group * element.bits // 8]
    return used.contiguous().flatten(1)
