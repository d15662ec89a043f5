"""Triton's interpreter, which runs the GPU kernels on a machine without a GPU."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch

from blockscale.ops.planning.plans import byte_span

#: Options that leave tests out of a run.
_SELECTORS = ("keyword", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def start():
    """Call this before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # Each 32-bit sum and product would be repeated in 64 bits, for an assertion that is off.
    options = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)

    # Triton patches its language anew at every call inside a kernel, which is half of the
    # interpreter's time. Once for each module is enough, as every launch renews the rest.
    patch_and_call, patched = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call


def check_accesses(monkeypatch):
    """From now on, a load or a store fails unless each address lies in a tensor of its launch.

    The list gets the number of addresses of each.
    """
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    run, spans, counts = InterpretedFunction.run, [], []

    def launch(kernel, *args, **kwargs):
        tensors = [value for value in kwargs.values() if isinstance(value, torch.Tensor)]
        spans[:] = [(t.data_ptr(), t.data_ptr() + byte_span(t)) for t in tensors]
        return run(kernel, *args, **kwargs)

    def checked(access, mask_place):
        def call(builder, pointers, *rest):
            used = pointers.data[rest[mask_place].data.astype(bool)]
            assert any(((used >= start) & (used < end)).all() for start, end in spans)
            counts.append(used.size)
            return access(builder, pointers, *rest)

        return call

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    for name, mask_place in (("create_masked_load", 0), ("create_masked_store", 1)):
        access = getattr(InterpreterBuilder, name)
        monkeypatch.setattr(InterpreterBuilder, name, checked(access, mask_place))
    return counts


def _name(kernel):
    return f"{kernel.fn.__module__}.{kernel.fn.__name__}"


def _is_the_whole_quick_tier(config):
    def resolved(folder, paths):
        return {Path(folder, path).resolve() for path in paths}

    return (
        config.getoption("markexpr") == "not slow"
        and not any(config.getoption(name, None) for name in _SELECTORS)
        and resolved(config.invocation_params.dir, config.args)
        >= resolved(config.rootpath, config.getini("testpaths"))
    )


class EveryKernelRuns:
    """A plugin that fails a whole run of the quick tier if some GPU kernel was never launched."""

    def __init__(self):
        from triton.runtime.interpreter import InterpretedFunction

        self.launched, self.missing, self.ran_a_test = set(), [], False
        run = InterpretedFunction.run

        def record_and_run(kernel, *args, **kwargs):
            self.launched.add(_name(kernel))
            return run(kernel, *args, **kwargs)

        InterpretedFunction.run = record_and_run

    def pytest_runtest_logreport(self, report):
        self.ran_a_test |= report.when == "call"

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        """An xdist worker has ended. One that crashed has no output."""
        self.launched.update(getattr(node, "workeroutput", {}).get("launched_kernels", ()))

    def pytest_sessionfinish(self, session, exitstatus):
        config = session.config
        if hasattr(config, "workeroutput"):
            config.workeroutput["launched_kernels"] = sorted(self.launched)
        elif exitstatus == 0 and self.ran_a_test and _is_the_whole_quick_tier(config):
            from blockscale.gpu.audit.checks import kernels

            self.missing = sorted(set(map(_name, kernels())) - self.launched)
            if self.missing:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.missing:
            terminalreporter.section("FAILED: no test launched these GPU kernels", red=True)
            for name in self.missing:
                terminalreporter.line(name)
            terminalreporter.line("Mark a small case of each with `pytest.mark.interpreted`.")
