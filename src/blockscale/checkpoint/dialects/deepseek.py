"""FP8 in 128x128 blocks, as DeepSeek publishes it."""

from __future__ import annotations

from ..storage import Storage
from .base import Claim, Declaration, Dialect, Json, Outcome, Unsupported, unless_ignored

_SCALE_DTYPES = ("F32", "BF16", "F8_E8M0")
_STORAGES = (
    # Despite its name, this scale multiplies.
    Storage("fp8_128x128", "fp8", "{}", "{}_scale_inv", _SCALE_DTYPES, parameters=r"[^.]+"),
    # The name in DeepSeek's own inference code.
    Storage("fp8_128x128", "fp8", "{}", "scale", _SCALE_DTYPES),
)
_FIELDS = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _read(config: Json, metadata: dict[str, str]) -> Declaration:
    for key, value in _FIELDS.items():
        if config.get(key, value) != value:
            raise Unsupported(f"FP8 whose {key} is {config[key]!r}, not {value!r}")
    ignored = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    return Declaration(unless_ignored(ignored, Claim(_STORAGES, "dynamic")))


def _write(outcome: Outcome) -> tuple[Json, dict[str, Json]]:
    return _FIELDS | {"modules_to_not_convert": outcome.ignored}, {}


DEEPSEEK = Dialect("deepseek", "fp8", _STORAGES, _read, _write)
