"""Options, errors and output that all commands share."""

from __future__ import annotations

import contextlib
import json
import platform
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import Annotated, Any, TypeVar

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from ..formats import FORMATS, Format, get_format
from ..ops import backends

_T = TypeVar("_T")

SourceArgument = Annotated[
    str,
    typer.Argument(metavar="SRC", help="A safetensors file, a model folder or a Hugging Face id."),
]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: cuda if there is one.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
FormatsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--format",
        help=f"One of {', '.join(FORMATS)}, maybe with a scale rule: mxfp4:floor. May be repeated.",
    ),
]


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """Report what the user can put right in one line, without a traceback."""
    try:
        yield
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate" not in str(error):
            raise  # torch has no type of its own for a CPU's lack of memory
        remark("error", str(error) or type(error).__name__)
        raise typer.Exit(1) from None


def parse_formats(names: list[str] | None, default: Iterable[str]) -> list[Format]:
    return list(dict.fromkeys(map(get_format, names or default)))


def parse_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three
        cause = str(error).splitlines()[0]
        raise ValueError(f"--device {name} cannot be used: {cause}") from None


def describe_machine(device: torch.device) -> dict[str, str]:
    backend = backends.choose(device)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        name = f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else str(device)
    engine = backend.name
    if engine != "reference":
        engine += " " + __import__(engine).__version__
    if backend.arch:
        engine += f", sm_{backend.arch}"
    return {"device": name, "backend": engine, "torch": metadata.version("torch")}


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def remark(kind: str, text: str) -> None:
    typer.echo(f"{kind}: {printable(text)}", err=True)


def progress(items: Sequence[_T], description: str) -> Iterable[_T]:
    """A bar on standard error. It is redrawn between items only, so it disturbs no timing."""
    console = Console(stderr=True)
    return track(
        items, description, console=console, auto_refresh=False, transient=console.is_terminal
    )


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(report, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """The first `text_columns` are aligned left, the figures after them right. Nothing is cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=1 << 16).print(table)
