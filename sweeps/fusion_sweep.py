"""Checks `nn.convert`'s fusing on every causal language model that transformers can build tiny.

    python sweeps/fusion_sweep.py
    python sweeps/fusion_sweep.py llama gemma2 --recipe fp8_row --reasons

Against the unconverted model, the fused model's output and each gradient may have 1.5 times the
relative error that they have with `fuse=False`, plus 0.02. It exits with 1 if a family has more.
"""

from __future__ import annotations

import argparse
import collections
import copy
import sys
import warnings
from typing import NamedTuple

import tiny_models
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import blockscale as bs
from blockscale.nn.models.fusing import findings

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
IDS = torch.arange(5, 69).view(2, 32)


class Outcome(NamedTuple):
    fused: set[str]
    left: set[str]
    #: For each tensor that is too far off, its errors without and with fusing.
    faults: dict[str, tuple[float, float]]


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


def results(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    model.zero_grad()
    logits = model(input_ids=IDS).logits.float()
    logits.backward(torch.randn(logits.shape))
    grads = {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}
    return {"output": logits.detach(), **grads}


def check(model: torch.nn.Module, recipe: str) -> Outcome:
    exact = results(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of emulation, and of the weights that stay
        unfused = bs.nn.convert(copy.deepcopy(model), recipe, fuse=False)
        fused = bs.nn.convert(copy.deepcopy(model), recipe)
    outcome = Outcome(set(), set(), {})
    for _, (what, obstacle) in findings(fused):
        what = what.partition(" for ")[0]
        outcome.left.add(f"{what}: {obstacle}") if obstacle else outcome.fused.add(what)
    plain, ours = results(unfused), results(fused)
    for name, expected in exact.items():
        before, after = (_error(run.get(name), expected) for run in (plain, ours))
        if not after <= 1.5 * before + 0.02:
            outcome.faults[name] = before, after
    return outcome


def _error(actual: torch.Tensor | None, expected: torch.Tensor) -> float:
    """An expert that gets no token has no gradient."""
    difference = (expected if actual is None else actual - expected).norm()
    return (difference / expected.norm()).item() if difference else 0.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=FAMILIES, help="model types; by default all")
    parser.add_argument("--recipe", default="fp8")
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
            fused, left, faults = check(model, options.recipe)
        except Exception as error:
            print(f"{family}: FAILED with {error!r}", flush=True)
            failed.append(family)
            continue
        counts.update([*fused, *(["anything"] if fused else [])])
        print(f"{family}: {', '.join(sorted(fused)) or 'nothing'}", flush=True)
        for reason in sorted(left) if options.reasons else ():
            print(f"    left: {reason}")
        for name, (before, after) in faults.items():
            print(f"    FAILED: {name} is off by {after:.3f}, and by {before:.3f} unfused")
        failed += [family] if faults else []

    print(f"\nNo tiny model runs for {len(unbuilt)}: {' '.join(unbuilt)}")
    print(f"Of the other {len(options.families) - len(unbuilt)} families, these many fuse:")
    for what, count in counts.most_common():
        print(f"{count:6}  {what}")
    print(f"{len(failed)} failed: {' '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
