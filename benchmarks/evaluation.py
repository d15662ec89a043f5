"""Peak memory and time of `blockscale.hf.evaluate` on random Llamas of several depths.

    python benchmarks/evaluation.py [--layers 4 40] [--tokens 1024] [--device cpu]

Each depth runs in a new process, after a first call on two tokens, which loads the kernels.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import blockscale as bs
import blockscale.hf

VOCABULARY = 8192


def write(folder: Path, layers: int) -> int:
    """Returns the bytes of the model in fp32."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "original")
    bs.checkpoint.convert(folder / "original", folder / "packed", "nvfp4")
    return 4 * model.num_parameters()


def measure(folder: Path, tokens: int, device: str) -> str:
    pair = folder / "packed", folder / "original"
    blockscale.hf.evaluate(*pair, [[1, 2]], device=device)
    start, cpu_start = time.perf_counter(), time.process_time()
    blockscale.hf.evaluate(*pair, torch.randint(VOCABULARY, (1, tokens)), device=device)
    line = f"{time.perf_counter() - start:.1f} s, {time.process_time() - cpu_start:.1f} s of CPU"
    line += f", peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB"
    if device != "cpu":
        line += f", and {torch.cuda.max_memory_allocated(device) / 1e6:.0f} MB on the GPU"
    return line


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as folder:
            size = in_new_process(write, Path(folder), layers)
            line = in_new_process(measure, Path(folder), arguments.tokens, arguments.device)
        print(f"{layers} layers, {size / 1e6:.0f} MB in fp32: {line}", flush=True)


if __name__ == "__main__":
    main()
