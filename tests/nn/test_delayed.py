"""Delayed scaling: with no history, in evaluation, under checkpointing, and across a resume."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import blockscale as bs
from blockscale.jobs.casts import Function, Inputs, present
from blockscale.nn import Linear
from blockscale.ops.casts import fused
from blockscale.ops.casts.delayed import choose_scale, plan_choice
from blockscale.reference.scaling import encoding_scale
from tests.support.nn import assert_all_equal, gated, mlp, step

each_model = pytest.mark.parametrize("make", [mlp, gated])


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def fresh_compiler(request):
    if request.node.get_closest_marker("slow"):
        torch.compiler.reset()


def batch(device, size=1.0):
    return (size * torch.randn(24, 64)).to(device, torch.bfloat16)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        ("identity", "x"),
        ("rms_norm", "x"),
        pytest.param("rms_norm", "x weight", marks=pytest.mark.interpreted),
        ("silu", "x up"),
        ("gelu_tanh", "x up grad"),
        ("gelu_tanh", "x"),
        ("gelu_tanh", "x grad"),
    ],
)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 1100), torch.bfloat16), ((3, 64), torch.float32), ((0, 8), torch.float16)],
)
def test_the_scale_without_a_history_is_that_of_the_values(device, function, names, shape, dtype):
    format, function = bs.get_format("fp8"), Function(function, 1e-5)
    inputs = {
        name: torch.randn(shape[name == "weight" :]).to(device, dtype) for name in names.split()
    }
    inputs = Inputs(**inputs)
    values = inputs.x
    if function.name != "identity":
        values = fused.cast(function._replace(values=True), inputs)[1].values
    choose = plan_choice(function, inputs, format, values.device)
    scale, seen = choose(present(inputs), torch.zeros((), device=device))
    torch.testing.assert_close(seen, bs.amax(values), rtol=1e-6, atol=0)  # a norm's order of sums
    assert scale.item() == encoding_scale(seen.cpu(), format, dtype).item()
    scale, seen = choose(present(inputs), torch.full((), 3.0, device=device))
    assert (scale.item(), seen.item()) == (3, 0)


def test_the_search_reads_any_strides_and_passes_over_infinities(shape_device):
    rows = 4200 if shape_device == "cuda" else 20  # more bands than programs
    x = torch.randn(rows, 40).to(shape_device, torch.bfloat16)
    x[0, 0], x[2, 2], x[-2, -2] = torch.inf, torch.nan, -50
    empty, format = torch.zeros((), device=shape_device), bs.get_format("fp8_e5m2")
    for view in (x, x.T, x[::2, ::2], x[1:, 1:]):
        scale, seen = choose_scale(view, format, empty)
        assert (seen.item(), scale.item()) == (50, (torch.tensor(57344.0) / 50).item())


@each_model
@pytest.mark.parametrize("size", [1e-7, 1, 1e6])
def test_a_first_step_equals_current_scaling(native, make, size):
    x = batch(native, size)
    current = make("fp8", native)
    dy = torch.randn_like(current(x)) * 1e-9
    assert_all_equal(step(make("fp8_delayed", native), x, dy), step(current, x, dy))


def test_each_operand_waits_for_a_history_of_its_own(native):
    delayed, current = (mlp(recipe, native)[0] for recipe in ("fp8_delayed", "fp8"))
    x, dy = batch(native), 1e-9 * torch.randn(24, 96).to(native, torch.bfloat16)
    step(delayed, x, torch.zeros_like(dy))
    assert_all_equal(step(delayed, x, dy), step(current, x, dy))


@each_model
def test_evaluation_takes_the_current_maximum_and_leaves_no_trace(native, make):
    model, x = make("fp8_delayed", native), batch(native)
    step(model, x)
    state = bs.nn.scaling_state_dict(model)
    x[0, 3] = 6000
    expected = step(make("fp8", native), x)
    with bs.nn.cached_weights(model):
        assert_all_equal(step(model.eval(), x), expected)
    assert_all_equal(bs.nn.scaling_state_dict(model).values(), state.values())
    assert not torch.equal(model.train()(x), expected[0])


@each_model
@pytest.mark.parametrize("why", ["frozen", "no_grad", "no_grad and a checkpoint", slow("compiled")])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_forward_without_a_backward_takes_the_current_maximum(native, make, why):
    model, x = make("fp8_delayed", native), batch(native, 100)
    step(model, batch(native))
    model.requires_grad_(why != "frozen")
    run = {"compiled": compiled, "no_grad and a checkpoint": checkpointed(True)}.get(why, plain)
    with torch.set_grad_enabled(why == "frozen"):
        assert torch.equal(run(model, x), make("fp8", native)(x))


@pytest.mark.parametrize("how", ["copied", "assigned", "reset"])
def test_new_weights_empty_the_history(native, how):
    layer, current = (mlp(recipe, native)[0] for recipe in ("fp8_delayed", "fp8"))
    with torch.no_grad():
        layer.weight /= 1000
    step(layer, batch(native, 1e-3))
    if how == "reset":
        layer.reset_parameters()
        current.load_state_dict(layer.state_dict())
    else:
        layer.load_state_dict(copy.deepcopy(current.state_dict()), assign=how == "assigned")
    x = batch(native)
    assert_all_equal(step(layer, x), step(current, x))


def plain(model, x):
    return model(x)


def checkpointed(reentrant, inner=plain):
    return lambda model, x: checkpoint(inner, model, x, use_reentrant=reentrant)


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x)


def compiled(model, x):
    return torch.compile(model, fullgraph=True, backend="aot_eager")(x)


@each_model
@pytest.mark.parametrize(
    "run",
    [
        checkpointed(False),
        checkpointed(True),
        *(checkpointed(a, checkpointed(b)) for a in (False, True) for b in (False, True)),
        checkpointed(False, offloaded),
        slow(checkpointed(False, compiled)),
        slow(checkpointed(True, compiled)),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_recomputation_takes_its_first_runs_scales(native, make, run):
    """In a pipeline's order, where backward passes change the scales between the two runs."""

    def gradients(run):
        model, flight, results = make("fp8_delayed", native), [], []
        for x in [*batches, None, None]:
            if x is not None:
                x = x.clone().requires_grad_()
                flight.append((x, run(model, x)))
            if x is None or len(flight) == 3:
                x, y = flight.pop(0)
                y.backward(y.detach())
                results += [y.detach(), x.grad]
        return results + [p.grad for p in model.parameters() if p.dim() == 2]

    batches = [batch(native, size) for size in (1, 3, 0.5, 9, 2)]
    is_compiled = run.__closure__[0].cell_contents is compiled
    assert_all_equal(gradients(run), gradients(compiled if is_compiled else plain))


