"""What release 0.1.0 stored of layers still opens, and what does not fit a layer is refused."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import blockscale as bs
from blockscale.nn import QuantizedLinear
from tests.support.nn import assert_all_equal, step


@pytest.fixture
def stored():
    return torch.load(Path(__file__).parents[1] / "data/layers-v1.pt", weights_only=False)


def test_version_1_pickles_and_state_dicts(stored):
    x, outputs = stored["input"], stored["outputs"]
    untrained = stored["layers"]["delayed, untrained"]
    outputs["delayed, untrained"] = copy.deepcopy(untrained).eval()(x)  # it had a scale of 1
    for name, layer in stored["layers"].items():
        y = layer(x.requires_grad_())
        if isinstance(layer, QuantizedLinear) and layer.activations is None:
            assert (y - outputs[name]).norm() < 2**-8 * y.norm(), name  # it rounded the weight
            y = torch.nn.functional.linear(x, bs.dequantize(layer.weight, x.dtype), layer.bias)
        torch.testing.assert_close(y, outputs[name], msg=name)
        blank = copy.deepcopy(layer)
        for tensor in (*blank.parameters(), *blank.buffers()):
            tensor.detach().zero_()
        blank.load_state_dict(stored["state_dicts"][name])
        assert torch.equal(blank.eval()(x), layer.eval()(x))


def test_a_version_1_pickle_keeps_its_history_and_trains_on(stored):
    layer = stored["layers"]["delayed"]
    state = bs.nn.scaling_state_dict(layer)
    assert_all_equal(state["amax_history"], stored["amax_history"])
    assert_all_equal(state["scales"], stored["scales"])
    step(layer, 50 * stored["input"])
    assert bs.nn.scaling_state_dict(layer)["scales"][0] < state["scales"][0]


def packed(format, features=128, **options):
    return QuantizedLinear(bs.quantize(torch.randn(128, features), format, **options))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda: packed("mxfp8"), lambda: packed("mxfp8_e5m2")),
        (lambda: packed("fp8"), lambda: packed("fp8_e5m2")),
        (lambda: packed("nvfp4", hadamard=True), lambda: packed("nvfp4")),
        (lambda: packed("mxfp8", layout="swizzled"), lambda: packed("mxfp8")),
        (lambda: packed("mxfp4", 127), lambda: packed("mxfp4")),
    ],
)
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}])
def test_a_state_dict_of_another_format_is_refused(theirs, ours, options):
    model, x = torch.nn.Sequential(ours()), torch.randn(4, 128)
    expected = model(x)
    with pytest.raises(RuntimeError, match=r"0.weight is '.+' in the state dict and '.+' here"):
        model.load_state_dict(torch.nn.Sequential(theirs()).state_dict(), **options)
    assert torch.equal(model(x), expected)


def test_buffers_that_do_not_fit_are_refused_together():
    layer, state, x = packed("fp8_row"), packed("fp8_row").state_dict(), torch.randn(4, 128)
    expected = layer(x)
    for bad, message in (
        (state | {"weight_scales": state["weight_scales"].bfloat16()}, "needs torch.int32"),
        ({"weight_data": state["weight_data"]}, "a part of weight, but no weight_scales"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad, strict=False)
        assert torch.equal(layer(x), expected)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight_data", "weight_scales"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_format_travels_through_a_distributed_checkpoint(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    def load(layer):
        dcp.load(state := get_model_state_dict(layer), checkpoint_id=tmp_path, no_dist=True)
        set_model_state_dict(layer, state)
        return layer

    source, x = packed("mxfp8"), torch.randn(4, 128)
    dcp.save(get_model_state_dict(source), checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(load(packed("mxfp8"))(x), source(x))
    other = packed("mxfp8_e5m2")
    expected = other(x)
    with pytest.raises(dcp.CheckpointException, match="weight_format_mxfp8_e5m2_128x128_linear"):
        load(other)
    assert torch.equal(other(x), expected)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_module_type_changes_only_the_bias(native, format):
    layer = QuantizedLinear.from_linear(torch.nn.Linear(64, 32), format)
    buffers = list(layer.buffers())
    layer.type(torch.cuda.HalfTensor if native == "cuda" else torch.float16)
    assert layer.bias.dtype == torch.float16
    for new, old in zip(layer.buffers(), buffers, strict=True):
        assert (new.device.type, new.dtype) == (native, old.dtype)
        assert torch.equal(new.cpu(), old)
