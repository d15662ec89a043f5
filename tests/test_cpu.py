"""The CPU backend's threads, cache and instruction sets."""

import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import CALLS, cast, check_cast, check_results, run_python, sample

import blockscale as bs
from blockscale.testing import assert_same_bytes, reference_dequantize


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("call", CALLS)
def test_several_threads(threads, call):
    x = sample((257, 9001))
    check_cast(call, x, layout="swizzled")
    q = cast(call, x)[-1]
    assert_same_bytes(bs.dequantize(q), reference_dequantize(q))


def test_concurrent_callers(threads):
    inputs = [sample((512, 2560)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: cast("rowwise", x), inputs))
    for x, result in zip(inputs, results, strict=True):
        check_results(result, "rowwise", x)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own(threads):
    from blockscale.cpu import threads as pool

    x = sample((512, 8192))
    expected = bs.quantize(x, "mxfp8")._buffers[0].numpy()

    def child():
        assert pool._pool._size == 0
        assert (bs.quantize(x, "mxfp8")._buffers[0].numpy() == expected).all()
        assert pool._pool._size == 3

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_flushing_denormals_changes_no_byte():
    x = torch.full((2, 32), 2.0**-133)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        y = bs.dequantize(bs.quantize(x, "mxfp8"))
        still_flushing = (x * 1.5 == 0).all()
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_same_bytes(y, x)


COUNT_CACHE_HITS = """
import torch, blockscale as bs
from blockscale.cpu import compiler, program
steps, make = [], compiler.step
compiler.step = lambda *args, **kwargs: steps.append(make(*args, **kwargs)) or steps[-1]
bs.dequantize(bs.empty((1, 32), "mxfp8", device="cpu"))
print(steps[0].function.cache_hits, sum(program._loop().stats.cache_hits.values()))
"""


def test_the_disk_cache_notices_an_edit_to_an_imported_file(tmp_path):
    package = tmp_path / "blockscale"
    shutil.copytree(Path(bs.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert run_python(COUNT_CACHE_HITS, **environment) == "0 0"
    assert run_python(COUNT_CACHE_HITS, **environment) == "1 1"
    with (package / "cpu" / "codec.py").open("a") as file:
        file.write("# edited\n")
    assert run_python(COUNT_CACHE_HITS, **environment) == "0 0"


EVERY_FP16 = """
import torch, blockscale as bs
from blockscale.testing import *
x = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16).view(256, 256)[1:, 1:]
for q, source in zip(bs.quantize_both(x, "mxfp8", layout="linear", transposed=True), (x, x.T)):
    assert_same_bytes(q, reference_quantize(source, "mxfp8"))
    assert_same_bytes(bs.dequantize(q), reference_dequantize(q))
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="needs x86")
@pytest.mark.parametrize("cpu", ["haswell", "x86-64"])
def test_older_instruction_sets(cpu, tmp_path):
    run_python(EVERY_FP16, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="", NUMBA_CACHE_DIR=str(tmp_path))


def test_import_loads_no_compiler_and_leaves_the_gpu_alone():
    code = (
        "import sys, torch, blockscale.testing;"
        "print({'triton', 'numba'} & {*sys.modules}, torch.cuda.is_initialized())"
    )
    assert run_python(code) == "set() False"
