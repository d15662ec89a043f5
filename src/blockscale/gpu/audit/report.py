"""Runs the audit, and sums up its findings."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def audit(
    every_tile: bool, archs: Sequence[int], progress: Callable[[list[Any]], Iterable[Any]] = iter
) -> dict[str, Any]:
    """The report of `blockscale selftest --resources`. With no `archs`, it covers them all."""
    if importlib.util.find_spec("triton") is None:
        raise ValueError("--resources compiles the GPU kernels, so it needs Triton 3.6 or later")
    from ..runtime import releases

    releases.check()
    from ..runtime import launch
    from . import checks, instructions, store

    if unknown := set(archs) - set(launch.SHARED_KIB):
        raise ValueError(f"--arch must be one of {[*launch.SHARED_KIB]}, got {min(unknown)}")
    if launch.INTERPRETED:
        raise ValueError("--resources compiles the GPU kernels, so TRITON_INTERPRET must be unset")
    archs = sorted(set(archs) or launch.SHARED_KIB)
    # Threads suffice: the compiler's passes and ptxas run outside the GIL. One more than the cores
    # keeps those busy while another waits for it. Line info stays on: without it the code differs.
    with store.Store.open() as measured, ThreadPoolExecutor((os.cpu_count() or 1) + 1) as pool:
        try:
            futures = [
                pool.submit(checks.check, variant, arch, measured)
                for arch in archs
                for variant in checks.select(arch, every_tile)
            ]
            counts = {
                (name, arch): pool.submit(instructions.per_element, job, arch, measured)
                for name, job in instructions.CASTS.items()
                for arch in archs
            }
            findings = [future.result() for future in progress(futures)]
            per_element = [
                {"cast": name} | {f"sm_{a}": round(counts[name, a].result(), 1) for a in archs}
                for name in instructions.CASTS
            ]
        finally:
            pool.shutdown(cancel_futures=True)

    rows = defaultdict(list)
    failures = []
    for variant, arch, used, faults in findings:
        name, tile = variant.function.fn.__name__, checks.tile_of(variant)
        rows[name, arch, tile if every_tile else None].append(used)
        settings = ", ".join(f"{key}={value}" for key, value in checks.options(variant).items())
        failures += [{"check": f"{name} on sm_{arch} ({settings})", "error": f} for f in faults]
    return {
        "triton": releases.version(),
        "ptxas": {f"sm_{arch}": launch.ptxas_version(arch) for arch in archs},
        "kernels": [_summary(*key, rows[key]) for key in sorted(rows)],
        "instructions": per_element,
        "passed": sum(not finding.faults for finding in findings),
        "failures": failures,
    }


def _summary(name: str, arch: int, tile: tuple[int, ...] | None, used: list[Any]) -> dict[str, Any]:
    """The largest of each resource among a row's variants."""
    compiled = [resources for resources in used if resources is not None]
    return {
        "kernel": name,
        "arch": f"sm_{arch}",
        "tile": "{}x{}, {} warps".format(*tile) if tile else "all",
        "variants": len(used),
        "registers": max((r.registers for r in compiled), default=0),
        "program_registers": max((r.registers * r.threads for r in compiled), default=0),
        "shared_bytes": max((r.shared_bytes for r in compiled), default=0),
        "spill_bytes": max((r.stack_bytes for r in compiled), default=0),
    }
