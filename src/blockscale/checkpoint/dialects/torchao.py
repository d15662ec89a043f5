"""torchao's safetensors, whose headers describe each tensor. They are read and not written."""

import json
from collections.abc import Sequence
from dataclasses import replace

from ..storage import Storage
from .base import Activations, Claim, Context, Declaration, Dialect, Json, Unsupported

_MX = {"float8_e4m3fn": "mxfp8", "float8_e5m2": "mxfp8_e5m2", "float4_e2m1fn_x2": "mxfp4"}


def _storage(format: str, label: str, *scale_dtypes: str) -> Storage:
    return Storage(format, label, "_{}_qdata", "_{}_scale", scale_dtypes, parameters=r"[^.]+")


_UNSCALED = _storage("nvfp4", "NVFP4Tensor", "F8_E4M3")
_LINEAR = (
    *(_storage(format, "MXTensor", "F8_E8M0", "U8") for format in _MX.values()),
    replace(_UNSCALED, tensor_scale="_{}_per_tensor_scale", input_scale="_{}_act_per_tensor_scale"),
    _UNSCALED,
)
_STORAGES = (
    *_LINEAR,
    *(replace(storage, order="swizzled") for storage in _LINEAR),
    *(
        _storage(format, "Float8Tensor", "F32")
        for format in ("fp8_row", "fp8_1x128", "fp8_128x128", "fp8")
    ),
)


def _claim(name: str, entry: Json) -> Sequence[Claim]:
    kind = entry["_type"]
    if kind == "Tensor":
        return ()
    fields, parts = entry["_data"], entry["_tensor_data_names"]

    def fits(storage: Storage) -> bool:
        if kind == "Float8Tensor":
            block = tuple(fields["block_size"][-2:])
            return all(side in (0, b) for side, b in zip(storage.format.block, block, strict=True))
        format = _MX.get(fields["elem_dtype"]["_data"]) if kind == "MXTensor" else "nvfp4"
        return (
            (storage.format_name, storage.format.block_length) == (format, fields["block_size"])
            and (storage.order == "swizzled") == bool(fields.get("is_swizzled_scales"))
            and (storage.tensor_scale is not None) == ("per_tensor_scale" in parts)
        )

    storages = [storage for storage in _STORAGES if storage.label == kind and fits(storage)]
    if not storages:
        raise Unsupported(f"a {kind} with blocks of {fields.get('block_size')} for {name!r}")
    activations: Activations = "dynamic" if fields.get("act_quant_kwargs") else "none"
    return (Claim(storages, "static" if "act_per_tensor_scale" in parts else activations),)


def _read(config: Json, context: Context) -> Declaration:
    metadata = context.metadata
    if "tensor_names" not in metadata:
        raise Unsupported("tensors without their descriptions, which belong in the file's header")
    names = json.loads(metadata["tensor_names"])
    claims = {name: _claim(name, json.loads(metadata[name])) for name in names}
    return Declaration(lambda weight: claims.get(weight, ()))


TORCHAO = Dialect("torchao", "torchao", _STORAGES, _read)
