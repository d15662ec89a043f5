"""The public functions: they check, allocate, and hand a job to a backend."""

from .casts.allocate import empty as empty
from .casts.amax import amax as amax
from .casts.dequantize import dequantize as dequantize
from .casts.fake_quantize import fake_quantize as fake_quantize
from .casts.groups import group_offsets as group_offsets
from .casts.quantize import quantize as quantize
from .casts.quantize import quantize_both as quantize_both
from .casts.quantize import quantize_grouped as quantize_grouped
from .gemm.grouped import grouped_matmul as grouped_matmul
from .gemm.matmul import matmul as matmul
from .gemm.paths import matmul_path as matmul_path
from .swizzles.scales import swizzle_scales as swizzle_scales
from .swizzles.scales import unswizzle_scales as unswizzle_scales
from .swizzles.tensors import swizzle as swizzle
from .swizzles.tensors import unswizzle as unswizzle
