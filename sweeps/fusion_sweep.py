"""Checks `nn.convert`'s fusing on every causal language model that transformers can build tiny.

    python sweeps/fusion_sweep.py
    python sweeps/fusion_sweep.py llama gemma2 --recipe fp8_row --reasons

Each family gets two checks of its output and of each gradient, against the unconverted model:

- With every cast left out, the fused model agrees to 0.1% in fp32. This shows that blocks were
  recognised and rewritten rightly, which the noise of 8 bits might hide.
- In the recipe, it has at most 1.5 times the relative error of `fuse=False`, plus 0.02. The errors
  are summed over several batches, because in one batch that of a scalar or a router is chance.
  Some gradients are 100 times as large in rare batches, so a family that misses the bound is judged
  on 8 times as many.

It exits with 1 if a family fails either.
"""

from __future__ import annotations

import argparse
import collections
import copy
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import tiny_models
import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import blockscale as bs
from blockscale.nn.blocks import forwards, mlps
from blockscale.nn.blocks.experts import drop_recipe
from blockscale.nn.layer import RecipeLayer
from blockscale.nn.models.fusing import findings

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

Results = dict[str, torch.Tensor]


class Outcome(NamedTuple):
    fused: set[str]
    left: set[str]
    faults: list[str]


def build(family: str) -> torch.nn.Module | None:
    """`None` if no tiny model of it runs forward and backward."""
    try:
        model = tiny_models.build(family, [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]])
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            # They start as all ones or zeros, where a lost or swapped weight would not show.
            if parameter.dim() == 1 and "norm" in name:
                parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
        return model if all(t.isfinite().all() for t in results(model).values()) else None
    except Exception:  # each architecture has its own checks and errors
        return None


def results(model: torch.nn.Module, batch: int = 0) -> Results:
    torch.manual_seed(batch)
    model.zero_grad()
    logits = model(input_ids=torch.randint(5, 200, (2, 32)), use_cache=False).logits.float()
    logits.backward(torch.randn(logits.shape))
    grads = {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}
    for module in model.modules():  # some keep a state from call to call, with its graph
        states = {k: v for k, v in vars(module).items() if getattr(v, "grad_fn", None) is not None}
        vars(module).update({name: state.detach() for name, state in states.items()})
    return {"output": logits.detach(), **grads}


def converted(model: torch.nn.Module, recipe: str, fuse: bool = True) -> torch.nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of emulation, and of the weights that stay
        return bs.nn.convert(copy.deepcopy(model), recipe, fuse=fuse)


def check(model: torch.nn.Module, recipe: str = "fp8", batches: int = 16) -> Outcome:
    outcome = Outcome(set(), set(), list(_without_casts(model)))
    if any(_with_casts(model, recipe, batches)):
        outcome.faults.extend(_with_casts(model, recipe, 8 * batches))
    for _, (what, obstacle) in findings(converted(model, recipe)):
        what = what.partition(" for ")[0]
        if obstacle:
            outcome.left.add(f"{what}: {obstacle}")
        else:
            outcome.fused.add(what)
    return outcome


def _without_casts(model: torch.nn.Module) -> Iterator[str]:
    def linear(layer, x):
        return F.linear(x, layer._out_by_in(layer.weight), layer.bias)

    def project(x, layers, norm=None):
        x = x if norm is None else F.rms_norm(x, x.shape[-1:], *norm)
        return [linear(layer, x) for layer in layers]

    def feed_forward(x, gate_up, down, activation, norm=None):
        gate, up = torch.cat(project(x, gate_up, norm), -1).chunk(2, -1)
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=approximate)
        return linear(down, gate * up)

    model = copy.deepcopy(model).float()
    exact, fused = results(model), converted(model, "fp8")
    for module in fused.modules():  # `mixture_sweep.py` checks the experts
        drop_recipe(module)
    with (
        mock.patch.object(RecipeLayer, "forward", linear),
        mock.patch.object(forwards, "project", project),
        mock.patch.object(mlps, "feed_forward", feed_forward),
    ):
        errors = _errors(results(fused), exact)
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 1e-6 * max(tensor.norm() for tensor in exact.values())
    for name, expected in exact.items():
        if not errors[name] <= 1e-3 * expected.norm() + floor:
            yield f"without casts, {name} is off by {errors[name] / expected.norm():.4f}"


def _with_casts(model: torch.nn.Module, recipe: str, batches: int) -> Iterator[str]:
    models = converted(model, recipe, fuse=False), converted(model, recipe)
    sums = collections.defaultdict(lambda: torch.zeros(3))
    for batch in range(batches):
        exact = results(model, batch)
        unfused, fused = (_errors(results(each, batch), exact) for each in models)
        for name, expected in exact.items():
            sums[name] += torch.stack([expected.norm(), unfused[name], fused[name]]).square()
    for name, squares in sums.items():
        size, before, after = squares.sqrt()
        if not after <= 1.5 * before + 0.02 * size:
            yield f"{name} is off by {after / size:.3f}, and by {before / size:.3f} unfused"


def _errors(actual: Results, expected: Results) -> Results:
    """An expert that gets no token has no gradient."""
    return {name: (actual.get(name, 0) - tensor).norm() for name, tensor in expected.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=FAMILIES, help="model types; by default all")
    parser.add_argument("--recipe", default="fp8")
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--reasons", action="store_true", help="also print what is left, and why")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    counts: collections.Counter[str] = collections.Counter()
    unbuilt, failed = [], []
    for family in options.families:
        if (model := build(family)) is None:
            unbuilt.append(family)
            continue
        try:
            fused, left, faults = check(model, options.recipe, options.batches)
        except Exception as error:
            print(f"{family}: FAILED with {error!r}", flush=True)
            failed.append(family)
            continue
        counts.update([*fused, *(["anything"] if fused else [])])
        print(f"{family}: {', '.join(sorted(fused)) or 'nothing'}", flush=True)
        for reason in sorted(left) if options.reasons else ():
            print(f"    left: {reason}")
        for fault in faults:
            print(f"    FAILED: {fault}")
        failed += [family] if faults else []

    print(f"\nNo tiny model runs for {len(unbuilt)}: {' '.join(unbuilt)}")
    print(f"Of the other {len(options.families) - len(unbuilt)} families, these many fuse:")
    for what, count in counts.most_common():
        print(f"{count:6}  {what}")
    print(f"{len(failed)} failed: {' '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
