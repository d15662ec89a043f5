"""Which releases of Triton the kernels run on. It can be imported beside any of them."""

import functools
import importlib
import warnings

import triton

#: The releases whose compiled kernels take their arguments as `launch.py` lays them out.
_OLDEST, _NEWEST = (3, 6), (3, 9)
_KNOWN = "Triton {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)


def version() -> str:
    return str(triton.__version__)


def installed() -> tuple[int, ...]:
    return tuple(map(int, version().split(".")[:2]))


def is_known() -> bool:
    return _OLDEST <= installed() <= _NEWEST


@functools.cache  # so that it warns once
def check() -> None:
    """Refuses a release that cannot run the kernels, and says what an unknown one costs."""
    if installed() < _OLDEST:
        raise RuntimeError(
            f"blockscale's GPU kernels need {_KNOWN}, and {version()} is installed; "
            "install a CUDA build of torch 2.11 or later, which brings its own"
        )
    try:
        importlib.import_module(".launch", __package__)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"Triton {version()} lacks what blockscale's GPU kernels need ({error}); "
            f"upgrade blockscale, or install {_KNOWN}"
        ) from error
    if not is_known():
        warnings.warn(
            f"blockscale knows {_KNOWN}, and {version()} is installed, so kernels take Triton's "
            "ordinary launch, which costs about 10 µs more host time and sets no register limit; "
            "upgrade blockscale, or check this Triton's results with `blockscale selftest`",
            stacklevel=2,
        )
