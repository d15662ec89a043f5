"""The four storages, each of which names its buffers, its flags and the format that they mean."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from typing_extensions import Unpack

from ..formats import Format, get_format
from ..tensor import QuantizedTensor
from .buffers import COLUMNWISE, ROWWISE, BufferNames, Fields, QuantizedTensorStorage
from .dtypes import DType, four_over_six_rule, fp8_name, nvfp4_name
from .places import as_matrix

__all__ = [
    "Float8BlockwiseQTensorStorage",
    "Float8TensorStorage",
    "MXFP8TensorStorage",
    "NVFP4TensorStorage",
]


class MXFP8TensorStorage(QuantizedTensorStorage):
    """MXFP8. It takes `rowwise_data`, `rowwise_scale_inv`, the same for `columnwise`, `fp8_dtype`
    and `with_gemm_swizzled_scales`."""

    _FLAGS: ClassVar = {"_fp8_dtype": DType.kFloat8E4M3, "_with_gemm_swizzled_scales": False}
    _TRANSPOSES = False
    _fp8_dtype: DType

    def _format(self) -> Format:
        return get_format(fp8_name("mxfp8", self._fp8_dtype))


class NVFP4TensorStorage(QuantizedTensorStorage):
    """NVFP4. It takes `rowwise_data`, `rowwise_scale_inv`, `amax_rowwise`, the same for
    `columnwise`, `fp4_dtype`, `with_gemm_swizzled_scales`, `with_rht`, `is_2D_scaled` and the
    keywords with `nvfp4` in their names."""

    _NAMES: ClassVar = {
        ROWWISE: BufferNames("_rowwise_data", "_rowwise_scale_inv", "_amax_rowwise"),
        COLUMNWISE: BufferNames("_columnwise_data", "_columnwise_scale_inv", "_amax_columnwise"),
    }
    _FLAGS: ClassVar = {
        "_fp4_dtype": DType.kFloat4E2M1,
        "_with_gemm_swizzled_scales": False,
        "_row_scaled_nvfp4": False,
        "_nvfp4_use_4over6": False,
        "_nvfp4_e4m3_max": 448,
        "_with_rht": False,
        "_is_2D_scaled": False,
    }
    _row_scaled_nvfp4: bool
    _nvfp4_e4m3_max: int
    _is_2D_scaled: bool

    def _format(self) -> Format:
        name = nvfp4_name(self._is_2D_scaled, self._row_scaled_nvfp4)
        if self._nvfp4_e4m3_max == 448:
            return get_format(name)
        return get_format(f"{name}:{four_over_six_rule(self._nvfp4_e4m3_max, 'MAE')}")

    def _amax_shape(self, axis: int) -> tuple[int]:
        return (as_matrix(self._shape)[1 - axis] if self._row_scaled_nvfp4 else 1,)

    def _allocate(self, format: Format, axis: int, device: Any, pinned: bool = False) -> None:
        super()._allocate(format, axis, device, pinned)
        name, other_name = self._NAMES[axis].amax, self._NAMES[1 - axis].amax
        if self._row_scaled_nvfp4:
            options: dict[str, Any] = {"device": device, "pin_memory": pinned}
            setattr(self, name, torch.zeros(self._amax_shape(axis), dtype=torch.float32, **options))
            return
        other = getattr(self, other_name)
        # One pass finds the maxima, and writes them in place if they are one tensor or neighbours.
        if other is not None and not self._with_rht:
            setattr(self, name, other)
            return
        pair = torch.zeros(2, 1, dtype=torch.float32, device=device, pin_memory=pinned)
        setattr(self, name, pair[1 - axis])  # the rowwise maximum comes first
        if other is not None:
            setattr(self, other_name, pair[axis].copy_(other))

    def _view_to_decode(self, axis: int) -> QuantizedTensor:
        amax = self._checked_buffer(self._NAMES[axis].amax, self._amax_shape(axis)).view(-1, 1)
        # A GPU would divide by a number through its reciprocal.
        divisor = torch.full_like(amax, self._format().tensor_range)
        return self._view(axis, tensor_scale=amax / divisor)


class Float8BlockwiseQTensorStorage(QuantizedTensorStorage):
    """FP8 in blocks of 1x128 or 128x128. It takes `rowwise_data`, `rowwise_scale_inv`, the same
    for `columnwise`, `fp8_dtype` and `is_2D_scaled`."""

    _FLAGS: ClassVar = {"_fp8_dtype": DType.kFloat8E4M3, "_is_2D_scaled": True}
    _fp8_dtype: DType
    _is_2D_scaled: bool

    def _format(self) -> Format:
        return blockwise_format(self._fp8_dtype, self._is_2D_scaled, "exact")


def blockwise_format(dtype: DType, is_square: bool, rule: str) -> Format:
    return get_format(fp8_name(f"fp8_{128 if is_square else 1}x128:{rule}", dtype))


class Float8TensorStorage(QuantizedTensorStorage):
    """FP8 with one scale. It takes `data`, `data_transpose`, `fp8_scale_inv` and `fp8_dtype`."""

    _NAMES: ClassVar = {
        ROWWISE: BufferNames("_data", "_scale_inv"),
        COLUMNWISE: BufferNames("_transpose", "_scale_inv"),
    }
    _FLAGS: ClassVar = {"_fp8_dtype": DType.kFloat8E4M3, "_transpose_invalid": False}
    _fp8_dtype: DType

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, **fields: Unpack[Fields]
    ) -> None:
        attributes = {"fp8_scale_inv": "scale_inv", "data_transpose": "transpose"}
        renamed: Any = {attributes.get(name, name): value for name, value in fields.items()}
        super().__init__(shape, dtype, **renamed)
        self._transpose_invalid: bool = not self._has(COLUMNWISE)

    def _format(self) -> Format:
        return get_format(fp8_name("fp8", self._fp8_dtype))

    def _has(self, axis: int) -> bool:
        return super()._has(axis) and not (axis == COLUMNWISE and self._transpose_invalid)

    def _allocate(self, format: Format, axis: int, device: Any, pinned: bool = False) -> None:
        super()._allocate(format, axis, device, pinned)
        self._transpose_invalid &= axis == ROWWISE

    def _drop(self, axis: int) -> None:
        super()._drop(axis)
        self._transpose_invalid |= axis == COLUMNWISE
