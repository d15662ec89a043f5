import pytest
import torch

import blockscale as bs
from blockscale.bench import casts as bench_casts
from blockscale.bench.cases import Case
from blockscale.formats import FORMATS
from blockscale.testing import use_backend
from tests.support.cli import report, run


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr("blockscale.bench.timing._REPLAYS", 1)


def test_bench_reports_consistent_figures(native):
    arguments = ["bench", "--shape", "128x256", "--no-peer", "--device", native]
    both, decode = report(*arguments, "--op", "both-transposed", "--op", "dequantize")["results"]
    for result, casts in ((both, 2), (decode, 1)):
        moved = 128 * 256 * (2 + casts * 33 / 32)
        assert result["gb_per_s"] == pytest.approx(moved / result["kernel_us"] / 1e3)
        assert result["share_of_roof"] == pytest.approx(
            result["gb_per_s"] / result["roof_gb_per_s"]
        )
    assert "columnwise mxfp8" in " ".join(run(*arguments, "--op", "columnwise").stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "layout", "bits"),
    [
        ("--format nvfp4 --op both --amax-given --hadamard --stochastic", "swizzled", 16 + 2 * 4.5),
        ("--format fp8 --op rowwise --delayed", "linear", 16 + 8),
        ("--format mxfp6 --op dequantize", "swizzled", 16 + 6.25),
        ("--op amax-columnwise --hadamard", None, 16),
    ],
)
def test_bench_of_formats_and_options(native, arguments, layout, bits):
    common = ["bench", "--shape", "128x256", "--no-peer", "--device", native]
    (result,) = report(*common, *arguments.split())["results"]
    assert result["layout"] == layout
    assert all(f"--{name.replace('_', '-')}" in arguments for name in result["options"])
    moved = result["gb_per_s"] * result["kernel_us"] * 1e3
    assert moved == pytest.approx(128 * 256 * bits / 8, abs=9)  # but for the tensor scales


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4_16x16", "fp8", "fp8_row", "fp8_128x128"])
def test_bench_checks_every_slab(format, monkeypatch):
    monkeypatch.setattr("blockscale.bench.verify._SLAB_ELEMENTS", 1)
    cpu, options = torch.device("cpu"), {"hadamard": True, "stochastic": True, "inputs": 1}
    cases = [Case(op, (272, 144), FORMATS[format], **options) for op in bench_casts.OPERATIONS]

    def wrong(*arguments, **options):
        q = bs.quantize(*arguments, **options)
        q.data.view(torch.uint8)[-1, -1] ^= 1
        return q

    with use_backend("reference"):
        for case in cases:
            bench_casts.contest(case, cpu)
        monkeypatch.setattr(bench_casts, "quantize", wrong)
        with pytest.raises(AssertionError, match="blocks differ"):
            bench_casts.contest(cases[0], cpu)


@pytest.mark.parametrize("several", ["--count", "--groups"])
def test_bench_counts_the_scales_of_lists_and_groups(native, several):
    arguments = ["bench", "--shape", "128x256", "--no-peer", "--device", native, several, 3]
    (result,) = report(*arguments, "--op", "unswizzle-columnwise")["results"]
    assert result["gb_per_s"] * result["kernel_us"] * 1e3 == pytest.approx(2 * 3 * 128 * 256 / 32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "elements", "bytes_each"),
    [
        ("--op rowwise --groups 3 --layout linear", 3 * 128 * 256, 2 + 33 / 32),
        ("--op both --count 3", 3 * 128 * 256, 2 + 2 * 33 / 32),
        ("--op rowwise --fuse swiglu", 128 * 256, 4 + 33 / 32),
        ("--op columnwise --fuse rms_norm", 128 * 256, 4 + 33 / 32),
    ],
)
def test_bench_of_fused_grouped_and_list_casts(native, arguments, elements, bytes_each):
    common = ["bench", "--shape", "128x256", "--no-peer", "--device", native]
    (result,) = report(*common, *arguments.split())["results"]
    moved = result["gb_per_s"] * result["kernel_us"] * 1e3
    assert moved == pytest.approx(elements * bytes_each, abs=25)  # the sizes of the groups
    assert (result["two_steps_us"] is not None) == ("--fuse" in arguments)