@each_model
def test_a_resume_is_exact(native, make, tmp_path):
    model, resumed = make("fp8_delayed", native), make("fp8_delayed", native)
    for size in (5, 1):
        step(model, batch(native, size))
    torch.save(bs.nn.scaling_state_dict(torch.compile(model)), tmp_path / "scaling.pt")
    resumed.load_state_dict(model.state_dict())
    bs.nn.load_scaling_state_dict(resumed, torch.load(tmp_path / "scaling.pt", "cpu"))
    for size in (2, 0.1):
        x = batch(native, size)
        assert_all_equal(step(resumed, x), step(model, x))


def test_a_scaling_state_that_does_not_fit_changes_nothing():
    model, source = mlp("fp8_delayed"), mlp("fp8_delayed")
    step(source, batch("cpu"))
    state = bs.nn.scaling_state_dict(source)
    assert list(state) == ["0.amax_history", "0.scales", "2.amax_history", "2.scales"]
    for bad, message in (
        (state | {"5.scales": torch.ones(3)}, "no layer with delayed scaling for '5.scales'"),
        (dict(list(state.items())[:3]), "no tensor '2.scales'"),
        (state | {"2.amax_history": torch.ones(3, 16)}, r"of shape \(3, 1024\) for this recipe"),
        (state | {"2.scales": state["2.scales"].bfloat16()}, "must be torch.float32"),
    ):
        with pytest.raises(ValueError, match=message):
            bs.nn.load_scaling_state_dict(model, bad)
        assert not any(tensor.any() for tensor in bs.nn.scaling_state_dict(model).values())


@pytest.mark.cuda
def test_a_replay_follows_the_history():
    captured, eager = (Linear(64, 32, recipe="fp8_delayed", device="cuda") for _ in range(2))
    x, dy = torch.randn(24, 64, device="cuda"), torch.randn(24, 32, device="cuda")

    def gradients(layer):
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, layer.weight, dy)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        gradients(captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = gradients(captured)
    for size in (1e4, 1e-6):
        weights = torch.nn.Linear(64, 32).state_dict()
        captured.load_state_dict(weights), eager.load_state_dict(weights)
        for _ in range(2):
            x.normal_(std=size), dy.normal_(std=size)
            graph.replay()
            assert_all_equal(results, gradients(eager))
