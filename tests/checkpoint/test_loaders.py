"""An output is written so that its loaders read it, or is refused with a way out that works."""

import re

import pytest
import torch

import blockscale as bs
from tests.support.checkpoints import (
    DOWN,
    LAYER,
    SAMPLES,
    actions,
    config_of,
    convert,
    decode,
    edited,
    llama,
    read,
    weight,
    write,
)
from tests.support.cli import fails, report

EXPERTS = LAYER + "mlp.experts"
COUNT, HIDDEN, INNER = 3, 128, 256


def stacks(in_by_out=False):
    shapes = {"gate_up_proj": (COUNT, 2 * INNER, HIDDEN), "down_proj": (COUNT, HIDDEN, INNER)}
    tensors = {f"{EXPERTS}.{name}": weight(*shape) for name, shape in shapes.items()}
    return {name: t.mT.contiguous() if in_by_out else t for name, t in tensors.items()}


def layers_of(stacked, names=("gate_proj", "up_proj", "down_proj"), in_by_out=False):
    gate_up, down = (t.mT if in_by_out else t for t in stacked.values())
    return {
        f"{EXPERTS}.{index}.{name}.weight": matrix.contiguous().clone()
        for index in range(COUNT)
        for name, matrix in zip(names, (*gate_up[index].chunk(2), down[index]), strict=True)
    }


def moe(tmp_path, kind="qwen3_moe", experts=None, **config):
    tensors = llama() | (experts or layers_of(stacks()))
    return write(tmp_path / "source", tensors, config={"model_type": kind, **config})


def fields_of(folder):
    return config_of(folder)["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "experts", "arguments", "cause", "ways"),
    [
        ("qwen3_moe", None, "--to nvfp4", "transformers cannot", "--for vllm or --to mxfp4"),
        ("qwen3_moe", None, "--to mxfp8", "transformers cannot", "--for vllm or --to fp8_row"),
        ("mixtral", None, "--to fp8_128x128", "transformers", "--for vllm or --dialect deepseek"),
        ("qwen3_moe", None, "--to mxfp4 --exclude experts", "transformers loses", "--for vllm"),
        ("qwen3_moe", None, "--to fp8 --dialect modelopt", "vLLM cannot read experts", "--dialect"),
        ("qwen3_moe", None, "--to mxfp4 --dialect modelopt", "vLLM cannot read", "--dialect"),
        ("qwen3_moe", None, "--to nvfp4 --dialect modelopt --for transformers", "transf", "--for"),
        ("qwen3_vl_moe", stacks(True), "--to fp8_row", "transformers reads this", "--for vllm"),
        ("gpt_oss", stacks(True), "--to fp8_row", "transformers and vLLM would", "--to mxfp4"),
        (
            "granitemoe",
            {LAYER + "block_sparse_moe.input_linear.weight": weight(4, 512, 128)},
            "--to fp8_row",
            "transformers and vLLM would",
            "--exclude block_sparse_moe.input_linear",
        ),
    ],
)
def test_a_refusal_names_the_loader_and_what_works(tmp_path, kind, experts, arguments, cause, ways):
    if kind == "gpt_oss":
        experts = experts | {EXPERTS + ".down_proj_bias": weight(COUNT, HIDDEN)}
    command = "convert", moe(tmp_path, kind, experts), tmp_path / "out", *arguments.split()
    line = fails(*command)
    assert cause in line
    assert not (tmp_path / "out").exists()
    advice = re.search(r"; (--[^;]*) would work", line)[1]
    assert advice.startswith(ways)
    for way in advice.split(" or "):
        kept = command[:-2] if "--for" in way and "--for" in command else command
        assert report(*kept, *way.split(), "--dry-run")["total"]


def test_experts_of_an_unknown_architecture_follow_the_general_rules(tmp_path):
    convert(moe(tmp_path, "our_own_moe"), tmp_path / "out", "nvfp4")
    new, scale = read(tmp_path / "out"), EXPERTS + ".1.{}_proj.weight_global_scale"
    assert new[scale.format("gate")] == new[scale.format("up")] != new[scale.format("down")]


