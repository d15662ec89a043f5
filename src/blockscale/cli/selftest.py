"""`blockscale selftest`: this machine's backend against the reference on the CPU."""

from __future__ import annotations

from typing import Annotated, Any

import torch
import typer

from ..formats import FORMATS, Format
from ..selftest import casts, fused, multi_tensor, pieces, swizzles
from . import common
from .resources import audit_resources, print_resources


def command(
    formats: common.FormatsOption = None,
    resources: Annotated[
        bool,
        typer.Option(
            "--resources",
            help="Instead, check offline that the kernels fit each GPU, sm_80 to sm_120.",
        ),
    ] = False,
    every_tile: Annotated[
        bool,
        typer.Option("--all", help="With --resources: cover the options of each tile on its own."),
    ] = False,
    archs: Annotated[
        list[int] | None,
        typer.Option(
            "--arch", help="With --resources: only this GPU, such as 90. May be repeated."
        ),
    ] = None,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Check that this machine's kernels give the reference's bytes (for all formats by default)."""
    with common.user_errors():
        if (every_tile or archs) and not resources:
            raise ValueError(f"{'--all' if every_tile else '--arch'} needs --resources")
        if resources and (formats or device):
            raise ValueError(
                "--resources covers every format and runs on no GPU: drop --format and --device"
            )
        if resources:
            report = audit_resources(every_tile, archs or ())
        else:
            report = selftest(common.parse_formats(formats, FORMATS), common.parse_device(device))
    if as_json:
        common.print_json(report)
    else:
        if resources:
            print_resources(report)
        else:
            typer.echo("{device}; {backend}; torch {torch}".format(**report))
        for failure in report["failures"]:
            typer.echo("FAILED {check}: {error}".format(**failure))
        typer.echo(f"{report['passed']} passed, {len(report['failures'])} failed")
    if report["failures"]:
        raise typer.Exit(1)


def selftest(formats: list[Format], device: torch.device) -> dict[str, Any]:
    checks = dict(casts.checks(formats, device))
    for family in (fused, pieces, swizzles, multi_tensor):
        checks.update(family.checks(device))
    failures = []
    for name in common.progress(list(checks), "Checking"):
        try:
            checks[name]()
        except Exception as error:  # a kernel that cannot compile or launch is a finding too
            failures.append({"check": name, "error": f"{type(error).__name__}: {error}"})
    passed = len(checks) - len(failures)
    return common.describe_machine(device) | {"passed": passed, "failures": failures}
