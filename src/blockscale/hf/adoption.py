"""Makes a transformers model that `nn.load_quantized` fills ready to generate, adapt and save."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from ..checkpoint.model import Model
from ..names import module_of
from ..nn.models.slots import Slot, as_stored, match
from ..nn.quantized import QuantizedLinear
from .conversions import to_model
from .origin import origin_of
from .quantizer import attach, used


@contextlib.contextmanager
def adopting(model: Any, checkpoint: Model) -> Iterator[tuple[list[Slot], list[str]]]:
    """Gives what `match` gives, and changes the model only once the caller has filled it."""
    if not isinstance(model, PreTrainedModel):  # it only holds one
        slots, unused = match(model, as_stored(checkpoint.weights))
        yield slots, unused
        _attach_anew(model, origin_of(checkpoint, _packed(model, slots)))
        return
    rules = get_model_conversion_mapping(model)
    generation = generation_config(checkpoint, model.config)
    slots, unused = match(model, to_model(model, checkpoint.weights, rules))
    yield slots, unused
    _attach_anew(model, origin_of(checkpoint, _packed(model, slots)))
    model.hf_quantizer.rules = used(rules)
    if model.can_generate() and _has_default_generation_config(model):
        model.generation_config = generation
    model.eval()


def _packed(model: Any, slots: list[Slot]) -> list[Slot]:
    layers = (model.get_submodule(module_of(slot.names[0])) for slot in slots)
    pairs = zip(slots, layers, strict=True)
    return [slot for slot, layer in pairs if isinstance(layer, QuantizedLinear)]


def _attach_anew(model: Any, origin: Model | None) -> None:
    """It does not set `is_quantized`, with which Trainer would refuse any adapter but peft's."""
    for inner in model.modules():
        if isinstance(inner, PreTrainedModel):
            inner.hf_quantizer = None
    attach(model, origin)


def generation_config(checkpoint: Model, config: Any) -> Any:
    """Older checkpoints have its fields in config.json, and the model's `config` drops them."""
    if fields := checkpoint.source.json("generation_config.json"):
        return GenerationConfig.from_dict(fields)
    return GenerationConfig.from_model_config({**(checkpoint.config or {}), **config.to_dict()})


def _has_default_generation_config(model: Any) -> bool:
    return bool(model.generation_config == GenerationConfig.from_model_config(model.config))
