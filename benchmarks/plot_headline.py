"""Draws the README's times: `python benchmarks/plot_headline.py README.md docs/speed.svg`."""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLORS = "C0", "C2", "C1"
HEIGHT = 0.27


def read_table(page: Path) -> tuple[list[str], dict[str, list[float | None]]]:
    """Of the first table on speed: the names of the rows, and each column's times."""
    section = page.read_text(encoding="utf-8").split("## Speed")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    head, _, *rows = (
        [cell.strip() for cell in line.split("|")]
        for line in re.findall(r"^\|(.*)\|$", table, re.M)
    )
    times = {
        name: [float(row[place]) if row[place] else None for row in rows]
        for place, name in enumerate(head[1:], 1)
    }
    return [row[0] for row in rows], times


def main(source: str, target: str) -> None:
    names, times = read_table(Path(source))
    roofs = times.pop("Roof")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, panel = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for number, ((label, values), color) in enumerate(zip(times.items(), COLORS, strict=True)):
        shares = {row: 100 * roofs[row] / time for row, time in enumerate(values) if time}
        places = [row + (number - 1) * HEIGHT for row in shares]
        bars = panel.barh(places, list(shares.values()), HEIGHT, color=color, label=label)
        panel.bar_label(bars, fmt="%.0f", padding=2, fontsize="small")
    panel.set_yticks(range(len(names)), names)
    panel.set(xlabel="Speed on an H100, % of the roof's", xlim=(0, 105))
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(times), frameon=False)
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
