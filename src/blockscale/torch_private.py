"""Every private name of torch that blockscale uses, so that a new release is checked in one place.

Each has no public equivalent, or one that slows a warm call. A name that torch has is bound
directly. One that it lacks raises when it is used, and not when blockscale is imported.
"""

import inspect
import pkgutil
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Sizes = tuple[int, ...]
_Allocate = Callable[[_Sizes, _Sizes, torch.dtype], Tensor]


def _missing_error(name: str | None) -> RuntimeError:
    return RuntimeError(f"blockscale needs {name}, which torch {torch.__version__} does not have")


class _Missing:
    """Stands for a function, a class or an operator that this release of torch lacks."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _missing_error(self.name)

    __eq__ = __instancecheck__ = __call__
    __hash__ = object.__hash__


def _find(path: str) -> Any:
    """The object at `module:attribute`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _Missing(path.replace(":", "."))


#: Whether the CPU has instructions for products of bf16.
cpu_multiplies_bf16: Callable[[], bool] = _find("torch.cpu:_is_avx512_bf16_supported")

# Tracing

dispatch_mode_count: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack")
TorchDispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode")
#: A context within which no dispatch mode is active.
without_dispatch_modes: Callable[[], Any] = _find(
    "torch.utils._python_dispatch:_disable_current_modes"
)
#: `torch.jit.is_tracing` takes twice as long, and every call asks.
is_jit_tracing: Callable[[], bool] = _find("torch._C:_is_tracing")
#: Whether the call is under `vmap`, `grad` or another transform of `torch.func`.
has_func_transforms: Callable[[], bool] = _find("torch._C:_are_functorch_transforms_active")
#: `TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check(*others)`
#: compares types, dtypes, devices, shapes and strides in C++.
TensorGuards: Callable[..., Any] = _find("torch._C:_dynamo.guards.TensorGuards")
_disable_dynamo = _find("torch._compile:_disable_dynamo")


def disable_dynamo(function: _Function) -> _Function:
    """`torch.compiler.disable`, without the seconds that importing Dynamo takes until a call."""
    is_missing = isinstance(_disable_dynamo, _Missing)
    disabled: _Function = _disable_dynamo if is_missing else _disable_dynamo(function)
    return disabled


def _exporting_flag() -> bool:
    flag: bool = torch.compiler._is_exporting_flag  # type: ignore[attr-defined, unused-ignore]
    return flag


#: In torch 2.11, the public function is true under `torch.compile` too. The flag that tells the two
#: apart was removed only after that was mended.
is_exporting: Callable[[], bool] = (
    _exporting_flag if "_is_exporting_flag" in vars(torch.compiler) else torch.compiler.is_exporting
)


