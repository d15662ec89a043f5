"""What a loader is: the schemes that it reads, and what it needs of some architectures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..dialects.base import Activations, Json

Inputs = tuple[Activations, ...]
ANY: Inputs = ("none", "dynamic", "static")
CT = "compressed-tensors"


class Scheme(NamedTuple):
    """The kinds of declared inputs with which a loader reads a format. With none, it does not."""

    dense: Inputs = ()
    experts: Inputs = ()
    #: Whether some of a model's experts may be unquantized.
    mixes_experts: bool = True
    #: Whether a matrix may end in a partial block.
    partial_blocks: bool = True
    #: Whether the model's dtype must be bf16, unless it is decoded as it loads.
    only_bf16: bool = False
    #: Whether it takes a weight of this name and shape.
    fits: Callable[[str, tuple[int, ...]], bool] = lambda name, shape: True


class Unquantized(NamedTuple):
    """Layers that a loader reads only as they are."""

    #: A regular expression, which is searched for in the weight's name. An empty one fits all.
    pattern: str
    #: It completes "<loader> ...".
    reason: str
    #: The names of the modules that the loader splits it into.
    loaded_as: tuple[str, ...] = ()
    #: The formats in which this holds, if not in all.
    formats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Needs:
    """Of one architecture in one dialect. The defaults are the general rules."""

    unquantized: tuple[Unquantized, ...] = ()
    #: Whether it reads a layer for each expert, and unquantized experts in 3-D tensors.
    reads_split_experts: bool = True
    reads_stacked_experts: bool = True
    #: Whether it joins those layers into one module, to which `Scheme.experts` then applies.
    merges_experts: bool = False
    #: Of an expert's gate, up and down layers, if it insists on any.
    expert_layers: tuple[str, str, str] | None = None
    #: Whether it finds an unquantized layer among quantized ones by the name in the checkpoint.
    mixes_layers: bool = True
    #: Whether each layer may have its own format. If not, experts have one and the rest another.
    mixes_formats: bool = True
    #: Whether its attention has a place for the scales of an FP8 cache.
    reads_cache_scales: bool = True
    #: Layers under one parent that it concatenates, besides those of `vllm.FUSED`.
    fused: tuple[tuple[str, ...], ...] = ()
    #: For the quantization config.
    fields: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Loader:
    #: As its makers spell it.
    name: str
    #: By dialect and format. `None` stands for all of them, with any inputs.
    schemes: Mapping[tuple[str, str], Scheme] | None
    #: From the model types of a config and its parts, and the dialect, which is `None` in bf16.
    needs: Callable[[frozenset[str], str | None], Needs] = lambda types, dialect: Needs()
    #: Whether it joins the layers of `vllm.FUSED`, and so needs one format and one global scale.
    fuses: bool = False
    #: Whether it reads a checkpoint of several formats at all.
    mixes_formats: bool = True

    def scheme(self, dialect: str | None, format: str) -> Scheme:
        if self.schemes is None:
            return Scheme(ANY, ANY)
        return self.schemes.get((dialect or "", format), Scheme())
