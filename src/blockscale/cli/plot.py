"""The picture of `inspect --plot`."""

import collections
import importlib.util
import math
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


def draw(report: dict[str, Any], path: Path) -> None:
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
    ticks = range(0, len(entries), math.ceil(len(entries) / _MOST_LABELS) or 1)
    labels = [printable(entries[i]["name"].removesuffix(".weight"))[-48:] for i in ticks]
    # Names are the user's text, in which `$` starts no formula.
    axes.set_xticks(ticks, labels, rotation=90, fontsize=7, parse_math=False)
    axes.set_title(printable(report["source"]), parse_math=False)
    axes.set_ylabel("Signal to noise, dB (higher is better)")
    axes.grid(alpha=0.25)
    if series:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=150)
