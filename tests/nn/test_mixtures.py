"""transformers' mixtures: a sample of sweeps/mixture_sweep.py, saving, peft and accelerate."""

import copy
import importlib
import random

import pytest
import torch

import blockscale as bs
from tests.support.experts import tiny_mixture
from tests.support.nn import assert_all_equal, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
IDS = torch.arange(24).view(2, 12)
SAMPLE_SIZE = 6


@pytest.fixture(scope="module")
def sweep():
    pytest.importorskip("transformers")
    return importlib.import_module("mixture_sweep")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_the_main_families(kind, sweep):
    assert sweep.verdict(kind) == (sweep.UNFUSED if kind == "gpt_oss" else sweep.FUSED)


def test_a_sample_of_the_others(sweep):
    kinds = random.Random(1).sample(sweep.mixtures(), SAMPLE_SIZE)
    verdicts = {kind: sweep.verdict(kind) for kind in kinds}
    assert not any(found.startswith("wrong") for found in verdicts.values()), verdicts
    assert any(found.startswith("right") for found in verdicts.values()), verdicts


def test_the_sweep_sees_a_gate_that_is_fused_wrongly(sweep, monkeypatch):
    from blockscale.nn.step import experts

    cast = experts._cast_gated
    monkeypatch.setattr(experts, "_cast_gated", lambda act, y, *rest: cast(act, y.flip(1), *rest))
    assert sweep.verdict("mixtral").startswith("wrong: a result")


def gradients(model):
    model.zero_grad()
    torch.manual_seed(0)
    model(IDS, labels=IDS).loss.backward()
    return [p.grad for p in model.parameters() if p.grad is not None]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_save_pretrained_writes_what_it_wrote(kind, tmp_path):
    model = tiny_mixture(kind)
    model.save_pretrained(tmp_path / "before")
    bs.nn.convert(model, "fp8_delayed").save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert file.read_bytes() == (tmp_path / "after" / file.name).read_bytes()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_checkpointed_and_compiled_layers(is_checkpointed):
    torch.compiler.reset()
    model = bs.nn.convert(tiny_mixture("qwen3_moe"), "fp8_row")
    expected = gradients(model)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
        assert_all_equal(gradients(model), expected)
    for layer in model.model.layers:
        (layer.mlp if is_checkpointed else layer).compile(backend="aot_eager", fullgraph=True)
    for pair in zip(gradients(model), expected, strict=True):
        assert relative_error(*pair) < 0.1


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_lora_on_experts(is_converted_first):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config)

    def convert(model):
        return bs.nn.convert(model, "fp8_row", skip="self_attn")

    original = tiny_mixture("qwen3_moe", num_hidden_layers=1)
    model = copy.deepcopy(original)
    model = adapted(convert(model)) if is_converted_first else convert(adapted(model))
    pairs = [*zip(gradients(model), gradients(adapted(original)), strict=True)]
    assert len(pairs) == 4 and all(0.005 < relative_error(*pair) < 0.2 for pair in pairs)
    assert "the recipe fp8_row (2)" in bs.nn.summary(model)
    expected = model(IDS).logits
    assert relative_error(model.merge_and_unload()(IDS).logits, expected) < 0.02


@pytest.mark.parametrize("recipe", ["fp8_row", "fp8_delayed"])
@pytest.mark.parametrize("is_converted_first", [False, True])
def test_offloaded_experts(recipe, is_converted_first):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_mixture("qwen3_moe")
    plain, expected = model(IDS).logits, bs.nn.convert(copy.deepcopy(model), recipe)(IDS).logits
    if is_converted_first:
        bs.nn.convert(model, recipe)
    for layer in model.model.layers:
        accelerate.cpu_offload(layer.mlp.experts, torch.device("cpu"))
    if not is_converted_first:
        bs.nn.convert(model, recipe)
    assert torch.equal(model(IDS).logits, expected)
    assert torch.equal(bs.nn.revert(model)(IDS).logits, plain)


def test_converted_experts_are_loaded_packed(tmp_path):
    model = tiny_mixture("qwen3_moe").bfloat16()
    model.save_pretrained(tmp_path / "plain")
    bs.checkpoint.convert(tmp_path / "plain", tmp_path / "packed", "mxfp4")
    models = copy.deepcopy(model), bs.nn.convert(model, "fp8_row", skip="self_attn")
    for each in models:
        bs.nn.load_quantized(each, tmp_path / "packed")
    assert type(models[0].model.layers[0].mlp.experts) is type(model.model.layers[0].mlp.experts)
    assert torch.equal(*(each(IDS).logits for each in models))
