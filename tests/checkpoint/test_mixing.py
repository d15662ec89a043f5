"""`convert --set`: several formats in one checkpoint."""

import pytest
import torch

import blockscale as bs
from blockscale.checkpoint import CheckpointError
from blockscale.checkpoint.dialects.patterns import matcher
from tests.support.checkpoints import (
    SAMPLES,
    config_of,
    contents,
    convert,
    llama,
    read,
    weight,
    write,
)
from tests.support.cli import fails, report, run

ATTENTION = {f"self_attn.{x}_proj" for x in "qkvo"}


@pytest.fixture
def dense(tmp_path):
    config = {"model_type": "llama", "tie_word_embeddings": False}
    return write(tmp_path / "dense", llama(layers=2), config=config)


@pytest.fixture
def mixture(tmp_path):
    tensors = {name: t for name, t in llama(layers=2).items() if ".mlp." not in name}
    for layer in range(2):
        tensors[f"model.layers.{layer}.mlp.gate.weight"] = weight(2, 128)
        for name in (f"{e}.{x}_proj" for e in range(2) for x in ("gate", "up", "down")):
            tensors[f"model.layers.{layer}.mlp.experts.{name}.weight"] = weight(128, 128)
    return write(tmp_path / "mixture", tensors, config={"model_type": "qwen3_moe"})


def modules_in(result, format):
    names = (e["name"] for e in result["tensors"] if e["format"] == format)
    return {name.removeprefix("model.layers.").removesuffix(".weight") for name in names}


@pytest.mark.parametrize(
    ("to", "other"), [("nvfp4", "fp8_row"), ("fp8", "nvfp4"), ("mxfp8", "mxfp4:floor")]
)
def test_each_layer_has_the_bytes_of_a_conversion_to_its_format(to, other, dense, tmp_path):
    convert(dense, tmp_path / "mix", to, formats={"self_attn": other})
    expected = {}
    for index, (format, is_attention) in enumerate([(to, False), (other, True)]):
        convert(dense, tmp_path / str(index), format)
        stored = read(tmp_path / str(index))
        expected |= {k: t for k, t in stored.items() if ("self_attn" in k) == is_attention}
    actual = read(tmp_path / "mix")
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


def test_a_fused_group_follows_any_of_its_layers_and_the_last_rule_wins(dense, tmp_path):
    rules = ["self_attn = MXFP8", "layers.1.self_attn.v_proj,layers.0.*.up_proj=fp8_row"]
    result = convert(dense, tmp_path / "mix", "nvfp4", formats=rules)
    assert modules_in(result, "fp8_row") == {
        *(f"1.self_attn.{x}_proj" for x in "qkv"),
        *("0.mlp.gate_proj", "0.mlp.up_proj"),
    }
    assert modules_in(result, "mxfp8") == {f"0.{n}" for n in ATTENTION} | {"1.self_attn.o_proj"}
    assert "v_proj=fp8_row also takes 2 weights (k_proj, q_proj)" in result["notes"][0]


def test_the_config_names_each_layer_of_the_smaller_groups_and_no_other(dense, tmp_path):
    rules = {"layers.1.self_attn": "mxfp8", "down_proj,lm_head": "fp8_row"}
    result = convert(dense, tmp_path / "mix", "nvfp4", formats=rules)
    config = config_of(tmp_path / "mix")["quantization_config"]
    *others, usual = config["config_groups"].values()
    assert (config["format"], usual["targets"]) == ("mixed-precision", ["Linear"])
    formats = {e["name"].removesuffix(".weight"): e["format"] for e in result["tensors"]}
    for group in others:
        format = {"mxfp8-quantized": "mxfp8", "float-quantized": "fp8_row"}[group["format"]]
        is_target = matcher(group["targets"], wildcards=False)
        for module in filter(formats.get, formats):
            fused = module.replace("q_proj", "qkv_proj")
            for name in (module, f"language_model.{module}", fused):
                assert is_target(name) == (formats[module] == format)
    assert "lm_head" in modules_in(result, "fp8_row")


def test_experts_go_together_and_have_their_own_inputs(mixture, tmp_path):
    rules = "layers.1.mlp.experts.1.down_proj=fp8_row"
    result = convert(mixture, tmp_path / "mix", "mxfp4", formats=rules, loaders="vllm")
    assert len(modules_in(result, "fp8_row")) == 6
    experts, usual = config_of(tmp_path / "mix")["quantization_config"]["config_groups"].values()
    assert usual["input_activations"] is None and experts["input_activations"]["dynamic"]
    assert experts["targets"] == [r"re:(.*\.)?(layers\.1\.mlp\.experts)(\.|$)"]


