"""The layers that serving engines concatenate into one, which then has one global scale."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

from ..names import module_of
from .loaders.vllm import FUSED
from .storage import Part
from .weights import Weight


def fused_groups(names: Iterable[str], more: Sequence[Sequence[str]] = ()) -> list[list[str]]:
    """In groups of two or more weights. `more` has further groups of layers under one parent."""
    family: dict[str, frozenset[str]] = {}
    for leaves in (*FUSED, *more):
        joined = frozenset(leaves).union(*(family.get(leaf, ()) for leaf in leaves))
        family |= dict.fromkeys(joined, joined)
    groups = collections.defaultdict(list)
    for name in names:
        parent, _, leaf = module_of(name).rpartition(".")
        if leaf in family and name.endswith(".weight"):
            groups[parent, family[leaf]].append(name)
    return [group for group in groups.values() if len(group) > 1]


def unequal_scales(
    weights: Mapping[str, Weight], group: Sequence[str], part: Part = "tensor_scale"
) -> bool:
    """Whether a group's NVFP4 global scales differ, or another `part` that is one number."""
    scalars = [weights[name].scalar(part) for name in group]
    values = {tuple(scalar.value.tolist()) for scalar in scalars if scalar}
    return len(values) > 1 and not any(math.isnan(x) for scales in values for x in scales)
