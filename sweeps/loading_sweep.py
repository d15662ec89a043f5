"""Converts a tiny model of each architecture of transformers, and loads it with `blockscale.hf`.

    python sweeps/loading_sweep.py FOLDER [MODEL_TYPE ...] [--to FORMAT[/DIALECT]]...

FOLDER keeps the tiny models between runs. A model is right if it has the weights, and gives the
results, that transformers gives the checkpoint's decoding; if what it saves loads to the
same weights; and if `BlockscaleConfig` packs the same bytes. The exit status is 1 if any is wrong.
"""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from pathlib import Path

import tiny_models
import torch
import transformers_sweep
from transformers_sweep import NOTHING, REFUSED, RIGHT, load, relative_error

import blockscale as bs
import blockscale.hf
from blockscale.nn import QuantizedLinear
from blockscale.nn.blocks.experts_interface import projections
from blockscale.nn.blocks.packed_experts import PackedExperts

UNSAVED = "right, and refuses to be saved"


def verdict(source: Path, to: str, dialect: str | None = None) -> str:
    """`RIGHT`, `UNSAVED`, `convert`'s `REFUSED` or `NOTHING`, or what is wrong."""
    with tempfile.TemporaryDirectory() as work, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        output, decoded, saved = (Path(work, name) for name in ("output", "decoded", "saved"))
        try:
            bs.checkpoint.convert(source, output, to, dialect=dialect, loaders="blockscale")
        except bs.checkpoint.CheckpointError as refusal:
            return NOTHING if str(refusal).startswith(NOTHING) else REFUSED
        bs.checkpoint.convert(output, decoded, "fp32", loaders="transformers")
        stage = "loading"
        try:
            (plain, unfilled), model = load(decoded, dtype=torch.bfloat16), _load_packed(output)
            _compare(weights_of(model), expected := weights_of(plain), unfilled)
            if inputs := tiny_models.inputs_for(plain):
                assert tiny_models.output_of(model, inputs).isfinite().all(), "it gives NaN or Inf"
                _compare_outputs(output, decoded, inputs)
            if dialect is None and (packed := weights_of(model, only_packed=True)):
                stage = "BlockscaleConfig"
                _compare_cast(type(plain), source, to, packed)
            stage = "saving"
            try:
                model.save_pretrained(saved)
            except bs.checkpoint.CheckpointError as error:
                if "cannot be saved quantized" not in str(error):
                    return UNSAVED
                model.save_pretrained(saved, allow_drop=True)  # its values must still come back
            _compare(weights_of(_load_packed(saved)), expected, unfilled)
        except Exception as error:  # whatever is raised, the user would see it
            return f"wrong: {stage}: {type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return RIGHT


def _load_packed(folder: Path) -> torch.nn.Module:
    return blockscale.hf.from_pretrained(folder, dtype=torch.bfloat16)


def weights_of(model: torch.nn.Module, only_packed: bool = False) -> dict[str, torch.Tensor]:
    """The parameters and buffers, and each packed weight decoded."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, QuantizedLinear)}
    packed = {f"{name}.weight": bs.dequantize(layer.weight) for name, layer in layers.items()}
    for name, m in model.named_modules(remove_duplicate=False):
        if isinstance(m, PackedExperts):
            packed |= {f"{name}.{leaf}": m.as_parameter(m.packed(leaf)) for leaf in projections(m)}
    if only_packed:
        return packed
    return model.state_dict() | dict(model.named_buffers()) | packed


def _compare(actual: dict, expected: dict, unfilled: set[str]) -> None:
    for name in expected.keys() - unfilled:
        assert name in actual, f"{name} is missing"
        ours, theirs = actual[name], expected[name]
        assert ours.dtype == theirs.dtype, f"{name} is {ours.dtype}"
        if ours.dtype == torch.float32:  # codes decode to the model's dtype first
            ours, theirs = ours.bfloat16(), theirs.bfloat16()
        assert torch.equal(ours, theirs), f"{name} differs"


def _compare_outputs(output: Path, decoded: Path, inputs: dict[str, torch.Tensor]) -> None:
    """In fp32, since in bf16 one rounding sends a token of a random model to other experts."""
    plain, unfilled = load(decoded, dtype=torch.float32)
    model = blockscale.hf.from_pretrained(output, dtype=torch.float32)
    for name in unfilled:  # which is random in each
        model.state_dict()[name].copy_(plain.state_dict()[name])
    inputs = {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    error = relative_error(*(tiny_models.output_of(each, inputs) for each in (model, plain)))
    assert error < 1e-3, f"the output is off by {error:.2g}"


def _compare_cast(kind: type, source: Path, to: str, packed: dict[str, torch.Tensor]) -> None:
    expected = {name: weight for name, weight in packed.items() if ".experts." not in name}
    if expected:
        config = blockscale.hf.BlockscaleConfig(to)
        model = kind.from_pretrained(source, dtype=torch.bfloat16, quantization_config=config)
        _compare(weights_of(model, only_packed=True), expected, set())


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.exit(transformers_sweep.main(__doc__, verdict, ["nvfp4", "fp8_128x128"]))
