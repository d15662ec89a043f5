"""`load_quantized`: fills a model from a checkpoint, one weight at a time."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from ...checkpoint.files.source import PathLike
from ...checkpoint.held import values_of
from ...checkpoint.model import open_model
from ...formats import Format, get_format
from ...names import leaf_of, module_of
from ..blocks.packed_experts import pack
from ..pretrained import is_of_transformers_5
from .bypasses import set_fast_paths
from .packed_experts import packed_experts, read_experts
from .packing import packed_layer, stays_packed
from .slots import Slot, as_stored, match

_Model = TypeVar("_Model", bound=torch.nn.Module)


@torch.no_grad()
def load_quantized(
    model: _Model,
    source: PathLike,
    *,
    activations: Format | str | None = None,
    device: torch.device | str | None = None,
    pack_experts: bool = True,
    revision: str | None = None,
    subfolder: str | None = None,
) -> _Model:
    """Fill `model` from any checkpoint that `blockscale.checkpoint` reads, and return it.

    Each `torch.nn.Linear` whose weight is quantized there becomes a `QuantizedLinear`. Build the
    model on the meta device, and no more than one weight is ever decoded in memory. A model of
    transformers comes in evaluation mode, with the checkpoint's generation config, and
    `save_pretrained` and peft take it.

    Args:
        source: a safetensors file, a model folder or a Hugging Face id or URL.
        activations: as in `QuantizedLinear`.
        device: where the model ends up. By default tensors stay where they are, or go to the CPU.
        pack_experts: whether the experts of a model of transformers stay packed. If not, they are
            decoded, and can train.
        revision: a branch, a tag or a commit of a Hugging Face model.
        subfolder: where in `source` the model is.
    """
    format = None if activations is None else get_format(activations)
    checkpoint = open_model(source, revision, subfolder).check()
    if not any(map(is_of_transformers_5, model.modules())):
        _fill(model, *match(model, as_stored(checkpoint.weights)), format, device, pack_experts)
    else:
        from ...hf.adoption import adopting

        with adopting(model, checkpoint) as (slots, unused):
            _fill(model, slots, unused, format, device, pack_experts)
    return model if device is None else model.to(device)


def _fill(
    model: torch.nn.Module,
    slots: Sequence[Slot],
    unused: Sequence[str],
    activations: Format | None,
    device: torch.device | str | None,
    pack_experts: bool,
) -> None:
    def place(slot: Slot) -> torch.device:
        return torch.device(device or ("cpu" if slot.tensor.is_meta else slot.tensor.device))

    _compute_buffers(model, {name for slot in slots for name in slot.names})
    packed = {slot.names[0]: slot for slot in slots if stays_packed(model, slot)}
    experts = packed_experts(model, slots) if pack_experts else {}
    plain = [slot for slot in slots if not (slot.names[0] in packed or slot.names[0] in experts)]
    for slot in plain:
        _fill_tensor(model, slot, place(slot))
    for name, slot in packed.items():
        bias: Any = model.get_submodule(module_of(name)).bias
        layer = packed_layer(slot, bias, activations, place(slot))
        model.set_submodule(module_of(name), layer.train(model.training))
    for path, names in itertools.groupby(experts, module_of):
        weights = {
            leaf_of(name): read_experts(experts[name], place(experts[name])) for name in names
        }
        pack(model.get_submodule(path), weights)
    set_fast_paths(model)
    warn_of(plain, unused, stacklevel=5)


def warn_of(plain: Sequence[Slot], unused: Sequence[str], stacklevel: int) -> None:
    """`plain` has the slots that do not stay packed."""
    if decoded := list({s.name: s for slot in plain for s in slot.sources if s.format}):
        warnings.warn(
            f"{len(decoded)} quantized weights, such as {decoded[0]!r}, were decoded to the "
            "model's dtype: they are experts that do not stay packed, or a QuantizedLinear cannot "
            "stand in for their layer",
            stacklevel=stacklevel,
        )
    if unused:
        warnings.warn(
            f"the model has no place for {len(unused)} of the checkpoint's tensors, "
            f"such as {unused[0]!r}",
            stacklevel=stacklevel,
        )


def _fill_tensor(model: torch.nn.Module, slot: Slot, device: torch.device) -> None:
    old = slot.tensor
    new = old if old.device == device else torch.empty_like(old, device=device)
    new.copy_(values_of(slot.weight, new.dtype, device))
    if isinstance(old, torch.nn.Parameter) and new is not old:
        new = torch.nn.Parameter(new, old.requires_grad)
    for name in slot.names:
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
