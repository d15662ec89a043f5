"""Functions on all the Linear layers of a model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from ..formats import FLOAT_DTYPES
from ..gemm import matmul_path
from ..names import matches
from .linear import Linear
from .recipes import Recipe, get_recipe, name_of

_Model = TypeVar("_Model", bound=torch.nn.Module)


def convert(
    model: _Model,
    recipe: Recipe | str = "mxfp8",
    *,
    skip: str | Iterable[str] = (),
    filter: Callable[[str, torch.nn.Linear], bool] | None = None,
) -> _Model:
    """Make each `torch.nn.Linear` of `model` a `Linear` of this recipe, in place.

    The layers stay the same objects, so parameters, ties, hooks and optimizers are undisturbed.

    Args:
        skip: shell wildcards for whole parts of a layer's dotted name, such as "lm_head".
        filter: takes a layer's name and the layer, and tells whether to convert it.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    recipe, patterns = get_recipe(recipe), [skip] if isinstance(skip, str) else list(skip)
    # A shared layer has several names, and any of them may rule it out.
    named = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Linear)
    ]
    left = {
        module
        for name, module in named
        if any(matches(name, pattern) for pattern in patterns)
        or (filter and not filter(name, module))
    }
    wanted = {module: name for name, module in named if module not in left}
    layers = [module for module in wanted if _is_plain(module)]

    for pattern in patterns:
        if not any(matches(name, pattern) for name, _ in named):
            warnings.warn(f"skip={pattern!r} matches no Linear layer", stacklevel=2)
    if others := [name for module, name in wanted.items() if not _is_plain(module)]:
        warnings.warn(
            f"{len(others)} layers, such as {others[0]!r}, stay unquantized: they are subclasses "
            "of Linear, have a forward of their own, or are not bf16, fp16 or fp32",
            stacklevel=2,
        )
    if not layers:
        warnings.warn("the model has no Linear layer to convert", stacklevel=2)
    elif reason := _why_emulated(recipe, layers[0].weight.device):
        warnings.warn(reason, stacklevel=2)
    for layer in layers:
        layer.__class__ = Linear
        layer.recipe = recipe  # type: ignore[assignment]
    return model


def _is_plain(layer: torch.nn.Linear) -> bool:
    is_ours = type(layer) in (torch.nn.Linear, Linear) and "forward" not in vars(layer)
    return is_ours and layer.weight.dtype in FLOAT_DTYPES


def _why_emulated(recipe: Recipe, device: torch.device) -> str | None:
    # Models are often converted before they are moved to the GPU.
    if device.type in ("cpu", "meta"):
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    input, weight, gradient = recipe.formats
    for pair in ((input, weight), (gradient, weight), (gradient, input)):
        path = matmul_path(*pair, device=device)
        if not path.native:
            return (
                f"the recipe {name_of(recipe)} is emulated on {device}, with the same numerics and "
                f"no gain in speed: {path.reason}"
            )
    return None
