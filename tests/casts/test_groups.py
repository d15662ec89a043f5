import copy
import io
import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.testing import (
    Buffer,
    assert_same_bytes,
    reference_dequantize,
    reference_quantize,
    use_backend,
)
from tests.support.cases import crossed, kernels_only
from tests.support.helpers import DIRECTIONS, LAYOUTS, TURNS, as_bytes, sample, scalar, untouched


def sizes_on(device, sizes, dtype=torch.int32):
    return torch.tensor(sizes, dtype=dtype, device=device)


def poisoned(x, sizes, format, offset=0, **options):
    """An `out=` in guarded memory, and that memory."""
    q = bs.empty(x.shape, format, dtype=x.dtype, device="meta", group_sizes=sizes, **options)
    leaves, tree = pytree.tree_flatten(q)
    memory, views = [], []
    for leaf in leaves:
        size = leaf.untyped_storage().nbytes() // leaf.element_size()
        memory.append(Buffer(size * leaf.itemsize, x.device, offset=offset * leaf.itemsize))
        flat = memory[-1].device_view(leaf.dtype, (size,))
        views.append(flat.as_strided(leaf.shape, leaf.stride()))
    return pytree.tree_unflatten(views, tree), memory


def check_groups(q, x, sizes, **vectors):
    """`q` holds each group's own cast, then zeros. Returns what it must decode to."""
    matrix = x.cpu().flatten(0, -2)
    data, scales = as_bytes(q.data).cpu().flatten(0, -2), pytree.tree_leaves(q)[1].cpu()
    offsets, decoded = bs.group_offsets(q).tolist(), torch.zeros_like(matrix)
    assert q.group_sizes.tolist() == sizes
    top = start = 0
    for group, size in enumerate(sizes):
        own = reference_quantize(
            matrix[top : top + size],
            q.format,
            direction=q.direction,
            layout=q.layout,
            hadamard=q.hadamard,
            **{name: vector[group].cpu() for name, vector in vectors.items()},
        )
        wanted = pytree.tree_leaves(own)
        assert offsets[group] == start
        assert_same_bytes(data[top : top + size], wanted[0])
        assert_same_bytes(scales[start : start + len(wanted[1])], wanted[1])
        if own.tensor_scale is not None:
            assert_same_bytes(q.tensor_scale[group], own.tensor_scale)
        decoded[top : top + size] = reference_dequantize(own)
        top, start = top + size, start + len(wanted[1])
    assert not data[top:].any() and not scales[start:].any()
    return decoded.view(x.shape)


def check(x, sizes, format, taken=None, dtype=torch.int32, offset=0, **options):
    given = sizes_on(x.device, sizes, dtype)
    out, memory = poisoned(x, given, format, offset, **options)
    assert bs.quantize_grouped(x, given, format, out=out, **options) is out
    expected = check_groups(out, x, sizes if taken is None else taken)
    memory.append(Buffer(x.numel() * x.itemsize, x.device, offset=offset * x.itemsize))
    assert_same_bytes(bs.dequantize(out, out=memory[-1].device_view(x.dtype, x.shape)), expected)
    for buffer in memory:
        buffer.check_guards()
    return out


@kernels_only
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_each_group_is_its_own_cast(shape_device, direction, layout):
    for sizes, rows in ([0, 128, 0], 128), ([0, 0], 0), ([0, 0], 40), ([5, 200, 51], 256), ([], 9):
        x = sample((rows, 160), device=shape_device)
        check(x, sizes, "mxfp8", direction=direction, layout=layout)


@kernels_only
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("format", "columns"), [("mxfp8", 2080), ("nvfp4", 2112), ("mxfp4", 3072)])
def test_padded_scales_of_wide_groups(shape_device, format, columns, direction):
    """Groups end in each part of a swizzled tile, and rows are left over."""
    sizes = [5, 0, 64, 33, 128, 97, 130] if shape_device == "cuda" else [3, 0, 33]
    x = sample((sum(sizes) + 2, columns), device=shape_device)
    check(x, sizes, format, direction=direction, layout="swizzled")


