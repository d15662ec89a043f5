"""A Triton that is unknown, or that cannot compile for the GPU, gets one clear message."""

import json
import sys
import textwrap
import warnings

import pytest
import torch

import blockscale as bs
from blockscale.ops.planning import backends
from blockscale.testing import assert_same_bytes, reference_quantize, use_backend
from tests.support.helpers import run_python

triton = pytest.importorskip("triton")

from blockscale.gpu.runtime import launch, releases

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []


@pytest.fixture
def install(monkeypatch):
    releases.check.cache_clear()
    with use_backend("triton"):
        yield lambda version: monkeypatch.setattr(triton, "__version__", version)
    releases.check.cache_clear()


def cast(rows=4):
    x = torch.randn(rows, 32, device=DEVICE)
    assert_same_bytes(bs.quantize(x, "mxfp8"), reference_quantize(x, "mxfp8"))


def test_an_old_release_is_refused(install):
    install("3.5.1")
    with pytest.raises(RuntimeError, match=r"need Triton 3\.6 to 3\.9, and 3\.5\.1 is installed"):
        cast()


@pytest.mark.parametrize("version", ["3.10.0", "4.0.0+git1234"])
def test_a_newer_release_warns_once_and_casts(install, version):
    install(version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cast(4)
        cast(8)
    (message,) = (str(w.message) for w in caught if "blockscale knows" in str(w.message))
    assert f"{version} is installed" in message and "ordinary launch" in message


def test_a_release_that_has_moved_what_we_import_is_refused(install, monkeypatch):
    install("4.0.0")
    monkeypatch.delattr("triton.backends.nvidia.compiler.get_ptxas")
    monkeypatch.delitem(sys.modules, launch.__name__)
    with pytest.raises(RuntimeError, match=r"Triton 4\.0\.0 lacks .*get_ptxas.* upgrade blocks"):
        cast()


@pytest.mark.parametrize("capability", [(11, 0), (19, 0)])
def test_a_gpu_that_ptxas_does_not_know(monkeypatch, capability):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    if capability == (11, 0) and releases.installed() >= (3, 8):
        assert backends.choose(torch.device("cuda")) == ("triton", 110)
    elif capability == (19, 0) or releases.installed() == (3, 6):
        with pytest.raises(RuntimeError, match=r"cannot compile for this GPU: .* know sm_1[19]0"):
            backends.choose(torch.device("cuda"))
    else:
        pytest.skip("it is not known whether this release has sm_110")


@pytest.mark.slow
def test_a_failed_compilation_is_one_line():
    code = """
        import json
        from blockscale.gpu.casts import amax
        from blockscale.gpu.runtime import launch

        launch.device_arch = lambda device: 80  # which lacks an instruction of the kernel
        try:
            launch._load(amax.describe_clear(0, 1, 90).variant(), None)
        except RuntimeError as error:
            print(json.dumps(str(error)))
    """
    message = json.loads(run_python(textwrap.dedent(code)).splitlines()[-1])
    assert "failed to compile clear_kernel for sm_80" in message
    assert "requires .target sm_90" in message and "\n" not in message
