"""Packed layers that read one input share a call, and give what their own calls give."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import blockscale as bs
from blockscale.nn import QuantizedLinear
from blockscale.nn.blocks import fused
from blockscale.nn.models.fusing import fuse_blocks
from blockscale.ops.gemm import kernels
from blockscale.ops.planning import plans
from tests.support.blocks import INNER, MLP, WIDTH, Block, sample
from tests.support.nn import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
FORMATS = "nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_row", "fp8_128x128"


@pytest.fixture
def shared(monkeypatch):
    """The number of weights in each call of a stack's kernel."""
    sizes, plan = [], kernels.plan_packed_stack

    def counting(jobs, device):
        products = plan(jobs, device)

        def counted(x, weights, biases):
            assert x.is_contiguous() and all(b is None or b.is_contiguous() for b in biases)
            sizes.append(len(weights))
            return products(x, weights, biases)

        return counted

    monkeypatch.setattr(kernels, "plan_packed_stack", counting)
    plans.cache.clear()
    yield sizes
    plans.cache.clear()


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, INNER)
        self.k, self.v = nn.Linear(WIDTH, 24, bias=False), nn.Linear(WIDTH, 24)

    def forward(self, x):
        q = self.q(x)
        k = self.k(x)
        v = self.v(x)
        return torch.cat((q, k, v), -1)


def pair(model, format="nvfp4", device="cpu", dtype=torch.bfloat16):
    """The model with its layers packed, and a fused copy of that."""
    model.to(device, dtype).requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear:
            model.set_submodule(name, QuantizedLinear.from_linear(layer, format))
    together = copy.deepcopy(model)
    fuse_blocks(together)
    return model, together


def tokens(device="cpu"):
    return sample(device, torch.bfloat16)


