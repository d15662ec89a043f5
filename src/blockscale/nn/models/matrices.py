"""Finds a model's weight matrices, and tells which of them a recipe can and should reach."""

import collections
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from ...formats import FLOAT_DTYPES
from ...names import HEAD, ROUTER, is_numbered, leaf_of, module_of, sensitive_role
from .. import conv1d
from ..blocks.classes import has_replaced_forward
from ..blocks.experts import is_experts, why_left
from ..blocks.experts_interface import projections
from ..blocks.packed_experts import PackedExperts
from ..grouped import GroupedLinear
from ..layer import RecipeLayer
from ..quantized import QuantizedLinear
from . import bypasses

#: Parameters of two or more dimensions that no GEMM reads.
_NO_MATRIX = re.compile(r"emb|pos|token|bias|table|_log$")
#: Wider than `names.is_expert`: here experts may be the model's top level, and need no numbers.
_EXPERTS = re.compile(r"(^|\.)experts?(\.|$)")
_EXPERT_LAYER = re.compile(r"((.*\.)?experts)\.[^.]+\.")
_PARAMETRIZED = re.compile(r"(?:(.*)\.)?parametrizations\.([^.]+)\..+")
#: A layer with fewer outputs gives labels or coordinates.
_FEWEST_FEATURES = 16
_TOP_K = "top_k", "num_experts_per_tok", "num_experts_per_token", "moe_topk"

_Modules = dict[str, torch.nn.Module]


class Matrix(NamedTuple):
    """A layer, a projection of experts, or a parameter that some other module multiplies by."""

    #: A shared layer has several.
    names: list[str]
    module: torch.nn.Module
    #: Multiplications for each token.
    work: float
    #: Whether `convert` looks at it: a layer, a `GroupedLinear`, or transformers' experts.
    is_layer: bool
    #: Why no recipe can reach it.
    obstacle: str | None = None
    #: As in `names.sensitive_role`.
    role: str | None = None

    @property
    def module_names(self) -> list[str]:
        return self.names if is_layer(self.module) else [*map(module_of, self.names)]


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def survey(model: torch.nn.Module) -> list[Matrix]:
    check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    names: dict[torch.nn.Module, list[str]] = {}
    for name, module in modules.items():
        names.setdefault(module, []).append(name)
    shapes = {name: _shape(module) for name, module in modules.items() if is_layer(module)}
    known = dict.fromkeys(_routers(names), ROUTER) | dict.fromkeys(_heads(modules), HEAD)
    children = collections.Counter(map(module_of, filter(None, modules)))

    matrices: list[Matrix] = []
    for module, aliases in names.items():
        if aliases[0] not in shapes:
            matrices += _projections(aliases, module, modules)
            matrices += _parameters(aliases, module, modules)
            continue
        roles = (sensitive_role(name, shapes) for name in aliases)
        role = known.get(module) or next(filter(None, roles), None)
        work = sum(shapes[n].numel() * _share_of_tokens(n, modules, children) for n in aliases)
        matrices.append(Matrix(aliases, module, work, True, _obstacle(aliases, modules), role))
    return matrices


def is_layer(module: torch.nn.Module) -> bool:
    kinds = torch.nn.Linear, QuantizedLinear
    return isinstance(module, kinds) or any(map(conv1d.is_conv1d, type(module).__mro__))


def _shape(layer: torch.nn.Module) -> torch.Size:
    """From attributes, because the weight may be sharded, packed or not yet made."""
    names = ("nf", "nx") if hasattr(layer, "nf") else ("out_features", "in_features")
    return torch.Size(getattr(layer, name) for name in names)


def _heads(modules: _Modules) -> Iterator[torch.nn.Module]:
    """Those that no name gives away: layers tied to an embedding, and what a model declares."""
    tables = {id(m.weight) for m in modules.values() if isinstance(m, torch.nn.Embedding)}
    for name, module in modules.items():
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        if is_layer(module) and id(dict(parameters).get("weight")) in tables:
            yield module
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            if isinstance(head, torch.nn.Module):
                yield from head.modules()
        if hasattr(type(module), "base_model_prefix"):
            path = f"{name}.{module.base_model_prefix}".lstrip(".")
            if path in modules and module_of(path) == name:
                yield from _beside_base_model(module, modules[path])


