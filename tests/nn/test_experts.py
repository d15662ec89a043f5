"""What converted experts compute."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import blockscale as bs
from blockscale.testing import use_backend
from tests.support.experts import FORMS, Experts, batch, experts, step
from tests.support.nn import (
    DISTINCT_RECIPES,
    assert_all_equal,
    each_recipe,
    nearest,
    relative_error,
)

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
each_form = pytest.mark.parametrize("form", FORMS)
#: The first takes the fused step, and the second the step of each projection.
both_steps = pytest.mark.parametrize("form", ["gated", "biases"])


def assert_near(actual, expected, limit):
    for number, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == e.shape
        assert relative_error(a.cpu().float(), e.cpu().float()) < limit, number


class OfLinears(Experts):
    """Each product is a `Linear`'s."""

    def project(self, name, expert, x):
        weight = self.held(getattr(self, name))[expert]
        layers = vars(self).setdefault("layers", {})
        if (name, expert) not in layers:
            layers[name, expert] = bs.nn.Linear(*weight.shape[::-1], self.has_bias, recipe=self.of)
        given = {"bias": getattr(self, f"{name}_bias")[expert]} if self.has_bias else {}
        return torch.func.functional_call(layers[name, expert], given | {"weight": weight}, x)


@each_recipe
@each_form
def test_they_are_near_the_original(recipe, form):
    inputs, module = batch(), experts(recipe, form)
    actual, expected = step(module, *inputs), step(experts(None, form), *inputs)
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    assert_near(actual, expected, 0.35 if "4" in recipe else 0.12)
    assert relative_error(actual[0].float(), expected[0].float()) > 0.01
    assert not any(gradient[1].any() for gradient in actual[3:])
    assert not actual[2][(inputs[1] < 0) | (inputs[1] > 3)].any()


@each_recipe
@each_form
def test_unfused_they_equal_a_loop_of_linears(recipe, form):
    module = bs.nn.convert(experts(None, form, dtype=torch.float32), nearest(recipe), fuse=False)
    loop = experts(None, form, dtype=torch.float32, kind=OfLinears)
    loop.of = nearest(recipe)
    for size in (1, 2):  # delayed scales lag behind the growth
        x, *rest = batch(dtype=torch.float32)
        assert_near(step(module, size * x, *rest), step(loop, size * x, *rest), 5e-3)


def fused_by_hand(module, recipe, x, chosen, weights, dy):
    """The fused step as a loop over the experts, with casts that are decoded again."""

    def cast(t, format, direction="rowwise", among=None):
        if among is not None and not format.block_length:  # its scales span all tokens
            return cast(t, format, direction)[among]
        return bs.fake_quantize(t if among is None else t[among], format, direction=direction)

    of_input, of_weight, of_gradient = bs.nn.get_recipe(recipe).formats
    y, dx, dweights, dups, ddowns = 0 * x, 0 * x, 0 * weights, [], []
    pairs = zip(module.held(module.gate_up_proj.data), module.held(module.down_proj.data))  # noqa: B905
    for expert, (up, down) in enumerate(pairs):
        tokens, choices = torch.where(chosen == expert)
        w = weights[tokens, choices, None].requires_grad_()
        gate_up = (cast(x, of_input, among=tokens) @ cast(up, of_weight).T).requires_grad_()
        h = module._apply_gate(gate_up)
        y[tokens] += (w * (cast(h, of_input) @ cast(down, of_weight).T)).detach()
        dh = cast(dy, of_gradient, among=tokens) @ cast(down, of_weight, "columnwise")
        dw, grad = torch.autograd.grad(w * h, [w, gate_up], dh)
        dweights[tokens, choices] = dw[:, 0]
        dx[tokens] += cast(grad, of_gradient) @ cast(up, of_weight, "columnwise")
        columns = cast(dy, of_gradient, "columnwise", tokens)
        ddowns.append(columns.T @ cast((w * h).detach(), of_input, "columnwise"))
        dups.append(
            cast(grad, of_gradient, "columnwise").T @ cast(x, of_input, "columnwise", tokens)
        )
    return [y, dx, dweights, *(module.held(torch.stack(each)) for each in (dups, ddowns))]


