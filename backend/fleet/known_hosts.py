"""Which host keys are trusted: those in corral's own file, else those in the user's and the system's."""

import base64
import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import asyncssh
from asyncssh import SSHKey

SSH_PORT = 22


class Known(NamedTuple):
    keys: list[SSHKey]
    authorities: list[SSHKey]
    revoked: list[SSHKey]


def entry_name(host: str, port: int | None) -> str:
    return host.lower() if port in (None, SSH_PORT) else f"[{host.lower()}]:{port}"


def key_text(key: SSHKey) -> str:
    return " ".join(key.export_public_key().decode().split()[:2])


def file_version(path: str | Path) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


class _HashedEntry:
    """An HMAC with its two halves set up once. Each host is tried against every such entry, and with
    asyncssh's own matching a thousand of them cost more than the thousand connections."""

    def __init__(self, line: str) -> None:
        pattern, self.key = line.split(None, 1)
        salt, self._digest = map(base64.b64decode, pattern.removeprefix("|1|").split("|"))
        self._inner = hashlib.sha1(bytes(byte ^ 0x36 for byte in salt.ljust(64, b"\0")))
        self._outer = hashlib.sha1(bytes(byte ^ 0x5C for byte in salt.ljust(64, b"\0")))

    def matches(self, name: bytes) -> bool:
        inner, outer = self._inner.copy(), self._outer.copy()
        inner.update(name)
        outer.update(inner.digest())
        return outer.digest() == self._digest


class _File:
    def __init__(self, path: Path) -> None:
        self.version = file_version(path)
        self._plain = asyncssh.SSHKnownHosts()
        self._hashed: list[_HashedEntry] = []
        self._found: dict[tuple[str, int | None], Known] = {}
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                with suppress(ValueError):  # ssh, too, skips a line that it cannot read
                    if line.lstrip().startswith("|1|"):
                        self._hashed.append(_HashedEntry(line))
                    else:
                        self._plain.load(line)

    def find(self, host: str, port: int | None) -> Known:
        if (host, port) not in self._found:
            keys, authorities, revoked, *_ = self._plain.match(host, "", None if port == SSH_PORT else port)
            hashed = self._find_hashed(entry_name(host, port))
            if not (hashed or keys) and port not in (None, SSH_PORT):
                hashed = self._find_hashed(entry_name(host, None))
            self._found[host, port] = Known([*keys, *hashed], list(authorities), list(revoked))
        return self._found[host, port]

    def _find_hashed(self, name: str) -> list[SSHKey]:
        keys, wanted = [], name.encode()
        for entry in self._hashed:
            if entry.matches(wanted):
                with suppress(ValueError):
                    keys.append(asyncssh.import_public_key(entry.key))
        return keys


class KnownHosts:
    def __init__(self, own: Path) -> None:
        self.recordings = 0
        self._own = own
        self._files: dict[Path, _File] = {}

    def find(self, others: Iterable[Path], host: str, port: int | None) -> Known:
        """A key in corral's file overrides the others, so that a replaced key is no longer accepted."""
        own = self._read(self._own).find(host, port)
        found = [own, *(self._read(path).find(host, port) for path in others)]
        return Known(
            own.keys or [key for known in found for key in known.keys],
            [key for known in found for key in known.authorities],
            [key for known in found for key in known.revoked],
        )

    def record(self, keys: dict[str, SSHKey]) -> None:
        """Replaces corral's entries for those names."""
        lines = self._own.read_text(errors="replace").splitlines() if self._own.exists() else []
        lines = [line for line in lines if line.partition(" ")[0] not in keys]
        lines += [f"{name} {key_text(key)}" for name, key in keys.items()]
        draft = self._own.with_suffix(".new")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o644), "w") as file:
            file.write("".join(f"{line}\n" for line in lines))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._own)
        self._files.pop(self._own, None)
        self.recordings += 1

    def _read(self, path: Path) -> _File:
        if path not in self._files or self._files[path].version != file_version(path):
            self._files[path] = _File(path)
        return self._files[path]
