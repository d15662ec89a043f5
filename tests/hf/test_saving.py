"""`save_pretrained` writes a standard checkpoint with the model's bytes, or refuses."""

import shutil

import pytest
import torch

import blockscale as bs
from blockscale.nn import QuantizedLinear
from tests.hf.helpers import (
    assert_same_tensors,
    assert_same_weights,
    auto,
    both_loaders,
    converted,
    decoded,
    error,
    logits,
    original,
    packed_layers,
)
from tests.support.checkpoints import config_of, convert, read, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* were decoded")]
Refused = bs.checkpoint.CheckpointError


def error_in_transformers(folder, model, kind="llama"):
    pytest.importorskip("compressed_tensors")
    return error(logits(auto(kind).from_pretrained(folder)), logits(model))


@both_loaders
@pytest.mark.parametrize(
    ("kind", "to", "dialect"),
    [
        ("llama", "nvfp4", None),
        ("llama", "fp8_128x128", "deepseek"),
        ("qwen2", "fp8_row", None),
        ("falcon", "mxfp8", None),
        ("qwen3_moe", "mxfp4", None),
        ("llama4_text", "nvfp4", None),
    ],
)
def test_a_loaded_model_saves_the_checkpoint_that_it_came_from(load, kind, to, dialect, tmp_path):
    folder, again = converted(tmp_path, kind, to, dialect=dialect), tmp_path / "again"
    model = load(folder, kind)
    model.save_pretrained(again, max_shard_size="200KB")
    assert_same_tensors(read(again), read(folder))
    assert config_of(again)["quantization_config"] == config_of(folder)["quantization_config"]
    assert torch.equal(logits(load(again, kind)), logits(model))
    assert error_in_transformers(again, model, kind) < 0.05


@pytest.mark.parametrize("to", ["nvfp4", "mxfp4", "fp8", "fp8_128x128"])
def test_it_needs_no_source_and_may_replace_it(to, tmp_path):
    folder = converted(tmp_path, "qwen2", to)
    model, plain = bs.hf.from_pretrained(folder), decoded(folder)
    shutil.rmtree(folder)
    for _ in range(2):
        model.save_pretrained(folder)
        assert_same_weights(bs.hf.from_pretrained(folder), plain)
    assert error_in_transformers(folder, model) < 0.05


@both_loaders
@pytest.mark.parametrize(("kind", "to"), [("llama", "nvfp4"), ("qwen3_moe", "mxfp4")])
def test_a_model_within_the_model_is_saved_too(load, kind, to, tmp_path):
    folder = converted(tmp_path, kind, to)
    load(folder, kind).model.save_pretrained(tmp_path / "base")
    assert_same_weights(bs.hf.from_pretrained(tmp_path / "base"), decoded(folder).model)


def test_what_changed_since_loading_is_saved(tmp_path):
    folder = converted(tmp_path, "qwen3_moe", "fp8_row")
    model = bs.hf.from_pretrained(folder)
    layer = model.model.layers[0]
    layer.self_attn.o_proj.weight_data.copy_(layer.self_attn.o_proj.weight_data.flip(0))
    for each in model.model.layers:
        each.mlp.experts.down_proj.data.mul_(1.1)
        each.mlp.experts.gate_up_proj.data.mul_(1.1)
    model.save_pretrained(tmp_path / "again")
    assert_same_weights(model, decoded(tmp_path / "again"))
    assert len(packed_layers(bs.hf.from_pretrained(tmp_path / "again"))) == 8


def test_one_changed_expert_is_not_cast_anew(tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path, "qwen3_moe", "fp8_row"))
    model.model.layers[0].mlp.experts.down_proj.data[1].mul_(1.1)
    model.save_pretrained(tmp_path / "again")
    assert_same_weights(model, decoded(tmp_path / "again"))


def test_bytes_are_kept_that_only_vllm_would_refuse(tmp_path):
    source = original(tmp_path, "qwen2", hidden_size=256, num_key_value_heads=1)
    convert(source, tmp_path / "packed", "fp8_128x128", loaders="transformers")
    with pytest.warns(bs.checkpoint.ConversionWarning, match="vLLM may refuse"):
        bs.hf.from_pretrained(tmp_path / "packed").save_pretrained(tmp_path / "again")
    assert_same_tensors(read(tmp_path / "again"), read(tmp_path / "packed"))


def test_calibrated_scales_are_kept(tmp_path):
    folder = converted(tmp_path)
    tensors, config = read(folder), config_of(folder)
    for name in [name for name in tensors if name.endswith("weight_global_scale")]:
        tensors[name.replace("weight_global", "input_global")] = torch.tensor([37.0])
    (group,) = config["quantization_config"]["config_groups"].values()
    group["input_activations"] = group["weights"] | {"dynamic": "local"}
    model = bs.hf.from_pretrained(write(tmp_path / "calibrated", tensors, config=config))
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(read(tmp_path / "again"), tensors)
    assert config_of(tmp_path / "again")["quantization_config"] == config["quantization_config"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_model_of_another_dtype_loads_in_transformers(dtype, tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path), dtype=dtype)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(bs.hf.from_pretrained(tmp_path / "again")), logits(model))
    assert error_in_transformers(tmp_path / "again", model) < 0.05


def test_layers_that_transformers_splits_are_written_as_it_reads_them(tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path, "nomic_bert", loaders="blockscale"))
    with pytest.warns(bs.checkpoint.ConversionWarning, match="rearranges it as it loads"):
        model.save_pretrained(tmp_path / "again")
    assert_same_weights(model, decoded(tmp_path / "again", "nomic_bert"))
    assert error_in_transformers(tmp_path / "again", model, "nomic_bert") < 0.05


def test_experts_that_transformers_would_misread_make_it_raise(tmp_path):
    folder = converted(tmp_path, "qwen3_moe", loaders="vllm")
    with pytest.warns(bs.checkpoint.ConversionWarning, match="in ModelOpt's dialect, for vLLM"):
        bs.hf.from_pretrained(folder).save_pretrained(tmp_path / "again")
    assert_same_weights(bs.hf.from_pretrained(tmp_path / "again"), decoded(folder))
    with pytest.raises(RuntimeError):
        auto().from_pretrained(tmp_path / "again")


@pytest.mark.parametrize(
    ("format", "hadamard", "message"),
    [
        ("mxfp8", False, "writes one format, and the model has mxfp8 and nvfp4"),
        ("nvfp4", True, "down_proj.weight' would have to be cast anew"),
    ],
)
def test_what_no_checkpoint_holds_is_refused(format, hadamard, message, tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path))
    weight = bs.quantize(torch.randn(128, 256), format, hadamard=hadamard)
    model.model.layers[0].mlp.down_proj = QuantizedLinear(weight)
    with pytest.raises(Refused, match=message):
        model.save_pretrained(tmp_path / "again")
    assert not list((tmp_path / "again").iterdir())


def test_experts_that_no_dialect_suits_are_written_decoded(tmp_path):
    convert(original(tmp_path, "qwen3_moe"), tmp_path / "packed", "mxfp8", loaders="vllm")
    model = bs.hf.from_pretrained(tmp_path / "packed")
    with pytest.warns(bs.checkpoint.ConversionWarning, match="transformers cannot read experts"):
        model.save_pretrained(tmp_path / "again")
    assert_same_weights(model, decoded(tmp_path / "again"))
