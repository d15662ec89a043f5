"""Recipes that leave operands unquantized, against torch's layers on decoded values."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import blockscale as bs
from blockscale.ops.planning import backends
from blockscale.testing import reference_quantize
from tests.support import blocks, expert_lists, experts
from tests.support.nn import (
    RECIPES,
    assert_all_equal,
    assert_product,
    gated,
    mlp,
    nearest,
    randn,
    recorded_jobs,
    relative_error,
    step,
    values,
    weight_only,
)

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
OPERANDS = "input", "weight", "gradient"
LEFT = [names for count in (1, 2) for names in itertools.combinations(OPERANDS, count)]
each_choice = pytest.mark.parametrize("left", LEFT, ids="+".join)
CURRENT = [name for name in RECIPES if name != "fp8_delayed"]


def without(recipe, left):
    return nearest(recipe).replace(**dict.fromkeys(left))


def rounds_groups(device):
    """Triton's grouped products take their operands in bf16."""
    return backends.choose(torch.empty(0, device=device).device).arch is not None


def assert_products(recipe, results, x, weight, dy, bias=None, rounded=None):
    """Y, dX and dW by the specification. A GEMM with an unquantized operand has `rounded` ones."""
    x, weight, dy = (t.detach().cpu() for t in (x, weight, dy))

    def cast(t, format, **options):
        return t.double() if format is None else values(reference_quantize(t, format, **options))

    def decoded(t, format):
        return cast(t, format).to(rounded or x.dtype).double()

    of_x, of_w, of_dy = recipe.formats
    first = decoded(x, of_x), decoded(weight, of_w)
    second = decoded(dy, of_dy), decoded(weight, of_w).T
    third = decoded(dy, of_dy).T, decoded(x, of_x).T
    if of_x and of_w:
        first = cast(x, of_x), cast(weight, of_w)
    if of_dy and of_w:
        second = cast(dy, of_dy), cast(weight.T, of_w)
    if of_dy and of_x:
        pairs = (dy, of_dy), (x, of_x)
        padding = 0, -len(x) % 16 * recipe.hadamard
        third = [cast(F.pad(t.T, padding), f, hadamard=recipe.hadamard) for t, f in pairs]
    for actual, operands in zip(results, ((*first, bias), second, third), strict=True):
        # torch may add the parts of a bf16 GEMM in bf16.
        is_loose = actual.dtype != torch.float32 or actual.is_cuda
        assert_product(actual, *operands, summing=2**-9 if is_loose else None)


@each_choice
@pytest.mark.parametrize("name", CURRENT)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_three_products_of_a_linear(native, name, left, dtype):
    recipe = without(name, left)
    layer = bs.nn.Linear(160, 48, device=native, dtype=dtype, recipe=recipe)
    x, dy = (randn(37, width, device=native, dtype=dtype) for width in (160, 48))
    y, dx, dw, db = step(layer, x, dy)
    assert_products(recipe, (y, dx, dw), x, layer.weight, dy, layer.bias)
    torch.testing.assert_close(db, dy.float().sum(0).to(dtype))


@each_choice
@pytest.mark.parametrize("name", ["nvfp4", "fp8_row", "fp8_block"])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.not_on("sm89", "sm80")
def test_the_three_products_of_each_group(device, name, left, is_transposed):
    recipe, sizes = without(name, left), [21, 0, 16]
    layer = bs.nn.GroupedLinear(3, 72, 40, True, device, torch.float32, recipe)
    if is_transposed:
        layer.weight.data = layer.weight.data.mT.contiguous().mT
    x, dy = (randn(40, width, device=device, dtype=torch.float32) for width in (72, 40))
    y = layer(x.requires_grad_(), torch.tensor(sizes, device=device))
    dx, dw = torch.autograd.grad(y, (x, layer.weight), dy)
    rounded = torch.bfloat16 if rounds_groups(device) else None
    for group, rows in (0, slice(21)), (2, slice(21, 37)):
        operands = x[rows], layer.weight[group], dy[rows], layer.bias[group]
        assert_products(recipe, (y[rows], dx[rows], dw[group]), *operands, rounded)
    assert not (y[37:].any() or dx[37:].any() or dw[1].any())


def rounded_copy(model, plain, format):
    """`plain`, with the weights that `model` multiplies by. No scale of `format` spans rows."""
    for name, parameter in plain.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if hasattr(module, "recipe") and not name.endswith("bias") and parameter.dim() > 1:
            held = getattr(module, "held", lambda weight: weight)
            parameter.data = held(bs.fake_quantize(held(parameter.data).contiguous(), format))
    return plain


MODELS = {
    "block": (blocks.Block, blocks.WIDTH),
    "listed": (expert_lists.Masked, 144),
    **{
        form: (lambda form=form: experts.mixture(None, form), 144)
        for form in ("gated", "transposed", "biases")
    },
}


def built(kind, device="cpu"):
    make, width = MODELS[kind]
    shape = (2, 9, width) if kind == "block" else (18, width)
    return make().to(device, torch.float32), randn(*shape, device=device, dtype=torch.float32)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.not_on("reference", "sm89", "sm80")
