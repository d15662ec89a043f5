"""Transformer Engine's names for casts, swizzles, list operations and optimizers, in one module.

It stands in for both `transformer_engine.pytorch` and `transformer_engine_torch`.
"""

from . import dtypes, functions, multi_tensor, optimizers, quantizer, quantizers, storage, tensors
from .dtypes import *
from .functions import *
from .multi_tensor import *
from .optimizers import *
from .quantizer import *
from .quantizers import *
from .storage import *
from .tensors import *

__all__ = [
    name
    for module in (
        dtypes,
        functions,
        multi_tensor,
        optimizers,
        quantizer,
        quantizers,
        storage,
        tensors,
    )
    for name in module.__all__
]
