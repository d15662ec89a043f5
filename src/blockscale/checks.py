"""Checks of arguments. Each error names the argument, what was given and what would work."""

import operator
from collections.abc import Sequence

import torch

from .formats import FLOAT_DTYPES, HADAMARD_POINTS, Format, check_takes
from .layouts import DIRECTIONS, SWIZZLE_OUTER, BufferSpec, Grouping, matrix_shape

#: Kernels count the rows of groups, with their padding, in 32 bits.
_MAX_GROUPED_ROWS = 2**31 - 256
#: Each row of tiles scans all the sizes, so the time grows with the square of their number.
MAX_GROUPS = 65536


def check_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    # Within a backward Dynamo cannot ask for the layout, and it traces dense tensors alone.
    is_dense = torch.compiler.is_dynamo_compiling() or tensor.layout == torch.strided
    if tensor.is_nested or not is_dense:
        kind = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a dense tensor, got {kind}")


def is_dtensor(tensor: torch.Tensor) -> bool:
    """By name, since the class takes most of a second to import."""
    return type(tensor).__name__ == "DTensor"


def check_float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}"
        )


def check_input(x: torch.Tensor, name: str = "x") -> None:
    check_dense(name, x)
    if is_dtensor(x):
        raise TypeError(f"{name} must be a plain tensor, got a DTensor; to_local() gives its shard")
    check_float_dtype(name + "'s dtype", x.dtype)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got rank 0; reshape it to (1,)")


def check_not_negated(name: str, tensor: torch.Tensor) -> None:
    """Kernels see memory, not a view's sign. Dynamo cannot ask, so there it waits for the run."""
    if not torch.compiler.is_dynamo_compiling() and tensor.is_neg():
        raise ValueError(f"{name} must not be a negated view; resolve_neg() gives a plain tensor")


def check_hadamard(hadamard: object, shape: Sequence[int], axis: int) -> None:
    if not (isinstance(hadamard, int) or (isinstance(hadamard, str) and hadamard == "unsigned")):
        raise TypeError(f"hadamard must be True, False or 'unsigned', got {hadamard!r}")
    length = matrix_shape(shape)[axis]
    if hadamard and length % HADAMARD_POINTS != 0:
        raise ValueError(
            f"hadamard=True needs a multiple of {HADAMARD_POINTS} elements along the blocks, got "
            f"{length} for {DIRECTIONS[axis]} blocks of shape {tuple(shape)}; pad it with zeros"
        )


def check_not_searched(format: Format, option: str) -> None:
    """A search picks each scale by the error of rounding the input itself to nearest."""
    check_takes(format, option, lambda other: not other.compares_scales)


def check_no_line_scales(format: Format, what: str) -> None:
    if format.has_line_scales:
        raise ValueError(f"{what} cannot take {format.name}; use nvfp4, with one tensor scale")


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on device {device}, got {tensor.device}")


def check_scalar(
    name: str, scalar: torch.Tensor, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """One element that kernels read on the device."""
    check_dense(name, scalar)
    check_dtype(name, scalar, dtypes)
    if scalar.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {tuple(scalar.shape)}")
    check_device(name, scalar, device)


def check_dtype(name: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {allowed}, got {tensor.dtype}")


def check_tensor(
    name: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    check_dense(name, tensor)
    check_dtype(name, tensor, dtypes)
    check_device(name, tensor, device)


def check_flag(name: str, flag: torch.Tensor, device: torch.device) -> None:
    check_scalar(name, flag, (torch.int32, torch.float32), device)


def check_group_sizes(sizes: torch.Tensor, device: torch.device, rows: int) -> None:
    check_dense("group_sizes", sizes)
    check_dtype("group_sizes", sizes, (torch.int32, torch.int64))
    if sizes.dim() != 1:
        raise ValueError(f"group_sizes must be a vector, got shape {tuple(sizes.shape)}")
    check_device("group_sizes", sizes, device)
    check_not_negated("group_sizes", sizes)
    if rows > _MAX_GROUPED_ROWS:
        raise ValueError(f"groups may have up to {_MAX_GROUPED_ROWS} rows in all, got {rows}")


def checked_grouping(
    sizes: torch.Tensor | None, device: torch.device, shape: Sequence[int]
) -> Grouping | None:
    """For the cast of a tensor of `shape`."""
    if sizes is None:
        return None
    rows = matrix_shape(shape)[0]
    check_group_sizes(sizes, device, rows)
    count = int(sizes.shape[0])
    if count > MAX_GROUPS:
        raise ValueError(f"a cast takes up to {MAX_GROUPS} groups, got {count}")
    if rows + SWIZZLE_OUTER * count > _MAX_GROUPED_ROWS:
        raise ValueError(
            f"{count} groups may have up to {_MAX_GROUPED_ROWS - SWIZZLE_OUTER * count} rows in "
            f"all, got {rows}"
        )
    return count, sizes.dtype


def check_buffer(name: str, buffer: torch.Tensor, spec: BufferSpec, device: torch.device) -> None:
    check_dense(name, buffer)
    if buffer.dtype != spec.dtype:
        allowed = " or ".join(dict.fromkeys([str(spec.view_dtype), str(spec.dtype)]))
        raise TypeError(f"{name} must have dtype {allowed}, got {buffer.dtype}")
    if tuple(buffer.shape) != spec.shape:
        raise ValueError(f"{name} must have shape {spec.shape}, got {tuple(buffer.shape)}")
    check_device(name, buffer, device)
    check_not_negated(name, buffer)
    if spec.free_strides == "rows":
        if buffer.stride(1) != 1 and buffer.shape[1] > 1 and buffer.shape[0] > 0:
            raise ValueError(f"{name} must have contiguous rows, got strides {buffer.stride()}")
    elif spec.free_strides == "none" and not buffer.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {buffer.stride()}")


def checked_shape(shape: Sequence[int], name: str = "shape") -> tuple[int, ...]:
    try:
        sizes = tuple(n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in shape)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, got {shape!r}") from None
    if not sizes or any(size < 0 for size in sizes):
        raise ValueError(f"{name} must have at least one size and no negative one, got {sizes}")
    return sizes


def check_list_like(name: str, items: object, model_name: str, model: Sequence[object]) -> None:
    """`items` must have an entry for each of `model`'s."""
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{name} must be a list, as {model_name} is, got {type(items).__name__}")
    if len(items) != len(model):
        raise ValueError(
            f"{name} must have {len(model)} items, as {model_name} has, got {len(items)}"
        )
