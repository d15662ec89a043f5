"""Which variants of each kernel the audit compiles, and what it asks of them."""

import dataclasses
import importlib
import pkgutil
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats import Format
from ..runtime import launch
from ..runtime.launch import REGISTER_FILE, SHARED_KIB, Resources, Variant, is_jit_function
from . import probes
from .store import Store

#: Left out of the pairs: the tile, which counts as a whole, and what follows from other options.
_NOT_PAIRED = (
    *(f"TILE.{name}" for name in ("rows", "columns", "tokens", "tiles", "elements", "warps")),
    *("TILE.run", "TILE.vector", "TILE.depth", "TILE.stages", "TILE.registers"),
    *("CAP", "FORMAT", "scale rule"),
)


class Finding(NamedTuple):
    variant: Variant
    arch: int
    #: `None` if the variant does not compile.
    resources: Resources | None
    faults: list[str]


def check(variant: Variant, arch: int, store: Store | None = None) -> Finding:
    """Compiles the variant unless it was measured before. The limits are applied anew."""
    if store is None:
        with Store.open() as store:
            return check(variant, arch, store)
    try:
        counts, hazards = store.recall(_measure, variant, arch)
    except Exception as error:  # Triton and ptxas have no common type for their failures
        return Finding(variant, arch, None, [launch.root_cause(error)])
    used = Resources(*counts)
    return Finding(variant, arch, used, faults(used, arch) + hazards)


def _measure(variant: Variant, arch: int) -> tuple[Resources, list[str]]:
    compiled, used = launch.compile_variant(variant, arch)
    return used, races(variant, compiled.asm["ttgir"])


def races(variant: Variant, ir: str) -> list[str]:
    """What a dependent launch does before it has waited for the previous kernel, and must not."""
    if not variant.overlap:
        return []
    before, wait, _ = ir.partition("griddepcontrol.wait")
    if not wait:
        return ["never waits for the previous kernel"]
    deeds = {"launch_dependents": "lets the next kernel start", r"tt\.(store|atomic)": "writes"}
    # A list's table is the one thing that no kernel writes.
    if options(variant).get("table_ptr") != "*i64":
        deeds[r"tt\.load|ld\.global"] = "reads"
    return [f"{deed} before its wait" for op, deed in deeds.items() if re.search(op, before)]


def faults(used: Resources, arch: int) -> list[str]:
    found = []
    if used.stack_bytes:
        found.append(f"spills {used.stack_bytes} bytes")
    if used.threads * used.registers > REGISTER_FILE:
        found.append(f"{used.threads} threads of {used.registers} registers exceed {REGISTER_FILE}")
    if used.shared_bytes > SHARED_KIB[arch] * 1024:
        found.append(f"{used.shared_bytes} bytes of shared memory exceed {SHARED_KIB[arch]} KiB")
    return found


def kernels() -> set[Any]:
    """The package's Triton functions that no other one calls."""
    package = importlib.import_module("..", __package__)
    modules = (
        importlib.import_module(module.name)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    )
    functions = {value for m in modules for value in vars(m).values() if is_jit_function(value)}
    called = {name for function in functions for name in function.fn.__code__.co_names}
    return {function for function in functions if function.fn.__name__ not in called}


def reachable(arch: int) -> dict[Any, list[Variant]]:
    """Each kernel's variants."""
    found = defaultdict(list)
    for variant in dict.fromkeys(probe.variant() for probe in probes.launches(arch)):
        found[variant.function].append(variant)
    if missing := sorted(function.fn.__name__ for function in kernels() - found.keys()):
        raise RuntimeError(f"no probe in {probes.__name__} launches {', '.join(missing)}")
    return found


def select(arch: int, every_tile: bool) -> list[Variant]:
    """For each kernel: its options pairwise, and its largest tile under the worst of them.

    With `every_tile`, that is done for each tile on its own.
    """
    chosen = []
    for variants in reachable(arch).values():
        by_tile = defaultdict(list)
        for variant in variants:
            by_tile[tile_of(variant) if every_tile else None].append(variant)
        for group in by_tile.values():
            chosen += cover(group, first=max(group, key=_burden))
    return chosen


def tile_of(variant: Variant) -> tuple[int, int, int]:
    """The two sides of what a program works on, and its warps."""
    rows, columns = variant.constant("TILE").size
    return rows, columns, variant.warps


def _burden(variant: Variant) -> tuple[int, ...]:
    """Grows with the tile, with the tensors, and as accesses get narrow or masked."""
    rows, columns, warps = tile_of(variant)
    hints = [detail for kind, detail in variant.parameters if kind != "constexpr"]
    masked = not getattr(variant.constant("TILE"), "whole", False)
    return rows * columns // warps, rows * columns, len(hints), masked, -sum(hints)


def options(variant: Variant) -> dict[str, Hashable]:
    """Each parameter's type and hint, or a constant's value, field by field."""
    found: dict[str, Hashable] = {}
    for name, (kind, detail) in zip(variant.function.arg_names, variant.parameters, strict=True):
        if kind != "constexpr":
            found[name], found[f"{name} multiple of"] = kind, detail
        elif isinstance(detail, Format):
            found[name], found["scale rule"] = detail.name, detail.scale_rule
            found["element"], found["block length"] = detail.element.name, detail.block_length
            found["block lines"] = min(2, detail.block_lines)
            found["searches scales"] = detail.compares_scales
        elif dataclasses.is_dataclass(detail):
            found |= {f"{name}.{field}": value for field, value in vars(detail).items()}
        else:
            found[name] = detail
    return found


def cover(variants: Sequence[Variant], first: Variant) -> list[Variant]:
    """A few of `variants` that have, between them, every tile, every scale rule and every pair of
    option values. Rules differ in a few instructions for each block, so they are not paired."""
    table = [options(variant) for variant in variants]
    names = {name: None for values in table for name in values if name not in _NOT_PAIRED}
    columns = [_numbered([values.get(name) for values in table]) for name in names]
    columns = [column for column in columns if column.any()]
    # A feature, such as a pair of options, numbers each variant by its value of that feature.
    features = [_numbered([tile_of(variant) for variant in variants])]
    features.append(_numbered([values.get("scale rule") for values in table]))
    features += [a * (b.max() + 1) + b for a, b in combinations_with_replacement(columns, 2)]

    # Greedily, the variant with the most values that no chosen one has.
    chosen, covered = [variants.index(first)], set()
    gains = np.full(len(variants), len(features), np.int32)
    while True:
        for number, feature in enumerate(features):
            if (number, value := feature[chosen[-1]]) not in covered:
                covered.add((number, value))
                gains -= feature == value
        if not gains.any():
            return [variants[index] for index in chosen]
        chosen.append(int(gains.argmax()))


def _numbered(values: Sequence[Hashable]) -> NDArray[np.int32]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int32)