def test_fp8_experts_declare_their_inputs_for_the_engines_alone(tmp_path):
    source = moe(tmp_path)
    (note,) = convert(source, tmp_path / "both", "fp8_row")["notes"]
    assert "vLLM needs that for experts" in note
    assert fields_of(tmp_path / "both")["config_groups"]["group_0"]["input_activations"]["dynamic"]
    assert convert(source, tmp_path / "one", "fp8_row", loaders="transformers")["notes"] == []
    assert not fields_of(tmp_path / "one")["config_groups"]["group_0"]["input_activations"]


def test_a_minor_share_of_experts_is_left(tmp_path):
    experts = {f"{EXPERTS}.0.{name}_proj.weight": weight(128, 128) for name in ("up", "down")}
    done = convert(moe(tmp_path, experts=experts), tmp_path / "out", "mxfp8")
    assert {actions(done)[name] for name in experts} == {
        "transformers cannot read experts in compressed-tensors mxfp8"
    }
    assert "2 of the weights (22% by size)" in done["notes"][0]


@pytest.mark.parametrize(
    ("kind", "layer", "shape", "options", "reason"),
    [
        ("mixtral", "mlp.gate", (8, 128), {"include": "mlp"}, "routers only unquantized"),
        ("nomic_bert", "attn.Wqkv", (384, 128), {}, "transformers rearranges it"),
        ("llama", "fc", (192, 128), {"dialect": "deepseek"}, "misreads partial blocks"),
    ],
)
def test_a_layer_that_a_loader_misreads_is_left(tmp_path, kind, layer, shape, options, reason):
    name = f"{LAYER}{layer}.weight"
    source = moe(tmp_path, kind, {name: weight(*shape)})
    done = convert(source, tmp_path / "out", "fp8_128x128", **options)
    assert reason in actions(done)[name]
    assert reason in done["notes"][0]
    assert torch.equal(read(tmp_path / "out")[name], read(source)[name])
    done = convert(source, tmp_path / "ours", "fp8_128x128", loaders="blockscale", **options)
    assert actions(done)[name] == "quantize"


def test_a_format_that_suits_few_of_the_layers_is_refused(tmp_path):
    line = fails("convert", write(tmp_path / "s", llama(192)), tmp_path / "o", "--to=fp8_128x128")
    assert "vLLM cannot take such shapes" in line
    assert "--for transformers or --to fp8_row would work" in line


def test_only_a_model_that_needs_it_is_decoded_as_it_loads(tmp_path):
    for kind, loaders, decodes in ("llama", None, False), ("t5", None, True), ("t5", "vllm", False):
        config = {"model_type": kind, "dtype": "float32"}
        source = write(tmp_path / f"{kind}-{loaders}", llama(), config=config)
        out = source.with_suffix(".out")
        notes = convert(source, out, "mxfp8", loaders=loaders, activations=True)["notes"]
        assert fields_of(out).get("dequantize", False) == decodes
        assert any("quantizes no inputs" in note for note in notes) == decodes
        assert config_of(out)["dtype"] == ("bfloat16" if kind == "llama" else "float32")


