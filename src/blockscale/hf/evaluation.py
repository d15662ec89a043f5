"""`evaluate`: what a quantized checkpoint loses against its original, on text."""

import collections
import copy
import functools
import math
import os
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch

from ..checkpoint import CheckpointError
from ..checkpoint.files.source import PathLike
from ..checkpoint.model import Model, open_model
from ..heap import release_free_memory
from .divergence import Predictions, RelativeError
from .hollow import HollowModel, own_modes
from .layerwise import Run, running
from .static_casts import StaticCasts
from .texts import Text, documents
from .windows import Batch, Tokenizer, batches, check_counts, check_tokens, context_of

#: The batches that go through a layer while it is loaded. More text reads the weights again.
_BATCHES_AT_ONCE = 16
#: Of the logits that exist at a time, for each model.
_CHUNK_ELEMENTS = 1 << 23


@own_modes()
def evaluate(
    quantized: PathLike,
    against: PathLike,
    text: Text | None = None,
    *,
    context: int | None = None,
    max_tokens: int = 16384,
    by_layer: bool = False,
    device: torch.device | str = "cpu",
    trust_remote_code: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Compare two checkpoints of a causal language model on text, and return a report.

    It has "kl_divergence" in nats for a token, "perplexity", "original_perplexity" and
    "top1_agreement". Both models run in fp32 with one layer in memory at a time. Inputs and caches
    with stored scales are quantized too, and listed in "modelled". "not_modelled" lists what else
    the checkpoints declare, such as inputs whose scales an engine finds at run time.

    Args:
        quantized: a model folder, or a Hugging Face id or URL, in any dialect.
        against: the original, likewise. It may be quantized too.
        text: a file of plain text, a ".jsonl" or ".json" file of records, or a list of records. A
            record is a string, a list of chat messages or of token ids, or a dict with one of those
            under "text", "messages" or "input_ids". Token ids may be a batch, and have an
            "attention_mask" beside them. By default it is a built-in sample.
        context: the tokens of a window. By default 1024, or the model's limit if that is less.
        max_tokens: how much of the text is used, from its start.
        by_layer: also reports "layers", with the error that each adds. It takes half as long again.
        device: where the layers run.
        trust_remote_code: lets code that comes with the checkpoints run.
        progress: called with the steps that are done, and with their total.
    """
    check_counts(context, max_tokens)
    sample = resources.files(__package__).joinpath("sample.txt")
    records = documents([sample.read_text("utf-8").strip()] if text is None else text)
    checkpoints = [_open(source) for source in (against, quantized)]
    original, model = (HollowModel(c, torch.device(device), trust_remote_code) for c in checkpoints)
    _check_alike(original, model)
    context = context_of(original, context)
    tokenizer = Tokenizer(checkpoints, trust_remote_code)
    windows, is_cut = tokenizer.windows(records, context, max_tokens)
    check_tokens(original, windows)

    work = list(batches(windows, model))
    rounds = [work[i : i + _BATCHES_AT_ONCE] for i in range(0, len(work), _BATCHES_AT_ONCE)]
    casts = [StaticCasts(*pair) for pair in zip(checkpoints, (original, model), strict=True)]
    comparison = _Comparison(*casts, by_layer=by_layer)
    steps = len(model.stages)

    def tell(rounds_done: int, stages_done: int) -> None:
        if progress:
            progress(rounds_done * steps + stages_done, len(rounds) * steps)

    for number, some in enumerate(rounds):
        comparison.run(some, functools.partial(tell, number))
    formats = (weight.format_name for weight in checkpoints[1].weights.values() if weight.format)
    return {
        "quantized": model.name,
        "original": original.name,
        "formats": dict(collections.Counter(formats)),
        "text": os.fspath(text) if isinstance(text, (str, os.PathLike)) else None,
        "tokens": sum(map(len, windows)),
        "windows": len(windows),
        "context": context,
        "truncated": is_cut,
        **comparison.report(),
        "modelled": [line for each in casts for line in each.modelled],
        "not_modelled": [line for each in casts for line in each.not_modelled],
    }


class _Comparison:
    """The two models go through each layer in turn, so that no layer's outputs are kept."""

    def __init__(self, original: StaticCasts, quantized: StaticCasts, *, by_layer: bool) -> None:
        self._original, self._model = original.model, quantized.model
        self._casts = original.applied, quantized.applied
        self._measured = set(self._model.layers if by_layer else ())
        self._predictions = Predictions()
        self._added: dict[str, RelativeError] = collections.defaultdict(RelativeError)
        self._accumulated: dict[str, RelativeError] = collections.defaultdict(RelativeError)

    def run(self, work: Sequence[Batch], tell: Callable[[int], None]) -> None:
        """`tell` gets the number of stages that are done."""
        ids, done = [batch.ids for batch in work], set[str]()
        with (
            running(self._original, ids, self._casts[0]) as exact,
            running(self._model, ids, self._casts[1]) as actual,
        ):
            while exact.stage == actual.stage != self._model.head:
                tell(len(done))
                done.add(exact.stage)
                self._step(exact, actual, work)
                release_free_memory()
            if exact.stage != actual.stage:
                raise CheckpointError(f"{self._model.name} runs other layers than its original")
            tell(len(self._model.stages) - 1)
            self._predict(exact, actual, work)
        tell(len(self._model.stages))

    def _step(self, exact: Run, actual: Run, work: Sequence[Batch]) -> None:
        stage = exact.stage
        # A layer may write to its arguments.
        alone = copy.deepcopy(exact.calls) if stage in self._measured else []
        outputs, from_exact_inputs = actual.compute(alone)
        expected, _ = exact.compute()
        for index, output in enumerate(from_exact_inputs):
            self._added[stage].add(expected[index], output, work[index].mask)
            self._accumulated[stage].add(expected[index], outputs[index], work[index].mask)
        exact.advance(expected)
        actual.advance(outputs)

    def _predict(self, exact: Run, actual: Run, work: Sequence[Batch]) -> None:
        rows = max(64, _CHUNK_ELEMENTS // self._model.vocabulary)
        states = zip(work, exact.hidden_states(), actual.hidden_states(), strict=True)
        with exact.head() as exact_logits, actual.head(self._original) as logits:
            for (ids, mask), *pair in states:
                has_next = mask[:, 1:]
                chunks = [t[has_next].split(rows) for t in (*(s[:, :-1] for s in pair), ids[:, 1:])]
                for theirs, ours, targets in zip(*chunks, strict=True):
                    self._predictions.add(exact_logits(theirs), logits(ours), targets)

    def report(self) -> dict[str, Any]:
        sums = self._predictions
        for model, total in ((self._original, sums.original_loss), (self._model, sums.kl)):
            if not math.isfinite(total):
                raise CheckpointError(f"{model.name} gives NaN or Inf on this text")
        layers = [
            {"name": name, "added_error": e.rms, "accumulated_error": self._accumulated[name].rms}
            for name, e in self._added.items()
        ]
        return sums.report() | ({"layers": layers} if self._measured else {})


def _open(source: PathLike) -> Model:
    checkpoint = open_model(source)
    checkpoint.source.check_whole()
    return checkpoint.check()


def _check_alike(original: HollowModel, model: HollowModel) -> None:
    for name in (*original.shapes, *model.shapes):
        ours, theirs = (each.shapes.get(name) for each in (model, original))
        if ours != theirs:
            one, other = ("missing" if shape is None else list(shape) for shape in (ours, theirs))
            raise CheckpointError(
                f"{model.name} was not made from {original.name}: {name!r} is {one} in the first, "
                f"and {other} in the second"
            )
