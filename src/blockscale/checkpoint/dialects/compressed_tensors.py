"""compressed-tensors, as llm-compressor writes it and vLLM and transformers read it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ...formats import WHOLE, Format
from ..storage import Storage
from .base import (
    Activations,
    Claim,
    Declaration,
    Dialect,
    Json,
    Outcome,
    Unsupported,
    is_numbered,
    matcher,
    module_of,
)

_FLOAT_SCALES = ("F32", "BF16", "F16")
_STORAGES = (
    Storage("mxfp8", "mxfp8-quantized", "{}", "{}_scale", ("U8",)),
    Storage("mxfp6", "mxfp6-pack-quantized", "{}_packed", "{}_scale", ("U8",)),
    Storage("mxfp4", "mxfp4-pack-quantized", "{}_packed", "{}_scale", ("U8",)),
    Storage(
        "nvfp4",
        "nvfp4-pack-quantized",
        "{}_packed",
        "{}_scale",
        ("F8_E4M3",),
        tensor_scale="{}_global_scale",
        input_scale="input_global_scale",
        divides=True,
        scalar_shape=(1,),  # with rank 0, transformers decodes at bf16 precision or refuses
    ),
    Storage("fp8_128x128", "float-quantized", "{}", "{}_scale", _FLOAT_SCALES),
    Storage("fp8_row", "float-quantized", "{}", "{}_scale", _FLOAT_SCALES),
    Storage(
        "fp8",
        "float-quantized",
        "{}",
        "{}_scale",
        _FLOAT_SCALES,
        input_scale="input_scale",
        scalar_shape=(1,),
    ),
)
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
#: Names that transformers turns into one another as it loads.
_SYNONYMS = (
    {"gate", "router"},
    {"vision_model", "vision_tower", "visual"},
    {"mlp_AR", "mm_projector", "multi_modal_projector", "projector"},
)


def _scheme(format: Format) -> Json:
    """The fields that tell this format's weights from any other's."""
    fields: Json = {"num_bits": format.element.bits, "type": "float"}
    if format.has_byte_scales:
        strategy = "tensor_group" if format.has_tensor_scale else "group"
        return fields | {"strategy": strategy, "group_size": format.block_length}
    if format.block_length != WHOLE:
        return fields | {"strategy": "block", "block_structure": list(format.block)}
    return fields | {"strategy": "tensor" if format.is_one_block else "channel"}


def _claim(group: Json, label: str | None) -> Claim:
    weights, inputs = group["weights"], group.get("input_activations")
    storages = [s for s in _STORAGES if _scheme(s.format).items() <= weights.items()]
    if not storages or not weights.get("symmetric", True):
        fields = ("type", "num_bits", "strategy", "group_size", "block_structure", "symmetric")
        shown = ", ".join(
            f"{key} {weights[key]!r}" for key in fields if weights.get(key) is not None
        )
        raise Unsupported(f"weights of {shown}")
    for name in (label, group.get("format")):
        if name not in (None, "mixed-precision", "naive-quantized", storages[0].label):
            raise Unsupported(f"the format {name!r} for {storages[0].format_name} weights")
    if not inputs:
        return Claim(storages)
    return Claim(storages, "dynamic" if inputs.get("dynamic") is True else "static")


def _read(config: Json, metadata: dict[str, str]) -> Declaration:
    if config.get("transform_config"):
        raise Unsupported("transforms of the weights (transform_config)")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("sparse storage (sparsity_config)")
    ignored = matcher(config.get("ignore") or (), wildcards=False)
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    claims = [_claim(group, config.get("format")) for group in groups]
    named = [matcher(group["targets"], wildcards=False) for group in groups]

    def of(weight: str) -> Sequence[Claim]:
        module = module_of(weight)
        if ignored(module):
            return ()
        # A checkpoint does not tell a module's class, so any group may target one that none names.
        return [c for c, targets in zip(claims, named, strict=True) if targets(module)] or claims

    return Declaration(of, _FP8_CACHE.items() <= (config.get("kv_cache_scheme") or {}).items())


def _inputs(format: Format, weights: Json, activations: Activations) -> Json | None:
    if activations == "none":
        return None
    if activations == "static":
        return weights | {"dynamic": "local"} if format.has_tensor_scale else weights
    inputs = weights | {"dynamic": True}
    if inputs.pop("block_structure", None):
        return inputs | {"strategy": "group", "group_size": format.block_length}
    return inputs | {"strategy": "token"} if inputs["strategy"] == "channel" else inputs


def _runs(module: str) -> Iterator[str]:
    """Each run of a name's parts that starts with a word, shortest first."""
    parts = module.split(".")
    for length in range(1, len(parts) + 1):
        for first in range(len(parts) - length + 1):
            if not parts[first].isdecimal():
                yield ".".join(parts[first : first + length])


def _ignore(outcome: Outcome) -> list[str]:
    """A Linear that is neither quantized nor ignored loads, and gives nonsense.

    Exact names are not enough: a tied head has no tensor, and transformers renames modules.
    """
    outside = {m.rpartition(".")[2] for m in outcome.quantized if not is_numbered(m)}
    patterns, ignored = [], [m for m in outcome.ignored if m not in outcome.convolutions]
    if any(map(is_numbered, outcome.quantized)):
        outside |= {"lm_head"}.difference(ignored)
        spared = "|".join([r"\d+", *map(re.escape, sorted(outside))])
        patterns.append(rf"re:(?s)(?!(.*\.)?({spared})(\.|$))")
        ignored = [m for m in ignored if is_numbered(m) or outside.intersection(m.split("."))]

    # A module is known by the fewest parts of its name that no quantized one has.
    taken = {"model", "language_model"}.union(*map(_runs, outcome.quantized))
    runs = {next((run for run in _runs(module) if run not in taken), "") for module in ignored}
    parts = {part for module in ignored for part in module.split(".")} - taken
    runs = runs.union(*(names for names in _SYNONYMS if names & parts)) - taken - {""}
    patterns += (rf"re:(.*\.)?{re.escape(run)}(\.|$)" for run in sorted(runs))
    return outcome.ignored + patterns


def _write(outcome: Outcome) -> tuple[Json, dict[str, Json]]:
    format, label = outcome.storage.format, outcome.storage.label
    static = {"symmetric": True, "dynamic": False}
    weights = _scheme(format) | static
    if format.has_byte_scales:
        weights["scale_dtype"] = "torch." + (
            "float8_e4m3fn" if format.has_tensor_scale else "uint8"
        )
    group = {
        "targets": ["Linear"],
        "format": label,
        "weights": weights,
        "input_activations": _inputs(format, weights, outcome.activations),
        "output_activations": None,
    }
    return {
        "format": label,
        "quantization_status": "compressed",
        "version": "0.20.1",
        "config_groups": {"group_0": group},
        "ignore": _ignore(outcome),
        "kv_cache_scheme": _FP8_CACHE | static if outcome.fp8_cache else None,
    }, {}


COMPRESSED_TENSORS = Dialect(
    "compressed-tensors", "compressed-tensors", _STORAGES, _read, _write, cache_scale="{}_scale"
)
