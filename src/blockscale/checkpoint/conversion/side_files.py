"""The files beside a model's weights: which a conversion copies, and which it leaves out."""

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..dialects.modelopt import CONFIG_FILE
from ..files import file_names
from ..files.folder import Folder
from ..model import Model

#: They describe a source's quantization, and would be wrong beside the output.
_OUTDATED = (CONFIG_FILE, "recipe.yaml")


@dataclass(frozen=True)
class SideFiles:
    folder: Folder | None
    copied: list[str]
    #: With the reason for each.
    left_out: dict[str, str]

    def fetch(self) -> dict[str, Path]:
        paths = self.folder.fetch(self.copied) if self.folder else []
        return dict(zip(self.copied, paths, strict=True))


def side_files(model: Model, written: Collection[str], destination: Path) -> SideFiles:
    """Judges by names alone, so no file is opened or downloaded."""
    source, folder = model.source, model.source.folder
    found = SideFiles(folder, [], {})
    if folder is None:
        return found
    converted = {*source.file_names.values(), *([source.index.name] if source.index else ())}
    stems = {file_names.stem(name) for name in converted}
    for name in folder.walk():
        # A file that was named on its own may have its output beside it.
        if name in converted or (folder.path.resolve() / name).is_relative_to(destination):
            continue
        if file_names.is_hidden(name):
            found.left_out[name] = "hidden"
        elif name == file_names.CONFIG or name in written:
            folder.check_link(name, source.file_names)  # its content is carried over
        elif file_names.is_duplicate(name, stems):
            found.left_out[name] = "another copy of the weights"
        elif name in _OUTDATED and model.dialect:
            found.left_out[name] = "describes the source's quantization"
        else:
            folder.check_link(name, source.file_names)
            found.copied.append(name)
    return found


def copy(origin: Path, path: Path) -> None:
    """Bytes alone, so a pickle is never unpickled, and a link becomes a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(origin, path)
    with path.open("ab") as file:
        os.fsync(file.fileno())