def without_compile_wrapper(model: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or `model` if it is no such wrapper."""
    return getattr(model, "_orig_mod", model)


# Pytrees

GetAttrKey: Callable[[str], Any] = _find("torch.utils._pytree:GetAttrKey")
tree_leaves: Callable[[Any], list[Any]] = _find("torch.utils._pytree:tree_leaves")
tree_map_only: Callable[[type, Callable[[Any], Any], Any], Any]
tree_map_only = _find("torch.utils._pytree:tree_map_only")
_register_pytree_node = _find("torch.utils._pytree:register_pytree_node")


def register_pytree_node(kind: type, *functions: Any, **options: Any) -> None:
    """Runs at import, so it only warns if torch lacks the function."""
    if isinstance(_register_pytree_node, _Missing):
        error = _missing_error(_register_pytree_node.name)
        warnings.warn(f"{error}; torch cannot trace a {kind.__name__}", stacklevel=2)
    else:
        _register_pytree_node(kind, *functions, **options)


# Memory. Inductor's generated code calls these. They take tuples of plain ints, and skip the
# dispatcher, so no mode or tracer sees them.

empty_strided_cpu: _Allocate = _find("torch._C:_dynamo.guards._empty_strided_cpu")
#: Allocates on the current device.
empty_strided_cuda: _Allocate = _find("torch._C:_dynamo.guards._empty_strided_cuda")
#: `alias(tensor, shape, strides, offset)` is an unchecked `as_strided` that autograd does not see.
#: The offset counts from the tensor's first element.
alias: Callable[[Tensor, _Sizes, _Sizes, int], Tensor]
alias = _find("torch._C:_dynamo.guards._reinterpret_tensor")


def share_storage(a: Tensor, b: Tensor) -> bool:
    """Dynamo cannot compare storages, and a view has no `_base` in inference mode."""
    if not torch.compiler.is_compiling():
        return a.untyped_storage() is b.untyped_storage()
    return (a if a._base is None else a._base) is (b if b._base is None else b._base)


# CUDA, which a build for CPUs lacks

#: `torch.cuda.current_device` without its check that CUDA is initialised.
current_device: Callable[[], int] = _find("torch._C:_cuda_getDevice")
#: The handle of a device's current stream. `torch.cuda.current_stream` builds an object.
current_raw_stream: Callable[[int], int] = _find("torch._C:_cuda_getCurrentRawStream")
#: `torch.cuda.is_current_stream_capturing` without its wrapper. A list's launch asks twice.
is_capturing: Callable[[], bool] = _find("torch._C:_cuda_isCurrentStreamCapturing")
#: The module that warms up and records the CUDA graphs of `torch.compile`.
CUDA_GRAPH_MODULE = "torch._inductor.cudagraph_trees"
_has_thread_local = _find("torch._C:_is_key_in_tls")
_thread_local = _find("torch._C:_get_obj_in_tls")


def cuda_graph_stream(device_index: int) -> int | None:
    """The handle of the stream on which `torch.compile` warms up and records CUDA graphs."""
    key = "tree_manager_containers"  # kept for each thread and its backward passes
    container = _thread_local(key).get(device_index) if _has_thread_local(key) else None
    manager = container and container.tree_manager
    return None if manager is None else int(manager.stream.cuda_stream)


def extension_path() -> str:
    """The file of torch's C extension, through which `ctypes` reaches the libraries it loaded."""
    return str(torch._C.__file__)


# Autograd

#: Tells autograd that a kernel has written these tensors. `torch.autograd.graph.increment_version`
#: takes more than twice as long.
mark_written: Callable[[Sequence[Tensor]], None] = _find("torch._C:_increment_version")
#: A count that every write in place raises. An inference tensor has none.
version_of: Callable[[Tensor], int] = _find("torch:Tensor._version.__get__")
#: Whether these are the zeros without memory that some gradients are, such as that of `sgn`.
is_zero_tensor: Callable[[Tensor], bool] = _find("torch:Tensor._is_zerotensor")
#: The node whose backward is running, or `None`.
current_autograd_node: Callable[[], object] = _find("torch._C:_current_autograd_node")
#: The number of the backward pass that is running.
current_graph_task: Callable[[], int] = _find("torch._C:_current_graph_task_id")
#: Has a function called when that pass ends, on the streams of its caller.
after_backward: Callable[[Callable[[], None]], None]
after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
#: False in the forward of an `autograd.Function`, and in inference mode.
is_forward_grad_enabled: Callable[[], bool] = _find("torch._C:_is_fwd_grad_enabled")
_top_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
_pop_hooks = _find("torch._C:_autograd._pop_saved_tensors_default_hooks")
_push_hooks = _find("torch._C:_autograd._push_saved_tensors_default_hooks")
_CheckpointFrame = _find("torch.utils.checkpoint:_CheckpointFrame")


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` outside `torch.func`. torch 2.11 spends 10 µs in Python on the way to it."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def is_in_dual_level() -> bool:
    """Whether tensors may carry tangents. `forward_ad.unpack_dual` takes several times as long."""
    try:
        return forward_ad._current_level >= 0
    except AttributeError:
        raise _missing_error("torch.autograd.forward_ad._current_level") from None


def checkpoint_frames() -> Iterator[object]:
    """For each non-reentrant checkpoint that this call is in, the object that its runs share."""
    hooks = []
    while (pair := _top_hooks(True)) is not None:
        hooks.append(pair)
        _pop_hooks()  # only the top of the stack can be read
    for pair in reversed(hooks):
        _push_hooks(*pair)
    for pack, _ in hooks:
        if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
            for cell in inspect.unwrap(pack).__closure__ or ():
                value = cell.cell_contents
                value = value() if isinstance(value, weakref.ref) else value
                if isinstance(value, _CheckpointFrame):
                    yield value


# Operators

#: `F.scaled_mm` only turns enums into numbers before this, and takes longer than a launch.
scaled_mm: Callable[..., Tensor] = _find("torch:_scaled_mm_v2")
#: `wait_tensor(all_reduce(tensor, "max", group_name))` is the form that compilers trace.
all_reduce: Callable[[Tensor, str, str], Tensor] = _find("torch:ops._c10d_functional.all_reduce")
wait_tensor: Callable[[Tensor], Tensor] = _find("torch:ops._c10d_functional.wait_tensor")
foreach_copy: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = _find("torch:_foreach_copy_")
foreach_norm: Callable[[Sequence[Tensor]], Sequence[Tensor]] = _find("torch:_foreach_norm")
#: `foreach_unscale(tensors, found_inf, factor)` is the kernel of `GradScaler.unscale_`.
foreach_unscale: Callable[[Sequence[Tensor], Tensor, Tensor], None]
foreach_unscale = _find("torch:_amp_foreach_non_finite_check_and_unscale_")

# Tensor subclasses

#: `(cls, shape, strides, offset, *, dtype, device, ...)` gives a tensor that has no memory.
make_wrapper_subclass: Callable[..., Any] = _find("torch:Tensor._make_wrapper_subclass")
#: As a class's `__torch_function__`, it leaves all operations to `__torch_dispatch__`.
no_torch_function: Any = _find("torch._C:_disabled_torch_function_impl")
#: What `__torch_dispatch__` gets for `Tensor.to`, and for a `reshape` that has copied.
to_copy_op: object = _find("torch:ops.aten._to_copy.default")
unsafe_view_op: object = _find("torch:ops.aten._unsafe_view.default")


def schema_of(operator: Any) -> torch.FunctionSchema:
    try:
        schema: torch.FunctionSchema = operator._schema
    except AttributeError:
        raise _missing_error("OpOverload._schema") from None
    return schema


# Modules and optimizers


def has_hooks(*modules: torch.nn.Module) -> bool:
    """Whether a call of any of these would run a forward or backward hook, global ones included."""
    try:
        for module in modules:
            if (
                module._forward_pre_hooks
                or module._forward_hooks
                or module._backward_pre_hooks
                or module._backward_hooks
            ):
                return True
        return bool(
            torch_module._global_forward_pre_hooks
            or torch_module._global_forward_hooks
            or torch_module._global_backward_pre_hooks
            or torch_module._global_backward_hooks
        )
    except AttributeError as error:
        raise _missing_error(error.name) from None


def children_of(module: torch.nn.Module) -> Any:
    """By name. Reading a child as an attribute takes several times as long."""
    return module._modules


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


#: For eager calls. It is no Python function, since each packed layer asks for each token.
buffers_and_parameters: Callable[[torch.nn.Module], tuple[dict[str, Any], dict[str, Any]]]
buffers_and_parameters = attrgetter("_buffers", "_parameters")


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


#: An attribute that FSDP sets on each module whose parameters it shards.
FSDP_MARK = "_is_fsdp_managed_module"


def scaler_state(scaler: Any, optimizer: object) -> tuple[Tensor | None, list[Tensor]]:
    """A `GradScaler`'s scale, or `None` after `unscale_`, and its `found_inf` of each device."""
    try:
        is_scaled = scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY"
        find_inf = scaler._check_inf_per_device if is_scaled else scaler._found_inf_per_device
        scale = scaler._get_scale_async() if is_scaled else None
    except AttributeError as error:
        raise _missing_error(f"GradScaler.{error.name}") from None
    return scale, list(find_inf(optimizer).values())
