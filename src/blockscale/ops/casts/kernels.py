"""The kernel of each cast, decode and maximum, from the backend of its device.

Where a backend has no single kernel for a job, the job is split here: into a pass for the maxima
and a cast, into a function and a cast, or into a loop.
"""

from collections.abc import Sequence

import torch

from ... import forks, memory, reference, torch_private
from ...jobs import Addresses, Kernel
from ...jobs.casts import (
    AmaxJob,
    DelayedScaleJob,
    DequantizeJob,
    FusedJob,
    GroupedDequantizeJob,
    GroupedJob,
    QuantizeJob,
    QuantizeListJob,
)
from ..planning import backends
from . import loops


def plan_quantize(job: QuantizeJob, device: torch.device) -> Kernel | None:
    if job.is_empty:  # it still has a maximum, and the scales of whole tensors and rows
        has_scales = job.format.has_tensor_scale or not job.format.block_length
        return reference.plan_quantize(job) if has_scales else None
    first, backend = job.amax_pass(), backends.choose(device)
    if first and (first.per_line or len(first.results) > 1 or not backend.arch):
        return _after_amax_pass(first, job, device)
    if backend.arch:
        from ...gpu.casts import quantize as on_gpu

        if first:
            return on_gpu.plan_after_amax(first, job, device, backend.arch)
        return on_gpu.plan_quantize(job, device, backend.arch)
    if backend.is_numba:
        with forks.postponed:  # a forked child must not inherit half an import or a compilation
            from ...cpu import quantize as on_cpu

            return on_cpu.plan_quantize(job)
    return reference.plan_quantize(job)


def plan_amax(job: AmaxJob, device: torch.device) -> Kernel:
    if job.is_empty:
        return reference.plan_amax(job)
    backend = backends.choose(device)
    if backend.arch:
        from ...gpu.casts import amax as on_gpu

        return on_gpu.plan_amax(job, device, backend.arch)
    if backend.is_numba:
        with forks.postponed:
            from ...cpu import amax as on_cpu

            return on_cpu.plan_amax(job)
    return reference.plan_amax(job)


def plan_dequantize(job: DequantizeJob, device: torch.device) -> Kernel | None:
    if job.is_empty:
        return None
    backend = backends.choose(device)
    if backend.arch:
        from ...gpu.casts import dequantize as on_gpu

        return on_gpu.plan_dequantize(job, device, backend.arch)
    if backend.is_numba:
        with forks.postponed:
            from ...cpu import dequantize as on_cpu

            return on_cpu.plan_dequantize(job)
    return reference.plan_dequantize(job)


def plan_fused(job: FusedJob, device: torch.device) -> Kernel:
    backend = backends.choose(device)
    if backend.arch and not job.is_empty:
        from ...gpu.casts import fused as on_gpu
        from ...gpu.casts.fused_tile_rules import fits_one_kernel

        if not job.results or fits_one_kernel(job):
            return on_gpu.plan_fused(job, device, backend.arch)
    if job.results:
        return _in_two_steps(job, device)
    if backend.is_numba and not job.is_empty:
        with forks.postponed:
            from ...cpu import borrowed

            return borrowed.plan_fused(job)
    return reference.plan_fused(job)


def plan_delayed_scale(job: DelayedScaleJob, device: torch.device) -> Kernel:
    """For Triton alone. On any other backend the host reads the stored scale."""
    from ...gpu.casts import delayed

    arch = backends.choose(device).arch
    assert arch is not None
    return delayed.plan_delayed_scale(job, device, arch)


def plan_grouped(job: GroupedJob, device: torch.device) -> Kernel:
    if arch := backends.choose(device).arch:
        from ...gpu.casts import grouped

        return grouped.plan_grouped(job, device, arch)
    return loops.over_groups(plan_quantize, job, device)


def plan_grouped_dequantize(job: GroupedDequantizeJob, device: torch.device) -> Kernel | None:
    if job.is_empty:
        return None
    if arch := backends.choose(device).arch:
        from ...gpu.casts import grouped

        return grouped.plan_grouped_dequantize(job, device, arch)
    return loops.over_decoded_groups(plan_dequantize, job, device)


def plan_quantize_list(job: QuantizeListJob, device: torch.device) -> Kernel:
    arch = backends.choose(device).arch
    # These options leave no registers for a table's addresses, and are not bound by launches.
    # Line scales are too rare for kernels of their own.
    if arch and not (job.items[0].has_noise_or_hadamard or job.items[0].format.has_line_scales):
        from ...gpu.casts import lists

        return lists.plan_quantize_list(job, device, arch)
    return loops.over_list(plan_quantize, job, device)


def _after_amax_pass(first: AmaxJob, job: QuantizeJob, device: torch.device) -> Kernel:
    sizes, is_kept = first.sizes, job.options.maxima_out is not None
    find, cast = plan_amax(first, device), plan_quantize(job.with_maxima(len(sizes)), device)
    assert cast is not None
    new_maxima = memory.allocator((sum(sizes),), (1,), torch.float32, device)
    end = job.options_end
    place = end - is_kept  # the maxima are the last options

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        maxima = tensors[place] if is_kept else new_maxima()
        address = maxima.data_ptr()
        find((tensors[0], maxima, *tensors[end:]), [addresses[0], address, *addresses[end:]])
        given, at = list(tensors), list(addresses)
        if len(sizes) == 1:
            given[place:end], at[place:end] = (maxima,), (address,)
        else:
            head = torch_private.alias(maxima, (sizes[0],), (1,), 0)
            tail = torch_private.alias(maxima, (sizes[1],), (1,), sizes[0])
            given[place:end], at[place:end] = (head, tail), (address, address + 4 * sizes[0])
        cast(given, at)

    return kernel


def _in_two_steps(job: FusedJob, device: torch.device) -> Kernel:
    compute, cast = plan_fused(job.without_cast(), device), plan_quantize(job.as_cast(), device)
    options_end, inputs_end = job.options_end, job.inputs_end
    is_identity = job.function.name == "identity"

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        x, outputs = tensors[0], list(tensors[inputs_end:])
        if not (is_identity or job.function.values):
            outputs.insert(0, x.new_empty((job.rows, job.columns)))
        loops.run(compute, [x, *tensors[options_end:inputs_end], *outputs])
        loops.run(cast, [x if is_identity else outputs[0], *tensors[1:options_end]])

    return kernel
