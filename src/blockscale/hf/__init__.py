"""Packed models in transformers and peft. Importing this module registers blockscale with both."""

import contextlib
import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "blockscale.hf needs transformers: pip install 'blockscale[hf]'", name="transformers"
    )

from .config import BlockscaleConfig
from .evaluation import evaluate
from .exporting import export
from .pretrained import from_pretrained

with contextlib.suppress(ImportError):  # peft is optional
    from . import lora

    lora.register()

__all__ = ["BlockscaleConfig", "evaluate", "export", "from_pretrained"]
