import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import blockscale as bs
from blockscale.names import ADAPTER, HEAD, ROUTER, sensitive_role
from blockscale.nn import Linear
from blockscale.nn.layer import RecipeLayer
from tests.support.nn import assert_all_equal, step

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
IDS = torch.arange(24).view(2, 12)
SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def built(kind, auto=transformers.AutoModelForCausalLM, **options):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **options)).eval()


def gpt2():
    return built("gpt2", vocab_size=64, n_embd=64, n_layer=2, n_head=4, n_positions=16)


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, RecipeLayer)]


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def test_parameters_ties_and_hooks_stay():
    shared, calls = nn.Linear(32, 32), []
    model = nn.ModuleDict(
        {"a": shared, "b": nn.Sequential(shared, nn.Linear(32, 32)), "last": nn.Linear(32, 8)}
    )
    shared.register_forward_hook(lambda *_: calls.append(1))
    parameters = list(model.parameters())
    with pytest.warns(UserWarning, match="mxfp6.* is emulated") as caught:
        recipe = bs.nn.Recipe("mxfp6", "mxfp6", "mxfp6")
        assert bs.nn.convert(model, recipe, skip=["la*"], filter=lambda n, _: n != "b.1") is model
    assert len(caught) == 1
    assert converted(model) == ["a"]
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    model.b(torch.randn(2, 32))
    assert calls == [1]
    assert bs.nn.convert(model, "fp8_delayed").a.recipe.history == 1024


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (HEAD, "lm_head model.lm_head output module.output _orig_mod.head score classifier"),
        (HEAD, "base_model.model.lm_head.base_layer score.modules_to_save.default"),
        (HEAD, "embed_out mtp.0.shared_head.head"),
        (ROUTER, "layers.0.mlp.gate h.1.router h.1.router.layer moe.gate.wg a.shared_expert_gate"),
        (ADAPTER, "layers.0.q_proj.lora_A.default h.3.adapter.down h.3.adapters.task.up"),
        (None, "layers.0.mlp.gate_proj layers.0.attention.output attn.output 0.head mlp.proj_out"),
        (None, "layer.0.output.dense multi_head.query 1.q_head"),
        (None, "q_proj.base_layer gate_up aggregate"),
    ],
)  # fmt: skip
def test_roles_by_name(role, names):
    assert {sensitive_role(name, {}) for name in names.split()} == {role}


def test_a_gate_beside_an_up_of_its_shape_is_no_router():
    def block(width):
        return nn.ModuleDict({"gate": nn.Linear(32, width), "up": nn.Linear(32, 64)})

    model = bs.nn.convert(nn.ModuleDict({"dense": block(64), "sparse": block(4)}), "fp8")
    assert converted(model) == ["dense.gate", "dense.up", "sparse.up"]


def test_a_head_is_found_by_its_tie_and_by_the_models_word():
    class Model(nn.ModuleDict):
        def get_output_embeddings(self):
            return self["declared"]

    layers = {name: nn.Linear(32, 8) for name in ("tied", "declared")}
    model = Model({"table": nn.Embedding(8, 32), "body": nn.Linear(32, 32), **layers})
    model.tied.weight = model.table.weight
    assert converted(bs.nn.convert(model, "fp8")) == ["body"]


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("BartForSequenceClassification", "classification_head.out_proj"),
        ("BertForPreTraining", "cls.seq_relationship"),
        ("YolosForObjectDetection", "bbox_predictor.layers.2"),
    ],
)
def test_a_tasks_head_is_what_lies_beside_the_base_model(name, head):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        names = converted(bs.nn.convert(kind(kind.config_class()), "fp8"))
    assert len(names) > 70
    assert head not in names


def test_include_takes_what_is_left_by_default_and_skip_wins():
    import peft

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
    from transformers.pytorch_utils import Conv1D

    layer = bs.nn.convert(Conv1D(48, 64).to(native), recipe)
    twin = Linear(64, 48, recipe=recipe, device=native)
    twin.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    assert isinstance(layer, Conv1D)
    assert not isinstance(layer, nn.Linear)
    for cached in (False, True):
        x = torch.randn(2, 9, 64, device=native)
        with bs.nn.cached_weights(layer if cached else nn.Module()):
            y, dx, dw, db = step(layer, x)
        assert_all_equal([y, dx, dw.T, db], step(twin, x))
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(other) is type(layer)
        assert torch.equal(other(x), layer(x))


