"""A step, as a value: all the facts of a layer's call but its tensors' strides and addresses.

A step is one projection, Y = X W^T, or two around an activation. An RMS norm may come first.
The rows of W may be those of several layers, which then share the cast of X and each GEMM.

Y reduces over K, dX = dY W over N, and dW = dY^T X over M. Blocks must run along the reduced axis,
so each operand is cast twice: rowwise, and as its transpose. A GEMM with an unquantized operand
has no blocks to follow, so it decodes the other's rowwise cast: the values that forward used.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...checks import check_dense, check_device, check_float_dtype, check_input
from ...distributed.maxima import Split
from ...formats import Format, get_format
from ...jobs.casts import FunctionName
from ...layouts import matrix_shape
from ..recipes import Recipe

#: The operands, in the order of `Recipe.formats` and of the rows of a `Scaling`.
INPUT, WEIGHT, GRADIENT = range(3)
#: A step's tensors: X, the norm's weight or `None`, then each projection's weights and biases.
Tensors = Sequence[torch.Tensor | None]
#: For each of them, whether its gradient is wanted.
Wanted = tuple[bool, ...]


class Operand(NamedTuple):
    """How the input, the weight or the output's gradient is cast."""

    #: `None` if it is not quantized.
    format: Format | None
    split: Split | None
    is_delayed: bool
    #: It applies to the transposed cast alone.
    hadamard: bool
    stochastic: bool
    #: Whether both operands of its second GEMM are quantized. If not, its rowwise cast serves.
    has_transpose: bool = True


#: By name, since a name is quicker to hash.
Formats = tuple[str | None, str | None, str | None]


def casts_of(recipe: Recipe) -> tuple[Formats, bool, bool]:
    """The first fields of a `Projection`."""
    x, w, dy = recipe.input, recipe.weight, recipe.gradient
    formats = None if x is None else x.name, None if w is None else w.name
    if dy is None:
        return (*formats, None), False, False
    return (*formats, dy.name), recipe.hadamard and x is not None, recipe.stochastic


class Projection(NamedTuple):
    formats: Formats
    hadamard: bool
    stochastic: bool
    is_delayed: bool
    #: The rows of each weight, and the columns of all.
    widths: tuple[int, ...]
    depth: int
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    #: Of the weight.
    split: Split | None
    #: Whether the call brings the weight's casts.
    is_cached: bool
    #: Whether it brings the maximum that sets the scale of the whole weight.
    has_amax: bool = False

    def quantizes(self, *operands: int) -> bool:
        return all(self.formats[which] is not None for which in operands)

    def operand(self, which: int) -> Operand:
        split = self.split
        if split is not None and which != WEIGHT:
            # The weight's rows are the gradient's columns, and its columns the input's.
            is_divided = (split.axis == 0) == (which == GRADIENT)
            split = Split(1, split.group) if is_divided else None
        hadamard = self.hadamard and which != WEIGHT
        stochastic = self.stochastic and which == GRADIENT
        name = self.formats[which]
        format = None if name is None else get_format(name)
        other = self.formats[INPUT if which == GRADIENT else GRADIENT]
        has_transpose = name is not None and other is not None
        return Operand(format, split, self.is_delayed, hadamard, stochastic, has_transpose)


class Needs(NamedTuple):
    """The gradients of a projection that are computed."""

    dx: bool
    dw: bool
    db: bool

    @property
    def casts_gradient(self) -> bool:
        return self.dx or self.dw


class Step(NamedTuple):
    #: Of X.
    shape: tuple[int, ...]
    x_dtype: torch.dtype
    #: Of each projection's result.
    dtype: torch.dtype
    projections: tuple[Projection, ...]
    #: Of the norm and of its weight, where there are any.
    eps: float | None
    norm_dtype: torch.dtype | None
    #: Between two projections.
    activation: FunctionName | None
    #: How many of X's last rows are zeros that were added to it.
    padding: int
    #: Whether the first of two projections gives the gate and `up`, side by side.
    is_gated: bool = True

    @property
    def rows(self) -> int:
        return matrix_shape(self.shape)[0]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.shape[:-1], sum(self.projections[-1].widths)

    def places(self) -> list[tuple[slice, slice]]:
        """Of each projection's weights and biases, among the step's tensors."""
        places, start = [], 2
        for projection in self.projections:
            middle = start + len(projection.widths)
            end = middle if projection.bias_dtype is None else 2 * middle - start
            places.append((slice(start, middle), slice(middle, end)))
            start = end
        return places

    def needs(self, wanted: Wanted) -> list[Needs]:
        return [
            Needs(any(wanted[: weights.start]), any(wanted[weights]), any(wanted[biases]))
            for weights, biases in self.places()
        ]

    def read_by_backward(self, wanted: Wanted) -> list[bool]:
        """Which of the step's tensors. A weight is cast anew there, so no cast of it must wait."""
        needs = self.needs(wanted)
        read = [self.eps is not None and needs[0].dx] * 2
        for need, (weights, biases) in zip(needs, self.places(), strict=True):
            read += [need.dx] * (weights.stop - weights.start)
            read += [False] * (biases.stop - biases.start)
        return read


def check(step: Step, tensors: Sequence[torch.Tensor]) -> None:
    """The casts and GEMMs of a plan check nothing, and any parameter may have been replaced."""
    x, norm_weight, first = tensors[:3]
    check_features(x, step.projections[0].depth, first.device)
    shapes = [(norm_weight, "the norm's weight", x.shape[-1:])]
    for projection, (weights, biases) in zip(step.projections, step.places(), strict=True):
        for width, weight in zip(projection.widths, tensors[weights], strict=True):
            shapes.append((weight, "a weight", torch.Size((width, projection.depth))))
        for width, bias in zip(projection.widths, tensors[biases], strict=False):
            shapes.append((bias, "a bias", torch.Size((width,))))
    for tensor, name, shape in shapes:
        if tensor is not None:
            check_dense(name, tensor)
            check_float_dtype(f"the dtype of {name}", tensor.dtype)
            check_device(name, tensor, x.device)
            if tensor.shape != shape:
                raise ValueError(
                    f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}"
                )
    if step.activation is not None:
        gate_up, down = step.projections
        if not step.is_gated and gate_up.widths != (down.depth,):
            raise ValueError(
                f"to fit the last layer, the first must have {down.depth} features, "
                f"and it has {sum(gate_up.widths)}"
            )
        if step.is_gated and gate_up.widths not in ((2 * down.depth,), (down.depth, down.depth)):
            raise ValueError(
                f"to fit the last layer, the gate and `up` must have {down.depth} features each, "
                f"and their layers give {' and '.join(map(str, gate_up.widths))}"
            )


def check_features(x: torch.Tensor, features: int, device: torch.device) -> None:
    check_input(x)
    check_device("the input", x, device)
    if x.shape[-1] != features:
        raise ValueError(f"the input must have {features} features, got shape {tuple(x.shape)}")
