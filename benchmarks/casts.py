"""The cast tables of docs/performance.md: `python benchmarks/casts.py > casts.json`."""

import json

import torch

import blockscale as bs
from blockscale.bench import casts, figures
from blockscale.bench.cases import Case

MXFP8 = bs.get_format("mxfp8")
USUAL = (4096, 7168)
VARIATIONS = (
    {"shape": (16384, 16384)},
    {"dtype": torch.float16},
    {"dtype": torch.float32},
    {"format": bs.get_format("mxfp8_e5m2")},
    {"layout": "linear"},
    {"shape": (4097, 7200)},
)


def main() -> None:
    device = torch.zeros(1, device="cuda").device
    usual = [Case(operation, USUAL, MXFP8) for operation in casts.OPERATIONS]
    report = figures.bench(usual, device, with_peer=True)
    varied = [case._replace(**change) for change in VARIATIONS for case in usual]
    report["results"] += [
        figures.describe(case) | figures.kernel_figures(case, device, with_peer=False)
        for case in varied
    ]
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
