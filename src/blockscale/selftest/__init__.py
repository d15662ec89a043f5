"""This machine's kernels against the reference. Each check has a name, and raises on a fault."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..bench.figures import describe_machine
from ..formats import Format
from . import casts, multi_tensor, swizzles, workloads


def selftest(
    formats: list[Format], device: torch.device, progress: Callable[[list[str]], Iterable[str]]
) -> dict[str, Any]:
    """The report of `blockscale selftest`."""
    checks = dict(casts.checks(formats, device))
    for family in (workloads, swizzles, multi_tensor):
        checks.update(family.checks(device))
    failures = []
    for name in progress(list(checks)):
        try:
            checks[name]()
        except Exception as error:  # a kernel that cannot compile or launch is a finding too
            failures.append({"check": name, "error": f"{type(error).__name__}: {error}"})
    return describe_machine(device) | {"passed": len(checks) - len(failures), "failures": failures}
