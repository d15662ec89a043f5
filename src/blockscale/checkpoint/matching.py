"""Groups stored tensors into weights, and checks each against its dialect and the config."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .dialects.base import Claim, Dialect, Tensors, Unsupported
from .files.container import FLOATS, CheckpointError, Spec, StoredTensor
from .storage import Objection, Part, Shape, Storage
from .weights import PackedWeight, Weight, swapped

#: Tensors that change what a layer's codes mean, unless its `Storage` has them.
_UNDECODED = (
    *("weight_zero_point", "weight_g_idx", "weight_scale_2", "weight_global_scale"),
    *("pre_quant_scale", "_weight_act_pre_scale", "input_rotation", "svdquant_lora_a"),
)
#: The second group is there for a table that is stored in shards, which share their scalars.
_EMBEDDING = re.compile(r"(embed|embeddings?|embed_tokens\w*|wte)(\.shard_\d+)?\.$")
#: Loaders take an embedding in this form whatever the config says of the other weights.
_FP8_EMBEDDING = Storage("fp8", "fp8", "{}", "{}_scale", tuple(FLOATS))


class Resolved(NamedTuple):
    weights: Sequence[Weight]
    #: What is wrong with each weight that is not among them.
    faults: dict[str, str]
    #: The tensors that belong to either.
    taken: set[str]


def holds_codes(tensor: StoredTensor) -> bool:
    """Whether it can only be part of a quantized weight."""
    packed = tensor.dtype in ("U8", "I8") and tensor.name.endswith((".weight", "_weight"))
    return packed or tensor.dtype.startswith(("F8", "F4"))


def resolve(
    tensors: Tensors, dialect: Dialect, claims: Callable[[str], Sequence[Claim]] | None
) -> Resolved:
    """`claims` is what the config says. With none, a weight is whatever its tensors fit."""
    weights: list[PackedWeight] = []
    faults: dict[str, str] = {}
    taken: set[str] = set()
    storages = dialect.also_read + dialect.storages
    matcher, seen = _Matcher(tensors, storages), set()

    def add(names: Iterable[str]) -> None:
        for name in names:
            if name in seen:
                continue
            seen.add(name)
            try:
                weight = matcher.weight(name, None if claims is None else claims(name))
            except (CheckpointError, Unsupported) as error:
                faults[name] = f"{name!r} {error}" if isinstance(error, Unsupported) else str(error)
                taken.update(*(_all_names(name, storage) for storage in storages))
                continue
            weights.append(weight)
            taken.update([part.name for part in weight.parts.values()])
            taken.update(_companions(name, weight.storage))

    add(_owners(tensors.values(), (*storages, _FP8_EMBEDDING), "data"))
    if claims is not None:  # scales whose codes are missing
        add(_owners((t for t in tensors.values() if t.name not in taken), storages, "scales"))
    return Resolved(weights, faults, taken)


def _owners(
    tensors: Iterable[StoredTensor], storages: Sequence[Storage], part: Part
) -> Iterator[str]:
    """The weights of which these tensors may be that part."""
    # No template has more than one dot, so a large model has few endings to look at.
    known: dict[tuple[str, str], str | None] = {}
    for tensor in tensors:
        name, dtype = tensor.name, tensor.dtype
        cut = name.rfind(".", 0, max(name.rfind("."), 0)) + 1
        key = name[cut:], dtype
        if key not in known:
            owners = [
                owner
                for s in storages
                if part != "data" or s.data != "{}" or dtype in (s.data_dtype, *s.other_data_dtypes)
                for owner in s.owners(key[0], part)
            ]
            known[key] = min(owners, key=len, default=None)
        if ending := known[key]:
            yield name[:cut] + ending


def _companions(weight: str, storage: Storage) -> dict[str, Objection | None]:
    if not storage.companions:  # as for most, and a model may have 100,000s of weights
        return {}
    module, dot, parameter = weight.rpartition(".")
    return {module + dot + name.format(parameter): why for name, why in storage.companions}


def _all_names(weight: str, storage: Storage) -> list[str]:
    module, dot, parameter = weight.rpartition(".")
    spellings = storage.suffixes(parameter).values()
    names = (module + dot + suffix for suffixes in spellings for suffix in suffixes)
    return [*names, *_companions(weight, storage)]


class _Layout(NamedTuple):
    """What a storage makes of one parameter's name, and one dtype and shape of codes."""

    #: Of the stored matrices. `None` if these cannot be its codes.
    shape: Shape | None
    #: The other parts, each with its spellings.
    parts: list[tuple[Part, list[str], Spec]]


