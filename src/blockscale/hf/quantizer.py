"""The quantizer: what transformers calls while it loads, trains, compiles and saves a model."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoint import CheckpointError
from ..checkpoint.held import values_of
from ..checkpoint.model import Model
from ..formats import get_format
from ..names import is_numbered
from ..nn.models.bypasses import set_fast_paths
from ..nn.models.fusing import fuse_blocks
from ..nn.models.loading import warn_of
from ..nn.models.packed_experts import packed_experts
from ..nn.models.packing import stays_packed
from ..nn.models.slots import Slot, match
from ..nn.packed import Packed
from ..nn.pretrained import watch_saving
from ..nn.quantized import QuantizedLinear
from . import saving
from .casting import cast_weights, open_files
from .config import METHOD
from .conversions import to_model
from .decoding import decode_layers
from .origin import origin_of
from .staging import Staging, placeholder


@dataclass
class Reading:
    """A checkpoint that blockscale reads, for transformers to load as `state`."""

    checkpoint: Model
    #: Whether the model may have a head that the checkpoint lacks.
    may_lack_head: bool
    pack_experts: bool
    #: It is filled once there is a model to tell the names.
    state: dict[str, Any] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> "Reading":
        """transformers copies its configs."""
        return self


class ReadingConfig(QuantizationConfigMixin):
    """Brings a `Reading` to the quantizer."""

    def __init__(self, reading: Reading | None, activations: str | None, fuse: bool) -> None:
        self.quant_method, self.reading = METHOD, reading
        self.activations, self.fuse = activations, fuse

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


class _Unread:
    """An entry of a state dict, which transformers reads as it reads a file's: by `[...]`."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot

    def __getitem__(self, index: Any) -> torch.Tensor:
        return values_of(self.slot.weight, self.slot.tensor.dtype)[index]