def test_a_broad_pattern_leaves_routers_and_excluded_layers(mixture, tmp_path):
    options = {"formats": "layers.0=mxfp8", "exclude": "o_proj", "loaders": "blockscale"}
    taken = modules_in(convert(mixture, tmp_path / "mix", "nvfp4", **options), "mxfp8")
    assert len(taken) == 9 and taken.isdisjoint({"0.mlp.gate", "0.self_attn.o_proj"})


def test_a_quantized_source_moves_what_has_its_format_already(dense, tmp_path):
    convert(dense, tmp_path / "fp8", "fp8_row")
    result = convert(tmp_path / "fp8", tmp_path / "mix", "nvfp4", formats="self_attn=fp8_row")
    assert {(e["format"], e["action"]) for e in result["tensors"] if e["format"]} == {
        ("fp8_row", "move"),
        ("nvfp4:search", "requantize"),
    }


def test_calibrated_scales_are_kept_by_each_format_that_has_them(tmp_path):
    source, output = SAMPLES / "ct-nvfp4", tmp_path / "mix"
    with pytest.raises(CheckpointError, match=r"cannot keep \d+ calibrated input scales"):
        convert(source, output, "nvfp4", formats="down_proj=fp8_row")
    convert(source, output, "nvfp4", formats="down_proj=fp8")
    scales = {name.partition("layers.0.")[2] for name in read(output) if ".input_" in name}
    assert {"mlp.down_proj.input_scale", "self_attn.k_proj.input_global_scale"} <= scales
    groups = config_of(output)["quantization_config"]["config_groups"].values()
    assert [group["input_activations"]["dynamic"] for group in groups] == [False, "local"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "down_proj"], "takes one PATTERN=FORMAT"),
        (["--set", "o_proj=fp8,down_proj=fp8"], "takes one PATTERN=FORMAT"),
        (["--set", "dwn_proj=fp8"], "'dwn_proj' matches no weight matrix"),
        (["--set", "down_proj=int4"], "--set down_proj=int4: "),
        (["--set", "down_proj=bf16"], "--exclude down_proj leaves those layers as they are"),
        (["--set", "embed_tokens=fp8"], "cannot take 'model.embed_tokens.weight'"),
        (["--set", "v_proj=fp8", "--exclude", "q_proj"], "fused with q_proj, which is left alone"),
        (["--set", "q_proj=fp8", "--set", "k_proj=mxfp8"], "overrides it, as fused layers have"),
        (["--set", "o_proj=fp8", "--dialect", "modelopt"], "--dialect compressed-tensors would"),
        (["--set", "o_proj=fp8", "--for", "sglang"], "--for vllm would work"),
        (["--set", "lm_head=fp8_128x128"], "--set lm_head=fp8_row would work"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(options, message, dense):
    before = contents(dense.parent)
    assert message in fails("convert", dense, dense.parent / "mix", "--to", "nvfp4", *options)
    assert contents(dense.parent) == before and not (dense.parent / "mix").exists()


def test_transformers_gets_no_mix_that_it_would_decode_by_one_scheme(mixture, tmp_path):
    with pytest.raises(CheckpointError, match=r"layers would be in fp8 and mxfp4; --for vllm"):
        convert(mixture, tmp_path / "mix", "mxfp4", formats="o_proj=fp8")
    with pytest.raises(CheckpointError, match="experts would be in fp8_row and mxfp4"):
        convert(mixture, tmp_path / "mix", "mxfp4", formats="layers.0.mlp=fp8_row")
    with pytest.raises(CheckpointError, match="takes no options of a cast"):
        convert(mixture, tmp_path / "mix", "bf16", formats="o_proj=fp8")


def test_the_commands_show_the_mix(dense, tmp_path):
    arguments = "convert", dense, tmp_path / "mix", "--to", "nvfp4", "--set", "down_proj=fp8_row"
    assert run(*arguments, "--dry-run").stdout.count("quantize (fp8_row)") == 2
    assert "2 in fp8_row, 12 in nvfp4" in run(*arguments).stdout
    assert report("inspect", tmp_path / "mix")["formats"] == {"nvfp4": 12, "fp8_row": 2}
    loaded = bs.checkpoint.load(tmp_path / "mix")
    assert loaded["model.layers.1.mlp.down_proj.weight"].format.name == "fp8_row"
