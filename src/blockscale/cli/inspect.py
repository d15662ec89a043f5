"""`blockscale inspect`: what a checkpoint holds, and what a format does to each weight matrix."""

import collections
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ..checkpoint.inspection import survey
from ..checkpoint.model import open_model
from . import common, plot


def command(
    source: common.SourceArgument,
    formats: common.FormatsOption = None,
    against: Annotated[
        str | None,
        Option(metavar="ORIGINAL", help="Give each layer's error against it, worst first."),
    ] = None,
    picture: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Draw the error by layer and format.")
    ] = None,
    revision: common.RevisionOption = None,
    subfolder: common.SubfolderOption = None,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Describe and check a checkpoint, and report what formats do to its weight matrices.

    An unquantized one is cast to mxfp8, unless --format or --against is given.
    """
    with common.user_errors():
        tried, where = common.parse_formats(formats, []), common.parse_device(device)
        if picture:
            plot.check(picture)
        model = open_model(source, revision, subfolder)
        original = None if against is None else open_model(against).check()
        if not (tried or original or model.faults or any(w.format for w in model.weights.values())):
            tried = common.parse_formats(None, ["mxfp8"])
        if picture and not (tried or original):
            raise ValueError("--plot draws errors, so here it needs --against or --format")
        report = survey(model, tried, original, where, common.progress("Measuring"))
        if picture:
            plot.draw_weights(report, picture)
    if as_json:
        common.print_json(report)
    else:
        _print(report)
    for kind, lines in (("warning", report["warnings"]), ("error", report["problems"])):
        for line in lines:
            common.remark(kind, line)
    if report["problems"]:
        raise typer.Exit(1)


def _print(report: dict[str, Any]) -> None:
    entries, names = report["tensors"], list(report["total"]["snr_db"])
    compared = "stored_snr_db" in report["total"]

    def figures(entry: dict[str, Any]) -> list[str]:
        def decibels(snr: float | None) -> str:
            return f"{snr:.2f}" if snr is not None else "exact" if entry["finite"] else "NaN or Inf"

        cells = [f"{entry['bytes'] / 1e6:.2f}"]
        if report["formats"]:
            cells.append(f"{entry['bits_per_weight']:.2f}" if "name" in entry else "")
        if compared:
            cells.append(decibels(entry["stored_snr_db"]))
        for name in names:
            cells += f"{entry['quantized_bytes'][name] / 1e6:.2f}", decibels(entry["snr_db"][name])
        return cells

    rows = [
        [e["name"], "x".join(map(str, e["shape"])), e["format"] or e["dtype"], *figures(e)]
        for e in entries
    ]
    total = report["total"] | {"finite": any(entry["finite"] for entry in entries)}
    rows.append([f"all {len(entries)}", "", "", *figures(total)])
    headers = ["tensor", "shape", "stored as", "MB"]
    headers += ["bits"] * bool(report["formats"]) + ["SNR dB"] * compared
    headers += [header for name in names for header in (f"{name} MB", "SNR dB")]
    common.print_table(headers, rows, text_columns=3)
    if skipped := collections.Counter(entry["reason"] for entry in report["skipped"]):
        typer.echo("Not listed: " + ", ".join(f"{n} ({reason})" for reason, n in skipped.items()))
    if report["formats"]:
        counts = ", ".join(f"{n} weights in {name}" for name, n in report["formats"].items())
        bits = report["bits_per_weight"]
        typer.echo(f"Dialect {report['dialect']}: {counts}; {bits:.2f} bits per weight in all")
