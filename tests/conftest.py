"""One suite for every backend: a test that takes `device` runs on each one that is present."""

import importlib.util
import os

import hypothesis
import pytest
import torch

from blockscale.testing import use_backend

HAS_GPU = torch.cuda.is_available()
INTERPRETS = not HAS_GPU and importlib.util.find_spec("triton") is not None


def _start_the_interpreter():
    """Triton patches its language anew at every call inside a kernel, which is half of the
    interpreter's time. Once for each module is enough, as every launch renews the rest."""
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call, patched = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call


if INTERPRETS:
    _start_the_interpreter()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def _backends():
    yield pytest.param(("reference", None, "cpu"), id="reference")
    yield pytest.param(("numba", None, "cpu"), id="numba")
    if HAS_GPU:
        major, minor = torch.cuda.get_device_capability()
        yield pytest.param(("triton", None, "cuda"), id="cuda", marks=pytest.mark.cuda)
        for arch in (89, 80):
            if arch < 10 * major + minor:
                yield pytest.param(("triton", arch, "cuda"), id=f"sm{arch}", marks=pytest.mark.cuda)
    elif INTERPRETS:
        yield pytest.param(("triton", None, "cpu"), id="interpreter")


@pytest.fixture(params=list(_backends()))
def device(request):
    name, arch, device = request.param
    with use_backend(name, arch=arch):
        yield device


@pytest.fixture(params=[backend for backend in _backends() if backend.id != "sm89"])
def shape_device(request):
    """`device` for tests of indexing, to which Ada's path adds nothing but compilations."""
    name, arch, device = request.param
    with use_backend(name, arch=arch):
        yield device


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """By default a test runs on the backends that users get, and in the interpreter if it asks."""
    for item in items:
        backends = set(item.callspec.id.split("-")) if hasattr(item, "callspec") else set()
        if item.get_closest_marker("interpreted"):
            backends.discard("interpreter")
        if backends & {"reference", "interpreter", "sm89", "sm80"}:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
