"""`blockscale bench`: each operation beside the memory roof and the best installed peer."""

import re
from typing import Annotated, Any

import typer
from typer import Option

from ..bench import fused
from ..bench.cases import Case
from ..bench.figures import FAMILIES, bench, default_operations
from ..formats import FLOAT_DTYPES
from . import common

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def command(
    operations: Annotated[
        list[str] | None, Option("--op", help=f"One of {', '.join(FAMILIES)}. Default: the casts.")
    ] = None,
    shapes: Annotated[
        list[str] | None, Option("--shape", help="ROWSxCOLUMNS of the data. Default: 4096x7168.")
    ] = None,
    formats: common.FormatsOption = None,
    dtype: Annotated[str, Option(help=f"One of {', '.join(_DTYPES)}.")] = "bfloat16",
    layout: Annotated[
        str | None,
        Option(help="Of the scales: linear, or swizzled (the default for one-byte scales)."),
    ] = None,
    amax_given: Annotated[bool, Option("--amax-given", help="Cast with amax=.")] = False,
    delayed: Annotated[bool, Option("--delayed", help="Cast with scale= and amax_out=.")] = False,
    hadamard: Annotated[bool, Option("--hadamard", help="Transform the blocks.")] = False,
    stochastic: Annotated[bool, Option("--stochastic", help="Round stochastically.")] = False,
    functions: Annotated[
        list[str] | None,
        Option("--fuse", help=f"Fuse the cast with one of {', '.join(fused.FUNCTIONS)}."),
    ] = None,
    count: Annotated[int | None, Option(min=1, help="A list of so many tensors.")] = None,
    groups: Annotated[int | None, Option(min=1, help="So many groups of --shape.")] = None,
    peer: Annotated[bool, Option(help="Time the peer too, if it is installed.")] = True,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time operations (of mxfp8 by default). --op, --shape, --format and --fuse may be repeated."""
    with common.user_errors():
        for operation in operations or ():
            _check_choice("--op", operation, tuple(FAMILIES))
            if functions:
                _check_choice("with --fuse, --op", operation, fused.OPERATIONS)
        for function in functions or ():
            _check_choice("--fuse", function, tuple(fused.FUNCTIONS))
        if count and groups:
            raise ValueError("--count and --groups cannot go together")
        _check_choice("--dtype", dtype, tuple(_DTYPES))
        if layout is not None:
            _check_choice("--layout", layout, ("swizzled", "linear"))
        shared: Any = {"layout": layout, "dtype": _DTYPES[dtype], "count": count or groups}
        shared |= {"grouped": bool(groups), "amax_given": amax_given, "delayed": delayed}
        cases = [
            Case(op, shape, format, **shared, hadamard=hadamard, stochastic=stochastic, function=f)
            for f in functions or (None,)
            for shape in map(_parse_shape, shapes or ["4096x7168"])
            for format in common.parse_formats(formats, ["mxfp8"])
            for op in operations or default_operations(bool(functions), bool(count), bool(groups))
        ]
        report = bench(cases, common.parse_device(device), peer, common.progress("Timing"))
    if as_json:
        common.print_json(report)
    else:
        _print(report)


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(choices)}, got {value!r}")


def _parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match or int(match[1]) * int(match[2]) < 16:
        raise ValueError(f"--shape must be like 4096x7168, with at least 16 elements, got {text!r}")
    return int(match[1]), int(match[2])


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:.{2 if microseconds < 20 else 1}f}"


def _print(report: dict[str, Any]) -> None:
    is_fused = any(result["function"] for result in report["results"])

    def row(result: dict[str, Any]) -> list[str]:
        several = f"{result['count']} {'groups ' * result['grouped']}of " if result["count"] else ""
        words = filter(None, [result["function"], result["op"], *result["options"]])
        return [
            ", ".join(words).replace("_", " "),
            result["format"] or "-",
            several + "x".join(map(str, result["shape"])),
            result["dtype"],
            result["layout"] or "-",
            _time(result["kernel_us"]),
            f"{result['gb_per_s']:.{0 if result['gb_per_s'] >= 100 else 1}f}",
            _time(result["roof_us"]),
            f"{result['share_of_roof']:.1%}",
            f"{result['host_us']:.1f} / {result['host_allocating_us']:.1f}",
            f"{result['host_copy_us']:.1f} / {result['host_empty_us']:.1f}",
            *[_time(result["two_steps_us"])] * is_fused,
            _time(result["peer_us"]) + ("*" if result["peer_same_bytes"] is False else ""),
        ]

    typer.echo("{device}; {backend}; torch {torch}".format(**report))
    figures = ["µs", "GB/s", "roof µs", "of roof", "host µs", "torch µs"]
    figures += [*["two steps µs"] * is_fused, "peer µs"]
    headers = ["op", "format", "shape", "dtype", "scales", *figures]
    common.print_table(headers, map(row, report["results"]), text_columns=5)
    typer.echo(f"roof: {report['roof']}; the share compares GB/s")
    typer.echo("host: a warm call with out= / allocating; torch: copy_ / empty, timed the same way")
    peer = f"{report['peer']}; * its bytes differ" if report["peer"] else "none timed"
    typer.echo(f"peer: {peer}")
    for result in report["results"]:
        if result["peer_error"]:
            typer.echo("the peer failed at {op}: {peer_error}".format(**result))
