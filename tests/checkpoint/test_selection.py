"""Which layers a conversion quantizes, and what it says of the others."""

import itertools

import pytest
import torch

import blockscale as bs
from blockscale.checkpoint.dialects.patterns import matcher
from tests.support.checkpoints import (
    DOWN,
    KEY,
    LAYER,
    SAMPLES,
    actions,
    config_of,
    convert,
    llama,
    read,
    weight,
    write,
)
from tests.support.cli import fails, report, run

UNTIED = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", llama(layers=2), config=UNTIED)


def planned(source, to="nvfp4", **options):
    return actions(convert(source, source.with_name("out"), to, dry_run=True, **options))


@pytest.mark.parametrize(
    ("name", "shape", "outcome"),
    [
        ("model.layers.0.mlp.experts.7.w2.weight", (32, 32), "quantize"),
        ("model.layers.0.mlp.gate_up_proj.weight", (32, 32), "quantize"),
        ("model.layers.0.embed_tokens.weight", (32, 32), "an embedding"),
        ("encoder.block.0.relative_attention_bias.weight", (32, 32), "an embedding"),
        ("model.layers.0.self_attn.q_norm.weight", (4, 32), "a norm"),
        ("model.layers.0.block_sparse_moe.gate.weight", (8, 32), "a router"),
        ("model.layers.0.mlp.router.weight", (8, 32), "a router"),
        ("model.layers.0.mlp.shared_expert_gate.weight", (1, 32), "a router"),
        ("visual.blocks.0.attn.qkv.weight", (32, 32), "in a vision or audio tower"),
        ("mlp1.1.weight", (32, 32), "in a vision or audio tower"),
        ("mtp.layers.0.mlp.down_proj.weight", (32, 32), "in a multi-token-prediction layer"),
        ("classifier.weight", (32, 32), "an output head"),
        ("model.layers.0.mixer.A_log", (32, 32), "not a Linear's weight"),
        ("model.layers.0.mixer.conv1d.weight", (32, 1, 32), "more than two dimensions"),
        ("model.layers.0.mlp.experts.down_proj", (2, 32, 32), "3-D experts"),
        ("model.layers.0.mlp.fc.weight", (32, 40), "the reduced axis is no multiple of 16"),
    ],
)
def test_defaults(name, shape, outcome, tmp_path):
    source = write(tmp_path / "source", llama() | {name: weight(*shape)}, config=UNTIED)
    assert actions(convert(source, tmp_path / "out", "nvfp4"))[name].startswith(outcome)
    ignored = config_of(tmp_path / "out")["quantization_config"]["ignore"]
    assert (name.rpartition(".")[0] in ignored) == (outcome != "quantize")
    assert {"lm_head", "model.embed_tokens"} <= set(ignored)
    if outcome != "quantize":
        assert torch.equal(read(tmp_path / "out")[name], read(source)[name])


def test_include_and_exclude(source):
    assert planned(source)["lm_head.weight"] == "the head"
    done = planned(source, include="lm_head", exclude=["layers.1", "k_*"])
    assert done["lm_head.weight"] == done[DOWN + ".weight"] == "quantize"
    assert done[KEY + ".weight"] == done["model.layers.1.mlp.up_proj.weight"] == "excluded"
    assert done[LAYER + "self_attn.q_proj.weight"] == "fused with k_proj, which is left alone"


@pytest.mark.parametrize("group", [("o_proj", "q_proj"), "o_proj, q_proj"])
def test_more_fused_layers(group, source, tmp_path):
    convert(source, tmp_path / "out", "nvfp4", fuse=[group])
    scales = [v for k, v in read(tmp_path / "out").items() if "0.self_attn" in k and "global" in k]
    assert (len(scales), len(torch.cat(scales).unique())) == (4, 1)


def test_a_tied_head_is_never_quantized(tmp_path):
    source = write(tmp_path / "source", llama(), config={"tie_word_embeddings": True})
    assert planned(source, include="*")["lm_head.weight"] == "the head, which is tied"


def test_ignored_layers_are_known_under_other_names_by_few_patterns(tmp_path):
    names = [f"vision_model.blocks.{n}.qkv" for n in range(50)] + [LAYER + "moe.gate"]
    tensors = llama(layers=2) | {name + ".weight": weight(8, 32) for name in names}
    tensors["decoder.0.conv.weight"] = weight(8, 8, 3)
    convert(write(tmp_path / "source", tensors), tmp_path / "out", "mxfp8", exclude="layers.1")
    ignore = config_of(tmp_path / "out")["quantization_config"]["ignore"]
    patterns = [pattern for pattern in ignore if pattern.startswith("re:")]
    ignored = matcher(patterns, wildcards=False)
    assert len(patterns) < 10
    assert ignored("model.vision_tower.layers.3.q_proj")
    assert ignored("model.language_model.layers.1.mlp.up_proj")
    assert ignored("a_tied_head")
    assert not ignored("decoder.layers.0.mlp.up_proj")
    assert not ignored("model.language_model.layers.0.mlp.gate_proj")
    assert not ignored("model.language_model.layers.10.mlp.up_proj")


@pytest.mark.parametrize(
    "patterns",
    [
        "re:.*layers\\.0\\..*_proj$",
        "LAYERS.0",
        "layers.0,input_layernorm,",
        "layers.0.mlp, layers.0.self_attn",
    ],
)
def test_patterns_as_people_type_them(source, patterns):
    done = planned(source, exclude=patterns)
    assert done == planned(source, exclude="layers.0")
    assert list(done.values()).count("excluded") == 7


