"""Which pairs of formats go to `scaled_mm`."""

import itertools

import pytest
import torch

import blockscale as bs
from blockscale import torch_private
from blockscale.formats import FORMATS
from blockscale.ops.gemm import paths
from tests.gemm.operands import PAIRS, SIZES, operands


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        (80, []),
        (89, ["fp8", "fp8_row"]),
        (90, ["fp8", "fp8_row", "fp8_1x128"]),
        (
            100,
            [
                "mxfp8",
                "mxfp8_32x32",
                "mxfp4",
                "nvfp4",
                "nvfp4_16x16",
                "nvfp4_4over6",
                "fp8",
                "fp8_row",
            ],
        ),
        (120, ["mxfp8", "mxfp8_32x32", "nvfp4", "nvfp4_16x16", "nvfp4_4over6", "fp8", "fp8_row"]),
    ],
)
def test_paths(arch, expected):
    gpu = paths.Gpu(arch, (13, 0), has_mslk=True, takes_tensor_scales=True)
    found = {name: paths.choose(f, f, torch.bfloat16, gpu) for name, f in FORMATS.items()}
    assert [name for name, path in found.items() if path.native] == expected
    assert f"sm_{arch}" in found["mxfp8"].reason


@pytest.mark.parametrize("arch", [90, 100])
def test_e5m2_is_native_only_beside_e4m3_with_a_scale_for_each_tensor(arch):
    """torch's CUDA source takes blocks of E4M3 alone, which its shape rules do not tell."""
    gpu = paths.Gpu(arch, (13, 0), has_mslk=True, takes_tensor_scales=True)
    found = [
        (a.name, b.name)
        for a, b in itertools.product(FORMATS.values(), repeat=2)
        if "e5m2" in a.name + b.name and paths.choose(a, b, torch.bfloat16, gpu).native
    ]
    assert found == [("fp8", "fp8_e5m2"), ("fp8_e5m2", "fp8")]


def test_the_path_of_a_call(native, monkeypatch):
    calls, scaled_mm = [], torch_private.scaled_mm
    monkeypatch.setattr(torch_private, "scaled_mm", lambda *a: calls.append(1) or scaled_mm(*a))
    for pair in PAIRS:
        a, b = operands(pair, SIZES[2], native)
        calls.clear()
        bs.matmul(a, b)
        assert bs.matmul_path(a, b) == bs.matmul_path(*pair, device=native)
        assert bs.matmul_path(a, b).native == bool(calls)


@pytest.mark.parametrize(
    ("release", "cublas", "expected"),
    [
        ("2.11.0+cu130", 130100, False),
        ("2.13.1", 130401, False),
        ("2.14.0.dev20260801", 130101, False),
        ("2.14.0", 120901, True),
        ("2.14.1+cu130", 130101, True),
        ("2.14.1", 130400, False),
        ("2.14.1", 130401, True),
        ("2.14.1", None, False),
    ],
)
def test_which_libraries_are_given_tensor_scales(release, cublas, expected):
    assert paths.takes_tensor_scales(release, cublas) == expected


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_the_loaded_cublas_tells_its_version():
    assert paths._cublas_version() // 10000 == int(torch.version.cuda.split(".")[0])
