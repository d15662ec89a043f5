"""Everything that a conversion will write, settled before any weight is read."""

import collections
import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from ...formats import Format
from ...names import leaf_of, module_of
from ..detection import PARAMS_FILE, mistral_params
from ..dialects.base import Group, Json, Outcome
from ..files.container import DTYPE_NAMES, FLOATS, CheckpointError, Spec, StoredTensor, dtype_name
from ..fused_layers import unequal_scales
from ..model import Model
from ..roles import Kind, is_head, scopes
from ..storage import Part, Storage
from ..weights import Weight, swapped
from .alternatives import working
from .declarations import Allowed, Declared, Share, declare, losses
from .expert_forms import Split, split_experts, stack_experts
from .request import Misread, Reader, Request, readers_of
from .selection import Selection, select
from .target import Target, decodes_as

Action = Literal["copy", "decode", "move", "quantize", "requantize"]


@dataclass(frozen=True, slots=True)
class Step:
    """What becomes of one weight."""

    weight: Weight
    #: "decode" also stands for a change of float dtype.
    action: Action
    #: Of the tensors to write. Weights of one kind and shape share one dict.
    specs: dict[Part, Spec]
    storage: Storage | None = None
    #: Whether the stored matrices are the parameter's transposes.
    transposed: bool = False
    #: Why a matrix is not quantized.
    reason: str | None = None
    #: What it is cast to, with the scale rule.
    format: Format | None = None

    @property
    def outputs(self) -> dict[Part, tuple[str, Spec]]:
        """The name and the spec of each part."""
        name = self.weight.name
        names = self.storage.names(name) if self.storage else {"data": name}
        return {part: (names[part], spec) for part, spec in self.specs.items()}

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())


@dataclass(frozen=True)
class Plan:
    model: Model
    #: Steps may have other formats of its dialect.
    target: Target | torch.dtype
    steps: dict[str, Step]
    #: config.json and its companions.
    configs: dict[str, Json]
    #: What the user should know of it, besides what is `dropped`.
    notes: list[str]
    #: The weights that share a global scale.
    groups: list[list[str]] = field(default_factory=list)
    #: The KV-cache scales that are kept, by their new names.
    cache_scales: dict[str, StoredTensor] = field(default_factory=dict)
    #: What the source has and the output has not.
    dropped: list[str] = field(default_factory=list)

    @property
    def remarks(self) -> list[str]:
        return [*self.notes, *(f"dropped {what}" for what in self.dropped)]


def _plain_step(weight: Weight, dtype: torch.dtype | None, reason: str | None = None) -> Step:
    """Writes `dtype`, or with `None` the tensor as it is."""
    if dtype is None or dtype == weight.dtype:
        spec = Spec(weight.parts["data"].dtype, weight.shape)
        return Step(weight, "copy", {"data": spec}, reason=reason)
    spec = Spec(DTYPE_NAMES[dtype], weight.shape)
    return Step(weight, "decode", {"data": spec}, reason=reason)


def _unquantized_config(model: Model) -> Json:
    config = copy.deepcopy(model.config or {})
    for scope in scopes(config):
        scope.pop("quantization_config", None)
        scope.pop("compression_config", None)
        # Under the method "fp8", loaders trust this field, and DeepSeek-V4's default is FP4.
        is_v4 = str(scope.get("model_type")).startswith("deepseek_v4")
        if scope.get("expert_dtype", "fp4" if is_v4 else None) == "fp4":
            scope["expert_dtype"] = "fp8"
    return config


def _params(model: Model, quantization_config: Json | None) -> dict[str, Json]:
    """The config of a model in Mistral's layout, if this is one, with its new quantization."""
    if (params := mistral_params(model.source)) is None:
        return {}
    kept = {k: v for k, v in params.items() if k not in ("quantization", "quantization_config")}
    new = {"quantization_config": quantization_config} if quantization_config else {}
    return {PARAMS_FILE: kept | new}


def _set_dtype(config: Json, dtype: torch.dtype) -> set[str]:
    """Puts `dtype` in place of each that the config names, and returns those."""
    named = set()
    for scope in scopes(config):
        for key in ("dtype", "torch_dtype"):
            if scope.get(key):
                named.add(str(scope[key]))
                scope[key] = dtype_name(dtype)
    return named


