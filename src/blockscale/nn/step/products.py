"""Plans the three GEMMs of a projection, which decide how its casts are laid out."""

from typing import NamedTuple

import torch

from ...jobs.gemm import Direct
from ...ops.casts.allocate import allocate
from ...ops.casts.requests import gemm_layout
from ...ops.gemm import kernels
from ...ops.gemm.product import job_of
from ...tensor import Encoding, QuantizedTensor
from .description import GRADIENT, INPUT, WEIGHT, Projection


class Products(NamedTuple):
    projection: Projection
    rows: int
    device: torch.device

    def y(self, dtype: torch.dtype) -> Direct:
        projection, (width, depth) = self.projection, self._weight_shape
        a, b = self._cast(INPUT, self.rows, depth), self._cast(WEIGHT, width, depth)
        return self._plan(a, b, projection.bias_dtype and dtype, dtype, projection.is_cached)

    def dx(self, dtype: torch.dtype) -> Direct:
        width, depth = self._weight_shape
        a, b = self._cast(GRADIENT, self.rows, width), self._cast(WEIGHT, depth, width)
        return self._plan(a, b, None, dtype, self.projection.is_cached)

    def dw(self, is_traced: bool) -> Direct:
        """A compiler must know how X's transpose is laid out before it knows the rows."""
        a = self._cast(GRADIENT, self._weight_shape[0], self.rows)
        return self._plan(a, self.x_transposed(), None, self.projection.weight_dtype, is_traced)

    def x_transposed(self, device: torch.device | str = "meta") -> QuantizedTensor:
        return self._cast(INPUT, self.projection.depth, self.rows, device)

    @property
    def _weight_shape(self) -> tuple[int, int]:
        return sum(self.projection.widths), self.projection.depth

    def _cast(
        self, which: int, rows: int, columns: int, device: torch.device | str = "meta"
    ) -> QuantizedTensor:
        format, shape = self.projection.operand(which).format, (rows, columns)
        encoding = Encoding.of(shape, format, 1, gemm_layout(format), torch.float32)
        return allocate(encoding, shape, device)

    def _plan(
        self,
        a: QuantizedTensor,
        b: QuantizedTensor,
        bias_dtype: torch.dtype | None,
        dtype: torch.dtype,
        has_usual_buffers: bool,
    ) -> Direct:
        job, buffers = job_of(a, b, bias_dtype, dtype), (a._buffers, b._buffers)
        direct = None if has_usual_buffers else kernels.plan_direct(job, self.device, *buffers)
        return direct or Direct(*buffers, kernels.plan_matmul(job, self.device))
