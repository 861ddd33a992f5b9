"""What ssh_config says about a host. Files are read again when they change, but not for each node."""

import os
import re
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import asyncssh

from backend.agent.syscalls import memory_file
from backend.fleet.known_hosts import file_version

USER_CONFIG = "~/.ssh/config"
SYSTEM_CONFIG = "/etc/ssh/ssh_config"
USER_KNOWN_HOSTS = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]
SYSTEM_KNOWN_HOSTS = ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"]
DEFAULT_IDENTITIES = ["~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"]
MANY_BLOCKS = 20

_BLOCK_START = re.compile(r"^(?=[ \t]*(?:host|match)[ \t=])", re.IGNORECASE | re.MULTILINE)
_NAMED_HOSTS = re.compile(r"[ \t]*host[ \t=]+([\w. \t-]+)\r?\n", re.IGNORECASE)
_HOP = re.compile(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?")
_loading = threading.Lock()


@dataclass(frozen=True)
class Route:
    name: str
    address: tuple[str, int]
    user: str
    key_name: str  # under which its host key is known
    jump: str | None
    timeout: float | None
    sets_ciphers: bool
    known_hosts: list[Path]
    where: dict[str, Any]  # asyncssh's arguments for reaching the host
    who: dict[str, Any]  # and for logging in


class _Excerpt:
    """The blocks of a configuration that can apply to one host, as a file that lasts as long as this does."""

    def __init__(self, text: str) -> None:
        self._fd = memory_file("ssh_config")
        os.write(self._fd, text.encode())

    def __fspath__(self) -> str:
        return f"/proc/self/fd/{self._fd}"

    def __del__(self) -> None:
        os.close(self._fd)


class _Blocks:
    """asyncssh parses the whole file for each host: with a block a node, that is a million blocks."""

    def __init__(self, text: str) -> None:
        self._blocks = _BLOCK_START.split(text)
        self._named: dict[str, list[int]] = defaultdict(list)
        self._general = []
        for index, block in enumerate(self._blocks):
            if named := _NAMED_HOSTS.match(block):
                for name in named[1].lower().split():
                    self._named[name].append(index)
            else:
                self._general.append(index)
        matches_twice = re.search(r"canonical|\bfinal\b", text, re.IGNORECASE)  # then under another name
        self.worth_cutting = len(self._named) > MANY_BLOCKS and not matches_twice

    def excerpt(self, host: str) -> _Excerpt:
        indexes = sorted({*self._general, *self._named.get(host.lower(), ())})
        return _Excerpt("".join(self._blocks[index] for index in indexes))


@lru_cache(maxsize=8)
def _blocks(path: Path, version: object) -> _Blocks:
    return _Blocks(path.read_text(errors="replace"))


@lru_cache(maxsize=64)
def _keypairs(keys: tuple[Path, ...], certificates: tuple[Path, ...], versions: object) -> list[Any]:
    """Checking an RSA key as it loads takes far longer than a connection."""
    pairs: list[Any] = []
    for key in keys:
        try:
            pairs += asyncssh.load_keypairs(
                [key], None, certificates, skip_public=True, ignore_encrypted=True
            )
        except OSError, ValueError:
            continue  # as ssh does; the SSH agent may hold the key
    return pairs


def _paths(names: Any) -> tuple[Path, ...]:
    return tuple(Path(name).expanduser() for name in names)


def _existing(names: Any) -> tuple[Path, ...]:
    return tuple(path for path in _paths(names) if os.access(path, os.R_OK))


def _login(config: Any) -> dict[str, Any]:
    keys = _existing(config.get("IdentityFile", DEFAULT_IDENTITIES))
    certificates = _existing(config.get("CertificateFile", ()))
    files = (*keys, *certificates, *(Path(f"{key}-cert.pub") for key in keys))
    with _loading:
        pairs = _keypairs(keys, certificates, tuple(map(file_version, files)))
    who: dict[str, Any] = {"client_keys": pairs, "client_certs": []}
    if config.get("IdentitiesOnly"):
        who["agent_identities"] = [next(iter(_existing([f"{key}.pub"])), key) for key in keys]
    return who


def find_route(config_file: str | None, name: str, *, is_hop: bool = False) -> Route:
    """Blocks. A hop of ProxyJump is written [USER@]HOST[:PORT]. Raises OSError or ValueError."""
    where: dict[str, Any] = {"host": name}
    login: dict[str, Any] = {}
    if is_hop and (hop := _HOP.fullmatch(name)):
        where = {"host": hop[2] or hop[3], "port": int(hop[4]) if hop[4] else ()}
        login = {"username": hop[1] or ()}
    where["config"] = []
    for path in _paths([config_file]) if config_file else _existing([USER_CONFIG, SYSTEM_CONFIG]):
        with _loading:
            blocks = _blocks(path, file_version(path))
        where["config"].append(blocks.excerpt(where["host"]) if blocks.worth_cutting else path)
    options = asyncssh.SSHClientConnectionOptions(
        **where,
        **login,
        client_keys=None,
        known_hosts=None,
        x509_trusted_certs=None,
        x509_trusted_cert_paths=None,
    )
    config: Any = options.config
    return Route(
        name=where["host"],
        address=(options.host, options.port),
        user=options.username,
        key_name=options.host_key_alias or options.host,
        jump=config.get("ProxyJump"),
        timeout=options.connect_timeout,
        sets_ciphers=config.get("Ciphers") is not None,
        known_hosts=[
            *_paths(config.get("UserKnownHostsFile", USER_KNOWN_HOSTS)),
            *_paths(config.get("GlobalKnownHostsFile", SYSTEM_KNOWN_HOSTS)),
        ],
        where=where,
        who=login | _login(config),
    )
