"""The way to a server on another machine: `ssh HEAD corral relay`, with the user's own ssh."""

import asyncio
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from backend.api.aclient import AsyncClient
from backend.api.server import Hello
from backend.api.wire import MAX_REPLY_BYTES, ServerAway
from backend.model.errors import CorralError

NOT_FOUND = 127
MARKER = "corral-relay-follows"  # whatever comes before it is the login shell's


class Remote:
    """Only the first connection may prompt. Later ones share its login, for as long as that lasts."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._folder = tempfile.TemporaryDirectory(prefix="corral-ssh-", dir="/tmp")  # a short socket path
        self._socket = Path(self._folder.name, "control")
        self._may_prompt = True
        self._ssh: asyncio.subprocess.Process | None = None

    async def connect(self) -> AsyncClient:
        await self._hang_up()
        options = ["ControlMaster=auto", "ControlPersist=30", "ServerAliveInterval=5", "RemoteCommand=none"]
        if not self._may_prompt:
            options.append("BatchMode=yes")
        prompting, self._may_prompt = self._may_prompt, False
        with tempfile.TemporaryFile() as errors:
            try:
                self._ssh = ssh = await asyncio.create_subprocess_exec(
                    *("ssh", "-T", "-S", str(self._socket), *(f"-o{option}" for option in options)),
                    *("--", self._host, f"echo {MARKER}; exec corral relay"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    limit=MAX_REPLY_BYTES,
                    start_new_session=not prompting,  # nor can a jump host's ssh then write on the screen
                )
            except OSError as error:
                raise CorralError(f"cannot run ssh: {error.strerror}; --host needs OpenSSH") from None
            assert ssh.stdout and ssh.stdin
            with suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                await ssh.stdout.readuntil(f"{MARKER}\n".encode())
            client = AsyncClient(ssh.stdout, ssh.stdin)
            try:
                await client.call(Hello())
            except ServerAway as error:
                client.close()
                with suppress(TimeoutError):
                    async with asyncio.timeout(2):
                        await ssh.wait()
                if ssh.returncode == NOT_FOUND:
                    raise ServerAway(f"{self._host}: corral is not on the PATH that ssh gets there") from None
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip().splitlines()
                cause = said[-1].removeprefix("corral: ") if said else error
                raise ServerAway(f"{self._host}: {cause}") from None
        return client

    async def _hang_up(self) -> None:
        if self._ssh:
            with suppress(ProcessLookupError):
                self._ssh.terminate()
            await self._ssh.wait()

    async def close(self) -> None:
        await self._hang_up()
        if self._socket.exists():
            leave = await asyncio.create_subprocess_exec(
                "ssh", "-S", self._socket, "-O", "exit", "--", self._host, stderr=subprocess.DEVNULL
            )
            await leave.wait()
        self._folder.cleanup()
