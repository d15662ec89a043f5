"""Perplexity, time and peak memory of `blockscale convert`, beside llm-compressor's.

    python benchmarks/checkpoints.py quality|speed|memory FOLDER [PYTHON]

FOLDER takes the outputs. PYTHON is an interpreter that has llm-compressor, by default this one.
"""

import math
import os
import pydoc_data.topics
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import blockscale as bs
from blockscale.checkpoint.source import open_source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Each format's weight-only scheme in llm-compressor, and our rules.
TRIALS = {
    "mxfp8": ("MXFP8A16", ("up", "even", "floor")),
    "mxfp6": (None, ("up", "even", "floor")),
    "mxfp4": ("MXFP4A16", ("up", "even", "floor")),
    "nvfp4": ("NVFP4A16", ("nearest", "4over6")),
    "fp8_128x128": (None, ("pow2", "exact")),
    "fp8_row": (None, ("exact", "pow2")),
}
PEER = """
import sys
from llmcompressor import model_free_ptq
ignore = ["lm_head", "model.embed_tokens"]
model_free_ptq(*sys.argv[1:3], scheme=sys.argv[3], ignore=ignore, max_workers=2, device="cpu")
"""
WINDOWS, WINDOW = 16, 512
#: Forks from a small process, because a child's peak starts at its parent's size.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run(command, output):
    """Seconds and peak GB of a whole process."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", PEAK, *map(str, command)])
    return time.perf_counter() - start, int(kilobytes) * 1024 / 1e9


def ours(source, output, format, *options):
    command = [sys.executable, "-m", "blockscale", "convert", source, output, "--to", format]
    return run([*command, "--device", "cpu", *options], output)


def theirs(source, output, format):
    python = sys.argv[3] if len(sys.argv) > 3 else sys.executable
    return run([python, "-c", PEER, source, output, TRIALS[format][0]], output)


@torch.no_grad()
def evaluate(folder):
    """The perplexity on Python's language reference, and a greedy answer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    text = " ".join("".join(pydoc_data.topics.topics.values()).split())
    windows = torch.tensor(tokenizer(text).input_ids).unfold(0, WINDOW, WINDOW)
    windows = windows[:: len(windows) // WINDOWS][:WINDOWS, None]
    loss = statistics.mean(model(ids, labels=ids).loss.item() for ids in windows)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]
    return f"{math.exp(loss):.2f} {tokenizer.decode(answer)!r}"


def quality(source, folder):
    print("bf16", evaluate(source), flush=True)
    for format, (scheme, rules) in TRIALS.items():
        if scheme:
            theirs(source, folder / "out", format)
            print(format, "llm-compressor", evaluate(folder / "out"), flush=True)
        for rule in rules:
            ours(source, folder / "out", format, "--scale-rule", rule)
            print(format, rule, evaluate(folder / "out"), flush=True)


def speed(source, folder):
    for format in ("mxfp8", "mxfp4", "nvfp4"):
        ours(source, folder / "out", format)  # fills the compile cache
        runs = [[tool(source, folder / "out", format) for tool in (ours, theirs)] for _ in range(3)]
        for index, name in enumerate(("ours", "theirs")):
            seconds, peak = (statistics.median(run[index][i] for run in runs) for i in (0, 1))
            print(f"{format}, {name}: {seconds:.1f} s, {peak:.2f} GB", flush=True)


def memory(source, folder):
    """One shard of the model's layers, repeated."""
    tensors = {name: stored.load() for name, stored in open_source(source).tensors.items()}
    for copies in (1, 9, 13, 90):
        model = folder / "large"
        shutil.rmtree(model, ignore_errors=True)
        model.mkdir(parents=True)
        shutil.copyfile(source / "config.json", model / "config.json")
        large = {name: tensor for name, tensor in tensors.items() if ".layers." not in name}
        for name in tensors.keys() - large.keys():
            start, number, end = name.split(".", 3)[1:]
            for copy in range(copies):
                large[f"model.{start}.{int(number) + 30 * copy}.{end}"] = tensors[name]
        bs.checkpoint.save(large, model / "model.safetensors")
        size = (model / "model.safetensors").stat().st_size / 1e9
        trials = [(ours, "nvfp4"), (ours, "mxfp8")] + [(theirs, "mxfp8")] * (copies == 9)
        for tool, format in trials:
            seconds, peak = tool(model, folder / "out", format)
            print(f"{size:.2f} GB, {format}, {tool.__name__}: {seconds:.1f} s, {peak:.2f} GB")
    shutil.rmtree(model)


if __name__ == "__main__":
    measure = {"quality": quality, "speed": speed, "memory": memory}[sys.argv[1]]
    measure(open_source(MODEL).folder, Path(sys.argv[2]))
