"""`convert` with `calibrate`: what it gains, the scales that it stores, and what it refuses."""

import json
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.hf.helpers import auto, original, transformers  # isort: skip

import blockscale as bs
from blockscale.checkpoint import CheckpointError
from blockscale.cli import app
from blockscale.hf import evaluate, hollow
from blockscale.hf.calibration import visitor
from tests.support.checkpoints import config_of, contents, convert, read

# Few kinds of tokens, so that a random model's inputs are correlated as a trained one's are.
TEXT, OTHER = torch.randint(1, 9, (2, 8, 64), generator=torch.Generator().manual_seed(0))
FOR_US = {"loaders": "blockscale"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return original(tmp_path_factory.mktemp("llama"))


def divergence(folder, source):
    return evaluate(folder, source, OTHER)["kl_divergence"]


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "to", "options"),
    [
        ("llama", "nvfp4", {}),
        ("llama", "mxfp4", {"formats": "down_proj=fp8_row"}),
        ("llama", "nvfp4", {"include": "lm_head", "exclude": "layers"}),
        ("falcon", "nvfp4", {}),  # which multiplies by its weights without `linear`
        ("qwen3_moe", "nvfp4", {"exclude": "self_attn"}),
        ("mixtral", "mxfp4", {"exclude": "self_attn"}),
        ("gpt_oss", "mxfp4", {}),  # 3-D and transposed, in the file too
        ("llama4_text", "nvfp4", {"exclude": "self_attn,shared_expert"}),  # a batched product
    ],
)
def test_it_loses_less_on_other_text(kind, to, options, tmp_path):
    source = original(tmp_path, kind)
    convert(source, tmp_path / "plain", to, **options, **FOR_US)
    report = convert(source, tmp_path / "out", to, calibrate=TEXT, **options, **FOR_US)
    assert not [note for note in report["notes"] if "does not reach" in note]
    assert divergence(tmp_path / "out", source) < 0.7 * divergence(tmp_path / "plain", source)
    # So whatever loads the one loads the other.
    assert config_of(tmp_path / "out") == config_of(tmp_path / "plain")
    forms = (
        {k: (t.dtype, t.shape) for k, t in read(tmp_path / f).items()} for f in ("out", "plain")
    )
    assert next(forms) == next(forms)


def test_the_same_tokens_give_the_same_bytes_in_any_form(source, tmp_path):
    padded = {"input_ids": torch.nn.functional.pad(TEXT, (3, 0))}
    padded["attention_mask"] = (padded["input_ids"] != 0).long()
    (tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, TEXT.tolist())))
    forms = [TEXT, TEXT, iter(TEXT.split(3)), padded, [padded], tmp_path / "text.jsonl"]
    for number, text in enumerate(forms):
        convert(source, tmp_path / str(number), "nvfp4", calibrate=text, activations=True)
        assert contents(tmp_path / str(number)) == contents(tmp_path / "0")


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_gpu_repeats_itself_and_is_as_good_as_a_cpu(kind, tmp_path):
    source = original(tmp_path, kind)
    options = {"calibrate": TEXT, "activations": True, "kv_cache": True, **FOR_US}
    for name, device in {"cpu": "cpu", "gpu": "cuda", "again": "cuda"}.items():
        convert(source, tmp_path / name, "nvfp4", device=device, **options)
    assert contents(tmp_path / "gpu") == contents(tmp_path / "again")
    on_gpu = evaluate(tmp_path / "gpu", source, OTHER, device="cuda")["kl_divergence"]
    assert on_gpu == pytest.approx(divergence(tmp_path / "cpu", source), rel=0.3)


def largest_inputs(source):
    """Of each Linear, and the cached keys and values, by transformers alone."""
    model, found = auto().from_pretrained(source, dtype=torch.float32), {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                lambda _, x, n=name: found.update({n: x[0].abs().max()})
            )
    with torch.no_grad():
        cache = model(TEXT, use_cache=True).past_key_values
    for number, layer in enumerate(cache.layers):
        found[f"model.layers.{number}.self_attn.k"] = layer.keys.abs().max()
        found[f"model.layers.{number}.self_attn.v"] = layer.values.abs().max()
    return {name: value.item() for name, value in found.items()}


