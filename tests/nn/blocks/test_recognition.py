"""What `convert` fuses in plain modules, and the look-alikes that it must leave."""

import functools
import importlib.util
import linecache
import random
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import blockscale as bs
from blockscale.nn.blocks import forwards, mlps, norms, rotations
from tests.support import blocks
from tests.support.blocks import (
    HEAD,
    INNER,
    MLP,
    WHOLE_BLOCK,
    WIDTH,
    Attention,
    Block,
    Norm,
    assert_as_close,
    rope,
    rotate_half,
    sample,
    tables,
    versions,
)
from tests.support.helpers import needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")


def load(path):
    specification = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_a_block_fuses_whole(native, calls, recipe):
    models = versions(Block().to(native, torch.bfloat16), recipe)
    assert_as_close(models, lambda model: model(sample(native, torch.bfloat16)))
    assert calls == WHOLE_BLOCK


class TitanAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH, False) for _ in range(4))

    def forward(self, x, turns):
        batch, length, _ = x.shape
        q, k, v = self.wq(x), self.wk(x), self.wv(x)
        q, k, v = (t.view(batch, length, -1, HEAD) for t in (q, k, v))
        q, k = complex_rotary(q, k, turns)
        y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)))
        return self.wo(y.transpose(1, 2).flatten(2))


def complex_rotary(q, k, turns):
    pairs = (torch.view_as_complex(t.unflatten(-1, (-1, 2))) for t in (q, k))
    return [torch.view_as_real(pair * turns[:, None]).flatten(-2) for pair in pairs]


class TitanMLP(nn.Module):
    def __init__(self):  # its widths alone do not tell the three apart
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Linear(WIDTH, WIDTH, False) for _ in range(3))

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class TitanBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.feed_forward = TitanAttention(), TitanMLP()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)

    def forward(self, x, turns):
        h = x + self.attention(self.attention_norm(x), turns)
        return h + self.feed_forward(self.ffn_norm(h))


