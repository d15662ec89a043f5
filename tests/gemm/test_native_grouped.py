"""What `scaled_grouped_mm` is given on GPUs that are not at hand, with a model in its place."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import blockscale as bs
from blockscale.layouts import round_up
from blockscale.ops.gemm import paths
from blockscale.ops.planning import plans
from blockscale.testing import use_backend
from tests.gemm.operands import shifted
from tests.gemm.test_grouped import SIZES, check, each_product, operands
from tests.support.experts import batch, experts, step
from tests.support.nn import relative_error

SCALED_GROUPED_MM = F.scaled_grouped_mm
BLACKWELL = paths.Gpu(100, (13, 0), True, True)
PAIRS = [("mxfp8",) * 2, ("mxfp4",) * 2, ("nvfp4", "nvfp4_16x16"), ("nvfp4_16x16", "nvfp4")]
each_pair = pytest.mark.parametrize("pair", PAIRS, ids="-".join)
#: Neither fills the swizzle's tiles.
SIDES = 96, 160
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def elements(codes):
    if codes.dtype == torch.float8_e4m3fn:
        return codes.double()
    data = codes.view(torch.uint8).long()
    return torch.cat([E2M1, -E2M1])[torch.stack([data & 15, data >> 4], -1).flatten(-2)]


def scaled(values, scales, start, length):
    """By the 128x4 tiles from `start` on, and where the next ones start."""
    rows, blocks = len(values), values.shape[1] // length
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = row // 128 * (round_up(blocks, 4) // 4) + block // 4
    places = start + 512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    end = start + round_up(rows, 128) * round_up(blocks, 4)
    assert end <= scales.numel()
    return values * scales.flatten().double()[places].repeat_interleave(length, 1), end


def check_on_meta(a, b, scales_a, kinds, scales_b, swizzles, offs):
    """By torch's own rules, as far as it has them in Python."""
    a, b, scales_a, scales_b, offs = torch.utils._pytree.tree_map(
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
        (a, b, scales_a, scales_b, offs),
    )
    if torch.__version__ >= "2.16":
        SCALED_GROUPED_MM(a, b, scales_a, kinds, scales_b, kinds, swizzles, swizzles, offs=offs)
    if a.dtype == torch.float8_e4m3fn:
        torch._scaled_grouped_mm(a, b, *scales_a, *scales_b, offs)


