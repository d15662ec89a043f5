"""The quantizers' and recipes' rarer options, each of which names a format or a cast's option."""

import pytest
import torch

import blockscale as bs
import blockscale.te as te
from blockscale.te.recipes import as_planned
from blockscale.testing import assert_same_bytes
from tests.support.helpers import as_bytes, sample, scalar
from tests.support.te import BOTH, E4M3, E5M2, RHT, assert_same_buffers, make_quantizer
from tests.support.te_modules import assert_equal, inputs, linear_twin, module_step, options

FOUR = {"nvfp4_use_4over6": True}
CASES = [
    (te.MXFP8Quantizer(E5M2, with_2d_quantization=True), "mxfp8_e5m2_32x32", {}),
    (te.Float8BlockQuantizer(E5M2, **BOTH), "fp8_e5m2_128x128", {}),
    (
        te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, amax_epsilon=999, **BOTH),
        "fp8_1x128",
        {"min_amax": scalar(999.0)},
    ),
    (te.NVFP4Quantizer(row_scaled_nvfp4=True), "nvfp4_row", {}),
    (te.NVFP4Quantizer(nvfp4_4over6_err_mode="MSE", **FOUR), "nvfp4:4over6_mse", {}),
    (
        te.NVFP4Quantizer(nvfp4_e4m3_max=256, with_2d_quantization=True, **FOUR),
        "nvfp4_16x16:4over6_256",
        {},
    ),
    (te.NVFP4Quantizer(with_random_sign_mask=False, **RHT), "nvfp4", {"hadamard": "unsigned"}),
]


@pytest.mark.parametrize(("quantizer", "format", "keywords"), CASES, ids=[c[1] for c in CASES])
def test_the_casts_are_blockscales(quantizer, format, keywords):
    x, transposed = sample((2, 24, 80)), not format.startswith("mx")
    row, column = bs.quantize_both(x, format, transposed=transposed, **keywords)
    for q in quantizer(x), *te.multi_tensor_quantize([x], [quantizer]):
        assert_same_bytes(q._rowwise_data, as_bytes(row.data))
        assert_same_bytes(q._columnwise_data.flatten(), as_bytes(column.data).flatten())
        assert_same_bytes(q.dequantize(), bs.dequantize(row))
    alone = quantizer.copy()
    alone.set_usage(rowwise=False)
    expected = bs.dequantize(column).T.reshape(x.shape) if transposed else bs.dequantize(column)
    assert_same_bytes(alone(x).dequantize(), expected)


def test_a_variable_chooses_the_fast_errors_at_each_cast(monkeypatch):
    x = torch.randint(-40, 40, (256, 512)).bfloat16() / 7  # few values, and so many ties
    quantizer = te.NVFP4Quantizer(columnwise=False, row_scaled_nvfp4=True, **FOUR)
    exact = (q := quantizer(x))._rowwise_data.clone()
    monkeypatch.setenv("NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH", "1")
    quantizer.update_quantized(x, q)
    assert_same_bytes(q._rowwise_data, as_bytes(bs.quantize(x, "nvfp4_row:4over6_fast").data))
    assert not torch.equal(q._rowwise_data, exact)


def test_the_maxima_of_rows_follow_views_writes_and_flags():
    x, quantizer = sample((64, 96)), make_quantizer("nvfp4_row")
    q = quantizer(x)
    assert_same_bytes(q._amax_columnwise, x.abs().amax(0).float())
    part = q[16:48, 32:]
    assert_same_bytes(part._amax_rowwise, x[16:48].abs().amax(1).float())
    assert_same_bytes(part.dequantize(), q.dequantize()[16:48, 32:])
    quantizer.update_quantized(2 * x, q, noop_flag=scalar(1.0))
    assert_same_buffers(q, quantizer(x))
    values = q.dequantize()
    values[16:48, 32:] = 1000
    part.copy_(quantizer(values[16:48, 32:]))
    assert_same_buffers(q, quantizer(values))
    with pytest.raises(ValueError, match="maxima of nvfp4_row"):
        te.NVFP4Quantizer().update_quantized(x, q)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"row_scaled_nvfp4": True, "with_2d_quantization": True}, "2D"),
        ({"row_scaled_nvfp4": True, "with_amax_reduction": True}, "with_amax_reduction"),
        ({"nvfp4_e4m3_max": 128, **FOUR}, "448 or 256"),
        ({"nvfp4_4over6_err_mode": "max", **FOUR}, "'MAE' or 'MSE'"),
    ],
)
def test_what_transformer_engine_excludes_is_an_error(keywords, message):
    with pytest.raises(ValueError, match=message):
        te.NVFP4Quantizer(**keywords)


RECIPES = [
    (
        "fp8_block",
        {"fp8_format": te.Format.HYBRID},
        {"gradient": "fp8_e5m2_1x128"},
    ),
    ("nvfp4", {"nvfp4_4over6": "weights"}, {"weight": "nvfp4_16x16:4over6_256"}),
    (
        "nvfp4",
        {
            "row_scaled_activation": True,
            "disable_rht": True,
            "nvfp4_4over6": "all",
            "nvfp4_4over6_e4m3_use_256": "activations",
            "nvfp4_4over6_err_mode": "MSE",
        },
        {
            "input": "nvfp4_row:4over6_256_mse",
            "weight": "nvfp4_16x16:4over6_mse",
            "hadamard": False,
        },
    ),
]


@pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
@pytest.mark.parametrize(("name", "keywords", "changes"), RECIPES)
def test_recipes_train_with_them(name, keywords, changes):
    recipe = {"nvfp4": te.NVFP4BlockScaling, "fp8_block": te.Float8BlockScaling}[name](**keywords)
    planned = bs.nn.get_recipe(name).replace(**changes)
    assert as_planned(recipe) == planned
    layer, x = te.Linear(128, 128, **options("cpu")), inputs("cpu")
    expected = module_step(linear_twin(layer.weight, layer.bias, planned), x)
    assert_equal(module_step(layer, x, name, **keywords), expected)
    with te.quantized_model_init(recipe=recipe):
        packed = te.Linear(128, 128, **options("cpu"))
    packed.load_state_dict(layer.state_dict())
    assert_equal(module_step(packed, x, name, **keywords)[:1], expected[:1])


def test_four_over_six_of_activations_excludes_the_transform():
    with pytest.raises(ValueError, match="needs disable_rht=True"):
        as_planned(te.NVFP4BlockScaling(nvfp4_4over6="activations"))
