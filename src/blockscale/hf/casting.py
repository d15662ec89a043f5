"""An unquantized checkpoint's weights, as `checkpoint.convert` would write them."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from ..checkpoint import CheckpointError
from ..checkpoint.conversion.plan import Step, plan_as_asked
from ..checkpoint.conversion.request import Request
from ..checkpoint.conversion.transfer import Transfer
from ..checkpoint.files.file_names import SUFFIX
from ..checkpoint.held import CPU, held_tensor
from ..checkpoint.loaders import BLOCKSCALE
from ..checkpoint.model import Model, open_model
from ..checkpoint.storage import Part
from ..checkpoint.weights import PackedWeight, Weight
from ..heap import release_free_memory
from ..names import is_expert
from .config import BlockscaleConfig, weight_target


def open_files(files: Sequence[str] | None) -> Model:
    """The checkpoint of the files that transformers is about to load."""
    if not files or not files[0].endswith(SUFFIX):
        raise CheckpointError("BlockscaleConfig quantizes only checkpoints in safetensors files")
    first = Path(files[0])
    checkpoint = open_model(first if len(files) == 1 else first.parent).check()
    if not set(checkpoint.source.file_names) <= set(map(Path, files)):
        raise CheckpointError(
            f"{first.parent} holds several models, and BlockscaleConfig takes no variant in shards"
        )
    if checkpoint.dialect:
        raise CheckpointError(
            f"{first.parent} is quantized already; blockscale.hf.from_pretrained loads it"
        )
    return checkpoint


def cast_weights(checkpoint: Model, config: BlockscaleConfig) -> dict[str, Weight]:
    """Each is cast when it is read. Experts are left, as the model would only decode them again."""
    request = Request([BLOCKSCALE], config.include, config.exclude)
    try:
        plan = plan_as_asked(checkpoint, weight_target(config.format), request)
    except CheckpointError as error:
        # Of the command's options, the config has only these two.
        raise CheckpointError(re.sub(r"--(include|exclude) ", r"\1 ", error.cause)) from None
    transfer = Transfer(plan, CPU)

    @functools.lru_cache(1)
    def cast(name: str) -> dict[Part, torch.Tensor]:
        release_free_memory()
        return transfer.tensors(plan.steps[name])

    def get(name: str, part: Part) -> torch.Tensor:
        return cast(name)[part]

    def weight(name: str, step: Step | None) -> Weight:
        if step is None or step.storage is None or is_expert(name):
            return checkpoint.weights[name]
        parts = {
            part: held_tensor(key, spec, functools.partial(get, name, part))
            for part, (key, spec) in step.outputs.items()
        }
        return PackedWeight(name, step.weight.shape, parts, step.storage, "none")

    return {name: weight(name, plan.steps.get(name)) for name in checkpoint.weights}