def _routers(parents: Iterable[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    """Those that no name gives away: layers beside experts, with an output for each."""
    for parent in parents:
        counts = {_count_of_experts(*child) for child in parent.named_children()} - {None}
        yield from (m for m in parent.children() if is_layer(m) and _shape(m)[0] in counts)


def _count_of_experts(name: str, module: torch.nn.Module) -> int | None:
    if isinstance(module, GroupedLinear):
        return module.groups
    if is_experts(module):
        return len(getattr(module, projections(module)[0]))
    if isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict)) and "expert" in name:
        return len(module)
    return None


def _beside_base_model(model: torch.nn.Module, base: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """A transformers model for a task is its base model and a head, which may have a decoder."""
    inside = set(base.modules())
    for name, module in model.named_modules():
        is_beside = is_layer(module) and module not in inside
        if is_beside and (not is_numbered(name) or _shape(module)[0] < _FEWEST_FEATURES):
            yield module


def _obstacle(names: list[str], modules: _Modules) -> str | None:
    layer = modules[names[0]]
    if isinstance(layer, QuantizedLinear):
        return "packed"
    for path, _, leaf in (name.rpartition(".") for name in names if name):
        parent: type = type(modules[path])
        if leaf == bypasses.MOSTLY_READ or leaf in bypasses.never_called(parent):
            return "its parent reads the weight, and never calls it"
    kind = type(layer)
    if not (kind is torch.nn.Linear or conv1d.is_conv1d(kind) or isinstance(layer, RecipeLayer)):
        return f"a subclass, {kind.__name__}"
    if has_replaced_forward(layer):
        return "it has a forward of its own"
    dtype = layer.weight.dtype
    return None if dtype in FLOAT_DTYPES else f"its weight is {dtype}"


def _projections(names: list[str], module: torch.nn.Module, modules: _Modules) -> Iterator[Matrix]:
    """Those of a module of experts. They are converted together or not at all."""
    if not is_experts(module):
        return
    for leaf in projections(module):
        weight = getattr(module, leaf)
        paths = [f"{name}.{leaf}".lstrip(".") for name in names]
        work = weight.numel() * _share(names[0], len(weight), modules) * len(paths)
        yield Matrix(paths, module, work, True, why_left(module), sensitive_role(names[0], {}))


def _is_projection(path: str, modules: _Modules) -> bool:
    """Whether `_projections` has this parameter, or the weight that is computed from it."""
    found = _PARAMETRIZED.fullmatch(path)
    owner, leaf = (found[1] or "", found[2]) if found else (module_of(path), leaf_of(path))
    return owner in modules and is_experts(modules[owner]) and leaf in projections(modules[owner])


def _parameters(names: list[str], module: torch.nn.Module, modules: _Modules) -> Iterator[Matrix]:
    if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.LayerNorm)):
        return
    if isinstance(module, PackedExperts):
        for leaf in projections(module):
            paths, shape = [f"{name}.{leaf}" for name in names], module.packed(leaf).shape
            work = math.prod(shape) * _share(names[0], shape[0], modules) * len(paths)
            yield Matrix(paths, module, work, False, "packed")
    for leaf, parameter in module.named_parameters(recurse=False):
        if torch.nn.parameter.is_lazy(parameter) or parameter.dim() < 2 or _NO_MATRIX.search(leaf):
            continue
        paths = [f"{name}.{leaf}".lstrip(".") for name in names]
        if _is_projection(paths[0], modules):
            continue
        work, obstacle = float(parameter.numel()), f"a parameter of {type(module).__name__}"
        if parameter.dim() == 3 and _EXPERTS.search(paths[0]):
            work *= _share(names[0], len(parameter), modules)
            obstacle = "experts in one 3-D parameter, without transformers' interface"
        role = sensitive_role(names[0], {})
        if isinstance(module, GroupedLinear):
            if parameter.dim() == 3:
                yield Matrix(paths, module, work * len(paths), True)
            continue
        yield Matrix(paths, module, work * len(paths), False, obstacle, role)


def _share_of_tokens(name: str, modules: _Modules, children: Mapping[str, int]) -> float:
    found = _EXPERT_LAYER.match(name)
    return _share(found[1], children[found[1]], modules) if found else 1


def _share(name: str, experts: int, modules: _Modules) -> float:
    """One expert's share of the tokens, if a module near it or a config holds the top-k."""
    parent = modules[module_of(name)]
    configs = (getattr(module, "config", None) for module in (modules[name], parent, modules[""]))
    for holder in (parent, *parent.children(), *configs):
        for key in _TOP_K:
            if isinstance(top_k := getattr(holder, key, None), int):
                return min(1, top_k / experts)
    return 1
