"""What blockscale relies on in each private name of torch."""

import ast
import ctypes
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from blockscale import torch_private as private
from tests.support.helpers import needs_torchscript, zero_tensor

HOOKS = "forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"


def test_a_gradient_without_memory_shows():
    grad = zero_tensor(torch.ones(3))
    assert private.is_zero_tensor(grad) and not grad.data_ptr()
    assert not private.is_zero_tensor(grad.clone())


def test_dispatch_modes_are_counted():
    assert private.dispatch_mode_count() == 0
    with FlopCounterMode(display=False):
        assert private.dispatch_mode_count() == 1
        with private.without_dispatch_modes():
            assert private.dispatch_mode_count() == 0


@pytest.mark.slow
def test_a_modules_members_and_compilation_show():
    layer = torch.nn.Linear(2, 2, bias=False)
    assert private.children_of(torch.nn.Sequential(layer)) == {"0": layer}
    assert private.parameters_of(layer) == {"weight": layer.weight, "bias": None}
    layer.register_buffer("held", torch.ones(1))
    assert private.buffers_and_parameters(layer) == (
        {"held": layer.held},
        private.parameters_of(layer),
    )
    assert not private.is_compiled_in_place(layer)
    layer.compile(backend="eager")
    assert private.is_compiled_in_place(layer)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    ("is_active", "run"),
    [
        pytest.param(
            private.is_jit_tracing,
            lambda f, x: torch.jit.trace(f, x, check_trace=False),
            marks=needs_torchscript,
        ),
        (private.has_func_transforms, lambda f, x: torch.vmap(f)(x)),
    ],
)
def test_tracers_show(is_active, run):
    seen = []
    run(lambda x: seen.append(is_active()) or x + 1, torch.ones(2))
    assert seen == [True] and not is_active()


def test_guards_compare_all_but_addresses():
    x = torch.ones(2, 2)
    guards = private.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    assert guards.check(x.clone())
    assert not any(map(guards.check, (x.t(), x[:1], x.half(), x.to("meta"), None)))


@pytest.mark.slow
def test_export_is_told_from_compilation():
    class Adds(torch.nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    x = torch.zeros(())
    assert Adds()(x) == torch.compile(Adds(), backend="eager", fullgraph=True)(x) == 0
    assert all(torch.export.export(Adds(), (x,), strict=s).module()(x) == 1 for s in (False, True))


@pytest.mark.slow
def test_dynamo_skips_a_disabled_function_and_wraps_a_module():
    is_traced = private.disable_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(())) == 0
    layer = torch.nn.ReLU()
    assert private.without_compile_wrapper(torch.compile(layer, backend="eager")) is layer
    assert private.without_compile_wrapper(layer) is layer


@pytest.mark.slow
def test_dynamo_traces_what_compiled_layers_call(one_rank):
    layer, group = torch.nn.ReLU(), torch.distributed.group.WORLD.group_name

    @torch.compile(backend="eager", fullgraph=True)
    def run(x):
        y = torch.empty_like(x)
        private.foreach_copy([y], [private.wait_tensor(private.all_reduce(x, "max", group))])
        return y + private.has_hooks(layer) + private.is_in_dual_level()

    assert run(torch.ones(1)) == 1


def test_a_registered_class_is_a_pytree_node():
    class Box(types.SimpleNamespace):
        pass

    private.register_pytree_node(Box, lambda box: ([box.x], None), lambda xs, _: Box(x=xs[0]))
    assert private.tree_leaves(private.tree_map_only(int, str, [Box(x=1), 2.0])) == ["1", 2.0]
    assert private.GetAttrKey("x").get(Box(x=1)) == 1


def test_allocation_takes_shape_strides_and_dtype(native):
    new = getattr(private, f"empty_strided_{native}")((3, 2), (1, 4), torch.int16)
    assert (new.shape, new.stride(), new.dtype) == ((3, 2), (1, 4), torch.int16)
    assert new.device.type == native


def test_an_alias_shares_memory_and_has_no_history():
    x = torch.arange(8.0, requires_grad=True)
    view = private.alias(x[1:], (2,), (3,), 2)
    assert view.tolist() == [3, 6] and view.data_ptr() == x[3].data_ptr() and not view.requires_grad


@pytest.mark.cuda
def test_the_current_device_and_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_device() == torch.cuda.current_device()
        assert private.current_raw_stream(private.current_device()) == stream.cuda_stream
        assert private.is_capturing() is torch.cuda.is_current_stream_capturing() is False


