"""Carries out the steps of a plan: reads slabs, casts them, and hands them to a writer."""

import math
from collections.abc import Iterator

import torch

from ...formats import E4M3, TENSOR_RANGE, Format
from ...ops import dequantize, quantize
from ...tensor import QuantizedTensor
from ..files.container import DTYPES, FLOATS, CheckpointError
from ..snr import Snr, energy
from ..storage import Part
from ..weights import Scalar, Weight, decoded
from .plan import Plan, Step

Slabs = Iterator[tuple[Part, torch.Tensor]]
#: Under a smaller maximum a global scale has no finite reciprocal.
_LEAST_AMAX = 1e-30


def _input_range(format: Format) -> float:
    """The largest input under a scale of 1. Calibrated inputs are NVFP4 or FP8."""
    return TENSOR_RANGE if format.has_tensor_scale else E4M3.max


def _not_finite(weight: Weight) -> CheckpointError:
    what = "decodes to" if weight.format else "holds"
    return CheckpointError(f"{weight.name!r} {what} a NaN or an Inf")


class Transfer:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._groups = {name: group for group in plan.groups for name in group}
        self._maxima: dict[str, torch.Tensor] = {}
        #: What each step added, against the source's decoded values.
        self.errors: dict[str, Snr] = {}

    def slabs(self, step: Step) -> Slabs:
        """All the elements of each of the step's outputs, in order."""
        if step.storage is None:
            yield from self._plain(step)
            return
        if "input_scale" in step.specs:
            yield "input_scale", self._input_scale(step)
        whole = step.storage.order == "columns"
        slabs = self._moved(step, whole) if step.action == "move" else self._cast(step, whole)
        for number, q in enumerate(slabs):
            data, scales = step.storage.pack(q, step.specs["scales"].dtype)
            yield "data", data
            if number == 0 or not q.format.is_one_block:
                yield "scales", scales
            if number == 0 and q.tensor_scale is not None:
                kept = step.weight.scalar("tensor_scale") if step.action == "move" else None
                scalar = kept or Scalar(q.tensor_scale.cpu())
                yield "tensor_scale", scalar.in_sense(step.storage.divides)

    def tensors(self, step: Step) -> dict[Part, torch.Tensor]:
        """The step's outputs as a file would hold them, on the CPU."""
        specs, filled = step.specs, dict.fromkeys(step.specs, 0)
        raw = {p: torch.empty(s.nbytes, dtype=torch.uint8, device="cpu") for p, s in specs.items()}
        for part, values in self.slabs(step):
            run = values.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
            raw[part][filled[part] : filled[part] + len(run)] = run
            filled[part] += len(run)
        return {p: raw[p].view(DTYPES[spec.dtype]).view(spec.shape) for p, spec in specs.items()}

    def _plain(self, step: Step) -> Slabs:
        weight, spec = step.weight, step.specs["data"]
        dtype, error = DTYPES[spec.dtype], Snr()
        for values in decoded(weight, weight.dtype or torch.float32, self._device):
            # An Inf may be a mask. A sum is the quickest test, and is NaN for both Infs too.
            if spec.dtype in FLOATS and values.sum().isnan() and values.isnan().any():
                raise _not_finite(weight)
            result = values.to(dtype)
            if step.action == "decode":
                finite = values.isfinite()
                if weight.format and not finite.all():
                    raise _not_finite(weight)
                if (finite & result.isinf()).any():
                    raise CheckpointError(f"{weight.name!r} has values too large for {dtype}")
                error.add(values.where(finite, 0), result.where(finite, 0))
                self.errors[weight.name] = error
            yield "data", result

    def _moved(self, step: Step, whole: bool) -> Iterator[QuantizedTensor]:
        for q in step.weight.slabs(self._device, whole):
            assert isinstance(q, QuantizedTensor)
            if not math.isfinite(energy(dequantize(q, torch.float32))):
                raise _not_finite(step.weight)
            yield q

    def _cast(self, step: Step, whole: bool) -> Iterator[QuantizedTensor]:
        format, weight = step.format, step.weight
        assert format is not None
        maximum = self._maximum(weight.name) if format.takes_amax else None
        error = self.errors[weight.name] = Snr()
        for values in weight.values(self._device, step.transposed, whole):
            q = quantize(values, format, amax=maximum)
            error.add(values, dequantize(q, torch.float32))
            if not error.is_finite:
                raise _not_finite(weight)
            yield q

    def _maximum(self, name: str) -> torch.Tensor:
        """That of the weight's whole fused group, in whichever shards it lies."""
        if name not in self._maxima:
            group, weights = self._groups.get(name, [name]), self._plan.model.weights
            found = torch.stack([weights[member].amax(self._device) for member in group]).max()
            self._maxima |= dict.fromkeys(group, found.clamp(min=_LEAST_AMAX))
        return self._maxima.pop(name)

    def _input_scale(self, step: Step) -> torch.Tensor:
        """An input scale stands for a calibrated maximum, so it carries over to another format."""
        weight, storage = step.weight, step.storage
        scalar = weight.scalar("input_scale")
        assert scalar is not None and weight.format is not None and storage is not None
        if not (scalar.value.isfinite() & (scalar.value > 0)).all():
            name = weight.parts["input_scale"].name
            raise CheckpointError(f"{name!r} must be positive and finite")
        ratio = _input_range(weight.format) / _input_range(storage.format)
        if ratio != 1 or len(scalar.value) > 1:
            scalar = Scalar(scalar.in_sense(divides=False).max() * ratio)
        return scalar.in_sense(storage.divides)
