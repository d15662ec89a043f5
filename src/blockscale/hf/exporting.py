"""`export`: a checkpoint of a model in training, with the quantized weights of its forward pass."""

import copy
import dataclasses
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoint import CheckpointError, ConversionWarning
from ..checkpoint.conversion.exact import plan_exact
from ..checkpoint.conversion.output import lay_out, parse_destination
from ..checkpoint.conversion.plan import Plan
from ..checkpoint.conversion.request import parse_loaders
from ..checkpoint.conversion.transfer import Transfer
from ..checkpoint.detection import detect
from ..checkpoint.dialects.base import Json
from ..checkpoint.files.source import PathLike
from ..checkpoint.held import CPU
from ..checkpoint.loaders import BLOCKSCALE
from ..checkpoint.model import Model
from ..checkpoint.roles import scopes
from ..checkpoint.weights import Weight
from ..formats import Format
from ..names import module_of
from ..nn.models.matrices import check_model
from ..torch_private import without_compile_wrapper
from .conversions import to_checkpoint
from .origin import NO_FILES
from .trained import trained_weights


@torch.no_grad()
def export(
    model: torch.nn.Module,
    destination: PathLike,
    dialect: str | None = None,
    loaders: str | Iterable[str] | None = None,
    overwrite: bool = False,
    activations: bool = False,
) -> None:
    """Write a checkpoint with the codes and scales that the model's forward pass multiplies by.

    Those are the casts that it would now make in evaluation mode. Layers without a format for
    their weight stay unquantized, and the model is not changed. If a loader would misread the
    result, or need other values, a `CheckpointError` names the cause and the options that work.
    That includes a loader that would quantize inputs otherwise than training did. Quantized inputs
    that the dialect cannot declare are left unquantized, and a `ConversionWarning` says so.

    Args:
        model: one with the layers of `nn.convert`, of transformers or of plain torch.
        destination: a new folder. It gets the weights and the configs, and no tokenizer.
        dialect: as in `checkpoint.convert`.
        loaders: as there too. For a model that is not of transformers, the default is "blockscale".
        overwrite: replaces `destination`, unless it holds what no conversion writes.
        activations: declares all quantized layers' inputs as quantized at run time, even if they
            were not in training.
    """
    check_model(model)
    path, readers = parse_destination(destination), parse_loaders(loaders)
    model = without_compile_wrapper(model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = without_compile_wrapper(model.module)
    weights, inputs = trained_weights(model)
    config, files, notes = None, {}, []
    if isinstance(model, PreTrainedModel):
        config, weights = _as_pretrained(model, weights)
        if model.can_generate() and model.generation_config is not None:
            files["generation_config.json"] = json.loads(model.generation_config.to_json_string())
        if "auto_map" in config:
            notes.append("the config names the model's own code; copy those files beside it")
    elif readers is None:
        readers = [BLOCKSCALE]

    source = Model(NO_FILES, config, None, weights, {}, False, [], {})
    plan = plan_exact(source, dialect, readers, activations)
    plan = dataclasses.replace(plan, configs=plan.configs | files)
    output = lay_out(plan, path, overwrite, dry_run=False)
    # Warnings come first, so that one which is made an error leaves no checkpoint.
    for note in (*notes, *plan.notes, *_notes_on_inputs(plan, inputs), *output.notes):
        warnings.warn(note, ConversionWarning, stacklevel=3)
    output.write(Transfer(plan, CPU), None)


def _as_pretrained(model: Any, weights: dict[str, Weight]) -> tuple[Json, dict[str, Weight]]:
    """The config and the names that `save_pretrained` would write."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    left_out = {*_tied(model, weights, config), *(model._keys_to_ignore_on_save or ())}
    weights = {name: weight for name, weight in weights.items() if name not in left_out}
    stored = to_checkpoint(model, weights, getattr(model, "_weight_conversions", None))
    if _count_quantized(stored) != _count_quantized(weights):
        lost = (n for n, w in weights.items() if w.format and n not in stored)
        raise CheckpointError(
            f"transformers rearranges weights such as {next(lost)!r} as it saves them, and their "
            "blocks or scales cannot follow; leave those layers out of training with skip="
        )
    return config, stored


def _count_quantized(weights: Mapping[str, Weight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values() if weight.format)


def _tied(model: Any, weights: Mapping[str, Weight], config: Json) -> set[str]:
    """The names that a loader fills from others. A head that is cast is untied in `config`."""
    state = model.state_dict(keep_vars=True)
    ties = {
        name: source
        for name, source in model.all_tied_weights_keys.items()
        if name in state and state[name] is state.get(source)
    }
    apart = [
        name for name, source in ties.items() if weights[name].format != weights[source].format
    ]
    if not apart:
        return set(ties)
    for scope in scopes(config):
        if scope is config or "tie_word_embeddings" in scope:
            scope["tie_word_embeddings"] = False
    if type(model.config).from_dict(copy.deepcopy(config)).tie_word_embeddings:
        raise CheckpointError(
            f"{apart[0]!r} is quantized, and this model always ties it to {ties[apart[0]]!r}, "
            f"which is not; leave {module_of(apart[0])} out of training with skip="
        )
    return set()


def _notes_on_inputs(plan: Plan, inputs: Mapping[Format, set[Format | None]]) -> Iterator[str]:
    """Where the config, as a loader reads it, lacks the recipes' quantized inputs."""
    _, declaration, _ = detect(NO_FILES, plan.configs["config.json"])
    assert declaration is not None
    examples = {step.storage.format: name for name, step in plan.steps.items() if step.storage}
    for format, name in examples.items():
        if declaration.claims(name)[0].activations == "none" and any(inputs[format]):
            trained = sorted(each.name if each else "unquantized" for each in inputs[format])
            yield (
                f"the {format.name} layers are written weight-only: their inputs were "
                f"{' or '.join(trained)}, which this dialect cannot declare, or only with "
                "calibration"
            )
