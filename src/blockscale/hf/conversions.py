"""Follows transformers' renamings, splits and joins, from a checkpoint to a model and back."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from ..checkpoint import CheckpointError
from ..checkpoint.experts import ExpertLayer, ExpertStack, one_matrix
from ..checkpoint.files.source import natural_order
from ..checkpoint.held import CPU, Derived, held_plain, values_of
from ..checkpoint.rows import has_packed_rows, take_rows
from ..checkpoint.weights import PackedWeight, Weight, swapped
from ..nn.models.slots import spelling


class _Group(NamedTuple):
    """The weights that one run of a converter takes, each with the pattern that it matched."""

    #: Of its first result.
    name: str
    converter: Any
    weights: list[Weight]
    patterns: list[str]

    def run(self, model: Any, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)  # which collects its inputs in itself
        for weight, pattern, tensor in zip(self.weights, self.patterns, tensors, strict=True):
            converter.add_tensor(self.name, weight.name, pattern, tensor)
        results = converter.convert(self.name, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}


def to_model(model: Any, weights: Mapping[str, Weight], rules: Sequence[Any]) -> dict[str, Derived]:
    """By the names of the model. Each of `rules` then tells whether it `was_used`."""
    state = model.state_dict()
    found: dict[str, Derived] = {}
    groups: dict[str, _Group] = {}
    for name, weight in weights.items():
        renamed = _renamed(name, rules)
        converted, converter, pattern = _converted(renamed, rules)
        target = spelling(model, converted, state)
        if target and converter:
            _add(groups, target, converter, weight, pattern)
        else:  # a checkpoint may have the model's own names too
            found[target or spelling(model, name, state) or renamed] = Derived(weight, [weight])
    return found | dict(_results(model, list(groups.values()), lambda g: state[g.name].dtype))


def to_checkpoint(
    model: Any, weights: Mapping[str, Weight], rules: Sequence[Any] | None
) -> dict[str, Weight]:
    """The inverse of `to_model`, by the rules that it used, or else by the model's usual ones."""
    if rules is None:  # it was built from a config, or loaded as a part of another model
        usual = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in usual if not isinstance(rule, PrefixChange)]
    rules = [rule.reverse_transform() for rule in reversed(rules)]
    found: dict[str, Weight] = {}
    groups: dict[str, _Group] = {}
    for name in sorted(weights, key=natural_order):
        target, converter, pattern = _converted(name, rules)
        if converter:
            _add(groups, target, converter, weights[name], pattern)
        else:
            found[name] = weights[name]
    others = []
    for group in groups.values():
        if layers := _expert_layers(model, group):
            found |= layers
        else:
            others.append(group)
    results = _results(model, others, lambda g: model.dtype)
    found |= {name: derived.weight for name, derived in results}
    renamed = (dataclasses.replace(w, name=_renamed(name, rules)) for name, w in found.items())
    return {weight.name: weight for weight in renamed}


def _renamed(name: str, rules: Sequence[Any]) -> str:
    for rule in rules:
        if not isinstance(rule, WeightConverter):
            name = rule.rename_source_key(name)[0]
    return name


def _converted(name: str, rules: Sequence[Any]) -> tuple[str, Any, str]:
    """The name after the first converter that takes it, that converter, and its pattern."""
    for rule in rules:
        if isinstance(rule, WeightConverter):
            target, pattern = rule.rename_source_key(name)
            if pattern is not None:
                return target, rule, pattern
    return name, None, ""


def _add(groups: dict[str, _Group], name: str, rule: Any, weight: Weight, pattern: str) -> None:
    group = groups.setdefault(name, _Group(name, rule, [], []))
    group.weights.append(weight)
    group.patterns.append(pattern)


