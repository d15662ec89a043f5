"""Checkpoints of several formats, in blockscale's loaders and in transformers."""

import warnings

import pytest

import blockscale as bs
from tests.hf.helpers import (
    assert_same_tensors,
    assert_same_weights,
    auto,
    both_loaders,
    converted,
    decoded,
    error,
    logits,
    packed_layers,
)
from tests.support.checkpoints import config_of, read

DENSE = "llama", "nvfp4", ["layers.0.self_attn=mxfp8", "down_proj,lm_head=fp8_row"], None
EXPERTS = "mixtral", "fp8_row", ["experts=mxfp4"], None
FOR_VLLM = "qwen3_moe", "nvfp4", ["self_attn=fp8_row", "layers.1.mlp=mxfp8"], "vllm"


@both_loaders
@pytest.mark.parametrize(("kind", "to", "formats", "loaders"), [DENSE, EXPERTS, FOR_VLLM])
def test_a_mix_loads_and_is_saved_as_it_was(load, kind, to, formats, loaders, tmp_path):
    folder = converted(tmp_path, kind, to, formats=formats, loaders=loaders)
    model, plain = load(folder, kind), decoded(folder, kind)
    assert_same_weights(model, plain)
    assert error(logits(model), logits(plain)) < 0.05
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        model.save_pretrained(tmp_path / "saved")
    assert any("transformers cannot read" in str(n.message) for n in notes) == bool(loaders)
    assert_same_tensors(read(tmp_path / "saved"), read(folder))
    ours, theirs = (config_of(f)["quantization_config"] for f in (tmp_path / "saved", folder))
    assert ours == theirs


def test_a_layer_of_another_format_is_saved_beside_the_others(tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path))
    mlp = model.model.layers[0].mlp
    weight = bs.quantize(bs.dequantize(mlp.down_proj.weight), "mxfp8")
    mlp.down_proj = bs.nn.QuantizedLinear(weight)
    model.save_pretrained(tmp_path / "saved")
    layers = packed_layers(bs.hf.from_pretrained(tmp_path / "saved")).items()
    assert [n for n, m in layers if m.weight.format.name != "nvfp4"] == [
        "model.layers.0.mlp.down_proj"
    ]
    assert_same_weights(model, decoded(tmp_path / "saved"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "to", "formats", "loaders"), [DENSE, EXPERTS])
def test_transformers_reads_a_mix(kind, to, formats, loaders, tmp_path):
    pytest.importorskip("compressed_tensors")
    folder = converted(tmp_path, kind, to, formats=formats, loaders=loaders)
    assert error(logits(auto(kind).from_pretrained(folder)), logits(decoded(folder, kind))) < 0.05
