"""Experts that are a list of modules."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import blockscale as bs
from blockscale.nn.blocks.fused import unfuse
from tests.nn.test_convert_experts import pickled
from tests.support.expert_lists import (
    INNER,
    KINDS,
    WIDTH,
    Block,
    Expert,
    InMethod,
    Masked,
    OwnForward,
    TwoLoops,
    block,
)
from tests.support.experts import batch, experts
from tests.support.experts import step as experts_step
from tests.support.nn import RECIPES, assert_all_equal, randn, relative_error, step

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
each_kind = pytest.mark.parametrize("kind", KINDS)
WHAT = "loop over a list of experts"


def is_grouped(model):
    summary = bs.nn.summary(model)
    return f"{WHAT} (1)" in summary and f"{WHAT}:" not in summary


def with_own_loop(model):
    """A copy whose experts are fused, and whose loop is the model's."""
    other = copy.deepcopy(model)
    unfuse(other), unfuse(other.experts)
    return other


def assert_same_step(actual, expected):
    assert [t is None for t in actual] == [t is None for t in expected]
    assert_all_equal(*([t for t in each if t is not None] for each in (actual, expected)))


def assert_left(model, reason, expected_of):
    assert f"{WHAT}: {reason}" in bs.nn.summary(model) and f"{WHAT} (" not in bs.nn.summary(model)
    x, results = randn(70, WIDTH), []
    for each in (model, expected_of):
        torch.manual_seed(0)
        results.append(step(each, x))
    assert_same_step(*results)


@each_kind
def test_each_loop_is_near_the_original_and_an_idle_experts_gradient_is_zero(kind):
    model, x = block(kind, "fp8_row"), randn(70, WIDTH)
    assert is_grouped(model) and type(model.router) is nn.Linear
    actual, expected = step(model, x), step(block(kind), x)
    for a, e in zip(actual, expected, strict=True):
        if e is None or not e.any():
            assert not a.any()
        else:
            assert a.dtype == e.dtype and relative_error(a.float(), e.float()) < 0.15
    assert not any(p.grad.any() for p in model.experts[1].parameters())
    assert_all_equal(step(model, x), actual)
    with torch.no_grad():
        assert torch.equal(model.eval()(x), actual[0])


@pytest.mark.parametrize(
    ("recipe", "where"),
    [
        *((recipe, "cpu") for recipe in RECIPES if "delayed" not in recipe),
        pytest.param("fp8_row", "cuda", marks=pytest.mark.cuda),
    ],
)
def test_they_equal_experts_in_3d_parameters(recipe, where):
    listed, stacked = block(OwnForward, recipe, where).experts, experts(recipe, device=where)

    def as_stacks(tensors):
        gates, downs, ups = (torch.stack(tensors[place::3]) for place in range(3))
        return torch.cat([gates, ups], 1), downs

    stacked.gate_up_proj.data, stacked.down_proj.data = as_stacks(list(listed.parameters()))
    inputs = batch(300, device=where)
    actual, expected = experts_step(listed, *inputs), experts_step(stacked, *inputs)
    assert_all_equal([*actual[:3], *as_stacks(actual[3:])], expected)


@each_kind
def test_no_value_is_read_on_the_host(kind):
    model, x = block(kind, "fp8_row", "meta"), randn(70, WIDTH, device="meta")
    assert all(t.is_meta for t in step(model, x)) and model.eval()(x).shape == x.shape


