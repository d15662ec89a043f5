"""Transformer Engine's names for casts, swizzles, list operations and optimizers, in one module.

It stands in for both `transformer_engine.pytorch` and `transformer_engine_torch`.
"""

import torch

from . import dtypes, functions, multi_tensor, optimizers, quantizers, storages, tensors, views
from .buffers import QuantizedTensorStorage
from .casting import Quantizer
from .dtypes import *
from .functions import *
from .multi_tensor import *
from .optimizers import *
from .quantizers import *
from .storages import *
from .tensors import *
from .views import *

_SAVED = quantizers, storages, tensors, views
_OTHERS = dtypes, functions, multi_tensor, optimizers

__all__ = ["QuantizedTensorStorage", "Quantizer"]
__all__ += [name for module in _SAVED + _OTHERS for name in module.__all__]

torch.serialization.add_safe_globals([dtypes.DType, tensors.rebuild, views.rebuild_view])
torch.serialization.add_safe_globals([getattr(m, name) for m in _SAVED for name in m.__all__])
