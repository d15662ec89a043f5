"""`GatedMLP` against the same layer made of its own submodules and torch's operations."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import blockscale as bs
from blockscale.nn import GatedMLP
from blockscale.ops.gemm import kernels
from blockscale.ops.planning import plans
from tests.support.nn import (
    DISTINCT_RECIPES,
    assert_all_equal,
    each_recipe,
    gated,
    nearest,
    randn,
    recorded_jobs,
    step,
)

pytestmark = [
    pytest.mark.filterwarnings("error:a submodule of this GatedMLP"),
    pytest.mark.filterwarnings("ignore:the recipe .* is emulated"),
]
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


class Unfused(torch.nn.Module):
    """The norm and the activation are each rounded once, as the fused ones are."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        norm = self.layer.norm
        weight = None if norm.weight is None else norm.weight.float()
        hidden = self.layer.gate_up(F.rms_norm(x.float(), x.shape[-1:], weight, norm.eps).to(x))
        gate, up = hidden.float().chunk(2, -1)
        return self.layer.down((ACTIVATIONS[self.layer.activation](gate) * up).to(hidden))


def assert_near(actual, expected, tolerance=0.01):
    """A last bit of a function flips a few codes. Quantization itself errs by 0.04 or more."""
    for a, b in zip(actual, expected, strict=True):
        assert (a is None) == (b is None)
        if b is not None:
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            assert (a.float() - b.float()).norm() <= tolerance * b.float().norm()


def check(layer, x, dy=None, tolerance=0.01):
    unfused = Unfused(copy.deepcopy(layer))
    dy = randn(*x.shape, device=x.device, dtype=x.dtype) if dy is None else dy
    results = step(layer, x, dy)
    assert_near(results, step(unfused, x, dy), tolerance)
    return results


@each_recipe
@pytest.mark.parametrize("rows", [0, 1, 17, 256])
def test_it_equals_its_submodules(native, recipe, rows):
    layer = gated(recipe, native, sizes=(72, 136))
    for _ in range(2):  # the second has delayed scales
        check(layer, randn(rows, 72, device=native))


@pytest.mark.not_on("numba")  # the test above
@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_block", "fp8_delayed", "fp8_row"])
def test_on_every_backend(shape_device, recipe):
    check(gated(recipe, shape_device), randn(40, 64, device=shape_device))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_options(native, activation, dtype):
    layer = gated("mxfp8", native, dtype, bias=False, activation=activation, eps=0.5)
    check(layer, randn(2, 9, 64, device=native, dtype=dtype), tolerance=0.004)
    assert list(layer.state_dict()) == ["norm.weight", "gate_up.weight", "down.weight"]


def test_a_norm_without_weight_or_eps(native):
    layer = gated("mxfp8", native)
    layer.norm = torch.nn.RMSNorm(64, elementwise_affine=False)
    check(layer, 1e-3 * randn(16, 64, device=native))


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast(native, recipe, dtype):
    layer, x = gated(recipe, native, torch.float32), randn(32, 64, device=native, dtype=dtype)
    with torch.autocast(native, torch.bfloat16):
        results = check(layer, x, randn(32, 64, device=native))
    assert [t.dtype for t in results] == [torch.bfloat16, dtype] + [torch.float32] * 5


@each_recipe
def test_any_strides(native, recipe):
    x, one = randn(2, 64, 5, device=native).mT, torch.ones((), device=native).bfloat16()
    check(gated(recipe, native), x, one.expand(2, 5, 64))
    check(gated(recipe, native), x[0], one.expand(5, 64))
    check(gated(recipe, native), x[0, 0])


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_alone(native, recipe, wanted):
    x, dy = randn(2, 17, 64, device=native)
    expected, layer = step(gated(nearest(recipe), native), x, dy), gated(nearest(recipe), native)
    tensors = [t.requires_grad_(i == wanted) for i, t in enumerate((x, *layer.parameters()))]
    layer(x).backward(dy)
    assert_near([tensors[wanted].grad], [expected[1 + wanted]])


@each_recipe
def test_without_gradients(native, recipe):
    layer, x = gated(recipe, native), randn(17, 64, device=native)
    expected = layer(x).detach()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_near([layer(x)], [expected])


@each_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(native, recipe, reentrant):
    plain, wrapped = gated(recipe, native), gated(recipe, native)
    outer = torch.nn.ModuleList([wrapped])
    outer.forward = lambda x: checkpoint(wrapped, x, use_reentrant=reentrant)
    for x, dy in randn(2, 2, 17, 64, device=native):
        assert_all_equal(step(outer, x, dy)[1:], step(plain, x, dy)[1:])


def test_a_retained_graph_serves_twice(native):
    layer, x = gated("fp8", native), randn(16, 64, device=native).requires_grad_()
    y, leaves = layer(x), [x, *layer.parameters()]
    first = torch.autograd.grad(y, leaves, y.detach(), retain_graph=True)
    assert_all_equal(torch.autograd.grad(y, leaves, y.detach()), first)
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward(y.detach())


