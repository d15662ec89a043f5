"""The CPU backend in real processes: Ctrl-C, forks, the compile cache and flushed subnormals."""

import ctypes
import itertools
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import blockscale as bs
from blockscale.testing import assert_same_bytes
from tests.support.helpers import run_python

PACKAGE = Path(bs.__file__).parent
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's processes")


def interrupted(call, event_number):
    """Whether `call` lasted until that call or return, which is where Python handles a signal."""
    events = itertools.count()

    def interrupt(frame, event, argument):
        if frame.f_code.co_filename.startswith(str(PACKAGE)) and next(events) == event_number:
            time.sleep(0.002)  # lets the other threads start
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.slow
def test_nothing_is_written_after_ctrl_c(four_threads):
    x = torch.randn(8192, 2048)
    expected, out = bs.quantize(x, "mxfp8"), bs.quantize(x, "mxfp8")
    codes = out.data.view(torch.uint8).numpy()
    bs.quantize(x, "mxfp8", out=out)
    for event_number in itertools.count():
        if not interrupted(lambda: bs.quantize(x, "mxfp8", out=out), event_number):
            break
        codes.fill(0)
        time.sleep(0.03)
        assert not codes.any(), event_number
    assert event_number > 20
    assert_same_bytes(out, expected)


def test_helpers_share_the_work_and_end_before_the_caller(four_threads):
    import numba

    from blockscale.cpu.runtime import threads

    joined, state = threading.Event(), torch.zeros(1).numpy()

    def stay_until_joined():
        joined.wait(60)

    def join_and_linger():
        joined.set()
        time.sleep(0.2)

    stay, join = map(ctypes.CFUNCTYPE(None), (stay_until_joined, join_and_linger))

    @numba.njit("void(int64[::1], boolean, float32[::1])", nogil=True)
    def kernel(work, is_caller, state):
        if not threads.enter(work, is_caller):
            return
        if is_caller:
            stay()
        elif threads.next_item(work, -1) == 0:
            join()
            state[0] = 1
        threads.leave(work, is_caller)

    threads.run(kernel, 1, 1 << 22, state)
    assert state[0] == 1


#: Prints whether the step and the loop came from the disk, and how many warnings there were.
DECODE = """
import warnings, torch, blockscale as bs
from blockscale.cpu.runtime import compiler, program
steps, make = [], compiler.step
compiler.step = lambda *args, **kwargs: steps.append(make(*args, **kwargs)) or steps[-1]
q = bs.empty((1, 32), "mxfp8", device="cpu")
q.data.view(torch.uint8).fill_(0x38), q.scales.view(torch.uint8).fill_(128)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert bs.dequantize(q).eq(2).all()
print(steps[0].function.cache_hits, sum(program._loop().stats.cache_hits.values()),
      sum("NUMBA_CACHE_DIR" in str(warning.message) for warning in caught))
"""
COMPILED, LOADED, UNSAVED = "0 0 0", "1 1 0", "0 0 1"


@pytest.fixture
def installed(tmp_path):
    """The environment of a copy of the package, with a cache of its own."""
    shutil.copytree(PACKAGE, tmp_path / "blockscale", ignore=shutil.ignore_patterns("__pycache__"))
    return {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}


@pytest.mark.slow
@linux_only
def test_the_cache_survives_a_full_disk_and_damage_and_notices_an_edit(installed, tmp_path):
    """One test, since each stage is a process and sets up the next."""
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    assert run_python(full_disk + DECODE, **installed, PYTHONDONTWRITEBYTECODE="1") == UNSAVED
    assert run_python(DECODE, **installed) == COMPILED

    first, second = tmp_path.rglob("*.nb?")
    os.truncate(first, 0)
    content = bytearray(second.read_bytes())
    content[1000] ^= 1  # in the machine code, so the file still unpickles
    second.write_bytes(content)
    assert run_python(DECODE, **installed) == COMPILED
    assert run_python(DECODE, **installed) == LOADED

    with (tmp_path / "blockscale/cpu/math/codec.py").open("a") as file:
        file.write("# an edit to a file that the step only imports\n")
    assert run_python(DECODE, **installed) == COMPILED


@pytest.mark.slow
@linux_only
def test_no_folder_for_a_cache(installed, tmp_path):
    """Modes do not stop root, but no one can make a folder where a file is."""
    for blocked in "cache", "home", "blockscale/cpu/runtime/__pycache__":
        (tmp_path / blocked).touch()
    home = str(tmp_path / "home")
    assert run_python(DECODE, **installed, HOME=home, XDG_CACHE_HOME=home) == UNSAVED