def _results(
    model: Any, groups: Sequence[_Group], decoded_as: Callable[[_Group], torch.dtype]
) -> Iterator[tuple[str, Derived]]:
    """A result stays packed if it consists of whole rows. Any other is computed when it is read."""

    def dtype_of(group: _Group) -> torch.dtype:
        dtypes = {weight.dtype or decoded_as(group) for weight in group.weights}
        return functools.reduce(torch.promote_types, dtypes)

    @functools.lru_cache(1)  # a group's results are read one after another
    def compute(index: int) -> dict[str, torch.Tensor]:
        group, dtype = groups[index], dtype_of(groups[index])
        results = group.run(model, [values_of(w, dtype).to(dtype) for w in group.weights])
        return {name: tensor.contiguous() for name, tensor in results.items()}

    def get(index: int, name: str) -> torch.Tensor:
        return compute(index)[name]

    for index, group in enumerate(groups):
        dtype = dtype_of(group)
        empty = [torch.empty(w.shape, dtype=dtype, device="meta") for w in group.weights]
        try:
            forms = group.run(model, empty)
        except (RuntimeError, ValueError, LookupError) as error:
            raise CheckpointError(
                f"transformers cannot make {group.name!r} of {group.weights[0].name!r} and the "
                f"weights beside it: {error}"
            ) from error
        rows = _rows(model, group) if all(form.dim() == 2 for form in forms.values()) else {}
        stacks = _stacks(model, group, forms) if all(f.dim() == 3 for f in forms.values()) else {}
        for name, form in forms.items():
            packed = (
                take_rows(name, group.weights, rows[name]) if name in rows else stacks.get(name)
            )
            plain = held_plain(name, form.shape, form.dtype, functools.partial(get, index, name))
            yield name, Derived(packed or plain, group.weights)


def _rows(model: Any, group: _Group) -> dict[str, torch.Tensor]:
    """For the results that are rows of the joined weights, which rows: a run on numbers tells."""
    weights, columns = group.weights, group.weights[0].shape[-1:]
    if not all(has_packed_rows(weight) and weight.shape[1:] == columns for weight in weights):
        return {}
    (width,), heights = columns, [weight.shape[0] for weight in weights]
    count = sum(heights) * width
    numbers = torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64, device=CPU)
    numbers = numbers.view(-1, width)
    found = {}
    for name, result in group.run(model, numbers.split(heights)).items():
        rows = (result[:, 0].long() // width).clamp(0, len(numbers) - 1)
        if torch.equal(result, numbers[rows]):
            found[name] = rows
    return found


def _expert_layers(model: Any, group: _Group) -> dict[str, Weight]:
    """The results of quantized 3-D experts, if each is a run of one's rows: numbers tell again."""
    stack, columns = group.weights[0], 3
    if len(group.weights) > 1 or len(stack.shape) != 3 or not isinstance(stack, PackedWeight):
        return {}
    count, outputs, inputs = swapped(stack.shape, stack.transposed)
    numbers = torch.arange(count * outputs * columns, device=CPU).view(count, outputs, columns)
    try:
        results = group.run(model, [numbers.mT if stack.transposed else numbers])
    except (RuntimeError, ValueError, LookupError):  # it needs the true columns
        return {}
    found: dict[str, Weight] = {}
    for name, result in results.items():
        index, first = divmod(int(result.flatten()[0]) // columns, outputs)
        if not torch.equal(result, numbers[index, first : first + len(result)]):
            return {}
        matrix, shape = one_matrix(stack, index), (len(result), inputs)
        found[name] = ExpertLayer(name, shape, matrix.parts, matrix, first, stack.transposed)
    return found


def _stacks(model: Any, group: _Group, forms: Mapping[str, torch.Tensor]) -> dict[str, Weight]:
    """The results that hold whole layers of experts, one after another: a run on numbers tells."""
    weights, shape = group.weights, group.weights[0].shape
    if not all(has_packed_rows(weight) and weight.shape == shape for weight in weights):
        return {}
    rows, columns = shape[0], 3  # all the columns of a large model's experts would take 60 GB
    numbers = torch.arange(len(weights) * rows * columns, device=CPU).view(-1, rows, columns)
    try:
        results = group.run(model, numbers.unbind())
    except (RuntimeError, ValueError, LookupError):  # it needs the true columns
        return {}
    found: dict[str, Weight] = {}
    for name, result in results.items():
        in_by_out = result.shape[-1] != columns
        count, outputs, inputs = swapped(result.shape, in_by_out)
        whole = swapped((count, outputs, shape[1]), in_by_out)
        if inputs != columns or outputs % rows or forms[name].shape != whole:
            continue
        layers = (result.mT if in_by_out else result).reshape(count, -1, rows, columns)
        indexes = (layers[..., 0, 0].long() // (rows * columns)).clamp(0, len(weights) - 1)
        if torch.equal(layers, numbers[indexes]):
            experts = [[weights[index] for index in expert] for expert in indexes.tolist()]
            found[name] = ExpertStack(name, whole, experts[0][0].parts, experts, in_by_out)
    return found
