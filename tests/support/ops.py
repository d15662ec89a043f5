"""Checks the registered ops with the arguments that the public functions give them."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "blockscale":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


@contextlib.contextmanager
def opchecked(*names):
    """The block must call exactly the ops of these names. Each call then passes `opcheck`."""
    with _Recorder() as recorder:
        yield
    assert {op.name().removeprefix("blockscale::") for op, _ in recorder.calls} == set(names)
    for op, arguments in recorder.calls:
        torch.library.opcheck(op, arguments)
