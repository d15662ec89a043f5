"""`convert` gives the layers of a model a recipe and fuses its blocks, and `revert` undoes that."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ...formats import FLOAT_DTYPES
from ...names import as_strings, is_expert, leaf_of, matcher, unwrapped
from ...ops import matmul_path
from .. import conv1d
from ..blocks.classes import change_class, has_replaced_forward, rebased
from ..blocks.experts import RecipeExperts, drop_recipe, give_recipe, is_experts
from ..blocks.experts_interface import projections
from ..blocks.parallel_forwards import has_unknown_forward
from ..gated import GatedMLP
from ..grouped import GroupedLinear
from ..layer import RecipeLayer
from ..linear import Linear
from ..recipes import Recipe, get_recipe, name_of
from .bypasses import set_fast_paths
from .fusing import fuse_blocks, unfuse_blocks
from .matrices import Matrix, check_model, survey
from .sharing import share_scales, unshare_scales
from .summaries import LEFT_BY, by_status, is_quantized, work_of

_Model = TypeVar("_Model", bound=torch.nn.Module)


def convert(
    model: _Model,
    recipe: Recipe | str = "mxfp8",
    *,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    filter: Callable[[str, Any], bool] | None = None,
    fuse: bool = True,
) -> _Model:
    """Run each `torch.nn.Linear` and transformers `Conv1D` of `model` in this recipe, in place.

    The experts of transformers' mixtures and each `GroupedLinear` take it too. Output heads,
    routers and adapters stay as they are. The layers stay the same objects, so parameters, ties,
    hooks and optimizers are undisturbed. `summary` tells the outcome.

    Args:
        recipe: a `Recipe` or its name.
        skip: shell wildcards for whole parts of a layer's dotted name, such as "layers.0", or
            "re:" and a regular expression that matches from the start of the name.
        include: the same, for the heads, routers and adapters to convert. `skip` wins over it.
        filter: takes a layer's name and the layer, and returns `False` to leave it. Each
            projection of experts comes as a `torch.nn.Linear` of one expert, on the meta device.
        fuse: also fuse the RMS norms, gated MLPs, projections of one input and rotary embeddings
            of each block that has a converted layer, the gate of experts, and a loop over a list of
            them. Layers that share a GEMM, here or in serving engines, then share the scale of a
            whole weight. `False` undoes any earlier fusing.
    """
    matrices, recipe = survey(model), get_recipe(recipe)
    options = {"skip": skip, "include": include}
    patterns = {key: as_strings(key, value, "names or wildcards") for key, value in options.items()}
    layers = [matrix for matrix in matrices if matrix.is_layer and matrix.obstacle != "packed"]

    left_by = {}
    for matrix in layers:  # a shared layer has several names, and any of them may rule it out
        names = matrix.names if is_experts(matrix.module) else matrix.module_names
        if _matches(matrix, patterns["skip"]):
            left_by[matrix.module] = "ruled out by skip="
        elif filter and not all(filter(name, _as_layer(matrix)) for name in names):
            left_by[matrix.module] = "ruled out by filter="
    wanted = [
        matrix
        for matrix in layers
        if matrix.module not in left_by
        and (matrix.role is None or is_quantized(matrix) or _matches(matrix, patterns["include"]))
    ]
    chosen: list[Any] = [matrix.module for matrix in wanted if matrix.obstacle is None]

    # Warnings come first, so that one which is made an error leaves the model as it was.
    for option, listed in patterns.items():
        for pattern in listed:
            if not any(_matches(matrix, [pattern]) for matrix in matrices):
                warnings.warn(f"{option}={pattern!r} matches no Linear layer", stacklevel=2)
    for message in _what_stays(matrices, wanted, set(left_by)):
        warnings.warn(message, stacklevel=2)
    if reason := _why_emulated(recipe, [m for m in wanted if m.obstacle is None], fuse):
        warnings.warn(reason, stacklevel=2)

    for matrix in layers:
        vars(matrix.module).pop(LEFT_BY, None)
    for layer, reason in left_by.items():
        vars(layer)[LEFT_BY] = reason
    for layer in dict.fromkeys(chosen):
        if is_experts(layer):
            give_recipe(layer, recipe)
            continue
        if not isinstance(layer, RecipeLayer):
            kind: type = type(layer)
            change_class(layer, Linear if kind is torch.nn.Linear else conv1d.with_recipe(kind))
        layer.recipe = recipe
    set_fast_paths(model)
    (fuse_blocks if fuse else unfuse_blocks)(model)
    (share_scales if fuse else unshare_scales)(model)
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert`, in place: each module gets its own class back, and keeps its parameters.

    A `Linear` becomes torch's, even one that was built by hand. Layers that torch has no class for
    stay quantized: `QuantizedLinear`, `GroupedLinear`, `GatedMLP` and your subclasses of `Linear`.
    """
    check_model(model)
    kept = {layer for m in model.modules() if isinstance(m, GatedMLP) for layer in m.modules()}
    classes = {}
    for name, module in model.named_modules():
        kind = None if module in kept else _unconverted(type(module))
        is_unreached = isinstance(module, RecipeExperts) and has_unknown_forward(module)
        if is_unreached or (kind and has_replaced_forward(module)):
            raise ValueError(
                f"{name or 'the layer'!r} has a forward of its own, which may call the "
                "quantized one; remove it before revert"
            )
        if kind:
            classes[module] = kind

    unfuse_blocks(model)
    unshare_scales(model)
    for layer, kind in classes.items():
        change_class(layer, kind)
        for attribute in RecipeLayer.__annotations__:
            if attribute.startswith("_"):
                vars(layer).pop(attribute, None)
    for module in model.modules():
        drop_recipe(module)
        vars(module).pop(LEFT_BY, None)
    set_fast_paths(model)
    return model


