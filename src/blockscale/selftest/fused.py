"""Fused casts against torch's operations in fp32, and against a cast of their own output."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from ..bench import fused
from ..bench.cases import Case
from ..formats import FORMATS


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each is a compilation, so operations, formats and shapes take turns."""
    turns = fused.OPERATIONS, ("mxfp8", "mxfp4", "fp8_1x128"), ((128, 256), (131, 150))
    for function, operation, format, shape in zip(
        fused.FUNCTIONS, *map(itertools.cycle, turns), strict=False
    ):
        case = Case(operation, shape, FORMATS[format], function=function)
        yield (
            f"{function} {format} {operation} {shape[0]}x{shape[1]}",
            functools.partial(_check, case, device),
        )


def _check(case: Case, device: torch.device) -> None:
    fused.Workload(case, device).check()
