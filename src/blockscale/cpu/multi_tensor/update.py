"""What every optimizer does around its rule: gradients, masters, rounding and counts.

A rule is one step, on fp32. It works in place on the tensors that are fp32, and on a widened panel
of the others, so no step is compiled for a mix of dtypes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...jobs import Addresses, Kernel
from ...jobs.multi_tensor import CLIP_EPSILON, AdamJob, SgdJob
from ..runtime.operands import HERE, ITEM, Address, Window
from ..runtime.program import Program, Shape
from ..simd import memory
from ..simd.control import Count, for_vectors
from ..simd.vector import Value
from ..steps import philox
from . import lists, storage

#: Two panels of every list stay in L1. On a Zen 5 EPYC, AdamW takes 8% longer with 1024.
_PANEL = 512
#: An element's time, in those of a cast.
_COST = 4
#: The halves of an element's random word that round each list. Any two are independent.
_NOISE_MASKS = {
    "exp_avgs": 0x0000FFFF,
    "momentum_buffers": 0x0000FFFF,
    "exp_avg_sqs": 0xFFFF0000,
    "max_exp_avg_sqs": 0xFFFF0000,
    "params": 0xFFFFFFFF,
}
_WORDS = "lr", "grad_scale", "grad_factor", "decay_before", "decay_after", "step", "counts"

#: Takes a vector's column, count and gradients. Stores the moments, and gives the
#: direction of descent.
Rule = Callable[[Value, Count, Value], Value]


class Streams(NamedTuple):
    """An operand: the next panel of each list that the job has."""

    params: Any
    grads: Any
    masters: Any
    exp_avgs: Any
    exp_avg_sqs: Any
    max_exp_avg_sqs: Any
    momentum_buffers: Any


class Update(NamedTuple):
    """An operand: what all rules share."""

    panel: Any
    weights: Any
    grads: Any
    ahead: Any
    lr: Any
    #: What a gradient is divided by, if anything, and then multiplied by.
    grad_scale: Any
    grad_factor: Any
    #: The weight decay that is added before the rule, and after it.
    decay_before: Any
    decay_after: Any

    def apply(self, rule: Rule) -> None:
        def each_vector(column: Value, count: Count) -> None:
            for stream in filter(None, self.ahead):
                stream.prefetch(column)
            p, g = (
                rows.load(0, column, 32, count).as_float() for rows in (self.weights, self.grads)
            )
            g = (g if self.grad_scale is None else g / self.grad_scale) * self.grad_factor
            direction = rule(column, count, _add_decay(g, p, self.decay_before))
            p = _add_decay(direction, p, self.decay_after).multiply_add(self.lr * -1.0, p)
            self.weights.store(0, column, p.as_bits(), count)

        for_vectors(self.panel.columns, each_vector)


def _add_decay(values: Value, weights: Value, decay: Value) -> Value:
    """A decay of zero must not make NaN of an infinite weight, such as a mask writes."""
    return weights.multiply_add(decay, values).where(decay.equals(0.0), values)


def note_count(*, count: Value, counts: Value, item: Value) -> None:
    memory.copy(counts + item * 4, count, 4)


def begin_step(
    *, given: Value, count: Value | None, counts: Value, item: Value, step: Value, seed: Value
) -> None:
    """Leave the number of the item's step at `step` as fp32, and at `seed` as an integer.

    Several threads may do so for one item, so its `count` advances from the copy in `counts`.
    """
    number = given
    if count is not None:
        number = memory.load_scalar(counts + item * 4, 32).as_float() + 1.0
        memory.store(count, number)
    memory.store(step, number)
    memory.store(seed, number.float_to_int())


class Steps:
    """Adds the steps of one mix of dtypes, before and after the rule."""

    def __init__(self, job: AdamJob | SgdJob, program: Program, item: lists.Item) -> None:
        self.program, self.item, self._settings = program, item, job.settings
        self._has_grad_scale = "grad_scale" in (*job.on_device, *job.numbers)
        self._noise: Window | None = None
        #: Scratch memory with the number of the item's step.
        self.step: Address = program.scratch(4)
        self._seed = program.scratch(8)
        program.prepare(
            begin_step,
            given=item.number("step"),
            count=item.address("steps") if job.lists.steps else None,
            counts=item.address("counts"),
            item=ITEM,
            step=self.step,
            seed=self._seed,
        )

    def add_rule(self, rule: Callable[..., None], moments: Sequence[str], **operands: Any) -> None:
        """`rule` gets an `update`, `operands` and `moments`, with `None` for any that is absent."""
        item, weights = self.item, self._load_weights()
        wide = {name: self._load(name) if name in item.dtypes else None for name in moments}
        update = Update(
            HERE,
            weights,
            self._load("grads"),
            Streams(*map(item.ahead, Streams._fields)),
            item.number("lr"),
            item.number("grad_scale") if self._has_grad_scale else None,
            *map(item.number, ("grad_factor", "decay_before", "decay_after")),
        )
        self.program.add(rule, update=update, **wide, **operands)
        for name, window in wide.items():
            if window is not None:
                self._store(name, window, self._settings.stochastic_moments)
        self._store_weights(weights)

    def _load(self, name: str) -> Window:
        dtype, stored = self.item.dtypes[name], self.item.window(name)
        if dtype == torch.float32:
            return stored
        wide = self.program.stage(self.program.panel, 32)
        self.program.add(storage.widen, dtype, panel=HERE, stored=stored, wide=wide)
        return wide

    def _store(self, name: str, wide: Window, is_stochastic: bool = False) -> None:
        dtype, stored = self.item.dtypes[name], self.item.window(name)
        if is_stochastic and dtype == torch.bfloat16:
            random = {"noise": self._draw(), "mask": _NOISE_MASKS[name]}
            self.program.add(
                storage.narrow_by_noise, panel=HERE, wide=wide, stored=stored, **random
            )
        elif stored != wide:
            self.program.add(storage.narrow, dtype, panel=HERE, wide=wide, stored=stored)

    def _draw(self) -> Window:
        if self._noise is None:
            self._noise = self.program.stage(Shape(1, _PANEL + philox.RUN), 32)
            self.program.add(storage.draw_words, panel=HERE, seed=self._seed, noise=self._noise)
        return self._noise

    def _load_weights(self) -> Window:
        item, dtype = self.item, self.item.dtypes.get("masters")
        if dtype == torch.int16:
            wide = self.program.stage(self.program.panel, 32)
            self._add_remainder_step(storage.join_remainder, wide)
            return wide
        if dtype != torch.float32:  # any other stands for `None`, and is the parameter
            return self._load("params")
        master = item.window("masters")
        if self._settings.follow_params:
            operands = {"panel": HERE, "param": item.window("params"), "master": master}
            self.program.add(storage.follow_param, item.dtypes["params"], **operands)
        return master

    def _store_weights(self, wide: Window) -> None:
        dtype = self.item.dtypes.get("masters")
        if dtype == torch.int16:
            return self._add_remainder_step(storage.split_remainder, wide)
        self._store("params", wide, self._settings.stochastic_params)
        if dtype is not None:  # where it stands for `None`, a parameter with gaps has two copies
            self._store("masters", wide)

    def _add_remainder_step(self, emit: Callable[..., None], wide: Window) -> None:
        param, remainder = map(self.item.window, ("params", "masters"))
        self.program.add(emit, panel=HERE, param=param, remainder=remainder, wide=wide)


def _grad_factor(scalars: lists.Scalars, maximize: bool) -> float:
    factor = 1.0
    if "grad_norm" in scalars:
        ratio = scalars["max_grad_norm"] / lists.to_fp32(scalars["grad_norm"] + CLIP_EPSILON)
        factor = 1.0 if ratio > 1 else lists.to_fp32(ratio)
    return -factor if maximize else factor


def plan_update(
    job: AdamJob | SgdJob,
    add_rule: Callable[[Steps], None],
    numbers: Sequence[str],
    decays_after: bool,
) -> Kernel:
    """`numbers` name the scalars that the rule reads for itself."""

    def add_note(program: Program, item: lists.Item) -> None:
        counts = item.address("counts")
        program.add(note_count, count=item.address("steps"), counts=counts, item=ITEM)

    def add_steps(program: Program, item: lists.Item) -> None:
        add_rule(Steps(job, program, item))

    items, decay = len(job.sizes), "decay_after" if decays_after else "decay_before"
    # It only reads, so Ctrl-C cannot leave counts that have advanced without their parameters.
    noting = (
        lists.Pass(job, add_note, ["counts"], 1, sizes=[1] * items) if job.lists.steps else None
    )
    updating = lists.Pass(job, add_steps, (*_WORDS, *numbers), _PANEL, _COST)

    def run(addresses: Addresses, scalars: lists.Scalars) -> None:
        if scalars.get("skip"):
            return
        values: dict[str, Any] = dict.fromkeys(_WORDS, 0) | scalars
        values[decay] = scalars["weight_decay"]
        values["grad_factor"] = _grad_factor(scalars, job.settings.maximize)
        if "first_run" in scalars:  # SGD asks only whether the step is number 1
            values["step"] = float(bool(scalars["first_run"]))
        if noting:
            counts = np.empty(items, np.float32)
            values["counts"] = counts.ctypes.data
            noting.run(addresses, values)
        updating.run(addresses, values)

    return lists.with_scalars(job, run)
