"""Fused casts, and casts of groups and of lists, by the checks that `bench` makes before timing."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from ..bench import fused, lists_and_groups
from ..bench.cases import Case
from ..formats import FORMATS

_SEVERAL = (
    ("groups", "rowwise", "nvfp4"),
    ("groups", "columnwise", "mxfp8"),
    ("list", "rowwise", "fp8"),
    ("list", "both-transposed", "mxfp4"),
)


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each is a compilation, so operations, formats and shapes take turns."""
    turns = fused.OPERATIONS, ("mxfp8", "mxfp4", "fp8_1x128"), ((128, 256), (131, 150))
    for function, operation, format, shape in zip(
        fused.FUNCTIONS, *map(itertools.cycle, turns), strict=False
    ):
        case = Case(operation, shape, FORMATS[format], function=function)
        name = f"{function} {format} {operation} {shape[0]}x{shape[1]}"
        yield name, functools.partial(_check, case, device)
    for kind, operation, format in _SEVERAL:
        case = Case(operation, (48, 160), FORMATS[format], count=5, grouped=kind == "groups")
        yield f"{kind} {format} {operation}", functools.partial(_check, case, device)


def _check(case: Case, device: torch.device) -> None:
    (fused.Workload if case.function else lists_and_groups.workload)(case, device).check()
