"""Gives a new file or folder the permissions of the one that it replaces."""

import contextlib
import errno
import os
import stat
import sys
from pathlib import Path

_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def copy(old: Path, new: Path) -> None:
    """The owner, group, access lists and mode; in a folder, also those of entries in both."""
    if new.is_dir():
        for entry in new.iterdir():
            namesake = old / entry.name
            if namesake.is_dir() if entry.is_dir() else namesake.is_file():
                copy(namesake, entry)
    wanted = old.stat()
    mode = stat.S_IMODE(wanted.st_mode)
    if sys.platform != "win32":
        for owner, group in (-1, wanted.st_gid), (wanted.st_uid, -1):
            with contextlib.suppress(OSError):  # only a group's members may, and only root
                os.chown(new, owner, group)
    if sys.platform == "linux":
        for name in _ACCESS_LISTS:
            _copy_attribute(old, new, name)
    if new.stat().st_gid != wanted.st_gid:
        # Another group must not get the old one's rights: it gets at most what everyone has.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(new.stat().st_mode) != mode:  # a file system of fixed modes refuses any chmod
        new.chmod(mode)


def _attribute(path: Path, name: str) -> bytes | None:
    try:
        return os.getxattr(path, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise


def _copy_attribute(old: Path, new: Path, name: str) -> None:
    if value := _attribute(old, name):
        os.setxattr(new, name, value)
    elif _attribute(new, name):  # inherited from its folder
        os.removexattr(new, name)
