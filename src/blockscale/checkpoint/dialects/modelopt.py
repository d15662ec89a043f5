"""The Hugging Face export of NVIDIA's ModelOpt."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..storage import Storage
from .base import (
    Activations,
    Claim,
    Declaration,
    Dialect,
    Json,
    Outcome,
    Unsupported,
    module_of,
    unless_ignored,
)

#: It repeats the quantization config, and older exports have nothing else.
CONFIG_FILE = "hf_quant_config.json"
#: Loaders recognise the dialect by this, so it names the release whose layout is written.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}

_NVFP4 = Storage(
    "nvfp4", "NVFP4", "{}", "{}_scale", ("F8_E4M3",), "{}_scale_2", input_scale="input_scale"
)
_STORAGES = (
    _NVFP4,
    dataclasses.replace(
        _NVFP4,
        scales="{}_weight_scale",
        tensor_scale="{}_weight_scale_2",
        input_scale="{}_input_scale",
        parameters="gate_up_proj|down_proj",
        order="columns",
        transposed=True,
    ),
    Storage("mxfp8", "MXFP8", "{}", "{}_scale", ("U8",)),
    Storage("mxfp4", "MXFP4", "{}", "{}_scale", ("U8",)),
    Storage("fp8", "FP8", "{}", "{}_scale", ("F32",), input_scale="input_scale"),
    Storage("fp8_128x128", "FP8_PB_WO", "{}", "{}_scale", ("F32",), order="grid"),
)
_WEIGHT_ONLY = "W4A16_"
_ACTIVATIONS: dict[str, Activations] = {
    "NVFP4": "static",
    "W4A16_NVFP4": "none",
    "MXFP8": "dynamic",
    "MXFP4": "dynamic",
    "FP8": "static",
    "FP8_PB_WO": "none",
}


def _claim(config: Json) -> Claim:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm not in _ACTIVATIONS:
        raise Unsupported(f"the quant_algo {config.get('quant_algo')!r}")
    storages = [s for s in _STORAGES if s.label == algorithm.removeprefix(_WEIGHT_ONLY)]
    format = storages[0].format
    if not format.is_one_block and config.get("group_size") not in (None, format.block_length):
        raise Unsupported(f"{algorithm} with a group_size of {config['group_size']!r}")
    groups = (config.get("config_groups") or {}).values()
    weight_only = groups and not any(group.get("input_activations") for group in groups)
    return Claim(storages, "none" if weight_only else _ACTIVATIONS[algorithm])


def _read(config: Json, metadata: dict[str, str]) -> Declaration:
    config = config | config.get("quantization", {})
    cache = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    fp8_cache = cache == "FP8" or (isinstance(cache, dict) and cache.get("num_bits") == 8)
    if config.get("quant_algo") != "MIXED_PRECISION":
        ignored = config.get("ignore") or config.get("exclude_modules") or ()
        return Declaration(unless_ignored(ignored, _claim(config)), fp8_cache)
    layers = {module: _claim(layer) for module, layer in config["quantized_layers"].items()}

    def of(weight: str) -> Sequence[Claim]:
        while weight and weight not in layers:  # an entry may stand for all of a layer's experts
            weight = module_of(weight)
        return (layers[weight],) if weight else ()

    return Declaration(of, fp8_cache)


def _write(outcome: Outcome) -> tuple[Json, dict[str, Json]]:
    format, algorithm = outcome.storage.format, outcome.storage.label
    if format.has_tensor_scale and outcome.activations != "static":
        algorithm = _WEIGHT_ONLY + algorithm
    size = {} if format.is_one_block else {"group_size": format.block_length}
    weights: Json = {"dynamic": False, "num_bits": format.element.bits, "type": "float"}
    if format.has_byte_scales:
        weights |= size if format.has_tensor_scale else size | {"strategy": "group"}
    elif size:
        weights |= {"strategy": "block", "block_structure": list(format.block)}
    group: Json = {"weights": weights, "targets": ["Linear"]}
    if _ACTIVATIONS[algorithm] == "dynamic" or outcome.activations == "static":
        group["input_activations"] = weights | {"dynamic": outcome.activations != "static"}
    config: Json = {
        "config_groups": {"group_0": group},
        "ignore": outcome.ignored,
        "quant_algo": algorithm,
        **size,
        "producer": _PRODUCER,
    }
    if outcome.fp8_cache:
        config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    summary = {
        "quant_algo": algorithm,
        "kv_cache_quant_algo": "FP8" if outcome.fp8_cache else None,
        **size,
        "exclude_modules": outcome.ignored,
    }
    return config, {CONFIG_FILE: {"producer": _PRODUCER, "quantization": summary}}


MODELOPT = Dialect(
    "modelopt", "modelopt", _STORAGES, _read, _write, cache_scale="{0}_proj.{0}_scale"
)
