"""`blockscale convert`: a checkpoint in another format or dialect."""

import collections
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress
from typer import Option

from ..checkpoint import ConversionWarning, convert
from ..checkpoint.dialects import WRITTEN
from ..checkpoint.loaders import LOADERS
from . import common

_DONE = {
    "quantize": "quantized",
    "requantize": "requantized",
    "move": "moved untouched",
    "decode": "decoded or rounded",
    "copy": "copied",
}


def _repeated(help: str, metavar: str = "PATTERN") -> Any:
    return Option(metavar=metavar, help=help + " May be repeated.")


def command(
    source: common.SourceArgument,
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="A new folder, or a .safetensors file.")
    ],
    to: Annotated[str, Option(metavar="F", help="A format, or bf16, fp16 or fp32.")],
    dialect: Annotated[
        str | None, Option(metavar="D", help=f"{', '.join(WRITTEN)}. Default: the first.")
    ] = None,
    loaders: Annotated[
        list[str] | None,
        Option(
            "--for",
            metavar="LOADER",
            help=f"Who must read the output rightly: {', '.join(LOADERS)}. May be repeated. "
            "Default: the dialect's usual readers.",
        ),
    ] = None,
    include: Annotated[list[str] | None, _repeated("Also quantize these, as in lm_head.")] = None,
    exclude: Annotated[list[str] | None, _repeated("Leave these alone, as in 'layers.0'.")] = None,
    formats: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="PATTERN=FORMAT",
            help="Another format for these, as in down_proj=fp8_row. May be repeated.",
        ),
    ] = None,
    fuse: Annotated[
        list[str] | None, _repeated("More layers that share a scale, as in wq,wk,wv.", "NAMES")
    ] = None,
    scale_rule: Annotated[
        str | None,
        Option(metavar="RULE", help="search; up, floor, even; nearest, 4over6; exact, pow2."),
    ] = None,
    calibrate: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Round for the model's inputs on this text: plain, or .jsonl or .json with texts "
            "or chats.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", min=2, help="How much of that to use. Default: 65536.")
    ] = None,
    context: common.ContextOption = None,
    activations: Annotated[
        bool,
        Option(
            "--activations",
            help="Declare that inputs are quantized at run time; nvfp4 needs --calibrate for it.",
        ),
    ] = False,
    kv_cache: Annotated[
        bool, Option("--kv-cache", help="With --calibrate: store the scales of an FP8 KV cache.")
    ] = False,
    trust_remote_code: common.TrustOption = False,
    requantize: Annotated[
        bool, Option("--requantize", help="Cast anew what could be moved untouched.")
    ] = False,
    allow_drop: Annotated[
        bool, Option("--allow-drop", help="Drop calibrated scales or quantized inputs if need be.")
    ] = False,
    revision: common.RevisionOption = None,
    subfolder: common.SubfolderOption = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List what would be done, and write nothing.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the model that is at DST.")
    ] = False,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Quantize a checkpoint, decode it, or write it in another dialect."""
    start = time.perf_counter()
    columns = progress.DownloadColumn, progress.TransferSpeedColumn, progress.TimeRemainingColumn
    bar = common.bar("Converting", *(column() for column in columns))
    if calibrate:
        bar = common.bar(
            "Calibrating", progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        )
    with common.user_errors(), bar as advance, warnings.catch_warnings():
        warnings.simplefilter("ignore", ConversionWarning)  # the report has them
        if calibrate:
            common.import_hf("--calibrate")
        report = convert(
            source,
            destination,
            to,
            dialect=dialect,
            loaders=loaders,
            include=include or (),
            exclude=exclude or (),
            formats=formats or (),
            fuse=fuse or (),
            scale_rule=scale_rule,
            calibrate=calibrate,
            max_tokens=max_tokens,
            context=context,
            activations=activations,
            kv_cache=kv_cache,
            trust_remote_code=trust_remote_code,
            requantize=requantize,
            allow_drop=allow_drop,
            revision=revision,
            subfolder=subfolder,
            dry_run=dry_run,
            overwrite=overwrite,
            device=common.parse_device(device),
            progress=advance,
        )
    if as_json:
        common.print_json(report)
    else:
        _print(report, time.perf_counter() - start)
    for note in report["notes"]:
        common.remark("warning", note)


def _print(report: dict[str, Any], seconds: float) -> None:
    entries, total = report["tensors"], report["total"]
    is_mixed = len(report["formats"]) > 1
    if report["dry_run"]:
        rows = [
            [e["name"], "x".join(map(str, e["shape"]))]
            + [e["action"] + (f" ({e['format']})" if is_mixed and e["format"] else "")]
            + [e["reason"] or ""]
            + [f"{e[key] / 1e6:.2f}" for key in ("source_bytes", "bytes")]
            for e in entries
            if len(e["shape"]) > 1
        ]
        common.print_table(["tensor", "shape", "action", "reason", "MB", "new MB"], rows, 4)

    formats = " + ".join(report["formats"]) or report["format"]
    what = ", ".join(filter(None, (formats, report["dialect"])))
    if report["dialect"] and report["loaders"]:
        what += f", for {' and '.join(report['loaders'])}"
    verb, took = ("Would write", "") if report["dry_run"] else ("Wrote", f" in {seconds:.1f} s")
    actions = collections.Counter(entry["action"] for entry in entries)
    lines = [
        f"{verb} {report['destination']} ({what}){took}",
        "Tensors: " + ", ".join(f"{actions[a]} {done}" for a, done in _DONE.items() if actions[a]),
    ]
    if is_mixed:
        lines.append("Formats: " + ", ".join(f"{n} in {f}" for f, n in report["formats"].items()))
    if used := report["calibration"]:
        scales = [
            f"{n} {kind} scales" for kind in ("input", "cache") if (n := used[f"{kind}_scales"])
        ]
        lines.append("; ".join([f"Calibration: {common.text_used(used)}", *scales]))
    if reasons := collections.Counter(entry["reason"] for entry in entries if entry["reason"]):
        lines.append("Left alone: " + "; ".join(f"{n} ({text})" for text, n in reasons.items()))
    lines.append(
        f"Size: {total['source_bytes'] / 1e6:.2f} MB to {total['bytes'] / 1e6:.2f} MB, "
        f"{total['bits_per_weight']:.2f} bits per weight"
    )
    files = report["files"]
    if files["copied"]:
        lines.append(f"Other files: {len(files['copied'])} copied")
    for reason in dict.fromkeys(files["left_out"].values()):
        names = [name for name, why in files["left_out"].items() if why == reason]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines.append(f"Not copied ({reason}): {', '.join(names[:3])}{more}")
    if total["snr_db"] is not None:
        worst = min((e for e in entries if e["snr_db"] is not None), key=lambda e: e["snr_db"])
        lines.append(
            f"Added error: SNR {total['snr_db']:.2f} dB, and at worst {worst['snr_db']:.2f} dB in "
            + worst["name"]
        )
    elif not report["dry_run"]:
        lines.append("Added error: none")
    for line in lines:
        typer.echo(common.printable(line))