@pytest.mark.parametrize("recipe", ["fp8_row", "fp8", "fp8_block", "mxfp8"])
@pytest.mark.parametrize("form", ["gated", "transposed"])
def test_the_fused_step_has_the_stated_casts(recipe, form):
    module, inputs = experts(recipe, form, dtype=torch.float32), batch(dtype=torch.float32)
    assert_near(step(module, *inputs), fused_by_hand(module, recipe, *inputs), 2e-3)


@pytest.mark.not_on("numba", "cuda", "sm89", "sm80")
@pytest.mark.parametrize("form", ["gated", "transposed", "biases"])
@pytest.mark.parametrize("recipe", ["fp8_row", "fp8", "fp8_block", "nvfp4"])
def test_the_other_backends_agree(device, recipe, form):
    module, inputs = experts(recipe, form, sides=(4, 48, 16)), batch(12, 48)
    actual = step(module, *inputs)
    with use_backend("numba"):
        assert_near(actual, step(module, *inputs), 0.02)


@pytest.mark.cuda
@both_steps
def test_a_gpu_agrees_never_waits_and_replays_other_choices(form):
    module, inputs = experts("fp8_row", form, "cuda"), batch(300, device="cuda")
    actual = step(module, *inputs)
    # The sums of FP8 tensor cores move some values to the next code of the cast that follows.
    assert_near(actual, step(experts("fp8_row", form), *(t.cpu() for t in inputs)), 0.04)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = step(module, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_equal(again, actual)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(module, *inputs)
    for chosen in (batch(300)[1], torch.full((300, 3), 1), torch.full((300, 3), 4)):
        inputs[1].copy_(chosen)
        graph.replay()
        assert_all_equal(results, step(module, *inputs))


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
@each_form
def test_no_value_is_read_on_the_host(recipe, form):
    inputs = batch(device="meta")
    assert step(experts(recipe, form, "meta"), *inputs)[1].shape == inputs[0].shape


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
@each_form
def test_choices_without_an_expert_count_as_zero_whatever_their_weight(recipe, form):
    x, chosen, weights, dy = batch()
    is_absent = (chosen < 0) | (chosen > 3)
    other = chosen.masked_fill(is_absent, 2**40), weights.masked_fill(is_absent, torch.nan)
    actual = step(experts(recipe, form), x, *other, dy)
    assert_all_equal(actual, step(experts(recipe, form), x, chosen, weights, dy))
    assert not any(t.any() for t in step(experts(recipe, form), x, chosen * 0 + 4, weights, dy))


@each_recipe
@both_steps
def test_no_tokens_odd_sides_and_strided_inputs(recipe, form):
    module = experts(recipe, form, sides=(4, 35, 21))
    y, _, _, *gradients = step(module, *batch(0, 35))
    assert y.shape == (0, 35) and not any(gradient.any() for gradient in gradients)
    x, chosen, weights, dy = inputs = batch(9, 35)
    strided = [t.T.contiguous().T for t in (x, chosen.int(), weights, dy)]
    actual = step(module, *strided)
    assert_all_equal(actual, step(experts(recipe, form, sides=(4, 35, 21)), *inputs))
    assert_near(actual, step(experts(None, form, sides=(4, 35, 21)), *inputs), 0.5)


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(recipe, wanted):
    (x, chosen, weights, dy), module = batch(), experts(recipe)
    tensors = [x, weights, *module.parameters()]
    for number, tensor in enumerate(tensors):
        tensor.requires_grad_(number == wanted)
    module(x, chosen, weights).backward(dy)
    expected = step(experts(recipe), x, chosen, weights, dy)[1 + wanted]
    assert torch.equal(tensors[wanted].grad, expected)


def test_the_fused_step_keeps_no_copy_of_the_tokens_for_each_choice():
    (x, chosen, weights, _), module, saved = batch(), experts("fp8_row"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        module(x, chosen, weights)
    assert [t.shape for t in saved if len(t) == chosen.numel() and t.dim() == 2] == [(210, 96)]


def test_stochastic_rounding_follows_the_seed():
    module, inputs, runs = experts("mxfp4"), batch(), []
    exact = step(module, *inputs)
    module.recipe = "mxfp4"
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(step(module, *inputs))
    assert_all_equal(runs[0], runs[1])
    assert not any(map(torch.equal, runs[0][1:], runs[2][1:]))
    assert_near(runs[0], exact, 0.5)


@both_steps
def test_autocast(form):
    module, inputs = experts("fp8_row", form, dtype=torch.float32), batch(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = step(module, *inputs)
    assert {t.dtype for t in actual} == {torch.float32}
    assert_near(actual, step(module, *inputs), 0.05)


@pytest.mark.parametrize("recipe", ["fp8_row", "fp8_delayed"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(recipe, reentrant):
    def run(module, call):
        """The first backward moves delayed scales before the second recomputes."""
        step(module, x, chosen, weights, dy)
        inputs = [(size * x).requires_grad_() for size in (3, 2)]
        for y in [call(module, each, chosen, weights) for each in inputs]:
            y.backward(dy)
        return [t.grad for t in (*inputs, *module.parameters())]

    x, chosen, weights, dy = batch()
    actual = run(experts(recipe), lambda *call: checkpoint(*call, use_reentrant=reentrant))
    assert_all_equal(actual, run(experts(recipe), lambda module, *inputs: module(*inputs)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "recipe", "form", "backend"),
    [
        ("cpu", "fp8_row", "gated", "inductor"),
        ("cpu", "nvfp4", "transposed", "aot_eager"),
        ("cpu", "fp8_delayed", "biases", "aot_eager"),
        ("cpu", "mxfp8", "norm", "aot_eager"),
        pytest.param("cuda", "fp8_row", "gated", "inductor", marks=pytest.mark.cuda),
    ],
)
def test_compiled(where, recipe, form, backend):
    torch.compiler.reset()
    eager, module = experts(recipe, form, where), experts(recipe, form, where)
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    for tokens in (300, 33, 20) if where == "cpu" else (300,):
        inputs = batch(tokens, device=where)
        actual, expected = step(module, *inputs, compiled), step(eager, *inputs)
        if form == "norm":  # a compiler takes the norm apart
            assert_near(actual, expected, 0.05)
        else:
            assert_all_equal(actual, expected)
    if where == "cpu":
        with torch.no_grad():
            assert_near([compiled(*inputs[:3])], [eager(*inputs[:3])], 0.01)


@both_steps
@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.zeros(70, 32), r"must have 144 features, got shape \(70, 32\)"),
        (0, torch.zeros(70, 1, 144), r"must be \[tokens, features\], got \(70, 1, 144\)"),
        (1, torch.zeros(70, 3), "top_k_index must hold integers"),
        (1, torch.zeros(69, 3, dtype=torch.int64), r"must both be \[70, top_k\]"),
        (2, torch.zeros(70, 4), r"got \(70, 3\) and \(70, 4\)"),
        (2, torch.zeros(70, 3, device="meta"), "top_k_weights"),
    ],
)
def test_errors(form, place, value, message):
    inputs = [*batch()[:3]]
    inputs[place] = value
    with pytest.raises((TypeError, ValueError), match=message):
        experts("fp8_row", form)(*inputs)


def test_weights_that_do_not_fit_each_other_are_refused():
    module = experts("fp8_row")
    module.down_proj.data = F.pad(module.down_proj.data, (0, 16))
    with pytest.raises(ValueError, match=r"does not fit down_proj of shape \(4, 144, 64\)"):
        module(*batch()[:3])


def test_experts_without_a_gate_may_have_an_odd_width():
    inputs, options = batch(), {"form": "norm", "sides": (4, 144, 21)}
    actual, expected = (step(experts(recipe, **options), *inputs) for recipe in ("fp8_row", None))
    assert all(
        relative_error(a.float(), e.float()) < 0.12 for a, e in zip(actual, expected, strict=True)
    )
