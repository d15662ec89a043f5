"""The five quantizers, each of which names a format and the options of its cast."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..checks import check_scalar, check_tensor
from ..formats import Format, Hadamard, get_format
from ..jobs.casts import Options
from ..layouts import DIRECTIONS, matrix_shape
from ..ops.casts.options import Rounding, TensorOptions, gather
from ..ops.planning.plans import is_eager
from ..torch_private import foreach_copy
from . import storages, tensors
from .buffers import COLUMNWISE, ROWWISE, checked_sizes
from .casting import LOST_GROUP, Quantizer, Targets
from .dtypes import DType, four_over_six_rule, fp8_name, nvfp4_name

__all__ = [
    "Float8BlockQuantizer",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "MXFP8Quantizer",
    "NVFP4Quantizer",
]


def reduce_over_ranks(maxima: Tensor, group: Any) -> None:
    if group == LOST_GROUP:
        raise RuntimeError("a saved quantizer has no process group; set its amax_reduction_group")
    torch.distributed.all_reduce(maxima, torch.distributed.ReduceOp.MAX, group)


class _BlockQuantizer(Quantizer):
    def get_scale_shape(self, shape: Sequence[int], columnwise: bool) -> tuple[int, ...]:
        """The padded shape of one direction's scales, for a tensor of `shape`."""
        axis = COLUMNWISE if columnwise else ROWWISE
        padded, _ = self._STORAGE._scale_shapes(self._format(), checked_sizes(shape), axis)
        return padded

    def get_columnwise_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the columnwise elements of a tensor of `shape`, before any packing."""
        shape = checked_sizes(shape)
        if not (shape and self._STORAGE._TRANSPOSES):
            return shape
        is_packed = self._format().element.bits < 8
        return matrix_shape(shape)[::-1] if is_packed else (shape[-1], *shape[:-1])

    def is_quantizable(self, inp: Tensor) -> bool:
        """Whether Transformer Engine could cast `inp`. The casts here take any shape."""
        side = self._format().block_length
        return inp.dim() >= 2 and all(size % side == 0 for size in matrix_shape(inp.shape))


class MXFP8Quantizer(_BlockQuantizer):
    """MXFP8 with `fp8_dtype` elements, in blocks of 32 or, `with_2d_quantization`, of 32x32."""

    _TENSOR, _STORAGE = tensors.MXFP8Tensor, storages.MXFP8TensorStorage

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_2d_quantization: bool = False,
    ) -> None:
        self.dtype, self.with_2d_quantization = fp8_dtype, with_2d_quantization
        super().__init__(rowwise=rowwise, columnwise=columnwise)

    def _format(self) -> Format:
        name = "mxfp8_32x32" if self.with_2d_quantization else "mxfp8"
        return get_format(fp8_name(name, self.dtype))


class Float8BlockQuantizer(_BlockQuantizer):
    """FP8 with fp32 scales, in blocks of 128x128 or, with `block_scaling_dim=1`, of 1x128.

    `force_pow_2_scales` rounds the scales to powers of two. `amax_epsilon` is the least maximum
    that a block is scaled by.
    """

    _TENSOR, _STORAGE = tensors.Float8BlockwiseQTensor, storages.Float8BlockwiseQTensorStorage

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool,
        columnwise: bool,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        self.dtype, self.amax_epsilon = fp8_dtype, amax_epsilon
        self.force_pow_2_scales, self.block_scaling_dim = force_pow_2_scales, block_scaling_dim
        super().__init__(rowwise=rowwise, columnwise=columnwise)

    def _format(self) -> Format:
        if self.block_scaling_dim not in (1, 2):
            raise ValueError(f"block_scaling_dim must be 1 or 2, got {self.block_scaling_dim!r}")
        rule = "pow2" if self.force_pow_2_scales else "exact"
        return storages.blockwise_format(self.dtype, self.block_scaling_dim == 2, rule)

    def _flags(self) -> dict[str, Any]:
        return {"_fp8_dtype": self.dtype, "_is_2D_scaled": self.block_scaling_dim == 2}

    def _cast_options(self, x: Tensor, targets: Targets, skip: Tensor | None) -> TensorOptions:
        if not self.amax_epsilon:
            return gather(x, skip=skip)
        least = torch.full((), self.amax_epsilon, dtype=torch.float32, device=x.device)
        return gather(x, skip=skip, min_amax=least)


class NVFP4Quantizer(_BlockQuantizer):
    """NVFP4, in blocks of 16 or, `with_2d_quantization`, of 16x16.

    Args:
        with_amax_reduction: takes the maximum over all ranks of `amax_reduction_group`.
        with_rht: transforms columnwise blocks by a Hadamard matrix. It needs `with_post_rht_amax`.
        stochastic_rounding: rounds the elements at random, with torch's default generator.
        nvfp4_use_4over6: maps each block's maximum to 4 or to 6, whichever errs less.
        nvfp4_e4m3_max, nvfp4_4over6_err_mode: for that, the scale of the largest block (448 or
            256), and whether errors are absolute ("MAE") or squared ("MSE").
        row_scaled_nvfp4: takes a maximum for each row and, columnwise, for each column.
        with_random_sign_mask: negates some of the inputs of the Hadamard transform.
    """

    _TENSOR, _STORAGE = tensors.NVFP4Tensor, storages.NVFP4TensorStorage

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
        nvfp4_4over6_err_mode: str = "MAE",
        with_random_sign_mask: bool = True,
    ) -> None:
        self.dtype, self.with_2d_quantization = fp4_dtype, with_2d_quantization
        self.with_amax_reduction = with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.with_rht, self.with_post_rht_amax = with_rht, with_post_rht_amax
        self.with_random_sign_mask = with_random_sign_mask
        self.stochastic_rounding, self.row_scaled_nvfp4 = stochastic_rounding, row_scaled_nvfp4
        self.nvfp4_use_4over6, self.nvfp4_4over6_err_mode = nvfp4_use_4over6, nvfp4_4over6_err_mode
        self.nvfp4_e4m3_max = nvfp4_e4m3_max if nvfp4_use_4over6 else 448
        super().__init__(rowwise=rowwise, columnwise=columnwise)

    def _format(self) -> Format:
        if self.dtype != DType.kFloat4E2M1:
            raise ValueError(f"fp4_dtype must be DType.kFloat4E2M1, got {self.dtype!r}")
        name = nvfp4_name(self.with_2d_quantization, self.row_scaled_nvfp4)
        if self.row_scaled_nvfp4 and (
            self.with_rht or self.stochastic_rounding or self.with_amax_reduction
        ):
            raise ValueError(
                "row_scaled_nvfp4 cannot go with with_rht, stochastic_rounding or "
                "with_amax_reduction"
            )
        if not self.nvfp4_use_4over6:
            return get_format(name)
        if self.with_rht or self.stochastic_rounding:
            raise ValueError("nvfp4_use_4over6 cannot go with with_rht or stochastic_rounding")
        return get_format(
            f"{name}:{four_over_six_rule(self.nvfp4_e4m3_max, self.nvfp4_4over6_err_mode)}"
        )

    def _has_hadamard(self) -> Hadamard:
        if not (self.with_rht and self.columnwise_usage):
            return False
        return True if self.with_random_sign_mask else "unsigned"

    def _check_transform(self) -> None:
        if self.with_rht and not self.with_post_rht_amax:
            raise ValueError("with_rht=True needs with_post_rht_amax=True")

    def _flags(self) -> dict[str, Any]:
        return {
            "_row_scaled_nvfp4": self.row_scaled_nvfp4,
            "_nvfp4_use_4over6": self.nvfp4_use_4over6,
            "_nvfp4_e4m3_max": self.nvfp4_e4m3_max if self.nvfp4_use_4over6 else 448,
            "_with_rht": self._has_hadamard(),
            "_is_2D_scaled": self.with_2d_quantization,
        }

    def _attributes(self, dst: Any) -> tuple[Any, ...]:
        """The rule of four over six also depends on an environment variable."""
        return *super()._attributes(dst), self.nvfp4_use_4over6 and self._format()

    def _amax_buffers(self, dst: Any) -> tuple[list[Tensor], Tensor | None]:
        """The distinct buffers of maxima, and a vector that spans them if a kernel can fill it."""
        if self._has_hadamard() and dst._amax_columnwise is dst._amax_rowwise:
            dst._amax_columnwise = dst._amax_rowwise.clone()
        names = [dst._NAMES[axis].amax for axis in self._axes()]
        if self.row_scaled_nvfp4:
            for axis, name in zip(self._axes(), names, strict=True):
                buffer = dst._checked_buffer(name, dst._amax_shape(axis))
                check_tensor(name, buffer, (torch.float32,), dst._device())
            return [getattr(dst, name) for name in names], None
        for name in names:
            check_scalar(name, getattr(dst, name), (torch.float32,), dst._device())
        first, last = getattr(dst, names[0]), getattr(dst, names[-1])
        if first is last:
            return [first], first.view(1)
        is_pair = self._has_hadamard() and first.untyped_storage() is last.untyped_storage()
        is_pair = is_pair and last.storage_offset() == first.storage_offset() + 1
        return [first, last], first.as_strided((2,), (1,)) if is_pair else None

    def _cast_options(self, x: Tensor, targets: Targets, skip: Tensor | None) -> TensorOptions:
        self._check_transform()
        buffers, vector = targets.amax_buffers
        in_place = vector is not None and skip is None
        if in_place and not self.with_amax_reduction and is_eager(x) and x.numel():
            # The cast finds the maxima itself, which saves a second call.
            seed = gather(x, rounding="stochastic").seed if self.stochastic_rounding else None
            return Options(seed=seed, maxima_out=vector)

        hadamard = self._has_hadamard()
        direction: Any = "both" if hadamard and self.rowwise_usage else "columnwise"
        maxima: Sequence[Tensor] = buffers
        if self.row_scaled_nvfp4:
            direction = "both" if len(buffers) == 2 else DIRECTIONS[self._axes()[0]]
            maxima = ops.amax(x, False, direction, per_line=True).split([*map(len, buffers)])
        else:
            found = ops.amax(x, hadamard, direction, out=vector if in_place else None)
            if self.with_amax_reduction:
                reduce_over_ranks(found, self.amax_reduction_group)
            if not in_place:
                maxima = found.view(-1, 1).expand(len(buffers), 1).unbind()
        if skip is not None:
            for old, new in zip(buffers, maxima, strict=True):
                torch.where(skip.view(()) != 0, old, new.view(old.shape), out=old)
        elif not in_place:
            foreach_copy(buffers, list(maxima))
        amax = maxima if direction == "both" else maxima[0]
        rounding: Rounding = "stochastic" if self.stochastic_rounding else "nearest"
        return gather(x, amax, rounding=rounding, skip=skip)


class Float8Quantizer(Quantizer):
    """FP8 with delayed scaling: a cast multiplies by `scale`, and raises `amax` to the input's
    maximum. Both are one fp32 element on the input's device."""

    _TENSOR, _STORAGE = tensors.Float8Tensor, storages.Float8TensorStorage

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        self.scale, self.amax, self.dtype = scale, amax, fp8_dtype
        super().__init__(rowwise=rowwise, columnwise=columnwise)

    def _format(self) -> Format:
        return get_format(fp8_name("fp8", self.dtype))

    def _cast_options(self, x: Tensor, targets: Targets, skip: Tensor | None) -> TensorOptions:
        return gather(x, scale=self.scale, amax_out=self.amax, skip=skip)


