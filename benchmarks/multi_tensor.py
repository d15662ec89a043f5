"""The list tables of docs/performance.md: `python benchmarks/multi_tensor.py > lists.json`."""

import functools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import blockscale as bs
import blockscale.testing
from blockscale.bench import figures, multi_tensor, timing
from blockscale.bench.cases import Case

WIDTH = 768
BLOCK = [n * WIDTH for n in (1, 1, 3 * WIDTH, 3, WIDTH, 1, 1, 1, 4 * WIDTH, 4, 4 * WIDTH, 1)]
LISTS = {
    "gpt2": (50257 * WIDTH, 1024 * WIDTH, *BLOCK * 12, WIDTH, WIDTH),
    "1000x4096": (4096,) * 1000,
}
FAMILIES = {"ours": bs.optim, "torch": torch.optim}
STORAGE = {
    "master_weights": True,
    "store_param_remainders": True,
    "moment_dtype": torch.bfloat16,
    "stochastic_rounding": True,
}


def kernels(op: str, sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    case = Case(op, (0, 0), bs.get_format("mxfp8"), dtype=dtype, sizes=tuple(sizes))
    return figures.kernel_figures(case, device, dtype == torch.float32)


def unaligned(op: str, sizes: Sequence[int], device: torch.device) -> float:
    call, _ = multi_tensor.workload(op, sizes, torch.float32, device, True, offset=1)
    return timing.kernel_times({op: [call] * 10}, device)[op]


def host(op: str, count: int, device: torch.device) -> dict[str, float]:
    make = functools.partial(multi_tensor.workload, op, [16] * count, torch.float32, device)
    return timing.host_times({"ours": make(True)[0], "torch": make(False)[0]}, device, 10)


def eager_us(step: Callable[[int], object], steps: int = 20) -> float:
    """Wall time of a step in a loop, the wait for the GPU included."""
    step(steps)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for number in range(steps):
        step(number)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / steps


def fresh_gradients(family: Any, sizes: Sequence[int], device: torch.device) -> float:
    """Every step has its gradients at addresses that no earlier step had."""
    params = [torch.randn(size, device=device) for size in sizes]
    pool, optimizer = (
        torch.randn(sum(sizes) + 4096, device=device),
        family.AdamW(params, fused=True),
    )
    grads = [pool[128 * number :][: sum(sizes)].split(sizes) for number in range(21)]

    def step(number: int) -> None:
        for param, grad in zip(params, grads[number], strict=True):
            param.grad = grad
        optimizer.step()

    return eager_us(step)


def reallocated_gradients(family: Any, sizes: Sequence[int], device: torch.device) -> float:
    """Every step frees its gradients, and takes new ones from torch's allocator."""
    params = [torch.randn(size, device=device) for size in sizes]
    optimizer = family.AdamW(params, fused=True)

    def step(number: int) -> None:
        optimizer.zero_grad()
        for param, grad in zip(params, torch._foreach_neg(params), strict=True):
            param.grad = grad
        optimizer.step()

    return eager_us(step)


def under_grad_scaler(sizes: Sequence[int], device: torch.device) -> dict[str, float]:
    """Kernel time of AdamW's step, with the same scale given to it and given by `GradScaler`."""
    params = [torch.randn(size, device=device) for size in sizes]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer, scaler = bs.optim.AdamW(params), torch.amp.GradScaler()
    scale = scaler.scale(torch.ones((), device=device))

    def scaled() -> None:
        scaler.step(optimizer)
        scaler.update()

    direct = functools.partial(optimizer.step, grad_scale=scale)
    return timing.kernel_times({"grad_scale": [direct] * 5, "scaler": [scaled] * 5}, device)


def adamw_with(sizes: Sequence[int], device: torch.device, **options: Any) -> float:
    """Kernel time of AdamW's step on bf16 parameters."""
    params = [torch.randn(size, dtype=torch.bfloat16, device=device) for size in sizes]
    for param in params:
        param.grad = torch.randn_like(param)
    step = bs.optim.AdamW(params, **options).step
    return timing.kernel_times({"step": [step] * 10}, device)["step"]


def extra_bytes(sizes: Sequence[int], device: torch.device) -> int:
    """The peak of a first clipped step, beyond parameters, gradients and state."""
    params = [torch.ones(size, device=device, requires_grad=True) for size in sizes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = bs.optim.AdamW(params, max_grad_norm=1.0)
    optimizer.init_state()
    with bs.testing.use_backend("triton"):  # forgets the plans, so that tables are built
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        optimizer.step(grad_scale=2.0)
        return torch.cuda.max_memory_allocated() - before


def main() -> None:
    device, report = torch.zeros(1, device="cuda").device, {}
    for name, sizes in LISTS.items():
        operations = multi_tensor.OPERATIONS
        report[name] = {
            "extra_bytes": extra_bytes(sizes, device),
            "fp32": {op: kernels(op, sizes, torch.float32, device) for op in operations},
            "bf16": {op: kernels(op, sizes, torch.bfloat16, device) for op in operations},
            "unaligned_us": {op: unaligned(op, sizes, device) for op in operations},
            "host_us": {op: host(op, len(sizes), device) for op in operations},
            "fresh_us": {who: fresh_gradients(f, sizes, device) for who, f in FAMILIES.items()},
            "reallocated_us": {
                who: reallocated_gradients(f, sizes, device) for who, f in FAMILIES.items()
            },
            "grad_scaler_us": under_grad_scaler(sizes, device),
            "storage_us": {k: adamw_with(sizes, device, **{k: v}) for k, v in STORAGE.items()},
        }
    report["one tensor"] = {"host_us": {op: host(op, 1, device) for op in multi_tensor.OPERATIONS}}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
