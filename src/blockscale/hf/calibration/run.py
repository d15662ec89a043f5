"""A conversion's calibration: checked before anything is computed, and then run."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from ...checkpoint import CheckpointError
from ...checkpoint.conversion.measured import Measured
from ...checkpoint.conversion.plan import Plan
from ...checkpoint.conversion.request import Calibration
from ...checkpoint.conversion.target import Target
from ...checkpoint.conversion.transfer import Transfer
from ...checkpoint.files.container import Spec
from ...checkpoint.held import held_tensor
from ...checkpoint.roles import tower_of
from ...formats import E4M3
from ...heap import release_free_memory
from ...names import leaf_of
from ...torch_private import cpu_multiplies_bf16
from ..hollow import HollowModel, own_modes
from ..taps import cache_readers, cached_attention, tapped_caches
from ..texts import documents
from ..windows import Tokenizer, batches, check_counts, check_tokens, context_of
from . import lockstep
from .visitor import Calibrator, quantized_steps

#: Each batch keeps a thread, so they grow with the text.
_BATCHES = 8
#: A maximum over fewer tokens says too little of other text.
_LEAST_TOKENS_FOR_SCALES = 64
#: The names under which serving engines look for the scales of a cache.
_ATTENTION = "self_attn", "mixer"


def _dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """A model in bf16 runs in that, unless a CPU would emulate it. In fp16 the sums overflow."""
    is_fast = device.type != "cpu" or cpu_multiplies_bf16()
    return stored if stored == torch.bfloat16 and is_fast else torch.float32


class Calibrated:
    """`plan` is the given one, with the scales of the cache. `measured` is empty until `run`."""

    @own_modes()
    def __init__(
        self, plan: Plan, options: Calibration, measured: Measured, device: torch.device
    ) -> None:
        self._options, self._measured, self._steps = options, measured, quantized_steps(plan)
        self._cast = [name for name, step in self._steps.items() if step.action != "move"]
        self._static = [name for name, step in self._steps.items() if "input_scale" in step.specs]
        if not (self._cast or self._static or options.kv_cache):
            raise CheckpointError(
                "--calibrate has nothing to do, as every weight has the format already; give the "
                "unquantized model, or add scales with --kv-cache, or in nvfp4 and fp8 with "
                "--activations"
            )
        check_counts(options.context, options.max_tokens)
        records = documents(options.text)
        self._model = model = HollowModel(
            plan.model, device, options.trust_remote_code, _dtype(plan.model.dtype, device)
        )
        present = {source.name for slot in model.slots for source in slot.sources}
        self._check_static(present.__contains__, "transformers' model has no")
        self._attention = self._find_attention() if options.kv_cache else {}
        self.plan = self._with_cache_scales(plan) if options.kv_cache else plan

        self._context = context_of(model, options.context)
        tokenizer = Tokenizer([plan.model], options.trust_remote_code)
        self._windows, self._is_cut = tokenizer.windows(records, self._context, options.max_tokens)
        check_tokens(model, self._windows)
        self._tokens = sum(map(len, self._windows))
        if (self._static or options.kv_cache) and self._tokens < _LEAST_TOKENS_FOR_SCALES:
            raise CheckpointError(
                f"the text has {self._tokens} tokens, and the scales of inputs or of a cache need "
                f"at least {_LEAST_TOKENS_FOR_SCALES}"
            )

    @own_modes()
    def run(self, transfer: Transfer, progress: Callable[[int, int], None] | None) -> list[str]:
        """It returns what the user should know."""
        model, measured, done = self._model, self._measured, set[str]()

        def left(stage: str) -> None:
            done.update(model.stages if stage == model.head else [stage])
            release_free_memory()
            if progress:
                progress(len(done), len(model.stages))

        def note(module: str, part: str, states: torch.Tensor) -> torch.Tensor:
            measured.raise_cache(module, part, states.abs().amax().float())
            return states

        ids = [batch.ids for batch in batches(self._windows, model, self._tokens // _BATCHES)]
        visitor = Calibrator(transfer, measured, [each.numel() for each in ids], left)
        head = (s for s in model.slots if any(n.startswith(f"{model.head}.") for n in s.names))
        with_head = any(w.name in self._steps for slot in head for w in slot.sources)
        with tapped_caches(model, self._attention, note):
            # The second copy of the text shows what the unquantized model computes.
            lockstep.run(model, ids * 2 if self._cast else ids, visitor, with_head)
        self._check_static(lambda name: measured.input_amax(name) is not None, "no text reaches")
        for module in self._attention:
            if measured.cache_amax(module, "k") is None:
                raise CheckpointError(f"--kv-cache: {module} caches no keys and values")
        missed = [name for name in self._cast if not measured.has(name)]
        if not missed:
            return []
        return [
            f"the text does not reach {len(missed)} weights, such as {missed[0]!r}, so they are "
            "rounded as without --calibrate"
        ]

    def report(self) -> dict[str, Any]:
        text = self._options.text
        return {
            "text": os.fspath(text) if isinstance(text, (str, os.PathLike)) else None,
            "tokens": self._tokens,
            "windows": len(self._windows),
            "context": self._context,
            "truncated": self._is_cut,
            "input_scales": len(self._static),
            "cache_scales": 2 * len(self._attention),
        }

    def _check_static(self, is_reached: Callable[[str], bool], problem: str) -> None:
        if missed := [name for name in self._static if not is_reached(name)]:
            more = f" and {len(missed) - 1} more" * (len(missed) > 1)
            raise CheckpointError(
                f"{problem} {missed[0]!r}{more}, so no input scale can be calibrated; "
                "--exclude leaves such layers unquantized"
            )

    def _find_attention(self) -> dict[str, torch.nn.Module]:
        found = cached_attention(self._model)
        if not found or any(leaf_of(name) not in _ATTENTION for name in found):
            raise CheckpointError(
                f"--kv-cache needs all cached attention to be a {' or a '.join(_ATTENTION)} with a "
                f"k_proj or a qkv_proj, and that of {self._model.name} is not"
            )
        if unreached := next(filter(tower_of, found), None):
            raise CheckpointError(
                f"--kv-cache: no text reaches {unreached}, which is {tower_of(unreached)}"
            )
        # vLLM decodes a shared cache with the scales of the layer that reads it.
        if readers := cache_readers(self._model):
            raise CheckpointError(
                f"--kv-cache: {readers[0]} has no k_proj of its own, and no scales are stored for "
                "a cache that layers share"
            )
        return found

    def _with_cache_scales(self, plan: Plan) -> Plan:
        assert isinstance(plan.target, Target) and plan.target.dialect.cache_scale

        def scale(module: str, part: str) -> torch.Tensor:
            amax = self._measured.cache_amax(module, part)
            assert amax is not None
            return amax / E4M3.max

        scales = {}
        for module in self._attention:
            for part in "kv":
                name = f"{module}.{plan.target.dialect.cache_scale.format(part)}"
                get = functools.partial(scale, module, part)
                scales[name] = held_tensor(name, Spec("F32", (1,)), get)
        return dataclasses.replace(plan, cache_scales=scales)
