"""The lists of modules in a quantization config, such as those that it leaves unquantized."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

from ...names import module_of
from .base import Claim, Unsupported


def matcher(patterns: Iterable[str], wildcards: bool) -> Callable[[str], bool]:
    """A test of modules. A pattern is a name, `re:` and a regular expression, or a wildcard."""
    if isinstance(patterns, str):
        raise Unsupported(f"{patterns!r} in place of a list of modules")
    names, expressions = set(), []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(re.compile(pattern[3:]))
        elif wildcards and any(c in pattern for c in "*?["):
            expressions.append(re.compile(fnmatch.translate(pattern)))
        else:
            names.add(pattern)
    return lambda module: module in names or any(e.match(module) for e in expressions)


def unless_ignored(patterns: Iterable[str], claim: Claim) -> Callable[[str], Sequence[Claim]]:
    ignored = matcher(patterns, wildcards=True)
    return lambda weight: () if ignored(module_of(weight)) else (claim,)
