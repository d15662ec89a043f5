"""Calibrates a tiny model of each language model's architecture, with and without stored scales.

    python sweeps/calibration_sweep.py FOLDER [MODEL_TYPE ...]

FOLDER keeps the tiny models between runs, and may be that of evaluation_sweep.py. A calibration is
right if it loses less than plain rounding on other tokens, and if transformers computes what
`evaluate` does from the output with scales of inputs and of the cache. The exit status is 1 if any
is wrong.
"""

from __future__ import annotations

import argparse
import collections
import functools
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from evaluation_sweep import KINDS, source_of
from transformers_sweep import REFUSED, RIGHT, in_processes, load

import blockscale as bs
import blockscale.hf

#: Of few kinds, so that a random model's inputs are correlated as a trained one's are.
TEXT, OTHER = torch.randint(5, 13, (2, 8, 40), generator=torch.Generator().manual_seed(0))
_FOR_US = {"dialect": "modelopt", "loaders": "blockscale"}


def _divergence(source: Path, output: Path, to: str, **options: object) -> tuple[float, list[str]]:
    report = bs.checkpoint.convert(source, output, to, overwrite=True, **options)
    return blockscale.hf.evaluate(output, source, OTHER)["kl_divergence"], report["notes"]


def _weights(source: Path, output: Path) -> str:
    try:
        plain, _ = _divergence(source, output, "nvfp4:nearest", **_FOR_US)
    except Exception as error:  # then there is nothing to compare with
        return f"untested: {type(error).__name__}"
    calibrated, notes = _divergence(source, output, "nvfp4", calibrate=TEXT, **_FOR_US)
    missed = [note.partition(", so")[0] for note in notes if "does not reach" in note]
    share = f"{calibrated / plain:.2f} of {plain:.1g}" if plain else "0 of 0"
    return f"{RIGHT if calibrated <= plain else 'wrong'}: {'; '.join([share, *missed])}"


@torch.no_grad()
def _scales(source: Path, output: Path, kv_cache: bool) -> str:
    options = {"activations": True, "kv_cache": kv_cache, "loaders": "transformers"}
    expected, _ = _divergence(source, output, "fp8", calibrate=TEXT, **options)
    (original, unfilled), (model, missing) = (
        load(f, dtype=torch.float32) for f in (source, output)
    )
    if missing - unfilled:
        return f"wrong: {min(missing - unfilled)} is not loaded"
    for parameter in (p for p in model.parameters() if p.dtype == torch.bfloat16):
        parameter.data = parameter.float()  # it decodes experts to bf16, whatever is asked
    p, q = (
        m(input_ids=OTHER, use_cache=False).logits[:, :-1].float().log_softmax(-1)
        for m in (original, model)
    )
    actual = (p.exp() * (p - q)).nansum(-1).mean().item()
    # It leaves some inputs unquantized, and a tie among experts may go either way.
    return RIGHT if actual < 2 * expected + 1e-5 else f"wrong: {actual:.2g}, and not {expected:.2g}"


def verdicts(folder: Path, kind: str) -> dict[str, str]:
    if not (source := source_of(kind, folder)):
        return {"weights": "untested: it has no tiny model"}
    checks = {
        "weights": _weights,
        "inputs": functools.partial(_scales, kv_cache=False),
        "cache": functools.partial(_scales, kv_cache=True),
    }
    found = {}
    for name, check in checks.items():
        with tempfile.TemporaryDirectory() as work:
            try:
                found[name] = check(source, Path(work, "output"))
            except bs.checkpoint.CheckpointError as refusal:
                found[name] = f"{REFUSED}: {str(refusal)[:160]}"
            except Exception as error:  # whatever is raised, the user would see it
                found[name] = f"wrong: {type(error).__name__}: {' '.join(str(error).split())[:160]}"
        if not found[name].startswith(RIGHT):
            break
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    judge = functools.partial(verdicts, arguments.folder)
    for kind, found in in_processes(judge, arguments.kinds or KINDS):
        found = found if isinstance(found, dict) else {"weights": f"untested: {found}"}
        counts.update((name, text.partition(":")[0]) for name, text in found.items())
        print(kind, found, flush=True)
    print(sorted(counts.items()))
    return int(any(verdict == "wrong" for _, verdict in counts))


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.exit(main())
