"""The ways in which a model computes a layer's product without that layer's `forward`."""

import collections
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, MethodType

import torch

from ..layer import RecipeLayer
from ..quantized import QuantizedLinear

#: Mamba's mixers multiply by this layer's weight themselves, though some call it in rare cases.
MOSTLY_READ = "dt_proj"


def _forward_slot(layer: torch.nn.Module) -> str:
    """accelerate's hooks replace `forward`, and call what it was under another name."""
    return "_old_forward" if "_hf_hook" in vars(layer) else "forward"


def has_replaced_forward(layer: torch.nn.Module) -> bool:
    forward = vars(layer).get(_forward_slot(layer))
    return forward is not None and forward != MethodType(type(layer).forward, layer)


def change_class(layer: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    """Also where the old class's `forward` was bound to the layer."""
    layer.__class__ = kind
    vars(layer).pop(_forward_slot(layer), None)
    if "_hf_hook" in vars(layer):
        vars(layer)["_old_forward"] = MethodType(kind.forward, layer)


def close_fast_paths(model: torch.nn.Module) -> None:
    """In inference torch's encoder hands its layers' weights to one fused operation."""
    for module in model.modules():
        kinds = torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder
        if isinstance(module, kinds) and any(
            isinstance(inner, (RecipeLayer, QuantizedLinear)) for inner in module.modules()
        ):
            if isinstance(module, torch.nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0  # which only the fast path reads


@functools.cache
def never_called(parent: type[torch.nn.Module]) -> frozenset[str]:
    """The submodules of which `forward` takes only parameters, as attention does of `out_proj`."""
    uses = collections.defaultdict(set)
    for code in _code_of_forward(parent):
        attributes = (
            step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
            for step in dis.get_instructions(code)
            if step.opname != "EXTENDED_ARG"
        )
        for attribute, following in itertools.pairwise(attributes):
            uses[attribute].add(following)
    return frozenset(name for name, read in uses.items() if name and read - {"bias"} == {"weight"})


def _code_of_forward(kind: type[torch.nn.Module]) -> Iterator[CodeType]:
    """With that of the methods which it names, in this class and its bases."""
    names: set[str] = set()
    pending = [["forward"]]
    while pending:
        for name in set(pending.pop()) - names:
            names.add(name)
            methods = (vars(base).get(name) for base in kind.__mro__ if base is not torch.nn.Module)
            for method in filter(inspect.isfunction, methods):
                for code in _with_inner(getattr(inspect.unwrap(method), "__code__", None)):
                    pending.append(list(code.co_names))
                    yield code


def _with_inner(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_inner(constant)
