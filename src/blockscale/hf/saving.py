"""What `save_pretrained` writes of a packed model: a conversion whose source is in memory."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers.integrations.accelerate import load_offloaded_parameter

from ..checkpoint import CheckpointError, ConversionWarning, experts, roles
from ..checkpoint.conversion.plan import Plan, plan_as_asked
from ..checkpoint.conversion.request import Request
from ..checkpoint.conversion.target import Target, decodes_as
from ..checkpoint.conversion.transfer import Transfer
from ..checkpoint.dialects.base import Json
from ..checkpoint.held import CPU, held_packed, held_plain
from ..checkpoint.loaders import BLOCKSCALE
from ..checkpoint.loaders.base import CT, Loader
from ..checkpoint.loaders.transformers import TRANSFORMERS, decoding
from ..checkpoint.loaders.vllm import VLLM
from ..checkpoint.model import Model
from ..checkpoint.weights import Weight, swapped
from ..formats import Format
from ..names import experts_of, module_of, unwrapped
from ..nn.blocks.experts_interface import projections
from ..nn.blocks.packed_experts import PackedExperts, buffers_of
from ..nn.models.slots import EXPERT_LAYERS, spelling
from ..nn.packed import Packed
from ..nn.pretrained import count_packed
from ..nn.quantized import QuantizedLinear
from ..tensor import QuantizedTensor
from .config import weight_target
from .conversions import to_checkpoint
from .origin import NO_FILES, restored


class _Way(NamedTuple):
    """To write a model."""

    dialect: str
    loaders: Sequence[Loader]
    notes: Sequence[str]


def undeclare(config: Any) -> None:
    for key in ("quantization_config", "compression_config"):
        vars(config).pop(key, None)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            undeclare(part)


def declare(model: Any, fields: Json) -> None:
    undeclare(model.config)
    if fields:
        model.config.quantization_config = fields


@torch.no_grad()
def stored_tensors(
    model: Any, rules: Sequence[Any] | None, origin: Model | None, allow_drop: bool
) -> dict[str, Any]:
    """The tensors of the checkpoint. The model's config then describes them."""
    weights = to_checkpoint(model, dict(_held_weights(model)), rules)
    model._weight_conversions = []  # or transformers would revert them once more
    # transformers writes the model's dtype, but puts it in the config only after this call.
    config = model.config.to_dict() | {"dtype": str(model.dtype).removeprefix("torch.")}
    _check_orientation(config, weights)
    held = Model(NO_FILES, config, None, weights, {}, False, [], {})
    plan, notes = _plan_keeping(model, held, origin, allow_drop)
    if not allow_drop:
        _check_keeps_codes(plan)
    for note in notes + (plan.remarks if plan else []):
        warnings.warn(note, ConversionWarning, stacklevel=7)
    if plan is None:
        declare(model, {})
        return {name: weight.parts["data"].load().clone() for name, weight in weights.items()}

    transfer = Transfer(plan, CPU)
    tensors: dict[str, torch.Tensor] = {}
    for step in plan.steps.values():
        tensors |= {step.outputs[part][0]: t for part, t in transfer.tensors(step).items()}
    assert isinstance(plan.target, Target)
    scalar = max(storage.scalar_shape for storage in plan.target.dialect.storages)
    tensors |= {name: t.load().float().view(scalar) for name, t in plan.cache_scales.items()}
    declare(model, plan.configs["config.json"]["quantization_config"])
    return tensors


def _check_orientation(config: Json, weights: Mapping[str, Weight]) -> None:
    if roles.has_conv1d(config, {}):
        for name, weight in weights.items():
            if weight.format and roles.is_conv1d_name(name):
                raise CheckpointError(
                    f"transformers builds {module_of(name)} as a Conv1D, and would not read a "
                    "QuantizedLinear there; save the model's state_dict()"
                )


def _check_keeps_codes(plan: Plan | None) -> None:
    """Unlike a conversion, a save may replace the only copy of them."""
    for name, step in plan.steps.items() if plan else ():
        if step.action == "decode" and step.weight.format:
            raise CheckpointError(
                f"{name!r} cannot be saved quantized: {step.reason or 'not a matrix'}. "
                "With allow_drop=True it is written decoded, and its codes are lost"
            )


def _check_keeps_experts(model: Any, weights: Mapping[str, Weight]) -> None:
    quantized = sum(math.prod(weight.shape) for weight in weights.values() if weight.format)
    if quantized < count_packed(model, Packed):
        raise CheckpointError(
            "packed experts are saved only with the scales of the checkpoint that they were loaded "
            "from, and those do not give their values. With allow_drop=True they are written "
            "decoded, and their codes are lost"
        )


