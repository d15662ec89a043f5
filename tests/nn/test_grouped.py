"""`GroupedLinear` against a loop of `Linear`s."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import blockscale as bs
from blockscale.nn.grouped import grouped_linear
from blockscale.testing import use_backend
from tests.support.nn import (
    DISTINCT_RECIPES,
    RECIPES,
    assert_all_equal,
    each_recipe,
    nearest,
    randn,
    relative_error,
)

SIZES = [5, 0, 200, 51]
#: Each recipe's casts take a GPU many compilations.
on_gpu_too = pytest.mark.parametrize(
    ("where", "recipe"),
    [
        *[("cpu", recipe) for recipe in RECIPES],
        *[
            pytest.param("cuda", recipe, marks=pytest.mark.cuda)
            for recipe in ("fp8_row", "fp8_block", "nvfp4", "fp8_delayed")
        ],
    ],
)


def experts(recipe, device="cpu", dtype=torch.bfloat16, sides=(144, 48)):
    torch.manual_seed(2)
    layer = bs.nn.GroupedLinear(4, *sides, True, device, dtype, nearest(recipe))
    layer.weight.data *= torch.tensor([1, 3, 0.2, 7], device=device).view(4, 1, 1)
    return layer


def step(layer, x, sizes, dy=None, call=None):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = (layer if call is None else call)(x, torch.as_tensor(sizes, device=x.device))
    y.backward(y.detach() if dy is None else dy)
    return [y.detach(), x.grad, layer.weight.grad, layer.bias.grad]


class Loop:
    """On the CPU, by the reference."""

    def __init__(self, layer):
        sides, self.layers = (layer.in_features, layer.out_features), []
        for weight, bias in zip(layer.weight, layer.bias, strict=True):
            self.layers.append(bs.nn.Linear(*sides, dtype=weight.dtype, recipe=layer.recipe))
            self.layers[-1].load_state_dict({"weight": weight, "bias": bias})

    @use_backend("reference")
    def step(self, x, sizes, dy):
        x = x.detach().cpu().requires_grad_()
        y = torch.cat([f(rows) for f, rows in zip(self.layers, x.split(sizes), strict=True)])
        parameters = [p for layer in self.layers for p in (layer.weight, layer.bias)]
        dx, *rest = torch.autograd.grad(y, [x, *parameters], dy.cpu())
        return [y.detach(), dx, torch.stack(rest[::2]), torch.stack(rest[1::2])]


def assert_close(actual, expected, sizes):
    """Group by group. A cast with other scales would be off by 2% or more."""
    limit = 6e-3 if actual[0].is_cuda else 1e-3
    for number, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        parts = [t.cpu().float().split(sizes if number < 2 else 1) for t in (a, e)]
        for ours, theirs in zip(*parts, strict=True):
            assert (ours - theirs).norm() <= limit * theirs.norm(), number


def check_against_a_loop(layer, device, all_sizes):
    loop = Loop(layer)
    for size, sizes in enumerate(all_sizes, 1):  # delayed scales lag behind the growth
        x, dy = (size * randn(sum(sizes), n, device=device) for n in layer.weight.shape[:0:-1])
        assert_close(step(layer, x, sizes, dy), loop.step(x, sizes, dy), sizes)


@on_gpu_too
def test_it_equals_a_loop_of_linears(where, recipe):
    check_against_a_loop(experts(recipe, where), where, [SIZES, [0, 256, 0, 0], [64, 1, 100, 91]])


@pytest.mark.not_on("numba", "cuda", "sm89", "sm80")
@each_recipe
def test_it_equals_a_loop_on_the_other_backends(device, recipe):
    check_against_a_loop(experts(recipe, sides=(32, 16)), device, [[5, 0, 33, 2], [0, 20, 20, 0]])


@each_recipe
def test_odd_sides_in_fp32_and_no_tokens(recipe):
    layer = experts(recipe, dtype=torch.float32, sides=(35, 21))
    check_against_a_loop(layer.bfloat16(), "cpu", [SIZES])
    y, dx, dw, db = step(layer.float(), torch.zeros(0, 35), [0] * 4)
    assert (y.shape, dx.shape) == ((0, 21), (0, 35)) and not (dw.any() or db.any())


@on_gpu_too
def test_rows_past_the_groups_and_wrong_sizes_change_nothing(where, recipe):
    x, dy = randn(256, 144, device=where), randn(256, 48, device=where)
    y, dx, *expected = step(experts(recipe, where), x[:205], [5, 0, 200, 0], dy[:205])
    cut = step(experts(recipe, where), x[:205], [5, -3, 2**62, 9], dy[:205])
    assert_all_equal(cut, [y, dx, *expected])
    x[205:], dy[205:] = torch.nan, torch.inf
    padded = [torch.nn.functional.pad(t, (0, 0, 0, 51)) for t in (y, dx)]
    assert_all_equal(step(experts(recipe, where), x, [5, 0, 200, 0], dy), [*padded, *expected])


@each_recipe
def test_experts_that_are_held_transposed(recipe):
    layer, x, dy = experts(recipe), randn(256, 144), randn(256, 48)
    held = layer.weight.detach().mT.contiguous().requires_grad_()
    y, dx, _, db = step(
        layer, x, SIZES, dy, lambda *xs: grouped_linear(*xs, held.mT, layer.bias, layer.recipe)
    )
    assert_close([y, dx, held.grad.mT, db], step(layer, x, SIZES, dy), SIZES)


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
@pytest.mark.parametrize("wanted", range(3))
def test_each_gradient_alone(recipe, wanted):
    x, layer = randn(256, 144), experts(recipe)
    tensors = [x, layer.weight, layer.bias]
    for number, tensor in enumerate(tensors):
        tensor.requires_grad_(number == wanted)
    y = layer(x, torch.tensor(SIZES))
    y.backward(y.detach())
    assert torch.equal(tensors[wanted].grad, step(experts(recipe), x, SIZES)[1 + wanted])


def test_stochastic_rounding_follows_the_seed():
    layer, x, runs = experts("nvfp4"), randn(256, 144), []
    exact = step(layer, x, SIZES)
    layer.recipe = "nvfp4"
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(step(layer, x, SIZES))
    assert_all_equal(runs[0], runs[1])
    for number in (1, 2):
        assert 0 < relative_error(runs[0][number], runs[2][number]) < 0.3
        assert relative_error(runs[0][number], exact[number]) < 0.3


def test_autocast():
    layer, x = experts("nvfp4", dtype=torch.float32), randn(256, 144, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = step(layer, x, SIZES)
    assert [t.dtype for t in actual] == [torch.bfloat16, *[torch.float32] * 3]
    assert relative_error(actual[0].float(), step(layer, x, SIZES)[0]) < 1e-2


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(recipe, reentrant):
    def run(layer, call):
        """The first backward moves delayed scales before the second recomputes."""
        step(layer, x, SIZES)
        inputs = [(size * x).requires_grad_() for size in (3, 2)]
        for y in [call(layer, each, torch.tensor(SIZES)) for each in inputs]:
            y.backward(y.detach())
        return [*(each.grad for each in inputs), layer.weight.grad]

    x = randn(256, 144)
    actual = run(experts(recipe), lambda *call: checkpoint(*call, use_reentrant=reentrant))
    assert_all_equal(actual, run(experts(recipe), lambda layer, *inputs: layer(*inputs)))


@pytest.mark.slow
@each_recipe
def test_compiled(recipe):
    torch.compiler.reset()
    eager, layer = experts(recipe), experts(recipe)
    backend = "inductor" if recipe in ("fp8_block", "fp8_delayed") else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for sizes in (SIZES, [7, 7, 0, 19], [0, 0, 1, 40]):
        x = randn(sum(sizes), 144)
        assert_all_equal(step(layer, x, sizes, call=compiled), step(eager, x, sizes))
    with torch.no_grad():
        assert torch.equal(compiled(x, torch.tensor(sizes)), eager(x, torch.tensor(sizes)))


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["fp8_row", "nvfp4", "fp8_delayed"])
def test_a_graph_is_replayed_with_other_sizes(recipe):
    def gradients(layer):
        y = layer(x, sizes)
        return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())]

    x, sizes = randn(256, 144, device="cuda").requires_grad_(), torch.tensor(SIZES, device="cuda")
    eager, captured = experts(recipe, "cuda"), experts(recipe, "cuda")
    assert_all_equal(gradients(captured), gradients(eager))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = gradients(captured)
    for new in ([0, 256, 0, 0], [0, 0, 0, 0], [100, -4, 30, 999]):
        sizes.copy_(torch.tensor(new))
        graph.replay()
        assert_all_equal(results, gradients(eager))


def test_the_state_of_delayed_scaling_is_saved_for_each_expert():
    layer, restored, x = experts("fp8_delayed"), experts("fp8_delayed"), randn(256, 144)
    step(layer, x, SIZES)
    state = bs.nn.scaling_state_dict(layer)
    assert (state["scales"][0] > 0).tolist() == [size > 0 for size in SIZES]
    bs.nn.load_scaling_state_dict(restored, state)
    copied, expected = copy.deepcopy(layer), step(layer, 3 * x, SIZES)
    for other in (restored, copied):
        assert_all_equal(step(other, 3 * x, SIZES), expected)
    assert not torch.equal(step(experts("fp8_delayed"), 3 * x, SIZES)[0], expected[0])


def test_the_functions_on_models_know_the_layer():
    model = torch.nn.ModuleDict({"experts": experts("fp8_row")})
    x = randn(256, 144)
    expected = step(model["experts"], x, SIZES)
    assert "Quantized: 1 of 1 weights" in bs.nn.summary(model)
    with bs.nn.cached_weights(model):
        assert_all_equal(step(model["experts"], x, SIZES), expected)
    assert_all_equal(step(bs.nn.revert(model)["experts"], x, SIZES), expected)


@pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
def test_convert_gives_it_the_recipe():
    model = torch.nn.ModuleDict({name: experts("fp8_row") for name in ("a", "b", "c")})
    bs.nn.convert(model, "mxfp8", skip="b", filter=lambda name, layer: name != "c")
    x = randn(256, 144)
    for name, recipe in {"a": "mxfp8", "b": "fp8_row", "c": "fp8_row"}.items():
        assert model[name].recipe == bs.nn.get_recipe(recipe)
    assert_all_equal(step(model["a"], x, SIZES), step(experts("mxfp8"), x, SIZES))


def test_on_meta():
    layer = bs.nn.GroupedLinear(4, 144, 48, device="meta")
    assert list(layer.state_dict()) == ["weight"] and "recipe=fp8_row" in repr(layer)
    sizes = torch.tensor(SIZES, device="meta")
    assert layer(torch.empty(256, 144, device="meta"), sizes).shape == (256, 48)


@pytest.mark.parametrize(
    ("shape", "sizes", "message"),
    [
        ((8, 32), torch.tensor(SIZES), r"must have 144 features, got shape \(8, 32\)"),
        ((2, 4, 144), torch.tensor(SIZES), r"must be \[tokens, 144\], got shape \(2, 4, 144\)"),
        ((8, 144), torch.tensor([4, 4]), "must have 4 sizes, one for each expert, got 2"),
        ((8, 144), SIZES, "group_sizes must be a torch.Tensor, got list"),
        ((8, 144), torch.ones(4), "group_sizes must have dtype"),
    ],
)
def test_errors(shape, sizes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        experts("fp8_row")(torch.zeros(shape), sizes)
