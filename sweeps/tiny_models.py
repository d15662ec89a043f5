"""A tiny random model of any architecture of transformers, made by shrinking its default config."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

#: The classes to try, in the order of what people publish.
_MAPPINGS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES",
    "MODEL_MAPPING_NAMES",
)
_MOST_PARAMETERS = 30_000_000
_VOCABULARY = 256
_DEPTH = re.compile(r"(num_(hidden_|encoder_|decoder_)?|n_|(en|de)coder_)(layers?|blocks)|depth")
#: The first pattern that fits a field gives its value. None leaves it.
_SIZES = {
    r".*vocab_size(_per_layer_input)?": _VOCABULARY,
    r"(moe_)?(num|n)_(local_|routed_)?experts?|moe_num_experts": 4,
    r"(num_)?experts_(per_tok(en)?|top_k)|moe_(top_?)?k|top_k(_experts)?|num_selected_experts": 2,
    r"(n|topk|num_expert)_group|num_limited_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(mamba_)?n_?groups": 1,
    r"(mamba|ssm)_(n|num)_heads": 4,
    r"mamba_(d_head|head_dim)": 64,
    r"(.*_)?(heads?|head_num)|num_query_groups": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 32,
    r".*head_(dim|size)|d_kv|d_head|kv_channels|dim_head": 64,
    r".*(intermediate|ffn|ff|mlp|inner|feedforward|d_ssm).*(?<!ratio)": 256,
    r".*(hidden_size|d_model|n_embd|embed_dim|embedding_(size|dim)|hidden_dim|lora_rank).*": 128,
    r"dim|emb_dim|d_embed|word_embed_proj_dim|projection_dim|lru_width|width": 128,
}
#: Fields that a config computes anew from the others.
_DERIVED = {"out_features", "out_indices", "stage_names", "per_layer_config"}
#: Fields that some default configs leave empty.
_REQUIRED = {
    "vocab_size": _VOCABULARY,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "prediction_length": 4,
}


def architectures() -> dict[str, list[str]]:
    """For each model type, the names of its classes."""
    found: dict[str, list[str]] = {}
    for mapping in _MAPPINGS:
        for kind, names in getattr(modeling_auto, mapping).items():
            found.setdefault(kind, []).append(names if isinstance(names, str) else names[0])
    return {kind: list(dict.fromkeys(names)) for kind, names in sorted(found.items())}


def build(
    kind: str, classes: list[str] | None = None, **sizes: int
) -> transformers.PreTrainedModel:
    """In bf16. A config whose model also runs is preferred. It raises if none gives a model."""
    fallback, failure = None, None
    for name in classes or architectures()[kind][:2]:
        model_class = getattr(transformers, name)
        for fields in _small_configs(transformers.CONFIG_MAPPING[kind]().to_dict()):
            try:
                config = transformers.CONFIG_MAPPING[kind].from_dict(fields | sizes)
                model = _instantiate(model_class, config)
            except Exception as error:  # each architecture has its own checks and errors
                failure = failure or error
                continue
            if inputs_for(model):
                return model
            fallback = fallback or model
    if fallback is None:
        raise ValueError(f"no small config of {kind} gives a model") from failure
    return fallback


def _instantiate(model_class: Any, config: Any) -> transformers.PreTrainedModel:
    if model_class.config_class is not type(config):
        config = config.get_text_config()
    with torch.device("meta"):
        size = model_class._from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        # Some start at zero, or as a power of two, where a lost scale would not show.
        if parameter.dim() > 1 and parameter.is_floating_point() and "A_log" not in name:
            parameter.data.normal_(0, 0.05)
    return model


def _small_configs(default: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """From the smallest to the most faithful, whose heads keep their size."""
    yield _shrink(default, keep=r"$^")
    yield _shrink(default, keep=r".*head_(dim|size)|rotary_dim", heads=1)
    yield _shrink(default, keep=r"(?!.*(vocab|expert|group|top_?k|_k$|intermediate|ffn|shared)).*")


def _shrink(fields: dict[str, Any], keep: str, heads: int = 2) -> dict[str, Any]:
    fields = {key: value for key, value in fields.items() if key not in _DERIVED}
    small = dict(fields)
    for key, value in fields.items():
        if value is None and key in _REQUIRED:
            small[key] = _REQUIRED[key]
        elif isinstance(value, dict) and key not in ("id2label", "label2id"):
            small[key] = _shrink(value, keep, heads)
        elif not isinstance(key, str):
            continue
        elif re.search(r"token_(id|index)s?$|_index$|padding_idx", key):
            small[key] = _small_ids(value)
        elif key in ("depths", "num_layers_per_stage") and isinstance(value, (list, tuple)):
            small[key] = [min(depth, 1) for depth in value]
        elif type(value) is int and value > 0 and not re.fullmatch(keep, key):
            size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, key)), None)
            size = heads if size == 2 and "head" in key else size
            if size is not None and (size < value or size < 128 <= value or "head_dim" in key):
                small[key] = size
    for key, depth in fields.items():
        if isinstance(key, str) and _DEPTH.fullmatch(key) and type(depth) is int and depth > 2:
            _make_shallow(small, key, depth)
    return small


def _small_ids(value: Any) -> Any:
    if isinstance(value, list):
        return [_small_ids(item) for item in value]
    return 200 + value % 56 if type(value) is int and value >= _VOCABULARY else value


def _make_shallow(fields: dict[str, Any], key: str, depth: int) -> None:
    """It keeps the layers up to the first of each kind."""
    lists = {k: v for k, v in fields.items() if isinstance(v, (list, tuple)) and len(v) == depth}
    firsts = [
        items.index(item) for items in lists.values() for item in items if isinstance(item, str)
    ]
    fields[key] = min(max(2, 1 + max(firsts, default=0)), 8)
    fields.update({k: items[: fields[key]] for k, items in lists.items()})


def inputs_for(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    """Text, an image or sound that the model runs on, or nothing if none was found."""
    generator, config = torch.Generator().manual_seed(0), model.config
    side = getattr(getattr(config, "vision_config", config), "image_size", None)
    side = side if isinstance(side, (list, tuple)) else (side or 224,) * 2
    ids, mels = torch.arange(5, 37).view(2, 16), getattr(config, "num_mel_bins", 80)
    frames = 2 * getattr(config, "max_source_positions", 32)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).bfloat16()

    text, decoder = {"input_ids": ids}, {"decoder_input_ids": ids}
    image = {"pixel_values": noise(1, 3, *side[:2])} if side[0] <= 640 else {}
    sounds = {"input_values": noise(2, 4000)}, {"input_features": noise(2, mels, frames)}
    parameters = inspect.signature(model.forward).parameters
    for inputs in (text, text | decoder, image, text | image, *sounds, sounds[1] | decoder):
        if inputs and inputs.keys() <= parameters.keys():
            try:
                if output_of(model, inputs).isfinite().all():
                    return inputs
            except Exception:  # it wants others
                continue
    return {}


@torch.no_grad()
def output_of(model: transformers.PreTrainedModel, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    torch.manual_seed(0)
    outputs = model(**inputs)
    values = outputs.values() if isinstance(outputs, dict) else outputs
    return next(v for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()).float()
