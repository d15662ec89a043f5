"""The casts of inputs, keys and values whose scales a checkpoint stores, as an engine runs them."""

import contextlib
from collections.abc import Iterator

import torch

from ..checkpoint.model import Model
from ..checkpoint.storage import input_range
from ..checkpoint.weights import PackedWeight, Weight
from ..formats import E4M3
from ..ops import fake_quantize
from .hollow import HollowModel
from .taps import Product, ProductTap, cached_attention, tapped_caches

#: By the format of the weight, that of the inputs. Other pairs exist, and their scales look alike.
_INPUT_FORMATS = {"nvfp4": "nvfp4", "fp8": "fp8"}


class StaticCasts:
    """`modelled` and `not_modelled` tell what the checkpoint quantizes besides its weights."""

    def __init__(self, checkpoint: Model, model: HollowModel) -> None:
        self.model, name = model, checkpoint.source.name
        quantized = [w for w in checkpoint.weights.values() if w.activations != "none"]
        self._inputs = {w.name: cast for w in quantized if (cast := _input_cast(w, model.device))}
        stored = checkpoint.cache_scales if checkpoint.fp8_cache else {}
        self._cache = {
            key: (scale.load().float() * E4M3.max).to(model.device)
            for key, scale in stored.items()
            if scale.numel == 1
        }
        self._attention = cached_attention(model) if self._cache else {}
        if not all((module, part) in self._cache for module in self._attention for part in "kv"):
            self._attention = {}

        self.modelled: list[str] = []
        self.not_modelled: list[str] = []
        counts = len(self._inputs), len(quantized) - len(self._inputs)
        for lines, count in zip((self.modelled, self.not_modelled), counts, strict=True):
            lines += [f"the quantized inputs of {count} weights in {name}"] * bool(count)
        config = checkpoint.quantization_config
        config = config | config.get("quantization", {})  # as ModelOpt nests it
        groups = (config.get("config_groups") or {}).values()
        if any(g.get("output_activations") or not g.get("weights") for g in groups):
            self.not_modelled.append(f"the quantized outputs or attention of {name}")
        has_cache = any(value for key, value in config.items() if key.startswith("kv_cache"))
        if has_cache or checkpoint.fp8_cache or checkpoint.cache_scales:
            lines = self.modelled if self._attention else self.not_modelled
            lines.append(f"the quantized KV cache of {name}")

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """To what the model computes in this thread."""
        tap = ProductTap(self.model, self._multiply) if self._inputs else contextlib.nullcontext()
        with tap, tapped_caches(self.model, self._attention, self._cached):
            yield

    def _multiply(self, product: Product) -> torch.Tensor:
        inputs = product.inputs
        if casts := [self._inputs[w.name] for w in product.weights if w.name in self._inputs]:
            formats, maxima = zip(*casts, strict=True)
            inputs = fake_quantize(inputs, formats[0], amax=torch.stack(maxima).max())
        return inputs @ product.matrix.T

    def _cached(self, module: str, part: str, states: torch.Tensor) -> torch.Tensor:
        return fake_quantize(states, "fp8", amax=self._cache[module, part])


def _input_cast(weight: Weight, device: torch.device) -> tuple[str, torch.Tensor] | None:
    """The format, and the largest input that the stored scale stands for."""
    if not (isinstance(weight, PackedWeight) and weight.activations == "static"):
        return None
    format, scalar = _INPUT_FORMATS.get(weight.format_name), weight.scalar("input_scale")
    if not (format and scalar) or weight.storage.input_divisor != 1:
        return None
    return format, (scalar.in_sense(divides=False).max() * input_range(weight.format)).to(device)
