"""Transformer Engine's modules, as a thin layer over the step of `blockscale.nn`."""

from .base import TransformerEngineBaseModule
from .grouped_linear import GroupedLinear
from .layernorm_linear import LayerNormLinear
from .layernorm_mlp import LayerNormMLP
from .linear import Linear
from .main_grads import get_dummy_wgrad
from .norms import LayerNorm, RMSNorm
from .padding import Fp8Padding, Fp8Unpadding

__all__ = [
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "TransformerEngineBaseModule",
    "get_dummy_wgrad",
]
