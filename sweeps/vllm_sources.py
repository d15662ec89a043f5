"""The tiny models of tiny_models.py, with what vLLM expects of their published checkpoints."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any

import tiny_models
import torch
import vllm_on_cpu
from safetensors.torch import load_file, save_file

#: Sources with 3-D experts, and with sizes that are no multiples of 128.
FORMS = ("stacked", "narrow")
_NARROW = {"intermediate_size": 320, "moe_intermediate_size": 192, "num_key_value_heads": 1}
#: Sizes that vLLM's code for a model assumes.
_SIZES: dict[str, dict[str, Any]] = {
    "falcon": {"ffn_hidden_size": 512},
    "qwen3": {"hidden_size": 256},
}
_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
#: Fields of published configs that transformers' defaults lack, by the model type of their part.
_FIELDS: dict[str, dict[str, Any]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "deepseek_v3": _BIASED_ROUTER,
    "deepseek_v32": _BIASED_ROUTER | {"first_k_dense_replace": 3},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": _BIASED_ROUTER | {"first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "glm_moe_dsa": _BIASED_ROUTER | {"first_k_dense_replace": 3},
    "lfm2": {"block_dim": 128, "conv_dim": 128},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "sarvam_mla": _BIASED_ROUTER,
}
#: By a pattern of model types: where transformers saves other names than were published.
_NAMES = {
    "llava.*|gemma3|paligemma|cohere2_vision": (r"(?<=vision_tower\.)", "vision_model."),
    "hy_v4": (r"(?<!self_attn\.)linear_gate", "gate_proj"),
}


def kinds() -> list[str]:
    """The model types of transformers for which vLLM has code of its own."""
    known = vllm_on_cpu.ARCHITECTURES.keys()
    return [
        kind for kind, names in tiny_models.architectures().items() if not known.isdisjoint(names)
    ]


def source(folder: Path, kind: str, form: str | None, scratch: Path) -> Path:
    """Its matrices and their blocks differ in magnitude, so that a misplaced scale shows."""
    saved = folder / (f"{kind}-{form}" if form else kind)
    if not saved.exists():
        model = tiny_models.build(kind, **(_NARROW if form == "narrow" else _SIZES.get(kind, {})))
        model.save_pretrained(saved, save_original_format=form != "stacked")
    copy = Path(shutil.copytree(saved, scratch / "source"))
    tensors = {}
    for index, (name, tensor) in enumerate(sorted(load_file(copy / "model.safetensors").items())):
        for pattern, (old, new) in _NAMES.items():
            name = re.sub(old, new, name) if re.fullmatch(pattern, kind) else name
        if tensor.dim() > 1 and tensor.is_floating_point():
            blocks = torch.arange(tensor.shape[-2])[:, None] // 128
            tensor = tensor * ((1 + index % 7 / 4) * 2 ** (blocks % 3)).to(tensor.dtype)
        is_published_transposed = kind == "qwen3_vl_moe" and ".experts." in name
        tensors[name] = tensor.mT.contiguous() if is_published_transposed else tensor
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    config = json.loads((copy / "config.json").read_text())
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part |= _FIELDS.get(part.get("model_type"), {})
    (copy / "config.json").write_text(json.dumps(config))
    return copy
