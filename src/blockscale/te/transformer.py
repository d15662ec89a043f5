"""`TransformerLayer`: attention and an MLP, each with its residual connection."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention.dot_product import Mask, size_of
from .attention.layouts import check_choice
from .attention.masks import Window
from .attention.multihead import NORMS, Angles, MultiheadAttention, pass_group_on
from .dtypes import refuse
from .modules import LayerNormMLP
from .modules.base import TransformerEngineBaseModule

__all__ = ["TransformerLayer"]


class TransformerLayer(torch.nn.Module):
    """A transformer's block, whose linear layers `autocast` quantizes.

    Arguments that are not listed go to `MultiheadAttention` and to `LayerNormMLP`.

    Args:
        layer_type: `"encoder"`, or `"decoder"`, which also attends to `encoder_output`.
        hidden_dropout: applies to each branch before it is added.
        drop_path_rate: the chance that a branch is dropped for an index of the first axis.
        apply_residual_connection_post_layernorm: adds each branch to its normalized input.
        output_layernorm: normalizes the result, instead of the input of self-attention.
        parallel_attention_mlp: gives the MLP the layer's input, and adds both branches to that.
        attn_input_format: `"sbhd"`, `"bshd"` or `"thd"`.
        ub_tp_comm_overlap: must be False, so the other `ub_` options have no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Callable[..., Any] | None = None,
        output_layer_init_method: Callable[..., Any] | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: dict[str, Any] | None = None,
        normalization: str = "LayerNorm",
        device: Any = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        check_choice("normalization", normalization, tuple(NORMS))
        if ub_tp_comm_overlap:
            raise refuse("overlapped communication (ub_tp_comm_overlap=True)")
        adds_to_norm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (layer_type == "decoder" or adds_to_norm or output_layernorm):
            raise ValueError(
                "parallel_attention_mlp cannot go with layer_type='decoder', output_layernorm or "
                "apply_residual_connection_post_layernorm"
            )
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation=True needs fuse_qkv_params=True")
        self.layer_type, self.layer_number, self.name = layer_type, layer_number, name
        self.self_attn_mask_type, self.window_size = self_attn_mask_type, window_size
        self.enc_dec_attn_mask_type = enc_dec_attn_mask_type
        self.enc_dec_window_size = enc_dec_window_size
        self.apply_residual_connection_post_layernorm = adds_to_norm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.attn_input_format = attn_input_format
        self.kv_channels = kv_channels or hidden_size // num_attention_heads
        self.tp_size = size_of(tp_group, tp_size)
        self.sequence_parallel = sequence_parallel and self.tp_size > 1

        of_norms: dict[str, Any] = {
            "sequence_parallel": self.sequence_parallel,
            "params_dtype": params_dtype,
            "zero_centered_gamma": zero_centered_gamma,
            "device": device,
        }
        of_branches: dict[str, Any] = of_norms | {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": self.tp_size,
            "set_parallel_mode": set_parallel_mode,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "bias": bias,
            "normalization": normalization,
            "return_bias": not parallel_attention_mlp,
            "return_layernorm_output": adds_to_norm,
        }
        of_attention: dict[str, Any] = of_branches | {
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "kv_channels": self.kv_channels,
            "num_gqa_groups": num_gqa_groups,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
        }
        self.self_attention = MultiheadAttention(
            attn_mask_type=self_attn_mask_type,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            **of_attention,
        )
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                attn_mask_type=enc_dec_attn_mask_type,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
                **of_attention,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            **of_branches,
        )
        if output_layernorm:
            self.layernorm = NORMS[normalization](hidden_size, layernorm_epsilon, **of_norms)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Give the group to a layer that was built with only `tp_size`."""
        pass_group_on(self, tp_group)

    def set_context_parallel_group(self, *arguments: Any, **options: Any) -> None:
        """Raises for a group of several ranks."""
        self.self_attention.set_context_parallel_group(*arguments, **options)

    def reset_fp8_meta_tensors(self) -> None:
        """Start delayed scaling anew in all linear layers."""
        for module in self.modules():
            if isinstance(module, TransformerEngineBaseModule):
                module.reset_fp8_meta_tensors()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        self_attn_mask_type: str | None = None,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask | None = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
    ) -> Tensor:
        """The `enc_dec_` and `_kv` arguments belong to a decoder's cross-attention."""
        x = hidden_states.contiguous()
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        shared = {
            "is_first_microbatch": is_first_microbatch,
            "checkpoint_core_attention": checkpoint_core_attention,
            "inference_params": inference_params,
            "rotary_pos_emb": rotary_pos_emb,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
        }
        attended = self.self_attention(
            x,
            attention_mask=attention_mask,
            attn_mask_type=self_attn_mask_type or self.self_attn_mask_type,
            window_size=window_size or self.window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            cu_seqlens_kv=cu_seqlens_q,
            cu_seqlens_kv_padded=cu_seqlens_q_padded,
            **shared,
        )
        if self.parallel_attention_mlp:
            mixed = self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch)
            return self._add(x, (attended, mixed))
        x = self._add(x, attended)
        if self.layer_type == "decoder":
            attended = self.inter_attention(
                x,
                attention_mask=enc_dec_attn_mask,
                encoder_output=encoder_output,
                attn_mask_type=enc_dec_attn_mask_type or self.enc_dec_attn_mask_type,
                window_size=enc_dec_window_size or self.enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
                **shared,
            )
            x = self._add(x, attended, may_drop=False)
        x = self._add(x, self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch))
        return self.layernorm(x) if self.output_layernorm else x

    def _add(self, x: Tensor, branch: tuple[Tensor, ...], may_drop: bool = True) -> Tensor:
        """`branch` has a result, its bias, and perhaps the normalized `x` to add them to."""
        out, bias, *normalized = branch
        if bias is not None and bias.numel():
            out = out + bias.to(out.dtype)
        out = F.dropout(out, self.hidden_dropout, self.training)
        if may_drop and self.drop_path_rate and self.training:
            out = out * F.dropout(
                out.new_ones(len(out), *[1] * (out.dim() - 1)), self.drop_path_rate
            )
        return (normalized[0] if normalized else x) + out
