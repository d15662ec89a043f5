"""Output that replaces a file or a folder is open to the same people, and to no others."""

import os
import stat
import struct
import sys

import pytest
import torch

import blockscale as bs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's permissions")
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
STRANGER = 12345


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def file(tmp_path):
    save(tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


def save(path):
    bs.checkpoint.save({"layer.weight": torch.ones(2, 32)}, path)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def let_a_stranger_read(path, name):
    """Entries of the owner, the stranger, the group, the mask and the rest."""
    entries = [(1, 6, -1), (2, 4, STRANGER), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, name, value)
    except OSError:
        pytest.skip("this file system has no access lists")
    return value


def test_a_new_file_follows_the_umask(file):
    assert mode(file) == 0o644


@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o440], ids=oct)
def test_save_keeps_the_mode(file, wanted):
    file.chmod(wanted)
    link = file.with_name("link.safetensors")
    link.symlink_to(file)
    for path in file, link:
        save(path)
        assert mode(file) == wanted
    assert link.is_symlink()


@pytest.mark.parametrize("may_chown", [True, False])
def test_owner_and_group(file, may_chown, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(file, STRANGER, STRANGER)
    file.chmod(0o664)
    if not may_chown:
        monkeypatch.setattr(os, "chown", refuse)
    save(file)
    expected = (STRANGER, STRANGER, 0o664) if may_chown else (0, os.getegid(), 0o644)
    assert (file.stat().st_uid, file.stat().st_gid, mode(file)) == expected


def test_an_access_list_is_kept(file):
    value = let_a_stranger_read(file, ACCESS)
    save(file)
    assert os.getxattr(file, ACCESS) == value


def test_only_a_new_file_takes_its_folders_access_list(file):
    let_a_stranger_read(file.parent, DEFAULT)
    new = file.with_name("new.safetensors")
    save(file), save(new)
    assert ACCESS not in os.listxattr(file) and ACCESS in os.listxattr(new)


def test_convert_keeps_a_folder_and_its_files_private(file, tmp_path):
    out, meanwhile = tmp_path / "out", set()
    bs.checkpoint.convert(file, out, "bf16")
    assert (mode(out), mode(out / file.name)) == (0o755, 0o644)
    out.chmod(0o750), (out / file.name).chmod(0o600)

    def look(done, total):
        meanwhile.add(mode(tmp_path / ".out.partial"))

    bs.checkpoint.convert(file, out, "fp16", overwrite=True, progress=look)
    assert (mode(out), mode(out / file.name), meanwhile) == (0o750, 0o600, {0o700})
