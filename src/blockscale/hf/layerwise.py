"""Runs batches through a model one layer at a time, so that each weight is read once for all.

Each batch runs the model's own `forward`, suspended wherever that calls a layer. So masks, rotary
tables and whatever else passes between layers are the model's, with no code for an architecture.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..checkpoint import CheckpointError
from .hollow import HollowModel, refusing
from .suspended import Suspended

_PROBE_TOKENS = 8
#: Gives a context for each call of a stage.
Around = Callable[[], contextlib.AbstractContextManager[None]]


class Call(NamedTuple):
    """Of one of a model's `stages`."""

    stage: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Run:
    """Until `stage` is the head: `compute` gives a stage's outputs, and `advance` passes them on.

    Beside the batches it runs a probe of a few tokens. That shows whether the model is causal, and
    its recorded outputs let `head` reach the end of `forward` again without any layer.
    """

    def __init__(self, model: HollowModel, batches: Sequence[torch.Tensor], around: Around) -> None:
        self._model, self._batches, self._around = model, batches, around
        self._probe = batches[0][:1, :_PROBE_TOKENS].repeat(2, 1)
        self._probe[1, -1] = (self._probe[1, -1] - 1).abs()
        self._recorded: list[Any] = []
        self._forwards: list[Suspended] = []
        self._calls: list[Call] = []
        #: What takes the call of a stage. Without one, the stage runs.
        self._handler: Callable[[Call], Any] | None = None
        self._failure = f"{model.name} cannot be run layer by layer"

    @property
    def stage(self) -> str:
        """The one that every batch is waiting for."""
        return self._calls[0].stage

    @property
    def calls(self) -> list[Call]:
        """Of that stage, by each batch."""
        return self._calls[1:]

    def compute(self, others: Sequence[Call] = ()) -> tuple[list[Any], list[Any]]:
        """The stage's outputs for each batch, and for `others` calls of it."""
        with self._model.loaded(self.stage), refusing(self._failure):
            probe, *outputs = map(self._call, (*self._calls, *others))
        self._recorded.append(probe)
        return outputs[: len(self._batches)], outputs[len(self._batches) :]

    def advance(self, outputs: Sequence[Any]) -> None:
        self._resume([self._recorded[-1], *outputs])

    def hidden_states(self) -> list[torch.Tensor]:
        """For each batch, the `[windows, tokens, width]` that the head is called with."""
        return list(map(self._head_input, self.calls, self._batches))

    @contextlib.contextmanager
    def head(
        self, twin: HollowModel | None = None
    ) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
        """A function from any rows of `hidden_states` to their logits, scaled and capped."""
        call = self._calls[0]
        with self._model.loaded(self.stage, twin):
            with refusing(self._failure):
                whole = self._forwards[0].resume(self._call(call)).logits
            self._check(whole, self._logits(self._head_input(call, self._probe).flatten(0, 1)))
            yield self._logits

    def _start(self, stack: contextlib.ExitStack) -> None:
        for stage in self._model.stages:
            module = self._model.module.get_submodule(stage)
            module.forward = functools.partial(self._intercept, stage, module.forward)
            stack.callback(delattr, module, "forward")
        for ids in (self._probe, *self._batches):
            self._forwards.append(Suspended(functools.partial(self._forward, ids)))
            stack.callback(self._forwards[-1].close)
        self._resume([None] * len(self._forwards))

    def _forward(self, ids: torch.Tensor, handler: Callable[[Call], Any]) -> Any:
        self._handler = handler
        try:
            return self._model.module(input_ids=ids, use_cache=False, return_dict=True)
        finally:
            self._handler = None

    def _intercept(self, stage: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler, self._handler = self._handler, None
        if handler is None:
            return forward(*args, **kwargs)
        output = handler(Call(stage, args, kwargs))
        self._handler = handler
        return output

    def _call(self, call: Call) -> Any:
        with self._around():
            return self._model.module.get_submodule(call.stage).forward(*call.args, **call.kwargs)

    def _resume(self, outputs: Sequence[Any]) -> None:
        with refusing(self._failure):
            calls = [f.resume(output) for f, output in zip(self._forwards, outputs, strict=True)]
        if not all(isinstance(call, Call) for call in calls):
            raise CheckpointError(f"{self._failure}: it does not call its head, {self._model.head}")
        if len({call.stage for call in calls}) > 1:
            raise CheckpointError(f"{self._failure}: the order of its layers depends on the text")
        self._calls = calls

    def _head_input(self, call: Call, ids: torch.Tensor) -> torch.Tensor:
        states = call.args[0] if len(call.args) == 1 and not call.kwargs else None
        if not isinstance(states, torch.Tensor) or states.shape[:-1] != ids.shape:
            raise CheckpointError(f"{self._failure}: its head does not take a vector for a token")
        return states

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        recorded = iter(self._recorded)

        def replay(call: Call) -> Any:
            is_head = call.stage == self._model.head
            return self._call(call._replace(args=(states[None],))) if is_head else next(recorded)

        with refusing(self._failure):
            return self._forward(self._probe, replay).logits[0]  # type: ignore[no-any-return]

    def _check(self, whole: torch.Tensor, by_rows: torch.Tensor) -> None:
        if whole.isnan().any():
            raise CheckpointError(
                f"{self._failure}: it gives NaN, so it has such a weight, or reads a layer's "
                "weights from outside that layer"
            )
        if whole.shape[:-1] != self._probe.shape or not _agree(whole.flatten(0, 1), by_rows):
            raise CheckpointError(f"{self._failure}: its logits need more than its head's input")
        if not _agree(whole[0, :-1], whole[1, :-1]):
            raise CheckpointError(
                f"{self._model.name} is no causal language model: later tokens change its logits"
            )


@contextlib.contextmanager
def running(model: HollowModel, batches: Sequence[torch.Tensor], around: Around) -> Iterator[Run]:
    """Each batch is `[windows, tokens]` on the model's device, and any padding is on the right."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        run = Run(model, batches, around)
        run._start(stack)
        yield run


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Up to the order of sums."""
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3)
