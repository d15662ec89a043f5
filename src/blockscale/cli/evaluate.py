"""`blockscale evaluate`: what a quantized model loses against its original."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress
from typer import Option

from . import common, plot

_MODEL = "a model folder, or a Hugging Face id or URL."


def command(
    quantized: Annotated[
        str, typer.Argument(metavar="QUANTIZED", help=f"The model to judge: {_MODEL}")
    ],
    against: Annotated[str, Option(metavar="ORIGINAL", help=f"What it was made from: {_MODEL}")],
    text: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Plain text, or .jsonl or .json with texts or chats. Default: a built-in sample.",
        ),
    ] = None,
    context: common.ContextOption = None,
    max_tokens: Annotated[
        int, Option(metavar="N", min=2, help="How much of the text to use.")
    ] = 16384,
    by_layer: Annotated[
        bool, Option("--by-layer", help="List the error that each layer adds.")
    ] = False,
    picture: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Draw the error by layer.")
    ] = None,
    trust_remote_code: common.TrustOption = False,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Measure a quantized language model's KL divergence, perplexity and top-1 agreement."""
    columns = progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with common.user_errors(), common.bar("Evaluating", *columns) as advance:
        where = common.parse_device(device)
        if picture:
            plot.check(picture)
        report = common.import_hf("evaluate").evaluate(
            quantized,
            against,
            text,
            context=context,
            max_tokens=max_tokens,
            by_layer=by_layer or picture is not None,
            device=where,
            trust_remote_code=trust_remote_code,
            progress=advance,
        )
    if as_json:
        common.print_json(report)
    else:
        _print(report, by_layer)
    if picture:  # last, so that a full disk does not cost the figures
        with common.user_errors():
            plot.draw_layers(report, picture)


def _print(report: dict[str, Any], by_layer: bool) -> None:
    if by_layer:
        rows = [
            [e["name"], f"{e['added_error']:.2%}", f"{e['accumulated_error']:.2%}"]
            for e in report["layers"]
        ]
        common.print_table(["layer", "added error", "accumulated"], rows, text_columns=1)
    formats = " + ".join(report["formats"]) or "unquantized"
    ours, theirs = report["perplexity"], report["original_perplexity"]
    lines = [
        f"{report['quantized']} ({formats}) against {report['original']}",
        f"Text: {common.text_used(report)}",
        f"KL divergence: {report['kl_divergence']:.4g} nats per token",
        f"Perplexity: {ours:.5g} against {theirs:.5g} ({ours / theirs - 1:+.2%})",
        f"Top-1 agreement: {report['top1_agreement']:.2%}",
    ]
    if modelled := report["modelled"]:
        lines.append(f"Modelled besides the weights: {'; '.join(modelled)}")
    if left_out := report["not_modelled"]:
        lines.append(f"Not modelled, so an engine may lose more: {'; '.join(left_out)}")
    for line in lines:
        typer.echo(common.printable(line))
