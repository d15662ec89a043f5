"""What vLLM 0.36 needs.

sweeps/vllm_sweep.py tries it in vLLM. sweeps/vllm_tables.py checks the fused groups, and writes
vllm.json: by model type, the layers that vLLM builds without quantization.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import TypeVar

from ...names import is_expert, leaf_of, module_of
from .base import ANY, CT, Loader, Needs, Scheme, Unquantized

_T = TypeVar("_T")
_QKV = "q_proj", "k_proj", "v_proj"
#: Layers under one parent that it concatenates.
FUSED = (
    _QKV,
    ("q", "k", "v"),
    ("query", "key", "value"),
    ("query_net", "key_net", "value_net"),
    ("linear_q", "linear_k", "linear_v"),
    ("wq", "wk", "wv"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("key_proj", "value_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("fc11", "fc12"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a_with_mqa", "wkv"),
    ("wkv", "wgate"),
    ("key_value_projection", "key_gate_projection"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("input_mix_weight_down", "block_inject_weight"),
)
#: By a pattern of model types: groups that take in layers which other models keep apart.
_FUSED_IN = (
    ("alice_ai|kimi_linear|kimi_k3.*", (*_QKV, "b_proj", "f_a_proj")),
    ("bailing_hybrid", (*_QKV, "b_proj")),
    ("beam", (*_QKV, "output_gate_proj", "gate_proj")),
    ("chatglm", ("gate_proj", "dense_h_to_4h")),
    ("glm5_next.*", (*_QKV, "b_proj", "f_a_proj", "g_a_proj")),
    ("glm5_next.*", ("wk", "weights_proj")),
    ("kimi_linear|kimi_k3.*", ("q_a_proj", "g_proj")),
    ("minimax_m3.*", (*_QKV, "index_q_proj", "index_k_proj")),
    ("muse_spark.*", (*_QKV, "gate_proj", "o_gate_proj")),
    ("olmo_hybrid|ricursive", (*_QKV, "g_proj")),
)
#: Layers that it builds without quantization in models that are not in vllm.json, since their tiny
#: forms do not load. These are from its source.
_PLAIN_IN = (
    (".*", r"indexer\.(weights_proj|wk|wkv_index|key_projection)|compressor\.(wkv|wgate)"),
    ("alice_ai|kimi_linear|kimi_k3.*", r"\w*res_proj"),
    ("hy_v4.*", r"hc_(head_)?fn"),
    ("inkling2.*", r"(self_)?attn"),
    ("mistral_large4.*", r"kv_a_proj_with_mqa|kv_b_proj|wkv_a_with_mqa|wkv_b"),
    ("step5.*", r"sparse_indexer_w"),
)
#: By dialect, the models that it misreads, mostly as it misses the layers that the config ignores.
_MISREADS = {
    CT: "blip-2",
    "deepseek": "blip-2|gpt2|minicpm3|minimax_m3.*|mistral3",
    "modelopt": "blip-2|exaone_moe|gpt2|minicpm3",
}
_RENAMED = "exaone|gte|jina_embeddings_v3|minimax_m2|nomic_bert|paddleocr_vl|paligemma"
#: By dialect, the models in which it misses an unquantized layer among quantized ones.
_MISREADS_MIXED = {CT: "exaone|gte", "deepseek": _RENAMED, "modelopt": _RENAMED}
#: Fused layers whose rows it reorders or splits, with the formats whose scales cannot follow.
_REORDERED_IN = (
    ("bloom", ("query_key_value", ("nvfp4", "fp8", "fp8_128x128"))),
    ("falcon|gpt_neox|persimmon|gpt_bigcode", ("query_key_value|c_attn", ("fp8_128x128",))),
)
#: It builds their attention without the quantization config, and so fails on a cache's scales.
_WITHOUT_CACHE_SCALES = "bailing_moe|lfm2(_moe|_vl)?|plamo3|step3_text|zamba2"
_HEAD = "lm_head|embed_out|output|head"
#: The models whose experts' gate, up and down layers are `w1`, `w3` and `w2`.
_NUMBERED_EXPERTS = "mixtral|phimoe|lfm2_moe|minimax_m[23].*|deepseek_v4.*|kimi_linear|kimi_k3.*"
#: Of a fused layer only the last part may end in a partial block. Only in these is that usual.
_LEADING = {leaf for group in FUSED for leaf in group} - {"kv_a_proj_with_mqa", "wkv_a_with_mqa"}


def fits_blocks(name: str, shape: tuple[int, ...]) -> bool:
    """Its kernels for 128x128 blocks take inputs in whole blocks, and its heads no blocks."""
    leaf = leaf_of(module_of(name))
    is_joined = leaf in _LEADING or is_expert(name)
    if re.fullmatch(_HEAD, leaf):
        return False
    return shape[-1] % 128 == 0 and (shape[-2] % 128 == 0 or not is_joined)


def _fits_grid(name: str, shape: tuple[int, ...]) -> bool:
    """ModelOpt stores the scale of a lone block as a scalar, which vLLM cannot load."""
    return fits_blocks(name, shape) and max(shape) > 128


_SCHEMES = {
    (CT, "mxfp8"): Scheme(ANY, ANY),
    (CT, "mxfp6"): Scheme(ANY, ANY),
    (CT, "mxfp4"): Scheme(ANY, ANY),
    (CT, "nvfp4"): Scheme(ANY, ANY),
    (CT, "fp8"): Scheme(ANY, ("dynamic", "static")),
    (CT, "fp8_row"): Scheme(ANY, ("dynamic",)),
    (CT, "fp8_128x128"): Scheme(ANY, ("dynamic",), fits=fits_blocks),
    ("modelopt", "mxfp8"): Scheme(ANY, ANY),
    ("modelopt", "nvfp4"): Scheme(ANY, ANY),
    ("modelopt", "fp8"): Scheme(ANY, ("static",)),
    ("modelopt", "fp8_128x128"): Scheme(ANY, fits=_fits_grid),
    ("deepseek", "fp8_128x128"): Scheme(ANY, ANY, fits=fits_blocks),
    # It does not read the config's list of unquantized modules.
    ("gpt-oss", "mxfp4"): Scheme(experts=ANY, mixes_experts=False),
}


@functools.cache
def _plain_layers() -> dict[str, list[str]]:
    return dict(json.loads(resources.files(__package__).joinpath("vllm.json").read_text()))


def has_architecture(names: Iterable[str]) -> bool:
    """Whether it has a model for one of these classes."""
    known = resources.files(__package__).joinpath("vllm_architectures.txt").read_text().split()
    return not set(known).isdisjoint(names)


def _is_among(types: frozenset[str], pattern: str | None) -> bool:
    return pattern is not None and any(re.fullmatch(pattern, kind) for kind in types or ("",))


def _of(types: frozenset[str], table: Iterable[tuple[str, _T]]) -> Iterator[_T]:
    return (value for pattern, value in table if _is_among(types, pattern))


def needs(types: frozenset[str], dialect: str | None) -> Needs:
    plain = [run for kind in sorted(types) for run in _plain_layers().get(kind, ())]
    plain += _of(types, _PLAIN_IN)
    if dialect == "modelopt":
        plain.append("vision_(tower|model)")
    rules = [Unquantized(rf"(^|\.)({'|'.join(plain)})\.", "builds it without quantization")]
    # Only its multimodal Llama 4 knows the names of these experts' scales.
    if dialect == "modelopt" and "llama4" not in types:
        reason = "cannot read this model's 3-D experts in modelopt"
        rules.append(Unquantized(r"experts\.(gate_up|down)_proj$", reason))
    for leaves, formats in _of(types, _REORDERED_IN):
        rules.append(Unquantized(rf"\.({leaves})\.", "rearranges its rows", formats=formats))
    if _is_among(types, _MISREADS.get(dialect or "")):
        rules.insert(0, Unquantized("", f"misreads this model in {dialect}"))
    return Needs(
        tuple(rules),
        reads_split_experts="zaya" not in types,
        # After one 3-D weight, its Llama 4 takes all experts to be such.
        reads_stacked_experts=dialect is None or types.isdisjoint({"llama4", "llama4_text"}),
        merges_experts=True,
        expert_layers=("w1", "w3", "w2") if _is_among(types, _NUMBERED_EXPERTS) else None,
        mixes_layers=not _is_among(types, _MISREADS_MIXED.get(dialect or "")),
        reads_cache_scales=not _is_among(types, _WITHOUT_CACHE_SCALES),
        fused=tuple(_of(types, _FUSED_IN)),
    )


VLLM = Loader("vLLM", _SCHEMES, needs, fuses=True)
