"""Several Linears in one step, against one Linear that has all their rows."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import blockscale as bs
from blockscale.jobs.casts import Function, Inputs, present
from blockscale.nn import Linear
from blockscale.nn.projections import can_fuse, can_stack, feed_forward, project
from blockscale.nn.step.casts import Results, plan_cast, plan_values
from blockscale.nn.step.description import Operand
from blockscale.nn.step.matrices import halves
from blockscale.ops.blocks.split import plan_split
from tests.support.nn import (
    DISTINCT_RECIPES,
    assert_all_equal,
    each_recipe,
    gated,
    mlp,
    nearest,
    randn,
    step,
)

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")


class Projected(torch.nn.ModuleList):
    def forward(self, x):
        return torch.cat(project(x, list(self)), -1)


def split(whole, widths):
    """Layers that hold the rows of `whole`."""
    options = {"device": whole.weight.device, "dtype": whole.weight.dtype, "recipe": whole.recipe}
    layers = Projected(Linear(whole.in_features, n, **options) for n in widths)
    parts = zip(layers, whole.weight.split(widths), whole.bias.split(widths), strict=True)
    for layer, weight, bias in parts:
        layer.load_state_dict({"weight": weight, "bias": bias})
    return layers


def as_of_one_layer(results):
    y, dx, *gradients = results
    return y, dx, torch.cat(gradients[::2]), torch.cat(gradients[1::2])


def check_stack(recipe, device, widths, steps=2):
    whole = mlp(recipe, device, (64, sum(widths), 1))[0]
    whole.weight.data[-1] *= 50  # the maximum lies in the last
    layers = split(whole, widths)
    for x in randn(steps, 2, 16, 64, device=device):
        assert_all_equal(as_of_one_layer(step(layers, x)), step(whole, x))


@each_recipe
@pytest.mark.parametrize("widths", [(256, 128, 128), (40, 8, 24), (128,) * 4])
def test_a_stack_has_the_bytes_of_one_layer(native, recipe, widths):
    check_stack(recipe, native, widths)


@pytest.mark.not_on("numba", "reference")  # which join the weights, as in the test above
@pytest.mark.parametrize(
    ("recipe", "widths"),
    [("fp8", (128, 128, 128)), ("fp8_delayed", (128, 128, 128)), ("fp8_row", (128, 128))],
)
def test_triton_reads_a_stack_in_place(shape_device, recipe, widths, monkeypatch):
    monkeypatch.setattr("blockscale.nn.step.casts.joined", None)
    check_stack(recipe, shape_device, widths, steps=1)


@pytest.mark.parametrize("name", ["fp8", "fp8_row"])
@pytest.mark.parametrize("function", ["rms_norm", "silu", "gradient", "identity"])
@pytest.mark.parametrize("directions", [(True, False), (True, True), (False, True)])
def test_a_fused_cast_finds_its_own_maxima(shape_device, name, function, directions):
    hidden, grad = (randn(40, n, device=shape_device) for n in (512, 256))
    hidden[:, 300] *= 30
    function, inputs = {
        "rms_norm": (Function("rms_norm", 1e-5, statistics=True), Inputs(hidden, weight=hidden[0])),
        "silu": (Function("silu"), halves(hidden)),
        "gradient": (Function("silu", sums=True), halves(hidden, grad)),
        "identity": (Function(sums=True), Inputs(hidden)),
    }[function]
    values, output = plan_values(function, inputs, hidden.device)(present(inputs))
    both = bs.quantize_both(values, name, transposed=True)
    expected = [q._buffers if wanted else () for q, wanted in zip(both, directions, strict=True)]
    operand = Operand(bs.get_format(name), None, False, False, False)
    cast = plan_cast(function, inputs, operand, Results(*expected), hidden.device)
    casts = cast(present(inputs), None, None)
    assert_all_equal([*casts.rowwise, *casts.transposed], [*expected[0], *expected[1]])
    torch.testing.assert_close(casts.output, output)


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [
        pytest.param((272, 16, 528), torch.bfloat16, marks=pytest.mark.interpreted),
        ((5, 257), torch.float32),
        ((8, 0, 8, 8), torch.float16),
    ],
)
def test_a_split_equals_torchs(device, widths, dtype):
    whole = randn(3, 7, sum(widths), device=device, dtype=dtype)
    split = plan_split(whole.shape, widths, dtype, whole.device)
    assert_all_equal(split(whole), whole.split(widths, -1))


@pytest.mark.cuda
def test_each_maximum_starts_from_zero():
    """Over more casts than one batch of zeros serves, and on two streams."""
    layer, x = mlp("fp8", "cuda")[0].requires_grad_(False), randn(16, 64, device="cuda")
    expected = layer(x)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(150):
                layer(1000 * x)
                assert torch.equal(layer(x), expected)


@pytest.mark.cuda
def test_under_the_compilers_cuda_graphs():
    torch.compiler.reset()
    eager, layers = (split(mlp("fp8", "cuda")[0], (32, 64)) for _ in range(2))
    compiled = torch.compile(layers, fullgraph=True, mode="reduce-overhead")
    for size in (100, 10, 1, 0.1):
        x, dy = size * randn(16, 64, device="cuda"), size * randn(16, 96, device="cuda")
        assert_all_equal(step(compiled, x, dy), step(eager, x, dy))


def test_the_results_are_dense_and_can_be_written(native):
    layers, x = split(mlp("fp8", native)[0], (32, 64)), randn(1, 1, 64, device=native)
    first, second = project(x, list(layers))
    assert first.untyped_storage().nbytes() == first.nbytes
    (first.relu_().sum() + second.sum()).backward()
    assert torch.equal(layers[0].bias.grad, (first[0, 0] > 0).to(first))


def test_a_frozen_layer_of_a_stack_gets_no_gradient(native):
    whole, x = mlp("fp8", native)[0], randn(16, 64, device=native)
    layers = split(whole, (32, 64))
    layers[0].requires_grad_(False)
    *_, frozen_dw, frozen_db, dw, _ = step(layers, x)
    assert frozen_dw is frozen_db is None
    assert torch.equal(dw, step(whole, x)[2][32:])


def test_no_history_of_a_stack_clips_another_layer(native):
    layers, x = split(mlp("fp8_delayed", native)[0], (32, 64)), randn(16, 64, device=native)
    layers[1].weight.data *= 100
    for layer in layers:
        step(layer, x)
    torch.testing.assert_close(project(x, list(layers))[1], layers[1](x))


def test_a_layer_that_runs_twice_records_both_maxima(native):
    layer, x = mlp("fp8_delayed", native)[0], randn(16, 64, device=native)
    (layer(x).sum() + layer(2 * x).sum()).backward()
    history, largest = bs.nn.scaling_state_dict(layer)["amax_history"][0], x.abs().max().item()
    assert sorted(history[history > 0].tolist()) == [largest, 2 * largest]


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
def test_a_separate_gate_and_up_equal_joint_ones(native, recipe):
    layer, x = gated(recipe, native, sizes=(64, 128)), randn(17, 64, device=native)
    results = []
    for gate_up in (split(layer.gate_up, (128, 128)), torch.nn.ModuleList([layer.gate_up])):
        model = torch.nn.ModuleList([gate_up, gated(recipe, native, sizes=(64, 128)).down])
        model.forward = lambda x, m=model: feed_forward(x, list(m[0]), m[1], "gelu")
        *of_gate_up, down_dw, _ = step(model, x)
        results.append([*as_of_one_layer(of_gate_up), down_dw])
    assert_all_equal(*results)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_block", "fp8_row"])
def test_offloading_may_change_the_strides_of_what_is_saved(native, recipe):
    layer, x = gated(recipe, native, sizes=(256, 256)), randn(256, 256, device=native).T
    expected = step(layer, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_all_equal(step(layer, x), expected)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed"])
def test_no_plan_keeps_a_parameter_or_an_input_alive(native, recipe):
    layer, x = gated(recipe, native, sizes=(48, 80)), randn(7, 48, device=native)
    step(layer, x)
    storages = [weakref.ref(t.untyped_storage()) for t in (x, *layer.parameters())]
    del layer, x
    gc.collect()
    assert not any(storage() for storage in storages)


def test_a_weight_that_is_written_before_backward_is_refused():
    layer = mlp("fp8")[0]
    y = layer(randn(4, 64).requires_grad_())
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8", "fp8_row"])
def test_a_traced_step_is_one_functional_op_each_way(native, recipe):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.namespace == "blockscale":
                ops.append(op)
            return op(*arguments, **options or {})

    layer, x, ops = gated(recipe, native), randn(16, 64, device=native), []
    with Recording():
        results = step(layer, x)
    assert [op.name() for op in ops] == ["blockscale::step", "blockscale::step_backward"]
    assert not any(op._schema.is_mutable for op in ops)
    assert_all_equal(results, step(layer, x))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", DISTINCT_RECIPES)
def test_compiled(native, recipe):
    torch.compiler.reset()
    eager, layers = (split(mlp(nearest(recipe), native)[0], (32, 64)) for _ in range(2))
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    for rows in (16, 17, 19):
        x = randn(2, rows, 64, device=native)
        assert_all_equal(step(compiled, x), step(eager, x))


@pytest.mark.parametrize(
    ("change", "fuses"),
    [
        (lambda layer: layer.register_forward_hook(print), False),
        (lambda layer: setattr(layer, "forward", print), False),
        (lambda layer: torch.nn.utils.parametrizations.weight_norm(layer), False),
        (lambda layer: setattr(layer, "recipe", "fp8_row"), True),
        (lambda layer: setattr(layer, "bias", None), True),
        (lambda layer: layer.float(), True),
        (lambda layer: layer.eval(), True),
    ],
)
def test_which_layers_can_share_a_step(change, fuses):
    layers = list(split(mlp("fp8")[0], (32, 64)))
    assert can_stack(layers)
    change(layers[1])
    assert (can_fuse(layers), can_stack(layers)) == (fuses, False)
