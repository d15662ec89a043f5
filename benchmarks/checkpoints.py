"""Perplexity, time and peak memory of `blockscale convert`, beside llm-compressor's.

    python benchmarks/checkpoints.py quality|packed|speed|memory|planning FOLDER [PYTHON]

FOLDER takes the outputs. PYTHON is an interpreter that has llm-compressor, by default this one.
"""

import json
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
from huggingface_hub import snapshot_download

import blockscale as bs
from blockscale.checkpoint.files.container import Spec
from blockscale.checkpoint.files.source import open_source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Each format's weight-only scheme in llm-compressor, and our rules.
TRIALS = {
    "mxfp8": ("MXFP8A16", ("up", "even", "floor")),
    "mxfp6": (None, ("up", "even", "floor")),
    "mxfp4": ("MXFP4A16", ("up", "even", "floor", "search")),
    "nvfp4": ("NVFP4A16", ("nearest", "4over6", "search")),
    "fp8_128x128": (None, ("pow2", "exact")),
    "fp8_row": (None, ("exact", "pow2")),
}
PEER = """
import sys
from llmcompressor import model_free_ptq
ignore = ["lm_head", "model.embed_tokens"]
model_free_ptq(*sys.argv[1:3], scheme=sys.argv[3], ignore=ignore, max_workers=2, device="cpu")
"""
OPEN = "import sys, blockscale.checkpoint.files.source as s; s.open_source(sys.argv[1])"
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
def evaluate(folder, load=None):
    """The perplexity on Python's language reference, and a greedy answer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = (load or AutoModelForCausalLM.from_pretrained)(folder, dtype=torch.bfloat16)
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
            ours(source, folder / "out", format, "--scale-rule", rule, "--for", "transformers")
            print(format, rule, evaluate(folder / "out"), flush=True)


def packed(source, folder):
    """`blockscale.hf` beside transformers on the same weights, decoded."""
    from blockscale.hf import from_pretrained

    bs.checkpoint.convert(source, folder / "out", "nvfp4", overwrite=True)
    bs.checkpoint.convert(folder / "out", folder / "decoded", "bf16", overwrite=True)
    print("nvfp4, packed", evaluate(folder / "out", from_pretrained), flush=True)
    print("nvfp4, decoded", evaluate(folder / "decoded"))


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
        trials = [(ours, "nvfp4:nearest"), (ours, "mxfp8")] + [(theirs, "mxfp8")] * (copies == 9)
        for tool, format in trials:
            seconds, peak = tool(model, folder / "out", format)
            print(f"{size:.2f} GB, {format}, {tool.__name__}: {seconds:.1f} s, {peak:.2f} GB")
    shutil.rmtree(model)


def write_sparse_model(folder, layers, experts, parts, config):
    """A mixture of experts with a shard for each layer. Its data are holes, and take no disk."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    weight_map = {}
    for layer in range(layers):
        shard, header, end = f"model-{layer + 1:05}-of-{layers:05}.safetensors", {}, 0
        for expert in range(experts):
            for matrix in ("gate_proj", "up_proj", "down_proj"):
                for part, spec in parts.items():
                    name = f"model.layers.{layer}.mlp.experts.{expert}.{matrix}.{part}"
                    offsets = [end, end := end + spec.nbytes]
                    header[name] = spec._asdict() | {"data_offsets": offsets}
        weight_map |= dict.fromkeys(header, shard)
        text = json.dumps(header).encode()
        with (folder / shard).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    index = json.dumps({"weight_map": weight_map}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index)
    (folder / "config.json").write_text(json.dumps(config))
    return len(weight_map)


def planning(folder):
    """Opening a checkpoint of 750,000 tensors, and whole dry runs."""
    plain = {"weight": Spec("BF16", (1024, 1024))}
    packed = {
        "weight": Spec("U8", (1024, 512)),
        "weight_scale": Spec("F8_E4M3", (1024, 64)),
        "weight_scale_2": Spec("F32", ()),
    }
    declared = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}
    for name, experts, parts, config, formats in (
        ("nvfp4", 896, packed, {"quantization_config": declared}, ("bf16", "nvfp4")),
        ("bf16", 2688, plain, {}, ("mxfp4",)),
    ):
        model, output = folder / f"sparse-{name}", folder / "out"
        count = write_sparse_model(model, 93, experts, parts, {"model_type": "qwen3_moe"} | config)
        figures = {"opening": run([sys.executable, "-c", OPEN, model], output)}
        for format in formats:
            options = ["--dry-run"] + ["--for", "vllm"] * (format != "bf16")
            figures[f"dry run to {format}"] = ours(model, output, format, *options)
        for what, (seconds, peak) in figures.items():
            print(
                f"{count:,} tensors of {name}, {what}: {seconds:.1f} s, {peak:.2f} GB", flush=True
            )
        shutil.rmtree(model)


if __name__ == "__main__":
    if sys.argv[1] == "planning":
        planning(Path(sys.argv[2]))
    else:
        measure = {f.__name__: f for f in (quality, packed, speed, memory)}[sys.argv[1]]
        patterns = ["model.safetensors", "*.json", "*.txt"]
        measure(Path(snapshot_download(MODEL, allow_patterns=patterns)), Path(sys.argv[2]))