@pytest.mark.slow
def test_the_stream_of_compiled_cuda_graphs_is_found(monkeypatch):
    container = importlib.import_module(private.CUDA_GRAPH_MODULE).get_container(0)
    monkeypatch.setattr(container, "tree_manager", None)
    assert private.cuda_graph_stream(0) is None
    container.tree_manager = types.SimpleNamespace(stream=types.SimpleNamespace(cuda_stream=7))
    assert private.cuda_graph_stream(0) == 7 and private.cuda_graph_stream(99) is None


def test_the_extension_is_a_shared_library():
    assert ctypes.CDLL(private.extension_path()).PyInit__C


def test_a_marked_tensor_counts_as_written():
    x = torch.ones(2, requires_grad=True)
    y, version = x.square().sum(), private.version_of(x)
    private.mark_written([x])
    assert private.version_of(x) == version + 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_function_can_tell_its_forward_and_its_backward():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(not private.is_forward_grad_enabled())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(private.current_autograd_node() is ctx)
            return grad

    Probe.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [True, True]
    assert private.is_forward_grad_enabled() and private.current_autograd_node() is None


def test_a_dual_level_shows():
    with forward_ad.dual_level():
        assert private.is_in_dual_level()
    assert not private.is_in_dual_level()


@pytest.mark.slow
def test_a_recomputation_has_the_frame_of_its_first_run():
    seen = []

    def region(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            seen.append(set(private.checkpoint_frames()))
        return x.sin()

    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert len(seen[0]) == 1 and seen == [seen[0]] * 2 and not list(private.checkpoint_frames())


def test_scaled_mm_takes_the_numbers_of_enums():
    a = torch.ones(16, 16, device="meta").to(torch.float8_e4m3fn)
    scaling = [torch.ones((), device="meta")], [F.ScalingType.TensorWise.value], []
    product = private.scaled_mm(a, a.t(), *scaling, *scaling, None, torch.bfloat16)
    assert (product.shape, product.dtype) == ((16, 16), torch.bfloat16)


def test_plain_apply_records_the_function():
    class Doubling(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.plain_apply(Doubling)(x), x) == (2,)


def test_a_callback_runs_when_its_backward_pass_ends():
    def hook(_):
        tasks.append(private.current_graph_task())
        private.after_backward(lambda: gradients.append(x.grad.item()))

    x, tasks, gradients = torch.ones((), requires_grad=True), [], []
    x.register_hook(hook)
    for _ in range(2):
        (2 * x).backward()
    assert (gradients, len(set(tasks))) == ([2, 4], 2)


def test_all_reduce_takes_the_name_of_a_group(one_rank):
    x = torch.ones(2)
    result = private.all_reduce(x, "max", torch.distributed.group.WORLD.group_name)
    assert private.wait_tensor(result).equal(x) and result is not x


def test_operations_on_lists():
    tensors, found_inf = [torch.empty(2), torch.empty(1)], torch.zeros(())
    private.foreach_copy(tensors, [torch.tensor([3.0, 4.0]), torch.tensor([torch.inf])])
    private.foreach_unscale(tensors, found_inf, torch.tensor(2.0))
    assert found_inf == 1 and list(private.foreach_norm(tensors)) == [10, torch.inf]


def test_a_wrapper_subclass_gets_operators_with_schemas():
    seen = []

    class Wrapper(torch.Tensor):
        __torch_function__ = private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, operator, types, args, kwargs=None):
            seen.append(operator)
            return private.make_wrapper_subclass(cls, (2, 3), dtype=(kwargs or {}).get("dtype"))

    x = private.make_wrapper_subclass(Wrapper, (2, 3), (1, 2), 0, storage_size=0)
    assert x.untyped_storage().nbytes() == 0
    x.half(), x.reshape(6)
    assert seen == [private.to_copy_op, torch.ops.aten.clone.default, private.unsafe_view_op]
    schema = private.schema_of(torch.ops.aten.add_.Tensor)
    assert schema.name == "aten::add_" and schema.arguments[0].alias_info.is_write


@pytest.mark.parametrize("hook", HOOKS)
def test_every_kind_of_hook_shows(hook):
    layers = torch.nn.ReLU(), torch.nn.ReLU()
    for owner, name in ((layers[1], hook), (torch_module, f"module_{hook}")):
        with getattr(owner, f"register_{name}")(print):
            assert private.has_hooks(*layers)
        assert not private.has_hooks(*layers)


@pytest.mark.slow
def test_fsdp_marks_the_modules_that_it_shards(one_rank):
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    assert getattr(model[0], private.FSDP_MARK)


def test_a_scaler_tells_its_scale_until_it_has_unscaled():
    param, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = type("Optimizer", (), {"param_groups": [{"params": [param]}]})()
    scaler.scale(param * torch.inf).backward()
    assert private.scaler_state(scaler, optimizer) == (4, [1])
    scaler.unscale_(optimizer)
    assert private.scaler_state(scaler, optimizer) == (None, [1])


