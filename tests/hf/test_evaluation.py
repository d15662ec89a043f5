"""`evaluate`: its figures against whole models', its memory, and what it refuses."""

import json
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.hf.helpers import auto, converted, original, transformers  # isort: skip
from evaluation_sweep import WINDOWS, of_whole_models

from blockscale.checkpoint import CheckpointError
from blockscale.hf import evaluate, evaluation, hollow, windows
from tests.support.checkpoints import config_of, convert

FIGURES = "kl_divergence", "perplexity", "original_perplexity", "top1_agreement"
SMALL = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
HEADS = SMALL | {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 4,
    "vocab_size_per_layer_input": 256,
    **dict.fromkeys(("head_dim", "global_head_dim", "hidden_size_per_layer_input"), 32),
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}


def saved(folder, kind, **fields):
    """The original of a tiny model, and its conversion."""
    torch.manual_seed(0)
    model = auto().from_config(transformers.AutoConfig.for_model(kind, **fields))
    for parameter in (p for p in model.parameters() if p.dim() == 2):
        parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder / "original")
    convert(folder / "original", folder / "packed", "nvfp4", loaders="blockscale")
    return folder / "packed", folder / "original"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("pair"), "llama", **HEADS)


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | fields))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        # Sliding and full layers in turn, a tied head and a soft cap that bites.
        ("gemma2", HEADS | {"head_dim": 32, "sliding_window": 4, "final_logit_softcapping": 1.0}),
        # Later layers reuse the keys and values of earlier ones, and each has its own embedding.
        ("gemma4_text", HEADS | SHARING),
        ("phi3", HEADS | {"original_max_position_embeddings": 36, "rope_parameters": LONGROPE}),
        ("mixtral", HEADS | {"num_local_experts": 4}),
        ("cohere", HEADS | {"logit_scale": 3.0}),
        ("lfm2", HEADS | {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False}),
    ],
)
def test_the_figures_are_those_of_whole_models(kind, fields, tmp_path, monkeypatch):
    packed, source = saved(tmp_path, kind, **fields)
    convert(packed, tmp_path / "decoded", "fp32")
    text = [*WINDOWS, list(range(100)), [7, 9], list(range(50, 130))]
    expected = of_whole_models(source, tmp_path / "decoded", text)
    # So that there are several rounds, batches and chunks.
    monkeypatch.setattr(windows, "_BATCH_TOKENS", 100)
    monkeypatch.setattr(evaluation, "_BATCHES_AT_ONCE", 3)
    monkeypatch.setattr(evaluation, "_CHUNK_ELEMENTS", 0)
    report = evaluate(packed, source, text, by_layer=True)
    assert {key: report[key] for key in FIGURES} == pytest.approx(expected, rel=1e-4)
    assert report["predicted_tokens"] == sum(len(window) - 1 for window in text)
    assert report["kl_divergence"] > 1e-4 and report["not_modelled"] == []


def test_a_quantized_head_counts(tmp_path):
    packed = converted(tmp_path, include="lm_head", exclude="layers")
    convert(packed, tmp_path / "decoded", "fp32")
    expected = of_whole_models(tmp_path / "original", tmp_path / "decoded", WINDOWS)
    report = evaluate(packed, tmp_path / "original", WINDOWS)
    assert report["kl_divergence"] == pytest.approx(expected["kl_divergence"], rel=1e-3)


def test_a_model_does_not_differ_from_itself(pair):
    report = evaluate(pair[0], pair[0], WINDOWS)
    assert (report["kl_divergence"], report["top1_agreement"]) == (0, 1)


def test_the_error_is_found_in_the_layer_that_has_it(tmp_path):
    source = original(tmp_path, num_hidden_layers=3)
    convert(source, tmp_path / "packed", "nvfp4", exclude="layers.0,layers.2")
    layers = evaluate(tmp_path / "packed", source, WINDOWS, by_layer=True)["layers"]
    assert [layer["name"] for layer in layers] == [f"model.layers.{n}" for n in range(3)]
    assert [layer["added_error"] > 0 for layer in layers] == [False, True, False]
    assert [layer["accumulated_error"] > 0 for layer in layers] == [False, True, True]
    assert layers[1]["added_error"] == layers[1]["accumulated_error"]