class _Miss(NamedTuple):
    #: How many parts were right.
    parts: int
    message: str


class _Matcher:
    """Fits weights to storages. The work that a large model's experts share is done once."""

    def __init__(self, tensors: Tensors, storages: Sequence[Storage]) -> None:
        self._tensors, self._storages, self._anything = tensors, storages, [Claim(storages)]
        # By a storage's id, which is quicker than its hash. The value keeps that storage alive.
        self._suffixes: dict[tuple[int, str], tuple[Storage, dict[Part, list[str]]]] = {}
        self._layouts: dict[tuple[int, str, str, Shape], _Layout] = {}

    def weight(self, name: str, declared: Sequence[Claim] | None) -> PackedWeight:
        prefix = name[: name.rfind(".") + 1]
        claims, guessed = self._anything if declared is None else declared, declared is None
        embedding = _EMBEDDING.search(prefix) if "emb" in prefix or "wte" in prefix else None
        scopes = [prefix]
        if embedding:  # it has no inputs, and may be FP8 beside layers of another format
            claimed = [storage for claim in claims for storage in claim.storages]
            fp8 = [s for s in self._storages if s.order == "rows" and s.format.element.bits == 8]
            claims = [Claim([*claimed, *fp8, _FP8_EMBEDDING])]
            scopes += [prefix[: embedding.end(1) + 1]] if embedding[2] else []
        found = self._best(name, scopes, claims, guessed)
        if isinstance(found, _Miss):
            # If it is sound as something else, the fault is the config's.
            other = self._best(name, scopes, self._anything, guessed=True)
            said = dict.fromkeys(storage.title for claim in claims for storage in claim.storages)
            if (
                isinstance(other, _Miss)
                or other.format_name in said
                or len(other.parts) < found.parts
            ):
                raise CheckpointError(found.message)
            raise CheckpointError(
                f"the config says that {name!r} is {' or '.join(said) or 'unquantized'}, and its "
                f"tensors are {other.format_name}"
            )
        self._check_neighbours(found, prefix)
        return found

    def _check_neighbours(self, weight: PackedWeight, prefix: str) -> None:
        name, tensors, storage = weight.name, self._tensors, weight.storage
        for leaf in _UNDECODED:
            if (extra := tensors.get(prefix + leaf)) and extra not in weight.parts.values():
                raise CheckpointError(
                    f"{name!r} comes with {extra.name!r}, which blockscale cannot apply"
                )
        if name in tensors and name != weight.parts["data"].name:
            raise CheckpointError(f"{name!r} is there both unquantized and as {storage.title}")
        for key, objection in _companions(name, storage).items():
            if objection and key in tensors and (why := objection(tensors[key], weight.shape)):
                raise CheckpointError(f"blockscale cannot decode {name!r}: {key!r} {why}")

    def _best(
        self, name: str, scopes: Sequence[str], claims: Sequence[Claim], guessed: bool
    ) -> PackedWeight | _Miss:
        """The first fit, or else the nearest miss."""
        nearest = None
        for storages, activations in claims:
            for storage in storages:
                found = self._match(name, scopes, storage, activations == "static")
                if isinstance(found, _Miss):
                    nearest = found if nearest is None or found.parts > nearest.parts else nearest
                elif found:
                    stored_shape, parts = found
                    if guessed and "input_scale" in parts:
                        activations = "static"
                    shape = swapped(stored_shape, storage.transposed)
                    return PackedWeight(name, shape, parts, storage, activations)
        return nearest or _Miss(
            -1, f"the config says that {name!r} is unquantized, and it has codes or scales"
        )

    def _match(
        self, name: str, scopes: Sequence[str], storage: Storage, static: bool
    ) -> tuple[Shape, dict[Part, StoredTensor]] | _Miss | None:
        """`None` if the storage is not for parameters of this name."""
        prefix, tensors = scopes[0], self._tensors
        key = id(storage), name[len(prefix) :]
        if key not in self._suffixes:
            self._suffixes[key] = storage, storage.suffixes(key[1]) if storage.holds(name) else {}
        if not (suffixes := self._suffixes[key][1]):
            return None

        def missing(count: int, suffix: str) -> _Miss:
            what = f"{storage.title} weight {name!r}"
            return _Miss(count, f"{prefix + suffix!r} is missing, which the {what} needs")

        if (data := tensors.get(prefix + suffixes["data"][0])) is None:
            return missing(0, suffixes["data"][0])
        codes = data
        if data.dtype in storage.other_data_dtypes and data.shape:
            width = data.shape[-1] // (2 if data.dtype == "F4" else 1)
            codes = data.retyped("U8", (*data.shape[:-1], width))
        layout = self._layouts.get((*key, codes.dtype, codes.shape))
        if layout is None:
            layout = _layout(storage, suffixes, codes)
            self._layouts[(*key, codes.dtype, codes.shape)] = layout
        if layout.shape is None:
            what = f"an {storage.title} weight {name!r}"
            return _Miss(0, f"{data.name!r} is {data.spec}, which cannot be the codes of {what}")
        parts: dict[Part, StoredTensor] = {"data": codes}
        for part, spellings, spec in layout.parts:
            stored = _first(tensors, scopes, spellings)
            if stored is None:
                if part != "input_scale" or static:
                    return missing(len(parts), spellings[0])
                continue
            if not _fits(stored, part, spec, storage, layout.shape):
                need = f"the {storage.title} weight {name!r} needs {spec}"
                return _Miss(len(parts), f"{stored.name!r} is {stored.spec}, and {need}")
            if stored.dtype == "U8" and not storage.format.has_byte_scales:
                stored = stored.retyped("F8_E8M0", stored.shape)
            parts[part] = stored
        return layout.shape, parts


