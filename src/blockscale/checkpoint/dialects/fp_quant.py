"""FP-Quant, as far as its weights are not rotated. It is read and not written."""

from dataclasses import replace

import torch

from ..files.container import StoredTensor
from ..storage import Companion, Shape, Storage
from .base import Claim, Context, Declaration, Dialect, Json, Unsupported
from .patterns import unless_ignored


def _rotates(stored: StoredTensor, shape: Shape) -> str | None:
    """The config names only the first value of a matrix that may have been trained since."""
    identity = torch.eye(stored.shape[0], dtype=torch.float32, device="cpu")
    return None if torch.equal(stored.load().float(), identity) else "rotates it"


_ROTATIONS = Companion("forward_hadamard_matrix", _rotates), Companion("backward_hadamard_matrix")
_NVFP4 = Storage(
    "nvfp4",
    "nvfp4",
    "q{}",
    "scales",
    ("U8", "F8_E4M3"),
    tensor_scale="{}_global_scale",
    input_scale="act_global_scale",
    divides=True,
    companions=_ROTATIONS,
)
# Its MXFP4 has a global scale too. That of the inputs is a constant, and nothing was calibrated.
_MXFP4 = replace(
    _NVFP4,
    format_name="mxfp4",
    scale_dtypes=("U8", "F8_E8M0"),
    input_scale=None,
    companions=(*_ROTATIONS, Companion("act_global_scale")),
)
_CLAIMS = {"nvfp4": Claim((_NVFP4,), "static"), "mxfp4": Claim((_MXFP4,), "dynamic")}


def _read(config: Json, context: Context) -> Declaration:
    for key in ("pseudoquantization", "store_master_weights"):
        if config.get(key):
            raise Unsupported(f"FP-Quant weights that are not packed ({key})")
    kind = config.get("forward_dtype", "nvfp4")
    if kind not in _CLAIMS:
        raise Unsupported(f"the forward_dtype {kind!r}")
    return Declaration(unless_ignored(config.get("modules_to_not_convert") or (), _CLAIMS[kind]))


FP_QUANT = Dialect("fp-quant", "fp_quant", (_NVFP4, _MXFP4), _read)
