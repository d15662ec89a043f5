"""The swizzle tables of docs/performance.md: `python benchmarks/swizzles.py > swizzles.json`.

`benchmarks/plot_widths.py` then draws the sweep of widths.
"""

import json
from typing import Any

import torch

import blockscale as bs
from blockscale.bench import figures, swizzles
from blockscale.bench.cases import Case

MXFP8 = bs.get_format("mxfp8")
SINGLES = (
    *((4096, width) for width in (128, 512, 1536, 2048)),
    *((4224, 2048), (4096, 4096), (2048, 7168), (4096, 7168), (7168, 4096)),
)
#: The lists for which Transformer Engine has published figures: count, rows and columns.
LISTS = {
    "": (
        *((8, 7168, 4096), (8, 4096, 2048), (4, 4096, 128), (4, 16384, 128), (4, 256, 256)),
        *((15, 2048, 7168), (8, 4096, 7168), (8, 4096, 4224), (8, 4096, 4352), (32, 512, 1408)),
    ),
    "-columnwise": (
        *((8, 4096, 2048), (20, 4224, 2048), (13, 4224, 2048), (32, 1024, 7168), (8, 4096, 7168)),
        *((8, 7168, 4096), (8, 4224, 4096), (8, 768, 7168), (32, 1792, 4096)),
    ),
}
GROUPS = ((8, 512, 2048), (8, 512, 7168), (32, 512, 2048), (8, 4096, 7168), (256, 128, 2048))
#: NVFP4 has a scale for 16 elements, so its scales are MXFP8's of twice the blocked side.
NVFP4 = ((4096, 1536), (4096, 4096), (4096, 7168))
#: In steps of 128 a row is whole words of 4 scales; 32 more make it end inside a word.
WIDTHS = [*range(128, 2048, 128), *range(2048, 16385, 512)]


def measure(case: Case, device: torch.device, with_peer: bool = False) -> dict[str, Any]:
    return figures.describe(case) | figures.kernel_figures(case, device, with_peer)


def main() -> None:
    device = torch.zeros(1, device="cuda").device
    hosts = [Case(op, (4096, 7168), MXFP8) for op in ("swizzle", "unswizzle")]
    hosts += [case._replace(count=count) for case in hosts for count in (8, 100)]
    report = figures.bench([*hosts, hosts[0]._replace(count=8, grouped=True)], device, False)
    tables: dict[str, list[dict[str, Any]]] = {
        name: [] for name in ("singles", "lists", "groups", "nvfp4", "widths")
    }
    for op in swizzles.OPERATIONS:
        suffix = op.removeprefix("un").removeprefix("swizzle")
        for shape in SINGLES:
            tables["singles"].append(measure(Case(op, shape, MXFP8), device, op[0] == "s"))
        for count, *shape in LISTS[suffix]:
            tables["lists"].append(measure(Case(op, tuple(shape), MXFP8, count=count), device))
        for count, *shape in GROUPS:
            case = Case(op, tuple(shape), MXFP8, count=count, grouped=True)
            tables["groups"].append(measure(case, device))
        for rows, columns in NVFP4:
            doubled = (2 * rows, columns) if suffix else (rows, 2 * columns)
            figure = measure(Case(op, doubled, MXFP8), device)
            tables["nvfp4"].append(figure | {"format": "nvfp4", "shape": [rows, columns]})
        for width in WIDTHS + ([] if suffix else [width + 32 for width in WIDTHS[:-1]]):
            tables["widths"].append(measure(Case(op, (4096, width), MXFP8), device))
    print(json.dumps(report | tables, indent=1))


if __name__ == "__main__":
    main()
