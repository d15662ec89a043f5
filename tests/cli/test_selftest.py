import pytest
import torch

import blockscale as bs
from blockscale.formats import FORMATS, VARIANTS
from blockscale.selftest import casts as cast_checks
from blockscale.testing import use_backend
from tests.support.cli import report, run


@pytest.mark.slow
def test_selftest_passes(native):
    found = report("selftest", "--format", "mxfp8", "--device", native)
    assert found["passed"] > 0
    assert found["failures"] == []


def test_selftest_covers_every_format_and_option_in_few_casts():
    checks = dict(cast_checks.checks(list(FORMATS.values()), torch.device("cpu")))
    assert len(checks) <= 47
    words = {word for name in checks for word in name.split()}
    assert words >= {*FORMATS, "amax", "delayed", "hadamard", "stochastic", "fake_quantize"}
    rules = {VARIANTS[word].scale_rule for word in words & VARIANTS.keys() - FORMATS.keys()}
    assert rules == {"floor", "even", "search", "exact", "pow2"}
    with use_backend("reference"):
        for check in checks.values():
            check()


def test_selftest_fails_on_a_wrong_byte(monkeypatch):
    def wrong(x, format, **options):
        y = bs.fake_quantize(x, format, **options)
        y[3, 5] += 1
        return y

    monkeypatch.setattr("blockscale.selftest.casts.fake_quantize", wrong)
    with use_backend("reference"):  # which has nothing to compile
        result = run("selftest", "--format", "mxfp8", "--device", "cpu")
    assert result.exit_code == 1
    assert "FAILED mxfp8 fake_quantize" in result.stdout
    assert "the first, at [3, 5]" in result.stdout
