"""Transformer Engine's names for casts, swizzles, list operations and optimizers, in one module.

It stands in for both `transformer_engine.pytorch` and `transformer_engine_torch`.
"""

import torch

from . import (
    attention,
    availability,
    distributed,
    dtypes,
    functions,
    group_functions,
    grouped,
    master_shards,
    modules,
    multi_tensor,
    optimizers,
    quantization,
    quantizers,
    random_states,
    recipes,
    storages,
    tensors,
    transformer,
    views,
)
from .alias.importer import install
from .attention import *
from .availability import *
from .buffers import QuantizedTensorStorage
from .casting import Quantizer
from .distributed import *
from .dtypes import *
from .functions import *
from .group_functions import *
from .grouped import *
from .master_shards import *
from .modules import *
from .multi_tensor import *
from .optimizers import *
from .quantization import *
from .quantizers import *
from .random_states import *
from .recipes import *
from .storages import *
from .tensors import *
from .transformer import *
from .views import *

_SAVED = grouped, quantizers, storages, tensors, views
_TRAINING = availability, distributed, modules, quantization, random_states, recipes
_ATTENTION = attention, transformer
_OTHERS = dtypes, functions, group_functions, master_shards, multi_tensor, optimizers

__all__ = ["QuantizedTensorStorage", "Quantizer", "install"]
__all__ += [name for module in _SAVED + _OTHERS + _TRAINING + _ATTENTION for name in module.__all__]

torch.serialization.add_safe_globals([dtypes.DType, tensors.rebuild, views.rebuild_view])
torch.serialization.add_safe_globals([getattr(m, name) for m in _SAVED for name in m.__all__])
