"""Transformer Engine's quantizers: their options, their destinations and their refusals."""

import copy
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch

import blockscale as bs
import blockscale.te as te
from blockscale.testing import assert_same_bytes, reference_dequantize, reference_quantize
from tests.support.helpers import as_bytes, sample, scalar
from tests.support.te import E4M3, E5M2, QUANTIZERS, RHT, assert_same_buffers

BUFFERS = "_rowwise_data", "_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv"
X, SIZES = torch.ones(32, 32), torch.tensor([32])


@pytest.mark.parametrize(
    ("dtype", "fp8_dtype", "rowwise", "columnwise"),
    [
        (torch.bfloat16, E4M3, True, True),
        (torch.bfloat16, E4M3, False, True),
        (torch.bfloat16, E5M2, True, False),
        pytest.param(torch.float16, E4M3, True, False, marks=pytest.mark.slow),
        pytest.param(torch.float16, E5M2, False, True, marks=pytest.mark.slow),
        pytest.param(torch.float16, E5M2, True, True, marks=pytest.mark.slow),
    ],
)
def test_a_script_for_transformer_engine(native, dtype, fp8_dtype, rowwise, columnwise):
    quantizer = te.MXFP8Quantizer(fp8_dtype=fp8_dtype, rowwise=rowwise, columnwise=columnwise)
    x = torch.randn(96, 160, dtype=dtype, device=native)
    first, second = (quantizer.make_empty(x.shape, dtype=dtype, device=native) for _ in range(2))
    assert quantizer.update_quantized(x, first) is first
    quantizer.update_quantized(-x, second)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(first, second)
    quantizer.update_quantized(x, second)
    for name in BUFFERS:
        assert (getattr(first, name) is not None) == (rowwise if "_row" in name else columnwise)
        torch.testing.assert_close(getattr(first, name), getattr(second, name), rtol=0, atol=0)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, x, rtol=0.13, atol=1e-3)


@pytest.mark.parametrize(
    ("format", "shapes"),
    [
        ("mxfp8", [(2, 80, 288), (256, 12), (2, 80, 288), (8, 384)]),
        ("nvfp4", [(2, 80, 144), (256, 20), (288, 80), (384, 12)]),
        ("fp8_1x128", [(2, 80, 288), (3, 160), (288, 2, 80), (2, 288)]),
        ("fp8_128x128", [(2, 80, 288), (2, 4), (288, 2, 80), (3, 4)]),
    ],
)
def test_shapes(format, shapes):
    quantizer = QUANTIZERS[format]()
    q = quantizer.make_empty((2, 80, 288), device="cpu")
    assert [getattr(q, name).shape for name in BUFFERS] == shapes
    assert (q.shape, q.dtype, q.device.type) == ((2, 80, 288), torch.float32, "cpu")
    assert quantizer.get_columnwise_shape(q.shape) == (
        (288, 160) if format == "nvfp4" else shapes[2]
    )
    assert quantizer.is_quantizable(torch.ones(128, 256))
    assert not any(quantizer.is_quantizable(torch.ones(shape)) for shape in [(128,), (128, 8)])


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8"])
def test_the_destination_follows_the_quantizer(format):
    x, quantizer = sample((48, 160)), QUANTIZERS[format]()
    q = quantizer(sample(x.shape))
    steps = [(False, True, True), (True, True, False), (True, False, True), (True, True, True)]
    for turn, (rowwise, columnwise, swizzled) in enumerate(steps * 2):
        quantizer.set_usage(rowwise=rowwise, columnwise=columnwise)
        quantizer.optimize_for_gemm = swizzled
        vars(quantizer).update(RHT if format == "nvfp4" and turn % 3 else {"with_rht": False})
        assert_same_buffers(quantizer.update_quantized(x, q), quantizer(x))


def test_a_replaced_buffer_is_written():
    x, quantizer = sample((32, 64)), te.NVFP4Quantizer()
    q = quantizer(x * 2)
    q._rowwise_data = data = torch.zeros_like(q._rowwise_data)
    q._amax_columnwise = amax = torch.zeros(1)
    assert_same_buffers(q.quantize_(x), quantizer(x))
    assert q._rowwise_data is data and q._amax_columnwise is amax
    data.data = torch.zeros_like(data)
    assert_same_buffers(q.quantize_(x), quantizer(x))


def test_a_tensor_keeps_the_quantizer_that_last_wrote_it():
    first, second = (te.Float8Quantizer(scalar([s]), scalar([0.0]), E4M3) for s in (1.0, 2.0))
    assert second.update_quantized(X, first(X)).quantize_(X)._scale_inv == 0.5


@pytest.mark.parametrize("options", [{}, RHT])
def test_noop_flag(native, options):
    x, quantizer = sample((32, 64), device=native), te.NVFP4Quantizer(**options)
    q, flag = quantizer(x), scalar([1.0], native)
    assert_same_buffers(quantizer.update_quantized(x * 3, q, noop_flag=flag), quantizer(x))
    assert_same_buffers(te.quantize(x * 3, quantizer, q, flag - 1), quantizer(x * 3))


def test_the_transform_has_its_own_maximum(native):
    x = sample((32, 64), device=native)
    q = te.NVFP4Quantizer(**RHT)(x)
    assert_same_bytes(q._amax_columnwise, bs.amax(x, True, "columnwise").view(1))
    q.update_usage(rowwise_usage=False)
    expected = reference_quantize(x, "nvfp4", direction="columnwise", hadamard=True)
    assert_same_bytes(q.dequantize(), reference_dequantize(expected))
    with pytest.raises(ValueError, match="with_post_rht_amax"):
        te.NVFP4Quantizer(with_rht=True)(x)


