"""Writes what the installed transformers needs of each model type, as loaders/transformers.json.

    python sweeps/transformers_tables.py FOLDER

Its conversion mappings and its source tell how it holds experts, and which layers it rearranges.
Trials on the tiny models in FOLDER tell which models load without being decoded.
"""

from __future__ import annotations

import collections
import json
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tiny_models
import transformers
import transformers_sweep as sweep
from safetensors import safe_open
from transformers import conversion_mapping
from transformers.core_model_loading import MergeModulelist, WeightConverter, WeightRenaming
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from blockscale.checkpoint.loaders import transformers as loader

FILE = Path(loader.__file__).with_suffix(".json")
_EXPERT_LAYER = re.compile(r"experts\.\*\.(\w+)\.weight")
_NO_MATRIX = re.compile(r"bias|conv1d|embedding|_scale|_amax|experts\.|queries|kernel|_weight$")


def _converters() -> Iterator[tuple[str, WeightConverter]]:
    """With the model type that each belongs to. Some are registered by class."""
    for key, transforms in conversion_mapping._build_checkpoint_conversion_mapping().items():
        for converter in (t for t in transforms if isinstance(t, WeightConverter)):
            yield key if key.islower() else _type_of_class(key), converter


def _type_of_class(name: str) -> str:
    if hasattr(transformers, name):
        return getattr(transformers, name).config_class.model_type
    # A private class starts with the name of its model.
    owners = (k for k in CONFIG_MAPPING_NAMES if name.lower().startswith(k.replace("_", "")))
    return max(owners, key=len)


def _plain(patterns: list[str]) -> list[str]:
    return [pattern.replace("\\", "") for pattern in patterns]


def merges_experts() -> dict[str, list[str]]:
    """The model types by the names of an expert's gate, up and down layers."""
    layers = collections.defaultdict(list)
    for kind, converter in _converters():
        if isinstance(converter.operations[0], MergeModulelist):
            sources = " ".join(_plain(converter._original_source_patterns))
            layers[kind].append(list(dict.fromkeys(_EXPERT_LAYER.findall(sources))))
    kinds = collections.defaultdict(list)
    for kind, (first, down, *_) in sorted(layers.items()):
        kinds[" ".join(["gate_proj", *first, *down][-3:])].append(kind)
    return kinds


def _with_source(pattern: str) -> set[str]:
    """The model types in whose modeling file this is found."""
    models = Path(transformers.__file__).parent / "models"
    return {
        kind
        for kind in CONFIG_MAPPING_NAMES
        for file in sorted((models / model_type_to_module_name(kind)).glob("modeling_*.py"))[:1]
        if re.search(pattern, file.read_text())
    }


def _with_weight_rules() -> Iterator[tuple[str, WeightConverter]]:
    """Those to which a quantizer adds the names of scales, but for the merging of experts."""
    for kind, converter in _converters():
        sources = converter._original_source_patterns
        is_merge = isinstance(converter.operations[0], MergeModulelist)
        if not is_merge and all(source.endswith(".weight") for source in sources):
            yield kind, converter


def from_source() -> dict[str, Any]:
    """The tables that need no trial."""
    merged = merges_experts()
    stacked = _with_source(r"self\.(gate_up_proj|down_proj) = nn\.Parameter\(")
    rules = list(_with_weight_rules())
    return {
        "merges_experts": merged,
        "stacks_experts": sorted(stacked.difference(*merged.values())),
        "splits_weights": sorted({k for k, rule in rules if len(rule.target_patterns) > 1}),
        "converts_weights": sorted({kind for kind, _ in rules}),
        "has_weight_buffers": sorted(
            _with_source(r"self\.weight = nn\.Buffer\((?!.*persistent=False)")
        ),
    }


def _loaded_as(converter: WeightConverter) -> list[str]:
    targets = _plain(converter._original_target_patterns)
    return [target.removesuffix(".weight").strip(".").rpartition(".")[2] for target in targets]


