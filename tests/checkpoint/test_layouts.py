"""Every stored layout that is read, against values that are decoded independently."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockscale as bs
from blockscale.checkpoint import CheckpointError
from blockscale.checkpoint.model import open_model
from tests.support.checkpoints import DOWN, LAYER, config_of, convert, decode, write
from tests.support.layouts import blocked, scales
from tests.support.stored_layouts import (
    BF16,
    EXPERTS,
    F32,
    LAYOUTS,
    MATRIX,
    MIXED,
    MX,
    PLAIN,
    STACK,
    TENSOR,
    U8,
    ct,
    fp8,
    method,
    modelopt,
    quark,
    quark_fp8,
    quark_mx,
)


def build(folder, layout, config=None, **more):
    """The folder, the weight's name and its values."""
    data, stored, values = blocked(layout.element, layout.block, layout.dtype, layout.shape)
    tensors = {f"{layout.module}.{k}": v for k, v in (layout.stored(data, stored) | more).items()}
    write(folder, {k: v.contiguous() for k, v in tensors.items()}, config=config or layout.config)
    return folder, f"{layout.module}.{layout.parameter}", layout.finish(values)


def assert_decodes(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        torch.testing.assert_close(actual[name], values, rtol=3e-7, atol=0)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_decodes_in_slabs(native, name, tmp_path, monkeypatch):
    for size in ("_CPU_SLAB", "_GPU_SLAB"):
        monkeypatch.setattr(f"blockscale.checkpoint.weights.{size}", 1)
    layout = LAYOUTS[name]
    source, key, values = build(tmp_path / "source", layout)
    (weight,) = open_model(source).check().weights.values()
    assert (weight.format_name, weight.activations) == (layout.format, layout.activations)
    assert ("input_scale" in weight.parts) == (layout.activations == "static")
    convert(source, tmp_path / "out", "fp32", device=native)
    assert_decodes(load_file(tmp_path / "out" / "model.safetensors"), {key: values})


@pytest.mark.filterwarnings("ignore:.*so they were decoded")
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_loads(name, tmp_path):
    source, key, values = build(tmp_path, LAYOUTS[name])
    loaded = bs.checkpoint.load(source)[key]
    if isinstance(loaded, bs.QuantizedTensor):
        assert_decodes({key: bs.dequantize(loaded, F32)}, {key: values})
    else:
        torch.testing.assert_close(loaded.float(), values, rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("name", "to", "action"),
    [
        ("fp8 32x32 e8m0", "mxfp8", "move"),
        ("fp8 byte scales", "fp8_128x128:pow2", "move"),
        ("fp8 int8 experts", "mxfp4", "move"),
        ("fouroversix", "nvfp4", "move"),
        ("quark e2m3", "mxfp6", "move"),
        ("quark rows", "fp8_row", "move"),
        ("fp8 64x64", "fp8_128x128", "requantize"),
        ("fp-quant mxfp4", "mxfp4", "requantize"),
    ],
)
def test_codes_move_only_where_their_values_stay(name, to, action, tmp_path):
    source, key, values = build(tmp_path / "source", LAYOUTS[name])
    report = convert(source, tmp_path / "out", to, allow_drop=True, loaders=["blockscale"])
    assert [entry["action"] for entry in report["tensors"]] == [action]
    error = (decode(tmp_path / "out")[key] - values).norm() / values.norm()
    assert error < (1e-6 if action == "move" else 0.1)


@pytest.mark.parametrize(
    ("name", "largest"),
    [
        ("quark mxfp4", 4 * 448),
        ("modelopt w4a8 nv", 4 * 448),
        ("quark nvfp4", 4 * 2688),
        ("fp-quant nvfp4", 2688 / 4),
        ("fp8 activation_scale", 4 * 448),
    ],
)
def test_an_input_scale_stands_for_the_same_largest_input(name, largest, tmp_path):
    source, _, _ = build(tmp_path / "source", LAYOUTS[name])
    convert(source, tmp_path / "out", "fp8")
    stored = load_file(tmp_path / "out" / "model.safetensors")[DOWN + ".input_scale"]
    assert 448 * stored.item() == pytest.approx(largest)


def test_inklings_input_maximum_becomes_a_scale(tmp_path):
    source, key, _ = build(tmp_path, LAYOUTS["modelopt inkling"])
    assert open_model(source).weights[key].scalar("input_scale").value == pytest.approx(4 / 2688)


def test_an_input_scale_that_the_config_does_not_use_is_not_declared(tmp_path):
    source, _, _ = build(tmp_path / "source", LAYOUTS["modelopt w8a16"], input_scale=torch.ones(()))
    convert(source, tmp_path / "out", "fp8", allow_drop=True)
    (group,) = config_of(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert group["input_activations"] is None


@pytest.mark.parametrize(
    ("name", "config", "more", "message"),
    [
        ("mxfp8", method("nvfp4"), {}, "'nvfp4', for which no loader has a stored layout"),
        ("mxfp8", method("w4afp8"), {}, "'w4afp8', whose weights are integers"),
        ("mxfp8", fp8(fmt="e5m2"), {}, "fmt is 'e5m2'"),
        ("mxfp8", fp8((1, 32, 1)), {}, r"blocks of \[1, 32, 1\]"),
        ("mxfp8", modelopt("INT8_PB_WO"), {}, "'INT8_PB_WO'"),
        (
            "mxfp8",
            modelopt("NVFP4", weight_scale_encoding="csf"),
            {},
            "weight_scale_encoding 'csf'",
        ),
        ("mxfp8", method("auto-round", bits=4, group_size=128), {}, "data_type 'int'"),
        ("mxfp8", method("fp_quant", pseudoquantization=True), {}, "pseudoquantization"),
        ("mxfp8", method("fouroversix", dtype="if4"), {}, "dtype 'if4'"),
        ("quark rows", quark(quark_fp8("per_channel", ch_axis=1)), {}, "ch_axis 1"),
        ("quark rows", quark(quark_fp8("per_channel", "int8")), {}, "dtype 'int8'"),
        ("quark mxfp4", None, {"input_rotation": torch.ones(32, 32)}, "input_rotation', which"),
        ("quark mxfp4", None, {"weight_scale_2": torch.ones(())}, "weight_scale_2', which"),
        ("fp-quant nvfp4", None, {"forward_hadamard_matrix": torch.eye(16).flip(0)}, "rotates it"),
        (
            "fouroversix",
            None,
            {"quantized_weight_metadata": torch.tensor([250, 128, 256, 128])},
            r"padded from \[250, 128\]",
        ),
        (
            "fouroversix 3-D",
            method("fouroversix", {"model_type": "gpt_oss"}),
            {},
            "is a gpt-oss expert",
        ),
        ("fp8 per tensor", fp8(None, "static"), {}, "input_scale' is missing"),
        ("fp8 3-D", fp8(scheme="static"), {}, "input_scale' is missing"),
        ("fp8 64x64", fp8(), {}, r"is F32 \[5, 7\], and the fp8_128x128 weight"),
        ("fp8 int8 experts", None, {"scale": torch.ones(320, 14)}, r"is F32 \[320, 14\]"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(name, config, more, message, tmp_path):
    source, _, _ = build(tmp_path / "source", LAYOUTS[name], config, **more)
    with pytest.raises(CheckpointError, match=message):
        decode(source)


@pytest.mark.parametrize(
    "spelling",
    [
        "{}_scale",
        "attn.{}_scale",
        "{0}_proj.{0}_scale",
        "qkv_proj.{}_scale",
        "{}_proj.output_scale",
        "{}_fake_quantizer.qscale_act",
        "{}_cache.scale",
        "kv_scale",
    ],
)
def test_each_spelling_of_kv_cache_scales_carries_over(spelling, tmp_path):
    layout, attention = LAYOUTS["fp8 static"], LAYER + "self_attn."
    data, stored, _ = blocked("e4m3", TENSOR, F32, MATRIX)
    tensors = {f"{DOWN}.{k}": v for k, v in layout.stored(data, stored).items()}
    tensors |= {
        attention + spelling.format(x): torch.tensor(s) for x, s in (("k", 0.5), ("v", 0.25))
    }
    source = write(tmp_path / "source", tensors, config=layout.config)
    assert decode(source).keys() == {DOWN + ".weight"}
    convert(source, tmp_path / "out", "fp8")
    new = load_file(tmp_path / "out" / "model.safetensors")
    found = {name.removeprefix(attention): t.item() for name, t in new.items() if attention in name}
    assert found == {"k_scale": 0.25 if spelling == "kv_scale" else 0.5, "v_scale": 0.25}


@pytest.mark.parametrize(
    "config",
    [
        modelopt(None, kv_cache_quant_algo="FP8"),
        method(
            "compressed-tensors",
            kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"},
        ),
    ],
)
def test_a_model_whose_kv_cache_alone_is_quantized(config, tmp_path):
    x = torch.randn(8, 32)
    tensors = {DOWN + ".weight": x, LAYER + "self_attn.k_scale": torch.ones(1)}
    source = write(tmp_path / "source", tensors, config=config)
    assert open_model(source).fp8_cache
    assert_decodes(decode(source), {DOWN + ".weight": x})


def test_the_group_that_names_a_layer_decides_its_inputs(tmp_path):
    config = ct(strategy="channel")
    groups = config["quantization_config"]["config_groups"]
    dynamic = groups["a"] | {"input_activations": {"dynamic": True}}
    for target, expected in ("re:.*q_proj", "none"), ("re:.*down", "dynamic"), (DOWN, "dynamic"):
        config["quantization_config"]["config_groups"] = {
            "b": dynamic | {"targets": [target]}
        } | groups
        source, key, _ = build(tmp_path, LAYOUTS["ct static rows"]._replace(stored=PLAIN), config)
        assert open_model(source).weights[key].activations == expected


@pytest.mark.parametrize(
    "entry",
    ["model.language_model.layers.0.mlp.experts.gate_up_proj", "language_model.model.layers.0.mlp"],
)
def test_modelopts_own_file_lists_the_mixed_layers(entry, tmp_path):
    layout = LAYOUTS["modelopt mixed"]._replace(
        module="model.language_model.layers.0.mlp.experts.5.up_proj"
    )
    source, key, values = build(tmp_path / "source", layout, modelopt("MIXED_PRECISION"))
    summary = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {entry: MIXED[EXPERTS]}}
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": summary}))
    assert_decodes(decode(source), {key: values})


@pytest.mark.parametrize(
    ("block", "fields"),
    [
        (TENSOR, {"qscheme_act": "TENSOR"}),
        (
            (64, 128),
            {
                "qscheme_act": "BLOCK",
                "qscheme_weight": "BLOCK",
                "block_size_out": 64,
                "block_size_in": 128,
            },
        ),
    ],
)
def test_mistrals_params_are_read_and_rewritten(block, fields, tmp_path):
    source, layer = tmp_path / "source", "layers.0.feed_forward.w2."
    data, stored, values = blocked("e4m3", block, BF16, MATRIX)
    tensors = {layer + "weight": data, layer + "qscale_weight": stored}
    tensors |= {layer + "qscale_act": torch.ones(())} if block == TENSOR else {}
    source.mkdir()
    save_file(tensors, source / "consolidated.safetensors")
    params = {"dim": 448, "quantization": {"qformat_weight": "fp8_e4m3", **fields}}
    (source / "params.json").write_text(json.dumps(params))
    convert(source, tmp_path / "out", "fp32")
    assert_decodes(
        load_file(tmp_path / "out" / "consolidated.safetensors"), {layer + "weight": values}
    )
    assert config_of(tmp_path / "out", "params.json") == {"dim": 448}
    convert(source, tmp_path / "ct", "fp8")
    new = config_of(tmp_path / "ct", "params.json")
    assert new == {
        "dim": 448,
        "quantization_config": config_of(tmp_path / "ct")["quantization_config"],
    }


def test_experts_that_become_fp8_are_no_longer_declared_fp4(tmp_path):
    config = fp8(expert_dtype="fp4") | {"expert_dtype": "fp4"}
    layout = LAYOUTS["fp8 int8 experts"]._replace(shape=(128, 128))
    source, _, _ = build(tmp_path / "source", layout, config)
    convert(source, tmp_path / "out", "fp8_128x128", dialect="deepseek")
    new = config_of(tmp_path / "out")
    assert (new["expert_dtype"], new["quantization_config"].get("expert_dtype")) == ("fp8", None)


def test_the_pieces_of_an_embedding_share_a_scale(tmp_path):
    table = LAYER + "ple.ngram_embedding."
    data, stored, values = blocked("e4m3", TENSOR, BF16, (64, 32))
    names = [f"{table}shard_{n}.weight" for n in range(2)]
    tensors = {name: piece.clone() for name, piece in zip(names, data.chunk(2), strict=True)}
    source = write(tmp_path / "s", tensors | {table + "weight_scale": stored[0]}, config=fp8())
    assert_decodes(decode(source), dict(zip(names, values.chunk(2), strict=True)))


@pytest.mark.parametrize("per_expert", [False, True])
def test_quarks_gpt_oss_experts_become_the_models_parameters(per_expert, tmp_path):
    data, stored, values = blocked("e2m1", MX, U8, STACK)
    bias, _ = scales(F32, STACK[:2])
    parts = {"weight": data, "weight_scale": stored, "bias": bias, "input_scale": torch.ones(3)}
    tensors = {f"{EXPERTS}.down_proj.{leaf}": tensor for leaf, tensor in parts.items()}
    if per_expert:
        tensors = {
            f"{EXPERTS}.{n}.down_proj.{leaf}": t[n].clone()
            for leaf, t in parts.items()
            for n in range(3)
        }
    config = quark(quark_mx("fp4"), False, {"model_type": "gpt_oss"})
    expected = {EXPERTS + ".down_proj": values.mT, EXPERTS + ".down_proj_bias": bias}
    assert_decodes(decode(write(tmp_path / "source", tensors, config=config)), expected)
    if per_expert:
        del tensors[EXPERTS + ".1.down_proj.bias"]
        with pytest.raises(CheckpointError, match="down_proj_bias' differ, or one is missing"):
            decode(write(tmp_path / "source", tensors, config=config))


@pytest.mark.parametrize("blocks_by_rank", [False, True])
def test_mimos_ranks_are_taken_apart(blocks_by_rank, tmp_path):
    """Each of 2 ranks has 192 rows of queries, 96 of keys and 32 of values."""
    shape = (2, 320, 256) if blocks_by_rank else (640, 256)
    data, stored, values = blocked("e4m3", (128, 128), F32, shape)
    name = LAYER + "self_attn.{}_proj.weight"
    tensors = {
        name.format("qkv"): data.view(640, 256),
        name.format("qkv") + "_scale_inv": stored.view(-1, 2),
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 96, "v_head_dim": 32}
    config = fp8() | {"model_type": "mimo_v2"} | heads
    pieces = zip("qkv", values.reshape(2, 320, 256).split([192, 96, 32], dim=1), strict=True)
    expected = {name.format(x): piece.reshape(-1, 256) for x, piece in pieces}
    assert_decodes(decode(write(tmp_path / "source", tensors, config=config)), expected)
    with pytest.raises(CheckpointError, match=r"640 rows in .* heads do not explain"):
        decode(write(tmp_path / "source", tensors, config=config | {"head_dim": 64}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "fp8 64x64",
        "fp8 byte scales",
        "fp8 32x32 e8m0",
        "fp8 activation_scale",
        "fp8 qscale",
        "mxfp8",
        "fp8 int8 experts",
    ],
)
def test_transformers_decodes_the_same_values(name, tmp_path):
    transformers = pytest.importorskip("transformers", "5.27")
    pytest.importorskip("accelerate")
    layout, sizes = (
        LAYOUTS[name],
        {
            "hidden_size": 256,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_hidden_layers": 1,
        },
    )
    config = transformers.MixtralConfig(
        vocab_size=32, intermediate_size=128, num_local_experts=2, **sizes
    )
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path / "plain")
    tensors = load_file(tmp_path / "plain" / "model.safetensors")
    chosen = ".experts." if layout.element == "e2m1" else "_proj."
    for key in [key for key in tensors if chosen in key]:
        data, stored, _ = blocked(layout.element, layout.block, layout.dtype, tensors[key].shape)
        tensors |= {
            key.removesuffix("weight") + k: v for k, v in layout.stored(data, stored).items()
        }
    fields = layout.config["quantization_config"] | {"dequantize": True}
    source = write(
        tmp_path / "source",
        tensors,
        config=config_of(tmp_path / "plain") | {"quantization_config": fields},
    )
    convert(source, tmp_path / "ours", "bf16")
    theirs, ours = (
        transformers.MixtralForCausalLM.from_pretrained(folder, dtype=BF16).state_dict()
        for folder in (source, tmp_path / "ours")
    )
    assert theirs.keys() == ours.keys()
    for key in ours:
        assert torch.equal(ours[key], theirs[key]), key
