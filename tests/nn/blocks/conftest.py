import collections

import pytest

from blockscale.nn.blocks import forwards, mlps, norms, rotations


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each fused step. "+norm" marks those that take a norm in."""
    counts = collections.Counter()

    def count(module, name, label):
        step = getattr(module, name)

        def counted(*arguments):
            counts[label(*arguments)] += 1
            return step(*arguments)

        monkeypatch.setattr(module, name, counted)

    count(
        forwards, "project", lambda x, layers, *norm: f"project{len(layers)}" + "+norm" * len(norm)
    )
    count(mlps, "feed_forward", lambda x, gate_up, down, act, *norm: act + "+norm" * len(norm))
    count(norms, "rms_norm", lambda *_: "norm")
    count(rotations, "rotate", lambda *_: "rotate")
    return counts
