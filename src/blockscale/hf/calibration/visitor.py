"""What calibration does as the text reaches each weight."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ...checkpoint import CheckpointError
from ...checkpoint.conversion.measured import Measured
from ...checkpoint.conversion.plan import Plan, Step
from ...checkpoint.conversion.target import decodes_as
from ...checkpoint.conversion.transfer import Transfer
from ...formats import Format
from ...names import experts_of, split_expert_name
from ...nn.models.slots import EXPERT_LAYERS
from ...ops import dequantize, fake_quantize
from ...tensor import QuantizedTensor
from ...torch_private import version_of
from ..taps import Product
from .hessian import Factor, Moments, factorize
from .matrices import common_rows, stored_matrix
from .rounding import block_of, round_matrix

#: The layers of an expert that read the tokens, as those of the other experts do.
_READ_TOKENS = {"gate_up_proj", "up_proj"} | {
    f"{leaf}.weight" for gate, up, _ in EXPERT_LAYERS for leaf in (gate, up)
}


class _Inputs:
    """Those of one matrix, for each batch. Layers that read the same share what follows from it."""

    def __init__(self, given: Sequence[torch.Tensor], count: int, format: Format | None) -> None:
        """The first `count` are the quantized model's, and `format` is what it casts them to."""
        self._given, self._format = given, format
        #: Which is what the rounded matrix multiplies.
        self.actual, self.exact = list(given[:count]), list(given[count:])
        self._versions = list(map(version_of, given))
        self.amax = (
            torch.stack([bound for x in given for bound in x.aminmax()]).abs().amax().float()
        )
        self.moments: Moments | None = None
        self.factors: dict[int, Factor] = {}

    def are(self, given: Sequence[torch.Tensor], format: Format | None) -> bool:
        def facts(x: torch.Tensor) -> tuple[object, ...]:
            return x.data_ptr(), x.shape, x.stride()

        is_same = list(map(facts, given)) == list(map(facts, self._given))
        return is_same and format == self._format and self._versions == list(map(version_of, given))


class _Matrix(NamedTuple):
    step: Step
    #: Among those of a 3-D weight.
    number: int


