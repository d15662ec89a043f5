"""FBGEMM's FP8, with a scale for each row. It is read and not written."""

from dataclasses import replace

from ..storage import Companion, Storage
from .base import Claim, Context, Declaration, Dialect, Json
from .grids import FLOAT_SCALES
from .patterns import unless_ignored

# The upper bound of the inputs' scales repeats a field of the config.
_LINEAR = Storage(
    "fp8_row", "fp8", "{}", "{}_scale", FLOAT_SCALES, companions=(Companion("input_scale_ub"),)
)
_EXPERTS = replace(_LINEAR, parameters="gate_up_proj|down_proj", order="columns", transposed=True)
_STORAGES = _LINEAR, _EXPERTS


def _read(config: Json, context: Context) -> Declaration:
    ignored = config.get("modules_to_not_convert") or ()
    return Declaration(unless_ignored(ignored, Claim(_STORAGES, "dynamic")))


FBGEMM = Dialect("fbgemm", "fbgemm_fp8", _STORAGES, _read)
