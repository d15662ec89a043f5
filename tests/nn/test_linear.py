import copy
import io
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import blockscale as bs
from blockscale.nn import Linear
from tests.support.nn import (
    RECIPES,
    assert_all_equal,
    assert_product,
    each_recipe,
    mlp,
    nearest,
    randn,
    reference_operands,
    step,
)

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")


def check_step(layer, x, dy, scales=(None,) * 3):
    y, dx, dw, db = step(layer, x, dy)
    torch.manual_seed(1)
    seed = torch.randint(2**63 - 1, (), device=x.device)
    forward, to_input, to_weight = reference_operands(
        layer.recipe, x, layer.weight, dy, seed, scales
    )
    assert_product(y, *forward, layer.bias.to(y.dtype))
    assert_product(dx, *to_input)
    assert_product(dw, *to_weight)
    torch.testing.assert_close(db.to(dy.dtype), dy.double().sum(0).to(dy.dtype))
    return y, dx, dw


@each_recipe
@pytest.mark.parametrize("rows", [0, 1, 17, 7984])
def test_all_three_gemms_equal_the_reference(native, recipe, rows):
    rows = rows if native == "cuda" else min(rows, 304)  # the reference takes long
    layer = Linear(712, 40, recipe=recipe, device=native, dtype=torch.bfloat16)
    check_step(layer, randn(rows, 712, device=native), randn(rows, 40, device=native))


@each_recipe
def test_under_autocast(native, recipe):
    layer = Linear(256, 128, recipe=recipe, device=native)
    x, dy = randn(128, 256, device=native, dtype=torch.float32), randn(128, 128, device=native)
    with torch.autocast(native, torch.bfloat16):
        results = check_step(layer, x, dy)
    assert [t.dtype for t in results] == [torch.bfloat16, torch.float32, torch.float32]


@pytest.mark.parametrize("options", [{}, {"margin": 2, "algorithm": "most_recent"}])
def test_delayed_scales_come_from_earlier_steps(native, options):
    recipe = bs.nn.get_recipe("fp8_delayed").replace(history=4, **options)
    layer, scales, seen = Linear(64, 32, recipe=recipe, device=native).bfloat16(), [None] * 3, []
    for size in (4, 1, 2, 1):
        x, dy = size * randn(16, 64, device=native), size * randn(16, 32, device=native)
        check_step(layer, x, dy, scales)
        with torch.no_grad():
            layer(100 * x)  # a forward alone leaves no trace
        seen.append(torch.stack([t.detach().abs().max() for t in (x, layer.weight, dy)]).cpu())
        maxima = seen[-1] if options else torch.stack(seen).amax(0)
        scales = list(torch.tensor([448, 448, 57344.0]) / 2**recipe.margin / maxima.float())
        layer.half().bfloat16()
        assert layer._scaling.scales[2].dtype == torch.float32


@each_recipe
def test_any_shape_of_input_and_gradient(native, recipe):
    x = randn(2, 64, 5, device=native).mT
    results = step(
        mlp(recipe, native), x, torch.ones((), device=native).bfloat16().expand(2, 5, 48)
    )
    dense = step(
        mlp(recipe, native), x.reshape(10, 64), torch.ones(10, 48, device=native).bfloat16()
    )
    assert_all_equal([t.reshape(d.shape) for t, d in zip(results, dense, strict=True)], dense)
    assert mlp(recipe, native)(x[0, 0]).shape == (48,)


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_row", "fp8_delayed"])
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(native, recipe, wanted):
    x, dy = randn(32, 64, device=native), randn(32, 96, device=native)
    expected, layer = step(mlp(recipe, native)[0], x, dy)[1:], mlp(recipe, native)[0]
    tensors = [t.requires_grad_(i == wanted) for i, t in enumerate((x, layer.weight, layer.bias))]
    layer(x).backward(dy)
    assert [t.grad is not None for t in tensors] == [i == wanted for i in range(3)]
    assert torch.equal(tensors[wanted].grad, expected[wanted])


