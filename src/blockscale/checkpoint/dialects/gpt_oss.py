"""The MXFP4 experts of gpt-oss."""

from dataclasses import replace

from ..storage import Storage
from .base import Claim, Context, Declaration, Dialect, Json, Outcome
from .patterns import unless_ignored

_EXPERTS = Storage(
    "mxfp4",
    "mxfp4",
    "{}_blocks",
    "{}_scales",
    ("U8",),
    parameters="gate_up_proj|down_proj",
    order="blocks",
    transposed=True,
)
#: The names in the reference implementation, whose parameters are not transposed.
_REFERENCE = replace(
    _EXPERTS, data="{}.blocks", scales="{}.scales", parameters="mlp[12]_weight", transposed=False
)
_STORAGES = _EXPERTS, _REFERENCE
#: Other models have a layer for each expert under the same method.
_LAYERS = (
    Storage("mxfp4", "mxfp4", "{}", "{}_scale", ("U8", "F8_E8M0"), other_data_dtypes=("I8", "F4")),
    Storage("mxfp4", "mxfp4", "{}_packed", "{}_scale", ("U8", "F8_E8M0")),
)
_ALL_BUT_EXPERTS = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]


def _read(config: Json, context: Context) -> Declaration:
    ignored = config.get("modules_to_not_convert") or ()
    return Declaration(unless_ignored(ignored, Claim(_STORAGES + _LAYERS)))


def _write(outcome: Outcome) -> tuple[Json, dict[str, Json]]:
    experts = [module for module in outcome.ignored if module.endswith(".experts")]
    return {"modules_to_not_convert": _ALL_BUT_EXPERTS + experts}, {}


GPT_OSS = Dialect(
    "gpt-oss", "mxfp4", _STORAGES, _read, _write, also_read=_LAYERS, aliases=("gpt_oss_mxfp4",)
)
