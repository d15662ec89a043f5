"""A converted model's state as weights of a checkpoint, with the casts that its forward makes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ..checkpoint import CheckpointError
from ..checkpoint.conversion.target import decodes_as
from ..checkpoint.dialects.base import Activations
from ..checkpoint.files.container import DTYPE_NAMES, Spec
from ..checkpoint.held import CPU, held_packed, held_plain, held_tensor
from ..checkpoint.rows import take_rows
from ..checkpoint.storage import Storage
from ..checkpoint.weights import PackedWeight, Weight
from ..checks import is_dtensor
from ..formats import FORMATS, Format
from ..heap import release_free_memory
from ..names import leaf_of, unwrapped
from ..nn.blocks.classes import has_replaced_forward
from ..nn.blocks.experts import RecipeExperts
from ..nn.conv1d import TransposedLayer
from ..nn.layer import RecipeLayer
from ..nn.models.fusing import stacks
from ..nn.models.matrices import is_layer, survey
from ..nn.models.summaries import is_quantized
from ..nn.packed import Packed
from ..nn.recipes import Recipe
from ..nn.stacks import Stack
from ..ops import quantize
from ..tensor import QuantizedTensor
from ..torch_private import FSDP_MARK

#: Beside each format of weights, that of the inputs which a checkpoint can declare as dynamic.
_DYNAMIC_INPUTS = {
    "mxfp8": "mxfp8",
    "mxfp6": "mxfp8",
    "mxfp4": "mxfp4",
    "fp8": "fp8",
    "fp8_row": "fp8_row",
    "fp8_128x128": "fp8_1x128",
}


class Trained(NamedTuple):
    #: By the keys of the state dict.
    weights: dict[str, Weight]
    #: For each format that weights are stored in, those of their layers' inputs.
    inputs: dict[Format, set[Format | None]]


class _Cast(NamedTuple):
    """A parameter that forward quantizes."""

    names: list[str]
    module: Any
    parameter: torch.Tensor


def trained_weights(model: Module) -> Trained:
    """The casts are held on the CPU, and the other tensors stay where they are."""
    _check_modules(model)
    state = {unwrapped(key): value for key, value in model.state_dict().items()}
    weights = {name: _plain(name, value) for name, value in state.items()}
    casts = list(_casts(model, state))
    if not casts:
        raise CheckpointError(
            "no layer of the model quantizes its weight; train it after blockscale.nn.convert, or "
            "save it and run blockscale.checkpoint.convert"
        )
    inputs: dict[Format, set[Format | None]] = {}
    for cast in casts:
        recipe: Recipe = cast.module.recipe
        assert recipe.weight is not None
        inputs.setdefault(decodes_as(recipe.weight), set()).add(recipe.input)

    together = {layer: stack for stack in stacks(model) for layer in stack}
    cast_stack = functools.lru_cache(1)(_cast_stack)  # its layers come one after another
    for names, module, parameter in casts:
        if is_layer(module):
            stack = together.get(module, (module,))
            matrices = [_own_rows(names[0], module, stack, cast_stack(stack))]
            transposed = isinstance(module, TransposedLayer)
        else:  # each expert has scales of its own
            transposed = bool(getattr(module, "is_transposed", False))
            experts = parameter.mT if transposed else parameter
            matrices = [quantize(each, module.recipe.weight).to(CPU) for each in experts]
        format = decodes_as(module.recipe.weight)
        declared: Activations = "dynamic" if _can_declare(format, inputs[format]) else "none"
        for name in names:
            weights[name] = _packed(name, parameter.shape, matrices, transposed, declared)
        release_free_memory()
    return Trained(weights, inputs)


def _can_declare(format: Format, inputs: set[Format | None]) -> bool:
    """Whether these are the inputs that loaders quantize at run time beside such weights."""
    wanted = _DYNAMIC_INPUTS.get(format.name)
    return all(each is not None and decodes_as(each).name == wanted for each in inputs)


def _check_modules(model: Module) -> None:
    for path, module in model.named_modules():
        name = repr(unwrapped(path)) if path else "the model"
        if type(module).__module__.startswith("peft."):
            raise CheckpointError(
                f"{name} is wrapped by peft, and no quantized weight holds an adapter. Export the "
                "model that merge_and_unload returns, whose forward casts the merged weights"
            )
        if isinstance(module, Packed):
            raise CheckpointError(f"{name} is packed already; save_pretrained writes such a model")
        if isinstance(module, RecipeLayer) and has_replaced_forward(module):
            raise CheckpointError(f"{name} has a forward of its own, which may cast otherwise")
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        is_split = any(is_dtensor(t) or hasattr(t, "ds_id") for t in tensors)  # ZeRO's mark
        if is_split or getattr(module, FSDP_MARK, False) or any(t.is_meta for t in tensors):
            raise CheckpointError(
                f"{name} is sharded, offloaded or on the meta device. Load the full state dict "
                "into a model on one device, convert that as for training, and export it"
            )


def _plain(name: str, value: object) -> Weight:
    if not isinstance(value, torch.Tensor) or value.dtype not in DTYPE_NAMES:
        raise CheckpointError(f"the state dict's {name!r} is no tensor that safetensors can hold")
    return held_plain(name, value.shape, value.dtype, lambda: value)


def _casts(model: Module, state: dict[str, torch.Tensor]) -> Iterator[_Cast]:
    for matrix in filter(is_quantized, survey(model)):
        module: Any = matrix.module
        assert isinstance(module, RecipeLayer | RecipeExperts)
        if module.recipe.weight is None:
            continue
        names = [*map(unwrapped, matrix.names)]
        if is_layer(module):
            names = [f"{name}.weight".lstrip(".") for name in names]
        if decodes_as(format := module.recipe.weight).name not in FORMATS:
            raise CheckpointError(
                f"{names[0]!r} is {format.name}, which no dialect has; give those layers another "
                "recipe, or leave them out with skip="
            )
        if missing := [name for name in names if name not in state]:
            raise CheckpointError(
                f"the state dict has no {missing[0]!r}; remove any parametrization or pruning of "
                f"that {leaf_of(missing[0])}"
            )
        yield _Cast(names, module, state[names[0]])


def _cast_stack(layers: Sequence[Module]) -> Weight:
    q = Stack.of(layers).quantized().to(CPU)
    return held_packed("stack", q.shape, q._encoding, lambda: q)


def _own_rows(name: str, layer: Module, layers: Sequence[Module], stack: Weight) -> QuantizedTensor:
    widths = [len(weight) for weight in Stack.of(layers).weights]
    rows = torch.arange(sum(widths), device=CPU).split(widths)[layers.index(layer)]
    own = take_rows(name, [stack], rows)
    if own is None:
        raise CheckpointError(
            f"{name!r} shares a GEMM with layers of {widths} rows, so its blocks of "
            f"{stack.format_name} start within another layer, which no checkpoint can express; "
            "train after convert(model, recipe, fuse=False)"
        )
    (q,) = own.slabs(CPU, whole=True)
    assert isinstance(q, QuantizedTensor)
    return q


def _packed(
    name: str,
    shape: Sequence[int],
    matrices: Sequence[QuantizedTensor],
    transposed: bool,
    inputs: Activations,
) -> Weight:
    """From the rowwise cast of each `[out, in]` matrix of a parameter."""
    format = decodes_as(matrices[0].format)
    parts: dict[Any, Any] = {}
    for part in matrices[0]._parts():
        buffer = torch.stack([q._parts()[part] for q in matrices])
        spec = Spec(DTYPE_NAMES[buffer.dtype], tuple(buffer.shape))
        parts[part] = held_tensor(f"{name}.{part}", spec, buffer.detach)
    global_scale = "{}_global_scale" if format.has_tensor_scale else None
    dtypes = (parts["scales"].dtype,)
    storage = Storage(
        format.name, "", "{}", "{}_scale", dtypes, global_scale, transposed=transposed
    )
    return PackedWeight(name, tuple(shape), parts, storage, inputs)
