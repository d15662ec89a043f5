"""Plans the three GEMMs of a projection, which decide how its casts are laid out."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...jobs.gemm import Bias, Buffers, Direct
from ...ops import dequantize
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
    #: Of Y, and of the operands of a GEMM that has an unquantized one.
    dtype: torch.dtype

    def y(self) -> Direct:
        projection, (width, depth), dtype = self.projection, self._weight_shape, self.dtype
        if not projection.quantizes(INPUT, WEIGHT):
            return self._plan_decoded(INPUT, WEIGHT, dtype)
        a, b = self._cast(INPUT, self.rows, depth), self._cast(WEIGHT, width, depth)
        return self._plan(a, b, projection.bias_dtype and dtype, dtype, projection.is_cached)

    def dx(self, dtype: torch.dtype) -> Direct:
        if not self.projection.quantizes(GRADIENT, WEIGHT):
            return self._plan_decoded(GRADIENT, WEIGHT, dtype)
        width, depth = self._weight_shape
        a, b = self._cast(GRADIENT, self.rows, width), self._cast(WEIGHT, depth, width)
        return self._plan(a, b, None, dtype, self.projection.is_cached)

    def dw(self, is_traced: bool) -> Direct:
        """A compiler must know how X's transpose is laid out before it knows the rows."""
        (width, depth), dtype = self._weight_shape, self.projection.weight_dtype
        if not self.projection.quantizes(GRADIENT, INPUT):
            return self._plan_decoded(GRADIENT, INPUT, dtype)
        a, b = self._cast(GRADIENT, width, self.rows), self._cast(INPUT, depth, self.rows)
        return self._plan(a, b, None, dtype, is_traced)

    def x_kept(self, device: torch.device) -> Buffers:
        """New buffers for what dW reads of X."""
        if not self.projection.quantizes(GRADIENT, INPUT):
            return self._rowwise(INPUT, device)[0]
        return self._cast(INPUT, self.projection.depth, self.rows, device)._buffers

    def encoding(self, which: int, shape: tuple[int, int]) -> Encoding:
        """Of a quantized operand's casts."""
        format = self.projection.operand(which).format
        assert format is not None
        return Encoding.of(shape, format, 1, gemm_layout(format), torch.float32)

    @property
    def _weight_shape(self) -> tuple[int, int]:
        return sum(self.projection.widths), self.projection.depth

    def _cast(
        self, which: int, rows: int, columns: int, device: torch.device | str = "meta"
    ) -> QuantizedTensor:
        return allocate(self.encoding(which, (rows, columns)), (rows, columns), device)

    def _rowwise(
        self, which: int, device: torch.device | str = "meta"
    ) -> tuple[Buffers, Callable[[Buffers], torch.Tensor]]:
        """The buffers of an operand's rowwise cast or of its values, and what gives the values."""
        (width, depth), dtype = self._weight_shape, self.dtype
        shape = ((self.rows, depth), (width, depth), (self.rows, width))[which]
        if not self.projection.quantizes(which):
            return [torch.empty(shape, dtype=dtype, device=device)], lambda buffers: buffers[0]
        q = self._cast(which, *shape, device)
        encoding = q._encoding
        return q._buffers, lambda buffers: dequantize(QuantizedTensor(encoding, (*buffers,)), dtype)

    def _plan_decoded(self, first: int, second: int, dtype: torch.dtype) -> Direct:
        """torch's GEMM on the values of both operands, as they lie rowwise."""
        (a, values_of_a), (b, values_of_b) = self._rowwise(first), self._rowwise(second)

        def multiply(a: Buffers, b: Buffers, bias: Bias) -> torch.Tensor:
            left, right = values_of_a(a), values_of_b(b)
            left, right = (
                left.t() if second == INPUT else left,
                right.t() if first == INPUT else right,
            )
            out = left.new_empty((len(left), right.shape[1]))  # `out=` keeps autocast away
            if bias is None:
                return torch.mm(left, right, out=out).to(dtype)
            return torch.addmm(bias, left, right, out=out).to(dtype)

        return Direct(a, b, multiply)

    def _plan(
        self,
        a: QuantizedTensor,
        b: QuantizedTensor,
        bias_dtype: torch.dtype | None,
        dtype: torch.dtype,
        has_usual_buffers: bool,
    ) -> Direct:
        job, buffers = job_of(a, b, bias_dtype, dtype), (a._buffers, b._buffers)
        # Beside an unquantized operand, another GEMM decodes these buffers.
        has_usual_buffers |= not self.projection.quantizes(INPUT, WEIGHT, GRADIENT)
        direct = None if has_usual_buffers else kernels.plan_direct(job, self.device, *buffers)
        return direct or Direct(*buffers, kernels.plan_matmul(job, self.device))
