"""Layers that train and serve in the block-scaled formats."""

from .gated import GatedMLP
from .grouped import GroupedLinear
from .linear import Linear
from .models.caching import cached_weights
from .models.conversion import convert, revert
from .models.loading import load_quantized
from .models.scaling_state import load_scaling_state_dict, scaling_state_dict
from .models.summaries import summary
from .quantized import QuantizedLinear
from .recipes import Recipe, get_recipe

__all__ = [
    "GatedMLP",
    "GroupedLinear",
    "Linear",
    "QuantizedLinear",
    "Recipe",
    "cached_weights",
    "convert",
    "get_recipe",
    "load_quantized",
    "load_scaling_state_dict",
    "revert",
    "scaling_state_dict",
    "summary",
]
