"""What a loaded model lacks of its checkpoint, kept so that saving needs none of the files.

That is the calibrated scales, and the scales of the weights that were decoded. Their codes are not
kept, since the model's values and those scales give them back.
"""

import dataclasses
import functools
from collections.abc import Container, Iterable
from typing import Any

import torch

from ..checkpoint.conversion.target import decodes_as
from ..checkpoint.files.container import DTYPES, Spec, StoredTensor
from ..checkpoint.files.source import Source
from ..checkpoint.held import CPU, held_tensor, values_of
from ..checkpoint.model import Model
from ..checkpoint.rows import has_packed_rows
from ..checkpoint.storage import Part
from ..checkpoint.weights import PackedWeight, SavedWeight, Weight, swapped
from ..formats import FLOAT_DTYPES, Element
from ..nn.models.slots import Slot
from ..tensor import QuantizedTensor

NO_FILES = Source("the model", None, {}, {}, {}, None, False, False)


def origin_of(checkpoint: Model, packed: Iterable[Slot]) -> Model | None:
    """The quantized weights in memory, without the parts that `restored` finds in the model."""
    if not checkpoint.dialect:
        return None
    in_layers = {source.name for slot in packed for source in slot.sources}
    weights: dict[str, Weight] = {}
    for name, weight in checkpoint.weights.items():
        if isinstance(weight, PackedWeight):
            # Companions are checked only in files, by functions that do not pickle.
            storage = dataclasses.replace(weight.storage, companions=())
            parts = _read(weight, _parts_in_model(weight, name in in_layers))
            weights[name] = dataclasses.replace(weight, parts=parts, storage=storage)
        elif isinstance(weight, SavedWeight) and weight.movable and name not in in_layers:
            weights[name] = dataclasses.replace(weight, parts=_read(weight, ()))
    scales = {key: _held(t.name, t.spec, t.load()) for key, t in checkpoint.cache_scales.items()}
    return dataclasses.replace(checkpoint, source=NO_FILES, weights=weights, cache_scales=scales)


def restored(old: Weight, weight: Weight) -> Weight | None:
    """A weight of the origin made whole, if it then has the values of the model's `weight`."""
    if old.shape != weight.shape:
        return None
    if isinstance(old, PackedWeight) and "data" not in old.parts:
        parts = _from_layer(old, weight) if weight.format else _from_values(old, weight)
        if parts is None:
            return None
        old = dataclasses.replace(old, parts=parts | old.parts)
    exact, values = values_of(old, torch.float32), values_of(weight, weight.dtype or torch.float32)
    # The model may have had another dtype when the weight was decoded.
    dtypes = [torch.float32] if weight.format else FLOAT_DTYPES
    if any(torch.equal(exact.to(dtype).to(values.dtype), values) for dtype in dtypes):
        return dataclasses.replace(old, name=weight.name)
    return None


def _parts_in_model(weight: PackedWeight, is_in_layer: bool) -> tuple[Part, ...]:
    storage, format = weight.storage, weight.format
    if storage.order == "columns" or format.element.bits not in (4, 8):
        return ()
    has_same_scales = format.has_byte_scales and storage.order != "swizzled" and not storage.block
    return ("data", "scales") if is_in_layer and has_same_scales else ("data",)


def _read(weight: Weight, but: Container[Part]) -> dict[Part, StoredTensor]:
    return {p: _held(t.name, t.spec, t.load()) for p, t in weight.parts.items() if p not in but}


def _held(name: str, spec: Spec, tensor: torch.Tensor) -> StoredTensor:
    raw = tensor.reshape(-1).view(torch.uint8)  # as which any dtype pickles
    return held_tensor(name, spec, functools.partial(torch.Tensor.view, raw, DTYPES[spec.dtype]))


def _part(old: PackedWeight, part: Part, raw: torch.Tensor) -> dict[Part, StoredTensor]:
    spec = old.storage.specs(swapped(old.shape, old.transposed))[part]
    return {part: _held(old.storage.names(old.name)[part], spec, raw)}


def _from_layer(old: PackedWeight, weight: Weight) -> dict[Part, StoredTensor] | None:
    assert weight.format is not None
    are_alike = decodes_as(old.format) == decodes_as(weight.format)
    if not (are_alike and has_packed_rows(old) and has_packed_rows(weight)):
        return None
    parts: dict[Part, StoredTensor] = {"data": weight.parts["data"]}
    if "scales" not in old.parts:
        (q,) = weight.slabs(CPU, whole=True)
        assert isinstance(q, QuantizedTensor)
        parts |= _part(old, "scales", q._raw_scales)
    return parts


def _from_values(old: PackedWeight, weight: Weight) -> dict[Part, StoredTensor] | None:
    """Codes of 1 decode to each element's scale, however the dialect stores the scales."""
    if "scales" not in old.parts:
        return None
    element = old.format.element
    one = (element.bias << element.mantissa_bits) * (0x11 if element.bits == 4 else 1)
    size = old.storage.specs(swapped(old.shape, old.transposed))["data"].nbytes
    ones = _part(old, "data", torch.full((size,), one, dtype=torch.uint8, device=CPU))
    scales = dataclasses.replace(old, parts=ones | old.parts)
    matrices: Any = (each.values(CPU, old.transposed, whole=True) for each in (weight, scales))
    codes = [_codes(element, *pair) for pair in zip(*matrices, strict=True)]
    return _part(old, "data", torch.cat(codes))


def _codes(element: Element, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The nearest ones. A value that was rounded to 16 bits is still nearest to its own code."""
    grid = torch.tensor([*map(element.magnitude, range(element.max_code + 1))], device=CPU)
    magnitudes = (values.float() / scales).nan_to_num(0).abs()
    codes = torch.bucketize(magnitudes, (grid[1:] + grid[:-1]) / 2, out_int32=True).to(torch.uint8)
    codes |= (values.signbit() ^ scales.signbit()).to(torch.uint8) * element.sign_bit
    if element.bits == 8:
        return codes
    codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, ::2] | codes[:, 1::2] << 4
