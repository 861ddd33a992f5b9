"""Finds, reads and checks the configuration."""

import grp
import os
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from backend.config.choices import NO_CHOICES, Choices
from backend.config.health import TROUBLES
from backend.config.home import SITE_HOME, Home
from backend.config.reading import BadKey, read
from backend.config.schema import Config
from backend.model.errors import CorralError
from backend.model.nodesets import fold, names_in

SITE_CONFIG = Path("/etc/corral/corral.toml")
MAX_BYTES = 1 << 20


def find(home: Home, named: str | None = None) -> Path | None:
    """The file in force, if any. The site's file serves the site's home only, so that homes stay apart."""
    if named := named or os.environ.get("CORRAL_CONFIG"):
        return Path(os.path.abspath(os.path.expanduser(named)))
    site_config = SITE_CONFIG if home.path == Path(SITE_HOME) else None
    places = [home.config_file, site_config, Choices.recall(home).config]
    return next((Path(place) for place in places if place and os.path.lexists(place)), None)


def load(path: Path | None, choices: Choices = NO_CHOICES) -> Config:
    """The defaults where `path` is None."""
    tables = _parse(path) if path else {}
    try:
        config: Config = read(choices.apply(tables), Config)
        if path and config.ssh.config:
            config = replace(config, ssh=replace(config.ssh, config=_beside(path, config.ssh.config)))
        _check(config)
    except BadKey as error:
        raise CorralError(f"{path}: {error}") from None
    return config


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise CorralError(f"{path}: larger than 1 MiB; is it the configuration?")
        return tomllib.loads(text)
    except FileNotFoundError:
        raise CorralError(
            f"{path}: no such file; correct the name, or write one with `corral init`"
        ) from None
    except OSError as error:
        raise CorralError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CorralError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise CorralError(f"{path}: nested too deeply; is it the configuration?") from None
    except ValueError as error:
        raise CorralError(f"{path}: not valid TOML: {error}\n{_toml_advice(text, str(error))}") from None


def _toml_advice(text: str, error: str) -> str:
    """Never quotes the line, which may hold a password."""
    if place := re.search(r"\(at line (\d+), column (\d+)\)\Z", error):
        char = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not char.isascii():
            return f"Retype the {unicodedata.name(char, 'character').lower()} there as plain ASCII."
    return 'Write each line as key = "value" or [section], and each key once.'


def _beside(config_file: Path, name: str) -> str:
    return str(config_file.parent / os.path.expanduser(name))


def _check(config: Config) -> None:
    cluster = config.cluster
    nodes = {name for text in cluster.nodes for name in _names_in("cluster.nodes", text)}
    if cluster.kind == "native" and cluster.transport == "ssh" and not nodes:
        raise BadKey("cluster.nodes", 'is needed with transport = "ssh"; name them, as in ["n[01-16]"]')
    if cluster.admin_group:
        try:
            grp.getgrnam(cluster.admin_group)
        except KeyError:
            problem = f"there is no group {cluster.admin_group!r}; create it, or remove the key"
            raise BadKey("cluster.admin_group", problem) from None
    if config.ssh.config and not os.path.exists(config.ssh.config):
        raise BadKey("ssh.config", f"there is no file {config.ssh.config}; correct it, or remove the key")
    if (uids := config.jobs.temp_uids) and uids[0] > uids[1]:
        raise BadKey("jobs.temp_uids", f"the first is above the last; write [{uids[1]}, {uids[0]}]")
    if config.healing.auto and not config.healing.steps:
        raise BadKey("healing.auto", "is on with no steps; add [[healing.steps]], or set it to false")
    if not config.queues:
        raise BadKey("queues", "is empty; add a [[queues]] table, or remove the key")
    _check_names("queues", (queue.name for queue in config.queues))
    _check_names("sensors", (sensor.name for sensor in config.sensors))
    _check_names("health.checks", (check.name for check in config.health.checks))
    _check_names("healing.steps", (step.name for step in config.healing.steps))
    _check_step_conditions(config)
    known = (nodes or {"local"}) if cluster.kind == "native" else None
    _check_subsets("queues", (queue.nodes for queue in config.queues), known)
    _check_subsets("devices", (device.nodes for device in config.devices), known)
    for place, device in enumerate(config.devices, 1):
        if not device.paths or not all(map(os.path.isabs, device.paths)):
            raise BadKey(f"devices[{place}].paths", 'must be full paths, as in ["/dev/nvidia0"]')


def _names_in(key: str, nodeset: str) -> frozenset[str]:
    try:
        return names_in(nodeset)
    except CorralError as error:
        raise BadKey(key, str(error)) from None


def _check_names(key: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if not name.strip():
            raise BadKey(key, "a name is empty; give each one a name")
        if count > 1:
            raise BadKey(key, f"{count} are named {name!r}; give each its own name")


def _check_step_conditions(config: Config) -> None:
    """A misspelt name would make its step never run."""
    known = [*(check.name for check in config.health.checks), *TROUBLES]
    for place, step in enumerate(config.healing.steps, 1):
        if unknown := [name for name in step.when if name not in known]:
            problem = f"{step.name!r} is for {unknown[0]!r}; use one of {', '.join(known)}"
            raise BadKey(f"healing.steps[{place}].when", problem)


def _check_subsets(table: str, nodesets: Iterable[str | None], known: set[str] | None) -> None:
    for place, nodeset in enumerate(nodesets, 1):
        key = f"{table}[{place}].nodes"
        names = _names_in(key, nodeset) if nodeset is not None else frozenset()
        if known is not None and (strangers := names - known):
            raise BadKey(key, f"{fold(strangers)} is not in cluster.nodes; add it there, or remove it here")
