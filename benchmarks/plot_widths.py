"""Draws the sweep of widths: `python benchmarks/plot_widths.py swizzles.json docs/widths.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(source: str, target: str) -> None:
    report = json.loads(Path(source).read_bytes())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "widths"})
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for panel, direction, suffix in zip(
        panels, ("Rowwise", "Columnwise"), ("", "-columnwise"), strict=True
    ):

        def points(op: str, whole: bool, key: str) -> tuple[list[int], list[float]]:
            rows = [row for row in report["widths"] if row["op"] == op]
            rows = [row for row in rows if (row["shape"][1] % 128 == 0) == whole]
            return [row["shape"][1] for row in rows], [row[key] for row in rows]

        for op, color in (("swizzle", "C0"), ("unswizzle", "C1")):
            panel.plot(*points(op + suffix, True, "kernel_us"), color=color, label=op)
            if not suffix:
                label = f"{op}, widths of 128k + 32"
                panel.plot(*points(op, False, "kernel_us"), ":", color=color, label=label)
        panel.plot(*points("swizzle" + suffix, True, "roof_us"), "--", color="gray", label="roof")
        panel.set(title=direction, xlabel="Width of the data (4096 rows)")
        panel.grid(alpha=0.3)
        panel.legend(loc="lower right", ncols=2, fontsize="small")
    panels[0].set(ylabel=f"µs on an {report['device']}", ylim=(0, None))
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
