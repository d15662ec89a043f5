"""The casts that layers keep of their weights, and the check that they are still up to date."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ...checks import is_dtensor
from ...jobs.gemm import SCALES
from ...torch_private import version_of
from .casts import Casts


class WeightCache:
    """Of one layer's weight, or of those of several layers that share a GEMM."""

    def __init__(
        self, weights: Sequence[torch.Tensor], casts: Casts, peers: Sequence[torch.Tensor] = ()
    ) -> None:
        """`peers` are weights that had a part in the scale."""
        self.weights, self.casts, self.watched = weights, casts, (*weights, *peers)
        self.versions = self._current_versions()
        _caches[casts.rowwise[SCALES].data_ptr()] = self

    def _current_versions(self) -> list[tuple[int, int]]:
        """With the address, since an assignment to `.data` counts as no write."""
        return [
            (0 if w.is_inference() else version_of(w), 0 if is_dtensor(w) else w.data_ptr())
            for w in self.watched
        ]

    @property
    def is_stale(self) -> bool:
        return self.versions != self._current_versions()

    def casts_of(self, layers: Sequence[Any], is_delayed: bool) -> Casts | None:
        """`None` unless the kept casts are what a new cast would give."""
        casts = self.casts
        if len(layers) != len(self.weights) or is_delayed != (casts.seen is not None):
            return None
        for layer, weight in zip(layers, self.weights, strict=True):
            if layer._cached is None or layer.weight is not weight:
                return None
        if not torch.compiler.is_compiling():
            return None if self.is_stale else casts
        # A graph has no guard on versions, so it checks as it runs. The GEMM reads the check's
        # result, or the compiler would remove it.
        data, scales, *rest = casts.rowwise
        return Casts((data, _if_fresh(scales), *rest), casts.transposed, casts.seen)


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
