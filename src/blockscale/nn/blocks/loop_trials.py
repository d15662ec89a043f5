"""Confirms that a span of code gives each token the weighted sum of the experts that it chose.

The span runs on small CPU tensors, with stand-ins for the experts. Which variable holds what is
found by trying each way.
"""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .loop_spans import EXPERTS, NOTE, Listing, Span
from .probes import are_close, probing

_FP32, _BF16 = torch.float32, torch.bfloat16
#: The choices of the largest trial, beyond two tokens for each expert.
_CROWD = 1024


class Dtypes(NamedTuple):
    x: torch.dtype = _FP32
    experts: torch.dtype = _FP32
    weights: torch.dtype = _FP32
    #: For code that widens its result, whatever the others are.
    fixed: torch.dtype = _FP32

    def promoted(self, sources: tuple[int, ...]) -> torch.dtype:
        dtype = self[sources[0]]
        for source in sources[1:]:
            if self[source] != dtype:
                dtype = _FP32
        return dtype


class Roles(NamedTuple):
    """The variable that holds each."""

    #: `[tokens, width]`.
    x: str
    #: `[tokens, top_k]`, or flat.
    chosen: str
    #: `[tokens, top_k]`.
    weights: str
    #: The tensor that the results are added to, if the span makes none.
    sums: str | None = None
    width: str | None = None


class Reading(NamedTuple):
    """What a span was confirmed for."""

    roles: Roles
    is_flat: bool
    #: `None` for any.
    top_k: int | None
    #: The fields of `Dtypes` whose promotion is the dtype of a new result.
    sources: tuple[int, ...] = ()


class _Raised(Exception):
    """The span's code did."""


