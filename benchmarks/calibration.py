"""What the scale search and calibration gain, and what they take, beside llm-compressor's GPTQ.

    python benchmarks/calibration.py quality [--model NAME] [--peer PYTHON] [CASE ...]
    python benchmarks/calibration.py depth [--layers 4 40]
    python benchmarks/calibration.py layer

`quality` calibrates on Python's language reference, and judges on two other texts. Its times are of
whole processes, on the CPU. PYTHON is an interpreter that has llm-compressor. `depth` gives time
and memory for random Llamas, and `layer` the time of one of Llama-3-8B's layers on a GPU.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import itertools
import json
import pydoc_data.topics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from checkpoints import MODEL, ours, run
from evaluation import VOCABULARY, in_new_process, write
from huggingface_hub import snapshot_download

import blockscale as bs
import blockscale.hf

_WINDOWS, _WINDOW = 16, 512
_MODULES = "argparse json collections pathlib logging decimal statistics subprocess tarfile"
#: The format, the rule of plain rounding, our further options, and llm-compressor's scheme.
_CASES = {
    "nvfp4": ("nvfp4", "nearest", (), "NVFP4A16"),
    "mxfp4": ("mxfp4", "even", (), "MXFP4A16"),
    "w4a4": ("nvfp4", "nearest", ("--activations",), "NVFP4"),
}
_PEER = """
import json, sys
import datasets, transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
source, output, scheme, text = sys.argv[1:]
rows = [json.loads(line) for line in open(text)]
data = datasets.Dataset.from_list([r | {"attention_mask": [1] * len(r["input_ids"])} for r in rows])
model = transformers.AutoModelForCausalLM.from_pretrained(source)
recipe = GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(rows))
model.save_pretrained(output, save_compressed=True)
"""
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}


def _docstrings() -> str:
    modules = [importlib.import_module(name) for name in _MODULES.split()]
    owned = (
        (module, *(v for v in vars(module).values() if inspect.getmodule(v) is module))
        for module in modules
    )
    return "\n\n".join(filter(None, map(inspect.getdoc, itertools.chain(*owned))))


def _write_tokens(path: Path, windows: torch.Tensor) -> Path:
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in windows.tolist()))
    return path


def quality(folder: Path, arguments: argparse.Namespace) -> None:
    source = snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    reference = "\n\n".join(pydoc_data.topics.topics.values())
    ids = transformers.AutoTokenizer.from_pretrained(source).encode(reference, verbose=False)
    windows = torch.tensor(ids[: _WINDOWS * _WINDOW]).view(_WINDOWS, _WINDOW)
    text, output = _write_tokens(folder / "text.jsonl", windows), folder / "output"
    plain: dict[str, list[float]] = {}

    def judge(format: str, label: str, seconds: float, peak: float) -> None:
        reports = [
            blockscale.hf.evaluate(output, source, other, context=_WINDOW, max_tokens=4096)
            for other in ([_docstrings()], None)
        ]
        found = [report["kl_divergence"] for report in reports]
        pairs = zip(found, plain.setdefault(format, found), strict=True)
        cells = " | ".join(f"{kl:.4f} ({kl / first:.2f})" for kl, first in pairs)
        print(f"{label} | {cells} | {seconds:.0f} s | {peak:.1f} GB", flush=True)

    print("conversion | KL on docstrings (share) | on the built-in sample | time | peak memory")
    for case in arguments.cases or _CASES:
        format, rule, options, scheme = _CASES[case]
        convert = source, output, format, *arguments.options.split()
        if format not in plain:
            judge(format, f"{format}:{rule}", *ours(*convert, "--scale-rule", rule))
            judge(format, f"{format}, no data", *ours(*convert))
        judge(format, f"{case}, calibrated", *ours(*convert, "--calibrate", text, *options))
        if arguments.peer:
            command = [arguments.peer, "-c", _PEER, source, output, scheme, text]
            judge(format, f"{case}, llm-compressor's GPTQ", *run(command, output))


def depth(folder: Path, arguments: argparse.Namespace) -> None:
    text = _write_tokens(folder / "text.jsonl", torch.randint(VOCABULARY, (2, _WINDOW)))
    for layers in arguments.layers:
        in_new_process(write, folder / str(layers), layers)
        source = folder / str(layers) / "original"
        seconds, peak = ours(source, folder / "output", "nvfp4", "--calibrate", text)
        print(f"{layers} layers: {seconds:.1f} s, peak {peak:.2f} GB", flush=True)


def layer(folder: Path, arguments: argparse.Namespace) -> None:
    """The first layer also compiles the casts."""
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=3, **_LLAMA_8B)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "original")
    del model
    ends = []

    def note(*_: int) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    tokens = torch.randint(VOCABULARY, (64, 1024))
    options = {"calibrate": tokens, "device": "cuda", "progress": note}
    bs.checkpoint.convert(folder / "original", folder / "output", "nvfp4", **options)
    seconds = ", ".join(f"{end - start:.1f}" for start, end in itertools.pairwise(ends[:-1]))
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"{torch.cuda.get_device_name()}, {tokens.numel()} tokens: {seconds} s; {peak:.1f} GB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    measures = {function.__name__: function for function in (quality, depth, layer)}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(_CASES))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--options", default="", help="more options of blockscale convert")
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[arguments.measure](Path(folder), arguments)
    return 0


if __name__ == "__main__":
    sys.exit(main())
