"""Transformer Engine's `LayerNormMLP`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...nn.stacks import Norm, run_layers
from ...torch_private import disable_dynamo
from .. import distributed
from . import parallel
from .activations import get_activation
from .gemms import Gemm
from .normed import Normed
from .parameters import Device, Init


class LayerNormMLP(Normed):
    """A norm, and two `Linear`s around an activation, with the arguments of `LayerNormLinear`.

    Args:
        activation: "gelu" (by tanh), "silu", or the gated "geglu" and "swiglu", which go straight
            into the next cast. Or "qgelu", "relu", "srelu", or the gated "glu", "qgeglu", "reglu",
            "sreglu" and "clamped_swiglu", which torch computes.
        activation_params: `limit`, `alpha` and `glu_linear_offset`, for "clamped_swiglu".
        output_layer_init_method: as `init_method`, for `fc2_weight`.
        set_parallel_mode: the ranks exchange the input and the result, as a column and a row
            `Linear` do. Without it they only shard `ffn_hidden_size`.
        checkpoint: keeps only the input, and computes the rest again in backward.
        seq_length, micro_batch_size: have no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: Init | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        output_layer_init_method: Init | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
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
        if self.sequence_parallel and not set_parallel_mode:
            raise ValueError("sequence_parallel=True needs set_parallel_mode=True")
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.get_rng_state_tracker = get_rng_state_tracker
        self.activation, self.activation_params = activation, activation_params
        self.set_parallel_mode, self.checkpoint = set_parallel_mode, checkpoint
        self._set_bias(bias, return_bias)
        self._set_norm_output(return_layernorm_output, return_layernorm_output_gathered)
        inner = parallel.shard_size("ffn_hidden_size", ffn_hidden_size, self.tp_size)
        self.size_per_partition = inner
        width = inner * (1 + get_activation(activation, activation_params).is_gated)

        like = self._like(device, params_dtype)
        rows, columns = parallel.sharded_along(0), parallel.sharded_along(1)
        replicated = {"sequence_parallel": self.sequence_parallel} if set_parallel_mode else {}
        self._add_norm(hidden_size, eps, normalization, zero_centered_gamma, like)
        self._add_weight("fc1_weight", like.new_empty(width, hidden_size), init_method, rows)
        self._add_bias("fc1_bias", width if bias else None, like, rows)
        second = like.new_empty(hidden_size, inner)
        self._add_weight("fc2_weight", second, output_layer_init_method, columns)
        self._add_bias("fc2_bias", hidden_size if bias else None, like, replicated)
        self._gemms += Gemm(), Gemm()
        self.reset_parameters(defer_init=like.is_meta)

    @disable_dynamo
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """The result, or a tuple of it, `fc2_bias` and the norm's result, as far as asked for."""
        if self.checkpoint and torch.is_grad_enabled():
            return distributed.checkpoint(self._run, inp, is_first_microbatch, use_reentrant=False)
        return self._run(inp, is_first_microbatch)

    def _run(self, inp: Tensor, is_first: bool | None) -> Any:
        weights = self._tensors(("fc1_weight", "fc2_weight"))
        local, norm = self._normalized(self._begin(inp, weights[0]))
        first_bias, last_bias = self._tensors(("fc1_bias", "fc2_bias"))
        is_parallel = self.set_parallel_mode and self.tp_size > 1
        biases = [first_bias] * self.use_bias, [last_bias] * (self.apply_bias and not is_parallel)
        if is_parallel:
            x = parallel.before_columns(local, self._ranks(), self.sequence_parallel)
            y = self._feed_forward(x, norm, weights, biases, (0, 1), is_first)
            y = parallel.after_rows(y, self._ranks(), self.sequence_parallel)
            y = y + last_bias.to(y.dtype) if self.apply_bias else y
        else:
            y = self._feed_forward(x := local, norm, weights, biases, (None, None), is_first)
        results = [y, last_bias.to(y.dtype)] if self.return_bias else [y]
        results += self._norm_output(local, x)
        return tuple(results) if len(results) > 1 else y

    def _feed_forward(
        self,
        x: Tensor,
        norm: Norm | None,
        weights: list[Tensor],
        biases: tuple[list[Tensor], list[Tensor]],
        sharded_axes: tuple[int | None, int | None],
        is_first: bool | None,
    ) -> Tensor:
        activation = get_activation(self.activation, self.activation_params)
        layers = zip(self._gemms, ([weight] for weight in weights), biases, strict=True)
        if not self.fp8:
            up, down = layers
            return self._plain(activation.compute(self._plain(x, *up, is_first)), *down, is_first)
        stacks = [
            self._stack(gemm, w, b, axis, is_first)
            for (gemm, w, b), axis in zip(layers, sharded_axes, strict=True)
        ]
        if activation.fused is not None:
            return run_layers(x, stacks, norm, activation.fused, activation.is_gated)[0]
        (hidden,) = run_layers(x, stacks[:1], norm)
        return run_layers(activation.compute(hidden), stacks[1:])[0]

    def extra_repr(self) -> str:
        return f"{self.normalization}, activation={self.activation}, bias={self.use_bias}"
