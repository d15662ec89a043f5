"""Makes a transformers model that `nn.load_quantized` fills ready to generate, adapt and save."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from ..checkpoint.model import Model
from ..nn.models.slots import Slot, as_stored, match
from .conversions import to_model
from .quantizer import attach
from .saving import origin_of


@contextlib.contextmanager
def adopting(model: Any, checkpoint: Model) -> Iterator[tuple[list[Slot], list[str]]]:
    """Gives what `match` gives, and changes the model only once the caller has filled it."""
    if not isinstance(model, PreTrainedModel):  # it only holds one
        yield match(model, as_stored(checkpoint.weights))
        attach(model, origin_of(checkpoint))
        return
    rules, generation = get_model_conversion_mapping(model), generation_config(checkpoint)
    yield match(model, to_model(model, checkpoint.weights, rules))
    # Not `is_quantized`, with which Trainer would refuse any adapter but peft's.
    model.hf_quantizer = None
    attach(model, origin_of(checkpoint))
    model.hf_quantizer.remember(checkpoint, rules)
    if generation and model.can_generate() and _has_default_generation_config(model):
        model.generation_config = generation
    model.eval()


def generation_config(checkpoint: Model) -> Any:
    fields = checkpoint.source.json("generation_config.json")
    return GenerationConfig.from_dict(fields) if fields else None


def _has_default_generation_config(model: Any) -> bool:
    return bool(model.generation_config == GenerationConfig.from_model_config(model.config))
