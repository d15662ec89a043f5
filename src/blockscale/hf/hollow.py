"""A causal language model whose large modules have their weights only while they run."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from ..checkpoint import CheckpointError
from ..checkpoint.model import Model
from ..checkpoint.weights import decoded
from ..names import leaf_of, module_of
from ..nn.models.slots import Slot, match
from .conversions import to_model
from .pretrained import class_of, read_config
from .quantizer import may_lack


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns the errors of transformers and of a model's code, of any type, into one line."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(f"{what}: {type(error).__name__}: {cause}") from error


@contextlib.contextmanager
def own_modes() -> Iterator[None]:
    """A caller's autocast would round, and its inference mode would hide products from a tap."""
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


class HollowModel:
    """It computes on decoded weights, by default in fp32, so that it adds no error of its own.

    An absent weight is one NaN, expanded. It has the true shape, dtype and device, and code that
    reads it from outside its module spoils the result visibly, or raises if it writes.
    """

    def __init__(
        self,
        checkpoint: Model,
        device: torch.device,
        trust_remote_code: bool,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.name, self.device = checkpoint.source.name, device
        with refusing(f"transformers cannot build {self.name}"):
            self.module = model = _build(checkpoint, trust_remote_code, dtype)
        stored = to_model(model, checkpoint.weights, get_model_conversion_mapping(model))
        self.slots = slots = match(model, stored, may_lack(model, head=False))[0]
        self.shapes = {name: slot.weight.shape for slot in slots for name in slot.names}

        paths = {module: path for path, module in model.named_modules()}
        self.head: str = paths[_head(model, self.name)]
        self.vocabulary: int = len(model.get_submodule(self.head).weight)
        self.layers = [paths[layer] for layer in _layers(model)]
        tables = [path for module, path in paths.items() if isinstance(module, torch.nn.Embedding)]
        outer = {self.head, *self.layers}
        #: The modules that `loaded` fills: the layers, the embeddings and the head.
        self.stages = [*self.layers, *(t for t in tables if not _within(t, outer)), self.head]

        self._absent: dict[torch.Tensor, Slot] = {}
        #: By the address of their values.
        self._present: dict[int, Slot] = {}
        stages = set(self.stages)
        for slot in slots:
            self._place(slot, all(_within(name, stages) for name in slot.names))
        for name, tensor in list(model.named_parameters(remove_duplicate=False)):
            if tensor.is_meta:  # the checkpoint may lack it, so it must not matter
                self._set(name, torch.nn.Parameter(self._nothing(tensor), requires_grad=False))
        for name, tensor in list(model.named_buffers(remove_duplicate=False)):
            self._set(name, tensor.to(device))

    @contextlib.contextmanager
    def loaded(self, stage: str, twin: "HollowModel | None" = None) -> Iterator[None]:
        """`twin` has the stage loaded already, and lends the weights that are the same in both."""
        named = self.module.get_submodule(stage).named_parameters(prefix=stage)
        parameters = {name: parameter for name, parameter in named if parameter in self._absent}
        try:
            for name, parameter in parameters.items():
                slot = self._absent[parameter]
                if twin and all(
                    itertools.starmap(torch.equal, _slabs(slot, twin.module.get_parameter(name)))
                ):
                    parameter.data = twin.module.get_parameter(name).data
                else:
                    parameter.data = self._read(slot)
                self._present[parameter.data_ptr()] = slot
            yield
        finally:
            for parameter in parameters.values():
                self._present.pop(parameter.data_ptr(), None)
                parameter.data = self._nothing(parameter)

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        """The one that has its values now, if `tensor` is a view of any."""
        return self._present.get(tensor.untyped_storage().data_ptr())

    def _place(self, slot: Slot, is_in_stage: bool) -> None:
        is_parameter = isinstance(slot.tensor, torch.nn.Parameter)
        is_absent = is_in_stage and is_parameter and slot.tensor.is_floating_point()
        tensor = self._nothing(slot.tensor) if is_absent else self._read(slot)
        if is_parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        if is_absent:
            self._absent[tensor] = slot
        elif tensor.numel():
            self._present[tensor.data_ptr()] = slot
        for name in slot.names:
            self._set(name, tensor)

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        setattr(self.module.get_submodule(module_of(name)), leaf_of(name), tensor)

    def _nothing(self, like: torch.Tensor) -> torch.Tensor:
        return torch.full((), math.nan, dtype=like.dtype, device=self.device).expand(like.shape)

    def _read(self, slot: Slot) -> torch.Tensor:
        values = torch.empty(slot.weight.shape, dtype=slot.tensor.dtype, device=self.device)
        for slab, place in _slabs(slot, values):
            place.copy_(slab)
        return values


def _slabs(slot: Slot, tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each slab of the stored weight, and its place in `tensor`. No whole copy is made."""
    first = 0
    for slab in decoded(slot.weight, tensor.dtype, tensor.device):
        yield slab.flatten().to(tensor.device), tensor.view(-1)[first : first + slab.numel()]
        first += slab.numel()


def _build(checkpoint: Model, trust: bool, dtype: torch.dtype) -> Any:
    name, fields = checkpoint.source.name, checkpoint.config or {}
    if "model_type" not in fields:
        raise CheckpointError(f"{name} has no config.json with a model_type, so it cannot be run")
    if fields["model_type"] not in transformers.CONFIG_MAPPING and not trust:
        advice = (
            "--trust-remote-code lets the model's own code run"
            if "auto_map" in fields
            else "a newer release may have it"
        )
        raise CheckpointError(
            f"transformers has no model of the type {fields['model_type']!r}; {advice}"
        )
    config, _ = read_config(checkpoint, trust, {})
    named, *_ = config.architectures or [""]
    is_known = hasattr(transformers, named) and not (trust and "auto_map" in fields)
    kind, config = class_of(config, None if is_known else transformers.AutoModelForCausalLM, trust)
    from accelerate import init_empty_weights  # loading a packed model does without it

    with init_empty_weights(include_buffers=False):
        # A loop over the experts is made of plain products, which a tap can see.
        model = kind._from_config(config, dtype=dtype, experts_implementation="eager").eval()
    if config.is_encoder_decoder or not model.can_generate():
        raise CheckpointError(f"{name} is a {kind.__name__}, and no causal language model")
    return model


def _head(model: Any, name: str) -> Any:
    named = (module for path, module in model.named_modules() if leaf_of(path) == "lm_head")
    head = model.get_output_embeddings() or next(named, None)
    if not hasattr(head, "weight"):
        raise CheckpointError(f"{name} cannot be run layer by layer: it has no output head")
    return head


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of the outermost lists of modules."""
    lists = torch.nn.ModuleList, torch.nn.ModuleDict
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, lists):
            yield child
        else:
            yield from _layers(child)


def _within(name: str, modules: set[str]) -> bool:
    while name and name not in modules:
        name = module_of(name)
    return bool(name)
