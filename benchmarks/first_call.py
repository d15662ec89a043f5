"""Seconds of a process's first cast and, on a GPU, of its first training step in each recipe.

Each runs with an empty compile cache and then with a filled one.

    python benchmarks/first_call.py [cpu] [cuda] [RECIPE ...]
"""

import os
import subprocess
import sys
import tempfile

import torch

from blockscale.nn.recipes import RECIPES

CAST = """
import sys, time, torch, blockscale as bs
x = torch.randn(4096, 7168, dtype=torch.bfloat16, device=sys.argv[1])
x.sum().item()
start = time.perf_counter()
bs.quantize(x, "mxfp8").data.view(torch.uint8)[0, 0].item()
print(f"{time.perf_counter() - start:.2f} s")
"""
STEP = """
import sys, time, torch, blockscale as bs
options = {"device": "cuda", "dtype": torch.bfloat16}
layers = torch.nn.Linear(1024, 1024, **options), bs.nn.GatedMLP(1024, 4096, **options)
model = torch.nn.Sequential(*layers)
x = torch.randn(4096, 1024, **options)
model[0](x).sum().backward()  # starts cuBLAS and autograd
bs.nn.convert(model, sys.argv[1])
optimizer = bs.optim.AdamW(model.parameters(), max_grad_norm=1.0)
start = time.perf_counter()
model(x).square().mean().backward()
optimizer.step()
torch.cuda.synchronize()
seconds = time.perf_counter() - start
from blockscale.gpu.runtime import launch
print(f"{seconds:.2f} s, {launch._load.cache_info().currsize} kernels")
"""


def main(names: list[str]) -> None:
    for name in names or ["cpu", *["cuda", *RECIPES] * torch.cuda.is_available()]:
        command = [sys.executable, "-W", "ignore", "-c", STEP if name in RECIPES else CAST, name]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TRITON_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache}
            for state in ("empty", "filled"):
                print(f"{name}, {state} cache: ", end="", flush=True)
                subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
