"""Output that gets its name only when it is complete."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from . import permissions
from .container import CheckpointError
from .source import PathLike

#: Whether a file of this name, within a folder that is replaced, may be deleted.
Replaceable = Callable[[str], bool]


def resolve(destination: PathLike) -> Path:
    if not os.fspath(destination):
        raise CheckpointError("the destination is empty; give a path")
    return Path(os.path.realpath(Path(destination).expanduser()))


def check_free(path: Path, overwrite: bool, folder: bool, replaceable: Replaceable) -> None:
    """Raise unless a new folder or file may take the place of whatever is at `path`."""
    if not path.exists():
        # A calibration would otherwise learn of it only when all its work is done.
        if not (parent := next(filter(os.path.exists, path.parents))).is_dir():
            raise CheckpointError(f"{path} cannot be made, as {parent} is not a folder")
        return
    if not (path.is_dir() if folder else path.is_file()):
        raise CheckpointError(f"{path} exists, and is not a {'folder' if folder else 'file'}")
    if any(kept.is_relative_to(path) for kept in (Path.cwd(), Path.home())):
        raise CheckpointError(f"{path} holds the working or home folder, so it is never replaced")
    if os.path.ismount(path):
        raise CheckpointError(
            f"{path} is a mount point, which cannot be replaced; name a subfolder"
        )
    if folder:
        _check_contents(path, path, replaceable)
    if not overwrite and (not folder or any(path.iterdir())):
        raise CheckpointError(f"{path} exists; --overwrite replaces it, as does overwrite=True")


def _check_contents(folder: Path, called: Path, replaceable: Replaceable) -> None:
    def visit(inner: Path) -> Iterator[str]:
        for path in sorted(inner.iterdir()):
            if path.is_dir() and not path.is_symlink():
                yield from visit(path)
            elif path.name != ".DS_Store":  # macOS leaves one wherever a user has looked
                yield path.relative_to(folder).as_posix()

    for name in visit(folder):
        if not replaceable(name):
            raise CheckpointError(
                f"{called} holds {name!r}, which this conversion does not write, so not even "
                "--overwrite replaces it; name another folder, or move that file"
            )


@contextlib.contextmanager
def staged(
    destination: PathLike, overwrite: bool, folder: bool, replaceable: Replaceable = lambda _: False
) -> Iterator[Path]:
    """Yields where to write, which is in a hidden folder beside `destination`.

    A killed process leaves that folder behind, and the next call for this destination clears it.
    The output takes the permissions of what it replaces. Until then no other user can reach it.
    """
    from filelock import FileLock, Timeout

    path = resolve(destination)
    check_free(path, overwrite, folder, replaceable)
    work = path.with_name(f".{path.name}.partial")
    new, old = work / "new", work / "old"

    def clear() -> None:
        if old.exists() and not path.exists():  # stopped between the two renames below
            old.rename(path)
        for leftover in (new, old):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)

    made = [parent for parent in path.parents if not parent.exists()]
    work.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with FileLock(work / "lock", blocking=False):
            try:
                clear()
                check_free(path, overwrite, folder, replaceable)
                if folder:
                    new.mkdir()
                yield new
                check_free(path, overwrite, folder, replaceable)
                if path.is_dir():
                    # Once it has lost its name, nobody can add a file that the check would miss.
                    _check_contents(path.rename(old), path, replaceable)
                    permissions.copy(old, new)
                elif path.exists():
                    permissions.copy(path, new)
                new.replace(path)
            finally:
                clear()
                shutil.rmtree(work, ignore_errors=True)
    except Timeout:
        raise CheckpointError(f"another process is writing {path}") from None
    except OSError as error:
        if error.errno and error.filename is None:  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):  # they are empty only after a failure
            for parent in made:
                parent.rmdir()
