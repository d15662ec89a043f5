"""Evaluates a tiny model of each causal architecture layer by layer, and as two whole models.

    python sweeps/evaluation_sweep.py FOLDER [MODEL_TYPE ...]

FOLDER keeps the tiny models between runs. Each result must be that of the whole models, or a
refusal. The exit status is 1 if any is wrong.
"""

from __future__ import annotations

import argparse
import collections
import math
import os
import sys
import tempfile
import warnings
from pathlib import Path

import tiny_models
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers_sweep import REFUSED, RIGHT, load

import blockscale as bs
import blockscale.hf

#: Of unequal lengths, so that some are padded.
WINDOWS = [[5 + (7 * i * i + n) % 180 for i in range(n)] for n in (40, 33, 9)]
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
KINDS = {**_CAUSAL, **_MULTIMODAL}


@torch.no_grad()
def of_whole_models(original: Path, decoded: Path, windows: list[list[int]]) -> dict[str, float]:
    """The figures of `evaluate`, from transformers alone and one window at a time."""

    def log_probabilities(folder: Path) -> torch.Tensor:
        model, _ = load(folder, dtype=torch.float32)
        logits = [model(input_ids=torch.tensor([w]), use_cache=False).logits[0] for w in windows]
        return torch.cat([rows[:-1] for rows in logits]).double().log_softmax(-1)

    p, q = log_probabilities(original), log_probabilities(decoded)
    targets = torch.tensor([token for window in windows for token in window[1:]])
    return {
        "kl_divergence": (p.exp() * (p - q)).nansum(-1).mean().item(),
        "perplexity": torch.nn.functional.nll_loss(q, targets).exp().item(),
        "original_perplexity": torch.nn.functional.nll_loss(p, targets).exp().item(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
    }


def verdict(source: Path) -> str:
    with tempfile.TemporaryDirectory() as work:
        output, decoded = Path(work, "output"), Path(work, "decoded")
        try:
            bs.checkpoint.convert(source, output, "nvfp4", dialect="modelopt", loaders="blockscale")
            bs.checkpoint.convert(output, decoded, "fp32", loaders="transformers")
            expected = of_whole_models(source, decoded, WINDOWS)
        except Exception as error:  # then there is nothing to compare with
            return f"untested: {type(error).__name__}"
        try:
            report = blockscale.hf.evaluate(output, source, WINDOWS, by_layer=True)
        except bs.checkpoint.CheckpointError as refusal:
            return f"{REFUSED}: {refusal}"
        except Exception as error:  # whatever is raised, the user would see it
            return f"wrong: {type(error).__name__}: {error}"
    for key, value in expected.items():
        if not math.isclose(report[key], value, rel_tol=1e-3, abs_tol=1e-6):
            return f"wrong: {key} is {report[key]}, and not {value}"
    return RIGHT


def source_of(kind: str, folder: Path) -> Path | None:
    if not (folder / kind / "config.json").exists():
        try:
            model = tiny_models.build(kind, [KINDS[kind]])
            for config in (model.config, model.config.get_text_config()):
                if getattr(config, "sliding_window", None):
                    config.sliding_window = 8  # so that it hides some tokens
            if hasattr(model.config, "is_decoder"):
                model.config.is_decoder = True
            model.save_pretrained(folder / kind)
        except Exception:  # each architecture has its own checks and errors
            return None
    return folder / kind


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts: collections.Counter[str] = collections.Counter()
    for kind in arguments.kinds or KINDS:
        source = source_of(kind, arguments.folder)
        text = verdict(source) if source else "untested: it has no tiny model"
        counts[text.partition(":")[0]] += 1
        print(kind, text, flush=True)
    print(dict(counts))
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.exit(main())
