"""`blockscale bench`: each operation beside the memory roof and the best installed peer."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from typing import Annotated, Any

import torch
import typer

from ..formats import FLOAT_DTYPES
from . import common, peers, timing
from .timing import Call
from .workloads import OPERATIONS, Case, Workload, peer_agrees, peer_calls

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}
_TINY = (128, 128)
#: From this size two inputs keep the cache cold, and eight would not fit on every GPU.
_LARGE_ELEMENTS = 1 << 27


def command(
    operations: Annotated[
        list[str] | None,
        typer.Option("--op", help=f"One of {', '.join(OPERATIONS)}. Default: all."),
    ] = None,
    shapes: Annotated[
        list[str] | None, typer.Option("--shape", help="ROWSxCOLUMNS. Default: 4096x7168.")
    ] = None,
    formats: common.FormatsOption = None,
    dtype: Annotated[str, typer.Option(help=f"One of {', '.join(_DTYPES)}.")] = "bfloat16",
    layout: Annotated[str, typer.Option(help="Of the scales: swizzled or linear.")] = "swizzled",
    peer: Annotated[bool, typer.Option(help="Time torchao too, if it is installed.")] = True,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time the casts (of mxfp8 by default). --op, --shape and --format may be repeated."""
    with common.user_errors():
        for operation in operations or ():
            _check_choice("--op", operation, OPERATIONS)
        _check_choice("--dtype", dtype, tuple(_DTYPES))
        _check_choice("--layout", layout, ("swizzled", "linear"))
        scale_layout: Any = layout
        cases = [
            Case(operation, shape, format, scale_layout, _DTYPES[dtype])
            for shape, format, operation in itertools.product(
                [_parse_shape(shape) for shape in shapes or ["4096x7168"]],
                common.parse_formats(formats, ["mxfp8"]),
                operations or OPERATIONS,
            )
        ]
        report = bench(cases, common.parse_device(device), peer)
    if as_json:
        common.print_json(report)
    else:
        print_report(report)


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(choices)}, got {value!r}")


def _parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match or int(match[1]) * int(match[2]) < 16:
        raise ValueError(f"--shape must be like 4096x7168, with at least 16 elements, got {text!r}")
    return int(match[1]), int(match[2])


def bench(cases: list[Case], device: torch.device, with_peer: bool) -> dict[str, Any]:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"bench times CPUs and CUDA GPUs, got --device {device}")
    peer = peers.installed() if with_peer else None
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        results = [
            _describe(case)
            | _kernel_figures(case, device, peer is not None)
            | _host_figures(case, device)
            for case in common.progress(cases, "Timing")
        ]
    roof = (
        "a kernel that only streams the same bytes"
        if device.type == "cuda"
        else "copy_ of the input"
    )
    return common.describe_machine(device) | {"roof": roof, "peer": peer, "results": results}


def _describe(case: Case) -> dict[str, Any]:
    return {
        "op": case.operation,
        "format": case.format.name,
        "shape": list(case.shape),
        "dtype": str(case.dtype).removeprefix("torch."),
        "layout": case.layout,
    }


def _kernel_figures(case: Case, device: torch.device, with_peer: bool) -> dict[str, Any]:
    inputs = 2 if case.shape[0] * case.shape[1] >= _LARGE_ELEMENTS else 8
    laps = 8 if device.type == "cuda" else 1
    workloads = [Workload(case, device) for _ in range(inputs)]
    workloads[0].check()
    contenders: dict[str, list[Call]] = {"ours": [workload.call for workload in workloads]}
    agrees = peer_error = None
    try:
        if with_peer and (calls := peer_calls(workloads)):
            agrees = peer_agrees(workloads[0], calls[0])
            contenders["peer"] = calls
    except Exception as error:  # another library's failure to compile is a result, not our crash
        peer_error = f"{type(error).__name__}: {error}".splitlines()[0]
    roofs = [workload.roofs() for workload in workloads]
    for index, calls in enumerate(map(list, zip(*(roof[0] for roof in roofs), strict=True))):
        contenders[f"roof {index}"] = calls

    times = timing.kernel_times({name: calls * laps for name, calls in contenders.items()}, device)
    roof_us = min(time for name, time in times.items() if name.startswith("roof"))
    speed, roof_speed = workloads[0].nbytes / times["ours"] / 1e3, roofs[0][1] / roof_us / 1e3
    return {
        "kernel_us": times["ours"],
        "gb_per_s": speed,
        "roof_us": roof_us,
        "roof_gb_per_s": roof_speed,
        "share_of_roof": speed / roof_speed,
        "peer_us": times.get("peer"),
        "peer_same_bytes": agrees,
        "peer_error": peer_error,
    }


def _host_figures(case: Case, device: torch.device) -> dict[str, float]:
    """On a CPU the kernel runs inside the call, so there the tensor is a single block."""
    tiny = Workload(case._replace(shape=_TINY if device.type == "cuda" else (1, 32)), device)
    contenders: dict[str, Call] = {
        "host_us": tiny.call,
        "host_allocating_us": tiny.allocating,
        "host_copy_us": functools.partial(torch.empty_like(tiny.x).copy_, tiny.x),
        "host_empty_us": functools.partial(torch.empty, _TINY, dtype=torch.uint8, device=device),
    }
    return timing.host_times(contenders, device)


def print_report(report: dict[str, Any]) -> None:
    def row(result: dict[str, Any]) -> list[str]:
        peer = "-" if result["peer_us"] is None else f"{result['peer_us']:.1f}"
        return [
            result["op"],
            result["format"],
            "x".join(map(str, result["shape"])),
            result["dtype"],
            result["layout"],
            f"{result['kernel_us']:.1f}",
            f"{result['gb_per_s']:.{0 if result['gb_per_s'] >= 100 else 1}f}",
            f"{result['roof_us']:.1f}",
            f"{result['share_of_roof']:.1%}",
            f"{result['host_us']:.1f} / {result['host_allocating_us']:.1f}",
            f"{result['host_copy_us']:.1f} / {result['host_empty_us']:.1f}",
            peer + ("*" if result["peer_same_bytes"] is False else ""),
        ]

    typer.echo("{device}; {backend}; torch {torch}".format(**report))
    figures = ["µs", "GB/s", "roof µs", "of roof", "host µs", "torch µs", "peer µs"]
    headers = ["op", "format", "shape", "dtype", "scales", *figures]
    common.print_table(headers, map(row, report["results"]), text_columns=5)
    typer.echo(f"roof: {report['roof']}; the share compares GB/s")
    typer.echo("host: a warm call with out= / allocating; torch: copy_ / empty, timed the same way")
    peer = f"{report['peer']}, compiled; * its bytes differ" if report["peer"] else "none timed"
    typer.echo(f"peer: {peer}")
    for result in report["results"]:
        if result["peer_error"]:
            typer.echo("the peer failed at {op}: {peer_error}".format(**result))
