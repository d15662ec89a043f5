"""What `LayerNormLinear` and `LayerNormMLP` share: the norm before their first GEMM."""

import torch
from torch import Tensor

from ...nn.stacks import Norm
from .base import TransformerEngineBaseModule
from .normalize import gain, normalize
from .parameters import Origin, norm_init

_NAMES = "layer_norm_weight", "layer_norm_bias"


class Normed(TransformerEngineBaseModule):
    def _add_norm(
        self, size: int, eps: float, normalization: str, zero_centered_gamma: bool, like: Tensor
    ) -> None:
        if normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(
                f"normalization must be 'LayerNorm' or 'RMSNorm', got {normalization!r}"
            )
        self.eps, self.normalization = eps, normalization
        self.zero_centered_gamma = zero_centered_gamma
        attributes = {"sequence_parallel": self.sequence_parallel}
        origin = Origin(norm_init(zero_centered_gamma), attributes)
        self._add("layer_norm_weight", like.new_empty(size), origin)
        if normalization == "LayerNorm":
            self._add_bias("layer_norm_bias", size, like, attributes)
        else:
            self.register_parameter("layer_norm_bias", None)

    def _set_norm_output(self, is_returned: bool, is_gathered: bool) -> None:
        self.return_layernorm_output = is_returned
        self.return_layernorm_output_gathered = is_returned and is_gathered

    def _normalized(self, x: Tensor) -> tuple[Tensor, Norm | None]:
        """The norm of x. Or x itself and the norm, where the step can compute it in its cast."""
        weight, bias = self._tensors(_NAMES)
        if x.shape[-1:] != weight.shape:
            raise ValueError(
                f"the input must have {len(weight)} features, got shape {tuple(x.shape)}"
            )
        weight = gain(weight, self.zero_centered_gamma)
        # Between ranks the norm's result is exchanged, and an `eps` keeps rows of padding zero.
        can_fuse = self.fp8 and bias is None and self.tp_size == 1 and self.eps > 0
        if can_fuse and not self.return_layernorm_output:
            return x, Norm(weight, self.eps)
        dtype: torch.dtype = self.activation_dtype or x.dtype
        return normalize(x.to(dtype), weight, bias, self.eps), None

    def _norm_output(self, local: Tensor, entered: Tensor) -> list[Tensor]:
        """As a list of further results. `entered` is what the first GEMM reads."""
        if not self.return_layernorm_output:
            return []
        is_gathered = self.return_layernorm_output_gathered and self.sequence_parallel
        return [entered if is_gathered else local]
