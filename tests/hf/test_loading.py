"""`hf.from_pretrained` and `load_quantized` give the model that transformers gives the decoding."""

import copy
import io
import json
import runpy
from pathlib import Path

import pytest
import torch

import blockscale as bs
from tests.hf.helpers import (
    IDS,
    assert_same_tensors,
    assert_same_weights,
    auto,
    both_loaders,
    converted,
    decoded,
    device_types,
    error,
    filled,
    logits,
    original,
    packed_layers,
    transformers,
)
from tests.support.checkpoints import config_of, convert, read, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* were decoded")]
Refused = bs.checkpoint.CheckpointError


@both_loaders
@pytest.mark.filterwarnings("error:the model has no place")
@pytest.mark.parametrize(
    ("kind", "to", "options", "layers"),
    [
        ("llama", "nvfp4", {}, 14),
        ("llama", "fp8_128x128", {"dialect": "deepseek"}, 14),
        ("qwen2", "mxfp4", {}, 14),  # a tie, and biases
        ("falcon", "mxfp8", {}, 8),  # a subclass of Linear
        ("t5", "nvfp4", {}, 16),  # it initialises its children, and looks at their weights
        ("nomic_bert", "nvfp4", {"loaders": "blockscale"}, 14),  # q, k and v are stored as one
        ("nomic_bert", "fp8", {"loaders": "blockscale"}, 14),
        ("nomic_bert", "fp8_128x128", {"loaders": "blockscale"}, 14),
        ("qwen3_moe", "mxfp4", {}, 8),
        ("llama4_text", "nvfp4", {}, 14),  # its experts are [E, in, out], and stored apart
        ("nemotron_h", "fp8_row", {}, None),  # its experts have no gate
    ],
)
def test_a_model_has_the_checkpoints_weights(load, kind, to, options, layers, tmp_path):
    folder = converted(tmp_path, kind, to, **options)
    model, plain = load(folder, kind), decoded(folder, kind)
    assert len(packed_layers(model)) == layers or (layers is None and packed_layers(model))
    assert_same_weights(model, plain)
    assert error(logits(model), logits(plain)) < 0.03


def test_a_split_within_a_block_is_decoded(tmp_path):
    source = original(tmp_path, "nomic_bert", hidden_size=192)
    convert(source, tmp_path / "packed", "fp8_128x128", loaders="blockscale")
    with pytest.warns(UserWarning, match="2 quantized weights, such as .*Wqkv.* were decoded"):
        model = bs.hf.from_pretrained(tmp_path / "packed")
    assert {name.rpartition(".")[2] for name in packed_layers(model)} >= {"q_proj", "o_proj"}
    assert not any("k_proj" in name for name in packed_layers(model))
    assert_same_weights(model, decoded(tmp_path / "packed", "nomic_bert"))


