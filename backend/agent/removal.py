"""Removes a tree that a user has filled, with more rights than theirs."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from .procfs import number_after, read_file


def remove_tree(path: str) -> None:
    """Follows no symbolic link and enters no mount, however deep the tree is or whoever renames in it.

    Removes all that it can, then raises OSError if anything is left.
    """
    top = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        mount = _mount_of(top)
        waiting = _remove_files(top)
        while waiting:
            name = waiting.pop()
            with suppress(OSError):
                waiting += _dissolve(top, name, mount)
    finally:
        os.close(top)
    os.rmdir(path)


def _dissolve(top: int, name: str, mount: int | None) -> list[str]:
    """Removes a folder of `top`, first lifting its own folders there: no descent, so no way back up."""
    _make_ours(top, name)
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=top)
    lifted = []
    try:
        if _mount_of(folder) != mount:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        for child in _remove_files(folder):
            with suppress(OSError):
                _make_ours(folder, child)
                new_name = os.urandom(8).hex()
                os.rename(child, new_name, src_dir_fd=folder, dst_dir_fd=top)
                lifted.append(new_name)
    finally:
        os.close(folder)
    with suppress(OSError):
        os.rmdir(name, dir_fd=top)
    return lifted


def _remove_files(folder: int) -> list[str]:
    """Returns the names of the folders that remain in it."""
    folders = []
    for name in os.listdir(folder):
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            folders.append(name)
        except OSError:
            pass
    return folders


def _make_ours(parent: int, name: str) -> None:
    """Root needs no permissions; a user may have taken their own away."""
    if os.geteuid() != 0 and stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
        os.chmod(name, 0o700, dir_fd=parent)


def _mount_of(fd: int) -> int | None:
    """Unlike the device number, this tells a bind mount apart."""
    return number_after(read_file(f"/proc/self/fdinfo/{fd}") or b"", b"mnt_id:")