def modelled(a, b, scales_a, kinds, scales_b, kinds_b, swizzles, swizzles_b, *, offs):
    """With the checks and the offsets of torch's and MSLK's source. What they skip is NaN."""
    check_on_meta(a, b, scales_a, kinds, scales_b, swizzles, offs)
    is_nvfp4 = scales_a[0].dtype == torch.float8_e4m3fn
    length, count, ends = 16 if is_nvfp4 else 32, len(offs), offs.tolist()
    levels = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    assert kinds == kinds_b == (levels if is_nvfp4 else [F.ScalingType.BlockWise1x32])
    assert swizzles[0] == swizzles_b[0] == F.SwizzleType.SWIZZLE_32_4_4
    assert offs.dtype == torch.int32 and count <= 1024 and ends[-1] > 0
    for tensor in a, b.mT, scales_a[0], scales_b[0]:
        assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    assert a.shape[1] == b.shape[-2] and a.shape[1] % 16 == b.shape[-1] % 16 == 0
    assert scales_a[0].dim() == scales_b[0].dim() == 2 and len(scales_a[0]) >= len(a)
    alphas = scales_a[1] * scales_b[1] if is_nvfp4 else torch.ones(count)
    assert alphas.shape == (count,)

    left, right, width = elements(a), elements(b.mT), b.shape[-1]
    if b.dim() == 3:
        assert scales_b[0].shape == (
            count,
            round_up(width, 128) * round_up(left.shape[1] // length, 4),
        )
    else:
        assert len(scales_b[0]) >= width
    out = torch.full((len(a), width) if b.dim() == 3 else (count, len(a), width), torch.nan)
    a_start = b_start = 0
    for group, (top, bottom) in enumerate(itertools.pairwise([0, *ends])):
        assert top <= bottom <= left.shape[b.dim() == 2]
        if b.dim() == 3:
            x, w, target = left[top:bottom], right[group], out[top:bottom]
        else:
            assert bottom % 32 == 0
            x, w, target = left[:, top:bottom], right[:, top:bottom], out[group]
        x, a_start = scaled(x, scales_a[0], a_start, length)
        w, b_start = scaled(w, scales_b[0], b_start, length)
        if top < bottom:
            target.copy_(x @ w.T * alphas[group])
    return out.bfloat16()


@pytest.fixture
def calls(monkeypatch):
    """Takes the CPU for a Blackwell GPU, and lists the calls of its grouped GEMM."""
    made = []
    monkeypatch.setattr(paths, "gpu_of", lambda device: BLACKWELL)
    monkeypatch.setattr(F, "scaled_grouped_mm", lambda *a, **k: made.append(a) or modelled(*a, **k))
    plans.cache.clear()
    yield made
    plans.cache.clear()


@each_pair
@each_product
@pytest.mark.parametrize("case", SIZES)
def test_any_sizes(pair, product, case, calls):
    a, b, sizes = operands(product, pair, *SIZES[case], "cpu", SIDES)
    assert bs.matmul_path(a, b).native
    check(a, b, sizes)
    assert len(calls) == (2 if a.shape[0] else 0)


@each_pair
@each_product
@pytest.mark.parametrize("in_groups", [False, True])
def test_other_layouts_and_addresses(pair, product, in_groups, calls):
    a, b, sizes = operands(product, pair, *SIZES["uneven"], "cpu", SIDES, in_groups)
    for change in (lambda q: q), bs.swizzle, lambda q: shifted(bs.swizzle(q)):
        check(change(a), change(b), sizes.int())
    is_native = in_groups or product != "dw"
    assert len(calls) == 6 * is_native
    assert bs.matmul_path(a, b, grouped=True).native == is_native


@each_product
def test_a_cast_in_other_groups_gives_nan(product, calls):
    a, b, _ = operands(product, PAIRS[0], 256, [5, 200, 51], "cpu", SIDES)
    y = bs.grouped_matmul(a, b, torch.tensor([6, 199, 41]))
    assert y[:246].isnan().all() and not y[246:].any() and calls


@pytest.mark.parametrize(
    ("reason", "changes"),
    [
        ("no bias", {"has_bias": True}),
        ("a bf16 result", {"dtype": torch.float16}),
        ("multiples of 32", {"sides": (48, 64)}),
        ("at most 1024 groups", {"sizes": [1] * 1025, "sides": (32, 32)}),
        ("no grouped GEMM for mxfp8 by mxfp4", {"pair": ("mxfp8", "mxfp4")}),
        ("no grouped GEMM for mxfp8 by fp8", {"pair": ("mxfp8", "fp8")}),
        ("no grouped GEMM for mxfp8_e5m2", {"pair": ("mxfp8_e5m2", "mxfp8")}),
        ("built with MSLK", {"gpu": BLACKWELL._replace(has_mslk=False)}),
        ("are decoded", {"gpu": BLACKWELL._replace(arch=120)}),
    ],
)
def test_all_else_is_decoded(reason, changes, calls, monkeypatch):
    monkeypatch.setattr(paths, "gpu_of", lambda device: changes.get("gpu", BLACKWELL))
    pair, sides = changes.get("pair", PAIRS[0]), changes.get("sides", SIDES)
    a, b, sizes = operands("y", pair, 9, changes.get("sizes", [4, 5]), "cpu", sides)
    bias = torch.randn(2, sides[1]) if "has_bias" in changes else None
    dtype = changes.get("dtype", torch.bfloat16)
    check(a, b, sizes, bias, dtype)
    path = bs.matmul_path(a, b, out_dtype=dtype if bias is None else torch.float32)
    assert not (calls or path.native) and reason in path.reason


@pytest.mark.parametrize(("release", "is_native"), [("2.11.0", False), ("2.14.1", True)])
def test_sm_103_needs_a_build_that_has_its_code(release, is_native, monkeypatch):
    monkeypatch.setattr(paths, "gpu_of", lambda device: BLACKWELL._replace(arch=103))
    monkeypatch.setattr(torch, "__version__", release)
    assert bs.matmul_path("nvfp4", "nvfp4_16x16", grouped=True).native == is_native


def test_the_reference_backend_takes_the_place_of_the_gemm(calls):
    a, b, sizes = operands("y", PAIRS[0], *SIZES["uneven"], "cpu", SIDES)
    with use_backend("reference"):
        check(a, b, sizes)
        assert not (calls or bs.matmul_path(a, b).native)


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("form", ["gated", "transposed"])
def test_all_six_products_of_experts_take_it(recipe, form, calls, monkeypatch):
    module, inputs = experts(recipe, form, sides=(4, 96, 64)), batch(70, 96)
    actual = step(module, *inputs)
    assert len(calls) == 6
    monkeypatch.setattr(paths, "gpu_of", lambda device: None)
    plans.cache.clear()
    for a, e in zip(actual, step(module, *inputs), strict=True):
        assert relative_error(a.float(), e.float()) < 0.01


@pytest.mark.cuda
@each_product
def test_the_preparation_on_a_gpu(product, calls, monkeypatch):
    def on_the_cpu(*arguments, offs):
        moved = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments)
        return calls.append(moved) or modelled(*moved, offs=offs.cpu()).cuda()

    monkeypatch.setattr(F, "scaled_grouped_mm", on_the_cpu)
    check(*operands(product, PAIRS[0], *SIZES["rows past the groups"], "cuda", SIDES))
    assert len(calls) == 2


@pytest.mark.cuda
@each_pair
@each_product
def test_the_gemm_itself(pair, product):
    if not bs.matmul_path(*pair, device="cuda", grouped=True).native:
        pytest.skip("needs sm_10x, and a torch built with MSLK")
    for rows, sizes in SIZES.values():
        check(*operands(product, pair, rows, sizes, "cuda", SIDES))
