"""The pictures of `inspect --plot` and `evaluate --plot`."""

import collections
import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.files.source import natural_order
from .common import printable

_MOST_LABELS = 48


def check(path: Path) -> None:
    """Raise now what would otherwise be raised after the measuring."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; pip install 'blockscale[plot]' adds it")
    from matplotlib.backend_bases import FigureCanvasBase

    types = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}  # which needs TeX
    if path.suffix[1:].lower() not in types:
        raise ValueError(
            f"--plot {path}: the name must end in a picture's type, such as .png or .svg"
        )
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")


def draw_weights(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    entries = sorted(report["tensors"], key=lambda entry: natural_order(entry["name"]))
    series = collections.defaultdict(list)
    for position, entry in enumerate(entries):
        stored = {f"{entry['format'] or entry['dtype']}, as stored": entry.get("stored_snr_db")}
        for label, snr in (stored | entry["snr_db"]).items():
            if snr is not None:
                series[label].append((position, snr))

    figure = Figure(figsize=(11, 6.5), layout="constrained")
    axes = figure.subplots()
    for label, points in series.items():
        axes.plot(*zip(*points, strict=True), "o", markersize=4, label=label)
    _label(axes, report["source"], [entry["name"].removesuffix(".weight") for entry in entries])
    axes.set_ylabel("Signal to noise, dB (higher is better)")
    axes.grid(alpha=0.25)
    if series:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=150)


def draw_layers(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    layers = report["layers"]
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    axes = figure.subplots()
    added, accumulated = (
        [100 * layer[key] for layer in layers] for key in ("added_error", "accumulated_error")
    )
    axes.bar(range(len(layers)), added, label="Added by the layer, given the original's input")
    axes.plot(accumulated, "o-", color="C1", markersize=4, label="Accumulated up to the layer")
    title = f"{report['quantized']}: KL divergence {report['kl_divergence']:.4g}"
    title += ", of the weights alone" * bool(report["not_modelled"])
    _label(axes, title, [layer["name"] for layer in layers])
    axes.set_ylabel("Error of the hidden states, % (lower is better)")
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=150)


def _label(axes: Any, title: str, names: Sequence[str]) -> None:
    ticks = range(0, len(names), math.ceil(len(names) / _MOST_LABELS) or 1)
    labels = [printable(names[i])[-48:] for i in ticks]
    # Names are the user's text, in which `$` starts no formula.
    axes.set_xticks(ticks, labels, rotation=90, fontsize=7, parse_math=False)
    axes.set_title(printable(title), parse_math=False)
