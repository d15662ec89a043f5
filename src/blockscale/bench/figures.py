"""Times the contenders of each case, and states the figures."""

import contextlib
import functools
import platform
from collections.abc import Callable, Hashable, Iterable
from importlib import metadata
from typing import Any

import torch

from ..ops.planning import backends
from . import casts, fused, lists_and_groups, maxima, multi_tensor, peers, swizzles, timing
from .cases import Case

#: Each operation's module, which has `contest` and `host_calls`.
FAMILIES: dict[str, Any] = {
    op: family for family in (casts, maxima, swizzles, multi_tensor) for op in family.OPERATIONS
}


def family_of(case: Case) -> Any:
    family = fused if case.function else FAMILIES[case.operation]
    return lists_and_groups if family is casts and case.count else family


def default_operations(is_fused: bool, is_list: bool, is_grouped: bool) -> tuple[str, ...]:
    """Every cast and decode that exists in that form."""
    if is_fused or is_list:
        return tuple(casts.CASTS)
    return lists_and_groups.GROUP_OPERATIONS if is_grouped else casts.OPERATIONS


def _check(case: Case) -> None:
    """Refuses a case that no operation matches, in the words of the command."""
    family, what = family_of(case), "--fuse" if case.function else f"--op {case.operation}"
    if family is lists_and_groups:
        exists = case.operation in (family.GROUP_OPERATIONS if case.grouped else casts.CASTS)
    else:
        exists = family.TAKES_GROUPS if case.grouped else family.TAKES_LISTS or not case.count
    if not exists:
        lack, option = ("has no groups", "groups") if case.grouped else ("takes no list", "count")
        raise ValueError(f"{what} {lack}, so --{option} cannot go with it")
    for name in case.options:
        if name not in family.OPTIONS:
            several = " of a list or of groups" if family is lists_and_groups else ""
            raise ValueError(f"{what}{several} takes no --{name.replace('_', '-')}")


def bench(
    cases: list[Case],
    device: torch.device,
    with_peer: bool,
    progress: Callable[[list[Case]], Iterable[Case]] = iter,
) -> dict[str, Any]:
    """The report of `blockscale bench`."""
    for case in cases:
        _check(case)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"bench times CPUs and CUDA GPUs, got --device {device}")
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        results = [
            describe(case) | kernel_figures(case, device, with_peer) | host_figures(case, device)
            for case in progress(cases)
        ]
    roof = "a kernel that only streams the same bytes" if device.type == "cuda" else "copy_"
    names = {peers.installed() if family_of(c).HAS_FORMAT else "torch" for c in cases}
    peer = " and ".join(sorted(filter(None, names))) or None if with_peer else None
    return describe_machine(device) | {"roof": roof, "peer": peer, "results": results}


def describe_machine(device: torch.device) -> dict[str, str]:
    backend = backends.choose(device)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        name = f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else str(device)
    engine = backend.name
    if engine != "reference":
        engine += " " + __import__(engine).__version__
    if backend.arch:
        engine += f", sm_{backend.arch}"
    return {"device": name, "backend": engine, "torch": metadata.version("torch")}


def describe(case: Case) -> dict[str, Any]:
    has_format = family_of(case).HAS_FORMAT
    return {
        "op": case.operation,
        "function": case.function,
        "format": case.format.name if has_format else None,
        "shape": list(case.shape),
        "count": case.count,
        "grouped": case.grouped,
        "dtype": str(case.dtype).removeprefix("torch."),
        "layout": case.scale_layout if has_format else None,
        "options": case.options,
    }


def kernel_figures(
    case: Case,
    device: torch.device,
    with_peer: bool,
    known_roofs: dict[Hashable, float] | None = None,
) -> dict[str, Any]:
    """Cases that share `known_roofs` time each roof only once, which is most of a long run."""
    contest = family_of(case).contest(case, device)
    contenders = {"ours": contest.ours}
    if contest.two_steps:
        contenders["two steps"] = contest.two_steps
    rival = peer_error = None
    try:
        if with_peer and (rival := contest.peer()):
            contenders["peer"] = rival.calls
    except Exception as error:  # another library's failure to compile is a result, not our crash
        peer_error = f"{type(error).__name__}: {error}".splitlines()[0]
    if known_roofs is None or contest.roof_key is None:
        known_roofs = {}
    roofs = {f"roof {index}": calls for index, calls in enumerate(contest.roofs)}
    if contest.roof_key in known_roofs:
        times = timing.kernel_times(contenders, device)
    else:
        times = timing.kernel_times(contenders | roofs, device)
        known_roofs[contest.roof_key] = min(times[name] for name in roofs)

    roof_us = known_roofs[contest.roof_key]
    speed, roof_speed = contest.nbytes / times["ours"] / 1e3, contest.roof_bytes / roof_us / 1e3
    return {
        "kernel_us": times["ours"],
        "gb_per_s": speed,
        "roof_us": roof_us,
        "roof_gb_per_s": roof_speed,
        "share_of_roof": speed / roof_speed,
        "two_steps_us": times.get("two steps"),
        "peer_us": times.get("peer"),
        "peer_same_bytes": rival.same_bytes if rival else None,
        "peer_error": peer_error,
    }


def host_figures(case: Case, device: torch.device) -> dict[str, float]:
    calls = family_of(case).host_calls(case, device)
    x = torch.ones((128, 128) if device.type == "cuda" else (1, 32), device=device)
    contenders = {
        "host_us": calls.with_out,
        "host_allocating_us": calls.allocating,
        "host_copy_us": functools.partial(torch.empty_like(x).copy_, x),
        "host_empty_us": functools.partial(torch.empty, x.shape, dtype=torch.uint8, device=device),
    }
    return timing.host_times(contenders, device, calls.repeats)