def _unconverted(kind: type) -> Any:
    """A layer's class before `convert`, or `None`. Subclasses that FSDP2 made are made anew."""
    for base in kind.__mro__:
        if base is Linear:
            return rebased(kind, base, torch.nn.Linear)
        if conv1d.TransposedLayer in base.__bases__:
            return rebased(kind, base, base.__bases__[1])
        if not base.__module__.startswith("torch."):
            break
    return None


def _as_layer(matrix: Matrix) -> torch.nn.Module:
    """Filters read a layer's features, which a module of experts does not have."""
    module, leaf = matrix.module, leaf_of(matrix.names[0])
    if not is_experts(module):
        return module
    weight = getattr(module, leaf)
    outputs, inputs = (weight.mT if module.is_transposed else weight).shape[1:]
    dtype = weight.dtype if weight.dtype in FLOAT_DTYPES else None
    return torch.nn.Linear(inputs, outputs, bool(module.has_bias), "meta", dtype)


def _matches(matrix: Matrix, patterns: Sequence[str]) -> bool:
    names = {*matrix.names, *(matrix.module_names if matrix.is_layer else ())}
    names |= {*map(unwrapped, names)}
    return any(any(map(matcher(pattern), names)) for pattern in patterns)


def _what_stays(
    matrices: Sequence[Matrix], wanted: Sequence[Matrix], ruled_out: set[torch.nn.Module]
) -> Iterator[str]:
    """What the user did not ask to leave, where it is more than they would expect."""
    if blocked := [matrix for matrix in wanted if matrix.obstacle]:
        yield (
            f"{len(blocked)} of the layers, such as {blocked[0].names[0]!r}, cannot be quantized: "
            f"{blocked[0].obstacle}"
        )
    chosen = {matrix.module for matrix in wanted if not matrix.obstacle}
    settled = chosen | ruled_out
    left = [m for m in matrices if not is_quantized(m) and m.module not in settled]
    if work_of(left) > work_of(matrices) / 2:
        reason, group = next(iter(by_status(left).items()))
        advice = ", and include= takes these" if reason == group[0].role else ""
        yield (
            f"{work_of(left) / work_of(matrices):.0%} of the model's GEMM work stays unquantized, "
            f"most of it in weights such as {group[0].names[0]!r} ({reason}); "
            f"blockscale.nn.summary(model) lists them{advice}"
        )
    elif not chosen:
        kept = next((matrix for matrix in left if matrix.role and not matrix.obstacle), None)
        advice = f"; {kept.names[0]!r} is {kept.role}, which include= takes" if kept else ""
        yield f"the model has no Linear layer to convert{advice}"


def _why_emulated(recipe: Recipe, chosen: Sequence[Matrix], fuse: bool) -> str | None:
    """Experts have products of their own, which may be emulated where a Linear's are not."""
    input, weight, gradient = recipe.formats

    def is_grouped(matrix: Matrix) -> bool:
        is_stacked = is_experts(matrix.module) or isinstance(matrix.module, GroupedLinear)
        return is_stacked or (fuse and is_expert(f".{matrix.names[0]}"))

    for grouped in (False, True):
        layer: Any = next((m.module for m in chosen if is_grouped(m) == grouped), None)
        if layer is None:
            continue
        device = getattr(layer, projections(layer)[0] if is_experts(layer) else "weight").device
        # Models are often converted before they are moved to the GPU.
        if device.type in ("cpu", "meta"):
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        for a, b in ((input, weight), (gradient, weight), (gradient, input)):
            if a is None or b is None:  # no GPU has such a GEMM, so there is no gain to miss
                continue
            path = matmul_path(a, b, device=device, grouped=grouped)
            if not path.native:
                return (
                    f"the recipe {name_of(recipe)} is emulated on {device}"
                    f"{' for experts' * grouped}, with the same numerics and no gain in speed: "
                    f"{path.reason}"
                )
    return None
