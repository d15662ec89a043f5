"""Converts tiny models for vLLM and loads them in it, on a CPU. Each must be right or refused.

    python sweeps/vllm_sweep.py formats FOLDER               # each format, dialect and input
    SWEEP_SM=100 python sweeps/vllm_sweep.py formats FOLDER  # as on Blackwell, not Hopper
    python sweeps/vllm_sweep.py architectures FOLDER [TYPE...]

FOLDER keeps the tiny models between runs. A conversion that is refused is written all the same, to
see whether the refusal is needed. It needs vLLM 0.36 and transformers, and fails on a wrong output.
"""

from __future__ import annotations

import argparse
import collections
import json
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import vllm_on_cpu  # isort: skip
import torch
import vllm_compare
import vllm_sources
from safetensors.torch import load_file, save_file

from blockscale.checkpoint import CheckpointError, ConversionWarning, convert
from blockscale.checkpoint.dialects import WRITTEN

_CT = "compressed-tensors"
_FILE = "model.safetensors"
_OPTIONS: dict[str, dict[str, Any]] = {
    "dynamic": {"activations": True},
    "head": {"include": "lm_head"},
    "all": {"include": "*"},
    "part": {"exclude": r"re:.*\.(q_proj|query|gate_proj)$"},
    "exclude": {"exclude": r"re:(.*\.)?(layers?|h|blocks)\.0\..*"},
    "mix": {"formats": {r"re:(.*\.)?(layers?|h|blocks)\.0\..*": "fp8_row"}},
    "mix_parts": {"formats": {r"re:.*\.(v_proj|value|up_proj|w3)$": "mxfp8"}},
}


class Case(NamedTuple):
    kind: str
    dialect: str
    format: str
    #: One of `_OPTIONS`, a source with "static" input scales or "cache" scales, one that is
    #: "stacked" or "narrow", a config with "dequantize", or the "usual" loaders and not vLLM alone.
    variant: str = "default"


def format_cases(kinds: list[str]) -> Iterator[Case]:
    targets = {(name, s.format_name): s for name, d in WRITTEN.items() for s in d.storages[::-1]}
    variants = {
        "qwen3": (
            "default",
            "dynamic",
            "static",
            "cache",
            "head",
            "exclude",
            "dequantize",
            "narrow",
        ),
        "qwen3_moe": ("default", "dynamic", "static", "exclude", "stacked", "narrow"),
        "mixtral": ("default", "exclude"),
        "deepseek_v3": ("default", "exclude"),
        "llama4_text": ("default", "exclude"),
        "llama4": ("default",),
        "gpt_oss": ("default", "exclude"),
        "bert": ("default", "exclude"),
    }
    for kind in kinds or variants:
        for (dialect, format), storage in sorted(targets.items()):
            applies = {
                "static": storage.input_scale,
                "cache": WRITTEN[dialect].cache_scale,
                "dequantize": dialect in (_CT, "deepseek"),
            }
            for variant in variants[kind] if dialect != "gpt-oss" or kind == "gpt_oss" else ():
                if applies.get(variant, True):
                    yield Case(kind, dialect, format, variant)


def architecture_cases(kinds: list[str]) -> Iterator[Case]:
    """The dialects differ in how they name unquantized layers."""
    for kind in kinds or vllm_sources.kinds():
        yield Case(kind, _CT, "fp8", "usual")
        yield Case(kind, _CT, "fp8_row", "all")
        yield Case(kind, _CT, "mxfp4", "part")
        yield Case(kind, _CT, "nvfp4", "exclude")
        yield Case(kind, _CT, "nvfp4", "mix")
        yield Case(kind, _CT, "mxfp4", "mix_parts")
        yield Case(kind, "modelopt", "nvfp4")
        yield Case(kind, "modelopt", "nvfp4", "exclude")
        yield Case(kind, "deepseek", "fp8_128x128")
        yield Case(kind, "deepseek", "fp8_128x128", "exclude")


