"""A fused block after its user has changed it, copied it, compiled it or reverted it."""

import copy
import functools
import pickle
import pickletools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import blockscale as bs
from blockscale.nn.models.fusing import stacks
from tests.support import blocks
from tests.support.blocks import (
    INNER,
    MLP,
    WHOLE_BLOCK,
    WIDTH,
    Attention,
    Block,
    Norm,
    assert_as_close,
    results,
    sample,
    shard,
    versions,
)
from tests.support.nn import assert_all_equal, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:the recipe .* is emulated")

#: For each module of a `Block`, the fused steps that remain once it must be called.
REMAINING = {
    "norm1": {"norm": 1, "project3": 1, "rotate": 1, "silu+norm": 1},
    "attention": {"norm": 1, "project3": 1, "rotate": 1, "silu+norm": 1},
    "attention.k": {"norm": 1, "rotate": 1, "silu+norm": 1},
    "attention.o": WHOLE_BLOCK,
    "norm2": {"project3+norm": 1, "rotate": 1, "norm": 1, "silu": 1},
    "mlp": {"project3+norm": 1, "rotate": 1, "norm": 1, "silu": 1},
    "mlp.up": {"project3+norm": 1, "rotate": 1, "norm": 1},
    "mlp.act": {"project3+norm": 1, "rotate": 1, "norm": 1},
    "mlp.down": {"project3+norm": 1, "rotate": 1, "norm": 1},
}


class Negated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *rest):
        return self.inner(-x, *rest)


def pre_hook(model, name):
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: (-args[0], *args[1:]))


def backward_hook(model, name):
    def negate(module, grads):
        return (-grads[0],)

    model.get_submodule(name).register_full_backward_pre_hook(negate)


def own_forward(model, name):
    module = model.get_submodule(name)
    module.forward = lambda x, *rest, inner=module.forward: inner(-x, *rest)


def wrap(model, name):
    model.set_submodule(name, Negated(model.get_submodule(name)))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("change", [pre_hook, backward_hook, own_forward, wrap])
@pytest.mark.parametrize("name", REMAINING)
def test_a_changed_child_is_never_passed_over(calls, name, change):
    models = versions(Block())
    for model in models:
        change(model, name)
    assert_as_close(models)
    assert calls == REMAINING[name]
    assert ("Not fused" in bs.nn.summary(models[2])) == (name != "attention.o")


def test_global_hooks_see_every_module():
    model, seen = bs.nn.convert(Block()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(sample())
    assert len(seen) == len(set(seen)) and set(seen) == set(model.modules())


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (Norm, "forward", lambda self, x: x * self.weight),
        (Norm, "_scale", lambda self, x: 3.0),
        (MLP, "forward", lambda self, x: self.down(self.up(x) - self.gate(x))),
        (nn.SiLU, "forward", lambda self, x: -x),
        (Attention, "forward", lambda self, x, cos, sin: self.o(x * 3)),
        (Block, "forward", lambda self, x: self.mlp(x)),
        (blocks, "rope", lambda q, k, cos, sin: (q * 9, k)),
        (blocks, "rotate_half", lambda x: x * 9),
    ],
)
def test_code_that_is_patched_later_runs(monkeypatch, owner, name, value):
    models = versions(Block())
    monkeypatch.setattr(owner, name, value)
    assert_as_close(models)
    assert "Not fused" in bs.nn.summary(models[2])


@pytest.mark.parametrize("name", ["norm1", "attention", "mlp"])
def test_a_patch_of_the_fused_class_gets_tensors(monkeypatch, name):
    models = versions(Block())
    module = models[2].get_submodule(name)
    inner, seen = type(module).forward, []
    patch = lambda self, x, *rest: seen.append(type(x)) or inner(self, x, *rest)  # noqa: E731
    monkeypatch.setattr(type(module), "forward", patch)
    assert_as_close(models)
    assert set(seen) == {torch.Tensor}


class Positive(nn.Module):
    def forward(self, weight):
        return weight.exp()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.norm1, "eps", 10.0),
        lambda model: setattr(model.norm2, "_scale", lambda x: 3.0),
        lambda model: setattr(model.mlp, "act", nn.Tanh()),
        lambda model: nn.utils.parametrize.register_parametrization(
            model.norm1, "weight", Positive()
        ),
    ],
)
def test_a_changed_attribute_counts(change):
    models = versions(Block())
    for model in models:
        change(model)
    assert_as_close(models)
    assert "Not fused" in bs.nn.summary(models[2])