def test_weight_only_gradients_are_those_of_the_rounded_model(device, kind, fuse):
    """`mxfp4` has other blocks in its transpose, so the input's gradient tells the two apart."""
    plain, x = built(kind, device)
    allowed = 2e-2 if rounds_groups(device) and kind != "block" else 1e-4
    model = bs.nn.convert(copy.deepcopy(plain), weight_only("mxfp4"), fuse=fuse)
    assert "Not fused" not in bs.nn.summary(model) or not fuse or kind == "biases"
    expected = step(rounded_copy(model, plain, "mxfp4"), x)
    for actual, exact in zip(step(model, x), expected, strict=True):
        if exact is not None and exact.norm() > 1e-4:
            assert relative_error(actual, exact) < allowed


@each_choice
@pytest.mark.parametrize("kind", MODELS)
def test_fused_steps_are_as_close_as_layers(native, kind, left):
    plain, x = built(kind, native)
    for name, parameter in plain.named_parameters():
        # Only in a fused step has the first a quantized gradient, and the idle second any.
        parameter.requires_grad_(not name.startswith(("router.", "experts.1.")))
    recipe = bs.nn.get_recipe("nvfp4").replace(**dict.fromkeys(left))
    blocks.assert_as_close(blocks.versions(plain, recipe), lambda model: model(x))


@each_choice
@pytest.mark.not_on("sm89", "sm80")
def test_a_gated_mlp_is_its_submodules(device, left):
    layer = gated(without("mxfp8", left), device, torch.float32)
    x = randn(19, 64, device=device, dtype=torch.float32)
    fused = step(layer, x)
    layer.down.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="calls them in turn"):
        called = step(layer, x)
    for actual, expected in zip(fused, called, strict=True):
        assert relative_error(actual, expected) < 0.01


@pytest.mark.parametrize("left", [("input", "gradient"), ("gradient",), ("weight",)], ids="+".join)
@pytest.mark.parametrize("kind", ["block", "gated", "biases", "listed"])
def test_compiled_cached_and_checkpointed(native, kind, left):
    model, x = built(kind, native)
    bs.nn.convert(model, without("nvfp4", left))
    expected = step(model, x)
    with bs.nn.cached_weights(model):
        assert_all_equal(step(model, x), expected)
    for reentrant in (False, True):
        wrapper = torch.nn.Sequential(model)
        wrapper.forward = lambda x, r=reentrant: checkpoint(model, x, use_reentrant=r)
        assert_all_equal(step(wrapper, x), expected)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    # A compiled block has its own norm and rotation, and a last bit may change a code.
    for actual, eager in zip(step(compiled, x), expected, strict=True):
        assert (actual - eager).norm() <= 0.05 * eager.norm() + 1e-5


@pytest.mark.slow
@each_choice
def test_inductor_with_dynamic_rows(native, left):
    model = mlp(without("nvfp4", left), native)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (32, 48):
        x = randn(rows, 64, device=native)
        assert_all_equal(step(compiled, x), step(model, x))
        with bs.nn.cached_weights(model):
            assert_all_equal(step(compiled, x), step(model, x))


def test_cached_weights_are_not_cast_again(monkeypatch):
    jobs = recorded_jobs(monkeypatch)
    model, x = mlp(weight_only("mxfp4"), widths=(96, 160, 32)), randn(5, 96)
    with bs.nn.cached_weights(model):
        assert len(jobs) == 2
        step(model, x)
    assert len(jobs) == 2


def test_autocast_casts_the_fp32_weight_itself(native):
    layer = bs.nn.Linear(64, 48, device=native, recipe=weight_only("nvfp4"))
    x = randn(9, 64, device=native, dtype=torch.float32)
    plain = torch.nn.Linear(64, 48, device=native)
    plain.weight.data, plain.bias.data = (
        bs.fake_quantize(layer.weight.data, "nvfp4_16x16"),
        layer.bias.data,
    )
    with torch.autocast(native, torch.bfloat16):
        actual, expected = step(layer, x), step(plain, x)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-3)


def test_an_input_may_be_written_after_forward_or_be_empty():
    layer, x = bs.nn.Linear(64, 48, recipe=weight_only("mxfp4")), torch.randn(9, 64)
    expected = step(layer, x, torch.ones(9, 48))[2].clone()
    layer.zero_grad()
    y = layer(x)
    x.zero_()
    y.sum().backward()
    assert torch.equal(layer.weight.grad, expected)
    y, _, dw, _ = step(layer, torch.empty(0, 64))
    assert y.shape == (0, 48) and not dw.any()


def test_what_a_recipe_shows_and_refuses():
    recipe = weight_only("nvfp4")
    model = bs.nn.convert(blocks.Block(), recipe)
    assert "the recipe nvfp4_16x16 weights only (7)" in bs.nn.summary(model)
    assert pickle.loads(pickle.dumps(recipe)) == recipe
    assert recipe.replace(input="nvfp4", gradient="nvfp4") == bs.nn.get_recipe("nvfp4")
    with pytest.raises(ValueError, match="must quantize the input, the weight or the gradient"):
        recipe.replace(weight=None)
    with pytest.raises(ValueError, match="needs all three operands quantized"):
        weight_only("fp8_delayed")