def _calibrated(source: Path, case: Case, folder: Path) -> Path:
    """A source as a calibrating tool would leave it, with made-up scales."""
    convert(source, folder, case.format, dialect=_CT, loaders="blockscale")
    tensors, config = load_file(folder / _FILE), json.loads((folder / "config.json").read_text())
    fields = config["quantization_config"]
    modules = [name.rpartition(".")[0] for name in tensors if name.endswith(".weight_scale")]
    if case.variant == "static":
        leaf = "input_global_scale" if case.format == "nvfp4" else "input_scale"
        names = [f"{module}.{leaf}" for module in modules]
        (group,) = fields["config_groups"].values()
        dynamic = "local" if case.format == "nvfp4" else False
        group["input_activations"] = group["weights"] | {"dynamic": dynamic}
    else:
        names = [m.replace("_proj", "_scale") for m in modules if re.search(r"\.[kv]_proj$", m)]
        fields["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    # Fused layers read one input, so they have one scale.
    values = {"down_proj": 4.0, "o_proj": 8.0, "k_scale": 0.5, "v_scale": 0.25}
    for name in names:
        tensors[name] = torch.tensor([next((v for k, v in values.items() if k in name), 2.0)])
    save_file(tensors, folder / _FILE)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _write(source: Path, case: Case, output: Path, loader: str) -> None:
    options = _OPTIONS.get(case.variant, {})
    convert(source, output, case.format, dialect=case.dialect, loaders=loader, **options)
    if case.variant == "dequantize":
        config = json.loads((output / "config.json").read_text())
        config["quantization_config"]["dequantize"] = True
        (output / "config.json").write_text(json.dumps(config))


def _fault(output: Path, reference: vllm_compare.Tensors) -> str | None:
    decoded = output.with_suffix(".decoded")
    convert(output, decoded, "fp32", loaders="blockscale")
    try:
        model = vllm_on_cpu.load(output)
        with torch.no_grad():
            vllm_compare.check(
                model, reference, load_file(decoded / _FILE), load_file(output / _FILE)
            )
    except Exception as error:  # vLLM refuses with errors of all kinds
        return _line(error)
    return None


def _line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def judge(source: Path, case: Case, reference: vllm_compare.Tensors) -> tuple[str, str]:
    """The verdict, and its reason."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        if case.variant in ("static", "cache"):
            source = _calibrated(source, case, Path(scratch, "calibrated"))
        try:
            _write(source, case, output, "vllm,transformers" if case.variant == "usual" else "vllm")
        except CheckpointError as refusal:
            try:
                _write(source, case, output, "blockscale")
            except CheckpointError:
                return "impossible", str(refusal)
            fault = _fault(output, reference)
            return ("refused", fault) if fault else ("refused, though it loads", str(refusal))
        fault = _fault(output, reference)
        return ("WRONG", fault) if fault else ("right", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=("formats", "architectures"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ConversionWarning)
    cases = collections.defaultdict(list)
    for case in (format_cases if args.sweep == "formats" else architecture_cases)(args.types):
        cases[case.kind, case.variant if case.variant in vllm_sources.FORMS else None].append(case)
    counts: collections.Counter[str] = collections.Counter()
    for (kind, form), of_source in cases.items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                source = vllm_sources.source(args.folder, kind, form, Path(scratch))
                reference = dict(vllm_on_cpu.load(source).named_parameters())
            except Exception as error:  # then there is nothing to compare with
                print(kind, "| skipped, since it does not load in bf16 |", _line(error), flush=True)
                counts["skipped models"] += 1
                continue
            counts["models"] += 1
            for case in of_source:
                verdict, reason = judge(source, case, reference)
                counts[verdict] += 1
                print(*case, "|", verdict, "|", reason, flush=True)
    print(dict(counts))
    return 1 if counts["WRONG"] or not counts["right"] else 0


if __name__ == "__main__":
    sys.exit(main())