@pytest.mark.parametrize(
    ("to", "dialect", "leaf", "amax_of", "cache"),
    [
        ("nvfp4", "compressed-tensors", "input_global_scale", lambda s: 2688 / s, "{}_scale"),
        ("fp8", "compressed-tensors", "input_scale", lambda s: 448 * s, "{}_scale"),
        ("nvfp4", "modelopt", "input_scale", lambda s: 2688 * s, "{0}_proj.{0}_scale"),
        ("fp8", "modelopt", "input_scale", lambda s: 448 * s, "{0}_proj.{0}_scale"),
    ],
)
def test_scales_stand_for_the_largest_inputs(to, dialect, leaf, amax_of, cache, source, tmp_path):
    options = {"dialect": dialect, "calibrate": TEXT}
    convert(source, tmp_path / "weights", to, **options)
    assert not [n for n in read(tmp_path / "weights") if "input_" in n and n.endswith("scale")]
    report = convert(source, tmp_path / "out", to, activations=True, kv_cache=True, **options)
    assert (report["calibration"]["input_scales"], report["calibration"]["cache_scales"]) == (14, 4)
    tensors = read(tmp_path / "out")
    for name, expected in largest_inputs(source).items():
        if name.endswith("_proj"):
            actual = amax_of(tensors[f"{name}.{leaf}"].item())
        elif name != "lm_head":
            actual = 448 * tensors[name[:-1] + cache.format(name[-1])].item()
        else:
            continue
        assert expected * 0.98 <= actual < expected * 1.3, name
    group = {tensors[f"model.layers.1.self_attn.{p}_proj.{leaf}"].item() for p in "qkv"}
    assert len(group) == 1
    judged = evaluate(tmp_path / "out", source, OTHER)
    assert len(judged["modelled"]) == 2 and not judged["not_modelled"]
    assert judged["kl_divergence"] > 1.5 * divergence(tmp_path / "weights", source)


@pytest.mark.parametrize("to", ["nvfp4", "fp8"])
def test_evaluate_quantizes_inputs_and_the_cache_as_transformers_does(to, source, tmp_path):
    pytest.importorskip("compressed_tensors")
    convert(source, tmp_path / "out", to, calibrate=TEXT, activations=True, kv_cache=True)
    with torch.no_grad():
        models = (auto().from_pretrained(folder) for folder in (source, tmp_path / "out"))
        p, q = (model(OTHER).logits[:, :-1].float().log_softmax(-1) for model in models)
    expected = (p.exp() * (p - q)).sum(-1).mean().item()
    # It computes in bf16, which adds a little of its own.
    assert divergence(tmp_path / "out", source) == pytest.approx(expected, rel=0.1, abs=3e-4)


def test_scales_are_added_to_a_quantized_model_whose_codes_stay(source, tmp_path):
    convert(source, tmp_path / "plain", "nvfp4")
    with pytest.raises(CheckpointError, match="nothing to do"):
        convert(tmp_path / "plain", tmp_path / "out", "nvfp4", calibrate=TEXT)
    convert(tmp_path / "plain", tmp_path / "out", "nvfp4", calibrate=TEXT, activations=True)
    before, after = read(tmp_path / "plain"), read(tmp_path / "out")
    assert len(after) == len(before) + 14
    assert all(
        torch.equal(t.view(torch.uint8), after[n].view(torch.uint8)) for n, t in before.items()
    )


def test_an_expert_that_no_token_chooses_is_covered(tmp_path, monkeypatch):
    source = original(tmp_path, "qwen3_moe", num_experts=32, num_experts_per_tok=1)
    seen, multiply = set(), visitor.Calibrator.multiply

    def spy(self, products):
        seen.update(w.name for product in products.values() for w in product.weights)
        return multiply(self, products)

    monkeypatch.setattr(visitor.Calibrator, "multiply", spy)
    convert(source, tmp_path / "plain", "nvfp4", **FOR_US)
    convert(source, tmp_path / "out", "nvfp4", calibrate=TEXT, activations=True, **FOR_US)
    experts = [f"model.layers.0.mlp.experts.{number}." for number in range(32)]
    idle = next(e for e in experts if e + "up_proj.weight" not in seen)
    tensors = read(tmp_path / "out")
    for leaf in ("gate_proj", "up_proj", "down_proj"):
        assert len({tensors[f"{e}{leaf}.input_global_scale"].item() for e in experts}) == 1

    model, inputs = auto().from_pretrained(source, dtype=torch.float32), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    model(OTHER)
    weight = read(source)[idle + "up_proj.weight"].float()

    def loss(folder):
        values = bs.dequantize(bs.checkpoint.load(folder)[idle + "up_proj.weight"], torch.float32)
        return (inputs[0] @ (values - weight).T).square().sum()

    assert loss(tmp_path / "out") < 0.7 * loss(tmp_path / "plain")