def assert_same(actual, expected):
    """A GPU may add the sums of a stack in another order."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.requires_grad == expected.requires_grad
    if actual.is_cpu or not actual.numel():
        assert torch.equal(actual, expected)
    else:
        assert relative_error(actual, expected) < 6e-3


def check(models, x):
    for _ in range(2):  # the second call is warm
        assert_same(models[1](x), models[0](x))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(), (1, 1), (2, 3), (700,), (0,)])
def test_a_stack_gives_what_its_layers_give(native, shared, format, shape):
    check(pair(Three(), format, native), torch.randn(*shape, WIDTH).to(native, torch.bfloat16))
    assert shared == [3, 3]


def test_a_block_shares_two_calls_and_keeps_its_layers(native, shared):
    apart, together = pair(Block(), device=native)
    assert relative_error(together(tokens(native)), apart(tokens(native))) < 0.02
    assert shared == [3, 2]
    assert together.state_dict().keys() == apart.state_dict().keys()
    summary = bs.nn.summary(together)
    assert "one GEMM for q, k, v (1)" in summary and "one GEMM for gate, up (1)" in summary
    assert "Not fused" not in summary


class Releasing(Three):
    def forward(self, x):
        q = weakref.ref(self.q(x))
        is_freed = q() is None
        return self.k(x), is_freed


def test_a_shared_result_is_freed_when_the_models_own_would_be(shared):
    """Else an MLP holds its gate and up through its last product."""
    assert [model(tokens())[1] for model in pair(Releasing())] == [True, True]
    assert shared == [2]


def test_a_warm_call_plans_nothing_and_calls_no_layer(native, shared, monkeypatch):
    (apart, second), x = pair(Three(), device=native), tokens(native)
    pair(Three(), device=native)[1](x)
    expected = apart(x)
    for name in "forward", "weight":
        monkeypatch.setattr(QuantizedLinear, name, None)
    assert_same(second(x), expected)


def test_a_warm_call_follows_every_change(native, shared):
    models, x = pair(Three(), device=native), tokens(native)
    check(models, x)
    for assign in False, True:
        state = pair(Three(), device=native)[0].state_dict()
        for model in models:
            model.load_state_dict(state, assign=assign)
        check(models, x)
    check(models, x.transpose(0, 1))
    check(models, x.float())
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast(native, dtype):
            check(models, x.float())
    with torch.inference_mode():
        check(models, x.clone())
    bias = nn.Parameter(torch.randn(48).to(x)[::2], requires_grad=False)
    for model in models:  # the same tensors as before, but for another layer
        model.k.bias, model.v.bias = model.v.bias, None
    check(models, x)
    for model in models:
        model.k.bias = model.v.bias = bias
    check(models, x)
    for format, hadamard in ("mxfp8", False), ("mxfp8_e5m2", False), ("mxfp8", True):
        weight = bs.quantize(torch.randn(24, WIDTH).to(x), format, hadamard=hadamard)
        for model in models:
            model.k = QuantizedLinear(weight)
        check(models, x)
    for model in models:
        model.k = model.v
    check(models, x)
    assert shared == [3] * 28


def test_a_stack_holds_no_buffer(native):
    _, model = pair(Three(), device=native)
    model(tokens(native))
    buffers = [weakref.ref(buffer) for buffer in model.buffers()]
    del model
    gc.collect()
    assert [buffer() for buffer in buffers] == [None] * 9


def hook(model):
    model.k.register_forward_hook(lambda layer, args, y: -y)


def writing_hook(model):
    model.k.register_forward_pre_hook(lambda layer, args: args[0].neg_())


def own_forward(model):
    model.k.forward = lambda x, inner=model.k.forward: inner(-x)


def wrapper(model):
    model.k = nn.Sequential(nn.ReLU(inplace=True), model.k)


def subclass(model):
    class Negated(QuantizedLinear):
        def forward(self, x):
            return -super().forward(x)

    model.k = Negated(model.k.weight)


def cast_input(model):
    model.k = QuantizedLinear(model.k.weight, activations="nvfp4")


def unpacked(model):
    torch.manual_seed(0)
    model.k = nn.Linear(WIDTH, 24, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "sizes", "reason"),
    [
        (hook, [], "k has hooks"),
        (writing_hook, [], "k has hooks"),
        (own_forward, [], "k has a forward of its own"),
        (wrapper, [], "k was replaced, wrapped or changed"),
        (subclass, [], "k was replaced, wrapped or changed"),
        (cast_input, [2], "k casts its input"),
        (unpacked, [2], "k is not packed"),
    ],
)
def test_a_changed_layer_is_never_passed_over(shared, change, sizes, reason):
    models = pair(Three())
    check(models, tokens())
    shared.clear()
    for model in models:
        change(model)
    assert_same(models[1](tokens()), models[0](tokens()))
    assert shared == sizes
    assert f"one GEMM for q, k, v: {reason}" in bs.nn.summary(models[1])


def test_a_global_hook_sees_every_layer(shared):
    (_, model), seen = pair(Three()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(tokens())
    assert (seen, shared) == ([model.q, model.k, model.v, model], [])


def test_packed_layers_beside_converted_ones(shared):
    apart, together = pair(Block())
    layer = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)
    for model, fuse in (apart, False), (together, True):
        model.attention.q = copy.deepcopy(layer)
        bs.nn.convert(model, "mxfp8", fuse=fuse)
    with torch.no_grad(), bs.nn.cached_weights(together):
        assert relative_error(together(tokens()), apart(tokens())) < 0.03
    assert shared == [2, 2]


@pytest.mark.parametrize("of", ["input", "bias"])
def test_gradients_come_from_the_layers_own_calls(native, shared, of):
    gradients = []
    for model in pair(Three(), device=native):
        x = tokens(native)
        leaf = x if of == "input" else model.v.bias
        model(x)
        leaf.requires_grad_()
        with torch.no_grad():
            model(x)
        model(x).square().sum().backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)
    assert shared == [3, 3]


def test_transforms_reach_the_layers(shared):
    def tangent(model):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent

    models, x = pair(Three()), tokens()
    for run in tangent, lambda model: torch.vmap(model)(x):
        assert torch.equal(*map(run, models))
    assert not shared


def test_a_dispatch_mode_sees_one_op(shared):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    (apart, together), seen = pair(Three()), []
    with Recording():
        y = together(tokens())
    assert_same(y, apart(tokens()))
    assert [op.name() for op in seen if op.namespace != "aten"] == [
        "blockscale::packed_matmul_stack"
    ]
    assert shared == [3]


def test_errors_are_those_of_the_layers():
    for model in pair(Three()):
        model(tokens())
        with pytest.raises(ValueError, match=f"must have {WIDTH} features"):
            model(tokens()[..., :32])
        model.v.bias = nn.Parameter(model.v.bias[:5], requires_grad=False)
        with pytest.raises(ValueError, match=r"bias must have shape \(24,\)"):
            model(tokens())
        model.k.to("meta")
        with pytest.raises(ValueError, match="meta"):
            model(tokens())


def test_copies_stay_fused_and_revert_undoes_it(shared):
    apart, together = pair(MLP())
    for other in copy.deepcopy(together), pickle.loads(pickle.dumps(together)):
        assert_same(other(tokens()), apart(tokens()))
    assert shared == [2, 2]
    assert_same(bs.nn.revert(together)(tokens()), apart(tokens()))
    assert shared == [2, 2] and not isinstance(together, fused.Fused)


def ops_of(graph):
    names = (str(node.target) for node in graph.graph.nodes)
    return [name.split(".")[1] for name in names if name.startswith("blockscale.")]


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_compiler_sees_one_op_for_any_count_of_tokens(native, shared, autocast):
    def backend(graph, inputs):
        graphs.append(ops_of(graph))
        return torch._inductor.compile(graph, inputs)

    torch.compiler.reset()
    (apart, together), graphs = pair(Three(), device=native), []
    compiled = torch.compile(together, backend=backend, fullgraph=True, dynamic=True)
    for count in 2, 5, 700:
        x = torch.randn(count, WIDTH).to(native, torch.float32 if autocast else torch.bfloat16)
        with torch.autocast(native, torch.bfloat16, enabled=autocast):
            assert_same(compiled(x), apart(x))
    assert (graphs, shared) == ([["packed_matmul_stack"]], [3] * 3)


@pytest.mark.slow
def test_a_compiled_block_steps_back_for_gradients_and_hooks(shared):
    torch.compiler.reset()
    apart, together = pair(Three())
    compiled = torch.compile(together, backend="aot_eager", fullgraph=True)
    assert_same(compiled(tokens()), apart(tokens()))
    x = tokens().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (compiled, apart)))
    for model in apart, together:
        hook(model)
    assert_same(compiled(tokens()), apart(tokens()))
    assert shared == [3]


@pytest.mark.slow
def test_an_exported_block_has_the_op():
    apart, together = pair(Three())
    program = torch.export.export(together, (tokens(),))
    assert ops_of(program) == ["packed_matmul_stack"]
    assert_same(program.module()(tokens()), apart(tokens()))
