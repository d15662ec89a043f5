"""`nn.convert` and `nn.summary` on models of torch's layers."""

import pytest
import torch
from torch import nn

import blockscale as bs
from blockscale.names import ADAPTER, HEAD, ROUTER, sensitive_role
from tests.support.nn import converted, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")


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
    assert relative_error(actual, expected) < relative_error(plain, expected) / 4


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


def test_summary_counts_each_experts_share_of_the_tokens():
    experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32)) for _ in range(4))
    model = nn.ModuleDict({"dense": nn.Linear(32, 32), "experts": experts})
    model.top_k = 1
    assert bs.nn.summary(bs.nn.convert(model, "fp8", skip="experts")).splitlines() == [
        "Quantized: 1 of 5 weights, 50.0% of the GEMM work",
        "   50.0%  the recipe fp8 (1)",
        "            dense",
        "Unquantized: 4 of 5 weights, 50.0% of the GEMM work",
        "   50.0%  ruled out by skip= (4)",
        "            experts.*.*",
    ]
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        bs.nn.summary("gpt2")
