"""Transformer Engine's `LayerNormLinear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...torch_private import disable_dynamo
from .normed import Normed
from .parameters import Device, Init
from .projection import ParametersSplit, Projection


class LayerNormLinear(Normed, Projection):
    """A norm, and then a `Linear` with the same arguments.

    Args:
        normalization: "LayerNorm" or "RMSNorm".
        return_layernorm_output: returns the norm's result last. With `..._gathered` and sequence
            parallelism, it is that of all ranks.
        zero_centered_gamma: the norm multiplies by `1 + layer_norm_weight`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: ParametersSplit = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self._set_ranks(tp_group, tp_size, sequence_parallel)
        self._refuse_options(
            delay_wgrad_compute,
            symmetric_ar_type,
            ub_overlap_ag=ub_overlap_ag,
            ub_overlap_rs=ub_overlap_rs,
            ub_overlap_rs_dgrad=ub_overlap_rs_dgrad,
            ub_bulk_wgrad=ub_bulk_wgrad,
            ub_bulk_dgrad=ub_bulk_dgrad,
        )
        if parallel_mode == "row" and self.tp_size > 1:
            raise ValueError("parallel_mode='row' would part the features that the norm spans")
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.get_rng_state_tracker, self.ub_name = get_rng_state_tracker, ub_name
        self._set_features(in_features, out_features, parallel_mode)
        self._set_bias(bias, return_bias)
        self._set_norm_output(return_layernorm_output, return_layernorm_output_gathered)
        like = self._like(device, params_dtype)
        self._add_norm(in_features, eps, normalization, zero_centered_gamma, like)
        self._add_projection(parameters_split, init_method, like)
        self.reset_parameters(defer_init=like.is_meta)

    @disable_dynamo
    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        """The result, or a tuple of it, the bias and the norm's result, as far as asked for."""
        weights = self._tensors(self.weight_names)
        local, norm = self._normalized(self._begin(inp, weights[0]))
        x = self._enter_ranks(local)
        results = self._project(x, weights, norm, is_first_microbatch, fp8_output, fp8_grad)
        results += self._norm_output(local, x)
        return tuple(results) if len(results) > 1 else results[0]
