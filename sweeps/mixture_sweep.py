"""Converts a tiny model of each of transformers' mixtures, and compares its experts' gradients.

python sweeps/mixture_sweep.py [MODEL_TYPE]...

A rounding elsewhere may change a token's choice of experts. So each module of experts is compared
on its own, on random tokens and choices. Then the whole model takes a step.
"""

from __future__ import annotations

import collections
import copy
import re
import sys
import warnings
from typing import Any

import tiny_models
import torch
import transformers

import blockscale as bs
from blockscale.nn.blocks.experts import RecipeExperts
from blockscale.nn.models.matrices import survey
from blockscale.nn.models.summaries import by_status

RECIPE = "fp8_row"
#: Relative, in the norm of each tensor. E4M3 gives 4% in each product.
TOLERANCE = 0.15
FUSED, UNFUSED = "right, fused", "right, not fused"
_FIELD = re.compile(r"(num|n)_\w*experts?'|moe_")


def mixtures() -> list[str]:
    """The model types whose config speaks of experts."""
    found = []
    for kind in tiny_models.architectures():
        try:
            fields = transformers.CONFIG_MAPPING[kind]().to_dict()
        except Exception:  # it has no default, and so no tiny model
            continue
        if _FIELD.search(str(fields)):
            found.append(kind)
    return found


def _step(module: Any) -> list[torch.Tensor]:
    torch.manual_seed(0)
    down = module.down_proj
    x = torch.randn(32, down.shape[2 if module.is_transposed else 1], dtype=down.dtype)
    weights, chosen = torch.rand(32, len(down), dtype=down.dtype).topk(min(2, len(down)))
    y = module(x.requires_grad_(), chosen, weights.requires_grad_())
    dy = torch.randn_like(y)
    return [y.detach(), *torch.autograd.grad(y, [x, weights, *module.parameters()], dy)]


def _trains(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> set[str]:
    """The parameters that get a finite gradient."""
    outputs = model(**inputs).values()
    y = next(v for v in outputs if isinstance(v, torch.Tensor) and v.is_floating_point())
    y.float().square().mean().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name for name, gradient in gradients.items() if gradient.isfinite().all()}


def verdict(kind: str) -> str:
    try:
        original = tiny_models.build(kind)
    except ValueError:
        return "no tiny model"
    model = bs.nn.convert(copy.deepcopy(original), RECIPE)
    converted = {name: m for name, m in model.named_modules() if isinstance(m, RecipeExperts)}
    if not converted:
        experts = [matrix for matrix in survey(model) if "expert" in matrix.names[0]]
        return f"other experts: {next(iter(by_status(experts)), 'none in the tiny model')}"
    for name, module in converted.items():
        twin = bs.nn.revert(copy.deepcopy(module))
        for ours, theirs in zip(_step(module), _step(twin), strict=True):
            if not (ours - theirs).float().norm() <= TOLERANCE * theirs.float().norm():
                return f"wrong: a result of shape {tuple(ours.shape)} in {name}"
    found = UNFUSED if any(m.finding().obstacle for m in converted.values()) else FUSED
    if not (inputs := tiny_models.inputs_for(original)):
        return f"{found}; the whole model has no inputs"
    try:
        expected = _trains(original, inputs)
    except RuntimeError:
        return f"{found}; the original has no backward pass"
    lost = expected - _trains(model, inputs)
    return f"wrong: no finite gradient for {min(lost)}" if lost else found


def main(*kinds: str) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: collections.Counter[str] = collections.Counter()
    for kind in kinds or mixtures():
        try:
            found = verdict(kind)
        except Exception as error:  # the others still get their turn
            found = f"wrong: {error!r}"
        counts[found] += 1
        print(f"{kind:32}{found}", flush=True)
    print(*(f"{count:4} {found}" for found, count in counts.most_common()), sep="\n")
    return any(found.startswith("wrong") for found in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
