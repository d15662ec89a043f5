"""What `scaled_mm` is given on GPUs that are not at hand, with a model in its place."""

import itertools

import pytest
import torch
from torch.nn.functional import ScalingType

import blockscale as bs
from blockscale import torch_private
from blockscale.formats import FORMATS
from blockscale.ops.gemm import paths
from blockscale.ops.planning import plans
from blockscale.testing import use_backend
from tests.gemm.operands import NATIVE_PAIRS, SIZES, operands, shifted
from tests.support.nn import assert_product, values

SCALED_MM = torch_private.scaled_mm


def modelled_scaled_mm(a, b, *arguments):
    """What `scaled_mm` is documented to compute, after torch's own check of its arguments."""
    scales_a, kinds_a, _, scales_b, kinds_b, _, bias, dtype = arguments
    # For MXFP4 torch's shape rule counts bytes along K where its CUDA source counts codes.
    if a.dtype != torch.float4_e2m1fn_x2 or kinds_a[0] == ScalingType.BlockWise1x16.value:
        on_meta = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
            (a, b, *arguments),
        )
        SCALED_MM(*on_meta)
    assert a.shape[1] % 16 == b.shape[1] % 16 == 0
    assert bias is None or bias.dtype == dtype != torch.float32

    def decoded(codes, scales, kinds):
        (lines, width), kinds = codes.shape, [ScalingType(kind) for kind in kinds]
        if kinds[0] in (ScalingType.BlockWise1x32, ScalingType.BlockWise1x16):
            format = next(
                f
                for f in FORMATS.values()
                if (f.element.dtype, f.scale_dtype) == (codes.dtype, scales[0].dtype)
            )
            tensor_scale = (*scales, torch.ones(()))[1] if format.has_tensor_scale else None
            options = {"layout": "swizzled", "tensor_scale": tensor_scale}
            return values(bs.QuantizedTensor.from_buffers(codes, scales[0], format, **options))
        (scale,) = scales
        if kinds[0] == ScalingType.BlockWise128x128:
            scale = scale.T.repeat_interleave(128, 0)
        if kinds[0] in (ScalingType.BlockWise128x128, ScalingType.BlockWise1x128):
            return codes.double() * scale.repeat_interleave(128, 1)[:lines, :width]
        return codes.double() * scale.reshape(-1, 1)

    product = decoded(a, scales_a, kinds_a) @ decoded(b.t(), scales_b, kinds_b).T
    return (product if bias is None else product + bias).to(dtype)


@pytest.fixture
def pretend(monkeypatch):
    """Sends every product on the CPU to `scaled_mm`, and gives the list of its calls."""

    def install(scaled_mm, takes_tensor_scales=True):
        gpu, calls = paths.Gpu(100, (13, 2), True, takes_tensor_scales), []
        monkeypatch.setattr(paths, "gpu_of", lambda device: gpu)
        if takes_tensor_scales:  # no one GPU has the GEMMs of all pairs
            monkeypatch.setattr(paths, "choose", lambda *call: paths.Path(True, ""))
        monkeypatch.setattr(torch_private, "scaled_mm", lambda *a: calls.append(a) or scaled_mm(*a))
        plans.cache.clear()
        return calls

    yield install
    plans.cache.clear()


@pytest.mark.parametrize("pair", NATIVE_PAIRS, ids="-".join)
def test_the_arguments_of_every_gpus_call(pair, pretend):
    calls = pretend(modelled_scaled_mm)
    layouts = ("linear", "swizzled") if bs.get_format(pair[0]).has_byte_scales else ("linear",)
    for sizes, layout in itertools.product(SIZES, layouts):
        bs.matmul(*operands(pair, sizes, "cpu", layout))  # so that the next call takes shortcuts
        a, b = operands(pair, sizes, "cpu", layout)
        assert_product(bs.matmul(a, b), values(a), values(b))
        bias = torch.randn(sizes[1])
        assert_product(bs.matmul(a, b, bias, torch.float32), values(a), values(b), bias)
    assert len(calls) == 3 * len(SIZES) * len(layouts)


def test_the_reference_backend_takes_the_place_of_a_gemm(pretend):
    calls = pretend(modelled_scaled_mm)
    a, b = operands(("fp8", "fp8"), SIZES[1], "cpu")
    with use_backend("reference"):
        assert_product(bs.matmul(a, b), values(a), values(b))
        assert not (calls or bs.matmul_path(a, b).native)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_nvfp4_on_a_gemm_that_loses_its_tensor_scales(dtype, pretend):
    """As one does that ignores them, or that finds another stream's in their place."""

    def faulty(a, b, scales_a, kinds_a, swizzles_a, scales_b, *others):
        scales_a, scales_b = ([s[0], *map(torch.ones_like, s[1:])] for s in (scales_a, scales_b))
        return modelled_scaled_mm(a, b, scales_a, kinds_a, swizzles_a, scales_b, *others)

    calls = pretend(faulty, takes_tensor_scales=False)
    cases = list(itertools.product(SIZES, (None, dtype, torch.float32)))
    for sizes, bias_dtype in cases:
        a, b = operands(("nvfp4", "nvfp4_16x16"), sizes, "cpu", "swizzled")
        bias = bias_dtype and torch.randn(sizes[1], dtype=bias_dtype)
        y = bs.matmul(a, b, bias, dtype)
        assert (y.dtype, y.is_contiguous()) == (dtype, True)
        assert_product(y, values(a), values(b), bias)
    assert len(calls) == len(cases)
    assert "take a pass over its fp32 result" in bs.matmul_path(a, b).reason


@pytest.mark.parametrize("pair", NATIVE_PAIRS, ids="-".join)
def test_a_plan_copies_buffers_that_come_at_odd_addresses(pair, pretend):
    def checked(a, b, scales_a, kinds_a, swizzles_a, scales_b, *others):
        assert not any(t.data_ptr() % 16 for t in (a, b, scales_a[0], scales_b[0]))
        return modelled_scaled_mm(a, b, scales_a, kinds_a, swizzles_a, scales_b, *others)

    calls = pretend(checked)
    a, b = operands(pair, SIZES[0], "cpu", "swizzled")
    moved = shifted(a), shifted(b)
    first, *others = (bs.matmul(*both) for both in (moved, (a, b), moved, (a, b)))
    assert all(torch.equal(first, other) for other in others)
    left, right, left_scales, _, _, right_scales, *_ = calls[-1]
    assert (left.data_ptr(), right.data_ptr()) == (a.data.data_ptr(), b.data.data_ptr())
    assert left_scales[0].data_ptr() == a.scales.data_ptr()
    assert right_scales[0].data_ptr() == b.scales.data_ptr() or pair == ("fp8_row", "fp8")