@both_loaders
def test_a_loaded_model_is_ready_to_generate(load, tmp_path):
    folder = converted(tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    model = load(folder)
    assert not any(module.training for module in model.modules())
    assert model.generation_config.eos_token_id == [2, 7]


@pytest.mark.parametrize("compiled", [False, True])
def test_generation_follows_the_models_own_logits(native, compiled, tmp_path, monkeypatch):
    folder, ids = converted(tmp_path), IDS.to(native)
    model, options, graphs, replays = bs.hf.from_pretrained(folder, device=native), {}, [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._inductor.compile(graph, inputs)

    def counted(graph, replay=torch.cuda.CUDAGraph.replay):
        replays.append(id(graph))
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    if compiled:
        torch.compiler.reset()
        options = {"cache_implementation": "static"}
        if torch.device(native).type == "cpu":  # on a GPU, generate compiles with CUDA graphs
            config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
            config._compile_all_devices = True
            options["compile_config"] = config
    lengths = {"max_new_tokens": 6, "min_new_tokens": 6}
    result = model.generate(
        ids, **lengths, output_logits=True, return_dict_in_generate=True, **options
    )
    with torch.no_grad():
        expected = decoded(folder).to(native)(result.sequences).logits[:, 15:-1]
    assert error(torch.stack(result.logits, 1), expected) < 0.03
    assert hasattr(model, "_compiled_call") == compiled
    assert len(graphs) == ("compile_config" in options)
    if compiled and native == "cuda":  # of 5 steps, one warms up, and the others share one graph
        assert len(replays) >= 3 and len(set(replays)) == 1
    for graph in graphs:
        targets = [str(node.target) for node in graph.graph.nodes]
        assert targets.count("blockscale.packed_matmul_stack.default") == 4


@pytest.mark.parametrize("fuse", [True, False])
def test_norms_and_rotations_are_fused_around_packed_layers(native, fuse, tmp_path, monkeypatch):
    from blockscale.nn.blocks import norms, rotations

    folder, calls = converted(tmp_path), []
    model = bs.hf.from_pretrained(folder, device=native, fuse=fuse)
    for module, name in (norms, "rms_norm"), (rotations, "rotate"):

        def counted(*args, kernel=getattr(module, name), name=name):  # noqa: B008
            calls.append(name)
            return kernel(*args)

        monkeypatch.setattr(module, name, counted)
    assert error(logits(model), logits(decoded(folder))) < 0.03
    assert (calls.count("rms_norm"), calls.count("rotate")) == ((5, 2) if fuse else (0, 0))
    assert ("Not fused:" in bs.nn.summary(model)) != fuse
    assert model.state_dict().keys() == filled(folder).state_dict().keys()


@pytest.mark.parametrize(("kind", "called"), [("llama", 4), ("qwen2", 4), ("qwen3_moe", 2)])
def test_projections_of_one_input_share_a_call(kind, called, tmp_path, monkeypatch):
    def counted(layer, x, forward=bs.nn.QuantizedLinear.forward):
        calls.append(layer)
        return forward(layer, x)

    model, calls = bs.hf.from_pretrained(converted(tmp_path, kind, "mxfp4")), []
    monkeypatch.setattr(bs.nn.QuantizedLinear, "forward", counted)
    together = logits(model)
    assert len(calls) == called
    assert "one GEMM for q_proj, k_proj, v_proj (2)" in bs.nn.summary(model)
    for layer in packed_layers(model).values():
        layer.register_forward_hook(lambda *_: None)
    assert torch.equal(logits(model), together)
    assert len(calls) == called + len(packed_layers(model))


@torch.no_grad()
def test_the_benchmark_of_tokens_times_the_model_that_is_loaded(tmp_path):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "tokens.py"))
    loaded = bs.hf.from_pretrained(converted(tmp_path, to="mxfp4"))
    timed = benchmark["variants"](decoded(tmp_path / "packed"), "mxfp4")["fused"]
    assert bs.nn.summary(timed) == bs.nn.summary(loaded)
    assert torch.equal(logits(timed), logits(loaded))


def test_options_reach_transformers(tmp_path):
    folder = converted(tmp_path)
    model = bs.hf.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", use_cache=False
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert {layer.weight.dtype for layer in packed_layers(model).values()} == {torch.float32}
    assert model.dtype == torch.float32 and model.name_or_path == str(folder)
    assert error(logits(model), logits(decoded(folder))) < 0.03


@pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
def test_inputs_are_cast_on_request(tmp_path):
    folder = converted(tmp_path, to="mxfp8")
    model = bs.hf.from_pretrained(folder, activations="mxfp8")
    assert {layer.activations.name for layer in packed_layers(model).values()} == {"mxfp8"}
    assert_same_weights(model, decoded(folder))


def test_layers_that_need_fp32_stay_in_it(tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path, "t5"), dtype=torch.float16)
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert len(packed_layers(model)) == 14


@pytest.mark.filterwarnings("ignore:the model has no place")
def test_another_head_may_be_new(tmp_path):
    task = transformers.AutoModelForSequenceClassification
    model, info = bs.hf.from_pretrained(
        converted(tmp_path), task, num_labels=3, output_loading_info=True
    )
    assert set(info["missing_keys"]) == {"score.weight"}
    assert logits(model).shape == (2, 3) and len(packed_layers(model)) == 14