def _plan_keeping(
    model: Any, held: Model, origin: Model | None, allow_drop: bool
) -> tuple[Plan | None, list[str]]:
    """With all that still holds of the origin. Only `allow_drop` settles for less."""
    weights = dict(_with_unchanged(model, held.weights, origin.weights) if origin else held.weights)
    if not allow_drop:
        _check_keeps_experts(model, weights)
    if origin is None:
        return _plan(held), []
    modules = {module_of(module_of(name)) for name in weights}
    scales = {
        (spelling(model, module, modules) or module, kind): scale
        for (module, kind), scale in origin.cache_scales.items()
    }
    kept = dataclasses.replace(origin, config=held.config, weights=weights, cache_scales=scales)
    try:
        return _plan(kept), []
    except CheckpointError as error:
        refusal = error
    plan, notes = _plan_dropping(kept, held)  # which refuses what no option would mend
    if not allow_drop:
        lost = "; ".join(notes + (plan.remarks if plan else []))
        raise CheckpointError(f"{refusal}. With allow_drop=True it is saved, with a loss: {lost}")
    return plan, notes


def _plan_dropping(kept: Model, held: Model) -> tuple[Plan | None, list[str]]:
    """Without the scales that have no place, or else without the codes of decoded weights too."""
    with contextlib.suppress(CheckpointError):
        return _plan(kept, allow_drop=True), []
    packed = {name: kept.weights[name] if w.format else w for name, w in held.weights.items()}
    plan = _plan(dataclasses.replace(kept, weights=packed), allow_drop=True)
    return plan, ["what was decoded while loading is written unquantized"]


def _held_weights(model: Any) -> Iterator[tuple[str, Weight]]:
    """The state dict, with one weight for each packed layer and one name for each tie.

    Packed experts count as decoded ones, whose codes the origin gives back.
    """
    wrapped = model.state_dict(keep_vars=True)
    keys = {unwrapped(key): key for key in wrapped}
    state = {name: wrapped[key] for name, key in keys.items()}
    named = model.named_modules(remove_duplicate=False)
    modules = {unwrapped(path): m for path, m in named if isinstance(m, Packed)}
    layers = {path: m for path, m in modules.items() if isinstance(m, QuantizedLinear)}
    mixtures = {path: m for path, m in modules.items() if isinstance(m, PackedExperts)}
    of_packed = {f"{path}.{key}" for path, m in modules.items() for key in m.packed_keys()}

    def tensor(name: str) -> Any:
        return load_offloaded_parameter(model, keys[name]) if state[name].is_meta else state[name]

    def packed(path: str) -> QuantizedTensor:
        form = layers[path].weight
        parts = (tensor(f"{path}.weight_{key}").view(t.dtype) for key, t in form._parts().items())
        return QuantizedTensor(form._encoding, tuple(parts))

    @functools.lru_cache(1)  # each read of a slab asks again
    def decoded(path: str, leaf: str, dtype: torch.dtype) -> torch.Tensor:
        form = mixtures[path].packed(leaf)
        buffers = [tensor(f"{path}.{key}").to(CPU) for key in buffers_of(leaf, form)]
        return mixtures[path].as_parameter(form._replace(buffers=buffers), dtype)

    for name, value in state.items():
        is_tied = state.get(model.all_tied_weights_keys.get(name)) is value
        if not (is_tied or name in of_packed):
            yield name, held_plain(name, value.shape, value.dtype, functools.partial(tensor, name))
    for path, layer in layers.items():
        name, form = f"{path}.weight", layer.weight
        yield name, held_packed(name, form.shape, form._encoding, functools.partial(packed, path))
    for path, module in mixtures.items():
        for leaf in projections(module):
            name, weights = f"{path}.{leaf}", module.packed(leaf)
            shape = swapped(weights.shape, bool(module.is_transposed))
            # In fp16, a small value may no longer tell its code.
            dtype = torch.float32 if weights.encoding.dtype == torch.float32 else torch.bfloat16
            yield (
                name,
                held_plain(name, shape, dtype, functools.partial(decoded, path, leaf, dtype)),
            )


