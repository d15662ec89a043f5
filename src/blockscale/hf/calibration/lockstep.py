"""Runs batches through a model side by side, so that they all reach each weight at once.

A weight can then be rounded for the inputs that it gets from the rounded weights before it, also
within a layer, and the text passes through the model only once.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from ...checkpoint import CheckpointError
from ...checkpoint.files.source import natural_order
from ...names import is_expert
from ...torch_private import TorchDispatchMode
from ..hollow import HollowModel, refusing
from ..suspended import Suspended
from ..taps import Product, ProductTap


class Visitor(Protocol):
    def wants(self, product: Product) -> bool: ...

    def multiply(self, products: Mapping[int, Product]) -> Iterable[torch.Tensor]:
        """The results of the products with one matrix, which come by the number of the batch."""

    def leave(self, stage: str) -> None: ...


class _HandingOver(TorchDispatchMode):
    """Leaves all work to the caller's thread. Each thread that computed would get its own OpenMP
    workers, and those slow one another down to half their speed."""

    def __init__(self, pause: Callable[[Any], Any]) -> None:
        super().__init__()
        self._pause = pause

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(op, *args, **kwargs or {})
        return call() if op.is_view else self._pause(call)


def _resume(forward: Suspended, answer: Any) -> Any:
    """Until it waits at a stage, which it names, or at a product, or until it ends."""
    while callable(wanted := forward.resume(answer)):
        answer = wanted()
    return wanted


def run(
    model: HollowModel, batches: Sequence[torch.Tensor], visitor: Visitor, with_head: bool
) -> None:
    """It ends before the head, or else at the head's product, so no logits are made."""
    local, failure = threading.local(), f"{model.name} cannot be run layer by layer"

    def forward(ids: torch.Tensor, pause: Callable[[Any], Any]) -> None:
        def multiply(product: Product) -> torch.Tensor:
            if stage == model.head or visitor.wants(product):
                return pause(product)  # type: ignore[no-any-return]
            return product.inputs @ product.matrix.T

        local.pause = pause
        with _HandingOver(pause), ProductTap(model, multiply):
            model.module(input_ids=ids, use_cache=False)

    def enter(stage: str, *_: Any) -> None:
        local.pause(stage)

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as weights, torch.no_grad():
        for name in model.stages:
            hook = functools.partial(enter, name)
            stack.enter_context(model.module.get_submodule(name).register_forward_pre_hook(hook))
        forwards = [Suspended(functools.partial(forward, ids)) for ids in batches]
        for each in forwards:
            stack.callback(each.close)

        stage, waiting = "", dict[int, Any]()
        answers: dict[int, Any] = dict.fromkeys(range(len(batches)))
        while True:
            with refusing(failure):
                for batch in list(answers):
                    waiting[batch] = _resume(forwards[batch], answers.pop(batch))
            products = _earliest(waiting)
            if products and stage == model.head:
                if visitor.wants(next(iter(products.values()))):
                    visitor.multiply(products)  # its results are made only as they are taken
                return visitor.leave(stage)
            if products:
                answers = dict(zip(products, visitor.multiply(products), strict=True))
                del products  # the inputs may go as soon as each batch moves on
                continue
            if None in waiting.values():
                raise CheckpointError(f"{failure}: it does not multiply by its head, {model.head}")
            if len(set(waiting.values())) > 1:
                raise CheckpointError(f"{failure}: the order of its layers depends on the text")
            if stage:
                visitor.leave(stage)
            weights.close()
            stage, answers = waiting[0], dict.fromkeys(waiting)
            if stage == model.head and not with_head:
                return visitor.leave(stage)
            weights.enter_context(model.loaded(stage))


def _earliest(waiting: Mapping[int, Any]) -> dict[int, Product]:
    """Batches part ways only among experts, which run in the order of their numbers."""
    products = {batch: each for batch, each in waiting.items() if isinstance(each, Product)}

    def rank(product: Product) -> Any:
        name = product.weights[0].name
        return (
            product.expert is None and not is_expert(name),
            product.expert or 0,
            natural_order(name),
        )

    def place(product: Product) -> Any:
        return product.matrix.data_ptr(), product.matrix.shape

    if not products:
        return {}
    first = place(min(products.values(), key=rank))
    return {batch: product for batch, product in products.items() if place(product) == first}