class Calibrator:
    """The first `len(tokens)` batches go through the rounded weights, and any others through the
    original ones. `tokens` has the size of each."""

    def __init__(
        self, transfer: Transfer, measured: Measured, tokens: list[int], left: Callable[[str], None]
    ) -> None:
        self._transfer, self._measured, self._tokens, self._left = transfer, measured, tokens, left
        self._steps = quantized_steps(transfer.plan)
        self._inputs: _Inputs | None = None
        #: By the module of a layer's experts, the inputs of those that were reached so far.
        self._pools: dict[str, Moments] = {}
        self._experts: dict[str, list[Step]] = {}
        for name, step in self._steps.items():
            if (module := _pool_of(name)) and step.action != "move":
                self._experts.setdefault(module, []).append(step)

    def wants(self, product: Product) -> bool:
        return len(product.inputs) > 0 and any(w.name in self._steps for w in product.weights)

    def multiply(self, products: Mapping[int, Product]) -> Iterator[torch.Tensor]:
        first = next(iter(products.values()))
        steps = [self._steps[w.name] for w in first.weights if w.name in self._steps]
        count = sum(batch < len(self._tokens) for batch in products)
        inputs = self._take(steps, [product.inputs for product in products.values()], count)
        rounded = first.matrix.clone()
        for step in steps if count else ():
            if step.action != "move":
                number = (first.expert or 0) if len(step.weight.shape) == 3 else 0
                self._replace(_Matrix(step, number), first.matrix, rounded, inputs)
        matrices = [rounded.T] * count + [first.matrix.T] * len(inputs.exact)
        return map(torch.mm, [*inputs.actual, *inputs.exact], matrices)

    def leave(self, stage: str) -> None:
        """An expert that no token chose is rounded for the tokens that the others got."""
        self._inputs = None
        for module, pool in self._pools.items():
            inputs: dict[int, Factor] = {}
            for step in self._experts[module]:
                shape, size = step.weight.shape, block_of(_format(step))
                for number in range(shape[0] if len(shape) == 3 else 1):
                    if not self._measured.has(step.weight.name, number):
                        stored = stored_matrix(step, number, self._transfer.device)
                        if stored.shape[1] == len(pool.hessian):
                            inputs[size] = inputs.get(size) or factorize(pool.as_prior(), size)
                            self._round(_Matrix(step, number), stored, inputs[size])
        self._pools.clear()
        self._left(stage)

    def _take(self, steps: Sequence[Step], given: list[torch.Tensor], count: int) -> _Inputs:
        """Notes the largest input, and casts the inputs where an engine will."""
        name = steps[0].weight.name
        # An engine knows nothing of the square blocks or the rule that the weight was cast with.
        format = decodes_as(_format(steps[0])) if "input_scale" in steps[0].specs else None
        is_new = not (self._inputs and self._inputs.are(given, format))
        if is_new:
            self._inputs = None  # before its successor takes memory
            self._inputs = _Inputs(given, count, format)
        inputs = self._inputs
        assert inputs is not None
        if is_new and not inputs.amax.isfinite():
            raise CheckpointError(
                f"{name!r} gets NaN or Inf from the text, so the model has such a weight before "
                "it, or reads a layer's weights from outside that layer"
            )
        for step in steps:
            amax = self._measured.raise_input(step.weight.name, inputs.amax)
        if is_new and format:
            inputs.actual = [fake_quantize(x, format, amax=amax) for x in inputs.actual]
        return inputs

    def _replace(
        self, matrix: _Matrix, running: torch.Tensor, rounded: torch.Tensor, inputs: _Inputs
    ) -> None:
        """Puts the rounded rows of a stored matrix in their places in `rounded`."""
        name, device = matrix.step.weight.name, self._transfer.device
        stored = stored_matrix(*matrix, device)
        if not stored.isfinite().all():
            raise CheckpointError(f"{name!r} holds a NaN or an Inf")
        if rows := common_rows(running, stored.to(running.dtype)):
            q = self._measured.rounded(name, matrix.number, device)
            if q is None:
                q = self._round(matrix, stored, self._factor(matrix.step, inputs))
            rounded[rows.running] = dequantize(q, running.dtype)[rows.stored]

    def _factor(self, step: Step, inputs: _Inputs) -> Factor:
        name, size = step.weight.name, block_of(_format(step))
        if inputs.moments is None:
            # The two models may send a token to different experts.
            sizes = [len(x) for x in (*inputs.actual, *inputs.exact)]
            are_paired = sizes == self._tokens * 2 and not experts_of(name)
            inputs.moments = own = Moments.of(inputs.actual, inputs.exact if are_paired else ())
            if module := _pool_of(name):
                pool = self._pools.get(module)
                inputs.moments = own + pool.as_prior() if pool else own
                self._pools[module] = own + pool if pool else own
        if size not in inputs.factors:
            try:
                inputs.factors[size] = factorize(inputs.moments, size)
            except OverflowError:
                raise CheckpointError(f"the inputs of {name!r} are too large to square") from None
        return inputs.factors[size]

    def _round(self, matrix: _Matrix, stored: torch.Tensor, factor: Factor) -> QuantizedTensor:
        step = matrix.step
        q = round_matrix(stored, factor, _format(step), self._transfer.maximum(step))
        self._measured.keep(step.weight.name, matrix.number, q)
        return q


def quantized_steps(plan: Plan) -> dict[str, Step]:
    return {name: step for name, step in plan.steps.items() if step.storage}


def _format(step: Step) -> Format:
    assert step.format is not None
    return step.format


def _pool_of(name: str) -> str | None:
    module, _, rest = split_expert_name(name)
    return module if rest in _READ_TOKENS else None
