"""A layer's experts in their two forms: 3-D tensors, and an ordinary layer for each expert."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from ..formats import Format
from ..names import leaf_of, module_of, split_expert_name
from ..tensor import QuantizedTensor
from .files.container import StoredTensor
from .storage import Part
from .weights import PartialWeight, SavedWeight, Scalar, Weight, swapped

#: The names of an expert's gate, up and down layers, unless a loader wants others.
LAYERS = "gate_proj", "up_proj", "down_proj"
#: Models whose 3-D experts are published as `[E, in, out]`.
IN_BY_OUT = {"gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text"}
_STACKS = "gate_up_proj", "up_proj", "down_proj"
_SLAB_ROWS = 256


@dataclass(frozen=True)
class ExpertLayer(PartialWeight):
    """Some outputs of one matrix of a 3-D weight, as the `[out, in]` weight of a Linear."""

    in_by_out: bool

    @property
    def movable(self) -> bool:
        if not (self.format and self.within.movable and self.within.transposed == self.in_by_out):
            return False
        return self.shape[0] % max(self.format.block_lines, 1) == 0

    def scalar(self, part: Part) -> Scalar | None:
        return self.within.scalar(part)

    def slabs(self, device: torch.device, whole: bool) -> Iterator[torch.Tensor | QuantizedTensor]:
        first, end = self.first_row, self.first_row + self.shape[0]
        if not self.movable:
            (values,) = self.within.values(device, self.in_by_out, whole=True)
            yield from values[first:end].split(self.shape[0] if whole else _SLAB_ROWS)
            return
        (q,) = self.within.slabs(device, whole=True)
        assert isinstance(q, QuantizedTensor)
        parts = q._parts() | {"data": q._raw_data[first:end]}
        if lines := q.format.block_lines:
            parts["scales"] = q._raw_scales[first // lines : end // lines]
        yield QuantizedTensor(q._encoding, tuple(parts.values()))


@dataclass(frozen=True)
class ExpertStack(Weight):
    """Linears' weights as one 3-D parameter. Each expert's are joined along their outputs."""

    experts: list[list[Weight]]
    in_by_out: bool

    def _layers(self) -> Iterator[Weight]:
        return (layer for expert in self.experts for layer in expert)

    @property
    def format(self) -> Format | None:
        return next((layer.format for layer in self._layers() if layer.format), None)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers())

    def slabs(self, device: torch.device, whole: bool) -> Iterator[torch.Tensor]:
        for expert in self.experts:
            matrix = torch.cat([slab for layer in expert for slab in layer.values(device)])
            yield matrix.T.contiguous() if self.in_by_out else matrix


def is_in_by_out(name: str, weights: Mapping[str, Weight]) -> bool | None:
    """The orientation of a 3-D weight of experts, or `None` if it has none that is known.

    It follows from the shapes: `gate_up_proj` has twice as many outputs as `down_proj` has inputs.
    """
    module, number, rest = split_expert_name(name)
    if number is not None or rest not in _STACKS or len(weights[name].shape) != 3:
        return None
    first, down = (weights.get(f"{module}.{leaf}") for leaf in ("gate_up_proj", "down_proj"))
    if first is None:  # experts without a gate, which no model stores transposed
        return False if down and f"{module}.up_proj" in weights else None
    if down is None or len(first.shape) != 3 or len(down.shape) != 3:
        return None
    for in_by_out in (False, True):
        hidden, inner = swapped(down.shape, in_by_out)[1:]
        if swapped(first.shape, in_by_out)[1:] == (2 * inner, hidden):
            return in_by_out
    return None


def split(name: str, weights: Mapping[str, Weight], layers: tuple[str, ...]) -> dict[str, Weight]:
    """A weight for each expert and layer, or nothing if this one cannot be split."""
    stack, in_by_out, module = weights[name], is_in_by_out(name, weights), module_of(name)
    # The models whose experts have biases also interleave gate and up.
    if in_by_out is None or f"{module}.down_proj_bias" in weights or isinstance(stack, SavedWeight):
        return {}
    gate, up, down = layers
    leaves = {"gate_up_proj": (gate, up), "up_proj": (up,), "down_proj": (down,)}[leaf_of(name)]
    count, outputs, inputs = swapped(stack.shape, in_by_out)
    rows = outputs // len(leaves)
    found: dict[str, Weight] = {}
    for index in range(count):
        matrix = one_matrix(stack, index)
        parts = matrix.parts
        for number, leaf in enumerate(leaves):
            key, first = f"{module}.{index}.{leaf}.weight", number * rows
            if stack.format or in_by_out:
                found[key] = ExpertLayer(key, (rows, inputs), parts, matrix, first, in_by_out)
            else:  # then it is a run of the file's bytes
                data = _one_of(parts["data"], number, len(leaves))._replace(shape=(rows, inputs))
                found[key] = Weight(key, data.shape, {"data": data})
    return found


def one_matrix(stack: Weight, index: int) -> Weight:
    """Of a 3-D weight that is no `SavedWeight`."""
    parts = {part: _one_of(stored, index, stack.shape[0]) for part, stored in stack.parts.items()}
    return dataclasses.replace(stack, shape=stack.shape[1:], parts=parts)


def _one_of(stored: StoredTensor, index: int, count: int) -> StoredTensor:
    """One of `count` equal runs along the first axis. A scalar belongs to all."""
    if stored.numel == 1:
        return stored
    shape = (stored.shape[0] // count, *stored.shape[1:])
    return stored._replace(shape=shape, offset=stored.offset + index * stored.spec.nbytes // count)


def stack(
    names: Iterable[str], weights: Mapping[str, Weight], in_by_out: bool
) -> Iterator[ExpertStack]:
    """The 3-D weights of those experts among `names` that are whole and alike."""
    modules: dict[str, dict[tuple[int, str], Weight]] = collections.defaultdict(dict)
    for name in names:
        module, number, rest = split_expert_name(name)
        layer, _, parameter = rest.partition(".")
        if number is not None and parameter == "weight":
            modules[module][number, layer] = weights[name]
    for module, layers in modules.items():
        indexes = range(len(layers) // 3)
        if layers.keys() != {(index, leaf) for index in indexes for leaf in LAYERS}:
            continue
        inner, hidden = layers[0, "up_proj"].shape
        shapes = dict(zip(LAYERS, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
        if any(weight.shape != shapes[leaf] for (_, leaf), weight in layers.items()):
            continue
        for leaf, leaves in ("gate_up_proj", LAYERS[:2]), ("down_proj", LAYERS[2:]):
            experts = [[layers[index, part] for part in leaves] for index in indexes]
            rows, columns = shapes[leaves[0]]
            shape = swapped((len(experts), rows * len(leaves), columns), in_by_out)
            yield ExpertStack(f"{module}.{leaf}", shape, experts[0][0].parts, experts, in_by_out)
