"""One suite for every backend: a test that takes `device` runs on each one that is present.

The quick tier has the backends that users get, and the interpreter's cases that are marked
`interpreted`. All other cases of `device` are slow. `not_on` drops a case from a backend.
"""

import importlib.util
import os
from typing import NamedTuple

import hypothesis
import pytest
import torch

from blockscale.testing import use_backend
from tests.support import interpreter

HAS_GPU = torch.cuda.is_available()
INTERPRETS = not HAS_GPU and importlib.util.find_spec("triton") is not None

if INTERPRETS:
    interpreter.start()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


class Backend(NamedTuple):
    name: str
    device: str
    #: The older GPU whose path is forced.
    arch: int | None = None


BACKENDS = {
    "reference": Backend("reference", "cpu"),
    "numba": Backend("numba", "cpu"),
    "interpreter": Backend("triton", "cpu"),
    "cuda": Backend("triton", "cuda"),
    "sm89": Backend("triton", "cuda", 89),
    "sm80": Backend("triton", "cuda", 80),
}


def _present(without=None):
    names = ["reference", "numba"]
    if HAS_GPU:
        major, minor = torch.cuda.get_device_capability()
        names += ["cuda", *(f"sm{arch}" for arch in (89, 80) if arch < 10 * major + minor)]
    elif INTERPRETS:
        names += ["interpreter"]
    for name in names:
        marks = [pytest.mark.cuda] if BACKENDS[name].device == "cuda" else []
        if name != without:
            yield pytest.param(BACKENDS[name], id=name, marks=marks)


def _backend_of(item):
    """The key in `BACKENDS`, or `None` if the test takes no `device`."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((name for v in values for name in BACKENDS if v is BACKENDS[name]), None)


@pytest.fixture(params=list(_present()))
def device(request):
    with use_backend(request.param.name, arch=request.param.arch):
        yield request.param.device


@pytest.fixture(params=list(_present(without="sm89")))
def shape_device(request):
    """`device` for tests of indexing, to which Ada's path adds nothing but compilations."""
    with use_backend(request.param.name, arch=request.param.arch):
        yield request.param.device


@pytest.fixture
def in_interpreter(request):
    """For a test that must take a smaller input there, where each tile costs 10 to 30 ms."""
    return _backend_of(request.node) == "interpreter"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def native(request):
    """Each device with the backend that users get, for tests of what lies above the kernels."""
    return request.param


@pytest.fixture
def one_rank():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", f"not_on(*backends): has no case for these, of {', '.join(BACKENDS)}"
    )
    if INTERPRETS:
        config.pluginmanager.register(interpreter.EveryKernelRuns())
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # they share the cores
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    kept = []
    for item in items:
        backend = _backend_of(item)
        excluded = {name for mark in item.iter_markers("not_on") for name in mark.args}
        if unknown := excluded - BACKENDS.keys():
            raise pytest.UsageError(f"{item.nodeid}: not_on names no backend: {unknown}")
        is_asked_for = backend == "interpreter" and item.get_closest_marker("interpreted")
        if backend not in (None, "numba", "cuda") and not is_asked_for:
            item.add_marker(pytest.mark.slow)
        if backend not in excluded:
            kept.append(item)
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
