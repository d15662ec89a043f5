"""Which backends a case runs on, beyond the CPU kernels and the GPU's own path."""

import itertools

import pytest

#: For a test that compares with the reference, which on that backend would meet itself.
kernels_only = pytest.mark.not_on("reference")
_NATIVE_ONLY = pytest.mark.not_on("reference", "interpreter", "sm89", "sm80")


def crossed(**choices):
    """Parametrizes a test with every combination, for the CPU kernels and the GPU's own path.

    The other backends pay an interpretation or a compilation for each. They get a few, in which
    each value of the first parameter, and each combination of the others, occurs once or more.
    """
    firsts, *others = choices.values()
    firsts, rests = list(firsts), list(itertools.product(*others))
    few = {(i % len(firsts), i % len(rests)) for i in range(max(len(firsts), len(rests)))}
    cases = [
        pytest.param(
            first,
            *rest,
            id="-".join(map(str, (first, *rest))),
            marks=() if (i, j) in few else _NATIVE_ONLY,
        )
        for i, first in enumerate(firsts)
        for j, rest in enumerate(rests)
    ]
    return pytest.mark.parametrize(list(choices), cases)
