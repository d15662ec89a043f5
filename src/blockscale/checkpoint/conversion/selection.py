"""Decides from the headers which weights are quantized, and gives the reason for each other one."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ...names import experts_of, leaf_of, matcher, module_of
from .. import roles
from ..files.container import CheckpointError
from ..fused_layers import fused_groups
from ..weights import Weight, swapped
from . import mixing
from .expert_forms import Split
from .loader_limits import Limits, Unread, has_partial_blocks
from .request import Misread, Reader, Request
from .target import Target, decodes_as, parse_target

_AS_FOUND, _EXCLUDED = "unquantized in the source", "excluded"


class Selection(NamedTuple):
    chosen: dict[str, roles.Kind]
    targets: dict[str, Target]
    reasons: dict[str, str]
    #: The weights that serving engines fuse, chosen or not.
    fused: list[list[str]]
    #: The modules into which loaders split some of the weights that are left.
    loaded_as: set[str]
    notes: list[str]


def select(split: Split, target: Target, request: Request, readers: Sequence[Reader]) -> Selection:
    model, weights = split.model, split.model.weights
    found = roles.classify(model.config, weights)
    types = roles.model_types(model.config)
    groups = _groups(found, request.fuse, readers)
    # Loaders make one module of a layer's experts, so those go together too.
    experts = collections.defaultdict(list)
    for name, role in found.items():
        if role.kind and (module := experts_of(name)):
            experts[module].append(name)
    together = [*groups, *experts.values()]

    matching = functools.partial(_matching, split, found)
    rules = mixing.parse_rules(request.formats, target, functools.partial(matching, "--set"))
    assigned = mixing.assign(rules, together)
    targets = dict.fromkeys(found, target) | {name: r.target for name, r in assigned.items()}
    if request.keeps_formats:
        targets |= _own_targets(weights, together, target)
    obstacles = {n: _obstacle(types, targets[n], weights[n], role) for n, role in found.items()}
    excluded = {name for pattern in request.exclude for name in matching("--exclude", pattern)}
    included = {name for rule in rules for name in rule.included(found)}
    for pattern in request.include:
        names = matching("--include", pattern)
        if all(obstacles[name] for name in names):
            raise CheckpointError(f"--include cannot take {min(names)!r}: {obstacles[min(names)]}")
        included.update(names)
    is_quantized = any(weight.format for weight in weights.values())

    def reason(name: str, weight: Weight) -> str | None:
        if name in excluded or obstacles[name]:
            is_choice = name in excluded and (found[name].kind or found[name].is_experts)
            return _EXCLUDED if is_choice else obstacles[name]
        if name in included or weight.format:
            return None
        if target.dialect.name == "modelopt" and has_partial_blocks(targets[name], weight):
            return found[name].reason or "partial blocks, which ModelOpt's own loader misreads"
        return found[name].reason or (_AS_FOUND if is_quantized else None)

    reasons = {name: reason(name, weights[name]) for name in found}
    limits = Limits(found, weights, targets, readers)
    unread = limits.unread()
    refused = {name: unread[name] for name in unread if not reasons[name]}
    for name, verdict in refused.items():
        if name in assigned and not verdict.is_by_design:
            raise Misread(f"{assigned[name].text} cannot take {name!r}: {verdict.reason}")
    reasons |= {name: verdict.reason for name, verdict in refused.items()}
    for name, role in found.items():
        if role.is_experts and reasons[name] and reasons[name] == obstacles[name] != role.tower:
            refused[name] = Unread(obstacles[name] or "")

    may_be_mixed = not any(reader.loader.fuses for reader in readers)
    for group in together:
        has_grown = _all_or_none(group, reasons, weights, targets[group[0]], may_be_mixed)
        if has_grown and (cause := next(filter(None, map(refused.get, group)), None)):
            refused |= dict.fromkeys(group, cause)

    chosen = {name: role.kind for name, role in found.items() if role.kind and not reasons[name]}
    left = {name: text for name, text in reasons.items() if text}
    notes = limits.account(refused, chosen) + mixing.account(rules, assigned, found, left)
    if not chosen:
        counts = collections.Counter(left.values()).most_common()
        why = "; ".join(f"{count} left alone ({text})" for text, count in counts)
        could_include = _AS_FOUND in left.values()
        has_conv1d = any(role.kind == "conv1d" for role in found.values())
        error = Misread if refused or has_conv1d else CheckpointError
        raise error(
            f"nothing to quantize in {model.source.name}: {why or 'it has no weight matrix'}",
            "--include takes what the source left unquantized" if could_include else "",
        )
    mixing.check_mix(chosen, targets, readers)
    for used in {targets[name].name: targets[name] for name in chosen}.values():
        limits.check_mixed_experts(left, refused, used)
    limits.check_mixed_layers(left)
    loaded_as = {
        module
        for rule in (rule for reader in readers for rule in reader.needs.unquantized)
        if rule.loaded_as and any(re.search(rule.pattern, name) for name in left)
        for module in rule.loaded_as
    }
    return Selection(chosen, targets, left, groups, loaded_as, notes)


def _own_targets(
    weights: Mapping[str, Weight], groups: Iterable[Sequence[str]], default: Target
) -> dict[str, Target]:
    """The format that each quantized weight has, or that of the first in its group."""
    formats = {name: decodes_as(w.format).name for name, w in weights.items() if w.format}
    for group in groups:
        if first := next(filter(None, map(formats.get, group)), None):
            formats |= dict.fromkeys(group, first)
    known = {f: parse_target(f, default.dialect.name, None) for f in set(formats.values())}
    return {name: t for name, f in formats.items() if isinstance(t := known[f], Target)}


def _matching(split: Split, matrices: Iterable[str], option: str, pattern: str) -> list[str]:
    for ignore_case in (False, True):
        test = _matcher(option, pattern, ignore_case)
        stacks = set(filter(test, {stack.name for stack in split.stacks.values()}))
        names = [
            name
            for name in matrices
            if test(name) or (name in split.stacks and split.stacks[name].name in stacks)
        ]
        if names:
            return names
    if option == "--exclude" and any(map(test, split.model.weights)):
        return []  # such as norms, which stay as they are
    if not test("lm_head.weight"):
        raise CheckpointError(f"{option} {pattern!r} matches no weight matrix")
    if option != "--exclude":
        raise CheckpointError(f"{option} cannot take 'lm_head': it is tied, or there is none")
    return []  # a tied head has no tensor


def _matcher(option: str, pattern: str, ignore_case: bool) -> Callable[[str], bool]:
    try:
        test = matcher(pattern, ignore_case)
    except ValueError as error:
        raise CheckpointError(f"{option}: {error}") from None
    return lambda weight: test(weight) or test(module_of(weight))


def _obstacle(
    types: frozenset[str], target: Target, weight: Weight, role: roles.Role
) -> str | None:
    """Why the weight cannot be quantized, even on request."""
    if role.kind is None:
        return role.reason
    dialect = target.dialect.name
    if dialect == "gpt-oss" and not (role.kind == "experts" and "gpt_oss" in types):
        return "gpt-oss stores only the experts of a gpt-oss model"
    if role.kind not in target.storages:
        if role.kind == "experts":
            return f"3-D experts that cannot be split, and that {dialect} cannot store whole"
        return f"a Conv1D, which {dialect} cannot block along the reduced axis"
    length = target.format.block_length
    if target.format.has_byte_scales and swapped(weight.shape, role.kind != "linear")[-1] % length:
        return f"the reduced axis is no multiple of {length}"
    return None


def _groups(
    names: Iterable[str], fuse: Sequence[Sequence[str]], readers: Sequence[Reader]
) -> list[list[str]]:
    groups = fused_groups(names, [*fuse, *(g for r in readers for g in r.needs.fused)])
    for leaves in fuse:
        if not any({leaf_of(module_of(n)) for n in g} >= set(leaves) for g in groups):
            raise CheckpointError(f"--fuse {','.join(leaves)} matches no layers under one parent")
    return groups


def _all_or_none(
    group: Sequence[str],
    reasons: dict[str, str | None],
    weights: Mapping[str, Weight],
    target: Target,
    may_be_mixed: bool,
) -> bool:
    """Makes `reasons` quantize all of a group or none. Returns whether more are now left alone."""
    left = [name for name in group if reasons[name]]
    taken = [name for name in group if not reasons[name]]
    if not left or not taken:
        return False
    if blockers := [name for name in left if reasons[name] != _AS_FOUND]:
        layer = leaf_of(module_of(blockers[0]))
        reasons |= dict.fromkeys(taken, f"fused with {layer}, which is left alone")
        return True
    # A change of dialect alone adds no error, so where it may, it leaves a group as it finds it.
    if not (may_be_mixed and all(target.has_buffers_of(weights[name].format) for name in taken)):
        reasons |= dict.fromkeys(left)
    return False
