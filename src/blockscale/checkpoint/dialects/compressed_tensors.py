"""compressed-tensors, as llm-compressor writes it and vLLM and transformers read it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...formats import WHOLE, Format
from ...names import is_expert, is_numbered, leaf_of, module_of
from ..storage import Storage
from .base import (
    Activations,
    Claim,
    Context,
    Declaration,
    Dialect,
    Group,
    Json,
    Outcome,
    Unsupported,
)
from .grids import FLOAT_SCALES, fp8_in_blocks
from .patterns import matcher

MXFP8 = Storage("mxfp8", "mxfp8-quantized", "{}", "{}_scale", ("U8",))
_MXFP6 = Storage("mxfp6", "mxfp6-pack-quantized", "{}_packed", "{}_scale", ("U8",))
MXFP4 = Storage("mxfp4", "mxfp4-pack-quantized", "{}_packed", "{}_scale", ("U8",))
NVFP4 = Storage(
    "nvfp4",
    "nvfp4-pack-quantized",
    "{}_packed",
    "{}_scale",
    ("F8_E4M3",),
    tensor_scale="{}_global_scale",
    input_scale="input_global_scale",
    divides=True,
    scalar_shape=(1,),  # with rank 0, transformers decodes at bf16 precision or refuses
)
_FP8_BLOCKS = Storage("fp8_128x128", "float-quantized", "{}", "{}_scale", FLOAT_SCALES)
_FP8_ROW = Storage("fp8_row", "float-quantized", "{}", "{}_scale", FLOAT_SCALES)
_FP8_TENSOR = replace(_FP8_ROW, format_name="fp8", input_scale="input_scale", scalar_shape=(1,))
#: The second names are Mistral's.
_FP8 = replace(_FP8_TENSOR, scales="{}_scale|qscale_weight", input_scale="input_scale|qscale_act")
#: Inkling's 3-D experts are stored as if each parameter were a layer.
_NVFP4_STACK = replace(
    NVFP4,
    data="{}.weight_packed",
    scales="{}.weight_scale",
    tensor_scale="{}.weight_global_scale",
    input_scale="{}.input_global_scale",
    parameters="w13_weight|w2_weight",
)
_NARROW = (
    *(replace(storage, input_scale="input_scale") for storage in (_MXFP6, MXFP4)),
    NVFP4,
    _NVFP4_STACK,
)
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
_STATIC = {"symmetric": True, "dynamic": False}
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
#: Parts that loaders may put into any name.
_ANYWHERE = {"model", "language_model"}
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


def _storages(weights: Json) -> Sequence[Storage]:
    if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
        return [s for s in _NARROW if _scheme(s.format).items() <= weights.items()]
    strategy, block = weights.get("strategy"), weights.get("block_structure")
    if strategy == "block":
        sides = map(int, block.split("x")) if isinstance(block, str) else block or ()
        return fp8_in_blocks(_FP8, *sides)
    if strategy == "group":
        return fp8_in_blocks(_FP8, 1, weights["group_size"])
    return {"tensor": (_FP8,), "channel": fp8_in_blocks(_FP8, 1, WHOLE)}.get(str(strategy), ())


def _claim(group: Json, label: str | None) -> Claim:
    weights, inputs = group["weights"], group.get("input_activations")
    storages = _storages(weights)
    if not storages or not weights.get("symmetric", True):
        fields = ("type", "num_bits", "strategy", "group_size", "block_structure", "symmetric")
        shown = (f"{key} {weights[key]!r}" for key in fields if weights.get(key) is not None)
        raise Unsupported(f"weights of {', '.join(shown)}")
    labels = {None, "mixed-precision", "naive-quantized", storages[0].label}
    labels |= {MXFP8.label for storage in storages if storage.format == MXFP8.format}
    for name in (label, group.get("format")):
        if name not in labels:
            raise Unsupported(f"the format {name!r} for {storages[0].format_name} weights")
    if not inputs:
        return Claim(storages)
    return Claim(storages, "dynamic" if inputs.get("dynamic") is True else "static")


def _read(config: Json, context: Context) -> Declaration:
    if config.get("transform_config"):
        raise Unsupported("transforms of the weights (transform_config)")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("sparse storage (sparsity_config)")
    ignored = matcher(config.get("ignore") or (), wildcards=False)
    # A model may have a quantized KV cache and nothing else.
    listed = (
        config.get("config_groups") or {}
        if config.get("kv_cache_scheme")
        else config["config_groups"]
    )
    groups = [group for group in listed.values() if group.get("weights")]
    # Beside several groups, the format at the top may be that of any one of them.
    claims = [
        _claim(g, None if len(groups) > 1 and g.get("format") else config.get("format"))
        for g in groups
    ]
    pairs = list(zip(claims, (group["targets"] for group in groups), strict=True))
    exact = {target: (claim,) for claim, targets in pairs for target in targets}
    named = [(claim, matcher(targets, wildcards=False)) for claim, targets in pairs]
    # A checkpoint does not tell a module's class, so any group may target one that none names.
    unnamed = [*exact.get("Linear", ()), *claims]

    def of(weight: str) -> Sequence[Claim]:
        module = module_of(weight)
        if ignored(module):
            return ()
        return exact.get(module) or [c for c, targets in named if targets(module)] or unnamed

    return Declaration(of, _FP8_CACHE.items() <= (config.get("kv_cache_scheme") or {}).items())


def _inputs(format: Format, weights: Json, activations: Activations) -> Json | None:
    if activations == "none":
        return None
    if activations == "static":
        return weights | {"dynamic": "local"} if format.has_tensor_scale else weights
    inputs = weights | {"dynamic": True}
    if format.element.bits == 6:  # engines multiply MXFP6 weights by MXFP8 inputs
        inputs["num_bits"] = 8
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


def _without_later_experts(modules: Iterable[str]) -> list[str]:
    return [module for module in modules if not _LATER_EXPERT.search(module)]


def _ignore(outcome: Outcome) -> list[str]:
    """A Linear that is neither quantized nor ignored loads, and gives nonsense.

    Exact names are not enough: a tied head has no tensor, and transformers renames modules.
    """
    outside = {leaf_of(m) for m in outcome.quantized if not is_numbered(m)}
    patterns, ignored = [], [m for m in outcome.ignored if m not in outcome.convolutions]
    if any(map(is_numbered, outcome.quantized)):
        outside |= {"lm_head"}.difference(ignored)
        spared = "|".join([r"\d+", *map(re.escape, sorted(outside))])
        patterns.append(rf"re:(?s)(?!(.*\.)?({spared})(\.|$))")
        ignored = [m for m in ignored if is_numbered(m) or outside.intersection(m.split("."))]

    quantized = outcome.quantized
    if not any(map(is_expert, ignored)):  # then their numbers do not matter, and they are many
        quantized = _without_later_experts(quantized)
    # A module is known by the fewest parts of its name that no quantized one has.
    taken = _ANYWHERE.union(*map(_runs, quantized))
    runs = {next((run for run in _runs(module) if run not in taken), "") for module in ignored}
    parts = {part for module in ignored for part in module.split(".")} - taken
    runs = runs.union(outcome.loaded_as, *(names for names in _SYNONYMS if names & parts))
    runs -= taken | {""}
    patterns += (rf"re:(.*\.)?{re.escape(run)}(\.|$)" for run in sorted(runs))
    return outcome.with_fused_names(outcome.ignored) + patterns


def _targets(group: Group, outcome: Outcome) -> list[str]:
    """One pattern, which holds under any prefix, and the names that it cannot tell apart.

    compressed-tensors warns of each target that is no module's first match. For experts the
    pattern says "experts", as transformers finds their group by that word.
    """

    def names(each: Group) -> list[str]:
        return outcome.with_fused_names(_without_later_experts(each.modules))

    others = (name for each in outcome.groups if each is not group for name in names(each))
    taken = _ANYWHERE.union(*map(_runs, others))
    runs, exact = set(), []
    for name in names(group):
        free = (run for run in _runs(name) if run not in taken)
        if run := next((r for r in free if leaf_of(r) == "experts" or not is_expert(name)), None):
            runs.add(re.escape(run))
        else:
            exact.append(name)
    return exact + [rf"re:(.*\.)?({'|'.join(sorted(runs))})(\.|$)"] * bool(runs)


def _config_group(group: Group, targets: list[str]) -> Json:
    format = group.storage.format
    weights = _scheme(format) | _STATIC
    if format.has_byte_scales:
        weights["scale_dtype"] = "torch.float8_e4m3fn" if format.has_tensor_scale else "torch.uint8"
    # To a serving engine a head is no Linear.
    if group.has_head:
        targets = [*targets, r"re:(.*\.)?(lm_head|embed_out|output|head)$"]
    return {
        "targets": targets,
        "format": group.storage.label,
        "weights": weights,
        "input_activations": _inputs(format, weights, group.activations),
        "output_activations": None,
    }


def _write(outcome: Outcome) -> tuple[Json, dict[str, Json]]:
    # Loaders try names before classes, so the group with the most layers needs to name none.
    usual, *others = sorted(outcome.groups, key=lambda g: -sum(not is_expert(m) for m in g.modules))
    groups = [_config_group(group, _targets(group, outcome)) for group in others]
    groups.append(_config_group(usual, ["Linear"]))
    return {
        "format": "mixed-precision" if others else usual.storage.label,
        "quantization_status": "compressed",
        "version": "0.20.1",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _ignore(outcome),
        "kv_cache_scheme": _FP8_CACHE | _STATIC if outcome.fp8_cache else None,
    }, {}


COMPRESSED_TENSORS = Dialect(
    "compressed-tensors",
    "compressed-tensors",
    (MXFP8, _MXFP6, MXFP4, NVFP4, _FP8_BLOCKS, _FP8_ROW, _FP8_TENSOR),
    _read,
    _write,
    cache_scale="{}_scale",
    also_read=(*_NARROW, *fp8_in_blocks(_FP8, 128, 128), *fp8_in_blocks(_FP8, 1, WHOLE), _FP8),
    aliases=("compressed_tensors",),
    mixes_formats=True,
)