@pytest.mark.parametrize("pattern", ["lm_head", "re:.*lm_head"])
def test_a_tied_head_may_be_excluded(tmp_path, pattern):
    tensors = {name: tensor for name, tensor in llama().items() if "lm_head" not in name}
    source = write(tmp_path / "source", tensors, config={})
    assert planned(source, exclude=pattern) == planned(source)
    assert "it is tied" in fails(
        "convert", source, tmp_path / "o", "--to=fp8", "--include", pattern
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "--to NVFP4 --dialect Compressed_Tensors --for VLLM",
            ("nvfp4:search", "compressed-tensors"),
        ),
        ("--to nvfp4 --scale-rule Nearest", ("nvfp4", "compressed-tensors")),
        ("--to fp8-row", ("fp8_row", "compressed-tensors")),
        ("--to FP8-128X128:Exact --dialect DeepSeek", ("fp8_128x128:exact", "deepseek")),
        ("--to mxfp4 --scale-rule FLOOR", ("mxfp4:floor", "compressed-tensors")),
        ("--to bfloat16", ("bfloat16", None)),
        ("--to torch.float16", ("float16", None)),
        ("--to FP32", ("float32", None)),
    ],
)
def test_names_as_people_type_them(source, tmp_path, arguments, expected):
    done = report("convert", source, tmp_path / "out", "--dry-run", *arguments.split())
    assert (done["format"], done["dialect"]) == expected


def test_a_quantized_sources_choices_stand(tmp_path):
    done = actions(convert(SAMPLES / "deepseek-fp8block", tmp_path / "out", "mxfp8"))
    assert done[DOWN + ".weight"] == "requantize"
    assert done[KEY + ".weight"] == "unquantized in the source"


def test_activations_are_declared_on_request_or_as_in_the_source(source, tmp_path):
    def inputs(source, to, **options):
        convert(source, out := tmp_path / str(next(numbers)), to, **options)
        config = config_of(out)["quantization_config"]
        return config["config_groups"]["group_0"]["input_activations"]

    numbers = itertools.count()
    assert inputs(source, "mxfp8") is None
    assert inputs(source, "mxfp6", activations=True)["num_bits"] == 8
    assert inputs(SAMPLES / "ct-fp8block", "mxfp8") == inputs(source, "mxfp8", activations=True)
    for sample, format in (
        ("ct-mxfp8", "mxfp8"),
        ("ct-mxfp4", "mxfp4"),
        ("ct-fp8block", "fp8_128x128"),
    ):
        group = config_of(SAMPLES / sample)["quantization_config"]["config_groups"]["group_0"]
        assert inputs(source, format, activations=True) == group["input_activations"]
        assert inputs(SAMPLES / sample, format) == group["input_activations"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--to fp7", "unknown format 'fp7'"),
        ("--to mxfp8 --dialect torchao", "must be one of compressed-tensors, modelopt"),
        ("--to mxfp6 --dialect modelopt", "not mxfp6:even; --dialect compressed-tensors has it"),
        ("--to fp8_e5m2", "blockscale.checkpoint.save stores it"),
        ("--to mxfp4 --dialect gpt-oss", "only the experts of a gpt-oss model"),
        (
            "--to nvfp4 --scale-rule floor",
            "has no scale rule 'floor'; it has nearest, 4over6, search",
        ),
        ("--to mxfp4:up --scale-rule floor", "name different rules"),
        ("--to bf16 --dialect modelopt", "takes no dialect"),
        ("--to bf16 --exclude mlp", "takes no options of a cast"),
        ("--to nvfp4 --activations", "needs calibrated input scales"),
        ("--to nvfp4 --exclude mpl", "--exclude 'mpl' matches no weight matrix"),
        ("--to nvfp4 --exclude layers", "nothing to quantize in"),
        ("--to nvfp4 --include embed_tokens", "cannot take 'model.embed_tokens.weight': an embed"),
        ("--to nvfp4 --exclude re:(", "--exclude: 're:(' is no regular expression"),
        ("--to nvfp4 --for tgi", "--for must be one of transformers, vllm, sglang, blockscale"),
        ("--to nvfp4 --fuse wq,wk", "--fuse wq,wk matches no layers"),
    ],
)
def test_refused_options(source, tmp_path, arguments, message):
    assert message in fails("convert", source, tmp_path / "out", *arguments.split())
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_dry_run_foretells_the_conversion(source, tmp_path):
    arguments = "convert", source, tmp_path / "out", "--to", "mxfp4"
    table, foretold = run(*arguments, "--dry-run").stdout, report(*arguments, "--dry-run")
    assert all(text in table for text in ("Would write", "an embedding", DOWN))
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    result = run(*arguments)
    assert all(text in result.stdout for text in ("14 quantized", "bits per weight", "SNR 1"))
    assert "B/s" in result.stderr
    assert foretold["total"]["bytes"] == sum(t.nbytes for t in read(tmp_path / "out").values())


def test_the_python_function_reports_progress(source, tmp_path):
    calls = []
    bs.checkpoint.convert(source, tmp_path / "out", "mxfp8", progress=lambda *a: calls.append(a))
    total = sum(tensor.nbytes for tensor in read(source).values())
    assert calls == sorted(calls)
    assert calls[-1] == (total, total)
