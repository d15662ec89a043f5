"""Every fused cast from bf16 to MXFP8, with 4096x7168 of output, as lines of JSON.

    python benchmarks/fused.py [--shard I/N]

With --shard it only compiles that share of the cases, so that N processes fill the caches at once.
"""

import json
import sys

import torch

import blockscale as bs
from blockscale.bench.cases import Case
from blockscale.bench.figures import describe, kernel_figures
from blockscale.bench.fused import FUNCTIONS

CASES = [
    Case(operation, (4096, 7168), bs.get_format("mxfp8"), function=function)
    for function in FUNCTIONS
    for operation in ("rowwise", "columnwise", "both-transposed")
]

if __name__ == "__main__":
    device, roofs, cases = torch.device("cuda", 0), {}, CASES
    if "--shard" in sys.argv:
        index, count = map(int, sys.argv[-1].split("/"))
        cases = [case._replace(inputs=1) for case in CASES[index::count]]
    for case in cases:
        with_peer = case.operation != "columnwise"
        print(
            json.dumps(describe(case) | kernel_figures(case, device, with_peer, roofs)), flush=True
        )
