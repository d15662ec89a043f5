"""The `blockscale` command."""

from __future__ import annotations

import atexit
import gc

import typer

from . import bench, convert, inspect, selftest

app = typer.Typer(
    help="Block-scaled casts for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("inspect")(inspect.command)
app.command("convert")(convert.command)
app.command("bench")(bench.command)
app.command("selftest")(selftest.command)


def main() -> None:
    # The collector would walk torch's objects again as Numba loads, and both of theirs at exit,
    # which is a fifth of a small model's conversion.
    gc.freeze()
    atexit.register(gc.freeze)
    app(prog_name="blockscale")
