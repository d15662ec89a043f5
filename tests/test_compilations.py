"""Kernels that are needed together compile side by side."""

import gc
import json
import textwrap
import threading
import warnings

import pytest

from blockscale import compilations
from tests.support.helpers import run_python


def test_compilations_run_at_once_when_the_block_ends_and_a_failure_stops_no_other(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    all_have_started, ended, threads = (
        threading.Barrier(2, timeout=60),
        [],
        threading.active_count(),
    )
    with compilations.side_by_side() as pending:
        pending["fails"] = lambda: 1 / 0
        for key in "ab":
            compilations.current.pending[key] = lambda: ended.append(all_have_started.wait())
        assert not ended
    assert sorted(ended) == [0, 1]
    assert compilations.current.pending is None and threading.active_count() == threads


@pytest.mark.parametrize("collects", [True, False])
def test_the_process_keeps_its_warning_filters_and_its_garbage_collection(collects, request):
    request.addfinalizer(gc.enable)
    gc.enable() if collects else gc.disable()
    filters, seen = list(warnings.filters), []
    with compilations.side_by_side() as pending:
        pending["filters"] = lambda: warnings.simplefilter("ignore", BytesWarning)
        pending["looks"] = lambda: seen.append(gc.isenabled())
    assert (warnings.filters, gc.isenabled(), seen) == (filters, collects, [False])


def test_a_block_that_raises_compiles_nothing():
    ran = []
    with pytest.raises(KeyError), compilations.side_by_side() as pending:
        pending |= dict.fromkeys("ab", lambda: ran.append(1))
        raise KeyError
    assert not ran and compilations.current.pending is None


@pytest.mark.slow
def test_a_first_forward_compiles_the_kernels_of_backward_too():
    """The device is a CPU that passes for a Hopper, and runs nothing."""
    pytest.importorskip("triton")
    code = """
        import json, threading, types, torch, blockscale as bs
        from blockscale import torch_private
        from blockscale.gpu.runtime import launch
        from blockscale.ops.planning import backends
        from blockscale.testing import use_backend

        def record(variant, arch):
            ahead[variant] = threading.current_thread() is not threading.main_thread()
            return types.SimpleNamespace(), None

        def entry(one, device):
            if one.function.fn.__name__ != "dequantize_kernel":  # of the CPU's emulated GEMMs
                needed.append(one.variant())
            return lambda *_: None, [None] * 4, []

        ahead, needed = {}, []
        backends._triton_arch = launch.device_arch = lambda device: 90
        torch_private.current_device = torch_private.current_raw_stream = lambda *_: None
        launch.compile_variant, launch._entry = record, entry
        with use_backend("triton"):
            block = bs.nn.convert(bs.nn.GatedMLP(128, 256, dtype=torch.bfloat16), "fp8_block")
            y = block(torch.randn(128, 128, dtype=torch.bfloat16))
            after_forward, needed[:] = dict(ahead), []
            y.backward(torch.ones_like(y))
        print(json.dumps([after_forward.get(variant) for variant in needed]))
    """
    of_backward = json.loads(run_python(textwrap.dedent(code)))
    assert len(of_backward) >= 3 and all(of_backward)


def test_the_hash_of_a_kernel_is_the_same_whichever_kernels_came_before():
    """Else a program would not find on disk what another one has compiled."""
    pytest.importorskip("triton")
    code = """
        import json
        from blockscale.gpu.audit.checks import is_jit_function
        from blockscale.gpu.casts import amax, dequantize, fused, grouped, quantize
        from blockscale.gpu.runtime.launch import Launch

        kernels = [
            value
            for module in (amax, dequantize, fused, grouped, quantize)
            for name, value in vars(module).items()
            if name.endswith("_kernel") and is_jit_function(value)
        ]
        for kernel in kernels[::{step}]:
            hash(Launch(kernel, (1, 1, 1), dict.fromkeys(kernel.arg_names), 4).variant())
        print(json.dumps([kernel.cache_key for kernel in kernels]))
    """
    forwards, backwards = (
        json.loads(run_python(textwrap.dedent(code).format(step=step))) for step in (1, -1)
    )
    assert len(set(forwards)) >= 5 and forwards == backwards


@pytest.mark.cuda
def test_a_launcher_that_is_built_ahead_is_the_one_that_its_kernel_takes(tmp_path):
    if pytest.importorskip("blockscale.gpu.runtime.releases").installed() != (3, 6):
        pytest.skip("only Triton 3.6 builds a launcher for each signature")
    code = f"""
        import os, threading
        os.environ["TRITON_CACHE_DIR"] = {str(tmp_path)!r}
        import torch, blockscale as bs
        from triton.runtime import build

        def record(name, *arguments, build=build._build):
            print(name, threading.current_thread() is threading.main_thread())
            return build(name, *arguments)

        build._build = record
        bs.quantize(torch.ones(128, 128, device="cuda"), "mxfp8")
    """
    built = run_python(textwrap.dedent(code)).splitlines()
    assert sorted(built) == ["__triton_launcher False", "cuda_utils False"]