def rearranged() -> dict[str, dict[str, list[str]]]:
    """The Linears that are split, joined or permuted, without their scales."""
    found: dict[str, Any] = collections.defaultdict(dict)
    for kind, converter in _converters():
        for source in _plain(converter._original_source_patterns):
            if "experts.*" in source and not isinstance(converter.operations[0], MergeModulelist):
                found[kind][r"\.experts\.\d+\."] = []
            elif not _NO_MATRIX.search(source):
                name = source.removesuffix(".weight").strip(".")
                found[kind][rf"(^|\.){re.escape(name)}\."] = _loaded_as(converter)
    return found


def _under_other_names(source: Path, known: dict[str, Any]) -> dict[str, list[str]]:
    """Stored Linears that a renaming hands to such a rule, or parts from their scales."""
    model, found = sweep.load(source)[0], {}
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    config = json.dumps(model.config.to_dict())
    patterns = [p for kind, rules in known.items() if f'"{kind}"' in config for p in rules]

    def renamed(key: str) -> str:
        for transform in transforms:
            key = transform.rename_source_key(key)[0] if type(transform) is WeightRenaming else key
        return key

    with safe_open(source / "model.safetensors", "pt") as file:
        keys = [k for k in file.keys() if len(file.get_slice(k).get_shape()) == 2]  # noqa: SIM118
    for key in keys:
        is_known = any(re.search(pattern, key) for pattern in patterns)
        if is_known or not key.endswith(".weight") or re.search(r"experts\.\d", key):
            continue
        new, pattern = renamed(key), rf"(^|\.){_tail(key)}$"
        converters = (t for t in transforms if isinstance(t, WeightConverter))
        if converter := next((t for t in converters if t.rename_source_key(new)[1]), None):
            found[pattern] = _loaded_as(converter)
        elif not new.endswith(".weight") or renamed(key + "_scale") != new + "_scale":
            found[pattern] = []
    return found


def _tail(key: str) -> str:
    return re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(".".join(key.split(".")[-3:])))


def _trials(kind: str, folder: Path, known: dict[str, Any]) -> dict[str, Any] | None:
    if not (source := sweep.tiny_source(kind, folder)):
        return None
    model = sweep.load(source)[0]
    legacy = len(conversion_mapping.get_checkpoint_conversion_mapping("legacy"))
    has_rules = len(conversion_mapping.get_model_conversion_mapping(model)) > legacy
    is_decoder = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))

    def undecoded(to: str, **options: Any) -> str:
        return sweep.verdict(source, to, lambda fields: fields.pop("dequantize", 0), **options)

    return {
        "rearranged": _under_other_names(source, known) if has_rules else {},
        "loads_packed": is_decoder
        and not has_rules
        and all(undecoded(to) == sweep.RIGHT for to in ("nvfp4", "fp8_row")),
        "misloads_fp8": undecoded("fp8_128x128", dialect="deepseek").startswith("wrong"),
    }


def _write(tables: dict[str, Any]) -> None:
    def text(value: Any, indent: str) -> str:
        if isinstance(value, list) or (len(indent) > 2 and len(json.dumps(value)) < 70):
            lines = textwrap.wrap(json.dumps(value), 90, break_on_hyphens=False)
            return f"\n{indent}  ".join(lines)
        items = (f"{indent}  {json.dumps(k)}: {text(v, indent + '  ')}" for k, v in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"

    FILE.write_text(text(tables, "") + "\n")
    loader.model_tables.cache_clear()


def main(folder: Path) -> None:
    known = rearranged()
    tables = {
        **from_source(),
        "loads_packed": [],
        "misloads_fp8": [],
        "rearranged": dict(sorted(known.items())),
    }
    _write(tables)  # the trials convert by these
    kinds = tiny_models.architectures()
    for kind, found in sweep.in_processes(lambda kind: _trials(kind, folder, known), kinds):
        print(kind, found, flush=True)
        if isinstance(found, dict):
            for key in ("loads_packed", "misloads_fp8"):
                tables[key] += [kind] * found[key]
            if found["rearranged"]:
                tables["rearranged"][kind] = known.get(kind, {}) | found["rearranged"]
    tables |= {key: sorted(tables[key]) for key in ("loads_packed", "misloads_fp8")}
    _write(tables | {"rearranged": dict(sorted(tables["rearranged"].items()))})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
