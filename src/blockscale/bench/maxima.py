"""`amax`, on rotating inputs so that the cache is cold."""

from __future__ import annotations

import functools
import math

import torch

from ..layouts import Direction, block_axis
from ..ops import amax
from ..testing import assert_same_bytes
from . import verify
from .cases import LAPS, Case, Contest, HostCalls, Rival, copy_roof, streams
from .timing import Call

_DIRECTIONS: dict[str, Direction] = {"amax": "rowwise", "amax-columnwise": "columnwise"}
OPERATIONS = tuple(_DIRECTIONS)
TAKES_LISTS = TAKES_GROUPS = HAS_FORMAT = False
OPTIONS = ("hadamard",)


def contest(case: Case, device: torch.device) -> Contest:
    inputs = [_input(case, device) for _ in range(case.rotation)]
    calls, laps = [_call(case, x) for x in inputs], LAPS[device.type]
    axis = block_axis(_DIRECTIONS[case.operation])
    expected = verify.find_amax(inputs[0], axis, case.hadamard)
    assert_same_bytes(calls[0](), expected)

    def peer() -> Rival | None:
        if case.hadamard:
            return None
        norms = [functools.partial(torch.linalg.vector_norm, x, math.inf) for x in inputs]
        return Rival([*norms] * laps, bool(norms[0]() == expected))

    roofs, roof_bytes = zip(*map(_roofs, inputs), strict=True)
    rounds = [list(calls) * laps for calls in zip(*roofs, strict=True)]
    key = "amax", case.shape, case.dtype
    return Contest([*calls] * laps, inputs[0].nbytes, rounds, roof_bytes[0], peer, key)


def host_calls(case: Case, device: torch.device) -> HostCalls:
    call = _call(case, _input(case.tiny(device), device))
    return HostCalls(call, call)


def _input(case: Case, device: torch.device) -> torch.Tensor:
    return torch.randn(case.shape, dtype=case.dtype, device=device)


def _call(case: Case, x: torch.Tensor) -> functools.partial[torch.Tensor]:
    return functools.partial(amax, x, case.hadamard, _DIRECTIONS[case.operation])


def _roofs(x: torch.Tensor) -> tuple[list[Call], int]:
    if x.device.type != "cuda":
        return copy_roof(x)
    from ..gpu.stream import FROM_MEMORY

    return streams([x, x.new_empty(16)], FROM_MEMORY, (16, 0))