def test_a_weight_that_no_text_reaches_is_cast_plainly_and_gets_no_made_up_scale(tmp_path):
    source, extra = original(tmp_path), "model.layers.2.mlp.down_proj"
    edit_weights(source, lambda t: t.update({f"{extra}.weight": torch.randn(128, 256).bfloat16()}))
    convert(source, tmp_path / "plain", "nvfp4")
    report = convert(source, tmp_path / "out", "nvfp4", calibrate=TEXT)
    assert any(f"does not reach 1 weights, such as '{extra}" in note for note in report["notes"])
    assert torch.equal(*(read(tmp_path / f)[f"{extra}.weight_packed"] for f in ("out", "plain")))
    with pytest.raises(CheckpointError, match=f"has no '{extra}.*--exclude"):
        convert(source, tmp_path / "static", "nvfp4", calibrate=TEXT, activations=True)


@pytest.mark.parametrize("text", [[[3, 4]], [[7] * 500]], ids=["two tokens", "one repeated"])
def test_poor_text_and_dead_channels_give_a_sound_model(text, tmp_path):
    source = original(tmp_path)
    edit_weights(source, lambda t: t["model.layers.0.input_layernorm.weight"][::2].zero_())
    convert(source, tmp_path / "plain", "nvfp4", scale_rule="nearest")
    convert(source, tmp_path / "out", "nvfp4", calibrate=text)
    assert divergence(tmp_path / "out", source) < 1.3 * divergence(tmp_path / "plain", source)


def test_one_layer_is_in_memory_at_a_time_and_is_read_once(source, tmp_path, monkeypatch):
    held, read_slot = [], hollow.HollowModel._read

    def spy(self, slot):
        named = self.module.named_parameters()
        present = {
            n.split(".")[2] for n, p in named if ".layers." in n and p.stride(-1) and not p.is_meta
        }
        held.append((slot.names[0], len(present)))
        return read_slot(self, slot)

    monkeypatch.setattr(hollow.HollowModel, "_read", spy)
    steps = []
    convert(source, tmp_path / "out", "nvfp4", calibrate=TEXT, progress=lambda *s: steps.append(s))
    assert max(count for _, count in held) == 1 and len(dict(held)) == len(held)
    assert steps == [(done, 4) for done in range(1, 5)]


def spoil(name):
    return lambda folder: edit_weights(folder, lambda t: t[name].view(-1)[:1].fill_(torch.nan))


def drop_key_heads(folder):
    config = {k: v for k, v in config_of(folder).items() if k != "num_key_value_heads"}
    (folder / "config.json").write_text(json.dumps(config))


def retype(folder):
    fields = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config_of(folder) | fields))
    (folder / "own.py").write_text("raise SystemExit('the code of the model ran')")


