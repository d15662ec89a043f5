"""A checkpoint as weights under their unquantized names, whatever its dialect."""

import collections
import dataclasses
import warnings
from dataclasses import dataclass

import torch
from typing_extensions import Self

from ..tensor import QuantizedTensor
from . import native, roles
from .cache_scales import cache_scale_keys
from .detection import detect
from .dialects import DIALECTS
from .dialects.base import Dialect, Json, Tensors, Unsupported
from .dialects.modelopt import MODELOPT
from .files.container import FLOATS, CheckpointError, StoredTensor
from .files.source import PathLike, Source, natural_order, open_source
from .matching import Resolved, holds_codes, resolve
from .ranks import split_ranks
from .rows import has_packed_rows
from .weights import PackedWeight, SavedWeight, Weight, decoded, swapped


@dataclass(frozen=True)
class Model:
    source: Source
    config: Json | None
    #: `None` for an unquantized checkpoint.
    dialect: str | None
    weights: dict[str, Weight]
    #: By the attention module, and "k", "v" or what else `cache_scale_keys` knows.
    cache_scales: dict[tuple[str, str], StoredTensor]
    fp8_cache: bool
    #: One line for each weight that cannot be decoded, and so is not in `weights`.
    faults: list[str]
    #: From whichever of the source's files has it. Empty if none has.
    quantization_config: Json

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that it computes in, which is that of most of its unquantized bytes."""
        sizes = collections.Counter({torch.bfloat16: 0})
        for weight in self.weights.values():
            if weight.dtype in FLOATS.values():
                sizes[weight.dtype] += weight.nbytes  # type: ignore[index]
        return sizes.most_common(1)[0][0]

    def check(self) -> Self:
        if self.faults:
            more = f" (and {len(self.faults) - 1} more faults)" if len(self.faults) > 1 else ""
            raise CheckpointError(self.faults[0] + more)
        return self


def open_model(
    source: PathLike, revision: str | None = None, subfolder: str | None = None
) -> Model:
    """Reads headers and configs. A damaged weight is listed in `faults`, and all else raises."""
    files = open_source(source, revision, subfolder)
    try:
        return _read(files)
    except Unsupported as error:
        raise CheckpointError(f"blockscale cannot read {files.name}, which has {error}") from None


def _read(files: Source) -> Model:
    config = files.json("config.json")
    dialect, declaration, fields = detect(files, config)
    is_native = not dialect and all(native.NAME in header for header in files.metadata.values())
    tensors: Tensors = files.tensors
    if declaration and declaration.regroup:
        tensors = declaration.regroup(tensors)
    if is_native:
        saved = native.saved_weights(files)
        resolved = Resolved(saved, {}, {part.name for w in saved for part in w.parts.values()})
    elif dialect and declaration:
        resolved = resolve(tensors, dialect, declaration.claims)
    else:
        dialect, resolved = _guess(files, config)
    found, faults, taken = resolved
    if dialect is MODELOPT and roles.has_conv1d(config, {}):
        found = [_as_conv1d(weight) for weight in found]

    # The tensors are in natural order, and each weight takes the place of its codes.
    packed = {weight.parts["data"].name: weight for weight in found}
    weights: dict[str, Weight] = {}
    cache_scales: dict[tuple[str, str], StoredTensor] = {}
    for key, tensor in tensors.items():
        if key in taken:
            if weight := packed.get(key):
                weights[weight.name] = weight
        elif not is_native and holds_codes(tensor):
            faults[key] = (
                f"{key!r} is {tensor.dtype}, and no scale that blockscale knows is beside it"
            )
        elif declaration and (keys := cache_scale_keys(key)):
            cache_scales |= dict.fromkeys(keys, tensor)
        else:
            weights[key] = Weight(key, tensor.shape, {"data": tensor})
    if declaration and declaration.ranks:
        weights = {weight.name: weight for weight in split_ranks(weights, declaration.ranks)}
    fp8_cache = declaration is not None and declaration.fp8_cache
    if fp8_cache is None:
        fp8_cache = bool(cache_scales)
    if dialect and not (found or faults or cache_scales):
        raise CheckpointError(
            f"the config of {files.name} declares {dialect.name} weights, and none of its "
            "tensors is quantized"
        )
    lines = [faults[key] for key in sorted(faults, key=natural_order)]
    name = dialect.name if dialect else native.NAME if found else None
    return Model(files, config, name, weights, cache_scales, fp8_cache, lines, fields)


def _as_conv1d(weight: Weight) -> Weight:
    if not (isinstance(weight, PackedWeight) and roles.is_conv1d_name(weight.name)):
        return weight
    return dataclasses.replace(weight, shape=swapped(weight.shape), was_conv1d=True)


def _guess(files: Source, config: Json | None) -> tuple[Dialect | None, Resolved]:
    """Without a quantization config, the dialect is the one that explains the most tensors."""
    # A name alone, such as one that ends in "_blocks", does not make a checkpoint quantized.
    if not any(t.dtype == "U8" or holds_codes(t) for t in files.tensors.values()):
        return None, Resolved([], {}, set())
    # The others' tensors do not tell enough, such as whether torchao's scales are swizzled.
    tries = [(d, resolve(files.tensors, d, None)) for d in DIALECTS.values() if d.write]
    dialect, resolved = max(tries, key=lambda pair: _explained(pair[1]))
    if resolved.weights and config and "architectures" in config:
        first = resolved.weights[0]
        raise CheckpointError(
            f"the config of {files.name} has no quantization_config, and {first.name!r} is "
            f"{first.format_name}"
        )
    return dialect if resolved.weights or resolved.faults else None, resolved


def _explained(resolved: Resolved) -> tuple[int, int]:
    """The parts of sound weights. Without any, a dialect that knows the damaged ones is best."""
    parts = sum(len(weight.parts) for weight in resolved.weights)
    return parts, -len(resolved.faults) if parts else len(resolved.faults)


def load(
    source: PathLike,
    device: torch.device | str | int = "cpu",
    *,
    revision: str | None = None,
    subfolder: str | None = None,
) -> dict[str, torch.Tensor | QuantizedTensor]:
    """The tensors of a file of `save`, or of a checkpoint in any dialect that `convert` reads.

    A dialect's quantized weight comes as one `QuantizedTensor` under its unquantized name. Those
    that no rowwise one can stand for, such as gpt-oss's experts, are decoded, with a warning.

    Args:
        source: a safetensors file, a model folder or a Hugging Face id or URL.
        device: where the tensors go.
        revision: a branch, a tag or a commit of a Hugging Face model.
        subfolder: where in `source` the model is.
    """
    model, device = open_model(source, revision, subfolder).check(), torch.device(device)
    tensors = {name: load_weight(w, model.dtype, device) for name, w in model.weights.items()}
    packed = [w for w in model.weights.values() if w.format and not isinstance(w, SavedWeight)]
    scales = [weight.parts["input_scale"] for weight in packed if "input_scale" in weight.parts]
    for stored in (*scales, *model.cache_scales.values()):
        tensors[stored.name] = stored.load().to(device)
    if plain := [w.name for w in packed if isinstance(tensors[w.name], torch.Tensor)]:
        warnings.warn(
            f"{len(plain)} weights, such as {plain[0]!r}, are 3-D, transposed or in blocks that no "
            f"format has, so they were decoded to {model.dtype}",
            stacklevel=2,
        )
    return tensors


def load_weight(
    weight: Weight, dtype: torch.dtype, device: torch.device
) -> torch.Tensor | QuantizedTensor:
    """All of one weight. `dtype` is what a dialect's codes stand for."""
    if isinstance(weight, SavedWeight):
        return weight.load(device)
    if weight.format is None:
        return weight.parts["data"].load().to(device)
    if has_packed_rows(weight):
        (q,) = weight.slabs(device, whole=True)
        assert isinstance(q, QuantizedTensor)
        # `matmul` would take the default rule's scales for powers of two.
        format = q.format if q.format.has_byte_scales else q.format.replace(scale_rule="exact")
        return q._with_scales(q._raw_scales, q._encoding._replace(format=format, dtype=dtype))
    return torch.cat(list(decoded(weight, dtype, device))).view(weight.shape)