@pytest.mark.cuda
def test_a_gpu_never_waits_and_replays_other_choices():
    module, inputs = block(OwnForward, "fp8_row", "cuda").experts, batch(300, device="cuda")
    experts_step(module, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = experts_step(module, *inputs)
    inputs[1].copy_(batch(300)[1])
    graph.replay()
    assert_all_equal(results, experts_step(module, *inputs))


@each_kind
def test_convert_and_revert_keep_the_modules_and_their_parameters(kind):
    model, x = block(kind), randn(20, WIDTH)
    before, expected = model.state_dict(keep_vars=True), step(model, x)
    modules = [(module, type(module), set(vars(module))) for module in model.modules()]
    after = bs.nn.convert(model, "fp8_row").state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert not torch.equal(model(x), expected[0])
    bs.nn.revert(model)
    assert [(module, type(module), set(vars(module))) for module in model.modules()] == modules
    assert_same_step(step(model, x), expected)


@each_kind
@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_copies(kind, clone):
    model, x = block(kind, "fp8_row"), randn(20, WIDTH)
    other = clone(model)
    assert is_grouped(other)
    assert_all_equal(step(other, x), step(model, x))


def test_backward_keeps_no_copy_of_the_weights_and_they_are_not_cached():
    model, saved = block(Masked, "fp8_row"), []
    with (
        bs.nn.cached_weights(model),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        model(randn(2, WIDTH))
        assert model.experts[0].w1._cached is None
    large = {t.data_ptr() for t in saved if t.numel() >= model.experts[0].w1.weight.numel()}
    assert large == {p.data_ptr() for p in model.experts.parameters()}


def test_frozen_weights_and_a_shared_expert():
    model, x = block(Masked, "fp8_row"), randn(20, WIDTH)
    model.experts[3].load_state_dict(model.experts[0].state_dict())
    expected = step(model, x)
    twice = sum(model.experts[index].w2.weight.grad for index in (0, 3))
    model.experts[3] = model.experts[0]
    for frozen in (model.experts[2], model.experts[0].w1):
        frozen.requires_grad_(False)
    assert_all_equal(step(model, x)[:3], expected[:3])
    assert torch.equal(model.experts[0].w2.weight.grad, twice)
    assert model.experts[0].w1.weight.grad is None and model.experts[2].w2.weight.grad is None
    assert_all_equal(step(model.requires_grad_(False), x)[:2], expected[:2])


def test_frozen_experts_take_no_memory_for_gradients():
    model, x = block(Masked, "fp8_row"), randn(20, WIDTH)
    step(model, x)
    expected = [p.grad for p in model.experts[2].parameters()]
    model.requires_grad_(False).experts[2].requires_grad_()
    step(model, x)
    actual = [p.grad for p in model.experts[2].parameters()]
    assert_all_equal(actual, expected)
    assert all(grad.untyped_storage().nbytes() == grad.nbytes for grad in actual)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    model, x = block(Masked, "fp8_row"), randn(20, WIDTH)
    expected = step(model, x)
    model.zero_grad()
    y = checkpoint(model, x.requires_grad_(), use_reentrant=use_reentrant)
    y.backward(y.detach())
    assert_all_equal([y, x.grad, *(p.grad for p in model.parameters())], expected)


@pytest.mark.parametrize("kind", [InMethod, TwoLoops])
def test_autocast_keeps_the_dtype_of_the_result(kind):
    x = randn(20, WIDTH, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        models = (block(kind, recipe, dtype=x.dtype).eval() for recipe in ("fp8_row", None))
        actual, expected = (model(x) for model in models)
    assert actual.dtype == expected.dtype
    assert relative_error(actual.float(), expected.float()) < 0.12


@pytest.mark.slow
@each_kind
def test_compiled(kind):
    torch.compiler.reset()
    model = block(kind, "fp8_row")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for tokens in (33, 20):
        x = randn(tokens, WIDTH)
        assert_all_equal(step(compiled, x), step(model, x))


def test_no_tokens():
    results = step(block(InMethod, "fp8_row"), randn(0, WIDTH))
    assert results[0].shape == (0, WIDTH) and not any(t.any() for t in results)


class Capacity(Block):
    capacity = 4096

    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            tokens, slots = tokens[: self.capacity], slots[: self.capacity]
            out.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x))
        return out


class SmallCapacity(Capacity):
    capacity = 4


class CapacityOfWidth(Capacity):
    capacity = WIDTH


class CapacityOfTokens(Block):
    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            most = chosen.numel() // self.num_experts + 2
            tokens, slots = tokens[:most], slots[:most]
            out.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x))
        return out


