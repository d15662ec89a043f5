"""Converts a tiny model of each architecture of transformers, and loads the output there.

    python sweeps/transformers_sweep.py FOLDER [MODEL_TYPE ...]

FOLDER keeps the tiny models between runs. An output is right if transformers gives it the weights,
and the results, of its own decoding to bf16. The exit status is 1 if any is wrong.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection
from pathlib import Path
from typing import Any
from unittest import mock

import tiny_models
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import blockscale as bs

RIGHT, REFUSED, NOTHING = "right", "refused", "nothing to quantize"
CRASHED = "crashed, or took too long"
_SECONDS = 120
_FORK = multiprocessing.get_context("fork")


def source_of(kind: str, folder: Path) -> Path:
    if not (folder / kind / "config.json").exists():
        tiny_models.build(kind).save_pretrained(folder / kind)
    return folder / kind


def load(folder: Path, **options: Any) -> tuple[transformers.PreTrainedModel, set[str]]:
    """The model, and the parameters that the checkpoint did not fill."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    return model, set(info["missing_keys"])


def verdict(source: Path, to: str, edit: Callable[[Any], Any] | None = None, **options: Any) -> str:
    """`RIGHT`, `REFUSED`, `NOTHING`, or what is wrong. `edit` changes the quantization config."""
    with tempfile.TemporaryDirectory() as work, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        output, decoded = Path(work, "output"), Path(work, "decoded")
        try:
            bs.checkpoint.convert(source, output, to, **options)
        except bs.checkpoint.CheckpointError as refusal:
            return NOTHING if str(refusal).startswith(NOTHING) else REFUSED
        bs.checkpoint.convert(output, decoded, "bf16")
        config = json.loads((output / "config.json").read_text())
        if edit:
            edit(config["quantization_config"])
            (output / "config.json").write_text(json.dumps(config))
        try:
            _compare(source, output, decoded)
            fields = config["quantization_config"]
            if fields["quant_method"] == "fp8" and not fields.get("dequantize"):
                _compare_as_on_a_gpu(output, decoded)
        except Exception as error:  # whatever transformers raises, the user would see it
            return f"wrong: {type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return RIGHT


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = (t.detach().float().nan_to_num(1e9, 1e9, -1e9) for t in (actual, expected))
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-20)).item()


def _compare_weights(actual: dict[str, Any], expected: torch.nn.Module, limit: float) -> None:
    for name, weight in expected.named_parameters():
        if name not in actual and "Llama4" in type(expected).__name__ and ".experts." in name:
            continue  # it holds them as Linears when it is quantized, so the output must tell
        assert name in actual, f"{name} is missing"
        assert actual[name].shape == weight.shape, f"{name} has the shape {actual[name].shape}"
        assert (error := relative_error(actual[name], weight)) < limit, (
            f"{name} is off by {error:.2g}"
        )


def _compare(source: Path, output: Path, decoded: Path) -> None:
    (original, unfilled), (plain, lost), (model, missing) = map(load, (source, decoded, output))
    assert lost | missing <= unfilled, f"{min((lost | missing) - unfilled)} is not loaded"
    for name in unfilled:  # which is random in each
        for other in (model, original):
            other.state_dict()[name].copy_(plain.state_dict()[name])
    _compare_weights(plain.state_dict(), original, 0.2)
    if inputs := tiny_models.inputs_for(plain):
        error = relative_error(*(tiny_models.output_of(m, inputs) for m in (model, plain)))
        # Its decoder rounds twice, and declared inputs are rounded too.
        assert error < 0.1, f"the output is off by {error:.2g}"
    _compare_weights(model.state_dict(), plain, 0.01)


def _compare_as_on_a_gpu(output: Path, decoded: Path) -> None:
    """Without a GPU it decodes this dialect as it loads. With one it keeps the codes."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model, missing = load(output)
    plain, unfilled = load(decoded)
    assert missing <= unfilled, f"on a GPU, {min(missing - unfilled)} is not loaded"
    state = model.state_dict()
    for name, codes in state.items():
        if (scales := state.get(name + "_scale_inv")) is not None:
            scales = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)
            state[name] = codes.float() * scales[..., : codes.shape[-2], : codes.shape[-1]]
    _compare_weights(state | {name: plain.state_dict()[name] for name in unfilled}, plain, 0.01)


def in_processes(function: Callable[[str], Any], kinds: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """A new process for each, as some models patch classes and some crash torch."""
    torch.set_num_threads(1)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # torch's threads fail in a fork's new threads
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # so that no process imports and compiles anew
        source = source_of("llama", Path(folder))
        for to in ("mxfp8", "mxfp4", "nvfp4", "fp8_row"):
            verdict(source, to)
        verdict(source, "fp8_128x128", dialect="deepseek")
    gc.freeze()
    pending, running = collections.deque(kinds), {}
    while pending or running:
        while pending and len(running) < (os.cpu_count() or 1):
            kind, (ours, theirs) = pending.popleft(), multiprocessing.Pipe()
            process = _FORK.Process(target=_call, args=(function, kind, theirs))
            process.start()
            theirs.close()
            running[ours] = kind, process
        for ready in connection.wait(running):
            kind, process = running.pop(ready)
            try:
                yield kind, ready.recv()
            except EOFError:
                yield kind, [CRASHED]
            process.join()


def _call(function: Callable[[str], Any], kind: str, pipe: connection.Connection) -> None:
    signal.alarm(_SECONDS)
    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as sink, contextlib.redirect_stderr(sink):
        pipe.send(function(kind))


def tiny_source(kind: str, folder: Path) -> Path | None:
    """`None` if transformers cannot make this model small, or cannot load what it saved of it."""
    try:
        load(source := source_of(kind, folder))
    except Exception:
        return None
    return source


def main(doc: str, verdict: Callable[..., str], default_targets: list[str]) -> int:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--to", action="append", help="FORMAT or FORMAT/DIALECT; may be repeated")
    arguments = parser.parse_args()
    targets = arguments.to or default_targets

    def verdicts(kind: str) -> list[str] | None:
        if source := tiny_source(kind, arguments.folder):
            pairs = (target.partition("/") for target in targets)
            return [verdict(source, to, dialect=dialect or None) for to, _, dialect in pairs]
        return None

    counts = {target: collections.Counter() for target in targets}
    for kind, found in in_processes(verdicts, arguments.kinds or tiny_models.architectures()):
        print(kind, found or "has no tiny model", flush=True)
        for target, text in zip(targets, found or (), strict=False):
            counts[target][text.partition(":")[0]] += 1
    for target, count in counts.items():
        print(f"{target}: {dict(count)}")
    return any(count["wrong"] for count in counts.values())


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.exit(main(__doc__, verdict, ["mxfp8", "fp8_row", "nvfp4", "mxfp4", "fp8_128x128/deepseek"]))
