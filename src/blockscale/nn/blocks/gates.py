"""Confirms that the gate of a module of experts is `act(gate) * up`, which a kernel computes."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...jobs.casts import FunctionName
from ...torch_private import children_of
from .fusion import Unrecognised, why_called
from .mlps import ACTIVATIONS, OPERATIONS, changed_child
from .probes import agree, probing, remembered, stand_in
from .settings import Settings, names_in_forward, settings_of

_Children = tuple[tuple[str, Settings], ...]
#: The dtype and the magnitude of each trial's input.
_TRIALS = (
    *((torch.float32, magnitude) for magnitude in (1, 1e-3, 1e6)),
    *((dtype, 1) for dtype in (torch.bfloat16, torch.float16)),
)


class Gate(NamedTuple):
    activation: FunctionName
    #: Of the module, with `_apply_gate` in the place of its `forward`.
    settings: Settings
    #: Those that the gate calls.
    children: _Children

    def obstacle(self, module: Any) -> str | None:
        if type(module)._apply_gate is not self.settings.forward or "_apply_gate" in vars(module):
            return "its gate was replaced"
        if not self.settings.hold_for(module):
            return "an attribute or a global has changed since convert"
        name = changed_child(module, self.children)
        return name and why_called(name, children_of(module).get(name))


def recognise(module: Any, width: int) -> Gate:
    """`width` is that of the gate and `up` together."""
    if width % 2:
        raise Unrecognised("its width is odd")
    kind, children = _with_forward(type(module)._apply_gate), []
    for name, child in children_of(module).items():
        if child is not None and name in names_in_forward(kind):
            if [*child.parameters(), *child.buffers(), *child.children()]:
                raise Unrecognised(f"its {name} has tensors or children")
            children.append((name, settings_of(child, type(child))))
    gate: Gate = _confirm(settings_of(module, kind), tuple(children), width)
    return gate


@functools.cache
def _with_forward(method: Any) -> type[Module]:
    return type("Gate", (Module,), {"forward": method})


@remembered
def _confirm(settings: Settings, children: _Children, width: int) -> Gate:
    for activation in ACTIVATIONS:
        if _computes(gate := Gate(activation, settings, children), width):
            return gate
    raise Unrecognised("it computes something else")


def _computes(gate: Gate, width: int) -> bool:
    def formula(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return ACTIVATIONS[gate.activation](first) * second

    with probing() as randn:
        for (dtype, magnitude), training in itertools.product(_TRIALS, (True, False)):
            members = {name: stand_in(each, {}, training) for name, each in gate.children}
            x = (magnitude * randn(6, width)).to(dtype)
            if not agree(stand_in(gate.settings, members, training), formula, [x], OPERATIONS):
                return False
    return True
