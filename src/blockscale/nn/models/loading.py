"""`load_quantized`: fills a model from a checkpoint, one weight at a time."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from ...checkpoint.files.source import PathLike
from ...checkpoint.model import load_weight, open_model
from ...formats import Format, get_format
from ...names import leaf_of
from ...ops import dequantize
from ...tensor import QuantizedTensor
from ..linear import Linear
from ..quantized import QuantizedLinear
from .bypasses import MOSTLY_READ, set_fast_paths
from .slots import match

_Model = TypeVar("_Model", bound=torch.nn.Module)


@torch.no_grad()
def load_quantized(
    model: _Model,
    source: PathLike,
    *,
    activations: Format | str | None = None,
    device: torch.device | str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> _Model:
    """Fill `model` from any checkpoint that `blockscale.checkpoint` reads, and return it.

    Each `torch.nn.Linear` whose weight is quantized there becomes a `QuantizedLinear`. Build the
    model on the meta device, and no more than one weight is ever decoded in memory.

    Args:
        source: a safetensors file, a model folder or a Hugging Face id or URL.
        activations: as in `QuantizedLinear`.
        device: where the model ends up. By default tensors stay where they are, or go to the CPU.
        revision: a branch, a tag or a commit of a Hugging Face model.
        subfolder: where in `source` the model is.
    """
    format = None if activations is None else get_format(activations)
    checkpoint = open_model(source, revision, subfolder).check()
    slots, unused = match(model, checkpoint.weights)

    def place(tensor: torch.Tensor) -> torch.device:
        return torch.device(device or ("cpu" if tensor.is_meta else tensor.device))

    _compute_buffers(model, {name for slot in slots for name in slot.names})
    decoded, packed = [], {}
    for names, tensor, weights in slots:
        values = (load_weight(weight, checkpoint.dtype, place(tensor)) for weight in weights)
        first = next(values)
        is_rowwise = isinstance(first, QuantizedTensor) and first._encoding.axis == 1
        if _is_replaceable(model, names) and is_rowwise:
            packed[names[0]] = first
            continue
        decoded += [weight.name for weight in weights if weight.format]
        _fill(model, names, tensor, itertools.chain([first], values), place(tensor))
    for name, weight in packed.items():
        path = name.removesuffix(".weight")
        assert isinstance(weight, QuantizedTensor)
        layer = QuantizedLinear(weight, model.get_submodule(path).bias, activations=format)  # type: ignore[arg-type]
        model.set_submodule(path, layer.train(model.training))
    set_fast_paths(model)
    if decoded:
        warnings.warn(
            f"{len(decoded)} quantized weights, such as {decoded[0]!r}, were decoded to the "
            "model's dtype: they are experts, or a QuantizedLinear cannot stand in for their layer",
            stacklevel=3,
        )
    if unused:
        warnings.warn(
            f"the model has no place for {len(unused)} of the checkpoint's tensors, "
            f"such as {unused[0]!r}",
            stacklevel=3,
        )
    return model if device is None else model.to(device)


def _is_replaceable(model: torch.nn.Module, names: list[str]) -> bool:
    """Whether the tensor of these names is the untied weight of a plain Linear within the model."""
    path, _, leaf = names[0].rpartition(".")
    if len(names) > 1 or leaf != "weight" or leaf_of(path) in ("", MOSTLY_READ):
        return False
    return type(model.get_submodule(path)) in (torch.nn.Linear, Linear)


def _fill(
    model: torch.nn.Module,
    names: list[str],
    old: torch.Tensor,
    values: Iterator[torch.Tensor | QuantizedTensor],
    device: torch.device,
) -> None:
    new = old if old.device == device else torch.empty_like(old, device=device)
    first = 0
    for value in values:
        plain = dequantize(value, new.dtype) if isinstance(value, QuantizedTensor) else value
        if plain.shape == new.shape:
            new.copy_(plain)
        else:
            new.view(-1, new.shape[-1])[first : first + len(plain)] = plain
            first += len(plain)
    if isinstance(old, torch.nn.Parameter) and new is not old:
        new = torch.nn.Parameter(new, old.requires_grad)
    for name in names:
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, new)


def _compute_buffers(model: torch.nn.Module, stored: set[str]) -> None:
    """Buffers that no checkpoint holds, such as rotary frequencies, have no values on meta."""
    for path, module in model.named_modules():
        for leaf, buffer in list(module.named_buffers(recurse=False)):
            name = f"{path}.{leaf}".lstrip(".")
            if buffer.is_meta and name not in stored:
                _compute_buffer(model, module, name)


def _compute_buffer(model: torch.nn.Module, module: torch.nn.Module, name: str) -> None:
    """By transformers' initialiser. Equal results from zeros and from ones show that it wrote."""
    # The innermost model's initialiser counts, such as a vision tower's.
    owners = itertools.accumulate(name.split(".")[:-1], getattr, initial=model)
    initialisers = [owner._init_weights for owner in owners if hasattr(owner, "_init_weights")]
    initialise: Any = initialisers[-1] if initialisers else lambda module: None
    runs = []
    buffers = dict(module.named_buffers(recurse=False))
    for content in (0, 1):
        for leaf, buffer in buffers.items():
            if buffer.is_meta:
                setattr(module, leaf, torch.full_like(buffer, content, device="cpu"))
        initialise(module)
        runs.append(model.get_buffer(name))
    if not torch.equal(*runs):
        for leaf, buffer in buffers.items():
            setattr(module, leaf, buffer)
        raise ValueError(
            f"the buffer {name!r} is on the meta device, and neither stored nor computed by the "
            "model; build the model under accelerate.init_empty_weights(), which keeps buffers real"
        )
