"""`from_pretrained`: a packed model from any checkpoint that blockscale reads."""

import copy
import os
from typing import Any

import torch
import transformers

from ..checkpoint import CheckpointError
from ..checkpoint.files.source import PathLike
from ..checkpoint.model import Model, open_model
from ..formats import Format, get_format
from . import saving
from .adoption import generation_config
from .quantizer import Reading, ReadingConfig

#: Options of transformers that concern files or weights, which it does not read here.
_REFUSED = {
    "quantization_config": "give BlockscaleConfig to the from_pretrained of transformers",
    "token": "set HF_TOKEN",
    "cache_dir": "set HF_HUB_CACHE",
    "local_files_only": "set HF_HUB_OFFLINE=1",
    **dict.fromkeys(("variant", "gguf_file", "state_dict"), "name the safetensors file or index"),
}


def from_pretrained(
    source: PathLike,
    model_class: Any = None,
    *,
    device: torch.device | str | int | None = None,
    activations: Format | str | None = None,
    fuse: bool = True,
    pack_experts: bool = True,
    revision: str | None = None,
    subfolder: str | None = None,
    **options: Any,
) -> Any:
    """A model of transformers with packed weights, in evaluation mode and ready to generate.

    Args:
        source: a model folder, or a Hugging Face id or URL, in any dialect.
        model_class: such as `AutoModelForSequenceClassification`. By default the config names it.
        device: where the whole model goes.
        activations: as in `QuantizedLinear`.
        fuse: whether packed layers that read one input share a call, and the norms and the rotary
            embedding around them are fused.
        pack_experts: whether experts stay packed. If not, they are decoded, and can train.
        revision: a branch, a tag or a commit of a Hugging Face model.
        subfolder: where in `source` the model is.
        options: those of transformers, such as `dtype`, `device_map`, `max_memory`,
            `offload_folder`, `attn_implementation`, `trust_remote_code` and fields of the config.
    """
    for name in options.keys() & _REFUSED.keys():
        raise TypeError(f"blockscale.hf.from_pretrained takes no {name}; {_REFUSED[name]}")
    if model_class is not None and not (
        isinstance(model_class, type) and hasattr(model_class, "from_pretrained")
    ):
        raise TypeError(
            "model_class must be a class of transformers, such as AutoModelForCausalLM, "
            f"got {model_class!r}"
        )
    if device is not None:
        if options.get("device_map") is not None:
            raise TypeError("give device or device_map, and not both")
        options["device_map"] = {"": torch.device(device)}
    format = None if activations is None else get_format(activations).name
    checkpoint = open_model(source, revision, subfolder).check()
    trust = options.pop("trust_remote_code", False)
    config, options = read_config(checkpoint, trust, options)
    kind, config = class_of(config, model_class, trust)

    older = options.pop("torch_dtype", None)
    if options.setdefault("dtype", older) in (None, "auto"):
        options["dtype"] = config.dtype or checkpoint.dtype
    if options.get("generation_config") is None:
        options["generation_config"] = generation_config(checkpoint, config)
    reading = Reading(checkpoint, kind.__name__ not in (config.architectures or ()), pack_experts)
    loaded = kind.from_pretrained(
        None,
        config=config,
        state_dict=reading.state,
        quantization_config=ReadingConfig(reading, format, fuse),
        **options,
    )
    model = loaded[0] if options.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(source)  # adapters record it
    return loaded


def read_config(
    checkpoint: Model, trust: bool, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Without its quantization, and the options that are no fields of it."""
    folder = checkpoint.source.folder
    if options.get("config") is not None:
        config = copy.deepcopy(options.pop("config"))
    elif not checkpoint.config and (adapter := checkpoint.source.json("adapter_config.json")):
        raise CheckpointError(
            f"{checkpoint.source.name} holds an adapter; load its base, "
            f"{adapter.get('base_model_name_or_path')!r}, and give both to "
            "peft.PeftModel.from_pretrained"
        )
    elif folder is None or "model_type" not in (checkpoint.config or {}):
        raise CheckpointError(
            f"{checkpoint.source.name} has no config.json with a model_type; build the model, and "
            "fill it with blockscale.nn.load_quantized"
        )
    else:
        if trust:
            folder.fetch([name for name in folder.names() if name.endswith(".py")])
        dtypes = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
        config, options = transformers.AutoConfig.from_pretrained(
            folder.path, trust_remote_code=trust, return_unused_kwargs=True, **options
        )
        options = {key: value for key, value in options.items() if key != "name_or_path"} | dtypes
    saving.undeclare(config)
    return config, options


def class_of(config: Any, model_class: Any, trust: bool) -> tuple[Any, Any]:
    """The model's class, and its config, which may be a part of the checkpoint's."""
    name, *_ = config.architectures or [""]
    if model_class is None:
        own = getattr(config, "auto_map", {}) if trust else {}
        autos = (auto for auto, code in own.items() if str(code).endswith(f".{name}"))
        model_class = getattr(transformers, next(autos, name), None) if name else None
    if model_class is None:
        raise CheckpointError(
            f"transformers has no architecture {name!r}; give model_class, such as "
            "AutoModelForCausalLM, or trust_remote_code=True"
        )
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class, config
    with torch.device("meta"):
        empty = model_class.from_config(copy.deepcopy(config), trust_remote_code=trust)
    return type(empty), config if type(empty.config) is type(config) else config.get_text_config()
