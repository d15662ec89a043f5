"""Carries out the steps of a plan: reads slabs, casts them, and hands them to a writer."""

import math
from collections.abc import Iterator

import torch

from ...ops import dequantize, quantize
from ...tensor import QuantizedTensor
from ..files.container import DTYPES, FLOATS, CheckpointError
from ..snr import Snr, energy
from ..storage import Part, input_range
from ..weights import Scalar, Weight, decoded
from .importance import importance
from .measured import Measured
from .plan import Plan, Step

Slabs = Iterator[tuple[Part, torch.Tensor]]
#: Under a smaller maximum a global scale has no finite reciprocal.
_LEAST_AMAX = 1e-30


def _not_finite(weight: Weight) -> CheckpointError:
    what = "decodes to" if weight.format else "holds"
    return CheckpointError(f"{weight.name!r} {what} a NaN or an Inf")


class Transfer:
    def __init__(self, plan: Plan, device: torch.device, measured: Measured | None = None) -> None:
        self.plan, self.device, self._measured = plan, device, measured
        self._groups = {name: group for group in plan.groups for name in group}
        #: Not tensors: each that survived would split a freed slab, and glibc's heap would grow.
        self._maxima: dict[str, float] = {}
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
        for values in decoded(weight, weight.dtype or torch.float32, self.device):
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
        for q in step.weight.slabs(self.device, whole):
            assert isinstance(q, QuantizedTensor)
            if not math.isfinite(energy(dequantize(q, torch.float32))):
                raise _not_finite(step.weight)
            yield q

    def _cast(self, step: Step, whole: bool) -> Iterator[QuantizedTensor]:
        format, weight = step.format, step.weight
        assert format is not None
        maximum, error = self.maximum(step), Snr()
        self.errors[weight.name] = error
        measured = self._measured if self._measured and self._measured.has(weight.name) else None
        slabs = weight.values(self.device, step.transposed, whole or measured is not None)
        is_weighted = format.search_steps and not (measured or step.transposed)
        columns = importance(self.plan.model, weight, self.device) if is_weighted else None
        for number, values in enumerate(slabs):
            q = measured.rounded(weight.name, number, self.device) if measured else None
            q = quantize(values, format, amax=maximum, importance=columns) if q is None else q
            error.add(values, dequantize(q, torch.float32))
            if not error.is_finite:
                raise _not_finite(weight)
            yield q

    def maximum(self, step: Step) -> torch.Tensor | None:
        """That of the weight's whole fused group in whichever shards, if its format needs one."""
        if not (step.format and step.format.takes_amax):
            return None
        if (name := step.weight.name) not in self._maxima:
            group, weights = self._groups.get(name, [name]), self.plan.model.weights
            found = torch.stack([weights[member].amax(self.device) for member in group]).max()
            self._maxima |= dict.fromkeys(group, max(float(found), _LEAST_AMAX))
        return torch.tensor(self._maxima[name], dtype=torch.float32, device=self.device)

    def _input_scale(self, step: Step) -> torch.Tensor:
        """An input scale stands for a calibrated maximum, so it carries over to another format."""
        weight, storage = step.weight, step.storage
        assert storage is not None
        if self._measured and (amax := self._measured.input_amax(weight.name)) is not None:
            return Scalar(amax / input_range(storage.format)).in_sense(storage.divides)
        scalar = weight.scalar("input_scale")
        assert scalar is not None and weight.format is not None
        if not (scalar.value.isfinite() & (scalar.value > 0)).all():
            name = weight.parts["input_scale"].name
            raise CheckpointError(f"{name!r} must be positive and finite")
        ratio = input_range(weight.format) / input_range(storage.format)
        if ratio != 1 or len(scalar.value) > 1:
            scalar = Scalar(scalar.in_sense(divides=False).max() * ratio)
        return scalar.in_sense(storage.divides)