class CapacityWithSlack(Block):
    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            most = len(x) * self.top_k // self.num_experts + self.num_experts
            tokens, slots = tokens[:most], slots[:most]
            out.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x))
        return out


class CapacityOfProduct(Block):
    """It is above the tokens of any trial."""

    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            if len(tokens) > x.shape[1] * x.shape[1] * x.shape[1] * x.shape[1] * self.top_k:
                continue
            out.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x))
        return out


class LocalCapacity(Block):
    def forward(self, x):
        (weights, chosen), out, most = self.choose(x), torch.zeros_like(x), 4096
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            tokens, slots = tokens[:most], slots[:most]
            out.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x))
        return out


class Dropout(Block):
    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            y = F.dropout(expert(x[tokens]), 0, self.training)
            out.index_add_(0, tokens, (y * weights[tokens, slots, None]).to(x))
        return out


class WeightedInput(Block):
    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            out.index_add_(0, tokens, expert(x[tokens] * weights[tokens, slots, None].to(x)))
        return out


class ReadsItsMask(Block):
    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        mask = F.one_hot(chosen, self.num_experts)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(mask[..., index])
            out.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x))
        return out / mask.sum()


class AddsOnce(Block):
    """It differs for a token that chooses one expert twice."""

    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            out[tokens] += (expert(x[tokens]) * weights[tokens, slots, None]).to(x)
        return out


class SkipsNone(Block):
    """As code that holds `None` for the experts of other ranks."""

    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if expert is None:
                continue
            tokens, slots = torch.where(chosen == index)
            out.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x))
        return out


class OptionalCapacity(Block):
    capacity = 3

    def forward(self, x):
        (weights, chosen), out = self.choose(x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            if self.capacity is not None:
                tokens, slots = tokens[: self.capacity], slots[: self.capacity]
            out.index_add_(0, tokens, (expert(x[tokens]) * weights[tokens, slots, None]).to(x))
        return out


class Dense(Block):
    def forward(self, x):
        return sum(expert(x) for expert in self.experts)


UNCONFIRMED = "no trial run gave"


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Capacity, "it uses self.capacity"),
        (SmallCapacity, UNCONFIRMED),
        (CapacityOfWidth, UNCONFIRMED),
        (CapacityOfTokens, UNCONFIRMED),
        (CapacityWithSlack, UNCONFIRMED),
        (CapacityOfProduct, UNCONFIRMED),
        (LocalCapacity, UNCONFIRMED),
        (Dropout, "it uses dropout"),
        (WeightedInput, UNCONFIRMED),
        (ReadsItsMask, UNCONFIRMED),
        (AddsOnce, UNCONFIRMED),
        (SkipsNone, "it uses `expert is None`"),
        (OptionalCapacity, UNCONFIRMED),
        (Dense, "its forward has no plain loop"),
    ],
)
@pytest.mark.filterwarnings("error::SyntaxWarning")
def test_a_loop_that_may_compute_something_else_is_left(kind, reason):
    model = block(kind, "fp8_row")
    assert_left(model, reason, with_own_loop(model))


class Ungated(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 48), nn.ReLU(), nn.Linear(48, WIDTH))


@pytest.mark.parametrize(
    ("recipe", "expert", "reason"),
    [
        ("fp8_delayed", Expert, "its scales are delayed"),
        ("fp8_row", functools.partial(Expert, bias=True), "its experts have biases"),
        ("fp8_row", Ungated, "its experts are not fused gated MLPs"),
    ],
)
def test_other_experts_are_called(recipe, expert, reason):
    model = block(Masked, recipe, expert=expert)
    assert_left(model, reason, with_own_loop(model))


def negated(module, inputs, output):
    return -output


def wrap(model):
    model.experts[2].w2 = nn.Sequential(model.experts[2].w2, nn.Tanh())


