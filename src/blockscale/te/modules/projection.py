"""What `Linear` and `LayerNormLinear` share: one GEMM, whose rows may be several parameters."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...nn.stacks import Norm, run_layers
from ..dtypes import refuse
from . import parallel
from .gemms import Gemm
from .parameters import Init
from .quantized_weights import quantizer_of
from .sharded import Sharded
from .weights import neighbours

ParametersSplit = Sequence[str] | Mapping[str, int] | None


def _sizes_by_prefix(split: ParametersSplit, out_features: int) -> dict[str, int]:
    if split is None:
        return {"": out_features}
    if isinstance(split, str) or not all(isinstance(name, str) for name in split):
        raise TypeError(f"parameters_split must be names, or a dict of sizes, got {split!r}")
    if not isinstance(split, Mapping):
        split = {name: out_features // len(split) for name in split}
    sizes = {f"{name.rstrip('_')}_": size for name, size in split.items()}
    if not sizes or sum(sizes.values()) != out_features:
        raise ValueError(
            f"parameters_split must share out_features={out_features}, and its parts have "
            f"{[*sizes.values()]}"
        )
    return sizes


class Projection(Sharded):
    def _add_projection(self, split: ParametersSplit, init: Init | None, like: Tensor) -> None:
        ranks = self.tp_size if self.parallel_mode == "column" else 1
        parts = _sizes_by_prefix(split, self.out_features * ranks)
        if len(parts) > 1 and self.primary_weights_in_fp8:
            raise refuse(
                "parameters_split under quantized_model_init (attention needs fuse_qkv_params=True)"
            )
        self.weight_names = [f"{prefix}weight" for prefix in parts]
        self.bias_names = [f"{prefix}bias" for prefix in parts]
        sizes = [parallel.shard_size("a part's size", size, ranks) for size in parts.values()]
        self.parameter_split_sizes = sizes
        weights = neighbours(sizes, self.in_features, dtype=like.dtype, device=like.device)
        for name, values in zip(self.weight_names, weights, strict=True):
            self._add_weight(name, values, init, self._weight_attributes())
        for name, size in zip(self.bias_names, sizes, strict=True):
            self._add_bias(name, size if self.use_bias else None, like, self._bias_attributes())
        self._gemms.append(Gemm())

    def _enter_ranks(self, x: Tensor) -> Tensor:
        if self.tp_size > 1 and self.parallel_mode == "column":
            return parallel.before_columns(x, self._ranks(), self.sequence_parallel)
        return x

    def _project(
        self,
        x: Tensor,
        weights: list[Tensor],
        norm: Norm | None,
        is_first: bool | None,
        fp8_output: bool,
        fp8_grad: bool,
    ) -> list[Tensor]:
        """The result, and the bias if that is returned. `x` has passed `_enter_ranks`."""
        is_parallel = self.tp_size > 1 and self.parallel_mode is not None
        axis = int(self.parallel_mode == "row") if is_parallel else None
        biases = self._tensors(self.bias_names) if self.apply_bias and axis != 1 else []
        (gemm,) = self._gemms
        if not self.fp8:
            y = self._plain(x, gemm, weights, biases, is_first)
        elif fp8_grad:
            raise refuse("fp8_grad=True")
        else:
            (y,) = run_layers(x, [self._stack(gemm, weights, biases, axis, is_first)], norm)
        if axis == 1:
            y = parallel.after_rows(y, self._ranks(), self.sequence_parallel)
            y = y + self._bias(y.dtype) if self.apply_bias else y
        if fp8_output and self.fp8:
            assert gemm._recipe.input is not None
            y = quantizer_of(gemm._recipe.input, columnwise=False)(y)
        return [y, self._bias(y.dtype)] if self.return_bias else [y]

    def _bias(self, dtype: torch.dtype) -> Tensor:
        first, *others = self._tensors(self.bias_names)
        return (torch.cat([first, *others]) if others else first).to(dtype)
