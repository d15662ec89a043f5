"""A model's folder on this machine: its files, and which of its links may be followed."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from .container import CheckpointError
from .file_names import SUFFIX, is_hidden

#: Of an index or a config.
MAX_JSON_BYTES = 1 << 30
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json")


class Folder:
    #: Whether reading a file may mean downloading it.
    is_remote = False
    #: Why the folder may lack some of the model's files.
    gap: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def names(self) -> list[str]:
        """What lies directly in the folder, and is not hidden."""
        return sorted(name for name in os.listdir(self.path) if not is_hidden(name))

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def submodels(self) -> list[str]:
        """The subfolders that hold weights."""
        return sorted({path.parent.name for path in self.path.glob(f"[!.]*/*{SUFFIX}")})

    def walk(self) -> Iterator[str]:
        """Every file and broken link at any depth. A hidden folder counts as one file."""

        def visit(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
            for path in sorted(folder.iterdir()):
                name = path.relative_to(self.path).as_posix()
                if is_hidden(name) or path.is_file() or not path.exists():
                    yield name
                elif path.is_dir() and path.resolve() not in above:
                    self.check_link(name, ())
                    yield from visit(path, (*above, path.resolve()))

        return visit(self.path, (self.path.resolve(),))

    def fetch(self, names: Iterable[str]) -> list[Path]:
        """Where these files can be read."""
        return [self.path / name for name in names]

    def json(self, name: str) -> Any:
        (path,) = self.fetch([name])
        if not path.is_file():
            raise CheckpointError(f"{path}: no such file")
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(
                f"{path} has more than {MAX_JSON_BYTES:,} bytes, which is the limit"
            )
        try:
            return json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None

    def check_link(self, name: str, weights: Collection[Path]) -> None:
        """Raise unless `name` is no link, or leads to a part of some model.

        A cloned or unpacked model may bring a link to a private file, which a conversion would
        copy into a folder that is then published. `weights` are the files being converted.
        """
        path = self.path / name
        if not path.is_symlink():
            return
        if not path.exists():
            raise CheckpointError(f"{path} is a broken link")
        target = path.resolve()
        if "blobs" in target.parts[-3:-1]:
            return
        if target.parent in {file.resolve().parent for file in weights} - {self.path.resolve()}:
            homes = [target.parent]
        else:
            near = [target, *target.parents[: name.count("/") + 1]]
            homes = [self.path.resolve(), *filter(_is_model_folder, near)]
        is_above = self.path.resolve().is_relative_to(target)
        if is_above or not any(_lies_openly_in(home, target) for home in homes):
            raise CheckpointError(
                f"{name!r} leads outside the model's folder, to {target}, which is part of no "
                "model; put a copy in place of the link, or remove it"
            )


def _is_model_folder(path: Path) -> bool:
    has_weights = any(path.glob(f"*{SUFFIX}")) and any(path.glob("*config.json"))
    return has_weights or any((path / name).exists() for name in _TOKENIZERS)


def _lies_openly_in(home: Path, target: Path) -> bool:
    if not target.is_relative_to(home):
        return False
    parts = target.relative_to(home).parts
    return parts[:2] == (".git", "annex") or not any(map(is_hidden, parts))


def checked_name(name: str, folder: object) -> str:
    """A name from an index or a server, which must not leave the folder."""
    spelled = PureWindowsPath(name)  # which knows both kinds of separator and of root
    if spelled.anchor or ".." in spelled.parts or "\0" in name:
        raise CheckpointError(f"{name!r} leads outside the model's folder, {folder}")
    return spelled.as_posix()
