"""Groups stored tensors into weights, and checks each against its dialect and the config."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from .container import CheckpointError, Spec, StoredTensor
from .dialects.base import Claim, Dialect
from .storage import Part, Storage
from .weights import PackedWeight, swapped

Tensors = Mapping[str, StoredTensor]
#: Tensors that change what a layer's codes mean, and that no `Storage` has.
_UNDECODED = ("weight_zero_point", "weight_g_idx", "pre_quant_scale", "_weight_act_pre_scale")


def holds_codes(tensor: StoredTensor) -> bool:
    """Whether it can only be part of a quantized weight."""
    packed = tensor.dtype in ("U8", "I8") and tensor.name.endswith(".weight")
    return packed or tensor.dtype.startswith(("F8", "F4"))


def resolve(
    tensors: Tensors, dialect: Dialect, claims: Callable[[str], Sequence[Claim]] | None
) -> tuple[list[PackedWeight], dict[str, str]]:
    """The weights that are sound, and what is wrong with each other one.

    `claims` is the config's word. With none, a weight is whatever its tensors fit.
    """
    weights, faults = [], {}
    anything = [Claim(dialect.storages)]
    for name in _candidates(tensors, dialect.storages, with_orphans=claims is not None):
        try:
            declared = anything if claims is None else claims(name)
            weights.append(_resolve(name, tensors, declared, anything, guessed=claims is None))
        except CheckpointError as error:
            faults[name] = str(error)
    return weights, faults


def _candidates(tensors: Tensors, storages: Sequence[Storage], with_orphans: bool) -> list[str]:
    """The weights of which some part is there."""
    found = [
        storage.owner(name, "data")
        for storage in storages
        for name, tensor in tensors.items()
        if storage.data != "{}" or tensor.dtype == storage.data_dtype
    ]
    if with_orphans:
        taken = {n for w in set(found) if w for s in storages for n in s.names(w).values()}
        for name in tensors.keys() - taken:
            found += (storage.owner(name, "scales") for storage in storages)
    return [name for name in dict.fromkeys(found) if name]


def _resolve(
    name: str, tensors: Tensors, declared: Sequence[Claim], anything: Sequence[Claim], guessed: bool
) -> PackedWeight:
    weight, fault = _best(name, tensors, declared, guessed)
    if weight is None:
        # If it is sound as something else, the fault is the config's.
        other = _best(name, tensors, anything, guessed=True)[0]
        said = " or ".join({s.format_name: 0 for c in declared for s in c.storages})
        if other and other.format.name not in said.split() and len(other.parts) >= fault[0]:
            raise CheckpointError(
                f"the config says that {name!r} is {said or 'unquantized'}, and its tensors are "
                f"{other.format.name}"
            )
        raise CheckpointError(fault[1])
    module, dot, _ = name.rpartition(".")
    for extra in (module + dot + leaf for leaf in _UNDECODED):
        if extra in tensors:
            raise CheckpointError(f"{name!r} comes with {extra!r}, which blockscale cannot apply")
    if name in tensors and name != weight.parts["data"].name:
        raise CheckpointError(f"{name!r} is there both unquantized and as {weight.format.name}")
    return weight


def _best(
    name: str, tensors: Tensors, claims: Sequence[Claim], guessed: bool
) -> tuple[PackedWeight | None, tuple[int, str]]:
    """The first fit or, of the nearest miss, how many parts were right and what was wrong."""
    nearest = -1, f"the config says that {name!r} is unquantized, and it has codes or scales"
    for storages, activations in claims:
        for storage in storages:
            if not storage.holds(name):
                continue
            parts, fault = _match(name, tensors, storage, activations == "static")
            if fault is None:
                if guessed and "input_scale" in parts:
                    activations = "static"
                shape = storage.shape_of(parts["data"].shape) or ()
                shape = swapped(shape, storage.transposed)
                return PackedWeight(name, shape, parts, storage, activations), nearest
            if len(parts) > nearest[0]:
                nearest = len(parts), fault
    return None, nearest


def _match(
    name: str, tensors: Tensors, storage: Storage, static: bool
) -> tuple[dict[Part, StoredTensor], str | None]:
    """The parts that fit, up to the first that does not, and what is wrong with that one."""
    names, what = storage.names(name), f"{storage.format_name} weight {name!r}"
    data = tensors.get(names["data"])
    if data is None:
        return {}, f"{names['data']!r} is missing, which the {what} needs"
    shape = storage.shape_of(data.shape)
    if data.dtype != storage.data_dtype or shape is None or 0 in shape:
        return {}, f"{data.name!r} is {data.spec}, which cannot be the codes of an {what}"
    parts: dict[Part, StoredTensor] = {}
    for part, spec in storage.specs(shape).items():
        stored = tensors.get(names[part])
        if stored is None and (part != "input_scale" or static):
            return parts, f"{names[part]!r} is missing, which the {what} needs"
        if stored is not None:
            if not _fits(stored, part, spec, storage, math.prod(shape[:-2])):
                return parts, f"{stored.name!r} is {stored.spec}, and the {what} needs {spec}"
            parts[part] = stored
    return parts, None


def _fits(stored: StoredTensor, part: Part, spec: Spec, storage: Storage, matrices: int) -> bool:
    if part == "data":
        return True
    if stored.dtype not in (storage.scale_dtypes if part == "scales" else ("F32", "BF16", "F16")):
        return False
    if part != "scales" or storage.format.is_one_block:
        return stored.numel in (1, matrices)
    return stored.shape == spec.shape or stored.numel == math.prod(spec.shape) == 1