def test_a_quantized_head_is_packed(tmp_path):
    folder = converted(tmp_path, include="lm_head")
    model = bs.hf.from_pretrained(folder)
    assert "lm_head" in packed_layers(model)
    assert_same_weights(model, decoded(folder))


@both_loaders
def test_a_declared_tie_yields_to_a_quantized_head(load, tmp_path):
    folder = converted(tmp_path, include="lm_head")
    plain, config = decoded(folder), config_of(folder) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    model = load(folder)
    model.tie_weights()
    assert "lm_head" in packed_layers(model)
    assert_same_weights(model, plain)
    stored = (folder / "model.safetensors").read_bytes()
    with pytest.raises(bs.checkpoint.CheckpointError, match=r"'lm_head.weight' .*allow_drop=True"):
        model.save_pretrained(folder)
    assert (folder / "model.safetensors").read_bytes() == stored
    with pytest.warns(bs.checkpoint.ConversionWarning, match="decoded 1 quantized"):
        model.save_pretrained(tmp_path / "again", allow_drop=True)
    assert_same_weights(load(tmp_path / "again"), plain)


@both_loaders
def test_a_new_tie_onto_a_packed_head_is_refused(load, tmp_path):
    model = load(converted(tmp_path, include="lm_head"))
    before, model.config.tie_word_embeddings = logits(model), True
    with pytest.raises(ValueError, match="packed weight cannot be tied"):
        model.tie_weights()
    assert torch.equal(logits(model), before)


@both_loaders
def test_a_plain_head_is_tied_again(load, tmp_path):
    model = load(converted(tmp_path, "qwen2"))
    model.lm_head.weight = copy.deepcopy(model.lm_head.weight)
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight


@both_loaders
def test_packed_weights_count_as_frozen_parameters(load, tmp_path):
    folder = converted(tmp_path, "qwen2")
    model, plain = load(folder), decoded(folder)
    assert model.num_parameters() == plain.num_parameters()
    assert model.model.num_parameters(False, True) == plain.model.num_parameters(False, True)
    assert model.requires_grad_(False).num_parameters(only_trainable=True) == 0


@both_loaders
@pytest.mark.parametrize("kind", ["qwen2", "nomic_bert", "qwen3_moe"])
def test_dequantize_gives_the_plain_model(load, kind, tmp_path):
    folder = converted(tmp_path, kind, "mxfp4", loaders="blockscale")
    model, plain = load(folder, kind), decoded(folder, kind)
    assert model.dequantize() is model
    assert [*map(type, model.modules())] == [*map(type, plain.modules())]
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(logits(model), logits(plain))
    assert not any(hasattr(module, "hf_quantizer") for module in model.modules())
    for name, each in ("ours", model), ("theirs", plain):
        each.float().save_pretrained(tmp_path / name)
    assert_same_tensors(read(tmp_path / "ours"), read(tmp_path / "theirs"))
    assert config_of(tmp_path / "ours") == config_of(tmp_path / "theirs")


def test_dequantize_takes_the_given_dtype_or_the_models(native, tmp_path):
    folder = converted(tmp_path)
    given = bs.hf.from_pretrained(folder, device=native).dequantize(torch.float32).float()
    later = bs.hf.from_pretrained(folder, device=native).to(torch.float32).dequantize()
    assert_same_tensors(given.state_dict(), later.state_dict())
    assert device_types(later) == {native}
    assert error(logits(later), logits(decoded(folder))) < 0.03


