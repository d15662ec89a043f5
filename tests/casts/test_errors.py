"""Bad input gets an error that names the cause, and nothing is written."""

import pytest
import torch
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.testing import Buffer
from tests.support.helpers import guarded, sample, untouched, zero_tensor

X = torch.ones(4, 64, dtype=torch.bfloat16)
CASTS = [bs.quantize, bs.quantize_both, bs.fake_quantize]


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize(
    ("x", "format", "error", "message"),
    [
        (X.int(), "mxfp8", TypeError, r"x's dtype must be torch.bfloat16.* got torch.int32"),
        (X.double(), "mxfp8", TypeError, "got torch.float64"),
        (X[0, 0], "mxfp8", ValueError, "x must have at least one dimension, got rank 0"),
        (X.float().numpy(), "mxfp8", TypeError, "x must be a torch.Tensor, got ndarray"),
        (
            X.to_sparse(),
            "mxfp8",
            TypeError,
            "x must be a dense tensor, got layout torch.sparse_coo",
        ),
        (X, "mxfp9", ValueError, "unknown format 'mxfp9'; the formats are mxfp8, mxfp8_e5m2"),
        (X, ["mxfp8"], TypeError, "format must be a Format or a name .* got list"),
        (X, torch.float8_e4m3fn, TypeError, "got dtype"),
    ],
)
def test_bad_input_or_format(cast, x, format, error, message):
    with pytest.raises(error, match=message):
        cast(x, format)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"direction": "both"},
            ValueError,
            "direction must be 'rowwise' or 'columnwise', got 'both'",
        ),
        ({"layout": "tiled"}, ValueError, "layout must be 'linear' or 'swizzled', got 'tiled'"),
        ({"layout": None}, ValueError, "layout must be"),
        ({"skip": 1}, TypeError, "skip must be a torch.Tensor, got int"),
        (
            {"skip": torch.zeros(1).long()},
            TypeError,
            "torch.int32 or torch.float32, got torch.int64",
        ),
        ({"skip": torch.zeros(2)}, ValueError, r"skip must have one element, got shape \(2,\)"),
        (
            {"skip": torch.zeros(1, device="meta")},
            ValueError,
            "skip must be on device cpu, got meta",
        ),
    ],
)
def test_bad_option(options, error, message):
    out = guarded(X).quantized
    with pytest.raises(error, match=message):
        bs.quantize(X, "mxfp8", out=out, **options)
    assert untouched(out)


def test_skip_needs_out():
    with pytest.raises(ValueError, match="skip= needs out="):
        bs.quantize(X, "mxfp8", skip=torch.zeros(1))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: guarded(x[:2]), r"shape \(4, 64\) for this call, got \(2, 64\)"),
        (lambda x: guarded(x.view(2, 2, 64)), r"got \(2, 2, 64\)"),
        (lambda x: guarded(x.half()), "dtype torch.bfloat16 for this call, got torch.float16"),
        (lambda x: guarded(x, "mxfp8_e5m2"), "format mxfp8 for this call, got mxfp8_e5m2"),
        (lambda x: guarded(x, direction="columnwise"), "direction rowwise for this call"),
        (lambda x: guarded(x, layout="swizzled"), "layout linear for this call, got swizzled"),
        (lambda x: guarded(x.to("meta")), "out must be on device .* got meta"),
    ],
)
def test_wrong_out_after_a_warm_call(native, wrong, message):
    x = X.to(native)
    bs.quantize(x, "mxfp8", out=guarded(x).quantized)
    out = wrong(x).quantized
    with pytest.raises(ValueError, match=message):
        bs.quantize(x, "mxfp8", out=out)
    assert untouched(out)


def test_out_of_the_wrong_type():
    out = guarded(X, layout="swizzled").quantized
    with pytest.raises(TypeError, match=r"out must be a QuantizedTensor.* got Tensor"):
        bs.quantize(X, "mxfp8", out=X.clone())
    with pytest.raises(
        TypeError, match="out must be a pair of QuantizedTensors, got QuantizedTensor"
    ):
        bs.quantize_both(X, "mxfp8", out=out)
    with pytest.raises(TypeError, match=r"out\[1\] must be a QuantizedTensor.* got NoneType"):
        bs.quantize_both(X, "mxfp8", out=(out, None))
    with pytest.raises(ValueError, match=r"out\[1\] must have direction columnwise"):
        bs.quantize_both(X, "mxfp8", out=(out, out))
    assert untouched(out)


def test_buffers_replaced_through_pytree_are_checked():
    q = pytree.tree_map(lambda leaf: leaf[:, :1].clone(), bs.quantize(X, "mxfp8", layout="linear"))
    q = pytree.tree_unflatten(
        [X.to(torch.uint8), q.scales.view(torch.uint8)], pytree.tree_structure(q)
    )
    with pytest.raises(ValueError, match=r"out.scales must have shape \(4, 2\), got \(4, 1\)"):
        bs.quantize(X, "mxfp8", out=q)
    with pytest.raises(ValueError, match=r"q.scales must have shape"):
        bs.dequantize(q)