@each_recipe
def test_what_is_saved_and_when_it_is_freed(recipe, monkeypatch):
    def pack(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            saved.append((tensor.nbytes, weakref.ref(tensor.untyped_storage())))
        return tensor.detach()

    def plan_matmul(*arguments, original=kernels.plan_matmul):
        def multiply(*operands):
            alive.append(sum(size for size, storage in saved if storage() is not None))
            return original(*arguments)(*operands)

        return multiply

    layer, x = gated(recipe, sizes=(128, 512)), randn(1024, 128).requires_grad_()
    saved, alive, activation = [], [], 1024 * 512 * 2
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = layer(x)
    plans.cache.clear()
    monkeypatch.setattr(kernels, "plan_matmul", plan_matmul)
    y.backward(y.detach())
    plans.cache.clear()
    # The gate and up, and no copy of the activation but the quantized one.
    assert 2 * activation < alive[0] < 3.15 * activation
    assert alive[2] < 0.4 * activation


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_block", "fp8_delayed", "fp8", "fp8_row"])
def test_the_8_bit_recipes_fuse_each_function_with_its_cast(recipe, monkeypatch):
    layer, x = gated(recipe, bias=False), randn(16, 64)
    expected = step(gated(recipe, bias=False), x)
    with bs.nn.cached_weights(layer):
        jobs = recorded_jobs(monkeypatch)
        assert_all_equal(step(layer, x), expected)
    functions = [job.function.name if hasattr(job, "function") else None for job in jobs]
    assert functions == ["rms_norm", "silu", None, "silu"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
def test_compiled(native, recipe):
    torch.compiler.reset()
    # Inductor takes long, and what differs between recipes is in the registered ops.
    backend = "inductor" if recipe == "fp8_delayed" else "aot_eager"
    eager, layer = gated(nearest(recipe), native), gated(nearest(recipe), native)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for rows in (32, 33, 35):
        x, dy = randn(2, rows, 64, device=native)
        assert_near(step(compiled, x, dy), step(eager, x, dy))
    with torch.no_grad():
        assert_near([compiled(x)], [eager(x)])


@pytest.mark.cuda
@each_recipe
def test_a_captured_step_equals_eager_ones(recipe):
    eager, captured = (gated(nearest(recipe), "cuda") for _ in range(2))
    x = randn(32, 64, device="cuda")

    def gradients(model):
        y = model(x)
        return y.detach(), *torch.autograd.grad(y, list(model.parameters()), y.detach())

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        gradients(eager), gradients(captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = gradients(captured)
    for _ in range(3):
        x.copy_(torch.randn(32, 64))
        graph.replay()
        assert_all_equal(results, gradients(eager))


def test_recipes_can_be_set():
    layer, x = gated("mxfp8"), randn(17, 64)
    layer.recipe = "fp8_delayed"
    assert_all_equal(step(layer, x), step(gated("fp8_delayed"), x))
    assert bs.nn.convert(layer, "fp8_row").recipe == bs.nn.get_recipe("fp8_row")
    assert_all_equal(step(layer, x), step(gated("fp8_row"), x))
    check(bs.nn.convert(layer, "nvfp4", skip="gate_up"), x)


def test_built_on_meta():
    layer, x = gated("fp8_delayed", "meta"), randn(4, 64)
    assert layer(x.to("meta")).shape == (4, 64)
    layer.to_empty(device="cpu").load_state_dict(gated("mxfp8").state_dict())
    assert_all_equal(step(layer, x), step(gated("fp8_delayed"), x))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("change", "activation"),
    [("hook", "silu"), ("global hook", "gelu"), ("forward", "gelu_tanh"), ("module", "silu")],
)
@pytest.mark.filterwarnings("ignore:.* when there are global hooks")
def test_nothing_done_to_a_submodule_is_passed_over(change, activation, compiled, request):
    def double(module, _, output):
        return 2 * output if module is down else None

    layer, x = gated("mxfp8", dtype=torch.float32, activation=activation), torch.randn(8, 64)
    expected, down = 2 * layer(x), layer.down
    if change == "hook":
        down.register_forward_hook(double)
    elif change == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(double).remove)
    elif change == "forward":
        down.forward = lambda x: 2 * bs.nn.Linear.forward(down, x)
    else:
        layer.down = torch.nn.Sequential(down)
        down.register_forward_hook(double)
    if compiled:
        torch.compiler.reset()
        y = torch.compile(layer, fullgraph=True, backend="eager")(x)
    else:
        with pytest.warns(UserWarning, match="fuses no cast"):
            y = layer(x)
    assert_near([y], [expected], 1e-4)


def test_errors():
    misfit, replaced = gated("mxfp8"), gated("mxfp8")
    misfit.down, replaced.down = bs.nn.Linear(64, 64), torch.nn.Identity()
    for call, message in (
        (lambda: GatedMLP(4, 4, activation="relu"), "activation must be"),
        (lambda: GatedMLP(4, 4, eps=0), "eps must be"),
        (lambda: GatedMLP(4, 4, recipe="fp4"), "the recipes are"),
        (lambda: GatedMLP(4, 4)(torch.ones(2, 8)), "must have 4 features"),
        (lambda: misfit(randn(2, 64)), r"must have shape \(128, 64\)"),
        (lambda: setattr(replaced, "recipe", "fp8"), "was replaced"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
