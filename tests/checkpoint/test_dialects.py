"""Reading each dialect, and moving between them."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockscale as bs
from blockscale.checkpoint.conversion.importance import importance
from blockscale.checkpoint.model import open_model
from blockscale.testing import assert_same_bytes
from tests.support.checkpoints import (
    DOWN,
    KEY,
    LAYER,
    QUANTIZED,
    SAMPLES,
    VALUE,
    actions,
    assert_within_a_step,
    config_of,
    convert,
    decode,
    edited,
    llama,
    read,
    weight,
    write,
)
from tests.support.helpers import as_bytes

CT, OURS = "compressed-tensors", ["blockscale"]
DEEPSEEK = config_of(SAMPLES / "deepseek-fp8block")
WRITTEN = [
    *((CT, f) for f in ("mxfp8", "mxfp6:up", "mxfp4:even", "fp8", "fp8_row", "fp8_128x128")),
    *((CT, f) for f in ("nvfp4:nearest", "nvfp4:search", "mxfp4:search")),
    *((CT, f) for f in ("mxfp8_32x32", "nvfp4_16x16", "nvfp4_4over6", "fp8_128x128:exact")),
    *(("modelopt", f) for f in ("mxfp8", "mxfp4:floor", "nvfp4:search", "fp8", "fp8_128x128")),
    ("deepseek", "fp8_128x128"),
]


@pytest.mark.parametrize("sample", QUANTIZED)
def test_each_sample_decodes_to_its_writers_values(native, sample, tmp_path):
    report = convert(SAMPLES / sample, tmp_path / "out", "bf16", device=native)
    dialect = {"ct": CT, "gptoss": "gpt-oss"}.get(writer := sample.split("-")[0], writer)
    assert report["source_dialect"] == dialect
    actual, expected = read(tmp_path / "out"), load_file(SAMPLES / sample / "expected.safetensors")
    assert expected
    for name, values in expected.items():
        assert_within_a_step(actual[name], values)
    assert not any("scale" in name for name in actual)
    assert "quantization_config" not in config_of(tmp_path / "out")
    assert not (tmp_path / "out" / "hf_quant_config.json").exists()


@pytest.mark.parametrize("sample", QUANTIZED)
def test_a_file_without_its_config_decodes_alike(sample, tmp_path):
    bare = shutil.copy(SAMPLES / sample / "model.safetensors", tmp_path / "bare.safetensors")
    convert(bare, tmp_path / "out.safetensors", "bf16")
    actual = load_file(tmp_path / "out.safetensors")
    for name, values in load_file(SAMPLES / sample / "expected.safetensors").items():
        assert_within_a_step(actual[name], values)


@pytest.mark.parametrize(("dialect", "format"), WRITTEN)
def test_output_in_slabs_decodes_to_a_cast_of_the_whole(
    native, dialect, format, tmp_path, monkeypatch
):
    x = weight(384, 256) * torch.arange(1, 385).bfloat16()[:, None]
    source = write(tmp_path / "source", {DOWN + ".weight": x})
    model = open_model(source)
    columns = importance(model, model.weights[DOWN + ".weight"], torch.device("cpu"))
    for name in ("_CPU_SLAB", "_GPU_SLAB"):
        monkeypatch.setattr(f"blockscale.checkpoint.weights.{name}", 1)
    convert(source, tmp_path / "out", format, dialect=dialect, loaders=OURS, device=native)
    options = {"importance": columns} if format.endswith(":search") else {}
    expected = bs.dequantize(bs.quantize(x, format, **options), torch.float32)
    # A reciprocal on the way out and another on the way back may cost the last bits.
    rtol = 3e-7 if (dialect, format[:5]) == (CT, "nvfp4") else 0
    torch.testing.assert_close(
        decode(tmp_path / "out")[DOWN + ".weight"], expected, rtol=rtol, atol=0
    )


@pytest.mark.parametrize(
    ("sample", "format", "dialect"),
    [
        ("ct-nvfp4", "nvfp4", "modelopt"),
        ("modelopt-nvfp4", "nvfp4", CT),
        ("ct-mxfp4", "mxfp4", "modelopt"),
        ("modelopt-mxfp8", "mxfp8", CT),
        ("modelopt-fp8", "fp8", CT),
        ("torchao-fp8row", "fp8_row", CT),
        ("deepseek-fp8block", "fp8_128x128", CT),
        ("modelopt-fp8block", "fp8_128x128", "deepseek"),
    ],
)
def test_a_change_of_dialect_moves_the_bytes(sample, format, dialect, tmp_path):
    def part(folder, ending):
        (found,) = (t for name, t in read(folder).items() if re.match(DOWN + ending, name))
        return found.flatten()

    report = convert(SAMPLES / sample, tmp_path / "out", format, dialect=dialect, loaders=OURS)
    assert actions(report)[DOWN + ".weight"] == "move"
    assert report["total"]["snr_db"] is None
    for ending in ("._?weight(_packed|_qdata)?$", "._?weight_scale(_inv)?$"):
        assert_same_bytes(part(tmp_path / "out", ending), part(SAMPLES / sample, ending))


def test_global_scales_are_copied_or_inverted(tmp_path):
    def moved(sample, dialect):
        out = tmp_path / f"{sample}-{dialect}"
        convert(SAMPLES / sample, out, "nvfp4", dialect=dialect, loaders=OURS)
        return read(SAMPLES / sample), read(out)

    old, new = moved("ct-nvfp4", "modelopt")
    assert new[DOWN + ".weight_scale_2"] == 1 / old[DOWN + ".weight_global_scale"][0]
    assert new[DOWN + ".input_scale"] == 1 / old[DOWN + ".input_global_scale"][0]
    old, new = moved("ct-nvfp4", CT)
    assert old.keys() == new.keys()
    for name in old:
        assert_same_bytes(new[name], old[name])
    old, new = moved("torchao-nvfp4", "modelopt")
    assert new[KEY + ".weight_scale_2"] == old[KEY + "._weight_per_tensor_scale"]
    linear = bs.unswizzle_scales(old[KEY + "._weight_scale"], (64, 8))
    assert_same_bytes(new[KEY + ".weight_scale"], linear)


@pytest.mark.parametrize("asked", [False, True])
def test_a_fused_group_with_unequal_scales_is_cast_anew(tmp_path, asked):
    report = convert(SAMPLES / "torchao-nvfp4", tmp_path / "out", "nvfp4", requantize=asked)
    new = read(tmp_path / "out")
    assert new[KEY + ".weight_global_scale"] == new[VALUE + ".weight_global_scale"]
    assert actions(report)[KEY + ".weight"] == "requantize"
    assert actions(report)[DOWN + ".weight"] == ("requantize" if asked else "move")
    assert ["vLLM keeps only one" in note for note in report["notes"]] == [True] * (not asked)


def test_gate_and_up_share_a_scale_across_shards(tmp_path):
    gate, up = (weight(32, 64).clamp(-0.5, 0.5) for _ in range(2))
    gate[0, 0], up[0, 0] = 1, 4
    names = [f"{LAYER}mlp.{name}_proj.weight" for name in ("gate", "up")]
    source = write(tmp_path / "source", {names[0]: gate}, {names[1]: up})
    convert(source, tmp_path / "out", "nvfp4", dialect="modelopt")
    new = read(tmp_path / "out")
    assert new[names[0] + "_scale_2"] == new[names[1] + "_scale_2"] == torch.tensor(4.0) / 2688
    index = config_of(tmp_path / "out", "model.safetensors.index.json")
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in new.values())
    assert index["weight_map"].keys() == new.keys()
    assert len(set(index["weight_map"].values())) == 2


def test_data_and_scales_in_different_shards(tmp_path):
    tensors = read(SAMPLES / "ct-nvfp4")
    shards = [{name: tensor} for name, tensor in tensors.items()]
    source = write(tmp_path / "source", *shards, config=config_of(SAMPLES / "ct-nvfp4"))
    expected = load_file(SAMPLES / "ct-nvfp4" / "expected.safetensors")
    for name, values in decode(source).items():
        assert_within_a_step(values, expected[name])


def fp8_blocks(tmp_path, rows, scales, name="weight_scale_inv"):
    codes = torch.randn(rows, 128).to(torch.float8_e4m3fn)
    tensors = {DOWN + ".weight": codes, f"{DOWN}.{name}": scales}
    return write(tmp_path / "source", tensors, config=DEEPSEEK), codes.float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("name", ["weight_scale_inv", "scale"])
def test_the_block_size_comes_from_the_config(dtype, name, tmp_path):
    scales = 2.0 ** torch.arange(8.0)[:, None]
    source, codes = fp8_blocks(tmp_path, 1000, scales.to(dtype), name)
    expected = codes * scales.repeat_interleave(128, dim=0)[:1000]
    assert torch.equal(decode(source)[DOWN + ".weight"], expected)


@pytest.mark.parametrize("format", ["fp8_128x128:pow2", "mxfp8"])
def test_a_scale_that_is_no_power_of_two_is_requantized(format, tmp_path):
    source, codes = fp8_blocks(tmp_path, 128, torch.full((1, 1), 0.75))
    (entry,) = convert(source, tmp_path / "out", format)["tensors"]
    error = decode(tmp_path / "out")[DOWN + ".weight"] - 0.75 * codes
    snr = 20 * torch.log10((0.75 * codes).norm() / error.norm()).item()
    assert (entry["action"], entry["snr_db"]) == ("requantize", pytest.approx(snr, abs=0.01))
    assert 28 < snr < 36


def test_calibrated_scales_are_kept_or_dropped_on_request(tmp_path):
    def add(tensors):
        tensors |= {KEY + ".k_scale": torch.tensor(0.5), VALUE + ".v_scale": torch.tensor(0.25)}

    scheme = {"dynamic": False, "num_bits": 8, "type": "float"}
    source = edited("modelopt-nvfp4", tmp_path, add, lambda c: c.update(kv_cache_scheme=scheme))
    assert convert(source, tmp_path / "ct", "nvfp4")["notes"] == []
    new, config = read(tmp_path / "ct"), config_of(tmp_path / "ct")["quantization_config"]
    assert new[LAYER + "self_attn.v_scale"].tolist() == [0.25]
    assert config["kv_cache_scheme"]["num_bits"] == 8
    assert config["config_groups"]["group_0"]["input_activations"]["dynamic"] == "local"

    convert(tmp_path / "ct", tmp_path / "back", "fp8", dialect="modelopt")
    new, old = read(tmp_path / "back"), read(source)
    assert new[KEY + ".k_scale"].tolist() == 0.5
    torch.testing.assert_close(new[DOWN + ".input_scale"] * 448, old[DOWN + ".input_scale"] * 2688)
    summary = config_of(tmp_path / "back", "hf_quant_config.json")["quantization"]
    assert summary["kv_cache_quant_algo"] == "FP8"

    arguments = source, tmp_path / "ds", "fp8_128x128"
    with pytest.raises(bs.checkpoint.CheckpointError, match=r"cannot keep 3 calib.*--allow-drop"):
        convert(*arguments, dialect="deepseek", loaders="transformers")
    assert len(convert(source, tmp_path / "plain", "bf16")["notes"]) == 2
    with pytest.warns(bs.checkpoint.ConversionWarning) as caught:
        bs.checkpoint.convert(
            *arguments, dialect="deepseek", loaders="transformers", allow_drop=True
        )
    assert [str(w.message)[:32] for w in caught] == [
        "dropped 3 calibrated input scale",
        "dropped 2 calibrated KV-cache sc",
    ]
    assert not any(name.endswith(("k_scale", "input_scale")) for name in read(tmp_path / "ds"))


def test_experts_move_between_orientations(tmp_path):
    name = LAYER + "mlp.experts.down_proj"
    expected = load_file(SAMPLES / "modelopt-nvfp4-gptoss" / "expected.safetensors")[name]
    options = {"dialect": "modelopt", "loaders": "blockscale"}
    convert(SAMPLES / "modelopt-nvfp4-gptoss", tmp_path / "same", "nvfp4", **options)
    for key, tensor in read(SAMPLES / "modelopt-nvfp4-gptoss").items():
        assert_same_bytes(read(tmp_path / "same")[key], tensor)
    report = convert(tmp_path / "same", tmp_path / "mx", "mxfp4", allow_drop=True)
    assert read(tmp_path / "mx")[name + "_blocks"].shape == (2, 128, 3, 16)
    assert (decode(tmp_path / "mx")[name] - expected).norm() < 0.15 * expected.norm()
    assert any(note.startswith("decoded 2 quantized weights") for note in report["notes"])


def test_the_names_of_gpt_oss_reference_implementation(tmp_path):
    x = weight(2, 8, 64)
    q, name = bs.quantize(x, "mxfp4"), "block.0.mlp.mlp1_weight"
    blocks, scales = as_bytes(q.data).view(2, 8, 2, 16), as_bytes(q.scales).view(2, 8, 2)
    source = write(tmp_path / "s", {name + ".blocks": blocks, name + ".scales": scales}, config={})
    assert torch.equal(decode(source, "bf16")[name], bs.dequantize(q))


def test_mixed_formats_are_resolved_for_each_tensor(tmp_path):
    tensors = {k: v for k, v in read(SAMPLES / "ct-mxfp8").items() if k.startswith(DOWN)}
    tensors |= {k: v for k, v in read(SAMPLES / "ct-mxfp4").items() if not k.startswith(DOWN)}
    config, other = config_of(SAMPLES / "ct-mxfp4"), config_of(SAMPLES / "ct-mxfp8")
    group = other["quantization_config"]["config_groups"]["group_0"] | {"targets": ["re:.*down"]}
    config["quantization_config"]["config_groups"]["mlp"] = group
    config["quantization_config"]["format"] = "mixed-precision"
    source = write(tmp_path / "ct", tensors, config=config)
    done = actions(convert(source, tmp_path / "out", "mxfp8"))
    assert (done[DOWN + ".weight"], done[KEY + ".weight"]) == ("move", "requantize")

    tensors = {k: v for k, v in read(SAMPLES / "modelopt-fp8").items() if k.startswith(DOWN)}
    tensors |= {k: v for k, v in read(SAMPLES / "modelopt-nvfp4").items() if k.startswith(KEY)}
    layers = {DOWN: {"quant_algo": "FP8"}, KEY: {"quant_algo": "NVFP4", "group_size": 16}}
    source = write(tmp_path / "modelopt", tensors, config={})
    summary = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (source / "hf_quant_config.json").write_text(json.dumps(summary))
    loaded = bs.checkpoint.load(source)
    assert [loaded[name + ".weight"].format.name for name in (DOWN, KEY)] == ["fp8", "nvfp4"]


@pytest.mark.slow
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "nvfp4 unscaled", "nvfp4 experts"])
def test_files_that_torchao_writes(kind, swizzled, tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    monkeypatch.setattr("blockscale.checkpoint.weights._CPU_SLAB", 1)
    x = weight(2, 128, 128) if kind.endswith("experts") else weight(300, 160)
    if kind == "mxfp4":
        q = MXTensor.to_mx(x, torch.float4_e2m1fn_x2, is_swizzled_scales=swizzled)
    else:
        scale = x.float().abs().amax((-2, -1), keepdim=x.dim() == 3) / 2688
        scale = None if kind.endswith("unscaled") else scale
        q = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=swizzled)
    tensors, metadata = flatten_tensor_state_dict({"layer.weight": q})
    (tmp_path / "ao").mkdir()
    save_file(tensors, tmp_path / "ao" / "model.safetensors", metadata)
    assert_within_a_step(decode(tmp_path / "ao")["layer.weight"], q.dequantize(torch.float32))


@pytest.mark.parametrize("dialect", [CT, "modelopt"])
def test_a_weight_of_zeros_gets_finite_scales(dialect, tmp_path):
    source = write(tmp_path / "source", {DOWN + ".weight": torch.zeros(16, 32)})
    convert(source, tmp_path / "out", "nvfp4", dialect=dialect)
    scalars = [tensor for tensor in read(tmp_path / "out").values() if tensor.numel() == 1]
    assert [bool(0 < scalar < torch.inf) for scalar in scalars] == [True]
    assert not decode(tmp_path / "out")[DOWN + ".weight"].any()


def test_decoding_keeps_a_16_bit_models_fp32_tensors(tmp_path):
    tensors = llama() | {LAYER + "mlp.gate.bias": torch.randn(4), "ids": torch.arange(4)}
    source = write(tmp_path / "source", tensors, config={"torch_dtype": "bfloat16"})
    convert(source, tmp_path / "out", torch.float16)
    dtypes = {name: tensor.dtype for name, tensor in read(tmp_path / "out").items()}
    assert (dtypes.pop(LAYER + "mlp.gate.bias"), dtypes.pop("ids")) == (torch.float32, torch.int64)
    assert set(dtypes.values()) == {torch.float16}
    assert config_of(tmp_path / "out") == {"torch_dtype": "float16"}