def interpreted_only_in(cases, chosen):
    """The interpreter is slow, so it takes one case of each kind of cast."""
    skipped = pytest.mark.not_on("interpreter")
    return [pytest.param(*case, marks=() if case in chosen else skipped) for case in cases]


@pytest.mark.parametrize(
    ("recipe", "frozen"),
    interpreted_only_in(
        itertools.product(RECIPES, ["nothing", "input", "weight"]),
        [("nvfp4", "nothing"), ("fp8_row", "input"), ("fp8_delayed", "weight"), ("fp8", "nothing")],
    ),
)
def test_the_bias_gradient_changes_no_other(shape_device, recipe, frozen):
    """With it the cast of dY is another kernel, which is given its maxima."""
    x, dy = randn(48, 64, device=shape_device), randn(48, 96, device=shape_device)
    results = []
    for trains_bias in (False, True):
        layer = mlp(recipe, shape_device)[0]
        layer.weight.requires_grad_(frozen != "weight")
        layer.bias.requires_grad_(trains_bias)
        leaves = x.requires_grad_(frozen != "input"), layer.weight, layer.bias
        results.append(torch.autograd.grad(layer(x), [t for t in leaves if t.requires_grad], dy))
    assert_all_equal(results[1][:-1], results[0])
    torch.testing.assert_close(results[1][-1], dy.double().sum(0).bfloat16())


@pytest.mark.parametrize(
    ["recipe"], interpreted_only_in(itertools.product(RECIPES), [("mxfp8",), ("fp8_row",)])
)
def test_a_gradient_of_equal_rows(shape_device, recipe):
    x, dy = randn(16, 64, device=shape_device), randn(96, device=shape_device).expand(16, 96)
    results = (step(mlp(recipe, shape_device)[0], x, grad) for grad in (dy, dy.contiguous()))
    assert_all_equal(*results)


