"""`grouped_matmul` against a loop of fp64 products of the decoded operands."""

import itertools

import pytest
import torch

import blockscale as bs
from blockscale.layouts import group_edges
from blockscale.ops.casts.in_groups import can_transpose, cast_transposed
from blockscale.ops.gemm import gathered, paths
from blockscale.testing import assert_same_bytes, use_backend
from tests.support.interpreter import check_accesses
from tests.support.nn import assert_product

ROWS, COLUMNS = "rowwise", "columnwise"
PRODUCTS = {"y": (ROWS, ROWS), "dx": (ROWS, COLUMNS), "dw": (COLUMNS, COLUMNS)}
each_product = pytest.mark.parametrize("product", PRODUCTS)
#: Older paths differ only in their tiles and in the decode, which a few tests cover.
own_path = pytest.mark.not_on("sm89", "sm80")
#: Rows, and the sizes.
SIZES = {
    "one busy": (128, [0, 128, 0]),
    "no rows": (0, [0, 0]),
    "all idle": (20, [0, 0]),
    "uneven": (256, [5, 200, 51]),
    "one group": (300, [300]),
    "rows past the groups": (300, [3, 0, 130]),
    "negative": (70, [-5, 40, -(2**62), 30]),
    "past the input": (150, [100, 2**62, 2**62, 7]),
}


@pytest.fixture(autouse=True)
def _hopper_in_the_interpreter(in_interpreter, monkeypatch):
    """It stands in for sm_80, whose path the tests of the layer take."""
    if in_interpreter:
        from blockscale.gpu.gemm.grouped import tile_rules

        choose = tile_rules.choose
        monkeypatch.setattr(tile_rules, "choose", lambda job, arch: choose(job, 90))
        monkeypatch.setattr(paths, "_FIRST_WITH_FP8", 80)


def cast(x, sizes, format, direction, device):
    """On the CPU, so that a GPU compiles only what the product launches."""
    with use_backend("reference"):
        if sizes is None:
            return bs.quantize(x, format, direction=direction).to(device)
        return bs.quantize_grouped(x, sizes, format, direction=direction).to(device)


def sample(*shape):
    """Rows and columns differ in size, so that a scale from the wrong place shows."""
    x = torch.randn(shape) * 2.0 ** torch.randint(-3, 3, (*shape[:-1], 1))
    return (x * 2.0 ** torch.randint(-2, 2, shape[-1:])).bfloat16()


def operands(product, formats, rows, sizes, device, sides=(144, 272), in_groups=True):
    (columns, width), sizes, directions = sides, torch.tensor(sizes), PRODUCTS[product]
    shape = {"y": (len(sizes), width, columns), "dx": (len(sizes), columns, width)}
    shape = shape.get(product, (rows, width))
    b_sizes = sizes if product == "dw" else torch.full_like(sizes, shape[1])
    groups = (sizes, b_sizes) if in_groups else (None, None)
    casts = map(
        cast, (sample(rows, columns), sample(*shape)), groups, formats, directions, [device] * 2
    )
    return *casts, sizes.to(device)


def check(a, b, sizes, bias=None, dtype=torch.bfloat16):
    # The allocator will hand this out again, so a part that is left unwritten shows.
    bs.grouped_matmul(a, b, sizes, bias, dtype).fill_(torch.nan)
    actual = bs.grouped_matmul(a, b, sizes, bias, dtype)
    assert actual.dtype == dtype and actual.is_contiguous()
    with use_backend("reference"):
        left, right = (bs.dequantize(q.to("cpu"), torch.float32).double() for q in (a, b))
    edges = group_edges(sizes.cpu(), len(left)).tolist()
    summing = 2**-8 if actual.is_cuda and bs.matmul_path(a, b, grouped=True).native else 2**-17
    for group, (top, bottom) in enumerate(itertools.pairwise(edges)):
        if a.direction == COLUMNS:
            assert_product(actual[group], left[top:bottom].T, right[top:bottom].T, None, summing)
        else:
            expert = right[group] if b.direction == ROWS else right[group].T
            of_group = None if bias is None else bias[group]
            assert_product(actual[top:bottom], left[top:bottom], expert, of_group, summing)
    assert len(actual) == (len(sizes) if a.direction == COLUMNS else len(left))
    assert a.direction == COLUMNS or not actual[edges[-1] :].any()