def test_a_missing_name_raises_when_it_is_used(monkeypatch):
    def lacking(path):
        raise AttributeError(path)

    with monkeypatch.context() as patch:
        patch.setattr(pkgutil, "resolve_name", lacking)
        bare = types.SimpleNamespace(**runpy.run_path(private.__file__))
    monkeypatch.delattr(forward_ad, "_current_level")
    monkeypatch.delattr(torch_module, "_global_forward_hooks")
    disabled = bare.disable_dynamo(print)
    uses = {
        "torch._C._increment_version": lambda: bare.mark_written([]),
        "aten._to_copy.default": lambda: torch.ops.aten.clone.default == bare.to_copy_op,
        "_CheckpointFrame": lambda: isinstance(0, bare._CheckpointFrame),
        "_disable_dynamo": disabled,
        "_current_level": bare.is_in_dual_level,
        "_global_forward_hooks": bare.has_hooks,
        "_schema": lambda: bare.schema_of(object()),
        "_per_optimizer_states": lambda: bare.scaler_state(object(), None),
    }
    for name, use in uses.items():
        with pytest.raises(RuntimeError) as raised:
            use()
        assert f"{name}, which torch {torch.__version__} does not have" in str(raised.value)
    with pytest.warns(UserWarning, match="register_pytree_node, which torch"):
        bare.register_pytree_node(complex, None, None)


#: Deletes each bound name from torch, but for those that torch itself needs to register an op.
WITHOUT_NAMES = """
import pkgutil, re, sys, torch
paths = re.findall(r'_find\\("(.*)"\\)', open(sys.argv[1]).read())
deleted = []
for path in paths:
    module, _, attributes = path.partition(":")
    parent, _, name = attributes.rpartition(".")
    if attributes.startswith(("ops.", "Tensor.")):
        continue  # torch would find an op again, and a C type is immutable
    try:
        delattr(pkgutil.resolve_name(f"{module}:{parent}"), name)
    except AttributeError:
        continue  # a build for CPUs lacks it already
    deleted.append(path)
assert len(deleted) > 20, deleted
import blockscale, blockscale.te, blockscale.testing
assert not {"torch._dynamo", "torch.distributed.tensor"} & sys.modules.keys()
try:
    blockscale.quantize(torch.ones(32), "mxfp8")
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_the_package_imports_when_torch_lacks_the_names():
    command = [sys.executable, "-c", WITHOUT_NAMES, private.__file__]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"which torch {torch.__version__} does not have" in result.stdout


#: Hooks that subclasses override, and names that blockscale's classes have as well.
ALLOWED = {"_apply", "_load_from_state_dict", "_save_to_state_dict", "_buffers", "_values"}
OF_OTHER_OBJECTS = {"_orig_mod", "_schema", "_per_optimizer_states", private.FSDP_MARK}


def private_names_in(source):
    """Those on a path from a module of torch, and the attributes of its modules and tensors."""
    names = set(filter(re.compile("_[^_]").match, dir(torch.nn.Module()) + dir(torch.Tensor)))
    names = (names | OF_OTHER_OBJECTS) - ALLOWED
    nodes, roots, paths = list(ast.walk(ast.parse(source))), {"torch", "aten", "_aten"}, []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and re.match(r"torch\b", node.module or ""):
            roots |= {alias.asname or alias.name for alias in node.names}
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            imported = [alias for alias in node.names if re.match(r"torch\b", alias.name)]
            roots |= {alias.asname for alias in imported if alias.asname}
            paths += [alias.name for alias in imported]
        elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            paths.append(ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.append(node.value)
    from_torch = re.compile(rf"({'|'.join(roots)})(\.\w+)*\._[^\W_][\w.]*")
    return {p for p in paths if from_torch.fullmatch(p) or p.rpartition(".")[2] in names}


def test_no_other_module_has_a_private_name_of_torch():
    sample = "from torch import _C, fx as f\nf._a, torch.b._c, x._version, '_modules', x._mine"
    assert private_names_in(sample) == {"torch._C", "f._a", "torch.b._c", "x._version", "_modules"}
    module = Path(private.__file__)
    found = {
        str(path.relative_to(module.parent)): names
        for path in module.parent.rglob("*.py")
        if path != module and (names := private_names_in(path.read_text()))
    }
    assert not found


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_views_share_their_storage(is_compiled):
    def answers(x):
        y = x + 1
        pairs = (y, y), (y[1:], y), (y[1:], y[:1]), (y, x), (y[1:], x[1:])
        return [private.share_storage(a, b) for a, b in pairs]

    run = torch.compile(answers, fullgraph=True, backend="eager") if is_compiled else answers
    assert run(torch.ones(2)) == [True, True, True, False, False]
