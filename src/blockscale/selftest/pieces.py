"""Casts of groups and of lists against loops over single casts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from ..bench import pieces
from ..bench.cases import Case
from ..formats import FORMATS

_TRIALS = (
    (True, "rowwise", "nvfp4"),
    (True, "columnwise", "mxfp8"),
    (False, "rowwise", "fp8"),
    (False, "both-transposed", "mxfp4"),
)


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    for grouped, operation, format in _TRIALS:
        case = Case(operation, (48, 160), FORMATS[format], count=5, grouped=grouped)
        name = f"{'groups' if grouped else 'list'} {format} {operation}"
        yield name, functools.partial(_check, case, device)


def _check(case: Case, device: torch.device) -> None:
    pieces.workload(case, device).check()
