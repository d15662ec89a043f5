"""Models on the Hugging Face Hub: how people name them, and their files, fetched as needed."""

import glob
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from .container import CheckpointError
from .file_names import CONTAINERS, SUFFIX, is_hidden, is_index
from .folder import Folder, checked_name

_REPO = r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)"
_REVISION = r"(?P<revision>refs/(pr|convert)/[^/]+|[^/]+)"
_PATH = r"(/(?P<path>.*))?"
_SITE = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_PAGE = re.compile(rf"{_REPO}/(tree|blob|resolve|raw|commit)/{_REVISION}{_PATH}")
_ID = re.compile(rf"{_REPO}(@{_REVISION})?{_PATH}")


class Address(NamedTuple):
    repo: str
    revision: str | None
    #: Of a subfolder or a file, or empty.
    path: str


def parse_address(source: str) -> Address | None:
    """Of an id or a URL. `None` for what can only be a path on this machine."""
    if site := _SITE.match(source):
        text = re.split(r"[?#]", source[site.end() :])[0]
        found = _PAGE.fullmatch(text) or _ID.fullmatch(text)
    elif source.startswith("hf://"):
        found = _ID.fullmatch(source.removeprefix("hf://").removeprefix("models/"))
    elif "://" in source:
        found = None
    else:
        found = _ID.fullmatch(source)
        if not found or found["repo"].endswith((*CONTAINERS, ".pkl", ".json")):
            return None
        if found["path"] and Path(source.partition("/")[0]).is_dir():
            return None
    if not found or found["repo"].startswith(("datasets/", "spaces/")):
        raise CheckpointError(f"{source} is not the address of a model on huggingface.co")
    revision = found["revision"] and unquote(found["revision"])
    return Address(found["repo"], revision, unquote(found["path"] or "").strip("/"))


def open_address(address: Address) -> tuple[Folder, str | None]:
    """The folder and, if the address names one, the file in it."""
    from huggingface_hub import constants, model_info, snapshot_download

    repo, revision, path = address
    path = path and checked_name(path, repo)
    subfolder, _, file = path.rpartition("/")
    if not (file.endswith(SUFFIX) or is_index(file)):
        subfolder, file = path, ""
    folder: Folder
    try:
        info = model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        try:
            # With no pattern, it does not insist on files that transformers never fetches.
            cached = snapshot_download(
                repo, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            raise _unfetched(repo, error) from error
        folder = Folder(Path(cached, subfolder))
        folder.gap = (
            f"{repo} could not be listed on Hugging Face, so only its cached files are used"
        )
        if not folder.has(file):
            raise _unfetched(f"{repo}/{path}", error) from error
    else:
        files = [sibling.rfilename for sibling in info.siblings or ()]
        folder = _HubFolder(Address(repo, revision, subfolder), str(info.sha), files)
        if not (folder.has(file) if file else any(folder.walk())):
            raise CheckpointError(f"{repo} on Hugging Face has no {path or 'files'}")
    return folder, file or None


def _unfetched(name: str, error: Exception) -> CheckpointError:
    cause = " ".join(str(error).split()) or type(error).__name__
    return CheckpointError(
        f"{name} is no file or folder here, and could not be fetched from Hugging Face: {cause}"
    )


class _HubFolder(Folder):
    """One commit of a repository, or a subfolder of it. `path` is its place in the cache."""

    is_remote = True

    def __init__(self, address: Address, commit: str, files: Iterable[str]) -> None:
        from huggingface_hub import constants, file_download

        repo = file_download.repo_folder_name(repo_id=address.repo, repo_type="model")
        super().__init__(Path(constants.HF_HUB_CACHE, repo, "snapshots", commit, address.path))
        self._address, self._commit = address, commit
        self._prefix = address.path + "/" if address.path else ""
        self._files = {
            checked_name(name, address.repo).removeprefix(self._prefix)
            for name in files
            if name.startswith(self._prefix)
        }
        self._fetched: set[str] = set()

    def __str__(self) -> str:
        return f"{self._address.repo}/{self._address.path}".rstrip("/")

    def names(self) -> list[str]:
        return [name for name in self.walk() if "/" not in name and not is_hidden(name)]

    def has(self, name: str) -> bool:
        return name in self._files

    def submodels(self) -> list[str]:
        return sorted({name.rpartition("/")[0] for name in self._files if name.endswith(SUFFIX)})

    def walk(self) -> Iterator[str]:
        return iter(sorted(self._files))

    def check_link(self, name: str, weights: Collection[Path]) -> None:
        """The Hub serves no links."""

    def fetch(self, names: Iterable[str]) -> list[Path]:
        from huggingface_hub import snapshot_download

        names = list(names)
        if missing := sorted(set(names) - self._files):
            raise CheckpointError(f"{self}/{missing[0]}: no such file")
        if new := sorted(set(names) - self._fetched):
            repo, revision, subfolder = self._address
            patterns = [glob.escape(self._prefix + name) for name in new]
            # Asking by name records the branch's commit in the cache, for use offline.
            revision = self._commit if self._fetched else revision
            try:
                root = Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))
            except Exception as error:
                raise _unfetched(repo, error) from error
            if root.name != self._commit:
                raise CheckpointError(f"{repo} changed while it was being read; try again")
            self.path = root / subfolder
            self._fetched.update(new)
        return super().fetch(names)