@register_quantizer(METHOD)
class BlockscaleQuantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True
    #: The option of `save_pretrained`, during that call.
    allow_drop = False

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        if self.pre_quantized:
            raise CheckpointError(
                f"the model's config has the method {METHOD!r}, which describes no stored weights; "
                "save_pretrained of a packed model writes the right config"
            )
        #: What `save_pretrained` needs: the rules by which the model was loaded, and from where.
        self.rules: list[Any] | None = None
        self.origin: Model | None = None
        self._loading: tuple[Any, Sequence[str] | None, torch.dtype] | None = None
        self._staging: Staging | None = None
        self._beside_packed: set[str] = set()

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, dtype: Any = None, **context: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("packed layers cannot be sharded; device_map spreads whole layers")
        super().preprocess_model(model, dtype, **context)
        self._loading = model, context.get("checkpoint_files"), dtype

    def update_weight_conversions(self, rules: list[Any], model: Any = None) -> list[Any]:
        """The first call that knows the rules, and the last before devices are chosen by size."""
        if self._loading is None:
            return rules
        (model, files, dtype), self._loading = self._loading, None
        config = self.quantization_config
        reading: Reading | None = getattr(config, "reading", None)
        if reading:
            checkpoint, weights = reading.checkpoint, reading.checkpoint.weights
        else:
            checkpoint = open_files(files)
            weights = cast_weights(checkpoint, config)
        # Without a reading, transformers reports on its own loading.
        is_optional = may_lack(model, reading.may_lack_head) if reading else lambda name: True
        slots, unused = match(model, to_model(model, weights, rules), is_optional)

        # Such layers would overflow in the model's dtype.
        in_fp32 = _matcher([key.replace("*", ".*") for key in model._get_dtype_plan(dtype)])
        narrow = [slot for slot in slots if not in_fp32(slot.names[0])]
        packed = {slot.names[0]: slot for slot in narrow if stays_packed(model, slot)}
        experts = packed_experts(model, narrow) if reading and reading.pack_experts else {}
        self.rules, self.origin = used(rules), origin_of(checkpoint, packed.values())
        activations = get_format(config.activations) if config.activations else None
        self._staging = Staging(model, packed, experts, activations)
        if reading is None:
            if not packed:
                raise CheckpointError(f"no layer of {type(model).__name__} can be packed")
            # Of the results of a split, transformers asks only about the first.
            sources = {source.name for slot in packed.values() for source in slot.sources}
            self._beside_packed = {s.names[0] for s in slots if s.sources[0].name in sources}
            return rules

        packed = self._staging.slots
        for slot in slots:
            names = [name for name in slot.names if name not in model.all_tied_weights_keys]
            for name in names or slot.names[:1]:
                reading.state[name] = placeholder() if name in packed else _Unread(slot)
        is_expected = _matcher(model._keys_to_ignore_on_load_unexpected or ())
        plain = [slot for slot in slots if slot.names[0] not in packed]
        warn_of(plain, [name for name in unused if not is_expected(name)], stacklevel=6)
        return []

    def param_needs_quantization(self, model: Any, param_name: str, **context: Any) -> bool:
        return self._packed(param_name) is not None or param_name in self._beside_packed

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        slot = self._packed(param_name)
        return slot.weight.nbytes / param.numel() if slot else param.element_size()

    def _packed(self, name: str) -> Slot | None:
        return self._staging.slots.get(name) if self._staging else None

    def get_quantize_ops(self) -> Staging | None:
        return self._staging

    def _process_model_after_weight_loading(self, model: Any, **context: Any) -> Any:
        assert self._staging is not None
        self._staging.finish()
        self._staging, self._beside_packed = None, set()
        set_fast_paths(model)
        attach(model, self.origin)
        config = self.quantization_config
        if config.fuse:
            fuse_blocks(model)
        if reading := getattr(config, "reading", None):
            config.reading = None
            reading.state.clear()
            saving.declare(model, reading.checkpoint.quantization_config)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # transformers saves the adapter alone
        return saving.stored_tensors(model, self.rules, self.origin, self.allow_drop), {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        decode_layers(model, dtype or model.dtype)  # `Module.to` does not change the config's
        for inner in model.modules():
            if isinstance(inner, PreTrainedModel):
                self.remove_quantization_config(inner)
                for name in ("hqq_quantized", "_weight_conversions"):
                    vars(inner).pop(name, None)
                vars(inner.config).pop("_is_quantized", None)
                saving.undeclare(inner.config)
        return model


def attach(model: torch.nn.Module, origin: Model | None) -> None:
    """Gives each model of transformers within `model` a quantizer, which saves it rightly."""
    watch_saving(Packed)  # though all its weights may have been decoded
    for inner in model.modules():
        if isinstance(inner, PreTrainedModel):
            if getattr(inner, "hf_quantizer", None) is None:
                inner.hf_quantizer = saver(None, origin)
            _forget_packed_ties(inner)
    update_flags(model)


def _forget_packed_ties(model: Any) -> None:
    """A head that was loaded packed has values of its own, which `tie_weights` must leave."""
    if model._tied_weights_keys and getattr(model.config, "tie_word_embeddings", False):
        packed = {f"{n}.weight" for n, m in model.named_modules() if isinstance(m, QuantizedLinear)}
        kept = dict(tie for tie in model._tied_weights_keys.items() if packed.isdisjoint(tie))
        if kept != model._tied_weights_keys:  # in some models it is a property, with no setter
            model._tied_weights_keys = kept


def update_flags(model: torch.nn.Module) -> None:
    """Tells transformers and peft whether each model within `model` still has packed layers."""
    for inner in model.modules():
        if isinstance(vars(inner).get("hf_quantizer"), BlockscaleQuantizer):
            is_packed = any(isinstance(module, Packed) for module in inner.modules())
            # `prepare_model_for_kbit_training` turns checkpointing on only for methods on its own
            # list. This is the one entry of that list which nothing else reads.
            vars(inner)["hqq_quantized"] = is_packed
            if not is_packed:  # or Trainer, `half` and `float` would refuse a plain model
                vars(inner)["is_quantized"] = False


def saver(rules: list[Any] | None, origin: Model | None) -> BlockscaleQuantizer:
    """A quantizer for a model that is loaded already."""
    quantizer = BlockscaleQuantizer(ReadingConfig(None, None, False), pre_quantized=False)
    quantizer.rules, quantizer.origin = rules, origin
    return quantizer


def used(rules: Sequence[Any]) -> list[Any]:
    return [rule for rule in rules if rule.was_used()]


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def may_lack(model: Any, head: bool) -> Callable[[str], bool]:
    """A test of the tensors that a checkpoint need not have. With `head`, a head's are such."""
    is_optional = _matcher(
        [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
    )
    return lambda name: is_optional(name) or (head and not is_numbered(name))
