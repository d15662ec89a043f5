"""The dialects of quantized checkpoints. Each is a description, and none moves any data."""

from __future__ import annotations

from .base import Dialect
from .compressed_tensors import COMPRESSED_TENSORS
from .deepseek import DEEPSEEK
from .gpt_oss import GPT_OSS
from .modelopt import MODELOPT
from .torchao import TORCHAO

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (COMPRESSED_TENSORS, MODELOPT, DEEPSEEK, GPT_OSS, TORCHAO)
}
WRITTEN = {name: dialect for name, dialect in DIALECTS.items() if dialect.write}
