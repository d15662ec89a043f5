"""Casts of 1 to 1024 rows, where launch time rules: `python benchmarks/sizes.py > sizes.jsonl`."""

import json

import torch

import blockscale as bs
from blockscale.bench.cases import Case
from blockscale.bench.figures import describe, kernel_figures

KINDS = (("mxfp8", "rowwise"), ("nvfp4", "rowwise"), ("mxfp8", "both-transposed"))
CASES = [
    Case(operation, (rows, 7168), bs.get_format(name), amax_given=name == "nvfp4")
    for name, operation in KINDS
    for rows in (1, 16, 128, 512, 1024)
]

if __name__ == "__main__":
    for case in CASES:
        figures = kernel_figures(case, torch.device("cuda", 0), with_peer=False)
        print(json.dumps(describe(case) | figures), flush=True)
