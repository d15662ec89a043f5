"""The functions on models, for modules of experts."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import blockscale as bs
from blockscale.nn.models import conversion
from blockscale.ops.gemm.paths import Path
from tests.support.expert_lists import block
from tests.support.experts import Experts, batch, experts, mixture, step
from tests.support.nn import assert_all_equal, randn, relative_error
from tests.support.nn import step as model_step

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
WHAT = "gate and weighted sum of experts"


def is_fused(module):
    return f"{WHAT} (1)" in bs.nn.summary(module)


def unfused(module, recipe="fp8_row"):
    return bs.nn.convert(module, recipe, fuse=False)


def test_convert_and_revert_keep_the_module_its_parameters_and_its_hooks():
    model, x, calls = mixture(form="biases"), randn(20, 144), []
    module, before, expected = model.experts, model.state_dict(keep_vars=True), model_step(model, x)
    attributes = set(vars(module))
    module.register_forward_hook(lambda *_: calls.append(1))
    bs.nn.convert(model, "fp8_delayed")
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert isinstance(model.experts, Experts) and type(module).__name__ == "Experts"
    assert "recipe=fp8_delayed" in repr(module) and type(model.router) is nn.Linear
    assert not torch.equal(model(x), expected[0]) and calls == [1]
    assert type(bs.nn.revert(model).experts) is Experts and set(vars(module)) == attributes
    assert_all_equal(model_step(model, x), expected)


@pytest.mark.parametrize("form", ["gated", "biases"])
def test_a_filter_sees_each_projection_as_a_linear(form):
    seen = {}
    model = bs.nn.convert(mixture(form=form), "fp8", filter=seen.setdefault)
    for name, shape in ("gate_up_proj", (96, 144)), ("down_proj", (144, 48)):
        layer = seen[f"experts.{name}"]
        assert (layer.out_features, layer.in_features) == layer.weight.shape == shape
        assert layer.weight.dtype == torch.bfloat16 and (layer.bias is None) == (form == "gated")
    assert model.experts.recipe == bs.nn.get_recipe("fp8")


def test_summary():
    assert bs.nn.summary(mixture("fp8_row")).splitlines() == [
        "Quantized: 2 of 3 weights, 99.3% of the GEMM work",
        "   99.3%  the recipe fp8_row (2)",
        "            experts.gate_up_proj",
        "            experts.down_proj",
        "Unquantized: 1 of 3 weights, 0.7% of the GEMM work",
        "    0.7%  a router (1)",
        "            router",
        "Fused:",
        f"          {WHAT} (1)",
        "            experts",
    ]
    assert "not converted (2)" in bs.nn.summary(mixture())
    for module, reason in (
        (experts("fp8_delayed"), "its scales are delayed"),
        (experts("fp8", "biases"), "it has biases"),
        (experts("fp8", "norm"), "it has no gate"),
        (unfused(experts("fp8")), "convert has not fused it"),
    ):
        assert f"{WHAT}: {reason} (1)" in bs.nn.summary(module)


@pytest.mark.parametrize(
    "options",
    [
        {"skip": "experts"},
        {"skip": "down_proj"},
        {"skip": "re:experts$"},
        {"filter": lambda name, layer: name != "experts.down_proj"},
        {"filter": lambda name, layer: layer.in_features != 48},
    ],
)
def test_experts_are_ruled_out_as_a_whole(options):
    model = bs.nn.convert(mixture(), "fp8", include="router", **options)
    assert type(model.experts) is Experts and type(model.router) is bs.nn.Linear
    assert f"ruled out by {next(iter(options))}= (2)" in bs.nn.summary(model)


@pytest.mark.parametrize("make", [mixture, block])
def test_it_warns_where_only_the_products_of_experts_are_emulated(make, monkeypatch):
    def as_on_blackwell(a, b, device, grouped):
        return Path(not grouped, "no grouped kernel takes the codes")

    monkeypatch.setattr(conversion, "matmul_path", as_on_blackwell)
    with pytest.warns(UserWarning, match="mxfp8 is emulated on .* for experts.*no grouped kernel"):
        bs.nn.convert(make(), "mxfp8", include="router")


def test_experts_in_an_adapter_need_include():
    model = nn.ModuleDict({"adapter": experts(), "dense": nn.Linear(512, 512)})
    assert type(bs.nn.convert(model, "fp8").adapter) is Experts
    assert bs.nn.convert(model, "fp8", include="adapter").adapter.recipe.input.name == "fp8"


class Doubled(Experts):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


class WithHelper(Experts):
    def _gate(self, gate):
        return self.act_fn(gate)

    def _apply_gate(self, gate_up):
        return self._gate(gate_up[:, :48]) * gate_up[:, 48:]


def with_own_forward():
    module = experts()
    forward = module.forward
    module.forward = lambda *inputs: 2 * forward(*inputs)
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: experts(kind=Doubled), "without transformers' interface"),
        (lambda: experts(kind=WithHelper), "convert would hide its _gate"),
        (with_own_forward, "it has a forward of its own"),
        (lambda: experts(dtype=torch.float64), "its weight is torch.float64"),
    ],
)
def test_what_only_looks_like_such_experts_is_left(make, reason):
    model = nn.ModuleDict({"experts": make()})
    inputs = batch(dtype=model.experts.down_proj.dtype)
    expected = step(model.experts, *inputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bs.nn.convert(model, "fp8")
    assert any(reason in str(each.message) for each in caught)
    assert f"{reason} (2)" in bs.nn.summary(model)
    assert_all_equal(step(model.experts, *inputs), expected)


def test_revert_refuses_a_forward_that_may_call_the_quantized_one():
    module = experts("fp8")
    forward = module.forward
    module.forward = lambda *inputs: forward(*inputs)
    with pytest.raises(ValueError, match="has a forward of its own"):
        bs.nn.revert(module)


class Clamped(Experts):
    limit = 1e30

    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate if self.limit is None else gate.clamp(max=self.limit)) * up


class Interleaved(Experts):
    def _apply_gate(self, gate_up):
        return self.act_fn(gate_up[..., ::2]) * gate_up[..., 1::2]


class Swapped(Experts):
    def _apply_gate(self, gate_up):
        up, gate = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up


@pytest.mark.parametrize("kind", [Clamped, Interleaved, Swapped])
def test_another_gate_runs_its_own_code(kind):
    module, inputs = experts("fp8_row", kind=kind), batch()
    assert not is_fused(module)
    assert_all_equal(step(module, *inputs), step(unfused(experts(kind=kind)), *inputs))


@pytest.mark.parametrize("act_fn", [nn.GELU(), nn.GELU("tanh"), F.silu, nn.ReLU(), nn.PReLU()])
def test_activations(act_fn):
    module, inputs = experts(), batch()
    del module.act_fn
    module.act_fn = act_fn
    expected = step(module.bfloat16(), *inputs)
    bs.nn.convert(module, "fp8_row")
    assert is_fused(module) != isinstance(act_fn, (nn.ReLU, nn.PReLU))
    for pair in zip(step(module, *inputs)[:5], expected, strict=False):
        assert relative_error(*(t.float() for t in pair)) < 0.2


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "limit", 0.1),
        lambda module: setattr(module, "act_fn", nn.Tanh()),
        lambda module: setattr(module, "_apply_gate", lambda y: y[:, :48]),
        lambda module: module.act_fn.register_forward_hook(lambda _, x, y: -y),
    ],
)
def test_a_gate_that_changes_after_convert_is_followed(change):
    module, other, inputs = experts(kind=Clamped), unfused(experts(kind=Clamped)), batch()
    module.limit = other.limit = None
    assert is_fused(bs.nn.convert(module, "fp8_row"))
    change(module), change(other)
    assert not is_fused(module)
    assert_all_equal(step(module, *inputs), step(other, *inputs))


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("is_first", [False, True])
def test_a_parametrized_weight(is_first):
    model, doubled, x = mixture(None if is_first else "fp8_row"), mixture("fp8_row"), randn(9, 144)
    parametrize.register_parametrization(model.experts, "down_proj", Twice())
    doubled.experts.down_proj.data *= 2
    if is_first:
        bs.nn.convert(model, "fp8_row")
    assert_all_equal(model_step(model, x)[:2], model_step(doubled, x)[:2])
    assert bs.nn.summary(model) == bs.nn.summary(doubled)
    assert torch.equal(bs.nn.revert(model)(x), bs.nn.revert(doubled)(x))
    parametrize.remove_parametrizations(model.experts, "down_proj")
    assert type(model.experts) is Experts


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
@pytest.mark.parametrize("recipe", ["fp8_row", "fp8_delayed"])
def test_copies(clone, recipe):
    module, (x, *rest) = experts(recipe), batch()
    step(module, x, *rest)
    other = clone(module)
    assert type(other) is type(module) and bs.nn.summary(other) == bs.nn.summary(module)
    assert_all_equal(step(other, 3 * x, *rest), step(module, 3 * x, *rest))
    assert not is_fused(clone(unfused(module)))


def test_the_state_of_delayed_scaling():
    model, restored, x = mixture("fp8_delayed"), mixture("fp8_delayed"), randn(20, 144)
    restored.load_state_dict(model.state_dict())
    fresh = model_step(copy.deepcopy(model), 3 * x)
    model_step(model, x)
    state = bs.nn.scaling_state_dict(model)
    assert state["experts.down_proj.scales"].shape == (3, 4) and len(state) == 4
    bs.nn.load_scaling_state_dict(restored, state)
    assert torch.equal(model.eval()(3 * x), fresh[0])
    expected = model_step(model.train(), 3 * x)
    assert_all_equal(model_step(restored, 3 * x), expected)
    assert not torch.equal(fresh[0], expected[0])
    model.load_state_dict(model.state_dict())
    assert_all_equal(model_step(model, 3 * x), fresh)


@pytest.mark.parametrize("recipe", ["fp8_row", "fp8_delayed"])
def test_weights_that_come_after_convert(recipe):
    module, source, inputs = experts(recipe, device="meta"), experts(recipe), batch()
    module.load_state_dict(source.state_dict(), assign=True)
    with bs.nn.cached_weights(module):
        assert_all_equal(step(module, *inputs), step(source, *inputs))
    fewer = experts(recipe, sides=(2, 144, 48))
    module.gate_up_proj, module.down_proj = fewer.parameters()
    assert_all_equal(step(module, *inputs), step(fewer, *inputs))