@own_path
@each_product
@pytest.mark.parametrize("case", SIZES)
def test_any_sizes(device, product, case):
    check(*operands(product, ("fp8_row",) * 2, *SIZES[case], device))


@pytest.mark.interpreted
@each_product
def test_each_product_on_each_path(device, product):
    check(*operands(product, ("fp8_e5m2", "fp8"), 150, [130, 0, 9], device, (32, 48)))


@pytest.mark.not_on("reference", "numba", "cuda", "sm89", "sm80")
@each_product
@pytest.mark.parametrize("case", ["all idle", "negative", "past the input"])
@pytest.mark.parametrize("formats", [("fp8_row", "fp8"), ("fp8_128x128",) * 2], ids="-".join)
def test_no_access_leaves_its_tensor(device, product, case, formats, monkeypatch):
    a, b, sizes = operands(product, formats, *SIZES[case], device, (131, 67))
    bias = None if product == "dw" else torch.randn(len(sizes), 67)
    accesses = check_accesses(monkeypatch)
    bs.grouped_matmul(a, b, sizes, bias)
    assert accesses


@own_path
@each_product
@pytest.mark.parametrize("count", [256, 300])
def test_many_groups(device, product, count):
    sizes = torch.randint(0, 4, (count,)) * (torch.rand(count) < 0.3)
    check(*operands(product, ("fp8_row",) * 2, 200, sizes.tolist(), device, (16, 16)))


@own_path
@each_product
@pytest.mark.parametrize(
    "formats",
    [
        ("fp8_1x128", "fp8_128x128"),
        ("fp8_128x128:exact", "fp8_1x128:exact"),
        ("fp8_e5m2_1x128", "fp8_128x128"),
        ("fp8_1x128", "fp8_e5m2_128x128"),
        ("mxfp8", "mxfp8_32x32"),
        ("nvfp4", "nvfp4_16x16"),
        ("fp8_1x128:exact", "nvfp4"),
    ],
    ids="-".join,
)
def test_formats(device, product, formats):
    check(*operands(product, formats, 340, [5, 0, 200, 131], device))


@own_path
@pytest.mark.parametrize(
    ("product", "format"),
    [*itertools.product(PRODUCTS, ("fp8", "fp8_row", "nvfp4")), ("y", "fp8_128x128")],
)
def test_operands_that_were_cast_whole(device, product, format):
    check(*operands(product, (format,) * 2, 256, [5, 200, 51], device, in_groups=False))


@own_path
@each_product
@pytest.mark.parametrize("format", ["fp8_row", "mxfp6"])
def test_odd_widths(device, product, format):
    check(*operands(product, (format,) * 2, 77, [70, 7], device, (131, 67)))


@own_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_bias_and_strided_sizes(device, dtype):
    a, b, sizes = operands("y", ("fp8_row",) * 2, 256, [5, 200, 41], device, (256, 64))
    strided = sizes.int().repeat_interleave(2)[::2]
    check(a, b, strided, 50 * torch.randn(64, 3, device=device).T, dtype)


@own_path
@pytest.mark.not_on("reference", "numba")
@each_product
def test_programs_that_take_several_tiles_or_groups(device, product):
    count, sides = (48, (16, 16)) if device == "cpu" else (96, (400, 1040))
    sizes = (torch.randint(0, 600, (count,)) * (torch.rand(count) < 0.2)).tolist()
    check(*operands(product, ("fp8_row",) * 2, sum(sizes), sizes, device, sides))


