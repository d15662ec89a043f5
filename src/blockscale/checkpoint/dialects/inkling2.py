"""The 3-D experts of Inkling 2, each in NVFP4 or MXFP8. They are read and not written."""

from ..storage import Storage
from .base import Claim, Context, Declaration, Dialect, Json
from .grids import E8M0

_EXPERTS = "w13_weight|w2_weight"
_STORAGES = (
    Storage(
        "nvfp4",
        "nvfp4",
        "{}",
        "{}_scale",
        ("F8_E4M3",),
        tensor_scale="{}_amax",
        denominator="{}_outer_scale_denominator",
        parameters=_EXPERTS,
    ),
    Storage("mxfp8", "mxfp8", "{}", "{}_scale", E8M0, parameters=_EXPERTS),
)


def _read(config: Json, context: Context) -> Declaration:
    claims = (Claim(_STORAGES, "dynamic"),)
    return Declaration(lambda weight: claims)


INKLING2 = Dialect("inkling2", "inkling2", _STORAGES, _read)
