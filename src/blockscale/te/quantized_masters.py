"""The fp32 masters that `FusedAdam` keeps of quantized parameters."""

import torch
from torch import Tensor

from ..torch_private import version_of
from .quantizers import Float8Quantizer
from .tensors import QuantizedTensor

_Stamp = tuple[int, ...]


def _stamp(param: QuantizedTensor) -> _Stamp:
    """A write through any alias of the parameter changes it."""
    whole = param._whole
    names = whole._NAMES[max(whole._axes())]  # the direction that a decode reads
    buffers = [getattr(whole, name) for name in names if name]
    return whole._writes, *map(Tensor.data_ptr, buffers), *map(version_of, buffers)


def _cast_like(param: QuantizedTensor, master: Tensor) -> Tensor:
    """The values that `param` has if it was cast from `master`."""
    quantizer = param._get_quantizer().copy()
    if isinstance(quantizer, Float8Quantizer):  # its scale may have moved on since that cast
        scale_inv = vars(param._whole)["_scale_inv"]
        quantizer.scale, quantizer.amax = 1 / scale_inv, torch.zeros_like(scale_inv)
        cast = quantizer(master)
        cast._scale_inv.copy_(scale_inv)
    else:
        cast = quantizer(master)
    values: Tensor = cast.dequantize(dtype=torch.float32)
    return values


class QuantizedMasters:
    """Casts masters into their parameters, and notices when anything else writes to those.

    As with 16-bit parameters, the parameter is the source: a master counts for nothing in an
    element where it rounds to another value. To find those takes a cast, so only a write asks.
    """

    def __init__(self) -> None:
        self._casts: dict[Tensor, tuple[Tensor, _Stamp]] = {}

    def new(self, param: QuantizedTensor) -> Tensor:
        master = param._decode(None).float()
        self._casts[param] = master, _stamp(param)
        return master

    def take_up_writes(self, param: QuantizedTensor, master: Tensor) -> None:
        source, stamp = self._casts.get(param, (None, None))
        if source is not master or stamp != _stamp(param):
            values = param._decode(torch.float32)
            torch.where(_cast_like(param, master) == values, master, values, out=master)
            self._casts[param] = master, _stamp(param)

    def cast(self, param: QuantizedTensor, master: Tensor) -> None:
        param.quantize_(master)
        self._casts[param] = master, _stamp(param)