@own_path
@pytest.mark.not_on("interpreter")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("length", [1 << 17, 1 << 19])
def test_the_error_of_a_weight_gradient_does_not_grow_with_its_group(device, dtype, length):
    """Products of one sign are the worst case, since tensor cores cut their sums off."""
    sizes, errors = torch.tensor([1024, length]), []
    a, b = (cast(torch.rand(1024 + length, 16), sizes, "fp8_row", COLUMNS, device) for _ in "ab")
    actual = bs.grouped_matmul(a, b, sizes.to(device), out_dtype=dtype).cpu()
    with use_backend("reference"):
        left, right = (bs.dequantize(q.to("cpu")).double().split([1024, length]) for q in (a, b))
    for result, dy, x in zip(actual, left, right, strict=True):
        errors.append(((result - dy.T @ x).norm() / (dy.T @ x).norm()).item())
    rounding = max(torch.finfo(dtype).eps / 4, 1e-5)
    assert errors[0] < 1024 * 2**-13 and errors[1] < 1.5 * errors[0] + rounding, errors


@own_path
@pytest.mark.interpreted
def test_groups_of_several_runs(device):
    check(*operands("dw", ("fp8_row",) * 2, 3300, [2100, 3, 1197], device, (16, 16)))


@own_path
@pytest.mark.parametrize(
    ("product", "gathers", "formats"),
    [
        ("y", 0, ("fp8_row", "fp8_row")),
        ("y", 0, ("fp8", "fp8")),
        ("y", 0, ("fp8_1x128", "fp8_128x128")),
        ("y", 0, ("mxfp8", "mxfp8")),
        ("dw", 0, ("fp8_row", "fp8_row")),
        ("dw", 1, ("fp8", "fp8")),
    ],
)
def test_a_gathered_operand_is_its_copy(device, product, gathers, formats):
    *casts, sizes = operands(product, formats, 340, [5, 0, 200, 131], device)
    q = cast(
        sample(50, casts[gathers].shape[1]), None, formats[gathers], casts[0].direction, device
    )
    casts[gathers] = gathered.Gathered(q, torch.randint(50, (340,), device=device))
    actual = gathered.multiply(*casts, sizes, torch.bfloat16)
    casts[gathers] = casts[gathers].copied()
    assert actual.any() and torch.equal(actual, bs.grouped_matmul(*casts, sizes))


@own_path
@pytest.mark.not_on("reference", "numba")
@pytest.mark.parametrize("format", ["fp8", "fp8_row"])
@pytest.mark.parametrize("shape", [(3, 144, 272), (2, 16, 67)])
def test_experts_are_cast_straight_to_their_transposes(device, format, shape):
    weight, (count, rows, columns) = sample(*shape), shape
    assert can_transpose(weight.to(device), bs.get_format(format))
    sizes = torch.full((count,), rows, device=device)
    actual = cast_transposed(weight.to(device), sizes, bs.get_format(format))
    expected = cast(weight.mT.contiguous(), torch.full((count,), columns), format, ROWS, "cpu")
    assert_same_bytes(actual.to("cpu"), expected)


@own_path
@pytest.mark.parametrize("product", ["y", "dw"])
def test_a_nan_stays_in_its_group(device, product):
    a, b, sizes = operands(product, ("fp8_1x128", "fp8_128x128"), 140, [5, 0, 130], device)
    a.scales[bs.group_offsets(a)[2] :] = torch.nan
    a.data.view(torch.uint8)[5:] = 0x7F
    result = bs.grouped_matmul(a, b, sizes)
    clean, lost = (result[:2], result[2]) if product == "dw" else (result[:5], result[5:135])
    assert clean.isfinite().all() and lost.isnan().all()
    assert product == "y" or not result[1].any()


@own_path
@pytest.mark.parametrize(("product", "wrong"), [("y", 0), ("dx", 1), ("dw", 1)])
def test_a_cast_in_other_groups_gives_no_result(device, in_interpreter, product, wrong):
    *casts, sizes = operands(product, ("fp8_row",) * 2, 30, [10, 20], device)
    casts[wrong].group_sizes[0] -= 1
    if device == "cuda" or in_interpreter:
        assert bs.grouped_matmul(*casts, sizes).isnan().all()
    else:
        with pytest.raises(ValueError, match=f"{'ab'[wrong]} was cast in other groups.*group 0"):
            bs.grouped_matmul(*casts, sizes)


