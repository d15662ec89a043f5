"""What the output declares besides its weights: inputs, the KV cache and the source's fields."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..dialects.base import Activations, Json
from ..files.container import CheckpointError, StoredTensor
from ..loaders.transformers import TRANSFORMERS
from ..model import Model
from ..roles import scopes
from ..storage import Storage
from ..weights import Weight
from .request import Misread, Reader, Request, loaders_of, readers_of
from .target import Target

#: Fields that say how the source's tensors are stored, and so are written anew or left out.
_OF_THE_STORAGE = {
    *("activation_scheme", "config_groups", "dequantize", "exclude_modules", "fmt", "format"),
    *("global_compression_ratio", "group_size", "ignore", "ignored_layers", "kv_cache_quant_algo"),
    *("kv_cache_scheme", "modules_to_convert", "modules_to_not_convert", "producer", "quant_algo"),
    *("quant_method", "quantization", "quantization_status", "quantized_layers", "run_compressed"),
    *("scale_fmt", "sparsity_config", "store_dtype", "transform_config", "weight_block_size"),
    *("expert_dtype", "moe_quant_algo", "moe_quant_format"),
}
_ADJECTIVES = {"none": "unquantized", "dynamic": "dynamic", "static": "calibrated"}
_UNCALIBRATED = "needs calibrated input scales, and the source has none"
#: A reader, "layers" or "experts", and the kinds of inputs with which it reads those.
Allowed = list[tuple[Reader, str, Sequence[Activations]]]


class Share(NamedTuple):
    """The weights that the output has in one format."""

    target: Target
    storage: Storage
    weights: Sequence[Weight]
    allowed: Allowed


class Declared(NamedTuple):
    #: By the name of each share's target.
    inputs: dict[str, Activations]
    fp8_cache: bool
    #: The KV-cache scales that are kept, by their new names.
    cache_scales: dict[str, StoredTensor]
    #: Those of the source's quantization config that still hold.
    fields: Json
    notes: list[str]
    #: What the source has and the output has not.
    dropped: list[str]


def declare(
    model: Model, request: Request, shares: Sequence[Share], has_pow2_scales: bool
) -> Declared:
    target, inputs, notes = shares[0].target, {}, []
    for share in shares:
        inputs[share.target.name], more = _inputs(share, request)
        notes += more
    cache_scales = _cache_scales(model, target)
    source = model.quantization_config
    fields = {}
    if model.dialect == target.dialect.name:
        fields = {key: value for key, value in source.items() if key not in _OF_THE_STORAGE}

    # An FP8 cache without scales is known to mean the same only within one dialect.
    is_plain_cache = not model.cache_scales and model.dialect == target.dialect.name
    fp8_cache = bool(cache_scales) or (model.fp8_cache and is_plain_cache)
    finds_scales = request.calibration and request.calibration.kv_cache
    if finds_scales:
        _check_cache(model, request, target)
        fp8_cache = True
    for reader in readers_of(model, target, request) if finds_scales or cache_scales else ():
        if not reader.needs.reads_cache_scales:
            raise Misread(f"{reader.name} cannot load this model with the scales of a KV cache")
    lost = losses(model, [(s.weights, inputs[s.target.name]) for s in shares], fp8_cache)
    # This field makes the scales of weights and inputs powers of two, as those of MX always are.
    if source.get("scale_fmt") == "ue8m0":
        if target.dialect.name == "deepseek" and has_pow2_scales:
            fields["scale_fmt"] = "ue8m0"
        elif not all(share.target.format.name.startswith("mx") for share in shares):
            lost.append("the config's scale_fmt")
    if lost and not request.allow_drop:
        formats = " and ".join(share.storage.format_name for share in shares)
        raise CheckpointError(
            f"{formats} in {target.dialect.name} cannot keep {' or '.join(lost)}",
            "--allow-drop converts all the same",
        )
    return Declared(inputs, fp8_cache, cache_scales, fields, notes, lost)


def _check_cache(model: Model, request: Request, target: Target) -> None:
    if not target.dialect.cache_scale:
        raise CheckpointError(f"--kv-cache: {target.dialect.name} has no scales for a cache")
    has_heads = any("num_key_value_heads" in scope for scope in scopes(model.config))
    if TRANSFORMERS in loaders_of(request, target) and not has_heads:
        raise Misread("transformers reads the scales of a cache only beside num_key_value_heads")


def losses(
    model: Model, shares: Sequence[tuple[Sequence[Weight], Activations]], fp8_cache: bool
) -> list[str]:
    """What the source has and the output has not, whose weights have such inputs."""
    lost = []
    uncalibrated: Iterable[Weight] = model.weights.values()
    if any(inputs == "static" for _, inputs in shares):
        uncalibrated = (w for weights, inputs in shares if inputs != "static" for w in weights)
    if count := sum("input_scale" in weight.parts for weight in uncalibrated):
        lost.append(f"{count} calibrated input scales")
    elif any(inputs == "none" and _has_quantized_inputs(weights) for weights, inputs in shares):
        lost.append("the source's quantization of inputs")
    if model.cache_scales and not fp8_cache:
        lost.append(f"{len(model.cache_scales)} calibrated KV-cache scales")
    elif model.fp8_cache and not fp8_cache:
        lost.append("the config's FP8 KV cache")
    return lost


def _has_quantized_inputs(weights: Sequence[Weight]) -> bool:
    return any(weight.activations != "none" for weight in weights)


def _has_input_scales(weights: Sequence[Weight]) -> bool:
    """A source may hold input scales that its config does not use, and that are placeholders."""
    return all("input_scale" in w.parts and w.activations == "static" for w in weights)


def _obstacle(mode: Activations, share: Share, calibrates: bool) -> str | None:
    """Why the dialect cannot declare such inputs for these weights."""
    target, storage, weights, _ = share
    format, dialect = target.format, target.dialect.name
    is_dynamic = dialect == "deepseek" or (dialect == "modelopt" and format.name.startswith("mx"))
    if is_dynamic:
        return None if mode == "dynamic" else "always quantizes inputs at run time"
    if mode == "none":
        return None
    if dialect == "gpt-oss" or storage.label == "FP8_PB_WO":
        return "is for weights only"
    if mode == "static":
        is_calibrated = storage.input_scale and (calibrates or _has_input_scales(weights))
        return None if is_calibrated else "has no calibrated input scales"
    if format.has_tensor_scale or dialect == "modelopt":
        return _UNCALIBRATED
    if format.block_length and any(w.shape[-1] % format.block_length for w in weights):
        return f"needs inputs whose width is a multiple of {format.block_length}"
    return None


def _inputs(share: Share, request: Request) -> tuple[Activations, list[str]]:
    """The kind nearest to the source's and the request's that all readers take."""
    target, storage, weights, allowed = share
    what = f"{storage.format_name} in {target.dialect.name}"
    order: list[Activations] = ["static", "dynamic", "none"]
    if not (request.activations or _has_quantized_inputs(weights)):
        order.reverse()
    obstacles = {mode: _obstacle(mode, share, request.calibration is not None) for mode in order}
    possible = [mode for mode in order if not obstacles[mode]]
    if request.activations:
        possible = [mode for mode in possible if mode != "none"]
        if not possible:
            obstacle = obstacles["dynamic"]
            raise CheckpointError(
                f"inputs cannot be declared as quantized: {what} {obstacle}",
                "--calibrate finds them" if obstacle == _UNCALIBRATED else "omit --activations",
            )
    elif request.keeps_inputs and not _has_quantized_inputs(weights):
        if obstacles["none"]:
            raise Misread(f"{what} {obstacles['none']}, and so cannot be weight-only")
        possible = ["none"]
    first, notes = possible[0], []
    for reader, part, modes in allowed:
        taken = [mode for mode in possible if mode in modes]
        if not taken:
            inputs = _ADJECTIVES[possible[0]]
            raise Misread(f"{reader.name} cannot read {part} of {what} with {inputs} inputs")
        if first == possible[0] == "none" and taken[0] != first:
            notes.append(
                f"inputs are declared as quantized, since {reader.name} needs that for {part}"
            )
        possible = taken
    return possible[0], notes


def _cache_scales(model: Model, target: Target) -> dict[str, StoredTensor]:
    template = target.dialect.cache_scale
    if not (template and model.fp8_cache):
        return {}
    if any(tensor.numel != 1 for tensor in model.cache_scales.values()):
        return {}
    scales = [entry for entry in model.cache_scales.items() if entry[0][1] in ("q", "k", "v")]
    return {f"{module}.{template.format(part)}": tensor for (module, part), tensor in scales}