class Checkpointed(torch.nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@each_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(native, recipe, reentrant):
    plain, wrapped = mlp(recipe, native), Checkpointed(mlp(recipe, native), reentrant)
    for _ in range(2):
        x = randn(17, 64, device=native)
        assert_all_equal(step(wrapped, x), step(plain, x))


@pytest.mark.slow
@each_recipe
def test_compiled(native, recipe):
    torch.compiler.reset()
    # On a CPU Inductor compiles C++, and what differs between recipes is in the registered ops.
    backend = "inductor" if native == "cuda" or recipe == "nvfp4" else "aot_eager"
    eager, model = mlp(nearest(recipe), native), mlp(nearest(recipe), native)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows in (32, 33, 35):
        x = randn(rows, 64, device=native)
        assert_all_equal(step(compiled, x), step(eager, x))


@pytest.mark.slow
def test_each_compiled_step_rounds_anew(native):
    torch.compiler.reset()
    layer, x = torch.compile(mlp("nvfp4", native)[0], fullgraph=True), randn(32, 64, device=native)
    first, second = (step(layer, x, seed=seed)[2] for seed in (3, 4))
    assert 0 < (first - second).norm() < 0.4 * first.norm()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_delayed_scaling_with_two_batches_in_flight(native, checkpointed):
    def run(model):
        for y in [model(x) for x in batches] + [model(batches[0])]:
            y.backward(y.detach())
        return model(batches[0]), *(p.grad for p in model.parameters() if p.dim() == 2)

    torch.compiler.reset()
    batches, model = randn(2, 32, 64, device=native), mlp("fp8_delayed", native)
    compiled = torch.compile(Checkpointed(model, False) if checkpointed else model, fullgraph=True)
    for actual, expected in zip(run(compiled), run(mlp("fp8_delayed", native)), strict=True):
        assert torch.equal(actual, expected)


@pytest.mark.cuda
@each_recipe
def test_a_captured_step_equals_eager_ones(recipe):
    recipe = nearest(recipe)
    eager, captured, x = mlp(recipe, "cuda"), mlp(recipe, "cuda"), randn(32, 64, device="cuda")

    def gradients(model):
        y = model(x)
        return y.detach(), *torch.autograd.grad(y, list(model.parameters()), y.detach())

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        gradients(eager), gradients(captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = gradients(captured)
    for size in (1, 4, 2):
        x.copy_(size * torch.randn(32, 64))
        graph.replay()
        assert_all_equal(results, gradients(eager))


@pytest.mark.cuda
def test_each_replay_rounds_anew():
    layer, x = mlp("nvfp4", "cuda")[0], randn(32, 64, device="cuda")
    step(layer, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
        (dw,) = torch.autograd.grad(y, layer.weight, y.detach())
    first, second = (graph.replay() or dw.clone() for _ in range(2))
    assert 0 < (first - second).norm() < 0.4 * first.norm()


@pytest.mark.parametrize(("recipe", "share"), [(r, 0.3 if "4" in r else 0.55) for r in RECIPES])
def test_saved_activations_are_quantized(recipe, share):
    layer, x, saved = mlp(recipe, widths=(256, 128, 1))[0], randn(512, 256, device="cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes) or t, lambda t: t
    ):
        layer(x)
    assert x.nbytes / 4 <= sum(saved) <= share * x.nbytes


@each_recipe
def test_the_state_is_a_plain_linears(recipe):
    ours, plain, x = Linear(32, 16, recipe=recipe), torch.nn.Linear(32, 16), torch.randn(4, 32)
    ours.load_state_dict(plain.state_dict())
    step(ours, x)
    plain.load_state_dict(ours.state_dict())
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        assert torch.equal(other(x), ours(x))
    assert f"recipe={recipe}" in repr(ours)


def test_built_on_meta(native):
    layer = Linear(32, 16, recipe="fp8_delayed", device="meta")
    assert layer(torch.empty(4, 32, device="meta")).shape == (4, 16)
    layer.to_empty(device=native).reset_parameters()
    x, dy = (randn(4, n, device=native, dtype=torch.float32) for n in (32, 16))
    with torch.inference_mode():
        layer(x)
    check_step(layer, x, dy)


def test_a_varied_recipe(native):
    recipe = bs.nn.get_recipe("mxfp8").replace(weight="mxfp4:even", gradient="fp8_e5m2")
    assert recipe.weight == bs.get_format("mxfp4:even")
    layer = Linear(64, 32, recipe=recipe, device=native, dtype=torch.float16)
    check_step(layer, *(randn(16, n, device=native, dtype=torch.float16) for n in (64, 32)))


def test_errors():
    mxfp8, delayed = map(bs.nn.get_recipe, ("mxfp8", "fp8_delayed"))
    for call, message in (
        (lambda: Linear(4, 4, recipe="fp4"), "the recipes are mxfp8, nvfp4"),
        (lambda: mxfp8.replace(history=16), "does not apply to mxfp8"),
        (lambda: mxfp8.replace(margin=1), "need history="),
        (lambda: delayed.replace(hadamard=True), "cannot go with hadamard"),
        (lambda: delayed.replace(algorithm="mean"), "algorithm must be"),
        (lambda: mxfp8.replace(gradient="nvfp4_4over6", stochastic=True), "does not apply"),
        (lambda: Linear(4, 4)(torch.ones(2, 8)), "must have 4 features"),
        (lambda: Linear(4, 4)(torch.ones(2, 4).long()), "dtype must be"),
        (lambda: Linear(4, 4)(torch.ones(2, 4, device="meta")), "must be on device cpu"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_autocast_leaves_the_gradient_of_an_fp32_bias_unrounded(native):
    layer, dy = bs.nn.Linear(32, 32, device=native), torch.randn(70, 32, device=native).bfloat16()
    with torch.autocast(native, torch.bfloat16):
        layer(torch.randn(70, 32, device=native)).backward(dy)
    torch.testing.assert_close(layer.bias.grad, dy.float().sum(0))
