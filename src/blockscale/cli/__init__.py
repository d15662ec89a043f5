"""The `blockscale` command."""

import atexit
import gc
import sys
from typing import Annotated

import typer
from typer import Option

from .. import __version__
from . import bench, convert, evaluate, inspect, selftest

app = typer.Typer(
    help="Block-scaled casts for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("inspect")(inspect.command)
app.command("convert")(convert.command)
app.command("evaluate")(evaluate.command)
app.command("bench")(bench.command)
app.command("selftest")(selftest.command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"blockscale {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    # The collector would walk torch's objects again as Numba loads, and both of theirs at exit,
    # which is a fifth of a small model's conversion.
    gc.freeze()
    atexit.register(_skip_last_collection)
    app(prog_name="blockscale")


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would print its uncollected objects as leaks
        gc.freeze()
