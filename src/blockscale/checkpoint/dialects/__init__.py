"""The dialects of quantized checkpoints. Each is a description, and none moves any data."""

from .auto_round import AUTO_ROUND
from .base import Dialect
from .compressed_tensors import COMPRESSED_TENSORS
from .deepseek import DEEPSEEK
from .fbgemm import FBGEMM
from .four_over_six import FOUR_OVER_SIX
from .fp_quant import FP_QUANT
from .gpt_oss import GPT_OSS
from .inkling2 import INKLING2
from .modelopt import MODELOPT
from .quark import QUARK
from .torchao import TORCHAO

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        *(COMPRESSED_TENSORS, MODELOPT, DEEPSEEK, GPT_OSS),
        *(TORCHAO, QUARK, FBGEMM, AUTO_ROUND, FP_QUANT, FOUR_OVER_SIX, INKLING2),
    )
}
WRITTEN = {name: dialect for name, dialect in DIALECTS.items() if dialect.write}