def test_scaling_options(native):
    x, scale, amax = sample((32, 64), device=native), scalar([0.5], native), scalar([0.0], native)
    q = te.Float8Quantizer(scale, amax, E4M3)(x)
    assert_same_bytes(q._data, as_bytes(reference_quantize(x, "fp8", scale=scale).data))
    assert q._scale_inv.tolist() == [2.0] and amax == x.abs().max()
    assert torch.equal(q._transpose, q._data.T) and not q._transpose_invalid
    q = te.Float8CurrentScalingQuantizer(E4M3, native, amax_epsilon=896.0)(x * 0)
    assert q._scale_inv.tolist() == [2.0]
    stochastic = te.NVFP4Quantizer(stochastic_rounding=True, columnwise=False)
    assert not torch.equal(stochastic(x)._rowwise_data, stochastic(x)._rowwise_data)


def test_maxima_are_reduced_over_the_group(monkeypatch):
    def all_reduce(tensor, op, group):
        assert (op, group) == (torch.distributed.ReduceOp.MAX, "group")
        tensor.fill_(896.0)

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    x, options = torch.ones(32, 32), {"with_amax_reduction": True, "amax_reduction_group": "group"}
    assert te.Float8CurrentScalingQuantizer(E4M3, "cpu", **options)(x)._scale_inv == 2
    q = te.NVFP4Quantizer(**options)(x)
    assert q._amax_rowwise == 896
    assert_same_bytes(q.dequantize(), bs.fake_quantize(x, "nvfp4", amax=scalar(896.0)))


def test_a_process_group_is_shared_by_copies_and_not_saved(one_rank):
    group = torch.distributed.group.WORLD
    quantizer = te.NVFP4Quantizer(with_amax_reduction=True, amax_reduction_group=group)
    for quantizer.internal in (False, True):
        q = quantizer(X)
        assert copy.deepcopy(q).quantize_(X)._quantizer.amax_reduction_group is group
        torch.save(q, file := io.BytesIO())
        file.seek(0)
        assert_same_buffers(loaded := torch.load(file), q)
        with pytest.raises(RuntimeError, match="set its amax_reduction_group"):
            loaded.quantize_(X)


@pytest.mark.slow
def test_it_runs_inside_a_compiled_function():
    x, quantizer = sample((32, 64)), te.MXFP8Quantizer(E4M3)
    compiled = torch.compile(lambda x: quantizer(x * 2).dequantize() + 1, backend="aot_eager")
    assert_same_bytes(compiled(x), bs.fake_quantize(x * 2, "mxfp8") + 1)


def test_bad_arguments_change_nothing():
    quantizer = te.MXFP8Quantizer(E4M3)
    q = quantizer(X)
    quantizer.set_usage(columnwise=False)
    for src, dst, options, error, message in (
        (X[:16], q, {}, ValueError, "dst's shape"),
        (X.int(), q, {}, TypeError, "dtype"),
        (X.to("meta"), q, {}, ValueError, "device"),
        (X, X, {}, TypeError, "dst must be a MXFP8Tensor"),
        (X, q, {"noop_flag": X}, ValueError, "noop_flag must have one element"),
    ):
        with pytest.raises(error, match=message):
            quantizer.update_quantized(src, dst, **options)
    assert_same_buffers(q, te.MXFP8Quantizer(E4M3)(X))
    with pytest.raises(ValueError, match="kFloat8E4M3"):
        te.MXFP8Quantizer(te.DType.kFloat16)


def test_a_late_refusal_changes_nothing():
    bad_scale = te.Float8Quantizer(X[0], X[1, :1], E5M2, columnwise=False)
    for format, other in (
        ("nvfp4", te.NVFP4Quantizer(with_rht=True, rowwise=False)),
        ("fp8", bad_scale),
    ):
        q, other.optimize_for_gemm = QUANTIZERS[format]()(X), True
        before = vars(q._whole).copy()
        with pytest.raises(ValueError, match=r"with_post_rht_amax|scale must have one element"):
            other.update_quantized(-X, q)
        assert vars(q._whole).keys() == before.keys() and torch.equal(q, X)
        assert all(value is before[name] for name, value in vars(q._whole).items())


def test_the_profiling_example(native, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["profile", "--shape", "96", "160", "--device", native])
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/profile_mxfp8.py"), run_name="__main__"
    )
    assert "equals the reference" in capsys.readouterr().out


@pytest.mark.parametrize("rht", [False, True])
@pytest.mark.parametrize("rowwise", [False, True])
def test_nvfp4_keeps_its_maxima_where_they_have_moved(native, rht, rowwise):
    quantizer = te.NVFP4Quantizer(rowwise=rowwise, with_rht=rht, with_post_rht_amax=rht)
    x = torch.randn(32, 64, device=native).bfloat16()
    q = quantizer(x)
    for factor in (2, 4):
        kept = q._amax_columnwise
        version = kept._version
        quantizer.update_quantized(x * factor, q)
        assert kept.item() == bs.amax(x * factor, rht, "columnwise").item()
        assert kept._version > version
        assert not rowwise or q._amax_rowwise.item() == bs.amax(x * factor).item()
        kept.data = kept.clone()
