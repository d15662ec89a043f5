"""Patterns for the dotted names of modules and tensors."""

from __future__ import annotations

import fnmatch


def matches(name: str, pattern: str) -> bool:
    """`pattern` is a shell wildcard for one or more whole parts of the name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
