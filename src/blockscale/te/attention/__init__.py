"""Transformer Engine's attention modules, on torch's `scaled_dot_product_attention`."""

from .dot_product import DotProductAttention
from .multihead import MultiheadAttention
from .rope import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = [
    "DotProductAttention",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "apply_rotary_pos_emb",
]
