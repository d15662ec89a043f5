"""The weights that a loader takes only unquantized, and whether the output can do without them."""

import collections
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...names import ROUTER, as_first_expert
from ..roles import MTP, Role
from ..weights import Weight
from .request import Misread, Reader
from .target import Target, decodes_as

#: Past this share of the weights to quantize, a format does not suit the model.
_MINOR_SHARE = 0.5


class Unread(NamedTuple):
    reason: str
    #: Whether that follows from how a loader builds this one layer, in any format.
    is_by_design: bool = False


def has_partial_blocks(target: Target, weight: Weight) -> bool:
    side = target.format.block_lines
    if target.format.has_byte_scales or side <= 1:
        return False
    return any(size > side and size % side for size in weight.shape[-2:])


def _unread_by(reader: Reader, weight: Weight, role: Role, target: Target) -> Unread | None:
    name, scheme, needs = reader.name, reader.scheme(target), reader.needs
    is_split = role.is_experts and role.kind != "experts"
    if is_split and not needs.reads_split_experts:
        return Unread(f"{name} reads this model's experts only as unquantized 3-D tensors")
    if role.is_experts and not scheme.experts and (needs.merges_experts or not is_split):
        return Unread(f"{name} cannot read experts in {target.name}")
    if role.reason == ROUTER and scheme.dense and name != "blockscale":
        return Unread(f"{name} reads routers only unquantized", True)
    for rule in needs.unquantized:
        holds = not rule.formats or decodes_as(target.format).name in rule.formats
        if holds and re.search(rule.pattern, weight.name):
            is_by_design = bool(rule.pattern) and not (role.is_experts or rule.formats)
            return Unread(f"{name} {rule.reason}", is_by_design)
    if not scheme.partial_blocks and has_partial_blocks(target, weight):
        return Unread(f"{name} misreads partial blocks")
    if not scheme.fits(weight.name, weight.shape):
        return Unread(f"{name} cannot take such shapes in {decodes_as(target.format).name}")
    return None


class Limits(NamedTuple):
    """What these readers allow of one model."""

    roles: Mapping[str, Role]
    weights: Mapping[str, Weight]
    #: Of each weight.
    targets: Mapping[str, Target]
    readers: Sequence[Reader]

    def unread(self) -> dict[str, Unread]:
        """The weights that a reader takes only unquantized, with the first such reader's reason."""
        verdicts, result = {}, {}
        for name, role in self.roles.items():
            weight, target = self.weights[name], self.targets[name]
            key = as_first_expert(name), weight.shape
            if key not in verdicts:
                by_reader = (_unread_by(r, weight, role, target) for r in self.readers)
                verdicts[key] = next(filter(None, by_reader), None)
            if verdict := verdicts[key]:
                result[name] = verdict
        return result

    def account(self, refused: Mapping[str, Unread], chosen: Iterable[str]) -> list[str]:
        """A note for each reason why weights stay unquantized. Raises if most of them do."""
        if not refused:
            return []

        def size(names: Iterable[str]) -> int:
            return sum(math.prod(self.weights[name].shape) for name in names)

        total, by_reason = size({*refused, *chosen}), collections.defaultdict(list)
        for name, verdict in refused.items():
            by_reason[verdict].append(name)
        shares = {verdict: size(names) / total for verdict, names in by_reason.items()}
        avoidable = {v: share for v, share in shares.items() if not v.is_by_design}
        loaders = tuple(reader.name for reader in self.readers if reader.name != "blockscale")
        if loaders and (share := sum(avoidable.values())) > _MINOR_SHARE:
            reason = max(avoidable, key=lambda verdict: avoidable[verdict]).reason
            if not reason.startswith(loaders):
                whom = " and ".join(loaders)
                raise Misread(f"{whom} would get {share:.0%} of the weights unquantized: {reason}")
            outcome = f", so {share:.0%} of the weights would stay unquantized"
            raise Misread(reason + outcome if share < 0.995 else reason)
        return [
            f"{len(names)} of the weights ({shares[verdict]:.0%} by size), such as {names[0]!r}, "
            f"stay unquantized: {verdict.reason}"
            for verdict, names in by_reason.items()
        ]

    def check_mixed_experts(
        self, left: Iterable[str], refused: Mapping[str, Unread], target: Target
    ) -> None:
        """Raises if some experts are `left` unquantized, and a reader would lose those."""
        merging = (reader for reader in self.readers if reader.needs.merges_experts)
        strict = [reader for reader in merging if not reader.scheme(target).mixes_experts]
        for name in left if strict else ():
            role = self.roles[name]
            could_be = role.kind == "linear" or role.kind in target.storages
            if role.is_experts and could_be and role.tower != MTP:
                if name in refused:
                    raise Misread(refused[name].reason)
                raise Misread(
                    f"{strict[0].name} loses unquantized experts, such as {name!r}, "
                    f"in a model of {target.name}"
                )

    def check_mixed_layers(self, left: Mapping[str, str]) -> None:
        """Raises if a reader would miss that one of the layers is `left` unquantized."""
        # Layers that a loader splits are declared under their new names too, and so are found.
        split = [rule for r in self.readers for rule in r.needs.unquantized if rule.loaded_as]
        for reader in (reader for reader in self.readers if not reader.needs.mixes_layers):
            for name, reason in left.items():
                is_ordinary = self.roles[name].kind == "linear" and not self.roles[name].reason
                if is_ordinary and not any(re.search(rule.pattern, name) for rule in split):
                    raise Misread(
                        f"{reader.name} renames this model's layers, and in "
                        f"{self.targets[name].name} would take {name!r} to be quantized ({reason})"
                    )
