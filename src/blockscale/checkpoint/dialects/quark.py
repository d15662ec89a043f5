"""The float formats of AMD's Quark. They are read and not written."""

from collections.abc import Sequence
from dataclasses import replace

from ...formats import WHOLE
from ...names import is_expert, module_of, split_expert_name
from ..files.stacking import stacked
from ..storage import Storage
from .base import Activations, Claim, Context, Declaration, Dialect, Json, Tensors, Unsupported
from .grids import E8M0, FLOAT_SCALES, fp8_in_blocks
from .patterns import matcher

_FP8 = Storage(
    "fp8", "fp8_e4m3", "{}", "{}_scale|{}_scale_inv|scale", FLOAT_SCALES, input_scale="input_scale"
)
_MX = {
    dtype: replace(_FP8, format_name=format, label=dtype, scale_dtypes=E8M0)
    for dtype, format in {
        "fp4": "mxfp4",
        "fp6_e2m3": "mxfp6",
        "fp6_e3m2": "mxfp6_e3m2",
        "fp8_e4m3": "mxfp8",
        "fp8_e5m2": "mxfp8_e5m2",
    }.items()
}
_E5M2 = replace(_FP8, format_name="fp8_e5m2", label="fp8_e5m2")
_NVFP4 = Storage(
    "nvfp4", "fp4", "{}", "{}_scale", ("F8_E4M3",), "{}_scale_2", input_scale="input_scale_2"
)


def _as_gpt_oss_experts(storage: Storage) -> Storage:
    """Under the names that `_stack_gpt_oss_experts` gives."""
    return replace(
        storage,
        scales="{}_weight_scale",
        tensor_scale=storage.tensor_scale and "{}_weight_scale_2",
        input_scale=f"{{}}_{storage.input_scale}",
        parameters="gate_up_proj|down_proj",
        transposed=True,
    )


def _stack_gpt_oss_experts(tensors: Tensors) -> Tensors:
    """Quark makes Linears of them, and unquantized they load only as 3-D parameters."""

    def place(name: str) -> tuple[str, int | None]:
        module, number, rest = split_expert_name(name)
        parameter, _, leaf = rest.partition(".")
        if parameter not in ("gate_up_proj", "down_proj") or not leaf or "." in leaf:
            return name, None
        if tensors.get(name.removesuffix(leaf) + "weight_scale") is None:
            raise Unsupported(f"unquantized gpt-oss experts as Linears, such as {name!r}")
        suffix = "" if leaf == "weight" else f"_{leaf}"
        return f"{module}.{parameter}{suffix}", number

    return stacked(tensors, place)


def _storages(stages: list[Json]) -> tuple[Storage, ...]:
    kinds = [(stage.get("dtype"), stage.get("qscheme")) for stage in stages]
    first = stages[0]
    (dtype, scheme), size = kinds[0], first.get("group_size")
    if kinds == [("fp4", "per_group"), ("fp8_e4m3", "per_tensor")] and size == 16:
        return (_NVFP4,)
    if len(stages) == 1:
        if (scheme, size, first.get("scale_format")) == ("per_group", 32, "e8m0") and dtype in _MX:
            return (_MX[str(dtype)],)
        if scheme == "per_tensor" and dtype in ("fp8_e4m3", "fp8_e5m2"):
            return (_FP8 if dtype == "fp8_e4m3" else _E5M2,)
        if kinds[0] == ("fp8_e4m3", "per_channel") and first.get("ch_axis") in (None, 0):
            return fp8_in_blocks(_FP8, 1, WHOLE)
        if kinds[0] == ("fp8_e4m3", "per_block"):
            return fp8_in_blocks(_FP8, *first["block_size"])
    fields = "dtype", "qscheme", "group_size", "ch_axis"
    shown = (", ".join(f"{k} {s[k]!r}" for k in fields if s.get(k) is not None) for s in stages)
    raise Unsupported(f"weights of {', then '.join(shown)}")


def _stages(spec: Json | list[Json] | None) -> list[Json]:
    return [spec] if isinstance(spec, dict) else spec or []


def _claims(layer: Json) -> list[Claim]:
    if layer.get("bias"):
        raise Unsupported("quantized biases")
    weights, inputs = _stages(layer.get("weight")), _stages(layer.get("input_tensors"))
    activations: Activations = "none"
    if inputs:
        activations = "dynamic" if all(stage.get("is_dynamic") for stage in inputs) else "static"
    return [Claim(_storages(weights), activations)] if weights else []


def _read(config: Json, context: Context) -> Declaration:
    ignored = matcher(config.get("exclude") or (), wildcards=True)
    layers: Json = config.get("layer_quant_config") or {}
    listed = {pattern: _claims(layer) for pattern, layer in layers.items()}
    patterns = [(matcher([p], wildcards=True), claims) for p, claims in listed.items() if "*" in p]
    # A checkpoint does not tell a module's class, so each of these may apply.
    general = config["global_quant_config"], *(config.get("layer_type_quant_config") or {}).values()
    default = [claim for layer in general for claim in _claims(layer)]
    is_gpt_oss = context.model_type == "gpt_oss"

    def of(weight: str) -> Sequence[Claim]:
        is_stack = is_gpt_oss and is_expert(weight)
        module = ".0.".join(weight.rsplit(".", 1)) if is_stack else module_of(weight)
        if ignored(module):
            return ()
        claims = listed.get(module) or listed.get("".join(module.partition(".experts")[:2]))
        claims = claims or next((c for matches, c in patterns if matches(module)), default)
        if is_stack:
            return [c._replace(storages=[*map(_as_gpt_oss_experts, c.storages)]) for c in claims]
        return claims

    outputs = [stage for layer in layers.values() for stage in _stages(layer.get("output_tensors"))]
    fp8_cache = bool((config.get("export") or {}).get("kv_cache_group") and outputs) and all(
        (stage.get("dtype"), stage.get("qscheme")) == ("fp8_e4m3", "per_tensor")
        for stage in outputs
    )
    return Declaration(of, fp8_cache, _stack_gpt_oss_experts if is_gpt_oss else None)


_STORAGES = (_FP8, *fp8_in_blocks(_FP8, 1, WHOLE), *_MX.values(), _E5M2, _NVFP4)
QUARK = Dialect("quark", "quark", (*_STORAGES, *map(_as_gpt_oss_experts, _STORAGES)), _read)
