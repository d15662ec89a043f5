"""Everything that a conversion will write, settled before any weight is read."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from .container import DTYPE_NAMES, FLOATS, CheckpointError, Spec, StoredTensor, dtype_name
from .dialects.base import Activations, Json, Outcome, module_of
from .model import Model
from .roles import Kind, is_head, scopes
from .selection import Selection, select
from .storage import Part, Storage
from .target import Target
from .weights import PackedWeight, Weight, swapped

Action = Literal["copy", "decode", "move", "quantize", "requantize"]


@dataclass(frozen=True)
class Step:
    """What becomes of one weight."""

    weight: Weight
    #: "decode" also stands for a change of float dtype.
    action: Action
    #: The tensors to write: the name and the spec of each part.
    outputs: dict[Part, tuple[str, Spec]]
    storage: Storage | None = None
    #: Whether the stored matrices are the parameter's transposes.
    transposed: bool = False
    #: Why a matrix is not quantized.
    reason: str | None = None

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for _, spec in self.outputs.values())


@dataclass(frozen=True)
class Plan:
    model: Model
    target: Target | torch.dtype
    steps: dict[str, Step]
    #: config.json and its companions.
    configs: dict[str, Json]
    #: The weights that serving engines fuse and, of those, the ones that share a global scale.
    fused: list[list[str]] = field(default_factory=list)
    groups: list[list[str]] = field(default_factory=list)
    #: The KV-cache scales that are kept, by their new names.
    cache_scales: dict[str, StoredTensor] = field(default_factory=dict)
    #: As in `Selection`.
    routers: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    #: The dtypes that the model had, where the new config has bf16 instead.
    former_dtypes: list[str] = field(default_factory=list)


def _plain_step(weight: Weight, dtype: torch.dtype | None, reason: str | None = None) -> Step:
    """Writes `dtype`, or with `None` the tensor as it is."""
    if dtype is None or dtype == weight.dtype:
        return Step(
            weight, "copy", {"data": (weight.name, weight.parts["data"].spec)}, reason=reason
        )
    spec = Spec(DTYPE_NAMES[dtype], weight.shape)
    return Step(weight, "decode", {"data": (weight.name, spec)}, reason=reason)


def _unquantized_config(model: Model) -> Json:
    config = copy.deepcopy(model.config or {})
    for scope in scopes(config):
        scope.pop("quantization_config", None)
        scope.pop("compression_config", None)
    return config


def _declare(config: Json, dtype: torch.dtype) -> set[str]:
    """Puts `dtype` in place of each that the config names, and returns those."""
    named = set()
    for scope in scopes(config):
        for key in ("dtype", "torch_dtype"):
            if scope.get(key):
                named.add(str(scope[key]))
                scope[key] = dtype_name(dtype)
    return named


def plan_decoding(model: Model, dtype: torch.dtype) -> Plan:
    # A 16-bit model keeps a few tensors in fp32 on purpose, such as a router's bias.
    own = model.dtype
    changed = {own, torch.bfloat16, torch.float16, None}
    steps = {
        name: _plain_step(weight, dtype if weight.dtype in changed else None)
        for name, weight in model.weights.items()
    }
    if not steps:
        raise CheckpointError(f"nothing to convert: {model.source.name} has no tensors")
    config = _unquantized_config(model)
    _declare(config, dtype)
    return Plan(model, dtype, steps, {} if model.config is None else {"config.json": config})


def _moves(weight: Weight, target: Target, transposed: bool) -> bool:
    """Whether the codes and the block scales can stay as they are."""
    if not (weight.movable and target.has_buffers_of(weight.format)):
        return False
    if target.strict and target.format.scale_rule == "pow2":
        mantissas = torch.frexp(weight.parts["scales"].load().float()).mantissa
        if (mantissas != 0.5).any():
            return False
    return weight.transposed == transposed


def _scale_dtype(
    model: Model, weight: Weight, target: Target, storage: Storage, moves: bool
) -> str:
    """One that holds the scales exactly. compressed-tensors would rather have the model's."""
    default, stored = storage.scale_dtypes[0], weight.parts.get("scales")
    if target.dialect.name != "compressed-tensors" or default not in FLOATS:
        return default
    if moves:
        return stored.dtype if stored and stored.dtype in FLOATS else default
    is_exact = model.dtype == torch.bfloat16 and target.format.scale_rule == "pow2"
    return "BF16" if is_exact else default


