"""Swizzles, repeated on one set of buffers: scales are small, so they stay in the cache."""

import functools
from typing import Any

import torch

from ..layouts import block_axis, buffer_specs, check_layout
from ..ops import swizzle_scales, unswizzle_scales
from ..testing import assert_same_bytes, use_backend
from . import peers
from .cases import Case, Contest, HostCalls, Rival, copy_roofs

OPERATIONS = ("swizzle", "swizzle-columnwise", "unswizzle", "unswizzle-columnwise")
TAKES_LISTS = TAKES_GROUPS = HAS_FORMAT = True
OPTIONS = ()
_REPEATS = {"cuda": 200, "cpu": 8}


class _Workload:
    def __init__(self, case: Case, device: torch.device) -> None:
        check_layout(case.format, "swizzled")
        self.inverse = case.operation.startswith("un")
        specs = buffer_specs(case.format, case.shape, block_axis(case.direction), "linear")
        rows, columns = specs["scales"].shape
        count, sizes = case.count or 1, None
        if case.grouped:
            sizes = torch.full((count,), rows, dtype=torch.int32, device=device)
            rows, count = rows * count, 1
        self.shape = (rows, columns)
        self.linear = [
            torch.randint(1, 255, self.shape, dtype=torch.uint8, device=device)
            for _ in range(count)
        ]
        with use_backend("reference"):
            flat = [swizzle_scales(scales, case.direction, sizes) for scales in self.linear]
        self.sources, self.expected = (flat, self.linear) if self.inverse else (self.linear, flat)
        self.outs = [torch.full_like(tensor, 255) for tensor in self.expected]

        def as_passed(items: list[Any]) -> Any:
            return items if case.count and not case.grouped else items[0]

        function: Any = unswizzle_scales if self.inverse else swizzle_scales
        shapes = [as_passed([self.shape] * count)] if self.inverse else []
        self.allocating = functools.partial(
            function, as_passed(self.sources), *shapes, case.direction, sizes
        )
        self.call = functools.partial(self.allocating, as_passed(self.outs))


def contest(case: Case, device: torch.device) -> Contest:
    workload, repeats = _Workload(case, device), _REPEATS[device.type]
    workload.call()
    for out, expected in zip(workload.outs, workload.expected, strict=True):
        assert_same_bytes(out, expected)

    def peer() -> Rival | None:
        if case.grouped or not peers.installed():
            return None
        one = peers.swizzle(workload.shape, case.direction, workload.inverse, device)

        def call() -> list[torch.Tensor]:
            return [one(source) for source in workload.sources]

        return Rival([call] * repeats, all(map(torch.equal, call(), workload.expected)))

    # A swizzle must write its padding, but the inverse need not read it.
    linear_bytes = sum(tensor.nbytes for tensor in workload.linear)
    nbytes = linear_bytes + sum(tensor.nbytes for tensor in workload.expected)
    copy, kernels, moved = copy_roofs(nbytes, device)
    roofs = [[roof] * repeats for roof in kernels or [copy]]
    return Contest([workload.call] * repeats, nbytes, roofs, moved, peer)


def host_calls(case: Case, device: torch.device) -> HostCalls:
    workload = _Workload(case._replace(shape=(128, 128)), device)
    return HostCalls(workload.call, workload.allocating)