def _with_unchanged(
    model: Any, weights: Mapping[str, Weight], stored: Mapping[str, Weight]
) -> Iterator[tuple[str, Weight]]:
    """Takes the source's weight wherever it has the model's values.

    It has what the model lacks: the codes of decoded experts, and calibrated scales.
    """

    def unchanged(weight: Weight) -> Weight | None:
        old = stored.get(spelling(model, weight.name, stored) or "")
        return restored(old, weight) if old else None

    def forms(name: str) -> Iterator[list[Weight]]:
        yield [weights[name]]
        for layers in EXPERT_LAYERS if len(weights[name].shape) == 3 else ():
            if parts := experts.split(name, weights, layers):
                yield list(parts.values())

    found = {
        name: next(filter(all, (list(map(unchanged, form)) for form in forms(name))), None)
        for name in weights
    }
    # Loaders join a layer's experts, and misread them if only some are quantized.
    changed = {experts_of(n) for n, w in weights.items() if _is_of_experts(w) and not found[n]}
    for name, weight in weights.items():
        is_beside_changed = _is_of_experts(weight) and experts_of(name) in changed
        kept = [weight] if is_beside_changed else found[name] or [weight]
        yield from ((each.name, each) for each in kept if each)


def _is_of_experts(weight: Weight) -> bool:
    """Whether it is a weight of experts that the model holds decoded. Biases are none."""
    is_decoded = weight.format is None and weight.is_matrix and not weight.name.endswith("bias")
    return is_decoded and experts_of(weight.name) is not None


def _plan(model: Model, allow_drop: bool = False) -> Plan | None:
    """With no weight cast anew, and the fewest decoded. `None` if none is quantized."""
    formats = list(dict.fromkeys(decodes_as(w.format) for w in model.weights.values() if w.format))
    if not formats:
        return None
    refusal = ""
    for ways in _mixed_ways(model) if len(formats) > 1 else _ways(model, formats[0]):
        plans = []
        for way in ways:
            try:
                plans.append(_plan_moves(model, formats[0], way, allow_drop))
            except CheckpointError as error:
                refusal = error.cause
        if plans:
            return min(plans, key=lambda p: sum(s.action == "decode" for s in p.steps.values()))
    raise CheckpointError(
        f"no standard checkpoint holds this model as it is: {refusal}. After model.dequantize() "
        "it is saved unquantized, and `blockscale convert` can cast that whole"
    )


def _plan_moves(model: Model, format: Format, way: _Way, allow_drop: bool) -> Plan:
    target = weight_target(format.name, way.dialect)
    request = Request(way.loaders, allow_drop=allow_drop, keeps_formats=True)
    plan = plan_as_asked(model, target, request)
    for name, step in plan.steps.items():
        if step.action in ("quantize", "requantize"):
            raise CheckpointError(f"{name!r} would have to be cast anew")
    return dataclasses.replace(plan, notes=[*plan.notes, *way.notes])


def _ways(model: Model, format: Format) -> Iterator[list[_Way]]:
    """Those that transformers reads rightly, and then those on which it raises."""
    dialects = [name for name in ("deepseek", "gpt-oss") if name == model.dialect] + [CT]
    readers = _readers(model)
    yield [_Way(dialect, *each) for dialect in dialects for each in readers]
    if format.name == "fp8_128x128" and "deepseek" not in dialects:  # which has experts too
        yield [_Way("deepseek", *each) for each in readers]
    if format.name == "nvfp4":
        note = "transformers cannot read this model in nvfp4, so it is in ModelOpt's dialect, for"
        yield [
            _Way("modelopt", [VLLM], [f"{note} vLLM and blockscale"]),
            _Way("modelopt", [BLOCKSCALE], [f"{note} blockscale alone"]),
        ]


def _mixed_ways(model: Model) -> Iterator[list[_Way]]:
    yield [_Way(CT, *each) for each in _readers(model)]
    # transformers might misread these without raising, so they are only for a source of that kind.
    if model.dialect == CT and len(model.quantization_config.get("config_groups") or ()) > 1:
        note = "transformers cannot read this mix of formats, so the checkpoint is for"
        yield [
            _Way(CT, [VLLM], [f"{note} vLLM and blockscale"]),
            _Way(CT, [BLOCKSCALE], [f"{note} blockscale alone"]),
        ]


def _readers(model: Model) -> list[tuple[list[Loader], list[str]]]:
    """transformers with vLLM and without, and the note on each."""
    theirs = TRANSFORMERS if (model.config or {}).get("dtype") == "bfloat16" else _DECODING
    return [([theirs, VLLM], []), ([theirs], ["vLLM may refuse or misread this checkpoint"])]


def _needs_when_decoding(types: frozenset[str], dialect: str | None) -> Any:
    needs = TRANSFORMERS.needs(types, dialect)
    return decoding(needs) if dialect == CT else needs


#: Only in bf16 does transformers run packed layers, and `save_pretrained` keeps the model's dtype.
_DECODING = dataclasses.replace(TRANSFORMERS, needs=_needs_when_decoding)
