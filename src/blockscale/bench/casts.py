"""Casts and decodes, on rotating buffers so that the cache is cold."""

import functools
from typing import Any

import torch

from ..layouts import Direction
from ..ops import amax, dequantize, quantize, quantize_both
from ..reference import codec
from ..tensor import QuantizedTensor
from ..testing import assert_same_bytes
from . import cases, peers, verify
from .cases import Case, Contest, HostCalls, Rival, memory_roofs, rotating
from .timing import Call

#: The results of each cast.
CASTS = {
    "rowwise": ("rowwise",),
    "columnwise": ("columnwise",),
    "both": ("rowwise", "columnwise"),
    "transposed": ("transposed",),
    "both-transposed": ("rowwise", "transposed"),
}
_DECODES = {"dequantize": ("rowwise",), "dequantize-columnwise": ("columnwise",)}
OPERATIONS = (*CASTS, *_DECODES)
TAKES_LISTS = TAKES_GROUPS = False
HAS_FORMAT = True
OPTIONS = cases.OPTIONS


def contest(case: Case, device: torch.device) -> Contest:
    workloads = [_Workload(case, device) for _ in range(case.rotation)]
    peer = functools.partial(_rival, workloads)
    return rotating(workloads, device, peer, (case.shape, case.bits, len(workloads[0].results)))


def host_calls(case: Case, device: torch.device) -> HostCalls:
    tiny = _Workload(case.tiny(device), device)
    return HostCalls(tiny.call, tiny.allocating)


def cast_of(case: Case) -> functools.partial[Any]:
    """It takes the matrix, or for "transposed" its transpose, and then the format."""
    if case.operation.startswith("both"):
        transposed = case.operation == "both-transposed"
        return functools.partial(quantize_both, transposed=transposed, layout=case.scale_layout)
    return functools.partial(quantize, direction=case.direction, layout=case.scale_layout)


class _Workload:
    """One random input of a case, and outputs for it."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.results = case, (CASTS | _DECODES)[case.operation]
        self.x = torch.randn(case.shape, dtype=case.dtype, device=device)
        self.options = self._options()
        source = self.x.T if case.operation == "transposed" else self.x
        self.allocating = functools.partial(cast_of(case), source, case.format.name, **self.options)
        out = self.allocating()
        self.quantized: tuple[QuantizedTensor, ...] = out if isinstance(out, tuple) else (out,)
        self.nbytes = self.x.nbytes + sum(q.nbytes for q in self.quantized)
        if case.decodes:
            self.allocating, out = functools.partial(dequantize, out), self.x
        self.call: Call = functools.partial(self.allocating, out=out)

    def _options(self) -> dict[str, Any]:
        case, x = self.case, self.x
        options: dict[str, Any] = {}
        if case.amax_given:
            direction: Direction = "rowwise" if self.results[-1] == "rowwise" else "columnwise"
            options["amax"] = amax(x, True, direction) if case.hadamard else amax(x)
            if case.hadamard and len(self.results) == 2:
                options["amax"] = amax(x), options["amax"]
        if case.delayed:
            options["scale"] = x.new_full((), case.format.element.max / 7, dtype=torch.float32)
            options["amax_out"] = x.new_zeros((), dtype=torch.float32)
        if case.hadamard:
            options["hadamard"] = True
        if case.stochastic:
            options["rounding"] = "stochastic"
            options["seed"] = torch.randint(2**63 - 1, (), device=x.device)
        return options

    def check(self) -> None:
        if self.case.decodes:
            self.x.fill_(torch.nan)
            self.call()
            verify.decode(self.x, self.quantized[0])
            return
        for q in self.quantized:
            for buffer in q._parts().values():
                buffer.fill_(0xFF)
        self.call()
        scale, seed = self.options.get("scale"), self.options.get("seed")
        for number, (q, result) in enumerate(zip(self.quantized, self.results, strict=True)):
            verify.cast(q, self.x.T if result == "transposed" else self.x, number, scale, seed)
        if self.case.delayed:
            expected = verify.find_amax(self.x, axis=1, hadamard=False)
            assert_same_bytes(self.options["amax_out"], expected)

    def roofs(self) -> tuple[list[Call], int]:
        codes = [q._raw_data for q in self.quantized]
        return memory_roofs(self.x, codes, self.case.bits, self.case.decodes)


def _rival(workloads: list[_Workload]) -> Rival | None:
    first = workloads[0]
    case = first.case
    if not peers.has(case, first.results):
        return None
    if case.decodes:
        function: Any = peers.decode(case.format, case.scale_layout, case.dtype)
        inputs: Any = [(_peer_codes(w.quantized[0]), w.quantized[0]._raw_scales) for w in workloads]
    else:
        function = peers.cast(case.format, case.scale_layout, first.results, first.x.device)
        inputs = [(w.x, w.options.get("amax")) for w in workloads]
    calls: list[Call] = [functools.partial(function, *pair) for pair in inputs]
    return Rival(calls, _agrees(first, calls[0]))


def _peer_codes(q: QuantizedTensor) -> torch.Tensor:
    """The peer gives a byte to each FP6 code."""
    element = q.format.element
    if element.bits == 8:
        return q.data
    return codec.unpack(q.data, element, q.shape[1]) if element.bits == 6 else q._raw_data


def _agrees(workload: _Workload, call: Call) -> bool:
    """Whether the peer gives the bytes that `workload.call` left in the outputs."""
    theirs: Any = call()
    if workload.case.decodes:
        return torch.equal(theirs, workload.x)

    def flat(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous().view(-1).view(torch.uint8)

    return all(
        torch.equal(flat(their), flat(our))
        for pair, q in zip(theirs, workload.quantized, strict=True)
        for their, our in zip(pair, (_peer_codes(q), q._raw_scales), strict=True)
    )
