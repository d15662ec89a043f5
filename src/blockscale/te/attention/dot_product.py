"""`DotProductAttention`: Transformer Engine's arguments, checked and passed to `sdpa`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..distributed import checkpoint
from ..dtypes import refuse
from ..modules.extra_state import Stateless
from ..quantization import FP8GlobalStateManager
from . import masks
from .layouts import LAYOUTS, check_choice, heads_first, in_layout
from .masks import Band, Padding, Window
from .packed import attend_packed, spans_of
from .sdpa import Softmax, attend

#: One mask, or that of the queries and that of the keys.
Mask = Tensor | tuple[Tensor, Tensor]
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def size_of(group: Any, size: int) -> int:
    """Of a process group, which may be set later."""
    return size if group is None else torch.distributed.get_world_size(group)


def _refuse_given(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise refuse(f"{name} in attention")


def _refuse_fp8_attention() -> None:
    if FP8GlobalStateManager.is_fp8_enabled():
        for name in ("fp8_dpa", "fp8_mha"):
            if getattr(FP8GlobalStateManager.get_fp8_recipe(), name):
                raise refuse(f"FP8 attention ({name}=True)")


class DotProductAttention(Stateless):
    """`softmax(q k^T * softmax_scale + bias) v` in the inputs' precision, also under `autocast`.

    Args:
        num_attention_heads, num_gqa_groups: the heads of queries, and those of keys and values, on
            all `tp_size` ranks together.
        kv_channels: a head's features, or those of a key and of a value.
        qkv_format: `"sbhd"`, `"bshd"`, or `"thd"` for packed sequences.
        attn_mask_type: `"no_mask"`, `"causal"`, `"causal_bottom_right"`, `"padding"`,
            `"padding_causal"`, `"padding_causal_bottom_right"` or `"arbitrary"`.
        window_size: how many keys a query sees before the diagonal, and how many after it.
        bottom_right_diagonal: whether that diagonal ends at the last key, if no mask is causal.
        get_rng_state_tracker: gives the tracker that dropout forks, unless `sequence_parallel`.
        cp_group, softmax_type, return_max_logit: only the defaults are supported.
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        check_choice("qkv_format", qkv_format, LAYOUTS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        if softmax_type != "vanilla":
            raise refuse(f"softmax_type={softmax_type!r}")
        if return_max_logit:
            raise refuse("return_max_logit=True")
        DotProductAttention.set_context_parallel_group(
            self, cp_group, cp_global_ranks, cp_stream, cp_comm_type
        )
        self.tp_group, self.tp_size = tp_group, size_of(tp_group, tp_size)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        if num_attention_heads % self.num_gqa_groups or self.num_gqa_groups % self.tp_size:
            raise ValueError(
                f"num_gqa_groups={self.num_gqa_groups} must divide num_attention_heads="
                f"{num_attention_heads}, and be a multiple of tp_size={self.tp_size}"
            )
        self.num_gqa_groups_per_partition = self.num_gqa_groups // self.tp_size
        keys, values = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = keys, values
        self.softmax_scale = keys**-0.5 if softmax_scale is None else softmax_scale
        self.qkv_format, self.attention_type = qkv_format, attention_type
        self.attn_mask_type = masks.mask_type_of(attn_mask_type)
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        masks.band_of(self.attn_mask_type, window_size, bottom_right_diagonal)
        self.attention_dropout, self.sequence_parallel = attention_dropout, sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self.layer_number, self.name = layer_number or 1, name
        self.softmax_type, self.softmax_offset = softmax_type, None

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Heads are independent, so the group is only recorded."""
        self.tp_group = tp_group

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        """Raises for a group of several ranks."""
        groups = cp_group if isinstance(cp_group, list) else [cp_group]
        if any(size_of(group, 1) > 1 for group in groups):
            raise refuse("context parallelism (cp_group)")
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Transformer Engine's older checkpoints have the `_extra_state` in a submodule."""
        state_dict.pop(f"{prefix}fused_attention._extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Mask | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
    ) -> Tensor:
        """The result has the queries' layout, with the heads merged into its last axis.

        Args:
            attention_mask: is True where it hides. The mask types with padding take
                `[batch, 1, 1, tokens]`, or a pair of them for cross-attention. `"arbitrary"` takes
                any shape that broadcasts to `[batch, heads, queries, keys]`, and in fp32 so do a
                causal type and a window. Otherwise it is not read.
            cu_seqlens_q, cu_seqlens_kv: the cumulative lengths, in place of a padding mask.
            cu_seqlens_q_padded, cu_seqlens_kv_padded: where the sequences of `"thd"` start.
            core_attention_bias_type: `"no_bias"`, `"pre_scale_bias"`, `"post_scale_bias"` or
                `"alibi"`. `"thd"` takes no bias.
            qkv_layer, kv_layer: those tensors, stacked along `qkv_interleave_dim`.
            inference_params, score_mod: are not supported.
        """
        _refuse_fp8_attention()
        _refuse_given(
            inference_params=inference_params,
            score_mod=score_mod,
            score_mod_bprop=score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        layout = qkv_format or self.qkv_format
        check_choice("qkv_format", layout, LAYOUTS)
        given = [x for x in (query_layer, key_layer, value_layer) if x is not None]
        for stacked in (qkv_layer, kv_layer):
            given += () if stacked is None else stacked.unbind(qkv_interleave_dim)
        q, k, v = self._checked_heads(given, layout)
        _check_bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        mask_type = masks.mask_type_of(attn_mask_type or self.attn_mask_type)
        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        band = masks.band_of(mask_type, window_size or self.window_size, bottom_right_diagonal)
        softmax = Softmax(self.softmax_scale, self.attention_dropout if self.training else 0.0)

        if layout == "thd":
            if "padding" not in mask_type:
                raise ValueError(f"thd needs a mask type with padding, got {mask_type!r}")
            if core_attention_bias_type != "no_bias":
                raise refuse(f"core_attention_bias_type={core_attention_bias_type!r} with thd")
            q, k, v = given
            run = functools.partial(
                attend_packed,
                query_spans=spans_of("cu_seqlens_q", q, cu_seqlens_q, cu_seqlens_q_padded),
                key_spans=spans_of("cu_seqlens_kv", k, cu_seqlens_kv, cu_seqlens_kv_padded),
            )
            return self._run(run, (q, k, v), softmax, band, checkpoint_core_attention).flatten(-2)

        padding, hidden, bias = None, None, core_attention_bias
        if "padding" in mask_type:
            padding = self._padding(q, k, attention_mask, cu_seqlens_q, cu_seqlens_kv)
        elif mask_type == "arbitrary" and attention_mask is not None:
            hidden = masks.checked_boolean(attention_mask)
        elif q.dtype == torch.float32 and band.after is not None and attention_mask is not None:
            # In fp32 Transformer Engine has only its unfused path, which joins the two masks.
            is_tensor = isinstance(attention_mask, Tensor)
            hidden = masks.checked_boolean(attention_mask != 0 if is_tensor else attention_mask)
        if core_attention_bias_type == "alibi":
            bias = masks.alibi(q, k, band, padding, alibi_slopes)
        elif core_attention_bias_type == "pre_scale_bias" and bias is not None:
            bias = bias * softmax.scale
        dense = functools.partial(attend, padding=padding, hidden=hidden, bias=bias)
        out = self._run(dense, (q, k, v), softmax, band, checkpoint_core_attention)
        return in_layout(out, layout).flatten(-2).contiguous()

    def _checked_heads(self, given: list[Tensor], layout: str) -> tuple[Tensor, Tensor, Tensor]:
        if len(given) != 3:
            raise ValueError(f"attention takes queries, keys and values; got {len(given)} tensors")
        q, k, v = (heads_first(x, layout) for x in given)
        if not q.dtype == k.dtype == v.dtype:
            raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype}, {v.dtype}")
        groups = self.num_gqa_groups_per_partition
        keys, values = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        if (
            (q.shape[3], k.shape[3], v.shape[3]) != (keys, keys, values)
            or k.shape[:3] != v.shape[:3]
            or k.shape[:2] != (len(q), groups)
            or q.shape[1] % groups
        ):
            raise ValueError(
                f"in {layout}, k and v must have q's batch, one length and {groups} heads that "
                f"divide q's, and heads must have {keys}, {keys} and {values} features; got "
                f"{', '.join(str(tuple(x.shape)) for x in given)}"
            )
        return q, k, v

    def _padding(
        self, q: Tensor, k: Tensor, mask: Any, cu_q: Tensor | None, cu_kv: Tensor | None
    ) -> Padding:
        is_pair = isinstance(mask, (tuple, list))
        if self.attention_type == "cross" and mask is not None and not is_pair:
            raise ValueError("padding in cross-attention takes two masks: of queries, and of keys")
        of_queries, of_keys = mask if is_pair else (mask, mask)
        if cu_kv is None and self.attention_type == "self":
            cu_kv = cu_q
        return Padding(masks.real_tokens(q, of_queries, cu_q), masks.real_tokens(k, of_keys, cu_kv))

    def _run(
        self,
        function: Callable[..., Tensor],
        heads: tuple[Tensor, Tensor, Tensor],
        softmax: Softmax,
        band: Band,
        recomputes: bool,
    ) -> Tensor:
        get_tracker = self.get_rng_state_tracker

        def call(*heads: Tensor) -> Tensor:
            # Ranks have other heads, so each needs random bits of its own.
            forks = softmax.dropout and not self.sequence_parallel
            with get_tracker().fork() if forks and get_tracker else contextlib.nullcontext():
                return function(*heads, softmax, band)

        if not recomputes:
            return call(*heads)
        out: Tensor = checkpoint(
            call, *heads, get_rng_state_tracker=get_tracker, use_reentrant=False
        )
        return out


def _check_bias(kind: str, bias: Tensor | None, slopes: Tensor | None) -> None:
    check_choice("core_attention_bias_type", kind, _BIAS_TYPES)
    if (bias is not None) != kind.endswith("scale_bias"):
        verb = "needs" if bias is None else "takes no"
        raise ValueError(f"core_attention_bias_type={kind!r} {verb} core_attention_bias")
    if slopes is not None and kind != "alibi":
        raise ValueError(f"core_attention_bias_type={kind!r} takes no alibi_slopes")
