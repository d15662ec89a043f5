"""What surrounds `save_pretrained` of a packed model: its arguments, its quantizer, its folder."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import CheckpointError
from ..checkpoint.dialects.modelopt import CONFIG_FILE
from .quantizer import BlockscaleQuantizer, saver


def save_packed(
    save: Callable[..., Any], model: Any, *args: Any, allow_drop: bool = False, **kwargs: Any
) -> Any:
    """Runs `save`. A model whose layers were swapped by hand borrows a quantizer for that."""
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is written
        return save(model, *args, **kwargs)
    given = inspect.signature(save).bind(model, *args, **kwargs).arguments
    if given.get("distributed_checkpoint"):
        raise CheckpointError("packed layers are not sharded, and have no distributed checkpoint")
    if given.get("state_dict") is not None and not _is_state_of(model, given["state_dict"]):
        raise CheckpointError(
            "save_pretrained writes a packed model's own tensors, and state_dict has others; "
            "load it into the model first"
        )
    quantizer = getattr(model, "hf_quantizer", None)
    if not isinstance(quantizer, BlockscaleQuantizer | None):
        raise CheckpointError(
            f"no checkpoint holds a QuantizedLinear beside the layers of {type(quantizer).__name__}"
        )
    with contextlib.ExitStack() as stack:
        if sys.modules.get("peft"):
            from .lora import without_wrappers

            stack.enter_context(without_wrappers(model))
        if quantizer is None:
            stack.enter_context(_restoring(model, "hf_quantizer", "_weight_conversions"))
            stack.enter_context(_restoring(model.config, "quantization_config"))
            model.hf_quantizer = saver(getattr(model, "_weight_conversions", None), None)
        stack.enter_context(_restoring(model.hf_quantizer, "allow_drop"))
        model.hf_quantizer.allow_drop = allow_drop
        if given.get("is_main_process", True):
            stack.enter_context(_replacing(Path(given["save_directory"]), given.get("variant")))
        return save(model, *args, **kwargs)


def _is_state_of(model: Any, state: Mapping[str, torch.Tensor]) -> bool:
    own = model.state_dict()
    return own.keys() == state.keys() and all(
        state[name].is_meta if tensor.is_meta else torch.equal(tensor, state[name].to(tensor))
        for name, tensor in own.items()
    )


@contextlib.contextmanager
def _restoring(owner: Any, *names: str) -> Iterator[None]:
    fields = vars(owner)
    before = {name: fields[name] for name in names if name in fields}
    try:
        yield
    finally:
        for name in names:
            fields.pop(name, None)
        fields.update(before)


@contextlib.contextmanager
def _replacing(folder: Path, variant: str | None) -> Iterator[None]:
    """Removes the files of an earlier model that loaders would take in place of the new ones."""
    infix = f".{variant}" if variant else ""
    rivals = folder / f"model{infix}.safetensors", folder / f"model.safetensors.index{infix}.json"
    before = [*map(_stamp, rivals)]
    yield
    untouched = [path for path, stamp in zip(rivals, before, strict=True) if _stamp(path) == stamp]
    if len(untouched) == 1:  # so this process wrote the other
        for path in (*untouched, folder / CONFIG_FILE):
            path.unlink(missing_ok=True)


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None