def _quantized_step(
    model: Model, weight: Weight, kind: Kind, target: Target, static: bool, requantize: bool
) -> Step:
    storage, transposed = target.storage(kind), kind != "linear"
    assert storage is not None
    moves = not requantize and _moves(weight, target, transposed)
    names, specs = storage.names(weight.name), storage.specs(swapped(weight.shape, transposed))
    specs["scales"] = Spec(
        _scale_dtype(model, weight, target, storage, moves), specs["scales"].shape
    )
    if not static:
        specs.pop("input_scale", None)
    action: Action = "move" if moves else "requantize" if weight.format else "quantize"
    return Step(weight, action, {p: (names[p], s) for p, s in specs.items()}, storage, transposed)


def _activations(
    weights: Sequence[Weight], target: Target, storage: Storage, asked: bool
) -> Activations:
    format = target.format
    if storage.input_scale and all("input_scale" in weight.parts for weight in weights):
        return "static"
    obstacle = None
    if format.has_tensor_scale or (format.is_one_block and target.dialect.name == "modelopt"):
        obstacle = "needs calibrated input scales, and the source has none"
    elif target.dialect.name == "gpt-oss" or storage.label == "FP8_PB_WO":
        obstacle = "is for weights only"
    elif format.block_length and any(w.shape[-1] % format.block_length for w in weights):
        obstacle = f"needs inputs whose width is a multiple of {format.block_length}"
    if obstacle and asked:
        raise CheckpointError(
            f"--activations: {storage.format_name} in {target.dialect.name} {obstacle}"
        )
    inherited = all(
        isinstance(w, PackedWeight) and w.activations != "none" and target.has_buffers_of(w.format)
        for w in weights
    )
    return "dynamic" if (asked or inherited) and not obstacle else "none"


def _cache_scales(model: Model, target: Target) -> dict[str, StoredTensor]:
    template = target.dialect.cache_scale
    if not (template and model.fp8_cache):
        return {}
    scales = {key: tensor for key, tensor in model.cache_scales.items() if key[1] != "q"}
    if any(tensor.numel != 1 for tensor in scales.values()):
        return {}
    return {f"{module}.{template.format(part)}": t for (module, part), t in scales.items()}


def _outcome(
    model: Model, selection: Selection, storage: Storage, activations: Activations, fp8_cache: bool
) -> Outcome:
    quantized = {module_of(name) for name in selection.chosen}
    # A Linear may be unquantized for its dtype too, and a tied head has no tensor at all.
    left = {
        module_of(name)
        for name, weight in model.weights.items()
        if len(weight.shape) > 1 and name not in selection.chosen
    }
    if not any(map(is_head, quantized)):  # a head of any name may load as lm_head
        left.add("lm_head")
    convolutions = {
        module_of(name)
        for name, weight in model.weights.items()
        if len(weight.shape) > 2 and name.endswith(".weight")
    }
    ignored = sorted(left - quantized - {""})
    return Outcome(storage, activations, fp8_cache, ignored, sorted(quantized), convolutions)


def plan_quantizing(
    model: Model,
    target: Target,
    include: Sequence[str],
    exclude: Sequence[str],
    fuse: Sequence[Sequence[str]],
    activations: bool,
    requantize: bool,
) -> Plan:
    selection = select(model, target, include, exclude, fuse)
    storage = target.storage(next(iter(selection.chosen.values())))
    assert storage is not None and target.dialect.write is not None
    mode = _activations([model.weights[n] for n in selection.chosen], target, storage, activations)

    def step(name: str, weight: Weight, requantize: bool) -> Step:
        if kind := selection.chosen.get(name):
            return _quantized_step(model, weight, kind, target, mode == "static", requantize)
        return _plain_step(
            weight, model.dtype if weight.format else None, selection.reasons.get(name)
        )

    steps = {name: step(name, weight, requantize) for name, weight in model.weights.items()}
    shared = selection.fused if target.format.takes_amax else []
    groups = [[name for name in group if name in selection.chosen] for group in shared]
    for group in groups:
        if any(steps[name].action != "move" for name in group):  # then all get a new global scale
            steps |= {name: step(name, model.weights[name], True) for name in group}

    cache_scales = _cache_scales(model, target)
    fields, configs = target.dialect.write(
        _outcome(model, selection, storage, mode, bool(cache_scales))
    )
    config, former_dtypes = _unquantized_config(model), set()
    if (
        model.config
        and target.dialect.name == "compressed-tensors"
        and target.format.has_byte_scales
    ):
        # The library decodes these formats to bf16, and a model of another dtype then cannot run.
        former_dtypes = _declare(config, torch.bfloat16)
        if not former_dtypes and model.dtype != torch.bfloat16:
            config["dtype"], former_dtypes = "bfloat16", {dtype_name(model.dtype)}
    config["quantization_config"] = {"quant_method": target.dialect.method} | fields
    return Plan(
        model,
        target,
        steps,
        {"config.json": config} | configs,
        selection.fused,
        groups,
        cache_scales,
        selection.routers,
        selection.skipped,
        sorted(former_dtypes - {"bfloat16"}),
    )
