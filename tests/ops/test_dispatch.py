"""The launches that the GPU backend chooses. Describing one needs no GPU."""

import pytest
import torch

import blockscale as bs
from blockscale.jobs.casts import Blocking, QuantizeJob
from blockscale.testing import assert_same_bytes, reference_dequantize
from tests.support.helpers import check_cast, sample

pytest.importorskip("triton")

from blockscale.gpu.casts import quantize
from blockscale.gpu.memory import tiles

RESULTS = {
    "rowwise": [(1, False)],
    "both": [(1, False), (0, False)],
    "transposed": [(0, True)],
}


def describe(rows, columns, results="rowwise", layout="swizzled", arch=90):
    blockings = tuple(Blocking(axis, layout, transposed) for axis, transposed in RESULTS[results])
    format, strides = bs.get_format("mxfp8"), ((rows, 1),) * len(blockings)
    job = QuantizeJob(torch.bfloat16, rows, columns, columns, 1, blockings, format, strides)
    return quantize.describe(job, arch, True)[0]


@pytest.mark.parametrize("results", RESULTS)
@pytest.mark.parametrize(
    ("shape", "layout", "whole"),
    [
        ((4096, 7168), "swizzled", True),
        ((4097, 7168), "linear", False),
        ((4096, 7200), "linear", False),
        ((4160, 7168), "linear", True),
        ((4160, 7168), "swizzled", False),
    ],
)
def test_only_whole_tiles_go_without_masks(shape, layout, whole, results):
    if results == "transposed" and shape[0] % 128:  # its tile is as high as a swizzle's
        whole = False
    assert describe(*shape, results, layout).arguments["TILE"].whole == whole


@pytest.mark.parametrize("layout", ["linear", "swizzled"])
@pytest.mark.parametrize(("results", "most"), [("rowwise", 5), ("both", 2), ("transposed", 7)])
def test_new_row_counts_need_few_compilations(results, most, layout):
    def variants(counts):
        return {describe(rows, 7168, results, layout).variant() for rows in counts}

    compiled = variants(range(1, 1200))
    assert len(compiled) <= most
    assert variants(range(2**16, 2**16 + 256)) <= compiled


@pytest.mark.parametrize("rows", [2**20, 2**20 + 16, 2**31 + 1, 2**35])
def test_grids_respect_the_hardware_limits(rows):
    launch = describe(rows, 256)
    _, y, z = launch.grid
    assert max(y, z) <= 65535
    assert rows <= y * z * launch.arguments["TILE"].rows


@pytest.mark.not_on("reference", "numba")
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_rows_of_tiles_that_spill_into_the_third_grid_axis(shape_device, monkeypatch, layout):
    monkeypatch.setattr(tiles, "_MAX_GRID_Y", 3)
    for shape in [(384, 128), (400, 128)]:
        x = sample(shape, device=shape_device)
        check_cast("both", x, layout=layout)
        q = bs.quantize(x, "mxfp8", layout=layout)
        assert_same_bytes(bs.dequantize(q), reference_dequantize(q))
