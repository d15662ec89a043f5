"""The casts that a layer keeps of its weight, and the check that they still are that weight's."""

import weakref

import torch

from ...checks import is_dtensor
from ...torch_private import version_of
from .casts import Casts


class WeightCache:
    def __init__(self, weight: torch.Tensor, casts: Casts) -> None:
        assert casts.rowwise is not None
        self.weight, self.casts = weight, casts
        self.version = self._current_version()
        _caches[casts.rowwise._raw_scales.data_ptr()] = self

    def _current_version(self) -> tuple[int, int]:
        """With the address, since an assignment to `.data` counts as no write."""
        weight = self.weight
        address = 0 if is_dtensor(weight) else weight.data_ptr()
        return 0 if weight.is_inference() else version_of(weight), address

    @property
    def is_stale(self) -> bool:
        return self.version != self._current_version()

    def casts_of(self, weight: torch.Tensor, is_delayed: bool) -> Casts | None:
        """`None` unless the kept casts are what a new cast would give."""
        casts = self.casts
        if weight is not self.weight or is_delayed != (casts.seen is not None):
            return None
        if not torch.compiler.is_compiling():
            return None if self.is_stale else casts
        # A graph has no guard on versions, so it checks as it runs. The GEMM reads the check's
        # result, or the compiler would remove it.
        assert casts.rowwise is not None
        q = casts.rowwise
        checked = q._with_scales(_if_fresh(q._raw_scales), q._encoding)
        return Casts(checked, casts.transposed, casts.seen)


#: By the address of the rowwise scales, which is all that a compiled graph hands to its check.
_caches: weakref.WeakValueDictionary[int, WeightCache] = weakref.WeakValueDictionary()


@torch.library.custom_op("blockscale::if_fresh", mutates_args=())
def _if_fresh(scales: torch.Tensor) -> torch.Tensor:
    cache = _caches.get(scales.data_ptr())
    if cache is not None and cache.is_stale:
        raise RuntimeError(
            "a weight was written within cached_weights, and a compiled model cannot cast it anew "
            "there; leave the context before you change weights"
        )
    return scales.clone()


_if_fresh.register_fake(torch.empty_like)
