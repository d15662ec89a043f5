import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils import _pytree as pytree

import blockscale as bs
from blockscale.testing import (
    Buffer,
    TestTensor,
    assert_same_bytes,
    reference_dequantize,
    reference_quantize,
)

DATA = Path(__file__).parents[1] / "data"
MXFP8_FORMATS = ("mxfp8", "mxfp8_e5m2")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
DIRECTIONS = ("rowwise", "columnwise")
LAYOUTS = ("linear", "swizzled")
CALLS = (*DIRECTIONS, "both", "both_transposed")

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


class Turn(NamedTuple):
    dtype: torch.dtype
    layout: str
    direction: str


#: The formats beyond `MXFP8_FORMATS`. Each mix of a format with a dtype, a layout, a call and a
#: class of shape is a compilation, so each format has one mix that tests keep to where they can.
TURNS = {
    "mxfp8_32x32": Turn(torch.float16, "swizzled", "columnwise"),
    "mxfp6": Turn(torch.float32, "linear", "rowwise"),
    "mxfp6_e3m2": Turn(torch.float16, "swizzled", "columnwise"),
    "mxfp4": Turn(torch.bfloat16, "linear", "rowwise"),
    "nvfp4": Turn(torch.bfloat16, "swizzled", "rowwise"),
    "nvfp4_16x16": Turn(torch.float16, "linear", "columnwise"),
    "nvfp4_4over6": Turn(torch.float32, "linear", "columnwise"),
    "fp8": Turn(torch.bfloat16, "linear", "rowwise"),
    "fp8_e5m2": Turn(torch.float16, "linear", "columnwise"),
    "fp8_row": Turn(torch.bfloat16, "linear", "rowwise"),
    "fp8_1x128": Turn(torch.bfloat16, "linear", "rowwise"),
    "fp8_128x128": Turn(torch.float32, "linear", "columnwise"),
}
#: A shape of whole tiles, and one in which tiles, blocks and packed bytes all end early.
WHOLE_TILES, RAGGED = (128, 256), (131, 149)


def as_bytes(tensor):
    return tensor.view(torch.uint8)


def sample(shape, dtype=torch.bfloat16, device="cpu"):
    """Magnitudes vary along both axes, so that a scale in the wrong place shows."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-8, 8, shape)).to(dtype).to(device)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def scalar(value, device="cpu"):
    """An int is a seed, and a float is fp32."""
    return torch.tensor(value, device=device)


def untouched(*outs):
    leaves = [leaf for leaf in pytree.tree_leaves(outs) if not leaf.is_meta]
    flat = [leaf.flatten().clone(memory_format=torch.contiguous_format) for leaf in leaves]
    return all((as_bytes(leaf) == Buffer.POISON).all() for leaf in flat)


def guarded(x, format="mxfp8", direction="rowwise", layout="linear", offset=0, hadamard=False):
    options = {"direction": direction, "layout": layout, "dtype": x.dtype, "device": x.device}
    return TestTensor(x.shape, format, offset=offset, hadamard=hadamard, **options)


def results_of(call, x):
    """For each result of a call: the tensor whose single cast it equals, and its direction."""
    if call in DIRECTIONS:
        return [(x, call)]
    if call == "both":
        return [(x, "rowwise"), (x, "columnwise")]
    return [(x, "rowwise"), (x.reshape(x.shape[:-1].numel(), x.shape[-1]).T, "rowwise")]


def cast(call, x, format="mxfp8", layout="linear", out=None, **options):
    """Any of `CALLS`, with a tuple for `out` and for the result."""
    if call in DIRECTIONS:
        out = out and out[0]
        return (bs.quantize(x, format, direction=call, layout=layout, out=out, **options),)
    transposed = call == "both_transposed"
    return bs.quantize_both(x, format, layout=layout, transposed=transposed, out=out, **options)


def expected_of(call, x, format="mxfp8", layout="linear", hadamard=False, amax=None, **options):
    results = results_of(call, x)
    return [
        reference_quantize(
            source.cpu().contiguous(),
            format,
            direction=direction,
            layout=layout,
            hadamard=number == len(results) - 1 and hadamard,
            amax=amax[number] if isinstance(amax, tuple) else amax,
            result=number,
            **options,
        )
        for number, (source, direction) in enumerate(results)
    ]


def check_results(results, call, x, format="mxfp8", layout="linear", **options):
    expected = expected_of(call, x, format, layout, **options)
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bytes(result, wanted)


def guarded_results(call, x, format="mxfp8", layout="linear", offset=0, hadamard=False):
    results = results_of(call, x)
    return [
        guarded(source, format, direction, layout, offset, number == len(results) and hadamard)
        for number, (source, direction) in enumerate(results, 1)
    ]


def _with_rounding(options):
    return options | {"rounding": "stochastic"} if "seed" in options else options


def check_cast(call, x, format="mxfp8", layout="linear", offset=0, **options):
    """Cast into poisoned, guarded buffers and compare with the reference on the CPU.

    A `seed` among the options makes rounding stochastic. Returns the results.
    """
    outs = guarded_results(call, x, format, layout, offset, options.get("hadamard", False))
    results = cast(call, x, format, layout, [o.quantized for o in outs], **_with_rounding(options))
    check_results(outs, call, x, format, layout, **options)
    return results


def check_round_trip(x, format="mxfp8", direction="rowwise", **options):
    (expected,) = expected_of(direction, x, format, **options)
    actual = bs.fake_quantize(x, format, direction=direction, **_with_rounding(options))
    assert_same_bytes(actual, reference_dequantize(expected))
    return actual


def check_decode(q, dtype=None, offset=0):
    """Decode into a poisoned, guarded buffer and compare with the reference on the CPU."""
    dtype = dtype or q.dtype
    memory = Buffer(dtype.itemsize * q.shape.numel(), q.device, offset=offset * dtype.itemsize)
    decoded = bs.dequantize(q, out=memory.device_view(dtype, q.shape))
    assert_same_bytes(decoded, reference_dequantize(q.to("cpu"), dtype))
    memory.check_guards()
    return decoded


def run_python(code, **environment):
    """In a fresh process, without the interpreter's switch. Returns what it prints."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-c", code], env=inherited | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def zero_tensor(like):
    """A gradient of zeros that has no memory."""
    leaf = like.detach().requires_grad_()
    return torch.autograd.grad(leaf.sgn().sum(), leaf)[0]