def test_an_offloaded_model_is_not_dequantized(tmp_path):
    pytest.importorskip("accelerate")
    places = {"model": "disk", "lm_head": "cpu"}
    folder = converted(tmp_path, include="lm_head")
    model = bs.hf.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offloaded")
    with pytest.raises(ValueError, match="q_proj is offloaded, and cannot be dequantized"):
        model.dequantize()
    assert len(packed_layers(model)) == 15


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    folder = converted(tmp_path)
    plain = decoded(folder)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    fields = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config_of(folder) | fields))
    (folder / "own.py").write_text(OWN_CODE)
    with pytest.raises(ValueError, match="trust_remote_code"):
        bs.hf.from_pretrained(folder)
    model = bs.hf.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and len(packed_layers(model)) == 14
    assert_same_weights(model, plain)


def test_an_unquantized_checkpoint_loads_too(tmp_path):
    folder = original(tmp_path)
    assert_same_weights(bs.hf.from_pretrained(folder), auto().from_pretrained(folder))


@both_loaders
def test_a_loaded_model_is_copied_and_pickled(load, tmp_path):
    model, file = load(converted(tmp_path, "qwen3_moe", "mxfp4"), "qwen3_moe"), io.BytesIO()
    torch.save(model, file)
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert torch.equal(logits(other), logits(model))


@both_loaders
@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("model.norm.", "has no 'model.norm.weight', which the model needs"),
        ("0.mlp.experts.3.", r"gate_up_proj' is \[3, 512, 128\] in the checkpoint and \[4,"),
        ("0.mlp.experts.3.up", "cannot make 'model.layers.0.mlp.experts.gate_up_proj'"),
    ],
)
def test_a_checkpoint_that_lacks_a_weight_is_refused(load, lost, message, tmp_path):
    folder = converted(tmp_path, "qwen3_moe", "mxfp4")
    rest = {name: tensor for name, tensor in read(folder).items() if lost not in name}
    with pytest.raises(Refused, match=message):
        load(write(tmp_path / "lacking", rest, config=config_of(folder)), "qwen3_moe")


def test_what_cannot_be_served_is_refused(tmp_path):
    folder = converted(tmp_path)
    with pytest.raises(TypeError, match="device or device_map"):
        bs.hf.from_pretrained(folder, device="cpu", device_map="auto")
    with pytest.raises(TypeError, match="takes no token; set HF_TOKEN"):
        bs.hf.from_pretrained(folder, token="x")
    with pytest.raises(ValueError, match="offload_folder"):
        bs.hf.from_pretrained(folder, device_map={"model": "disk", "lm_head": "cpu"})
    config = config_of(folder) | {"architectures": ["Unheard"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(Refused, match="no architecture 'Unheard'; give model_class"):
        bs.hf.from_pretrained(folder)
    assert len(packed_layers(bs.hf.from_pretrained(folder, auto()))) == 14
    (folder / "config.json").unlink()
    with pytest.raises(Refused, match=r"no config\.json with a model_type"):
        bs.hf.from_pretrained(folder)


@pytest.mark.parametrize("model_class", ["AutoModel", torch.nn.Linear])
def test_a_model_class_must_be_of_transformers(model_class, tmp_path):
    with pytest.raises(TypeError, match="model_class must be a class of transformers"):
        bs.hf.from_pretrained(tmp_path, model_class)


@both_loaders
def test_generation_settings_in_the_models_config_are_kept(load, tmp_path):
    folder, fields = converted(tmp_path), {"num_beams": 3, "no_repeat_ngram_size": 2}
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config_of(folder) | fields))
    model = load(folder)
    model.save_pretrained(tmp_path / "again")
    for each in decoded(folder), model, load(tmp_path / "again"):
        assert {name: getattr(each.generation_config, name) for name in fields} == fields


@pytest.mark.parametrize("include", [(), "lm_head"])
def test_the_vocabulary_grows_unless_the_head_is_packed(include, tmp_path):
    model = bs.hf.from_pretrained(converted(tmp_path, include=include))
    before = logits(model)
    if include:
        with pytest.raises(ValueError, match="head is packed, and cannot be resized"):
            model.resize_token_embeddings(300)
    else:
        model.resize_token_embeddings(300)
    assert model.get_input_embeddings().num_embeddings == (256 if include else 300)
    assert error(logits(model)[..., :256], before) < 1e-3
