"""What te's modules keep between calls: scales, casts, gradients and quantized weights."""

import copy
import functools
import io
import pickle

import pytest
import torch

from blockscale import te
from tests.support.te_modules import (
    RECIPES,
    WIDTH,
    assert_equal,
    assert_near,
    inputs,
    module_step,
    options,
    step,
    under,
    varied,
)

CPU = options("cpu", torch.float32)


class Experts(te.GroupedLinear):
    def __init__(self, *sizes, **given):
        super().__init__(2, *sizes, **given)

    def forward(self, x, is_first_microbatch=None):
        return super().forward(x, [16, len(x) - 16], is_first_microbatch)


KINDS = [te.Linear, te.LayerNormMLP, Experts]


def x_of(seed):
    return inputs("cpu", torch.float32, seed)


def test_the_first_delayed_step_clips_nothing():
    layer, x = te.Linear(WIDTH, WIDTH, **CPU), x_of(0) * 1e4
    expected = module_step(copy.deepcopy(layer), x, "fp8")
    assert_near(module_step(layer, x, "fp8_delayed"), expected, 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_resumes_delayed_scaling_exactly(native, kind):
    module, resumed, forgetful = (kind(WIDTH, WIDTH, **options(native)) for _ in range(3))
    for seed in range(2):
        module_step(module, inputs(native, seed=seed) * 3, "fp8_delayed")
    torch.save(module.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(state)
    assert_equal([resumed.get_extra_state()], [state["_extra_state"]])
    forgetful.load_state_dict(state | {"_extra_state": None})
    for seed in range(2, 4):
        x = inputs(native, seed=seed)
        expected = module_step(module, x, "fp8_delayed")
        assert_equal(module_step(resumed, x, "fp8_delayed"), expected)
        assert not torch.equal(module_step(forgetful, x, "fp8_delayed")[0], expected[0])


class Marker:
    """Unpickling it would fail the test."""

    def __reduce__(self):
        return pytest.fail, ("the state was unpickled",)


def test_a_pickled_state_is_passed_over_and_the_history_is_cleared():
    layer, x = te.Linear(WIDTH, WIDTH, **CPU), x_of(0)
    expected = module_step(layer, x, "fp8_delayed")
    module_step(layer, x * 100, "fp8_delayed")
    pickled = torch.frombuffer(bytearray(pickle.dumps(Marker())), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="was not read"):
        layer.load_state_dict(layer.state_dict() | {"_extra_state": pickled})
    assert_equal(module_step(layer, x, "fp8_delayed"), expected)


def test_megatron_leaves_the_state_whole_and_a_wrong_one_is_refused():
    experts = Experts(WIDTH, WIDTH, **CPU)
    module_step(experts, x_of(0), "fp8_delayed")
    state = experts.get_extra_state()
    assert pickle.loads(state.numpy().tobytes()) is None
    assert not (experts.fp8 or experts.fp8_meta["fp8_checkpoint"])
    with pytest.warns(UserWarning, match="starts anew"):
        te.GroupedLinear(experts.num_gemms + 1, WIDTH, WIDTH, **CPU).set_extra_state(state)
    with pytest.raises(ValueError, match="damaged"):
        experts.set_extra_state(state[:-4])
    with pytest.raises(ValueError, match="another kind"):
        te.Linear(WIDTH, WIDTH, **CPU).set_extra_state(state)


def test_a_shorter_history_keeps_the_newest_maxima():
    changed = te.Linear(WIDTH, WIDTH, **CPU)
    short = copy.deepcopy(changed)
    for number, size in enumerate([9, 5, 3, 2, 1, 1, 1]):
        steps = 8 if number < 4 else 3
        actual = module_step(changed, x_of(0) * size, "fp8_delayed", amax_history_len=steps)
        expected = module_step(short, x_of(0) * size, "fp8_delayed", amax_history_len=3)
        if number > 4:
            assert_equal(actual, expected)


def test_scales_for_one_format_do_not_serve_another():
    layer, x, e4m3 = te.Linear(WIDTH, WIDTH, **CPU), x_of(0), {"fp8_format": te.Format.E4M3}
    fresh = copy.deepcopy(layer)
    module_step(layer, x, "fp8_delayed")
    expected = module_step(fresh, x, "fp8_delayed", **e4m3)
    assert_equal(module_step(layer, x, "fp8_delayed", **e4m3), expected)
    with pytest.warns(UserWarning, match="Recipe type changed"):
        module_step(layer, x, "mxfp8")
    assert not layer.get_extra_state().numel()


@pytest.mark.parametrize("name", ["fp8", "mxfp8"])
def test_micro_batches_share_a_cast(native, name):
    layer, x = varied(te.Linear(WIDTH, WIDTH, **options(native))), inputs(native)
    expected = module_step(layer, x, name)
    assert_equal(module_step(layer, x, name, True), expected)
    layer.weight.data.mul_(2)  # which nothing can see, and so shows that the cast is reused
    assert_equal(module_step(layer, x, name, False), expected)
    assert_equal(module_step(layer, x, name, True), module_step(layer, x, name))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("by_optimizer", [False, True])
def test_a_stale_cast_is_not_reused(kind, by_optimizer):
    module, x = kind(WIDTH, WIDTH, **CPU), x_of(0)
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()
    module_step(module, x, "fp8", True)
    for parameter in module.parameters():
        (parameter.data if by_optimizer else parameter.detach()).mul_(2)
    if by_optimizer:  # of masters, as in Megatron
        torch.optim.SGD([torch.zeros(1)]).step()
    assert_equal(module_step(module, x, "fp8", False), module_step(module, x, "fp8"))


def weights_of(module):
    return [parameter for parameter in module.parameters() if parameter.dim() == 2]


def accumulating(kind, device="cpu", dtype=torch.float32):
    plain = varied(kind(WIDTH, WIDTH, **options(device, dtype)))
    fused = kind(WIDTH, WIDTH, fuse_wgrad_accumulation=True, **options(device, dtype))
    fused.load_state_dict(plain.state_dict())
    for weight in weights_of(fused):
        weight.main_grad = torch.full_like(weight, 7, dtype=torch.float32)
    return plain, fused


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [None, "fp8_delayed"])
def test_gradients_add_up_in_main_grad(native, kind, name):
    plain, fused = accumulating(kind, native, torch.bfloat16)
    totals = [0] * len(weights_of(plain))
    for seed in range(3):
        x = inputs(native, seed=seed)
        y, dx, *grads = module_step(plain, x, name, seed == 0)
        results = module_step(fused, x, name, seed == 0)
        others = [result for result in results if result is not None]
        assert_near(others, [y, dx, *[grad for grad in grads if grad.dim() == 1]], 0.005)
        matrices = [grad for grad in grads if grad.dim() == 2]
        totals = [total + grad.float() for total, grad in zip(totals, matrices, strict=True)]
    assert_near([weight.main_grad for weight in weights_of(fused)], totals, 0.005)


@pytest.mark.parametrize("name", [None, "fp8"])
@pytest.mark.parametrize("kind", KINDS)
def test_main_grad_gets_all_bits_of_the_product(native, kind, name):
    _, fused = accumulating(kind, native, torch.bfloat16)
    module_step(fused, inputs(native), name, True)
    gradient = weights_of(fused)[0].main_grad
    assert (gradient != gradient.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("name", [None, "fp8"])
def test_a_module_that_runs_twice_loses_no_gradient(name):
    plain, fused = accumulating(te.Linear)
    expected = step(lambda x: plain(plain(x)), x_of(0), [plain.weight], name)[2]
    step(lambda x: fused(fused(x, True), False), x_of(0), [], name)
    assert_near([fused.weight.main_grad], [expected], 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_lose_no_gradient_and_keep_their_scales(reentrant):
    """Both micro-batches run forward first, as in a pipeline, and the scales advance between."""

    def train(call):
        torch.manual_seed(0)
        _, fused = accumulating(te.LayerNormMLP)
        module_step(fused, x_of(0), "fp8_delayed", amax_history_len=1)
        for weight in weights_of(fused):
            weight.data.mul_(0.7)
        with under("fp8_delayed", amax_history_len=1):
            ys = [call(fused, x_of(n).requires_grad_(), True) for n in range(2)]
        for y in ys:
            y.square().sum().backward()
        return [weight.main_grad for weight in weights_of(fused)]

    expected = train(lambda module, *arguments: module(*arguments))
    assert_equal(train(functools.partial(te.checkpoint, use_reentrant=reentrant)), expected)


@pytest.mark.parametrize("name", [None, "fp8"])
def test_a_frozen_part_gets_no_gradient(name):
    layer = te.Linear(WIDTH, WIDTH, False, True, parameters_split=("a", "b"), **CPU)
    layer.a_weight.requires_grad_(False)
    layer.b_weight.main_grad = torch.zeros_like(layer.b_weight)
    module_step(layer, x_of(0), name)
    layer.fuse_wgrad_accumulation = False
    assert_near([layer.b_weight.main_grad], module_step(layer, x_of(0), name)[3:4], 1e-6)


@pytest.mark.parametrize("name", [None, "fp8"])
def test_megatrons_marks_on_a_weight(name):
    plain, fused = accumulating(te.Linear)
    weight, hooked = fused.weight, []
    weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, True
    weight.register_post_accumulate_grad_hook(hooked.append)
    assert not module_step(fused, x_of(0), name)[2].any()
    assert weight.grad_added_to_main_grad and len(hooked) == 1
    assert_near([weight.main_grad - 7], module_step(plain, x_of(0), name)[2:3], 1e-5)
    del weight.main_grad
    with pytest.raises(RuntimeError, match="needs a main_grad"):
        module_step(fused, x_of(0), name)


def quantized_pair(kind, name, **given):
    torch.manual_seed(0)
    plain = kind(WIDTH, 2 * WIDTH, **given)
    torch.manual_seed(0)
    with te.quantized_model_init(recipe=RECIPES[name](), preserve_high_precision_init_val=True):
        return plain, kind(WIDTH, 2 * WIDTH, **given)


@pytest.mark.parametrize("name", RECIPES)
def test_quantized_weights_give_the_bits_of_their_first_values(native, name):
    plain, quantized = quantized_pair(te.Linear, name, **options(native))
    assert isinstance(quantized.weight, te.QuantizedTensor)
    assert type(quantized.bias) is torch.nn.Parameter
    assert_equal([quantized.weight.get_high_precision_init_val()], [plain.weight.cpu()])
    quantized.weight.clear_high_precision_init_val()
    assert quantized.weight.get_high_precision_init_val() is None
    x = inputs(native)
    assert_equal(module_step(quantized, x, name), module_step(plain, x, name))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["fp8_delayed", "mxfp8"])
def test_quantized_weights_train_and_follow_their_updates(kind, name):
    plain, quantized = quantized_pair(kind, name, **CPU)
    for scale in (1, 2):
        assert_near(module_step(quantized, x_of(0), name, False), module_step(plain, x_of(0)), 0.15)
        assert_near(module_step(quantized, x_of(0)), module_step(plain, x_of(0)), 0.06)
        with torch.no_grad():
            for weight in weights_of(plain) + weights_of(quantized):
                weight.mul_(0.5 / scale)


def test_a_weight_without_its_transpose_gets_one_for_backward():
    with torch.no_grad():
        plain, quantized = quantized_pair(te.Linear, "fp8", **CPU)
    assert quantized.weight._transpose is None
    assert_equal(module_step(quantized, x_of(0), "fp8"), module_step(plain, x_of(0), "fp8"))


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_weights_refuse_another_recipe(kind):
    _, quantized = quantized_pair(kind, "mxfp8", **CPU)
    with pytest.raises(RuntimeError, match="held as mxfp8"), under("fp8"):
        quantized(x_of(0))
