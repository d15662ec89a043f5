"""`BlockscaleConfig`: what `from_pretrained` of transformers is asked to quantize."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoint.conversion.request import listed
from ..checkpoint.conversion.target import Target, parse_target
from ..formats import Format, get_format

METHOD = "blockscale"


def weight_target(format: Format | str, dialect: str | None = None) -> Target:
    target = parse_target(format, dialect, None)
    if not isinstance(target, Target):
        raise ValueError(f"{format} is no quantized format; pass it as dtype=")
    return target


@register_quantization_config(METHOD)
class BlockscaleConfig(QuantizationConfigMixin):
    """As `quantization_config=`, it casts an unquantized checkpoint one weight at a time.

    The layers and their bytes are those of `checkpoint.convert`, but experts stay unquantized.

    Args:
        format: any that compressed-tensors stores, such as "nvfp4", "mxfp8" or "fp8_row".
        include: wildcards or `re:` patterns for layers to quantize besides the default ones.
        exclude: the same for layers to leave alone. Both match the names in the checkpoint.
        activations: as in `QuantizedLinear`.
        fuse: whether to fuse the norms and the rotary embedding around the packed layers.
    """

    def __init__(
        self,
        format: Format | str,
        *,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        activations: Format | str | None = None,
        fuse: bool = True,
    ) -> None:
        target = weight_target(format)
        self.quant_method = METHOD
        self.format = target.format.name
        if weight_target(self.format).format != target.format:  # weights have their own default
            self.format += f":{target.format.scale_rule}"
        self.include, self.exclude = listed("include", include), listed("exclude", exclude)
        self.activations = None if activations is None else get_format(activations).name
        self.fuse = fuse

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(fields, return_unused_kwargs, **kwargs)