@kernels_only
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("format", TURNS)
def test_every_format(shape_device, format, direction):
    turn = TURNS[format]
    x = sample((190, 144 if direction == turn.direction else 45), turn.dtype, shape_device)
    x[3, 1], x[140, 7] = torch.nan, torch.inf
    check(x, [5, 0, 135, 33, 0], format, dtype=torch.int64, direction=direction, layout=turn.layout)


@kernels_only
@crossed(format=["mxfp8", "nvfp4"], start=[0, 1, 63], direction=DIRECTIONS)
def test_groups_that_start_and_end_around_the_edge_of_a_tile(
    shape_device, start, direction, format
):
    """Both ends decide a group's entries of the table. The rest is whole tiles, or a row more."""
    sizes = [start, 64, 0, 65, 63, 1, 63]
    x = sample((sum(sizes) + 64 + start % 2, 160), device=shape_device)
    check(x, sizes, format, direction=direction, layout="swizzled")


def check_many(device, format, direction, count):
    sizes = (torch.rand(count) ** 8 * 40).int().tolist()
    x = sample((sum(sizes) + 3, 32), device=device)
    check(x, sizes, format, direction=direction, layout="swizzled")


@kernels_only
def test_more_groups_than_one_scan_takes(shape_device):
    check_many(shape_device, "mxfp8", "columnwise", 270)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_256_experts(native, format, direction):
    check_many(native, format, direction, 256)


@kernels_only
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("sizes", "taken"),
    [
        ([-5, 30, -(2**62), 20], [0, 30, 0, 20]),
        ([60, 60, 7], [60, 10, 0]),
        ([2**62, 2**62, 2**62], [70, 0, 0]),
        ([2**32 + 1, 1], [70, 0]),
    ],
)
def test_unsound_sizes_stay_in_bounds(shape_device, sizes, taken, direction):
    x = sample((70, 160), device=shape_device)
    check(x, sizes, "mxfp8", taken, torch.int64, direction=direction, layout="swizzled")


def test_any_input(shape_device):
    check(sample((2, 3, 11, 64), device=shape_device), [22, 22, 22], "mxfp8_32x32")
    check(sample((48, 70), device=shape_device).T, [33, 37], "fp8_row", direction="columnwise")
    check(sample((3, 40, 64), device=shape_device)[:, :20], [7, 53], "mxfp8")
    check(sample((70, 64), device=shape_device), [7, 53], "mxfp4", offset=1)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8", "fp8_row"])
def test_no_elements(shape_device, format):
    for shape, sizes in ((0, 32), [0, 0]), ((5, 0), [2, 3]):
        for direction in DIRECTIONS:
            check(sample(shape, device=shape_device), sizes, format, direction=direction)


def test_padded_scales_keep_their_gaps(shape_device):
    x, sizes = sample((70, 64), device=shape_device), sizes_on(shape_device, [7, 0, 50, 0])[::2]
    padded = torch.full((70, 5), 0xAB, dtype=torch.uint8, device=shape_device)
    data = torch.empty(70, 64, dtype=torch.uint8, device=shape_device)
    out = bs.QuantizedTensor.from_buffers(data, padded[:, :2], "mxfp8", group_sizes=sizes.clone())
    check_groups(bs.quantize_grouped(x, sizes, "mxfp8", out=out), x, [7, 50])
    assert (padded[:, 2:] == 0xAB).all()


@pytest.mark.interpreted
def test_a_maximum_or_a_scale_for_each_group(shape_device):
    x, sizes = sample((50, 64), device=shape_device), [20, 0, 25]
    given, values = sizes_on(shape_device, sizes), scalar([3.0, 1.0, 700.0], shape_device)
    check_groups(bs.quantize_grouped(x, given, "nvfp4", amax=values), x, sizes, amax=values)
    seen = scalar([0.0, 2.0, 1e9], shape_device)
    q = bs.quantize_grouped(x, given, "fp8", scale=values, amax_out=seen)
    check_groups(q, x, sizes, scale=values)
    assert seen.tolist() == [x[:20].abs().max().item(), 2.0, 1e9]


