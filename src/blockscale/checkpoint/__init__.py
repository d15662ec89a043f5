"""Quantized checkpoints: blockscale's own files, and the dialects of other tools."""

from .container import CheckpointError
from .conversion import ConversionWarning, convert
from .model import load
from .native import save

__all__ = ["CheckpointError", "ConversionWarning", "convert", "load", "save"]
