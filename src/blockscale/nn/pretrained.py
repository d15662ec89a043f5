"""Makes `save_pretrained` of transformers write packed layers rightly, whoever put them in.

A layer cannot tell which model holds it, so the method itself is wrapped, once a process has both
a packed layer and transformers. It acts only on models that hold such a layer, or were
loaded by blockscale. `resize_token_embeddings` is wrapped with it, to refuse a packed head, and
`num_parameters`, to count packed weights.
"""

import functools
import sys
from typing import Any

import torch


def pretrained_class() -> Any:
    """`PreTrainedModel` if it is imported, and otherwise `None`."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def is_of_transformers_5(model: torch.nn.Module) -> bool:
    is_pretrained = isinstance(model, pretrained_class() or ())
    return is_pretrained and "transformers.core_model_loading" in sys.modules


def count_packed(model: torch.nn.Module, packed: Any) -> int:
    """The elements of the packed weights, which are not among the model's parameters."""
    return sum(m.packed_elements() for m in model.modules() if isinstance(m, packed))


def watch_saving(packed: type) -> None:
    """Each new layer asks again, since a model that is unpickled registers no module."""
    if base := pretrained_class():
        _wrap(base, packed)
    else:
        _wait_for_transformers(packed)


@functools.cache
def _wait_for_transformers(packed: type) -> None:
    """A later model is the first sign of it."""
    register = torch.nn.modules.module.register_module_module_registration_hook
    register(lambda *registration: watch_saving(packed))


@functools.cache
def _wrap(base: Any, packed: type) -> None:
    save, resize, count = base.save_pretrained, base.resize_token_embeddings, base.num_parameters

    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = type(getattr(model, "hf_quantizer", None)).__module__.startswith("blockscale.")
        if not (is_ours or any(isinstance(module, packed) for module in model.modules())):
            return save(model, *args, **kwargs)
        if not is_of_transformers_5(model):
            raise ValueError(
                "save_pretrained of a model with a QuantizedLinear needs transformers 5; "
                "save its state_dict()"
            )
        from ..hf.save_call import save_packed

        return save_packed(save, model, *args, **kwargs)

    @functools.wraps(resize)
    def resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
        # transformers would fail at the head, with the embedding resized already.
        if isinstance(model.get_output_embeddings(), packed):
            raise ValueError(
                "the model's head is packed, and cannot be resized; resize the model before it is "
                "quantized, or leave its head unquantized"
            )
        return resize(model, *args, **kwargs)

    @functools.wraps(count)
    def num_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> Any:
        frozen = 0 if only_trainable else count_packed(model, packed)
        return count(model, only_trainable, *args, **kwargs) + frozen

    base.save_pretrained, base.resize_token_embeddings = save_pretrained, resize_token_embeddings
    base.num_parameters = num_parameters
