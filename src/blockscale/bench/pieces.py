"""Casts of groups and of lists. The groups' sizes are uneven, with the case's rows on average."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from ..ops import dequantize, quantize, quantize_both, quantize_grouped
from ..tensor import QuantizedTensor
from ..testing import assert_same_bytes
from .cases import LAPS, Case, Contest, HostCalls, copy_roof, streams
from .casts import CASTS
from .timing import Call

LIST_OPERATIONS = tuple(CASTS)
GROUP_OPERATIONS = ("rowwise", "columnwise", "dequantize", "dequantize-columnwise")
HAS_FORMAT = True
OPTIONS = ()


def uneven_sizes(count: int, rows: int) -> torch.Tensor:
    """As a router gives them: some experts get several times the rows of others."""
    generator = torch.Generator().manual_seed(count)
    shares = torch.randn(count, generator=generator).mul(0.7).exp()
    return torch.multinomial(shares, rows, True, generator=generator).bincount(minlength=count)


def contest(case: Case, device: torch.device) -> Contest:
    assert case.count is not None
    whole = case._replace(shape=(case.count * case.shape[0], case.shape[1]))
    workloads, laps = [workload(case, device) for _ in range(whole.rotation)], LAPS[device.type]
    first = workloads[0]
    first.check()
    roofs, roof_bytes = zip(*(one.roofs() for one in workloads), strict=True)
    return Contest(
        [one.call for one in workloads] * laps,
        first.x.nbytes + sum(q.nbytes for q in first.quantized),
        [list(calls) * laps for calls in zip(*roofs, strict=True)],
        roof_bytes[0],
        lambda: None,
        (whole.shape, first.bits, first.outputs),
    )


def host_calls(case: Case, device: torch.device) -> HostCalls:
    tiny = workload(case.tiny(device), device)
    return HostCalls(tiny.call, tiny.allocating, repeats=50)


def workload(case: Case, device: torch.device) -> _Groups | _List:
    return (_Groups if case.grouped else _List)(case, device)


class _Workload:
    """All the pieces of a case, as the rows of one random matrix."""

    call: Call
    allocating: functools.partial[Any]
    quantized: list[QuantizedTensor]
    outputs = 1

    def __init__(self, case: Case, device: torch.device) -> None:
        assert case.count is not None
        self.case, self.count = case, case.count
        self.x = torch.randn(
            case.count * case.shape[0], case.shape[1], dtype=case.dtype, device=device
        )
        self.decodes = case.operation.startswith("dequantize")
        self.bits = (8 * case.dtype.itemsize, case.format.element.bits)[
            :: -1 if self.decodes else 1
        ]

    def roofs(self) -> tuple[list[Call], int]:
        if self.x.device.type != "cuda":
            return copy_roof(self.x)
        from ..gpu.stream import FROM_MEMORY

        size = self.x.numel() * self.case.format.element.bits // 8
        tensors = [
            self.x,
            *(self.x.new_empty(size, dtype=torch.uint8) for _ in range(self.outputs)),
        ]
        bits: Any = self.bits
        return streams(tensors[::-1] if self.decodes else tensors, FROM_MEMORY, bits)


class _Groups(_Workload):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.sizes = uneven_sizes(self.count, len(self.x))
        direction = "columnwise" if "columnwise" in case.operation else "rowwise"
        self.options: dict[str, Any] = {"direction": direction, "layout": case.scale_layout}
        self.allocating = functools.partial(
            quantize_grouped, self.x, self.sizes.to(device), case.format, **self.options
        )
        out: Any = self.allocating()
        self.quantized = [out]
        if self.decodes:
            self.allocating, out = functools.partial(dequantize, out), torch.empty_like(self.x)
        self.call = functools.partial(self.allocating, out=out)

    def check(self) -> None:
        """Against a loop over single casts."""
        (q,) = self.quantized
        self.call()
        singles = [quantize(x, q.format, **self.options) for x in self.x.split(self.sizes.tolist())]
        for part in (0, 1):
            expected = torch.cat([single._buffers[part] for single in singles])
            assert_same_bytes(q._buffers[part][: len(expected)], expected)
        assert_same_bytes(dequantize(q), torch.cat([dequantize(single) for single in singles]))


class _List(_Workload):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        results = CASTS[case.operation]
        self.outputs, self.xs = len(results), list(self.x.chunk(self.count))
        if len(results) == 2:
            cast: Any = functools.partial(quantize_both, transposed="transposed" in results)
        elif results == ("transposed",):
            cast, self.xs = quantize, [x.T for x in self.xs]
        else:
            cast = functools.partial(quantize, direction=results[0])
        self.cast = functools.partial(cast, format=case.format, layout=case.scale_layout)
        self.allocating = functools.partial(self.cast, self.xs)
        self.out = self.allocating()
        self.quantized = [*itertools.chain(*self.out)] if len(results) == 2 else self.out
        self.call = functools.partial(self.allocating, out=self.out)

    def check(self) -> None:
        """Against a loop over single casts."""
        self.call()
        for x, out in zip(self.xs, self.out, strict=True):
            assert_same_bytes(out, self.cast(x))
