"""Scales of whole tensors: `amax`, `amax=` and delayed scaling."""

import pytest
import torch

import blockscale as bs
from blockscale.ops.casts.delayed import choose_scale
from blockscale.reference import hadamard
from blockscale.testing import Buffer, assert_same_bytes, reference_dequantize, reference_quantize
from tests.support.cases import kernels_only
from tests.support.helpers import (
    DIRECTIONS,
    DTYPES,
    RAGGED,
    TURNS,
    WHOLE_TILES,
    cast,
    check_cast,
    check_results,
    check_round_trip,
    guarded_results,
    sample,
    scalar,
    untouched,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_amax_is_over_finite_elements(device, dtype):
    x = sample(WHOLE_TILES, dtype)
    x[5, 6:9] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_same_bytes(bs.amax(x.to(device)), x[x.isfinite()].abs().max().float())
    info = torch.finfo(dtype)
    for value, expected in [(-0.0, 0.0), (torch.nan, 0.0), (-info.max, info.max)]:
        assert_same_bytes(bs.amax(x.fill_(value).to(device)), scalar(expected))
    x.zero_()[9, 9] = -info.tiny * info.eps
    assert_same_bytes(bs.amax(x.to(device)), scalar(info.tiny * info.eps))


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[1:-1:2, 1:-1:3]], ids=["all", "T", "steps"]
)
def test_amax_reads_every_corner_and_nothing_else(shape_device, view):
    """Each call finds less than the last one, so nothing may be left over from that."""
    for corner, value in [((0, 0), 64.0), ((0, -1), -32.0), ((-1, 0), 16.0), ((-1, -1), -8.0)]:
        x = view(torch.full(RAGGED, 1000.0, dtype=torch.bfloat16, device=shape_device))
        x.fill_(1)[corner] = value
        assert_same_bytes(bs.amax(x), scalar(abs(value)))


@pytest.mark.parametrize("shape", [(0,), (4, 0), (0, 16)], ids=str)
def test_amax_of_nothing_is_zero(native, shape):
    x = torch.empty(shape, device=native)
    for transformed in (False, True):
        assert_same_bytes(bs.amax(x, transformed), scalar(0.0))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_amax_after_the_transform(shape_device, direction):
    x = sample((48, 80))
    lines = x.float() if direction == "rowwise" else x.float().T
    expected = hadamard.forward(lines, x.dtype).abs().max()
    assert_same_bytes(bs.amax(x.to(shape_device), True, direction), expected)


def test_amax_carries_no_gradient(native):
    assert not bs.amax(torch.nn.Parameter(sample(WHOLE_TILES, device=native))).requires_grad


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_its_own_amax_changes_nothing_and_a_pair_is_kept_apart(device, format):
    x = sample(WHOLE_TILES, device=device)
    check_results(cast("both", x, format, amax=bs.amax(x).view(1)), "both", x, format)
    check_cast("both", x, format, amax=(scalar(100.0, device), scalar(3000.0, device)))


