"""te's modules against torch outside `autocast`, and against `blockscale.nn` within it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import blockscale as bs
from blockscale import te
from tests.support.te_modules import (
    RECIPES,
    ROWS,
    WIDTH,
    assert_equal,
    assert_near,
    inputs,
    linear_twin,
    module_step,
    options,
    step,
    under,
    varied,
)

CPU = options("cpu", torch.float32)


def gated(function):
    return lambda x: function(x[..., :WIDTH]) * x[..., WIDTH:]


UNGATED = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "srelu": lambda x: x.relu() ** 2,
    "silu": F.silu,
}
GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
ACTIVATIONS = UNGATED | {name: gated(UNGATED[gate]) for name, gate in GATES.items()}
ACTIVATIONS["glu"] = gated(torch.sigmoid)


def norm_in_torch(x, weight, bias, zero_centered=False):
    gain = weight.float() + zero_centered
    if bias is None:
        return F.rms_norm(x.float(), weight.shape, gain, 1e-5).to(x.dtype)
    return F.layer_norm(x.float(), weight.shape, gain, bias.float(), 1e-5).to(x.dtype)


def mlp_in_torch(mlp, x, activation):
    x = norm_in_torch(x, mlp.layer_norm_weight, mlp.layer_norm_bias, mlp.zero_centered_gamma)
    hidden = activation(F.linear(x, mlp.fc1_weight, mlp.fc1_bias))
    return F.linear(hidden, mlp.fc2_weight, mlp.fc2_bias)


@pytest.mark.parametrize("name", RECIPES)
def test_linear_gives_the_bits_of_the_same_layer_in_nn(native, name):
    layer = varied(te.Linear(WIDTH, WIDTH, **options(native)))
    twin = linear_twin(layer.weight, layer.bias, name)
    for seed in range(3):
        x = inputs(native, seed=seed) * (1 + seed)
        assert_equal(module_step(layer, x, name), module_step(twin, x))


@pytest.mark.parametrize("name", ["fp8_delayed", "mxfp8"])
def test_a_gated_mlp_gives_the_bits_of_the_fused_one_in_nn(native, name):
    kind = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
    mlp = varied(te.LayerNormMLP(WIDTH, WIDTH, **kind, **options(native)))
    twin = bs.nn.GatedMLP(WIDTH, WIDTH, device=native, dtype=torch.bfloat16, recipe=name)
    twin.load_state_dict(dict(zip(twin.state_dict(), mlp.parameters(), strict=True)))
    for seed in range(2):
        x = inputs(native, seed=seed)
        assert_equal(module_step(mlp, x, name), module_step(twin, x))


@pytest.mark.not_on("sm89", "sm80")
@pytest.mark.parametrize("name", ["fp8_delayed", "fp8", "mxfp8"])
def test_an_activation_without_a_gate_goes_into_the_cast(device, name):
    mlp = varied(te.LayerNormMLP(WIDTH, WIDTH, **options(device)))
    first = linear_twin(mlp.fc1_weight, mlp.fc1_bias, name)
    last = linear_twin(mlp.fc2_weight, mlp.fc2_bias, name)
    norm = [mlp.layer_norm_weight, mlp.layer_norm_bias]

    def in_steps(x):
        return last(UNGATED["gelu"](first(norm_in_torch(x, *norm))))

    for seed in range(2):
        x = inputs(device, seed=seed)
        expected = step(in_steps, x, [*norm, *first.parameters(), *last.parameters()])
        assert_near(module_step(mlp, x, name), expected, 0.05)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_each_activation_follows_torch(activation, normalization):
    kind = {"activation": activation, "normalization": normalization}
    mlp = varied(te.LayerNormMLP(WIDTH, WIDTH, zero_centered_gamma=True, **kind, **CPU))
    x = inputs("cpu", torch.float32, shape=(3, 7, WIDTH))
    expected = step(lambda x: mlp_in_torch(mlp, x, ACTIVATIONS[activation]), x, mlp.parameters())
    assert_near(module_step(mlp, x), expected, 1e-5)
    assert_near(module_step(mlp, x, "mxfp8"), expected, 0.2 if "re" in activation else 0.08)


def test_clamped_swiglu_takes_its_parameters():
    given = {"limit": 0.1, "alpha": 2.0}
    mlp = te.LayerNormMLP(WIDTH, WIDTH, activation="clamped_swiglu", activation_params=given, **CPU)

    def clamped(x):
        gate, up = x[:, :WIDTH].clamp(max=0.1), x[:, WIDTH:].clamp(-0.1, 0.1)
        return gate * (2 * gate).sigmoid() * (up + 1)

    x = inputs("cpu", torch.float32)
    assert_near([mlp(x)], [mlp_in_torch(mlp, x, clamped)], 1e-5)


def test_nvfp4_takes_any_number_of_rows():
    mlp = varied(te.LayerNormMLP(WIDTH, WIDTH, normalization="RMSNorm", **CPU))
    x = inputs("cpu", torch.float32, shape=(3, 7, WIDTH))
    assert_near(module_step(mlp, x, "nvfp4"), module_step(mlp, x), 0.35)


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_norms_follow_torch(native, kind, zero_centered):
    norm = varied(kind(WIDTH, zero_centered_gamma=zero_centered, **options(native)))
    weight, bias, x = norm.weight, getattr(norm, "bias", None), inputs(native) + 1
    expected = step(lambda x: norm_in_torch(x, weight, bias, zero_centered), x, norm.parameters())
    assert_near(module_step(norm, x), expected, 0.005)


def test_a_norm_spans_several_axes():
    norm, x = varied(te.LayerNorm((4, 8), **CPU)), torch.randn(5, 8, 4).mT
    expected = step(lambda x: norm_in_torch(x, norm.weight, norm.bias), x, norm.parameters())
    assert_near(module_step(norm, x), expected, 1e-5)


@pytest.mark.parametrize("name", [None, "fp8"])
@pytest.mark.parametrize("moved", [False, True])
def test_split_parameters_are_one_gemm(name, moved):
    whole = varied(te.Linear(WIDTH, 96, **CPU))
    split = te.Linear(WIDTH, 96, parameters_split={"q": 64, "kv_": 32}, **CPU)
    assert list(split.state_dict()) == [
        "q_weight",
        "kv_weight",
        "q_bias",
        "kv_bias",
        "_extra_state",
    ]
    parts = [*whole.weight.detach().split(64), *whole.bias.detach().split(64)]
    for parameter, part in zip(split.parameters(), parts, strict=True):
        parameter.data = part.clone() if moved else parameter.data.copy_(part)
    x = inputs("cpu", torch.float32)
    y, dx, *grads = module_step(split, x, name)
    assert_equal([y, dx, torch.cat(grads[:2]), torch.cat(grads[2:])], module_step(whole, x, name))


def test_a_write_between_forward_and_backward_is_refused():
    layer = te.Linear(WIDTH, WIDTH, parameters_split=("a", "b"), **CPU)
    y = layer(inputs("cpu", torch.float32).requires_grad_())
    layer.b_weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified"):
        y.sum().backward()


@pytest.mark.parametrize("name", [None, "mxfp8"])
@pytest.mark.parametrize("kind", [te.LayerNormLinear, te.LayerNormMLP])
def test_the_bias_and_the_norm_are_returned(name, kind):
    plain = varied(kind(WIDTH, WIDTH, normalization="RMSNorm", **CPU))
    returns = {"return_bias": True, "return_layernorm_output": True}
    other = kind(WIDTH, WIDTH, normalization="RMSNorm", **returns, **CPU)
    other.load_state_dict(plain.state_dict())
    x = inputs("cpu", torch.float32)
    with under(name):
        (y, bias, normed), expected = other(x), plain(x)
    assert_near([y + bias], [expected], 1e-5)
    assert_near([normed], [norm_in_torch(x, plain.layer_norm_weight, None)], 1e-5)
    assert normed.requires_grad


def test_parameters_and_their_first_values():
    mlp = te.LayerNormMLP(256, 64, activation="swiglu", normalization="RMSNorm", bias=False, **CPU)
    shapes = {key: tuple(value.shape) for key, value in mlp.state_dict().items()}
    assert shapes == {
        "layer_norm_weight": (256,),
        "fc1_weight": (128, 256),
        "fc2_weight": (256, 64),
        "_extra_state": (0,),
    }
    assert mlp.layer_norm_bias is None and mlp.fc1_bias.shape == (0,)
    assert mlp.fc1_weight.std().item() == pytest.approx(0.023, rel=0.02)
    assert (mlp.fc1_weight.partition_dim, mlp.fc2_weight.partition_dim) == (0, 1)
    assert mlp.layer_norm_weight.eq(1).all()
    assert not te.RMSNorm(hidden_size=8, zero_centered_gamma=True, device="cpu").weight.any()


MODULES = {
    "Linear": lambda **given: te.Linear(WIDTH, WIDTH, **given),
    "LayerNormLinear": lambda **given: te.LayerNormLinear(WIDTH, WIDTH, **given),
    "LayerNormMLP": lambda **given: te.LayerNormMLP(WIDTH, WIDTH, **given),
    "GroupedLinear": lambda **given: te.GroupedLinear(2, WIDTH, WIDTH, **given),
    "LayerNorm": lambda **given: te.LayerNorm(WIDTH, **given),
}


@pytest.mark.parametrize("kind", MODULES)
def test_values_on_meta_wait_for_reset_parameters(kind):
    torch.manual_seed(0)
    expected, deferred = MODULES[kind](), MODULES[kind](device="meta")
    assert all(parameter.is_meta for parameter in deferred.parameters())
    torch.manual_seed(0)
    deferred.reset_parameters()
    assert_equal(deferred.parameters(), expected.parameters())
    assert [*map(vars, deferred.parameters())] == [*map(vars, expected.parameters())]


@pytest.mark.parametrize("name", [None, "fp8"])
@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear", "LayerNormMLP", "LayerNorm"])
def test_torch_autocast_sets_the_dtype(name, kind):
    module, x = varied(MODULES[kind](**CPU)), inputs("cpu", torch.float32)
    results = step(torch.autocast("cpu")(module), x, module.parameters(), name)
    assert [result.dtype for result in results[:3]] == [torch.bfloat16, *[torch.float32] * 2]
    assert_near(results, module_step(module, x), 0.1 if name else 0.01)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_on_alike(duplicate):
    mlp, x = te.LayerNormMLP(WIDTH, WIDTH, **CPU), inputs("cpu", torch.float32)
    module_step(mlp, x * 0.5, "fp8_delayed", True)
    twin = duplicate(mlp)
    assert_equal(module_step(twin, x, "fp8_delayed"), module_step(mlp, x, "fp8_delayed"))


def test_a_compiled_model_gives_the_same_bits():
    model = torch.nn.Sequential(te.LayerNormMLP(WIDTH, WIDTH, **CPU), te.RMSNorm(WIDTH, **CPU))
    compiled, x = torch.compile(model, backend="eager"), inputs("cpu", torch.float32)
    expected = module_step(model, x, "mxfp8")
    assert_equal(module_step(compiled, x, "mxfp8"), expected)

    @torch.compile(backend="eager")
    def with_its_context(x):
        with te.autocast(recipe=te.MXFP8BlockScaling()):
            return model(x)

    for _ in range(2):
        assert_equal(step(with_its_context, x, model.parameters()), expected)


@pytest.mark.parametrize("name", [None, "mxfp8"])
@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear", "LayerNormMLP", "LayerNorm"])
def test_odd_inputs_and_a_write_to_the_result(name, kind):
    module, x = varied(MODULES[kind](**CPU)), torch.randn(WIDTH, 5, 3).permute(2, 1, 0)
    expected = module_step(module, x.contiguous(), name)
    assert_near(step(lambda x: module(x).mul_(1), x, module.parameters(), name), expected, 1e-6)
    assert_near(module_step(module, x[0, 0], name)[:1], [expected[0][0, 0]], 1e-6)
    y, dx, *grads = module_step(module, x[:0], name)
    assert y.shape == dx.shape == (0, 5, WIDTH) and not any(grad.any() for grad in grads)
    with under(name), torch.inference_mode():
        assert_near([module(x)], expected[:1], 1e-6)
    with FlopCounterMode(display=False):
        assert_near(module_step(module, x, name), expected, 1e-3)


def test_a_quantized_result_feeds_the_next_layer():
    first, last = te.Linear(WIDTH, WIDTH, **CPU), te.Linear(WIDTH, WIDTH, **CPU)
    x, parameters = inputs("cpu", torch.float32), [first.weight, last.weight]
    with under("fp8"):
        assert isinstance(first(x, fp8_output=True), te.Float8Tensor)
    results = step(lambda x: last(first(x, fp8_output=True)), x, parameters, "fp8")
    assert_near(results, step(lambda x: last(first(x)), x, parameters, "fp8"), 1e-4)


SIZES = [ROWS - 24, 0, 24]


def grouped_twin(layer, name):
    stacked = {
        kind: torch.stack([getattr(layer, f"{kind}{number}") for number in range(3)])
        for kind in ("weight", "bias")
    }
    like = layer.weight0
    twin = bs.nn.GroupedLinear(3, WIDTH, WIDTH, True, like.device, like.dtype, name)
    twin.load_state_dict(stacked)
    return twin


def restacked(results):
    return [*results[:2], torch.stack(results[2::2]), torch.stack(results[3::2])]


@pytest.mark.parametrize("name", ["fp8_delayed", "mxfp8"])
def test_grouped_linear_gives_the_bits_of_the_one_in_nn(native, name):
    layer = varied(te.GroupedLinear(3, WIDTH, WIDTH, **options(native)))
    twin, on_device = grouped_twin(layer, name), torch.tensor(SIZES, device=native)
    for seed, sizes in enumerate([SIZES, on_device, SIZES]):
        if seed == 2:  # as Megatron moves them
            layer.weight1.data = layer.weight1.data.clone()
        x = inputs(native, seed=seed)
        results = module_step(layer, x, name, sizes, seed == 0)
        assert_equal(restacked(results), module_step(twin, x, None, on_device))


def test_grouped_linear_is_a_loop_outside_autocast():
    layer, x = varied(te.GroupedLinear(3, WIDTH, WIDTH, **CPU)), inputs("cpu", torch.float32)
    parameters = list(layer.parameters())

    def loop(x):
        return torch.cat([*map(F.linear, x.split(SIZES), parameters[::2], parameters[1::2])])

    assert_equal(module_step(layer, x, None, SIZES), step(loop, x, parameters))


@pytest.mark.parametrize("origin", ["built", "converted", "meta"])
def test_grouped_linear_reads_its_weights_in_place(origin):
    given = {"built": CPU, "converted": options("cpu"), "meta": {"device": "meta"}}[origin]
    layer, saved = te.GroupedLinear(3, WIDTH, WIDTH, **given), []
    layer.reset_parameters()
    before = [parameter.detach().float().cpu() for parameter in layer.parameters()]
    assert_equal(layer.float().cpu().parameters(), before)
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with keep, under("fp8"):
        layer(inputs("cpu", torch.float32).requires_grad_(), SIZES)
    assert [t.data_ptr() for t in saved if t.dim() == 3] == [layer.weight0.data_ptr()]


def test_padding_and_its_removal():
    x, sizes = torch.randn(36, 4, requires_grad=True), [3, 0, 33]
    with under("mxfp8"):
        padded, padded_sizes = te.Fp8Padding(3)(x, sizes)
        back = te.Fp8Unpadding(3)(padded, sizes)
    assert padded_sizes == [32, 0, 64]
    assert_equal([padded[:3], padded[32:65], back], [x[:3], x[3:], x])
    assert not padded[3:32].any() and not padded[65:].any()
    assert_equal(torch.autograd.grad(back, x, x), [x])
    assert te.Fp8Padding(2, 4)(x, [4, 32])[0] is x


def under_fp8(call):
    with under("fp8"):
        return call()


def linear(**given):
    return te.Linear(8, 8, **CPU | given)


def grouped(**given):
    return te.GroupedLinear(2, 8, 8, **CPU | given)


X = torch.ones(4, 8)
FAULTS = [
    (NotImplementedError, "delay_wgrad_compute", lambda: linear(delay_wgrad_compute=True)),
    (NotImplementedError, "symmetric", lambda: linear(tp_size=2, symmetric_ar_type="two_shot")),
    (
        NotImplementedError,
        "ub_overlap_ag",
        lambda: linear(tp_size=2, sequence_parallel=True, ub_overlap_ag=True),
    ),
    (NotImplementedError, "fp8_grad", lambda: under_fp8(lambda: linear()(X, fp8_grad=True))),
    (NotImplementedError, "single_grouped_weight", lambda: grouped(single_grouped_weight=True)),
    (NotImplementedError, "dgrad_out", lambda: grouped()(X, [2, 2], dgrad_out=X)),
    (TypeError, "one dtype", lambda: linear()(X.bfloat16())),
    (ValueError, "8 features", lambda: under_fp8(lambda: linear()(X.T))),
    (ValueError, "must end in", lambda: te.LayerNorm(8, **CPU)(X.T)),
    (ValueError, "parallel_mode", lambda: linear(parallel_mode="rows")),
    (ValueError, "3 tensor-parallel", lambda: linear(parallel_mode="row", tp_size=3)),
    (RuntimeError, "no group", lambda: linear(parallel_mode="column", tp_size=2)(X)),
    (ValueError, "parameters_split", lambda: linear(parameters_split=["a", "b", "c"])),
    (ValueError, "normalization", lambda: te.LayerNormLinear(8, 8, normalization="rms", **CPU)),
    (ValueError, "unknown activation", lambda: te.LayerNormMLP(8, 8, activation="tanh", **CPU)),
    (ValueError, "have 3 rows", lambda: under_fp8(lambda: grouped()(X, [1, 2]))),
    (ValueError, "2 counts", lambda: grouped()(X, [5, -1])),
]


@pytest.mark.parametrize(("error", "cause", "call"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_an_error_names_its_cause(error, cause, call):
    with pytest.raises(error, match=cause):
        call()
