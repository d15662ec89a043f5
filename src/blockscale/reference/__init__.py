"""The specification in plain torch, and the backend of any device that has no kernels."""

# ruff: noqa: F401
# mypy: implicit-reexport
from .backend import plan_amax, plan_dequantize, plan_quantize, plan_swizzle, plan_swizzle_list
from .blocks import plan_norm_gradients, plan_rotation, plan_split
from .casts import dequantize, find_amax, quantize
from .choices import plan_choices
from .fused import plan_fused
from .gemm import plan_matmul, plan_packed
from .grouped import plan_grouped_matmul
from .multi_tensor import plan_adam, plan_histories, plan_norm, plan_scale, plan_sgd
from .swizzle import swizzle, unswizzle
