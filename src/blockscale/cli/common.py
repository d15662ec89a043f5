"""Options, errors and output that all commands share."""

import contextlib
import importlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import torch
import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, track
from typer import Option

from ..formats import FORMATS, Format, get_format

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SRC", help="A safetensors file, a model folder, or a Hugging Face id or URL."
    ),
]
RevisionOption = Annotated[
    str | None, Option(metavar="REV", help="SRC's branch, tag or commit on Hugging Face.")
]
SubfolderOption = Annotated[str | None, Option(metavar="FOLDER", help="Where in SRC the model is.")]
DeviceOption = Annotated[
    str | None, Option("--device", help="cpu, cuda or cuda:N. Default: cuda if there is one.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
ContextOption = Annotated[
    int | None, Option(metavar="N", min=2, help="Tokens in a window of the text. Default: 1024.")
]
TrustOption = Annotated[
    bool, Option("--trust-remote-code", help="Let code that comes with a model run.")
]
FormatsOption = Annotated[
    list[str] | None,
    Option(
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


def import_hf(needed_by: str) -> Any:
    try:
        return importlib.import_module("..hf", __package__)
    except ImportError as error:  # transformers is missing, or too old
        raise ValueError(f"{needed_by} needs pip install 'blockscale[hf]' ({error})") from None


def text_used(report: dict[str, Any]) -> str:
    tokens = f"{'the first ' * report['truncated']}{report['tokens']:,} tokens"
    text = report["text"] or "the built-in sample"
    return f"{tokens} of {text}, in windows of up to {report['context']}"


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def remark(kind: str, text: str) -> None:
    typer.echo(f"{kind}: {printable(text)}", err=True)


def progress(description: str) -> Callable[[Sequence[Any]], Iterable[Any]]:
    """A bar on standard error. It is redrawn between items only, so it disturbs no timing."""
    console = Console(stderr=True)
    return lambda items: track(
        items, description, console=console, auto_refresh=False, transient=console.is_terminal
    )


@contextlib.contextmanager
def bar(description: str, *columns: ProgressColumn) -> Iterator[Callable[[int, int], None]]:
    """It appears with the first step, and a log gets only its last state, if all went well."""
    console = Console(stderr=True)
    shown = Progress(description, BarColumn(), *columns, console=console)
    task = shown.add_task("")

    def advance(done: int, total: int) -> None:
        shown.update(task, completed=done, total=total)
        if console.is_terminal:
            shown.start()

    try:
        yield advance
    finally:
        shown.live.stop()
    if not console.is_terminal and shown.tasks[0].completed:
        console.print(shown)


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(report, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """The first `text_columns` are aligned left, the figures after them right. Nothing is cut."""
    # rich's own table takes minutes over the rows of a large mixture of experts.
    lines = [[printable(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - cell_len(cell))
        return cell + gap if index < text_columns else gap + cell

    head, *body = ("  ".join(itertools.starmap(padded, enumerate(line))) for line in lines)
    rule = "-" if Console().options.ascii_only else "─"
    typer.echo("\n".join((head, rule * cell_len(head), *body)))
