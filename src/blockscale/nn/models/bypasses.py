"""The ways in which a model computes a layer's product without that layer's `forward`."""

import collections
import dis
import functools
import itertools

import torch

from ..blocks.settings import code_of_forward
from ..layer import RecipeLayer
from ..quantized import QuantizedLinear

#: Mamba's mixers multiply by this layer's weight themselves, though some call it in rare cases.
MOSTLY_READ = "dt_proj"
#: For torch's encoders, the attribute that only their fast path reads, and what closes that path.
_FAST_PATHS = {
    torch.nn.TransformerEncoder: ("use_nested_tensor", False),
    torch.nn.TransformerEncoderLayer: ("activation_relu_or_gelu", 0),
}
#: The attribute that holds what it was.
_WHEN_OPEN = "_blockscale_when_open"


def set_fast_paths(model: torch.nn.Module) -> None:
    """In inference torch's encoder hands its layers' weights to one fused operation.

    That path is closed where a layer is quantized, and opened again once none is.
    """
    for module in model.modules():
        for kind, (name, closed) in _FAST_PATHS.items():
            if not isinstance(module, kind):
                continue
            attributes = vars(module)
            if any(isinstance(inner, (RecipeLayer, QuantizedLinear)) for inner in module.modules()):
                attributes.setdefault(_WHEN_OPEN, attributes.get(name, closed))
                attributes[name] = closed
            elif _WHEN_OPEN in attributes:
                attributes[name] = attributes.pop(_WHEN_OPEN)


@functools.cache
def never_called(parent: type[torch.nn.Module]) -> frozenset[str]:
    """The submodules of which `forward` takes only parameters, as attention does of `out_proj`."""
    uses = collections.defaultdict(set)
    for code in code_of_forward(parent):
        attributes = (
            step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
            for step in dis.get_instructions(code)
            if step.opname != "EXTENDED_ARG"
        )
        for attribute, following in itertools.pairwise(attributes):
            uses[attribute].add(following)
    return frozenset(name for name, read in uses.items() if name and read - {"bias"} == {"weight"})
