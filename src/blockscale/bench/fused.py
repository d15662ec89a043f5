"""Fused casts, beside torch's operation followed by our cast, and beside the compiled peer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .. import fused
from ..jobs.casts import LONGEST_BLOCK
from ..ops import amax
from . import peers, verify
from .cases import Case, Contest, HostCalls, Rival, memory_roofs, rotating
from .casts import CASTS, cast_of
from .timing import Call

OPERATIONS = tuple(CASTS)
TAKES_LISTS, TAKES_GROUPS, HAS_FORMAT = False, False, True
OPTIONS = ("amax_given",)


class _Function(NamedTuple):
    ours: Callable[..., Any]
    in_torch: Callable[..., torch.Tensor]
    #: The width of each matrix that it reads, in widths of its values, and then its vectors.
    widths: tuple[float, ...] = (1,)
    vectors: int = 0


def _functions(name: str, suffix: str, **options: str) -> dict[str, _Function]:
    gated = {"silu": "swiglu", "gelu": "geglu"}[name]
    forward = functools.partial(getattr(F, name), **options)
    backward = functools.partial(getattr(torch.ops.aten, f"{name}_backward"), **options)

    def glu(x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return torch.mul(forward(gate), up)

    def glu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return torch.cat([backward(grad * up, gate), grad * forward(gate)], dim=-1)

    table: dict[str, Any] = {
        name: (forward, (1,)),
        gated: (glu, (2,)),
        f"{name}_backward": (backward, (1, 1)),
        f"{gated}_backward": (glu_backward, (0.5, 1)),
    }
    return {
        key + suffix: _Function(functools.partial(getattr(fused, key), **options), *rest)
        for key, rest in table.items()
    }


FUNCTIONS = _functions("silu", "") | _functions("gelu", "")
FUNCTIONS |= _functions("gelu", "_tanh", approximate="tanh") | {
    "rms_norm": _Function(fused.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), vectors=1),
    "layer_norm": _Function(
        fused.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), vectors=2
    ),
    "bias_backward": _Function(fused.bias_backward, lambda grad: grad),
}


def contest(case: Case, device: torch.device) -> Contest:
    workloads = [Workload(case, device) for _ in range(case.rotation)]
    first = workloads[0]

    def peer() -> Rival | None:
        if not peers.has(case, first.results):
            return None
        cast = peers.cast(case.format, case.scale_layout, first.results, device, first.unfused)
        return Rival([functools.partial(cast, w.inputs, w.amax) for w in workloads], None)

    contest = rotating(workloads, device, peer, (case.shape, first.bits, len(first.results)))
    laps = len(contest.ours) // len(workloads)
    return contest._replace(two_steps=[workload.two_steps for workload in workloads] * laps)


def host_calls(case: Case, device: torch.device) -> HostCalls:
    tiny = Workload(case.tiny(device), device)
    return HostCalls(tiny.call, tiny.allocating)


class Workload:
    """Random inputs of a case, whose shape is that of the function's values, and outputs."""

    def __init__(self, case: Case, device: torch.device) -> None:
        assert case.function is not None
        self.case, self.function = case, FUNCTIONS[case.function]
        self.results = CASTS[case.operation]
        self.sums = case.function == "bias_backward"
        rows, columns = case.shape
        shapes = [(rows, int(width * columns)) for width in self.function.widths]
        shapes_and_vectors = *shapes, *[(columns,)] * self.function.vectors
        self.inputs = [torch.randn(s, dtype=case.dtype, device=device) for s in shapes_and_vectors]
        self.amax = amax(self.function.in_torch(*self.inputs)) if case.amax_given else None
        direction = "both" if len(self.results) == 2 else self.results[0]
        self.allocating: functools.partial[Any] = functools.partial(
            self.function.ours,
            *self.inputs,
            case.format,
            direction="columnwise" if direction == "transposed" else direction,
            transposed="transposed" in self.results,
            layout=case.scale_layout,
            amax=self.amax,
        )
        self.out = self.allocating()[0] if self.sums else self.allocating()
        self.quantized: Any = self.out if direction == "both" else (self.out,)
        self.nbytes = self.read_bytes + sum(q.nbytes for q in self.quantized)
        self.call: Call = functools.partial(self.allocating, out=self.out)

    def unfused(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The values, and any further result."""
        values = self.function.in_torch(*inputs)
        return (values, values.sum(0, dtype=torch.float32)) if self.sums else (values,)

    def two_steps(self) -> object:
        values = self.unfused(self.inputs)[0]
        source = values.T if self.case.operation == "transposed" else values
        return cast_of(self.case)(source, self.case.format, amax=self.amax, out=self.out)

    @property
    def read_bytes(self) -> int:
        """A norm reads its input once more unless a tile holds whole rows."""
        in_rows = self.results == ("rowwise",) and self.case.format.block_lines <= 1
        twice = self.function.vectors and not (in_rows and self.case.shape[1] <= LONGEST_BLOCK)
        return sum(x.nbytes for x in self.inputs if x.dim() == 2) * (2 if twice else 1)

    @property
    def bits(self) -> tuple[int, int]:
        """For each of the values: read, and written."""
        rows, columns = self.case.shape
        return 8 * self.read_bytes // (rows * columns), self.case.format.element.bits

    def check(self) -> None:
        exact = self.function.in_torch(*(x.float() for x in self.inputs))
        if self.sums:
            values, sums = self.inputs[0], self.allocating()[1]
            torch.testing.assert_close(sums, exact.sum(0), rtol=1e-4, atol=1e-4 * len(exact) ** 0.5)
        else:
            values = self.allocating(return_output=True)[1]
            torch.testing.assert_close(values.float(), exact, rtol=2**-7, atol=1e-5)
        if self.amax is not None:
            self.amax.copy_(amax(values))
        self.call()
        for number, (q, result) in enumerate(zip(self.quantized, self.results, strict=True)):
            verify.cast(q, values.T if result == "transposed" else values, number, None, None)

    def roofs(self) -> tuple[list[Call], int]:
        source = self.inputs[0].new_empty(self.read_bytes, dtype=torch.uint8).random_()
        return memory_roofs(source, [q._raw_data for q in self.quantized], self.bits)
