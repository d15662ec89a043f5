"""What a conversion is asked to write: a float dtype, or a format in a dialect."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ...formats import NAMED, VARIANTS, Format, get_format
from ..dialects import WRITTEN
from ..dialects.base import Dialect
from ..files.container import CheckpointError
from ..roles import Kind
from ..storage import Storage

_FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SYNONYMS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}
#: Where another rule than the format's default gives weights less error. The perplexity of
#: SmolLM2-135M is 18.50 against 19.40 in mxfp4, and 13.24 against 13.25 in mxfp6. A search
#: gains MX formats nothing more, unless it is calibrated.
_RULES_FOR_WEIGHTS = {"mxfp4": "even", "mxfp6": "even", "nvfp4": "search"}


def spelled_as(text: str, names: Iterable[str]) -> str:
    """The name that `text` is, in any letter case and with `-` or `_`, or else `text` itself."""

    def plain(name: str) -> str:
        return re.sub(r"[-_\s]", "", name.lower())

    return next((name for name in names if plain(name) == plain(text)), text)


@functools.cache
def decodes_as(format: Format) -> Format:
    """The plainest format with the same buffers: a one-byte scale is stored for each row."""
    for other in NAMED.values():
        same = (other.element, other.scale_dtype) == (format.element, format.scale_dtype)
        same &= other.has_line_scales == format.has_line_scales
        if same and other.block_length == format.block_length and format.has_byte_scales:
            return other
    return format.with_default_rule


@dataclass(frozen=True)
class Target:
    format: Format
    dialect: Dialect
    #: Whether the user named the scale rule.
    strict: bool

    @functools.cached_property
    def name(self) -> str:
        return f"{self.dialect.name} {decodes_as(self.format).name}"

    @property
    def searched(self) -> Format:
        """With calibration, a search gains MX formats too."""
        is_mx = self.format.scale_type == "e8m0" and self.format.block_lines == 1
        return (
            self.format.replace(scale_rule="search") if is_mx and not self.strict else self.format
        )

    def has_buffers_of(self, format: Format | None) -> bool:
        return format is not None and decodes_as(format) == decodes_as(self.format)

    @functools.cached_property
    def storages(self) -> dict[Kind, Storage]:
        """How the dialect stores each kind of layer that it can hold."""
        found: dict[Kind, Storage] = {}
        for storage in _storages(self.dialect, self.format):
            if storage.transposed and storage.holds("experts.down_proj"):
                found.setdefault("experts", storage)
            elif not storage.transposed and storage.holds("layer.weight"):
                found.setdefault("linear", storage)
        if self.dialect.name == "modelopt":  # no other's loaders know that it was transposed
            found["conv1d"] = found["linear"]
        return found


def _storages(dialect: Dialect, format: Format) -> list[Storage]:
    return [storage for storage in dialect.storages if storage.format == decodes_as(format)]


def parse_target(
    to: Format | torch.dtype | str, dialect: str | None, scale_rule: str | None
) -> Target | torch.dtype:
    if isinstance(to, str):
        name, colon, rule = to.removeprefix("torch.").partition(":")
        to = spelled_as(name, NAMED) + colon + rule.strip().lower()
        to = spelled_as(to, [*_FLOATS, *_SYNONYMS])
        to = _SYNONYMS.get(to, to)
    scale_rule = scale_rule and spelled_as(scale_rule, {f.scale_rule for f in VARIANTS.values()})
    if to in _FLOATS or to in _FLOATS.values():
        if dialect or scale_rule:
            raise CheckpointError(f"{to} is unquantized, so it takes no dialect and no scale rule")
        return to if isinstance(to, torch.dtype) else _FLOATS[str(to)]
    try:
        format = get_format(to)  # type: ignore[arg-type]
    except ValueError as error:
        raise CheckpointError(f"{error}; bf16, fp16 and fp32 decode") from None
    strict = isinstance(to, Format) or ":" in str(to)
    if scale_rule is not None:
        if strict and scale_rule != format.scale_rule:
            raise CheckpointError(f"{to} and --scale-rule {scale_rule} name different rules")
        try:
            format, strict = format.replace(scale_rule=scale_rule), True
        except ValueError:
            alike = (f for f in VARIANTS.values() if decodes_as(f) == decodes_as(format))
            rules = ", ".join(f.scale_rule for f in alike if f.block == format.block)
            raise CheckpointError(
                f"{to} has no scale rule {scale_rule!r}; it has {rules}"
            ) from None
    elif not strict and format.name in _RULES_FOR_WEIGHTS:
        format = format.replace(scale_rule=_RULES_FOR_WEIGHTS[format.name])

    chosen = parse_dialect(dialect)
    check_stored(chosen, format)
    return Target(format, chosen, strict)


def parse_dialect(name: str | None) -> Dialect:
    dialect = WRITTEN.get(spelled_as(name or "compressed-tensors", WRITTEN))
    if dialect is None:
        raise CheckpointError(f"the dialect must be one of {', '.join(WRITTEN)}, got {name!r}")
    return dialect


def check_stored(dialect: Dialect, format: Format) -> None:
    if not _storages(dialect, format):
        others = [name for name, other in WRITTEN.items() if _storages(other, format)]
        stored = ", ".join(dict.fromkeys(storage.format_name for storage in dialect.storages))
        raise CheckpointError(
            f"{dialect.name} has {stored}, and not {format.name}",
            f"--dialect {others[0]} has it" if others else "blockscale.checkpoint.save stores it",
        )


def with_default_dialect(target: Target, types: frozenset[str]) -> Target:
    """gpt-oss is written in its publisher's dialect, if that has the format."""
    dialect = WRITTEN["gpt-oss"]
    if "gpt_oss" in types and _storages(dialect, target.format):
        return Target(target.format, dialect, target.strict)
    return target
