"""One projection of all a layer's experts, packed."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...checks import check_no_line_scales
from ...formats import Format
from ...jobs.gemm import Buffers, as_floats
from ...tensor import Encoding, QuantizedTensor
from ..casts.dequantize import dequantize


class ExpertWeights(NamedTuple):
    """An expert's outputs are those of its **parts**, such as gate and up. Each part is a rowwise
    cast with scales of its own, as in a checkpoint."""

    #: Of each part.
    encoding: Encoding
    #: A part's, behind the axes `[experts, parts]`. fp32 may come as int32, as a layer holds it.
    buffers: Buffers

    @property
    def format(self) -> Format:
        return self.encoding.format

    @property
    def shape(self) -> tuple[int, int, int]:
        """Experts, outputs and inputs."""
        experts, parts, rows, _ = self.buffers[0].shape
        return experts, parts * rows, QuantizedTensor(self.encoding, (self.buffers[0],)).shape[-1]

    def between(self, first: int, end: int) -> "ExpertWeights":
        return ExpertWeights(self.encoding, [buffer[first:end] for buffer in self.buffers])

    def parts_of(self, expert: int) -> list[QuantizedTensor]:
        buffers = [buffer[expert].unbind() for buffer in as_floats(self.buffers)]
        return [QuantizedTensor(self.encoding, part) for part in zip(*buffers, strict=True)]

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        """In one launch, as a tensor that was cast in groups."""
        data, scales, *rest = (buffer.flatten(0, 1) for buffer in as_floats(self.buffers))
        (count, rows, _), shape = data.shape, self.shape
        encoding = self.encoding._replace(groups=(count, torch.int32))
        # Groups have room for the scales of any sizes.
        room, _ = encoding.specs((count * rows, shape[-1]))["scales"].shape
        if spare := room - len(scales := scales.flatten(0, 1)):
            scales = F.pad(scales, (0, 0, 0, spare))
        sizes = data.new_full((count,), rows, dtype=torch.int32)
        grouped = QuantizedTensor(encoding, (data.flatten(0, 1), scales, *rest, sizes))
        return dequantize(grouped, dtype).view(shape)


def stack(casts: Iterable[QuantizedTensor], experts: int, parts: int) -> ExpertWeights:
    """Copies alike casts with linear scales, one at a time and expert by expert."""
    stacked: list[torch.Tensor] = []
    for index, q in zip(range(experts * parts), casts, strict=True):
        check_no_line_scales(q.format, "packed experts")
        stacked = stacked or [b.new_empty(experts, parts, *b.shape) for b in q._buffers]
        for whole, buffer in zip(stacked, q._buffers, strict=True):
            whole[divmod(index, parts)] = buffer
    # Beside plain tokens, it does not matter by which rule the scales were found.
    return ExpertWeights(q._encoding._replace(format=q.format.with_default_rule), stacked)