def test_an_attribute_of_the_activation_counts(calls):
    model = MLP()
    model.act = nn.GELU()
    bs.nn.convert(model)(sample())
    model.act.approximate = "tanh"
    model(sample())
    bs.nn.convert(model)(sample())
    assert calls == {"gelu": 1, "gelu_tanh": 1}


def test_an_attribute_that_was_absent_counts(calls):
    class Scaled(MLP):
        def forward(self, x):
            return super().forward(x) * getattr(self, "factor", 1)

    model = bs.nn.convert(Scaled())
    y = model(sample())
    model.factor = -1
    assert relative_error(model(sample()), -y) < 0.02 and calls == {"silu": 1}


FACTOR = 1.0


def gated(gate, up):
    return nn.functional.silu(gate) * up * FACTOR


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("changed", ["FACTOR", "gated", "closure"])
def test_a_changed_global_counts(monkeypatch, changed, is_compiled):
    class Scaled(MLP):
        def forward(self, x):
            return self.down(gated(self.gate(x), self.up(x))) * sign

    sign = 1
    models = versions(Scaled())
    if is_compiled:
        torch.compiler.reset()
        models[2].compile(backend="aot_eager", fullgraph=True)
    assert_as_close(models)
    assert "gated MLP (1)" in bs.nn.summary(models[2])
    if changed == "closure":
        sign = -1
    else:
        monkeypatch.setitem(globals(), changed, {"FACTOR": -1.0, "gated": torch.sub}[changed])
    assert_as_close(models)
    assert "a global has changed" in bs.nn.summary(models[2])


def test_a_norm_runs_its_own_code_on_what_the_kernel_does_not_take(calls):
    exact, _, fused = versions(Block())
    for x in sample().double(), sample()[..., :1]:
        assert torch.equal(fused.norm1(x), exact.norm1(x))
    assert torch.equal(torch.vmap(fused.norm1)(sample()), exact.norm1(sample()))
    with FlopCounterMode(display=False):
        assert torch.equal(fused.norm1(sample()), exact.norm1(sample()))
    assert not calls


def test_fp32_parameters_under_autocast_stay_fused(native, calls):
    def run(model):
        with torch.autocast(native, torch.bfloat16):
            return model(sample(native, torch.bfloat16))

    assert_as_close(versions(Block().to(native)), run)
    assert calls == WHOLE_BLOCK


def test_without_autocast_a_wider_norm_gives_its_dtype_to_the_layers(calls):
    _, unfused, fused = versions(Block())
    x = sample(dtype=torch.bfloat16)
    assert fused(x).dtype == unfused(x).dtype == torch.float32
    assert calls == {"norm": 1, "project3": 1, "rotate": 1, "silu+norm": 1}


def test_an_empty_batch():
    model = bs.nn.convert(Block())
    x = sample()[:0].requires_grad_()
    model.mlp(model.norm2(x)).sum().backward()
    assert x.grad.shape == x.shape and not model.norm2.weight.grad.any()


def test_skipping_one_projection_leaves_the_others_in_one_gemm(calls):
    models = versions(Block(), skip=["attention.k", "mlp.up"])
    assert_as_close(models)
    assert calls == {"norm": 2, "project2": 1, "rotate": 1}
    assert list(stacks(models[2])) == [(models[2].attention.q, models[2].attention.v)]
    assert "one GEMM for q, k, v: k is not converted (1)" in bs.nn.summary(models[2])


def test_a_skipped_block_is_untouched():
    model = bs.nn.convert(nn.Sequential(Block(), Block(), Norm()), skip="1")
    assert [type(m) for m in model[1].modules()] == [type(m) for m in Block().modules()]
    assert type(model[2]) is not Norm and isinstance(model[2], Norm)


def test_stacks_are_those_of_the_present():
    model = bs.nn.convert(Block())
    attention, mlp = model.attention, model.mlp
    assert list(stacks(model)) == [(attention.q, attention.k, attention.v), (mlp.gate, mlp.up)]
    attention.q.recipe = "fp8"
    pre_hook(model, "mlp.down")
    assert list(stacks(model)) == [(attention.k, attention.v)]


