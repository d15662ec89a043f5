"""The tiles that only some sizes get, each at a size that gets it."""

import pytest
import torch

from blockscale.ops.planning import plans
from blockscale.testing import use_backend
from tests.support.helpers import check_cast, sample

pytest.importorskip("triton")

from blockscale.gpu.casts import plain_tile_rules


@pytest.fixture
def check(monkeypatch):
    """The interpreter stands in for sm_80, which has none of these tiles, so it is lent them."""
    choose, chosen = plain_tile_rules.choose, []

    def noting(job, arch, aligned):
        chosen.append(choose(job, max(arch, 89), aligned))
        return chosen[-1]

    def check(call, shape, format, size, dtype=torch.bfloat16, layout="swizzled", view=False):
        x = sample(shape, dtype, "cuda" if torch.cuda.is_available() else "cpu")
        with use_backend("triton"):
            check_cast(call, x.T if view else x, format, layout)
        assert {tile.size for tile in chosen} == {size}
        return chosen[-1]

    monkeypatch.setattr(plain_tile_rules, "choose", noting)
    plans.cache.clear()
    yield check
    plans.cache.clear()


def anywhere(*values):
    return pytest.param(*values, marks=[pytest.mark.cuda] * torch.cuda.is_available())


def on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


@pytest.mark.parametrize(
    ("rows", "format", "dtype"),
    [
        *(anywhere(rows, "mxfp8", torch.bfloat16) for rows in (1025, 1279)),
        *(on_a_gpu(rows, "mxfp8", torch.bfloat16) for rows in (1026, 1028, 1031, 1033, 1043, 1281)),
        *(on_a_gpu(rows, "mxfp8", torch.bfloat16) for rows in (1032, 1040)),
        on_a_gpu(1039, "mxfp8_32x32", torch.float16),
        on_a_gpu(1101, "fp8_e5m2", torch.float32),
        on_a_gpu(1101, "fp8_row", torch.bfloat16),
    ],
)
@pytest.mark.parametrize("call", ["rowwise", "both_transposed"])
def test_transposed_rows_that_start_inside_a_sector(check, call, rows, format, dtype):
    layout = "swizzled" if "mx" in format else "linear"
    tile = check(call, (rows, 72), format, (256, 64), dtype, layout, view=call == "rowwise")
    assert tile.staggered == (rows % 8 != 0)


@pytest.mark.parametrize(
    ("call", "shape", "format", "size"),
    [
        anywhere("rowwise", (9, 2080), "mxfp8", (16, 128)),
        anywhere("rowwise", (40, 160), "nvfp4_4over6", (32, 128)),
        anywhere("rowwise", (40, 160), "nvfp4:search", (32, 128)),
        on_a_gpu("both_transposed", (1032, 72), "mxfp8:search", (32, 128)),
        on_a_gpu("rowwise", (256, 4096), "mxfp8", (16, 128)),
        on_a_gpu("rowwise", (257, 4096), "mxfp8", (16, 256)),
        *(
            on_a_gpu("rowwise", shape, format, size)
            for format in ("mxfp4", "mxfp6")
            for shape, size in [((9, 2080), (4, 512)), ((257, 2080), (8, 512))]
        ),
        on_a_gpu("rowwise", (1, 2080), "nvfp4", (8, 128)),
        on_a_gpu("rowwise", (256, 3072), "nvfp4", (8, 128)),
        on_a_gpu("rowwise", (257, 2080), "nvfp4", (8, 512)),
        on_a_gpu("rowwise", (513, 2080), "nvfp4", (16, 512)),
        on_a_gpu("rowwise", (513, 3072), "nvfp4", (8, 1024)),
        on_a_gpu("rowwise", (640, 3072), "nvfp4", (8, 1024)),
        *(
            on_a_gpu("both_transposed", shape, format, (64, 64))
            for format in ("mxfp8", "mxfp8_32x32", "mxfp6", "nvfp4", "nvfp4_16x16")
            for shape in [(48, 2080), (128, 4096)]
        ),
        on_a_gpu("both", (144, 208), "mxfp6", (32, 128)),
        on_a_gpu("both_transposed", (144, 208), "mxfp6_e3m2", (128, 64)),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_each_size_gets_its_tile(check, call, shape, format, size, layout):
    check(call, shape, format, size, layout=layout)
