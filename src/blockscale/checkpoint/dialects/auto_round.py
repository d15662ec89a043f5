"""The float formats of Intel's AutoRound, which borrows others' names. They are only read."""

from ..storage import Storage
from .base import Activations, Claim, Context, Declaration, Dialect, Json, Unsupported
from .compressed_tensors import MXFP4, MXFP8
from .grids import FLOAT_SCALES, fp8_in_blocks

_BLOCKS = Storage("fp8_128x128", "fp", "{}", "{}_scale_inv", FLOAT_SCALES)


def _read(config: Json, context: Context) -> Declaration:
    for key, value in config.items():
        if value and key in ("hadamard_config", "rotation_config", "transform_config"):
            raise Unsupported(f"rotated weights ({key})")
    kind, size = str(config.get("data_type", "int")), config.get("group_size")
    storages: tuple[Storage, ...]
    if "mx_fp" in kind:
        storages = MXFP4, MXFP8
    elif kind in ("fp", "fp8") and isinstance(size, list):
        storages = fp8_in_blocks(_BLOCKS, *size)
    else:
        raise Unsupported(f"AutoRound weights of data_type {kind!r} and group_size {size!r}")

    def claims(fields: Json) -> tuple[Claim]:
        inputs: Activations = "dynamic" if (fields.get("act_bits") or 16) < 16 else "none"
        return (Claim(storages, inputs),)

    # A layer's tensors tell its width, but not that of its inputs.
    default = claims(config)
    layers = {
        f"{module}.weight": claims(config | fields)
        for module, fields in (config.get("extra_config") or {}).items()
    }
    return Declaration(lambda weight: layers.get(weight, default), fp8_cache=None)


AUTO_ROUND = Dialect("auto-round", "auto-round", (MXFP4, MXFP8, _BLOCKS), _read)