@pytest.mark.interpreted
def test_hadamard(shape_device):
    check(sample((50, 64), device=shape_device), [20, 25], "nvfp4", hadamard=True)


@pytest.mark.parametrize("columns", [64, 45])
def test_random_bits_go_by_the_row_of_the_whole_result(shape_device, columns):
    x = sample((50, columns), device=shape_device)
    options = {"rounding": "stochastic", "seed": scalar(7, shape_device)}
    q = bs.quantize_grouped(x, sizes_on(shape_device, [3, 26, 21]), "mxfp4", **options)
    assert_same_bytes(q.data, reference_quantize(x.cpu(), "mxfp4", seed=scalar(7)).data)


def test_ragged_squares_round_stochastically_by_the_row_of_the_whole_result(shape_device):
    x, format = sample((200, 141), device=shape_device), "fp8_128x128"
    options = {"rounding": "stochastic", "seed": scalar(7, shape_device)}
    q = bs.quantize_grouped(x, sizes_on(shape_device, [128, 72]), format, **options)
    assert_same_bytes(q.data, reference_quantize(x.cpu(), format, seed=scalar(7)).data)


def test_skip(shape_device):
    x, sizes = sample((50, 64), device=shape_device), sizes_on(shape_device, [20, 25])
    out, _ = poisoned(x, sizes, "nvfp4")
    flag = torch.ones((), dtype=torch.int32, device=shape_device)
    assert untouched(bs.quantize_grouped(x, sizes, "nvfp4", out=out, skip=flag))
    check_groups(bs.quantize_grouped(x, sizes, "nvfp4", out=out, skip=flag - 1), x, [20, 25])


def test_a_result_keeps_the_sizes_that_it_was_cast_with(native):
    x, sizes = sample((50, 64), device=native), sizes_on(native, [20, 25])
    q = bs.quantize_grouped(x, sizes, "mxfp8", direction="columnwise")
    sizes.zero_()
    check_groups(q, x, [20, 25])
    q.group_sizes.copy_(sizes_on(native, [1, 49]))
    bs.quantize_grouped(x, q.group_sizes, "mxfp8", direction="columnwise", out=q)
    check_groups(q, x, [1, 49])


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_swizzling_equals_casting_swizzled(native, format, direction):
    x, sizes = sample((300, 160), device=native), sizes_on(native, [5, 0, 200, 51])
    linear, swizzled = (
        bs.quantize_grouped(x, sizes, format, direction=direction, layout=layout)
        for layout in LAYOUTS
    )
    assert_same_bytes(bs.swizzle(linear), swizzled)
    assert_same_bytes(bs.unswizzle(swizzled), linear)
    out, _ = poisoned(x, sizes, format, direction=direction, layout="swizzled")
    assert_same_bytes(bs.swizzle(linear, out=out), swizzled)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_a_grouped_tensor_travels(native, format):
    q = bs.quantize_grouped(sample((50, 64), device=native), sizes_on(native, [20, 25]), format)
    file = io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    leaves, tree = pytree.tree_flatten(q)
    rebuilt = pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(tree)))
    for other in torch.load(file, weights_only=True), copy.deepcopy(q), q.to("cpu"), rebuilt:
        assert_same_bytes(other, q)
        assert_same_bytes(bs.dequantize(other), bs.dequantize(q))
    assert q.to("meta").group_sizes.is_meta and "groups=2" in repr(q)
    other = copy.deepcopy(q)
    other.group_sizes[1] = 24
    with pytest.raises(AssertionError, match="in group_sizes"):
        assert_same_bytes(other, q)


