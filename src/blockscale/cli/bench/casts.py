"""Casts and decodes, on rotating buffers so that the cache is cold."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...layouts import Direction
from ...ops import dequantize, quantize, quantize_both
from ...tensor import QuantizedTensor
from ...testing import assert_same_bytes, reference_dequantize, reference_quantize
from . import peers
from .cases import Case, Contest, HostCalls, Rival, streams
from .timing import Call

#: The results of each cast.
_CASTS = {
    "rowwise": ("rowwise",),
    "columnwise": ("columnwise",),
    "both": ("rowwise", "columnwise"),
    "transposed": ("transposed",),
    "both-transposed": ("rowwise", "transposed"),
}
_DECODES: dict[str, Direction] = {"dequantize": "rowwise", "dequantize-columnwise": "columnwise"}
OPERATIONS = (*_CASTS, *_DECODES)
TAKES_LISTS = TAKES_GROUPS = False
HAS_FORMAT = True

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
#: From this size two inputs keep the cache cold, and eight would not fit on every GPU.
_LARGE_ELEMENTS = 1 << 27


def contest(case: Case, device: torch.device) -> Contest:
    inputs = 2 if case.shape[0] * case.shape[1] >= _LARGE_ELEMENTS else 8
    laps = 8 if device.type == "cuda" else 1
    workloads = [_Workload(case, device) for _ in range(inputs)]
    workloads[0].check()

    def peer() -> Rival | None:
        calls = _peer_calls(workloads) if peers.installed() else None
        return None if calls is None else Rival(calls * laps, _agrees(workloads[0], calls[0]))

    roofs, roof_bytes = zip(*(workload.roofs() for workload in workloads), strict=True)
    return Contest(
        [workload.call for workload in workloads] * laps,
        workloads[0].nbytes,
        [list(calls) * laps for calls in zip(*roofs, strict=True)],
        roof_bytes[0],
        peer,
    )


def host_calls(case: Case, device: torch.device) -> HostCalls:
    """On a CPU the kernel runs inside the call, so there the tensor is a single block."""
    tiny = _Workload(case._replace(shape=(128, 128) if device.type == "cuda" else (1, 32)), device)
    return HostCalls(tiny.call, tiny.allocating)


class _Workload:
    """One random input of a case, and outputs for it."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.x = x = torch.randn(case.shape, dtype=case.dtype, device=device)
        operation, format, layout = case.operation, case.format.name, case.layout
        self.allocating: functools.partial[Any]
        if operation in _DECODES:
            q = quantize(x, format, direction=_DECODES[operation], layout=layout)
            self.allocating = functools.partial(dequantize, q)
            self.quantized, self.out = (q,), x
        elif operation.startswith("both"):
            transposed = operation == "both-transposed"
            self.allocating = functools.partial(
                quantize_both, x, format, layout=layout, transposed=transposed
            )
            self.quantized = self.out = self.allocating()
        else:
            source, direction = self._source(operation)
            self.allocating = functools.partial(
                quantize, source, format, direction=direction, layout=layout
            )
            self.out = self.allocating()
            self.quantized = (self.out,)
        self.call: Call = functools.partial(self.allocating, out=self.out)

    quantized: tuple[QuantizedTensor, ...]
    out: Any

    def _source(self, result: str) -> tuple[torch.Tensor, Direction]:
        source = self.x.T if result == "transposed" else self.x
        return source, "columnwise" if result == "columnwise" else "rowwise"

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + sum(q.nbytes for q in self.quantized)

    def check(self) -> None:
        """A fast kernel that is wrong is no result."""
        if self.case.operation in _DECODES:
            self.x.fill_(torch.nan)
            self.call()
            assert_same_bytes(self.x, reference_dequantize(self.quantized[0]))
            return
        for q in self.quantized:
            for buffer in q._buffers:
                buffer.fill_(0xFF)
        self.call()
        for q, result in zip(self.quantized, _CASTS[self.case.operation], strict=True):
            source, direction = self._source(result)
            expected = reference_quantize(source, q.format, direction=direction, layout=q.layout)
            assert_same_bytes(q, expected)

    def roofs(self) -> tuple[list[Call], int]:
        x = self.x
        if x.device.type != "cuda":
            return [functools.partial(torch.zeros_like(x).copy_, x)], 2 * x.nbytes
        from ...gpu.stream import FROM_MEMORY

        tensors = [x.view(_INTEGERS[x.element_size()]), *(q._buffers[0] for q in self.quantized)]
        if self.case.operation in _DECODES:
            tensors.reverse()
        size = x.numel() // 16 * 16  # an odd end would make every access narrow
        return streams(tensors, size, FROM_MEMORY), size * sum(t.element_size() for t in tensors)


def _peer_calls(workloads: list[_Workload]) -> list[Call] | None:
    operation, (rows, columns), format, layout, dtype, *_ = workloads[0].case
    results = _CASTS.get(operation) or (_DECODES[operation],)
    lengths = [columns if result == "rowwise" else rows for result in results]
    if operation == "dequantize-columnwise" or dtype == torch.float16:
        return None
    if any(length % format.block_length for length in lengths):
        return None
    if operation == "dequantize":
        decode = peers.decode(format, layout, dtype)
        return [
            functools.partial(decode, w.quantized[0].data, w.quantized[0]._buffers[1])
            for w in workloads
        ]
    cast = peers.cast(format, layout, results)
    return [functools.partial(cast, workload.x) for workload in workloads]


def _agrees(workload: _Workload, call: Call) -> bool:
    """Whether the peer gives the bytes that `workload.call` left in the outputs."""
    theirs: Any = call()
    if workload.case.operation in _DECODES:
        return torch.equal(theirs, workload.x)
    return all(
        torch.equal(their.view(torch.uint8).flatten(), our.flatten())
        for pair, q in zip(theirs, workload.quantized, strict=True)
        for their, our in zip(pair, q._buffers, strict=True)
    )