@kernels_only
@pytest.mark.parametrize("format", ["nvfp4", "nvfp4_16x16", "nvfp4_4over6", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize("amax", [torch.nan, torch.inf, -torch.inf])
def test_an_amax_that_is_not_finite_decodes_to_nan(device, in_interpreter, amax, format):
    x = sample((64, 64) if in_interpreter else (128, 128), TURNS[format].dtype)
    x[:32] = 0
    for q in check_cast("both", x.to(device), format, amax=scalar(amax, device)):
        assert reference_dequantize(q.to("cpu")).isnan().all()


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_the_sign_of_an_amax_is_ignored(device, format):
    x = sample((128, 128), device=device)
    results = cast("both", x, format, amax=scalar(-300.0, device))
    check_results(results, "both", x, format, amax=scalar(300.0))


DELAYED = [("fp8", "rowwise", WHOLE_TILES), ("fp8_e5m2", "both_transposed", RAGGED)]


@pytest.mark.interpreted
@pytest.mark.parametrize(("format", "call", "shape"), DELAYED, ids=str)
def test_delayed_scaling(device, format, call, shape):
    """`amax_out` is only ever raised, and by the input before it is scaled or clipped."""
    memory = Buffer(4, device)
    amax_out = memory.device_view(torch.float32).zero_()
    for scale, largest, expected in [(1.0, 9, 9), (0.37, -7, 9), (12345.0, -50, 50)]:
        x = torch.randn(shape).to(TURNS[format].dtype)
        x[0, :2], x[-1, -1] = torch.tensor([torch.nan, -torch.inf]), largest
        x, scale = x.to(device), scalar(scale, device)
        version = amax_out._version
        results = cast(call, x, format, scale=scale, amax_out=amax_out)
        check_results(results, call, x, format, scale=scale)
        assert amax_out.item() == expected and amax_out._version > version
        assert all(q.scales.item() == (1 / scale.cpu().double()).float() for q in results)
    memory.check_guards()


@pytest.mark.interpreted
@pytest.mark.not_on("cuda", "sm80")  # where the tests of layers have many such cases
def test_a_delayed_scale_is_the_stored_one_or_else_that_of_the_values(shape_device):
    x, format = torch.ones(5, 70, dtype=torch.bfloat16, device=shape_device), bs.get_format("fp8")
    x[-1, -1] = -7
    for stored, scale, seen in [(3.0, 3.0, 0.0), (0.0, 64.0, 7.0)]:
        chosen = choose_scale(x, format, scalar(stored, shape_device))
        assert_same_bytes(chosen, (scalar(scale), scalar(seen)))


@kernels_only
@pytest.mark.parametrize("scale", [3.0, 0.0, 2.0**-140, 3e38, torch.inf, torch.nan])
def test_any_scale_without_amax_out(device, scale):
    x = sample(WHOLE_TILES)
    x[0, :3] = torch.tensor([0.0, torch.nan, torch.inf])
    (q,) = check_cast("rowwise", x.to(device), "fp8", scale=scalar(scale, device))
    assert not reference_dequantize(q.to("cpu"))[0, 1:3].isfinite().any()


def test_skip_leaves_amax_out_too(shape_device):
    x = sample(WHOLE_TILES, device=shape_device)
    outs = [out.quantized for out in guarded_results("rowwise", x, "fp8")]
    scale, amax_out, skip = (scalar(value, shape_device) for value in (2.0, 0.0, 1.0))
    assert untouched(cast("rowwise", x, "fp8", out=outs, scale=scale, amax_out=amax_out, skip=skip))
    assert amax_out.item() == 0
    cast("rowwise", x, "fp8", out=outs, scale=scale, amax_out=amax_out, skip=skip.zero_())
    check_results(outs, "rowwise", x, "fp8", scale=scale)
    assert amax_out.item() == x.abs().max().item()


def test_round_trips_with_given_scales(shape_device):
    x = sample(WHOLE_TILES, device=shape_device)
    check_round_trip(x, "nvfp4", amax=scalar(100.0, shape_device))
    scale, amax_out = scalar(3.0, shape_device), scalar(0.0, shape_device)
    y = bs.fake_quantize(x, "fp8", scale=scale, amax_out=amax_out)
    assert_same_bytes(y, reference_dequantize(bs.quantize(x, "fp8", scale=scale).to("cpu")))
    assert amax_out.item() == x.abs().max().item()


def test_delayed_scaling_of_an_empty_tensor(native):
    scale, amax_out = scalar(4.0, native), scalar(3.0, native)
    q = bs.quantize(torch.empty(0, 8, device=native), "fp8", scale=scale, amax_out=amax_out)
    assert (q.scales.item(), amax_out.item()) == (0.25, 3.0)


@pytest.mark.parametrize("shape", [(128, 256), (3, 11, 149), (0, 32)])
def test_maxima_of_lines_serve_a_cast_of_a_part(device, shape):
    whole = sample((*shape[:-1], 2 * shape[-1]), device=device)
    x, matrix = whole[..., : shape[-1]].contiguous(), whole.flatten(end_dim=-2)
    rows = bs.amax(whole, per_line=True)
    columns = bs.amax(x, direction="columnwise", per_line=True)
    assert torch.equal(rows, matrix.abs().amax(1).float())
    expected = reference_quantize(whole, "fp8_row")
    pair = bs.quantize_both(x, "fp8_row", transposed=True, amax=(rows, columns))
    for q in (pair[0], bs.quantize(x, "fp8_row", amax=rows)):
        assert_same_bytes(q.scales, expected.scales)
        assert_same_bytes(q.data, expected.data[..., : shape[-1]])
    assert_same_bytes(pair[1], reference_quantize(x.flatten(end_dim=-2).T, "fp8_row"))


def test_maxima_of_lines_are_checked():
    x = sample((4, 32))
    for amax, message in (
        (torch.ones(32), "of 4, one for each row"),
        (torch.ones(8)[::2], "contig"),
    ):
        with pytest.raises(ValueError, match=message):
            bs.quantize(x, "fp8_row", amax=amax)
    with pytest.raises(ValueError, match="must be a pair"):
        bs.quantize_both(x, "fp8_row", amax=torch.ones(4))


@pytest.mark.interpreted
@pytest.mark.parametrize("per_line", [False, True])
def test_both_directions_into_a_given_vector(shape_device, per_line):
    x = sample((48, 80), device=shape_device)
    parts = bs.amax(x, per_line=per_line), bs.amax(x, True, "columnwise", per_line=per_line)
    expected = torch.cat([part.view(-1) for part in parts])
    out = torch.full_like(expected, 1e9)
    assert bs.amax(x, True, "both", per_line=per_line, out=out) is out
    assert torch.equal(out, expected)
    with pytest.raises(ValueError, match=f"have {len(out)} elements"):
        bs.amax(x, True, "both", per_line=per_line, out=out[1:])


def test_a_warm_call_still_refuses_bad_arguments(native):
    x, out = torch.randn(16, 16, device=native), torch.empty(2, device=native)
    bs.amax(x, True, "both", out=out)
    with pytest.raises(TypeError, match="hadamard must be True, False or 'unsigned'"):
        bs.amax(x, 1.0, "both", out=out)
    for bad in (out[:1], out.double(), out.to("meta"), out[:1].expand(2), [0.0, 0.0]):
        with pytest.raises((TypeError, ValueError), match="out must"):
            bs.amax(x, True, "both", out=bad)
