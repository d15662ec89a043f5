"""Shortens two waits for the compiler that releases of Triton before 3.8 have."""

import ast
from types import ModuleType, SimpleNamespace
from typing import Any

from triton.runtime.jit import JITCallable

#: What a launcher reads of its compiled kernel. None of it enters the launcher's C source.
_METADATA = (
    *("global_scratch_size", "global_scratch_align", "profile_scratch_size"),
    *("profile_scratch_align", "launch_cooperative_grid", "launch_pdl"),
)


def build_launcher(source: Any) -> None:
    """Triton 3.6 builds a C module for each signature. This caches it without the kernel."""
    from triton.backends.nvidia.driver import CudaLauncher

    CudaLauncher(source, SimpleNamespace(**dict.fromkeys(_METADATA)))


def hash_callees_first(function: object, callers: tuple[object, ...] = ()) -> None:
    """A function's hash takes in the constants of only those callees that have been hashed before.
    So a process that needs its kernels in another order would miss them in the cache on disk."""
    if not isinstance(function, JITCallable) or function.hash or function.fn in callers:
        return
    for node in ast.walk(function.parse()):
        hash_callees_first(_global_named(node, function.fn), (*callers, function.fn))
    hash(function)


def _global_named(node: ast.AST, function: Any) -> object:
    if isinstance(node, ast.Name) and node.id not in function.__code__.co_varnames:
        return function.__globals__.get(node.id)
    if isinstance(node, ast.Attribute):
        owner = _global_named(node.value, function)
        return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
    return None
