"""`MultiheadAttention`: the projections around `DotProductAttention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..dtypes import refuse
from ..modules import LayerNorm, LayerNormLinear, Linear, RMSNorm
from ..modules.extra_state import Stateless
from . import rope
from .dot_product import DotProductAttention, Mask, size_of
from .layouts import check_choice
from .masks import Window

#: The angles of queries and keys, or those of each.
Angles = Tensor | tuple[Tensor, Tensor]
NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}


class L2Normalization(Stateless):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return (x * (x.float().square().sum(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


class MultiheadAttention(torch.nn.Module):
    """Self- or cross-attention with its projections, which `autocast` quantizes.

    Arguments that are not listed go to `DotProductAttention` and to the linear layers.

    Args:
        input_layernorm: normalizes the input, in the projection of the queries.
        fuse_qkv_params: keeps one weight for queries, keys and values, and not three.
        qkv_weight_interleaved: that weight has the queries, key and value of a group side by side.
        set_parallel_mode: divides the heads among the ranks of `tp_group`.
        qk_norm_type: `"RMSNorm"`, `"LayerNorm"` or `"L2Normalization"` of each query and key.
        return_bias, return_layernorm_output: add those to the result, which is then a tuple.
        seq_length, micro_batch_size: have no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Callable[..., Any] | None = None,
        output_layer_init_method: Callable[..., Any] | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Any = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        if ub_overlap_ag or ub_overlap_rs or ub_overlap_rs_dgrad or ub_bulk_dgrad or ub_bulk_wgrad:
            raise refuse("overlapped communication (ub_overlap_* and ub_bulk_*)")
        self.tp_group, self.tp_size = tp_group, size_of(tp_group, tp_size)
        if self.tp_size > 1 and not set_parallel_mode:
            raise ValueError(f"tp_size={self.tp_size} needs set_parallel_mode=True")
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.qkv_format, self.attention_type = qkv_format, attention_type
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.input_layernorm, self.return_bias = input_layernorm, return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope
        self.layer_number, self.name = layer_number or 1, name
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        features = kv_channels or hidden_size // num_attention_heads
        self.hidden_size_per_attention_head = features
        self.hidden_size_q = features * num_attention_heads
        self.hidden_size_kv = features * self.num_gqa_groups

        core = DotProductAttention(
            num_attention_heads,
            features,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            sequence_parallel=sequence_parallel,
            tp_size=tp_size,
            get_rng_state_tracker=get_rng_state_tracker,
            tp_group=tp_group,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
        )
        placement: dict[str, Any] = {"params_dtype": params_dtype, "device": device}
        self.q_norm = _head_norm(qk_norm_type, features, qk_norm_eps, placement)
        self.k_norm = _head_norm(qk_norm_type, features, qk_norm_eps, placement)
        shared: dict[str, Any] = placement | {
            "sequence_parallel": sequence_parallel,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": self.tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
        }

        def projection(parts: dict[str, int], normalizes: bool, splits: bool = True) -> Any:
            options: dict[str, Any] = shared | {
                "init_method": init_method,
                "parallel_mode": "column" if set_parallel_mode else None,
                "parameters_split": parts if splits and not fuse_qkv_params else None,
            }
            if not normalizes:
                return Linear(hidden_size, sum(parts.values()), **options)
            return LayerNormLinear(
                hidden_size,
                sum(parts.values()),
                layernorm_epsilon,
                normalization=normalization,
                return_layernorm_output=return_layernorm_output,
                zero_centered_gamma=zero_centered_gamma,
                **options,
            )

        query = {"query": self.hidden_size_q}
        key_value = {"key": self.hidden_size_kv, "value": self.hidden_size_kv}
        if attention_type == "self":
            self._first_name = "layernorm_qkv" if input_layernorm else "qkv"
            self.add_module(self._first_name, projection(query | key_value, input_layernorm))
        else:
            self._first_name = "layernorm_query" if input_layernorm else "query_layer"
            self.add_module(self._first_name, projection(query, input_layernorm, input_layernorm))
            self.key_value = projection(key_value, False)
        self.core_attention = core
        self.proj = Linear(
            self.hidden_size_q,
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            **shared,
        )

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Give the group to a module that was built with only `tp_size`."""
        self.tp_group = tp_group
        pass_group_on(self, tp_group)

    def set_context_parallel_group(self, *arguments: Any, **options: Any) -> None:
        """Raises for a group of several ranks."""
        self.core_attention.set_context_parallel_group(*arguments, **options)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask | None = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Angles | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> Any:
        """Cross-attention takes its keys and values from `encoder_output`."""
        if self.attention_type == "cross" and encoder_output is None:
            raise ValueError("cross-attention needs encoder_output")
        first = getattr(self, self._first_name)(hidden_states, is_first_microbatch)
        returns_norm = self.input_layernorm and self.return_layernorm_output
        projected, *normalized = first if returns_norm else (first,)
        group = self.num_attention_heads // self.num_gqa_groups
        if self.attention_type == "self":
            q, k, v = self._split_heads(projected, (group, 1, 1))
        else:
            q = projected.unflatten(-1, (-1, self.hidden_size_per_attention_head))
            k, v = self._split_heads(self.key_value(encoder_output, is_first_microbatch), (1, 1))

        if self.qk_norm_before_rope:
            q, k = self._normalize(q, k)
        if rotary_pos_emb is not None:
            starts_q = cu_seqlens_q if cu_seqlens_q_padded is None else cu_seqlens_q_padded
            starts_kv = cu_seqlens_kv if cu_seqlens_kv_padded is None else cu_seqlens_kv_padded
            q, k = self._rotate(q, k, rotary_pos_emb, starts_q, starts_kv)
        if not self.qk_norm_before_rope:
            q, k = self._normalize(q, k)

        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        context = self.core_attention(
            q,
            k,
            v,
            attention_mask,
            qkv_format=self.qkv_format,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            attn_mask_type=attn_mask_type or self.attn_mask_type,
            window_size=window_size or self.window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            checkpoint_core_attention=checkpoint_core_attention,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            inference_params=inference_params,
        )
        out = self.proj(context, is_first_microbatch)
        if self.return_bias:
            return *out, *normalized
        return (out, *normalized) if normalized else out

    def _split_heads(self, projected: Tensor, shares: tuple[int, ...]) -> list[Tensor]:
        """Into tensors that have `shares` heads of each group."""
        features = self.hidden_size_per_attention_head
        if self.qkv_weight_interleaved:
            groups = projected.unflatten(-1, (-1, sum(shares), features))
            return [heads.flatten(-3, -2) for heads in groups.split(shares, -2)]
        count = self.num_gqa_groups // self.tp_size
        return list(projected.unflatten(-1, (-1, features)).split([n * count for n in shares], -2))

    def _normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm is None or self.k_norm is None:
            return q, k
        return self.q_norm(q), self.k_norm(k)

    def _rotate(
        self, q: Tensor, k: Tensor, freqs: Angles, starts_q: Tensor | None, starts_kv: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        of_q, of_k = (freqs, freqs) if isinstance(freqs, Tensor) else freqs
        layout, interleaved = self.qkv_format, self.rotary_pos_interleaved
        angles = rope.angles_for(q, of_q, layout, starts_q)
        if of_q is of_k and starts_q is starts_kv and q.shape[:-2] == k.shape[:-2]:
            return rope.rotate_pair(q, k, angles, layout, interleaved)
        q = rope.rotate_one(q, angles, layout, interleaved)
        return q, rope.rotate_one(
            k, rope.angles_for(k, of_k, layout, starts_kv), layout, interleaved
        )


def _head_norm(
    kind: str | None, features: int, eps: float, placement: dict[str, Any]
) -> torch.nn.Module | None:
    if kind is None:
        return None
    check_choice("qk_norm_type", kind, (*NORMS, "L2Normalization"))
    return NORMS[kind](features, eps, **placement) if kind in NORMS else L2Normalization(eps)


def pass_group_on(module: torch.nn.Module, tp_group: Any) -> None:
    for child in module.children():
        if setter := getattr(child, "set_tensor_parallel_group", None):
            setter(tp_group)