def _first(tensors: Tensors, scopes: Sequence[str], suffixes: list[str]) -> StoredTensor | None:
    for scope in scopes:
        for suffix in suffixes:
            if stored := tensors.get(scope + suffix):
                return stored
    return None


def _layout(storage: Storage, suffixes: dict[Part, list[str]], codes: StoredTensor) -> _Layout:
    fits = codes.dtype == storage.data_dtype and 0 not in codes.shape
    if not (shape := storage.shape_of(codes.shape) if fits else None):
        return _Layout(None, [])
    specs = storage.specs(shape).items()
    return _Layout(shape, [(part, suffixes[part], spec) for part, spec in specs if part != "data"])


def _fits(stored: StoredTensor, part: Part, spec: Spec, storage: Storage, shape: Shape) -> bool:
    if stored.dtype not in (storage.scale_dtypes if part == "scales" else FLOATS):
        return False
    if stored.shape == spec.shape:
        return True
    lead, count = shape[:-2], math.prod(stored.shape)
    if part != "scales" or storage.format.is_one_block:
        return count in (1, math.prod(lead))
    if storage.order == "swizzled" or count == 1:
        return count == math.prod(spec.shape)
    is_per_row = storage.format.is_one_block_a_line and not storage.block
    return is_per_row and stored.shape in (shape[:-1], (*shape[:-1], 1))