def test_one_layer_is_in_memory_at_a_time_and_each_is_read_once(pair, monkeypatch):
    monkeypatch.setattr(windows, "_BATCH_TOKENS", 1)
    models, held, read = [], [], hollow.HollowModel._read

    def spy(self, slot):
        models.extend({self} - set(models))
        present = (
            (id(model), name.split(".")[2])
            for model in models
            for name, p in model.module.named_parameters()
            if ".layers." in name and p.stride(-1) and not p.is_meta
        )
        held.append((slot.names[0], len(set(present))))
        return read(self, slot)

    monkeypatch.setattr(hollow.HollowModel, "_read", spy)
    evaluate(*pair, WINDOWS, by_layer=True)
    assert max(count for _, count in held) == 1
    names = [name for name, _ in held]
    assert names.count("model.layers.1.mlp.up_proj.weight") == 2  # once for each model
    assert names.count("lm_head.weight") == 1  # which both have alike


def test_declared_inputs_and_caches_are_named_as_not_modelled(tmp_path):
    packed = converted(tmp_path, to="fp8_row", activations=True)
    cache = {"kv_cache_scheme": {"num_bits": 4, "type": "float", "strategy": "tensor"}}
    edit_config(packed, quantization_config=config_of(packed)["quantization_config"] | cache)
    assert evaluate(packed, tmp_path / "original", WINDOWS)["not_modelled"] == [
        f"the quantized inputs of 14 weights in {packed}",
        f"the quantized KV cache of {packed}",
    ]


def test_a_model_s_own_code_runs_only_if_it_is_allowed(tmp_path):
    source = original(tmp_path)
    (source / "own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    expected = evaluate(source, source, WINDOWS)["perplexity"]
    own = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(source, auto_map=own)
    assert evaluate(source, source, WINDOWS)["perplexity"] == expected
    edit_config(source, model_type="own", architectures=["OwnModel"])
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        evaluate(source, source, WINDOWS)
    assert not (tmp_path / "ran").exists()
    assert evaluate(source, source, WINDOWS, trust_remote_code=True)["perplexity"] == expected
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("bert", HEADS, "later tokens change its logits"),
        # Its `forward` rescales the weights of all its layers.
        ("rwkv", SMALL, "cannot be run layer by layer"),
    ],
)
def test_a_model_that_would_be_misjudged_is_refused(kind, fields, message, tmp_path):
    packed, source = saved(tmp_path, kind, **fields)
    threads = set(threading.enumerate())
    with pytest.raises(CheckpointError, match=message):
        evaluate(packed, source, WINDOWS)
    assert not [t for t in set(threading.enumerate()) - threads if "_run" in t.name]


def test_a_weight_that_is_read_outside_its_layer_is_noticed(pair, monkeypatch):
    forward = transformers.LlamaModel.forward

    def reading(self, **inputs):
        outputs = forward(self, **inputs)
        outputs.last_hidden_state += self.layers[0].input_layernorm.weight
        return outputs

    monkeypatch.setattr(transformers.LlamaModel, "forward", reading)
    with pytest.raises(CheckpointError, match="from outside that layer"):
        evaluate(*pair, WINDOWS)


def test_other_models_are_refused(pair, tmp_path):
    with pytest.raises(CheckpointError, match=r"was not made from .*\[256, 64\] in the first"):
        evaluate(pair[0], original(tmp_path), WINDOWS)
    t5 = original(tmp_path / "t5", "t5")
    with pytest.raises(CheckpointError, match="no causal language model"):
        evaluate(t5, t5, WINDOWS)


def test_a_nan_is_refused(tmp_path):
    packed, source = saved(tmp_path, "llama", **HEADS)
    tensors = load_file(packed / "model.safetensors")
    tensors["model.embed_tokens.weight"][99] = torch.nan
    save_file(tensors, packed / "model.safetensors")
    with pytest.raises(CheckpointError, match="packed gives NaN or Inf on this text"):
        evaluate(packed, source, [list(range(100, 80, -1))[::-1]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ([[5]], {}, "too short"),
        ([[5, 256]], {}, "has the token 256"),
        (WINDOWS, {"context": 4096}, "takes at most 2048"),
        (WINDOWS, {"max_tokens": 0}, "max_tokens must be at least 2"),
        (None, {}, "there is no tokenizer"),
    ],
)
def test_bad_arguments_are_named(text, options, message, pair):
    with pytest.raises(ValueError, match=message):
        evaluate(*pair, text, **options)


@pytest.mark.cuda
def test_a_gpu_gives_the_figures_of_the_cpu(pair):
    cpu, gpu = (evaluate(*pair, WINDOWS, by_layer=True, device=d) for d in ("cpu", "cuda"))
    for key in FIGURES[:3]:
        assert gpu[key] == pytest.approx(cpu[key], rel=1e-3)
    assert gpu["layers"][1] == pytest.approx(cpu["layers"][1], rel=1e-3)
