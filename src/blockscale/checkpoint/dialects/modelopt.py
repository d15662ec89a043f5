"""The Hugging Face export of NVIDIA's ModelOpt."""

from collections.abc import Sequence
from dataclasses import replace

from ...formats import E4M3, TENSOR_RANGE, WHOLE
from ...names import module_of
from ..storage import Companion, Storage
from .base import Activations, Claim, Context, Declaration, Dialect, Json, Outcome, Unsupported
from .grids import FLOAT_SCALES, fp8_in_blocks
from .patterns import unless_ignored

#: It repeats the quantization config, and older exports have nothing else.
CONFIG_FILE = "hf_quant_config.json"
#: Loaders recognise the dialect by this, so it names the release whose layout is written.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}

NVFP4 = Storage(
    "nvfp4", "NVFP4", "{}", "{}_scale", ("F8_E4M3",), "{}_scale_2", input_scale="input_scale"
)
_NVFP4_EXPERTS = replace(
    NVFP4,
    scales="{}_weight_scale",
    tensor_scale="{}_weight_scale_2",
    input_scale="{}_input_scale",
    parameters="gate_up_proj|down_proj",
    order="columns",
    transposed=True,
)
_MXFP8 = Storage("mxfp8", "MXFP8", "{}", "{}_scale", ("U8",))
_MXFP4 = Storage("mxfp4", "MXFP4", "{}", "{}_scale", ("U8",))
_FP8_WRITTEN = Storage("fp8", "FP8", "{}", "{}_scale", ("F32",), input_scale="input_scale")
_GRID = Storage("fp8_128x128", "FP8_PB_WO", "{}", "{}_scale", ("F32",), order="grid")
_ACTIVATIONS: dict[str, Activations] = {
    "NVFP4": "static",
    "W4A16_NVFP4": "none",
    "MXFP8": "dynamic",
    "MXFP4": "dynamic",
    "FP8": "static",
    "W8A16_FP8": "none",
    "FP8_PB_WO": "none",
    "FP8_BLOCK_SCALES": "dynamic",
    "FP8_PER_CHANNEL_PER_TOKEN": "dynamic",
    "W4A16_MXFP4": "none",
    "W4A8_MXFP4_FP8": "static",
    "W4A8_NVFP4_FP8": "static",
}

_FP8 = replace(_FP8_WRITTEN, scale_dtypes=FLOAT_SCALES)
_FP8_EXPERTS = replace(
    _FP8,
    scales="{}_weight_scale",
    input_scale="{}_input_scale",
    parameters="gate_up_proj|down_proj",
)
_INKLING_EXPERTS = replace(
    NVFP4,
    scales="{}.scale",
    tensor_scale="{}.scale2",
    input_scale="{}.input_amax",
    input_divisor=TENSOR_RANGE,
    parameters="w13_weight|w2_weight",
    companions=(Companion("{}.original_shape"),),
)
_BLOCKS = (_GRID, *fp8_in_blocks(replace(_FP8, scales="{}_scale|{}_scale_inv"), 128, 128))
#: Its input scale is that of FP8.
_NVFP4_WITH_FP8 = replace(NVFP4, input_divisor=TENSOR_RANGE / E4M3.max)
#: By the `quant_algo`, without the prefix that says that inputs are not quantized.
_READ: dict[str, tuple[Storage, ...]] = {
    "NVFP4": (NVFP4, _NVFP4_EXPERTS, _INKLING_EXPERTS),
    "MXFP8": (replace(_MXFP8, scales="{}_scale|{}_scale_inv"),),
    "MXFP4": (_MXFP4,),
    "FP8": (_FP8, _FP8_EXPERTS),
    "FP8_PB_WO": _BLOCKS,
    "FP8_BLOCK_SCALES": _BLOCKS,
    "FP8_PER_CHANNEL_PER_TOKEN": (
        *fp8_in_blocks(_FP8, 1, WHOLE),
        replace(_FP8_EXPERTS, format_name="fp8_row", order="columns", transposed=True),
    ),
    "W4A8_MXFP4_FP8": (replace(_MXFP4, input_scale="input_scale"),),
    "W4A8_NVFP4_FP8": (_NVFP4_WITH_FP8, replace(_NVFP4_WITH_FP8, block=(1, 32))),
}
#: transformers has renamed the text model of multimodal ones, and configs have either name.
_TEXT_MODEL = "language_model.model.", "model.language_model."