FORK_MEANWHILE = """
import os, signal, sys, threading, time, torch, blockscale as bs
x, busy = torch.ones(4, 32), threading.Event()

def linger():
    if not busy.is_set():
        busy.set()
        time.sleep(0.5)

def cast():
    assert bs.dequantize(bs.quantize(x, "mxfp8")).eq(1).all()
{}
threading.Thread(target=other).start()
assert busy.wait(120)
if not (child := os.fork()):
    signal.alarm(120)
    cast()
    thread = threading.Thread(target=bs.amax, args=[x])
    thread.start(), thread.join()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
bs.amax(x)
"""
OTHER_THREADS = {
    "imports": """
sys.addaudithook(lambda event, names: event == "import" and names[0] == "numba" and linger())
other = cast
""",
    "compiles": """
from numba.core import event
class Listener(event.Listener):
    on_start, on_end = lambda *_: None, lambda *_: linger()
import blockscale.cpu.quantize
event.register("numba:llvm_lock", Listener())
other = cast
""",
    "uses-numba": """
import blockscale.cpu.quantize
from numba.core.compiler_lock import global_compiler_lock
other = global_compiler_lock(linger)
""",
    "caches-a-plan": """
class Key:
    __hash__ = lambda self: linger() or 0
from blockscale.ops.planning import plans
other = lambda: plans.cache.put(Key(), None)
""",
}


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("other", OTHER_THREADS)
def test_a_fork_while_another_thread(other):
    run_python(FORK_MEANWHILE.format(OTHER_THREADS[other]))


CTRL_C_IN_LLVM = """
import os, signal, time, torch, blockscale as bs
from numba.core.codegen import CPUCodeLibrary as Library
hook, signals = Library._object_compiled_hook, [signal.SIGINT]

def signal_then_hook(*arguments):
    if signals:
        os.kill(os.getpid(), signals.pop())
        time.sleep(0.1)
    hook(*arguments)

Library._object_compiled_hook = staticmethod(signal_then_hook)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    bs.amax(torch.ones(4, 32))
except KeyboardInterrupt:
    print(bs.amax(torch.ones(4, 32)).item())
"""


@pytest.mark.slow
@linux_only
def test_ctrl_c_during_a_compilation(tmp_path):
    assert run_python(CTRL_C_IN_LLVM, NUMBA_CACHE_DIR=str(tmp_path)) == "1.0"


#: torch's workers keep the setting that they start with, so each order needs its own process.
SUBNORMAL_RESULTS = """
import hashlib, numpy, torch, blockscale as bs
from torch.utils._pytree import tree_leaves
torch.set_num_threads(3)
bits = numpy.random.default_rng(0).integers(1, 1 << 23, (1024, 1031), numpy.int32)
large = torch.from_numpy(bits).view(torch.float32)

def is_flushing():
    return bool(large[0, 0] * 1.5 == 0)
{}
was_flushing, results = is_flushing(), []
for x in large[:2].clone(), large:
    ones = torch.ones_like(x)
    results += [
        bs.dequantize(bs.quantize(x, "mxfp8")),
        bs.fused.swiglu(ones, x, "mxfp8", return_output=True),
        bs.fused.gelu_backward(x, ones, "mxfp8", return_output=True),
        bs.fused.rms_norm(x, None, "mxfp8", return_output=True),
        bs.fused.bias_backward(x, "mxfp8"),
    ]
    bs.multi_tensor.scale([x], 0.5, out=[ones])
    p, m, v = (x.clone() for _ in range(3))
    bs.multi_tensor.adam([p], [x], [m], [v], step=1, lr=1e-40)
    results += [ones, p, m, v, bs.multi_tensor.norm([x], torch.inf)]
assert is_flushing() == was_flushing
for result in tree_leaves(results):
    content = result.flatten().view(torch.uint8).numpy()
    print(hashlib.sha256(content).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.set_flush_denormal(False), reason="this CPU cannot flush")
def test_flushing_subnormals_changes_no_byte():
    flush, start_workers = "torch.set_flush_denormal(True)", "large.clone()"
    expected = run_python(SUBNORMAL_RESULTS.format(""))
    for order in (
        [start_workers, flush],
        [flush, start_workers],
        [flush, start_workers, "torch.set_flush_denormal(False)"],
    ):
        assert run_python(SUBNORMAL_RESULTS.format("\n".join(order))) == expected, order
