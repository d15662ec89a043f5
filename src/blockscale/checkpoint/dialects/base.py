"""What a dialect is: its storages, and a reader and a writer of its config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from ...names import is_expert
from ..files.container import StoredTensor
from ..storage import Storage

Json = dict[str, Any]
Tensors = Mapping[str, StoredTensor]
#: How a layer's input is quantized: not at all, by scales found at run time, or by a stored one.
Activations = Literal["none", "dynamic", "static"]
#: By the name of its first part, vLLM's name for a fused layer.
_FUSED_AS = {
    ".q_proj": ".qkv_proj",
    ".qkv": ".qkv_proj",
    ".self.query": ".output.qkv_proj",
    ".gate_proj": ".gate_up_proj",
}


class Claim(NamedTuple):
    """What a config says of a weight."""

    storages: Sequence[Storage]
    activations: Activations = "none"


class Ranks(Protocol):
    """Layers that are stored as one weight, one tensor-parallel rank after another."""

    count: int

    def holds(self, weight: str) -> bool: ...

    def rows(self, weight: str, total: int) -> dict[str, int]: ...


class Declaration(NamedTuple):
    #: For a weight's name, all that it may be. Nothing means that it is unquantized.
    claims: Callable[[str], Sequence[Claim]]
    #: Whether the KV cache is FP8, with one scale for a layer's keys and one for its values.
    #: `None` if the config does not say, and such scales do.
    fp8_cache: bool | None = False
    #: Gives the tensors the names and shapes that the claims describe.
    regroup: Callable[[Tensors], Tensors] | None = None
    ranks: Ranks | None = None


class Context(NamedTuple):
    """What a reader may need besides the quantization config."""

    #: Of all the files' headers.
    metadata: dict[str, str]
    #: The model's config. Those of its text model take precedence over the other fields.
    config: Json

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))


class Group(NamedTuple):
    """The modules that a new checkpoint has in one format."""

    storage: Storage
    activations: Activations
    modules: list[str]
    has_head: bool


class Outcome(NamedTuple):
    """What a new config must declare."""

    #: There is one, unless the dialect `mixes_formats`.
    groups: list[Group]
    fp8_cache: bool
    #: The modules with a matrix that stays unquantized, and those with a quantized one.
    ignored: list[str]
    quantized: list[str]
    #: The ignored ones that cannot be Linears, as their weight has more than two dimensions.
    convolutions: set[str]
    #: The last parts of the names of the modules into which loaders split ignored ones.
    loaded_as: list[str]

    def with_fused_names(self, modules: list[str]) -> list[str]:
        """`modules`, and the layers that vLLM makes of those. Some models ask only for these."""
        fused = {
            module.removesuffix(part) + name
            for module in modules
            for part, name in _FUSED_AS.items()
            if module.endswith(part) and not is_expert(module)
        }
        return modules + sorted(fused.difference(self.ignored, self.quantized))


@dataclass(frozen=True)
class Dialect:
    name: str
    #: The config's `quant_method`.
    method: str
    storages: tuple[Storage, ...]
    #: From the quantization config. May raise `Unsupported`.
    read: Callable[[Json, Context], Declaration]
    #: The quantization config, and further files by name. `None` if the dialect is only read.
    write: Callable[[Outcome], tuple[Json, dict[str, Json]]] | None = None
    #: What follows the attention module's name in that of a KV-cache scale; `{}` is k or v.
    cache_scale: str | None = None
    #: What is read and never written, or read under more spellings than `storages` have.
    also_read: tuple[Storage, ...] = ()
    #: Other values of `quant_method`.
    aliases: tuple[str, ...] = ()
    #: Whether `write` declares several formats.
    mixes_formats: bool = False


class Unsupported(Exception):
    """A config asks for something that cannot be decoded. The message says what."""
