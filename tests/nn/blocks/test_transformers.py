"""Fusing in the models of transformers, and under peft and accelerate."""

import copy
import importlib
import pickle
import random
from pathlib import Path

import pytest
import torch

import blockscale as bs
from blockscale.nn.blocks.forwards import FusedForward
from tests.support.blocks import assert_as_close, results, shard, versions
from tests.support.nn import assert_all_equal, relative_error

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:the recipe .* is emulated"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated"),
]
IDS = torch.arange(3, 35).view(2, 16)
SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "eos_token_id": None,
}
#: The fused steps of two layers and the final norm.
LLAMA = {"project3+norm": 2, "rotate": 2, "silu+norm": 2, "norm": 1}
GEMMA = {"project3+norm": 2, "rotate": 2, "gelu_tanh+norm": 2}
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"norm": 5},
    "gemma2": GEMMA | {"norm": 5},
    "gemma3_text": GEMMA | {"norm": 9},
    "phi3": {"project1+norm": 2, "rotate": 2, "silu+norm": 2, "norm": 1},
    "granite": LLAMA,
    "olmo2": {"project3": 2, "rotate": 2, "silu": 2, "norm": 9},
}


def built(family="llama", **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SMALL | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # as they start, norms and attention hardly count
        parameter.data += torch.randn(parameter.shape) * (0.2 if parameter.dim() == 1 else 0.05)
    return model


def logits(model, **options):
    return model(IDS.cuda() if model.device.type == "cuda" else IDS, **options).logits


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_fuses_whole(calls, family, autocast):
    def run(model):
        with torch.autocast("cpu", enabled=autocast):
            return logits(model)

    models = versions(built(family) if autocast else built(family).bfloat16(), "fp8")
    assert_as_close(models, run)
    assert calls == FAMILIES[family]
    assert "Not fused" not in bs.nn.summary(models[2])


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_copies_a_norms_input(monkeypatch, family):
    monkeypatch.delattr(FusedForward, "spare")
    assert logits(bs.nn.convert(built(family), "fp8")).isfinite().all()


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_on_each_device(native, calls, family):
    assert_as_close(versions(built(family).to(native, torch.bfloat16), "fp8_row"), logits)
    assert calls == FAMILIES[family]


def test_a_rotation_of_part_of_each_head(calls):
    assert_as_close(versions(built("phi3", partial_rotary_factor=0.5)), logits)
    assert calls["rotate"] == 2


def test_names_ties_and_files_stay(tmp_path, calls):
    exact, _, model = versions(built(tie_word_embeddings=True))
    assert [(n, type(m).__name__) for n, m in model.named_modules()] == [
        (n, type(m).__name__) for n, m in exact.named_modules()
    ]
    assert list(model.state_dict()) == list(exact.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(exact).from_pretrained(tmp_path)), logits(exact))
    assert not calls
    twin = pickle.loads(pickle.dumps(model))
    assert logits(twin).equal(logits(model)) and calls == {n: 2 * c for n, c in LLAMA.items()}


def test_layers_of_one_class_stay_of_one_class():
    """FSDP's policies wrap the instances of the first layer's class."""
    model = bs.nn.convert(built(), skip="layers.1.mlp")
    assert type(model.model.layers[0]) is type(model.model.layers[1])


def test_hidden_states_and_attentions():
    def run(model):
        outputs = model(IDS, output_hidden_states=True, output_attentions=True)
        assert len(outputs.hidden_states) == 3 and len(outputs.attentions) == 2
        return torch.cat([t.flatten() for t in (*outputs.hidden_states, *outputs.attentions)])

    model = built()
    model.set_attn_implementation("eager")
    assert_as_close(versions(model), run)


def test_masks_and_packed_sequences_keep_tokens_apart(calls):
    model = bs.nn.convert(built(), "mxfp8")  # whose scales do not span tokens
    alone = model(IDS[:, 6:]).logits
    positions = torch.cat([torch.arange(6), torch.arange(10)]).expand(2, -1)
    packed = logits(model, position_ids=positions, use_cache=False)
    masked = logits(model, position_ids=positions, attention_mask=(IDS - IDS[:, :1] >= 6).long())
    assert calls == {name: 3 * count for name, count in LLAMA.items()}
    assert relative_error(logits(model)[:, 6:], alone) > 0.2
    assert max(relative_error(y[:, 6:], alone) for y in (packed, masked)) < 0.02


