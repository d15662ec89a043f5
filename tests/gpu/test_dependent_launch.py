"""Another library's kernel may read its weights before it waits for ours."""

import pytest
import torch

import blockscale as bs

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

pytestmark = pytest.mark.cuda


@triton.jit
def slow_producer(weight_ptr, nanoseconds):
    gdc_launch_dependents()
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        pass
    tl.store(weight_ptr, 1)


@triton.jit
def early_consumer(weight_ptr, seen_ptr):
    weight = tl.load(weight_ptr, volatile=True)
    gdc_wait()
    tl.store(seen_ptr, weight)


@pytest.mark.parametrize(
    "name", ["cast", "cast with a pass", "decode", "swizzle", "list", "few tokens", "many tokens"]
)
@pytest.mark.not_on("reference", "numba", "interpreter", "sm89", "sm80")
def test_the_next_kernel_never_runs_beside_the_previous_one(device, name):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs dependent launch")
    x = torch.randn(128, 128, device=device)
    q, tokens = bs.quantize(x, "mxfp8"), x.bfloat16()
    call = {
        "cast": lambda: bs.quantize(x, "mxfp8"),
        "cast with a pass": lambda: bs.quantize(x, "fp8"),
        "decode": lambda: bs.dequantize(q),
        "swizzle": lambda: bs.swizzle_scales(q.scales),
        "list": lambda: bs.multi_tensor.scale([x], 1.0),
        "few tokens": lambda: bs.matmul(tokens[:1], q),
        "many tokens": lambda: bs.matmul(tokens, q),
    }[name]
    for _ in range(3):  # the first round compiles
        weight, seen = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
        slow_producer[(1,)](weight, 20_000_000)
        call()
        early_consumer[(1,)](weight, seen, launch_pdl=True)
        assert seen.item() == 1
