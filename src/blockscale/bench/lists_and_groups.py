"""Casts of groups and of lists. The groups' sizes are uneven, with the case's rows on average."""

import functools
import itertools
from typing import Any

import torch

from ..ops import dequantize, quantize, quantize_grouped
from ..tensor import QuantizedTensor
from ..testing import assert_same_bytes
from .cases import Case, Contest, HostCalls, memory_roofs, rotating
from .casts import CASTS, cast_of
from .timing import Call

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
    workloads = [workload(case, device) for _ in range(whole.rotation)]
    return rotating(workloads, device, lambda: None, (whole.shape, case.bits, workloads[0].outputs))


def host_calls(case: Case, device: torch.device) -> HostCalls:
    tiny = workload(case.tiny(device), device)
    return HostCalls(tiny.call, tiny.allocating, repeats=50)


class _Workload:
    """All the groups or tensors of a case, as the rows of one random matrix."""

    call: Call
    allocating: functools.partial[Any]
    quantized: list[QuantizedTensor]
    outputs = 1

    def __init__(self, case: Case, device: torch.device) -> None:
        assert case.count is not None
        self.case, self.count = case, case.count
        rows, columns = case.shape
        self.x = torch.randn(case.count * rows, columns, dtype=case.dtype, device=device)

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + sum(q.nbytes for q in self.quantized)

    def roofs(self) -> tuple[list[Call], int]:
        size = self.x.numel() * self.case.format.element.bits // 8
        codes = [self.x.new_empty(size, dtype=torch.uint8) for _ in range(self.outputs)]
        return memory_roofs(self.x, codes, self.case.bits, self.case.decodes)


class _Groups(_Workload):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.sizes = uneven_sizes(self.count, len(self.x))
        self.options: dict[str, Any] = {"direction": case.direction, "layout": case.scale_layout}
        self.allocating = functools.partial(
            quantize_grouped, self.x, self.sizes.to(device), case.format, **self.options
        )
        out: Any = self.allocating()
        self.quantized = [out]
        if case.decodes:
            self.allocating, out = functools.partial(dequantize, out), torch.empty_like(self.x)
        self.call = functools.partial(self.allocating, out=out)

    def check(self) -> None:
        """Against a loop over single casts."""
        (q,) = self.quantized
        self.call()
        singles = [quantize(x, q.format, **self.options) for x in self.x.split(self.sizes.tolist())]
        for name in ("data", "scales"):
            expected = torch.cat([single._parts()[name] for single in singles])
            assert_same_bytes(q._parts()[name][: len(expected)], expected)
        assert_same_bytes(dequantize(q), torch.cat([dequantize(single) for single in singles]))


class _List(_Workload):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.outputs = len(CASTS[case.operation])
        self.xs = [x.T if case.operation == "transposed" else x for x in self.x.chunk(self.count)]
        self.cast = functools.partial(cast_of(case), format=case.format)
        self.allocating = functools.partial(self.cast, self.xs)
        self.out = self.allocating()
        self.quantized = [*itertools.chain(*self.out)] if self.outputs == 2 else self.out
        self.call = functools.partial(self.allocating, out=self.out)

    def check(self) -> None:
        """Against a loop over single casts."""
        self.call()
        for x, out in zip(self.xs, self.out, strict=True):
            assert_same_bytes(out, self.cast(x))


def workload(case: Case, device: torch.device) -> _Groups | _List:
    return (_Groups if case.grouped else _List)(case, device)