@pytest.mark.parametrize("to", ["nvfp4", "mxfp8", "fp8", "fp8_128x128"])
@pytest.mark.parametrize(
    ("kind", "in_by_out", "names"),
    [
        ("qwen3_moe", False, ("gate_proj", "up_proj", "down_proj")),
        ("llama4_text", True, ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", False, ("w1", "w3", "w2")),
    ],
)
def test_3d_experts_give_the_bytes_of_their_layers(tmp_path, to, kind, in_by_out, names):
    if kind == "mixtral" and to != "fp8":
        to = "mxfp4"
    loaders = None if kind != "qwen3_moe" else "vllm"
    stacked, outputs = stacks(in_by_out), []
    for number, experts in enumerate((stacked, layers_of(stacked, names, in_by_out))):
        torch.manual_seed(1)
        folder = tmp_path / str(number)
        convert(moe(folder, kind, experts), folder / "out", to, loaders=loaders)
        outputs.append(read(folder / "out"))
    assert outputs[0].keys() == outputs[1].keys()
    for name, tensor in outputs[0].items():
        assert torch.equal(tensor.view(torch.uint8), outputs[1][name].view(torch.uint8))


def test_excluded_3d_experts_stay_as_their_loaders_read_them(tmp_path):
    source = moe(tmp_path / "qwen", experts=stacks())
    convert(source, tmp_path / "a", "fp8_row", exclude="experts.gate_up_proj")
    assert all(torch.equal(read(tmp_path / "a")[name], read(source)[name]) for name in stacks())
    source = moe(tmp_path / "llama4", "llama4_text", stacked := stacks(True))
    convert(source, tmp_path / "b", "fp8_row", exclude="experts")
    for name, expected in layers_of(stacked, in_by_out=True).items():
        assert torch.equal(read(tmp_path / "b")[name], expected)


def test_a_models_own_code_keeps_its_3d_experts(tmp_path):
    source = moe(tmp_path, "our_own_moe", stacks(), auto_map={"AutoModel": "own.Model"})
    assert "--exclude experts" in fails("convert", source, tmp_path / "out", "--to", "fp8_row")


@pytest.mark.parametrize("kind", ["llama4_text", "gemma4_text"])
def test_decoding_stacks_the_experts_that_transformers_holds_in_3d(tmp_path, kind):
    in_by_out = kind == "llama4_text"
    source = moe(tmp_path, kind, stacked := stacks(in_by_out))
    convert(source, tmp_path / "out", "mxfp8", loaders="blockscale")
    decoded = decode(tmp_path / "out", "bf16")
    assert decoded.keys() == read(source).keys()
    for name, tensor in stacked.items():
        expected = bs.dequantize(bs.quantize(tensor.mT if in_by_out else tensor, "mxfp8"))
        assert torch.equal(decoded[name], expected.mT if in_by_out else expected)


def test_packed_3d_experts_are_split_without_a_new_cast(tmp_path):
    source = moe(tmp_path, "llama4_text", stacked := stacks(True))
    convert(source, tmp_path / "whole", "nvfp4", dialect="modelopt", loaders="blockscale")
    assert stacked.keys() <= read(tmp_path / "whole").keys()
    done = convert(tmp_path / "whole", tmp_path / "split", "nvfp4")
    assert actions(done)[EXPERTS + ".2.up_proj.weight"] == "move"
    whole, split = decode(tmp_path / "whole"), decode(tmp_path / "split")
    for name in stacked:
        torch.testing.assert_close(split[name], whole[name], rtol=3e-7, atol=0)


def test_gpt_oss_gets_its_own_dialect(tmp_path):
    done = convert(moe(tmp_path, "gpt_oss", stacks(True)), tmp_path / "out", "mxfp4")
    assert (done["dialect"], actions(done)[EXPERTS + ".down_proj"]) == ("gpt-oss", "quantize")


def test_quantized_inputs_are_dropped_only_on_request(tmp_path):
    command = "convert", SAMPLES / "ct-mxfp8", tmp_path / "out", "--to", "nvfp4"
    assert "cannot keep the source's quantization of inputs; --allow-drop" in fails(*command)
    assert report(*command, "--allow-drop")["notes"][0].startswith("dropped the source's")
    assert report("convert", SAMPLES / "ct-mxfp8", tmp_path / "plain", "--to", "bf16")["total"]


def test_the_sources_fields_carry_over(tmp_path):
    def powers_of_two(tensors):
        tensors[DOWN + ".weight_scale_inv"].log2_().ceil_().exp2_()

    fields = {"scale_fmt": "ue8m0", "license_note": "ours"}
    source = edited("deepseek-fp8block", tmp_path, powers_of_two, lambda c: c.update(fields))
    convert(source, tmp_path / "same", "fp8_128x128", dialect="deepseek")
    assert fields.items() <= fields_of(tmp_path / "same").items()
    convert(source, tmp_path / "mx", "mxfp8")
    command = "convert", source, tmp_path / "out", "--dialect", "deepseek", "--requantize"
    assert "cannot keep the config's scale_fmt" in fails(*command, "--to", "fp8_128x128:exact")


@pytest.mark.slow
def test_a_way_out_counts_all_of_a_large_models_experts(tmp_path):
    names = (
        f"{EXPERTS}.{n}.{leaf}_proj.weight" for n in range(7000) for leaf in ("gate", "up", "down")
    )
    source = moe(tmp_path, experts={name: torch.ones(1, 32).bfloat16() for name in names})
    line = fails("convert", source, tmp_path / "out", "--to", "mxfp8")
    assert "; --for vllm or --to fp8_row would work" in line
