"""Transformer Engine's `Linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...torch_private import disable_dynamo
from .parameters import Device, Init
from .projection import ParametersSplit, Projection


class Linear(Projection):
    """`x @ weight.T + bias`, in the formats of `autocast`'s recipe, and outside it a plain layer.

    `TransformerEngineBaseModule` describes most arguments.

    Args:
        parallel_mode: "column" shards `out_features` over the ranks, and "row" `in_features`.
        parameters_split: names, or a dict of sizes. The rows of the one GEMM are then the
            parameters `<name>_weight` and `<name>_bias`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: ParametersSplit = None,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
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
            ub_bulk_dgrad=ub_bulk_dgrad,
            ub_bulk_wgrad=ub_bulk_wgrad,
        )
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.ub_name, self.save_original_input = ub_name, save_original_input
        self._set_features(in_features, out_features, parallel_mode)
        self._set_bias(bias, return_bias)
        like = self._like(device, params_dtype)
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
        """Under `autocast`, `fp8_output` quantizes the result, and `fp8_grad` is refused."""
        weights = self._tensors(self.weight_names)
        x = self._enter_ranks(self._begin(inp, weights[0]))
        results = self._project(x, weights, None, is_first_microbatch, fp8_output, fp8_grad)
        return tuple(results) if self.return_bias else results[0]
