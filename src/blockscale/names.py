"""What the dotted names of modules and tensors tell."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

HEAD, ROUTER, ADAPTER = "an output head", "a router", "an adapter"

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b\.?")
#: Where peft keeps the layer that it replaced, and copies of it.
_WITHIN_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$")
_HEAD = re.compile(
    r"(^|\.)(lm_head|classifier)(\.|$)"
    r"|(^|\.)(\w\w+_head|shared_head\.head|embed_out|qa_outputs|to_logits|unembed)$"
)
#: Within a numbered layer, an attention or an MLP, these are ordinary projections.
_LAST_LAYER = re.compile(
    r"(?!.*((^|\.)\d+\.|att(entio)?n|mlp|ffn|feed_?forward))"
    r"(.*\.)?(output|head|score|proj_out|output_projection|output_layer|vocab_projector)$"
)
_ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate)(\.|$)")
_ADAPTER = re.compile(r"(^|\.)(lora_|(\w+_)?adapters?(_\w+)?(\.|$))")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_EXPERT = re.compile(r"(.*\.experts)\.(?:(\d+)\.)?(.+)")
_EXPERT_NUMBER = re.compile(r"\.experts\.\d+\.")


def module_of(name: str) -> str:
    """The module that holds this tensor or submodule."""
    return name.rpartition(".")[0]


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


def is_numbered(name: str) -> bool:
    """Whether the name is in one of a model's numbered layers."""
    return any(part.isdecimal() for part in name.split("."))


def without_numbers(name: str) -> str:
    """With `*` for the number of each layer and expert."""
    return _NUMBER.sub("*", name)


def is_expert(name: str) -> bool:
    """Whether the name is among a layer's routed experts."""
    return ".experts." in name


def split_expert_name(name: str) -> tuple[str, int | None, str]:
    """The module of a layer's experts, the expert's number if there is one, and the rest.

    Outside experts both texts are empty.
    """
    found = _EXPERT.fullmatch(name)
    return (found[1], int(found[2]) if found[2] else None, found[3]) if found else ("", None, "")


def experts_of(weight: str) -> str | None:
    """The module of a layer's experts, for a weight of one of them or a 3-D weight of all."""
    module, number, rest = split_expert_name(weight)
    return module if module and (number is not None or "." not in rest) else None


def as_first_expert(name: str) -> str:
    """What holds for one expert holds for all, of which a large model has 100,000s."""
    return _EXPERT_NUMBER.sub(".experts.0.", name)


def as_strings(option: str, value: str | Iterable[str], expected: str = "strings") -> list[str]:
    """The value of an option that takes one string or several."""
    texts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{option} takes {expected}, got {type(text).__name__}")
    return texts


def matcher(pattern: str, ignore_case: bool = False) -> Callable[[str], bool]:
    """A test of names. `pattern` is a shell wildcard for one or more whole parts of a name.

    After `re:` comes a regular expression that matches from the start, as in compressed-tensors.
    """
    flags = re.IGNORECASE if ignore_case else 0
    if not pattern.startswith("re:"):
        wildcard = re.compile(fnmatch.translate(f"*.{pattern}.*"), flags)
        return lambda name: wildcard.match(f".{name}.") is not None
    try:
        expression = re.compile(pattern.removeprefix("re:"), flags)
    except re.error as error:
        raise ValueError(f"{pattern!r} is no regular expression: {error}") from None
    return lambda name: expression.match(name) is not None


def unwrapped(name: str) -> str:
    """Without the parts that `torch.compile`, activation checkpointing and FSDP add."""
    return _WRAPPERS.sub("", name).rstrip(".")


def sensitive_role(name: str, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """`HEAD`, `ROUTER` or `ADAPTER` for a layer that is quantized only on request.

    Their errors reach the logits, the choice of experts or a small update undamped. `shapes` has
    the weight's shape for each layer of the model, by name.
    """
    plain = _WITHIN_PEFT.sub("", unwrapped(name))
    if _ADAPTER.search(plain):
        return ADAPTER
    if _ROUTER.search(plain) and not _is_gate_of_mlp(name, shapes):
        return ROUTER
    return HEAD if _HEAD.search(plain) or _LAST_LAYER.match(plain) else None


def _is_gate_of_mlp(name: str, shapes: Mapping[str, Sequence[int]]) -> bool:
    up = re.sub(r"(?<![^.])gate(?![^.])", "up", name)
    return up != name and up in shapes and shapes[up] == shapes.get(name)
