"""`amax`, on rotating inputs so that the cache is cold."""

import functools
import math

import torch

from ..layouts import block_axis
from ..ops import amax
from ..testing import assert_same_bytes
from . import verify
from .cases import Case, Contest, HostCalls, Rival, memory_roofs, rotating
from .timing import Call

OPERATIONS = ("amax", "amax-columnwise")
TAKES_LISTS = TAKES_GROUPS = HAS_FORMAT = False
OPTIONS = ("hadamard",)


class _Workload:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.x = torch.randn(case.shape, dtype=case.dtype, device=device)
        self.case, self.nbytes = case, self.x.nbytes
        self.call = functools.partial(amax, self.x, case.hadamard, case.direction)

    def check(self) -> None:
        expected = verify.find_amax(self.x, block_axis(self.case.direction), self.case.hadamard)
        assert_same_bytes(self.call(), expected)

    def roofs(self) -> tuple[list[Call], int]:
        return memory_roofs(self.x, [self.x.new_empty(16)], (16, 0))


def contest(case: Case, device: torch.device) -> Contest:
    workloads = [_Workload(case, device) for _ in range(case.rotation)]

    def peer() -> Rival | None:
        if case.hadamard:
            return None
        norms = [functools.partial(torch.linalg.vector_norm, w.x, math.inf) for w in workloads]
        return Rival([*norms], bool(norms[0]() == workloads[0].call()))

    return rotating(workloads, device, peer, ("amax", case.shape, case.dtype))


def host_calls(case: Case, device: torch.device) -> HostCalls:
    call = _Workload(case.tiny(device), device).call
    return HostCalls(call, call)