def test_compiled(native):
    def run(x, sizes):
        q = bs.quantize_grouped(x, sizes, "nvfp4", direction="columnwise", layout="swizzled")
        return q, bs.dequantize(q), bs.group_offsets(q)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, sizes in (50, [20, 25]), (90, [70, 20]):
        arguments = sample((rows, 64), device=native), sizes_on(native, sizes)
        assert_same_bytes(compiled(*arguments), run(*arguments))


@pytest.mark.cuda
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_graph_replays_with_other_sizes(direction):
    x, sizes = sample((512, 160), device="cuda"), sizes_on("cuda", [5, 200, 51])

    def run():
        q = bs.quantize_grouped(x, sizes, "nvfp4", direction=direction, layout="swizzled")
        return q, bs.dequantize(q), bs.group_offsets(q)

    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        q, decoded, _ = run()
    for other in [512, 0, 0], [0, 0, 0], [1, 129, 300], [5, 200, 51]:
        sizes.copy_(sizes_on("cuda", other))
        graph.replay()
        assert_same_bytes(decoded, check_groups(q, x, other))


@pytest.mark.cuda
@pytest.mark.parametrize(("direction", "count"), [*itertools.product(DIRECTIONS, (8, 256))])
def test_a_large_cast_equals_the_cpus(direction, count):
    x = sample((4096, 2048))
    sizes = torch.randint(count, (4000,)).bincount(minlength=count).int()
    options = {"direction": direction, "layout": "swizzled"}
    with use_backend("numba"):
        expected = bs.quantize_grouped(x, sizes, "mxfp8", **options)
    assert_same_bytes(bs.quantize_grouped(x.cuda(), sizes.cuda(), "mxfp8", **options), expected)


X, SIZES = torch.ones(32, 32), torch.tensor([16, 16])


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ([16, 16], {}, TypeError, "group_sizes must be a torch.Tensor, got list"),
        (None, {}, TypeError, "group_sizes must be a torch.Tensor, got NoneType"),
        (SIZES.float(), {}, TypeError, "group_sizes must have dtype torch.int32 or torch.int64"),
        (SIZES.to("meta"), {}, ValueError, "group_sizes must be on device cpu, got meta"),
        (SIZES[None], {}, ValueError, "group_sizes must be a vector"),
        (SIZES[:1].expand(65537), {}, ValueError, "up to 65536 groups"),
        (SIZES, {"amax": torch.ones(())}, ValueError, "vector of 2, one for each group"),
        (SIZES, {"hadamard": True, "direction": "columnwise"}, ValueError, "needs rowwise blocks"),
        (SIZES, {"out": bs.quantize(X, "nvfp4")}, ValueError, "groups of 2 torch.int64 sizes"),
    ],
)
def test_bad_arguments(sizes, options, error, message):
    with pytest.raises(error, match=message):
        bs.quantize_grouped(X, sizes, "nvfp4", **options)


def test_what_takes_whole_tensors_says_so(tmp_path):
    q = bs.quantize_grouped(X, SIZES, "mxfp8")
    for call in (
        lambda: bs.matmul(q, bs.quantize(X, "mxfp8")),
        lambda: bs.nn.QuantizedLinear(q),
        lambda: bs.checkpoint.save({"w": q}, tmp_path / "w.safetensors"),
        lambda: bs.swizzle([q]),
        lambda: bs.quantize(X, "mxfp8", out=q),
        lambda: bs.group_offsets(bs.quantize(X, "mxfp8")),
    ):
        with pytest.raises(ValueError, match="groups"):
            call()


def test_sizes_that_partly_overlap_those_of_the_result_are_refused():
    memory, q = torch.tensor([5, 20, 0]), bs.quantize_grouped(X, SIZES, "mxfp8")
    out = bs.QuantizedTensor.from_buffers(
        q.data, q.scales, "mxfp8", dtype=X.dtype, group_sizes=memory[:2]
    )
    for sizes in memory[1:], memory[::2]:
        with pytest.raises(ValueError, match="group_sizes overlaps"):
            bs.quantize_grouped(X, sizes, "mxfp8", out=out)
