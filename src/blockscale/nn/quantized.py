"""`QuantizedLinear`: a frozen layer that holds only its packed weight."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..checks import check_dense, check_device
from ..formats import Format, get_format
from ..jobs.gemm import Bias, Buffers, PackedProduct
from ..ops import quantize, swizzle
from ..ops.gemm import frozen, packed
from ..ops.planning import guarded, plans
from ..tensor import QuantizedTensor
from ..torch_private import buffers_and_parameters, is_in_dual_level
from .packed import Packed, as_held
from .stacks import result_dtype
from .step.description import check_features


class QuantizedLinear(Packed):
    """`x @ weight.T + bias`, for inference and as the base of an adapter. Gradients reach `x`.

    Args:
        weight: a rowwise cast of shape `[out_features, in_features]`.
        bias: a vector of `out_features`, which does not train.
        activations: a format to cast the input to, for `matmul`. Without it only the weight is
            quantized.
    """

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: torch.Tensor | None = None,
        *,
        activations: Format | str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(
                f"weight must be a QuantizedTensor, got {type(weight).__name__}; "
                "QuantizedLinear.from_linear casts a layer"
            )
        weight._check_whole("weight", "a layer takes the result of quantize")
        if len(weight.shape) != 2 or weight._encoding.axis != 1:
            raise ValueError(f"weight must be a rowwise [out_features, in_features], got {weight}")
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            check_dense("bias", bias)
            check_device("bias", bias, weight.device)
            if bias.shape != (self.out_features,):
                raise ValueError(
                    f"bias must have shape ({self.out_features},), got {tuple(bias.shape)}"
                )
        self.activations = None if activations is None else get_format(activations)
        if self.activations and weight.format.has_byte_scales and weight.layout == "linear":
            weight = swizzle(weight)  # once, and not in each GEMM
        self._encoding = weight._encoding
        self._name_format()
        for part, buffer in weight._parts().items():
            self.register_buffer(f"weight_{part}", as_held(buffer))
        fixed = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", fixed)

    @classmethod
    def from_linear(
        cls,
        layer: torch.nn.Linear,
        format: Format | str,
        *,
        activations: Format | str | None = None,
    ) -> QuantizedLinear:
        """A new layer with `layer`'s bias, and its weight cast to `format`."""
        return cls(quantize(layer.weight, format), layer.bias, activations=activations)

    @property
    def weight(self) -> QuantizedTensor:
        """The packed weight, as a view of this layer's buffers."""
        buffers: list[Any] = [self.weight_data, self.weight_scales]
        if self._encoding.format.has_tensor_scale:
            buffers.append(self.weight_tensor_scale)
        views = [b.view(torch.float32) if b.dtype == torch.int32 else b for b in buffers]
        return QuantizedTensor(self._encoding, tuple(views))

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight":  # `layer.weight = parameter` comes here, and so does `tie_weights`
            raise ValueError(
                "a packed weight cannot be tied to a parameter, or replaced by one; leave the "
                "layer unquantized, or keep it untied (config.tie_word_embeddings = False)"
            )
        super().register_parameter(name, param)

    def _name_format(self) -> None:
        super()._name_format()
        #: For the keys of plans. It is quicker to hash and to compare than the encoding.
        self._form = sys.intern(f"{self._describe()} {self._encoding.dtype}")

    def packed_elements(self) -> int:
        return self.in_features * self.out_features

    def _describe(self) -> str:
        encoding = self._encoding
        hadamard = "_unsigned" * (encoding.hadamard == "unsigned")
        hadamard += "_hadamard" if encoding.hadamard else ""
        size = f"{self.out_features}x{self.in_features}"
        return f"{encoding.format.name}_{size}_{encoding.layout}{hadamard}"

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_plain = self.activations is None and plans.is_eager(input)
        if not is_plain or input.is_nested or is_in_dual_level():
            return self._multiply(input)
        buffers, bias = self._held()
        tensors = (input, *buffers) if bias is None else (input, *buffers, bias)
        dtype, trains = result_dtype(input), torch.is_grad_enabled()
        key = self._form, len(tensors), input.shape, dtype, trains
        product: PackedProduct | None = guarded.find(key, tensors)
        if product is None:
            if frozen.wants_gradient(input, bias) or type(buffers[0]) not in plans.PLAIN_TYPES:
                return self._multiply(input)
            product = guarded.keep(key, tensors, self._plan(input, bias, dtype))
        return product(input, buffers, bias)

    def _held(self) -> tuple[Buffers, Bias]:
        """The module's attributes and the views of `weight` take longer than a small product."""
        held, parameters = buffers_and_parameters(self)
        bias: Any = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if "weight_tensor_scale" in held:
            return (held["weight_data"], held["weight_scales"], held["weight_tensor_scale"]), bias
        return (held["weight_data"], held["weight_scales"]), bias

    def _multiply(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        check_features(input, self.in_features, weight.device)
        dtype = result_dtype(input)
        x = input.to(dtype) if self.activations is None else input
        return frozen.linear(x, weight, in_dtype(self.bias, dtype), self.activations, dtype)

    def _plan(self, input: torch.Tensor, bias: Bias, dtype: torch.dtype) -> PackedProduct:
        weight = self.weight
        check_features(input, self.in_features, weight.device)
        product = packed.plan(input.to(dtype), weight, in_dtype(bias, dtype), dtype)
        if input.dtype == dtype and (bias is None or bias.dtype == dtype):
            return product
        return lambda x, buffers, bias: product(x.to(dtype), buffers, in_dtype(bias, dtype))

    def extra_repr(self) -> str:
        activations = f", activations={self.activations.name}" if self.activations else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self._encoding.format.name}{activations}"
        )


def in_dtype(bias: Any, dtype: torch.dtype) -> Bias:
    return None if bias is None else bias.to(dtype)