def test_a_hadamard_transform_cancels():
    x, w, sizes = sample(40, 64), sample(2, 24, 64), torch.tensor([9, 31])
    check(*(bs.quantize(t, "mxfp8", hadamard=True) for t in (x, w)), sizes)


def test_no_features_leave_the_bias():
    a, b, sizes = operands("y", ("fp8_row",) * 2, 9, [2, 0, 5], "cpu", (0, 4))
    check(a, b, sizes, torch.randn(3, 4))


def empty(*shape, format="fp8_row", direction=ROWS, **options):
    return bs.empty(shape, format, direction=direction, device="cpu", **options)


A, B, TWO = empty(16, 32), empty(2, 48, 32), torch.tensor([8, 8])
DY, X = empty(16, 48, direction=COLUMNS), empty(16, 32, direction=COLUMNS)
TURNED = empty(16, 32, format="mxfp4", direction=COLUMNS, hadamard=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(16, 32), B, TWO), "a must be a QuantizedTensor, got Tensor"),
        ((A, B, [8, 8]), "group_sizes must be a torch.Tensor, got list"),
        ((A, B, None), "group_sizes must be a torch.Tensor, got None"),
        ((A, B, TWO.float()), "group_sizes must have dtype"),
        ((A, B, TWO.to("meta")), "group_sizes must be on device cpu"),
        ((A, B.to("meta"), TWO), "b must be on device cpu"),
        ((empty(2, 8, 32), B, TWO), r"a must be a matrix.*\(2, 8, 32\)"),
        ((A, empty(3, 48, 32), TWO), r"2 groups.*\(16, 32\).*\[2, N, 32\], got \(3, 48, 32\)"),
        ((A, empty(96, 32), TWO), r"\[2, N, 32\], got \(96, 32\)"),
        ((A, empty(2, 48, 32, direction=COLUMNS), TWO), r"\[2, 32, K\], got \(2, 48, 32\)"),
        ((DY, empty(17, 32, direction=COLUMNS), TWO), r"\[16, K\], got \(17, 32\)"),
        ((DY, A, TWO), "a is columnwise.*b must be too"),
        ((empty(16, 32, group_sizes=TWO[:1]), B, TWO), "a was cast in 1 groups.*has 2"),
        ((DY, empty(16, 32, format="fp8_1x128", direction=COLUMNS), TWO), "b with quantize_gr"),
        ((empty(16, 32, hadamard=True), B, TWO), "Hadamard transform must cancel"),
        ((TURNED, TURNED, TWO), "would mix groups"),
        ((A, B, TWO, torch.zeros(48)), r"bias must have shape \(2, 48\), got \(48,\)"),
        ((DY, X, TWO, torch.zeros(2, 32)), "takes no bias"),
        ((A, B, TWO, None, torch.int8), "out_dtype must be"),
        ((empty(0, 2**22 + 1), empty(2, 0, 2**22 + 1), TWO), "up to 4194304 features"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bs.grouped_matmul(*arguments)


def test_the_path(device, in_interpreter):
    has_fp8 = in_interpreter or (
        device == "cuda" and paths.backends.choose(torch.device(device)).arch >= 89
    )
    assert bs.matmul_path(A.to(device), B.to(device)).native == has_fp8
    for pair in (("fp8_1x128", "fp8_128x128"), ("fp8_e5m2", "fp8_row")):
        assert bs.matmul_path(*pair, device=device, grouped=True).native == has_fp8
    path = bs.matmul_path("fp8", "nvfp4", device=device, grouped=True)
    assert not path.native and ("decoded" in path.reason or "reference" in path.reason)


@each_product
def test_compiled(product):
    torch.compiler.reset()
    compiled = torch.compile(bs.grouped_matmul, fullgraph=True, backend="aot_eager")
    for rows in (30, 41):
        arguments = operands(product, ("fp8_row",) * 2, rows, [10, 20], "cpu", (16, 24))
        assert torch.equal(compiled(*arguments), bs.grouped_matmul(*arguments))