class Float8CurrentScalingQuantizer(Quantizer):
    """FP8 with one scale, from the input's maximum.

    Args:
        with_amax_reduction: takes the maximum over all ranks of `amax_reduction_group`.
        force_pow_2_scales: rounds the scale to a power of two.
        amax_epsilon: the least maximum that is used.
        device, use_existing_amax, scale, amax: have no effect, as in Transformer Engine.
    """

    _TENSOR, _STORAGE = tensors.Float8Tensor, storages.Float8TensorStorage

    def __init__(
        self,
        fp8_dtype: DType,
        device: Any,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        use_existing_amax: bool = False,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        scale: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> None:
        if use_existing_amax or scale is not None or amax is not None:
            message = "use_existing_amax, scale and amax are deprecated, and have no effect"
            warnings.warn(message, DeprecationWarning, stacklevel=2)
        self.dtype, self.with_amax_reduction = fp8_dtype, with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon
        super().__init__(rowwise=rowwise, columnwise=columnwise)

    def _format(self) -> Format:
        return get_format(fp8_name("fp8", self.dtype) + ":pow2" * bool(self.force_pow_2_scales))

    def _cast_options(self, x: Tensor, targets: Targets, skip: Tensor | None) -> TensorOptions:
        if not (self.with_amax_reduction or self.amax_epsilon):
            return gather(x, skip=skip)
        found = ops.amax(x)
        if self.with_amax_reduction:
            reduce_over_ranks(found, self.amax_reduction_group)
        if self.amax_epsilon:
            found.clamp_(min=self.amax_epsilon)
        return gather(x, found, skip=skip)