def plan_decoding(model: Model, dtype: torch.dtype, request: Request) -> Plan:
    lost = losses(model, [(list(model.weights.values()), "dynamic")], fp8_cache=False)
    model, _ = stack_experts(Split(model, {}), (), readers_of(model, None, request))
    # A 16-bit model keeps a few tensors in fp32 on purpose, such as a router's bias.
    changed = {model.dtype, torch.bfloat16, torch.float16, None}
    steps = {
        name: _plain_step(weight, dtype if weight.dtype in changed else None)
        for name, weight in model.weights.items()
    }
    if not steps:
        raise CheckpointError(f"nothing to convert: {model.source.name} has no tensors")
    config = _unquantized_config(model)
    _set_dtype(config, dtype)
    configs = {} if model.config is None else {"config.json": config}
    configs |= _params(model, None)
    return Plan(model, dtype, steps, configs, [], dropped=lost)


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
    dtype: torch.dtype, weight: Weight, target: Target, storage: Storage, moves: bool
) -> str:
    """One that holds the scales exactly. compressed-tensors would rather have the model's."""
    default, stored = storage.scale_dtypes[0], weight.parts.get("scales")
    if target.dialect.name != "compressed-tensors" or default not in FLOATS:
        return default
    if moves:
        return stored.dtype if stored and stored.dtype in FLOATS else default
    is_exact = dtype == torch.bfloat16 and target.format.scale_rule == "pow2"
    return "BF16" if is_exact else default


def _outcome(
    model: Model, selection: Selection, shares: Sequence[Share], declared: Declared
) -> Outcome:
    quantized = {module_of(name) for name in selection.chosen}
    dims = {name: len(weight.shape) for name, weight in model.weights.items()}
    # A Linear may be unquantized for its dtype too, and a tied head has no tensor at all.
    left = {module_of(name) for name in dims if dims[name] > 1 and name not in selection.chosen}
    if not any(map(is_head, quantized)):  # a head of any name may load as lm_head
        left.add("lm_head")
    groups = []
    for target, storage, weights, _ in shares:
        modules = sorted({module_of(weight.name) for weight in weights})
        inputs = declared.inputs[target.name]
        groups.append(Group(storage, inputs, modules, any(map(is_head, modules))))
    return Outcome(
        groups,
        declared.fp8_cache,
        ignored=sorted(left - quantized - {""}),
        quantized=sorted(quantized),
        convolutions={module_of(n) for n in dims if dims[n] > 2 and n.endswith(".weight")},
        loaded_as=sorted(selection.loaded_as - set(map(leaf_of, quantized))),
    )


def plan_quantizing(model: Model, target: Target, request: Request) -> Plan:
    """As `plan_as_asked`, but a loader's refusal names the command's options that would work."""
    try:
        return plan_as_asked(model, target, request)
    except Misread as refusal:
        options = " or ".join(each.flags for each in working(model, target, request, plan_as_asked))
        advice = refusal.advice, options and f"{options} would work"
        raise CheckpointError(refusal.cause, "; ".join(filter(None, advice))) from None