CHANGES = {
    "expert 2 has hooks": lambda m: m.experts[2].register_forward_hook(negated),
    "w3 of expert 0 has hooks": lambda m: m.experts[0].w3.register_forward_hook(negated),
    "w2 of expert 2 was replaced": wrap,
    "in expert 3, act_fn was replaced": lambda m: setattr(m.experts[3], "act_fn", nn.Tanh()),
    "expert 2 is not a fused": lambda m: m.experts.__setitem__(2, nn.Identity()),
    "they differ in recipe": lambda m: setattr(m.experts[2].w2, "recipe", "fp8"),
    "its list of experts has changed": lambda m: m.experts.append(nn.Identity()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_convert_is_followed(reason):
    model = block(Masked, "fp8_row")
    other = with_own_loop(model)
    CHANGES[reason](model), CHANGES[reason](other)
    assert_left(model, reason, other)


def test_an_expert_that_is_deleted_and_set_again_keeps_its_index():
    model = block(InMethod, "fp8_row")
    other, first = with_own_loop(model), model.experts[0]
    delattr(model.experts, "0")
    setattr(model.experts, "0", first)
    x = randn(70, WIDTH)
    assert torch.equal(model(x), other(x)) and not is_grouped(model)


def test_a_branch_that_an_attribute_ruled_out_runs_once_that_changes():
    model = block(TwoLoops, "fp8_row").eval()
    model.ranks = 2
    assert "its ranks has changed" in bs.nn.summary(model)
    with pytest.raises(NotImplementedError, match="other ranks"):
        model(randn(3, WIDTH))


def test_a_replaced_method_is_called():
    model, x = block(InMethod, "fp8_row"), randn(3, WIDTH)
    model.mix = lambda x, chosen, weights: -x
    assert torch.equal(model(x), -x) and "its mix was replaced" in bs.nn.summary(model)


def test_tensors_that_no_trial_had_take_the_models_loop():
    model = block(OwnForward, "fp8_row")
    other, (x, chosen, weights, _) = with_own_loop(model), batch()
    fewer = x, chosen[:, :2], weights
    assert torch.equal(model.experts(*fewer), other.experts(*fewer))
    assert "its last call had other shapes" in bs.nn.summary(model)
    model.experts(x, chosen, weights)
    assert is_grouped(model)


class AddsToGiven(Block):
    def forward(self, x, is_in_place):
        weights, chosen = self.choose(x)
        x = x.clone()
        out = x.view(-1, WIDTH) if is_in_place else x.clone()
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            y = expert(x[tokens]) * weights[tokens, slots, None]
            out.index_add_(0, tokens, y.to(x.dtype))
        return out


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loop_that_adds_to_a_view_of_its_tokens_is_left(mode):
    model, x = block(AddsToGiven, "fp8_row"), randn(20, WIDTH)
    with mode():
        assert torch.equal(model(x, True), with_own_loop(model)(x, True))
        assert not is_grouped(model)
        model(x, False)
        assert is_grouped(model)


@pytest.mark.parametrize(
    "make", [lambda: block().experts, experts, lambda: bs.nn.GroupedLinear(4, WIDTH, INNER)]
)
def test_a_router_of_any_name_stays_in_high_precision(make):
    layers = {"gating": nn.Linear(WIDTH, 4), "latent": nn.Linear(WIDTH, INNER)}
    model = bs.nn.convert(nn.ModuleDict({"experts": make(), **layers}), "fp8_row")
    assert (type(model.gating), type(model.latent)) == (nn.Linear, bs.nn.Linear)
    assert "a router (1)" in bs.nn.summary(model)
    assert type(bs.nn.convert(model, "fp8_row", include="gating").gating) is bs.nn.Linear


def test_skip_and_fuse_leave_the_loop():
    assert WHAT not in bs.nn.summary(block(Masked, "fp8", skip="experts", include="router"))
    assert f"{WHAT}: expert 2 is not" in bs.nn.summary(block(Masked, "fp8", skip="experts.2"))
    assert f"{WHAT}: its experts are not fused" in bs.nn.summary(block(Masked, "fp8", fuse=False))