def confirm(span: Span, listing: Listing) -> Reading | None:
    fixed = {k for k in span.values.values() if type(k) is int and 0 < k <= listing.size}
    with probing(), torch.device("cpu"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # those of a wrong reading are not the user's
        readings = itertools.product((None, *sorted(fixed)), _roles(span), (False, True))
        for top_k, roles, is_flat in readings:
            trial = _Trial(span, listing, Reading(roles, is_flat, top_k))
            try:
                if trial.is_mixture() and (sources := trial.sources()) is not None:
                    return trial.reading._replace(sources=sources)
            except _Raised:
                continue
    return None


def _roles(span: Span) -> Iterator[Roles]:
    required, optional = Roles._fields[:3], Roles._fields[3:]
    for extra in itertools.combinations(optional, max(len(span.inputs) - len(required), 0)):
        for names in itertools.permutations(span.inputs, len(required + extra)):
            roles = Roles(**dict(zip(required + extra, names, strict=True)))
            if span.result in (None, roles.sums) if roles.sums else span.result:
                yield roles


def _expert(parameters: Tensor, dtype: torch.dtype, x: Tensor) -> Tensor:
    """It is not linear and not zero at zero, and it mixes the features of a row."""
    return torch.sin(x * parameters[0] + x.roll(1, -1) + parameters[1]).to(dtype)


class _Trial:
    def __init__(self, span: Span, listing: Listing, reading: Reading) -> None:
        self.span, self.reading = span, reading
        self.count, self.width = listing.size, listing.trial_width
        self.generator = torch.Generator("cpu").manual_seed(0)
        #: The largest integer that the code has computed in its last run.
        self.largest = 0

    def is_mixture(self) -> bool:
        count, fixed = self.count, self.reading.top_k
        for top_k in (fixed,) if fixed else (2, 1):
            one = self._choices(1, top_k)
            # A number that is large even for one token may be a capacity that no trial reaches.
            if not self._agrees(one) or self.largest > max(count + 1, self.width):
                return False
            # Any other capacity drops a token if many choose alike.
            cases = self._choices(count + 3, top_k), one.repeat(2 * count + _CROWD // top_k, 1)
            if not all(map(self._agrees, cases)):
                return False
        if not (fixed or self._agrees(self._choices(3, count))):
            return False
        # An expert that is chosen twice, and indexes of none. The code may also refuse those.
        for index in (0, -1, count):
            chosen = self._choices(3, fixed or 2)
            chosen[0] = index
            try:
                if not self._agrees(chosen):
                    return False
            except _Raised:
                continue
        return True

    def sources(self) -> tuple[int, ...] | None:
        chosen, seen = self._choices(3, self.reading.top_k or 2), {}
        leaves = self._leaves(chosen)
        exact: Any = self._run(chosen, leaves, Dtypes())
        for each in itertools.product((_FP32, _BF16), repeat=3):
            try:
                result = self._run(chosen, leaves, dtypes := Dtypes(*each))
            except _Raised:  # the model cannot run in those either
                continue
            if result is None or not are_close([result.to(_BF16)], [exact.to(_BF16)]):
                return None
            seen[dtypes] = result.dtype
        if self.reading.roles.sums:
            return ()
        fields = range(len(Dtypes._fields))
        subsets = (each for size in (1, 2, 3) for each in itertools.combinations(fields, size))
        fitting = (s for s in subsets if all(d.promoted(s) == seen[d] for d in seen))
        return next(fitting, None)

    def _choices(self, tokens: int, top_k: int) -> Tensor:
        """Distinct within a token. With enough tokens, each expert has one."""
        firsts, steps = (torch.randperm(n, generator=self.generator) for n in (tokens, self.count))
        return (firsts[:, None] + steps[:top_k]) % self.count

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=_FP32)

    def _leaves(self, chosen: Tensor) -> list[Tensor]:
        """The tokens, their weights, the experts' parameters, and earlier sums."""
        x, sums = (self._randn(len(chosen), self.width) for _ in range(2))
        weights, parameters = 3 * self._randn(*chosen.shape), self._randn(self.count, 2, self.width)
        weights[1:2, 0] = 0
        return [leaf.requires_grad_() for leaf in (x, weights, parameters, sums)]

    def _note(self, value: object) -> object:
        if isinstance(value, int):
            self.largest = max(self.largest, abs(value))
        return value

    def _run(self, chosen: Tensor, leaves: list[Tensor], dtypes: Dtypes) -> Tensor | None:
        """`None` if the span leaves anything behind but its result."""
        (x, weights, parameters, sums), span, roles = leaves, self.span, self.reading.roles
        indexes = (chosen.flatten() if self.reading.is_flat else chosen).clone()
        x, weights = x.to(dtypes.x, copy=True), weights.to(dtypes.weights, copy=True)
        given = x, indexes, weights, sums.to(dtypes.x, copy=True), self.width
        inputs: dict[Any, Any] = dict(zip(roles, given, strict=True))
        before = [tensor.detach().clone() for tensor in (x, indexes, weights)]
        experts = tuple(functools.partial(_expert, each, dtypes.experts) for each in parameters)
        names = {**span.names, **{name: inputs[name] for name in span.inputs}, EXPERTS: experts}
        names[NOTE], self.largest = self._note, 0
        try:
            exec(span.code, names)
        except Exception as error:  # the code is the model's, and may raise anything
            raise _Raised from error
        for value in names.values():  # as after `most *= 2`
            self._note(value)
        result = names.get(roles.sums or span.result or "")
        if not all(map(torch.equal, before, (x, indexes, weights))):
            return None
        for name in span.reassigned:
            if getattr(names[name], "dtype", None) != getattr(inputs[name], "dtype", ...):
                return None
        is_kept = not roles.sums or result is inputs[roles.sums]
        return result if isinstance(result, Tensor) and is_kept else None

    def _agrees(self, chosen: Tensor) -> bool:
        leaves = x, weights, parameters, sums = self._leaves(chosen)
        actual = self._run(chosen, leaves, Dtypes())
        has_expert = (chosen >= 0) & (chosen < self.count)
        of_choices = parameters[chosen.clamp(0, self.count - 1)].movedim(2, 0)
        results = _expert(of_choices, _FP32, x[:, None])
        expected = (results * (weights * has_expert)[..., None]).sum(1)
        expected = expected + sums if self.reading.roles.sums else expected
        if actual is None or not are_close([actual], [expected]):
            return False
        grad = self._randn(*expected.shape)
        gradients = functools.partial(torch.autograd.grad, materialize_grads=True)
        try:
            return are_close(*(gradients(y, leaves, grad) for y in (actual, expected)))
        except RuntimeError:  # the code has no gradient, and the step would give it one
            return False
