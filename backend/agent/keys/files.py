"""What a job's key folder holds. The folder is the agent's; the job's user can read it, but not change it."""

from __future__ import annotations

import json
import os
import sys
from shlex import quote
from typing import TypedDict

from ..protocol import FEW_HOSTS, JobHost, JobKey
from . import enter

GRANT = "grant.json"
ENTER = "enter.py"


class Grant(TypedDict):
    job: str
    uid: int  # the submitter, who logs in
    gid: int
    runs_as: int
    key: str  # the public key's base64


def interpreter() -> str:
    return os.path.realpath(sys.executable)


def entrance(grant: Grant) -> str:
    """Named after the key, so that an old key opens no later job of the same id."""
    return "enter-" + grant["key"][-20:].encode().hex()


def variables(folder: str, key: JobKey) -> dict[str, str]:
    wrapper = f"{folder}/ssh"
    launchers = ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC")
    found = dict.fromkeys(("CORRAL_SSH", "I_MPI_HYDRA_BOOTSTRAP_EXEC", *launchers), wrapper)
    found.update(CORRAL_JOB_KEY=f"{folder}/key", HYDRA_LAUNCHER="ssh", I_MPI_HYDRA_BOOTSTRAP="ssh")
    if len(key["hosts"]) > FEW_HOSTS:  # only the first node has the others' host keys
        found.update(OMPI_MCA_plm_rsh_no_tree_spawn="1", PRTE_MCA_plm_ssh_no_tree_spawn="1")
    return found


def write_files(folder: str, grant: Grant, key: JobKey, node: str, login: str, siblings: str | None) -> None:
    """`siblings` is for nodes on one machine: how their folders' names start."""

    def write(name: str, text: str, mode: int = 0o444, owner: int = -1) -> None:
        with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            os.fchown(file.fileno(), owner, -1)
            file.write(text)

    hosts = key["hosts"]
    os.makedirs(folder, 0o711)
    write(GRANT, json.dumps(grant), 0o400)  # first: it says what there may be to undo
    write("key", key["private"], 0o400, grant["runs_as"])
    write(enter.PLACE, enter.place(hosts[node]["port"] if node in hosts else 22))
    with open(enter.__file__) as source:
        write(ENTER, source.read())
    write(entrance(grant), f'exec {quote(interpreter())} -IS {quote(f"{folder}/{ENTER}")} "$0" "$@"\n')
    if siblings:
        write("ssh", _local_wrapper(siblings, grant), 0o555)
        return
    write("known_hosts", "".join(f"{name} {host['key']}\n" for name, host in hosts.items()))
    write("ssh_config", _ssh_config(folder, login, hosts))
    write("ssh", f'#!/bin/sh\nexec ssh -F {quote(f"{folder}/ssh_config")} "$@"\n', 0o555)


def _ssh_config(folder: str, login: str, hosts: dict[str, JobHost]) -> str:
    blocks = [
        f"Host {name}\n HostName {host['address'].replace('%', '%%')}\n Port {host['port']}\n"
        f" HostKeyAlias {name}\n"
        for name, host in hosts.items()
    ]
    return "".join(blocks) + (
        f'Host *\n User "{login}"\n IdentityFile "{folder}/key"\n IdentitiesOnly yes\n IdentityAgent none\n'
        f' UserKnownHostsFile "{folder}/known_hosts" ~/.ssh/known_hosts\n StrictHostKeyChecking yes\n'
        " PreferredAuthentications publickey\n BatchMode yes\n CheckHostIP no\n UpdateHostKeys no\n"
    )


def _local_wrapper(siblings: str, grant: Grant) -> str:
    """Takes ssh's arguments, and goes straight to the other node's forced command."""
    return f"""#!/bin/sh
while getopts 46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:p:R:S:W:w: option; do :; done
shift $((OPTIND - 1))
node=${{1#*@}}
entrance={quote(siblings)}$node@{grant["job"]}/{entrance(grant)}
[ -f "$entrance" ] || {{ echo "corral: '$node' is not a node of job {grant["job"]}" >&2; exit 255; }}
shift
SSH_ORIGINAL_COMMAND=$* exec /bin/sh "$entrance"
"""
