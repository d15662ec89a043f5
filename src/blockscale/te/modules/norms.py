"""Transformer Engine's `LayerNorm` and `RMSNorm`."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor

from ...checks import check_input
from ...nn.stacks import result_dtype
from ...torch_private import disable_dynamo
from .extra_state import Stateless
from .normalize import gain, normalize
from .parameters import MODULE_NAME, Device, device_or_default, materialized, norm_init
from .quantized_weights import decoded


class _Norm(Stateless):
    _HAS_BIAS: ClassVar[bool]
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        super().__init__()
        shape = hidden_size if normalized_shape is None else normalized_shape
        if shape is None or None not in (hidden_size, normalized_shape):
            raise TypeError("give either normalized_shape or hidden_size, which is its old name")
        if None not in (dtype, params_dtype):
            raise TypeError("give either dtype or params_dtype, which is its old name")
        self.__module__ = MODULE_NAME
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.sequence_parallel = sequence_parallel
        shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        like = torch.empty(0, dtype=dtype or params_dtype, device=device_or_default(device))
        self.weight = torch.nn.Parameter(like.new_empty(shape))
        if self._HAS_BIAS:
            self.bias = torch.nn.Parameter(like.new_empty(shape))
        self.reset_parameters(defer_init=like.is_meta)

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        """Give the parameters their first values. Those on "meta" move to the default device."""
        if defer_init:
            return
        inits = {"weight": norm_init(self.zero_centered_gamma), "bias": torch.nn.init.zeros_}
        for name in ("weight", "bias")[: 1 + self._HAS_BIAS]:
            setattr(self, name, parameter := materialized(getattr(self, name)))
            inits[name](parameter)
            if self.sequence_parallel is not None:
                vars(parameter).update(sequence_parallel=self.sequence_parallel)

    @disable_dynamo
    def forward(self, input: Tensor) -> Tensor:
        """The result has the dtype of `torch.autocast`, or else the weight's."""
        x, weight = decoded(input), self.weight
        check_input(x)
        bias, axes = self.bias if self._HAS_BIAS else None, weight.dim()
        if x.shape[-axes:] != weight.shape:
            raise ValueError(
                f"the input's shape must end in {tuple(weight.shape)}, got {tuple(x.shape)}"
            )
        x, weight = x.to(result_dtype(weight)), gain(weight, self.zero_centered_gamma)
        if axes == 1:
            return normalize(x, weight, bias, self.eps)
        bias = None if bias is None else bias.flatten()
        return normalize(x.flatten(-axes), weight.flatten(), bias, self.eps).view(x.shape)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.eps}"


class LayerNorm(_Norm):
    """The layer norm over the last axes, which have `normalized_shape`.

    Args:
        sequence_parallel: becomes an attribute of the parameters, for the caller to read.
        zero_centered_gamma: multiplies by `1 + weight`.
        hidden_size, params_dtype: the old names of `normalized_shape` and `dtype`.
        device: by default the GPU, if there is one.
        sm_margin: has no effect.
    """

    _HAS_BIAS = True


class RMSNorm(_Norm):
    """The RMS norm, with the arguments of `LayerNorm`, and no bias."""

    _HAS_BIAS = False
