"""`nn.convert` and `nn.summary` on the models of transformers, under peft and accelerate."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import blockscale as bs
from blockscale.nn import Linear
from tests.support.nn import assert_all_equal, converted, relative_error, step

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the recipe .* is emulated")]
IDS = torch.arange(24).view(2, 12)
SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def built(kind, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def gpt2():
    return built("gpt2", vocab_size=64, n_embd=64, n_layer=2, n_head=4, n_positions=16)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("BartForSequenceClassification", "classification_head.out_proj"),
        ("BertForPreTraining", "cls.seq_relationship"),
        ("YolosForObjectDetection", "bbox_predictor.layers.2"),
    ],
)
def test_a_tasks_head_is_what_lies_beside_the_base_model(name, head):
    kind = getattr(pytest.importorskip("transformers"), name)
    with torch.device("meta"):
        names = converted(bs.nn.convert(kind(kind.config_class()), "fp8"))
    assert len(names) > 70
    assert head not in names


def test_include_takes_what_is_left_by_default_and_skip_wins():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(built("llama", **SMALL), peft.LoraConfig(target_modules=["q_proj"]))
    names = converted(bs.nn.convert(model, "fp8"))
    assert len(names) == 14
    assert sum(name.endswith("q_proj.base_layer") for name in names) == 2
    bs.nn.convert(model, "mxfp8", include=["lm_head", "lora_A"], skip="layers.1")
    added = [name.split("model.")[-1] for name in converted(model) if name not in names]
    assert added == ["layers.0.self_attn.q_proj.lora_A.default", "lm_head"]
    assert bs.nn.convert(model, "fp8_row").lm_head.recipe == bs.nn.get_recipe("fp8_row")


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8_row", "fp8_block", "fp8_delayed"])
def test_conv1d_equals_a_linear(native, recipe):
    Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D
    layer = bs.nn.convert(Conv1D(48, 64).to(native), recipe)
    linear = Linear(64, 48, recipe=recipe, device=native)
    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    assert isinstance(layer, Conv1D)
    assert not isinstance(layer, nn.Linear)
    for cached in (False, True):
        x = torch.randn(2, 9, 64, device=native)
        with bs.nn.cached_weights(layer if cached else nn.Module()):
            y, dx, dw, db = step(layer, x)
        assert_all_equal([y, dx, dw.T, db], step(linear, x))
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(other) is type(layer)
        assert torch.equal(other(x), layer(x))


def test_gpt2_keeps_its_head():
    model = gpt2()
    expected, keys = model(IDS).logits, list(model.state_dict())
    assert len(converted(bs.nn.convert(model, "nvfp4"))) == 8
    assert type(model.lm_head) is nn.Linear
    assert list(model.state_dict()) == keys
    assert 0.01 < relative_error(model(IDS).logits, expected) < 0.3
    torch.compiler.reset()
    compiled = torch.compile(model.transformer.h[0].mlp, fullgraph=True, backend="aot_eager")
    x = torch.randn(4, 64)
    assert torch.equal(compiled(x), model.transformer.h[0].mlp(x))


@pytest.mark.parametrize("make", [gpt2, lambda: built("llama", **SMALL)])
def test_layers_under_accelerates_hooks(tmp_path, make):
    accelerate = pytest.importorskip("accelerate")
    whole = make()
    spread = accelerate.disk_offload(copy.deepcopy(whole), tmp_path, torch.device("cpu"))
    expected = bs.nn.convert(whole, "mxfp8")(IDS).logits
    assert converted(bs.nn.convert(spread, "mxfp8")) == converted(whole)
    with bs.nn.cached_weights(spread):
        assert torch.equal(spread(IDS).logits, expected)


def test_a_layer_whose_hook_was_removed():
    hooks = pytest.importorskip("accelerate.hooks")
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    expected = bs.nn.convert(copy.deepcopy(layer), "nvfp4")(x)
    hooks.remove_hook_from_module(hooks.add_hook_to_module(layer, hooks.ModelHook()))
    assert torch.equal(bs.nn.convert(layer, "nvfp4")(x), expected)


def test_it_says_when_most_of_the_work_stays():
    model = built("mixtral", **SMALL, num_local_experts=8, num_experts_per_tok=2)
    for layer in model.model.layers:
        del layer.mlp.experts.has_gate  # so they lack the interface
    attention, experts = 2 * 64 * (64 + 32 + 32 + 64), 2 * 2 * 3 * 64 * 128
    share = attention / (attention + experts + 2 * 8 * 64 + 64 * 64)
    with pytest.warns(UserWarning, match=f"{1 - share:.0%} of the model's GEMM work.*experts"):
        bs.nn.convert(model, "fp8")
    assert f"Quantized: 8 of 15 weights, {share:.1%} of the GEMM work" in bs.nn.summary(model)
    assert "a router (2)" in bs.nn.summary(model)


def test_summary():
    model = built("llama", **SMALL)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?!the recipe)")  # what the user rules out is no surprise
        bs.nn.convert(model, "fp8", skip="mlp")
    block = model.model.layers[1].mlp
    block.down_proj = bs.nn.QuantizedLinear.from_linear(block.down_proj, "nvfp4")
    assert bs.nn.summary(model).partition("Fused:")[0].splitlines() == [
        "Quantized: 9 of 15 weights, 42.1% of the GEMM work",
        "   31.6%  the recipe fp8 (8)",
        *(f"            model.layers.*.self_attn.{name}_proj" for name in "qkvo"),
        "   10.5%  packed in nvfp4 (1)",
        "            model.layers.1.mlp.down_proj",
        "Unquantized: 6 of 15 weights, 57.9% of the GEMM work",
        "   52.6%  ruled out by skip= (5)",
        "            model.layers.*.mlp.gate_proj",
        "            model.layers.*.mlp.up_proj",
        "            model.layers.0.mlp.down_proj",
        "    5.3%  an output head (1)",
        "            lm_head",
    ]