def test_summary_tells_the_present_state():
    model = bs.nn.convert(nn.Sequential(Block(), Block()))
    pre_hook(model, "1.mlp.up")
    text = bs.nn.summary(model)
    assert [line.strip() for line in text[text.index("Fused:") :].splitlines()] == [
        "Fused:",
        *("RMS norm inside the next cast (3)", "*"),
        *("RMS norm (4)", "*.norm1", "*.norm2"),
        *("one GEMM for q, k, v (2)", "*.attention"),
        *("rotary embedding (2)", "*.attention"),
        *("gated MLP (1)", "0.mlp"),
        "Not fused:",
        *("RMS norm inside the next cast: up has hooks (1)", "1"),
        *("gated MLP: up has hooks (1)", "1.mlp"),
    ]
    text = bs.nn.summary(bs.nn.convert(model, fuse=False))
    assert "Fused:" not in text and "gated MLP: convert has not fused it (2)" in text


def described(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


def test_converting_twice_and_then_without_fusing(calls):
    _, unfused, fused = versions(Block())
    once = described(fused)
    assert described(bs.nn.convert(fused)) == once
    assert described(bs.nn.convert(fused, fuse=False)) == described(unfused)
    assert torch.equal(fused(sample()), unfused(sample())) and not calls


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_has_its_own_weights(calls, duplicate):
    model = bs.nn.convert(Block())
    twin, expected = duplicate(model), model(sample())
    nn.init.zeros_(model.attention.v.weight)
    calls.clear()
    assert torch.equal(twin(sample()), expected) and calls == WHOLE_BLOCK
    assert described(twin) == described(model) and repr(twin) == repr(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("name", ["mlp", "attention.q"])
def test_a_copy_of_a_child_that_refers_to_its_parent(calls, duplicate, name):
    model = bs.nn.convert(Block())
    model.get_submodule(name).parents = [model]
    (twin,) = duplicate(model.get_submodule(name)).parents
    assert "recognised at its first eager call" in bs.nn.summary(twin)
    assert torch.equal(twin(sample()), model(sample()))
    calls.clear()
    twin(sample())
    assert calls == WHOLE_BLOCK


def test_a_pickle_holds_no_conclusions(monkeypatch, calls):
    data = pickle.dumps(bs.nn.convert(Block()))
    names = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    assert {name for name in names if "nn.blocks" in name} == {"blockscale.nn.blocks.fused"}
    monkeypatch.setattr(MLP, "forward", lambda self, x: self.down(self.gate(x) - self.up(x)))
    pickle.loads(data)(sample())
    assert calls == {"project3+norm": 1, "rotate": 1, "norm": 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(reentrant):
    model, x = bs.nn.convert(Block(), "fp8"), sample().requires_grad_()
    recomputed = results(model, lambda m: checkpoint(m, x, use_reentrant=reentrant))
    assert_all_equal(recomputed.values(), results(model, lambda m: m(x)).values())


@pytest.mark.parametrize("name", [*REMAINING, "gated.down"])
@pytest.mark.filterwarnings("ignore:a submodule of this GatedMLP")
def test_a_hook_may_be_removed_before_a_checkpoints_backward(name):
    model = bs.nn.convert(Block(), "fp8")
    model.gated = bs.nn.GatedMLP(WIDTH, INNER)

    def hooked(run):
        with model.get_submodule(name).register_forward_hook(lambda *_: None):
            return run(lambda x: model.gated(model(x)), sample())

    expected = results(model, lambda _: hooked(lambda function, x: function(x)))
    recomputed = results(
        model, lambda _: hooked(functools.partial(checkpoint, use_reentrant=False))
    )
    assert_all_equal(recomputed.values(), expected.values())


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_delayed"])
def test_revert_leaves_nothing_behind(recipe):
    model = nn.Sequential(Block(), Block(), Norm())
    before, parameters, y = described(model), list(model.parameters()), model(sample())
    bs.nn.convert(model, recipe, skip="1.mlp")(sample()).sum().backward()
    assert bs.nn.revert(model) is model and described(model) == before
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(model(sample()), y)


@pytest.mark.filterwarnings("ignore:.*(cannot be quantized|stays unquantized)")
def test_revert_opens_the_encoders_fast_path_again():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, INNER, batch_first=True), 1)
    before = described(model)
    bs.nn.convert(bs.nn.convert(model))
    assert not model.use_nested_tensor and not model.layers[0].activation_relu_or_gelu
    assert described(bs.nn.revert(model)) == before
    assert model.use_nested_tensor and model.layers[0].activation_relu_or_gelu == 1


def test_revert_leaves_the_layers_that_torch_has_no_class_for():
    class Mine(bs.nn.Linear):
        pass

    packed = bs.nn.QuantizedLinear(bs.quantize(torch.randn(WIDTH, WIDTH), "mxfp8"))
    model = nn.Sequential(bs.nn.GatedMLP(WIDTH, INNER), packed, Mine(8, 8), bs.nn.Linear(8, 8))
    before = described(model)
    assert described(bs.nn.revert(model))[:-1] == before[:-1] and type(model[3]) is nn.Linear


def test_revert_under_a_forward_that_holds_the_old_one():
    exact, _, model = versions(Block())
    own_forward(model, "attention.q")
    before = described(model)
    with pytest.raises(ValueError, match=r"'attention\.q' has a forward of its own"):
        bs.nn.revert(model)
    assert described(model) == before
    del model.attention.q.forward
    for each in exact, model:
        own_forward(each, "attention")
    assert torch.equal(bs.nn.revert(model)(sample()), exact(sample()))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        bs.nn.revert("gpt2")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("is_sharded_first", [False, True])
def test_fsdp2_and_revert(one_rank, calls, is_sharded_first):
    exact, _, fused = versions(Block())
    names = "attention.o", "mlp", ""
    model = copy.deepcopy(exact)
    if is_sharded_first:
        bs.nn.convert(shard(model, names[1:]))
    else:
        shard(bs.nn.convert(model), names)
    y = model(sample())
    y.sum().backward()
    assert calls == REMAINING["mlp"] and relative_error(y, fused(sample())) < 0.02
    assert torch.equal(bs.nn.revert(model)(sample()), exact(sample()))
    assert isinstance(model.mlp, torch.distributed.fsdp.FSDPModule)
    bases = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    assert not any(name.startswith("blockscale") for name in bases)


@pytest.mark.slow
def test_tensor_parallel_layers_are_called(one_rank, calls):
    from torch.distributed.tensor import parallel

    _, unfused, model = versions(Block())
    plan = {f"attention.{name}": parallel.ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}": parallel.ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("attention.o", "mlp.down")}
    plan["norm2"] = parallel.SequenceParallel(use_local_output=True)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    y = parallel.parallelize_module(model, mesh, plan)(sample())
    assert relative_error(y, unfused(sample())) < 0.02 and calls == {"norm": 1, "rotate": 1}


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


@pytest.mark.slow
@pytest.mark.parametrize("container", [nn.Sequential, Checkpointed])
def test_compiled_whole(container):
    torch.compiler.reset()
    exact, unfused, fused = versions(container(Block(), Block()), "fp8")
    fused.forward = torch.compile(fused.forward, backend="aot_eager", fullgraph=True)
    assert_as_close((exact, unfused, fused))


@pytest.mark.slow
def test_many_compiled_layers_share_one_graph_and_notice_changes():
    torch.compiler.reset()
    graphs = []
    model = nn.ModuleList(Block() for _ in range(12))
    for block in model:  # as in Gemma, each layer has an object of its own
        del block.mlp.act
        block.mlp.act = functools.partial(nn.functional.gelu, approximate="tanh")
    assert "gated MLP (12)" in bs.nn.summary(bs.nn.convert(model, "fp8"))
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    for block in model:
        expected = block.forward(sample())
        block.compile(backend=backend, fullgraph=True)
        assert relative_error(block(sample()), expected) < 0.02
    assert len(graphs) == 1 and "rsqrt" in graphs[0].code
    block.mlp.act = functools.partial(nn.functional.elu, alpha=9.0)
    assert relative_error(block(sample()), block.forward(sample())) < 0.02 and len(graphs) == 2


@pytest.mark.slow
def test_a_child_that_is_compiled_alone_gets_a_tensor():
    torch.compiler.reset()
    models = versions(Block(), "fp8")
    for child in models[2].children():
        child.compile(backend="aot_eager", fullgraph=True)
    assert_as_close(models)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model = bs.nn.convert(Block(), "fp8").eval().requires_grad_(False)
    exported = torch.export.export(model, (sample(),), strict=strict).module()
    assert relative_error(exported(sample()), model(sample())) < 0.02
