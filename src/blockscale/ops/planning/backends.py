"""Chooses the backend for a device. Each family's `kernels.py` then imports its code."""

import importlib.util
import warnings
from typing import NamedTuple

import torch

NAMES = ("triton", "numba", "reference")
_PORTABLE_ARCH = 80


class Backend(NamedTuple):
    name: str
    #: For Triton: whose instructions and tiles to use. `choose` sets it for Triton alone.
    arch: int | None = None

    @property
    def is_numba(self) -> bool:
        return self.name == "numba"


#: Set by `blockscale.testing.use_backend` alone.
forced: Backend | None = None


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"unknown backend {name!r}; the backends are {', '.join(NAMES)}")


def choose(device: torch.device) -> Backend:
    if forced is None:
        return _native(device)
    if forced.name == "numba" and device.type != "cpu":
        raise ValueError(f"the numba backend needs tensors on the CPU, got {device}")
    if forced.name != "triton":
        return forced
    device_arch = _triton_arch(device)
    if forced.arch is not None and forced.arch > device_arch:
        raise ValueError(
            f"the path of sm_{forced.arch} cannot run on {device}, which has sm_{device_arch}"
        )
    return Backend("triton", forced.arch or device_arch)


def _native(device: torch.device) -> Backend:
    if device.type == "cpu":
        return Backend("numba")
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0):
        return Backend("triton", _triton_arch(device))
    warnings.warn(
        f"blockscale has kernels for CPUs and for NVIDIA GPUs from sm_80; on {device} it runs "
        "its reference in plain torch, which is many times slower",
        stacklevel=2,
    )
    return Backend("reference")


def _triton_arch(device: torch.device) -> int:
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError(
            "blockscale's GPU kernels need Triton 3.6 or later, which is not installed; "
            "run pip install 'triton>=3.6', or install a CUDA build of torch, which brings it"
        )
    from ...gpu.runtime import releases

    releases.check()
    from ...gpu.runtime import launch

    if launch.INTERPRETED:
        return _PORTABLE_ARCH
    if device.type != "cuda":
        raise ValueError(
            f"the triton backend needs a CUDA tensor, got one on {device}; to interpret it, "
            "set TRITON_INTERPRET=1 before Triton is imported"
        )
    arch = launch.device_arch(device)
    launch.check_target(arch)
    return arch
