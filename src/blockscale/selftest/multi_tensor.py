"""Multi-tensor operations and optimizers against the reference on the CPU."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import multi_tensor, optim
from ..formats import FLOAT_DTYPES
from ..testing import assert_same_bytes, use_backend

#: Whole chunks with a tail, nothing, and less than a chunk.
_SIZES = (20000, 0, 77)
_Run = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    runs: dict[str, _Run] = {
        "scale": lambda tensors: multi_tensor.scale(tensors, 0.3),
        "norm": lambda tensors: [multi_tensor.norm(tensors), multi_tensor.norms(tensors, math.inf)],
        "AdamW": functools.partial(_train, optim.AdamW, {"store_param_remainders": True}),
        "SGD": functools.partial(_train, optim.SGD, {"momentum": 0.9, "master_weights": True}),
    }
    for name, run in runs.items():
        for label, dtypes in (("fp32", [torch.float32]), ("mixed", FLOAT_DTYPES)):
            yield f"{name} {label}", functools.partial(_check, run, dtypes, name == "scale", device)
    yield "update_scales", functools.partial(_check, _update_scales, [torch.float32], True, device)


def _update_scales(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    histories = [tensor.abs() for tensor in tensors if len(tensor)]
    scales = [history.new_ones(()) for history in histories]
    multi_tensor.update_scales(histories, scales, "fp8", margin=1)
    return histories + scales


def _train(kind: Any, options: dict[str, Any], params: list[torch.Tensor]) -> list[torch.Tensor]:
    for param in params:
        param.grad = param.flip(0)
    optimizer = kind(params, lr=0.5, max_grad_norm=50.0, **options)
    for _ in range(2):
        optimizer.step(grad_scale=2.0)
    return params


def _check(run: _Run, dtypes: Sequence[torch.dtype], exact: bool, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(n, generator=generator).to(dtype) for dtype in dtypes for n in _SIZES]
    results = run([tensor.to(device, copy=True) for tensor in tensors])
    with use_backend("reference"):
        for result, expected in zip(results, run(tensors), strict=True):
            (assert_same_bytes if exact else torch.testing.assert_close)(result.cpu(), expected)
