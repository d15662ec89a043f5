"""What a tensor is to its model, as far as its name, its shape and the config tell."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..names import ROUTER, experts_of, is_numbered, module_of, sensitive_role, without_numbers
from .dialects.base import Json
from .weights import Weight

_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
#: Models whose 3-D experts some dialects store whole.
_WHOLE_EXPERTS = {"gpt_oss", "llama4", "llama4_text"}
_EXPERTS = re.compile(r"experts\.(gate_up_proj|down_proj)$")
#: Any 3-D weight of experts, such as Granite's `input_linear`.
_STACKED = re.compile(r"(?!.*conv).*(expert|moe|put_linear\.|(gate|up|down)_proj)")
MTP = "in a multi-token-prediction layer"
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|shared_head\.head)$|^(output|head)$")
#: Modules with a matrix that is no Linear's.
_NO_LINEARS = {
    "an embedding": re.compile(
        r"(emb|^wte$|^wpe$|\.w[tp]e$|^shared$|attention_bias|codebook)[^.]*(\.\d+)?$"
    ),
    "a norm": re.compile(r"(norm|(^|\.)ln)[^.]*$"),
}
#: Parts of a model that are quantized only on request.
_TOWERS = {
    "in a vision or audio tower": re.compile(
        r"(^|\.)(vision_\w+|visual|audio_tower|sam_model|\w*projector|resampler\w*)\.|^mlp1\."
    ),
    MTP: re.compile(r"(^|\.)(mtp|eh_proj)(\.|$)"),
}

Kind = Literal["linear", "conv1d", "experts"]


class Role(NamedTuple):
    """`kind` is `None` for what can never be quantized. All but "linear" are `[..., in, out]`."""

    kind: Kind | None
    #: Why it is left alone, unless the user asks.
    reason: str | None = None
    is_experts: bool = False
    #: The reason that comes from the part of the model in which it lies.
    tower: str | None = None


def scopes(config: Json | None) -> list[Json]:
    """The config, and those of the model's parts and of their parts."""
    if not isinstance(config, dict):
        return []
    found = [config]
    for scope in found:
        found += (part for part in scope.values() if isinstance(part, dict))
    return found


def model_types(config: Json | None) -> frozenset[str]:
    return frozenset(
        str(scope["model_type"]) for scope in scopes(config) if scope.get("model_type")
    )


def is_stored_whole(weight: Weight, types: frozenset[str]) -> bool:
    """Whether it is 3-D experts of `[E, in, out]` that a dialect may store as they are."""
    is_known = weight.transposed or not types.isdisjoint(_WHOLE_EXPERTS)
    return is_known and _EXPERTS.search(weight.name) is not None


def is_head(module: str) -> bool:
    return _HEAD.search(module) is not None


def tower_of(module: str) -> str | None:
    """Where it lies, in words, if that is outside the main language model."""
    return next((text for text, pattern in _TOWERS.items() if pattern.search(module)), None)


def is_conv1d_name(name: str) -> bool:
    return _CONV1D.search(name) is not None


def has_conv1d(config: Json | None, weights: Mapping[str, Weight]) -> bool:
    """Other models have Linears of the same names, and there `c_attn` and `c_fc` are tall."""
    return bool(model_types(config) & _CONV1D_MODELS) or any(
        name.endswith(("c_attn.weight", "c_fc.weight")) and w.is_matrix and w.shape[0] < w.shape[1]
        for name, w in weights.items()
    )


def classify(config: Json | None, weights: Mapping[str, Weight]) -> dict[str, Role]:
    """The role of each weight that is a matrix, or a stack of them."""
    conv1d = has_conv1d(config, weights)
    types = model_types(config)
    # transformers has left this key out where it is true.
    tied = config is not None and config.get("tie_word_embeddings", True)
    has_layers = any(map(is_numbered, weights))
    shapes = {module_of(name): w.shape for name, w in weights.items() if name.endswith(".weight")}

    def role(name: str, weight: Weight) -> Role:
        module = module_of(name)
        tower = tower_of(module)
        if len(weight.shape) == 3 and _STACKED.match(name):
            if is_stored_whole(weight, types):
                return Role("experts", tower, True, tower)
            return Role(None, tower or "3-D experts, in a layout that no dialect has", True, tower)
        if len(weight.shape) > 2:
            return Role(None, "more than two dimensions")
        if name.rpartition(".")[2] != "weight":
            return Role(None, "not a Linear's weight")
        if is_head(module):
            return Role(None, "the head, which is tied") if tied else Role("linear", "the head")
        for what, pattern in _NO_LINEARS.items():
            if pattern.search(module):
                return Role(None, what)
        kind: Kind = "conv1d" if conv1d and is_conv1d_name(name) else "linear"
        outside = "outside the numbered layers" if has_layers and not is_numbered(module) else None
        reason = sensitive_role(module, shapes)
        reason = reason if reason == ROUTER else tower or reason or outside
        return Role(kind, reason, experts_of(name) is not None, tower)

    # Names that differ only in their numbers have one role, and large models have 100,000s.
    known: dict[tuple[str, tuple[int, ...], bool], Role] = {}
    roles = {}
    for name, weight in weights.items():
        if weight.is_matrix:
            key = without_numbers(name), weight.shape, weight.transposed
            roles[name] = known.get(key) or known.setdefault(key, role(name, weight))
    return roles
