"""peft's LoRA on a `QuantizedLinear`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
from peft.tuners import lora, tuners_utils
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from peft.utils import transformers_weight_conversion as conversion

from ..checkpoint import CheckpointError
from ..checkpoint.model import open_model
from ..nn.blocks.experts_interface import projections
from ..nn.blocks.packed_experts import PackedExperts
from ..nn.packed import Packed
from ..nn.pretrained import count_packed
from ..nn.quantized import QuantizedLinear
from .decoding import decoded_layer
from .quantizer import update_flags

#: The others rewrite the base layer's weight.
_INITIALISATIONS = True, False, "gaussian", "orthogonal", "eva"


class LoraLinear(lora.Linear):
    """A merge gives an unquantized Linear, since a cast would round most of an update away."""

    base_layer: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: While merged, the packed layer. A list keeps it out of the state dict.
        self._unmerged: list[torch.nn.Module] = []
        #: Of the merged weight, if not the one that was packed.
        self.merged_dtype: torch.dtype | None = None

    def _get_in_out_features(self, module: Any) -> tuple[int, int]:
        return module.in_features, module.out_features

    def update_layer(self, *args: Any, config: Any, **kwargs: Any) -> None:
        if self.get_base_layer().weight.device.type == "meta":
            # peft would put the adapter there too, where it gives NaN and raises nothing.
            raise ValueError(
                "a packed layer that is offloaded, or on the meta device, takes no adapter; keep "
                "the target_modules in memory, or merge the adapter and save the model first"
            )
        if config.use_dora:
            raise ValueError("DoRA reads the base weight in each step, and a packed layer has none")
        if config.init_lora_weights not in _INITIALISATIONS:
            raise ValueError(
                f"init_lora_weights={config.init_lora_weights!r} rewrites the base weight, which "
                f"is packed; use one of {_INITIALISATIONS}"
            )
        super().update_layer(*args, config=config, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        packed = self.get_base_layer()
        if getattr(getattr(packed, "_hf_hook", None), "offload", False):
            raise ValueError("an offloaded packed layer cannot be merged; load it on one device")
        if isinstance(packed, QuantizedLinear):  # and not merged or dequantized already
            self.base_layer, self._unmerged = decoded_layer(packed, self.merged_dtype), [packed]
            self.base_layer.bias = copy.deepcopy(packed.bias)  # a merge may write to it
        try:
            super().merge(safe_merge, adapter_names)
        finally:
            if self._unmerged and not self.merged:
                self._restore()

    def unmerge(self) -> None:
        if not self._unmerged:
            super().unmerge()
            return
        self.merged_adapters.clear()
        self._restore()

    def decode_unmerged(self, dtype: torch.dtype) -> None:
        """So that `unmerge` brings no packed layer back into a dequantized model."""
        for layer in self._unmerged:
            if isinstance(layer, QuantizedLinear):
                self._unmerged = [decoded_layer(layer, dtype)]

    def _restore(self) -> None:
        weight = self.base_layer.weight  # the model may have moved since
        self.base_layer = self._unmerged.pop().to(weight.device, weight.dtype)


@contextlib.contextmanager
def without_wrappers(model: Any) -> Iterator[None]:
    """Takes out the layers that peft leaves behind when their last adapter is deleted."""
    within: tuple[str, ...] = ()
    with contextlib.ExitStack() as stack:
        for path, wrapper in list(model.named_modules(remove_duplicate=False)):
            if path.startswith(within):
                continue
            if isinstance(wrapper, tuners_utils.BaseTunerLayer):
                layer = wrapper.get_base_layer()
            elif isinstance(wrapper, AuxiliaryTrainingWrapper):
                layer = wrapper.original_module
            elif isinstance(wrapper, peft.PeftModel):
                layer = None
            else:
                continue
            if layer is None or _tensors(wrapper) != _tensors(layer):
                raise CheckpointError(
                    f"{path} has an adapter; save the PeftModel, or what its merge_and_unload "
                    "returns"
                )
            model.set_submodule(path, layer)
            stack.callback(model.set_submodule, path, wrapper)
            within = (f"{path}.",)
        yield


def _tensors(module: Any) -> set[int]:
    return {*map(id, module.parameters()), *map(id, module.buffers())}


@functools.cache
def register() -> None:
    """peft takes new layers only for one config object, and `all-linear` takes none."""
    create = lora.LoraModel._create_new_module
    replace = lora.LoraModel._create_and_replace
    check = lora.LoraModel._check_merge_allowed
    unload = lora.LoraModel._unload_and_optionally_merge
    expand = tuners_utils._maybe_include_all_linear_layers
    convert = conversion.convert_peft_config_for_transformers
    copy_module = ModulesToSaveWrapper.update

    @functools.wraps(create)
    def create_new_module(config: Any, adapter_name: str, target: Any, **kwargs: Any) -> Any:
        is_custom = any(isinstance(target, kind) for kind in config._custom_modules or ())
        if isinstance(target, QuantizedLinear) and not is_custom:
            return LoraLinear(target, adapter_name, config=config, **kwargs)
        return create(config, adapter_name, target, **kwargs)

    @functools.wraps(replace)
    def create_and_replace(
        tuner: Any,
        config: Any,
        adapter_name: str,
        target: Any,
        target_name: str,
        parent: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        replace(tuner, config, adapter_name, target, target_name, parent, *args, **kwargs)
        layer, dtype = getattr(parent, target_name), getattr(tuner.model, "dtype", None)
        if isinstance(layer, LoraLinear) and isinstance(dtype, torch.dtype):
            # peft takes the dtype that was packed, which `Module.to` does not change.
            layer.lora_A[adapter_name].to(dtype)
            layer.lora_B[adapter_name].to(dtype)

    @functools.wraps(check)
    def check_merge_allowed(tuner: Any) -> None:
        check(tuner)
        # The model may have been cast to another dtype since it was packed.
        named = tuner.model.named_parameters()
        dtypes = {p.dtype for n, p in named if p.is_floating_point() and tuner.prefix not in n}
        for module in tuner.model.modules():
            if isinstance(module, LoraLinear):
                module.merged_dtype = next(iter(dtypes)) if len(dtypes) == 1 else None

    @functools.wraps(unload)
    def unload_and_optionally_merge(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        model = unload(tuner, *args, **kwargs)
        update_flags(model)
        return model

    @functools.wraps(expand)
    def include_all_linear_layers(peft_config: Any, model: Any) -> Any:
        _check_spares_experts(peft_config, model)
        with _looking_plain(peft_config, model):
            return expand(peft_config, model)

    @functools.wraps(convert)
    def convert_config(peft_config: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        with _looking_plain(peft_config, model):
            convert(peft_config, model, *args, **kwargs)

    @functools.wraps(copy_module)
    def update(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(m, Packed) for m in wrapper.original_module.modules()):
            raise ValueError(
                "modules_to_save names a module with a packed weight, which cannot train; put a "
                "layer in target_modules, load experts with pack_experts=False, or leave the "
                "module unquantized"
            )
        copy_module(wrapper, *args, **kwargs)

    ModulesToSaveWrapper.update = update
    lora.LoraModel._create_new_module = staticmethod(create_new_module)
    lora.LoraModel._create_and_replace = create_and_replace
    lora.LoraModel._check_merge_allowed = check_merge_allowed
    lora.LoraModel._unload_and_optionally_merge = unload_and_optionally_merge
    tuners_utils._maybe_include_all_linear_layers = include_all_linear_layers
    conversion.convert_peft_config_for_transformers = convert_config
    for kind in (peft.PeftModel, peft.PeftMixedModel):
        kind.get_nb_trainable_parameters = _counting_packed(kind.get_nb_trainable_parameters)
    auto = peft.auto._BaseAutoPeftModel
    auto.from_pretrained = classmethod(_advising(auto.from_pretrained.__func__))


def _packed_projections(model: Any) -> list[tuple[str, PackedExperts, str]]:
    experts = [(path, m) for path, m in model.named_modules() if isinstance(m, PackedExperts)]
    return [(path, module, leaf) for path, module in experts for leaf in projections(module)]


def _check_spares_experts(config: Any, model: Any) -> None:
    """peft would find no such parameter, and leave out that part of the adapter."""
    ends = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    for path, _, leaf in _packed_projections(model):
        if f".{path}.{leaf}".endswith(ends):
            raise ValueError(
                f"the adapter targets {path}.{leaf}, and packed experts take none; name only other "
                "layers in target_modules, such as q_proj and v_proj, or load the model with "
                "pack_experts=False"
            )


@contextlib.contextmanager
def _looking_plain(config: Any, model: Any) -> Iterator[None]:
    """peft resolves targets by the classes of layers and the parameters of experts, and would
    leave packed ones out in silence. So it gets stand-ins for those that may be targets."""
    targets = getattr(config, "target_modules", None)

    def may_be_target(path: str) -> bool:
        if isinstance(targets, str):  # peft first expands it to names, which may match more
            return True
        return any(f".{path}".endswith(f".{target}") for target in targets or ())

    with contextlib.ExitStack() as stack:
        for _, module, leaf in _packed_projections(model):
            module.register_parameter(leaf, torch.nn.Parameter())
            stack.callback(delattr, module, leaf)
        for path, layer in list(model.named_modules(remove_duplicate=False)):
            if path and isinstance(layer, QuantizedLinear) and may_be_target(path):
                sides = layer.in_features, layer.out_features
                model.set_submodule(path, torch.nn.Linear(*sides, layer.bias is not None, "meta"))
                stack.callback(model.set_submodule, path, layer)
        yield


def _counting_packed(count: Callable[[Any], tuple[int, int]]) -> Any:
    @functools.wraps(count)
    def get_nb_trainable_parameters(model: Any) -> tuple[int, int]:
        trainable, total = count(model)
        return trainable, total + count_packed(model, Packed)

    return get_nb_trainable_parameters


def _advising(load: Callable[..., Any]) -> Any:
    """peft's auto classes leave the base to transformers, whose loader its config alone chooses."""

    @functools.wraps(load)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kw: Any) -> Any:
        try:
            return load(cls, pretrained_model_name_or_path, *args, **kw)
        except (AttributeError, ImportError, RuntimeError) as error:
            base = _quantized_base(pretrained_model_name_or_path, kw)
            if base is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise CheckpointError(
                f"{cls.__name__} failed on the quantized base {base!r}, which it reads with "
                "transformers' own loader; load the base with blockscale.hf.from_pretrained, and "
                "give it and the adapter to peft.PeftModel.from_pretrained"
            ) from error

    return from_pretrained


def _quantized_base(adapter: Any, options: dict[str, Any]) -> str | None:
    """The name of an adapter's base, if that is quantized in a dialect that blockscale reads."""
    with contextlib.suppress(Exception):  # which would hide the error of the load
        config = peft.PeftConfig.from_pretrained(adapter, **options)
        if open_model(config.base_model_name_or_path, config.revision).dialect:
            return str(config.base_model_name_or_path)
    return None
