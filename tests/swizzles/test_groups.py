"""Grouped swizzles equal a loop over the groups, whatever the sizes hold."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale.testing import assert_same_bytes
from tests.support.helpers import DIRECTIONS
from tests.support.swizzles import Target, check_groups, grouped_by_loop, random_scales

both_directions = pytest.mark.parametrize("direction", DIRECTIONS)


@both_directions
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        (128, [0, 128, 0]),
        (0, [0, 0]),
        (256, [5, 200, 51]),
        (300, [5, 100]),
        (140, [0, 0]),
        (140, []),
        (3, [1, 1, 1]),
    ],
)
@pytest.mark.parametrize("columns", [5, 16])
def test_each_group_on_its_own(device, direction, rows, sizes, columns):
    check_groups((rows, columns), direction, sizes, device)


@both_directions
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ([-5, 100, -(2**31), 20], torch.int32),
        ([100, 100, 100], torch.int32),
        ([2**31 - 1] * 5, torch.int32),
        ([7, 2**63 - 1, 2**63 - 1, 3], torch.int64),
        ([2**32 + 1, 4], torch.int64),
        ([-(2**63), -(2**32) + 9, 9], torch.int64),
    ],
)
def test_negative_sizes_count_as_zero_and_groups_end_at_the_last_row(
    device, direction, sizes, dtype
):
    check_groups((150, 16), direction, sizes, device, dtype)


@both_directions
@pytest.mark.parametrize("count", [32, 33, 256, 257, 600])
def test_many_groups(native, direction, count):
    sizes = (torch.randint(0, 200, (count,)) * (torch.rand(count) < 0.5)).tolist()
    for spare in (3, -150):
        check_groups((sum(sizes) + spare, 16), direction, sizes, native, torch.int32)


@both_directions
@pytest.mark.parametrize("rows", [170, 140])
def test_groups_that_take_several_scans(device, direction, rows, monkeypatch):
    groups = pytest.importorskip("blockscale.gpu.swizzles.groups")
    monkeypatch.setattr(groups, "_FEW", 2)
    monkeypatch.setattr(groups, "_MANY", 4)
    check_groups((rows, 4), direction, [0, 3, 0, 0, 0, 0, 0, 0, 130, 1, 0, 9, 4, 0, 20], device)


@given(
    sizes=st.lists(st.integers(-3, 140) | st.sampled_from([0, 4, 128]), max_size=5),
    spare=st.integers(-20, 150),
    columns=st.integers(0, 40) | st.sampled_from([16, 32, 144]),
    direction=st.sampled_from(DIRECTIONS),
    offset=st.sampled_from([0, 0, 3]),
    transposed=st.booleans(),
)
def test_any_sizes_strides_and_alignment(
    device, sizes, spare, columns, direction, offset, transposed
):
    rows = max(sum(sizes) + spare, 0)
    strides = (1, -(-rows // 16) * 16) if transposed else (columns, 1)
    check_groups((rows, columns), direction, sizes, device, strides=strides, offset=offset)


@both_directions
@pytest.mark.interpreted
def test_a_transposed_view_that_could_be_read_wide_but_for_its_groups(device, direction):
    check_groups((160, 16), direction, [3, 130, 27], device, strides=(1, 160))


@pytest.mark.parametrize("blocks", [4, 8, 12])
def test_groups_of_short_lines_without_gaps(native, blocks):
    check_groups((2500, blocks), "rowwise", [3, 2200, 128, 130], native)
    for sizes in [blocks], [4, blocks - 4], [1, blocks - 1]:
        check_groups((blocks, 300), "columnwise", sizes, native, strides=(1, blocks))


def test_sizes_with_a_stride(device):
    scales, sizes = random_scales((200, 8), device), torch.tensor([5, 9, 150, 9], device=device)
    expected, _ = grouped_by_loop(scales, "rowwise", [5, 150])
    assert_same_bytes(bs.swizzle_scales(scales, group_sizes=sizes[::2]), expected)


@pytest.mark.cuda
@both_directions
def test_graph_replays_follow_the_sizes(direction):
    scales = random_scales((512, 48), "cuda")
    wanted = torch.zeros(3, dtype=torch.int64, device="cuda")
    flat = Target(grouped_by_loop(scales, direction, [0] * 3)[0].shape, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sizes = wanted + 0  # written by the kernel just before
        bs.swizzle_scales(scales, direction, sizes, out=flat.tensor)
        back = bs.unswizzle_scales(flat.tensor, scales.shape, direction, sizes)
    for values in ([1, 300, 211], [0, 128, 0], [512, 0, 0], [0, 0, 0], [600, -4, 9]):
        wanted.copy_(torch.tensor(values))
        graph.replay()
        expected, expected_back = grouped_by_loop(scales, direction, values)
        flat.check(expected)
        assert_same_bytes(back, expected_back)
