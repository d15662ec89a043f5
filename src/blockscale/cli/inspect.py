"""`blockscale inspect`: what a format does to each weight matrix of a model."""

from __future__ import annotations

import collections
import math
from typing import Annotated, Any

import torch
import typer

from ..checkpoint.source import StoredTensor, list_tensors
from ..formats import Format
from ..ops import amax, dequantize, empty, quantize
from . import common

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
#: A matrix is measured in slabs of about this many elements, so its copies take little memory.
_SLAB_ELEMENTS = 1 << 20


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SRC", help="A safetensors file, a model folder or a Hugging Face id."
        ),
    ],
    formats: common.FormatsOption = None,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Cast each weight matrix (to mxfp8 by default), and report its error and size."""
    with common.user_errors():
        report = inspect(
            source, common.parse_formats(formats, ["mxfp8"]), common.parse_device(device)
        )
    if as_json:
        common.print_json(report)
    else:
        _print(report)


def inspect(source: str, formats: list[Format], device: torch.device) -> dict[str, Any]:
    stored = list_tensors(source)
    reasons = {tensor.name: _reason_to_skip(tensor) for tensor in stored}
    matrices = [tensor for tensor in stored if reasons[tensor.name] is None]
    if not matrices:
        raise ValueError(
            f"{source} has no weight matrix to cast: none of its {len(stored)} tensors is bf16, "
            "fp16 or fp32 with two or more dimensions"
        )

    entries: list[dict[str, Any]] = []
    total_signal, total_noise = 0.0, dict.fromkeys(formats, 0.0)
    for tensor in common.progress(matrices, "Casting"):
        signal, noise, sizes = _measure(tensor, formats, device)
        finite = math.isfinite(signal + sum(noise.values()))
        if finite:
            total_signal += signal
            total_noise = {format: total_noise[format] + noise[format] for format in formats}
        dtype = _DTYPES[tensor.dtype]
        entries.append(
            {
                "name": tensor.name,
                "shape": list(tensor.shape),
                "dtype": str(dtype).removeprefix("torch."),
                "snr_db": {format.name: _decibels(signal, noise[format]) for format in formats},
                "finite": finite,
                "bytes": math.prod(tensor.shape) * dtype.itemsize,
                "quantized_bytes": {format.name: sizes[format] for format in formats},
            }
        )
    return {"source": source, "tensors": entries} | {
        "skipped": [{"name": name, "reason": reason} for name, reason in reasons.items() if reason],
        "total": {
            "snr_db": {f.name: _decibels(total_signal, total_noise[f]) for f in formats},
            "bytes": sum(entry["bytes"] for entry in entries),
            "quantized_bytes": {
                f.name: sum(entry["quantized_bytes"][f.name] for entry in entries) for f in formats
            },
        },
    }


def _reason_to_skip(tensor: StoredTensor) -> str | None:
    if len(tensor.shape) < 2:
        return "not a matrix"
    if tensor.dtype not in _DTYPES:
        return f"dtype {tensor.dtype}"
    return "empty" if 0 in tensor.shape else None


def _measure(
    tensor: StoredTensor, formats: list[Format], device: torch.device
) -> tuple[float, dict[Format, float], dict[Format, int]]:
    """The weight's energy and, for each format, its round trip's error energy and its size."""
    matrix = tensor.load().flatten(end_dim=-2)
    slabs = matrix.split(common.slab_rows(matrix.shape[1], _SLAB_ELEMENTS))
    largest = None
    if any(format.takes_amax for format in formats):
        largest = torch.stack([amax(slab.to(device)) for slab in slabs]).max()
    signal, noise = 0.0, dict.fromkeys(formats, 0.0)
    for slab in slabs:
        slab = slab.to(device)
        signal += _energy(slab)
        for format in formats:
            q = quantize(slab, format, amax=largest if format.takes_amax else None)
            noise[format] += _energy(dequantize(q, torch.float32).sub_(slab))
    sizes = {format: empty(matrix.shape, format, device="meta").nbytes for format in formats}
    return signal, noise, sizes


def _energy(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) ** 2


def _decibels(signal: float, noise: float) -> float | None:
    """`None` where there is no such number, as JSON has none for it: no error, or a NaN or Inf."""
    if noise == 0 or not math.isfinite(signal + noise):
        return None
    return 10 * math.log10(signal / noise)


def _print(report: dict[str, Any]) -> None:
    names = list(report["total"]["snr_db"])

    def figures(entry: dict[str, Any]) -> list[str]:
        cells = [f"{entry['bytes'] / 1e6:.2f}"]
        for name in names:
            snr, missing = (
                entry["snr_db"][name],
                "exact" if entry.get("finite", True) else "NaN or Inf",
            )
            cells += (
                f"{entry['quantized_bytes'][name] / 1e6:.2f}",
                missing if snr is None else f"{snr:.2f}",
            )
        return cells

    entries = report["tensors"]
    rows = [[e["name"], "x".join(map(str, e["shape"])), e["dtype"], *figures(e)] for e in entries]
    total = report["total"] | {"finite": any(entry["finite"] for entry in entries)}
    rows.append([f"all {len(entries)}", "", "", *figures(total)])
    per_format = [header for name in names for header in (f"{name} MB", "SNR dB")]
    common.print_table(["tensor", "shape", "dtype", "MB", *per_format], rows, text_columns=3)
    if skipped := collections.Counter(entry["reason"] for entry in report["skipped"]):
        typer.echo("Not cast: " + ", ".join(f"{n} ({reason})" for reason, n in skipped.items()))
