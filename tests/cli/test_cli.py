import pytest

import blockscale as bs
from tests.support.cli import run
from tests.support.helpers import run_python


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing.safetensors"], "missing.safetensors: no such file or folder"),
        (["inspect", "./missing"], "./missing: no such file or folder"),
        (["inspect", ""], "the source is empty"),
        (["inspect", ".", "--format", "fp7"], "unknown format 'fp7'"),
        (["selftest", "--device", "gpu"], "--device gpu cannot be used"),
        (["selftest", "--device", "cuda:99"], "--device cuda:99 cannot be used"),
        (["selftest", "--device", "meta"], "--device meta cannot be used"),
        (["bench", "--shape", "4096"], "--shape must be like 4096x7168"),
        (["bench", "--shape", "9999999x9999999"], "memory"),
        (["bench", "--op", "cast"], "--op must be one of rowwise"),
        (["bench", "--op", "dequantize", "--count", "2"], "--op dequantize takes no list"),
        (["bench", "--op", "both", "--groups", "2"], "--op both has no groups"),
        (["bench", "--groups", "2", "--hadamard"], "of groups takes no --hadamard"),
        (["bench", "--fuse", "relu"], "--fuse must be one of silu"),
        (["bench", "--fuse", "silu", "--count", "2"], "--fuse takes no list"),
        (["bench", "--op", "swizzle", "--count", "2", "--groups", "2"], "cannot go together"),
        (["bench", "--amax-given"], "amax= does not apply to mxfp8; it applies to nvfp4"),
        (["bench", "--op", "amax", "--stochastic"], "--op amax takes no --stochastic"),
        (["bench", "--op", "swizzle", "--format", "fp8"], "swizzled layout does not apply to fp8"),
        (["selftest", "--all"], "--all needs --resources"),
        (["selftest", "--arch", "90"], "--arch needs --resources"),
        (["bench", "--dtype", "int8"], "--dtype must be one of bfloat16"),
    ],
)
def test_bad_arguments(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]


def test_version():
    result = run("--version")
    assert (result.exit_code, result.stdout) == (0, f"blockscale {bs.__version__}\n")


@pytest.mark.slow
def test_python_dash_m():
    code = "import sys; sys.argv[1:] = ['--help']; import blockscale.__main__"
    assert "selftest" in run_python(code)
