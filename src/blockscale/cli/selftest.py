"""`blockscale selftest`: this machine's backend against the reference on the CPU."""

from typing import Annotated, Any

import typer
from typer import Option

from ..formats import FORMATS
from ..gpu.audit.report import audit
from ..selftest import selftest
from . import common


def command(
    formats: common.FormatsOption = None,
    resources: Annotated[
        bool,
        Option(
            "--resources",
            help="Instead, check offline that the kernels fit each GPU, sm_80 to sm_120.",
        ),
    ] = False,
    every_tile: Annotated[
        bool, Option("--all", help="With --resources: cover the options of each tile on its own.")
    ] = False,
    archs: Annotated[
        list[int] | None,
        Option("--arch", help="With --resources: only this GPU, such as 90. May be repeated."),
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
            report = audit(every_tile, archs or (), common.progress("Compiling"))
        else:
            chosen, where = common.parse_formats(formats, FORMATS), common.parse_device(device)
            report = selftest(chosen, where, common.progress("Checking"))
    if as_json:
        common.print_json(report)
    else:
        if resources:
            _print_resources(report)
        else:
            typer.echo("{device}; {backend}; torch {torch}".format(**report))
        for failure in report["failures"]:
            typer.echo("FAILED {check}: {error}".format(**failure))
        typer.echo(f"{report['passed']} passed, {len(report['failures'])} failed")
    if report["failures"]:
        raise typer.Exit(1)


def _print_resources(report: dict[str, Any]) -> None:
    versions = ", ".join(f"{version} for {arch}" for arch, version in report["ptxas"].items())
    typer.echo(f"Triton {report['triton']}; ptxas {versions}")
    headers = ["kernel", "GPU", "tile", "variants", "registers", "x threads", "shared", "spilled"]
    rows = ([str(value) for value in row.values()] for row in report["kernels"])
    common.print_table(headers, rows, text_columns=3)
    typer.echo("each figure is the largest among the row's variants; memory is in bytes")
    casts = report["instructions"]
    common.print_table([*casts[0]], ([*map(str, row.values())] for row in casts), text_columns=1)
    typer.echo("instructions for each element of bf16 4096x7168, with swizzled scales")