def test_a_block_in_the_style_of_torchtitan(calls):
    turns = torch.exp(1j * torch.randn(8, HEAD // 2))
    assert_as_close(versions(TitanBlock()), lambda model: model(sample(), turns))
    assert calls == {"project3+norm": 1, "silu+norm": 1}


def test_the_examples_plain_blocks(calls):
    train = load(Path(__file__).parents[3] / "examples" / "train.py")
    tokens = torch.randint(256, (2, 17))
    assert_as_close(versions(train.Transformer(64, 2)), lambda m: m(tokens))
    assert calls == {"project1+norm": 2, "silu+norm": 2, "norm": 1}


def test_the_inside_of_a_gated_mlp_is_left_alone():
    model = bs.nn.convert(nn.Sequential(bs.nn.GatedMLP(WIDTH, INNER)))
    assert type(model[0]) is bs.nn.GatedMLP and type(model[0].norm) is nn.RMSNorm
    assert "used" not in bs.nn.summary(model)


def variant(base, forward, **attributes):
    module = type("Variant" + base.__name__, (base,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def mlp_with(inner, **attributes):
    return lambda: variant(MLP, lambda m, x: m.down(inner(m, m.gate(x), m.up(x))), **attributes)


def joint(inner):
    def forward(m, x):
        return m.down(inner(*m.both(x).chunk(2, -1)))

    return lambda: variant(MLP, forward, both=nn.Linear(WIDTH, 2 * INNER), gate=None, up=None)


RECORDED, CALLS = [], 0


def recording(m, g, u):
    RECORDED.append(g.shape)
    return F.silu(g) * u


def counting_globally(m, g, u):
    global CALLS
    CALLS = 1
    return F.silu(g) * u


def printing(m, g, u):
    print(end="")
    return F.silu(g) * u


def counting(m, g, u):
    m.count = 1
    return F.silu(g) * u


MLPS = {
    "gelu": (mlp_with(lambda m, g, u: F.gelu(g) * u), "gelu"),
    "tanh": (mlp_with(lambda m, g, u: F.gelu(g, approximate="tanh") * u), "gelu_tanh"),
    "written out": (mlp_with(lambda m, g, u: g * g.sigmoid() * u), "silu"),
    "swapped layers": (mlp_with(lambda m, g, u: F.silu(u) * g), "silu"),
    "joint": (joint(lambda g, u: F.silu(g) * u), "silu"),
    "swapped halves": (joint(lambda u, g: F.silu(g) * u), None),
    "relu": (mlp_with(lambda m, g, u: F.relu(g) * u), None),
    "quick gelu": (mlp_with(lambda m, g, u: g * (1.702 * g).sigmoid() * u), None),
    "clamp": (mlp_with(lambda m, g, u: F.silu(g.clamp(max=1e30)) * u), None),
    "soft cap": (mlp_with(lambda m, g, u: F.silu(g) * (u / 1e5).tanh() * 1e5), None),
    "scale": (mlp_with(lambda m, g, u: F.silu(g) * u * 1.001), None),
    "offset": (mlp_with(lambda m, g, u: F.silu(g) * (u + 1e-3)), None),
    "zero term": (
        mlp_with(lambda m, g, u: F.silu(g) * u + m.b, b=nn.Parameter(torch.zeros(INNER))),
        None,
    ),
    "dropout": (mlp_with(lambda m, g, u: m.drop(F.silu(g) * u), drop=nn.Dropout(1e-9)), None),
    "in eval": (mlp_with(lambda m, g, u: F.silu(g) * u * (1 if m.training else 2)), None),
    "no gradient": (mlp_with(lambda m, g, u: F.silu(g) * without_gradient(u)), None),
    "by length": (mlp_with(lambda m, g, u: F.silu(g) * u * (2 if g.shape[0] > 99 else 1)), None),
    "in fp16": (mlp_with(lambda m, g, u: F.silu(g) * (u.relu() if is_half(u) else u)), None),
    "side effect": (mlp_with(counting), None),
    "global list": (mlp_with(recording), None),
    "global store": (mlp_with(counting_globally), None),
    "print": (mlp_with(printing), None),
    "by chance": (mlp_with(lambda m, g, u: F.silu(g) * u * (random.random() >= 0)), None),
    "by mode": (mlp_with(lambda m, g, u: F.silu(g) * u * (2 - torch.is_grad_enabled())), None),
    "first rows": (mlp_with(lambda m, g, u: (F.silu(g) * u)[:99]), None),
    "first part": (mlp_with(lambda m, g, u: (F.silu(g) * u).split(99)[0]), None),
    "all rows": (mlp_with(lambda m, g, u: (F.silu(g) * u)[..., :INNER]), "silu"),
    "input's dtype": (lambda: variant(MLP, lambda m, x: MLP.forward(m, x).to(x.dtype)), None),
}


def without_gradient(x):
    with torch.no_grad():
        return x * 1


def is_half(x):
    return x.dtype == torch.float16


@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_is_right_or_unfused(calls, name):
    make, activation = MLPS[name]
    models = versions(make())
    assert_as_close(models)
    assert calls.keys() & {"silu", "gelu", "gelu_tanh"} == {activation} - {None}
    assert ("gated MLP: " in bs.nn.summary(models[2])) == (activation is None)


def norm_with(forward, **attributes):
    return lambda: variant(Norm, forward, **attributes)


def grouped(m, x):
    groups = x.unflatten(-1, (2, -1))
    return m.weight * (groups * m._scale(groups)).flatten(-2)


def mean_square(x):
    return x.square().mean(-1, keepdim=True)


NORMS = {
    "plain": (Norm, True),
    "torch's": (lambda: nn.RMSNorm(WIDTH), True),
    "no weight": (lambda: nn.RMSNorm(WIDTH, 1e-3, elementwise_affine=False), True),
    "one plus": (norm_with(lambda m, x: x * m._scale(x) * (1 + m.weight)), True),
    "literal eps": (norm_with(lambda m, x: m.weight * x / (mean_square(x) + 0.01).sqrt()), True),
    "layer norm": (lambda: nn.LayerNorm(WIDTH, bias=False), False),
    "two axes": (lambda: nn.RMSNorm((8, WIDTH), elementwise_affine=False), False),
    "centred": (norm_with(lambda m, x: Norm.forward(m, x + -1 * x.mean(-1, True))), False),
    "eps outside": (norm_with(lambda m, x: m.weight * x / (mean_square(x).sqrt() + m.eps)), False),
    "grouped": (norm_with(grouped), False),
    "scale": (norm_with(lambda m, x: Norm.forward(m, x) * 1.001), False),
    "clamp": (norm_with(lambda m, x: Norm.forward(m, x).clamp(max=1e4)), False),
    "no eps": (norm_with(lambda m, x: m.weight * x * mean_square(x).rsqrt(), eps=0.0), False),
    "zero bias": (
        norm_with(lambda m, x: Norm.forward(m, x) + m.b, b=nn.Parameter(torch.zeros(WIDTH))),
        False,
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_right_or_unfused(calls, name):
    make, is_fused = NORMS[name]
    models = versions(nn.Sequential(nn.Linear(WIDTH, WIDTH), make()))
    assert_as_close(models)
    assert calls == ({"norm": 1} if is_fused else {})
    for magnitude in 1e-4, 1e-1:  # where eps counts
        x = sample() * magnitude
        torch.testing.assert_close(models[2][1](x), models[0][1](x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["plain", "torch's", "one plus"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_norm_keeps_its_results_dtype(native, calls, name, autocast):
    exact, _, fused = versions(nn.Sequential(nn.Linear(WIDTH, WIDTH), NORMS[name][0]()).to(native))
    x = sample(native, torch.bfloat16)
    with torch.autocast(native, torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(fused[1](x), exact[1](x), rtol=0.02, atol=0.02)
    assert calls == {"norm": 1}


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm, self.mlp, self.relu = Norm(), MLP(), nn.ReLU(inplace=True)
        self.attention, self.inner, self.flag = Attention(), Inner(), False


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, residual=None):
        if residual is not None:
            residual.mul_(-2)
        return self.a(x) + self.b(x)


FORWARDS = {}


def expecting(**steps):
    def register(forward):
        counts = {name.replace("_", "+"): count for name, count in steps.items()}
        FORWARDS[forward.__name__] = forward, counts
        return forward

    return register


@expecting(project3_norm=1)
def own_projections(self, x):
    h = self.norm(x)
    first = self.a(h).view(h.size(0), h.shape[1], -1).to(h.device, h.dtype)
    return first + self.b(h) * self.c(h)


@expecting(project2=1, norm=1)
def residual_from_the_norm(self, x):
    h = self.norm(x)
    return self.a(h) + self.b(h) + h


@expecting(silu=1, norm=1)
def norm_also_returned(self, x):
    h = self.norm(x)
    y = self.mlp(h)
    return y + h


@expecting(silu=1, norm=1)
def norm_changed_in_place(self, x):
    h = self.norm(x)
    h *= 2
    return self.mlp(h)


@expecting(silu=1, norm=1)
def input_changed_after_the_norm(self, x):
    with torch.no_grad():
        h = self.norm(x)
        x.add_(1)
        return self.mlp(h).requires_grad_()


@expecting(project2=1, norm=1)
def input_changed_by_the_child(self, x):
    with torch.no_grad():
        return self.inner(self.norm(x), x).requires_grad_()


@expecting(silu=1, norm=1)
def norm_read_after_its_branch(self, x):
    if not self.flag:
        x = self.norm(x)
        y = self.mlp(x)
    return x + y


@expecting(silu=1, norm=1)
def norm_read_by_a_closure(self, x):
    def later():
        return h

    h = self.norm(x)
    return self.mlp(h) + later()


@expecting(silu_norm=1)
def by_keyword(self, x):
    return self.mlp(x=self.norm(x))


@expecting(project2=1)
def cross_attention(self, x):
    memory = x.flip(1)
    return self.a(x) * self.b(memory) + self.c(memory)


@expecting(project2=1)
def rebound_between(self, x):
    first = self.a(x)
    x = x + 1
    return first + self.b(x) + self.c(x)


@expecting()
def written_between(self, x):
    with torch.no_grad():
        view = x[0]
        first = self.a(x)
        self.relu(view)
    return first + self.b(x)


@expecting()
def weight_assigned_between(self, x):
    first = self.a(x)
    self.b.weight.data = -self.b.weight.data
    return first + self.b(x)


def negate(layer):
    layer.weight.data.neg_()


@expecting()
def weight_updated_between(self, x):
    first = self.a(x)
    negate(self.b)
    return first + self.b(x)


@expecting()
def gradients_turned_off_between(self, x):
    first = self.a(x)
    torch.set_grad_enabled(False)
    second = self.b(x)
    torch.set_grad_enabled(True)
    return first + second


@expecting()
def conditional(self, x):
    return self.a(x) + (self.b(x) if self.flag else 0)


@expecting()
def early_return(self, x):
    first = self.a(x)
    if not self.flag:
        return first
    return self.b(x)


@expecting(project2=1)
def called_twice(self, x):
    return self.a(x) + self.b(x) * self.a(x)


def doubling(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return forward(self, 2 * x)

    return wrapper


class Decorated(Inner):
    @doubling
    def forward(self, x):
        return self.a(x) + self.b(x)


class Called(Inner):
    def __call__(self, x):
        return super().__call__(2 * x)

    def forward(self, x):
        return self.a(x) + self.b(x)


@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_is_rewritten_only_where_that_changes_nothing(calls, name):
    forward, steps = FORWARDS[name]
    assert_as_close(versions(variant(Parts, forward)))
    assert calls == steps


def added_in_place(self, x):
    x += self.mlp(self.norm(x))
    return x


def added_to_an_alias(self, x):
    residual = x
    h = self.norm(x)
    return residual.add_(self.a(h) + self.b(h))


def added_in_a_loop(self, x):
    y = 1
    for _ in range(2):
        x += y
        y = self.norm(x)
    return y


@pytest.mark.parametrize(
    ("forward", "steps"),
    [
        (added_in_place, {"silu+norm": 1}),
        (added_to_an_alias, {"project2+norm": 1}),
        (added_in_a_loop, {"norm": 2}),
    ],
)
def test_a_norms_input_may_be_overwritten_later(calls, forward, steps):
    models = versions(variant(Parts, forward).bfloat16())  # whose norm keeps a copy in fp32
    assert_as_close(models, lambda model: model(sample(dtype=torch.bfloat16)))
    assert calls == steps


@pytest.mark.parametrize("kind", [Decorated, Called])
def test_unknown_code_before_a_forward_gets_a_tensor(calls, kind):
    assert_as_close(versions(variant(Parts, by_keyword, mlp=kind())))
    assert calls == {"norm": 1, "project2": 1}


class Rectifying(Inner):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x, residual):
        view = residual[0]
        self.relu(view)
        return self.a(x) + self.b(x)


def test_a_child_that_may_write_into_the_norms_input_gets_a_tensor(calls):
    assert_as_close(versions(variant(Parts, input_changed_by_the_child, inner=Rectifying())))
    assert calls == {"norm": 1, "project2": 1}


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_and_traced_modules_keep_their_classes(calls):
    model = Block()
    model.norm1, model.mlp.act = torch.jit.script(nn.RMSNorm(WIDTH)), torch.jit.script(nn.SiLU())
    model.graph = torch.fx.symbolic_trace(MLP())
    kinds = [type(module) for module in (model.norm1, model.mlp.act, model.graph)]
    bs.nn.convert(model)(sample())
    assert [type(module) for module in (model.norm1, model.mlp.act, model.graph)] == kinds
    assert calls == {"project3": 1, "rotate": 1, "project2+norm": 1}
    assert "its own way to be pickled" in bs.nn.summary(model)


def interleaved(q, k, cos, sin):
    def turn(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    return tuple(x * cos[:, None] + turn(x) * sin[:, None] for x in (q, k))


def only_first(count, axis):
    def function(q, k, cos, sin):
        first, rest = ((slice(None),) * axis + (s,) for s in (slice(count), slice(count, None)))
        pairs = zip(rope(q, k, cos, sin), (q, k), strict=True)
        return tuple(torch.cat((new[first], old[rest]), axis) for new, old in pairs)

    return function


ROTATIONS = {
    "first tokens": (only_first(6, 2), False),
    "first features": (only_first(64, 3), False),
    "interleaved": (interleaved, True),
    "backwards": (lambda q, k, cos, sin: rope(q, k, cos, -sin), False),
    "queries alone": (lambda q, k, cos, sin: (rope(q, k, cos, sin)[0], k), False),
    "swapped": (lambda q, k, cos, sin: rope(k, q, cos, sin), False),
    "scaled": (lambda q, k, cos, sin: rope(q * 1.001, k, cos, sin), False),
    "no sine": (lambda q, k, cos, sin: (q * cos[:, None], rotate_half(k)), False),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotation_is_right_or_unfused(monkeypatch, calls, name):
    function, is_fused = ROTATIONS[name]
    monkeypatch.setattr(blocks, "rope", function)
    models = versions(Attention())
    assert_as_close(models, lambda model: model(4 * sample(), *tables(sample(), 8)))
    assert calls["rotate"] == is_fused
    assert ("rotary embedding: " in bs.nn.summary(models[2])) != is_fused


SOURCE = """
import torch
class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    def forward(self, x):
        return torch.add(self.a(x), self.b(x))
"""


def test_a_class_without_source_keeps_its_forward(calls):
    exec(SOURCE, names := {})
    models = versions(names["Pair"]())
    assert_as_close(models)
    assert not calls
    assert "the source of its forward is not available" in bs.nn.summary(models[2])


def test_a_file_that_changed_since_its_import_is_not_believed(tmp_path, calls):
    path = tmp_path / "edited.py"
    path.write_text(SOURCE)
    model = load(path).Pair()
    path.write_text(SOURCE.replace("add", "sub"))
    models = versions(model)
    assert_as_close(models)
    assert not calls
    assert "is not what was loaded" in bs.nn.summary(models[2])


def test_a_cell_of_a_notebook(monkeypatch, calls):
    entry = len(SOURCE), None, SOURCE.splitlines(keepends=True), "<cell>"
    monkeypatch.setitem(linecache.cache, "<cell>", entry)
    exec(compile(SOURCE.replace("import torch", ""), "<cell>", "exec"), names := {"torch": torch})
    assert_as_close(versions(names["Pair"]()))
    assert calls == {"project2": 1}


def fake_mode():
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        fake_mode,
    ],
)
def test_recognition_disturbs_nothing_and_is_not_disturbed(calls, context):
    for confirm in norms._confirm, mlps._confirm, rotations._confirm, forwards._fusion:
        confirm.cache_clear()
    model, seen = Block(), []
    model.other = MLPS["dropout"][0]()
    state = torch.get_rng_state()
    hook = nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1))
    with hook, context(), warnings.catch_warnings():
        warnings.filterwarnings("error", module="torch")
        bs.nn.convert(model)
    assert not seen and torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    model(sample())
    assert calls == WHOLE_BLOCK
