"""A module's `_extra_state`: its delayed scales as bytes, which are read without unpickling.

After `_MAGIC` come a line of JSON, and the scales and the histories of each GEMM in fp32.
"""

import json
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from ...nn.delayed import Scaling
from .gemms import Gemm

#: Megatron unpickles the loaded state of grouped experts. It stops after the first two bytes, which
#: are the pickle of `None`, and so leaves the state alone.
_MAGIC = b"N.blockscale 1\n"


class Stateless(torch.nn.Module):
    """A module with nothing to save, whose key Transformer Engine's state dicts have anyway."""

    def get_extra_state(self) -> torch.Tensor:
        """An empty tensor."""
        return encode(())

    def set_extra_state(self, state: Any) -> None:
        """There is nothing to restore."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # Older releases of Transformer Engine, and torch's own modules, lack the key.
        state.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state, prefix, *others)


def encode(gemms: Sequence[Gemm]) -> torch.Tensor:
    scalings = [gemm._scaling for gemm in gemms if gemm._scaling is not None]
    if len(scalings) < len(gemms) or not gemms or scalings[0].scales.is_meta:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    header = {"shape": [len(gemms), *scalings[0].histories.shape], "limits": gemms[0].limits}
    parts = [part.flatten() for one in scalings for part in (one.scales, one.histories)]
    values = torch.cat(parts).cpu().numpy().astype("<f4").tobytes()
    data = bytearray(_MAGIC + json.dumps(header).encode() + b"\n" + values)
    return torch.frombuffer(data, dtype=torch.uint8)


def restore(gemms: Sequence[Gemm], state: object) -> None:
    if state is None or (isinstance(state, torch.Tensor) and (state.is_meta or not state.numel())):
        return
    data = b""
    if isinstance(state, torch.Tensor):
        # A loader may have converted all tensors to one dtype, in which bytes are still exact.
        data = state.detach().to("cpu", torch.uint8).numpy().tobytes()
    if not data.startswith(_MAGIC):
        warnings.warn(
            "an _extra_state of Transformer Engine is a pickle, and was not read; delayed scaling "
            "starts anew, with the first step's scales taken from its own values",
            stacklevel=2,
        )
        return
    line, _, raw = data[len(_MAGIC) :].partition(b"\n")
    try:
        header = json.loads(line)
        (count, operands, *experts, steps), (format, margin) = header["shape"], header["limits"]
        size = operands * math.prod(experts)
        values = numpy.frombuffer(raw, "<f4").reshape(count, size * (1 + steps))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"an _extra_state is damaged: {error}") from None
    if steps < 1 or not (numpy.isfinite(values[:, :size]) & (values[:, :size] >= 0)).all():
        raise ValueError("an _extra_state is damaged: it has no history, or impossible scales")
    if experts and gemms[0].experts and tuple(experts) != tuple(gemms[0].experts):
        warnings.warn(  # as after a change of expert parallelism
            f"an _extra_state is of {experts[0]} experts, and the module has "
            f"{gemms[0].experts[0]}; delayed scaling starts anew",
            stacklevel=2,
        )
        return
    if [(3, *gemm.experts) for gemm in gemms] != [(operands, *experts)] * count:
        raise ValueError(f"an _extra_state of shape {header['shape']} is of another kind of module")
    for gemm, row in zip(gemms, torch.from_numpy(values.astype(numpy.float32)), strict=True):
        scaling = Scaling(steps, row.device, gemm.experts)
        scaling.scales.view(-1).copy_(row[:size])
        scaling.histories.view(-1).copy_(row[size:])
        gemm.restore(scaling, (format, margin))
