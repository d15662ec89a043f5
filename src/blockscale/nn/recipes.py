"""A recipe says how a Linear casts each of its three operands."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from typing_extensions import Unpack

from .. import multi_tensor
from ..checks import check_not_searched
from ..formats import FORMATS, Format, check_takes, get_format


class _Changes(TypedDict, total=False):
    input: Format | str | None
    weight: Format | str | None
    gradient: Format | str | None
    hadamard: bool
    stochastic: bool
    history: int
    margin: int
    algorithm: Literal["max", "most_recent"]


@dataclass(frozen=True)
class Recipe:
    """How a layer casts its operands. Get one from `get_recipe`, and vary it with `replace`.

    Args:
        input, weight, gradient: a `Format` or its name, or `None` to leave that operand
            unquantized. The gradient is that of the output.
        hadamard: gives both operands of the weight's gradient the Hadamard transform, if both
            are quantized.
        stochastic: rounds the gradient stochastically, if it is quantized.
        history: for delayed scaling, the steps whose maxima set the scales. With 0, each scale
            comes from the tensor at hand.
        margin, algorithm: for delayed scaling, as in `multi_tensor.update_scales`.
    """

    input: Format | None
    weight: Format | None
    gradient: Format | None
    hadamard: bool = False
    stochastic: bool = False
    history: int = 0
    margin: int = 0
    algorithm: Literal["max", "most_recent"] = "max"

    def __post_init__(self) -> None:
        for operand in ("input", "weight", "gradient"):
            if (format := getattr(self, operand)) is not None:
                object.__setattr__(self, operand, get_format(format))
        if isinstance(self.hadamard, str):
            raise ValueError(f"a recipe's hadamard must be True or False, got {self.hadamard!r}")
        if not any(self.formats):
            raise ValueError(
                "a recipe must quantize the input, the weight or the gradient; "
                "blockscale.nn.revert gives unquantized layers"
            )
        if self.input and self.gradient and self.hadamard:
            check_not_searched(self.input, "hadamard=True")
        if self.gradient and ((self.input and self.hadamard) or self.stochastic):
            check_not_searched(self.gradient, "hadamard=True or stochastic=True")
        if not isinstance(self.history, int) or self.history < 0:
            raise ValueError(f"history must be a number of steps, or 0, got {self.history!r}")
        if self.history:
            if self.hadamard:
                raise ValueError("delayed scaling (history=) cannot go with hadamard=True")
            for format in self.formats:
                if format is None:
                    raise ValueError(
                        "delayed scaling (history=) needs all three operands quantized; start "
                        "from the recipe fp8"
                    )
                check_takes(format, "delayed scaling (history=)", lambda other: other.is_one_block)
            # An update of nothing checks the other two.
            multi_tensor.update_scales([], [], format, margin=self.margin, algorithm=self.algorithm)
        elif (self.margin, self.algorithm) != (0, "max"):
            raise ValueError("margin and algorithm belong to delayed scaling, and need history=")

    @property
    def formats(self) -> tuple[Format | None, Format | None, Format | None]:
        """Of the input, the weight and the gradient."""
        return self.input, self.weight, self.gradient

    def replace(self, **changes: Unpack[_Changes]) -> Recipe:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def _recipe(*formats: str, **options: Any) -> Recipe:
    input, weight, gradient = (FORMATS[name] for name in formats)
    return Recipe(input, weight, gradient, **options)


RECIPES = {
    "mxfp8": _recipe("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4": _recipe("nvfp4", "nvfp4_16x16", "nvfp4", hadamard=True, stochastic=True),
    "mxfp4": _recipe("mxfp4", "mxfp4", "mxfp4", hadamard=True, stochastic=True),
    "fp8": _recipe("fp8", "fp8", "fp8_e5m2"),
    "fp8_row": _recipe("fp8_row", "fp8_row", "fp8_row"),
    "fp8_block": _recipe("fp8_1x128", "fp8_128x128", "fp8_1x128"),
    "fp8_delayed": _recipe("fp8", "fp8", "fp8_e5m2", history=1024),
}


def get_recipe(recipe: Recipe | str) -> Recipe:
    """The recipe "mxfp8", "nvfp4", "mxfp4", "fp8", "fp8_row", "fp8_block" or "fp8_delayed".

    A `Recipe` is returned as it is.
    """
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(
            f"recipe must be a Recipe or a name such as 'mxfp8', got {type(recipe).__name__}"
        )
    if recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; the recipes are {', '.join(RECIPES)}")
    return RECIPES[recipe]


def name_of(recipe: Recipe) -> str:
    operands = dict(zip(("input", "weight", "gradient"), recipe.formats, strict=True))
    if not all(recipe.formats):
        casts = [f"{format.name} {operand}s" for operand, format in operands.items() if format]
        return f"{' and '.join(casts)} only"
    return next((name for name, known in RECIPES.items() if known == recipe), repr(recipe))
