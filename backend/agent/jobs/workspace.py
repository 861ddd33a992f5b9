"""A job's folder on the node: the agent's own, holding the node file and the user's private TMPDIR."""

from __future__ import annotations

import os
import zlib
from collections.abc import Container, Iterable
from contextlib import suppress

from ..node_runs import Run, unpack
from ..removal import remove_tree
from ..runtime import Refusal


class Workspaces:
    def __init__(self, agent_name: str) -> None:
        self._prefix = f"corral-{zlib.crc32(agent_name.encode()):08x}-"  # short: sockets get made in TMPDIR

    def path_for(self, root: str, job: str) -> str:
        """One that nobody can guess, and so put there first."""
        return os.path.join(root, f"{self._prefix}{job}-{os.urandom(4).hex()}")

    def prune(self, root: str, keep: Container[str]) -> None:
        """Removes those that a reboot or a crash left."""
        with suppress(FileNotFoundError), os.scandir(root) as entries:
            for entry in entries:
                job = entry.name.removeprefix(self._prefix).rpartition("-")[0]
                if entry.name.startswith(self._prefix) and job not in keep:
                    with suppress(OSError):
                        remove_workspace(entry.path)


def create_workspace(path: str, uid: int, gid: int) -> None:
    try:
        os.mkdir(path, 0o711)
        os.mkdir(tmpdir(path), 0o700)
        if os.geteuid() == 0:
            os.chown(tmpdir(path), uid, gid)
    except OSError as error:
        message = f"cannot create a temporary directory in {os.path.dirname(path)}: {error.strerror}"
        raise Refusal(message, "CANNOT_CREATE_TMP_DIRECTORY") from error


def write_node_file(path: str, nodes: Iterable[Run]) -> None:
    """A line for each CPU, as MPI launchers expect."""
    try:
        with open(node_file(path) + ".new", "w") as file:
            file.writelines(f"{node}\n" * cpus for node, cpus in unpack(nodes))
        os.rename(file.name, node_file(path))
    except OSError as error:
        message = f"cannot write the node file {node_file(path)}: {error.strerror}"
        raise Refusal(message, "CANNOT_WRITE_NODE_FILE") from error


def remove_workspace(path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if os.lstat(path).st_uid == os.geteuid():
            remove_tree(path)


def tmpdir(path: str) -> str:
    return f"{path}/tmp"


def node_file(path: str) -> str:
    return f"{path}/nodes"
