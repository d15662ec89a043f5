"""Groups and lists from bf16 to MXFP8, beside one tensor of the same size, as lines of JSON.

python benchmarks/groups.py
"""

import json

import torch

import blockscale as bs
from blockscale.bench.cases import Case
from blockscale.bench.figures import describe, host_figures, kernel_figures

MXFP8, ROWS, COLUMNS = bs.get_format("mxfp8"), 4096, 7168
CASES = []
for operation in ("rowwise", "columnwise", "dequantize", "both-transposed"):
    for layout in ("swizzled", "linear")[: 1 + ("wise" in operation)]:
        one = Case(operation, (ROWS, COLUMNS), MXFP8, layout)
        CASES.append(one)
        if operation != "both-transposed":
            CASES += [
                one._replace(shape=(ROWS // count, COLUMNS), count=count, grouped=True)
                for count in (8, 64, 256)
            ]
        if operation != "dequantize":
            CASES.append(one._replace(shape=(896, 512), count=64))

if __name__ == "__main__":
    device, roofs = torch.device("cuda", 0), {}
    for case in CASES:
        figures = describe(case) | kernel_figures(case, device, False, roofs)
        if case.count == 64 and case.layout == "swizzled":
            figures |= host_figures(case, device)
        print(json.dumps(figures), flush=True)
