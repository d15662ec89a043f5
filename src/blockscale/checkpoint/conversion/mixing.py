"""Mixed precision: which weight takes which format, and whether the loaders read that mix."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ...formats import Format
from ...names import leaf_of, module_of
from ..files.container import CheckpointError, dtype_name
from ..roles import Kind, Role
from .request import Misread, Reader
from .target import Target, decodes_as, parse_target


class Rule(NamedTuple):
    """One `--set`."""

    #: As the command spells it.
    text: str
    target: Target
    #: The weights that its pattern matches.
    names: list[str]

    def included(self, roles: Mapping[str, Role]) -> list[str]:
        """A pattern takes in a head or a router only if it matches nothing else."""
        return [name for name in self.names if not roles[name].reason] or self.names


def parse_rules(
    formats: Iterable[tuple[str, Format | str]],
    default: Target,
    matching: Callable[[str], list[str]],
) -> list[Rule]:
    rules = []
    for pattern, format in formats:
        text = f"--set {pattern}={format.name if isinstance(format, Format) else format}"
        try:
            target = parse_target(format, None, None)
            if isinstance(target, Target):
                target = parse_target(format, default.dialect.name, None)
        except CheckpointError as error:
            raise CheckpointError(f"{text}: {str(error).partition('; bf16')[0]}") from None
        if not isinstance(target, Target):
            raise CheckpointError(
                f"{text}: {dtype_name(target)} is no quantized format; --exclude {pattern} leaves "
                "those layers as they are"
            )
        rules.append(Rule(text, target, matching(pattern)))
    return rules


def assign(rules: Sequence[Rule], groups: Iterable[Sequence[str]]) -> dict[str, Rule]:
    """The last rule that matches a weight, or any other of its group, holds for it."""
    last = {name: index for index, rule in enumerate(rules) for name in rule.names}
    for group in groups if rules else ():
        if indexes := [last[name] for name in group if name in last]:
            last |= dict.fromkeys(group, max(indexes))
    return {name: rules[index] for name, index in last.items()}


def account(
    rules: Sequence[Rule],
    assigned: Mapping[str, Rule],
    roles: Mapping[str, Role],
    left: Mapping[str, str],
) -> list[str]:
    """A note for each rule that reaches more than it names. Raises if one has no effect."""
    notes = []
    for rule in rules:
        named = rule.included(roles)
        taken = [name for name in named if name not in left]
        if not taken:
            raise CheckpointError(f"{rule.text} cannot take {named[0]!r}: {left[named[0]]}")
        if all(assigned[name].target.format != rule.target.format for name in taken):
            later = assigned[taken[0]]
            how = "" if taken[0] in later.names else ", as fused layers have one format"
            raise CheckpointError(f"{rule.text} has no effect: {later.text} overrides it{how}")
        asked = {n for r in rules if r.target.format == rule.target.format for n in r.names}
        more = [n for n, r in assigned.items() if r is rule and n not in asked and n not in left]
        if more:
            leaves = ", ".join(sorted({leaf_of(module_of(name)) for name in more}))
            notes.append(
                f"{rule.text} also takes {len(more)} weights ({leaves}), as fused layers and a "
                "layer's experts have one format"
            )
    return notes


def check_mix(
    chosen: Mapping[str, Kind], targets: Mapping[str, Target], readers: Sequence[Reader]
) -> None:
    """Raises unless the dialect can declare these weights' formats, and each reader follows."""

    def formats(names: Iterable[str]) -> list[str]:
        return sorted({decodes_as(targets[name].format).name for name in names})

    if len(used := formats(chosen)) == 1:
        return
    dialect = targets[next(iter(chosen))].dialect
    if not dialect.mixes_formats:
        raise Misread(f"{dialect.name} is written in one format, and not in {' and '.join(used)}")
    for reader in readers:
        if not (reader.loader.mixes_formats and reader.needs.mixes_layers):
            raise Misread(f"{reader.name} is not known to read this model in several formats")
        if reader.needs.mixes_formats:
            continue
        for part in ("layers", "experts"):
            used = formats(name for name, kind in chosen.items() if reader.part(name, kind) == part)
            if len(used) > 1:
                raise Misread(
                    f"{reader.name} decodes all of this model's {part} in one format, and those "
                    f"{part} would be in {' and '.join(used)}"
                )