@pytest.mark.parametrize(
    ("kind", "damage", "options", "message"),
    [
        ("llama", None, {"calibrate": [[5]]}, "too short"),
        ("llama", None, {"calibrate": [[5, 999]]}, "has the token 999"),
        ("llama", None, {"calibrate": ["words"]}, "no tokenizer"),
        ("llama", None, {"calibrate": [[5, 6]], "activations": True}, "has 2 tokens.*at least 64"),
        ("llama", None, {"calibrate": None, "activations": True}, "--calibrate finds them"),
        ("llama", None, {"calibrate": None, "kv_cache": True}, "--kv-cache needs --calibrate"),
        ("llama", None, {"to": "bf16"}, "no options of a cast"),
        (
            "llama",
            None,
            {"to": "fp8_128x128", "dialect": "deepseek", "kv_cache": True},
            "no scales",
        ),
        ("llama", spoil("model.layers.1.mlp.up_proj.weight"), {}, "up_proj.weight' holds a NaN"),
        ("llama", spoil("model.layers.1.input_layernorm.weight"), {}, "gets NaN or Inf"),
        ("llama", retype, {}, "--trust-remote-code"),
        (
            "llama",
            drop_key_heads,
            {"kv_cache": True, "loaders": "transformers"},
            "only beside num_key_value_heads",
        ),
        ("t5", None, {}, "no causal language model"),
        ("deepseek_v3", None, {"kv_cache": True}, "--kv-cache needs all cached attention"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(kind, damage, options, message, tmp_path):
    source, threads = original(tmp_path, kind), set(threading.enumerate())
    if damage:
        damage(source)
    with pytest.raises(ValueError, match=message) as refusal:
        convert(source, tmp_path / "out", **{"to": "nvfp4", "calibrate": TEXT, **FOR_US} | options)
    assert "\n" not in str(refusal.value) and list(tmp_path.iterdir()) == [source]
    assert not [t for t in set(threading.enumerate()) - threads if "_run" in t.name]


def test_a_cache_that_layers_share_gets_no_scales(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 4}
    sizes |= {"vocab_size": 64, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 32}
    kinds = ["sliding_attention", "full_attention"] * 2
    config = transformers.Gemma4TextConfig(**sizes, layer_types=kinds, num_kv_shared_layers=2)
    auto().from_config(config).save_pretrained(source := tmp_path / "original")
    with pytest.raises(CheckpointError, match=r"--kv-cache: model\.layers\.2\.self_attn"):
        convert(source, tmp_path / "out", "fp8", calibrate=TEXT, kv_cache=True, **FOR_US)


def test_cache_scales_for_a_vision_tower_are_refused_before_the_model_runs(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 32, "num_local_experts": 2}
    text |= {"intermediate_size": 64, "intermediate_size_mlp": 64}
    vision = {"image_size": 28, "intermediate_size": 256, "vision_output_dim": 64}
    vision |= {"projector_input_dim": 64, "projector_output_dim": 64}
    config = transformers.Llama4Config(text_config=sizes | text, vision_config=sizes | vision)
    transformers.Llama4ForConditionalGeneration(config).save_pretrained(source := tmp_path / "in")
    options = {"calibrate": TEXT, "kv_cache": True, "progress": pytest.fail, **FOR_US}
    with pytest.raises(CheckpointError, match=r"no text reaches vision_model\..* vision or audio"):
        convert(source, tmp_path / "out", "fp8", **options)


def test_a_destination_under_a_file_is_refused_before_the_model_runs(source, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="file is not a folder"):
        convert(source, tmp_path / "file/a/out", "nvfp4", calibrate=TEXT, progress=pytest.fail)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_no_result(mode, source, tmp_path):
    options = {"calibrate": TEXT[:2], "activations": True, "kv_cache": True}
    convert(source, tmp_path / "expected", "nvfp4", **options)
    with mode():
        convert(source, tmp_path / "out", "nvfp4", **options)
        measured = divergence(tmp_path / "out", source)
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")
    assert measured == divergence(tmp_path / "out", source)


@pytest.mark.parametrize("to", ["nvfp4_16x16", "nvfp4_4over6"])
def test_weights_are_rounded_for_an_engines_cast_of_the_inputs(to, source, tmp_path, monkeypatch):
    formats = set()

    def spy(x, format, amax):
        formats.add(format.name)
        return bs.fake_quantize(x, format, amax=amax)

    monkeypatch.setattr(visitor, "fake_quantize", spy)
    convert(source, tmp_path / "out", to, calibrate=TEXT[:2], activations=True)
    assert formats == {"nvfp4"}


def test_cache_scales_are_refused_for_a_loader_that_has_no_place_for_them(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.Lfm2Config(**sizes, num_key_value_heads=2, intermediate_size=64)
    auto().from_config(config).save_pretrained(source := tmp_path / "original")
    options, message = {"calibrate": TEXT, "kv_cache": True}, "vLLM cannot load.*--for transformers"
    with pytest.raises(CheckpointError, match=message):
        convert(source, tmp_path / "out", "fp8", **options)
    convert(source, tmp_path / "out", "fp8", loaders="transformers", **options)
    with pytest.raises(CheckpointError, match=message):
        convert(tmp_path / "out", tmp_path / "moved", "fp8")


def test_a_conv1d_is_calibrated_along_its_inputs(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=2, n_positions=64)
    auto().from_config(config).save_pretrained(source := tmp_path / "original")
    options = {"dialect": "modelopt", **FOR_US}
    convert(source, tmp_path / "plain", "nvfp4", **options)
    assert not convert(source, tmp_path / "out", "nvfp4", calibrate=TEXT, **options)["notes"]
    assert divergence(tmp_path / "out", source) < 0.7 * divergence(tmp_path / "plain", source)


def test_the_command(source, tmp_path):
    (text := tmp_path / "text.json").write_text(json.dumps(TEXT.tolist()))
    command = ["convert", str(source), str(tmp_path / "out"), "--to", "nvfp4", "--device", "cpu"]
    command += ["--calibrate", str(text), "--max-tokens", "200", "--activations", "--kv-cache"]
    for options in (["--dry-run"], []):
        assert not (tmp_path / "out").exists()
        result = CliRunner().invoke(app, command + options)
        assert result.exit_code == 0, result.output
        assert "Calibration: the first 200 tokens" in result.output
        assert "14 input scales; 4 cache scales" in result.output
    assert "Calibrating" in result.output and (tmp_path / "out" / "config.json").exists()


def test_an_unquantized_head_never_runs(source, tmp_path, monkeypatch):
    """Some models multiply by a copy of its weight, and the logits would be the largest tensor."""
    loaded, stages = hollow.HollowModel.loaded, []
    monkeypatch.setattr(hollow.HollowModel, "loaded", lambda m, s: stages.append(s) or loaded(m, s))
    convert(source, tmp_path / "out", "nvfp4", calibrate=TEXT)
    assert stages == ["model.embed_tokens", "model.layers.0", "model.layers.1"]
