"""Seconds of a process's first cast, with an empty compile cache and then with a filled one."""

import os
import subprocess
import sys
import tempfile

import torch

FIRST_CALL = """
import sys, time, torch, blockscale as bs
x = torch.randn(4096, 7168, dtype=torch.bfloat16, device=sys.argv[1])
x.sum().item()
start = time.perf_counter()
bs.quantize(x, "mxfp8").data.view(torch.uint8)[0, 0].item()
print(f"{time.perf_counter() - start:.2f} s")
"""


def main() -> None:
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TRITON_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache}
            for state in ("empty", "filled"):
                print(f"{device}, {state} cache: ", end="", flush=True)
                subprocess.run(
                    [sys.executable, "-c", FIRST_CALL, device], env=environment, check=True
                )


if __name__ == "__main__":
    main()
