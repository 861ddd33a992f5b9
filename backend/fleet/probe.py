"""Tries nodes as the fleet would, but starts no agent and writes nothing: `corral doctor` with no server."""

import asyncio
from collections.abc import Iterable

import asyncssh

from backend.agent.package import VERSION_CHECK
from backend.config.home import Home
from backend.config.schema import Config, Settings
from backend.fleet.dialer import Dialer
from backend.fleet.errors import ConnectFailure
from backend.fleet.known_hosts import KnownHosts
from backend.fleet.pipe import explain_exit
from backend.fleet.ssh import SESSION_SECONDS, python_command
from backend.model.text import printable

NOT_ROOT = "the login is not root and has no `sudo -n`, so the agent could run only that user's jobs"
_ROOT_CHECK = (
    'import os, shutil, subprocess; os.geteuid() == 0 or {sudo} and shutil.which("sudo") and '
    'not subprocess.call(["sudo", "-n", sys.executable, "-ISc", ""]) or sys.exit(77)'
)


async def probe(config: Config, home: Home, nodes: Iterable[str]) -> dict[str, str | None]:
    """What is wrong with each node, or None. A node with NOT_ROOT can still be used."""
    dialer = Dialer(Settings(config), KnownHosts(home.known_hosts))
    python = config.cluster.python
    command = python_command(python, ["-ISc", f"{VERSION_CHECK}; {_ROOT_CHECK.format(sudo=config.ssh.sudo)}"])

    async def fault(node: str) -> str | None:
        try:
            async with await dialer.connect(node) as connection, asyncio.timeout(SESSION_SECONDS):
                done = await connection.run(
                    command, stdin=asyncssh.DEVNULL, request_pty=False, errors="replace"
                )
        except TimeoutError:
            return f"{python} did not start in {SESSION_SECONDS} s"
        except (ConnectFailure, asyncssh.Error, OSError) as error:
            return printable(str(error))
        if done.returncode == 77:
            return NOT_ROOT
        return str(explain_exit(python, str(done.stderr or done.stdout))) if done.returncode else None

    names = list(nodes)
    try:
        return dict(zip(names, await asyncio.gather(*map(fault, names)), strict=True))
    finally:
        dialer.close()
