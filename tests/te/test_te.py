"""Transformer Engine's quantizers, tensors and cast functions."""

import copy
import io
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import blockscale as bs
import blockscale.te as te
from blockscale.te.buffers import ROWWISE
from blockscale.testing import assert_same_bytes, reference_dequantize, reference_quantize
from tests.support.helpers import DATA, as_bytes, sample, scalar
from tests.support.te import BOTH, E4M3, E5M2, QUANTIZERS, RHT, assert_same_buffers

USAGES = [(True, False), (False, True), (True, True)]
BUFFERS = "_rowwise_data", "_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv"


def padded(scales, rows, columns):
    return torch.nn.functional.pad(scales, (0, -scales.shape[1] % columns, 0, -len(scales) % rows))


@pytest.mark.parametrize(("rowwise", "columnwise"), USAGES)
@pytest.mark.parametrize("fp8_dtype", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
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


GOLDEN = load_file(DATA / "transformer_engine.safetensors")
REFERENCES = load_file(DATA / "transformer_engine_references.safetensors")


@pytest.mark.parametrize("swizzled", [False, True])
def test_golden_mxfp8(native, swizzled):
    quantizer = te.MXFP8Quantizer(E4M3)
    quantizer.optimize_for_gemm = swizzled
    for case in [key.removesuffix(".input") for key in GOLDEN if key.endswith(".input")]:
        q = quantizer(GOLDEN[f"{case}.input"].to(native))
        assert q._with_gemm_swizzled_scales == swizzled
        for direction, multiples in ("rowwise", (128, 4)), ("columnwise", (4, 128)):
            key = f"{case}.mxfp8.{direction}"
            scales = padded(as_bytes(GOLDEN[f"{key}.scales"]), *multiples)
            if swizzled:
                scales = as_bytes(GOLDEN[f"{key}.swizzled"]).view(scales.shape)
            assert_same_bytes(getattr(q, f"_{direction}_data"), as_bytes(GOLDEN[f"{key}.data"]))
            assert_same_bytes(getattr(q, f"_{direction}_scale_inv"), scales)
            assert quantizer.get_scale_shape(q.shape, direction == "columnwise") == scales.shape


def test_golden_nvfp4_and_fp8(native):
    compared = set()
    for case, format, view, part in (key.split(".") for key in REFERENCES if key.count(".") == 3):
        if part != "data" or format not in QUANTIZERS:
            continue
        x, quantizer = REFERENCES[f"{case}.input"].to(native), QUANTIZERS[format]()
        vars(quantizer).update(RHT if view == "hadamard" else {})
        q, key = quantizer(x), f"{case}.{format}.{view}"
        data, scales = (getattr(q, name) for name in q._NAMES[view == "rowwise"][:2])
        expected = REFERENCES[f"{key}.scales"]
        if format.startswith("nvfp4"):
            expected = padded(as_bytes(expected), 128, 4)
            assert_same_bytes(q._amax_rowwise, x.abs().max().float().view(1))
        elif format == "fp8":
            expected = expected.view(1)
        else:
            expected = padded(expected.T if format == "fp8_1x128" else expected, 1, 4)
        assert_same_bytes(data, as_bytes(REFERENCES[f"{key}.data"]))
        assert_same_bytes(scales, expected)
        compared.add((format, view))
    assert {("nvfp4", "hadamard"), ("fp8_1x128", "transposed"), ("fp8", "rowwise")} <= compared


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


@pytest.mark.parametrize("format", QUANTIZERS)
def test_each_direction_decodes(format):
    x, quantizer = sample((2, 23, 75)), QUANTIZERS[format]()
    both = quantizer(x)
    assert_same_bytes(both.dequantize(), reference_dequantize(reference_quantize(x, format)))
    quantizer.set_usage(rowwise=False)
    expected = reference_quantize(x, format, direction="columnwise")
    column = quantizer(x)
    assert_same_bytes(
        te.dequantize(column, te.DType.kFloat32), reference_dequantize(expected, torch.float32)
    )
    both.update_usage(rowwise_usage=False)
    assert_same_buffers(both, column)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("format", QUANTIZERS)
def test_a_missing_direction_is_rebuilt_from_square_blocks(format, swizzled):
    x, quantizer = sample((135, 145)), QUANTIZERS[format]()
    quantizer.optimize_for_gemm = swizzled
    q, expected = quantizer(x), quantizer(x)
    q.update_usage(columnwise_usage=False)
    if format in ("mxfp8", "mxfp8_32x32", "nvfp4", "nvfp4_4over6", "fp8_1x128"):
        with pytest.raises(RuntimeError, match="no columnwise data"):
            q.update_usage(columnwise_usage=True)
        return
    q.update_usage(rowwise_usage=False, columnwise_usage=True)
    q.update_usage(rowwise_usage=True)
    assert_same_buffers(q, expected)
    with pytest.raises(RuntimeError, match="neither direction"):
        q.update_usage(False, False)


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


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8", "fp8_1x128"])
def test_it_is_a_tensor(format):
    x = torch.randn(32, 64)
    q = QUANTIZERS[format]()(x)
    values = q.dequantize()
    assert isinstance(q, te.QuantizedTensor) and isinstance(q, te.QuantizedTensorStorage)
    assert repr(q).startswith(type(q).__name__) and str(values) in str(q)
    assert torch.equal(q @ x.T, values @ x.T) and q.tolist() == values.tolist()
    assert type(q.double()) is torch.Tensor and q.to("meta").is_meta
    torch.save(q, file := io.BytesIO())
    file.seek(0)
    for other in q.clone(), copy.deepcopy(q), torch.load(file):
        assert type(other) is type(q)
        assert_same_buffers(other, q)
        assert other.mul_(2) is other and torch.equal(other, 2 * values) and torch.equal(q, values)
    assert_same_buffers(q.clone().copy_(-x), QUANTIZERS[format]()(-x))
    fields = {name[1:]: getattr(q, name) for name in [*q._BUFFERS, *q._FLAGS]}
    rebuilt = type(q)(q.shape, q.dtype, **fields)
    assert torch.equal(rebuilt, values)


def test_gradients_pass_straight_through():
    x, quantizer = torch.randn(32, 32, requires_grad=True), te.MXFP8Quantizer(E4M3)
    weights = torch.randn(32, 32)
    (quantizer(x).dequantize() * weights).sum().backward()
    assert torch.equal(x.grad, weights)
    parameter = torch.nn.Parameter(quantizer(x).detach())
    (parameter * weights).sum().backward()
    assert torch.equal(parameter.grad, weights)
    quantizer.internal = True
    q = quantizer(x)
    assert type(q) is te.MXFP8TensorStorage and not q.dequantize().requires_grad


def test_an_assignment_to_a_part_is_kept():
    q = te.MXFP8Quantizer(E4M3)(torch.ones(32, 32))
    q[0] = 2.0
    assert q.dequantize().sum() == 1024 + 32


@pytest.mark.parametrize("format", QUANTIZERS)
def test_a_write_through_an_alias_keeps_directions_and_layout(format):
    x, quantizer = torch.randn(48, 160), QUANTIZERS[format]()
    q, expected = quantizer(x * 100), quantizer(x)
    te.multi_tensor_swizzle_scales_for_gemm_([q, expected], True, False)
    q.data.copy_(x)
    assert_same_buffers(q, expected)
    q.data.copy_(quantizer(-x))  # takes the bytes, where a second cast would change them
    te.swizzle_scales_for_gemm_(expected := quantizer(-x))
    assert_same_buffers(q, expected)
    q.update_usage(columnwise_usage=False)
    assert q.mul_(2)._axes() == [ROWWISE]


def test_an_assignment_to_data_replaces_the_buffers():
    x, quantizer = torch.randn(32, 64), te.MXFP8Quantizer(E4M3)
    layer = torch.nn.Linear(64, 32, bias=False)
    layer.weight = weight = torch.nn.Parameter(quantizer(-x))
    for value in x, te.MXFP8Quantizer(E5M2)(x):
        weight.data = value
        assert_same_buffers(weight, weight._quantizer(x))
    assert weight._fp8_dtype == E5M2 and weight.requires_grad
    assert layer.bfloat16().weight.dequantize().dtype == torch.bfloat16
    assert isinstance(pickle.loads(pickle.dumps(weight)), torch.nn.Parameter)


def test_inference_mode():
    x, q = torch.randn(4, 32), te.MXFP8Quantizer(E4M3)(X)
    with torch.inference_mode():
        assert torch.equal(q.t(), X) and torch.equal(torch.nn.functional.linear(x, q), x @ X)
        for other in q.detach(), q.data, q.to("meta"), q.contiguous():
            assert type(other) is te.MXFP8Tensor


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


def test_it_runs_inside_a_compiled_function():
    x, quantizer = sample((32, 64)), te.MXFP8Quantizer(E4M3)
    compiled = torch.compile(lambda x: quantizer(x * 2).dequantize() + 1, backend="aot_eager")
    assert_same_bytes(compiled(x), bs.fake_quantize(x * 2, "mxfp8") + 1)


def test_lists_and_splits(native):
    x = sample((160, 64), device=native)
    column = te.Float8BlockQuantizer(E4M3, rowwise=False, columnwise=True)
    quantizers = [te.MXFP8Quantizer(E4M3), te.NVFP4Quantizer(), column, te.MXFP8Quantizer(E4M3)]
    sections = [32, 64, 64, 0]
    results = te.split_quantize(x, sections, quantizers)
    for part, quantizer, result in zip(x.split(sections), quantizers, results, strict=True):
        assert_same_buffers(result, quantizer(part))
    with pytest.raises(ValueError, match="sum to 160"):
        te.split_quantize(x, [32], quantizers[:1])


def test_swizzles(native):
    xs = [sample(shape, device=native) for shape in [(48, 160), (32, 32), (32, 64)]]
    quantizers = [QUANTIZERS[format]() for format in ("mxfp8", "nvfp4", "fp8")]
    singles, several = (te.multi_tensor_quantize(xs, quantizers) for _ in range(2))
    for _ in range(2):
        te.multi_tensor_swizzle_scales_for_gemm_(several, True, False)
    for x, quantizer, single, other in zip(xs, quantizers, singles, several, strict=True):
        te.swizzle_scales_for_gemm_(single)
        quantizer.optimize_for_gemm = True
        for q in single, other:
            assert_same_buffers(q, quantizer(x))
            assert torch.equal(q, quantizer(x))
    with pytest.raises(ValueError, match="exactly one"):
        te.multi_tensor_swizzle_scales_for_gemm_unchecked_(several, True, True)


def test_groups(native):
    x, sizes = sample((256, 160), device=native), scalar([128, 0, 128], native)
    quantizer = te.MXFP8Quantizer(E4M3)
    row, column = pair = te.group_quantize(x, quantizer, 3, sizes)
    te.grouped_swizzle_for_gemm(pair, False, True)
    assert_same_bytes(row, bs.quantize_grouped(x, sizes, "mxfp8"))
    options = {"direction": "columnwise", "layout": "swizzled"}
    assert_same_bytes(column, bs.quantize_grouped(x, sizes, "mxfp8", **options))
    quantizer.set_usage(columnwise=False)
    assert te.group_quantize(-x, quantizer, 3, sizes, output=row) is row
    assert te.group_quantize(x, quantizer, 4, None).group_sizes.tolist() == [64] * 4


X, SIZES = torch.ones(32, 32), torch.tensor([32])


@pytest.mark.parametrize(
    "call",
    [
        lambda: te.NVFP4Quantizer(row_scaled_nvfp4=True),
        lambda: te.NVFP4Quantizer(nvfp4_use_4over6=True, nvfp4_e4m3_max=256),
        lambda: te.NVFP4Quantizer(nvfp4_use_4over6=True, nvfp4_4over6_err_mode="MSE"),
        lambda: te.NVFP4Quantizer(nvfp4_use_4over6=True, with_2d_quantization=True),
        lambda: te.NVFP4Quantizer(with_random_sign_mask=False, **RHT),
        lambda: te.MXFP8Quantizer(E5M2, with_2d_quantization=True),
        lambda: te.Float8BlockQuantizer(E5M2, **BOTH),
        lambda: te.Float8BlockQuantizer(E4M3, amax_epsilon=1e-4, **BOTH),
        lambda: te.group_quantize(X, te.MXFP8Quantizer(E4M3), 1, SIZES, last_dims=SIZES),
        lambda: te.group_quantize(X, te.MXFP8Quantizer(E4M3), 1, SIZES, tensor_offsets=SIZES),
        lambda: te.group_quantize(X, te.NVFP4Quantizer(**RHT), 1, SIZES),
        lambda: te.group_quantize(X, te.Float8Quantizer(X[0, :1], X[1, :1], E4M3), 1, SIZES),
    ],
)
def test_what_is_not_supported_says_so(call):
    with pytest.raises(NotImplementedError, match="does not support"):
        call()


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
    quantizer = te.MXFP8Quantizer(E4M3)
    row, _ = te.group_quantize(X, quantizer, 1, SIZES)
    with pytest.raises(ValueError, match="both directions of one cast"):
        te.group_quantize(-X, quantizer, 1, SIZES, output=(row, row))
    assert torch.equal(bs.dequantize(row), X)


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
