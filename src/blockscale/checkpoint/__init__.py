"""Quantized checkpoints: blockscale's own files, and the dialects of other tools."""

from .conversion.convert import ConversionWarning, convert
from .files.container import CheckpointError
from .model import load
from .native import save

__all__ = ["CheckpointError", "ConversionWarning", "convert", "load", "save"]