def plan_as_asked(source: Model, target: Target, request: Request) -> Plan:
    """Raises unless each of the request's loaders reads the output rightly."""
    readers = readers_of(source, target, request)
    split = split_experts(source, target, readers)
    selection = select(split, target, request, readers)
    model, stacks = stack_experts(split, selection.chosen, readers)
    reasons = selection.reasons | {s.name: selection.reasons[name] for name, s in stacks.items()}
    targets = selection.targets
    assert target.dialect.write is not None

    shared = (group for group in selection.fused if targets[group[0]].format.takes_amax)
    groups = [[name for name in group if name in selection.chosen] for group in shared]
    moved, notes = _moved(model, request, selection, groups, readers)
    cast = (targets[name].format for name in selection.chosen if name not in moved)
    has_pow2_scales = all(format.scale_rule == "pow2" for format in cast)
    shares = _shares(model, selection, readers)
    declared = declare(model, request, shares, has_pow2_scales)

    def step(name: str, weight: Weight) -> Step:
        if not (kind := selection.chosen.get(name)):
            return _plain_step(weight, model_dtype if weight.format else None, reasons.get(name))
        target = targets[name]
        storage, transposed, moves = target.storages[kind], kind != "linear", name in moved
        scale_dtype = _scale_dtype(model_dtype, weight, target, storage, moves)
        if (key := (target.name, kind, weight.shape, scale_dtype)) not in known:
            specs = known[key] = storage.specs(swapped(weight.shape, transposed))
            specs["scales"] = Spec(scale_dtype, specs["scales"].shape)
            if declared.inputs[target.name] != "static":
                specs.pop("input_scale", None)
        action: Action = "move" if moves else "requantize" if weight.format else "quantize"
        format = target.searched if request.calibration and not moves else target.format
        return Step(weight, action, known[key], storage, transposed, format=format)

    model_dtype = source.dtype
    known: dict[object, dict[Part, Spec]] = {}
    steps = {name: step(name, weight) for name, weight in model.weights.items()}
    notes += selection.notes + declared.notes
    if decoded := [step for step in steps.values() if step.action == "decode"]:
        name, reason = decoded[0].weight.name, decoded[0].reason or "not a matrix"
        notes.append(f"decoded {len(decoded)} quantized weights, such as {name!r}: {reason}")

    fields, configs = target.dialect.write(_outcome(model, selection, shares, declared))
    config = _unquantized_config(model)
    for reader in readers:
        fields |= reader.needs.fields
    if not fields.get("dequantize"):
        in_bf16 = [s.target for s in shares if any(r.scheme(s.target).only_bf16 for r in readers)]
        if in_bf16 and model.config:
            notes += _declare_bf16(config, model_dtype, in_bf16[0])
    elif request.activations:
        notes.append("transformers decodes this model as it loads, and so quantizes no inputs")
    fields = declared.fields | fields
    config["quantization_config"] = {"quant_method": target.dialect.method} | fields
    configs = {"config.json": config} | configs | _params(model, config["quantization_config"])
    return Plan(
        model, target, steps, configs, notes, groups, declared.cache_scales, declared.dropped
    )


def _moved(
    model: Model,
    request: Request,
    selection: Selection,
    groups: Sequence[Sequence[str]],
    readers: Sequence[Reader],
) -> tuple[set[str], list[str]]:
    """The weights whose codes stay as they are, and a note on those that a reader needs recast."""
    if request.requantize:
        return set(), []
    weights, targets, chosen = model.weights, selection.targets, selection.chosen.items()
    moved = {n for n, kind in chosen if _moves(weights[n], targets[n], kind != "linear")}
    fuser = next((reader.name for reader in readers if reader.loader.fuses), None)
    unequal = []
    for group in groups:
        if not moved.issuperset(group):  # then all get a new global scale
            moved.difference_update(group)
        elif fuser and unequal_scales(weights, group):
            moved.difference_update(group)
            unequal.append(group[0])
    if not unequal:
        return moved, []
    return moved, [
        f"{len(unequal)} fused groups, such as that of {unequal[0]!r}, are cast anew: their global "
        f"scales differ, and {fuser} keeps only one"
    ]


def _shares(model: Model, selection: Selection, readers: Sequence[Reader]) -> list[Share]:
    by_format: dict[str, dict[str, Kind]] = collections.defaultdict(dict)
    for name, kind in selection.chosen.items():
        by_format[selection.targets[name].name][name] = kind
    shares = []
    for chosen in by_format.values():
        first = next(iter(chosen))
        target, weights = selection.targets[first], [model.weights[name] for name in chosen]
        allowed = _allowed_inputs(chosen, target, readers)
        shares.append(Share(target, target.storages[chosen[first]], weights, allowed))
    return shares


def _allowed_inputs(chosen: dict[str, Kind], target: Target, readers: Sequence[Reader]) -> Allowed:
    allowed: Allowed = []
    for reader in readers:
        scheme = reader.scheme(target)
        for part in sorted(set(itertools.starmap(reader.part, chosen.items())), reverse=True):
            if part == "layers" and not scheme.dense:
                raise Misread(f"{reader.name} cannot read {target.name}")
            allowed.append((reader, part, scheme.experts if part == "experts" else scheme.dense))
    return allowed


def _declare_bf16(config: Json, dtype: torch.dtype, target: Target) -> list[str]:
    former = _set_dtype(config, torch.bfloat16) or {dtype_name(dtype)}
    if former == {"bfloat16"}:
        return []
    if not (config.get("dtype") or config.get("torch_dtype")):
        config["dtype"] = "bfloat16"
    return [
        f"the config's dtype is now bfloat16 and not {min(former - {'bfloat16'})}, since "
        f"transformers runs {decodes_as(target.format).name} in no other"
    ]
