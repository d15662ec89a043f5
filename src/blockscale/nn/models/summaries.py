"""`summary`: what is quantized and fused in a model, what is not and why."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import torch

from ...names import leaf_of, without_numbers
from ..blocks.experts import RecipeExperts
from ..blocks.packed_experts import PackedExperts
from ..layer import RecipeLayer
from ..quantized import QuantizedLinear
from ..recipes import name_of
from .fusing import findings
from .matrices import Matrix, survey

#: The attribute in which `convert` notes that the user ruled a layer out.
LEFT_BY = "_blockscale_left_by"
_NAMES_SHOWN = 8
_WITH_RECIPE = RecipeLayer, RecipeExperts


def summary(model: torch.nn.Module) -> str:
    """The layers by recipe, those left by their reason, and each group's share of the GEMM work.

    Work is counted from the weights, as multiplications for each token, leaving attention out.
    Then come the parts that a call would now fuse, and those that it would not, with the reason.
    """
    matrices = survey(model)
    total = work_of(matrices) or 1
    quantized = [matrix for matrix in matrices if is_quantized(matrix)]
    left = [matrix for matrix in matrices if not is_quantized(matrix)]
    lines = []
    for title, members in ("Quantized", quantized), ("Unquantized", left):
        count, share = f"{len(members)} of {len(matrices)}", work_of(members) / total
        lines.append(f"{title}: {count} weights, {share:.1%} of the GEMM work")
        for status, group in by_status(members).items():
            lines.append(f"  {work_of(group) / total:6.1%}  {status} ({len(group)})")
            lines += _listed(matrix.names[0] for matrix in group)
    return "\n".join([*lines, *_fusions(model)])


def _fusions(model: torch.nn.Module) -> Iterator[str]:
    fused: dict[str, list[str]] = collections.defaultdict(list)
    unfused: dict[str, list[str]] = collections.defaultdict(list)
    for name, (what, obstacle) in findings(model):
        (unfused[f"{what}: {obstacle}"] if obstacle else fused[what]).append(name)
    for title, groups in ("Fused:", fused), ("Not fused:", unfused):
        if groups:
            yield title
        for status, names in groups.items():
            yield f"          {status} ({len(names)})"
            yield from _listed(dict.fromkeys(names))


def is_quantized(matrix: Matrix) -> bool:
    is_reached = isinstance(matrix.module, _WITH_RECIPE) and matrix.obstacle is None
    return is_reached or matrix.obstacle == "packed"


def work_of(matrices: Sequence[Matrix]) -> float:
    return sum(matrix.work for matrix in matrices)


def by_status(matrices: Sequence[Matrix]) -> dict[str, list[Matrix]]:
    """By recipe or by reason, with the most work first."""
    groups = collections.defaultdict(list)
    for matrix in matrices:
        groups[_status(matrix)].append(matrix)
    return dict(sorted(groups.items(), key=lambda group: -work_of(group[1])))


def _status(matrix: Matrix) -> str:
    layer = matrix.module
    if isinstance(layer, QuantizedLinear):
        return f"packed in {layer.weight.format.name}"
    if isinstance(layer, PackedExperts) and is_quantized(matrix):
        return f"packed in {layer.packed(leaf_of(matrix.names[0])).format.name}"
    if isinstance(layer, _WITH_RECIPE) and matrix.obstacle is None:
        return f"the recipe {name_of(layer.recipe)}"
    if not matrix.is_layer:
        return matrix.role or matrix.obstacle or ""
    return vars(layer).get(LEFT_BY) or matrix.obstacle or matrix.role or "not converted"


def _listed(names: Iterable[str]) -> list[str]:
    """Names that differ only in their numbers stand once."""
    alike = collections.defaultdict(list)
    for name in (name or "(the model itself)" for name in names):
        alike[without_numbers(name)].append(name)
    shown = [group[0] if len(group) == 1 else pattern for pattern, group in alike.items()]
    more = len(shown) - _NAMES_SHOWN
    shown = shown if more <= 1 else [*shown[:_NAMES_SHOWN], f"and {more} more"]
    return [f"            {name}" for name in shown]