def test_generation_with_the_cache(calls):
    model = bs.nn.convert(built().eval(), "mxfp8")
    outputs = model.generate(
        IDS, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert calls == {name: 4 * count for name, count in LLAMA.items()}
    whole = model(outputs.sequences[:, :-1], use_cache=False).logits[:, -4:]
    assert relative_error(torch.stack(outputs.logits, 1), whole) < 0.02


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(calls, reentrant):
    model = bs.nn.convert(built(use_cache=False).train(), "fp8")
    expected = results(model, logits)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls.clear()
    assert_all_equal(results(model, logits).values(), expected.values())
    assert calls == {"project3+norm": 4, "rotate": 4, "silu+norm": 4, "norm": 1}


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("is_converted_first", [False, True])
def test_fsdp2_with_checkpointing_and_reverted(one_rank, calls, is_converted_first):
    exact, _, fused = versions(built(use_cache=False).train())
    expected = logits(fused)
    model = fused if is_converted_first else copy.deepcopy(exact)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    shard(model, ["model.layers.0", "model.layers.1", ""])
    model = model if is_converted_first else bs.nn.convert(model)
    calls.clear()
    assert torch.equal(results(model, logits)["output"], expected)
    assert calls == {"project3+norm": 4, "rotate": 4, "silu+norm": 4, "norm": 1}
    assert torch.equal(results(bs.nn.revert(model), logits)["output"], logits(exact))


def test_lora_added_later_and_merged(calls):
    peft = pytest.importorskip("peft")
    models = []
    for model in versions(built()):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
    assert_as_close(models, logits)
    assert calls == {"norm": 5, "rotate": 2}
    assert "gated MLP: up_proj was replaced, wrapped or changed (2)" in bs.nn.summary(models[2])
    calls.clear()
    logits(models[2].merge_and_unload())
    assert calls == LLAMA


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_under_accelerates_hooks_and_reverted(tmp_path, calls, is_converted_first):
    accelerate = pytest.importorskip("accelerate")
    exact, unfused, model = versions(built().eval())
    model = model if is_converted_first else copy.deepcopy(exact)
    bs.nn.convert(accelerate.disk_offload(model, tmp_path, torch.device("cpu")))
    with torch.no_grad():
        assert relative_error(logits(model), logits(unfused)) < 0.02
        assert calls == {"norm": 5, "rotate": 2}
        assert torch.equal(logits(bs.nn.revert(model)), logits(exact))


def test_revert_of_conv1d():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=4)
    exact, _, model = versions(transformers.GPT2LMHeadModel(config).eval())
    bs.nn.revert(model)
    assert [(type(m), vars(m).keys()) for m in model.modules()] == [
        (type(m), vars(m).keys()) for m in exact.modules()
    ]
    assert torch.equal(logits(model), logits(exact))


@pytest.mark.filterwarnings("ignore:the config.s dtype is now")
def test_load_quantized_into_a_fused_model(tmp_path, calls):
    exact, _, model = versions(built())
    exact.save_pretrained(tmp_path / "plain")
    bs.checkpoint.convert(tmp_path / "plain", tmp_path / "packed", "mxfp8")
    for each in exact, model:
        bs.nn.load_quantized(each, tmp_path / "packed")
    assert relative_error(logits(model), logits(exact)) < 1e-4
    assert calls == {"norm": 5, "rotate": 2}
    assert type(bs.nn.revert(model).model.layers[0].mlp.up_proj) is bs.nn.QuantizedLinear


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_compiled_with_checkpointing(native, family):
    torch.compiler.reset()
    models = versions(built(family, use_cache=False, num_hidden_layers=1).to(native).train(), "fp8")
    models[2].gradient_checkpointing_enable({"use_reentrant": False})
    models[2].compile(backend="aot_eager", fullgraph=True)
    # With the `kernels` package, transformers' attention sets a context variable, fused or not.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_as_close(models, logits)


def test_each_of_many_layers_compiled():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = built("gemma2", num_hidden_layers=10, use_cache=False)
    for layer in bs.nn.convert(model, "fp8").model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert logits(model).isfinite().all()
    assert 1 <= len(graphs) <= 2  # with a sliding window, and without


def test_a_sample_of_the_sweep(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "sweeps")
    sweep = importlib.import_module("fusion_sweep")
    models = {family: sweep.build(family) for family in random.Random(0).sample(sweep.FAMILIES, 12)}
    outcomes = {family: sweep.check(model, "fp8") for family, model in models.items() if model}
    assert sum(bool(outcome.fused) for outcome in outcomes.values()) >= 6
    assert not {family: outcome.faults for family, outcome in outcomes.items() if outcome.faults}
