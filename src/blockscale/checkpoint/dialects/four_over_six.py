"""The NVFP4 and MXFP4 of the fouroversix library. They are read and not written."""

from collections.abc import Sequence
from dataclasses import replace

from ...names import is_expert, module_of
from ..files.container import StoredTensor
from ..storage import Companion, Shape, Storage
from .base import Claim, Context, Declaration, Dialect, Json, Unsupported
from .patterns import matcher

#: The largest code times the largest block scale, under each rule. The others may pick 4 or 6.
_RANGES = {"static_6": 6 * 448, "static_4": 4 * 448} | dict.fromkeys(
    ("abs_max", "mae", "mse"), 6 * 256
)


def _is_padded(stored: StoredTensor, shape: Shape) -> str | None:
    """Each matrix has its rows and columns, then both with padding, then maybe two flags."""
    for entry in stored.load().view(-1, stored.shape[-1]).tolist():
        if tuple(entry[:2]) != shape[-2:]:
            return f"says that it is padded from {entry[:2]}"
        if not all(entry[4:]):
            return "says that its codes are not packed, or its scales not swizzled"
    return None


_METADATA = Companion("quantized_{}_metadata", _is_padded)
_NVFP4 = Storage(
    "nvfp4",
    "nvfp4",
    "quantized_{}_values",
    "quantized_{}_scale_factors",
    ("F8_E4M3",),
    tensor_scale="quantized_{}_amax",
    parameters="weight|gate_up_proj|down_proj",
    order="swizzled",
    companions=(_METADATA,),
)
_MXFP4 = replace(
    _NVFP4,
    format_name="mxfp4",
    scale_dtypes=("F8_E8M0", "U8"),
    tensor_scale=None,
    companions=(_METADATA, Companion("quantized_{}_amax")),
)


def _claims(config: Json) -> Sequence[Claim]:
    kind = config.get("weight_dtype") or config.get("dtype", "nvfp4")
    rule = config.get("weight_scale_rule") or config.get("scale_rule", "mse")
    if kind not in ("nvfp4", "mxfp4") or rule not in _RANGES:
        raise Unsupported(f"weights of dtype {kind!r} under the scale rule {rule!r}")
    storage = replace(_NVFP4, tensor_divisor=_RANGES[rule])
    return (Claim((storage if kind == "nvfp4" else _MXFP4,), "dynamic"),)


def _read(config: Json, context: Context) -> Declaration:
    if config.get("keep_master_weights"):
        raise Unsupported("weights that are not packed (keep_master_weights)")
    default, overrides = _claims(config), config.get("module_config_overrides") or {}
    layers = {module: _claims(config | fields) for module, fields in overrides.items()}
    ignored = matcher(config.get("modules_to_not_convert") or (), wildcards=False)

    def of(weight: str) -> Sequence[Claim]:
        if context.model_type == "gpt_oss" and is_expert(weight):
            raise Unsupported("is a gpt-oss expert, whose axes fouroversix does not record")
        module = module_of(weight)
        return () if ignored(module) else layers.get(module, default)

    return Declaration(of)


FOUR_OVER_SIX = Dialect("fouroversix", "fouroversix", (_NVFP4, _MXFP4), _read)