def _claim(config: Json) -> Claim:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm not in _ACTIVATIONS:
        raise Unsupported(f"the quant_algo {config.get('quant_algo')!r}")
    storages, size = _READ[algorithm.rpartition("A16_")[2]], config.get("group_size")
    if size is not None and storages[0].format.block_length != WHOLE:
        storages = tuple(s for s in storages if (s.block or s.format.block)[1] == int(size))
        if not storages:
            raise Unsupported(f"{algorithm} with a group_size of {size!r}")
    groups = (config.get("config_groups") or {}).values()
    weight_only = groups and not any(group.get("input_activations") for group in groups)
    return Claim(storages, "none" if weight_only else _ACTIVATIONS[algorithm])


def _layers(entries: Json) -> dict[str, Sequence[Claim]]:
    """The claims of a mixed model, by module."""
    known: dict[str, Sequence[Claim]] = {}
    layers = {}
    for name, entry in entries.items():
        if (key := repr(entry)) not in known:
            known[key] = (_claim(entry),)
        module = name.replace(*_TEXT_MODEL, 1)
        layers[module] = known[key]
        # An entry for one expert, or for a 3-D tensor, stands for the others of its layer too.
        parent, experts, _ = module.partition(".experts.")
        if experts:
            layers.setdefault(parent + ".experts", known[key])
    return layers


def _read(config: Json, context: Context) -> Declaration:
    config = config | config.get("quantization", {})
    if encoding := config.get("weight_scale_encoding"):
        raise Unsupported(f"compressed block scales (weight_scale_encoding {encoding!r})")
    cache = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    fp8_cache = str(cache).upper() == "FP8" or (
        isinstance(cache, dict) and cache.get("num_bits") == 8
    )
    if cache and not config.get("quant_algo"):
        return Declaration(lambda weight: (), fp8_cache)
    if str(config.get("quant_algo")).upper() != "MIXED_PRECISION":
        ignored = config.get("ignore") or config.get("exclude_modules") or ()
        return Declaration(unless_ignored(ignored, _claim(config)), fp8_cache)
    layers = _layers(config["quantized_layers"])

    def of(weight: str) -> Sequence[Claim]:
        name = weight.replace(*_TEXT_MODEL, 1)
        while name and name not in layers:  # an entry may stand for all of a layer's experts
            name = module_of(name)
        return layers.get(name or ("lm_head" if weight.endswith(".lm_head.weight") else ""), ())

    return Declaration(of, fp8_cache)


def _write(outcome: Outcome) -> tuple[Json, dict[str, Json]]:
    ((storage, activations, *_),) = outcome.groups
    format, algorithm = storage.format, storage.label
    if format.takes_amax and activations != "static":
        algorithm = f"W{format.element.bits}A16_{algorithm}"
    size = {} if format.is_one_block else {"group_size": format.block_length}
    weights: Json = {"dynamic": False, "num_bits": format.element.bits, "type": "float"}
    if format.has_byte_scales:
        weights |= size if format.has_tensor_scale else size | {"strategy": "group"}
    elif size:
        weights |= {"strategy": "block", "block_structure": list(format.block)}
    group: Json = {"weights": weights, "targets": ["Linear"]}
    if _ACTIVATIONS[algorithm] == "dynamic" or activations == "static":
        group["input_activations"] = weights | {"dynamic": activations != "static"}
    config: Json = {
        "config_groups": {"group_0": group},
        "ignore": outcome.with_fused_names(outcome.ignored),
        "quant_algo": algorithm,
        **size,
        "producer": _PRODUCER,
    }
    if outcome.fp8_cache:
        config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    summary = {
        "quant_algo": algorithm,
        "kv_cache_quant_algo": "FP8" if outcome.fp8_cache else None,
        **size,
        "exclude_modules": outcome.with_fused_names(outcome.ignored),
    }
    return config, {CONFIG_FILE: {"producer": _PRODUCER, "quantization": summary}}


MODELOPT = Dialect(
    "modelopt",
    "modelopt",
    (NVFP4, _NVFP4_EXPERTS, _MXFP8, _MXFP4, _FP8_WRITTEN, _GRID),
    _read,
    _write,
    cache_scale="{0}_proj.{0}_scale",
    also_read=tuple(dict.fromkeys(storage for group in _READ.values() for storage in group)),
    aliases=("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
)