def test_gpt2_keeps_its_head():
    model = gpt2()
    expected, keys = model(IDS).logits, list(model.state_dict())
    assert len(converted(bs.nn.convert(model, "nvfp4"))) == 8
    assert type(model.lm_head) is nn.Linear
    assert list(model.state_dict()) == keys
    assert 0.01 < error(model(IDS).logits, expected) < 0.3
    torch.compiler.reset()
    compiled = torch.compile(model.transformer.h[0].mlp, fullgraph=True, backend="aot_eager")
    x = torch.randn(4, 64)
    assert torch.equal(compiled(x), model.transformer.h[0].mlp(x))


@pytest.mark.parametrize("make", [gpt2, lambda: built("llama", **SMALL)])
def test_layers_under_accelerates_hooks(tmp_path, make):
    import accelerate

    whole = make()
    spread = accelerate.disk_offload(copy.deepcopy(whole), tmp_path, torch.device("cpu"))
    expected = bs.nn.convert(whole, "mxfp8")(IDS).logits
    assert converted(bs.nn.convert(spread, "mxfp8")) == converted(whole)
    with bs.nn.cached_weights(spread):
        assert torch.equal(spread(IDS).logits, expected)


def test_a_layer_whose_hook_was_removed():
    from accelerate import hooks

    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    expected = bs.nn.convert(copy.deepcopy(layer), "nvfp4")(x)
    hooks.remove_hook_from_module(hooks.add_hook_to_module(layer, hooks.ModelHook()))
    assert torch.equal(bs.nn.convert(layer, "nvfp4")(x), expected)


def test_an_encoder_stays_quantized_in_inference(native):
    layer = nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(native).eval(), torch.randn(2, 8, 64).to(native)
    padding = torch.arange(8, device=native).expand(2, 8) >= 6
    plain = model(x, src_key_padding_mask=padding)
    with pytest.warns(UserWarning, match="'layers.0.self_attn.out_proj'.* never calls it"):
        bs.nn.convert(model, "nvfp4")
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = model(x, src_key_padding_mask=padding)
    assert error(actual, expected) < error(plain, expected) / 4


def test_a_layer_that_is_only_read_is_left():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called, self.both = (nn.Linear(32, 32) for _ in range(3))

        def init_weights(self):
            nn.init.normal_(self.called.weight)

        def helper(self, x):
            return nn.functional.linear(x, self.read.weight, self.read.bias)

        def forward(self, x):
            return self.called(self.helper(self.both(x.to(self.both.weight.dtype))))

    with pytest.warns(UserWarning, match="1 of the layers, such as 'read', cannot be"):
        assert converted(bs.nn.convert(Parent(), "fp8")) == ["called", "both"]


def test_it_says_what_it_cannot_reach():
    class Scaled(nn.Linear):
        pass

    model = nn.Sequential(Scaled(8, 8), nn.Linear(8, 8), nn.Linear(8, 8).double(), nn.Linear(8, 32))
    model[1].forward = lambda x: x
    with pytest.warns(UserWarning) as caught:
        bs.nn.convert(model, "fp8", skip="head", include="router")
    messages = [str(warning.message) for warning in caught]
    assert messages[:3] == [
        "skip='head' matches no Linear layer",
        "include='router' matches no Linear layer",
        "3 of the layers, such as '0', cannot be quantized: a subclass, Scaled",
    ]
    assert converted(model) == ["3"]
    text = bs.nn.summary(model)
    assert "it has a forward of its own (1)" in text
    assert "its weight is torch.float64 (1)" in text
    with pytest.warns(UserWarning, match="no Linear layer to convert"):
        bs.nn.convert(nn.ReLU())
    with pytest.raises(TypeError, match="skip takes names or wildcards, got Linear"):
        bs.nn.convert(model, skip=[model[3]])


def test_it_says_when_most_of_the_work_stays():
    model = built("mixtral", **SMALL, num_local_experts=8, num_experts_per_tok=2)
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
    assert bs.nn.summary(model).splitlines() == [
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