@pytest.mark.parametrize(
    ("data_at", "scales_at", "message"),
    [
        (256, 1024, None),
        (1024, 248, None),
        (511 + 512, 0, "out.data overlaps x"),
        (257, 0, "out.data overlaps x"),
        (0, 505, "out.scales overlaps x"),
        (0, 255, "out.scales overlaps out.data"),
    ],
)
def test_overlap_is_found_to_the_byte(native, data_at, scales_at, message):
    memory = torch.full((2048,), Buffer.POISON, dtype=torch.uint8, device=native)
    x = memory[512:1024].view(torch.bfloat16).view(4, 64)
    data, scales = memory[data_at:][:256].view(4, 64), memory[scales_at:][:8].view(4, 2)
    out = bs.QuantizedTensor.from_buffers(data, scales, "mxfp8")
    if message is None:
        bs.quantize(x, "mxfp8", out=out)
        assert (data == 0x7F).all()
    else:
        with pytest.raises(ValueError, match=message):
            bs.quantize(x, "mxfp8", out=out)
        assert untouched(memory)


def test_overlap_with_an_input_that_must_be_copied(native):
    memory = torch.full((1024,), Buffer.POISON, dtype=torch.uint8, device=native)
    x = memory[:512].view(torch.bfloat16).view(2, 2, 64).transpose(0, 1)
    out = bs.QuantizedTensor.from_buffers(
        memory[:256].view(x.shape), memory[-8:].view(4, 2), "mxfp8"
    )
    with pytest.raises(ValueError, match=r"out\.data overlaps x"):
        bs.quantize(x, "mxfp8", out=out)
    assert untouched(memory)


def test_results_must_not_share_memory():
    x = sample((32, 32))
    out = guarded(x).quantized
    with pytest.raises(ValueError, match=r"out\[1\].data overlaps out\[0\].data"):
        bs.quantize_both(x, "mxfp8", layout="linear", transposed=True, out=(out, out))
    one_row = torch.empty(1, 1, dtype=torch.uint8).expand(32, 1)
    with pytest.raises(ValueError, match=r"rows of out\.scales overlap"):
        bs.quantize(x, "mxfp8", out=bs.QuantizedTensor.from_buffers(out.data, one_row, "mxfp8"))
    assert untouched(out)


@pytest.mark.parametrize("start", [0, 1])
def test_freed_storage(native, start):
    """FSDP leaves parameters in this state between their uses."""
    x = X.to(native, copy=True)[start:]
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        bs.quantize(x, "mxfp8")


def test_zeros_without_memory(native):
    with pytest.raises(ValueError, match="ZeroTensors"):
        bs.quantize(zero_tensor(X.to(native)), "mxfp8")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": torch.float64}, TypeError, "dtype must be torch.bfloat16"),
        ({"out": torch.empty(4, 64).long()}, TypeError, "out's dtype must be"),
        ({"out": torch.empty(4, 64), "dtype": torch.half}, ValueError, "out must have dtype"),
        ({"out": torch.empty(4, 32)}, ValueError, r"out must have shape \(4, 64\), got \(4, 32\)"),
        ({"out": torch.empty(64, 4).T}, ValueError, "out must be contiguous"),
        ({"out": torch.empty(4, 64)._neg_view()}, ValueError, "out must not be a negated view"),
        ({"out": torch.empty(4, 64, device="meta")}, ValueError, "out must be on device cpu"),
        (
            {"out": torch.empty(4, 64, requires_grad=True)},
            ValueError,
            "must not require a gradient",
        ),
        ({"out": [0.0]}, TypeError, "out must be a torch.Tensor, got list"),
    ],
)
def test_bad_decode(options, error, message):
    q = bs.quantize(X, "mxfp8")
    bs.dequantize(q, out=torch.empty(4, 64))
    with pytest.raises(error, match=message):
        bs.dequantize(q, **options)


def test_decode_of_a_tensor_or_onto_its_codes():
    with pytest.raises(TypeError, match="q must be a QuantizedTensor, got Tensor"):
        bs.dequantize(X)
    out = torch.zeros(4, 64)
    codes = out.view(torch.uint8)[1].view(4, 64)
    q = bs.QuantizedTensor.from_buffers(codes, torch.ones(4, 2, dtype=torch.uint8), "mxfp8")
    with pytest.raises(ValueError, match=r"out overlaps q\.data"):
        bs.dequantize(q, out=out)


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((), {}, ValueError, "at least one size"),
        ((4, -1), {}, ValueError, "no negative one"),
        (64, {}, TypeError, "shape must be a sequence of integers, got 64"),
        ((4, 6.0), {}, TypeError, "shape must be a sequence of integers"),
        ((4, 64), {"dtype": torch.uint8}, TypeError, "dtype must be"),
        ((4, 64), {"layout": "flat"}, ValueError, "layout must be"),
    ],
)
def test_bad_empty(shape, options, error, message):
    with pytest.raises(error, match=message):
        bs.empty(shape, "mxfp8", **options)
