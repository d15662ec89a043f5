"""What a file of a model is, as far as its name tells. Names are relative, and use slashes."""

import re
from collections.abc import Collection

SUFFIX = ".safetensors"
SINGLE = "model" + SUFFIX
INDEX = SINGLE + ".index.json"
CONFIG = "config.json"

#: Every suffix under which frameworks store a whole model's weights.
CONTAINERS = (
    *(SUFFIX, ".bin", ".pt", ".pth", ".ckpt", ".h5", ".keras", ".msgpack", ".npz", ".ot", ".nemo"),
    *(".gguf", ".onnx", ".onnx_data", ".onnx.data", ".tflite", ".mlmodel", ".pdparams"),
)
#: What frameworks call a whole model's weights.
_MODEL_STEMS = {
    *("model", "consolidated", "pytorch_model", "tf_model", "flax_model", "rust_model"),
    *("diffusion_pytorch_model", "diffusion_flax_model", "openvino_model"),
}
#: Where publishers put the same weights for other runtimes.
_EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "gguf", "metal", "original")
_BESIDE_A_GGUF = re.compile("mmproj|lora|adapter|imatrix", re.IGNORECASE)
_INDEX = re.compile(r"\.index(\.\w+)?\.json$")
_SHARD = re.compile(r"-\d+-of-(\d+)(?=\.)")
#: Another precision of the same weights, or a tensor-parallel rank.
_VARIANT = re.compile(r"\.(b?fp?(8|16|32)|b?float(16|32)|\d+)(?=\.)")
_TOKENIZER_OR_CONFIG = re.compile(
    r"(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|\w*config)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja"
)


def is_index(name: str) -> bool:
    """Of safetensors shards, such as model.safetensors.index.fp16.json."""
    return SUFFIX + "." in name and bool(_INDEX.search(name))


def is_adapter(name: str) -> bool:
    return name.startswith("adapter_")


def is_hidden(name: str) -> bool:
    """Version control, caches, secrets, macOS's resource forks and unfinished downloads."""
    return any(part.startswith(".") and part != ".gitattributes" for part in name.split("/"))


def shard_of(name: str) -> tuple[str, int]:
    """The name without a shard's number, and how many shards it says that there are."""
    found = _SHARD.search(name)
    return _SHARD.sub("", name), int(found[1]) if found else 1


def stem(name: str) -> str | None:
    """What all shards, precisions, containers and indexes of these weights are called."""
    name = _VARIANT.sub("", _SHARD.sub("", _INDEX.sub(".", name))).removesuffix(".")
    name = name.replace(SUFFIX + SUFFIX, SUFFIX)  # from model.safetensors-1-of-2.safetensors
    return next((name.removesuffix(end) for end in CONTAINERS if name.endswith(end)), None)


def holds_a_model(name: str) -> bool:
    """Whether it is what some framework calls a whole model's weights, or their index."""
    return stem(name) in _MODEL_STEMS


def is_duplicate(name: str, stems: Collection[str | None]) -> bool:
    """Whether it holds the model's weights, which have these `stems`, in any container."""
    folder, slash, _ = name.partition("/")
    if ".mlpackage/" in name or (slash and folder in _EXPORT_FOLDERS and stem(name) is not None):
        return True
    if slash or stem(name) is None:
        return False
    is_export = name.endswith(".gguf") and not _BESIDE_A_GGUF.search(name)
    return is_export or holds_a_model(name) or stem(name) in stems


def is_part_of_any_model(name: str) -> bool:
    """Whether a conversion writes it for most models: the weights, the configs, the tokenizer."""
    if name.endswith(SUFFIX) or is_index(name):
        return holds_a_model(name)
    return bool(_TOKENIZER_OR_CONFIG.fullmatch(name))
